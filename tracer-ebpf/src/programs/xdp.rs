//! XDP: a packet's arrival, before tc and GRO (Linux 5.18). This file also counts the failures of
//! other XDP programs.

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::xdp_action::XDP_PASS,
    helpers::generated::{bpf_xdp_get_buff_len, bpf_xdp_load_bytes},
    macros::{raw_tracepoint, xdp},
    programs::{RawTracePointContext, XdpContext},
};
use tracer_ebpf::{
    packet::{Packet, kind},
    parse::{AnyBitPattern, Bytes, hide_fields, parse, skip_ethernet},
    record::{Sighting, hook},
};
use zerocopy::FromZeros;

use crate::{
    filter::Tracking,
    follow,
    kernel::{KernelPtr, member, netns_of_device},
    maps::{NAMESPACES, PacketBytes, XDP_ERRORS, count_by_key, emit_packet, header, setting},
    state::HookPoint,
};

/// A reader that uses `bpf_xdp_load_bytes`.
struct Frame<'a>(&'a XdpContext);

impl Bytes for Frame<'_> {
    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let len = size_of::<T>() as u32;
        // SAFETY: the helper fills all of `value` when it returns zero.
        unsafe {
            (bpf_xdp_load_bytes(self.0.ctx, offset as u32, value.as_mut_ptr().cast(), len) == 0)
                .then(|| value.assume_init())
        }
    }
}

#[inline(always)]
fn observe(ctx: &XdpContext) -> Option<()> {
    let bytes = Frame(ctx);
    let mut packet = Packet::new_zeroed();
    parse(&bytes, skip_ethernet(&bytes, 0)?, &setting!(tunnel_ports), &mut packet)?;
    (packet.kind != kind::SEGMENT).then_some(())?;
    hide_fields(&mut packet);
    let ifindex = ctx.ingress_ifindex() as u32;
    let tracking = follow::on_packet(&packet, HookPoint::new(hook::XDP, ifindex, &packet), 0);
    (tracking != Tracking::Ignore).then(|| {
        // SAFETY: the helper writes `len` bytes, for which the caller has room.
        let copy =
            |to: *mut u8, len| unsafe { bpf_xdp_load_bytes(ctx.ctx, 0, to.cast(), len) == 0 };
        // SAFETY: the context is the helper's argument.
        let whole = unsafe { bpf_xdp_get_buff_len(ctx.ctx) } as u32;
        emit_packet(
            PacketBytes { headers: packet.headers_len(), readable: whole, whole, copy },
            |record: &mut Sighting| {
                record.header = header(hook::XDP, 0, 0, ifindex);
                record.packet = packet;
                record.mark = 0;
                record.arrived_by = ifindex;
                record.macs = bytes.load(0).unwrap_or_default();
                record.dns = tracking.dns();
            },
        );
    })
}

#[xdp(frags)]
fn viptrace_xdp(ctx: XdpContext) -> u32 {
    observe(&ctx);
    XDP_PASS
}

/// Counts XDP failures by interface. The tracepoint has no packet, so they cannot be tied to a
/// flow.
#[raw_tracepoint(tracepoint = "xdp_exception")]
fn viptrace_xdp_err(ctx: RawTracePointContext) -> i32 {
    let device = KernelPtr(ctx.arg(0));
    if NAMESPACES.get_ptr(netns_of_device(device)).is_some() {
        let ifindex: u32 = member!(device, dev_ifindex);
        count_by_key(&XDP_ERRORS, ifindex.into());
    }
    0
}
