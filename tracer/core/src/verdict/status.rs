//! The node's status. Pod and host clients, and each IP family, are judged separately.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    judge::Judgement,
    model::{
        cause::Scope,
        net::Family,
        report::{ClientKind, Finding, Outcome, Status},
        service::Name,
    },
    world::{BlindSpot, PeerPath},
};

const FAILURES_TO_BREAK: u64 = 3;

/// The node's status, with its grounds.
pub enum Assessment<'a> {
    Broken,
    Degraded,
    Unknown(Unproven<'a>),
    /// With the number of flows that succeeded.
    Healthy(u64),
}

/// Why a node without a fault of its own is not called healthy.
pub enum Unproven<'a> {
    Blind(BlindSpot<'a>),
    NoSuccess,
    /// Some failures may be the node's.
    Unexplained,
    /// Nothing on this path to the other nodes answers.
    SilentPeers(PeerPath, &'a BTreeSet<Arc<str>>),
    /// All flows of this kind of client in this family fail beyond the node.
    NoSuccessOf(ClientKind, Family),
    ProxiedProbes,
    LostEvents,
}

impl Assessment<'_> {
    pub fn status(&self) -> Status {
        match self {
            Self::Broken => Status::Broken,
            Self::Degraded => Status::Degraded,
            Self::Unknown(_) => Status::Unknown,
            Self::Healthy(_) => Status::Healthy,
        }
    }
}

/// What came of the flows on one path to the other nodes.
#[derive(Clone, Default)]
struct PeerScore {
    has_answered: bool,
    silent_nodes: BTreeSet<Arc<str>>,
    silent_services: BTreeSet<Name>,
}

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
    unanswered: u64,
}

#[derive(Clone, Default)]
pub struct Health {
    scores: BTreeMap<(ClientKind, Family, FlowGroup), Score>,
    peers: BTreeMap<PeerPath, PeerScore>,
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
        let unanswered = is_silence_beyond_node(judgement);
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
            score.unanswered += count * u64::from(unanswered);
        }
        self.add_peer(judgement);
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

    /// Takes only what a flow shows of the path to the other nodes.
    pub fn add_peer(&mut self, judgement: &Judgement) {
        let Some(peer) = &judgement.peer else { return };
        let (report, unanswered) = (&judgement.report, is_silence_beyond_node(judgement));
        let score = self.peers.entry(peer.path).or_default();
        score.has_answered |= report.outcome == Outcome::Delivered
            || report.reply.iter().any(|hop| hop.node.is_none())
            || report.handshake_ns.is_some();
        score.silent_nodes.extend(unanswered.then(|| peer.node.clone()));
        let is_of_service = unanswered && judgement.probed_peer.is_none();
        score.silent_services.extend(report.service.clone().filter(|_| is_of_service));
    }

    pub fn merge(&mut self, other: &Self) {
        for (key, theirs) in &other.scores {
            let score = self.scores.entry(*key).or_default();
            score.succeeded += theirs.succeeded;
            score.node_failures += theirs.node_failures;
            score.unanswered += theirs.unanswered;
        }
        for (path, theirs) in &other.peers {
            let score = self.peers.entry(*path).or_default();
            score.has_answered |= theirs.has_answered;
            score.silent_nodes.extend(theirs.silent_nodes.iter().cloned());
            score.silent_services.extend(theirs.silent_services.iter().cloned());
        }
        self.proxied += other.proxied;
        self.proxied_probes += other.proxied_probes;
        self.probed_from.extend(other.probed_from.iter().cloned());
    }

    /// A monitor chooses its own probes, so one that a proxy answers is no gap in what was asked for.
    pub fn judge_as_window(&mut self, broken_lately: bool) {
        (self.broken_lately, self.proxied_probes) = (broken_lately, 0);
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

    pub fn assess<'a>(
        &'a self,
        findings: &[Finding],
        has_gaps: bool,
        blind_spot: Option<BlindSpot<'a>>,
    ) -> Assessment<'a> {
        let any_in = |scope| findings.iter().any(|finding| finding.scope == scope);
        let has_state_fault = findings.iter().any(|finding| finding.cause.is_node_state());
        if has_state_fault || self.is_broken() {
            return Assessment::Broken;
        } else if any_in(Scope::Node) {
            return Assessment::Degraded;
        }
        let succeeded = self.successes(|_, _| true);
        let unproven = (blind_spot.map(Unproven::Blind))
            .or((succeeded == 0).then_some(Unproven::NoSuccess))
            .or(any_in(Scope::Unknown).then_some(Unproven::Unexplained))
            .or_else(|| self.silent_path().filter(|_| any_in(Scope::Network)))
            .or((self.proxied_probes > 0).then_some(Unproven::ProxiedProbes))
            .or(has_gaps.then_some(Unproven::LostEvents));
        unproven.map_or(Assessment::Healthy(succeeded), Assessment::Unknown)
    }

    /// Finds a way out of the node that has only ever gone unanswered. What works another way does not
    /// clear it.
    fn silent_path(&self) -> Option<Unproven<'_>> {
        let peers = self.peers.iter().find(|(_, score)| {
            !score.has_answered && score.silent_nodes.len().max(score.silent_services.len()) > 1
        });
        let clients = || {
            self.scores.iter().find(|((client, _, group), score)| {
                let is_local = *client != ClientKind::External && *group == FlowGroup::All;
                is_local && score.succeeded == 0 && score.unanswered > 0
            })
        };
        (peers.map(|(path, score)| Unproven::SilentPeers(*path, &score.silent_nodes))).or_else(
            || clients().map(|((client, family, _), _)| Unproven::NoSuccessOf(*client, *family)),
        )
    }

    pub fn doubts(&self) -> Option<String> {
        let count = Some(self.proxied).filter(|count| *count > 0)?;
        Some(format!(
            "{count} flows were answered by a proxy in their own pod, which proves nothing"
        ))
    }

    pub fn probed_from(&self) -> Vec<String> {
        self.probed_from.iter().cloned().collect()
    }
}

fn is_silence_beyond_node(judgement: &Judgement) -> bool {
    let scope = judgement.diagnosis.as_ref().map(|diagnosis| diagnosis.scope);
    scope == Some(Scope::Network) && judgement.went_unanswered()
}
