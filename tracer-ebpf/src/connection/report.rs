//! What the kernel tells the daemon about a TCP connection.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::packet::Address;

/// A connection's addresses, on either side of the node's NAT.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Ends {
    pub client: Address,
    /// The server's address, as the client's packets have it at their first hook.
    pub frontend: Address,
    /// The server's address, as its own packets have it.
    pub backend: Address,
    pub client_port: u16,
    pub frontend_port: u16,
    pub backend_port: u16,
    pub padding: u16,
}

/// What has been counted in one direction of a connection.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Counts {
    /// Segments with data, as on the wire. Retransmissions are among them.
    pub segments: u32,
    pub retransmissions: u32,
    /// Retransmissions that proved needed, of segments that had left this node.
    pub lost: u32,
    /// The payload size of the largest segment that was acknowledged.
    pub largest_acked: u32,
}

/// What has happened on a connection since its last report.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout)]
pub struct Report {
    pub to_server: Counts,
    pub to_client: Counts,
    /// The sum of the response times of [`Self::quick_answers`].
    pub quick_ns: u64,
    /// For an [`event`] that has one, the time from the request's last byte.
    pub waited_ns: u64,
    /// The network's part of that time.
    pub network_ns: u64,
    /// The time from the SYN to the SYN-ACK, or zero if that is not known.
    pub handshake_ns: u64,
    /// The least time in which the server has acknowledged a request, or zero.
    pub least_ack_ns: u64,
    /// Every request that has ended, however it did.
    pub requests: u32,
    pub quick_answers: u32,
    /// One of [`event`], or zero.
    pub event: u8,
    /// For a reset, one of [`sender`].
    pub reset_by: u8,
    /// For a reset, this kernel's `sk_rst_reason` plus one, or zero.
    pub reset_reason: u8,
    /// One in a connection's first report.
    pub is_first: u8,
    /// A number that tells this connection from others.
    pub tag: u32,
}

/// The events that are reported at once, as values of [`Report::event`].
pub mod event {
    /// An answer came, and not quickly.
    pub const LATE_ANSWER: u8 = 1;
    /// The same, but a segment was lost meanwhile, so the time may be the network's.
    pub const DISTURBED_ANSWER: u8 = 2;
    /// The client closed while an acknowledged request had no answer.
    pub const GAVE_UP: u8 = 3;
    /// The server sent more unasked, so the last late answer was only the start of a stream.
    pub const STREAM: u8 = 4;
    /// A request was reset before any answer.
    pub const REQUEST_RESET: u8 = 5;
    /// Any other reset.
    pub const RESET: u8 = 6;
    /// The reason of the last report's [`REQUEST_RESET`], which had none.
    pub const RESET_REASON: u8 = 7;
}

/// Who sent a reset, as values of [`Report::reset_by`].
pub mod sender {
    pub const CLIENT: u8 = 1;
    /// The server's own socket.
    pub const SERVER: u8 = 2;
    /// The server's host, but no socket: it has no such connection, or its firewall rejects it.
    pub const SERVERS_HOST: u8 = 3;
    pub const NODE: u8 = 4;
    /// Something between this node and the end that it claims to be from.
    pub const PATH: u8 = 5;
}
