//! Packets that the node could not, or would not, route.

use std::net::IpAddr;

use itertools::Itertools;

use super::{
    Case, NoDiagnosis, RuleResult,
    case::{Loss, OrSkip, require},
};
use crate::{
    facts::{
        Diagnosis,
        routing::{
            ForwardingDisabled, ForwardingSetting, LoopBeyondNode, LoopHop, NoRoute, RoutingLoop,
            RpFilter, Unrouted,
        },
    },
    flows::{DropKind, Failure, Hop},
    model::{
        cause::Scope,
        firewall::NetfilterHook,
        host::{Link, Role},
        net::{Family, NetnsId},
        packet::{IcmpMeaning, Kind},
        query::{RouteError, RouteTo, Setting},
    },
};

pub fn routing_loop(case: &Case<'_>) -> RuleResult {
    let path = case.furthest().or_skip()?;
    let dst = path.last().tuple().dst.ip();
    let ttls_at = |hop: &Hop| {
        path.hops()
            .filter(|other| other.is_at_same_hook(hop))
            .map(|hop| hop.seen.packet.ttl)
            .unique()
            .count()
    };
    // A packet that comes back with the node's own address as its source is dropped on its first round.
    let since_leaving = path.hops().skip_while(|hop| !(hop.is_egress() && hop.faces_out()));
    let came_back = path.fatal_drop().is_some() && since_leaving.clone().any(Hop::is_ingress);
    // Its third round proves the loop, and may be cut short at any hop.
    let circles = path.hops().any(|hop| ttls_at(hop) >= 3);
    let revisited = path.hops().filter(|hop| circles && ttls_at(hop) >= 2);
    let repeating = since_leaving.filter(|_| came_back).chain(revisited);
    let step = |hop: &Hop| {
        let link = hop.interface().into();
        if hop.is_egress() { LoopHop::Out(link) } else { LoopHop::In(link) }
    };
    let cycle = repeating.map(step).unique().collect_vec();
    if !cycle.is_empty() {
        let route = case.route_from(case.node_netns(), dst)?.and_then(|route| route.as_ref().ok());
        let route = route.map(|route| case.named_route(route));
        return Ok(Diagnosis::of(RoutingLoop {
            flow: case.facts(),
            destination: dst,
            cycle,
            route,
        }));
    }
    let Some(Kind::Icmp(icmp)) = case.reply.map(|reply| reply.kind()) else {
        return Err(NoDiagnosis::OtherRule);
    };
    // A packet that was sent with a low TTL, as traceroute's are, expires without any loop.
    let exit = path.exit().filter(|hop| hop.seen.packet.ttl > 32).or_skip()?;
    require(icmp.meaning() == IcmpMeaning::TimeExceeded)?;
    let (flow, left_by) = (case.facts(), exit.interface().into());
    let facts = LoopBeyondNode { flow, destination: dst, left_by, error: icmp };
    Ok(Diagnosis::of(facts).scope(Scope::Network))
}

/// The interface of a pod whose ARP the node did not answer. The node's routing decides that too.
fn unanswered_pod<'a>(case: &Case<'a>, loss: Loss<'_>) -> Option<&'a Link> {
    let pod = case.world.host.pod_in(loss.netns).filter(|_| loss.kind == DropKind::Neighbor)?;
    case.world
        .host
        .links
        .get(&pod.link)
        .filter(|_| case.flow.family() == Family::V4)
        .map(|link| &**link)
}

