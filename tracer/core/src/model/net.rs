//! Times, addresses and the kernel's identifiers.

use std::{
    fmt,
    hash::{Hash, Hasher},
    net::{IpAddr, SocketAddr},
    ops::{Add, Sub},
    time::{Duration, UNIX_EPOCH},
};

use itertools::Itertools;
use serde::Serialize;

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);
    };
}

identifier!(
    /// Nanoseconds on the node's monotonic clock.
    Time(u64)
);
identifier!(IfIndex(u32));
identifier!(
    /// A network namespace's cookie or, on a kernel without those, its inode.
    NetnsId(u64)
);
identifier!(
    /// A socket's cookie, which is never reused.
    SocketId(u64)
);
identifier!(
    /// Links one packet's sightings, whatever NAT does to it.
    PacketKey(u64)
);
identifier!(
    #[derive(Serialize)]
    FlowId(u64)
);
identifier!(
    #[derive(Serialize)]
    ProbeId(u64)
);
identifier!(Mac([u8; 6]));

impl PacketKey {
    /// For a SYN-ACK or a RST, the key of the SYN that it acknowledges.
    pub fn of_acknowledged_syn(self) -> Self {
        Self(u64::from((self.0 as u32).wrapping_sub(1)) << u32::BITS)
    }
}

impl Time {
    pub fn before(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_nanos() as u64))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos() as u64))
    }
}

/// Zero if `earlier` is later: two CPUs' events can be slightly out of order.
impl Sub for Time {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02x}", self.0.iter().format(":"))
    }
}

/// A moment on the wall clock, as the time since the Unix epoch. It prints in UTC, by RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WallTime(pub Duration);

impl WallTime {
    /// Such as `09:30:05.125`.
    pub fn of_day(self) -> String {
        self.to_string()["2026-01-31T".len()..][.."09:30:05.125".len()].into()
    }
}

impl fmt::Display for WallTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_micros(UNIX_EPOCH + self.0).fmt(f)
    }
}

impl Serialize for WallTime {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// An address that prints with its port, unless it has none, as the target of a ping does.
pub struct WithPort(pub SocketAddr);

impl fmt::Display for WithPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.port() == 0 { self.0.ip().fmt(f) } else { self.0.fmt(f) }
    }
}

/// A duration in the one unit that suits it.
pub struct Brief(pub Duration);

impl fmt::Display for Brief {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        f.pad(&match self.0.as_micros() {
            micros @ ..10_000 => format!("{micros} us"),
            micros @ ..1_000_000 => format!("{} ms", micros / 1000),
            ..10_000_000 => format!("{:.1} s", self.0.as_secs_f64()),
            _ if seconds < 120 => format!("{seconds} s"),
            _ if seconds < 7200 => format!("{} min", seconds / 60),
            _ if seconds < 172_800 => format!("{} h", seconds / 3600),
            _ => format!("{} days", seconds / 86_400),
        })
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Protocol {
    Tcp,
    Udp,
    /// An association's INIT, INIT-ACK, ABORT and SHUTDOWN count as TCP's SYN, SYN-ACK, RST and FIN.
    Sctp,
    /// Pings, in either family. A request has its id as its source port, and no destination port.
    #[strum(to_string = "icmp", serialize = "icmpv6", serialize = "ipv6-icmp")]
    Icmp,
}

impl Protocol {
    /// The others are followed only when the user asks for them.
    pub fn is_followed_by_default(self) -> bool {
        matches!(self, Self::Tcp | Self::Udp)
    }

    pub fn has_handshake(self) -> bool {
        matches!(self, Self::Tcp | Self::Sctp)
    }

    /// Its number in an IPv4 header.
    pub fn number(self) -> u8 {
        match self {
            Self::Icmp => 1,
            Self::Tcp => 6,
            Self::Udp => 17,
            Self::Sctp => 132,
        }
    }

    /// The protocol with this number in an IPv4 or IPv6 header.
    pub fn numbered(number: u32) -> Option<Self> {
        match number {
            1 | 58 => Some(Self::Icmp),
            6 => Some(Self::Tcp),
            17 => Some(Self::Udp),
            132 => Some(Self::Sctp),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
pub enum Family {
    #[serde(rename = "IPv4")]
    #[strum(to_string = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    #[strum(to_string = "IPv6")]
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The `ip` command for this family.
    pub fn ip(self) -> &'static str {
        match self {
            Self::V4 => "ip",
            Self::V6 => "ip -6",
        }
    }
}

pub const DNS_PORT: u16 = 53;
/// The TTL with which a probe of a peer starts, so that the peer's viptrace knows it from a client's call.
pub const PEER_PROBE_TTL: u8 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tuple {
    pub proto: Protocol,
    pub src: SocketAddr,
    pub dst: SocketAddr,
}

impl Tuple {
    pub fn reversed(self) -> Self {
        Self { src: self.dst, dst: self.src, ..self }
    }
}

/// Hashes two machine words in place of each field, because this is done for every packet.
impl Hash for Tuple {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let word = |end: SocketAddr| match end.ip() {
            IpAddr::V4(ip) => u64::from(ip.to_bits()) << 16 | u64::from(end.port()),
            IpAddr::V6(ip) => {
                ((ip.to_bits() ^ ip.to_bits() >> 64) as u64).rotate_left(16) ^ u64::from(end.port())
            }
        };
        state.write_u64(word(self.src));
        state.write_u64(word(self.dst));
    }
}

impl fmt::Display for Tuple {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.proto {
            Protocol::Icmp => write!(f, "{} -> {}", self.src.ip(), self.dst.ip()),
            _ => write!(f, "{} -> {}", self.src, self.dst),
        }
    }
}
