//! A hash table made of an array, with an LRU map for collisions.
//!
//! An insertion into an LRU map costs more than everything else that a hook does. So an entry goes
//! in the array slot that its id hashes to. It *spills* into the LRU map only if that slot has
//! another entry that has not expired. An expired entry can still be found until its slot is
//! reused.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    maps::{Array, LruHashMap},
};

use crate::maps::{Epoch, count, epoch, in_place};

/// An entry of a [`Table`], with its id and expiry time.
#[repr(C)]
pub struct Slot<V> {
    /// The entry's id, or zero if the slot is empty.
    id: u64,
    /// The epoch from which another entry may take the slot.
    expires_at: Epoch,
    /// One if an entry has ever spilled from this slot. Until then, lookups skip the LRU map.
    spilled: u16,
    /// One if the entry is known to be no longer needed. Expiry alone leaves it zero.
    released: u16,
    pub value: V,
}

impl<V> Slot<V> {
    /// Reserves the slot for this many epochs from now.
    #[inline(always)]
    pub fn expire_after(&mut self, epochs: u32) {
        self.expires_at = epoch().wrapping_add(epochs);
        self.released = (epochs == 0).into();
    }

    /// Marks the entry as no longer needed, so that another may take its slot.
    #[inline(always)]
    pub fn release(&mut self) {
        self.expire_after(0);
    }

    #[inline(always)]
    fn is_free_for(&self, id: u64) -> bool {
        // Epochs wrap, and no lifetime is longer than this.
        const MAX_LIFETIME: u32 = 256;
        self.id == id || self.expires_at.wrapping_sub(epoch()).wrapping_sub(1) >= MAX_LIFETIME
    }
}

/// A table of values by 64-bit id: an array of slots, and the LRU map that collisions spill into.
pub struct Table<V: 'static> {
    pub slots: &'static Array<Slot<V>>,
    pub spill: &'static LruHashMap<u64, Slot<V>>,
    /// The hash function from an id to its index in `slots`.
    pub slot_index: fn(u64) -> u32,
    /// The index in `COUNTERS` that counts spills, if they are counted.
    pub spill_counter: Option<u32>,
}

impl<V> Table<V> {
    #[inline(always)]
    fn slot(&self, id: u64) -> Option<&'static mut Slot<V>> {
        in_place(self.slots.get_ptr_mut((self.slot_index)(id)))
    }

    /// Looks up an entry in the array only, which is faster than [`Self::get`].
    #[inline(always)]
    pub fn get_unspilled(&self, id: u64) -> Option<&'static mut Slot<V>> {
        self.slot(id).filter(|slot| slot.id == id && id != 0)
    }

    /// Looks up an entry in the array, and then in the LRU map.
    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<&'static mut Slot<V>> {
        match self.slot(id)? {
            slot if slot.id == id && id != 0 => Some(slot),
            slot if slot.spilled != 0 => in_place(self.spill.get_ptr_mut(id)),
            _ => None,
        }
    }

    /// Returns the entry that inserting `id` would overwrite, and its id, if it may still be
    /// needed.
    #[inline(always)]
    pub fn displaced_by(&self, id: u64) -> Option<(u64, &'static V)> {
        let slot = self.slot(id)?;
        (slot.released == 0 && slot.id != 0 && slot.id != id && slot.is_free_for(id))
            .then_some((slot.id, &slot.value))
    }

    /// Inserts an entry that expires after `epochs`, and returns its value for the caller to fill
    /// in.
    ///
    /// The value is not an argument because the stack is too small to build one there. With zero
    /// epochs, the entry never spills: it is inserted only if its slot is free.
    #[inline(always)]
    pub fn insert(&self, id: u64, epochs: u32) -> Option<&'static mut V> {
        let mut slot = self.slot(id)?;
        if !slot.is_free_for(id) {
            (epochs != 0).then_some(())?;
            slot.spilled = 1;
            // A full LRU map evicts silently. The daemon estimates losses from this count.
            if self.spill.insert(id, &*slot, BPF_NOEXIST.into()).is_ok() {
                self.spill_counter.into_iter().for_each(count);
            }
            slot = in_place(self.spill.get_ptr_mut(id))?;
        }
        slot.id = id;
        slot.expire_after(epochs);
        Some(&mut slot.value)
    }

    /// Removes an entry from the array and from the LRU map.
    #[inline(always)]
    pub fn remove(&self, id: u64) {
        if let Some(slot) = self.get_unspilled(id) {
            slot.release();
            slot.id = 0;
        }
        let _ = self.spill.remove(id);
    }
}
