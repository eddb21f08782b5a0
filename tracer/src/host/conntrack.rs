//! Connection tracking entries.

use std::{
    collections::BTreeSet,
    io,
    net::SocketAddr,
    ops::ControlFlow,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

use netlink_packet_core::{DefaultNla, NLM_F_DUMP, Nla};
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

/// The most entries that are read in one go. A fuller table would delay the run more than its
/// entries help.
const MOST_READ: usize = 100_000;
/// Conntrack's states for a handshake that has had no answer, and for an open connection.
const TCP_SYN_SENT: u8 = 1;
const TCP_ESTABLISHED: u8 = 3;
/// The attributes for an entry's zone, and for a zone that applies to one direction only.
const CTA_ZONE: u16 = 18;
const CTA_TUPLE_ZONE: u16 = 3;
/// The table is read for new zones at most this often, and for at most a tenth of the time.
const REREAD_ZONES: Duration = Duration::from_secs(1);

/// The zones that had entries when the table was last read, and when it may be read again.
static ZONES: Mutex<(BTreeSet<u16>, Option<Instant>)> = Mutex::new((BTreeSet::new(), None));

/// Whether conntrack is loaded. A query would make the kernel load it on a node that does without
/// it.
fn is_loaded() -> bool {
    Path::new("/proc/sys/net/netfilter/nf_conntrack_count").exists()
}

fn request(family: NetfilterProtoFamily, attributes: Vec<ConntrackAttribute>) -> NetfilterMessage {
    NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), ConntrackMessage::Get(attributes))
}

/// Finds an entry in any zone. The kernel looks in one at a time.
pub fn entry(tuple: Tuple) -> io::Result<Option<Connection>> {
    if !is_loaded() {
        return Ok(None);
    } else if tuple.proto == Protocol::Icmp {
        return Err(io::Error::other("the entries of pings are not read"));
    }
    let netlink = Netlink::open(NETLINK_NETFILTER)?;
    if let Some(entry) = entry_in(&netlink, tuple, 0)? {
        return Ok(Some(entry));
    }
    zones()?.into_iter().find_map(|zone| entry_in(&netlink, tuple, zone).transpose()).transpose()
}

/// The zones in use, apart from the default one.
fn zones() -> io::Result<BTreeSet<u16>> {
    let (zones, next_reading) = &mut *ZONES.lock().expect("no holder of this lock panics");
    let began = Instant::now();
    if next_reading.is_none_or(|time| time <= began) {
        let mut found = BTreeSet::new();
        for_each_entry(|list| found.extend(zone(list)))?;
        (*zones, *next_reading) = (found, Some(began + REREAD_ZONES.max(10 * began.elapsed())));
    }
    Ok(zones.clone())
}

fn zone(list: &[ConntrackAttribute]) -> Option<u16> {
    let of_entry = list.iter().find_map(|attribute| match attribute {
        ConntrackAttribute::Other(other) if other.kind() == CTA_ZONE => Some(other),
        _ => None,
    });
    let original = attribute!(list, ConntrackAttribute::CtaTupleOrig(parts) => parts)?;
    let of_tuple = attribute!(original, conntrack::Tuple::Other(other) => other);
    let zone = of_entry.or(of_tuple.filter(|other| other.kind() == CTA_TUPLE_ZONE))?;
    let mut bytes = [0; 2];
    (zone.value_len() == bytes.len()).then(|| zone.emit_value(&mut bytes))?;
    Some(u16::from_be_bytes(bytes))
}

fn entry_in(netlink: &Netlink, tuple: Tuple, zone: u16) -> io::Result<Option<Connection>> {
    let Tuple { proto, src, dst } = tuple;
    let protocol = conntrack::Protocol::from(proto.number());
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
    // A kernel that was built without zones refuses the attribute.
    let zone = (zone != 0).then(|| DefaultNla::new(CTA_ZONE, zone.to_be_bytes().into()));
    let list = [key].into_iter().chain(zone.map(ConntrackAttribute::Other)).collect();
    match netlink.get(request(family, list)) {
        Ok(reply) => Ok(connection(attributes(&reply))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// The open connections and unanswered handshakes that `wanted` accepts.
pub fn open_connections(wanted: impl Fn(&Connection) -> bool) -> io::Result<Vec<Connection>> {
    let mut found = Vec::new();
    if is_loaded() {
        for_each_entry(|list| {
            let info = attribute!(list, ConntrackAttribute::CtaProtoInfo(info) => info);
            let tcp = info.and_then(|info| attribute!(info, ProtoInfo::TCP(tcp) => tcp));
            let state = tcp.and_then(|tcp| attribute!(tcp, ProtoInfoTCP::State(state) => *state));
            let is_open = matches!(state, None | Some(TCP_SYN_SENT | TCP_ESTABLISHED));
            found.extend(connection(list).filter(|connection| {
                is_open && connection.original.proto.is_followed_by_default() && wanted(connection)
            }));
        })?;
    }
    Ok(found)
}

fn for_each_entry(mut each: impl FnMut(&[ConntrackAttribute])) -> io::Result<()> {
    let (all, mut read) = (request(NetfilterProtoFamily::Unspec, Vec::new()), 0);
    Netlink::open(NETLINK_NETFILTER)?.exchange(all, NLM_F_DUMP, |reply| {
        each(attributes(&reply));
        read += 1;
        if read < MOST_READ { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })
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
            conntrack::Protocol::Sctp => Protocol::Sctp,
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
