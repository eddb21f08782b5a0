//! The state that the programs keep for each followed socket, packet and tuple.

use aya_ebpf::{
    macros::map,
    maps::{Array, LruHashMap},
};
use tracer_ebpf::{
    key::{hash_address, mix},
    packet::{Packet, Tuple},
    settings::{TUPLE_SPILL_CAPACITY, counter},
};

use crate::{
    flood::DropBuckets,
    maps::{Epoch, epoch},
    table::{Slot, Table},
};

/// The epochs for which a key or a socket keeps its slot, about 5 s. A packet can wait 3 s for ARP.
pub const PACKET_LIFETIME: u32 = 20;
/// The epochs for which an idle tuple keeps its slot, about 16 s.
pub const FLOW_LIFETIME: u32 = 64;

/// The properties of a followed flow that NAT must not change. They are copied from its socket to
/// its packets' keys, and from those to each of its tuples.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FlowInfo {
    pub buckets: DropBuckets,
    /// One if the flow is DNS.
    pub dns: u32,
}

impl FlowInfo {
    /// The placeholder for a flow that is not followed.
    pub const NONE: Self = Self { buckets: DropBuckets::NONE, dns: 0 };
}

/// A point on a packet's path: a hook, an interface and a TTL, packed in one word.
///
/// A packet passes each point once. So a key that is seen at the same point again belongs to a new
/// packet, such as a retransmission.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct HookPoint(u32);

impl HookPoint {
    /// The sending socket, before any tc hook.
    pub const SOCKET: Self = Self(0);
    /// The drop hook.
    pub const DROP: Self = Self(u32::MAX);

    /// Returns the point at which a tc or XDP hook sees `packet`.
    #[inline(always)]
    pub fn new(hook: u32, ifindex: u32, packet: &Packet) -> Self {
        Self::at(hook, ifindex, packet.ttl)
    }

    #[inline(always)]
    pub fn at(hook: u32, ifindex: u32, ttl: u8) -> Self {
        Self(ifindex << 10 | u32::from(ttl) << 2 | hook)
    }
}

/// The state of a followed socket. Its packets are followed whatever their destination becomes.
#[repr(C)]
pub struct SocketState {
    pub netns: u64,
    /// A hash of the last call's destination and epoch, so that repeated calls are reported once.
    pub last_call: u64,
    pub info: FlowInfo,
    /// One from when a child cgroup's program sees a call until the top cgroup's program sees it.
    pub seen_in_child: u32,
}

/// The state of a packet in flight, stored under its key. Later hooks repeat the decision that its
/// first hook made.
#[repr(C)]
pub struct PacketState {
    pub info: FlowInfo,
    pub first_hook: HookPoint,
    /// The epoch in which the packet was suppressed as part of a flood, or zero if it is followed.
    pub suppressed_in: Epoch,
}

/// The sampling state for the datagrams and drops in one direction of a tuple.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DirectionState {
    /// The [`short_key`] of the packet last reported. Its other hops and its drop are reported too.
    pub sampled: u32,
    pub first_hook: HookPoint,
    /// The epoch of the last sample.
    pub epoch: u16,
    /// The length of the largest packet sampled.
    pub largest: u16,
    pub drop_epoch: u16,
    /// The number of drops reported in `drop_epoch`.
    pub drops: u16,
}

/// The state of one tuple and its reverse. A flow that is NATed has one for each of its tuples.
#[repr(C)]
pub struct FlowState {
    pub directions: [DirectionState; 2],
    pub info: FlowInfo,
    /// The index in `directions` of the client's packets, or [`NOT_FOLLOWED`].
    pub request_direction: u32,
}

/// The `request_direction` of a UDP tuple that the filter did not match. It caches that result for
/// one epoch, to save the filter's lookups.
pub const NOT_FOLLOWED: u32 = 2;

