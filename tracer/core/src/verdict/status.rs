//! The node's status. Pod and host clients, and each IP family, are judged separately.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::{
    facts::some_of,
    judge::Judgement,
    model::{
        cause::{Cause, Scope, Sign},
        net::Family,
        report::{ClientKind, Finding, Outcome, Status, TargetResult},
    },
};

const FAILURES_TO_BREAK: u64 = 3;
const SILENT_PEERS_TO_DEGRADE: usize = 2;

/// The flows over which "failures and no success" is counted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FlowGroup {
    All,
    /// Reaching an endpoint directly does not make up for Services that fail.
    Services,
    Api,
    Dns,
}

#[derive(Clone, Copy, Default)]
struct Score {
    succeeded: u64,
    node_failures: u64,
}

#[derive(Clone, Default)]
pub struct Health {
    scores: BTreeMap<(ClientKind, Family, FlowGroup), Score>,
    /// Whether each peer node that was tried has answered.
    peers: BTreeMap<String, bool>,
    unexplained: u64,
    proxied: u64,
    proxied_probes: u64,
    probed_from: BTreeSet<String>,
    /// The latest part of a window is broken, whatever came before it.
    broken_lately: bool,
}

impl Health {
    pub fn add(&mut self, judgement: &Judgement) {
        let (report, count) = (&judgement.report, judgement.count);
        let delivered = report.outcome == Outcome::Delivered;
        let scope = judgement.diagnosis.as_ref().map(|diagnosis| diagnosis.scope);
        let node_failure = report.outcome.is_failure() && scope == Some(Scope::Node);
        let service = report.service.as_ref().filter(|_| judgement.is_virtual);
        let groups = [
            Some(FlowGroup::All),
            judgement.is_virtual.then_some(FlowGroup::Services),
            service.filter(|name| name.is_api_service()).map(|_| FlowGroup::Api),
            service.filter(|name| name.is_dns_service()).map(|_| FlowGroup::Dns),
        ];
        for group in groups.into_iter().flatten() {
            let score =
                self.scores.entry((report.client, Family::of(report.dst.ip()), group)).or_default();
            score.succeeded += count * u64::from(delivered);
            score.node_failures += count * u64::from(node_failure);
        }
        let answered = delivered
            || report.reply.iter().any(|hop| hop.node.is_none())
            || report.handshake_ns.is_some();
        if let Some(peer) = judgement.peer.as_ref().filter(|_| {
            answered || report.cause.is_some_and(|cause| cause.traits().sign == Sign::Silence)
        }) {
            *self.peers.entry(peer.clone()).or_default() |= answered;
        }
        let vanished = report.outcome.is_failure()
            && report.outcome != Outcome::Refused
            && report.cause.is_none();
        self.unexplained += count * u64::from(vanished);
        self.proxied += count * u64::from(report.outcome == Outcome::Proxied);
        self.proxied_probes +=
            count * u64::from(report.outcome == Outcome::Proxied && report.probe.is_some());
        if report.probe.is_some() {
            let unnamed = || {
                if report.client == ClientKind::Host {
                    "host".into()
                } else {
                    report.src.ip().to_string()
                }
            };
            self.probed_from.insert(report.pod.as_ref().map_or_else(unnamed, ToString::to_string));
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (key, theirs) in &other.scores {
            let score = self.scores.entry(*key).or_default();
            score.succeeded += theirs.succeeded;
            score.node_failures += theirs.node_failures;
        }
        for (peer, answered) in &other.peers {
            *self.peers.entry(peer.clone()).or_default() |= answered;
        }
        self.unexplained += other.unexplained;
        self.proxied += other.proxied;
        self.proxied_probes += other.proxied_probes;
        self.probed_from.extend(other.probed_from.iter().cloned());
    }

    /// A monitor chooses its own probes, and one odd flow in a minute is no news to it.
    pub fn judge_as_window(&mut self, broken_lately: bool) {
        (self.broken_lately, self.proxied_probes) = (broken_lately, 0);
        if self.unexplained < FAILURES_TO_BREAK {
            self.unexplained = 0;
        }
    }

    fn successes(&self, wanted: impl Fn(ClientKind, Family) -> bool) -> u64 {
        let all = self.scores.iter().filter(|((client, family, group), _)| {
            *group == FlowGroup::All && wanted(*client, *family)
        });
        all.map(|(_, score)| score.succeeded).sum()
    }

    pub fn is_broken(&self) -> bool {
        self.broken_lately
            || self.scores.iter().any(|((client, family, _), score)| {
                // Arrivals that fail beside local clients that work leave the node of some use.
                let others_work = *client == ClientKind::External
                    && self.successes(|_, other| other == *family) > 0;
                score.node_failures >= FAILURES_TO_BREAK && score.succeeded == 0 && !others_work
            })
    }

    /// The status, and one line that says why.
    pub fn status(
        &self,
        findings: &[Finding],
        targets: &[TargetResult],
        has_gaps: bool,
    ) -> (Status, String) {
        let of_node = findings.iter().filter(|finding| finding.scope == Scope::Node).collect_vec();
        let has_state_fault = of_node.iter().any(|finding| finding.cause.is_node_state());
        let isolated = self.peers.len() >= SILENT_PEERS_TO_DEGRADE
            && !self.peers.values().any(|answered| *answered)
            && findings.iter().any(|finding| finding.scope == Scope::Network);
        let succeeded = self.successes(|_, _| true);
        let elsewhere =
            match findings.iter().filter(|finding| finding.scope != Scope::Node).collect_vec() {
                others if others.is_empty() => String::new(),
                others => format!("; not this node's fault: {}", causes(&others, targets)),
            };
        let (status, why) = if has_state_fault || self.is_broken() {
            (Status::Broken, causes(&of_node, targets))
        } else if !of_node.is_empty() {
            (Status::Degraded, causes(&of_node, targets))
        } else if isolated {
            (Status::Degraded, format!("no peer node answers: {}", some_of(self.peers.keys())))
        } else if succeeded == 0 {
            (
                Status::Unknown,
                if targets.is_empty() {
                    "no flow was seen"
                } else {
                    "no flow proves that the path works"
                }
                .into(),
            )
        } else if self.proxied_probes > 0 {
            (Status::Unknown, "some probes only reached their pod's proxy".into())
        } else if self.unexplained > 0 || has_gaps {
            (Status::Unknown, "some flows succeeded, but not all could be followed".into())
        } else {
            (Status::Healthy, works(succeeded, targets))
        };
        (status, why + &elsewhere)
    }

    pub fn doubts(&self) -> impl Iterator<Item = String> {
        let unexplained = format!("{} flows failed, and no hook saw why", self.unexplained);
        let proxied = format!(
            "{} flows were answered by a proxy in their own pod, which proves nothing",
            self.proxied
        );
        [(self.unexplained > 0).then_some(unexplained), (self.proxied > 0).then_some(proxied)]
            .into_iter()
            .flatten()
    }

    pub fn probed_from(&self) -> Vec<String> {
        self.probed_from.iter().cloned().collect()
    }
}

/// Such as "vip_not_translated on 1 of 14 Services".
fn causes(findings: &[&Finding], targets: &[TargetResult]) -> String {
    let tried = targets.iter().filter_map(|target| target.service.as_ref()).dedup().count();
    let describe = |cause: Cause| {
        let services = findings
            .iter()
            .filter(|finding| finding.cause == cause && finding.service.is_some())
            .count();
        if services == 0 {
            cause.to_string()
        } else {
            format!("{cause} on {services} of {tried} Services")
        }
    };
    findings.iter().map(|finding| finding.cause).unique().map(describe).join(", ")
}

fn works(succeeded: u64, targets: &[TargetResult]) -> String {
    let mut summary = format!(
        "the path works: {succeeded} flow{} succeeded",
        if succeeded == 1 { "" } else { "s" }
    );
    let times = targets
        .iter()
        .filter_map(|target| target.handshake_ns)
        .flat_map(|spread| [spread.min, spread.max]);
    if let Some((min, max)) = times.minmax().into_option() {
        let [min, max] = [min, max]
            .map(|ns| crate::model::net::Brief(std::time::Duration::from_nanos(ns)).to_string());
        summary += &if min == max {
            format!(", handshake {min}")
        } else {
            format!(", handshakes {min} to {max}")
        };
    }
    summary
}
