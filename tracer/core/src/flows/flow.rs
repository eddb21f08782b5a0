//! A flow: a client's original tuple, what NAT made of it, and the packets seen.

use std::{net::SocketAddr, sync::Arc};

use super::{Direction, DropKind, Hop, Lookup, Path, stall::Stall};
use crate::model::{
    cluster::{Pod, Target},
    net::{Family, FlowId, IfIndex, NetnsId, PacketKey, Protocol, SocketId, Time, Tuple},
    observation::{Call, Probe, ProbeResult},
    packet::Kind,
    query::Connection,
    report::ClientKind,
};

/// The number of paths that a flow keeps for each kind of packet in each direction.
const PATHS_KEPT: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    /// A pod, by the node's interface to it. `netns` is None until the pod's namespace has been
    /// found.
    Pod {
        link: IfIndex,
        netns: Option<NetnsId>,
    },
    Host,
    External,
}

impl Client {
    pub fn kind(self) -> ClientKind {
        match self {
            Self::Pod { .. } => ClientKind::Pod,
            Self::Host => ClientKind::Host,
            Self::External => ClientKind::External,
        }
    }

    pub fn link(self) -> Option<IfIndex> {
        match self {
            Self::Pod { link, .. } => Some(link),
            Self::Host | Self::External => None,
        }
    }

    pub fn netns(self) -> Option<NetnsId> {
        match self {
            Self::Pod { netns, .. } => netns,
            Self::Host | Self::External => None,
        }
    }
}

/// Why a flow is followed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interest {
    /// The flow is shown, and counts towards the verdict.
    Judged,
    /// The flow is only shown, because cluster state does not say where it should go.
    Shown,
    /// A resolver's own query, which is evidence for its clients' failures.
    Upstream,
    /// A probe straight to an endpoint of this Service address, which is evidence too.
    Control(SocketAddr),
    /// A probe straight to an endpoint, which tests the path to that endpoint's node.
    Peer,
}

impl Interest {
    /// Whether the flow is one of the run's own, and not only evidence for another.
    pub fn counts(self) -> bool {
        matches!(self, Self::Judged | Self::Shown | Self::Peer)
    }
}

#[derive(Clone, Debug)]
pub struct Flow {
    pub id: FlowId,
    pub interest: Interest,
    /// For [`Interest::Peer`], the node.
    pub probed_peer: Option<Arc<str>>,
    pub client: Client,
    pub pod: Option<Arc<Pod>>,
    /// The tuple that the client asked for. Its source port is zero until one is known.
    pub asked: Tuple,
    pub target: Target,
    /// Whether cluster state has changed since the flow last sent a packet.
    pub(super) target_is_old: bool,
    /// When its Service last changed. Earlier packets may have met the old rules.
    pub rules_changed: Time,
    pub started: Time,
    pub last_seen: Time,
    pub call: Option<Call>,
    pub probe: Option<Probe>,
    pub probe_result: Option<ProbeResult>,
    /// The socket's tuple, after any socket load balancer.
    pub opened: Option<Tuple>,
    /// The tuple of the client's packets at the first hook that saw them.
    pub wire: Option<Tuple>,
    /// Every tuple that its requests had, in the order first seen.
    pub aliases: Vec<Tuple>,
    /// The backend according to conntrack, if no hop showed it.
    pub tracked_backend: Option<SocketAddr>,
    /// Whether its backend has been an endpoint of its Service at any time during the flow.
    pub backend_was_listed: bool,
    /// When its backend stopped being a ready endpoint, if that was well after the flow began. The
    /// flow then keeps its Service as it was before.
    pub backend_delisted: Option<Time>,
    /// Whether conntrack had an entry for its tuple before its socket sent anything, or before the run.
    pub reuses_entry: bool,
    pub established: Option<Time>,
    /// Whether it was open before the run, so that its handshake was not seen.
    pub predates_run: bool,
    /// Whether conntrack had seen a reply before the run.
    pub replied_before: bool,
    pub paths: Vec<Path>,
    pub lookups: Vec<Lookup>,
    pub(super) stalls: [Option<Stall>; 2],
}

impl Flow {
    pub fn proto(&self) -> Protocol {
        self.asked.proto
    }

    pub fn family(&self) -> Family {
        Family::of(self.asked.dst.ip())
    }

    /// The socket that began it, if that is on this node.
    pub fn socket(&self) -> Option<SocketId> {
        self.call
            .as_ref()
            .map(|call| call.socket)
            .or_else(|| self.requests().next()?.first().seen.socket)
    }

    /// The flow as conntrack would have it.
    pub fn connection(&self) -> Option<Connection> {
        let replied =
            self.replied_before || self.established.is_some() || self.last_answer().is_some();
        Some(Connection { original: self.asked, reply: self.aliases.last()?.reversed(), replied })
    }

    pub fn paths(&self, direction: Direction) -> impl DoubleEndedIterator<Item = &Path> + Clone {
        self.paths.iter().filter(move |path| path.direction == direction)
    }

