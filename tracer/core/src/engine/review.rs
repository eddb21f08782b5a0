//! One review of one flow: judge it, remember it, report it, and decide when to look again.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::{Engine, Output, Phase, flow_state::FlowState};
use crate::{
    evidence::Asked,
    flows::{Client, Flow, Interest, SETTLE},
    judge::{Judgement, judge},
    model::{
        cause::Cause,
        net::{FlowId, Time},
        report::{FlowReport, Outcome},
    },
    rules,
    world::World,
};

/// The longest wait before a busy flow is first judged, and the interval between reviews of a
/// judgement that may change.
const REVIEW: Duration = Duration::from_secs(1);

impl Engine {
    pub(super) fn review(&mut self, id: FlowId) {
        let Some(mut judgement) = self.judge_with_evidence(id) else { return };
        self.count_lookups(id, &mut judgement);
        let is_crowded = self.flows.is_crowded(&self.world);
        let (Some(flow), Some(state)) = (self.flows.get(id), self.states.get_mut(id)) else {
            return;
        };
        let is_foreign = rules::has_foreign_backend(flow, &self.world);
        judgement.remember(flow, is_foreign, &mut self.world.history);

        // Only what this node saw decides when it looks again, so that a replay asks what the live run did.
        let next = NextReview::after(
            &judgement,
            flow,
            &self.world,
            is_crowded && !state.repeats.is_example,
        );
        let waits = judgement.report.outcome == Outcome::Pending && judgement.review.is_some();
        state.may_improve = judgement.may_improve();
        state.expires_at = (next.is_only_to_expire && !is_foreign).then_some(next.expiry);

        self.crossing.iter_mut().for_each(|crossing| crossing.note(flow, &judgement));
        let judgement = self.peers.complete(judgement, flow, &self.world);

        let (was_shown, has_ended) = (state.shown, self.phase != Phase::Running);
        report(judgement, flow, state, &self.world, has_ended, &mut self.outputs);
        self.concluded += u64::from(state.shown && !was_shown && flow.interest.counts());
        self.outputs.extend(state.repeats.count());

        if self.world.now >= next.expiry && !has_ended {
            self.retire(id);
        } else if !(waits && !has_ended && self.set_aside(id, next.at)) {
            self.states.schedule(id, next.at);
        }
    }

    fn count_lookups(&mut self, id: FlowId, judgement: &mut Judgement) {
        let Some(flow) = self.flows.get_mut(id).filter(|flow| !flow.lookups.is_empty()) else {
            return;
        };
        let intake = &mut self.intake;
        let row = intake.row_of(flow, flow.destination(), &self.world);
        let queries = (self.totals)
            .add_traffic(&mut self.world, |world, to| intake.take_lookups(flow, &row, world, to));
        judgement.row =
            judgement.report.cause.is_some_and(Cause::is_of_traffic).then(|| Arc::new(row));
        self.ask_for_traffic(queries);
    }

    /// None if the flow must wait: for its packets' further hops, or for the host's answer.
    fn judge_with_evidence(&mut self, id: FlowId) -> Option<Judgement> {
        let (flow, state) = (self.flows.get_mut(id)?, self.states.get_mut(id)?);
        let (now, is_running) = (self.world.now, self.phase == Phase::Running);
        let is_settling = now - flow.last_seen < SETTLE && now - flow.started < REVIEW;
        if is_running && is_settling && state.judgement.is_none() {
            self.states.schedule(id, now + SETTLE);
            return None;
        }
        self.intake.link_retries(flow);
        loop {
            let query = match judge(flow, &state.answers, &self.world) {
                Ok(judgement) => return Some(judgement),
                Err(query) => query,
            };
            match self.evidence.ask(&query, id, is_running.then_some(flow.started), now) {
                Asked::Answered(answer) => {
                    state.answers.insert(query, answer);
                    continue;
                }
                Asked::Send => self.outputs.push_back(Output::Query(query)),
                Asked::Pending => {}
                Asked::NotBefore(time) => self.states.schedule(id, time),
            }
            return None;
        }
    }

