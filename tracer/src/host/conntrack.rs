//! Connection tracking entries.

use std::{io, net::SocketAddr, ops::ControlFlow, path::Path};

use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
    conntrack::{
        self, ConntrackAttribute, ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple,
        Status,
    },
};
use netlink_sys::protocols::NETLINK_NETFILTER;
use tracer_core::model::{
    net::{Protocol, Tuple},
    query::Connection,
};

use super::netlink::{Netlink, attribute};

/// The most entries that are read at start. A fuller table would delay the run more than its
/// entries help.
const MOST_READ: usize = 100_000;
const TCP_ESTABLISHED: u8 = 3;

/// Whether conntrack is loaded. A query would make the kernel load it on a node that does without
/// it.
fn is_loaded() -> bool {
    Path::new("/proc/sys/net/netfilter/nf_conntrack_count").exists()
}

fn request(family: NetfilterProtoFamily, attributes: Vec<ConntrackAttribute>) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), ConntrackMessage::Get(attributes))
}

pub fn entry(tuple: Tuple) -> io::Result<Option<Connection>> {
    if !is_loaded() {
        return Ok(None);
    }
    let Tuple { proto, src, dst } = tuple;
    let protocol =
        if proto == Protocol::Tcp { conntrack::Protocol::Tcp } else { conntrack::Protocol::Udp };
    let key = ConntrackAttribute::CtaTupleOrig(vec![
        conntrack::Tuple::Ip(vec![
            IPTuple::SourceAddress(src.ip()),
            IPTuple::DestinationAddress(dst.ip()),
        ]),
        conntrack::Tuple::Proto(vec![
            ProtoTuple::Protocol(protocol),
            ProtoTuple::SourcePort(src.port()),
            ProtoTuple::DestinationPort(dst.port()),
        ]),
    ]);
    let family =
        if dst.is_ipv4() { NetfilterProtoFamily::IPv4 } else { NetfilterProtoFamily::IPv6 };
    match Netlink::open(NETLINK_NETFILTER)?.get(request(family, vec![key])) {
        Ok(reply) => Ok(connection(attributes(&reply))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// The open connections that `wanted` accepts.
pub fn open_connections(wanted: impl Fn(&Connection) -> bool) -> io::Result<Vec<Connection>> {
    let (mut found, mut read) = (Vec::new(), 0);
    if is_loaded() {
        let all = request(NetfilterProtoFamily::Unspec, Vec::new());
        Netlink::open(NETLINK_NETFILTER)?.exchange(all, NLM_F_DUMP, |reply| {
            let list = attributes(&reply);
            let info = attribute!(list, ConntrackAttribute::CtaProtoInfo(info) => info);
            let tcp = info.and_then(|info| attribute!(info, ProtoInfo::TCP(tcp) => tcp));
            let open = tcp.is_none_or(|tcp| tcp.contains(&ProtoInfoTCP::State(TCP_ESTABLISHED)));
            found.extend(connection(list).filter(|connection| open && wanted(connection)));
            read += 1;
            if read < MOST_READ { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
    }
    Ok(found)
}

fn attributes(message: &NetfilterMessage) -> &[ConntrackAttribute] {
    match &message.inner {
        NetfilterMessageInner::Conntrack(ConntrackMessage::New(list)) => list,
        _ => &[],
    }
}

fn connection(list: &[ConntrackAttribute]) -> Option<Connection> {
    Some(Connection {
        original: tuple(attribute!(list, ConntrackAttribute::CtaTupleOrig(parts) => parts)?)?,
        reply: tuple(attribute!(list, ConntrackAttribute::CtaTupleReply(parts) => parts)?)?,
        replied: attribute!(list, ConntrackAttribute::CtaStatus(status) => status.contains(Status::SeenReply))?,
    })
}

fn tuple(parts: &[conntrack::Tuple]) -> Option<Tuple> {
    let ips = attribute!(parts, conntrack::Tuple::Ip(ips) => ips)?;
    let ports = attribute!(parts, conntrack::Tuple::Proto(ports) => ports)?;
    Some(Tuple {
        proto: match attribute!(ports, ProtoTuple::Protocol(protocol) => protocol)? {
            conntrack::Protocol::Tcp => Protocol::Tcp,
            conntrack::Protocol::Udp => Protocol::Udp,
            _ => return None,
        },
        src: SocketAddr::new(
            attribute!(ips, IPTuple::SourceAddress(ip) => *ip)?,
            attribute!(ports, ProtoTuple::SourcePort(port) => *port)?,
        ),
        dst: SocketAddr::new(
            attribute!(ips, IPTuple::DestinationAddress(ip) => *ip)?,
            attribute!(ports, ProtoTuple::DestinationPort(port) => *port)?,
        ),
    })
}