    /// Its SYNs or datagrams, oldest first.
    pub fn requests(&self) -> impl DoubleEndedIterator<Item = &Path> + Clone {
        self.paths(Direction::Request).filter(|path| path.kind().opens())
    }

    /// Its SYN-ACKs or reply datagrams, whether or not they reached the client.
    pub fn replies(&self) -> impl DoubleEndedIterator<Item = &Path> + Clone {
        let positive = |path: &&Path| matches!(path.kind(), Kind::SynAck | Kind::Datagram(_));
        self.paths(Direction::Reply).filter(positive)
    }

    pub fn has(&self, direction: Direction, kind: Kind) -> bool {
        self.paths(direction).any(|path| path.kind().is_like(kind))
    }

    pub fn is_closed(&self) -> bool {
        self.both_have_ended() || self.was_reset()
    }

    pub(super) fn both_have_ended(&self) -> bool {
        self.has(Direction::Request, Kind::Fin) && self.has(Direction::Reply, Kind::Fin)
    }

    pub fn was_reset(&self) -> bool {
        self.paths.iter().any(|path| path.kind().is_like(Kind::Rst))
    }

    pub fn stall(&self, direction: Direction) -> Option<&Stall> {
        self.stalls[direction as usize].as_ref()
    }

    /// The backend: the destination after NAT. None if the destination was not translated.
    pub fn backend(&self) -> Option<SocketAddr> {
        let translated =
            self.aliases.iter().rev().map(|alias| alias.dst).find(|dst| *dst != self.asked.dst);
        translated.or(self.tracked_backend)
    }

    /// The destination after any NAT.
    pub fn destination(&self) -> SocketAddr {
        self.backend().unwrap_or(self.asked.dst)
    }

