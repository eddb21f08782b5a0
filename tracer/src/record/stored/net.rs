//! Times, identifiers and addresses.

use std::net::SocketAddr;

use tracer_core::model::{net, packet::ResponseCode};

use super::Stored;

/// Stores each of the core's wrappers as the number that it holds.
macro_rules! stored_bare {
    ($($wrapper:path: $inner:ty),*) => {$(
        impl Stored<$wrapper> for $inner {
            fn store(value: &$wrapper) -> Self {
                value.0
            }

            fn load(self) -> $wrapper {
                $wrapper(self)
            }
        }
    )*};
}

/// Nanoseconds on the node's monotonic clock.
pub type Time = u64;
pub type IfIndex = u32;
pub type NetnsId = u64;
pub type SocketId = u64;
pub type PacketKey = u64;
pub type ProbeId = u64;
pub type Mac = [u8; 6];

stored_bare!(
    net::Time: Time,
    net::IfIndex: IfIndex,
    net::NetnsId: NetnsId,
    net::SocketId: SocketId,
    net::PacketKey: PacketKey,
    net::ProbeId: ProbeId,
    net::Mac: Mac,
    ResponseCode: u8
);

stored! { net:
    #[serde(rename_all = "lowercase")]
    enum Protocol {
        Tcp,
        Udp,
        Sctp,
        Icmp,
    }

    enum Family {
        V4,
        V6,
    }

    struct Tuple {
        proto: Protocol,
        src: SocketAddr,
        dst: SocketAddr,
    }
}
