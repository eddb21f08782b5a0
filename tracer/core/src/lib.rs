//! Turns observations of a node into flows, findings and a verdict.
//!
//! There is no I/O and no clock here. Time enters as timestamps and ticks, and evidence is asked
//! for with a query and comes back as another observation. So a live run, a replay and a unit test
//! cannot disagree.
//!
//! Internal to viptrace. Nothing here is a stable API.
#![forbid(unsafe_code)]

mod audit;
mod connections;
pub mod datapath;
mod dedup;
mod engine;
mod evidence;
mod facts;
mod flows;
mod judge;
pub mod model;
mod peers;
mod recent;
mod rules;
mod sampler;
mod traffic;
mod verdict;
mod world;

pub use audit::frontends_to_audit;
pub use dedup::{Deduplicator, Event};
pub use engine::{Engine, Output};
pub use flows::{is_always_harmless, is_completed_transmission};
pub use peers::{NodeTraffic, Peers};
pub use sampler::Sampler;
