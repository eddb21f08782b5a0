//! The places where packets are freed without a reason.
//!
//! Some NICs' drivers free the packets that they have sent in that way. Only the stack tells that
//! from a drop, so each place's first stack is kept, and the daemon says which places to ignore.

use aya_ebpf::{
    EbpfContext, helpers::generated::bpf_get_stack, macros::map, maps::HashMap,
    programs::RawTracePointContext,
};
use tracer_ebpf::record::{Site, sent_by, stage};
use zerocopy::FromZeros;

use crate::{
    kernel::{KernelPtr, member},
    maps::copied,
};

#[map]
static SITES: HashMap<u64, Site> = HashMap::with_max_entries(512, 0);

/// The addresses that free sent packets, each with a [`sent_by`].
#[map]
static SENT: HashMap<u64, u8> = HashMap::with_max_entries(64, 0);

/// Returns whether the tracepoint is called where this device's sent packets are freed.
#[inline(always)]
pub fn frees_sent_packet(ctx: &RawTracePointContext, device: KernelPtr) -> bool {
    copied(SENT.get_ptr(ctx.arg::<u64>(1)))
        .is_some_and(|devices| devices == sent_by::ANY_DEVICE || is_nic(device))
}

#[inline(always)]
fn is_nic(device: KernelPtr) -> bool {
    // Every kind of virtual device has these operations.
    let link_ops: u64 = member!(device, dev_link_ops);
    link_ops == 0
}

/// Returns the [`stage`] of an skb that has no drop reason. `device` is null if it has none.
#[inline(never)]
pub fn stage_of(skb: KernelPtr, device: KernelPtr) -> u64 {
    let (mac, network): (u16, u16) =
        (member!(skb, skb_mac_header), member!(skb, skb_network_header));
    if device.0 == 0 || mac > network {
        return stage::OTHER;
    }
    let (head, data): (u64, u64) = (member!(skb, skb_head), member!(skb, skb_data));
    if is_nic(device) && data < head + u64::from(network) { stage::AT_NIC } else { stage::ROUTED }
}

/// Fills in the place of the tracepoint's call.
#[inline(always)]
pub fn read(ctx: &RawTracePointContext, stage: u64, site: &mut Site) {
    (site.location, site.stage) = (ctx.arg(1), stage);
    let size = size_of_val(&site.stack) as u32;
    // SAFETY: the helper writes `size` bytes, zeros where it has no frame.
    unsafe { bpf_get_stack(ctx.as_ptr(), site.stack.as_mut_ptr().cast(), size, 0) };
}

/// Keeps the place of the tracepoint's call for the daemon, unless it has been kept before.
#[inline(never)]
pub fn keep(ctx: &RawTracePointContext, stage: u64) {
    let location: u64 = ctx.arg(1);
    if SITES.get_ptr(location).is_none() {
        let site = &mut Site::new_zeroed();
        read(ctx, stage, site);
        // If the map is full, the place counts as one that drops.
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy needs too much stack")]
        let _ = SITES.insert(location, &*site, 0);
    }
}
