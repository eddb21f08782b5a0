//! A leaky bucket, which tells a steady stream of events from a burst.

use crate::maps::{Epoch, epoch};

/// `level` was its level at `updated`.
#[repr(C)]
pub struct Leaky {
    level: u32,
    updated: Epoch,
}

impl Leaky {
    #[inline(always)]
    pub fn at(level: u32) -> Self {
        Self { level, updated: epoch() }
    }

    /// Returns its level now, if `leak` has run out of it in each epoch.
    #[inline(always)]
    pub fn level(&self, leak: u32) -> u32 {
        let leaked = i64::from(epoch().wrapping_sub(self.updated)) * i64::from(leak);
        (i64::from(self.level) - leaked).max(0) as u32
    }
}