pub fn rp_filter(case: &Case<'_>) -> RuleResult {
    let loss = case.loss().or_skip()?;
    let host = &case.world.host;
    // A bridge's lookup gives its drop no reason on Linux 6.12, and an old kernel gives none at all.
    let has_no_reason = loss.drop.reason.as_deref().is_none_or(|reason| reason == "NOT_SPECIFIED");
    let function = loss.drop.function.as_deref().filter(|_| has_no_reason);
    let at_lookup = case.flow.family() == Family::V4
        && matches!(function, Some("br_nf_pre_routing_finish" | "ip_rcv_finish_core"));
    let (link, src) = match loss.path.arrival() {
        Some(hop)
            if (loss.kind == DropKind::ReversePath || at_lookup)
                && loss.netns == case.node_netns() =>
        {
            (&**hop.link.as_ref().or_skip()?, hop.tuple().src.ip())
        }
        _ => (unanswered_pod(case, loss).or_skip()?, loss.hop.tuple().src.ip()),
    };
    let interface = host.link_name(host.routing_link(link));
    let setting = |scope: &str, name: &str| {
        Ok(case.ask(Setting { path: format!("net/ipv4/conf/{scope}/{name}") })?.copied())
    };
    let both = |name: &str| Ok([setting("all", name)?, setting(&interface, name)?]);
    let settings @ [all, own] = both("rp_filter")?;
    let mark = loss.hop.seen.mark;
    let mark = (mark != 0 && both("src_valid_mark")?.contains(&Some(1))).then_some(mark);
    let back = case.ask(reverse_route(case, src, loss.hop.tuple().dst.ip(), mark))?;
    if loss.kind != DropKind::ReversePath {
        let is_symmetric =
            back.or_skip()?.as_ref().is_ok_and(|route| route.link == Some(host.routing_link(link)));
        require(all.max(own) == Some(1) && !is_symmetric)?;
    }
    Ok(Diagnosis::of(RpFilter {
        flow: case.facts(),
        drop: case.drop_site(loss),
        source: src,
        link: interface,
        settings,
        mark,
        route_back: back.map(|back| back.clone().map(|route| case.named_route(&route))),
    }))
}

/// The lookup that the kernel makes for `rp_filter`: that of a packet with the two addresses swapped.
fn reverse_route(case: &Case<'_>, src: IpAddr, dst: IpAddr, mark: Option<u32>) -> RouteTo {
    let host = &case.world.host;
    let from = Some(dst).filter(|dst| host.routes_by_source(*dst, src));
    let pod_link = from.and_then(|ip| host.links.get(&host.pod_with(ip)?.link));
    RouteTo {
        forwarded: pod_link.map(|link| (dst, host.routing_link(link))),
        source: from.filter(|ip| host.owns(*ip)),
        mark: mark.unwrap_or(0),
        ..RouteTo::plain(case.node_netns(), src)
    }
}

/// The setting that keeps the node from forwarding this packet, if one does.
pub fn disabled_forwarding(
    case: &Case<'_>,
    loss: Loss<'_>,
) -> RuleResult<Option<ForwardingSetting>> {
    let host = &case.world.host;
    let passing = loss.kind == DropKind::Other
        && loss.netns == case.node_netns()
        && !host.owns(loss.hop.tuple().dst.ip());
    let last_hop = loss.path.hops().next_back().filter(|hop| passing && hop.is_ingress());
    // Proxy ARP stops when forwarding is off, and with it a pod's gateway that exists only by proxy
    // ARP.
    let by_proxy_arp = unanswered_pod(case, loss).filter(|link| {
        !host.addresses.iter().any(|a| a.link == host.routing_link(link) && a.net.addr().is_ipv4())
    });
    let Some(link) = last_hop.and_then(|hop| hop.link.as_deref()).or(by_proxy_arp) else {
        return Ok(None);
    };
    let off = |path: &str| Ok(case.ask(Setting { path: path.into() })? == Some(&0));
    let interface = host.link_name(host.routing_link(link));
    Ok(match case.flow.family() {
        Family::V6 => off("net/ipv6/conf/all/forwarding")?.then_some(ForwardingSetting::Ipv6),
        Family::V4 if !off(&format!("net/ipv4/conf/{interface}/forwarding"))? => None,
        Family::V4 if off("net/ipv4/ip_forward")? => Some(ForwardingSetting::Ipv4),
        Family::V4 => Some(ForwardingSetting::Ipv4On(interface)),
    })
}

