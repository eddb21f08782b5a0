//! The examples that the daemon has been sent, and the counts of the flows that went just as they did.

use aya_ebpf::{
    bindings::BPF_RB_NO_WAKEUP,
    helpers::generated::bpf_get_smp_processor_id,
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};
use tracer_ebpf::{
    held::{BATCH, EXAMPLE_LIFETIME, HeldFlow, Repeat, Repeats, Trail},
    key::mix,
};

use crate::maps::{in_place, long_micros, output};

const SET_BITS: u32 = 11;

/// Its time is written last and read first, so that no processor sees half of it.
#[repr(C)]
struct Example {
    sent_at: u64,
    signature: u64,
    key: u64,
}

#[map]
static EXAMPLES: Array<[Example; 2]> = Array::with_max_entries(1 << SET_BITS, 0);
#[map]
static REPEATS: PerCpuArray<Repeats> = PerCpuArray::with_max_entries(1, 0);
/// The full batches. They have a ring of their own, which the daemon reads whenever it is awake.
#[map]
static BATCHES: RingBuf = RingBuf::with_byte_size(1 << 19, 0);

impl Example {
    #[inline(always)]
    fn is_fresh(&self) -> bool {
        // SAFETY: a reference is valid.
        long_micros().wrapping_sub(unsafe { core::ptr::read_volatile(&self.sent_at) })
            < EXAMPLE_LIFETIME.into()
    }
}

/// Returns a complete flow's signature, and the places that its example can have.
#[inline(always)]
fn places(flow: &HeldFlow) -> Option<(u64, &'static mut [Example; 2])> {
    let [first, second] = &flow.trails;
    let signature = mix(mix(first.signature) ^ if second.hops != 0 { second.signature } else { 0 });
    Some((signature, in_place(EXAMPLES.get_ptr_mut((signature >> (u64::BITS - SET_BITS)) as u32))?))
}

/// Makes a flow that has been sent the example for those like it, if there is room.
#[inline(always)]
pub fn add_example(flow: &HeldFlow) {
    let Some((signature, [first, second])) = places(flow) else { return };
    let place = if first.is_fresh() { second } else { first };
    if !place.is_fresh() {
        // SAFETY: references are valid.
        unsafe {
            core::ptr::write_volatile(&mut place.signature, signature);
            core::ptr::write_volatile(&mut place.key, flow.trails[0].key);
            core::ptr::write_volatile(&mut place.sent_at, long_micros());
        }
    }
}

/// Counts a complete flow, if it has an example. Returns whether it did.
#[inline(never)]
pub fn count(flow: &HeldFlow) -> bool {
    let Some((signature, [first, second])) = places(flow) else { return false };
    let fits = |example: &Example| example.is_fresh() && example.signature == signature;
    let like = match () {
        () if fits(first) => first.key,
        () if fits(second) => second.key,
        () => return false,
    };
    let Some(repeats) = in_place(REPEATS.get_ptr_mut(0)) else { return false };
    add(repeats, like, &flow.trails[0], flow.is_dns.into());
    if flow.trails[1].hops != 0 {
        add(repeats, like, &flow.trails[1], 2);
    }
    true
}

#[inline(always)]
fn add(repeats: &mut Repeats, like: u64, trail: &Trail, lookup: u16) {
    let duration_ns = trail.times[1].saturating_sub(trail.times[0]).min(u32::MAX.into()) as u32;
    let total = repeats.total;
    repeats.latest[total as usize % BATCH] =
        Repeat { like, duration_ns, lookup, code: trail.code as u16 };
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::Release);
    repeats.total = total + 1;
    if (total as usize + 1).is_multiple_of(BATCH) {
        // SAFETY: the helper takes no arguments.
        repeats.processor = unsafe { bpf_get_smp_processor_id() }.into();
        output(&BATCHES, repeats, size_of::<Repeats>(), BPF_RB_NO_WAKEUP);
    }
}
