//! One direction of a connection: its sequence numbers, and which of its segments were lost.
//!
//! A retransmission does not prove a loss. So those that overlap in time make an *episode*, which
//! counts as loss only once the receiver has acknowledged it without saying that it was needless.

use zerocopy::FromBytes;

use super::{Arrival, Counts, Micros, Surroundings};
use crate::segment::{Segment, is_after};

/// A retransmission that comes this long after the last new data has another TCP timestamp.
const ONE_TIMESTAMP: Micros = 5000;

#[repr(C)]
#[derive(Clone, Copy, FromBytes)]
pub struct Stream {
    /// The hook that sees its segments first, or zero. Every other hook passes them over.
    pub origin: u32,
    /// The sequence number after the highest that has been seen.
    pub next: u32,
    pub acked: u32,
    /// Data before this may have been dropped on or before this node, so its loss is not counted.
    excused_until: u32,
    advanced_at: Micros,
    /// The segments that the current episode has sent again.
    resent: u32,
    /// The value of `next` when the episode began.
    episode_end: u32,
    /// The sequence number and TCP timestamp of the episode's first retransmission. The timestamp is
    /// zero if it cannot be told from the original's.
    resent_seq: u32,
    resent_timestamp: u32,
    /// The payload size of the largest segment in flight, and the sequence number after it.
    largest: u32,
    largest_end: u32,
    /// The IPv4 id that its next segment should have.
    next_id: u16,
    /// One once its sequence numbers are known.
    pub is_known: u8,
    /// One once it has had a FIN.
    pub has_ended: u8,
}

impl Stream {
    /// Takes the first sequence number that is seen of it.
    #[inline(always)]
    pub fn begin_at(&mut self, seq: u32) {
        (self.next, self.acked, self.excused_until, self.is_known) = (seq, seq, seq, 1);
    }

    /// Begins after its SYN, and after its FIN if `has_ended` is one.
    #[inline(always)]
    pub fn take_over(&mut self, first_seq: u32, origin: u32, has_ended: u8) {
        self.begin_at(first_seq.wrapping_add(1 + u32::from(has_ended)));
        (self.origin, self.has_ended) = (origin, has_ended);
    }

    /// Forgets its sequence numbers, which have moved on unseen.
    #[inline(always)]
    pub fn forget_position(&mut self) {
        (self.is_known, self.resent, self.largest, self.next_id) = (0, 0, 0, 0);
    }

    /// Returns whether an episode has not been settled.
    #[inline(always)]
    pub fn is_resending(&self) -> bool {
        self.resent != 0
    }

    /// Notes that something on this node may have cost the data that is in flight.
    #[inline(always)]
    pub fn excuse(&mut self) {
        (self.excused_until, self.resent) = (self.next, 0);
    }

    /// Takes one of its segments at its origin. Returns whether that shows that an earlier one went
    /// missing or was late.
    #[inline(always)]
    pub fn send(
        &mut self,
        segment: &Segment,
        arrival: &Arrival,
        around: &impl Surroundings,
        counts: &mut Counts,
    ) -> bool {
        const MOST_SKIPPED_IDS: u16 = 16;
        let (size, count) = wire_segments(segment.len, around);
        let skipped = (segment.id as u16).wrapping_sub(self.next_id);
        let mut is_disturbed =
            segment.is_v4 != 0 && self.next_id != 0 && (1..MOST_SKIPPED_IDS).contains(&skipped);
        self.next_id = (segment.id as u16).wrapping_add(count.max(1) as u16);
        counts.segments += count;
        if is_after(segment.seq, self.next) {
            (self.excused_until, is_disturbed) = (segment.seq, true);
        } else if count != 0 && is_after(self.next, segment.seq) {
            self.resend(segment, count, arrival, around, counts);
            is_disturbed = true;
        }
        if is_after(segment.end(), self.next) {
            (self.next, self.advanced_at) = (segment.end(), arrival.time);
            if size > self.largest {
                (self.largest, self.largest_end) = (size, self.next);
            }
        }
        is_disturbed
    }

    #[inline(always)]
    fn resend(
        &mut self,
        segment: &Segment,
        count: u32,
        arrival: &Arrival,
        around: &impl Surroundings,
        counts: &mut Counts,
    ) {
        let is_acked = !is_after(segment.end(), self.acked);
        // Some stacks' keep-alive is the last byte again.
        counts.retransmissions += if is_acked && segment.len == 1 { 0 } else { count };
        // What gets through now may be smaller than what was first sent.
        self.largest = 0;
        if is_acked || is_after(self.excused_until, segment.seq) {
            return;
        }
        if self.resent == 0 {
            let is_later = arrival.time.wrapping_sub(self.advanced_at) >= ONE_TIMESTAMP;
            (self.episode_end, self.resent_seq) = (self.next, segment.seq);
            self.resent_timestamp = if is_later { around.options(segment).timestamp } else { 0 };
        }
        self.resent += count;
    }

    /// Takes the acknowledgement in a segment of the other direction.
    #[inline(always)]
    pub fn acknowledge(&mut self, by: &Segment, around: &impl Surroundings, counts: &mut Counts) {
        // A receiver without room drops what comes.
        if by.window == 0 {
            self.excuse();
        } else if self.resent != 0 {
            self.settle_episode(by, around, counts);
        }
        if !is_after(by.ack, self.acked) {
            return;
        }
        self.acked = by.ack;
        if is_after(by.ack, self.next) {
            self.next = by.ack;
        }
        if is_after(by.ack, self.excused_until) {
            self.excused_until = by.ack;
        }
        if self.largest != 0 && !is_after(self.largest_end, by.ack) {
            (counts.largest_acked, self.largest) = (counts.largest_acked.max(self.largest), 0);
        }
    }

    #[inline(always)]
    fn settle_episode(&mut self, by: &Segment, around: &impl Surroundings, counts: &mut Counts) {
        let options = around.options(by);
        let is_timed = self.resent_timestamp != 0;
        // RFC 3522: the ACK that first covers the data echoes the timestamp of the copy that arrived.
        let original_arrived = is_timed
            && is_after(by.ack, self.resent_seq)
            && self.acked == self.resent_seq
            && is_after(self.resent_timestamp, options.echo);
        if options.reports_duplicate || original_arrived {
            self.excuse();
        // Without timestamps a D-SACK may yet come, until later data has been acknowledged.
        } else if is_after(by.ack, self.episode_end) || (is_timed && by.ack == self.episode_end) {
            (counts.lost, self.resent) = (counts.lost + self.resent, 0);
        }
    }
}

/// Returns the payload size and the number of the segments that a packet makes on the wire.
#[inline(always)]
fn wire_segments(len: u32, around: &impl Surroundings) -> (u32, u32) {
    /// The payload that every path carries in one segment.
    const SMALLEST_MSS: u32 = 536;
    match if len > SMALLEST_MSS { around.gso_size() } else { 0 } {
        0 => (len, (len != 0).into()),
        size => (size.min(len), len.div_ceil(size)),
    }
}
