//! The limits from which measured traffic becomes a finding.

use std::time::Duration;

/// A part of a whole, in millionths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    pub millionths: u32,
}

impl Share {
    pub const fn percent(percent: u32) -> Self {
        Self { millionths: percent * 10_000 }
    }

    /// Whether `part` is at least this share of `whole`.
    pub fn is_reached(self, part: u64, whole: u64) -> bool {
        u128::from(part) * 1_000_000 >= u128::from(whole) * u128::from(self.millionths)
    }
}

macro_rules! thresholds {
    ($($(#[$doc:meta])* $variant:ident $field:ident: $type:ty = $default:expr,)*) => {
        /// A value that the user has set.
        #[derive(Clone, Copy, Debug, PartialEq, strum::VariantNames)]
        #[strum(serialize_all = "kebab-case")]
        pub enum Threshold {
            $($variant($type),)*
        }

        #[derive(Clone, Copy, Debug, PartialEq)]
        pub struct Thresholds {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl Thresholds {
            /// The defaults, with these values in their place. A later one replaces an earlier.
            pub fn with<'a>(set: impl IntoIterator<Item = &'a Threshold>) -> Self {
                let mut all = Self { $($field: $default,)* };
                for threshold in set {
                    match *threshold {
                        $(Threshold::$variant(value) => all.$field = value,)*
                    }
                }
                all
            }
        }
    };
}

thresholds! {
    /// The time that a slow answer takes in the server.
    SlowTime slow_time: Duration = Duration::from_millis(500),
    /// How many times longer than the other backends' median that is.
    SlowFactor slow_factor: u32 = 10,
    /// The time after which a client that closes has given up.
    GiveUpTime give_up_time: Duration = Duration::from_secs(1),
    SlowRequests slow_requests: u32 = 3,
    ResetRequests reset_requests: u32 = 3,
    ResetShare reset_share: Share = Share::percent(1),
    LossPackets loss_packets: u32 = 3,
    LossFlows loss_flows: u32 = 2,
    LossShare loss_share: Share = Share::percent(1),
    QueueTime queue_time: Duration = Duration::from_millis(100),
    QueueFlows queue_flows: u32 = 3,
    /// The time after its arrival in which a backend is not judged.
    WarmUp warm_up: Duration = Duration::from_secs(60),
}
