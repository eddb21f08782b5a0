//! `kfree_skb`: every drop in scope is counted, and those of followed flows are sampled.
//! Reasons need Linux 5.17.

use aya_ebpf::{
    helpers::{bpf_probe_read_kernel, generated},
    macros::raw_tracepoint,
    programs::RawTracePointContext,
};
use tracer_ebpf::{
    packet::{Packet, fragment, kind},
    parse::{AnyBitPattern, Bytes, hidden, hide_fields, parse},
    record::{Drop, Header, hook, stage},
};
use zerocopy::FromZeros;

use crate::{
    connections,
    filter::Tracking,
    follow, fragments, held,
    kernel::{KernelPtr, member, netns_of_device, netns_of_socket},
    maps::{
        DROPS, HARMLESS, NAMESPACES, PacketBytes, copied, count_by_key, emit_packet, header,
        setting,
    },
    paged, sites,
};

/// The linear part of an skb's buffer, from its IP header on.
struct Linear {
    start: u64,
    len: usize,
}

impl Bytes for Linear {
    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        // SAFETY: the helper checks the address, and any bytes are a valid `T`.
        unsafe { bpf_probe_read_kernel((self.start.wrapping_add(offset as u64)) as *const T) }.ok()
    }
}

impl Linear {
    #[inline(always)]
    fn of(skb: KernelPtr) -> Self {
        let (head, tail): (u64, u32) = (member!(skb, skb_head), member!(skb, skb_tail));
        let network: u16 = member!(skb, skb_network_header);
        Self { start: head + u64::from(network), len: tail.saturating_sub(network.into()) as usize }
    }
}

// All the frames of a call chain share 512 bytes of stack. So the steps below are separate
// functions, whose frames are never on the stack together.

/// Parses the linear part of an skb into a zeroed `packet`, and returns whether it had all the headers.
#[inline(never)]
pub fn read_packet(skb: KernelPtr, packet: &mut Packet) -> bool {
    let bytes = Linear::of(skb);
    // The end is checked once: a check at each load gives older verifiers too many paths.
    parse(&bytes, 0, &setting!(tunnel_ports), packet).is_some()
        && packet.headers_len() as usize <= bytes.len
}

#[inline(always)]
fn has_same_destination(one: &Packet, other: &Packet) -> bool {
    let [[a, b], [c, d]]: [[u64; 2]; 2] = zerocopy::transmute!([one.tuple.dst, other.tuple.dst]);
    (a ^ c) | (b ^ d) | u64::from(one.tuple.dst_port ^ other.tuple.dst_port) == 0
}

/// Completes a packet that is not all in the skb's linear part. `has_headers` says whether its
/// headers are. Returns whether they are known now.
#[inline(never)]
fn complete_paged(skb: KernelPtr, packet: &mut Packet, has_headers: bool) -> bool {
    let (paged_len, linear_len): (u32, _) = (member!(skb, skb_data_len), Linear::of(skb).len);
    let head_end = packet.headers_len() as usize + size_of_val(&packet.head);
    if paged_len == 0 || (has_headers && (packet.kind != kind::DATAGRAM || head_end <= linear_len))
    {
        return has_headers;
    }
    // A packet that arrived by no interface may have passed no tc hook. Its page may then still
    // stand for its sender's last packet.
    let arrived_by: u32 = member!(skb, skb_iif);
    let is_same =
        |seen: &&Packet| arrived_by != 0 || !has_headers || has_same_destination(seen, packet);
    match paged::find(skb).filter(is_same) {
        // NAT may have changed the headers since the tc hook.
        Some(seen) if has_headers => (packet.key, packet.head) = (seen.key, seen.head),
        Some(seen) => *packet = *seen,
        None => {
            packet.head = [0; 8];
            return has_headers;
        }
    }
    true
}

/// Fills in a drop record's skb fields, reason and site.
#[inline(never)]
fn fill_drop_details(ctx: &RawTracePointContext, stage: u64, record: &mut Drop) {
    const ETHERNET_HEADERS: core::ops::RangeInclusive<u16> = 14..=22;
    let skb = KernelPtr(ctx.arg(0));
    let (head, end): (KernelPtr, u32) = (member!(skb, skb_head), member!(skb, skb_end));
    let (mac, network): (u16, u16) =
        (member!(skb, skb_mac_header), member!(skb, skb_network_header));
    let is_ethernet = ETHERNET_HEADERS.contains(&network.wrapping_sub(mac));
    let macs: [u32; 3] = if is_ethernet { head.read(mac.into()) } else { [0; 3] };
    let gso_size: u16 = member!(KernelPtr(head.0 + u64::from(end)), shinfo_gso_size);
    record.sighting.mark = member!(skb, skb_mark);
    record.sighting.arrived_by = member!(skb, skb_iif);
    record.sighting.macs = zerocopy::transmute!(macs);
    record.reason = reason(ctx);
    record.gso_size = gso_size.into();
    // The queueing layer keeps the first eight bytes for itself.
    KernelPtr(skb.0 + 8).read_into(setting!(offsets.skb_cb), &mut record.control);
    sites::read(ctx, stage, &mut record.site);
}

