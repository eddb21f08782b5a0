//! Drops that a network policy intended. Policies are not evaluated, since many are CRDs. The place
//! of a drop shows whether a policy made it.

use std::{fmt, net::SocketAddr};

use ipnet::IpNet;

use super::{
    Command, DropSite, Endpoints, Explanation, Facts, Few, FlowFacts, filtering::RuleSearch,
    service, switch::PacketEnd,
};
use crate::model::{cause::Cause, cluster::Policy, text::quoted};

#[derive(Debug)]
pub struct PolicyDrop {
    pub flow: FlowFacts,
    pub end: PacketEnd,
    pub seen_as: PolicyTarget,
    /// Whatever dropped it does nothing but enforce policy.
    pub is_proven: bool,
    /// The policies that select the client or a backend. None if they were not read.
    pub policies: Option<Few<Policy>>,
    pub enforcer: Enforcer,
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            None => self.name.fmt(f),
            Some(kind) if kind.namespaces.is_some() => {
                write!(f, "{} {}", kind.resource, self.name.name())
            }
            Some(kind) => write!(f, "{} {}", kind.resource, self.name),
        }
    }
}

fn describe(Policy { name, kind, .. }: &Policy) -> Command {
    Command::kubectl(match kind {
        None => format!("describe networkpolicy {}", name.as_arguments()),
        Some(kind) if kind.namespaces.is_some() => {
            format!("describe {} {}", quoted(&kind.resource), quoted(name.name()))
        }
        Some(kind) => format!("describe {} {}", quoted(&kind.resource), name.as_arguments()),
    })
}

/// The address that a policy would have to allow.
#[derive(Debug)]
pub enum PolicyTarget {
    Address(SocketAddr),
    /// A switch translated the VIP out of sight, to one of these.
    OneOf(Endpoints),
}

/// What dropped a packet.
#[derive(Debug)]
pub enum Enforcer {
    /// The programs at the hook, if they could be listed.
    Programs(Option<Few<String>>),
    Netfilter(RuleSearch),
    Switch,
}

impl Enforcer {
    fn lines(&self) -> Vec<String> {
        match self {
            Self::Programs(Some(names)) => vec![format!("programs there: {names}")],
            Self::Netfilter(rules) => rules.lines(),
            Self::Programs(None) | Self::Switch => Vec::new(),
        }
    }
}

impl Facts for PolicyDrop {
    const CAUSE: Cause = Cause::PolicyDrop;

    fn explain(&self) -> Explanation {
        let Self { flow, end, seen_as, is_proven, policies, enforcer } = self;
        let seen_as = match seen_as {
            PolicyTarget::Address(address) => format!("{address}/{}", flow.asked.proto),
            PolicyTarget::OneOf(endpoints) => endpoints.to_string(),
        };
        let verb = if *is_proven { "drops" } else { "probably drops" };
        let first = policies.as_ref().and_then(Few::first);
        let applying = match (policies, first) {
            (None, _) => "NetworkPolicies were not read".into(),
            (Some(_), None) => {
                "no NetworkPolicy selects these pods; a CNI's own policy kinds are not read".into()
            }
            (Some(policies), Some(_)) => format!("policies that may apply: {policies}"),
        };
        let table = if let Enforcer::Netfilter(rules) = enforcer { rules.command() } else { None };
        Explanation::new(
            format!("network policy {verb} flows to {}, which it sees as {seen_as}", flow.subject),
            end,
            format!("a policy that allows {seen_as}, if this flow is meant to work"),
        )
        .evidence([applying])
        .evidence(enforcer.lines())
        .next(match first {
            Some(policy) => describe(policy),
            None => Command::kubectl("api-resources | grep -i polic"),
        })
        .next(table.map(|command| flow.on_node(command)))
    }
}

/// A client that a Service's `loadBalancerSourceRanges` leave out.
#[derive(Debug)]
pub struct OutsideSourceRanges {
    pub flow: FlowFacts,
    pub drop: DropSite,
    pub ranges: Few<IpNet>,
    pub enforcer: Enforcer,
}

impl Facts for OutsideSourceRanges {
    const CAUSE: Cause = Cause::PolicyDrop;

    fn explain(&self) -> Explanation {
        let Self { flow: FlowFacts { subject, asked, .. }, drop, ranges, enforcer } = self;
        Explanation::new(
            format!("{subject} does not admit {} at {}", asked.src.ip(), asked.dst),
            drop,
            format!("a client within loadBalancerSourceRanges: {ranges}"),
        )
        .evidence(enforcer.lines())
        .next(subject.service().map(service::describe))
    }
}
