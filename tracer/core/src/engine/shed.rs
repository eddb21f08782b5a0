//! Bounds a monitor's memory. Past its limits it gives up the detail of flows, and keeps their counts.

use std::time::Duration;

use foldhash::HashMap;
use itertools::Itertools;

use super::{Engine, flow_state::FlowState};
use crate::{
    flows::{Direction, Flow, NoRoom},
    model::{
        net::{FlowId, Time},
        report::Outcome,
    },
};

/// The most live flows that are kept: of any worth, unless they wait for something, and if they tell
/// nothing new.
const MOST_WAITING: usize = 5120;
const MOST_LIVE: usize = 2048;
const MOST_SPENT: usize = 640;
/// The number of flows that are thawed at once, and that may come before some are forgotten again.
const STEP: usize = 384;
/// The number of live flows at which frozen ones must wait for room.
const THAW_UP_TO: usize = MOST_WAITING - STEP;
/// The time after its last packet in which an example may still get counts.
const COUNTS_COME_WITHIN: Duration = Duration::from_millis(1500);
/// The number of failures with one cause and address from which one more tells nothing new.
const COMMON: usize = 64;
const TRIM_EVERY: Duration = Duration::from_millis(100);

/// How much it is worth to keep a flow. The least come first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    /// Nothing more is to be expected of it, or it was no call to a Service.
    Spent,
    CommonFailure,
    Working,
    /// It may yet turn out to be a stall, or to persist.
    RareFailure,
    /// It has no outcome yet.
    Waiting,
    /// Other flows are counted under it.
    Example,
    Probe,
}

impl Worth {
    fn of(flow: &Flow, state: &FlowState, now: Time) -> Self {
        let is_stalling =
            [Direction::Request, Direction::Reply].iter().any(|it| flow.stall(*it).is_some());
        match &state.judgement {
            _ if flow.probe.is_some() => Self::Probe,
            _ if state.repeats.is_example && now - flow.last_seen < COUNTS_COME_WITHIN => {
                Self::Example
            }
            None => Self::Waiting,
            Some(it) if it.report.outcome == Outcome::Pending && it.review.is_some() => {
                Self::Waiting
            }
            Some(it) if it.is_stray || flow.is_closed() => Self::Spent,
            Some(it) if it.report.outcome.is_failure() => Self::RareFailure,
            Some(it) if is_stalling && it.review.is_some() => Self::RareFailure,
            Some(it) if it.report.outcome == Outcome::Delivered => Self::Working,
            Some(_) => Self::Spent,
        }
    }
}

impl Engine {
    /// Whether flows are frozen. A long pause between ticks would then thaw too many of them at once.
    pub fn has_frozen_flows(&self) -> bool {
        self.flows.frozen() > 0
    }

    /// Freezes a flow that waits for its first answer until this time, if the table is crowded. Returns
    /// whether it is gone from the live flows.
    pub(super) fn set_aside(&mut self, id: FlowId, until: Time) -> bool {
        let is_plain = |state: &FlowState| !state.shown && !state.repeats.is_example;
        if !self.flows.is_crowded(&self.world) || !self.states.get(id).is_some_and(is_plain) {
            return false;
        }
        match self.flows.freeze(id, until) {
            Ok(false) => return false,
            Ok(true) => drop(self.states.remove(id)),
            Err(NoRoom) => self.forget(id),
        }
        true
    }

    /// Has the frozen flows reviewed that something has happened to, and some of those that are due.
    /// Returns whether more may be due.
    pub(super) fn thaw(&mut self) -> bool {
        let most = (self.flows.count() + STEP).min(THAW_UP_TO);
        let thawed = self.flows.thaw_due(most, &self.world);
        for id in thawed.iter().filter(|id| self.flows.get(**id).is_some()) {
            self.states.schedule(*id, self.world.now);
        }
        thawed.len() >= STEP
    }

    pub(super) fn shed(&mut self) {
        let (count, now) = (self.flows.count(), self.world.now);
        if now - self.trimmed >= TRIM_EVERY {
            self.trimmed = now;
            self.flows.trim();
            self.world.history.trim();
            if self.has_frozen_flows() && count >= THAW_UP_TO {
                // Those that were left may have their outcome by now, and the frozen ones need their room.
                self.left_live = 0;
            }
        }
        self.left_live = self.left_live.min(count);
        if count <= self.left_live.max(MOST_SPENT) + STEP {
            return;
        }
        let spare = self.by_worth().into_iter().enumerate().take_while(|(gone, (worth, _))| {
            count - gone
                > match worth {
                    Worth::Spent | Worth::CommonFailure => MOST_SPENT,
                    Worth::Working | Worth::RareFailure => MOST_LIVE,
                    Worth::Waiting | Worth::Example | Worth::Probe => MOST_WAITING,
                }
        });
        spare.for_each(|(_, (_, id))| self.forget(id));
        self.left_live = self.flows.count();
    }

    /// The live flows. Of those that are worth the same, the one that has been idle the longest is first.
    fn by_worth(&self) -> Vec<(Worth, FlowId)> {
        let mut failures = HashMap::<_, usize>::default();
        let all = self.states.iter().filter_map(|(id, state)| {
            let flow = self.flows.get(id)?;
            let kind = (state.counted().and_then(|it| it.report.cause), flow.asked.dst);
            *failures.entry(kind).or_default() += usize::from(kind.0.is_some());
            Some((Worth::of(flow, state, self.world.now), kind, flow.last_seen, id))
        });
        let ranked = all.collect_vec().into_iter().map(|(worth, kind, last_seen, id)| {
            let is_common = worth == Worth::RareFailure && failures[&kind] >= COMMON;
            (if is_common { Worth::CommonFailure } else { worth }, last_seen, id)
        });
        ranked.sorted_unstable().map(|(worth, _, id)| (worth, id)).collect()
    }

    /// Retires a flow before its time. It is counted even if it has no outcome.
    fn forget(&mut self, id: FlowId) {
        let is_uncounted =
            self.is_undecided(id) && !self.flows.get(id).is_some_and(Flow::is_only_a_call);
        self.totals.add_unjudged(is_uncounted.into(), self.world.now);
        self.shed_at = Some(self.world.now);
        let outcome = self.states.get(id).and_then(FlowState::counted).map(|it| it.report.outcome);
        self.flows.keep_trace_of(id, outcome);
        self.retire(id);
    }

    /// Counts flows whose example is unknown, if that may have been forgotten. Otherwise the filter has
    /// left it out, and them too.
    pub(super) fn count_without_example(&mut self, flows: usize) {
        if self.shed_at.is_some_and(|time| self.world.now - time < COUNTS_COME_WITHIN) {
            self.totals.add_unjudged(flows as u64, self.world.now);
        }
    }
}
