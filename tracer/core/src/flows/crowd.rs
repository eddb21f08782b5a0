//! How a monitor's table of flows makes do with less room: it freezes some flows, and forgets others.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use super::{
    Direction, Flow, Flows, Hop,
    frozen::{Freezer, Freezing, Handle},
};
use crate::{
    model::{
        net::{FlowId, Protocol, Time, Tuple},
        packet::{Dns, Kind},
        report::Outcome,
    },
    world::World,
};

/// The number of live flows above which a monitor freezes those that wait, and forgets those that are
/// likely to be over.
const CROWDED: usize = 1024;
/// The most keys and calls that a monitor keeps beyond those of its live flows.
const SPARE_KEYS: usize = 1 << 14;
const SPARE_CALLS: usize = 1 << 11;

/// What a request has in common with its copies, and with no other flow's.
fn identity(hop: &Hop) -> u64 {
    let packet = hop.seen.packet;
    let own =
        if packet.kind == Kind::Syn { Some(packet.key.0) } else { hop.seen.socket.map(|it| it.0) };
    let query = if let Kind::Datagram(Some(Dns::Query { id })) = packet.kind { id } else { 0 };
    FixedState::default().hash_one((packet.tuple, own, query))
}

/// What an open connection's packets with this tuple have in common, in both directions.
fn identity_of_connection(tuple: Tuple) -> u64 {
    FixedState::default().hash_one((tuple.min(tuple.reversed()), tuple.proto))
}

impl Flows {
    pub fn is_crowded(&self, world: &World) -> bool {
        world.mode.is_monitor() && self.live.len() + self.freezer.count() > CROWDED
    }

    pub fn frozen(&self) -> usize {
        self.freezer.count()
    }

    /// Freezes a flow that waits until this time, if it is like another. Returns whether it is no longer
    /// live, or an error if it should be frozen and there is no room.
    pub fn freeze(&mut self, id: FlowId, until: Time) -> Result<bool, NoRoom> {
        let can_take = self.get(id).is_some_and(Freezer::can_take);
        let Some(flow) = can_take.then(|| self.remove(id)).flatten() else { return Ok(false) };
        let (flow, result) = match self.freezer.freeze(flow, until) {
            Freezing::Frozen => return Ok(true),
            Freezing::Unlike(flow) => (flow, Ok(false)),
            Freezing::Full(flow) => (flow, Err(NoRoom)),
        };
        self.put_back(flow);
        result
    }

    fn put_back(&mut self, flow: Box<Flow>) {
        let id = flow.id;
        // A newer flow may have its ports by now.
        let is_newest =
            flow.aliases.iter().all(|it| self.by_tuple.get(it).is_none_or(|other| *other < id));
        self.by_tuple.extend(flow.aliases.iter().filter(|_| is_newest).map(|alias| (*alias, id)));
        flow.paths.iter().for_each(|path| self.index_key(path.key(), id, Direction::Request));
        match (flow.proto(), &flow.call) {
            (Protocol::Udp, _) if !is_newest => {}
            (Protocol::Udp, _) => {
                flow.aliases.iter().for_each(|it| self.by_client_port.insert(it.src, id))
            }
            (_, Some(call)) => self.by_socket.insert(call.socket, id),
            (_, None) => {}
        }
        self.live.insert(id, flow);
    }

    fn revive(&mut self, mut flow: Flow, world: &World) {
        let listed = flow.target.service().map(|old| (old, world.cluster.service(&old.name)));
        let has_changed =
            listed.is_none_or(|(old, new)| new.is_none_or(|new| !std::sync::Arc::ptr_eq(old, new)));
        if has_changed && self.retargeted >= flow.started {
            let departed = listed
                .zip(flow.backend())
                .and_then(|((old, _), backend)| world.lag.departure(&old.name, backend.ip()));
            let changed = departed.filter(|time| *time >= flow.started).unwrap_or(self.retargeted);
            flow.follow_change(changed, world);
        }
        self.thawed.push(flow.id);
        self.put_back(Box::new(flow));
    }

