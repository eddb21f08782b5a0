//! What viptrace stores: recordings, and the cluster state in `api.json`.
//!
//! A recording holds a run's observations, from which the core gives the same flows and verdict again.

mod flight;
mod format;
#[cfg(test)]
mod golden;
mod parts;
mod preamble;
mod queue;
mod reader;
mod recordings;
mod replay;
#[cfg(test)]
mod samples;
pub mod state;
mod stored;
#[cfg(test)]
mod tests;
mod writer;

pub use flight::FlightFolder;
pub use queue::RecordQueue;
pub use recordings::{Damage, Recording};
pub use replay::{Replayed, replay};
pub use writer::Recorder;
