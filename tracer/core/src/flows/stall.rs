//! An established connection that sends the same segment again and again.
//!
//! The hooks never see a segment that passes, so progress shows only as silence: the next
//! retransmission, whose time is known from the backoff, does not come.

use std::time::Duration;

use crate::model::net::{PacketKey, Time};

pub const PATIENCE: Duration = Duration::from_secs(2);
/// The time within which a retransmission and a drop are taken to be of the same packet.
const SAME_COPY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct Stall {
    pub key: PacketKey,
    pub first: Time,
    pub last: Time,
    gap: Duration,
    pub copies: u32,
    /// The size of the IP packet that does not get through.
    pub size: u32,
    /// The mean size of the packets that were acknowledged. It is known only for a sender on this
    /// node.
    pub passed_size: Option<u32>,
    last_dropped: Option<Time>,
    /// When either end reset the connection.
    pub abandoned: Option<Time>,
}

impl Stall {
    pub fn new(key: PacketKey, time: Time, size: u32) -> Self {
        let gap = Duration::ZERO;
        Self {
            key,
            first: time,
            last: time,
            gap,
            copies: 1,
            size,
            passed_size: None,
            last_dropped: None,
            abandoned: None,
        }
    }

    pub fn repeat(&mut self, time: Time, dropped: bool) {
        if time - self.last > SAME_COPY {
            (self.gap, self.last) = (time - self.last, time);
            self.copies += 1;
        }
        self.last_dropped = self.last_dropped.max(dropped.then_some(time));
    }

    /// When the next copy is overdue.
    pub fn next_copy_overdue(&self) -> Time {
        self.last + self.gap.mul_f32(2.5) + Duration::from_millis(1200)
    }

    pub fn has_failed(&self, now: Time) -> bool {
        /// The length of a stall after which silence more likely means that the sender gave up than
        /// that it recovered.
        const GIVE_UP_AFTER: Duration = Duration::from_secs(20);
        let span = self.last - self.first;
        let last_copy_lost = self.last_dropped.is_some_and(|time| self.last - time <= SAME_COPY);
        let until = self.abandoned.unwrap_or(now);
        let stuck = span >= PATIENCE || last_copy_lost || self.abandoned.is_some();
        self.copies >= 3
            && stuck
            && until - self.first >= PATIENCE
            && (until < self.next_copy_overdue() || span >= GIVE_UP_AFTER)
    }
}
