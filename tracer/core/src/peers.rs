//! Joins several nodes' recordings into one path from client to backend, by packet key.
//!
//! Each recording is read twice. The first pass notes the packets that crossed the node's edge.
//! The second completes each flow with what the other nodes saw of it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::{
    facts::{
        Diagnosis, Note,
        silence::{ClockMatch, Departure, LostBetweenNodes},
    },
    flows::{Client, Direction, Flow, Hop, Path},
    judge::{Excuse, Judgement},
    model::{
        cause::{Cause, Scope, Sign},
        host::Role,
        net::{FlowId, PacketKey, Protocol, Time, Tuple},
        observation::Hook,
        report::{DropReport, FlowReport, HopReport, Outcome},
    },
    world::World,
};

/// The most flows that are kept from each recording, so that memory does not grow with its length.
const MOST_FLOWS: usize = 1 << 16;
/// The allowance for a packet's time on the wire, and for the difference between two NTP clocks.
const MARGIN: Duration = Duration::from_millis(100);

/// The flows that came from other nodes, and the packets that left for them.
#[derive(Default)]
pub struct CrossNodeFlows {
    arrivals: BTreeMap<FlowId, Arrival>,
    by_key: BTreeMap<PacketKey, FlowId>,
    by_tuple: BTreeMap<Tuple, FlowId>,
    departures: BTreeMap<PacketKey, Time>,
    overflowed: bool,
}

struct Arrival {
    judgement: Judgement,
    /// The hop by which its answer left.
    answered_by: Option<Hop>,
}

impl CrossNodeFlows {
    pub fn note(&mut self, flow: &Flow, judgement: &Judgement) {
        let Some(first) = flow.requests().next() else { return };
        if first.exit().is_some() && self.departures.len() < MOST_FLOWS {
            self.departures.entry(first.key()).or_insert(first.started());
        }
        if flow.client != Client::External {
            return;
        }
        if self.arrivals.len() >= MOST_FLOWS && !self.arrivals.contains_key(&flow.id) {
            self.overflowed = true;
            return;
        }
        self.by_key.insert(first.key(), flow.id);
        self.by_tuple.insert(flow.asked, flow.id);
        let answered_by = flow.replies().rev().find_map(Path::exit).cloned();
        self.arrivals.insert(flow.id, Arrival { judgement: judgement.clone(), answered_by });
    }

    /// Two nodes sample different datagrams of a long flow, so its tuple joins those.
    fn arrival_of(&self, key: PacketKey, tuple: Tuple) -> Option<&Arrival> {
        let same_flow = |arrival: &&Arrival| arrival.judgement.report.dst == tuple.dst;
        let by_key = self.by_key.get(&key).and_then(|id| self.arrivals.get(id)).filter(same_flow);
        let by_tuple = self.by_tuple.get(&tuple).and_then(|id| self.arrivals.get(id));
        // Datagrams from different sockets can share a key, and a new SYN can reuse old ports.
        match tuple.proto {
            Protocol::Tcp | Protocol::Sctp => by_key,
            _ => by_tuple.or(by_key),
        }
    }

    /// What to add to this node's clock to get the other's, if a packet went from one to the other.
    fn offset_to(&self, other: &Self) -> Option<i128> {
        self.departures.iter().find_map(|(key, left)| {
            let arrived = other.arrivals.get(other.by_key.get(key)?)?.judgement.report.started;
            Some(i128::from(arrived.0) - i128::from(left.0))
        })
    }
}

/// What one recording says of other nodes' packets.
pub struct NodeTraffic {
    world: World,
    flows: CrossNodeFlows,
    /// Whether the recording saw every arrival, so that a packet that is missing from it never
    /// arrived.
    complete: bool,
}

impl NodeTraffic {
    pub(crate) fn new(world: World, flows: CrossNodeFlows, overflow: u64) -> Self {
        let complete = overflow == 0 && !flows.overflowed && sees_every_arrival(&world);
        Self { world, flows, complete }
    }

    pub fn was_too_long_to_join(&self) -> bool {
        self.flows.overflowed
    }
}

fn sees_every_arrival(world: &World) -> bool {
    let mut ways_in =
        world.host.links.values().filter(|link| link.role == Role::Outward && link.up);
    world.gaps.iter().next().is_none()
        && world.hooks.contains(&Hook::Tc)
        && ways_in.all(|link| world.hooked.contains_key(&link.index))
}

struct Peer {
    traffic: Arc<NodeTraffic>,
    /// What to add to this node's clock to get the peer's.
    offset: i128,
    clocks: ClockMatch,
}

/// The other nodes' recordings, as seen from one of them.
#[derive(Default)]
pub struct Peers(Vec<Peer>);

impl Peers {
    pub fn of(own: &NodeTraffic, all: &[Arc<NodeTraffic>]) -> Self {
        let epoch = |traffic: &NodeTraffic| {
            i128::from(traffic.world.run.wall_clock) - i128::from(traffic.world.run.started.0)
        };
        let peer = |traffic: &Arc<NodeTraffic>| {
            let back = || traffic.flows.offset_to(&own.flows).map(|offset| -offset);
            let shared = own.flows.offset_to(&traffic.flows).or_else(back);
            Peer {
                traffic: traffic.clone(),
                offset: shared.unwrap_or(epoch(own) - epoch(traffic)),
                clocks: shared.map_or(ClockMatch::WallClocks, |_| ClockMatch::SharedPacket),
            }
        };
        Self(
            all.iter()
                .filter(|traffic| traffic.world.run.node != own.world.run.node)
                .map(peer)
                .collect(),
        )
    }

