//! Routes, policy rules and neighbours.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState},
    route::{RouteAddress, RouteAttribute, RouteFlags, RouteMessage, RouteType, RouteVia},
    rule::{RuleAction, RuleAttribute, RuleFlags, RuleMessage},
};
use nix::errno::Errno;
use tracer_core::model::{
    host::{Route, RouteKind, RoutingRule, table_name},
    net::{Family, IfIndex, Mac},
    query::{Neighbor, NeighborOf, RouteError, RouteTo, TunnelPeer},
};

use super::{
    links::mac,
    netlink::{Netlink, attribute},
};

const LOCAL_TABLE: u32 = 255;

fn address_family(ip: IpAddr) -> AddressFamily {
    if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn unspecified(family: AddressFamily) -> Option<IpAddr> {
    match family {
        AddressFamily::Inet => Some(Ipv4Addr::UNSPECIFIED.into()),
        AddressFamily::Inet6 => Some(Ipv6Addr::UNSPECIFIED.into()),
        _ => None,
    }
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some((*ip).into()),
        RouteAddress::Inet6(ip) => Some((*ip).into()),
        _ => None,
    }
}

fn gateway(list: &[RouteAttribute]) -> Option<IpAddr> {
    list.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip_of(address),
        RouteAttribute::Via(RouteVia::Inet(ip)) => Some((*ip).into()),
        RouteAttribute::Via(RouteVia::Inet6(ip)) => Some((*ip).into()),
        _ => None,
    })
}

/// One route for each next hop.
fn next_hops(message: Message) -> Option<Vec<Route>> {
    let Message::NewRoute(RouteMessage { header, attributes: list, .. }) = message else {
        return None;
    };
    let dst = attribute!(list, RouteAttribute::Destination(address) => ip_of(address)).flatten();
    let route = Route {
        table: attribute!(list, RouteAttribute::Table(table) => *table)
            .unwrap_or(header.table.into()),
        to: IpNet::new(
            dst.or(unspecified(header.address_family))?,
            header.destination_prefix_length,
        )
        .ok()?,
        kind: match header.kind {
            RouteType::Unicast => RouteKind::Unicast,
            RouteType::Local => RouteKind::Local,
            RouteType::BlackHole => RouteKind::Blackhole,
            RouteType::Unreachable => RouteKind::Unreachable,
            RouteType::Prohibit => RouteKind::Prohibit,
            _ => RouteKind::Other,
        },
        link: attribute!(list, RouteAttribute::Oif(index) => IfIndex(*index)),
        via: gateway(&list),
        metric: attribute!(list, RouteAttribute::Priority(metric) => *metric).unwrap_or_default(),
    };
    let by_hop = |hop: &netlink_packet_route::route::RouteNextHop| Route {
        link: Some(IfIndex(hop.interface_index)),
        via: gateway(&hop.attributes),
        ..route.clone()
    };
    let several =
        attribute!(list, RouteAttribute::MultiPath(hops) => hops.iter().map(by_hop).collect());
    Some(several.unwrap_or_else(|| vec![route]))
}

/// A route's next hops. It has none if it only mirrors an address, or is a cached exception.
pub fn kept(message: RouteMessage) -> Vec<Route> {
    let is_cached = message.header.flags.contains(RouteFlags::Cloned);
    let link_local =
        |route: &Route| matches!(route.to.addr(), IpAddr::V6(ip) if ip.is_unicast_link_local());
    let mut hops = next_hops(Message::NewRoute(message)).unwrap_or_default();
    hops.retain(|route| !is_cached && route.table != LOCAL_TABLE && !link_local(route));
    hops
}

/// Every route that is [`kept`].
pub fn routes(netlink: &Netlink) -> io::Result<Vec<Route>> {
    let mut all = Vec::new();
    netlink.dump(Message::GetRoute(RouteMessage::default()), |reply| {
        let Message::NewRoute(route) = reply else { return None };
        all.extend(kept(route));
        None::<()>
    })?;
    Ok(all)
}

pub fn rules(netlink: &Netlink) -> io::Result<Vec<RoutingRule>> {
    netlink.dump(Message::GetRule(RuleMessage::default()), |reply| {
        let Message::NewRule(RuleMessage { header, attributes: list, .. }) = reply else {
            return None;
        };
        let net = |ip: Option<IpAddr>, len: u8| IpNet::new(ip?, len).ok();
        let from = net(attribute!(list, RuleAttribute::Source(ip) => *ip), header.src_len);
        let to = net(attribute!(list, RuleAttribute::Destination(ip) => *ip), header.dst_len);
        let priority =
            attribute!(list, RuleAttribute::Priority(priority) => *priority).unwrap_or_default();
        let table =
            attribute!(list, RuleAttribute::Table(table) => *table).unwrap_or(header.table.into());
        let table = (header.action == RuleAction::ToTable).then_some(table);
        let inverted = header.flags.contains(RuleFlags::Invert);
        let mask = attribute!(list, RuleAttribute::FwMask(mask) => *mask);
        let mark = attribute!(list, RuleAttribute::FwMark(mark) => *mark).or(mask.and(Some(0)));
        let mark = mark.map(|mark| (mark, mask.unwrap_or(u32::MAX)));
        let words = [
            Some(format!("{priority}:")),
            inverted.then(|| "not".into()),
            Some(format!("from {}", from.map_or("all".into(), |net| net.to_string()))),
            to.map(|net| format!("to {net}")),
            mark.map(|(mark, mask)| match mask {
                u32::MAX => format!("fwmark {mark:#x}"),
                _ => format!("fwmark {mark:#x}/{mask:#x}"),
            }),
            attribute!(list, RuleAttribute::Iifname(name) => format!("iif {name}")),
            Some(table.map_or(format!("{:?}", header.action).to_lowercase(), |t| {
                format!("lookup {}", table_name(t))
            })),
        ];
        Some(RoutingRule {
            family: Family::of(unspecified(header.family)?),
            priority,
            from: from.filter(|_| !inverted),
            to: to.filter(|_| !inverted),
            table,
            rejects: matches!(
                header.action,
                RuleAction::Blackhole | RuleAction::Unreachable | RuleAction::Prohibit
            ),
            text: itertools::join(words.into_iter().flatten(), " "),
            mark: mark.filter(|_| !inverted),
        })
    })
}

