//! Links a dropped packet to its flow when its headers or its first bytes are in a page.
//!
//! `UDP_SEGMENT` and some drivers make such packets. The drop hook can read only an skb's linear
//! part, but a tc hook can read all of it. So the tc hooks store what they read here, under the
//! place in memory where the first page fragment ends. That stays the same when the skb is cloned,
//! and when more of it is pulled into the linear part.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{key::mix, packet::Packet};

use crate::{
    kernel::{KernelPtr, member},
    maps::{Epoch, epoch, in_place},
    state::PACKET_LIFETIME,
};

const SLOT_BITS: u32 = 10;

#[repr(C)]
struct Paged {
    packet: Packet,
    id: u64,
    seen_in: Epoch,
}

#[map]
static PAGED: Array<Paged> = Array::with_max_entries(1 << SLOT_BITS, 0);

/// Returns the id of an skb's first page fragment.
#[inline(never)]
fn id_of(skb: KernelPtr) -> u64 {
    let (head, end): (u64, u32) = (member!(skb, skb_head), member!(skb, skb_end));
    // A fragment is its page, and then its length and its offset.
    let [page, span]: [u64; 2] = member!(KernelPtr(head + u64::from(end)), shinfo_frags);
    mix(mix(page) ^ ((span >> 32) + (span & u64::from(u32::MAX))))
}

#[inline(always)]
fn slot(id: u64) -> Option<&'static mut Paged> {
    in_place(PAGED.get_ptr_mut((id >> (u64::BITS - SLOT_BITS)) as u32))
}

/// Stores a packet that a tc hook has read. Every one is stored, followed or not, so that a page
/// that is used again never stands for the packet that it held before.
#[inline(never)]
pub fn store(skb: KernelPtr, packet: &Packet) {
    let id = id_of(skb);
    if let Some(slot) = slot(id) {
        (slot.packet, slot.id, slot.seen_in) = (*packet, id, epoch());
    }
}

/// Returns the packet as its last tc hook read it.
#[inline(always)]
pub fn find(skb: KernelPtr) -> Option<&'static Packet> {
    let id = id_of(skb);
    let slot = slot(id)?;
    (slot.id == id && epoch().wrapping_sub(slot.seen_in) <= PACKET_LIFETIME).then_some(&slot.packet)
}
