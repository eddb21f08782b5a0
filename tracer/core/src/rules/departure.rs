//! Checks how a packet left the node: its source address, its interface and its route.

use std::net::IpAddr;

use super::{
    Case, RuleResult,
    case::{OrSkip, require},
    filtering::programs_at,
    wrong_route::{bypassed_source_rule, peer_routes},
};
use crate::{
    facts::{
        Diagnosis,
        departure::{Doubt, SourceNotTranslated},
        silence::Departure,
    },
    flows::{Hop, Path},
    model::{
        host::{Link, Role},
        query::ProgramHook,
    },
    world::{Exit, ExitSource},
};

/// Finds a pod's packet that left for an outside address with the pod's own address, on a node whose
/// network knows no pod addresses.
pub fn source_not_translated(case: &Case<'_>) -> RuleResult {
    require(case.is_silence() && case.is_in_handshake())?;
    let request = case.request.or_skip()?;
    let (exit, history) = (request.exit().or_skip()?, &case.world.history);
    let dst = exit.tuple().dst.ip();
    let tunnel = needs_masquerade(case, request, exit).or_skip()?;
    // Another program on the uplink runs after viptrace's, and may masquerade the packet there.
    let hook = exit.index().filter(|_| case.node_view().has_bpf_cni()).map(ProgramHook::TcEgress);
    require(programs_at(case, hook)?.is_none_or(Vec::is_empty))?;
    // An address that does not answer the node's own address either says nothing of the source.
    let answers_others = history.reached.contains(&dst);
    require(answers_others || !history.silent_to_node.contains(&dst))?;
    let facts = SourceNotTranslated {
        flow: case.facts(),
        departure: Departure::by(exit),
        tunnel: tunnel.map(|link| link.name.clone()),
        answers_others,
    };
    Ok(Diagnosis::of(facts).certain(answers_others))
}

/// Some if the packet has a pod's address where only a tunnel carries those. It holds that tunnel,
/// if a route names it.
fn needs_masquerade<'a>(case: &Case<'a>, request: &Path, exit: &Hop) -> Option<Option<&'a Link>> {
    let (flow, world, dst) = (case.flow, case.world, exit.tuple().dst.ip());
    let way = Exit::of(flow, exit).filter(|way| matches!(way.source, ExitSource::Pod(_)))?;
    let endpoint = flow.target.service().and_then(|service| service.endpoint_at(dst));
    let is_outside = case.node_of(dst).is_none()
        && endpoint.map_or(world.cluster.state.nodes.is_some(), |endpoint| endpoint.pod.is_none());
    // A second network of the pod's own does not pass through the node's routing.
    let was_forwarded = request.arrival().is_some() && !request.is_tunnelled();
    let is_routed_natively = world.history.working_exits.contains(&way);
    let mut links =
        peer_routes(case, dst).filter_map(|(_, route)| world.host.links.get(&route.link?));
    let tunnel = links.find(|link| link.role == Role::Tunnel).map(|link| &**link);
    let is_overlay = tunnel.is_some() || world.history.tunnels_pods.contains(&flow.family());
    (is_outside && was_forwarded && is_overlay && !is_routed_natively).then_some(tunnel)
}

/// What keeps a packet's departure from being called correct. It is empty if all has been checked.
pub fn doubts(case: &Case<'_>, request: &Path, exit: &Hop) -> RuleResult<Vec<Doubt>> {
    let (flow, world) = (case.flow, case.world);
    let way = Exit::of(flow, exit);
    // Another flow that left in just this way was answered.
    let has_worked = way.is_some_and(|way| world.history.working_exits.contains(&way));
    if has_worked {
        return Ok(Vec::new());
    }
    let is_on_path = |link| request.hops().any(|hop| hop.is_egress() && hop.index() == link);
    let route = match case.route_of(request)?.and_then(|route| route.as_ref().ok()) {
        None => Some(Doubt::RouteUnknown),
        Some(route) if !is_on_path(route.link) => Some(Doubt::NotByRoute(case.named_route(route))),
        Some(route) => bypassed_source_rule(case, request, route)?
            .map(|(rule, _)| Doubt::PastSourceRule(request.last().seen.mark, rule.clone())),
    };
    let source = match way.map(|way| way.source) {
        Some(ExitSource::Address(ip)) => doubt_of_address(case, request, exit, ip),
        _ => needs_masquerade(case, request, exit).map(|_| Doubt::PodSource(exit.tuple().src.ip())),
    };
    let tunnel = exit.seen.packet.tunnel.zip(case.peer()).and_then(|(tunnel, peer)| {
        let is_its = world.cluster.node(&peer.node)?.addresses.contains(&tunnel.dst);
        (!is_its).then(|| Doubt::TunnelPeer(tunnel.dst, peer.node.to_string()))
    });
    Ok([route, source, tunnel].into_iter().flatten().collect())
}

/// Checks a source address that is the host's own, or that source NAT gave the packet.
fn doubt_of_address(case: &Case<'_>, request: &Path, exit: &Hop, ip: IpAddr) -> Option<Doubt> {
    let host = &case.world.host;
    let mut holders =
        host.addresses.iter().filter(|a| a.net.addr() == ip).map(|a| a.link).peekable();
    if holders.peek().is_none() {
        // A switch translates to addresses of its own routers.
        return (!request.hops().any(|hop| hop.on_switch_port)).then_some(Doubt::ForeignSource(ip));
    }
    let own = host.routing_link(exit.link.as_ref().filter(|_| !request.is_tunnelled())?);
    let holders: Vec<_> = holders.filter_map(|link| host.links.get(&link)).collect();
    let is_elsewhere = holders.iter().all(|link| link.index != own && link.role == Role::Outward)
        && !request.hops().any(|hop| holders.iter().any(|link| hop.index() == Some(link.index)));
    let other = holders.first().filter(|_| is_elsewhere)?;
    Some(Doubt::SourceOfOtherUplink(ip, other.name.clone()))
}
