//! Packets, calls and socket events. These are nearly all of a recording, and are in Postcard, which
//! has no room for a further field: a type that gains one needs a new tag.

use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use tracer_core::model::{observation, packet};

use super::{
    cilium::DropNotice,
    net::{IfIndex, Mac, NetnsId, PacketKey, Protocol, SocketId, Time, Tuple},
};

stored! { packet:
    struct Sighting {
        time: Time,
        point: Point,
        link: Option<IfIndex>,
        packet: Packet,
        socket: Option<SocketId>,
        arrived_by: Option<IfIndex>,
        mark: u32,
        frame: Option<Frame>,
        bytes: Option<Captured>,
    }

    struct Captured {
        start: Bytes,
        whole_len: u32,
    }

    enum Point {
        Xdp,
        TcIngress,
        TcEgress,
        Drop(drop: Drop),
    }

    struct Drop {
        netns: NetnsId,
        reason: Option<String>,
        function: Option<String>,
        stack: Vec<String>,
        segment_size: Option<u16>,
        /// A drop that has one has a record with a tag of its own, and this follows its sighting.
        #[serde(skip)]
        notice: Option<DropNotice>,
    }

    struct Frame {
        src: Mac,
        dst: Mac,
    }

    struct Packet {
        tuple: Tuple,
        key: PacketKey,
        kind: Kind,
        len: u16,
        ttl: u8,
        tunnel: Option<Tunnel>,
        /// A fragment's record has a tag of its own, and this follows its sighting.
        #[serde(skip)]
        fragment: Option<Fragment>,
    }

    enum Fragment {
        First,
        Later,
    }

    enum Kind {
        Syn,
        SynAck,
        Rst,
        Fin,
        Segment,
        Datagram(dns: Option<Dns>),
        Icmp(icmp: Icmp),
    }

    enum Dns {
        Query { id: u16 },
        Response { id: u16, code: u8 },
    }

    struct Icmp {
        sender: IpAddr,
        kind: u8,
        code: u8,
        info: u32,
    }

    struct Tunnel {
        kind: TunnelKind,
        src: IpAddr,
        dst: IpAddr,
        port: Option<u16>,
    }

    #[serde(rename_all = "lowercase")]
    enum TunnelKind {
        Vxlan,
        Geneve,
        Ipip,
    }
}

stored! { observation:
    struct Call {
        time: Time,
        syscall: Syscall,
        netns: NetnsId,
        socket: SocketId,
        proto: Protocol,
        dst: SocketAddr,
        pid: u32,
        command: String,
    }

    #[serde(rename_all = "lowercase")]
    enum Syscall {
        Connect,
        Sendmsg,
    }

    struct SocketEvent {
        time: Time,
        netns: NetnsId,
        socket: Option<SocketId>,
        tuple: Tuple,
        key: PacketKey,
        step: SocketStep,
    }

    enum SocketStep {
        Opened,
        Established,
        Retransmitted { size: u32, mean_acked_size: u32 },
    }
}
