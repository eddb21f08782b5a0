//! How long a flow is kept.

use std::time::Duration;

use super::Flow;
use crate::{
    model::{net::Protocol, report::Outcome},
    world::World,
};

/// The time for which a monitor counts identical handshakes under one that it has judged.
pub const EXAMPLE_LIFETIME: Duration = Duration::from_secs(1);

impl Flow {
    /// Whether the flow was a single datagram or a single round of DNS lookups, and has finished.
    pub fn is_over(&self, outcome: Outcome) -> bool {
        let is_brief = self.requests().count() <= self.lookups.len().clamp(1, 2);
        self.proto() == Protocol::Udp
            && is_brief
            && matches!(outcome, Outcome::Delivered | Outcome::Sent)
    }

    /// How long a flow stays after its last packet, for a late reply or a stall to find it.
    pub fn lifetime(&self, outcome: Outcome, world: &World) -> Duration {
        let (closed, was_reset) = (self.is_closed(), self.was_reset());
        Duration::from_millis(match (outcome, self.proto()) {
            (Outcome::Delivered, Protocol::Tcp) if closed && world.mode.is_monitor() => {
                2 * EXAMPLE_LIFETIME.as_millis() as u64
            }
            // The segment that provoked a reset may be dropped just after it.
            (Outcome::Delivered, Protocol::Tcp) if closed && was_reset => 200,
            (Outcome::Delivered, Protocol::Tcp) if closed => 0,
            (Outcome::Delivered, Protocol::Tcp | Protocol::Sctp) => 600_000,
            (Outcome::Delivered, Protocol::Udp) if !self.lookups.is_empty() => 10_000,
            (Outcome::Proxied, _) => 10_000,
            _ => 60_000,
        })
    }
}
