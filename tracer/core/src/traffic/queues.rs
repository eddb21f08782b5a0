//! `queue_delay`: the packets of several flows wait long in one of this node's queues.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use itertools::Itertools;

use super::{TrafficFinding, TrafficTally};
use crate::{
    facts::{Diagnosis, Place, traffic::queues::QueueDelay},
    flows::Flow,
    model::{
        cause::{Cause, Scope},
        filter::Filter,
        histogram::Histogram,
        host::{Link, Role},
        net::Tuple,
        query::{Conntrack, Qdiscs, Query},
        threshold::Thresholds,
        traffic::{QueuedFlow, add as add_to},
        traffic_report::{Culprit, Ratio},
    },
    world::World,
};

/// The most flows that are kept for one queue.
const MOST_FLOWS: usize = 256;

#[derive(Clone)]
pub struct Queue {
    pub link: Arc<Link>,
    pub waits: Histogram,
    pub flows: BTreeMap<Tuple, Waiting>,
}

/// One flow's part in a queue.
#[derive(Clone, Default)]
pub struct Waiting {
    pub waits: Histogram,
    bytes: u64,
    /// Whether the user asked about the flow, and does not ignore this cause for it.
    is_wanted: bool,
}

impl Queue {
    pub fn emptied(&self) -> Self {
        Self { link: self.link.clone(), waits: Histogram::default(), flows: BTreeMap::new() }
    }

    pub fn merge(&mut self, other: &Self) {
        self.waits.merge(&other.waits);
        other.flows.iter().for_each(|(tuple, flow)| self.add_flow(*tuple, flow));
    }

    fn add_flow(&mut self, tuple: Tuple, new: &Waiting) {
        if self.flows.len() >= MOST_FLOWS && !self.flows.contains_key(&tuple) {
            // The flows that fill the queue and those that wait longest are the ones to keep.
            let weight = |flow: &Waiting| {
                (flow.waits.percentile(100)).map(|wait| wait.as_millis() * u128::from(flow.bytes))
            };
            let least = self.flows.iter().min_by_key(|(_, flow)| weight(flow));
            match least.filter(|(_, flow)| weight(flow) < weight(new)).map(|(tuple, _)| *tuple) {
                Some(least) => drop(self.flows.remove(&least)),
                None => return,
            }
        }
        let flow = self.flows.entry(tuple).or_default();
        flow.waits.merge(&new.waits);
        add_to(&mut flow.bytes, new.bytes);
        flow.is_wanted |= new.is_wanted;
    }
}

/// `flow` stands for the queued one, if the filter matches it.
pub fn add(to: &mut TrafficTally, queued: &QueuedFlow, flow: Option<&Flow>, world: &World) {
    let Some(link) = world.host.links.get(&queued.link).cloned() else { return };
    let is_wanted = match flow {
        Some(flow) => !flow.ignores(Cause::QueueDelay, world),
        None => {
            let ignores_all =
                world.ignores().any(|it| it.cause == Cause::QueueDelay && it.to.is_none());
            !ignores_all && [&world.run.filter, &world.view.filter] == [&Filter::default(); 2]
        }
    };
    let new = || Queue { link, waits: Histogram::default(), flows: BTreeMap::new() };
    let queue = to.queues.entry(queued.link).or_insert_with(new);
    queue.waits.merge(&queued.waits);
    queue.add_flow(
        queued.tuple,
        &Waiting { waits: queued.waits.clone(), bytes: queued.bytes, is_wanted },
    );
}

/// Asks for each queue's qdiscs, and for who is behind the largest flows that have the node's address.
pub fn evidence_for(queued: &[QueuedFlow], world: &World) -> Vec<Query> {
    const LARGEST: usize = 8;
    let is_unknown = |flow: &&QueuedFlow| {
        world.host.owns(flow.tuple.src.ip())
            && world.history.traffic.answers(Conntrack { tuple: flow.tuple.reversed() }).is_none()
    };
    let masked = queued.iter().filter(is_unknown).k_largest_by_key(LARGEST, |flow| flow.bytes);
    let entries = masked.map(|flow| Conntrack { tuple: flow.tuple.reversed() }.into());
    let qdiscs = queued.iter().map(|flow| flow.link).unique().map(|link| Qdiscs { link }.into());
    qdiscs.chain(entries).collect()
}

