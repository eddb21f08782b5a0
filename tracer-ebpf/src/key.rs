//! The packet key: what links two sightings of one packet after NAT has rewritten its addresses.
//!
//! The skb's address cannot do that. It is reused at once, and changes on a clone. The key is made
//! of what NAT and tunnels leave alone, so it also holds from one node to the next.
//!
//! It is not unique:
//!
//! - A retransmission has the key of the original. The core tells them apart by where they begin.
//! - Two TCP connections share a sequence number about once in 2^32 pairs.
//! - Datagrams with the same length and first bytes differ only in their IPv4 id or IPv6 flow
//!   label, and a sender may leave both zero.
//! - A middlebox that rewrites sequence numbers or ids breaks the link.
//!
//! So a key is trusted for a few seconds only, and a join with several candidates is discarded.

/// Multiplying by it spreads a number's bits over the high ones.
pub const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// The key of a SYN or of a data segment. A retransmission can carry a newer acknowledgement, so
/// that is left out.
pub const fn segment(seq: u32) -> u64 {
    (seq as u64) << 32
}

/// The key of a SYN-ACK or RST. A refusal's sequence number is zero, so its acknowledgement counts.
pub const fn tcp_reply(seq: u32, ack: u32) -> u64 {
    segment(seq) | ack as u64
}

/// The key of the SYN that a SYN-ACK or RST with this key answers.
pub const fn syn_of_reply(reply: u64) -> u64 {
    segment((reply as u32).wrapping_sub(1))
}

/// The key of a datagram. `id` is its IPv4 id or IPv6 flow label.
pub const fn datagram(len: u16, id: u32, head: [u8; 8]) -> u64 {
    // Folding to 32 bits keeps the payload from being read back out of a recording.
    let digest = u64::from_be_bytes(head).wrapping_mul(GOLDEN_RATIO) >> 32;
    (digest << 32) ^ ((len as u64) << 20) ^ id as u64
}
