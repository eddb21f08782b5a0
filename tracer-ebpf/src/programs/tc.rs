//! tc ingress and egress: a packet's hops. It works on any kernel, through tcx or clsact.

use aya_ebpf::{
    helpers::generated::{bpf_get_socket_cookie, bpf_skb_load_bytes},
    macros::classifier,
    programs::TcContext,
};
use tracer_ebpf::{
    packet::{Packet, fragment, kind},
    parse::{Bytes, hidden, hide_fields, parse, skip_ethernet},
    record::{Sighting, hook},
};
use zerocopy::FromZeros;

use crate::{
    connections,
    filter::Tracking,
    first_look, follow, fragments,
    held::{self, Next, Step},
    kernel::{address_of, field},
    maps::{PacketBytes, emit_packet, header, setting},
    measure, paged, queues,
    skb::{LinearData, Skb, ip_offset},
    state::HookPoint,
};

/// The verdict that passes a packet to the next program: `TCX_NEXT` and `TC_ACT_UNSPEC`.
const NEXT: i32 = -1;

#[inline(always)]
fn read<B: Bytes>(bytes: &B, ethernet: bool, packet: &mut Packet) -> Option<()> {
    let offset = if ethernet { skip_ethernet(bytes, 0)? } else { 0 };
    parse(bytes, offset, &setting!(tunnel_ports), packet)
}

#[inline(never)]
fn read_directly(ctx: &TcContext, ethernet: bool, packet: &mut Packet) -> bool {
    read(&LinearData::of(ctx), ethernet, packet).is_some()
}

#[inline(never)]
fn read_with_helper(ctx: &TcContext, start: u32, ethernet: bool, packet: &mut Packet) -> bool {
    *packet = Packet::new_zeroed();
    read(&Skb { ctx, start }, ethernet, packet).is_some()
}

/// Measures every TCP segment. Most are data or ACKs, which are never reported and so need no more.
#[inline(always)]
fn observe(ctx: &TcContext, hook: u32, ethernet: bool) {
    let (start, mut id) = (if ethernet { 0 } else { ip_offset(ctx) }, 0);
    let (step, id) = match ethernet {
        true => first_look::take(ctx, hook, None),
        false => (first_look::take_without_ethernet(ctx, hook, start, &mut id), id),
    };
    if step == Step::DONE {
        return;
    }
    let (step, id) = (Step(hidden(step.0.into()) as u32), hidden(id));
    if held::is_on() {
        step.release();
    }
    let is_measured = step.is(Next::Measure) || step.is(Next::MeasureAndFollow);
    let is_plain = is_measured && measure::on_packet(ctx, hook, ethernet, start, id);
    if !is_plain && (step.is(Next::Follow) || step.is(Next::MeasureAndFollow)) {
        trace(ctx, hook, ethernet, start, id);
    }
}

/// Reports the packet if its flow is followed. Its frame is never on the stack with that of measuring.
#[inline(never)]
fn trace(ctx: &TcContext, hook: u32, ethernet: bool, start: u32, id: u64) {
    follow_packet(ctx, hook, ethernet, start, id);
}

#[inline(always)]
fn follow_packet(ctx: &TcContext, hook: u32, ethernet: bool, start: u32, id: u64) -> Option<()> {
    let packet = &mut Packet::new_zeroed();
    if start != 0 || !read_directly(ctx, ethernet, packet) {
        read_with_helper(ctx, start, ethernet, packet).then_some(())?;
        if setting!(reads_kernel) != 0 && LinearData::of(ctx).ends_before(ctx) {
            paged::store(address_of(ctx.skb.skb), packet);
        }
    }
    let point = HookPoint::new(hook, field!(ctx.skb.skb, ifindex), packet);
    if hook == hook::TC_EGRESS && packet.kind == kind::DATAGRAM {
        queues::on_egress(ctx, packet.key);
    }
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
        kind::DATAGRAM if follow::can_skip_datagram(packet, point, id) => return None,
        _ => {}
    }
    hide_fields(packet);
    // SAFETY: the context is the helper's argument.
    let socket = unsafe { bpf_get_socket_cookie(ctx.skb.skb.cast()) };
    held::disturb(packet, socket);
    if packet.kind == kind::ICMP_ERROR {
        connections::note_drop(&packet.tuple);
    }
    let mut tracking = follow::on_packet(packet, point, socket);
    if tracking == Tracking::Ignore && hook == hook::TC_INGRESS && packet.kind == kind::DATAGRAM {
        tracking = follow::on_unknown_datagram(packet, point);
    }
    (tracking != Tracking::Ignore).then_some(())?;
    report(
        ctx,
        packet,
        &HookContext { socket, hook: hook as u8, dns: tracking.dns() as u8, start, ethernet },
    );
    if held::is_on() {
        held::gates::note_reported(ctx, hook, packet, socket, tracking);
    }
    if packet.fragment == fragment::FIRST && packet.kind == kind::DATAGRAM {
        fragments::store_first(packet);
    }
    Some(())
}

/// The arguments of [`report`], in a struct because a BPF function takes at most five.
struct HookContext {
    socket: u64,
    /// The offset at which the packet was read.
    start: u32,
    hook: u8,
    dns: u8,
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
        record.header =
            header(context.hook.into(), 0, context.socket, field!(ctx.skb.skb, ifindex));
        record.packet = *packet;
        record.mark = field!(ctx.skb.skb, mark);
        record.arrived_by = field!(ctx.skb.skb, ingress_ifindex);
        record.macs = LinearData::of(ctx).load(0).filter(|_| context.ethernet).unwrap_or_default();
        record.dns = context.dns.into();
    });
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
