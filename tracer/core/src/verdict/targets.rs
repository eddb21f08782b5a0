//! The results for each address, by kind of client and by backend.

use std::{cmp::Reverse, collections::BTreeMap, net::SocketAddr, sync::Arc};

use super::Extent;
use crate::{
    judge::{Judgement, Times},
    model::{
        cluster::{FrontendKind, Target},
        net::{Family, Protocol, Time},
        report::{BackendResult, ClientKind, FlowReport, Outcome, Spread, TargetResult, Verdict},
        service::{EndpointState, Name},
    },
    world::World,
};

/// The most addresses that a monitor's verdict lists, and the most that it keeps of those that no
/// Service has. Flows to further ones still count in the verdict.
const MOST_LISTED: usize = 512;
const MOST_STRAYS: usize = 32;
/// The number of a slice's addresses that keep a flow to show.
const MOST_EXAMPLES: usize = 32;

type Key = (SocketAddr, Protocol, ClientKind);

#[derive(Clone, Copy, Default)]
struct Counts {
    flows: u64,
    delivered: u64,
    failed: u64,
}

impl Counts {
    fn merge(&mut self, other: Self) {
        self.flows += other.flows;
        self.delivered += other.delivered;
        self.failed += other.failed;
    }

    fn add(&mut self, outcome: Outcome, count: u64) {
        self.flows += count;
        self.delivered += count * u64::from(outcome == Outcome::Delivered);
        self.failed += count * u64::from(outcome.is_failure());
    }
}

#[derive(Clone, Default)]
struct Entry {
    service: Option<Name>,
    counts: Counts,
    backends: BTreeMap<SocketAddr, Counts>,
    direct: BTreeMap<SocketAddr, bool>,
    handshakes: Option<Times>,
    example: Option<Arc<FlowReport>>,
    probed: bool,
    is_stray: bool,
    last_success: Time,
}

impl Entry {
    fn add_handshakes(&mut self, times: Option<Times>) {
        self.handshakes = Times::total(self.handshakes.into_iter().chain(times));
    }

    fn offer_example(&mut self, report: &Arc<FlowReport>) {
        if self.example.as_ref().is_none_or(|known| report.outcome < known.outcome) {
            self.example = Some(report.clone());
        }
    }
}

#[derive(Clone, Default)]
pub struct Targets {
    entries: BTreeMap<Key, Entry>,
    extent: Extent,
    strays: usize,
    has_left_out: bool,
}

impl Targets {
    pub fn new(extent: Extent) -> Self {
        Self { extent, ..Self::default() }
    }

    /// None if there is no room for it. `matters` gives it room that others do not get.
    fn entry(&mut self, key: Key, is_stray: bool, matters: bool) -> Option<&mut Entry> {
        let (most, most_strays) = match self.extent {
            Extent::Run => (1 << 19, usize::MAX),
            Extent::Window => (4 * MOST_LISTED, MOST_STRAYS),
            Extent::Slice => (MOST_LISTED, MOST_STRAYS),
        };
        let has_room = self.entries.len() < if matters { most + most / 2 } else { most }
            && (!is_stray || self.strays < most_strays);
        let is_kept = has_room || self.entries.contains_key(&key);
        self.has_left_out |= !is_kept;
        is_kept.then(|| {
            self.entries.entry(key).or_insert_with(|| {
                self.strays += usize::from(is_stray);
                Entry { is_stray, ..Entry::default() }
            })
        })
    }

    pub fn add(&mut self, judgement: &Judgement) {
        let &Judgement { ref report, at, count, handshakes, .. } = judgement;
        let key = (report.dst, report.proto, report.client);
        let keeps_example = self.extent != Extent::Slice || self.entries.len() < MOST_EXAMPLES;
        let matters =
            report.outcome.is_failure() || report.probe.is_some() || is_vital(&report.service);
        let Some(entry) = self.entry(key, judgement.is_stray, matters) else { return };
        entry.service.clone_from(&report.service);
        entry.counts.add(report.outcome, count);
        entry.probed |= report.probe.is_some();
        if let Some(backend) = report.backend {
            entry.backends.entry(backend).or_default().add(report.outcome, count);
        }
        if report.outcome == Outcome::Delivered {
            entry.last_success = entry.last_success.max(at);
            entry.add_handshakes(handshakes);
        }
        // A flow with a cause is shown with its finding.
        if report.cause.is_none() && keeps_example {
            entry.offer_example(report);
        }
    }

