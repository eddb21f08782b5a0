//! The records that the kernel programs put in the ring. Each begins with a [`Header`].

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{
    connection::{Ends, Micros, Report},
    packet::{Address, Packet, Tuple},
};

/// The hooks that write records, as values of [`Header::hook`]. The hook decides the record's type.
pub mod hook {
    /// A packet at tc ingress, in a [`super::Sighting`].
    pub const TC_INGRESS: u32 = 1;
    /// A packet at tc egress, in a [`super::Sighting`].
    pub const TC_EGRESS: u32 = 2;
    /// A packet at XDP, in a [`super::Sighting`].
    pub const XDP: u32 = 3;
    /// A packet at `kfree_skb`, in a [`super::Drop`].
    pub const DROP: u32 = 4;
    /// A `connect()`, in a [`super::Call`].
    pub const CONNECT: u32 = 5;
    /// A `sendmsg()` with an address, in a [`super::Call`].
    pub const SENDMSG: u32 = 6;
    /// A TCP socket that is about to send its SYN, in a [`super::Socket`].
    pub const OPENED: u32 = 7;
    /// A TCP client whose handshake has completed, in a [`super::Socket`].
    pub const ESTABLISHED: u32 = 8;
    /// A TCP retransmission, in a [`super::Socket`].
    pub const RETRANSMIT: u32 = 9;
    /// What has happened on a TCP connection, in a [`super::Measured`].
    pub const MEASURED: u32 = 10;
    /// A packet that has waited in a qdisc, in a [`super::Dequeued`].
    pub const DEQUEUED: u32 = 11;
    /// A flow that was held back, in a [`crate::held::HeldFlow`].
    pub const HELD: u32 = 12;
}

/// The number of kernel stack frames that are kept for a drop.
pub const STACK_DEPTH: usize = 16;

/// The fields that every record starts with.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Header {
    /// `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    /// The socket's cookie, or zero.
    pub socket: u64,
    /// The network namespace's cookie or inode number. It is zero at tc and XDP, which run only in
    /// the node's namespace.
    pub netns: u64,
    pub hook: u32,
    pub ifindex: u32,
}

/// A packet at a tc or XDP hook.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Sighting {
    pub header: Header,
    pub packet: Packet,
    /// The skb's mark.
    pub mark: u32,
    /// The index of the interface that received the packet, or zero if the node itself sent it.
    pub arrived_by: u32,
    /// Destination MAC, then source MAC. Zero without an Ethernet header.
    pub macs: [u8; 12],
    /// One if the flow is DNS, so that the daemon decodes the start of the payload.
    pub dns: u32,
}

/// A packet that the kernel dropped.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Drop {
    pub sighting: Sighting,
    pub site: Site,
    /// A value of this kernel's `skb_drop_reason`.
    pub reason: u32,
    /// The payload size of each segment of a GSO packet, or zero.
    pub gso_size: u32,
    /// The part of the skb's control block that a tc program can write, in its first five words.
    pub control: [u32; 6],
}

/// The place in the kernel where a packet was freed.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Site {
    /// An address in the function that freed it.
    pub location: u64,
    /// One of [`stage`].
    pub stage: u64,
    pub stack: [u64; STACK_DEPTH],
}

/// What an skb shows of whether it was sent before it was freed, as values of [`Site::stage`].
pub mod stage {
    /// It was not: it has a drop reason, or has only just been received.
    pub const OTHER: u64 = 0;
    /// It has no drop reason, and has been routed or bridged.
    pub const ROUTED: u64 = 1;
    /// Besides, it has the link's header, and its device is a real NIC.
    pub const AT_NIC: u64 = 2;
}

/// Whose packets have been sent, of those that one address frees.
pub mod sent_by {
    pub const ANY_DEVICE: u8 = 1;
    /// The address is in a helper that all drivers call, so a bond's drops are freed there too.
    pub const NICS: u8 = 2;
}

/// A `connect()` or `sendmsg()` call, with the address that the application gave.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Call {
    pub header: Header,
    pub dst: Address,
    pub command: [u8; 16],
    pub pid: u32,
    pub dst_port: u16,
    pub protocol: u16,
}

/// An event of a TCP socket. The tuple's source is the socket's local address.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Socket {
    pub header: Header,
    pub tuple: Tuple,
    /// The key of the SYN, or of the oldest unacknowledged segment.
    pub key: u64,
    pub bytes_acked: u64,
    pub segments_acked: u32,
    /// The payload size of the retransmitted segment.
    pub payload: u32,
}

/// What has happened on a TCP connection since its last such record.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Measured {
    pub header: Header,
    pub ends: Ends,
    pub report: Report,
}

/// A packet that has left an interface's qdisc.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Dequeued {
    pub header: Header,
    pub tuple: Tuple,
    pub waited: Micros,
    /// Its length when it was queued.
    pub bytes: u32,
}

/// The bytes reserved in a record for a packet's headers.
pub const HEADER_ROOM: usize = 256;
/// The bytes reserved in a record for a packet's headers and payload, with `--snaplen`.
pub const PAYLOAD_ROOM: usize = 2048;

/// A [`Sighting`] or a [`Drop`] followed by the start of its packet, while a run is recorded.
#[repr(C)]
pub struct WithBytes<T, const ROOM: usize> {
    pub record: T,
    pub lengths: Lengths,
    pub bytes: [u8; ROOM],
}

/// The number of bytes captured from a packet, and the packet's full length.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Lengths {
    pub captured: u32,
    pub whole: u32,
}
