//! The flows that a busy monitor holds back in the kernel, and the counts that it keeps in their place.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{
    connection::Micros,
    packet::Tuple,
    record::{Call, Header},
};

/// The number of flows that can be held at once.
pub const HELD_FLOWS: u32 = 1 << 9;
/// The number of calls that can wait for their first packet at once.
pub const HELD_CALLS: u32 = 1 << 8;
/// The most hops that a request and its reply can have together.
pub const MOST_HOPS: usize = 12;
/// The bytes that are kept of a packet. They hold the headers of IPv6 in Geneve in IPv6.
pub const FRAME_ROOM: usize = 160;
/// The number of counts that a processor collects before it sends them.
pub const BATCH: usize = 32;
/// The time for which flows are counted under one example.
pub const EXAMPLE_LIFETIME: Micros = 750_000;

/// Why a held flow is sent to the daemon, as values of [`HeldFlow::fate`].
pub mod fate {
    /// It met something unusual, or took too long. It is followed in full from here on.
    pub const FOLLOWED: u8 = 1;
    /// It is complete, and the flows that go just as it did are counted under it.
    pub const EXAMPLE: u8 = 2;
    /// It is a connection that has been counted, and that stays open.
    pub const OPEN: u8 = 3;
}

/// A packet at a tc hook, with its first bytes unparsed.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Hop {
    pub ifindex: u32,
    pub arrived_by: u32,
    pub mark: u32,
    /// The length of the whole packet.
    pub whole: u32,
    pub place: Place,
    /// The number of bytes in `frame`.
    pub copied: u32,
    pub frame: [u8; FRAME_ROOM],
}

/// The hook that a packet is at, and where its headers are.
#[repr(C, align(4))]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Place {
    /// One of [`crate::record::hook`], with [`Self::ETHERNET`] if the packet has that header.
    pub hook: u8,
    /// The offset at which a tunnel's outer IP header ends, or zero.
    pub outer_end: u8,
    /// The offsets of the innermost IP header, and of the header that follows it.
    pub ip: u8,
    pub transport: u8,
}

impl Place {
    pub const ETHERNET: u8 = 0x80;

    /// Returns the length of a link header that is not Ethernet's. On Linux 5.10, a packet comes
    /// out of an IPIP tunnel with its outer headers as one.
    pub fn start(&self) -> u8 {
        if self.hook & Self::ETHERNET == 0 && self.outer_end == 0 { self.ip } else { 0 }
    }
}

/// A request and its reply: a handshake, or one DNS lookup.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Trail {
    /// The request's packet key.
    pub key: u64,
    /// A hash of all that the flow's judgement depends on. That excludes its client's port and its
    /// times.
    pub signature: u64,
    /// When the request and the reply passed their first hooks. Their later hops are not timed.
    pub times: [u64; 2],
    /// The [`crate::glance::id`] and the point of each there.
    pub ids: [u64; 2],
    pub points: [u32; 2],
    /// Hashes of the client's address and port, at the request's first hop and at its last.
    pub clients: [u64; 2],
    pub dns_id: u16,
    /// The number of its hops, and of those that are the request's.
    pub hops: u8,
    pub requests: u8,
    /// The reply's DNS response code.
    pub code: u32,
}

impl Trail {
    #[inline(always)]
    pub fn is_answered(&self) -> bool {
        self.hops > self.requests
    }
}

/// A `connect()` or `sendmsg()`, and for TCP the tuple that its socket then got.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Opening {
    pub call: Call,
    pub tuple: Tuple,
}

/// All that the hooks have seen of a flow. As a record, it ends after the last row of hops in use.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct HeldFlow {
    /// Its socket is that of the flow's first packet.
    pub header: Header,
    pub lock: u32,
    pub since: Micros,
    pub stage: u8,
    pub is_dns: u8,
    pub has_call: u8,
    /// One of [`fate`], once it is sent.
    pub fate: u8,
    /// One once its client has taken the SYN-ACK.
    pub is_established: u8,
    /// One once it has a place among the connections that are measured.
    pub is_measured: u8,
    /// One for each of the client and the server, once it has sent its FIN.
    pub has_ended: [u8; 2],
    /// The first sequence numbers of the client and the server. For DNS, the client's port before and
    /// after NAT.
    pub numbers: [u32; 2],
    /// The entries of the index that lead to it, each plus one.
    pub entries: [u16; 4],
    /// The gate that let it in.
    pub gate: u64,
    /// A socket's two lookups. A connection has its handshake in the first, and its first FIN in the
    /// second.
    pub trails: [Trail; 2],
    pub opening: Opening,
    /// The request's tuple as the client sent it and as the server got it. They are set when it is sent.
    pub tuples: [Tuple; 2],
    /// A column for each trail, which the processors can then write side by side.
    pub hops: [[Hop; 2]; MOST_HOPS],
}

/// One handshake or lookup that went just as an example did.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Repeat {
    /// The key of the example's first packet.
    pub like: u64,
    pub duration_ns: u32,
    /// Zero for a handshake. For a lookup, its number on its socket, from one.
    pub lookup: u16,
    pub code: u16,
}

/// One processor's latest repeats. It is sent when it is full, and the daemon reads it in between.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Repeats {
    /// The processor's number, once it has sent a batch.
    pub processor: u64,
    /// The number of the processor's repeats since the start. Each is at its number modulo [`BATCH`].
    pub total: u64,
    pub latest: [Repeat; BATCH],
}

/// What the daemon tells the program that sweeps the held flows and calls. Each run takes one place.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Sweep {
    /// One if flows may be held, which the daemon says once it can sweep.
    pub is_on: u32,
    pub next: u32,
    /// What is younger than this stays.
    pub least_age: Micros,
}
