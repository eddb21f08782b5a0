//! Which other nodes answer the probes that are sent straight to an endpoint of theirs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    judge::Judgement,
    model::{
        cause::{Cause, Scope},
        mode::Mode,
        net::Time,
        report::{Finding, Outcome, ProbedPeer},
        traffic_report::{Culprit, Remote},
    },
};

/// The latest results that are kept for each peer. They cover most of a day.
const KEPT: usize = 1 << 14;
/// A monitor's failures must span this long, so that they are of two rounds of probes.
const TWO_ROUNDS: Duration = Duration::from_millis(2500);

/// What one probe says of the path to its peer.
#[derive(Clone, Copy, PartialEq)]
pub enum PathResult {
    Works,
    Fails,
    /// It has no outcome, or one that is about the endpoint or a policy.
    Unknown,
}

impl PathResult {
    pub fn of(judgement: &Judgement) -> Self {
        let cause = judgement.diagnosis.as_ref().map(|it| (it.cause, it.scope));
        match cause {
            _ if judgement.report.outcome == Outcome::Delivered => Self::Works,
            // The reset came from the endpoint's own kernel.
            Some((Cause::BackendRefused, _)) => Self::Works,
            _ if !judgement.report.outcome.is_failure() || judgement.excuse.is_some() => {
                Self::Unknown
            }
            Some((_, Scope::Node | Scope::Network | Scope::Unknown)) => Self::Fails,
            _ => Self::Unknown,
        }
    }
}

/// When each probe of one peer began, and whether it was answered.
#[derive(Clone, Default)]
struct Score(BTreeMap<Time, bool>);

impl Score {
    fn add(&mut self, results: impl IntoIterator<Item = (Time, bool)>) {
        self.0.extend(results);
        while self.0.len() > KEPT {
            self.0.pop_first();
        }
    }

    /// For each run of failures with no answer among them, the latest first, whether it is long
    /// enough to call the peer unreachable. The first run is empty if the last probe was answered.
    fn outages(&self, mode: Mode) -> Vec<bool> {
        let results = Vec::from_iter(&self.0);
        let is_long = |run: &[(&Time, &bool)]| match run {
            [(first, _), .., (last, _)] => !mode.is_monitor() || **last - **first >= TWO_ROUNDS,
            _ => false,
        };
        results.rsplit(|(_, was_answered)| **was_answered).map(is_long).collect()
    }

    /// None while that is not known.
    fn is_reached(&self, mode: Mode) -> Option<bool> {
        let outages = self.outages(mode);
        (outages[0] || outages.len() > 1).then(|| !outages[0])
    }
}

#[derive(Clone, Default)]
pub struct PeerProbes(BTreeMap<Arc<str>, Score>);

impl PeerProbes {
    pub fn add(&mut self, node: &Arc<str>, result: PathResult, began: Time) {
        if result != PathResult::Unknown {
            self.0.entry(node.clone()).or_default().add([(began, result == PathResult::Works)]);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (node, its) in &other.0 {
            self.0.entry(node.clone()).or_default().add(its.0.clone());
        }
    }

    /// Whether a finding may stand. One about a peer needs that peer to be unreachable now, at every
    /// endpoint. With `or_earlier`, an outage that has ended will do.
    pub fn supports(&self, finding: &Finding, mode: Mode, or_earlier: bool) -> bool {
        let Some(Culprit::Peer(Remote::Node(node))) = &finding.culprit else { return true };
        let outages = self.0.get(node).map(|score| score.outages(mode)).unwrap_or_default();
        outages.iter().take(if or_earlier { usize::MAX } else { 1 }).any(|is_long| *is_long)
    }

    pub fn results(&self, mode: Mode) -> Vec<ProbedPeer> {
        let result = |(node, score): (&Arc<str>, &Score)| {
            Some(ProbedPeer { node: node.to_string(), reached: score.is_reached(mode)? })
        };
        self.0.iter().filter_map(result).collect()
    }
}
