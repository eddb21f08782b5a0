//! Scenarios: each builds a lab, breaks it or not, and runs the real binary on real packets.

mod backends;
mod check;
mod conntrack;
mod datapaths;
mod dns;
mod firewall;
mod frontends;
mod hooks;
mod input;
mod links;
mod load;
mod mesh;
mod monitor;
mod node_state;
mod older_kernels;
mod output;
mod policy;
mod quiet;
mod recordings;
mod routing;
mod tables;
mod tracing;
mod translation;
