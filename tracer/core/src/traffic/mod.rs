//! Adds up the traffic that is measured after the handshakes, and finds its four causes.
//!
//! These causes are not those of one flow. Each shows only in a comparison: of a backend with the
//! Service's others, or of a count with its whole. So each has a rule over the sums, in its own file.

mod history;
mod intake;
mod lookups;
mod loss;
mod queues;
mod report;
mod resets;
mod slow;
mod spans;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

pub use history::TrafficHistory;
pub use intake::Intake;
pub use lookups::Counted;
pub use spans::Spans;

use crate::{
    facts::{Diagnosis, NamedAddress, Subject},
    judge::Judgement,
    model::{
        cause::{Cause, Sign},
        net::{IfIndex, Protocol, Time},
        report::{ClientKind, Finding, FindingHistory, TargetResult},
        service::Name,
        traffic::{Segments, Sums},
        traffic_report::{Culprit, Remote},
    },
    verdict::Extent,
    world::World,
};

/// A server, which is one in both IP families if it is a pod.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ServerId {
    Pod(Name),
    Address(IpAddr),
}

/// One kind of client's traffic to one backend, by one address.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    frontend: SocketAddr,
    backend: SocketAddr,
    proto: Protocol,
    client: ClientKind,
    judged: Judged,
    is_probe: bool,
}

/// The causes that some traffic counts towards. The user may ignore one, and a backend that is
/// starting or ending is not held to account.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Judged {
    slowness: bool,
    resets: bool,
    loss: bool,
}

/// What the cluster said of a row's addresses.
#[derive(Clone, Debug)]
pub struct RowNames {
    /// The Service, and the number of its port.
    service: Option<(Name, u16)>,
    pod: Option<Name>,
    node: Option<Arc<str>>,
    /// None for a backend on this node.
    remote: Option<Remote>,
}

#[derive(Clone, Debug)]
struct Row {
    names: RowNames,
    sums: Sums,
    /// The DNS queries that were sent, and the flows that failed because one was lost.
    queries: u64,
    lost_flows: u64,
}

#[derive(Clone, Default)]
pub struct TrafficTally {
    rows: BTreeMap<RowKey, Row>,
    /// What was sent to the clients on each other node, and to each outside client.
    to_clients: BTreeMap<Remote, Segments>,
    queues: BTreeMap<IfIndex, queues::Queue>,
    has_left_out: bool,
    extent: Extent,
}

/// A finding, with what decides whether another outranks it.
#[derive(Clone)]
pub struct TrafficFinding {
    pub finding: Finding,
    /// The Services or addresses whose traffic shows it, as a finding's subject is written.
    subjects: BTreeSet<String>,
    /// For a finding about a backend, its addresses.
    backends: Vec<SocketAddr>,
    /// The flows that failed of it.
    pub lost_flows: u64,
    /// In the replay of a monitor's recording, the start and the end of the first window that had it.
    first_window: Option<(Time, Time)>,
}

/// All of a tally's rows for one backend of one Service port.
struct Backend<'a> {
    key: &'a RowKey,
    names: &'a RowNames,
    addresses: Vec<SocketAddr>,
    sums: Sums,
}

impl RowKey {
    fn subject(&self, names: &RowNames) -> Subject {
        let service = names.service.as_ref().map(|(name, _)| Subject::Service(name.clone()));
        service.unwrap_or(Subject::Address(self.frontend))
    }
}

impl Backend<'_> {
    fn named(&self) -> NamedAddress {
        NamedAddress { address: self.key.backend, pod: self.names.pod.clone() }
    }

    fn subject(&self) -> Subject {
        self.key.subject(self.names)
    }

    fn finding(&self, diagnosis: &Diagnosis, count: u64, world: &World) -> TrafficFinding {
        let mut found =
            TrafficFinding::new(diagnosis, Culprit::Backend(self.key.backend), count, world);
        found.finding.service = self.subject().service().cloned();
        TrafficFinding {
            subjects: [self.subject().to_string()].into(),
            backends: self.addresses.clone(),
            ..found
        }
    }
}

impl TrafficFinding {
    fn new(diagnosis: &Diagnosis, culprit: Culprit, count: u64, world: &World) -> Self {
        let said = diagnosis.explanation().clone();
        let finding = Finding {
            time: world.wall_time(world.now),
            cause: diagnosis.cause,
            scope: diagnosis.scope,
            service: None,
            culprit: Some(culprit),
            count,
            certain: diagnosis.certain,
            retried: false,
            from_rules: false,
            summary: said.summary,
            seen: said.seen,
            expected: said.expected,
            evidence: said.evidence,
            next: said.next.iter().filter_map(|it| it.step(&world.cluster)).collect(),
            example: None,
            history: FindingHistory::default(),
        };
        let (subjects, backends) = (BTreeSet::new(), Vec::new());
        Self { finding, subjects, backends, lost_flows: 0, first_window: None }
    }

