//! A light parser for TCP segments, bare or in one tunnel. It runs for every packet at every tc hook,
//! so it reads only the usual headers. [`crate::parse`] reads the rest.

use core::mem::offset_of;

use network_types::{
    eth::EthHdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
};
use zerocopy::{FromBytes, IntoBytes};

use crate::{
    packet::{TCP, Tuple, UDP, mapped},
    parse::{
        Bytes, ETHER_IPV4, ETHER_IPV6, IP_IN_IP, IPV6_IN_IP, TunnelPorts, after_geneve, after_vxlan,
    },
};

/// The bits of [`Segment::flags`].
pub mod flag {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
}

/// The header fields of a TCP segment that its connection is measured by.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes)]
pub struct Segment {
    pub tuple: Tuple,
    pub seq: u32,
    pub ack: u32,
    /// The length of its payload.
    pub len: u32,
    /// Its IPv4 id, or its IPv6 flow label.
    pub id: u32,
    /// The offset of its TCP options in the parsed buffer.
    pub options_at: u16,
    pub window: u16,
    pub options_len: u8,
    pub flags: u8,
    pub ttl: u8,
    /// One for IPv4.
    pub is_v4: u8,
}

impl Segment {
    /// Returns whether it has any of these [`flag`] bits.
    #[inline(always)]
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// Returns the sequence number after its last. A SYN and a FIN each take one.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        let marks = u32::from(self.flags & flag::FIN) + u32::from((self.flags & flag::SYN) >> 1);
        self.seq.wrapping_add(self.len).wrapping_add(marks)
    }
}

/// The result of [`read`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Found {
    Segment,
    /// Another protocol, a fragment, or a packet with VLAN tags, IP options or extension headers.
    Other,
    /// The headers go on past the bytes that the reader has.
    TooShort,
}

/// Reads a TCP segment into `segment`. `whole_len` is the length of the packet, all in.
#[inline(always)]
pub fn read<B: Bytes + ?Sized>(
    bytes: &B,
    (ethernet, whole_len): (bool, u32),
    ports: &TunnelPorts,
    segment: &mut Segment,
) -> Found {
    let found = locate(bytes, ethernet, ports).and_then(|at| match at.protocol {
        TCP => read_fields(bytes, at.ip, at.transport, whole_len, segment).ok_or(SHORT),
        _ => Err(Found::Other),
    });
    found.err().unwrap_or(Found::Segment)
}

const SHORT: Found = Found::TooShort;
const IPV4_WITHOUT_OPTIONS: u8 = 0x45;

/// Where a packet's headers are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    /// The offset at which a tunnel's outer IP header ends, or zero.
    pub outer_end: usize,
    /// The offsets of the innermost IP header, and of the header that follows it.
    pub ip: usize,
    pub transport: usize,
    pub protocol: u8,
}

/// Finds a packet's innermost IP header.
#[inline(always)]
pub fn locate<B: Bytes + ?Sized>(
    bytes: &B,
    ethernet: bool,
    ports: &TunnelPorts,
) -> Result<Layout, Found> {
    locate_from(bytes, if ethernet { after_ethernet(bytes, 0)? } else { 0 }, ports)
}

/// Like [`locate`], for a packet whose outermost IP header is at `ip`.
#[inline(always)]
pub fn locate_from<B: Bytes + ?Sized>(
    bytes: &B,
    ip: usize,
    ports: &TunnelPorts,
) -> Result<Layout, Found> {
    let (protocol, transport) = after_ip(bytes, ip)?;
    let bare = Ok(Layout { outer_end: 0, ip, transport, protocol });
    let inner = match protocol {
        TCP => return bare,
        UDP => match after_tunnel(bytes, transport, ports)? {
            Some(frame) => after_ethernet(bytes, frame)?,
            None => return bare,
        },
        IP_IN_IP | IPV6_IN_IP => transport,
        _ => return bare,
    };
    let outer_end = transport;
    let (protocol, transport) = after_ip(bytes, inner)?;
    Ok(Layout { outer_end, ip: inner, transport, protocol })
}

#[inline(always)]
fn after_ethernet<B: Bytes + ?Sized>(bytes: &B, offset: usize) -> Result<usize, Found> {
    match u16::from_be(bytes.load(offset + offset_of!(EthHdr, ether_type)).ok_or(SHORT)?) {
        ETHER_IPV4 | ETHER_IPV6 => Ok(offset + EthHdr::LEN),
        _ => Err(Found::Other),
    }
}

/// Returns the protocol and offset of an IP packet's payload.
#[inline(always)]
fn after_ip<B: Bytes + ?Sized>(bytes: &B, offset: usize) -> Result<(u8, usize), Found> {
    const MORE_FRAGMENTS_OR_OFFSET: u32 = 0x3fff;
    let [first, second, third] = bytes.load::<[u32; 3]>(offset).ok_or(SHORT)?.map(u32::from_be);
    match (first >> 24) as u8 {
        IPV4_WITHOUT_OPTIONS if second & MORE_FRAGMENTS_OR_OFFSET == 0 => {
            Ok(((third >> 16) as u8, offset + Ipv4Hdr::LEN))
        }
        0x60..0x70 => Ok(((second >> 8) as u8, offset + Ipv6Hdr::LEN)),
        _ => Err(Found::Other),
    }
}

