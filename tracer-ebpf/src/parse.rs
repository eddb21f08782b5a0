//! The packet parser. It runs in the kernel and, for tests, on the host. It never panics: any
//! bytes give a packet or `None`.

use core::{mem::offset_of, sync::atomic::AtomicUsize};

use network_types::{
    eth::EthHdr,
    geneve::GeneveHdr,
    icmp::Icmpv4Hdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
    vlan::VlanHdr,
    vxlan::VxlanHdr,
};

use crate::{
    key,
    packet::{ICMP, Packet, SCTP, TCP, UDP, fragment, kind, mapped, tunnel},
};

pub(crate) const ETHER_IPV4: u16 = 0x0800;
pub(crate) const ETHER_IPV6: u16 = 0x86dd;
const ETHER_VLAN: u16 = 0x8100;
const ETHER_QINQ: u16 = 0x88a8;
const ETHER_BRIDGED: u16 = 0x6558;

const HOP_BY_HOP: u8 = 0;
pub(crate) const IP_IN_IP: u8 = 4;
pub(crate) const IPV6_IN_IP: u8 = 41;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const ICMPV6: u8 = 58;
const DESTINATION_OPTIONS: u8 = 60;

const MAX_VLAN_TAGS: usize = 2;
const MAX_EXTENSION_HEADERS: usize = 6;

/// A marker for types that can be read from packet bytes, because any bytes are a valid value.
///
/// # Safety
///
/// The type must have no invalid bit patterns.
pub unsafe trait AnyBitPattern {}

macro_rules! any_bit_pattern {
    ($($type:ty),*) => {$(
        // SAFETY: integers, arrays of them, and headers made only of those.
        unsafe impl AnyBitPattern for $type {}
    )*};
}
any_bit_pattern!(u8, u16, u32, u64, [u8; 4], [u8; 12], [[u64; 2]; 2], VlanHdr, Ipv4Hdr, Ipv6Hdr);
any_bit_pattern!([u32; 2], [u32; 3], [u32; 4], [u32; 5]);
any_bit_pattern!(TcpHdr, UdpHdr, Icmpv4Hdr, VxlanHdr, GeneveHdr);

/// A source of packet bytes: an skb, an XDP frame or a slice.
pub trait Bytes {
    /// Whether this reader uses direct packet access, and not a helper.
    ///
    /// The verifier needs bounds on an offset that is read directly. So with such a reader the
    /// parser returns `None` for VLAN tags, IPv6 extension headers, fragments, ICMP and SCTP.
    const DIRECT: bool = false;

    /// Reads a `T` at `offset`, or returns `None` if that is past the readable bytes.
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T>;
}

/// Returns `value` unchanged, in a way that hides its range from the verifier.
///
/// Each mix of tags, options and headers gives an offset with a different range, and the verifier
/// would follow each to the program's end. With the ranges hidden, it can prune those paths.
#[inline(always)]
fn hide_bounds<B: Bytes + ?Sized>(value: usize) -> usize {
    if B::DIRECT { value } else { hidden(value as u64) as usize }
}

/// Returns `value`, as a number of which the verifier knows nothing.
#[inline(always)]
pub fn hidden(value: u64) -> u64 {
    // The verifier does not know what writable memory holds. Nothing writes this.
    static ZERO: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: the static is valid, and never written.
    value.wrapping_add(unsafe { ZERO.as_ptr().read_volatile() } as u64)
}

/// Leaves `packet` unchanged, in a way that hides its fields' values from the verifier.
///
/// Older verifiers would check the rest of a program again for each way in which a packet was parsed.
#[inline(never)]
pub fn hide_fields(packet: &mut Packet) {
    let zero = hidden(0);
    let words: &mut [u64; size_of::<Packet>() / 8] = zerocopy::transmute_mut!(packet);
    words.iter_mut().for_each(|word| *word ^= zero);
}

impl Bytes for [u8] {
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        let bytes = self.get(offset..offset.checked_add(size_of::<T>())?)?;
        // SAFETY: `bytes` is as long as a `T`, and any bytes are a valid `T`.
        Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
    }
}

