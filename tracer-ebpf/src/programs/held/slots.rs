//! The table of held flows, and the index by which a packet finds its own.

use aya_ebpf::{
    helpers::generated::bpf_get_smp_processor_id,
    macros::map,
    maps::{Array, PerCpuArray},
};
use tracer_ebpf::{
    connection::Micros,
    held::{HELD_FLOWS, HeldFlow},
    parse::hidden,
};

use super::{Reason, Step, counts, lock};
use crate::maps::{in_place, micros, now};

/// The stages of a slot, as values of [`HeldFlow::stage`].
pub mod stage {
    pub const FREE: u8 = 0;
    pub const HELD: u8 = 1;
    /// A connection whose handshake has been counted.
    pub const COUNTED: u8 = 2;
    /// Such a connection once it has ended. Its last segments still find it.
    pub const CLOSED: u8 = 3;
}

const INDEX_ENTRIES: u32 = 1 << 12;
/// The number of slots that a processor takes in turn, for as long as it finds them free. That leaves
/// a socket time for its second lookup.
const GROUP: u32 = 8;
const TRIES: u32 = 4;
/// The age from which an open connection gives up a slot that is wanted.
const LONG_OPEN: Micros = 20_000;
/// The time in which an answer passes all its hops. Sooner, its lookup would make a wrong example.
const CROSSING_NS: u64 = 1_000_000;

#[map]
static HELD: Array<HeldFlow> = Array::with_max_entries(HELD_FLOWS, 0);
/// Each entry is zero, or names a slot and one of its [`HeldFlow::entries`].
#[map]
static HELD_INDEX: Array<u32> = Array::with_max_entries(INDEX_ENTRIES, 0);
/// The slot that each processor tries next, plus [`HELD_FLOWS`]. It is zero before its first flow.
#[map]
static NEXT_SLOT: PerCpuArray<u32> = PerCpuArray::with_max_entries(1, 0);

/// A held flow, and its place in the table.
pub struct Slot {
    pub number: u32,
    pub flow: &'static mut HeldFlow,
}

#[inline(always)]
fn index_entry(hash: u32) -> Option<&'static mut u32> {
    in_place(HELD_INDEX.get_ptr_mut(hash & (INDEX_ENTRIES - 1)))
}

#[inline(always)]
fn index_value(slot: u32, role: usize) -> u32 {
    (role as u32 + 1) * HELD_FLOWS + slot
}

impl Slot {
    #[inline(always)]
    pub fn at(number: u32) -> Option<Self> {
        Some(Self { number, flow: in_place(HELD.get_ptr_mut(number))? })
    }

    /// Returns the flow that may have this hash, and which of its entries that is.
    #[inline(always)]
    pub fn find(hash: u32) -> Option<(Self, usize)> {
        let value = *index_entry(hash)?;
        let role = (value / HELD_FLOWS).checked_sub(1)?;
        Some((Self::at(value % HELD_FLOWS)?, role as usize))
    }

    /// Makes `hash` lead to this flow, as its entry `role`. Returns `None` if another flow has it.
    #[inline(always)]
    pub fn index(&mut self, role: usize, hash: u32) -> Option<()> {
        let own = self.flow.entries.get_mut(role).filter(|own| **own == 0)?;
        let entry = index_entry(hash)?;
        if *entry != 0 && *entry % HELD_FLOWS != self.number {
            free_if_over(*entry % HELD_FLOWS);
        }
        lock::take(entry, index_value(self.number, role))
            .then(|| *own = (hash & (INDEX_ENTRIES - 1)) as u16 + 1)
    }

    /// Runs `work`, unless another processor is changing the flow's stage.
    #[inline(always)]
    pub fn locked<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        lock::with(self, |slot| &mut slot.flow.lock, work)
    }

    /// It must be locked.
    #[inline(always)]
    pub fn free(&mut self) {
        for (role, own) in self.flow.entries.iter_mut().enumerate() {
            if let Some(entry) =
                u32::from(core::mem::take(own)).checked_sub(1).and_then(index_entry)
            {
                lock::give_back(entry, index_value(self.number, role));
            }
        }
        self.flow.stage = stage::FREE;
    }

    #[inline(always)]
    pub fn age(&self) -> Micros {
        micros().wrapping_sub(self.flow.since)
    }

    /// Returns whether its flow may end now: it has nothing left to wait for.
    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        let [first, second] = &self.flow.trails;
        match self.flow.is_dns {
            0 => self.flow.is_established != 0 && first.is_answered(),
            _ => first.is_answered() && (second.hops == 0 || second.is_answered()),
        }
    }

    /// Returns whether its flow may be sent to make room.
    #[inline(always)]
    fn can_give_way(&self) -> bool {
        let [first, second] = &self.flow.trails;
        let answered = first.times[1].max(second.times[1]);
        self.is_complete()
            && match self.flow.is_dns {
                0 => self.age() >= LONG_OPEN,
                _ => now().wrapping_sub(answered) >= CROSSING_NS,
            }
    }

    /// Frees it if its flow is over or can be counted now, and returns whether it did.
    #[inline(always)]
    fn free_if_over(&mut self) -> bool {
        let is_over = match self.flow.stage {
            stage::FREE | stage::CLOSED => true,
            _ => self.flow.is_dns != 0 && self.is_complete() && counts::count(self.flow),
        };
        is_over.then(|| self.free()).is_some()
    }

    /// Takes it for a new flow, if it can be freed.
    #[inline(always)]
    fn take(&mut self) -> bool {
        let is_over = self.free_if_over();
        if is_over {
            let flow = &mut *self.flow;
            (flow.trails[0].hops, flow.trails[0].requests) = (0, 0);
            (flow.trails[1].hops, flow.trails[1].requests) = (0, 0);
            (flow.is_established, flow.is_measured, flow.has_ended) = (0, 0, [0; 2]);
            (flow.since, flow.stage) = (micros(), stage::HELD);
        }
        is_over
    }
}

#[inline(never)]
fn free_if_over(number: u32) {
    Slot::at(number).and_then(|mut slot| slot.locked(Slot::free_if_over));
}

/// Returns the number of a slot that now holds a new flow, or one past the table's end. `step` gets a
/// flow that has stood in the way, and should be released.
#[inline(never)]
pub fn take_one(step: &mut Step) -> u32 {
    let Some(next) = in_place(NEXT_SLOT.get_ptr_mut(0)) else { return HELD_FLOWS };
    if *next == 0 {
        // SAFETY: the helper takes no arguments.
        *next = unsafe { bpf_get_smp_processor_id() }.wrapping_mul(5 * GROUP);
    }
    for _ in 0..TRIES {
        let Some(mut slot) = Slot::at(hidden((*next).into()) as u32 % HELD_FLOWS) else { break };
        if slot.locked(Slot::take) == Some(true) {
            *next = HELD_FLOWS + (slot.number & !(GROUP - 1) | (slot.number + 1) & (GROUP - 1));
            return slot.number;
        }
        if slot.can_give_way() {
            *step = step.after_release(slot.number, Reason::Ended);
        }
        *next = slot.number + GROUP + 1;
    }
    HELD_FLOWS
}
