//! The tuples of the connections that rest. Their segments leave a tc hook after one lookup and no
//! call, since a call costs as much as an empty program.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{
    connection::{Micros, TURN},
    segment::{Glance, flag},
    settings::counter,
};

use crate::maps::{count, in_place, micros};

const SLOTS: u32 = 1 << 11;

#[repr(C)]
struct Rest {
    /// The tuple's [`Glance::id`], or zero.
    id: u64,
    turn_began_at: Micros,
}

#[map]
static RESTS: Array<Rest> = Array::with_max_entries(SLOTS, 0);

#[inline(always)]
fn slot_of(id: u64) -> Option<&'static mut Rest> {
    in_place(RESTS.get_ptr_mut((id >> 40) as u32 & (SLOTS - 1)))
}

/// Returns whether the segment is data or an ACK of a connection that rests.
#[inline(always)]
pub fn covers(segment: &Glance) -> bool {
    let Some(rest) = slot_of(segment.id).filter(|rest| rest.id == segment.id) else { return false };
    let is_covered = segment.flags & (flag::SYN | flag::FIN | flag::RST) == 0
        && micros().wrapping_sub(rest.turn_began_at) < TURN;
    if !is_covered {
        rest.id = 0;
    }
    is_covered
}

/// Lets the segments with this id pass for the rest of their connection's turn.
#[inline(always)]
pub fn begin(id: u64, turn_began_at: Micros) {
    count(counter::RESTS);
    if let Some(rest) = slot_of(id) {
        *rest = Rest { id, turn_began_at };
    }
}
