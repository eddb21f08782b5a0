//! Compact backups of the key and socket tables, which make an eviction from those harmless.
//!
//! No hook can tell whether a key is still needed: a datagram that waits for ARP looks the same as
//! one that a local socket has read. Nearly all evicted entries are no longer needed, so counting
//! them would report losses on every busy node. Instead, four bytes of each entry are kept here for
//! much longer: that its flow is followed, and whether it is DNS. The rest of the entry can be
//! rebuilt from the packet or the socket.
//!
//! The backups overwrite their oldest entries too. The daemon counts that as a loss when entries
//! come faster than [`KEY_BACKUP_CAPACITY`] or [`SOCKET_BACKUP_CAPACITY`] allows.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{
    key::mix,
    settings::{KEY_BACKUP_CAPACITY, SOCKET_BACKUP_CAPACITY, counter},
};

use crate::{
    filter::Tracking,
    maps::{count, in_place},
};

const KEY_BUCKET_BITS: u32 = 15;
/// With its index, a bucket fills two cache lines.
const KEYS_PER_BUCKET: usize = 31;
const SOCKET_BITS: u32 = 18;

// Buckets fill unevenly. At this load, about 5 keys in a million are overwritten early.
const _: () = assert!(KEY_BACKUP_CAPACITY <= (KEYS_PER_BUCKET << KEY_BUCKET_BITS) as u32 * 2 / 5);
// Servers' sockets use up cookies too.
const _: () = assert!(SOCKET_BACKUP_CAPACITY <= (1 << SOCKET_BITS) / 2);

/// A 30-bit tag that identifies a key or a socket, and two flags. Zero is an empty entry.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq)]
struct Entry(u32);

impl Entry {
    const EMPTY: Self = Self(0);
    const USED: u32 = 0b10;
    const DNS: u32 = 0b01;

    #[inline(always)]
    fn new(tag: u32, dns: u32) -> Self {
        Self(tag << 2 | Self::USED | dns & Self::DNS)
    }

    #[inline(always)]
    fn has_tag(self, tag: u32) -> bool {
        self.0 | Self::DNS == Self::new(tag, Self::DNS).0
    }

    #[inline(always)]
    fn tracking(self) -> Tracking {
        Tracking::from_dns_flag(self.0 & Self::DNS)
    }
}

/// A circular buffer of the latest keys that hash to it.
#[repr(C)]
struct KeyBucket {
    newest: u32,
    entries: [Entry; KEYS_PER_BUCKET],
}

#[map]
static KEY_BACKUP: Array<KeyBucket> = Array::with_max_entries(1 << KEY_BUCKET_BITS, 0);

/// Indexed by the cookie's low bits. Cookies are sequential, so writes stay in the CPU's cache.
#[map]
static SOCKET_BACKUP: Array<Entry> = Array::with_max_entries(1 << SOCKET_BITS, 0);

/// Returns a key's bucket and its tag.
#[inline(always)]
fn key_bucket(key: u64) -> Option<(&'static mut KeyBucket, u32)> {
    let hash = mix(mix(key));
    let index = (hash >> (u64::BITS - KEY_BUCKET_BITS)) as u32;
    Some((in_place(KEY_BACKUP.get_ptr_mut(index))?, (hash >> 16) as u32))
}

/// Records that the packet with this key is followed.
#[inline(always)]
pub fn add_key(key: u64, dns: u32) {
    let Some((bucket, tag)) = key_bucket(key) else { return };
    let (entry, newest) = (Entry::new(tag, dns), bucket.newest as usize);
    // A reply's key is stored again at each of its hops.
    if bucket.entries.get(newest) == Some(&entry) {
        return;
    }
    let next = if newest < KEYS_PER_BUCKET - 1 { newest + 1 } else { 0 };
    // An older verifier does not see that `next` is in range, unless `next` itself is checked.
    let Some(place) = bucket.entries.get_mut(core::hint::black_box(next)) else { return };
    (bucket.newest, *place) = (next as u32, entry);
    count(counter::KEY_BACKUPS);
}

/// Returns whether the packet with this key was followed.
#[inline(never)]
pub fn find_key(key: u64) -> Tracking {
    let Some((bucket, tag)) = key_bucket(key) else { return Tracking::Ignore };
    let found = bucket.entries.iter().find(|entry| entry.has_tag(tag));
    found.map_or(Tracking::Ignore, |entry| entry.tracking())
}

/// Returns a socket's entry and its tag.
#[inline(always)]
fn socket_entry(cookie: u64) -> Option<(&'static mut Entry, u32)> {
    let index = cookie as u32 & ((1 << SOCKET_BITS) - 1);
    Some((in_place(SOCKET_BACKUP.get_ptr_mut(index))?, (cookie >> SOCKET_BITS) as u32))
}

/// Records that the socket with this cookie is followed.
#[inline(always)]
pub fn add_socket(cookie: u64, dns: u32) {
    if let Some((entry, tag)) = socket_entry(cookie) {
        *entry = Entry::new(tag, dns);
    }
}

/// Records that the socket with this cookie is no longer followed.
#[inline(always)]
pub fn remove_socket(cookie: u64) {
    if let Some((entry, _)) = socket_entry(cookie).filter(|(entry, tag)| entry.has_tag(*tag)) {
        *entry = Entry::EMPTY;
    }
}

/// Returns whether the socket with this cookie is followed.
#[inline(always)]
pub fn find_socket(cookie: u64) -> Tracking {
    match socket_entry(cookie) {
        Some((entry, tag)) if entry.has_tag(tag) => entry.tracking(),
        _ => Tracking::Ignore,
    }
}
