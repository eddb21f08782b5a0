//! The facts that rules find, and the sentences that are made from them.
//!
//! Each file here has the facts of the rules in the file of the same name under `rules`. Sentences
//! are only ever output: nothing decides anything by reading one.

pub mod backend;
pub mod conntrack;
mod diagnosis;
pub mod dns;
pub mod drops;
pub mod filtering;
pub mod link_layer;
pub mod mtu;
pub mod node_state;
mod note;
pub mod policy;
pub mod routing;
pub mod service;
pub mod silence;
pub mod switch;
mod terms;
pub mod translation;
pub mod wrong_route;

pub use diagnosis::{Diagnosis, Explanation, Facts};
pub use note::{Note, Unhooked};
pub use terms::{
    DropSite, Endpoints, Few, FlowFacts, NamedAddress, NamedRoute, Place, Subject, some_of,
};