/// The UDP ports that carry tunnels on this node.
#[repr(C)]
#[derive(Clone, Copy, zerocopy::IntoBytes, zerocopy::Immutable)]
pub struct TunnelPorts {
    pub vxlan: [u16; 3],
    pub geneve: u16,
}

impl TunnelPorts {
    /// The default ports: IANA's and Linux's for VXLAN, and Geneve's. The daemon replaces the third
    /// VXLAN port if a device on the node uses another.
    pub const USUAL: Self = Self { vxlan: [4789, 8472, 4789], geneve: 6081 };

    #[inline(always)]
    pub(crate) fn is_vxlan(&self, port: u16) -> bool {
        let [first, second, third] = self.vxlan;
        port == first || port == second || port == third
    }
}

/// Returns the offset of the IP header in the Ethernet frame at `offset`.
#[inline(always)]
pub fn skip_ethernet<B: Bytes + ?Sized>(bytes: &B, offset: usize) -> Option<usize> {
    let mut ether_type = u16::from_be(bytes.load(offset + offset_of!(EthHdr, ether_type))?);
    let mut offset = offset + EthHdr::LEN;
    for _ in 0..MAX_VLAN_TAGS {
        if B::DIRECT || !matches!(ether_type, ETHER_VLAN | ETHER_QINQ) {
            break;
        }
        ether_type = u16::from_be(bytes.load::<VlanHdr>(offset)?.ether_type);
        offset += VlanHdr::LEN;
    }
    matches!(ether_type, ETHER_IPV4 | ETHER_IPV6).then(|| hide_bounds::<B>(offset))
}

/// Parses the IP packet at `offset` into a zeroed `packet`, looking inside one tunnel.
///
/// Returns `None` for anything but TCP, UDP, SCTP, pings and ICMP errors about them, and for fragments after the
/// first, which have no ports. For those it still sets [`Packet::fragment`] and the IP header's fields.
#[inline(always)]
pub fn parse<B: Bytes + ?Sized>(
    bytes: &B,
    offset: usize,
    ports: &TunnelPorts,
    packet: &mut Packet,
) -> Option<()> {
    let mut payload = network(bytes, offset, packet)?;
    if let Some(inner) = enter_tunnel(bytes, payload, ports, packet)? {
        packet.outer_src = packet.tuple.src;
        packet.outer_dst = packet.tuple.dst;
        payload = network(bytes, inner, packet)?;
    }
    match packet.tuple.protocol as u8 {
        TCP => segment(bytes, payload, packet),
        UDP => datagram(bytes, payload, packet),
        ICMP | ICMPV6 if !B::DIRECT => icmp(bytes, payload, packet),
        SCTP if !B::DIRECT => sctp(bytes, payload, packet),
        _ => None,
    }?;
    packet.kind = hide_bounds::<B>(packet.kind.into()) as u8;
    Some(())
}

/// Reads an IP header and returns its payload's offset. The IPv4 id or IPv6 flow label is left in
/// `packet.key`.
#[inline(always)]
fn network<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> Option<usize> {
    if B::DIRECT {
        return either_ip(bytes, offset, packet);
    }
    // A BPF function returns one register, so zero stands for `None`.
    match network_or_zero(bytes, offset, packet) {
        0 => None,
        payload => Some(payload),
    }
}

#[inline(never)]
fn network_or_zero<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> usize {
    hide_bounds::<B>(either_ip(bytes, offset, packet).unwrap_or(0))
}

#[inline(always)]
fn either_ip<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> Option<usize> {
    match bytes.load::<u8>(offset)? >> 4 {
        4 => ipv4(bytes, offset, packet),
        6 => ipv6(bytes, offset, packet),
        _ => None,
    }
}

