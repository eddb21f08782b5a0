//! The header fields of a packet that a trace needs.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// An IPv6 address, or an IPv4 address mapped into one.
pub type Address = [u8; 16];

/// The IP protocol number of TCP.
pub const TCP: u8 = 6;
/// The IP protocol number of UDP.
pub const UDP: u8 = 17;
/// The IP protocol number of ICMP. A ping's tuple has it in both families.
pub const ICMP: u8 = 1;
/// The IP protocol number of SCTP.
pub const SCTP: u8 = 132;
/// The port that marks a UDP flow as DNS.
pub const DNS_PORT: u16 = 53;

/// Returns the IPv4-mapped IPv6 address `::ffff:a.b.c.d`.
#[inline(always)]
pub const fn mapped(v4: [u8; 4]) -> Address {
    // It is built from words, because a byte array would take a stack slot for each byte.
    zerocopy::transmute!([0, (0xffff << 32 | u32::from_be_bytes(v4) as u64).to_be()])
}

/// A packet's 5-tuple. Ports are in host byte order.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Tuple {
    pub src: Address,
    pub dst: Address,
    pub src_port: u16,
    pub dst_port: u16,
    pub protocol: u32,
}

/// The kinds of packet, as values of [`Packet::kind`]. SCTP's packets have the kinds of the TCP
/// segments that do the same job, and pings are datagrams.
pub mod kind {
    pub const SYN: u8 = 1;
    pub const SYN_ACK: u8 = 2;
    pub const RST: u8 = 3;
    pub const FIN: u8 = 4;
    /// Any other TCP segment.
    pub const SEGMENT: u8 = 5;
    pub const DATAGRAM: u8 = 6;
    /// An ICMP or ICMPv6 error. The tuple is the one it quotes.
    pub const ICMP_ERROR: u8 = 7;
}

/// The kinds of tunnel, as values of [`Packet::tunnel`]. Zero means no tunnel.
pub mod tunnel {
    pub const VXLAN: u8 = 1;
    pub const GENEVE: u8 = 2;
    pub const IPIP: u8 = 3;
}

/// The parts of a fragmented IP packet, as values of [`Packet::fragment`]. Zero is a whole packet.
pub mod fragment {
    /// The fragment that has the ports.
    pub const FIRST: u32 = 1;
    pub const LATER: u32 = 2;
}

/// The innermost headers of a packet, and the tunnel around them if there is one.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Packet {
    pub tuple: Tuple,
    /// The number that identifies this packet across NAT. See [`crate::key`].
    pub key: u64,
    /// A datagram's first payload bytes, or an ICMP error's header.
    pub head: [u8; 8],
    /// The source address of an ICMP error.
    pub icmp_sender: Address,
    pub outer_src: Address,
    pub outer_dst: Address,
    /// Which [`fragment`] this is, of the packet itself or of the tunnel's packet around it.
    pub fragment: u32,
    /// A number that all the fragments of one packet share, made from their IP id. For an ICMP
    /// error, the sequence number of the TCP segment that it quotes.
    pub fragment_id: u32,
    /// The length from the start of the innermost IP header to the end of its payload.
    pub len: u16,
    /// The UDP destination port of a VXLAN or Geneve tunnel.
    pub outer_port: u16,
    pub kind: u8,
    pub tunnel: u8,
    pub ttl: u8,
    /// The offset at which the last header ends in the parsed buffer, in units of two bytes.
    pub headers_end: u8,
}

impl Packet {
    /// Returns whether this is a SYN or a datagram, the packets that a flow can start with.
    #[inline(always)]
    pub fn can_start_flow(&self) -> bool {
        matches!(self.kind, kind::SYN | kind::DATAGRAM)
    }

    #[inline(always)]
    pub(crate) fn end_headers_at(&mut self, offset: usize) {
        self.headers_end = (offset / 2).min(u8::MAX.into()) as u8;
    }

    /// Returns the length of all parsed headers, in bytes.
    #[inline(always)]
    pub fn headers_len(&self) -> u32 {
        u32::from(self.headers_end) * 2
    }
}
