//! The table of the TCP connections that are measured, and the tuples by which each is found.
//!
//! NAT gives a connection another tuple at a later hook. Sequence numbers stay the same, so those of
//! a connection's first segments are kept, and an unknown tuple that has them becomes an alias. That
//! also works for a connection that was open before the run.

use core::hint::black_box;

use aya_ebpf::{
    macros::map,
    maps::{Array, PerCpuArray},
};
use tracer_ebpf::{
    connection::{Arrival, Connection, Micros},
    held::HeldFlow,
    key::mix,
    packet::{TCP, Tuple},
    segment::{Segment, flag},
    settings::{CONNECTION_CAPACITY, counter},
};
use zerocopy::FromZeros;

use crate::{
    filter::{self, Tracking},
    maps::{count, in_place, measured_namespace, micros},
    state::tuple_id,
};

/// The number of slots that a new connection may take.
const CHOICES: u32 = 4;
const LATEST_SLOTS: usize = 32;
const ALIAS_SETS: u32 = 2 * CONNECTION_CAPACITY;
const RECENT_SLOTS: u32 = 1 << 12;
/// The number of a connection's first segments whose sequence numbers are kept.
const LINKING_SEGMENTS: u8 = 16;
/// The idle time after which a connection gives way to a new one, with data and without.
const IDLE_WITH_DATA: Micros = 10_000_000;
const IDLE_WITHOUT_DATA: Micros = 1_000_000;

/// A key, and the connection and direction that it leads to.
#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    key: u64,
    /// The connection's tag. It no longer matches once another connection has taken the slot.
    tag: u32,
    slot: u16,
    /// For an alias, the direction of the client's packets by [`tuple_id`]. For sequence numbers, one
    /// if the segment was the client's.
    side: u16,
}

/// The slots that one processor's latest connections took.
#[repr(C)]
struct Latest {
    count: u32,
    slots: [u32; LATEST_SLOTS],
}

#[map]
static LATEST: PerCpuArray<Latest> = PerCpuArray::with_max_entries(1, 0);
#[map]
static CONNECTIONS: Array<Connection> = Array::with_max_entries(CONNECTION_CAPACITY, 0);
#[map]
static ALIASES: Array<[Entry; 3]> = Array::with_max_entries(ALIAS_SETS, 0);
#[map]
static RECENT_SEGMENTS: Array<Entry> = Array::with_max_entries(RECENT_SLOTS, 0);
/// The tuples that are not measured, each mixed with the second in which that was decided.
#[map]
static UNWANTED: Array<u64> = Array::with_max_entries(RECENT_SLOTS, 0);

/// A connection that has been found, and the direction of the packet that it was found by.
pub struct Found {
    pub connection: &'static mut Connection,
    pub slot: u16,
    pub is_to_server: bool,
}

#[inline(always)]
fn index(key: u64, slots: u32) -> u32 {
    (mix(key) >> 40) as u32 & (slots - 1)
}

impl Entry {
    #[inline(always)]
    fn connection(&self) -> Option<&'static mut Connection> {
        let connection = in_place(CONNECTIONS.get_ptr_mut(self.slot.into()))?;
        (connection.report.tag == self.tag && self.tag != 0).then_some(connection)
    }
}

/// Looks a tuple up among the aliases.
#[inline(always)]
pub fn find(tuple: &Tuple) -> Option<Found> {
    let (id, direction) = tuple_id(tuple);
    let [first, second, third] = in_place(ALIASES.get_ptr_mut(index(id, ALIAS_SETS)))?;
    let alias = match id {
        _ if first.key == id => first,
        _ if second.key == id => second,
        _ if third.key == id => third,
        _ => return None,
    };
    // The compiler would repeat the comparison at each use, and the verifier try each mix of its results.
    let is_to_server = black_box(u64::from(usize::from(alias.side) == direction)) != 0;
    Some(Found { connection: alias.connection()?, slot: alias.slot, is_to_server })
}

/// Notes that a packet was dropped on this node, or met an ICMP error.
#[inline(never)]
pub fn note_drop(tuple: &Tuple) {
    if let Some(found) = find(tuple).filter(|_| tuple.protocol == u32::from(TCP)) {
        found.connection.note_drop(found.is_to_server);
    }
}

