//! Flows that only wait for their first answer, kept in a twentieth of their usual room.
//!
//! A flood or an outage makes tens of thousands of flows that differ in little but their ports. Those of
//! one *shape* share a pattern, and each keeps just its particulars. A flow is thawed when anything
//! happens to it, or when its wait is over, and is then judged like any other.

use std::{
    cmp::Reverse,
    collections::BinaryHeap,
    hash::{BuildHasher, Hash, Hasher},
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use foldhash::{HashMap, quality::FixedState};
use itertools::Itertools;
use slab::Slab;

use super::{Direction, Flow, Hop, Path};
use crate::model::{
    net::{FlowId, PacketKey, Protocol, SocketId, Time, Tuple},
    packet::{Dns, Kind},
};

/// The most flows that are frozen at once, and the most shapes among them.
const MOST_FROZEN: usize = 49_152;
const MOST_SHAPES: usize = 512;
/// Times within a flow count as the same if they agree but for this many bits, which is 17 ms.
const TIME_BITS: u32 = 24;

/// What tells a flow from the others of its shape.
#[derive(Clone, Copy)]
struct Particulars {
    id: FlowId,
    /// When its first packet was seen.
    sent: Time,
    client: SocketAddr,
    server: SocketAddr,
    /// The client's port at the last hop.
    last_port: u16,
    /// Those of its one or two different requests.
    keys: [PacketKey; 2],
    dns_ids: [u16; 2],
    socket: SocketId,
    pid: u32,
}

impl Particulars {
    /// Those of a pattern, which no real flow has.
    const BLANK: Self = Self {
        id: FlowId(0),
        sent: Time(1 << 62),
        client: SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::BROADCAST), 1),
        server: SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::BROADCAST), 2),
        last_port: 0,
        keys: [PacketKey(0), PacketKey(1)],
        dns_ids: [0, 1],
        socket: SocketId(0),
        pid: 0,
    };

    /// None unless nothing has happened to the flow but that it sent one or two requests.
    fn of(flow: &Flow) -> Option<Self> {
        let is_request = |path: &Path| path.direction == Direction::Request && path.kind().opens();
        let is_plain = flow.paths.iter().all(is_request)
            && flow.probe.is_none()
            && !flow.predates_run
            && flow.established.is_none()
            && flow.backend_delisted.is_none()
            && flow.stalls.iter().all(Option::is_none);
        let first = flow.paths.first().filter(|_| is_plain)?;
        let second = flow.paths.iter().filter(|path| path.key() != first.key());
        let second = second.dedup_by(|one, other| one.key() == other.key()).at_most_one().ok()?;
        let requests = [first, second.unwrap_or(first)];
        Some(Self {
            id: flow.id,
            sent: first.started(),
            client: flow.asked.src,
            server: flow.asked.dst,
            last_port: flow.aliases.last()?.src.port(),
            keys: requests.map(Path::key),
            dns_ids: requests.map(|path| match path.kind() {
                Kind::Datagram(Some(Dns::Query { id })) => id,
                _ => 0,
            }),
            socket: flow.socket().unwrap_or_default(),
            pid: flow.call.as_ref().map_or(0, |call| call.pid),
        })
    }

    fn tuple(&self, to: &Self, mut tuple: Tuple) -> Tuple {
        if tuple.src == self.client {
            tuple.src = to.client;
        } else if tuple.src.port() == self.last_port {
            tuple.src.set_port(to.last_port);
        }
        Tuple { dst: if tuple.dst == self.server { to.server } else { tuple.dst }, ..tuple }
    }

    /// Gives a flow that has these particulars those of `to`.
    fn replace(&self, to: &Self, flow: &mut Flow) {
        fn swap<T: Copy + PartialEq>(value: &mut T, from: [T; 2], to: [T; 2]) {
            *value = from.iter().position(|old| old == value).map_or(*value, |at| to[at]);
        }
        let shift =
            |time: &mut Time| time.0 = time.0.wrapping_sub(self.sent.0).wrapping_add(to.sent.0);
        flow.id = to.id;
        [&mut flow.started, &mut flow.last_seen].into_iter().for_each(shift);
        let tuples = flow.aliases.iter_mut().chain(&mut flow.opened).chain(&mut flow.wire);
        tuples.chain([&mut flow.asked]).for_each(|tuple| *tuple = self.tuple(to, *tuple));
        if let Some(call) = &mut flow.call {
            (call.socket, call.pid, call.dst) = (to.socket, to.pid, to.server);
            shift(&mut call.time);
        }
        for Hop { seen, .. } in flow.paths.iter_mut().flat_map(Path::steps_mut) {
            shift(&mut seen.time);
            seen.socket = seen.socket.map(|_| to.socket);
            seen.packet.tuple = self.tuple(to, seen.packet.tuple);
            swap(&mut seen.packet.key, self.keys, to.keys);
            if let Kind::Datagram(Some(Dns::Query { id })) = &mut seen.packet.kind {
                swap(id, self.dns_ids, to.dns_ids);
            }
        }
        for lookup in &mut flow.lookups {
            swap(&mut lookup.id, self.dns_ids, to.dns_ids);
            let times = [&mut lookup.sent, &mut lookup.last_sent];
            times.into_iter().chain(&mut lookup.first_asked).for_each(shift);
        }
    }

    /// Each thing by which a later packet may be the flow's.
    fn handles(&self, pattern: &Flow) -> impl Iterator<Item = Handle> {
        let ends = pattern.wire.iter().chain(pattern.aliases.last());
        let tuples = ends.map(|tuple| Handle::Tuple(Self::BLANK.tuple(self, *tuple)));
        // Such a request may have been put straight into a pod, whose reply then has an unknown tuple.
        let is_unplaced = pattern.proto() == Protocol::Udp && !pattern.paths[0].is_settled();
        tuples
            .chain(self.keys.map(Handle::Key))
            .chain(is_unplaced.then_some(Handle::Client(self.client)))
    }
}

