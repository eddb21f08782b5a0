//! Keeps a flood of drops from crowding out everything else.
//!
//! Each drop that is reported fills two leaky buckets: one for its flow's client, address and port,
//! and a larger one for that client and address. While either is full, further such requests are not
//! followed. Their drops are still counted, and other clients and addresses are not touched.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{packet::Address, settings::counter};

use crate::{
    maps::{Epoch, PROBES, count, epoch, in_place, setting},
    table::mix,
};

const BUCKET_BITS: u32 = 12;
/// Drops that leak out of the smaller bucket in an epoch.
const LEAK_PER_EPOCH: u32 = 4;
/// How many times larger the second bucket is.
const ADDRESS_SCALE: u32 = 16;

#[repr(C)]
struct Bucket {
    owner: u32,
    level: u32,
    updated: Epoch,
}

#[map]
static BUCKETS: Array<Bucket> = Array::with_max_entries(1 << BUCKET_BITS, 0);

/// A flow's two buckets.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DropBuckets([u32; 2]);

#[inline(always)]
pub fn hash_address(address: &Address) -> u64 {
    let [high, low]: [u64; 2] = zerocopy::transmute!(*address);
    mix(high) ^ low
}

impl DropBuckets {
    pub const NONE: Self = Self([0; 2]);

    /// `client` is a namespace, or the digest of an address.
    #[inline(always)]
    pub fn new(client: u64, dst: &Address, port: u16) -> Self {
        let per_address = mix(mix(hash_address(dst)) ^ client);
        let per_port = mix(per_address ^ u64::from(port));
        Self([(per_port >> 32) as u32, (per_address >> 32) as u32])
    }

    #[inline(never)]
    pub fn add_drop(&self) {
        fill(self.0[0], 1);
        fill(self.0[1], ADDRESS_SCALE);
    }

    /// Whether to follow another request. A probe always is: unseen, it would look like a failure.
    #[inline(always)]
    pub fn admits(self, socket: u64) -> bool {
        let admitted = !(is_full(self.0[0], 1) || is_full(self.0[1], ADDRESS_SCALE))
            || PROBES.get_ptr(socket).is_some();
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

/// Below zero once it has run dry.
#[inline(always)]
fn level(bucket: &Bucket, size: u32) -> i64 {
    i64::from(bucket.level)
        - i64::from(epoch().wrapping_sub(bucket.updated)) * i64::from(LEAK_PER_EPOCH * size)
}

#[inline(always)]
fn is_full(owner: u32, size: u32) -> bool {
    bucket(owner).is_some_and(|bucket| {
        bucket.owner == owner && level(bucket, size) >= i64::from(setting!(flood_burst) * size)
    })
}

#[inline(always)]
fn fill(owner: u32, size: u32) {
    if let Some(bucket) = bucket(owner) {
        let level = if bucket.owner == owner { level(bucket, size).max(0) as u32 } else { 0 };
        *bucket = Bucket { owner, level: level + 1, updated: epoch() };
    }
}
