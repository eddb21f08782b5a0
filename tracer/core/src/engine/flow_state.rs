//! What the engine keeps beside each live flow, and when it must next review it.

use std::{collections::BTreeSet, time::Duration};

use foldhash::HashMap;
use itertools::Itertools;

use super::repeats::RepeatCount;
use crate::{
    evidence::Answers,
    judge::Judgement,
    model::net::{FlowId, Time},
};

#[derive(Default)]
pub struct FlowState {
    pub answers: Answers,
    /// Its latest judgement.
    pub judgement: Option<Judgement>,
    /// Whether it has been reported. Only then does it count in the verdict.
    pub shown: bool,
    /// Whether other flows may yet change its judgement.
    pub may_improve: bool,
    /// Set once the flow has closed cleanly. It is dropped at this time unless another packet arrives.
    pub expires_at: Option<Time>,
    /// Identical handshakes that were only counted. They get this flow's result once it has one.
    pub repeats: RepeatCount,
    /// When it is to be reviewed.
    due: Option<Time>,
}

impl FlowState {
    /// Its judgement, if that counts in the verdict.
    pub fn counted(&self) -> Option<&Judgement> {
        self.judgement.as_ref().filter(|_| self.shown)
    }

    /// The judgements that count: the flow's own, and that of its repeats.
    pub fn judgements(&self) -> impl Iterator<Item = &Judgement> {
        self.counted().into_iter().chain(self.repeats.judgement())
    }
}

#[derive(Default)]
pub struct FlowStates {
    by_flow: HashMap<FlowId, Box<FlowState>>,
    /// The reviews to come, soonest first.
    queue: BTreeSet<(Time, FlowId)>,
}

impl FlowStates {
    pub fn get(&self, id: FlowId) -> Option<&FlowState> {
        self.by_flow.get(&id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut FlowState> {
        self.by_flow.get_mut(&id).map(Box::as_mut)
    }

    pub fn remove(&mut self, id: FlowId) -> Option<Box<FlowState>> {
        self.by_flow.remove(&id)
    }

    /// All of them, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (FlowId, &FlowState)> {
        self.by_flow.iter().map(|(id, state)| (*id, &**state))
    }

    /// The flows whose state is `wanted`, oldest first.
    pub fn matching(&self, wanted: impl Fn(&FlowState) -> bool) -> Vec<FlowId> {
        let matching = self.by_flow.iter().filter(|(_, state)| wanted(state));
        matching.map(|(id, _)| *id).sorted_unstable().collect()
    }

    /// The judgements that count and are evidence of the time from `start` on, oldest flow first.
    pub fn counted_since(&self, start: Time) -> impl Iterator<Item = &Judgement> {
        let counted = (self.by_flow.iter())
            .flat_map(|(id, state)| state.judgements().map(move |judgement| (id, judgement)));
        let recent = counted.filter(|(_, judgement)| judgement.at >= start);
        recent.sorted_by_key(|(id, _)| **id).map(|(_, judgement)| judgement)
    }

    /// Has a flow reviewed at `time` or sooner. A new flow gets its state here.
    pub fn schedule(&mut self, id: FlowId, time: Time) {
        self.bring_forward(id, time);
    }

    /// Like [`Self::schedule`], for a flow that has had a new event and so must not expire unseen.
    pub fn touch(&mut self, id: FlowId, time: Time) {
        self.bring_forward(id, time).expires_at = None;
    }

    fn bring_forward(&mut self, id: FlowId, time: Time) -> &mut FlowState {
        let state = self.by_flow.entry(id).or_default();
        if state.due.is_none_or(|due| time < due) {
            if let Some(due) = state.due.replace(time) {
                self.queue.remove(&(due, id));
            }
            self.queue.insert((time, id));
        }
        state
    }

    /// Takes the flows that are to be reviewed by `now` off the queue.
    pub fn take_due(&mut self, now: Time) -> Vec<FlowId> {
        let later = self.queue.split_off(&(now + Duration::from_nanos(1), FlowId(0)));
        let due = std::mem::replace(&mut self.queue, later);
        let take = |(_, id): (Time, FlowId)| {
            self.by_flow.get_mut(&id)?.due = None;
            Some(id)
        };
        due.into_iter().filter_map(take).collect()
    }

    /// Frees the memory that a burst of flows took.
    pub fn shrink(&mut self) {
        self.by_flow.shrink_to_fit();
    }
}
