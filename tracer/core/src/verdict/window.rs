//! The verdict over a sliding window, and the life of each finding in it.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use itertools::Itertools;

use super::{Extent, Tally, targets};
use crate::{
    judge::Judgement,
    model::{
        cause::{Cause, Scope},
        cluster::FrontendKind,
        net::{Brief, Protocol, Time},
        report::{Finding, FindingChange, MonitorStatus, Status, TargetResult, Transition},
        service::Service,
        traffic::Sums,
    },
    world::World,
};

/// The number of slices in a window. The window moves on by one slice at a time.
const SLICES: u32 = 20;
const FLOWS_TO_RAISE: u64 = 3;
/// The length of unbroken failure that makes a node broken, whatever succeeded earlier in the
/// window.
const OUTAGE: Duration = Duration::from_secs(10);
/// For how many windows a fault that was never seen to end keeps the node from being healthy.
const WINDOWS_UNVERIFIED: u32 = 5;
const MOST_RAISED: usize = 4096;
const MOST_RETRIED: usize = 8;

type Key = (Scope, Cause, String, bool);

struct Raised {
    finding: Finding,
    /// Whether its path has worked since its last failure.
    recovered: bool,
}

impl Raised {
    /// The ClusterIPs that it was about, as far as they still exist.
    fn addresses<'a>(&'a self, world: &'a World) -> impl Iterator<Item = (SocketAddr, Protocol)> {
        let paths = self.finding.history.paths.iter().map(|(_, proto, dst)| (*dst, *proto));
        paths.filter(|(dst, proto)| {
            let target = world.cluster.target(*proto, *dst, &world.host, None);
            // In old state, it may be a Service that has been deleted since.
            let exists =
                |service: &Arc<Service>| world.cluster_age().is_none() || service.name.is_vital();
            target.frontend_kind() == Some(FrontendKind::ClusterIp)
                && target.service().is_some_and(exists)
        })
    }
}

pub struct Window {
    pub length: Duration,
    /// The flows that are no longer live, by the slice of time that they are evidence of.
    retired: BTreeMap<u64, Tally>,
    /// The count of lost events, each time that it grew.
    losses: VecDeque<(Time, u64)>,
    lost_earlier: u64,
    raised: BTreeMap<Key, Raised>,
    was_broken: bool,
    /// Faults of the node whose flows stopped without a success.
    unverified: BTreeMap<Key, Raised>,
}

impl Window {
    pub fn new(length: Duration) -> Self {
        let (retired, losses, raised, unverified) = Default::default();
        Self { length, retired, losses, lost_earlier: 0, raised, was_broken: false, unverified }
    }

    fn slice(&self, time: Time) -> u64 {
        time.0 / ((self.length / SLICES).as_nanos() as u64).max(1)
    }

    /// The tally for what is evidence of this time, and is no longer live.
    pub fn tally_at(&mut self, time: Time) -> &mut Tally {
        self.retired.entry(self.slice(time)).or_insert_with(|| Tally::new(Extent::Slice))
    }

