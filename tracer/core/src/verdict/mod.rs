//! Adds judged flows up into findings and the node's status.

mod baseline;
mod findings;
mod groups;
mod peer_probes;
mod status;
mod strict;
mod summary;
mod targets;
mod window;

use std::sync::Arc;

use itertools::Itertools;
pub use window::Window;

use self::peer_probes::{PathResult, PeerProbes};
use crate::{
    flows::{Interest, PING_IS_NO_TEST},
    judge::{Excuse, Judgement},
    model::{
        net::{Brief, Protocol, Time},
        observation::Hook,
        report::{ChangeReport, ClusterReport, FailedSplit, Finding, Outcome, Verdict},
    },
    traffic::{TrafficFinding, TrafficTally},
    world::World,
};

/// The time that a tally covers, which decides how much it may hold.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Extent {
    #[default]
    Run,
    /// A monitor's window, and each of the slices that it is added up from.
    Window,
    Slice,
}

#[derive(Clone, Default)]
pub struct Tally {
    flows: u64,
    /// Every failure that has a cause counts here as in a finding, whatever a window makes of it.
    failed: FailedSplit,
    pending: u64,
    /// The flows that were forgotten before they had an outcome.
    unjudged: u64,
    has_ping_to_vip: bool,
    findings: findings::Findings,
    targets: targets::Targets,
    health: status::Health,
    peer_probes: PeerProbes,
    pub traffic: TrafficTally,
    /// The failed flows that count towards a finding about traffic, if there is one.
    lost_flows: u64,
}

impl Tally {
    fn new(extent: Extent) -> Self {
        Self {
            findings: findings::Findings::new(extent),
            targets: targets::Targets::new(extent),
            traffic: TrafficTally::new(extent),
            ..Self::default()
        }
    }

    pub fn add_pending(&mut self, flows: u64) {
        (self.flows, self.pending) = (self.flows + flows, self.pending + flows);
    }

    pub fn add_unjudged(&mut self, flows: u64) {
        (self.flows, self.unjudged) = (self.flows + flows, self.unjudged + flows);
    }

    pub fn add(&mut self, judgement: &Judgement) {
        let count = judgement.count;
        let outcome = judgement.report.outcome;
        if let Interest::Control(address) = judgement.interest {
            return self.targets.add_control(address, &judgement.report);
        }
        self.flows += count;
        self.has_ping_to_vip |= judgement.is_virtual && judgement.report.proto == Protocol::Icmp;
        if let Some(node) = &judgement.probed_peer {
            return self.add_peer_probe(node, judgement);
        }
        let part = match judgement.excuse {
            _ if judgement.interest != Interest::Judged => &mut self.failed.not_in_scope,
            Some(Excuse::RuleLag) => &mut self.failed.rule_lag,
            Some(Excuse::PodEnded) => &mut self.failed.pod_ended,
            Some(Excuse::Ignored) => &mut self.failed.ignored,
            None => &mut self.failed.in_finding,
        };
        *part += count * u64::from(outcome.is_failure());
        self.pending += count * u64::from(outcome == Outcome::Pending);
        if judgement.interest != Interest::Upstream {
            self.targets.add(judgement);
        }
        if judgement.interest == Interest::Judged && judgement.excuse.is_none() {
            self.findings.add(judgement);
            self.health.add(judgement);
        }
        if judgement.is_lost_lookup() {
            self.traffic.add_lost_flow(judgement);
            self.lost_flows += count;
        }
    }

    /// Such a probe says nothing of its endpoint's Service, and its success proves no Service's path.
    fn add_peer_probe(&mut self, node: &Arc<str>, judgement: &Judgement) {
        let result = PathResult::of(judgement);
        self.peer_probes.add(node, result, judgement.report.started);
        self.health.add_peer(judgement);
        let part = match (result, judgement.excuse) {
            (PathResult::Fails, _) => &mut self.failed.in_finding,
            (_, Some(Excuse::Ignored)) => &mut self.failed.ignored,
            (_, Some(Excuse::PodEnded)) => &mut self.failed.pod_ended,
            _ => &mut self.failed.not_in_scope,
        };
        *part += judgement.count * u64::from(judgement.report.outcome.is_failure());
        if result == PathResult::Fails {
            self.findings.add(judgement);
        }
    }

