//! A packet that left by a route which does not lead to its pod's node, or by the wrong uplink.

use std::fmt;

use super::{Command, Explanation, Facts, Few, FlowFacts, NamedRoute, silence::Departure};
use crate::model::{cause::Cause, host::RoutingRule, net::Family};

#[derive(Debug)]
pub struct WrongRoute {
    pub flow: FlowFacts,
    pub departure: Departure,
    /// The node that has the packet's destination.
    pub owner: Option<String>,
    pub taken: NamedRoute,
    pub why: WhyWrong,
    /// The policy rules that may have chosen the route's table.
    pub rules: Vec<RoutingRule>,
    pub other_peers: Few<PeerRoute>,
}

/// What shows that a route is the wrong one.
#[derive(Debug)]
pub enum WhyWrong {
    /// The destination is a pod on this node, behind this interface.
    LocalPod(String),
    /// A policy rule took the packet past this route in the main table.
    PastMainTable(NamedRoute),
    /// The packet's mark took it past the rule for its source, and so past the route by this uplink.
    PastSourceRule {
        mark: u32,
        rule: RoutingRule,
        route: NamedRoute,
        uplink: String,
    },
    /// The far end of its tunnel is this other node.
    TunnelsToOtherNode(String),
    /// This more exact route was removed during the run.
    RouteRemoved(NamedRoute),
    /// The next hop belongs to this other node.
    LeadsToOtherNode(String),
    UnlikeOtherPeers,
    /// The packet did not use this tunnel.
    PastTunnel(String),
}

/// The route to another node's pods.
#[derive(Debug)]
pub struct PeerRoute {
    pub node: String,
    pub route: NamedRoute,
}

impl fmt::Display for PeerRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by `{}`", self.node, self.route)
    }
}

impl Facts for WrongRoute {
    const CAUSE: Cause = Cause::WrongRoute;

    fn explain(&self) -> Explanation {
        let Self { flow, departure, owner, taken, why, rules, other_peers } = self;
        let Departure { link, tuple, .. } = departure;
        let (dst, ip) = (tuple.dst.ip(), Family::of(tuple.dst.ip()).ip());
        let by_mark = matches!(why, WhyWrong::PastSourceRule { .. });
        let owner = owner.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
        Explanation::new(
            match why {
                WhyWrong::PastSourceRule { mark, uplink, .. } => format!(
                    "the mark {mark:#x} sends packets for {dst}{owner} out of {link}, and not out of {uplink}"
                ),
                _ => format!("{} routes {dst}{owner} the wrong way, by `{taken}`", flow.node),
            },
            format!("the packet {tuple} left by {link}, and nothing came of it"),
            match why {
                WhyWrong::PastSourceRule { route, .. } => format!("the route `{route}`"),
                _ => format!("a route that leads to {dst}{owner}"),
            },
        )
        .evidence([match why {
            WhyWrong::LocalPod(link) => format!("{dst} is a pod on this node, behind {link}"),
            WhyWrong::PastMainTable(route) => format!("the main table has `{route}`"),
            WhyWrong::PastSourceRule { rule, .. } => {
                format!("it took `{taken}`, past the rule for its source: {}", rule.text)
            }
            WhyWrong::TunnelsToOtherNode(node) => format!("its tunnel leads to {node}"),
            WhyWrong::RouteRemoved(route) => format!("it had the route `{route}`"),
            WhyWrong::LeadsToOtherNode(node) => format!("its next hop belongs to {node}"),
            WhyWrong::UnlikeOtherPeers => "other peers have routes that lead to them".into(),
            WhyWrong::PastTunnel(tunnel) => format!("it did not use the node's tunnel {tunnel}"),
        }])
        .evidence(rules.iter().map(|rule| format!("policy rule: {}", rule.text)))
        .evidence((!by_mark).then(|| format!("other peers' routes: {other_peers}")))
        .next(flow.on_node(format!("{ip} rule; {ip} route show table all match {dst}")))
        .next((!by_mark && !matches!(why, WhyWrong::PastMainTable(_))).then(|| Command::restart_cni(&flow.node)))
    }
}
