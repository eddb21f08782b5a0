//! Packets that the node could not, or would not, route.

use std::{fmt, net::IpAddr};

use itertools::Itertools;

use super::{DropSite, Explanation, Facts, FlowFacts, NamedRoute, Place};
use crate::model::{
    cause::Cause, host::RoutingRule, packet::Icmp, query::RouteError, text::quoted,
};

/// A loop that passes through this node.
#[derive(Debug)]
pub struct RoutingLoop {
    pub flow: FlowFacts,
    pub destination: IpAddr,
    pub cycle: Vec<LoopHop>,
    pub route: Option<NamedRoute>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LoopHop {
    In(String),
    Out(String),
}

impl Facts for RoutingLoop {
    const CAUSE: Cause = Cause::RoutingLoop;

    fn explain(&self) -> Explanation {
        let Self { flow, destination, cycle, route } = self;
        let name = |hop: &LoopHop| match hop {
            LoopHop::In(link) => format!("{link} in"),
            LoopHop::Out(link) => format!("{link} out"),
        };
        let cycle = cycle.iter().map(name).join(" -> ");
        Explanation::new(
            format!("packets for {destination} go round in a loop: {cycle}"),
            format!("the same packet went round {cycle}, with a falling TTL"),
            "each hop to bring it nearer",
        )
        .evidence(route.iter().map(NamedRoute::line))
        .next(flow.on_node(format!("{} route get {destination}", flow.family().ip())))
    }
}

#[derive(Debug)]
pub struct LoopBeyondNode {
    pub flow: FlowFacts,
    pub destination: IpAddr,
    pub left_by: String,
    pub error: Icmp,
}

impl Facts for LoopBeyondNode {
    const CAUSE: Cause = Cause::RoutingLoop;

    fn explain(&self) -> Explanation {
        let Self { flow, destination, left_by, error: error @ Icmp { sender, .. } } = self;
        Explanation::new(
            format!(
                "packets for {destination} go round in a loop beyond this node, through {sender}"
            ),
            format!("it left by {left_by} once, and {sender} answered with {error}"),
            "each hop to bring it nearer",
        )
        .next(flow.on_node(format!("ping -c1 -W2 {destination}")).note("traceroute shows each hop"))
    }
}

#[derive(Debug)]
pub struct RpFilter {
    pub flow: FlowFacts,
    pub drop: DropSite,
    pub source: IpAddr,
    pub link: String,
    /// The value of `rp_filter` for `all`, and for the interface.
    pub settings: [Option<i64>; 2],
    /// The packet's mark, if `src_valid_mark` makes it count for the reverse route.
    pub mark: Option<u32>,
    pub route_back: Option<Result<NamedRoute, RouteError>>,
}

impl Facts for RpFilter {
    const CAUSE: Cause = Cause::RpFilter;

    fn explain(&self) -> Explanation {
        let Self { flow, drop, source, link, settings, mark, route_back } = self;
        let marked = mark.map(|mark| format!(" mark {mark:#x}")).unwrap_or_default();
        let values = ["all", link].into_iter().zip(*settings).filter_map(|(scope, value)| {
            Some(format!("net.ipv4.conf.{scope}.rp_filter = {}", value?))
        });
        Explanation::new(
            format!("rp_filter drops packets from {source} on {link}, because the route back goes another way"),
            drop,
            format!("a route to {source} by {link}, or a loose rp_filter"),
        )
        .evidence(values)
        .evidence(mark.map(|mark| format!("src_valid_mark = 1, so the reverse route is that for its mark {mark:#x}")))
        .evidence(route_back.iter().map(|route| match route {
            Ok(route) => format!("reverse route to {source}: {route}"),
            Err(_) => format!("there is no reverse route to {source}"),
        }))
        .next(flow.on_node(format!("ip route get {source}{marked}; sysctl -ar '\\.rp_filter'")))
        .next(flow.on_node(format!("sysctl -w {}=2", quoted(format!("net.ipv4.conf.{}.rp_filter", link.replace('.', "/"))))).changes("loosens the filter on that interface"))
    }
}

#[derive(Debug)]
pub struct ForwardingDisabled {
    pub flow: FlowFacts,
    pub drop: DropSite,
    pub setting: ForwardingSetting,
}

/// A sysctl that turns forwarding on.
#[derive(Debug)]
pub enum ForwardingSetting {
    Ipv4,
    Ipv4On(String),
    Ipv6,
}

impl Facts for ForwardingDisabled {
    const CAUSE: Cause = Cause::ForwardingDisabled;

    fn explain(&self) -> Explanation {
        let Self { flow, drop, setting } = self;
        let setting = match setting {
            ForwardingSetting::Ipv4 => "net.ipv4.ip_forward".into(),
            ForwardingSetting::Ipv4On(link) => {
                format!("net.ipv4.conf.{}.forwarding", link.replace('.', "/"))
            }
            ForwardingSetting::Ipv6 => "net.ipv6.conf.all.forwarding".into(),
        };
        Explanation::new(
            format!("{} does not forward packets: {setting} = 0", flow.node),
            drop,
            format!("{setting} = 1"),
        )
        .next(flow.on_node(format!("sysctl {}", quoted(&setting))))
        .next(
            flow.on_node(format!("sysctl -w {}=1", quoted(&setting)))
                .changes("turns forwarding on"),
        )
    }
}

#[derive(Debug)]
pub struct NoRoute {
    pub flow: FlowFacts,
    pub place: Place,
    pub destination: IpAddr,
    /// None if `connect()` failed, and no packet was made.
    pub drop: Option<DropSite>,
    pub why: Vec<Unrouted>,
}

/// One reason why a packet had no route.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Unrouted {
    NothingCovers(IpAddr),
    RejectingRoute(NamedRoute),
    RejectingRule(RoutingRule),
    /// This tunnel's own packet has no route.
    Tunnel(String),
}

impl fmt::Display for Unrouted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NothingCovers(ip) => write!(f, "no route covers {ip}"),
            Self::RejectingRoute(route) => f.write_str(&route.line()),
            Self::RejectingRule(rule) => write!(f, "policy rule: {}", rule.text),
            Self::Tunnel(link) => write!(f, "the tunnel {link} has no route to its far end"),
        }
    }
}

impl Facts for NoRoute {
    const CAUSE: Cause = Cause::NoRoute;

    fn explain(&self) -> Explanation {
        let Self { flow, place, destination, drop, why } = self;
        Explanation::new(
            format!("{place} has no route to {destination}"),
            match drop {
                Some(drop) => drop.to_string(),
                None => format!(
                    "connect() to {} sent no packet: it looks for a route before any NAT",
                    flow.asked.dst
                ),
            },
            format!("a route to {destination}"),
        )
        .evidence(why)
        .next(place.run(format!("{} route get {destination}", flow.family().ip())))
    }
}