#[inline(always)]
fn ipv4<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> Option<usize> {
    const MORE_FRAGMENTS_OR_OFFSET: u16 = 0x3fff;
    let header: Ipv4Hdr = bytes.load(offset)?;
    let header_len = usize::from(header.ihl());
    let is_fragment = u16::from_be_bytes(header.frags) & MORE_FRAGMENTS_OR_OFFSET != 0;
    if header_len < Ipv4Hdr::LEN || (B::DIRECT && is_fragment) {
        return None;
    }
    packet.tuple.src = mapped(header.src_addr);
    packet.tuple.dst = mapped(header.dst_addr);
    packet.tuple.protocol = header.proto.into();
    packet.key = header.id().into();
    packet.len = header.tot_len();
    packet.ttl = header.ttl;
    if is_fragment {
        // An IPv4 id has only 16 bits, so the addresses are mixed in.
        let ends = u32::from_be_bytes(header.src_addr).rotate_left(24)
            ^ u32::from_be_bytes(header.dst_addr).rotate_left(16);
        packet.fragment_id = ends ^ u32::from(header.id());
        if header.frag_offset() != 0 {
            return later_fragment(offset + header_len, packet);
        }
        packet.fragment = hide_bounds::<B>(fragment::FIRST as usize) as u32;
    }
    Some(offset + header_len)
}

/// Marks `packet` as a fragment after the first, whose headers end at `end`. Returns `None`, since
/// there is no transport header to parse.
#[inline(always)]
fn later_fragment(end: usize, packet: &mut Packet) -> Option<usize> {
    packet.fragment = fragment::LATER;
    packet.end_headers_at(end);
    None
}

#[inline(always)]
fn ipv6<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> Option<usize> {
    const FRAGMENT_OFFSET_MASK: u16 = 0xfff8;
    let header: Ipv6Hdr = bytes.load(offset)?;
    // Read as words: an unaligned array is copied through a stack slot for each byte.
    let [src, dst]: [[u64; 2]; 2] = bytes.load(offset + offset_of!(Ipv6Hdr, src_addr))?;
    (packet.tuple.src, packet.tuple.dst) = (zerocopy::transmute!(src), zerocopy::transmute!(dst));
    packet.key = header.flow_label().into();
    packet.len = header.payload_len().wrapping_add(Ipv6Hdr::LEN as u16);
    packet.ttl = header.hop_limit;
    let mut next = header.next_hdr;
    let mut offset = offset + Ipv6Hdr::LEN;
    for _ in 0..MAX_EXTENSION_HEADERS {
        if B::DIRECT
            || !matches!(
                next,
                HOP_BY_HOP | ROUTING | FRAGMENT | AUTHENTICATION | DESTINATION_OPTIONS
            )
        {
            break;
        }
        let [following, len, high, low] = bytes.load::<[u8; 4]>(offset)?;
        offset += match next {
            FRAGMENT => {
                packet.fragment_id = bytes.load(offset + 4)?;
                if u16::from_be_bytes([high, low]) & FRAGMENT_OFFSET_MASK != 0 {
                    return later_fragment(offset + 8, packet);
                }
                // The lowest bit says that more fragments follow.
                packet.fragment = hide_bounds::<B>(usize::from(low & 1)) as u32 * fragment::FIRST;
                8
            }
            AUTHENTICATION => (usize::from(len) + 2) * 4,
            _ => (usize::from(len) + 1) * 8,
        };
        (next, offset) = (following, hide_bounds::<B>(offset));
    }
    packet.tuple.protocol = hide_bounds::<B>(next.into()) as u32;
    Some(offset)
}

/// Returns the offset of the inner IP header if the payload at `offset` is a tunnel, and
/// `Some(None)` if it is not. `None` means that this reader could not read enough to tell.
#[inline(always)]
fn enter_tunnel<B: Bytes + ?Sized>(
    bytes: &B,
    offset: usize,
    ports: &TunnelPorts,
    packet: &mut Packet,
) -> Option<Option<usize>> {
    match packet.tuple.protocol as u8 {
        IP_IN_IP | IPV6_IN_IP => {
            packet.tunnel = tunnel::IPIP;
            return Some(Some(offset));
        }
        UDP => {}
        _ => return Some(None),
    }
    let port = bytes.load::<UdpHdr>(offset)?.dst_port();
    let kind = match port {
        _ if ports.is_vxlan(port) => tunnel::VXLAN,
        _ if port == ports.geneve => tunnel::GENEVE,
        _ => return Some(None),
    };
    let offset = offset + UdpHdr::LEN;
    let frame = match kind {
        tunnel::VXLAN => after_vxlan(bytes, offset),
        _ => after_geneve(bytes, offset),
    };
    let Some(inner) = frame.and_then(|frame| skip_ethernet(bytes, frame)) else {
        return (!B::DIRECT).then_some(None);
    };
    packet.tunnel = kind;
    packet.outer_port = port;
    Some(Some(inner))
}

