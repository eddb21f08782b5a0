//! Exclusion between processors, from the one atomic instruction that every supported kernel has: an
//! addition that returns nothing. Nobody ever waits, and of two that come at once both may fail.

use core::arch::asm;

#[inline(always)]
fn add(word: &mut u32, value: u32) {
    // SAFETY: the instruction adds to the word, which is valid and aligned.
    unsafe {
        asm!("lock *(u32 *)(r1 + 0) += r2", in("r1") word, in("r2") u64::from(value), options(nostack))
    };
}

#[inline(always)]
fn read(word: &u32) -> u32 {
    // SAFETY: a reference is valid.
    unsafe { core::ptr::read_volatile(word) }
}

/// Sets a word that is zero to `value`, and returns whether it did.
#[inline(always)]
pub fn take(word: &mut u32, value: u32) -> bool {
    if read(word) != 0 {
        return false;
    }
    add(word, value);
    let is_ours = read(word) == value;
    if !is_ours {
        give_back(word, value);
    }
    is_ours
}

/// Undoes [`take`].
#[inline(always)]
pub fn give_back(word: &mut u32, value: u32) {
    add(word, value.wrapping_neg());
}

/// Runs `work` on a value, unless another processor has the lock that `word` finds in it.
#[inline(always)]
pub fn with<V, T>(
    value: &mut V,
    word: fn(&mut V) -> &mut u32,
    work: impl FnOnce(&mut V) -> T,
) -> Option<T> {
    take(word(value), 1).then(|| {
        let result = work(value);
        give_back(word(value), 1);
        result
    })
}
