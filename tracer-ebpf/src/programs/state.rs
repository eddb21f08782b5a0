//! What the programs remember of sockets, packets and tuples.

use aya_ebpf::{
    macros::map,
    maps::{Array, LruHashMap},
};
use tracer_ebpf::{
    packet::{Packet, Tuple},
    settings::{TUPLE_SPILL_CAPACITY, counter},
};

use crate::{
    flood::{DropBuckets, hash_address},
    maps::{Epoch, epoch},
    table::{Slot, Table, mix},
};

/// In epochs. A packet can wait 3 s for ARP, and a flow's next one may be later still.
pub const PACKET_LIFETIME: u32 = 20;
pub const FLOW_LIFETIME: u32 = 64;

/// Why a flow is followed. It passes from a socket to a packet's key, and on to each tuple.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FlowInfo {
    pub buckets: DropBuckets,
    pub dns: u32,
}

impl FlowInfo {
    pub const NONE: Self = Self { buckets: DropBuckets::NONE, dns: 0 };
}

/// A hook on an interface, and a TTL. A key that comes to the same place again is a new packet.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct HookPoint(u32);

impl HookPoint {
    pub const SOCKET: Self = Self(0);
    pub const DROP: Self = Self(u32::MAX);

    #[inline(always)]
    pub fn new(hook: u32, ifindex: u32, packet: &Packet) -> Self {
        Self(ifindex << 10 | u32::from(packet.ttl) << 2 | hook)
    }
}

/// A socket whose packets are followed, wherever they go.
#[repr(C)]
pub struct SocketState {
    pub netns: u64,
    /// A digest of the last call's destination and time, to report a run of like calls once.
    pub last_call: u64,
    pub info: FlowInfo,
    /// One from when a child cgroup's program sees a call until the parent's does.
    pub seen_in_child: u32,
}

/// A packet on its way. Its first hook decides for the rest.
#[repr(C)]
pub struct PacketState {
    pub info: FlowInfo,
    pub first_hook: HookPoint,
    /// The epoch in which it was left out, as part of a flood.
    pub suppressed_in: Epoch,
}

/// One direction of a tuple, with what is needed to sample its datagrams and drops.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DirectionState {
    /// The packet last reported, whose other hops and drop are reported too, and its first hook.
    pub sampled: u32,
    pub first_hook: HookPoint,
    pub epoch: u16,
    pub largest: u16,
    pub drop_epoch: u16,
    pub drops: u16,
}

/// Both directions of one tuple.
#[repr(C)]
pub struct FlowState {
    pub directions: [DirectionState; 2],
    pub info: FlowInfo,
    /// Which side sends the requests, or [`NOT_FOLLOWED`].
    pub request_direction: u32,
}

/// Spares the filter's lookups for datagrams that have failed them in this epoch.
pub const NOT_FOLLOWED: u32 = 2;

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
// Each new connection touches new slots, so they are few enough to stay in the processor's cache.
table!(FLOWS: FlowState = FLOW_SLOTS + FLOW_SPILL[TUPLE_SPILL_CAPACITY], 13, |id| mix(id) >> 40, Some(counter::TUPLE_SPILLS));
table!(KEYS: PacketState = KEY_SLOTS + KEY_SPILL[1 << 13], 11, |key| mix(key) >> 40, None);
table!(SOCKETS: SocketState = SOCKET_SLOTS + SOCKET_SPILL[1 << 13], 11, core::convert::identity, Some(counter::SOCKET_SPILLS));

/// A number that is the same for a tuple and its reverse, and which of the two this is.
#[inline(always)]
pub fn tuple_id(tuple: &Tuple) -> (u64, usize) {
    let src = mix(mix(hash_address(&tuple.src)) ^ u64::from(tuple.src_port));
    let dst = mix(mix(hash_address(&tuple.dst)) ^ u64::from(tuple.dst_port));
    let id = (src ^ (src >> 29)).wrapping_add(dst ^ (dst >> 29)) ^ u64::from(tuple.protocol);
    (id, (src < dst).into())
}

#[inline(always)]
pub fn short_key(key: u64) -> u32 {
    (key >> 32) as u32 ^ key as u32
}

impl DirectionState {
    pub const UNUSED: Self = Self {
        sampled: 0,
        first_hook: HookPoint::SOCKET,
        epoch: 0,
        largest: 0,
        drop_epoch: 0,
        drops: 0,
    };

    /// One datagram an epoch shows that a flow lives. A larger one may meet a new MTU.
    #[inline(always)]
    pub fn should_skip(&mut self, packet: &Packet, point: HookPoint) -> bool {
        let same_key = self.sampled == short_key(packet.key);
        let is_next_hop = same_key && self.first_hook != point;
        let should_skip =
            !is_next_hop && self.epoch == epoch() as u16 && packet.len <= self.largest;
        if should_skip && same_key {
            self.sampled = !self.sampled;
        }
        should_skip
    }

    #[inline(always)]
    pub fn sample(&mut self, packet: &Packet, point: HookPoint) {
        // A flow's way may change, so that its like packets never come to the old place again.
        if self.sampled != short_key(packet.key) || self.epoch != epoch() as u16 {
            self.first_hook = point;
        }
        (self.sampled, self.epoch) = (short_key(packet.key), epoch() as u16);
        self.largest = self.largest.max(packet.len);
    }
}

impl FlowState {
    #[inline(always)]
    pub fn reset(&mut self, info: &FlowInfo, request_direction: u32) {
        (self.directions[0], self.directions[1]) = (DirectionState::UNUSED, DirectionState::UNUSED);
        (self.info, self.request_direction) = (*info, request_direction);
    }
}

#[inline(always)]
pub fn followed_flow(id: u64) -> Option<&'static mut Slot<FlowState>> {
    FLOWS.get(id).filter(|slot| slot.value.request_direction != NOT_FOLLOWED)
}
