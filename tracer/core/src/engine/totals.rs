//! The sum of the flows that have been judged, over the whole run or over a sliding window.

use std::time::Duration;

use super::flow_state::FlowStates;
use crate::{
    judge::Judgement,
    model::{
        mode::Mode,
        net::Time,
        report::{FindingChange, MonitorStatus, Verdict},
    },
    verdict::{Tally, Window},
    world::World,
};

const STATUS_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Totals {
    /// The flows that are no longer live, unless there is a window to take them.
    retired: Tally,
    window: Option<Window>,
    window_reviewed: Time,
    /// Set for a replay, which has no window even if a monitor made the recording.
    is_whole_run: bool,
    /// Events lost in earlier rounds of `check --wait`.
    lost_earlier: u64,
}

impl Totals {
    pub fn of_whole_run() -> Self {
        Self { is_whole_run: true, ..Self::default() }
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.window = match mode {
            Mode::Monitor { window } if !self.is_whole_run => Some(Window::new(window)),
            Mode::Monitor { .. } | Mode::Trace => None,
        };
    }

    /// `lost` counts from the start of the run, here and below.
    pub fn begin_round(&mut self, lost: u64) {
        (self.retired, self.lost_earlier) = (Tally::default(), lost);
    }

    /// Keeps the count of a flow that is no longer followed.
    pub fn retire(&mut self, judgement: &Judgement) {
        match &mut self.window {
            Some(window) => window.retire(judgement),
            None => self.retired.add(judgement),
        }
    }

    /// The verdict on the whole run, or on its latest round.
    pub fn verdict(&self, live: &FlowStates, world: &World, lost: u64) -> Verdict {
        let mut tally = self.retired.clone();
        live.counted_since(Time(0)).for_each(|judgement| tally.add(judgement));
        tally.verdict(world, lost.saturating_sub(self.lost_earlier))
    }

    pub fn is_status_due(&self, now: Time) -> bool {
        now - self.window_reviewed >= STATUS_EVERY
    }

    /// The verdict on the window, and the findings that have come or gone. None without a window.
    pub fn review_window(
        &mut self,
        live: &FlowStates,
        world: &mut World,
        lost: u64,
    ) -> Option<(MonitorStatus, Vec<FindingChange>)> {
        let window = self.window.as_mut()?;
        let start = world.now.before(window.length);
        self.window_reviewed = world.now;
        world.forget_blind_spots(start);
        Some(window.review(live.counted_since(start), world, lost))
    }
}