/// Declares a [`Table`] and its two maps. The array has `1 << $bits` slots.
macro_rules! table {
    ($name:ident: $value:ty = $slots:ident + $spill:ident[$capacity:expr], $bits:literal, $hash:expr, $spill_counter:expr) => {
        #[map]
        static $slots: Array<Slot<$value>> = Array::with_max_entries(1 << $bits, 0);
        #[map]
        static $spill: LruHashMap<u64, Slot<$value>> = LruHashMap::with_max_entries($capacity, 0);
        pub const $name: Table<$value> = Table {
            slots: &$slots,
            spill: &$spill,
            slot_index: |id| ($hash)(id) as u32 & ((1 << $bits) - 1),
            spill_counter: $spill_counter,
        };
    };
}
// Each new connection touches new slots, so the arrays are small enough to stay in the CPU's cache.
table!(FLOWS: FlowState = FLOW_SLOTS + FLOW_SPILL[TUPLE_SPILL_CAPACITY], 13, |id| mix(id) >> 40, Some(counter::TUPLE_SPILLS));
table!(KEYS: PacketState = KEY_SLOTS + KEY_SPILL[1 << 13], 11, |key| mix(key) >> 40, None);
table!(SOCKETS: SocketState = SOCKET_SLOTS + SOCKET_SPILL[1 << 13], 11, core::convert::identity, Some(counter::SOCKET_SPILLS));

/// Returns an id that is the same for a tuple and its reverse, and the direction (0 or 1) of this
/// one.
#[inline(always)]
pub fn tuple_id(tuple: &Tuple) -> (u64, usize) {
    let src = mix(mix(hash_address(&tuple.src)) ^ u64::from(tuple.src_port));
    let dst = mix(mix(hash_address(&tuple.dst)) ^ u64::from(tuple.dst_port));
    let id = (src ^ (src >> 29)).wrapping_add(dst ^ (dst >> 29)) ^ u64::from(tuple.protocol);
    (id, (src < dst).into())
}

/// Folds a packet key into 32 bits.
#[inline(always)]
pub fn short_key(key: u64) -> u32 {
    (key >> 32) as u32 ^ key as u32
}

impl DirectionState {
    /// The state of a direction in which no packet has been seen.
    pub const UNUSED: Self = Self {
        sampled: 0,
        first_hook: HookPoint::SOCKET,
        epoch: 0,
        largest: 0,
        drop_epoch: 0,
        drops: 0,
    };

    /// Returns whether sampling leaves this datagram out.
    ///
    /// One datagram in each epoch is reported, to show that the flow is alive. So is any that is
    /// larger than all before it, since it may exceed an MTU.
    #[inline(always)]
    pub fn should_skip(&mut self, packet: &Packet, point: HookPoint) -> bool {
        let same_key = self.sampled == short_key(packet.key);
        let is_next_hop = same_key && self.first_hook != point;
        let skip = !is_next_hop && self.epoch == epoch() as u16 && packet.len <= self.largest;
        if skip && same_key {
            // This is a new packet with the sample's key. Its later hops must not match the sample.
            self.sampled = !self.sampled;
        }
        skip
    }

    /// Records this datagram as the current sample.
    #[inline(always)]
    pub fn sample(&mut self, packet: &Packet, point: HookPoint) {
        // The first hook is renewed each epoch, because a new route may bypass the old one.
        if self.sampled != short_key(packet.key) || self.epoch != epoch() as u16 {
            self.first_hook = point;
        }
        (self.sampled, self.epoch) = (short_key(packet.key), epoch() as u16);
        self.largest = self.largest.max(packet.len);
    }
}

impl FlowState {
    /// Initialises the entry for a new flow.
    #[inline(always)]
    pub fn reset(&mut self, info: &FlowInfo, request_direction: u32) {
        (self.directions[0], self.directions[1]) = (DirectionState::UNUSED, DirectionState::UNUSED);
        (self.info, self.request_direction) = (*info, request_direction);
    }
}

/// Looks up a tuple by its id, and returns its entry if it is followed.
#[inline(always)]
pub fn followed_flow(id: u64) -> Option<&'static mut Slot<FlowState>> {
    FLOWS.get(id).filter(|slot| slot.value.request_direction != NOT_FOLLOWED)
}