pub fn forwarding_disabled(case: &Case<'_>) -> RuleResult {
    let loss = case.loss().or_skip()?;
    let setting = disabled_forwarding(case, loss)?.or_skip()?;
    Ok(Diagnosis::of(ForwardingDisabled {
        flow: case.facts(),
        drop: case.drop_site(loss),
        setting,
    }))
}

/// The evidence that a dropped packet had no route.
pub fn missing_route(case: &Case<'_>, loss: Loss<'_>) -> RuleResult<Vec<Unrouted>> {
    require(matches!(loss.kind, DropKind::Other | DropKind::NoOutputRoute))?;
    let error = *case.route_of(loss.path)?.and_then(|route| route.as_ref().err()).or_skip()?;
    let tuple = loss.hop.tuple();
    let evidence = rejecting(case, loss.netns, tuple.src.ip(), tuple.dst.ip());
    // The kernel gives the same error for a blackhole route and for a source address that it
    // rejects.
    let kernel_reported_it =
        loss.drop.reason.as_deref().is_some_and(|reason| reason.ends_with("NOROUTES"));
    let unrouted = || {
        case.route_from(loss.netns, tuple.dst.ip()).map(|route| route.is_some_and(Result::is_err))
    };
    require(
        error != RouteError::Invalid || kernel_reported_it || !evidence.is_empty() || unrouted()?,
    )?;
    Ok(or_no_route(evidence, tuple.dst.ip()))
}

/// The node's routes and rules that reject this packet.
fn rejecting(case: &Case<'_>, netns: NetnsId, src: IpAddr, dst: IpAddr) -> Vec<Unrouted> {
    let host = &case.world.host;
    let mark = case.loss().map_or(0, |loss| loss.hop.seen.mark);
    let rules = (host.rules.iter()).filter(|rule| {
        netns == case.node_netns() && rule.may_match(src, dst) && rule.allows_mark(mark)
    });
    let rejecting = rules.filter_map(|rule| match rule.table {
        Some(table) => {
            let route = host.routes.best_in(table, dst).filter(|route| route.kind.rejects())?;
            Some(Unrouted::RejectingRoute(case.named_route(route)))
        }
        None => rule.rejects.then(|| Unrouted::RejectingRule(rule.clone())),
    });
    rejecting.unique().collect()
}

fn or_no_route(evidence: Vec<Unrouted>, dst: IpAddr) -> Vec<Unrouted> {
    if evidence.is_empty() { vec![Unrouted::NothingCovers(dst)] } else { evidence }
}

pub fn no_route(case: &Case<'_>) -> RuleResult {
    let flow = case.flow;
    let (netns, destination, drop, why) = if case.failure == Failure::NeverSent {
        let netns = flow.client_netns(case.world);
        let (netns, dst) = (netns.or_skip()?, flow.asked.dst.ip());
        require(case.route_from(netns, dst)?.is_some_and(Result::is_err))?;
        (netns, dst, None, or_no_route(rejecting(case, netns, flow.asked.src.ip(), dst), dst))
    } else {
        let loss = case.loss().or_skip()?;
        let dst = loss.hop.tuple().dst.ip();
        let in_tunnel = loss
            .path
            .hops()
            .next_back()
            .filter(|hop| hop.is_egress() && hop.role() == Some(Role::Tunnel));
        let evidence = match in_tunnel.filter(|_| loss.kind == DropKind::NoOutputRoute) {
            Some(hop) => {
                vec![Unrouted::Tunnel(hop.interface().into())]
            }
            // A host's packet is routed again after NAT, inside the output hook.
            None if loss.kind == DropKind::Netfilter(Some(NetfilterHook::Output)) => {
                require(case.route_from(loss.netns, dst)?.is_some_and(Result::is_err))?;
                or_no_route(rejecting(case, loss.netns, loss.hop.tuple().src.ip(), dst), dst)
            }
            None => missing_route(case, loss)?,
        };
        (loss.netns, dst, Some(case.drop_site(loss)), evidence)
    };
    Ok(Diagnosis::of(NoRoute {
        flow: case.facts(),
        place: case.place(netns),
        destination,
        drop,
        why,
    }))
}
