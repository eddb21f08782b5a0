//! The addresses and ports that followed UDP flows were sent from.
//!
//! A server may answer from another address or port than the one that it was asked at. Such a reply
//! matches no tuple, so its drop is recognised by its destination alone. So is the reply to a request
//! that a program translated and put straight into a pod, where no hook saw its new tuple.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{
    key::{hash_address, mix},
    packet::{Address, Tuple},
};

use crate::{
    filter::Tracking,
    maps::{epoch, in_place},
};

const SLOT_BITS: u32 = 14;

/// One client's address and port. A newer one that hashes to the same slot replaces it.
#[repr(C)]
struct ClientPort {
    tag: u32,
    /// The epoch in which a drop was last reported, so that a flood reports one in each.
    reported_in: u16,
    /// The flow's [`Tracking`] as a number, while its request has been seen with one tuple only.
    /// Otherwise zero.
    unplaced: u16,
}

#[map]
static CLIENT_PORTS: Array<ClientPort> = Array::with_max_entries(1 << SLOT_BITS, 0);

/// Returns the slot for an address and port, and their tag.
#[inline(always)]
fn slot(address: &Address, port: u16) -> Option<(&'static mut ClientPort, u32)> {
    let hash = mix(mix(hash_address(address)) ^ u64::from(port));
    let index = (hash >> (u64::BITS - SLOT_BITS)) as u32;
    Some((in_place(CLIENT_PORTS.get_ptr_mut(index))?, (hash >> 16) as u32 | 1))
}

/// Stores the source of a followed datagram. `unplaced` is its flow's tracking if this is its first
/// tuple, and otherwise [`Tracking::Ignore`].
#[inline(never)]
pub fn store(tuple: &Tuple, unplaced: Tracking) {
    if let Some((slot, tag)) = slot(&tuple.src, tuple.src_port) {
        *slot = ClientPort { tag, reported_in: 0, unplaced: unplaced as u16 };
    }
}

/// Returns whether to report the drop of a datagram, because it was for a followed client's port.
#[inline(never)]
pub fn wants_drop(tuple: &Tuple) -> bool {
    slot(&tuple.dst, tuple.dst_port).is_some_and(|(slot, tag)| {
        slot.tag == tag
            && core::mem::replace(&mut slot.reported_in, epoch() as u16) != epoch() as u16
    })
}

/// Returns how to follow a datagram, if it is the first for the port of a client whose request was
/// seen with one tuple only.
#[inline(never)]
pub fn take_reply(tuple: &Tuple) -> Tracking {
    let Some((slot, _)) = slot(&tuple.dst, tuple.dst_port).filter(|(slot, tag)| slot.tag == *tag)
    else {
        return Tracking::Ignore;
    };
    match core::mem::take(&mut slot.unplaced) {
        0 => Tracking::Ignore,
        number => Tracking::from_dns_flag((number == Tracking::FollowDns as u16).into()),
    }
}
