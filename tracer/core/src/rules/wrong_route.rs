//! A packet that left by a route which does not lead to its pod's node, or by the wrong uplink.
//!
//! Pod traffic on the default route is right where the underlay routes pods. So a route is wrong
//! only against something: the node's other routes, its tunnel, or a route that it had before.

use std::{net::IpAddr, sync::Arc};

use ipnet::IpNet;

use super::{
    Case, RuleResult,
    case::{OrSkip, require},
    isolation::node_isolated,
};
use crate::{
    datapath::is_cnis_own_link,
    facts::{
        Diagnosis,
        silence::Departure,
        wrong_route::{PeerRoute, WhyWrong, WrongRoute},
    },
    flows::{Failure, Hop, Path},
    model::{
        cluster::Node,
        host::{Address, Link, MAIN_TABLE, Role, Route, RoutingRule},
        net::Family,
        packet::Kind,
        query::RouteTo,
    },
    world::Exit,
};

pub fn wrong_route(case: &Case<'_>) -> RuleResult {
    require(case.is_in_handshake() && case.failure != Failure::Lookup)?;
    // A reset came from the backend, so the packet did find it.
    require(case.reply.is_none_or(|reply| reply.kind() != Kind::Rst))?;
    let path = case.furthest().or_skip()?;
    let exit = path.exit().or_skip()?;
    let (host, dst) = (&case.world.host, exit.tuple().dst.ip());
    let route = case.route_of(path)?.and_then(|route| route.as_ref().ok()).or_skip()?;
    // A program or a switch that sent it another way did not ask the routing table.
    require(path.hops().any(|hop| hop.is_egress() && hop.index() == route.link))?;
    let why = match host.pod_with(dst) {
        Some(pod) => WhyWrong::LocalPod(host.link_name(pod.link)),
        None => (wrong_uplink(case, path, route)?)
            .or_else(|| {
                let src = path.first().tuple().src.ip();
                let is_judged =
                    !hands_over(case, route, exit) && !is_own_uplink(case, route, src, dst);
                is_judged.then(|| {
                    diverted(case, route, dst).or_else(|| misses_owner(case, route, dst))
                })?
            })
            .or_else(|| tunnels_elsewhere(case, exit))
            .or_skip()?,
    };
    // An underlay may route pods itself, although the node has a tunnel. A peer may be a gateway.
    let certain = !matches!(why, WhyWrong::PastTunnel(_) | WhyWrong::TunnelsToOtherNode(_));
    let (src, mark) = (path.first().tuple().src.ip(), exit.seen.mark);
    let by_mark = matches!(why, WhyWrong::PastSourceRule { .. });
    let rules = host
        .rules
        .iter()
        .filter(|rule| rule.table == Some(route.table) && rule.may_match(src, dst))
        .filter(|rule| if by_mark { rule.is_for_mark(mark) } else { rule.allows_mark(mark) });
    let others = peer_routes(case, dst)
        .map(|(node, route)| PeerRoute { node: node.name.clone(), route: case.named_route(route) });
    let facts = WrongRoute {
        flow: case.facts(),
        departure: Departure::by(exit),
        owner: case.node_of(dst).map(Into::into),
        taken: case.named_route(route),
        why,
        rules: rules.filter(|_| by_mark || route.table != MAIN_TABLE).cloned().collect(),
        other_peers: others.collect(),
    };
    Ok(Diagnosis::of(facts).certain(certain))
}

/// Whether a route only hands the packet to a CNI's program or switch, which then chooses its way.
fn hands_over(case: &Case<'_>, route: &Route, exit: &Hop) -> bool {
    let host = &case.world.host;
    let uplink = exit.link.as_ref().map(|link| host.routing_link(link));
    let link = route.link.and_then(|link| host.links.get(&link));
    link.is_some_and(|link| link.role == Role::Internal && Some(link.index) != uplink)
}

/// Whether a rule for the packet's source gave it an uplink of its own, on a network that routes pods.
/// A cloud's network takes a pod's address only from the interface that it belongs to.
fn is_own_uplink(case: &Case<'_>, route: &Route, src: IpAddr, dst: IpAddr) -> bool {
    let host = &case.world.host;
    let is_uplink = |route: &Route| {
        route.link.and_then(|link| host.links.get(&link)).is_some_and(|it| it.role == Role::Outward)
    };
    let by_source = host.rules.iter().any(|rule| {
        rule.table == Some(route.table) && rule.is_by_source() && rule.may_match(src, dst)
    });
    let network_routes_pods = host
        .routes
        .best_in(MAIN_TABLE, dst)
        .is_none_or(|main| is_uplink(main) && (main.is_default() || is_connected(case, main)));
    by_source && is_uplink(route) && network_routes_pods
}

