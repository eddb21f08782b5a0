//! Gives one flow its outcome and, if it failed, its cause.

mod excuses;
mod proof;
mod remember;

use std::{sync::Arc, time::Duration};

pub use self::excuses::Excuse;
use self::excuses::{is_after_pod_ended, is_only_shaped, is_rule_lag, is_to_departed_endpoint};
use self::proof::{Proof, despite_gaps};
use crate::{
    evidence::Answers,
    facts::Diagnosis,
    flows::{DropKind, Failure, Flow, Interest, PATIENCE, Path, Progress},
    model::{
        cause::Cause,
        cause::{AppliesTo, Revised, Scope, Shown},
        cluster::Target,
        net::{Protocol, Time},
        packet::Kind,
        query::{Conntrack, Query, Question},
        report::{FlowReport, Outcome},
    },
    rules::{self, Case},
    traffic::{RowKey, RowNames},
    world::{Peer, World},
};

const PERSISTENT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Judgement {
    pub report: Arc<FlowReport>,
    /// Of a failure, or of the first packet of a flow that had to send it again.
    pub diagnosis: Option<Arc<Diagnosis>>,
    pub interest: Interest,
    /// Whether the flow went to a virtual address, such as a ClusterIP.
    pub is_virtual: bool,
    /// Whether it went to an address or a port that no Service has, as those of a scan do.
    pub is_stray: bool,
    /// The other node that its packets left for.
    pub peer: Option<Peer>,
    /// The node whose path it was sent to test.
    pub probed_peer: Option<Arc<str>>,
    /// Why its failure makes no finding, if it makes none.
    pub excuse: Option<Excuse>,
    /// It has no outcome, because its answer may be among events that are missing.
    pub lacks_events: bool,
    /// The time of the flow's latest evidence, whether of success or of failure.
    pub at: Time,
    /// When it sent its first packet that was not answered.
    pub failing_since: Time,
    /// Whether it has kept failing for several seconds.
    pub persists: bool,
    /// When to look again, if no packet comes first.
    pub review: Option<Time>,
    /// How many flows it stands for.
    pub count: u64,
    pub handshakes: Option<Times>,
    /// For a flow that failed of a lost lookup, the row of measured traffic that it counts in.
    pub row: Option<Arc<(RowKey, RowNames)>>,
}

impl Judgement {
    /// Whether the flow failed of a lost lookup, which counts towards `packet_loss`.
    pub fn is_lost_lookup(&self) -> bool {
        self.interest == Interest::Judged
            && self.excuse.is_none()
            && self.report.cause.is_some_and(Cause::is_of_traffic)
    }
}

/// Durations in nanoseconds, added up.
#[derive(Clone, Copy, Debug)]
pub struct Times {
    pub min: u64,
    pub max: u64,
    pub sum: u64,
    pub count: u64,
}

impl Times {
    pub fn of(ns: u64) -> Self {
        Self { min: ns, max: ns, sum: ns, count: 1 }
    }

    pub fn total(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        all.into_iter().reduce(|a, b| Self {
            min: a.min.min(b.min),
            max: a.max.max(b.max),
            sum: a.sum + b.sum,
            count: a.count + b.count,
        })
    }
}