/// Asks the kernel for a packet's route, so that policy rules and marks count as they did for the
/// packet.
pub fn look_up(netlink: &Netlink, question: &RouteTo) -> io::Result<Result<Route, RouteError>> {
    let full_length = IpNet::from(question.dst).prefix_len();
    let mut request = RouteMessage::default();
    request.header.address_family = address_family(question.dst);
    request.header.destination_prefix_length = full_length;
    request.attributes =
        vec![RouteAttribute::Destination(question.dst.into()), RouteAttribute::Mark(question.mark)];
    if let Some(src) = question.forwarded.map(|(src, _)| src).or(question.source) {
        request.header.source_prefix_length = full_length;
        request.attributes.push(RouteAttribute::Source(src.into()));
    }
    request.attributes.extend(question.forwarded.map(|(_, link)| RouteAttribute::Iif(link.0)));
    let mut ask = |flags: RouteFlags| {
        request.header.flags = flags;
        let routes = next_hops(netlink.get(Message::GetRoute(request.clone()))?);
        routes
            .and_then(|mut routes| routes.pop())
            .ok_or_else(|| io::Error::other("no route in the reply"))
    };
    // One reply has the next hop that was chosen, the other the route that it was chosen from.
    let found = ask(RouteFlags::LookupTable).map(|chosen| {
        match ask(RouteFlags::LookupTable | RouteFlags::FibMatch) {
            Ok(entry) => Route { link: chosen.link, via: chosen.via, ..entry },
            Err(_) => chosen,
        }
    });
    match found {
        Ok(route) => Ok(Ok(route)),
        Err(error) => match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::ENETUNREACH | Errno::EHOSTUNREACH) => Ok(Err(RouteError::Unreachable)),
            Some(Errno::EACCES) => Ok(Err(RouteError::Prohibited)),
            Some(Errno::EINVAL | Errno::EXDEV) => Ok(Err(RouteError::Invalid)),
            _ => Err(error),
        },
    }
}

pub fn neighbor(netlink: &Netlink, question: &NeighborOf) -> io::Result<Option<Neighbor>> {
    let mut request = NeighbourMessage::default();
    request.header.family = address_family(question.address);
    request.header.ifindex = question.link.0;
    request.attributes.push(NeighbourAttribute::Destination(question.address.into()));
    match netlink.get(Message::GetNeighbour(request)) {
        Ok(Message::NewNeighbour(NeighbourMessage { header, attributes, .. })) => {
            let resolved =
                !matches!(header.state, NeighbourState::Incomplete | NeighbourState::Failed);
            let known =
                attribute!(attributes, NeighbourAttribute::LinkLayerAddress(bytes) => mac(bytes))
                    .flatten();
            // A link without MACs needs no resolution, and its entries hold none.
            let mac = resolved.then(|| known.unwrap_or_default());
            Ok(Some(Neighbor { state: header.state.to_string().to_uppercase(), mac }))
        }
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(None),
    }
}

/// The peer in a VXLAN device's FDB entry for a MAC, or else in its default entry.
pub fn tunnel_peer(netlink: &Netlink, question: &TunnelPeer) -> io::Result<Option<IpAddr>> {
    let mut request = NeighbourMessage::default();
    request.header.family = AddressFamily::Bridge;
    let entries = netlink.dump(Message::GetNeighbour(request), |reply| {
        let Message::NewNeighbour(NeighbourMessage { header, attributes, .. }) = reply else {
            return None;
        };
        let mac = attribute!(attributes, NeighbourAttribute::LinkLayerAddress(bytes) => mac(bytes))??;
        let bytes = attribute!(attributes, NeighbourAttribute::Destination(NeighbourAddress::Other(bytes)) => &bytes[..])?;
        let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
        let peer = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?;
        (header.ifindex == question.link.0).then_some((mac, peer))
    })?;
    let entry_for = |wanted: Mac| entries.iter().find(|(mac, _)| *mac == wanted);
    Ok(entry_for(question.mac).or(entry_for(Mac::default())).map(|(_, peer)| *peer))
}
