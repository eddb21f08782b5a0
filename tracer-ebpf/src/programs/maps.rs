//! The maps and settings that the programs share with each other and with the daemon.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    helpers::{
        bpf_ktime_get_ns,
        generated::{bpf_jiffies64, bpf_ringbuf_output},
    },
    macros::map,
    maps::{Array, HashMap, LpmTrie, PerCpuArray, PerCpuHashMap, RingBuf},
};
use tracer_ebpf::{
    connection::Micros,
    packet::Address,
    record::{HEADER_ROOM, Header, Lengths, PAYLOAD_ROOM, WithBytes},
    settings::{MARKED_REASONS, PROBE_SLOTS, Settings, Target, counter, probe_slot},
};

/// The settings, which the daemon overwrites before loading. Read them through [`setting!`].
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

/// The ring that carries records to the daemon.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(16 << 20, 0);

/// The counters that [`counter`] lists.
#[map]
static COUNTERS: PerCpuArray<u64> = PerCpuArray::with_max_entries(counter::COUNT, 0);

/// The number of drops in the traced namespaces, by reason. Those that may be of sent packets are
/// under the address that freed them.
#[map]
pub static DROPS: PerCpuHashMap<u64, u64> = PerCpuHashMap::with_max_entries(1024, 0);

/// The number of XDP programs' failures, by interface index.
#[map]
pub static XDP_ERRORS: PerCpuHashMap<u64, u64> = PerCpuHashMap::with_max_entries(512, 0);

/// The traced network namespaces, the node's and its pods', with their `source` flags.
#[map]
pub static NAMESPACES: HashMap<u64, u8> = HashMap::with_max_entries(8192, 0);

/// The destination ports and prefixes that the filter matches.
#[map]
pub static TARGETS: LpmTrie<Target, u8> = LpmTrie::with_max_entries(1 << 20, BPF_F_NO_PREALLOC);

/// The `source` flags of source prefixes.
#[map]
pub static SOURCES: LpmTrie<Address, u8> = LpmTrie::with_max_entries(1 << 16, BPF_F_NO_PREALLOC);

/// The socket cookies of the daemon's own probes, each at its remainder. An entry is needed until its
/// probe's first packet is sent, which follows at once.
#[map]
static PROBES: Array<u64> = Array::with_max_entries(PROBE_SLOTS, 0);

/// Returns whether a socket is that of one of the daemon's own probes.
#[inline(always)]
pub fn is_probe(cookie: u64) -> bool {
    cookie != 0 && copied(PROBES.get_ptr(probe_slot(cookie))) == Some(cookie)
}

/// A flag for each drop reason: one if such drops are harmless, and so are only counted.
#[map]
pub static HARMLESS: Array<u8> = Array::with_max_entries(MARKED_REASONS, 0);

/// The id of the node's network namespace, once every tc hook is attached. Until then it is zero, and
/// nothing is measured: a connection would be met at the wrong hook.
#[map]
static MEASURING: Array<u64> = Array::with_max_entries(1, 0);

/// Returns the id of the node's network namespace, if measuring has begun.
#[inline(always)]
pub fn measured_namespace() -> Option<u64> {
    copied(MEASURING.get_ptr(0)).filter(|netns| *netns != 0)
}

/// Returns the time by the kernel's ticks, which is far cheaper than [`now`].
#[inline(always)]
pub fn micros() -> Micros {
    long_micros() as Micros
}

/// Like [`micros`], for a time that may be kept for longer than the 71 minutes after which those wrap around.
#[inline(always)]
pub fn long_micros() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_jiffies64() }.wrapping_mul(setting!(tick_micros).into())
}

/// A coarse time, in units of about a quarter of a second. It wraps around.
pub type Epoch = u32;

/// Returns the current epoch. It is cheaper than [`now`], because the verifier inlines the helper.
#[inline(always)]
pub fn epoch() -> Epoch {
    // SAFETY: the helper takes no arguments.
    (unsafe { bpf_jiffies64() } >> setting!(epoch_bits)) as Epoch
}

/// Returns `CLOCK_MONOTONIC`, in nanoseconds.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

/// Returns a record header with the current time.
#[inline(always)]
pub fn header(hook: u32, netns: u64, socket: u64, ifindex: u32) -> Header {
    Header { time: now(), socket, netns, hook, ifindex }
}

/// Returns a copy of the value that a map lookup found.
#[inline(always)]
pub fn copied<V: Copy>(value: Option<*const V>) -> Option<V> {
    // SAFETY: map values stay allocated while a program runs.
    value.map(|value| unsafe { *value })
}

/// Returns the value that a map lookup found, for updating in place. CPUs may race on it, which is
/// accepted because no shared value needs to be exact.
#[inline(always)]
pub fn in_place<V>(value: Option<*mut V>) -> Option<&'static mut V> {
    // SAFETY: map values stay allocated while a program runs.
    value.map(|value| unsafe { &mut *value })
}

/// Adds one to a counter in `COUNTERS`.
#[inline(always)]
pub fn count(index: u32) {
    if let Some(value) = in_place(COUNTERS.get_ptr_mut(index)) {
        *value += 1;
    }
}

/// Adds one to the count under `key`, which starts at zero.
#[inline(always)]
pub fn count_by_key(map: &PerCpuHashMap<u64, u64>, key: u64) {
    match in_place(map.get_ptr_mut(key)) {
        Some(value) => *value += 1,
        None => drop(map.insert(key, 1, 0)),
    }
}

/// Writes a record straight into the ring, since it may not fit on the stack. `fill` must set every
/// field.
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

/// Copies the first `len` bytes of a record into the ring, and returns whether it had room.
#[inline(always)]
pub fn emit_start_of<T>(record: &mut T, len: usize) -> bool {
    output(&EVENTS, record, len, 0)
}

/// Like [`emit_start_of`], for any ring. `flags` say whether its reader is woken.
#[inline(always)]
pub fn output<T>(ring: &RingBuf, record: &mut T, len: usize, flags: u32) -> bool {
    let (ring, bytes) = ((&raw const *ring).cast_mut().cast(), (&raw mut *record).cast());
    // SAFETY: the verifier checks that `len` is within the record.
    let is_sent = unsafe { bpf_ringbuf_output(ring, bytes, len as u64, flags.into()) } == 0;
    if !is_sent {
        count(counter::RING_FULL);
    }
    is_sent
}

/// A packet's lengths, and a function that copies its first bytes into a record.
pub struct PacketBytes<F> {
    pub headers: u32,
    pub readable: u32,
    pub whole: u32,
    /// The function that copies a number of bytes to an address, and returns whether it succeeded.
    pub copy: F,
}

/// Writes a record like [`emit`], followed by the start of the packet if the run is recorded.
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
        // A mask bounds the length for the verifier, which may lose track of a comparison.
        let len = (core::hint::black_box(to_copy.wrapping_sub(1)) & (ROOM as u32 - 1)) + 1;
        let copied = to_copy != 0 && (source.copy)(entry.bytes.as_mut_ptr(), len);
        entry.lengths = Lengths { captured: if copied { to_copy } else { 0 }, whole: source.whole };
    });
}