    fn merge(&mut self, other: &Self) {
        self.peer_probes.merge(&other.peer_probes);
        self.flows += other.flows;
        self.failed += other.failed;
        self.pending += other.pending;
        self.unjudged += other.unjudged;
        self.has_ping_to_vip |= other.has_ping_to_vip;
        self.findings.merge(&other.findings);
        self.targets.merge(&other.targets);
        self.health.merge(&other.health);
        self.traffic.merge(&other.traffic);
        self.lost_flows += other.lost_flows;
    }

    /// `earlier` are the findings about traffic that parts of the run had, and the whole may lack.
    pub fn verdict(&self, world: &World, lost: u64, earlier: Vec<TrafficFinding>) -> Verdict {
        // A monitor's recording is read for what happened, also if that is over.
        let counts =
            |it: &Finding| self.peer_probes.supports(it, world.mode, world.mode.is_monitor());
        let verdict = self.verdict_of(world, lost, Time(0), counts, Vec::new());
        let mut verdict = self.with_traffic(verdict, world, earlier);
        if world.is_strict {
            strict::apply(&mut verdict, world);
        }
        if let Some(baseline) = world.view.baseline.as_ref().or(world.baseline.as_ref()) {
            baseline.compare(&mut verdict, &world.cluster);
        }
        verdict
    }

    /// Adds the measures and their findings, which come last and leave the status as it is.
    fn with_traffic(
        &self,
        mut verdict: Verdict,
        world: &World,
        earlier: Vec<TrafficFinding>,
    ) -> Verdict {
        let all = self.traffic.findings(world).into_iter().chain(earlier);
        let found = (all.filter(|found| !found.is_outranked(&verdict.findings, &verdict.targets)))
            .unique_by(|found| (found.finding.cause, found.finding.subject()))
            .sorted_by_key(|found| (found.finding.scope, found.finding.cause))
            .collect_vec();
        // A window's finding and the whole run's may count the same flows.
        let in_finding = self.lost_flows.min(found.iter().map(|found| found.lost_flows).sum());
        verdict.failed_split.in_finding += in_finding;
        verdict.failed_split.under_threshold -= in_finding;
        let found = found.into_iter().map(|found| found.finding).collect_vec();
        verdict.status_summary = verdict.summary.clone();
        verdict.summary = summary::with_traffic(&verdict, &found);
        verdict.findings.extend(found);
        self.traffic.add_to_targets(&mut verdict.targets);
        (verdict.peers, verdict.queues) =
            (self.traffic.peer_reports(), self.traffic.queue_reports());
        verdict.not_seen.extend(self.traffic.not_seen());
        verdict
    }