/// The key of the position in a connection at which one end is at `seq` and the other at `ack`.
#[inline(always)]
fn position(seq: u32, ack: u32) -> u64 {
    u64::from(seq) << 32 | u64::from(ack)
}

/// The position after a segment. A SYN has no acknowledgement number, so its IP id stands in.
#[inline(always)]
fn position_after(segment: &Segment) -> u64 {
    position(segment.end(), if segment.has(flag::ACK) { segment.ack } else { segment.id })
}

/// Keeps the sequence numbers of one of a connection's first segments, for its later hooks.
#[inline(always)]
pub fn keep_position(found: &Found, segment: &Segment) {
    if found.connection.taken <= LINKING_SEGMENTS {
        let (key, tag) = (position_after(segment), found.connection.report.tag);
        if let Some(entry) = in_place(RECENT_SEGMENTS.get_ptr_mut(index(key, RECENT_SLOTS))) {
            *entry = Entry { key, tag, slot: found.slot, side: found.is_to_server.into() };
        }
    }
}

/// Makes an unknown tuple an alias of its connection, which is begun if it is new and the filter
/// wants it. Returns whether [`find`] may now succeed.
#[inline(always)]
pub fn adopt(segment: &Segment, time: Micros) -> bool {
    let can_begin = segment.flags & (flag::SYN | flag::ACK) == flag::SYN
        || (segment.len != 0 && !segment.has(flag::SYN | flag::RST));
    link(segment) || (can_begin && begin(segment, time))
}

/// Looks for this same segment at an earlier hook, for the one before it, and for one that it answers.
#[inline(never)]
fn link(segment: &Segment) -> bool {
    let at = |key: u64| {
        in_place(RECENT_SEGMENTS.get_ptr_mut(index(key, RECENT_SLOTS))).filter(|it| it.key == key)
    };
    let (entry, is_same_segment, flip) = if let Some(entry) = at(position_after(segment)) {
        (entry, true, 0)
    } else if let Some(entry) = at(position(segment.seq, segment.ack)) {
        (entry, false, 0)
    } else if let Some(entry) = at(position(segment.ack, segment.seq)) {
        (entry, false, 1)
    } else {
        return false;
    };
    let Some(connection) = entry.connection() else { return false };
    let is_to_server = entry.side ^ flip != 0;
    if is_same_segment {
        connection.translate(&segment.tuple, is_to_server);
    }
    add_half_way_alias(connection, entry.slot);
    add_alias(&segment.tuple, is_to_server, entry.tag, entry.slot)
}

/// Between its two translations a packet has the client's address and the backend's. No tc hook need
/// see that tuple, but a firewall's drop has it.
#[inline(always)]
fn add_half_way_alias(connection: &Connection, slot: u16) {
    let ends = &connection.ends;
    let tuple = Tuple {
        src: ends.client,
        dst: ends.backend,
        src_port: ends.client_port,
        dst_port: ends.backend_port,
        protocol: TCP.into(),
    };
    add_alias(&tuple, true, connection.report.tag, slot);
}

/// Returns whether there was room. An alias of an open connection is never replaced by another tuple.
#[inline(never)]
fn add_alias(tuple: &Tuple, is_to_server: bool, tag: u32, slot: u16) -> bool {
    let (id, direction) = tuple_id(tuple);
    let Some([first, second, third]) = in_place(ALIASES.get_ptr_mut(index(id, ALIAS_SETS))) else {
        return false;
    };
    let is_free = |alias: &Entry| alias.connection().is_none_or(|old| old.is_closed != 0);
    let alias = match id {
        _ if first.key == id => first,
        _ if second.key == id => second,
        _ if third.key == id => third,
        _ if is_free(first) => first,
        _ if is_free(second) => second,
        _ if is_free(third) => third,
        _ => return false,
    };
    *alias = Entry { key: id, tag, slot, side: direction as u16 ^ u16::from(!is_to_server) };
    true
}