/// Gives the judgement, or the query that must be answered first.
pub fn judge(flow: &mut Flow, answers: &Answers, world: &World) -> Result<Judgement, Query> {
    let progress = flow.progress(world);
    if !matches!(progress, Progress::WaitingUntil(_) | Progress::Proxied | Progress::NoTest) {
        find_backend(flow, answers)?;
    }
    let flow = &*flow;
    let case = |failure| Case::new(flow, failure, world, answers);
    let answer = flow.last_answer();
    let answered = flow
        .requests()
        .rfind(|path| answer.is_none_or(|answer| path.started() <= answer.started()));
    let mut paths = (answered.or(flow.requests().next()), answer.or(flow.replies().next_back()));
    let mut review = flow.next_review(world.now);

    let (mut outlived_its_pod, mut lacks_events) = (false, false);
    let applies_to = |diagnosis: &Diagnosis| diagnosis.cause.traits().applies_to;
    let (outcome, diagnosis) = match progress {
        Progress::WaitingUntil(time) => {
            review = Some(time);
            (Outcome::Pending, None)
        }
        Progress::Proxied => (Outcome::Proxied, None),
        Progress::NoTest => (Outcome::Sent, None),
        Progress::Succeeded
            if rules::has_foreign_backend(flow, world) && !case(Failure::Silent).was_rule_lag() =>
        {
            let diagnosis = rules::diagnose(&case(Failure::Silent))?;
            match diagnosis.filter(|diagnosis| applies_to(diagnosis) == AppliesTo::Answered) {
                Some(diagnosis) => (Outcome::Misrouted, Some(diagnosis)),
                None => (Outcome::Delivered, None),
            }
        }
        Progress::Succeeded if let Some(found) = rules::misdelivered(&case(Failure::Silent)) => {
            (Outcome::Misrouted, Some(found))
        }
        Progress::Succeeded if flow.was_retried() => {
            (Outcome::Delivered, rules::diagnose(&first_try(case(Failure::Silent)))?)
        }
        Progress::Succeeded => (Outcome::Delivered, None),
        Progress::OneWay => {
            let case = one_way(case(Failure::Silent));
            paths.0 = case.request;
            match rules::diagnose(&case)?.filter(|found| applies_to(found) != AppliesTo::TwoWay) {
                Some(diagnosis) => (outcome_of(&case, Some(&diagnosis)), Some(diagnosis)),
                None => (Outcome::Sent, None),
            }
        }
        Progress::Failed(failure) if is_only_shaped(&case(failure)) => (Outcome::Delivered, None),
        Progress::Failed(failure) => {
            let case = case(failure);
            match despite_gaps(&case)? {
                Proof::Missing => {
                    lacks_events = true;
                    // Its latest request may yet go unanswered for long enough.
                    let is_waiting = world.now - flow.last_seen < 2 * PATIENCE;
                    review = is_waiting.then(|| world.now + PATIENCE / 4);
                    (Outcome::Pending, None)
                }
                Proof::Stands(diagnosis) if flow.is_only_a_call() => {
                    match diagnosis.filter(|found| applies_to(found) == AppliesTo::Unsent) {
                        Some(diagnosis) => (Outcome::Refused, Some(diagnosis)),
                        None => (Outcome::Pending, None),
                    }
                }
                Proof::Stands(diagnosis) => {
                    paths = (case.request, case.reply);
                    let is_in_scope = matches!(flow.interest, Interest::Judged | Interest::Peer);
                    let diagnosis =
                        diagnosis.or_else(|| is_in_scope.then(|| rules::unexplained(&case)));
                    outlived_its_pod = is_after_pod_ended(&case, diagnosis.as_ref());
                    (outcome_of(&case, diagnosis.as_ref()), diagnosis.filter(|_| !outlived_its_pod))
                }
            }
        }
    };

    let cause = diagnosis.as_ref().map(|diagnosis| diagnosis.cause);
    let sent = paths.0.map_or(flow.started, Path::started);
    let excuse = match cause {
        _ if outlived_its_pod || is_to_departed_endpoint(flow, world) => Some(Excuse::PodEnded),
        Some(cause) if flow.ignores(cause, world) => Some(Excuse::Ignored),
        Some(cause) if is_rule_lag(&case(Failure::Silent), cause, sent) => Some(Excuse::RuleLag),
        _ => None,
    };
    // A socket may go on sending long after the packet that failed.
    let failed = match outcome {
        Outcome::Stalled | Outcome::Reset => flow.last_seen,
        _ => paths.1.map_or(sent, |reply| reply.started().max(sent)),
    };
    let failing_since = if outcome.is_failure() { flow.failing_since() } else { flow.last_seen };
    let report = flow.report((outcome, cause.filter(|_| outcome.is_failure())), paths, world);
    // Another node's probe is no client's call, so it is held against no Service.
    let is_own_fault = diagnosis.as_ref().is_some_and(|found| found.scope == Scope::Node);
    let interest =
        if flow.is_probe_by_peer() && !is_own_fault { Interest::Shown } else { flow.interest };
    Ok(Judgement {
        count: 1,
        row: None,
        handshakes: report.handshake_ns.map(Times::of),
        report: Arc::new(report),
        diagnosis: diagnosis.map(Arc::new),
        interest,
        is_virtual: flow.target.is_virtual(),
        is_stray: flow.probe.is_none()
            && world.cluster.state.services.is_some()
            && flow.target.port().is_none()
            && !matches!(flow.target, Target::LocalResolver),
        peer: case(Failure::Silent).peer(),
        probed_peer: flow.probed_peer.clone(),
        lacks_events,
        excuse,
        at: match flow.proto() {
            // Silence is a failure only once it has lasted.
            _ if outcome.is_failure() => failed.max(world.now.min(failing_since + PATIENCE)),
            Protocol::Udp | Protocol::Icmp => answer.map_or(flow.last_seen, Path::started),
            _ => flow.established.unwrap_or(flow.started),
        },
        failing_since,
        persists: outcome.is_failure() && failed - failing_since >= PERSISTENT,
        review,
    })
}

