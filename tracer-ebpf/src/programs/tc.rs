//! tc ingress and egress: a packet's hops. It works on any kernel, through tcx or clsact.

use core::{arch::asm, mem::MaybeUninit};

use aya_ebpf::{
    bindings::bpf_hdr_start_off::BPF_HDR_START_NET,
    helpers::generated::{bpf_get_socket_cookie, bpf_skb_load_bytes, bpf_skb_load_bytes_relative},
    macros::classifier,
    programs::TcContext,
};
use aya_log_ebpf::debug;
use tracer_ebpf::{
    packet::{Packet, fragment, kind},
    parse::{AnyBitPattern, Bytes, hide_fields, parse, skip_ethernet},
    prefilter::is_data_or_ack,
    record::{Sighting, hook},
};
use zerocopy::FromZeros;

use crate::{
    filter::Tracking,
    follow, fragments,
    kernel::{address_of, field},
    maps::{PacketBytes, emit_packet, header, setting},
    paged,
    state::HookPoint,
};

/// The verdict that passes a packet to the next program: `TCX_NEXT` and `TC_ACT_UNSPEC`.
const NEXT: i32 = -1;

/// A reader that uses `bpf_skb_load_bytes`, which also reads the non-linear parts of an skb.
struct Skb<'a> {
    ctx: &'a TcContext,
    /// The offset in the skb that reading starts from.
    start: u32,
}

impl Bytes for Skb<'_> {
    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        let (skb, len) = (self.ctx.skb.skb.cast(), size_of::<T>() as u32);
        // SAFETY: the helper fills all of `value` when it returns zero.
        unsafe {
            (bpf_skb_load_bytes(
                skb,
                self.start.wrapping_add(offset as u32),
                value.as_mut_ptr().cast(),
                len,
            ) == 0)
                .then(|| value.assume_init())
        }
    }
}

/// A reader of an skb's linear part by direct packet access. It avoids helper calls, each of which
/// costs as much as an empty program.
struct LinearData {
    start: usize,
    end: usize,
}

impl LinearData {
    #[inline(always)]
    fn of(ctx: &TcContext) -> Self {
        Self { start: ctx.data(), end: ctx.data_end() }
    }

    /// Returns whether some of the skb is in pages.
    #[inline(always)]
    fn ends_before(&self, ctx: &TcContext) -> bool {
        (self.end.wrapping_sub(self.start) as u32) < field!(ctx.skb.skb, len)
    }
}

impl Bytes for LinearData {
    const DIRECT: bool = true;

    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        let mut from = self.start;
        // SAFETY: the instruction only adds. As assembly, it makes the compiler read through the
        // same register that it bounds-checks, which is the only one that the verifier trusts.
        unsafe { asm!("{} += {}", inout(reg) from, in(reg) offset, options(nomem, nostack)) };
        if from + size_of::<T>() > self.end {
            return None;
        }
        let mut words = [0_u32; 10];
        const {
            assert!(
                size_of::<T>() <= 40 && (size_of::<T>() <= 2 || size_of::<T>().is_multiple_of(4))
            )
        };
        // SAFETY: the bytes are within the packet, BPF reads a packet at any alignment, and any
        // bytes are a valid `T`. Left to the compiler, a header would be copied byte by byte.
        unsafe {
            if size_of::<T>() <= 2 {
                return Some((from as *const T).read_volatile());
            }
            for (at, word) in words.iter_mut().take(size_of::<T>() / 4).enumerate() {
                *word = (from as *const u32).add(at).read_volatile();
            }
            Some(core::mem::transmute_copy(&words))
        }
    }
}

#[inline(always)]
fn read<B: Bytes>(bytes: &B, ethernet: bool, packet: &mut Packet) -> Option<()> {
    let offset = if ethernet { skip_ethernet(bytes, 0)? } else { 0 };
    parse(bytes, offset, &setting!(tunnel_ports), packet)
}

#[inline(never)]
fn read_with_helper(skb: &Skb<'_>, ethernet: bool, packet: &mut Packet) -> bool {
    *packet = Packet::new_zeroed();
    read(skb, ethernet, packet).is_some()
}

