//! A rate limit that keeps a flood of drops from filling the event ring.
//!
//! Each reported drop is added to two leaky buckets: one for its flow's client, address and port,
//! and a larger one for that client and address. While either is full, new requests that map to it
//! are suppressed. Their drops are still counted, and other clients and addresses are not affected.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{
    key::{hash_address, mix},
    packet::Address,
    settings::counter,
};

use crate::{
    leaky::Leaky,
    maps::{count, in_place, is_probe, setting},
};

const BUCKET_BITS: u32 = 12;
/// The number of drops that leak out of a per-port bucket in an epoch.
const LEAK_PER_EPOCH: u32 = 4;
/// The size and leak rate of a per-address bucket, as a multiple of a per-port bucket's.
const ADDRESS_SCALE: u32 = 16;

/// `owner` is the hash that last used it.
#[repr(C)]
struct Bucket {
    owner: u32,
    drops: Leaky,
}

#[map]
static BUCKETS: Array<Bucket> = Array::with_max_entries(1 << BUCKET_BITS, 0);

/// The hashes that select a flow's two leaky buckets: per port, then per address.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DropBuckets([u32; 2]);

impl DropBuckets {
    /// The placeholder for a flow that is not followed.
    pub const NONE: Self = Self([0; 2]);

    /// Returns the buckets for a client and a destination. `client` is a network namespace's id, or
    /// the hash of a source address.
    #[inline(always)]
    pub fn new(client: u64, dst: &Address, port: u16) -> Self {
        let per_address = mix(mix(hash_address(dst)) ^ client);
        let per_port = mix(per_address ^ u64::from(port));
        Self([(per_port >> 32) as u32, (per_address >> 32) as u32])
    }

    /// Adds one reported drop to both buckets.
    #[inline(never)]
    pub fn add_drop(&self) {
        fill(self.0[0], 1);
        fill(self.0[1], ADDRESS_SCALE);
    }

    /// Returns whether another request may be followed, and counts it if not.
    ///
    /// The daemon's own probes are always followed, since one that is not seen looks like a
    /// failure.
    #[inline(always)]
    pub fn admits(self, socket: u64) -> bool {
        let admitted =
            !(is_full(self.0[0], 1) || is_full(self.0[1], ADDRESS_SCALE)) || is_probe(socket);
        if !admitted {
            count(counter::UNFOLLOWED);
        }
        admitted
    }
}

#[inline(always)]
fn bucket(owner: u32) -> Option<&'static mut Bucket> {
    in_place(BUCKETS.get_ptr_mut(owner >> (u32::BITS - BUCKET_BITS)))
}

impl Bucket {
    /// Returns its level, which is zero for any hash but its owner.
    #[inline(always)]
    fn level(&self, owner: u32, size: u32) -> u32 {
        if self.owner == owner { self.drops.level(LEAK_PER_EPOCH * size) } else { 0 }
    }
}

#[inline(always)]
fn is_full(owner: u32, size: u32) -> bool {
    bucket(owner).is_some_and(|bucket| bucket.level(owner, size) >= setting!(flood_burst) * size)
}

#[inline(always)]
fn fill(owner: u32, size: u32) {
    if let Some(bucket) = bucket(owner) {
        *bucket = Bucket { owner, drops: Leaky::at(bucket.level(owner, size) + 1) };
    }
}