/// A hash of all that a pattern holds.
fn shape(pattern: &Flow) -> u64 {
    let hasher = &mut FixedState::default().build_hasher();
    let coarse = |time: Time| time.0.abs_diff(Particulars::BLANK.sent.0) >> TIME_BITS;
    let Flow { client, interest, target, pod, call, .. } = pattern;
    (client.kind(), client.link(), interest.counts(), pod.as_ref().map(Arc::as_ptr)).hash(hasher);
    (std::mem::discriminant(interest), std::mem::discriminant(target)).hash(hasher);
    let port = target.port().map(|port| port.port);
    (target.service().map(Arc::as_ptr), target.frontend_kind().map(|it| it as u8), port)
        .hash(hasher);
    call.as_ref().map(|call| (call.syscall as u8, &call.command, coarse(call.time))).hash(hasher);
    (pattern.proto(), pattern.opened, &pattern.aliases, pattern.tracked_backend).hash(hasher);
    (pattern.reuses_entry, pattern.backend_was_listed, pattern.target_is_old).hash(hasher);
    (pattern.rules_changed.0 >> TIME_BITS).hash(hasher);
    for path in &pattern.paths {
        path.steps().len().hash(hasher);
        for hop @ Hop { seen, .. } in path.steps() {
            let (packet, peer) = (seen.packet, seen.packet.tunnel.map(|tunnel| tunnel.dst));
            (std::mem::discriminant(&seen.point), seen.link, seen.arrived_by, seen.mark)
                .hash(hasher);
            (packet.tuple, packet.key, packet.len, packet.ttl, peer, coarse(seen.time))
                .hash(hasher);
            (seen.frame.map(|it| (it.src, it.dst)), packet.fragment.is_some()).hash(hasher);
            hop.drop().map(|drop| (drop.netns, &drop.reason, &drop.stack)).hash(hasher);
        }
    }
    for lookup in &pattern.lookups {
        (lookup.id, lookup.sends, lookup.first_asked.map(coarse), lookup.counted).hash(hasher);
    }
    hasher.finish()
}

