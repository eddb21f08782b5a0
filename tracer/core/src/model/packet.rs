//! A packet, as one hook saw it.

use std::{fmt, net::IpAddr, sync::Arc};

use serde::Serialize;

use super::{
    cilium::DropNotice,
    net::{IfIndex, Mac, NetnsId, PacketKey, SocketId, Time, Tuple},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub time: Time,
    pub point: Point,
    /// In the namespace of the point. A drop may have none.
    pub link: Option<IfIndex>,
    pub packet: Packet,
    pub socket: Option<SocketId>,
    /// The interface it came in by. None if it was made in this namespace.
    pub arrived_by: Option<IfIndex>,
    pub mark: u32,
    pub frame: Option<Frame>,
    /// Only while the run is recorded.
    pub bytes: Option<Captured>,
}

/// The start of a packet: from its Ethernet header at a hook that has one, else from its IP header.
#[derive(Clone, Debug, PartialEq)]
pub struct Captured {
    pub start: bytes::Bytes,
    pub whole_len: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Point {
    Xdp,
    TcIngress,
    TcEgress,
    Drop(Arc<Drop>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Drop {
    pub netns: NetnsId,
    /// The kernel's name for it, such as `NETFILTER_DROP`. None on a kernel without reasons.
    pub reason: Option<String>,
    pub function: Option<String>,
    /// The functions that led here, innermost first.
    pub stack: Vec<String>,
    /// For a GSO packet, the payload size of each segment.
    pub segment_size: Option<u16>,
    /// Set if the packet's control block had the form that Cilium gives it.
    pub notice: Option<DropNotice>,
}

/// The part of a drop's stack that begins with the dropping function, if that is in it. The frames
/// before it are the tracepoint's and our own program's, which can have a neighbour's name.
pub fn frames_from<'a>(function: &str, stack: &'a [String]) -> Option<&'a [String]> {
    stack.get(stack.iter().position(|frame| frame == function)?..)
}

/// The outermost Ethernet header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    pub src: Mac,
    pub dst: Mac,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Packet {
    /// Inside any tunnel. For an ICMP error, the tuple that it quotes.
    pub tuple: Tuple,
    pub key: PacketKey,
    pub kind: Kind,
    /// The IP packet's length.
    pub len: u16,
    pub ttl: u8,
    pub tunnel: Option<Tunnel>,
    /// None for a whole packet. A later fragment has the tuple and key of its first one.
    pub fragment: Option<Fragment>,
}

/// A part of a fragmented IP packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fragment {
    First,
    /// Any other. Only its drop is seen.
    Later,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Syn,
    SynAck,
    Rst,
    Fin,
    /// Any other TCP segment. Only its drop is seen.
    Segment,
    Datagram(Option<Dns>),
    Icmp(Icmp),
}

impl Kind {
    /// Whether a packet of this kind can be the first of a flow.
    pub fn opens(self) -> bool {
        matches!(self, Self::Syn | Self::Datagram(_))
    }

    pub fn is_like(self, other: Self) -> bool {
        std::mem::discriminant(&self) == std::mem::discriminant(&other)
    }
}

/// All that is kept of a DNS message: no names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dns {
    Query { id: u16 },
    Response { id: u16, code: ResponseCode },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResponseCode(pub u8);

impl ResponseCode {
    pub const NO_ERROR: Self = Self(0);
    pub const SERVFAIL: Self = Self(2);
    pub const NXDOMAIN: Self = Self(3);
    pub const REFUSED: Self = Self(5);

    pub fn is_failure(self) -> bool {
        matches!(self, Self::SERVFAIL | Self::REFUSED)
    }
}

impl fmt::Display for ResponseCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NAMES: [&str; 6] =
            ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];
        match NAMES.get(usize::from(self.0)) {
            Some(name) => f.write_str(name),
            None => write!(f, "response code {}", self.0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Icmp {
    pub sender: IpAddr,
    pub kind: u8,
    pub code: u8,
    /// The header's last word, which holds the MTU when the packet was too big.
    pub info: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum IcmpMeaning {
    NetUnreachable,
    HostUnreachable,
    PortUnreachable,
    AdminProhibited,
    TooBig,
    TimeExceeded,
    Other,
}

impl Icmp {
    pub fn meaning(self) -> IcmpMeaning {
        match (self.sender.is_ipv4(), self.kind, self.code) {
            (true, 3, 0 | 6) | (false, 1, 0) => IcmpMeaning::NetUnreachable,
            (true, 3, 1 | 7) | (false, 1, 3) => IcmpMeaning::HostUnreachable,
            (true, 3, 3) | (false, 1, 4) => IcmpMeaning::PortUnreachable,
            (true, 3, 9 | 10 | 13) | (false, 1, 1 | 5 | 6) => IcmpMeaning::AdminProhibited,
            (true, 3, 4) | (false, 2, _) => IcmpMeaning::TooBig,
            (true, 11, 0) | (false, 3, 0) => IcmpMeaning::TimeExceeded,
            _ => IcmpMeaning::Other,
        }
    }
}

impl fmt::Display for Icmp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = if self.sender.is_ipv4() { "ICMP" } else { "ICMPv6" };
        write!(f, "{protocol} {} (type {}, code {})", self.meaning(), self.kind, self.code)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Tunnel {
    pub kind: TunnelKind,
    pub src: IpAddr,
    pub dst: IpAddr,
    /// The outer UDP destination port.
    pub port: Option<u16>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum TunnelKind {
    Vxlan,
    #[strum(to_string = "Geneve")]
    Geneve,
    Ipip,
}