    /// Whether a finding about failed flows already explains the same traffic.
    pub fn is_outranked(&self, others: &[Finding], targets: &[TargetResult]) -> bool {
        let explains = |other: &Finding| match self.finding.cause {
            Cause::QueueDelay => other.cause == Cause::QueueDrop,
            // Silence says less than loss does, and a server's own faults lose no packet.
            Cause::PacketLoss => {
                other.cause.traits().sign != Sign::Silence && other.cause != Cause::DnsFailure
            }
            _ => true,
        };
        let is_at_same_time = |other: &&Finding| {
            let FindingHistory { first, last, .. } = other.history;
            self.first_window.is_none_or(|(start, end)| first <= Some(end) && start <= last)
        };
        let failed = others.iter().filter(|it| !it.retried && !it.from_rules && explains(it));
        let failed = failed.filter(is_at_same_time);
        if let Some(Culprit::Interface(name)) = &self.finding.culprit
            && self.finding.cause == Cause::QueueDelay
        {
            let drops = failed.filter_map(|it| it.example.as_ref());
            let mut links = drops.flat_map(|flow| flow.hops.iter().chain(&flow.reply));
            return links.any(|hop| hop.interface == *name);
        }
        let subjects: BTreeSet<String> = failed.map(Finding::subject).collect();
        let has_failed = |address: &SocketAddr| {
            targets.iter().any(|target| {
                // A flow that fails in the middle of a connection may not show its backend.
                let elsewhere = target.backends.iter().filter(|it| it.address != *address);
                let is_its = target.dst == *address
                    || target.backends.iter().any(|it| it.address == *address);
                is_its && target.failed > elsewhere.map(|it| it.failed).sum()
            })
        };
        !self.subjects.is_empty()
            && self.subjects.is_subset(&subjects)
            && (self.backends.is_empty() || self.backends.iter().any(has_failed))
    }
}

impl TrafficTally {
    pub fn new(extent: Extent) -> Self {
        Self { extent, ..Self::default() }
    }

    /// Traffic on further rows is left out, and the verdict says so.
    fn most_rows(&self) -> usize {
        if self.extent == Extent::Slice { 512 } else { 4096 }
    }

    fn row(&mut self, key: &RowKey, names: &RowNames) -> Option<&mut Row> {
        if self.rows.len() >= self.most_rows() && !self.rows.contains_key(key) {
            self.has_left_out = true;
            return None;
        }
        let new = || Row { names: names.clone(), sums: Sums::default(), queries: 0, lost_flows: 0 };
        Some(self.rows.entry(key.clone()).or_insert_with(new))
    }

    fn add_to_client(&mut self, client: &Remote, segments: &Segments) {
        if self.to_clients.len() < self.most_rows() || self.to_clients.contains_key(client) {
            self.to_clients.entry(client.clone()).or_default().merge(segments);
        }
    }

    /// Takes a flow that failed because a DNS query or its answer was lost.
    pub fn add_lost_flow(&mut self, judgement: &Judgement) {
        if let Some((key, names)) = judgement.row.as_deref()
            && let Some(row) = self.row(key, names)
        {
            row.lost_flows += judgement.count;
            row.sums.measures.to_server.note_lossy(judgement.report.id.0 as u32);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (key, theirs) in &other.rows {
            if let Some(row) = self.row(key, &theirs.names) {
                row.sums.merge(&theirs.sums);
                row.queries += theirs.queries;
                row.lost_flows += theirs.lost_flows;
            }
        }
        for (node, segments) in &other.to_clients {
            self.add_to_client(node, segments);
        }
        for (link, theirs) in &other.queues {
            self.queues.entry(*link).or_insert_with(|| theirs.emptied()).merge(theirs);
        }
        self.has_left_out |= other.has_left_out;
    }

    /// The backends of each Service port, with the TCP traffic that is `wanted`.
    fn backends(&self, wanted: impl Fn(&RowKey) -> bool) -> Vec<Vec<Backend<'_>>> {
        let mut groups = BTreeMap::<_, BTreeMap<ServerId, Backend<'_>>>::new();
        let rows = self.rows.iter().filter(|(key, _)| key.proto == Protocol::Tcp);
        for (key, Row { names, sums, .. }) in rows.filter(|(key, _)| wanted(key)) {
            let id = names.pod.clone().map_or(ServerId::Address(key.backend.ip()), ServerId::Pod);
            let group = groups.entry(names.service.as_ref().ok_or(key.frontend)).or_default();
            let new = || Backend { key, names, addresses: Vec::new(), sums: Sums::default() };
            let backend = group.entry(id).or_insert_with(new);
            backend.addresses.push(key.backend);
            backend.sums.merge(sums);
        }
        groups.into_values().map(|group| group.into_values().collect()).collect()
    }

    /// What the sums show, before any other finding outranks it.
    pub fn findings(&self, world: &World) -> Vec<TrafficFinding> {
        let limits = &world.thresholds();
        let mut found = slow::find(self, limits, world);
        found.extend(resets::find(self, limits, world));
        found.extend(loss::find(self, limits, world));
        found.extend(queues::find(self, limits, world));
        found
    }

    pub fn not_seen(&self) -> Option<String> {
        self.has_left_out.then(|| {
            "the response times of some backends, since there are too many to measure all".into()
        })
    }
}