#[inline(never)]
fn report(
    ctx: &RawTracePointContext,
    header: &Header,
    packet: &Packet,
    tracking: Tracking,
    stage: u64,
) {
    let skb = KernelPtr(ctx.arg(0));
    let Linear { start, len } = Linear::of(skb);
    // SAFETY: the helper checks the address, and writes `len` bytes, for which the caller has room.
    let copy = |to: *mut u8, len| unsafe {
        generated::bpf_probe_read_kernel(to.cast(), len, start as *const _) == 0
    };
    let (readable, whole) = (len as u32, (len as u32).saturating_add(member!(skb, skb_data_len)));
    emit_packet(
        PacketBytes { headers: packet.headers_len(), readable, whole, copy },
        |record: &mut Drop| {
            record.sighting.header = *header;
            record.sighting.packet = *packet;
            record.sighting.dns = tracking.dns();
            fill_drop_details(ctx, stage, record);
        },
    );
}

/// Returns [`hidden`]'s result at once. Inlined, that could be put off until it is used, and the
/// verifier would check all the code between once for each value.
#[inline(never)]
fn hide(value: u64) -> u64 {
    hidden(value)
}

#[inline(always)]
fn reason(ctx: &RawTracePointContext) -> u32 {
    if setting!(drop_reasons) != 0 { ctx.arg(2) } else { 0 }
}

#[inline(always)]
fn observe(ctx: &RawTracePointContext) -> Option<()> {
    let has_reason = reason(ctx) != setting!(unspecified_reason);
    let skb = KernelPtr(ctx.arg(0));
    let device: KernelPtr = member!(skb, skb_dev);
    if !has_reason && sites::frees_sent_packet(ctx, device) {
        return None;
    }
    let socket = || -> KernelPtr { member!(skb, skb_sk) };
    // The device may be null or scratch data. Then the socket gives the namespace.
    // Null is tested first, because a read that faults is slow.
    let (netns, device) = match if device.0 == 0 { 0 } else { netns_of_device(device) } {
        0 => (netns_of_socket(socket()), KernelPtr(0)),
        netns => (netns, device),
    };
    NAMESPACES.get_ptr(netns)?;
    let stage = if has_reason { stage::OTHER } else { sites::stage_of(skb, device) };
    if stage == stage::OTHER {
        count_by_key(&DROPS, reason(ctx).into());
    } else {
        sites::keep(ctx, stage);
        count_by_key(&DROPS, ctx.arg(1));
    }
    if copied(HARMLESS.get_ptr(reason(ctx))) == Some(1) {
        return None;
    }

    let (stage, device, netns) = (hide(stage), KernelPtr(hide(device.0)), hide(netns));
    let mut packet = Packet::new_zeroed();
    let has_headers = read_packet(skb, &mut packet);
    hide_fields(&mut packet);
    let is_later =
        packet.fragment == fragment::LATER && packet.headers_len() as usize <= Linear::of(skb).len;
    match is_later {
        true => fragments::identify_later(&mut packet),
        false => complete_paged(skb, &mut packet, has_headers),
    }
    .then_some(())?;
    hide_fields(&mut packet);
    let socket = socket();
    let cookie = hide(if socket.0 == 0 { 0 } else { member!(socket, sk_cookie) });
    held::disturb(&packet, cookie);
    connections::note_drop(&packet.tuple);
    let tracking = if is_later { Tracking::Follow } else { follow::on_drop(&packet, cookie) };
    (tracking != Tracking::Ignore).then(|| {
        let header = header(hook::DROP, netns, cookie, member!(device, dev_ifindex));
        report(ctx, &header, &packet, tracking, stage)
    })
}

#[raw_tracepoint(tracepoint = "kfree_skb")]
fn viptrace_drop(ctx: RawTracePointContext) -> i32 {
    observe(&ctx);
    0
}