/// Whether a route is that of a subnet which the node itself is on.
fn is_connected(case: &Case<'_>, route: &Route) -> bool {
    let host = &case.world.host;
    let is_on_it = |own: &Address| Some(own.link) == route.link && own.net.trunc() == route.to;
    let link = route.link.and_then(|link| host.links.get(&link));
    route.via.is_none()
        && link.is_some_and(|link| link.role != Role::Tunnel)
        && host.addresses.iter().any(is_on_it)
}

/// Finds the rule for a packet's source that would have sent it out of another interface, had it
/// had no mark. Gives that rule's route too.
pub fn bypassed_source_rule<'a>(
    case: &Case<'a>,
    path: &Path,
    taken: &Route,
) -> RuleResult<Option<(&'a RoutingRule, &'a Route)>> {
    let (host, question) = (&case.world.host, case.route_question(path));
    let (src, dst) = (path.first().tuple().src.ip(), question.dst);
    if question.mark == 0 || !host.routes_by_source(src, dst) {
        return Ok(None);
    }
    let unmarked = case.ask(RouteTo { mark: 0, ..question })?.and_then(|route| route.as_ref().ok());
    Ok(unmarked.filter(|route| route.link != taken.link).and_then(|route| {
        let mut rules =
            host.rules.iter().filter(|rule| rule.is_by_source() && rule.may_match(src, dst));
        Some((rules.find(|rule| rule.table == Some(route.table))?, route))
    }))
}

/// Finds a mark that took a packet past the rule for its source. A CNI does that on purpose, for
/// the packets that it gives the other uplink's address.
fn wrong_uplink(case: &Case<'_>, path: &Path, taken: &Route) -> RuleResult<Option<WhyWrong>> {
    let (flow, world) = (case.flow, case.world);
    let (Some((rule, route)), Some(exit)) = (bypassed_source_rule(case, path, taken)?, path.exit())
    else {
        return Ok(None);
    };
    let uplink = route.link.map(|link| world.host.link_name(link)).unwrap_or_default();
    let is_masqueraded = (world.host.addresses.iter())
        .any(|own| Some(own.link) == taken.link && own.net.addr() == exit.tuple().src.ip());
    let served = world.history.served.get(&(flow.proto(), flow.asked.dst));
    let works_unmarked =
        served.is_some_and(|other| other.hops.iter().any(|hop| hop.interface == uplink));
    let has_worked =
        Exit::of(flow, exit).is_some_and(|way| world.history.working_exits.contains(&way));
    let (mark, rule, route) = (exit.seen.mark, rule.clone(), case.named_route(route));
    Ok((works_unmarked || !(is_masqueraded || has_worked)).then_some(WhyWrong::PastSourceRule {
        mark,
        rule,
        route,
        uplink,
    }))
}

/// Finds a tunnel whose far end is another node than the destination's. That is beside the point
/// while no peer answers at all.
fn tunnels_elsewhere(case: &Case<'_>, exit: &Hop) -> Option<WhyWrong> {
    let (far_end, owner) = (exit.seen.packet.tunnel?.dst, case.node_of(exit.tuple().dst.ip())?);
    let other = case.world.cluster.nodes().find(|node| node.addresses.contains(&far_end))?;
    let has_worked = case.world.history.tunnel_leads_to.contains(&(far_end, owner.into()));
    (other.name != owner && !has_worked && node_isolated(case).is_err())
        .then(|| WhyWrong::TunnelsToOtherNode(other.name.clone()))
}

/// A policy rule took the packet past a more exact route in the main table.
fn diverted(case: &Case<'_>, route: &Route, dst: IpAddr) -> Option<WhyWrong> {
    let host = &case.world.host;
    let main = host.routes.best_in(MAIN_TABLE, dst).filter(|main| main.to.prefix_len() > 0)?;
    let differs = route.table != MAIN_TABLE && (main.link, main.via) != (route.link, route.via);
    let to_own_node = case
        .node_of(dst)
        .and_then(|name| case.world.cluster.node(name))
        .is_some_and(|node| leads_to(case, route, node, dst));
    // A CNI that encrypts leaves the main table as it is, and routes each peer's pods in its own.
    let is_encrypted = route.to.prefix_len() >= main.to.prefix_len()
        && route.link.and_then(|link| host.links.get(&link)).is_some_and(|link| {
            link.kind.as_deref() == Some("wireguard") || is_cnis_own_link(link)
        });
    let in_cluster = case.node_of(dst).is_some() || case.flow.target.frontend_kind().is_some();
    (differs && in_cluster && !to_own_node && !is_encrypted)
        .then(|| WhyWrong::PastMainTable(case.named_route(main)))
}

