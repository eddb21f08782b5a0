//! A map that costs one memory access, and is an LRU map only when it has to be.
//!
//! An insertion into an LRU map costs more than all else that a hook does. So an entry goes in the
//! one slot of an array that its id names. Only if that slot is still held by another does it spill
//! into the LRU map. An entry that is no longer held stays until its slot is wanted.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    maps::{Array, LruHashMap},
};
use tracer_ebpf::key::GOLDEN_RATIO;

use crate::maps::{Epoch, count, epoch, in_place};

#[repr(C)]
pub struct Slot<V> {
    /// Zero for none.
    id: u64,
    expires_at: Epoch,
    /// One once an entry has been turned away from here.
    spilled: u16,
    /// One if the entry is known to be no longer needed. A hold that only ran out leaves it zero.
    released: u16,
    pub value: V,
}

impl<V> Slot<V> {
    #[inline(always)]
    pub fn expire_after(&mut self, epochs: u32) {
        self.expires_at = epoch().wrapping_add(epochs);
        self.released = (epochs == 0).into();
    }

    #[inline(always)]
    pub fn release(&mut self) {
        self.expire_after(0);
    }

    #[inline(always)]
    fn is_free_for(&self, id: u64) -> bool {
        // Epochs wrap, and no hold is longer than this.
        const MAX_LIFETIME: u32 = 256;
        self.id == id || self.expires_at.wrapping_sub(epoch()).wrapping_sub(1) >= MAX_LIFETIME
    }
}

pub struct Table<V: 'static> {
    pub slots: &'static Array<Slot<V>>,
    pub spill: &'static LruHashMap<u64, Slot<V>>,
    /// Gives an id's slot.
    pub slot_index: fn(u64) -> u32,
    /// The counter of entries that spill, if they are counted.
    pub spill_counter: Option<u32>,
}

/// Spreads a number's bits over all of the word.
#[inline(always)]
pub fn mix(number: u64) -> u64 {
    (number ^ (number >> 32)).wrapping_mul(GOLDEN_RATIO)
}

impl<V> Table<V> {
    #[inline(always)]
    fn slot(&self, id: u64) -> Option<&'static mut Slot<V>> {
        in_place(self.slots.get_ptr_mut((self.slot_index)(id)))
    }

    /// Finds only an entry that has not spilled.
    #[inline(always)]
    pub fn get_unspilled(&self, id: u64) -> Option<&'static mut Slot<V>> {
        self.slot(id).filter(|slot| slot.id == id && id != 0)
    }

    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<&'static mut Slot<V>> {
        match self.slot(id)? {
            slot if slot.id == id && id != 0 => Some(slot),
            slot if slot.spilled != 0 => in_place(self.spill.get_ptr_mut(id)),
            _ => None,
        }
    }

    /// Returns the entry that claiming `id` would overwrite, and its id, if it may still be needed.
    #[inline(always)]
    pub fn displaced_by(&self, id: u64) -> Option<(u64, &'static V)> {
        let slot = self.slot(id)?;
        (slot.released == 0 && slot.id != 0 && slot.id != id && slot.is_free_for(id))
            .then_some((slot.id, &slot.value))
    }

    /// Makes an entry, held for this many epochs, for the caller to fill in: the stack is too small
    /// to build one there. With no epochs, it is made only if its slot is free.
    #[inline(always)]
    pub fn insert(&self, id: u64, epochs: u32) -> Option<&'static mut V> {
        let mut slot = self.slot(id)?;
        if !slot.is_free_for(id) {
            (epochs != 0).then_some(())?;
            slot.spilled = 1;
            // An LRU map always makes room. The daemon works out what that cost from the count.
            if self.spill.insert(id, &*slot, BPF_NOEXIST.into()).is_ok() {
                self.spill_counter.into_iter().for_each(count);
            }
            slot = in_place(self.spill.get_ptr_mut(id))?;
        }
        slot.id = id;
        slot.expire_after(epochs);
        Some(&mut slot.value)
    }

    #[inline(always)]
    pub fn remove(&self, id: u64) {
        if let Some(slot) = self.get_unspilled(id) {
            slot.release();
            slot.id = 0;
        }
        let _ = self.spill.remove(id);
    }
}