/// The source of a flow before any source NAT.
fn sender(tuple: Tuple, world: &World) -> IpAddr {
    let entry = world.history.traffic.answers(Conntrack { tuple: tuple.reversed() });
    let entry = entry.and_then(|(first, _)| *first).filter(|entry| entry.reply == tuple.reversed());
    entry.map_or(tuple.src.ip(), |entry| entry.original.src.ip())
}

fn pod_at(ip: IpAddr, world: &World) -> Option<Place> {
    let local = world.host.pod_with(ip).map(|pod| world.place_of(pod));
    local.or_else(|| Some(Place::Pod(world.cluster.pod_with(ip)?.name.clone(), None)))
}

pub fn find(tally: &TrafficTally, limits: &Thresholds, world: &World) -> Vec<TrafficFinding> {
    tally.queues.values().filter_map(|queue| in_queue(queue, limits, world)).collect()
}

fn in_queue(queue: &Queue, limits: &Thresholds, world: &World) -> Option<TrafficFinding> {
    let is_long = |wait: Duration| wait > limits.queue_time;
    let delayed =
        queue.flows.iter().filter(|(_, it)| it.waits.percentile(100).is_some_and(is_long));
    let delayed = delayed.collect_vec();
    if delayed.len() < limits.queue_flows as usize || !delayed.iter().any(|(_, it)| it.is_wanted) {
        return None;
    }
    let answers = world.history.traffic.answers(Qdiscs { link: queue.link.index });
    let queueing = answers.into_iter().flat_map(|(_, latest)| latest);
    let queueing = queueing.filter(|it| !matches!(&*it.kind, "clsact" | "ingress" | "noqueue"));
    let qdisc = queueing.rev().max_by_key(|it| (it.kind != "mq", it.queued > 0)).cloned();

    // The bandwidth plugin shapes on a pod's veth and on an ifb for it. Cilium has fq pace each pod.
    let is_for_one_pod = queue.link.kind.as_deref() == Some("ifb")
        || qdisc.as_ref().is_some_and(|qdisc| qdisc.kind == "fq");
    let senders = delayed.iter().map(|(tuple, _)| world.host.pod_with(sender(**tuple, world)));
    let owner = match queue.link.role {
        Role::Pod => Some(match world.host.pods.get(&queue.link.index) {
            Some(pod) => world.place_of(pod),
            None => Place::PodBehind(queue.link.name.clone(), None),
        }),
        _ => senders
            .dedup()
            .exactly_one()
            .ok()
            .flatten()
            .filter(|_| is_for_one_pod)
            .map(|pod| world.place_of(pod)),
    };

    let name = |ip: IpAddr| match pod_at(ip, world) {
        Some(pod) => pod.to_string(),
        None if world.host.owns(ip) => format!("the host ({ip})"),
        None => ip.to_string(),
    };
    let whole = queue.flows.values().fold(0, |sum: u64, flow| sum.saturating_add(flow.bytes));
    let by_sender =
        queue.flows.iter().map(|(tuple, flow)| (name(sender(*tuple, world)), flow.bytes));
    let fillers = by_sender.into_grouping_map().reduce(|a, _, b| a.saturating_add(b)).into_iter();
    let fillers = fillers.sorted_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
    let scope = if owner.is_some() { Scope::Pod } else { Scope::Node };
    let facts = QueueDelay {
        node: world.run.node.clone(),
        link: queue.link.name.clone(),
        qdisc,
        owner,
        flows: delayed.len(),
        limit: limits.queue_time,
        usual_wait: queue.waits.from(limits.queue_time).median()?,
        longest_wait: queue.waits.percentile(100)?,
        fillers: fillers.map(|(name, part)| (name, Ratio { part, whole })).collect(),
        largest_flow: *queue.flows.iter().max_by_key(|(_, flow)| flow.bytes)?.0,
    };
    let culprit = Culprit::Interface(queue.link.name.clone());
    Some(TrafficFinding::new(
        &Diagnosis::of(facts).scope(scope),
        culprit,
        delayed.len() as u64,
        world,
    ))
}
