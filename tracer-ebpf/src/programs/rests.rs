//! The tuples of the flows that are sampled, between their samples. Their packets leave a tc hook after
//! one lookup and no call, since a call costs as much as an empty program.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{
    connection::{Micros, TURN},
    glance::DatagramGlance,
    segment::flag,
    settings::counter,
};

use crate::{
    maps::{count, epoch, in_place, micros},
    state::{DirectionState, short_key},
};

const SLOTS: u32 = 1 << 11;

#[repr(C)]
struct Rest {
    /// The tuple's [`tracer_ebpf::glance::id`], or zero.
    id: u64,
    turn_began_at: Micros,
}

/// A copy of what decides, for one epoch, whether a tuple's datagram is sampled.
#[repr(C)]
struct DatagramRest {
    id: u64,
    sampled: u32,
    epoch: u16,
    largest: u16,
}

#[map]
static DATAGRAM_RESTS: Array<DatagramRest> = Array::with_max_entries(SLOTS, 0);
#[map]
static RESTS: Array<Rest> = Array::with_max_entries(SLOTS, 0);

#[inline(always)]
fn slot_of<T>(rests: &Array<T>, id: u64) -> Option<&'static mut T> {
    in_place(rests.get_ptr_mut((id >> 40) as u32 & (SLOTS - 1)))
}

/// Returns whether the segment is data or an ACK of a connection that rests.
#[inline(always)]
pub fn covers(id: u64, flags: u8) -> bool {
    flags & (flag::SYN | flag::FIN | flag::RST) == 0
        && slot_of(&RESTS, id).is_some_and(|rest| {
            if rest.id == id && micros().wrapping_sub(rest.turn_began_at) >= TURN {
                rest.id = 0;
            }
            rest.id == id
        })
}

/// Lets the segments with this id pass for the rest of their connection's turn.
#[inline(always)]
pub fn begin(id: u64, turn_began_at: Micros) {
    count(counter::RESTS);
    if let Some(rest) = slot_of(&RESTS, id) {
        *rest = Rest { id, turn_began_at };
    }
}

/// Returns whether sampling is known to leave the datagram out.
#[inline(always)]
pub fn covers_datagram(id: u64, datagram: &DatagramGlance) -> bool {
    slot_of(&DATAGRAM_RESTS, id).is_some_and(|rest| {
        rest.id == id
            && rest.epoch == epoch() as u16
            && datagram.len <= rest.largest
            && short_key(datagram.key) != rest.sampled
    })
}

/// Lets the datagrams with this id pass for as long as `direction` would leave them out.
#[inline(always)]
pub fn begin_for_datagrams(id: u64, direction: &DirectionState) {
    let DirectionState { sampled, epoch, largest, .. } = *direction;
    if let Some(rest) = slot_of(&DATAGRAM_RESTS, id) {
        *rest = DatagramRest { id, sampled, epoch, largest };
    }
}
