//! Finds the flow that a sighting belongs to: by its key while the packet is on its way, else by
//! its tuple, else by its socket.

use std::time::Duration;

use itertools::Itertools;

use super::{Client, Direction, DropKind, Flow, Flows, Hop, PATIENCE};
use crate::{
    model::{
        net::{FlowId, Tuple},
        packet::{Kind, Sighting},
    },
    world::World,
};

/// A packet can wait 3 s for ARP between two hops.
const KEY_LIFETIME: Duration = Duration::from_secs(5);

/// The longest time for which conntrack keeps an entry that has had no reply.
const UNANSWERED_ENTRY_LIFETIME: Duration = Duration::from_secs(120);

type Owner = (FlowId, Direction);

/// How well a packet matches a flow that has the same key. The best match comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    SameTuple,
    OnItsWayWithOneEndKept,
    OnItsWay,
    ArrivedWithOneEndKept,
}

impl Flows {
    pub fn sight(&mut self, sighting: Sighting, world: &World) -> Option<FlowId> {
        let hop = Hop::new(sighting, world);
        let packet = hop.seen.packet;
        if let (Kind::Datagram(_), Some(socket)) = (packet.kind, hop.seen.socket) {
            self.senders.insert(socket, ());
        }
        self.thaw_for(&hop, world);
        let Some((id, direction)) = self.owner(&hop, world) else {
            if packet.kind == Kind::Rst && hop.is_origin() {
                self.unmatched_resets.insert(packet.key, hop);
            }
            return None;
        };
        self.index_key(packet.key, id, direction);
        let earlier = (packet.kind == Kind::Rst).then(|| self.unmatched_resets.remove(&packet.key));
        let earlier = earlier.flatten().filter(|_| !hop.is_origin());
        if packet.kind == Kind::Syn {
            self.note_reuse(id, packet.tuple);
        }
        let flow = self.live.get_mut(&id)?;
        if packet.kind.opens() {
            flow.catch_up(hop.time(), world);
        }
        if flow.paths.is_empty() && !self.earlier.is_empty() {
            let entry = self.earlier.remove(packet.tuple);
            flow.reuses_entry |= entry.is_some_and(|entry| !entry.replied)
                && world.elapsed(hop.time()) < UNANSWERED_ENTRY_LIFETIME;
        }
        let known_aliases = flow.aliases.len();
        if let Some(earlier) = earlier {
            flow.see(direction, earlier, world.run.netns);
        }
        if let Some(tuple) = hidden_translation(flow, direction, &hop, world) {
            flow.alias(tuple);
            self.by_tuple.insert(tuple, id);
        }
        flow.see(direction, hop, world.run.netns);
        if packet.kind.opens()
            && direction == Direction::Request
            && flow.aliases.contains(&packet.tuple)
        {
            self.by_tuple.insert(packet.tuple, id);
            let others = flow.aliases[known_aliases..].iter().filter(|new| **new != packet.tuple);
            self.by_tuple.extend(others.map(|alias| (*alias, id)));
            if packet.kind != Kind::Syn && flow.aliases.len() > known_aliases {
                self.by_client_port.insert(packet.tuple.src, id);
            }
        }
        Some(id)
    }

    /// Notes that a new connection has the ports of an unanswered one, whose conntrack entry lives on.
    pub(super) fn note_reuse(&mut self, id: FlowId, tuple: Tuple) {
        let earlier = self.by_tuple.get(&tuple).filter(|earlier| **earlier != id);
        let is_unanswered = |flow: &Flow| flow.paths(Direction::Reply).next().is_none();
        if earlier.and_then(|earlier| self.get(*earlier)).is_some_and(is_unanswered)
            && let Some(flow) = self.get_mut(id).filter(|flow| flow.paths.is_empty())
        {
            flow.reuses_entry = true;
        }
    }

