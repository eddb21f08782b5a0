//! Links a dropped IP fragment to its datagram. Only the first fragment has the ports, so the tc
//! hooks store it here under its IP id, and the drop hook looks the later ones up.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{
    key::mix,
    packet::{Packet, fragment},
};

use crate::{
    maps::{Epoch, epoch, in_place},
    state::PACKET_LIFETIME,
};

const SLOT_BITS: u32 = 10;
/// The most drops that are reported for the later fragments of one datagram.
const DROPS_REPORTED: u32 = 4;

/// The first fragment of a datagram that was reported.
#[repr(C)]
struct FirstFragment {
    packet: Packet,
    seen_in: Epoch,
    drops_left: u32,
}

#[map]
static FRAGMENTS: Array<FirstFragment> = Array::with_max_entries(1 << SLOT_BITS, 0);

#[inline(always)]
fn slot(packet: &Packet) -> Option<&'static mut FirstFragment> {
    let index = mix(packet.fragment_id.into()) >> (u64::BITS - SLOT_BITS);
    in_place(FRAGMENTS.get_ptr_mut(index as u32))
}

/// Stores the first fragment of a datagram. Each hook does, because NAT and refragmentation change
/// the addresses and the id.
#[inline(never)]
pub fn store_first(packet: &Packet) {
    if let Some(slot) = slot(packet) {
        slot.packet = *packet;
        (slot.seen_in, slot.drops_left) = (epoch(), DROPS_REPORTED);
    }
}

/// Gives a later fragment the tuple and key of its first one. Returns whether that was found.
#[inline(never)]
pub fn identify_later(packet: &mut Packet) -> bool {
    let Some(first) = slot(packet) else { return false };
    if first.packet.fragment_id != packet.fragment_id
        || first.drops_left == 0
        || epoch().wrapping_sub(first.seen_in) > PACKET_LIFETIME
    {
        return false;
    }
    first.drops_left -= 1;
    let own = (packet.len, packet.ttl, packet.headers_end);
    *packet = first.packet;
    (packet.len, packet.ttl, packet.headers_end) = own;
    packet.fragment = fragment::LATER;
    true
}
