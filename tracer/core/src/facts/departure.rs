//! How a packet left the node: a source that no reply can reach, and what speaks against the rest.

use std::{fmt, net::IpAddr};

use super::{Command, Explanation, Facts, FlowFacts, NamedRoute, silence::Departure};
use crate::model::{cause::Cause, host::RoutingRule};

#[derive(Debug)]
pub struct SourceNotTranslated {
    pub flow: FlowFacts,
    pub departure: Departure,
    /// The tunnel that carries traffic to other nodes' pods, if a route names it.
    pub tunnel: Option<String>,
    /// Whether the destination has answered another flow.
    pub answers_others: bool,
}

impl Facts for SourceNotTranslated {
    const CAUSE: Cause = Cause::SourceNotTranslated;

    fn explain(&self) -> Explanation {
        let Self { flow, departure, tunnel, answers_others } = self;
        let (FlowFacts { node, destination, .. }, source) = (flow, departure.tuple.src.ip());
        let tunnel = tunnel.as_deref().unwrap_or("a tunnel");
        let iptables = if source.is_ipv4() { "iptables" } else { "ip6tables" };
        Explanation::new(
            format!("{node} does not masquerade flows to {destination}: they leave with the pod's address {source}"),
            departure.unanswered(),
            format!("an address of {} as its source", departure.link),
        )
        .evidence([format!("pod traffic between nodes goes by {tunnel}, so the network has no route back to {source}")])
        .evidence(answers_others.then(|| format!("{} answers other flows from this node", destination.address.ip())))
        .next(flow.on_node(format!("({iptables}-save -t nat; nft list ruleset) | grep -iE 'masquerade|snat' || echo 'no rule masquerades'")))
        .next(Command::restart_cni(node))
    }
}

/// A reason not to say that a packet left the node correctly.
#[derive(Debug)]
pub enum Doubt {
    RouteUnknown,
    /// The routing table would have sent it by this route.
    NotByRoute(NamedRoute),
    /// Its mark took it past this rule for its source.
    PastSourceRule(u32, RoutingRule),
    /// It has a pod's address as its source, and nothing shows that the network routes those.
    PodSource(IpAddr),
    /// Its source is no address of the node's, nor its client's.
    ForeignSource(IpAddr),
    /// Its source belongs to this other uplink.
    SourceOfOtherUplink(IpAddr, String),
    /// The far end of its tunnel is no known address of this node.
    TunnelPeer(IpAddr, String),
}

impl Doubt {
    /// Whether it points at this node, and is not only something that could not be checked.
    pub fn is_suspicious(&self) -> bool {
        matches!(self, Self::ForeignSource(_) | Self::SourceOfOtherUplink(..))
    }
}

impl fmt::Display for Doubt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RouteUnknown => f.write_str("not seen: the route that it should have taken"),
            Self::NotByRoute(route) => write!(f, "it did not take the route `{route}`"),
            Self::PastSourceRule(mark, rule) => {
                write!(f, "its mark {mark:#x} took it past the policy rule: {}", rule.text)
            }
            Self::PodSource(ip) => {
                write!(f, "its source is the pod's address {ip}, which the network may not route")
            }
            Self::ForeignSource(ip) => {
                write!(f, "its source was translated to {ip}, which is no address of this node")
            }
            Self::SourceOfOtherUplink(ip, link) => write!(f, "its source {ip} belongs to {link}"),
            Self::TunnelPeer(ip, node) => {
                write!(f, "its tunnel leads to {ip}, which is no known address of {node}")
            }
        }
    }
}
