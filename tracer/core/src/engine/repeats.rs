//! The handshakes that went just as one flow's did, and that are only counted under its judgement.

use std::sync::Arc;

use super::Output;
use crate::{
    judge::{Judgement, Times},
    model::{observation::Repeats, report::Outcome},
};

#[derive(Default)]
pub struct RepeatCount {
    /// The judgement of the flow's handshake. Its count is that of the repeats.
    judgement: Option<Judgement>,
    /// Repeats that are not counted yet, because the flow has no judgement.
    waiting: Vec<Repeats>,
}

impl RepeatCount {
    pub fn add(&mut self, repeats: Repeats) {
        self.waiting.push(repeats);
    }

    /// The judgement that stands for all the repeats, if there are any.
    pub fn judgement(&self) -> Option<&Judgement> {
        self.judgement.as_ref().filter(|shared| shared.count > 0)
    }

    /// Takes the flow's new judgement, unless that is about what happened after its handshake.
    pub fn share(&mut self, judgement: &Judgement, syn_was_resent: bool) {
        let is_about_later =
            syn_was_resent || matches!(judgement.report.outcome, Outcome::Stalled | Outcome::Reset);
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
