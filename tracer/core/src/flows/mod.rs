//! Joins sightings into flows, and says how far each has come.

mod admit;
mod crowd;
mod drops;
mod flow;
mod frozen;
mod join;
mod lifetime;
mod lookup;
mod path;
mod progress;
mod report;
mod retarget;
mod stall;
mod table;

pub use crowd::NoRoom;
pub use drops::{DropKind, got_no_neighbor_entry, is_always_harmless, is_completed_transmission};
pub use flow::{Client, Flow, Interest};
pub use lifetime::EXAMPLE_LIFETIME;
pub use lookup::Lookup;
pub use path::{Direction, Hop, Path, SETTLE};
pub use progress::{Failure, Progress};
pub use report::PING_IS_NO_TEST;
pub use stall::PATIENCE;
pub use table::Flows;
