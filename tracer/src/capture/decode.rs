//! Turns the kernel's records into the core's observations.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use tracer_core::model::{
    cilium::DropNotice,
    net::{IfIndex, Mac, NetnsId, PacketKey, Protocol, SocketId, Time, Tuple},
    observation::{Call, Observation, SocketEvent, SocketStep, Syscall},
    packet::{
        Captured, Dns, Drop, Fragment, Frame, Icmp, Kind, Packet, Point, ResponseCode, Sighting,
        Tunnel, TunnelKind,
    },
};
use tracer_ebpf::{
    dns::Message,
    packet::{self as wire, kind, tunnel},
    record::{self, hook},
};
use zerocopy::FromBytes;

use super::{names::Names, sent::SentPackets};

#[inline(always)]
pub fn decode(names: &Names, sent: &mut SentPackets, bytes: &[u8]) -> Option<Observation> {
    let (header, _) = record::Header::read_from_prefix(bytes).ok()?;
    let (time, netns) = (Time(header.time), NetnsId(header.netns));
    let socket = |step: fn(&record::Socket) -> SocketStep| {
        let event = record::Socket::read_from_bytes(bytes).ok()?;
        let (socket, key) = (socket_id(header.socket), PacketKey(event.key));
        Some(Observation::Socket(SocketEvent {
            time,
            netns,
            socket,
            tuple: tuple(&event.tuple)?,
            key,
            step: step(&event),
        }))
    };
    match header.hook {
        hook::TC_INGRESS | hook::TC_EGRESS | hook::XDP => {
            let point = match header.hook {
                hook::TC_INGRESS => Point::TcIngress,
                hook::TC_EGRESS => Point::TcEgress,
                _ => Point::Xdp,
            };
            let (record, rest) = record::Sighting::ref_from_prefix(bytes).ok()?;
            tracing::debug!("hook {}: reported packet {:x}", header.hook, record.packet.key);
            sighting(record, point, captured_after(rest))
        }
        hook::DROP => {
            let (record, rest) = record::Drop::read_from_prefix(bytes).ok()?;
            if sent.learn(&record.site, names) {
                return None;
            }
            let [words @ .., _] = record.control;
            let drop = Drop {
                notice: DropNotice::from_words(words),
                netns,
                reason: names.reason(record.reason),
                function: names.function(record.site.location),
                stack: names.stack(&record.site.stack),
                segment_size: u16::try_from(record.gso_size).ok().filter(|size| *size != 0),
            };
            sighting(&record.sighting, Point::Drop(Arc::new(drop)), captured_after(rest))
        }
        hook::CONNECT | hook::SENDMSG => call(record::Call::ref_from_bytes(bytes).ok()?),
        hook::OPENED => socket(|_| SocketStep::Opened),
        hook::ESTABLISHED => socket(|_| SocketStep::Established),
        hook::RETRANSMIT => socket(|event| SocketStep::Retransmitted {
            size: event.payload,
            mean_acked_size: (event.bytes_acked / u64::from(event.segments_acked.max(1))) as u32,
        }),
        _ => None,
    }
}

pub fn call(call: &record::Call) -> Option<Observation> {
    let record::Header { time, socket, netns, hook, .. } = call.header;
    Some(Observation::Call(Call {
        time: Time(time),
        syscall: if hook == hook::CONNECT { Syscall::Connect } else { Syscall::Sendmsg },
        netns: NetnsId(netns),
        socket: SocketId(socket),
        proto: Protocol::numbered(call.protocol.into())?,
        dst: SocketAddr::new(ip(call.dst), call.dst_port),
        pid: call.pid,
        command: String::from_utf8_lossy(call.command.split(|byte| *byte == 0).next()?).into(),
    }))
}

pub fn ip(address: wire::Address) -> IpAddr {
    Ipv6Addr::from(address).to_canonical()
}

fn socket_id(cookie: u64) -> Option<SocketId> {
    (cookie != 0).then_some(SocketId(cookie))
}

fn link(index: u32) -> Option<IfIndex> {
    (index != 0).then_some(IfIndex(index))
}

#[inline(always)]
pub fn tuple(tuple: &wire::Tuple) -> Option<Tuple> {
    Some(Tuple {
        proto: Protocol::numbered(tuple.protocol)?,
        src: SocketAddr::new(ip(tuple.src), tuple.src_port),
        dst: SocketAddr::new(ip(tuple.dst), tuple.dst_port),
    })
}

pub fn captured(start: &[u8], whole_len: u32) -> Captured {
    Captured { start: bytes::Bytes::copy_from_slice(start), whole_len }
}

/// The packet's bytes that follow a record, if it has them.
fn captured_after(rest: &[u8]) -> Option<Captured> {
    let (lengths, bytes) = record::Lengths::read_from_prefix(rest).ok()?;
    Some(captured(bytes.get(..lengths.captured as usize)?, lengths.whole))
}

#[inline(always)]
pub fn sighting(
    record: &record::Sighting,
    point: Point,
    bytes: Option<Captured>,
) -> Option<Observation> {
    let [dst, src]: [[u8; 6]; 2] = zerocopy::transmute!(record.macs);
    Some(Observation::Packet(Sighting {
        time: Time(record.header.time),
        point,
        link: link(record.header.ifindex),
        packet: packet(&record.packet, record.dns != 0)?,
        socket: socket_id(record.header.socket),
        arrived_by: link(record.arrived_by),
        mark: record.mark,
        bytes,
        frame: (record.macs != [0; 12]).then_some(Frame { src: Mac(src), dst: Mac(dst) }),
    }))
}

#[inline(always)]
fn packet(packet: &wire::Packet, is_dns: bool) -> Option<Packet> {
    let kind = match packet.kind {
        kind::SYN => Kind::Syn,
        kind::SYN_ACK => Kind::SynAck,
        kind::RST => Kind::Rst,
        kind::FIN => Kind::Fin,
        kind::SEGMENT => Kind::Segment,
        kind::DATAGRAM => Kind::Datagram(dns(packet.head).filter(|_| is_dns)),
        kind::ICMP_ERROR => {
            let [kind, code, _, _, info @ ..] = packet.head;
            Kind::Icmp(Icmp {
                sender: ip(packet.icmp_sender),
                kind,
                code,
                info: u32::from_be_bytes(info),
            })
        }
        _ => return None,
    };
    let wrapper = match packet.tunnel {
        tunnel::VXLAN => Some(TunnelKind::Vxlan),
        tunnel::GENEVE => Some(TunnelKind::Geneve),
        tunnel::IPIP => Some(TunnelKind::Ipip),
        _ => None,
    };
    let (src, dst) = (ip(packet.outer_src), ip(packet.outer_dst));
    let tunnel = wrapper.map(|kind| Tunnel {
        kind,
        src,
        dst,
        port: Some(packet.outer_port).filter(|port| *port != 0),
    });
    Some(Packet {
        tuple: tuple(&packet.tuple)?,
        key: PacketKey(packet.key),
        kind,
        len: packet.len,
        ttl: packet.ttl,
        tunnel,
        fragment: match packet.fragment {
            wire::fragment::FIRST => Some(Fragment::First),
            wire::fragment::LATER => Some(Fragment::Later),
            _ => None,
        },
    })
}

/// None for what is sent to port 53 and is not a standard query or its response.
fn dns(head: [u8; 8]) -> Option<Dns> {
    Message::read(head).map(|Message { id, is_response, code }| match is_response {
        true => Dns::Response { id, code: ResponseCode(code) },
        false => Dns::Query { id },
    })
}
