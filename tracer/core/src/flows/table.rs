//! The flows being followed, and the indexes that lead to them.
//!
//! Where the order of a hash map could show, its keys are sorted first.

use std::{
    collections::VecDeque,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use foldhash::HashMap;
use itertools::Itertools;
use smallvec::SmallVec;

use super::{Client, Direction, Flow, Hop, Interest, Path, frozen::Freezer, stall::PATIENCE};
use crate::{
    connections::Connections,
    model::{
        net::{FlowId, PacketKey, Protocol, SocketId, Time, Tuple},
        observation::{Call, Probe, ProbeResult, SocketEvent, SocketStep},
        query::Connection,
    },
    recent::Recent,
    world::World,
};

/// The most flows that are followed at once. Further ones are counted as lost.
pub const CAPACITY: usize = 1 << 18;

#[derive(Default)]
pub struct Flows {
    pub(super) live: HashMap<FlowId, Box<Flow>>,
    pub(super) by_tuple: HashMap<Tuple, FlowId>,
    pub(super) by_key: Recent<PacketKey, SmallVec<[(FlowId, Direction); 1]>, { 1 << 16 }>,
    pub(super) by_socket: Recent<SocketId, FlowId, { 1 << 16 }>,
    /// The latest UDP flow from each address and port.
    pub(super) by_client_port: Recent<SocketAddr, FlowId, { 1 << 14 }>,
    /// The last call on each UDP socket. It begins no flow until a packet follows.
    pub(super) calls: Recent<SocketId, Call>,
    /// The UDP sockets that have been seen to send, and the calls that are still waiting for that.
    pub(super) senders: Recent<SocketId, (), { 1 << 16 }>,
    pub(super) unsent: VecDeque<Call>,
    /// Connections from before the run, and those that a crowded monitor no longer follows.
    pub(super) earlier: Connections<100_000>,
    pub(super) freezer: Freezer,
    /// The flows that have been thawed, and that the engine has yet to hear of.
    pub(super) thawed: Vec<FlowId>,
    /// When cluster state last changed.
    pub(super) retargeted: Time,
    /// A hash for each of the other flows that were forgotten early.
    pub(super) forgotten: Recent<u64, (), 28_672>,
    /// Resets of no known flow, in case a later hop shows whose they are.
    pub(super) unmatched_resets: Recent<PacketKey, Hop, { 1 << 8 }>,
    last_id: u64,
    /// Flows that count towards `--count`.
    counted: u64,
    pub overflow: u64,
}

impl Flows {
    pub fn numbered_from(first: FlowId) -> Self {
        Self { last_id: first.0 - 1, ..Self::default() }
    }

    pub fn next_id(&self) -> FlowId {
        FlowId(self.last_id + 1)
    }

    pub fn get(&self, id: FlowId) -> Option<&Flow> {
        self.live.get(&id).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.live.get_mut(&id).map(Box::as_mut)
    }

    /// The flow whose SYN has this key.
    pub fn opened_by(&self, key: PacketKey) -> Option<FlowId> {
        self.by_key.get(&key)?.last().map(|(id, _)| *id)
    }

    pub fn count(&self) -> usize {
        self.live.len()
    }

    pub fn ids(&self) -> Vec<FlowId> {
        self.live.keys().copied().sorted_unstable().collect()
    }

    pub fn remove(&mut self, id: FlowId) -> Option<Box<Flow>> {
        let flow = self.live.remove(&id)?;
        for key in flow.paths.iter().map(Path::key) {
            if self
                .by_key
                .get(&key)
                .is_some_and(|owners| owners.iter().all(|(owner, _)| *owner == id))
            {
                self.by_key.remove(&key);
            }
        }
        if let Some(call) =
            flow.call.as_ref().filter(|call| self.by_socket.get(&call.socket) == Some(&id))
        {
            self.by_socket.remove(&call.socket);
        }
        for alias in &flow.aliases {
            if self.by_tuple.get(alias) == Some(&id) {
                self.by_tuple.remove(alias);
            }
        }
        Some(flow)
    }

    /// Forgets the index entries that have not been used since the call before the last. Only a
    /// monitor calls this.
    pub fn age(&mut self) {
        self.by_key.age();
        self.by_socket.age();
        self.by_client_port.age();
        self.calls.age();
        self.senders.age();
        self.forgotten.age();
        // An idle TCP connection may yet stall. By now a UDP one has sent again, or is over.
        self.earlier.retain(|entry| entry.original.proto == Protocol::Tcp && entry.replied);
        self.live.shrink_to_fit();
        self.by_tuple.shrink_to_fit();
        self.unsent.shrink_to_fit();
    }

    pub fn remember(&mut self, connections: Vec<Connection>) {
        connections.into_iter().for_each(|connection| self.earlier.insert(connection));
    }

    pub(super) fn new_flow(&self, client: Client, asked: Tuple, time: Time, world: &World) -> Flow {
        Flow::new(self.next_id(), client, asked, time, world)
    }

    /// Starts to follow a new flow, if the filter wants it and there is room.
    pub(super) fn admit(&mut self, mut flow: Flow, world: &World) -> Option<FlowId> {
        // A peer's further endpoints are probed as controls for its first.
        let tested = flow.probe.map(|probe| probe.control_for.unwrap_or(probe.dst));
        flow.probed_peer = tested.and_then(|dst| Some(world.peer_endpoints.get(&dst)?[..].into()));
        flow.interest = match flow.probe {
            _ if flow.probed_peer.is_some() => Interest::Peer,
            Some(Probe { control_for: Some(address), .. }) => Interest::Control(address),
            Some(_) => Interest::Judged,
            None => flow.interest_to(world)?,
        };
        let counts = flow.interest.counts()
            && !(flow.predates_run && flow.proto().has_handshake())
            && !(flow.is_only_a_call() && flow.asked.src.port() == 0);
        if counts && world.run.count.is_some_and(|count| self.counted >= count) {
            return None;
        }
        if self.live.len() >= CAPACITY {
            self.overflow += 1;
            return None;
        }
        self.counted += u64::from(counts);
        self.last_id += 1;
        let id = flow.id;
        self.by_tuple.extend(flow.aliases.iter().map(|alias| (*alias, id)));
        self.live.insert(id, Box::new(flow));
        Some(id)
    }

    pub(super) fn index_key(&mut self, key: PacketKey, id: FlowId, direction: Direction) {
        /// The most flows that are kept for one key. Datagrams can share a key, but few are in
        /// flight at once.
        const CANDIDATES: usize = 8;
        let flows = self.by_key.entry(key);
        if flows.last() != Some(&(id, direction)) {
            flows.retain(|known| *known != (id, direction));
            flows.drain(..flows.len().saturating_sub(CANDIDATES - 1));
            flows.push((id, direction));
        }
    }

    fn on_socket(&mut self, socket: SocketId) -> Option<&mut Flow> {
        self.get_mut(*self.by_socket.get(&socket)?)
    }

    pub fn probe(&mut self, probe: Probe, world: &World) -> Option<FlowId> {
        let client = Client::in_netns(probe.netns, world)?;
        let mut flow = self.new_flow(
            client,
            unbound(probe.proto, probe.dst, client, world),
            probe.time,
            world,
        );
        flow.probe = Some(probe);
        let id = self.admit(flow, world)?;
        self.by_socket.insert(probe.socket, id);
        Some(id)
    }

    pub fn probe_ended(&mut self, socket: SocketId, result: ProbeResult) -> Option<FlowId> {
        let flow = self.on_socket(socket)?;
        flow.probe_result = Some(result);
        Some(flow.id)
    }

    pub fn call(&mut self, call: Call, world: &World) -> Option<FlowId> {
        if let Some(flow) = self.on_socket(call.socket).filter(|flow| flow.probe.is_some()) {
            flow.call.get_or_insert(call);
            return None;
        }
        if call.proto == Protocol::Udp {
            self.unsent.extend((self.unsent.len() < CAPACITY).then(|| call.clone()));
            self.calls.insert(call.socket, call);
            return None;
        }
        // Both of a hook's programs report a call if another processor takes the socket's slot
        // in the kernel's table between them.
        let is_same = |first: &Call| first.dst == call.dst && call.time - first.time < PATIENCE;
        let socket = call.socket;
        let unopened = self.on_socket(socket).filter(|flow| flow.opened.is_none());
        if unopened
            .is_some_and(|flow| flow.paths.is_empty() && flow.call.as_ref().is_some_and(is_same))
        {
            return None;
        }
        self.open_call(call, world).inspect(|id| self.by_socket.insert(socket, *id))
    }

    /// Begins a flow for each UDP call that no packet has followed in time.
    pub fn overdue_calls(&mut self, world: &World) -> Vec<FlowId> {
        let mut opened = Vec::new();
        while let Some(call) = self.unsent.pop_front_if(|call| world.now - call.time >= PATIENCE) {
            if !self.senders.contains(&call.socket) {
                self.senders.insert(call.socket, ());
                opened.extend(self.open_call(call, world));
            }
        }
        opened
    }

    fn open_call(&mut self, call: Call, world: &World) -> Option<FlowId> {
        let client = Client::in_netns(call.netns, world)?;
        let mut flow =
            self.new_flow(client, unbound(call.proto, call.dst, client, world), call.time, world);
        flow.call = Some(call);
        self.admit(flow, world)
    }

    pub fn socket(&mut self, event: SocketEvent, world: &World) -> Option<FlowId> {
        let SocketEvent { time, tuple, key, .. } = event;
        self.thaw_with(tuple, world);
        let (id, direction) = match event.step {
            SocketStep::Opened => {
                let flow = self.on_socket(event.socket?)?;
                flow.opened = Some(tuple);
                flow.alias(tuple);
                let id = flow.id;
                self.note_reuse(id, tuple);
                self.by_tuple.insert(tuple, id);
                (id, Direction::Request)
            }
            SocketStep::Established => {
                let flow = self.on_socket(event.socket?)?;
                flow.established = Some(time);
                flow.last_seen = flow.last_seen.max(time);
                return Some(flow.id);
            }
            // A retransmitted FIN is not a stall, since no data is waiting.
            SocketStep::Retransmitted { size: 0, .. } => return None,
            SocketStep::Retransmitted { size, mean_acked_size } => {
                let known =
                    self.by_alias(tuple).or_else(|| self.resume_connection(tuple, time, world));
                let (id, direction) = known.or_else(|| self.adopt(tuple, time, world))?;
                self.get_mut(id)?.retransmitted(direction, time, key, [size, mean_acked_size]);
                (id, direction)
            }
        };
        self.index_key(key, id, direction);
        Some(id)
    }

    pub(super) fn by_alias(&self, tuple: Tuple) -> Option<(FlowId, Direction)> {
        let request = self.by_tuple.get(&tuple).map(|id| (*id, Direction::Request));
        request.or_else(|| self.by_tuple.get(&tuple.reversed()).map(|id| (*id, Direction::Reply)))
    }

    /// Begins to follow a connection that conntrack knew before the run.
    pub(super) fn resume_connection(
        &mut self,
        tuple: Tuple,
        time: Time,
        world: &World,
    ) -> Option<(FlowId, Direction)> {
        let known = self.earlier.get(tuple).or_else(|| self.earlier.get(tuple.reversed()));
        // A TCP entry without a reply is only a handshake, whose next SYN begins its flow.
        let is_open = |entry: &Connection| entry.replied || tuple.proto == Protocol::Udp;
        let connection @ Connection { original, replied, .. } = known.filter(is_open)?;
        (!self.renew_forgotten(tuple)).then_some(())?;
        let mut flow =
            self.new_flow(Client::with_address(original.src.ip(), world), original, time, world);
        self.earlier.remove(original);
        connection.aliases().into_iter().for_each(|alias| flow.alias(alias));
        (flow.wire, flow.predates_run, flow.replied_before) = (Some(original), true, replied);
        if flow.client == Client::Host && original.proto == Protocol::Tcp {
            flow.opened = Some(original);
        }
        self.admit(flow, world)?;
        self.by_alias(tuple)
    }

    /// Begins to follow an established connection of which only one tuple is known.
    pub(super) fn adopt(
        &mut self,
        tuple: Tuple,
        time: Time,
        world: &World,
    ) -> Option<(FlowId, Direction)> {
        (!self.renew_forgotten(tuple)).then_some(())?;
        // With nothing to say which end is the server, it is the one with the lower port.
        let mut ways = [tuple, tuple.reversed()];
        ways.sort_by_key(|way| way.dst.port());
        ways.into_iter().find_map(|asked| {
            let mut flow =
                self.new_flow(Client::with_address(asked.src.ip(), world), asked, time, world);
            flow.alias(asked);
            (flow.wire, flow.predates_run) = (Some(asked), true);
            self.admit(flow, world)
        })?;
        self.by_alias(tuple)
    }
}

/// Returns the tuple of a socket that has no source port yet.
fn unbound(proto: Protocol, dst: SocketAddr, client: Client, world: &World) -> Tuple {
    let pod = client.link().and_then(|link| world.host.pods.get(&link));
    let own = pod.and_then(|pod| pod.addresses.iter().find(|ip| ip.is_ipv4() == dst.is_ipv4()));
    let any: IpAddr =
        if dst.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    Tuple { proto, src: SocketAddr::new(own.copied().unwrap_or(any), 0), dst }
}
