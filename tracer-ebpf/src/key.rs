//! The packet key: a number that identifies a packet at each hook, even after NAT has rewritten its
//! addresses.
//!
//! The skb's address cannot do that. It is reused at once, and changes on a clone. The key is made
//! of fields that NAT and tunnels do not change, so it is also the same on the next node.
//!
//! It is not unique:
//!
//! - A retransmission has the key of the original. The core tells them apart by their first hook.
//! - Two TCP connections share a sequence number about once in 2^32 pairs.
//! - Datagrams with the same length and first bytes differ only in their IPv4 id or IPv6 flow
//!   label, and a sender may leave both zero.
//! - A middlebox that rewrites sequence numbers or ids changes the key.
//!
//! So a key is trusted for a few seconds only, and the core ignores a key that matches several
//! flows.

use crate::packet::Address;

/// The multiplier of Fibonacci hashing, which spreads a number's bits over the product's high bits.
pub const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Hashes a number, so that each of its bits affects the high bits of the result.
#[inline(always)]
pub fn mix(number: u64) -> u64 {
    (number ^ (number >> 32)).wrapping_mul(GOLDEN_RATIO)
}

/// Hashes an address into 64 bits.
#[inline(always)]
pub fn hash_address(address: &Address) -> u64 {
    let [high, low]: [u64; 2] = zerocopy::transmute!(*address);
    mix(high) ^ low
}

/// Returns the key of a SYN or of a data segment. The acknowledgement number is left out, because a
/// retransmission can carry a newer one.
pub const fn segment(seq: u32) -> u64 {
    (seq as u64) << 32
}

/// Returns the key of a SYN-ACK or RST. It includes the acknowledgement number, because every RST
/// that refuses a connection has sequence number zero.
pub const fn tcp_reply(seq: u32, ack: u32) -> u64 {
    segment(seq) | ack as u64
}

/// Returns the key of the SYN that a SYN-ACK or RST acknowledges, given the key of that reply.
pub const fn syn_of_reply(reply: u64) -> u64 {
    segment((reply as u32).wrapping_sub(1))
}

/// Returns the key of a datagram. `id` is its IPv4 id or IPv6 flow label, and `head` is the start
/// of its payload.
pub const fn datagram(len: u16, id: u32, head: [u8; 8]) -> u64 {
    // Folding to 32 bits keeps the payload from being read back out of a recording.
    let digest = u64::from_be_bytes(head).wrapping_mul(GOLDEN_RATIO) >> 32;
    (digest << 32) ^ ((len as u64) << 20) ^ id as u64
}
