//! Interfaces and their addresses.

use std::{io, net::IpAddr};

use ipnet::IpNet;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage, AddressScope},
    link::{
        InfoBridgePort, InfoData, InfoPortData, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo,
        LinkLayerType, LinkMessage, LinkXdp,
    },
};
use tracer_core::model::{
    host::{Address, Link, Role},
    net::{IfIndex, Mac},
    query::{LinkCounts, PodLink},
};

use super::netlink::{Netlink, attribute};

/// How a namespace refers to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nsid(pub i32);

/// A link before its role is known.
pub struct RawLink {
    pub link: Link,
    /// For one end of a pair, the other end's namespace and its index there.
    pub peer: Option<(Nsid, IfIndex)>,
    /// The interface of this namespace that it sends through, as a VLAN does.
    pub parent: Option<IfIndex>,
}

fn messages(netlink: &Netlink) -> io::Result<Vec<LinkMessage>> {
    netlink.dump(Message::GetLink(LinkMessage::default()), |reply| match reply {
        Message::NewLink(link) => Some(link),
        _ => None,
    })
}

fn attributes(index: IfIndex) -> io::Result<Vec<LinkAttribute>> {
    let mut request = LinkMessage::default();
    request.header.index = index.0;
    match Netlink::route()?.get(Message::GetLink(request))? {
        Message::NewLink(link) => Ok(link.attributes),
        _ => Ok(Vec::new()),
    }
}

fn info(message: &LinkMessage) -> &[LinkInfo] {
    attribute!(message.attributes, LinkAttribute::LinkInfo(info) => &info[..]).unwrap_or_default()
}

pub fn links(netlink: &Netlink) -> io::Result<Vec<RawLink>> {
    Ok(messages(netlink)?.iter().map(raw_link).collect())
}

fn raw_link(message: &LinkMessage) -> RawLink {
    let (list, flags) = (&message.attributes, message.header.flags);
    let ethernet =
        matches!(message.header.link_layer_type, LinkLayerType::Ether | LinkLayerType::Loopback);
    let port =
        attribute!(info(message), LinkInfo::PortData(InfoPortData::BridgePort(port)) => port);
    let kind = attribute!(info(message), LinkInfo::Kind(kind) => kind.to_string());
    let link = Link {
        index: IfIndex(message.header.index),
        name: attribute!(list, LinkAttribute::IfName(name) => name.clone()).unwrap_or_default(),
        kind: kind.or_else(|| flags.contains(LinkFlags::Loopback).then(|| "loopback".into())),
        role: Role::Internal,
        up: flags.contains(LinkFlags::Up),
        carrier: flags.contains(LinkFlags::LowerUp),
        mtu: attribute!(list, LinkAttribute::Mtu(mtu) => *mtu).unwrap_or_default(),
        mac: attribute!(list, LinkAttribute::Address(bytes) => mac(bytes))
            .flatten()
            .filter(|_| ethernet),
        master: attribute!(list, LinkAttribute::Controller(index) => IfIndex(*index)),
        hairpin: port.and_then(|port| attribute!(port, InfoBridgePort::HairpinMode(on) => *on)),
    };
    let nsid = attribute!(list, LinkAttribute::LinkNetNsId(nsid) => Nsid(*nsid));
    let linked = attribute!(list, LinkAttribute::Link(index) => IfIndex(*index));
    RawLink { link, peer: nsid.zip(linked), parent: linked.filter(|_| nsid.is_none()) }
}

pub fn mac(bytes: &[u8]) -> Option<Mac> {
    bytes.try_into().ok().map(Mac)
}

/// IPv6 link-local addresses come and go with every interface, and no Service uses them.
pub fn addresses(netlink: &Netlink, with_link_local: bool) -> io::Result<Vec<Address>> {
    netlink.dump(Message::GetAddress(AddressMessage::default()), |reply| {
        let Message::NewAddress(message) = reply else { return None };
        let local = attribute!(message.attributes, AddressAttribute::Local(ip) => *ip);
        let ip: IpAddr =
            local.or(attribute!(message.attributes, AddressAttribute::Address(ip) => *ip))?;
        let link_local = ip.is_ipv6() && message.header.scope == AddressScope::Link;
        let net = IpNet::new(ip, message.header.prefix_len).ok()?;
        (!ip.is_loopback() && (with_link_local || !link_local))
            .then_some(Address { net, link: IfIndex(message.header.index) })
    })
}

/// The interfaces of a pod's namespace, each with its addresses.
pub fn pod_links(netlink: &Netlink) -> io::Result<Vec<PodLink>> {
    let all = addresses(netlink, false)?;
    let describe = |RawLink { link: Link { index, name, kind, .. }, .. }| {
        let own = all.iter().filter(|address| address.link == index);
        PodLink { index, name, kind, addresses: own.map(|address| address.net.addr()).collect() }
    };
    Ok(links(netlink)?.into_iter().map(describe).collect())
}

/// The UDP ports of the node's VXLAN devices.
pub fn vxlan_ports() -> io::Result<Vec<u16>> {
    let port = |message: &LinkMessage| {
        let vxlan = attribute!(info(message), LinkInfo::Data(InfoData::Vxlan(vxlan)) => vxlan)?;
        attribute!(vxlan, InfoVxlan::Port(port) => *port)
    };
    Ok(messages(&Netlink::route()?)?.iter().filter_map(port).collect())
}

pub fn received_packets(index: IfIndex) -> io::Result<u64> {
    Ok(attribute!(attributes(index)?, LinkAttribute::Stats64(stats) => stats.rx_packets)
        .unwrap_or_default())
}

pub fn counts(index: IfIndex) -> io::Result<LinkCounts> {
    let counts = attribute!(attributes(index)?, LinkAttribute::Stats64(stats) => LinkCounts {
        sent: stats.tx_packets,
        send_errors: stats.tx_errors,
        send_drops: stats.tx_dropped,
        receive_errors: stats.rx_errors,
        receive_drops: stats.rx_dropped + stats.rx_missed_errors,
    });
    Ok(counts.unwrap_or_default())
}

pub fn xdp_program(index: IfIndex) -> io::Result<Option<u32>> {
    let list = attributes(index)?;
    let xdp = attribute!(list, LinkAttribute::Xdp(xdp) => xdp);
    Ok(xdp.and_then(|xdp| attribute!(xdp, LinkXdp::ProgId(id) | LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) => *id)))
}