    /// Stops following a flow, and keeps only its count.
    pub(super) fn retire(&mut self, id: FlowId) {
        self.flows.remove(id);
        for judgement in self.states.remove(id).iter().flat_map(|state| state.judgements()) {
            self.totals.retire(judgement);
        }
    }
}

/// When a flow is looked at again, if no packet comes first.
struct NextReview {
    at: Time,
    /// When it is no longer followed.
    expiry: Time,
    /// It has closed cleanly, so nothing is left to judge.
    is_only_to_expire: bool,
}

impl NextReview {
    fn after(judgement: &Judgement, flow: &Flow, world: &World, is_crowded: bool) -> Self {
        let outcome = judgement.report.outcome;
        let expiry = if is_crowded && flow.is_over(outcome) {
            world.now
        } else {
            flow.last_seen + flow.lifetime(outcome, world)
        };
        let for_other_flows = judgement.may_improve().then(|| world.now + REVIEW);
        let wanted = judgement.review.into_iter().chain(for_other_flows).min();
        Self {
            at: wanted.map_or(expiry, |time| time.min(expiry)),
            expiry,
            is_only_to_expire: wanted.is_none()
                && outcome == Outcome::Delivered
                && flow.is_closed(),
        }
    }
}

/// Stores a flow's new judgement, and outputs it if it differs from the last.
fn report(
    mut judgement: Judgement,
    flow: &Flow,
    state: &mut FlowState,
    world: &World,
    has_ended: bool,
    outputs: &mut VecDeque<Output>,
) {
    let was_shown = state.shown;
    let failure =
        state.judgement.as_mut().filter(|old| was_shown && old.report.outcome.is_failure());
    if let Some(failure) = failure {
        if failure.outlasts(&judgement, flow, world) {
            failure.at = failure.at.max(flow.last_seen);
            return;
        } else if judgement.report.outcome.is_failure() {
            judgement.at = judgement.at.max(failure.at);
        }
    }
    let new = &judgement.report;
    // A flow that is only waiting for its next reply keeps the outcome that it had.
    if state.shown && new.outcome == Outcome::Pending && !judgement.lacks_events {
        return;
    }
    let old = state.counted().map(|old| &*old.report);
    let is_wanted =
        state.shown || (is_worth_showing(flow, new.outcome, has_ended) && flow.is_in_view(world));
    if is_wanted && old.is_none_or(|old| differ(old, new)) {
        if world.mode.is_monitor() && flow.interest.counts() {
            if old.is_none_or(|old| !old.outcome.is_failure() && new.outcome.is_failure()) {
                outputs.push_back(Output::Counted(new.clone()));
            }
            state.repeats.share(&judgement, flow);
        }
        state.shown = true;
        outputs.push_back(match flow.interest {
            Interest::Control(_) => Output::Control(new.clone()),
            Interest::Judged | Interest::Shown | Interest::Upstream | Interest::Peer => {
                Output::Flow(new.clone())
            }
        });
    }
    state.judgement = Some(judgement);
}

/// Whether two reports of one flow differ in more than detail.
fn differ(old: &FlowReport, new: &FlowReport) -> bool {
    let essence = |report: &FlowReport| {
        (report.outcome, report.cause, report.backend, report.retried, report.dns.len().min(2))
    };
    essence(old) != essence(new)
}

fn is_worth_showing(flow: &Flow, outcome: Outcome, has_ended: bool) -> bool {
    match flow.interest {
        // The host has queries of its own, which are no resolver's upstream.
        Interest::Upstream => outcome.is_failure() && flow.client != Client::Host,
        // A connection from before the run is followed only for the sake of its stalls and resets.
        _ if flow.predates_run && flow.proto().has_handshake() => outcome.is_failure(),
        _ if flow.is_only_a_call() => outcome.is_failure(),
        _ => outcome != Outcome::Pending || has_ended,
    }
}
