//! The facts that rules find, and the sentences that are made from them.
//!
//! Each file here has the facts of the rules in the file of the same name under `rules`. Sentences
//! are only ever output: nothing decides anything by reading one.

pub mod audit;
pub mod backend;
pub mod cilium;
pub mod command;
pub mod conntrack;
pub mod contrast;
pub mod departure;
mod diagnosis;
pub mod dns;
pub mod drops;
pub mod duplicate;
pub mod filtering;
pub mod isolation;
pub mod kernel_drop;
pub mod link_layer;
pub mod mtu;
pub mod node_state;
mod note;
pub mod pod;
pub mod policy;
pub mod routing;
pub mod service;
pub mod silence;
pub mod switch;
mod terms;
pub mod traffic;
pub mod translation;
pub mod unexplained;
pub mod wrong_route;

pub use command::Command;
pub use diagnosis::{Diagnosis, Explanation, Facts};
pub use note::{Note, Unhooked};
pub use terms::{
    DropSite, Endpoints, Entrance, Few, FlowFacts, NamedAddress, NamedRoute, Place, Subject,
    some_of,
};
