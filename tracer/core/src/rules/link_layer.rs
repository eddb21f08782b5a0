//! Frames that find no neighbour, carry the wrong MAC, or may not go back out of their port.

use std::net::IpAddr;

use super::{
    Case, RuleResult,
    case::{Loss, OrSkip, require},
};
use crate::{
    facts::{
        Diagnosis,
        link_layer::{
            FrameSender, HairpinBlocked, MisaddressedFrame, NeighborSilent, NeighborTableFull,
            NeighborUnknown, NextHop, Receiver, WrongMac,
        },
    },
    flows::{DropKind, Failure, Path, got_no_neighbor_entry},
    model::{
        cause::Scope,
        host::Role,
        query::{NeighborOf, Setting},
    },
};

pub fn hairpin_blocked(case: &Case<'_>) -> RuleResult {
    let (flow, host) = (case.flow, &case.world.host);
    let request = case.request.filter(|request| request.entry().is_none()).or_skip()?;
    let port = flow.client.link().and_then(|link| host.links.get(&link)).or_skip()?;
    require(flow.destination().ip() == flow.asked.src.ip() && port.hairpin == Some(false))?;
    require(
        case.loss().is_none_or(|loss| loss.kind == DropKind::Other) && request.exit().is_none(),
    )?;
    let (port, bridge) = (port.name.clone(), host.link_name(host.routing_link(port)));
    Ok(Diagnosis::of(HairpinBlocked { flow: case.facts(), port, bridge }))
}

pub fn wrong_mac(case: &Case<'_>) -> RuleResult {
    let path = case.furthest().or_skip()?;
    let frame = refused_frame(case, path).or_else(|| lost_on_bridge(case, path)).or_skip()?;
    require(frame.sent_to != frame.receiver_mac)?;
    let first = path.first();
    let pod = first
        .index()
        .and_then(|link| case.world.host.pods.get(&link))
        .filter(|_| first.seen.frame.is_some_and(|seen| seen.dst == frame.sent_to));
    let sender = match (pod, first.seen.packet.tunnel, &frame.receiver) {
        (Some(pod), ..) => FrameSender::Pod(case.place(pod.netns)),
        (None, Some(tunnel), _) => {
            FrameSender::Peer(case.node_of(tunnel.src).map_or(tunnel.src.to_string(), Into::into))
        }
        (None, None, Receiver::Pod(_)) => FrameSender::Node,
        (None, None, Receiver::Link(_)) => FrameSender::Outside,
    };
    let drop = case.loss().map(|loss| case.drop_site(loss));
    Ok(Diagnosis::of(WrongMac { flow: case.facts(), frame, drop, sender }))
}

/// A frame that a pod or an interface dropped as another host's.
fn refused_frame(case: &Case<'_>, path: &Path) -> Option<MisaddressedFrame> {
    let loss = case.loss().filter(|loss| loss.kind == DropKind::OtherHost)?;
    let sent_to = path.hops().next_back().unwrap_or(loss.hop).seen.frame?.dst;
    let dst = loss.hop.tuple().dst.ip();
    let (receiver, receiver_mac) = match (case.world.host.pod_in(loss.netns), &loss.hop.link) {
        // A pod that was not yet known when it got a flooded copy.
        (Some(pod), _) if !pod.has_guest && !pod.addresses.contains(&dst) => return None,
        (Some(pod), _) => (Receiver::Pod(case.place(loss.netns)), pod.mac?),
        (None, Some(link)) => (Receiver::Link(link.name.clone()), link.mac?),
        (None, None) => return None,
    };
    Some(MisaddressedFrame { sent_to, receiver, receiver_mac })
}

/// Finds a pod's frame for its gateway that the bridge only floods, because no interface has its
/// destination MAC.
fn lost_on_bridge(case: &Case<'_>, path: &Path) -> Option<MisaddressedFrame> {
    let (host, first) = (&case.world.host, path.first());
    let port =
        first.link.as_ref().filter(|link| link.role == Role::Pod && link.hairpin.is_some())?;
    let bridge = host.links.get(&port.master?)?;
    let sent = first.seen.frame?.dst;
    let stayed = path.hops().all(|hop| hop.role() == Some(Role::Pod) && !hop.enters_pod);
    let by_bridge = case.loss().is_none_or(|loss| loss.kind == DropKind::Other);
    let known = host.pods.values().any(|pod| pod.mac == Some(sent))
        || host.links.values().any(|l| l.mac == Some(sent));
    // A switch whose ports are not a Linux bridge's has routers with MACs of their own.
    (stayed && by_bridge && !known && host.knows_every_pod()).then_some(MisaddressedFrame {
        sent_to: sent,
        receiver: Receiver::Link(bridge.name.clone()),
        receiver_mac: bridge.mac?,
    })
}