/// Asks conntrack for the backend if no hop showed it. A packet for a backend on the host's own
/// network passes no hook after its translation.
fn find_backend(flow: &mut Flow, answers: &Answers) -> Result<(), Query> {
    let stayed = flow.requests().next().is_some() && !flow.requests().any(Path::is_settled);
    if flow.target.is_virtual() && flow.backend().is_none() && stayed {
        let query = Conntrack { tuple: flow.asked }.into();
        let entry =
            Conntrack::reply(answers.get(&query).ok_or(query.clone())?).and_then(Option::as_ref);
        flow.tracked_backend =
            entry.map(|entry| entry.reply.src).filter(|backend| *backend != flow.asked.dst);
    }
    Ok(())
}

/// The case of the first packet of a flow that had to send it again.
fn first_try(mut case: Case<'_>) -> Case<'_> {
    let flow = case.flow;
    let resent = |path: &&Path| {
        flow.requests().any(|later| later.started() > path.started() && is_copy(path, later))
    };
    case.request = flow.requests().find(resent);
    let before_retry = |reply: &&Path| {
        !flow.reaches_client(reply) && Some(reply.started()) > case.request.map(Path::started)
    };
    case.reply = flow.replies().find(before_retry);
    case
}

fn is_copy(path: &Path, later: &Path) -> bool {
    path.kind() == later.kind() && (path.kind() != Kind::Syn || path.key() == later.key())
}

/// The case of a UDP flow that expects no reply. One datagram that got through shows that the path
/// works.
fn one_way(mut case: Case<'_>) -> Case<'_> {
    let passed =
        case.flow.requests().rfind(|path| path.is_settled() && path.fatal_drop().is_none());
    case.request = passed.or(case.request);
    case
}

fn outcome_of(case: &Case<'_>, diagnosis: Option<&Diagnosis>) -> Outcome {
    let by_node = case.loss().is_some_and(|loss| !matches!(loss.kind, DropKind::Netfilter(_)));
    match case.failure {
        _ if diagnosis.is_some_and(|found| found.cause.traits().outcome != Shown::AsSeen) => {
            Outcome::Misrouted
        }
        Failure::Reset => Outcome::Reset,
        Failure::Stalled(_) => Outcome::Stalled,
        // The node's own ICMP error only reports its drop.
        Failure::Refused if by_node => Outcome::Dropped,
        Failure::Refused | Failure::NeverSent => Outcome::Refused,
        Failure::Untranslated => Outcome::Misrouted,
        Failure::Lookup if case.flow.lookup_error().is_some() => Outcome::Refused,
        Failure::Silent | Failure::Lookup
            if case.loss().is_some() || rules::ended_in_switch(case).is_some() =>
        {
            Outcome::Dropped
        }
        Failure::Silent | Failure::Lookup => Outcome::Unanswered,
    }
}

impl Judgement {
    /// Whether other flows may yet change it.
    pub fn may_improve(&self) -> bool {
        let is_revised = |diagnosis: &Arc<Diagnosis>| {
            let is_in_doubt = !diagnosis.certain || self.report.outcome == Outcome::Stalled;
            match diagnosis.cause.traits().revised {
                Revised::InDoubt => is_in_doubt,
                Revised::Usual => is_in_doubt || self.report.proto == Protocol::Udp,
                Revised::Always => true,
            }
        };
        self.report.outcome.is_failure() && self.diagnosis.as_ref().is_none_or(is_revised)
    }
}