    fn owner(&mut self, hop: &Hop, world: &World) -> Option<Owner> {
        let (packet, time) = (hop.seen.packet, hop.time());
        if let Some(owner) = self.by_packet_key(hop) {
            return Some(owner);
        }
        match packet.kind {
            // A SYN with a new sequence number is a new connection, even on an old one's ports.
            Kind::Syn => self.open(hop, world),
            Kind::Datagram(_) if hop.is_later_fragment() => self.by_alias(packet.tuple),
            // A probe's new socket may have been given the port of an older flow.
            Kind::Datagram(_) if self.unsent_flow_of_socket(hop).is_some() => self.open(hop, world),
            Kind::Datagram(_) if self.is_from_new_socket(hop, world) => {
                let (id, direction) = self.open(hop, world)?;
                self.get_mut(id)?.reuses_entry = true;
                Some((id, direction))
            }
            Kind::Datagram(_) => (self.by_alias(packet.tuple))
                .or_else(|| self.resume_connection(packet.tuple, time, world))
                .or_else(|| self.by_client_port(hop, world))
                .or_else(|| self.open(hop, world)),
            // An ICMP error travels in the opposite direction to the packet that it quotes.
            Kind::Icmp(_) => {
                let known = self
                    .by_alias(packet.tuple)
                    .or_else(|| self.resume_connection(packet.tuple, time, world));
                known.map(|(id, quoted)| (id, quoted.opposite()))
            }
            Kind::SynAck => self.by_alias(packet.tuple).or_else(|| self.by_acknowledged_syn(hop)),
            Kind::Fin => self.by_alias(packet.tuple),
            Kind::Rst => (self.by_alias(packet.tuple))
                .or_else(|| self.resume_connection(packet.tuple, time, world))
                .or_else(|| self.by_acknowledged_syn(hop)),
            Kind::Segment if hop.dropped == Some(DropKind::Harmless) => None,
            Kind::Segment => {
                let known = self
                    .by_alias(packet.tuple)
                    .or_else(|| self.resume_connection(packet.tuple, time, world));
                // For a sender on this node, the retransmit hook starts the flow, and has its tuple
                // from before NAT.
                let from_afar = !world.is_local(packet.tuple.src.ip());
                let lost = hop.dropped.is_some_and(DropKind::is_fatal);
                known.or_else(|| {
                    (from_afar && lost).then(|| self.adopt(packet.tuple, time, world))?
                })
            }
        }
    }

    fn by_packet_key(&self, hop: &Hop) -> Option<Owner> {
        let owners = self.by_key.get(&hop.seen.packet.key)?;
        let mut candidates = owners.iter().filter_map(|(id, direction)| {
            Some((fit(self.live.get(id)?, *direction, hop)?, (*id, *direction)))
        });
        if owners.len() == 1 {
            return candidates.next().map(|(_, owner)| owner);
        }
        match candidates.min_set_by_key(|(fit, _)| *fit)[..] {
            [(_, owner)] | [.., (Fit::SameTuple, owner)] => Some(owner),
            _ => None,
        }
    }

    /// Finds the handshake that a reply belongs to, whatever addresses the reply has.
    fn by_acknowledged_syn(&self, hop: &Hop) -> Option<Owner> {
        let id = self.opened_by(hop.seen.packet.key.of_acknowledged_syn())?;
        (!self.live.get(&id)?.is_open_connection()).then_some((id, Direction::Reply))
    }

    /// Finds the unanswered UDP flow whose client a datagram is for. The datagram must have been
    /// dropped, or come from a backend that the request reached unseen.
    fn by_client_port(&self, hop: &Hop, world: &World) -> Option<Owner> {
        let flow = self.live.get(self.by_client_port.get(&hop.tuple().dst)?)?;
        if hidden_translation(flow, Direction::Reply, hop, world).is_some() {
            return Some((flow.id, Direction::Reply));
        }
        hop.dropped.filter(|kind| *kind != DropKind::Harmless)?;
        let is_waiting = hop.time() - flow.requests().next_back()?.started() < PATIENCE
            && flow.last_answer().is_none();
        is_waiting.then_some((flow.id, Direction::Reply))
    }

    /// Whether a datagram has the tuple of a flow that is over, because its socket got that one's port.
    fn is_from_new_socket(&self, hop: &Hop, world: &World) -> bool {
        let flow = self.by_tuple.get(&hop.tuple()).and_then(|id| self.get(*id));
        flow.zip(hop.seen.socket).is_some_and(|(flow, socket)| {
            flow.socket().is_some_and(|own| own != socket)
                && flow.wire == Some(hop.tuple())
                && (!flow.lookups.is_empty() || self.is_crowded(world))
        })
    }

    fn is_unsent(&self, id: &FlowId) -> bool {
        self.live.get(id).is_some_and(|flow| flow.paths.is_empty())
    }