pub fn neighbor_failed(case: &Case<'_>) -> RuleResult {
    silent_neighbor(case, None)
}

/// Explains a packet that was last seen entering a tunnel device. Its outer packet, which goes to the
/// destination's node, passes no hook while it waits for a neighbour.
pub fn neighbor_failed_behind_tunnel(case: &Case<'_>) -> RuleResult {
    let exit = case.furthest().and_then(Path::exit);
    let exit = exit.filter(|hop| hop.role() == Some(Role::Tunnel)).or_skip()?;
    silent_neighbor(case, Some(case.address_of_node_with(exit.tuple().dst.ip()).or_skip()?))
}

/// `unseen_outer` is the destination of an outer packet that no hook has seen.
fn silent_neighbor(case: &Case<'_>, unseen_outer: Option<IpAddr>) -> RuleResult {
    let path = case.furthest().or_skip()?;
    let loss = case.loss();
    // Without a drop, the packet may still be waiting in the neighbour's queue.
    let gave_up = loss.is_some_and(|loss| loss.kind == DropKind::Neighbor);
    let waits = loss.is_none()
        && !path.is_settled()
        && case.is_in_handshake()
        && case.failure != Failure::Lookup;
    require(gave_up || waits)?;
    let last = loss.map_or(path.last(), |loss| loss.hop);
    let netns = last.dropped_in().unwrap_or(case.node_netns());
    let (dst, route) = match last.seen.packet.tunnel.map(|tunnel| tunnel.dst).or(unseen_outer) {
        Some(outer) => (outer, case.route_from(netns, outer)?),
        None => (last.tuple().dst.ip(), case.route_of(path)?),
    };
    let route = route.and_then(|route| route.as_ref().ok());
    let address = route.and_then(|route| route.via).unwrap_or(dst);
    let link = route.and_then(|route| route.link).or(last.seen.link).or_skip()?;
    let answer = case.ask(NeighborOf { netns, link, address })?;
    let entry = answer.and_then(Option::as_ref);
    let is_unresolved = entry.is_some_and(|entry| entry.mac.is_none());
    require(gave_up || is_unresolved)?;

    // A packet waits for seconds, so the route that is found now may not be the one that it took.
    let waited_on = last.seen.link.unwrap_or(link);
    let is_in_doubt = waited_on != link || (answer.is_some() && !is_unresolved);

    let place = case.place(netns);
    let name = |link| place.is_node().then(|| case.world.host.link_name(link));
    let (link, waited_on) = (name(link), name(waited_on));
    let route = route.filter(|_| place.is_node()).map(|route| case.named_route(route));
    let next_hop = NextHop { address, place, link };
    match loss {
        Some(loss) if got_no_neighbor_entry(loss.drop) => table_is_full(case, loss, next_hop),
        Some(loss) if is_in_doubt => Ok(Diagnosis::of(NeighborUnknown {
            place: next_hop.place,
            link: waited_on,
            destination: dst,
            drop: case.drop_site(loss),
            entry: entry.map(|entry| (address, entry.clone())),
            route,
        })
        .certain(false)),
        _ => {
            let peer = case.world.cluster.nodes().find(|node| node.addresses.contains(&address));
            let peer = peer.map(|node| node.name.clone());
            // Every node that probes a peer that is down would otherwise call itself degraded.
            let is_probed = peer.is_some() && peer.as_deref() == case.flow.probed_peer.as_deref();
            let scope = if is_probed { Scope::Network } else { Scope::Node };
            Ok(Diagnosis::of(NeighborSilent {
                next_hop,
                peer,
                destination: dst,
                drop: loss.map(|loss| case.drop_site(loss)),
                entry: entry.cloned(),
                route,
            })
            .scope(scope))
        }
    }
}

/// Describes a full neighbour table. The node and all its pods share one for each family.
fn table_is_full(case: &Case<'_>, loss: Loss<'_>, next_hop: NextHop) -> RuleResult {
    let setting = if next_hop.address.is_ipv4() {
        "net.ipv4.neigh.default.gc_thresh3"
    } else {
        "net.ipv6.neigh.default.gc_thresh3"
    };
    let limit = case.ask(Setting { path: setting.replace('.', "/") })?.copied();
    let (flow, drop) = (case.facts(), case.drop_site(loss));
    Ok(Diagnosis::of(NeighborTableFull { flow, next_hop, drop, setting, limit }))
}