    /// Returns the step at which a reply reached the client without its translation undone, so that
    /// the client's socket could not match it.
    pub fn untranslated<'a>(&self, reply: &'a Path) -> Option<&'a Hop> {
        let expected = |hop: &Hop| [self.wire, self.opened].contains(&Some(hop.tuple().reversed()));
        let at_client = |hop: &&Hop| hop.enters_pod && hop.index() == self.client.link();
        let entering = reply.hops().find(at_client).filter(|_| reply.fatal_drop().is_none());
        let rejected = || {
            // A host's packets are translated before any hook, so only its socket's tuple counts.
            let is_unexpected = |hop: &&Hop| match self.client {
                Client::Host => match self.opened {
                    Some(own) => own != hop.tuple().reversed(),
                    None => ![self.asked.dst, self.destination()].contains(&hop.tuple().src),
                },
                Client::Pod { .. } => !expected(hop) && hop.tuple().src != self.asked.dst,
                Client::External => hop.tuple().src != self.asked.dst,
            };
            reply.no_socket_drop().filter(is_unexpected)
        };
        match entering {
            Some(hop) => (!expected(hop)).then_some(hop),
            None => rejected(),
        }
    }

    /// Whether a reply is proof that the flow works.
    pub fn reaches_client(&self, reply: &Path) -> bool {
        if reply.fatal_drop().is_some() || self.untranslated(reply).is_some() {
            return false;
        }
        let Some(last) = reply.hops().next_back() else { return false };
        match self.client {
            Client::Host => last.is_ingress(),
            Client::External => reply.exit().is_some(),
            Client::Pod { link, .. } => {
                // `bpf_redirect_peer` takes a reply from an ingress hook straight into the pod. A
                // TCP socket then speaks for itself, and for the rest no drop is all there is.
                // But a first fragment that needs NAT stops there until the others have come.
                let awaits_fragments = reply.is_fragmented()
                    && self.wire.is_some_and(|wire| wire.reversed() != last.tuple());
                let redirected = last.is_ingress() && self.opened.is_none() && !awaits_fragments;
                redirected || reply.hops().any(|hop| hop.is_egress() && hop.index() == Some(link))
            }
        }
    }

    /// Whether its conntrack entry is older than its first packet that was seen.
    pub fn has_old_entry(&self) -> bool {
        self.reuses_entry || self.predates_run
    }

    pub fn last_answer(&self) -> Option<&Path> {
        self.replies().rfind(|reply| self.reaches_client(reply))
    }

    /// Whether its success was seen, and does not rest on the lack of a drop.
    pub fn is_seen_to_work(&self) -> bool {
        self.established.is_some()
            || self.probe_result == Some(ProbeResult::Answered)
            || self.last_answer().is_some_and(|reply| reply.entry().or(reply.exit()).is_some())
    }

    /// Whether the replies may bypass this node, as with direct server return. That is so if a
    /// remote client's request was passed on to another host with its source unchanged.
    pub fn may_be_answered_directly(&self) -> bool {
        self.client == Client::External
            && self.paths(Direction::Reply).next().is_none()
            && self.requests().all(|path| path.fatal_drop().is_none())
            && self.requests().filter_map(Path::exit).any(|exit| exit.tuple().src == self.asked.src)
    }

    /// When the first request after the last answer was sent.
    pub(super) fn first_unanswered(&self) -> Option<Time> {
        let answered = self.last_answer().map(Path::started);
        self.requests().map(Path::started).find(|time| Some(*time) > answered)
    }

    /// Adds a sighting to its packet's path, or begins one.
    pub(super) fn see(&mut self, direction: Direction, hop: Hop, node: NetnsId) {
        self.last_seen = self.last_seen.max(hop.time());
        let packet = hop.seen.packet;
        // What a pod does to a packet inside itself is not the node's translation.
        let on_node = hop.dropped_in().is_none_or(|netns| netns == node);
        if direction == Direction::Request && packet.kind.opens() && on_node {
            self.wire.get_or_insert(packet.tuple);
            self.alias(packet.tuple);
        }
        self.note_progress(direction, &hop);

        let same_packet = |path: &Path| {
            path.direction == direction
                && path.key() == packet.key
                && path.kind().is_like(packet.kind)
        };
        let current = self.paths.iter().rposition(same_packet);
        let at = match current.filter(|at| !self.paths[*at].is_repeated_by(&hop)) {
            Some(at) => {
                self.paths[at].push(hop);
                at
            }
            None if hop.dropped == Some(DropKind::Harmless) => return,
            None => {
                self.make_room(direction, packet.kind);
                self.paths.push(Path::new(direction, hop));
                self.paths.len() - 1
            }
        };
        self.note_lookup(at);
    }

    pub(super) fn alias(&mut self, tuple: Tuple) {
        const ALIASES_KEPT: usize = 16;
        if self.asked.src.port() == 0 {
            self.asked.src = tuple.src;
        }
        // Between its two translations a packet has the client's address and the backend's. No tc
        // hook need see that tuple, but the forward hook's rules do.
        let half_way = self.aliases.last().map(|last| Tuple { src: last.src, ..tuple });
        if !self.aliases.contains(&tuple) && self.aliases.len() < ALIASES_KEPT {
            self.aliases
                .extend(half_way.filter(|half| *half != tuple && !self.aliases.contains(half)));
            self.aliases.push(tuple);
        }
    }

    /// Discards one path if the flow has too many of this kind. The first, the latest, the last
    /// answered and the first unanswered are kept.
    fn make_room(&mut self, direction: Direction, kind: Kind) {
        let alike = |path: &Path| path.direction == direction && path.kind().is_like(kind);
        if self.paths.len() < PATHS_KEPT
            || self.paths.iter().filter(|path| alike(path)).count() < PATHS_KEPT
        {
            return;
        }
        let answered = self.last_answer().map(Path::started);
        let unanswered = self.first_unanswered();
        let spare = (0..self.paths.len())
            .filter(|at| alike(&self.paths[*at]))
            .skip(1)
            .find(|at| ![answered, unanswered].contains(&Some(self.paths[*at].started())));
        if let Some(at) = spare {
            self.paths.remove(at);
        }
    }

    fn note_progress(&mut self, direction: Direction, hop: &Hop) {
        let packet = hop.seen.packet;
        let lost = hop.dropped.is_some_and(DropKind::is_fatal);
        match packet.kind {
            Kind::Segment if lost => {
                let size = match hop.drop().and_then(|drop| drop.segment_size) {
                    Some(payload) => self.packet_size(payload.into()),
                    None => packet.len.into(),
                };
                let stall = &mut self.stalls[direction as usize];
                match stall {
                    Some(stall) if stall.key == packet.key => stall.repeat(hop.time(), true),
                    // The rest of the window is dropped too, but only its start is sent again.
                    Some(stall) if hop.time() < stall.next_copy_overdue() => {}
                    _ => *stall = Some(Stall::new(packet.key, hop.time(), size)),
                }
            }
            Kind::Rst => {
                for stall in self.stalls.iter_mut().flatten() {
                    stall.abandoned.get_or_insert(hop.time());
                }
            }
            _ => {}
        }
    }

    pub(super) fn retransmitted(
        &mut self,
        direction: Direction,
        time: Time,
        key: PacketKey,
        sizes: [u32; 2],
    ) {
        self.last_seen = self.last_seen.max(time);
        let [size, passed] = sizes.map(|payload| self.packet_size(payload));
        let slot = &mut self.stalls[direction as usize];
        let stall = slot.take().filter(|stall| stall.key == key);
        let stall = slot.insert(stall.unwrap_or_else(|| Stall::new(key, time, size)));
        stall.repeat(time, false);
        // A tail-loss probe sends the last segment, which may be short.
        stall.size = if stall.copies <= 2 { stall.size.max(size) } else { size };
        stall.passed_size = Some(passed);
    }

    /// The size of an IP packet with this much TCP payload, and the usual timestamp option.
    pub fn packet_size(&self, payload: u32) -> u32 {
        payload + if self.family() == Family::V4 { 52 } else { 72 }
    }
}
