//! The maps and settings that the programs share with each other and with the daemon.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::{bpf_ktime_get_ns, generated::bpf_jiffies64},
    macros::map,
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, PerCpuHashMap, RingBuf},
};
use tracer_ebpf::{
    packet::Address,
    record::{HEADER_ROOM, Header, Lengths, PAYLOAD_ROOM, WithBytes},
    settings::{MARKED_REASONS, Settings, Target, counter},
};

/// The daemon overwrites this before loading. Read it through [`setting!`].
#[unsafe(no_mangle)]
// SAFETY: every field is an integer.
pub static SETTINGS: Settings = unsafe { core::mem::zeroed() };

/// Reads one setting.
macro_rules! setting {
    ($($field:ident).+) => {
        // SAFETY: the static is valid. The read is volatile so that its zeros are not folded in.
        unsafe { core::ptr::read_volatile(&raw const $crate::maps::SETTINGS.$($field).+) }
    };
}
pub(crate) use setting;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(16 << 20, 0);

#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(counter::COUNT, 0);

/// Every drop in scope, by reason.
#[map]
pub static DROPS: PerCpuHashMap<u32, u64> = PerCpuHashMap::with_max_entries(512, 0);

/// XDP programs' failures, by interface index.
#[map]
pub static XDP_ERRORS: PerCpuHashMap<u32, u64> = PerCpuHashMap::with_max_entries(512, 0);

/// The namespaces in scope: the node's and its pods'.
#[map]
pub static NAMESPACES: HashMap<u64, u8> = HashMap::with_max_entries(8192, 0);

#[map]
pub static TARGETS: LpmTrie<Target, u8> = LpmTrie::with_max_entries(1 << 20, BPF_F_NO_PREALLOC);

#[map]
pub static SOURCES: LpmTrie<Address, u8> = LpmTrie::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);

/// The socket cookies of the daemon's own probes.
///
/// An entry is needed until its probe's first packet is sent, which follows at once. The map holds
/// twice as many as can be in flight, so only entries of probes that were already sent are evicted.
#[map]
pub static PROBES: LruHashMap<u64, u8> = LruHashMap::with_max_entries(1 << 13, 0);

/// One for each harmless drop reason.
#[map]
pub static HARMLESS: Array<u8> = Array::with_max_entries(MARKED_REASONS, 0);

/// A count of about quarter seconds.
pub type Epoch = u32;

/// Unlike [`now`], it costs no call.
#[inline(always)]
pub fn epoch() -> Epoch {
    // SAFETY: the helper takes no arguments.
    (unsafe { bpf_jiffies64() } >> setting!(epoch_bits)) as Epoch
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn header(hook: u32, netns: u64, socket: u64, ifindex: u32) -> Header {
    Header { time: now(), socket, netns, hook, ifindex }
}

/// A copy of the value under `key`.
#[inline(always)]
pub fn copied<V: Copy>(value: Option<*const V>) -> Option<V> {
    // SAFETY: map values stay allocated while a program runs.
    value.map(|value| unsafe { *value })
}

/// The value itself, to update in place. CPUs may race on it: no value here needs to be exact.
#[inline(always)]
pub fn in_place<V>(value: Option<*mut V>) -> Option<&'static mut V> {
    // SAFETY: map values stay allocated while a program runs.
    value.map(|value| unsafe { &mut *value })
}

#[inline(always)]
pub fn count(index: u32) {
    if let Some(value) = in_place(COUNTERS.get_ptr_mut(index)) {
        *value += 1;
    }
}

#[inline(always)]
pub fn count_by_key(map: &PerCpuHashMap<u32, u64>, key: u32) {
    match in_place(map.get_ptr_mut(key)) {
        Some(value) => *value += 1,
        None => drop(map.insert(key, 1, 0)),
    }
}

/// Writes a record straight into the ring, since it may not fit the stack. `fill` sets every field.
#[inline(always)]
pub fn emit<T: 'static>(fill: impl FnOnce(&mut T)) {
    match EVENTS.reserve::<T>(0) {
        Some(mut entry) => {
            // SAFETY: the ring's memory is initialised, and records are made of integers.
            fill(unsafe { entry.assume_init_mut() });
            entry.submit(0);
        }
        None => count(counter::RING_FULL),
    }
}

/// How much of a packet there is, and how to copy its first bytes.
pub struct PacketBytes<F> {
    pub headers: u32,
    pub readable: u32,
    pub whole: u32,
    /// Given where to and how many. Says whether it worked.
    pub copy: F,
}

/// Like [`emit`], with the start of the packet added if the run is recorded.
#[inline(always)]
pub fn emit_packet<T: 'static>(
    source: PacketBytes<impl FnOnce(*mut u8, u32) -> bool>,
    fill: impl FnOnce(&mut T),
) {
    if setting!(capture) == 0 {
        emit(fill);
    } else if setting!(snaplen) == 0 {
        emit_with_bytes::<T, HEADER_ROOM>(source, fill);
    } else {
        emit_with_bytes::<T, PAYLOAD_ROOM>(source, fill);
    }
}

#[inline(always)]
fn emit_with_bytes<T: 'static, const ROOM: usize>(
    source: PacketBytes<impl FnOnce(*mut u8, u32) -> bool>,
    fill: impl FnOnce(&mut T),
) {
    emit(|entry: &mut WithBytes<T, ROOM>| {
        fill(&mut entry.record);
        let to_copy = (source.headers + setting!(snaplen)).min(source.readable).min(ROOM as u32);
        // The verifier follows a mask, where it may lose track of a comparison.
        let len = (core::hint::black_box(to_copy.wrapping_sub(1)) & (ROOM as u32 - 1)) + 1;
        let copied = to_copy != 0 && (source.copy)(entry.bytes.as_mut_ptr(), len);
        entry.lengths = Lengths { captured: if copied { to_copy } else { 0 }, whole: source.whole };
    });
}
