//! The sampling of a busy connection. Its time is cut into *turns*. Once a number of its packets have
//! been measured in a turn, it *rests* until the next, and is not looked at.

use zerocopy::FromBytes;

use super::Micros;

/// The length of a turn.
pub const TURN: Micros = 250_000;
/// The number of a connection's packets that a monitor measures in each turn.
pub const PACKETS_EACH_TURN: u32 = 256;

#[repr(C)]
#[derive(Clone, Copy, FromBytes)]
pub struct Turn {
    began_at: Micros,
    /// The number of packets that have been measured in it.
    taken: u16,
    is_resting: u8,
    /// A bit for each direction that has not passed its origin since the last turn's rest.
    awaited: u8,
}

#[inline(always)]
fn bit(is_to_server: bool) -> u8 {
    1 + u8::from(is_to_server)
}

impl Turn {
    /// Begins the next turn if this one is over. Returns whether that ends a rest.
    #[inline(always)]
    pub fn advance(&mut self, time: Micros) -> bool {
        if time.wrapping_sub(self.began_at) < TURN {
            return false;
        }
        let has_rested = self.is_resting != 0;
        // A direction that was awaited in vain has another origin now.
        let awaited = if has_rested { (bit(true) | bit(false)) & !self.awaited } else { 0 };
        *self = Self { began_at: time, taken: 0, is_resting: 0, awaited };
        has_rested
    }

    /// Returns when it began, if the connection now rests.
    #[inline(always)]
    pub fn resting(&self) -> Option<Micros> {
        (self.is_resting != 0).then_some(self.began_at)
    }

    /// Returns whether a packet in this direction may have passed its origin unseen, during the rest.
    #[inline(always)]
    pub fn awaits(&self, is_to_server: bool) -> bool {
        self.awaited & bit(is_to_server) != 0
    }

    /// Counts a measured packet. While segments are sent again the count starts anew, so that a
    /// connection that loses many does not rest.
    #[inline(always)]
    pub fn count(&mut self, is_to_server: bool, is_resending: bool) {
        self.awaited &= !bit(is_to_server);
        self.taken = if is_resending { 0 } else { self.taken + 1 };
        self.is_resting = (u32::from(self.taken) >= PACKETS_EACH_TURN).into();
    }
}
