//! The flows that began just as one flow did, and that are only counted under its judgement.

use std::sync::Arc;

use super::{Engine, Output};
use crate::{
    flows::Flow,
    judge::{Judgement, Times},
    model::{
        net::{FlowId, Protocol},
        observation::{RepeatedLookups, Repeats},
        report::Outcome,
    },
    rules,
};

impl Engine {
    /// Gives the flow that they repeated.
    pub(super) fn count_repeats(&mut self, repeats: Repeats) -> Option<FlowId> {
        let Some(id) = self.flows.opened_by(repeats.like) else {
            self.count_without_example(repeats.durations_ns.len());
            return None;
        };
        let (flow, state) = (self.flows.get(id)?, self.states.get_mut(id)?);
        let last = repeats.at;
        state.repeats.add(repeats, flow);
        if state.repeats.judgement.is_none()
            && let Some(judgement) = state.judgement.as_ref().filter(|_| state.shown)
        {
            state.repeats.share(judgement, flow);
        }
        if rules::has_foreign_backend(flow, &self.world) {
            // Flows to a wrong backend that go on are not rule lag, so this may change its judgement.
            self.world.history.to_foreign_pods.extend_to(flow.asked.dst, last);
            self.states.touch(id, self.world.now);
        } else {
            self.outputs.extend(state.repeats.count());
        }
        Some(id)
    }

    /// Gives the flow that they repeated.
    pub(super) fn count_repeated_lookups(&mut self, lookups: &RepeatedLookups) -> Option<FlowId> {
        let id = self.flows.opened_by(lookups.like)?;
        let (flow, is_answered) = (self.flows.get(id)?, self.states.get(id)?.repeats.is_answered);
        let intake = &mut self.intake;
        self.totals.add_traffic(&mut self.world, |world, to| {
            intake.take_repeated_lookups(flow, lookups, is_answered, world, to)
        });
        Some(id)
    }
}

#[derive(Default)]
pub struct RepeatCount {
    /// The judgement of the flow's handshake. Its count is that of the repeats.
    judgement: Option<Judgement>,
    /// Repeats that are not counted yet, because the flow has no judgement.
    waiting: Vec<Repeats>,
    /// Whether any count has come, if only an empty one that announces others.
    pub is_example: bool,
    /// Whether the lookup that they repeat was seen to reach its client.
    is_answered: bool,
}

impl RepeatCount {
    fn add(&mut self, repeats: Repeats, flow: &Flow) {
        self.is_example = true;
        self.is_answered |= flow.lookups.last().is_some_and(|lookup| lookup.answer.is_some());
        self.waiting.extend((!repeats.durations_ns.is_empty()).then_some(repeats));
    }

    /// The judgement that stands for all the repeats, if there are any.
    pub fn judgement(&self) -> Option<&Judgement> {
        self.judgement.as_ref().filter(|shared| shared.count > 0)
    }

    /// Takes the flow's new judgement, unless that is about what happened after its handshake, or about
    /// other lookups from its port.
    pub fn share(&mut self, judgement: &Judgement, flow: &Flow) {
        let (outcome, retried) = (judgement.report.outcome, judgement.report.retried);
        let is_about_later = match flow.proto() {
            _ if !flow.interest.counts() => return,
            Protocol::Tcp => {
                flow.requests().count() > 1 || matches!(outcome, Outcome::Stalled | Outcome::Reset)
            }
            _ if !self.is_example => return,
            _ => {
                self.is_answered
                    && (retried || !matches!(outcome, Outcome::Delivered | Outcome::Misrouted))
            }
        };
        let (count, handshakes, at) = match &self.judgement {
            Some(_) if is_about_later => return,
            Some(shared) => (shared.count, shared.handshakes, shared.at),
            None => (0, None, judgement.at),
        };
        let shared =
            self.judgement.insert(Judgement { count, handshakes, at, ..judgement.clone() });
        if is_about_later {
            let report = Arc::make_mut(&mut shared.report);
            (report.outcome, report.cause, report.retried) = (Outcome::Delivered, None, false);
            (shared.diagnosis, shared.persists) = (None, false);
        }
    }

    /// Counts the repeats that were waiting, if the flow has its judgement.
    pub fn count(&mut self) -> Option<Output> {
        let shared = self.judgement.as_mut()?;
        shared.at = self.waiting.last()?.at;
        let times: Vec<u64> = self.waiting.drain(..).flat_map(|more| more.durations_ns).collect();
        shared.count += times.len() as u64;
        shared.handshakes =
            Times::total(times.iter().copied().map(Times::of).chain(shared.handshakes));
        Some(Output::Repeated(shared.report.clone(), times))
    }
}
