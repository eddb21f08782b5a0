//! The least that a tc hook reads of a packet: enough to know it by. It all stays in registers.

use network_types::ip::Ipv6Hdr;

use crate::{
    key::{self, hash_address, mix},
    packet::{Tuple, mapped},
    parse::Bytes,
};

/// Returns a hash of a packet's addresses and ports, in the order in which it has them.
/// Here and below, `ip` and `transport` are the offsets of its headers.
#[inline(always)]
pub fn id<B: Bytes + ?Sized>(bytes: &B, ip: usize, transport: usize) -> Option<u64> {
    let pair = |at: usize| {
        let [one, other] = bytes.load::<[u32; 2]>(at)?;
        Some(u64::from(one) << 32 | u64::from(other))
    };
    // Both IP headers end with their addresses.
    let mut id = mix(pair(transport - 8)?);
    if transport - ip == Ipv6Hdr::LEN {
        id = mix(mix(mix(id ^ pair(ip + 24)?) ^ pair(ip + 16)?) ^ pair(ip + 8)?);
    }
    Some(mix(id ^ u64::from(bytes.load::<u32>(transport)?)))
}

/// A glance at a TCP segment.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SegmentGlance {
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    /// The offset of its payload.
    pub payload_at: u32,
}

impl SegmentGlance {
    #[inline(always)]
    pub fn read<B: Bytes + ?Sized>(bytes: &B, transport: usize) -> Option<Self> {
        let [seq, ack, rest] = bytes.load::<[u32; 3]>(transport + 4)?;
        let rest = u32::from_be(rest);
        Some(Self {
            seq: u32::from_be(seq),
            ack: u32::from_be(ack),
            flags: (rest >> 16) as u8,
            payload_at: transport as u32 + (rest >> 28) * 4,
        })
    }
}

/// A glance at a UDP datagram.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DatagramGlance {
    /// As in [`crate::packet::Packet`].
    pub key: u64,
    pub len: u16,
    pub head: [u8; 8],
}

impl DatagramGlance {
    /// The bytes that it reads from the UDP header on.
    pub const LEN: usize = 16;

    /// Returns `None` for a datagram that is shorter than [`Self::LEN`].
    #[inline(always)]
    pub fn read<B: Bytes + ?Sized>(bytes: &B, ip: usize, transport: usize) -> Option<Self> {
        const FLOW_LABEL: u32 = 0xf_ffff;
        let [rest, early, late] = bytes.load::<[u32; 3]>(transport + 4)?;
        let [first, second] = bytes.load::<[u32; 2]>(ip)?.map(u32::from_be);
        let len = (u32::from_be(rest) >> 16) as u16;
        let ip_id = if transport - ip == Ipv6Hdr::LEN { first & FLOW_LABEL } else { second >> 16 };
        let head = zerocopy::transmute!([early, late]);
        (usize::from(len) >= Self::LEN).then_some(Self {
            key: key::datagram(len, ip_id, head),
            len: len.wrapping_add((transport - ip) as u16),
            head,
        })
    }
}

/// One end of a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct End {
    /// The [`hash_address`] of its address.
    pub address: u64,
    pub port: u16,
}

impl End {
    /// Returns a tuple's source and its destination.
    #[inline(always)]
    pub fn both_of(tuple: &Tuple) -> [Self; 2] {
        [
            Self { address: hash_address(&tuple.src), port: tuple.src_port },
            Self { address: hash_address(&tuple.dst), port: tuple.dst_port },
        ]
    }

    #[inline(always)]
    pub fn hash(self) -> u64 {
        mix(self.address) ^ u64::from(self.port)
    }
}

/// Sets a tuple's addresses and ports from a TCP or UDP packet, and returns its TTL.
#[inline(always)]
pub fn read_tuple<B: Bytes + ?Sized>(
    bytes: &B,
    (ip, transport): (usize, usize),
    tuple: &mut Tuple,
) -> Option<u8> {
    let ports = u32::from_be(bytes.load(transport)?);
    (tuple.src_port, tuple.dst_port) = ((ports >> 16) as u16, ports as u16);
    let [_, second, third, src, dst] = bytes.load::<[u32; 5]>(ip)?;
    if transport - ip == Ipv6Hdr::LEN {
        let [src, dst]: [[u64; 2]; 2] = bytes.load(ip + 8)?;
        (tuple.src, tuple.dst) = (zerocopy::transmute!(src), zerocopy::transmute!(dst));
        Some(u32::from_be(second) as u8)
    } else {
        (tuple.src, tuple.dst) = (mapped(src.to_ne_bytes()), mapped(dst.to_ne_bytes()));
        Some((u32::from_be(third) >> 24) as u8)
    }
}