    /// With the node's changes from `start` on, and only the findings that `counts` accepts. `held`
    /// are earlier findings, which stand although their flows are not in this tally.
    fn verdict_of(
        &self,
        world: &World,
        lost: u64,
        start: Time,
        counts: impl Fn(&Finding) -> bool,
        mut held: Vec<Finding>,
    ) -> Verdict {
        let targets = self.targets.results(world);
        let (mut findings, few): (Vec<_>, Vec<_>) =
            self.findings.list(self.flows, &targets, world).into_iter().partition(counts);
        held.retain(|old| findings.iter().all(|new| window::key(new) != window::key(old)));
        findings.append(&mut held);
        findings.sort_by_key(|finding| finding.scope);
        let under_threshold =
            few.iter().filter(|f| !f.retried).map(|f| f.count).sum::<u64>() + self.lost_flows;
        let in_finding = self.failed.in_finding - under_threshold;
        let failed_split = FailedSplit { in_finding, under_threshold, ..self.failed };
        let has_gaps = lost > 0 || self.unjudged > 0 || world.has_unrecorded_time(start);
        let assessment = self.health.assess(&findings, has_gaps, world.blind_spot(start));
        let status = assessment.status();
        let summary = summary::line(&assessment, &findings, &targets, failed_split);
        let origin = world.cluster.state.origin.as_ref();
        let blind = world.blind.iter().map(|(sentence, _)| sentence).chain(&world.untested);
        let mut not_seen: Vec<String> =
            blind.chain(origin.iter().flat_map(|origin| &origin.gaps)).cloned().collect();
        not_seen.extend(unjudged(world));
        let node = world.cluster.node(&world.run.node);
        not_seen.extend(world.uplinks.unused_ipv6(&world.host, node).map(|ip| {
            format!("the Node lists {ip}, but the node has no IPv6 address or route, so only IPv4 is judged")
        }));
        not_seen.extend(world.audit.not_seen(world));
        not_seen.extend(self.health.doubts());
        not_seen.extend(self.has_ping_to_vip.then(|| PING_IS_NO_TEST.into()));
        if self.pending > 0 {
            not_seen.push(format!("{} flows had no outcome yet when the run ended", self.pending));
        }
        if self.unjudged > 0 {
            not_seen.push(format!(
                "the outcome of {} flows, since too many were waiting at once",
                self.unjudged
            ));
        }
        if lost > 0 {
            not_seen
                .push(format!("{lost} events were lost, so silence in that time proves nothing"));
        }
        Verdict {
            node: world.run.node.clone(),
            time: world.wall_time(world.now),
            status,
            flows: self.flows,
            failed: failed_split.total(),
            failed_split,
            lost,
            findings,
            summary,
            status_summary: String::new(),
            duration_ns: (world.now - world.run.started).as_nanos() as u64,
            retried: self.findings.retried(self.flows),
            targets,
            peers: Vec::new(),
            queues: Vec::new(),
            drops: world.counters.drops.clone(),
            changes: world
                .changes
                .iter()
                .filter(|change| change.time >= start && world.is_in_view(change.time))
                .map(|change| ChangeReport {
                    time: world.wall_time(change.time),
                    at_ns: (change.time - world.run.started).as_nanos() as u64,
                    what: change.text.clone(),
                })
                .collect(),
            not_seen,
            probed_from: self.health.probed_from(),
            probed_peers: self.peer_probes.results(world.mode),
            incomplete: None,
            baseline: None,
            cluster_state: origin.map(|origin| ClusterReport {
                from: origin.from.clone(),
                age_s: world
                    .cluster
                    .state
                    .services
                    .as_ref()
                    .map(|_| world.cluster_age().unwrap_or_default().as_secs()),
            }),
            audit: world.audit.report(),
            window_ns: None,
        }
    }
}

/// What cannot be judged for lack of cluster state or of a hook.
fn unjudged(world: &World) -> Option<String> {
    let state = &world.cluster.state;
    let sentence = match &state.services {
        _ if !world.hooks.contains(&Hook::Tc) => "no tc hook is attached, so no packet was seen",
        None if state.service_cidrs.is_empty() && state.api_service.is_none() => {
            "no cluster state, so a Service cannot be told from any other address: pass --kubeconfig, --cluster or --service-cidr"
        }
        None => {
            "Services are unknown, so a wrong port, missing endpoints and stale ones cannot be judged"
        }
        Some(_) if let Some(age) = world.cluster_age().map(Brief) => {
            return Some(format!(
                "cluster state is {age} old, so missing and stale endpoints cannot be judged"
            ));
        }
        Some(services) if services.iter().any(|service| service.endpoints.is_none()) => {
            "EndpointSlices are unknown, so missing and stale endpoints cannot be judged"
        }
        Some(_) if state.nodes.is_some() && world.cluster.node(&world.run.node).is_none() => {
            return Some(format!(
                "no Node is named {}, so its pods and address are unknown: pass --node",
                world.run.node
            ));
        }
        Some(_) => return None,
    };
    Some(sentence.into())
}
