//! What the programs remember of sockets, packets and tuples.

use aya_ebpf::{
    macros::map,
    maps::{Array, LruHashMap},
};
use tracer_ebpf::{
    packet::{Packet, Tuple},
    settings::{SPILL_CAPACITY, counter},
};

use crate::{
    flood::{Origin, digest},
    maps::{Epoch, epoch},
    table::{Slot, Table, mix},
};

/// In epochs. A packet can wait 3 s for ARP, and a flow's next one may be later still.
pub const PACKET_HOLD: u32 = 20;
pub const FLOW_HOLD: u32 = 64;

/// Why a flow is followed. It passes from a socket to a packet's key, and on to each tuple.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Lead {
    pub origin: Origin,
    pub dns: u32,
}

impl Lead {
    pub const NONE: Self = Self { origin: Origin::NONE, dns: 0 };
}

/// A hook on an interface, and a TTL. A key that comes to the same place again is a new packet.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
pub struct Place(u32);

impl Place {
    pub const SOCKET: Self = Self(0);
    pub const DROP: Self = Self(u32::MAX);

    #[inline(always)]
    pub fn new(hook: u32, ifindex: u32, packet: &Packet) -> Self {
        Self(ifindex << 10 | u32::from(packet.ttl) << 2 | hook)
    }
}

/// A socket whose packets are followed, wherever they go.
#[repr(C)]
pub struct Caller {
    pub netns: u64,
    /// A digest of the last call's destination and time, to report a run of like calls once.
    pub last_call: u64,
    pub lead: Lead,
    /// One from when a child cgroup's program sees a call until the parent's does.
    pub seen_below: u32,
}

/// A packet on its way. Its first hook decides for the rest.
#[repr(C)]
pub struct Traveller {
    pub lead: Lead,
    pub first: Place,
    /// The epoch in which it was left out, as part of a flood.
    pub left_out: Epoch,
}

/// One direction of a tuple, with what is needed to sample its datagrams and drops.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Side {
    /// The packet last reported, whose other hops and drop are reported too, and its first hook.
    pub sampled: u32,
    pub first: Place,
    pub epoch: u16,
    pub largest: u16,
    pub drop_epoch: u16,
    pub drops: u16,
}

/// Both directions of one tuple.
#[repr(C)]
pub struct Flow {
    pub sides: [Side; 2],
    pub lead: Lead,
    /// Which side sends the requests, or [`UNWANTED`].
    pub client: u32,
}

/// Spares the filter's lookups for datagrams that have failed them in this epoch.
pub const UNWANTED: u32 = 2;

macro_rules! table {
    ($name:ident: $value:ty = $slots:ident + $spill:ident[$room:expr], $bits:literal, $hash:expr, $spills:expr) => {
        #[map]
        static $slots: Array<Slot<$value>> = Array::with_max_entries(1 << $bits, 0);
        #[map]
        static $spill: LruHashMap<u64, Slot<$value>> = LruHashMap::with_max_entries($room, 0);
        pub const $name: Table<$value> = Table {
            slots: &$slots,
            spill: &$spill,
            place: |id| ($hash)(id) as u32 & ((1 << $bits) - 1),
            spills: $spills,
        };
    };
}
// Each new connection touches new slots, so they are few enough to stay in the processor's cache.
table!(FLOWS: Flow = FLOW_SLOTS + FLOW_SPILL[SPILL_CAPACITY], 13, |id| mix(id) >> 40, Some(counter::SPILLED));
table!(KEYS: Traveller = KEY_SLOTS + KEY_SPILL[1 << 13], 11, |key| mix(key) >> 40, None);
table!(SOCKETS: Caller = SOCKET_SLOTS + SOCKET_SPILL[1 << 13], 11, core::convert::identity, Some(counter::SOCKET_SPILLS));

/// A number that is the same for a tuple and its reverse, and which of the two this is.
#[inline(always)]
pub fn identify(tuple: &Tuple) -> (u64, usize) {
    let src = mix(mix(digest(&tuple.src)) ^ u64::from(tuple.src_port));
    let dst = mix(mix(digest(&tuple.dst)) ^ u64::from(tuple.dst_port));
    let id = (src ^ (src >> 29)).wrapping_add(dst ^ (dst >> 29)) ^ u64::from(tuple.protocol);
    (id, (src < dst).into())
}

#[inline(always)]
pub fn short(key: u64) -> u32 {
    (key >> 32) as u32 ^ key as u32
}

impl Side {
    pub const UNUSED: Self =
        Self { sampled: 0, first: Place::SOCKET, epoch: 0, largest: 0, drop_epoch: 0, drops: 0 };

    /// One datagram an epoch shows that a flow lives. A larger one may meet a new MTU.
    #[inline(always)]
    pub fn skips(&mut self, packet: &Packet, here: Place) -> bool {
        let is_alike = self.sampled == short(packet.key);
        let goes_on = is_alike && self.first != here;
        let skips = !goes_on && self.epoch == epoch() as u16 && packet.len <= self.largest;
        if skips && is_alike {
            self.sampled = !self.sampled;
        }
        skips
    }

    #[inline(always)]
    pub fn sample(&mut self, packet: &Packet, here: Place) {
        // A flow's way may change, so that its like packets never come to the old place again.
        if self.sampled != short(packet.key) || self.epoch != epoch() as u16 {
            self.first = here;
        }
        (self.sampled, self.epoch) = (short(packet.key), epoch() as u16);
        self.largest = self.largest.max(packet.len);
    }
}

impl Flow {
    #[inline(always)]
    pub fn reset(&mut self, lead: &Lead, client: u32) {
        (self.sides[0], self.sides[1]) = (Side::UNUSED, Side::UNUSED);
        (self.lead, self.client) = (*lead, client);
    }
}

#[inline(always)]
pub fn followed(id: u64) -> Option<&'static mut Slot<Flow>> {
    FLOWS.get(id).filter(|slot| slot.value.client != UNWANTED)
}