    /// The flow that a packet's socket has begun, if no packet of it has been seen yet.
    fn unsent_flow_of_socket(&self, hop: &Hop) -> Option<FlowId> {
        self.by_socket.get(&hop.seen.socket?).copied().filter(|id| self.is_unsent(id))
    }

    fn open(&mut self, hop: &Hop, world: &World) -> Option<Owner> {
        let tuple = hop.tuple();
        let by_tuple = || self.by_tuple.get(&tuple).copied().filter(|id| self.is_unsent(id));
        if let Some(id) = self.unsent_flow_of_socket(hop).or_else(by_tuple) {
            return Some((id, Direction::Request));
        }
        if hop.dropped == Some(DropKind::Harmless) || self.is_of_forgotten(hop) {
            return None;
        }
        let client = Client::sending(hop, world)?;
        let call = hop.seen.socket.and_then(|socket| self.calls.get(&socket)).cloned();
        let asked = Tuple { dst: call.as_ref().map_or(tuple.dst, |call| call.dst), ..tuple };
        let mut flow = self.new_flow(client, asked, hop.time(), world);
        flow.call = call;
        Some((self.admit(flow, world)?, Direction::Request))
    }
}

/// The tuple that a flow's requests got from a program that put them straight into a pod, past every
/// hook. The pod's reply shows it, and so does a drop in the pod.
fn hidden_translation(
    flow: &Flow,
    direction: Direction,
    hop: &Hop,
    world: &World,
) -> Option<Tuple> {
    let is_hidden = flow.target.is_virtual()
        && flow.backend().is_none()
        && flow.requests().next().is_some()
        && flow.requests().all(|path| path.hops().all(Hop::is_ingress));
    let (kind, tuple) = (hop.seen.packet.kind, hop.tuple());
    match direction {
        _ if !is_hidden => None,
        Direction::Reply => {
            let pod = world.host.pods.get(&hop.index()?).filter(|_| hop.is_ingress())?;
            let is_answer = matches!(kind, Kind::SynAck | Kind::Rst | Kind::Datagram(_));
            (is_answer && pod.addresses.contains(&tuple.src.ip())).then(|| tuple.reversed())
        }
        Direction::Request => {
            world.host.pod_in(hop.dropped_in()?).filter(|_| kind.opens())?;
            let endpoint = flow.target.service()?.endpoint_at(tuple.dst.ip())?;
            (world.host.pod_with(endpoint.address.ip()).is_some() && hop.seen.arrived_by.is_some())
                .then_some(tuple)
        }
    }
}

fn fit(flow: &Flow, direction: Direction, hop: &Hop) -> Option<Fit> {
    let packet = hop.seen.packet;
    let path = flow.paths(direction).rfind(|path| path.key() == packet.key);
    let as_request = match (packet.kind, direction) {
        (Kind::Icmp(_), Direction::Reply) => packet.tuple,
        (Kind::Icmp(_), Direction::Request) | (_, Direction::Reply) => packet.tuple.reversed(),
        (_, Direction::Request) => packet.tuple,
    };
    if flow.aliases.contains(&as_request) {
        return Some(Fit::SameTuple);
    }
    // With no path yet, the key came from the flow's socket, just before it sent the packet.
    let Some(path) = path else {
        return (packet.tuple.proto == flow.proto()).then_some(Fit::OnItsWay);
    };
    let last = path.last().tuple();
    let one_end_kept = last.src == packet.tuple.src
        || last.dst == packet.tuple.dst
        || last.src.port() == packet.tuple.src.port();
    if !path.kind().is_like(packet.kind) || hop.time() - path.last().time() > KEY_LIFETIME {
        None
    } else if hop.is_origin() && !matches!(packet.kind, Kind::Syn) {
        // Another socket's datagram can look just the same. NAT never comes before an origin.
        (last == packet.tuple).then_some(Fit::SameTuple)
    } else if hop.is_origin() {
        // A host's SYN is translated anew when it is sent again.
        (last.src.port() == packet.tuple.src.port()).then_some(Fit::OnItsWayWithOneEndKept)
    } else if path.is_settled() {
        one_end_kept.then_some(Fit::ArrivedWithOneEndKept)
    } else {
        Some(if one_end_kept { Fit::OnItsWayWithOneEndKept } else { Fit::OnItsWay })
    }
}