#[inline(always)]
pub(crate) fn after_vxlan<B: Bytes + ?Sized>(bytes: &B, offset: usize) -> Option<usize> {
    bytes.load::<VxlanHdr>(offset)?.vni_present().then_some(offset + VxlanHdr::LEN)
}

#[inline(always)]
pub(crate) fn after_geneve<B: Bytes + ?Sized>(bytes: &B, offset: usize) -> Option<usize> {
    let header: GeneveHdr = bytes.load(offset)?;
    let frame = offset + GeneveHdr::LEN + usize::from(header.opt_len()) * 4;
    (header.protocol_type() == ETHER_BRIDGED).then_some(frame)
}

#[inline(always)]
fn segment<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> Option<()> {
    let header: TcpHdr = bytes.load(offset)?;
    packet.tuple.src_port = u16::from_be_bytes(header.source);
    packet.tuple.dst_port = u16::from_be_bytes(header.dest);
    packet.end_headers_at(offset + usize::from(header.doff()) * 4);
    let (seq, ack) = (u32::from_be_bytes(header.seq), u32::from_be_bytes(header.ack_seq));
    (packet.kind, packet.key) = if header.rst() != 0 {
        (kind::RST, key::tcp_reply(seq, ack))
    } else if header.syn() != 0 && header.ack() != 0 {
        (kind::SYN_ACK, key::tcp_reply(seq, ack))
    } else if header.syn() != 0 {
        (kind::SYN, key::segment(seq))
    } else if header.fin() != 0 {
        (kind::FIN, key::segment(seq))
    } else {
        (kind::SEGMENT, key::segment(seq))
    };
    Some(())
}

#[inline(always)]
fn datagram<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> Option<()> {
    let header: UdpHdr = bytes.load(offset)?;
    packet.tuple.src_port = header.src_port();
    packet.tuple.dst_port = header.dst_port();
    // Use the length in the UDP header: a short frame may be padded at one hop and not at the next.
    let payload = offset + UdpHdr::LEN;
    let head = match usize::from(header.len()).saturating_sub(UdpHdr::LEN) {
        8.. => bytes.load::<u64>(payload),
        4.. => bytes.load::<u32>(payload).map(|word| u64::from(u32::from_le(word)).to_le()),
        _ => Some(0),
    };
    packet.head = head.or((!B::DIRECT).then_some(0))?.to_ne_bytes();
    packet.end_headers_at(payload);
    packet.kind = kind::DATAGRAM;
    packet.key = key::datagram(header.len(), packet.key as u32, packet.head);
    Some(())
}

