//! Counts a busy monitor's successes in the kernel, in place of reporting them.
//!
//! No hook can know at a flow's first packet whether the flow will be usual. So its call and its hops
//! are *held* in a table, unparsed, until its handshake or its lookups are complete. It is then counted
//! if it went, hop for hop, just as an *example* that the daemon has lately been sent. Otherwise it is
//! sent itself, and becomes the example. A wrong backend that answers is therefore always seen.
//!
//! Anything else *disturbs* a held flow: a drop, an error, a packet that is sent again, or one that is
//! hard to read. It is then sent at once, and followed in full as if it always had been. The daemon runs
//! a sweep for the flows to which nothing more happens.
//!
//! Most of a hook's time goes to cache and TLB misses, so the tables are small and the same few places
//! are used again and again.

pub mod calls;
mod counts;
pub mod gates;
mod handshakes;
mod hops;
mod lock;
mod lookups;
mod release;
mod slots;

pub use handshakes::{disturb_connection, note_established, on_segment};
pub use hops::{on_datagram, on_handshake};
pub use lookups::is_awaited_by;
pub use release::{Reason, release};
use tracer_ebpf::packet::{Packet, TCP, UDP, kind};

use crate::maps::setting;

/// What is left to do with a packet at a tc hook.
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    Nothing,
    /// It is a segment of a counted connection, which is never reported.
    Measure,
    MeasureAndFollow,
    Follow,
}

/// A [`Next`], and a held flow to [`release`] before that. A BPF function returns one register.
#[derive(Clone, Copy, PartialEq)]
pub struct Step(pub u32);

impl Step {
    pub const DONE: Self = Self::to(Next::Nothing);

    #[inline(always)]
    pub const fn to(next: Next) -> Self {
        Self(next as u32)
    }

    #[inline(always)]
    fn after_release(self, slot: u32, reason: Reason) -> Self {
        Self(self.0 & 3 | (reason as u32) << 2 | slot << 4)
    }

    #[inline(always)]
    fn then(self, next: Next) -> Self {
        Self(self.0 & !3 | next as u32)
    }

    #[inline(always)]
    pub fn is(self, next: Next) -> bool {
        self.0 & 3 == next as u32
    }

    /// Releases the flow that it names, if it names one.
    #[inline(always)]
    pub fn release(self) {
        if self.0 & 0b1100 != 0 {
            release(self.0 >> 4, self.0 >> 2 & 3);
        }
    }
}

#[inline(always)]
pub fn is_on() -> bool {
    setting!(holds) != 0
}

/// Sends the held flow and call that a packet belongs to, since it is about to be reported.
#[inline(always)]
pub fn disturb(packet: &Packet, socket: u64) {
    if !is_on() {
        return;
    }
    calls::release_for(packet, socket);
    if let Some(slot) = owner_plus_one(packet).checked_sub(1) {
        release(slot, Reason::Disturbed as u32);
    }
}

#[inline(never)]
fn owner_plus_one(packet: &Packet) -> u32 {
    let (seq, ack) = ((packet.key >> 32) as u32, packet.key as u32);
    let slot = match (packet.tuple.protocol as u8, packet.kind) {
        (TCP, kind::ICMP_ERROR) => handshakes::owner(packet.fragment_id),
        // A refusal has no sequence number of its own, and most other resets acknowledge nothing.
        (TCP, kind::SYN_ACK | kind::RST) if ack != 0 => {
            handshakes::owner(ack).or_else(|| handshakes::owner(seq))
        }
        (TCP, _) => handshakes::owner(seq),
        (UDP, _) => lookups::owner(packet),
        _ => None,
    };
    tracer_ebpf::parse::hidden(slot.map_or(0, |slot| slot + 1).into()) as u32
}