/// Finds a route that does not lead to the pod's node, although this node's other routes show that
/// it should.
fn misses_owner(case: &Case<'_>, route: &Route, dst: IpAddr) -> Option<WhyWrong> {
    let (host, cluster, family) = (&case.world.host, &case.world.cluster, Family::of(dst));
    let owner = case.node_of(dst).filter(|owner| *owner != case.node())?;
    let peer = cluster.node(owner);
    if peer.is_some_and(|peer| peer.addresses.contains(&dst) || leads_to(case, route, peer, dst)) {
        return None;
    }
    let more_exact =
        |old: &&Route| old.to.contains(&dst) && old.to.prefix_len() > route.to.prefix_len();
    if let Some(old) = case.world.changes.removed_routes().filter(more_exact).last() {
        return Some(WhyWrong::RouteRemoved(case.named_route(old)));
    }
    let mut others = cluster.nodes().filter(|node| node.name != owner);
    if let Some(other) = others.find(|node| leads_to(case, route, node, dst)) {
        return Some(WhyWrong::LeadsToOtherNode(other.name.clone()));
    }
    let link = host.links.get(&route.link?)?;
    let ranges = peer.map_or(&[][..], |peer| pod_ranges(case, peer, dst));
    let has_own_route = ranges.iter().any(|cidr| cidr.contains(&route.to));
    // A CNI that manages addresses itself routes blocks of any size, through any router.
    let has_own_block =
        ranges.is_empty() && peer_routes(case, dst).all(|(_, theirs)| theirs != route);
    if (link.role == Role::Tunnel || has_own_block) && !route.is_default() {
        return None;
    }
    let routed_better = |(node, theirs): (&Node, &Route)| {
        let more_exact = !has_own_route
            && theirs.to.prefix_len() > route.to.prefix_len()
            && !is_connected(case, theirs);
        theirs != route && (leads_to(case, theirs, node, dst) || more_exact)
    };
    if peer_routes(case, dst).any(routed_better) {
        return Some(WhyWrong::UnlikeOtherPeers);
    }
    let underlay_routes_pods = case.world.history.reaches_pods.contains(&(link.index, family));
    let is_overlay = |tunnel: &&Arc<Link>| {
        matches!(tunnel.kind.as_deref(), Some("vxlan" | "geneve" | "ipip"))
            && tunnel.up
            && tunnel.index != link.index
            && host
                .addresses
                .iter()
                .any(|a| a.link == tunnel.index && Family::of(a.net.addr()) == family)
    };
    let tunnel = host
        .links
        .values()
        .find(is_overlay)
        .filter(|_| route.is_default() && !underlay_routes_pods)?;
    Some(WhyWrong::PastTunnel(tunnel.name.clone()))
}

fn leads_to(case: &Case<'_>, route: &Route, node: &Node, dst: IpAddr) -> bool {
    route.via.is_some_and(|via| {
        node.addresses.contains(&via)
            || pod_ranges(case, node, dst).iter().any(|net| net.contains(&via))
    })
}

/// A Node's pod ranges, unless the pod at `dst` or another shows that the CNI does not go by them.
fn pod_ranges<'a>(case: &Case<'a>, node: &'a Node, dst: IpAddr) -> &'a [IpNet] {
    let cluster = &case.world.cluster;
    let owner = case.node_of(dst).and_then(|name| cluster.node(name));
    let is_outside =
        owner.is_some_and(|owner| owner.excludes(dst) && !owner.addresses.contains(&dst));
    if is_outside { &[] } else { cluster.pod_ranges(node) }
}

/// How the main table routes the pods of each peer but the one that has `dst`.
pub fn peer_routes<'a>(
    case: &Case<'a>,
    dst: IpAddr,
) -> impl Iterator<Item = (&'a Node, &'a Route)> {
    let (host, skipped) = (&case.world.host, [Some(case.node()), case.node_of(dst)]);
    let cluster = &case.world.cluster;
    cluster.nodes().filter(move |node| !skipped.contains(&Some(&node.name))).filter_map(
        move |node| {
            // Many CNIs leave a Node's pod range empty.
            let pods = cluster.pods_on(&node.name).filter(|pod| !pod.host_network);
            let mut ips = pod_ranges(case, node, dst)
                .iter()
                .map(IpNet::network)
                .chain(pods.flat_map(|pod| pod.addresses.clone()));
            Some((
                node,
                host.routes
                    .best_in(MAIN_TABLE, ips.find(|ip| Family::of(*ip) == Family::of(dst))?)?,
            ))
        },
    )
}
