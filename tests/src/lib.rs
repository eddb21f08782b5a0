//! The lab: a small cluster in network namespaces of its own, with no route out.
//!
//! ```text
//!  client  web1                      caller  web2
//!     \     /                            \    /
//!   n1: bridge, iptables ---VXLAN--- n2: routed, nftables      outside: the API server
//!            \                          /                      /
//!             fabric: a switch, and a gateway that forwards nothing
//! ```
//!
//! Internal to viptrace. A step that fails panics, as a test should.

mod api_stub;
mod app;
mod cgroup;
mod cgroup_programs;
mod client;
mod cluster;
mod datapath;
pub mod dns;
mod folder;
pub mod kubernetes;
mod lab;
pub mod machine;
mod monitor;
mod namespace;
pub mod nic;
pub mod old_kernel;
pub mod packages;
mod proxy;
mod server;
mod tracer;

pub use api_stub::ApiStub;
pub use app::{APP, APP_PORT, App, Clients, Conversation};
pub use cgroup::Membership;
pub use cgroup_programs::{AttachMode, Balancer, effective_programs};
pub use client::Calls;
pub use cluster::{API, Backend, DNS, LOCAL, Service, Vip, WEB};
pub use datapath::Program;
pub use lab::{Lab, Node, Pod};
pub use monitor::{Monitor, request};
pub use namespace::{Namespace, Process, holds_soon, wait_for};
pub use proxy::Proxy;
pub use server::Server;
pub use tracer::{Run, Tracer, binary};