#[inline(always)]
fn after_tunnel<B: Bytes + ?Sized>(
    bytes: &B,
    udp: usize,
    ports: &TunnelPorts,
) -> Result<Option<usize>, Found> {
    let port = u16::from_be(bytes.load(udp + offset_of!(UdpHdr, dst)).ok_or(SHORT)?);
    let offset = udp + UdpHdr::LEN;
    if ports.is_vxlan(port) {
        after_vxlan(bytes, offset).map(Some).ok_or(SHORT)
    } else if port == ports.geneve {
        after_geneve(bytes, offset).map(Some).ok_or(SHORT)
    } else {
        Ok(None)
    }
}

#[inline(always)]
fn read_fields<B: Bytes + ?Sized>(
    bytes: &B,
    ip: usize,
    tcp: usize,
    whole_len: u32,
    segment: &mut Segment,
) -> Option<()> {
    const FLOW_LABEL: u32 = 0xf_ffff;
    let [first, second, third, src, dst] = bytes.load::<[u32; 5]>(ip)?;
    let [first, second, third] = [first, second, third].map(u32::from_be);
    let tuple = &mut segment.tuple;
    let ip_payload = if (first >> 24) as u8 == IPV4_WITHOUT_OPTIONS {
        (tuple.src, tuple.dst) = (mapped(src.to_ne_bytes()), mapped(dst.to_ne_bytes()));
        (segment.id, segment.ttl) = (second >> 16, (third >> 24) as u8);
        (first & 0xffff).saturating_sub(Ipv4Hdr::LEN as u32)
    } else {
        let [src, dst]: [[u64; 2]; 2] = bytes.load(ip + offset_of!(Ipv6Hdr, src_addr))?;
        (tuple.src, tuple.dst) = (zerocopy::transmute!(src), zerocopy::transmute!(dst));
        (segment.id, segment.ttl) = (first & FLOW_LABEL, second as u8);
        second >> 16
    };
    // The version is 4 or 6, which differ in one bit.
    segment.is_v4 = (!first >> 29) as u8 & 1;
    let [ports, seq, ack, rest] = bytes.load::<[u32; 4]>(tcp)?.map(u32::from_be);
    (tuple.src_port, tuple.dst_port) = ((ports >> 16) as u16, ports as u16);
    tuple.protocol = TCP.into();
    (segment.seq, segment.ack) = (seq, ack);
    (segment.flags, segment.window) = ((rest >> 16) as u8, rest as u16);
    let header_len = (rest >> 28) * 4;
    segment.options_at = (tcp + TcpHdr::LEN) as u16;
    segment.options_len = header_len.saturating_sub(TcpHdr::LEN as u32) as u8;
    // A GSO packet of over 64 KiB gives its length as zero.
    let ip_payload = if ip_payload == 0 { whole_len.wrapping_sub(tcp as u32) } else { ip_payload };
    segment.len = ip_payload.saturating_sub(header_len);
    Some(())
}

/// The TCP options that tell a needless retransmission from a needed one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    /// The sender's timestamp, or zero if it has none.
    pub timestamp: u32,
    /// The timestamp that it echoes.
    pub echo: u32,
    /// Whether it has a D-SACK block, which says that some data arrived twice.
    pub reports_duplicate: bool,
}

impl Options {
    /// Reads the options in the layout that stacks use: timestamps first, then SACK, each aligned.
    #[inline(always)]
    pub fn read<B: Bytes + ?Sized>(bytes: &B, segment: &Segment) -> Self {
        const TIMESTAMPS: u32 = 0x0101_080a;
        const SACK: u32 = 0x01_0105;
        const SACK_LEN_OF_TWO_BLOCKS: u32 = 18;
        let mut at = usize::from(segment.options_at);
        let end = at + usize::from(segment.options_len);
        let words = |at: usize| {
            let words = bytes.load::<[u32; 3]>(at).filter(|_| at + 12 <= end);
            words.unwrap_or_default().map(u32::from_be)
        };
        let mut options = Self::default();
        if let [TIMESTAMPS, timestamp, echo] = words(at) {
            (options.timestamp, options.echo, at) = (timestamp, echo, at + 12);
        }
        let [kind, start, stop] = words(at);
        if kind >> 8 == SACK {
            // RFC 2883: such a block is first, and lies below the ACK or inside the second block.
            let [_, outer_start, outer_stop] = words(at + 8);
            options.reports_duplicate = is_after(segment.ack, start)
                || (kind & 0xff >= SACK_LEN_OF_TWO_BLOCKS
                    && !is_after(outer_start, start)
                    && !is_after(stop, outer_stop));
        }
        options
    }
}

/// Returns whether one sequence number or timestamp comes after another. Both wrap around.
#[inline(always)]
pub fn is_after(one: u32, other: u32) -> bool {
    (other.wrapping_sub(one) as i32) < 0
}