    pub(crate) fn complete(&self, judgement: Judgement, flow: &Flow, world: &World) -> Judgement {
        let left = flow
            .requests()
            .find_map(|path| Some((path, path.exit()?)))
            .filter(|_| !self.0.is_empty());
        let Some((path, exit)) = left else { return judgement };
        let arrived = self.0.iter().find_map(|peer| {
            let arrival = peer.traffic.flows.arrival_of(path.key(), exit.tuple())?;
            peer.was_recording(flow.started, flow.last_seen).then_some((peer, arrival))
        });
        let mut report = FlowReport::clone(&judgement.report);
        let silent = report.cause.is_some_and(is_silence) && report.outcome == Outcome::Unanswered;
        let diagnosis = match arrived {
            Some((peer, arrival)) => {
                join_hops(&mut report, &arrival.judgement.report);
                silent.then(|| peer.explain(arrival, &mut report, world)).flatten()
            }
            None => {
                self.0.iter().filter(|_| silent).find_map(|peer| peer.missed(flow, exit, world))
            }
        };
        // That the packets never arrive does not clear a node that is cut off from every peer.
        let is_isolated = report.cause == Some(Cause::NodeIsolated);
        let Some(diagnosis) = diagnosis.filter(|new| !(is_isolated && is_silence(new.cause)))
        else {
            return Judgement { report: Arc::new(report), ..judgement };
        };
        report.cause = Some(diagnosis.cause);
        let excuse = flow.ignores(diagnosis.cause, world).then_some(Excuse::Ignored);
        Judgement {
            report: Arc::new(report),
            diagnosis: Some(Arc::new(diagnosis)),
            excuse,
            ..judgement
        }
    }
}

impl Peer {
    fn name(&self) -> &str {
        &self.traffic.world.run.node
    }

    fn clock(&self, time: Time) -> Time {
        Time((i128::from(time.0) + self.offset).clamp(0, u64::MAX.into()) as u64)
    }

    /// Whether its recording overlaps this time on our clock.
    fn was_recording(&self, from: Time, to: Time) -> bool {
        self.traffic.world.ready <= self.clock(to) + MARGIN
            && self.clock(from) <= self.traffic.world.now + MARGIN
    }

    /// Why a flow that reached the peer got no answer here.
    fn explain(
        &self,
        arrival: &Arrival,
        report: &mut FlowReport,
        world: &World,
    ) -> Option<Diagnosis> {
        let there = &arrival.judgement;
        let cause = there
            .diagnosis
            .as_deref()
            .filter(|d| d.scope != Scope::Unknown && !is_silence(d.cause))
            .filter(|_| there.report.outcome.is_failure());
        if let Some(diagnosis) = cause {
            report.outcome = there.report.outcome;
            let source =
                Note::FoundOnPeer { peer: self.name().into(), node: world.run.node.clone() };
            // It is the peer's fault, and lowers the peer's status.
            let scope =
                if diagnosis.scope == Scope::Node { Scope::Network } else { diagnosis.scope };
            return Some(diagnosis.clone().scope(scope).notes([source]));
        }
        let exit = arrival.answered_by.as_ref().filter(|_| sees_every_arrival(world))?;
        Some(Diagnosis::of(LostBetweenNodes {
            direction: Direction::Reply,
            departure: Departure::by(exit),
            from: self.name().into(),
            to: world.run.node.clone(),
            clocks: None,
        }))
    }

    /// A flow that left for the peer while it was watching, and that it never saw.
    fn missed(&self, flow: &Flow, exit: &Hop, world: &World) -> Option<Diagnosis> {
        let there = &self.traffic.world;
        let bound_for = exit.seen.packet.tunnel.map_or(exit.tuple().dst.ip(), |tunnel| tunnel.dst);
        let watched = |hop: &Hop| {
            there.ready + MARGIN <= self.clock(hop.time())
                && self.clock(hop.time()) + MARGIN <= there.now
        };
        let absent = self.traffic.complete
            && there.is_local(bound_for)
            && flow.requests().filter_map(Path::exit).any(watched)
            && Flow::would_follow_arrival(exit.tuple(), there);
        absent.then(|| {
            Diagnosis::of(LostBetweenNodes {
                direction: Direction::Request,
                departure: Departure::by(exit),
                from: world.run.node.clone(),
                to: self.name().into(),
                clocks: Some(self.clocks),
            })
        })
    }
}

fn is_silence(cause: Cause) -> bool {
    cause.traits().sign == Sign::Silence
}

/// Adds the other node's hops to a flow. Each node has its own clock, so the way out and the way
/// back are assumed to take equally long.
fn join_hops(here: &mut FlowReport, there: &FlowReport) {
    let left = here.hops.last().map_or(0, |hop| hop.ns);
    let round_trip = here
        .reply
        .first()
        .zip(there.reply.last())
        .map(|(back, out)| back.ns.saturating_sub(left).saturating_sub(out.ns));
    let arrived = left.saturating_add(round_trip.unwrap_or(0) / 2);
    let node = || Some(there.node.clone());
    let moved = |hop: &HopReport| HopReport {
        ns: hop.ns.saturating_add(arrived),
        node: node(),
        ..hop.clone()
    };
    here.hops.extend(there.hops.iter().map(moved));
    here.reply.splice(..0, there.reply.iter().map(moved));
    let drop = there.drop.clone().filter(|_| here.outcome.is_failure());
    let drop =
        drop.map(|drop| DropReport { ns: drop.ns.saturating_add(arrived), node: node(), ..drop });
    here.drop = here.drop.take().or(drop);
}