/// Something that a packet can have in common with a frozen flow.
#[derive(Clone, Copy, Hash)]
pub enum Handle {
    Tuple(Tuple),
    Key(PacketKey),
    Client(SocketAddr),
}

impl Handle {
    fn hash(self) -> u64 {
        FixedState::default().hash_one(self)
    }
}

/// What came of trying to freeze a flow.
pub enum Freezing {
    Frozen,
    /// It is the first of its shape, or more has happened to it.
    Unlike(Box<Flow>),
    /// There is no room, but others of its shape are frozen.
    Full(Box<Flow>),
}

#[derive(Default)]
pub struct Freezer {
    /// The pattern of each shape, and the flow that it was made from. That one stays live.
    patterns: HashMap<u64, (FlowId, Arc<Flow>)>,
    flows: Slab<(Particulars, Arc<Flow>, Time)>,
    /// The place in `flows` for a hash of each [`Handle`].
    places: HashMap<u64, u32>,
    /// When the flow in each place is to be thawed, unless it has been.
    due: BinaryHeap<Reverse<(Time, u32)>>,
}

impl Freezer {
    pub fn count(&self) -> usize {
        self.flows.len()
    }

    pub fn can_take(flow: &Flow) -> bool {
        Particulars::of(flow).is_some()
    }

    pub fn freeze(&mut self, mut flow: Box<Flow>, until: Time) -> Freezing {
        let Some(own) = Particulars::of(&flow) else { return Freezing::Unlike(flow) };
        own.replace(&Particulars::BLANK, &mut flow);
        let shape = shape(&flow);
        let known = self.patterns.get(&shape).filter(|(first, _)| *first != own.id).cloned();
        if let Some((_, pattern)) = known.clone().filter(|_| self.flows.len() < MOST_FROZEN) {
            let place = self.flows.insert((own, pattern.clone(), until)) as u32;
            for hash in own.handles(&pattern).map(Handle::hash) {
                // Of two flows with the same ports, a reply is the newer one's.
                let holder = self.places.entry(hash).or_insert(place);
                if self.flows.get(*holder as usize).is_none_or(|(other, ..)| other.id < own.id) {
                    *holder = place;
                }
            }
            self.due.push(Reverse((until, place)));
            return Freezing::Frozen;
        }
        if self.patterns.len() < MOST_SHAPES {
            self.patterns.entry(shape).or_insert_with(|| (own.id, Arc::new(Flow::clone(&flow))));
        }
        Particulars::BLANK.replace(&own, &mut flow);
        if known.is_some() { Freezing::Full(flow) } else { Freezing::Unlike(flow) }
    }

    fn thaw(&mut self, place: u32) -> Option<Flow> {
        let (own, pattern, _) = self.flows.try_remove(place as usize)?;
        for hash in own.handles(&pattern).map(Handle::hash) {
            if self.places.get(&hash) == Some(&place) {
                self.places.remove(&hash);
            }
        }
        let mut flow = Flow::clone(&pattern);
        Particulars::BLANK.replace(&own, &mut flow);
        Some(flow)
    }

    pub fn thaw_by(&mut self, handle: Handle) -> Option<Flow> {
        self.thaw(*self.places.get(&handle.hash())?)
    }

    /// The next flow whose wait is over.
    pub fn thaw_due(&mut self, now: Time) -> Option<Flow> {
        loop {
            let Reverse((time, place)) = *self.due.peek().filter(|next| next.0.0 <= now)?;
            self.due.pop();
            if self.flows.get(place as usize).is_some_and(|(.., until)| *until == time) {
                return self.thaw(place);
            }
        }
    }

    /// Forgets the patterns that no flow uses, and frees all its room once it is empty.
    pub fn tidy(&mut self) {
        self.patterns.retain(|_, (_, pattern)| Arc::strong_count(pattern) > 1);
        if self.flows.is_empty() {
            *self = Self::default();
        }
    }
}
