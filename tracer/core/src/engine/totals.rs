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
    traffic::{Spans, TrafficTally},
    verdict::{Tally, Window},
    world::World,
};

const STATUS_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Totals {
    /// The flows that are no longer live, unless there is a window to take them.
    retired: Tally,
    window: Option<Window>,
    /// For the replay of a monitor's recording, the traffic as each of its windows had it.
    spans: Option<Spans>,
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
        (self.window, self.spans) = match mode {
            Mode::Monitor { window } if self.is_whole_run => {
                (None, self.spans.take().or(Some(Spans::new(window))))
            }
            Mode::Monitor { window } => (Some(Window::new(window)), None),
            Mode::Trace => (None, None),
        };
    }

    /// Has `add` put measured traffic into the sums of the present time.
    pub fn add_traffic<T>(
        &mut self,
        world: &mut World,
        add: impl FnOnce(&mut World, &mut TrafficTally) -> T,
    ) -> T {
        match (&mut self.window, &mut self.spans) {
            (Some(window), _) => {
                let slice = &mut window.tally_at(world.now).traffic;
                add(world, slice)
            }
            (None, None) => add(world, &mut self.retired.traffic),
            (None, Some(spans)) => {
                let mut new = TrafficTally::default();
                let result = add(world, &mut new);
                self.retired.traffic.merge(&new);
                spans.add(&new, world);
                result
            }
        }
    }

    /// `lost` counts from the start of the run, here and below.
    pub fn begin_round(&mut self, lost: u64) {
        (self.retired, self.lost_earlier) = (Tally::default(), lost);
    }

    fn tally_at(&mut self, time: Time) -> &mut Tally {
        self.window.as_mut().map_or(&mut self.retired, |window| window.tally_at(time))
    }

    /// Counts flows that still wait at the end of the run.
    pub fn add_pending(&mut self, flows: u64, time: Time) {
        self.tally_at(time).add_pending(flows);
    }

    /// Counts flows that there was no room to wait for.
    pub fn add_unjudged(&mut self, flows: u64, time: Time) {
        self.tally_at(time).add_unjudged(flows);
    }

    /// Keeps the count of a flow that is no longer followed.
    pub fn retire(&mut self, judgement: &Judgement) {
        self.tally_at(judgement.at).add(judgement);
        if let Some(spans) = self.spans.as_mut().filter(|_| judgement.is_lost_lookup()) {
            spans.add_lost_flow(judgement);
        }
    }

    /// The verdict on the whole run, or on its latest round.
    pub fn verdict(&self, live: &FlowStates, world: &World, lost: u64) -> Verdict {
        let mut tally = self.retired.clone();
        live.counted_since(Time(0)).for_each(|judgement| tally.add(judgement));
        let earlier = self.spans.iter().flat_map(|spans| spans.findings(world)).collect();
        tally.verdict(world, lost.saturating_sub(self.lost_earlier), earlier)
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
