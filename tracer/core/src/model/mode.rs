//! The one value that tells a monitor's run from any other.

use std::time::Duration;

/// What kind of run this is. It is recorded, so a replay judges each flow as the live run did.
///
/// `docs/architecture.md` lists all that depends on it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Mode {
    /// `trace` and `check`: someone waits for the run to end, and wants every flow.
    #[default]
    Trace,
    /// `monitor`: the run has no end, so its cost must stay low and its memory bounded.
    Monitor {
        /// The verdict covers this much of the latest time.
        window: Duration,
    },
}

impl Mode {
    pub fn is_monitor(self) -> bool {
        self != Self::Trace
    }
}