    fn thaw_by(&mut self, handles: impl IntoIterator<Item = Handle>, world: &World) {
        for handle in handles {
            if let Some(flow) = self.freezer.thaw_by(handle) {
                self.revive(flow, world);
            }
        }
    }

    /// Thaws the flows that have a tuple, in either direction.
    pub(super) fn thaw_with(&mut self, tuple: Tuple, world: &World) {
        if self.freezer.count() > 0 {
            self.thaw_by([tuple, tuple.reversed()].map(Handle::Tuple), world);
        }
    }

    /// Thaws the flows that a packet may belong to.
    pub(super) fn thaw_for(&mut self, hop: &Hop, world: &World) {
        let packet = hop.seen.packet;
        if self.freezer.count() > 0 {
            self.thaw_with(packet.tuple, world);
            let as_reply = match packet.kind {
                Kind::Datagram(_) => Handle::Client(packet.tuple.dst),
                _ => Handle::Key(packet.key.of_acknowledged_syn()),
            };
            self.thaw_by([Handle::Key(packet.key), as_reply], world);
        }
    }

    /// Thaws the flows whose wait is over, until there are `most` live ones. Gives all that have been
    /// thawed since the last call, for whatever reason.
    pub fn thaw_due(&mut self, most: usize, world: &World) -> Vec<FlowId> {
        while self.live.len() < most
            && let Some(flow) = self.freezer.thaw_due(world.now)
        {
            self.revive(flow, world);
        }
        std::mem::take(&mut self.thawed)
    }

    /// Keeps a little of a flow that is about to be removed before its time: enough to resume an open
    /// connection, or not to count a failure again. A UDP flow that has worked begins anew with its next
    /// datagram, which may fail.
    pub fn keep_trace_of(&mut self, id: FlowId, outcome: Option<Outcome>) {
        let Some(flow) = self.live.get(&id) else { return };
        if flow.is_open_connection() {
            let Some(connection) = flow.connection().filter(|_| !flow.is_closed()) else { return };
            self.earlier.insert(connection);
            if outcome.is_some_and(Outcome::is_failure) {
                let aliases = connection.aliases().map(identity_of_connection);
                aliases.into_iter().for_each(|alias| self.forgotten.insert(alias, ()));
            }
        } else if outcome.is_none_or(Outcome::is_failure) {
            flow.requests().for_each(|path| self.forgotten.insert(identity(path.first()), ()));
        }
    }

    /// Whether a packet is a further request of a flow that has been counted and forgotten.
    pub(super) fn is_of_forgotten(&self, hop: &Hop) -> bool {
        !self.forgotten.is_empty() && self.forgotten.contains(&identity(hop))
    }

    /// Whether a tuple is that of a connection whose failure has been counted and forgotten. It is then
    /// known for longer.
    pub(super) fn renew_forgotten(&mut self, tuple: Tuple) -> bool {
        let identity = identity_of_connection(tuple);
        self.forgotten.contains(&identity).then(|| self.forgotten.insert(identity, ())).is_some()
    }

    /// Keeps the indexes small.
    pub fn trim(&mut self) {
        self.freezer.tidy();
        self.calls.age_past(SPARE_CALLS);
        self.senders.age_past(SPARE_KEYS);
        self.by_client_port.age_past(SPARE_CALLS);
        self.unsent.retain(|call| !self.senders.contains(&call.socket));
        self.unsent.truncate(SPARE_CALLS);
        // A long UDP flow keeps only its latest packets, and leaves the others' keys behind.
        if self.by_key.len() > self.live.len() * 4 + SPARE_KEYS {
            let live = &self.live;
            self.by_key.retain(|key, owners| {
                let mut flows = owners.iter().filter_map(|(id, _)| live.get(id));
                flows.any(|it| {
                    it.proto().has_handshake() || it.paths.iter().any(|path| path.key() == *key)
                })
            });
        }
    }
}

/// There is no room to freeze a flow.
pub struct NoRoom;
