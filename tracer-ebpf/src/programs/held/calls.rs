//! The calls that are held until their socket's first packet comes.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{
    connection::Micros,
    held::{HELD_CALLS, Opening},
    packet::{Packet, TCP},
    parse::hidden,
    record::{Call, Header, Socket, hook},
};

use super::{gates::Gate, lock};
use crate::{
    backup,
    filter::Tracking,
    flood::DropBuckets,
    follow,
    maps::{emit, in_place, micros, now},
    state::{FlowInfo, PACKET_LIFETIME, SOCKETS, SocketState},
};

#[repr(C)]
pub struct HeldCall {
    lock: u32,
    since: Micros,
    /// One until a held flow has taken the call over, or it has been sent.
    pub is_waiting: u32,
    /// As in [`SocketState`].
    pub seen_in_child: u32,
    pub gate: Gate,
    /// The key of its socket's SYN, once the socket has its tuple.
    key: u64,
    pub opening: Opening,
}

/// Indexed by the cookie's low bits, which are sequential.
#[map]
static CALLS: Array<HeldCall> = Array::with_max_entries(HELD_CALLS, 0);

/// The cookies of held calls, by the key of their SYN. A packet may have lost its socket on its way.
#[map]
static CALL_KEYS: Array<u64> = Array::with_max_entries(HELD_CALLS, 0);

#[inline(always)]
fn cookie_at(key: u64) -> Option<&'static mut u64> {
    in_place(CALL_KEYS.get_ptr_mut((key >> 48) as u32 & (HELD_CALLS - 1)))
}

impl HeldCall {
    /// Returns whether a call to this gate only sends the socket's second query.
    #[inline(always)]
    pub fn is_repeated_by(&self, gate: Gate) -> bool {
        const TOGETHER: Micros = 100_000;
        self.gate == gate && micros().wrapping_sub(self.since) < TOGETHER
    }

    #[inline(always)]
    pub fn set_key(&mut self, key: u64) {
        self.key = key;
        cookie_at(key).into_iter().for_each(|cookie| *cookie = self.opening.call.header.socket);
    }
}

/// Returns the cookie of the socket whose call waits for the SYN with this key.
#[inline(always)]
pub fn sender_of_syn(key: u64) -> Option<u64> {
    Some(*cookie_at(key)?).filter(|cookie| waiting(*cookie).is_some_and(|held| held.key == key))
}

#[inline(always)]
fn slot(cookie: u64) -> Option<&'static mut HeldCall> {
    in_place(CALLS.get_ptr_mut(cookie as u32 & (HELD_CALLS - 1)))
}

/// Returns a socket's call, also for a while after it has stopped waiting.
#[inline(always)]
pub fn find(cookie: u64) -> Option<&'static mut HeldCall> {
    slot(cookie).filter(|held| held.opening.call.header.socket == cookie && cookie != 0)
}

/// Returns a socket's call, if that waits for a packet.
#[inline(always)]
pub fn waiting(cookie: u64) -> Option<&'static mut HeldCall> {
    find(cookie).filter(|held| held.is_waiting != 0)
}

/// Holds the call that `fill` writes, and returns whether there was room.
#[inline(always)]
pub fn hold(cookie: u64, gate: Gate, seen_in_child: u32, fill: impl FnOnce(&mut Call)) -> bool {
    let write = |held: &mut HeldCall| {
        (held.is_waiting == 0).then(|| {
            fill(&mut held.opening.call);
            held.opening.tuple.protocol = 0;
            (held.since, held.gate, held.seen_in_child) = (micros(), gate, seen_in_child);
            held.is_waiting = 1;
        })
    };
    slot(cookie).and_then(|held| lock::with(held, |it| &mut it.lock, write)?).is_some()
}

/// Follows a call's socket from now on, and returns what its packets are to be followed with.
#[inline(always)]
pub fn follow(call: &Call) -> FlowInfo {
    let Header { socket, netns, .. } = call.header;
    let dns = Tracking::of(call.dst_port, call.protocol.into()).dns();
    let info = FlowInfo { buckets: DropBuckets::new(netns, &call.dst, call.dst_port), dns };
    backup::add_socket(socket, dns);
    if let Some(entry) = SOCKETS.insert(socket, PACKET_LIFETIME) {
        *entry = SocketState { netns, last_call: 0, info, seen_in_child: 0 };
    }
    info
}

/// Reports a socket's call after all, if it waits, and follows the socket.
#[inline(never)]
pub fn release(cookie: u64) {
    let Some(held) = waiting(cookie) else { return };
    let send = |held: &mut HeldCall| {
        if core::mem::take(&mut held.is_waiting) == 0 {
            return;
        }
        held.gate.close();
        let Opening { call, tuple } = &mut held.opening;
        let age = u64::from(micros().wrapping_sub(held.since)) * 1000;
        call.header.time = now().wrapping_sub(age);
        emit(|record: &mut Call| *record = *call);
        let info = follow(call);
        if tuple.protocol == u32::from(TCP) {
            follow::follow_socket(tuple, held.key, &info);
            emit(|record: &mut Socket| {
                record.header = Header { hook: hook::OPENED, ..call.header };
                (record.tuple, record.key) = (*tuple, held.key);
                (record.bytes_acked, record.segments_acked, record.payload) = (0, 0, 0);
            });
        }
        call.header.socket = 0;
    };
    lock::with(held, |it| &mut it.lock, send);
}

/// Releases the call that waits for a packet. `socket` is the packet's own, or zero.
#[inline(never)]
pub fn release_for(packet: &Packet, socket: u64) {
    if packet.can_start_flow() {
        release(hidden(sender_of_syn(packet.key).unwrap_or(socket)));
    }
}

/// Releases the call in one place of the table, if it has waited for this long.
#[inline(always)]
pub fn sweep(place: u32, least_age: Micros) {
    let held = in_place(CALLS.get_ptr_mut(place));
    if let Some(held) = held.filter(|held| micros().wrapping_sub(held.since) >= least_age) {
        release(held.opening.call.header.socket);
    }
}