/// Reads an SCTP packet by its first chunk. The INIT's own tag takes the place of a SYN's sequence
/// number, since each answer to it carries that tag.
#[inline(always)]
fn sctp<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> Option<()> {
    const INIT: u8 = 1;
    const INIT_ACK: u8 = 2;
    const ABORT: u8 = 6;
    const SHUTDOWN: u8 = 7;
    const SHUTDOWN_ACK: u8 = 8;
    const COMMON_AND_CHUNK_HEADER: usize = 16;
    let [ports, tag, _, chunk] = bytes.load::<[u32; 4]>(offset)?;
    let (ports, tag, chunk) = (u32::from_be(ports), u32::from_be(tag), u32::from_be(chunk));
    (packet.tuple.src_port, packet.tuple.dst_port) = ((ports >> 16) as u16, ports as u16);
    packet.end_headers_at(offset + COMMON_AND_CHUNK_HEADER);
    // It is the sender's own tag in an INIT or an INIT-ACK, and a sequence number in data.
    let has_word = chunk & 0xffff >= 8;
    let word =
        if has_word { u32::from_be(bytes.load(offset + COMMON_AND_CHUNK_HEADER)?) } else { 0 };
    (packet.kind, packet.key) = match (chunk >> 24) as u8 {
        INIT => (kind::SYN, key::segment(word)),
        INIT_ACK => (kind::SYN_ACK, key::tcp_reply(word, tag.wrapping_add(1))),
        ABORT => (kind::RST, key::tcp_reply(0, tag.wrapping_add(1))),
        SHUTDOWN | SHUTDOWN_ACK => (kind::FIN, key::segment(!tag)),
        _ => (kind::SEGMENT, key::segment(tag.rotate_left(16) ^ word)),
    };
    Some(())
}

/// Returns whether an ICMP type is an echo request or, if it is either, an echo reply.
#[inline(always)]
fn is_echo_request(protocol: u32, icmp_type: u8) -> Option<bool> {
    match (protocol as u8, icmp_type) {
        (ICMP, 8) | (ICMPV6, 128) => Some(true),
        (ICMP, 0) | (ICMPV6, 129) => Some(false),
        _ => None,
    }
}

/// Gives a ping its id as the port at its client's end. NAT treats the id as it does a port.
#[inline(always)]
fn set_ping_tuple(is_request: bool, id: u16, packet: &mut Packet) {
    (packet.tuple.src_port, packet.tuple.dst_port) = if is_request { (id, 0) } else { (0, id) };
    packet.tuple.protocol = ICMP.into();
}

#[inline(always)]
fn icmp<B: Bytes + ?Sized>(bytes: &B, offset: usize, packet: &mut Packet) -> Option<()> {
    // ICMPv6 lays out its header the same way.
    let Icmpv4Hdr { type_, code, data: [a, b, c, d], .. } = bytes.load(offset)?;
    if let Some(is_request) = is_echo_request(packet.tuple.protocol, type_) {
        set_ping_tuple(is_request, u16::from_be_bytes([a, b]), packet);
        packet.end_headers_at(offset + size_of::<Icmpv4Hdr>());
        packet.kind = kind::DATAGRAM;
        // The length is left out, since reassembly changes it.
        packet.key = key::datagram(0, packet.key as u32, [type_, 0, 0, 0, 0, 0, c, d]);
        return Some(());
    }
    let is_error = match packet.tuple.protocol as u8 {
        ICMP => matches!(type_, 3 | 11 | 12),
        _ => matches!(type_, 1..=4),
    };
    if !is_error {
        return None;
    }
    let (ttl, len) = (packet.ttl, packet.len);
    packet.icmp_sender = packet.tuple.src;
    packet.head = [type_, code, 0, 0, a, b, c, d];
    let quoted = network(bytes, offset + size_of::<Icmpv4Hdr>(), packet);
    // It may quote a fragment, and is not one itself.
    packet.fragment = 0;
    let quoted = quoted?;
    let [first, second] = bytes.load::<[u32; 2]>(quoted)?;
    let (first, second) = (u32::from_be(first), u32::from_be(second));
    if matches!(packet.tuple.protocol as u8, TCP | UDP | SCTP) {
        (packet.tuple.src_port, packet.tuple.dst_port) = ((first >> 16) as u16, first as u16);
    } else {
        let is_request = is_echo_request(packet.tuple.protocol, (first >> 24) as u8)?;
        set_ping_tuple(is_request, (second >> 16) as u16, packet);
    }
    // Eight bytes hold a UDP header, or the ports and sequence number of a TCP one.
    packet.end_headers_at(quoted + UdpHdr::LEN);
    (packet.kind, packet.fragment_id) = (kind::ICMP_ERROR, second);
    packet.key = key::datagram(len, packet.key as u32, packet.head);
    (packet.ttl, packet.len) = (ttl, len);
    Some(())
}