    /// `live` are those within the window. `lost` counts from the start of the run.
    pub fn review<'a>(
        &mut self,
        live: impl Iterator<Item = &'a Judgement>,
        world: &World,
        lost: u64,
    ) -> (MonitorStatus, Vec<FindingChange>) {
        let start = world.now.before(self.length);
        let lost_lately = self.lost_since(start, world.now, lost);
        let held = if lost_lately > 0 { self.unrecovered_before(start) } else { Vec::new() };
        let stays_broken = self.was_broken && held.iter().any(|old| old.scope == Scope::Node);
        let tally = self.add_up(live, start, world.now, stays_broken);
        let counts = |finding: &Finding| {
            let is_raised = self.raised.contains_key(&key(finding));
            let needs_no_flow = finding.cause.is_node_state() || finding.history.is_in_rules;
            let breaks = finding.scope == Scope::Node && tally.health.is_broken();
            let is_enough = is_raised
                || needs_no_flow
                || breaks
                || finding.count >= FLOWS_TO_RAISE
                || finding.history.persists;
            is_enough && tally.peer_probes.supports(finding, world.mode, false)
        };
        let verdict = tally.verdict_of(world, lost_lately, start, counts, held);
        let mut verdict = tally.with_traffic(verdict, world, Vec::new());
        self.was_broken = verdict.status == Status::Broken;
        let changes = self.follow(&verdict.findings, &verdict.targets, world);
        targets::list_only_some(&mut verdict, &tally.targets);
        verdict.window_ns = Some(self.length.as_nanos() as u64);
        for Raised { finding, .. } in self.unverified.values() {
            let ago = Brief(world.now - finding.history.last);
            let (subject, cause) = (finding.subject(), finding.cause);
            let doubt =
                format!("{subject} failed with {cause} {ago} ago, and has not been tried since");
            if verdict.status == Status::Healthy {
                (verdict.status, verdict.summary) = (Status::Unknown, doubt.clone());
                verdict.status_summary = doubt.clone();
            }
            verdict.not_seen.push(doubt);
        }
        let open = self.raised.values().chain(self.unverified.values());
        let open = open.filter(|raised| raised.finding.scope == Scope::Node && !raised.recovered);
        let addresses = open.flat_map(|raised| raised.addresses(world));
        let by_tcp = addresses.filter(|(_, proto)| *proto == Protocol::Tcp).map(|(dst, _)| dst);
        let retry = by_tcp.unique().take(MOST_RETRIED).collect();
        (MonitorStatus { verdict, retry, lost, measured: Sums::default() }, changes)
    }

    /// The findings whose last failure has left the window, and whose path has not
    /// worked since. While events are lost, the failures that would renew them may be among those.
    fn unrecovered_before(&self, start: Time) -> Vec<Finding> {
        let is_open = |raised: &&Raised| {
            let Finding { cause, retried, from_rules, history, .. } = &raised.finding;
            let needs_no_flow = cause.is_node_state() || cause.is_of_traffic() || *from_rules;
            !raised.recovered && !retried && !needs_no_flow && history.last < start
        };
        self.raised.values().filter(is_open).map(|raised| raised.finding.clone()).collect()
    }

    fn add_up<'a>(
        &mut self,
        live: impl Iterator<Item = &'a Judgement>,
        start: Time,
        now: Time,
        mut broken: bool,
    ) -> Tally {
        self.retired = self.retired.split_off(&self.slice(start));
        let mut recent = BTreeMap::<u64, Tally>::new();
        for judgement in live {
            let slice = recent.entry(self.slice(judgement.at));
            slice.or_insert_with(|| Tally::new(Extent::Window)).add(judgement);
        }
        let outage = self.slice(now.before(OUTAGE));
        let mut total = Tally::new(Extent::Window);
        for slice in (self.slice(start)..=self.slice(now) + 1).rev() {
            recent
                .get(&slice)
                .into_iter()
                .chain(self.retired.get(&slice))
                .for_each(|part| total.merge(part));
            broken |= slice <= outage && total.health.is_broken();
        }
        total.health.judge_as_window(broken);
        total
    }

    fn lost_since(&mut self, start: Time, now: Time, lost: u64) -> u64 {
        if lost > self.losses.back().map_or(self.lost_earlier, |(_, count)| *count) {
            self.losses.push_back((now, lost));
        }
        while let Some((_, count)) = self.losses.pop_front_if(|(time, _)| *time < start) {
            self.lost_earlier = count;
        }
        lost - self.lost_earlier
    }

    /// Gives the findings that have been raised, and those that have gone.
    fn follow(
        &mut self,
        findings: &[Finding],
        targets: &[TargetResult],
        world: &World,
    ) -> Vec<FindingChange> {
        let mut changes = Vec::new();
        let changed = |change, finding: &Finding| FindingChange {
            change,
            finding: Finding { time: world.wall_time(world.now), ..finding.clone() },
        };
        let mut gone = std::mem::take(&mut self.raised);
        for finding in findings.iter().take(MOST_RAISED) {
            let (key, finding) = (key(finding), finding.clone());
            self.unverified.remove(&key);
            let old = gone.remove(&key);
            if old.is_none() {
                changes.push(changed(Transition::Raised, &finding));
            }
            let recovered = old.is_some_and(|old| {
                old.recovered && old.finding.history.last >= finding.history.last
            });
            self.raised.insert(key, Raised { finding, recovered });
        }
        let worked: BTreeMap<_, Time> = (targets.iter())
            .map(|target| ((target.client, target.proto, target.dst), target.last_success))
            .collect();
        for raised in
            self.raised.values_mut().chain(gone.values_mut()).chain(self.unverified.values_mut())
        {
            let history = &raised.finding.history;
            raised.recovered |=
                history.paths.iter().any(|path| worked.get(path) > Some(&history.last));
        }
        for (key, raised) in gone {
            // A finding that goes before a window has passed was withdrawn, by a late reply or by
            // better evidence.
            let history = &raised.finding.history;
            let silent = !raised.recovered
                && !history.paths.is_empty()
                && world.now - history.last >= self.length;
            let change = if silent { Transition::Expired } else { Transition::Cleared };
            changes.push(changed(change, &raised.finding));
            if silent && raised.finding.scope == Scope::Node && self.unverified.len() < MOST_RETRIED
            {
                self.unverified.insert(key, raised);
            }
        }
        self.unverified.retain(|_, doubt| {
            let is_recent =
                world.now - doubt.finding.history.last < self.length * (1 + WINDOWS_UNVERIFIED);
            is_recent && !doubt.recovered && doubt.addresses(world).next().is_some()
        });
        changes
    }
}

pub(super) fn key(finding: &Finding) -> Key {
    (finding.scope, finding.cause, finding.subject(), finding.retried)
}