/// Returns the offset of the IP header on a link that is not Ethernet. Most have no header of their
/// own, but InfiniBand and some tunnels do, and its length differs between the two directions.
#[inline(never)]
fn ip_offset(ctx: &TcContext) -> u32 {
    const IPV6_HEADER: u32 = 40;
    let mut start = [0_u8; 6];
    let (skb, to) = (ctx.skb.skb.cast(), start.as_mut_ptr().cast());
    // SAFETY: the helper writes the six bytes of `start`, zeros if it fails.
    unsafe { bpf_skb_load_bytes_relative(skb, 0, to, 6, BPF_HDR_START_NET) };
    let len = match start {
        [first, _, high, low, ..] if first >> 4 == 4 => u16::from_be_bytes([high, low]).into(),
        [first, .., high, low] if first >> 4 == 6 => {
            IPV6_HEADER + u32::from(u16::from_be_bytes([high, low]))
        }
        _ => return 0,
    };
    // Only Ethernet pads a packet, so what is not the IP packet comes before it.
    field!(ctx.skb.skb, len).saturating_sub(len)
}

#[inline(always)]
fn observe(ctx: &TcContext, hook: u32, ethernet: bool) -> Option<()> {
    let (direct, start) = (LinearData::of(ctx), if ethernet { 0 } else { ip_offset(ctx) });
    if start == 0 && is_data_or_ack(&direct, ethernet, &setting!(tunnel_ports)) {
        return None;
    }
    let packet = &mut Packet::new_zeroed();
    if start != 0 || read(&direct, ethernet, packet).is_none() {
        read_with_helper(&Skb { ctx, start }, ethernet, packet).then_some(())?;
        if setting!(reads_kernel) != 0 && LinearData::of(ctx).ends_before(ctx) {
            paged::store(address_of(ctx.skb.skb), packet);
        }
    }
    let point = HookPoint::new(hook, field!(ctx.skb.skb, ifindex), packet);
    match packet.kind {
        kind::SEGMENT => return None,
        // A forwarded FIN was already reported at ingress.
        kind::FIN
            if setting!(every_fin) == 0
                && hook == hook::TC_EGRESS
                && field!(ctx.skb.skb, ingress_ifindex) != 0 =>
        {
            return None;
        }
        kind::DATAGRAM if follow::can_skip_datagram(packet, point) => return None,
        _ => {}
    }
    hide_fields(packet);
    // SAFETY: the context is the helper's argument.
    let socket = unsafe { bpf_get_socket_cookie(ctx.skb.skb.cast()) };
    let mut tracking = follow::on_packet(packet, point, socket);
    if tracking == Tracking::Ignore && hook == hook::TC_INGRESS && packet.kind == kind::DATAGRAM {
        tracking = follow::on_unknown_datagram(packet, point);
    }
    (tracking != Tracking::Ignore).then_some(())?;
    report(ctx, packet, &HookContext { socket, hook, dns: tracking.dns(), start, ethernet });
    if packet.fragment == fragment::FIRST && packet.kind == kind::DATAGRAM {
        fragments::store_first(packet);
    }
    if setting!(logs) != 0 {
        log(ctx, hook, packet.key);
    }
    Some(())
}

/// The arguments of [`report`], in a struct because a BPF function takes at most five.
struct HookContext {
    socket: u64,
    hook: u32,
    dns: u32,
    /// The offset at which the packet was read.
    start: u32,
    ethernet: bool,
}

#[inline(never)]
fn report(ctx: &TcContext, packet: &Packet, context: &HookContext) {
    // SAFETY: the helper writes `len` bytes, for which the caller has room.
    let copy = |to: *mut u8, len| unsafe {
        bpf_skb_load_bytes(ctx.skb.skb.cast(), context.start, to.cast(), len) == 0
    };
    let whole = field!(ctx.skb.skb, len).wrapping_sub(context.start);
    let source = PacketBytes { headers: packet.headers_len(), readable: whole, whole, copy };
    emit_packet(source, |record: &mut Sighting| {
        record.header = header(context.hook, 0, context.socket, field!(ctx.skb.skb, ifindex));
        record.packet = *packet;
        record.mark = field!(ctx.skb.skb, mark);
        record.arrived_by = field!(ctx.skb.skb, ingress_ifindex);
        record.macs = LinearData::of(ctx).load(0).filter(|_| context.ethernet).unwrap_or_default();
        record.dns = context.dns;
    });
}

#[inline(never)]
fn log(ctx: &TcContext, hook: u32, key: u64) {
    debug!(ctx, "tc hook {}: reported packet {:x}", hook, key);
}

macro_rules! program {
    ($name:ident, $hook:expr, ethernet: $ethernet:literal) => {
        #[classifier]
        fn $name(ctx: TcContext) -> i32 {
            observe(&ctx, $hook, $ethernet);
            NEXT
        }
    };
}

program!(viptrace_in, hook::TC_INGRESS, ethernet: true);
program!(viptrace_out, hook::TC_EGRESS, ethernet: true);
program!(viptrace_ip_in, hook::TC_INGRESS, ethernet: false);
program!(viptrace_ip_out, hook::TC_EGRESS, ethernet: false);