    /// Adds `other` to these results. Where only one value can be kept, that of `other` is taken to
    /// be the older.
    pub fn merge(&mut self, other: &Self) {
        self.has_left_out |= other.has_left_out;
        for (key, theirs) in &other.entries {
            let matters = theirs.counts.failed > 0 || theirs.probed || is_vital(&theirs.service);
            let Some(entry) = self.entry(*key, theirs.is_stray, matters) else { continue };
            entry.service = entry.service.take().or_else(|| theirs.service.clone());
            entry.counts.merge(theirs.counts);
            for (backend, counts) in &theirs.backends {
                entry.backends.entry(*backend).or_default().merge(*counts);
            }
            for (backend, answers) in &theirs.direct {
                entry.direct.entry(*backend).or_insert(*answers);
            }
            entry.add_handshakes(theirs.handshakes);
            theirs.example.iter().for_each(|report| entry.offer_example(report));
            entry.probed |= theirs.probed;
            entry.last_success = entry.last_success.max(theirs.last_success);
        }
    }

    pub fn add_control(&mut self, address: SocketAddr, report: &FlowReport) {
        if report.outcome == Outcome::Delivered || report.outcome.is_failure() {
            let entry = self.entries.entry((address, report.proto, report.client)).or_default();
            entry.direct.insert(report.dst, report.outcome == Outcome::Delivered);
        }
    }

    pub fn results(&self, world: &World) -> Vec<TargetResult> {
        let tried = self.entries.iter().filter(|(_, entry)| entry.counts.flows > 0);
        let mut results: Vec<TargetResult> = tried
            .map(|(key @ (dst, proto, client), entry)| TargetResult {
                service: entry.service.clone(),
                dst: *dst,
                proto: *proto,
                client: *client,
                flows: entry.counts.flows,
                delivered: entry.counts.delivered,
                failed: entry.counts.failed,
                handshake_ns: entry.handshakes.map(|Times { min, sum, max, count }| Spread {
                    min,
                    mean: sum / count,
                    max,
                }),
                backends: backends(key, entry, world),
                traffic: None,
                last_success: entry.last_success,
                example: entry.example.clone(),
            })
            .collect();
        results.sort_by(|a, b| a.service.cmp(&b.service));
        results
    }
}

fn is_vital(service: &Option<Name>) -> bool {
    service.as_ref().is_some_and(Name::is_vital)
}

/// Shortens a monitor's list to the vital Services, those with failures and the busiest, and says if any
/// address is left out.
pub fn list_only_some(verdict: &mut Verdict, all: &Targets) {
    let targets = &mut verdict.targets;
    if all.has_left_out || targets.len() > MOST_LISTED {
        verdict.not_seen.push(format!("the counts for some addresses: all flows are counted, but at most {MOST_LISTED} addresses are listed, and {MOST_STRAYS} that no Service has. A listed one may lack some of its flows"));
    }
    if targets.len() > MOST_LISTED {
        targets.sort_by_key(|it| Reverse((is_vital(&it.service), it.failed, it.flows)));
        targets.truncate(MOST_LISTED);
        targets.sort_by_key(|it| (it.service.clone(), it.dst, it.proto, it.client));
    }
}

/// The backends that were used or probed and, where one Service was probed, its ready ones too.
fn backends((dst, proto, _): &Key, entry: &Entry, world: &World) -> Vec<BackendResult> {
    let target = world.cluster.target(*proto, *dst, &world.host, entry.service.as_ref());
    let mut backends = entry.backends.clone();
    let mut listed: Vec<SocketAddr> = entry.direct.keys().copied().collect();
    if let Target::Service { service, port: Some(port), by: FrontendKind::ClusterIp } = &target
        && entry.probed
        && world.run.filter.to.is_some()
    {
        let endpoints = service.endpoints_of(port, Family::of(dst.ip()));
        listed.extend(
            endpoints.filter(|e| e.state == EndpointState::Ready).map(|endpoint| endpoint.address),
        );
    }
    for address in listed {
        backends.entry(address).or_default();
    }
    let describe = |(address, counts): (SocketAddr, Counts)| {
        let endpoint = target.service().and_then(|service| service.endpoint_at(address.ip()));
        let node = endpoint
            .and_then(|e| e.node.as_deref())
            .or_else(|| world.cluster.node_of(address.ip()));
        BackendResult {
            address,
            pod: endpoint.and_then(|endpoint| endpoint.pod.clone()),
            node: node.map(Into::into),
            delivered: counts.delivered,
            failed: counts.failed,
            answers_directly: entry.direct.get(&address).copied(),
            traffic: None,
        }
    };
    backends.into_iter().map(describe).collect()
}