/// Returns whether a segment is the client's, if the filter wants its connection.
#[inline(always)]
fn direction_by_filter(segment: &Segment) -> Option<bool> {
    /// The start of Linux's usual range of ephemeral ports.
    const EPHEMERAL: u16 = 32768;
    let Tuple { src_port, dst_port, .. } = segment.tuple;
    let as_request = filter::match_request(&segment.tuple) != Tracking::Ignore;
    if segment.has(flag::SYN) {
        return as_request.then_some(true);
    }
    // Without a SYN only the ports say which end is the server, where the filter allows either.
    let could_serve = |port: u16, client_port: u16| port < EPHEMERAL || client_port >= EPHEMERAL;
    let as_request = as_request && could_serve(dst_port, src_port);
    let as_reply =
        filter::match_reply(&segment.tuple) != Tracking::Ignore && could_serve(src_port, dst_port);
    (as_request || as_reply).then_some(as_request && (!as_reply || dst_port < src_port))
}

#[inline(never)]
fn begin(segment: &Segment, time: Micros) -> bool {
    let id = tuple_id(&segment.tuple).0;
    let Some(unwanted) = in_place(UNWANTED.get_ptr_mut(index(id, RECENT_SLOTS))) else {
        return false;
    };
    let this_second = id ^ u64::from(time >> 20);
    if *unwanted == this_second || measured_namespace().is_none() {
        return false;
    }
    let has_begun = direction_by_filter(segment).is_some_and(|to| take_slot(segment, time, to));
    if !has_begun {
        *unwanted = this_second;
    }
    has_begun
}

/// Returns a zeroed connection for a tuple and a sequence number, with its tag and its slot.
#[inline(always)]
fn new_connection(
    (tuple, seq): (&Tuple, u32),
    time: Micros,
    is_to_server: bool,
) -> Option<(&'static mut Connection, u32, u16)> {
    let key = mix(tuple_id(tuple).0 ^ u64::from(seq));
    let (slot, tag) = (free_slot(index(key, CONNECTION_CAPACITY), time), key as u32 | 1);
    match in_place(CONNECTIONS.get_ptr_mut(slot)) {
        Some(connection) if add_alias(tuple, is_to_server, tag, slot as u16) => {
            connection.zero();
            Some((connection, tag, slot as u16))
        }
        _ => {
            count(counter::UNMEASURED);
            None
        }
    }
}

#[inline(never)]
fn take_slot(segment: &Segment, time: Micros, is_to_server: bool) -> bool {
    let at = Arrival { point: 0, time, is_to_server, is_from_node: false };
    new_connection((&segment.tuple, segment.seq), time, is_to_server)
        .map(|(connection, tag, _)| connection.begin(segment, &at, tag))
        .is_some()
}

/// Begins to measure a connection whose handshake, or the start of it, has been held.
#[inline(never)]
pub fn take_over(flow: &HeldFlow) {
    let ([client, server], time) = (&flow.tuples, micros());
    if let Some((connection, tag, slot)) = new_connection((client, flow.numbers[0]), time, true) {
        connection.take_over(flow, time, tag);
        add_half_way_alias(connection, slot);
        add_alias(server, true, tag, slot);
    }
}

/// Returns a slot that can be taken, or one past the table's end. It is one near `first`, unless one that
/// this processor has lately used is free again. That one is still in its caches.
#[inline(never)]
fn free_slot(first: u32, time: Micros) -> u32 {
    let Some(Latest { count, slots }) = in_place(LATEST.get_ptr_mut(0)) else {
        return CONNECTION_CAPACITY;
    };
    *count += 1;
    let latest = &mut slots[*count as usize % LATEST_SLOTS];
    if in_place(CONNECTIONS.get_ptr_mut(*latest)).is_some_and(|old| old.is_closed != 0) {
        return *latest;
    }
    let is_free = |slot: &u32| {
        in_place(CONNECTIONS.get_ptr_mut(*slot)).is_some_and(|old| {
            let patience = if old.has_data != 0 { IDLE_WITH_DATA } else { IDLE_WITHOUT_DATA };
            old.report.tag == 0 || old.is_closed != 0 || time.wrapping_sub(old.seen_at) >= patience
        })
    };
    *latest = (0..CHOICES).map(|step| first ^ step).find(is_free).unwrap_or(CONNECTION_CAPACITY);
    *latest
}
