//! Decides which new flows are held.
//!
//! A *gate* stands for one client and destination. While the node is busy, each flow that is followed
//! in full opens its gate for a second. So a held flow needs no look at the filter, and a quiet node
//! reports every flow.

use aya_ebpf::{macros::map, maps::Array, programs::TcContext};
use tracer_ebpf::{
    dns::Message,
    glance::End,
    key::mix,
    packet::{Packet, TCP, kind},
    settings::counter,
};

use super::{lookups, release};
use crate::{
    backup,
    filter::Tracking,
    kernel::field,
    leaky::Leaky,
    maps::{count, in_place, long_micros, setting},
    measure,
    state::{HookPoint, KEYS},
};

const GATE_BITS: u32 = 12;
const OPEN_FOR_MICROS: u64 = 1_000_000;
/// The node is busy once this many flows have been followed, less so many for each epoch since.
const BURST: u32 = 16;
const EACH_EPOCH: u32 = 2;

#[repr(C)]
struct Entry {
    gate: u64,
    opened_at: u64,
}

#[map]
static GATES: Array<Entry> = Array::with_max_entries(1 << GATE_BITS, 0);
/// The flows that have been followed.
#[map]
static LOAD: Array<Leaky> = Array::with_max_entries(1, 0);

#[derive(Clone, Copy, PartialEq)]
pub struct Gate(pub u64);

impl Gate {
    /// The gate for the calls in one network namespace.
    #[inline(always)]
    pub fn of_call(netns: u64, server: End, protocol: u32) -> Self {
        Self(mix(mix(server.hash() ^ u64::from(protocol) << 16) ^ netns))
    }

    /// The gate for the flows that have no call, and begin at one point. The client's address counts
    /// only if the user's filter can depend on it.
    #[inline(always)]
    pub fn of_packet(point: u32, [client, server]: [End; 2], protocol: u32) -> Self {
        let client = if setting!(by_source) != 0 { mix(client.address) } else { 0 };
        Self::of_call(!u64::from(point) ^ client, server, protocol)
    }

    #[inline(always)]
    fn entry(self) -> Option<&'static mut Entry> {
        in_place(GATES.get_ptr_mut((self.0 >> (u64::BITS - GATE_BITS)) as u32))
    }

    #[inline(always)]
    pub fn is_open(self) -> bool {
        self.entry().is_some_and(|it| {
            it.gate == self.0 && long_micros().wrapping_sub(it.opened_at) < OPEN_FOR_MICROS
        })
    }

    /// Has the next flows followed in full, so that a flood of failures meets the limit on those.
    #[inline(always)]
    pub fn close(self) {
        self.entry().into_iter().for_each(|entry| entry.gate = 0);
    }

    /// Notes that a flow is followed in full.
    #[inline(never)]
    pub fn note_followed(self) {
        let (Some(load), Some(entry)) = (in_place(LOAD.get_ptr_mut(0)), self.entry()) else {
            return;
        };
        let level = load.level(EACH_EPOCH);
        *load = Leaky::at(BURST.min(level + 1));
        if level >= BURST && release::is_swept() {
            *entry = Entry { gate: self.0, opened_at: long_micros() };
            count(counter::GATES_OPENED);
        }
    }
}

/// Notes a packet that is reported at a tc hook.
#[inline(never)]
pub fn note_reported(ctx: &TcContext, hook: u32, packet: &Packet, socket: u64, tracking: Tracking) {
    let ends = End::both_of(&packet.tuple);
    let query = Message::read(packet.head).filter(|it| !it.is_response);
    match query.filter(|_| tracking == Tracking::FollowDns && packet.kind == kind::DATAGRAM) {
        Some(query) => lookups::note_followed(ends[0], query.id),
        None if packet.kind == kind::SYN && packet.tuple.protocol == u32::from(TCP) => {}
        None => return,
    }
    let here = HookPoint::new(hook, field!(ctx.skb.skb, ifindex), packet);
    let is_first_hop = KEYS.get(packet.key).is_some_and(|it| it.value.first_hook == here);
    if is_first_hop && backup::find_socket(socket) == Tracking::Ignore {
        Gate::of_packet(measure::point(ctx, hook, packet.ttl), ends, packet.tuple.protocol)
            .note_followed();
    }
}
