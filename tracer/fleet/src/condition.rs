//! A verdict, cut down to fit a Node condition, and read back from one.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use tracer_core::model::{
    cause::Scope,
    report::{ClientKind, Status, Verdict},
    service::Name,
};

/// The type of the Node condition. It is true when the node is degraded or broken, like the
/// kubelet's pressure conditions.
pub const CONDITION: &str = "ServicePathProblem";
const SERVICES_NAMED: usize = 20;
const SUMMARY_LETTERS: usize = 400;
const PEERS_NAMED: usize = 12;
/// The parts of a message, in their order. To an older reader the first two are part of the summary.
const UNREACHABLE: &str = " | cannot reach: ";
const REACHES: &str = " | reaches: ";
const FAILS: &str = " | fails: ";
const WORKS: &str = " | works: ";
const REASONS: [(Status, &str); 4] = [
    (Status::Broken, "Broken"),
    (Status::Degraded, "Degraded"),
    (Status::Healthy, "Healthy"),
    (Status::Unknown, "NoEvidence"),
];

/// What is needed of a verdict to compare it with other nodes'.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VerdictSummary {
    pub status: Status,
    pub summary: String,
    /// The Services that fail, each with its cause.
    pub fails: BTreeMap<String, String>,
    pub works: BTreeSet<String>,
    /// The other nodes that were probed, by their result.
    pub unreachable: BTreeSet<String>,
    pub reaches: BTreeSet<String>,
}

impl VerdictSummary {
    /// For a Node condition. It names a few Services, and only failures of the node or the network.
    pub fn brief(verdict: &Verdict) -> Self {
        Self::of(verdict, Scope::Network, SERVICES_NAMED, PEERS_NAMED)
    }

    pub fn whole(verdict: &Verdict) -> Self {
        Self::of(verdict, Scope::Unknown, usize::MAX, usize::MAX)
    }

    fn of(verdict: &Verdict, last_scope: Scope, services: usize, peers: usize) -> Self {
        let probed = |reached: bool| {
            let matching = verdict.probed_peers.iter().filter(|peer| peer.reached == reached);
            matching.take(peers).map(|peer| peer.node.clone()).collect()
        };
        let with_service = || {
            let failures = verdict.findings.iter().filter(|finding| !finding.cause.is_of_traffic());
            failures.filter_map(|finding| Some((finding.service.as_ref()?, finding)))
        };
        let on_path = with_service().filter(|(_, finding)| finding.scope <= last_scope);
        let fails = on_path.unique_by(|(name, _)| name.as_str()).take(services);
        let troubled: BTreeSet<&Name> = with_service().map(|(name, _)| name).collect();
        let served = verdict
            .targets
            .iter()
            .filter(|target| target.delivered > 0 && target.client != ClientKind::External);
        let works = served
            .filter_map(|target| target.service.as_ref())
            .filter(|name| !troubled.contains(name));
        let works = works.dedup().sorted_by_key(|name| !name.is_vital()).take(services);
        Self {
            status: verdict.status,
            summary: verdict.status_summary.chars().take(SUMMARY_LETTERS).collect(),
            fails: fails
                .map(|(name, finding)| (name.to_string(), finding.cause.to_string()))
                .collect(),
            works: works.map(Name::to_string).collect(),
            unreachable: probed(false),
            reaches: probed(true),
        }
    }

    pub fn unknown(summary: String) -> Self {
        let (fails, works, unreachable, reaches) = Default::default();
        Self { status: Status::Unknown, summary, fails, works, unreachable, reaches }
    }

    pub fn stopped() -> Self {
        Self::unknown("the monitor has stopped".into())
    }

    pub fn parse(reason: &str, message: &str) -> Self {
        let (message, works) = message.split_once(WORKS).unwrap_or((message, ""));
        let (message, fails) = message.split_once(FAILS).unwrap_or((message, ""));
        let (message, reaches) = message.split_once(REACHES).unwrap_or((message, ""));
        let (summary, unreachable) = message.split_once(UNREACHABLE).unwrap_or((message, ""));
        let names = |list: &str| list.split_terminator(", ").map(Into::into).collect();
        let fails = fails
            .split_terminator(", ")
            .filter_map(|entry| entry.strip_suffix(')')?.split_once(" ("));
        Self {
            status: REASONS
                .iter()
                .find(|(_, word)| *word == reason)
                .map_or(Status::Unknown, |(status, _)| *status),
            summary: summary.into(),
            fails: fails.map(|(service, cause)| (service.into(), cause.into())).collect(),
            works: names(works),
            unreachable: names(unreachable),
            reaches: names(reaches),
        }
    }

    pub fn condition_status(&self) -> &'static str {
        match self.status {
            Status::Broken | Status::Degraded => "True",
            Status::Healthy => "False",
            Status::Unknown => "Unknown",
        }
    }

    pub fn reason(&self) -> &'static str {
        REASONS.iter().find(|(status, _)| *status == self.status).map_or("", |(_, word)| word)
    }

    pub fn message(&self) -> String {
        let fails =
            self.fails.iter().map(|(service, cause)| format!("{service} ({cause})")).join(", ");
        let part =
            |head: &str, list: String| if list.is_empty() { list } else { format!("{head}{list}") };
        format!(
            "{}{}{}{}{}",
            self.summary,
            part(UNREACHABLE, self.unreachable.iter().join(", ")),
            part(REACHES, self.reaches.iter().join(", ")),
            part(FAILS, fails),
            part(WORKS, self.works.iter().join(", "))
        )
    }

    /// Whether the difference is worth a write. The summary's counts change all the time.
    pub fn differs_from(&self, other: &Self) -> bool {
        (self.status, &self.fails, &self.unreachable)
            != (other.status, &other.fails, &other.unreachable)
    }

    /// Whether it names a Service or a peer that works, and that `other` does not name.
    pub fn adds_to(&self, other: &Self) -> bool {
        !(self.works.is_subset(&other.works) && self.reaches.is_subset(&other.reaches))
    }

    /// Whether to write an Event: a fault has appeared, changed or gone. Starting, stopping and
    /// idling are not Events.
    pub fn is_an_event_after(&self, last: Option<&Self>) -> bool {
        let is_fault = |verdict_summary: &Self| verdict_summary.status.is_fault();
        (is_fault(self) || last.is_some_and(is_fault))
            && last.is_none_or(|last| self.differs_from(last))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_with_peers_reads_back_whole() {
        let message = "no_reply | cannot reach: n3 | reaches: n2, n4 | works: e/f";
        let read = VerdictSummary::parse("Healthy", message);
        assert_eq!(
            (&*read.summary, read.unreachable.len(), read.reaches.len()),
            ("no_reply", 1, 2)
        );
        assert_eq!(read.message(), message);
    }

    #[test]
    fn a_released_message_reads_back_whole() {
        let message = "no_route on 1 of 3 Services; not this node's fault: no_reply \
            | fails: a/b (no_route), c/d (no_reply) | works: e/f, g/h";
        let verdict_summary = VerdictSummary::parse("Degraded", message);
        assert_eq!(
            (verdict_summary.status, &*verdict_summary.fails["c/d"], verdict_summary.works.len()),
            (Status::Degraded, "no_reply", 2)
        );
        assert_eq!((verdict_summary.reason(), &*verdict_summary.message()), ("Degraded", message));
        assert_eq!(
            VerdictSummary::parse("Later", "anything | fails: at all").status,
            Status::Unknown
        );
    }
}
