//! Address translation that is missing, or leads to the wrong place.

use std::{fmt, net::IpAddr};

use super::{
    Command, Endpoints, Explanation, Facts, FlowFacts, NamedRoute, contrast::Contrast,
    filtering::RuleSearch, routing::Unrouted, service::list_endpoints,
};
use crate::{
    datapath::Proxy,
    evidence::Reply,
    model::{cause::Cause, cluster::FrontendKind, net::Tuple},
};

/// What became of a request that kept the address that it began with.
#[derive(Debug)]
pub enum Untranslated {
    Left {
        link: String,
        gateway: Option<Gateway>,
        route: Option<NamedRoute>,
        /// Its new source address, if that was translated.
        new_source: Option<IpAddr>,
    },
    ReachedNodeStack,
    /// The proxy has no backend for it, by the proxy's name and its word for a backend.
    RefusedByProxy(String, &'static str),
    RejectedByRule(RuleSearch),
    Unrouted(Vec<Unrouted>),
}

#[derive(Debug)]
pub enum Gateway {
    Default(IpAddr),
    NextHop(IpAddr),
}

impl Untranslated {
    fn evidence(&self) -> Vec<String> {
        match self {
            Self::Left { route, new_source, .. } => {
                let source = new_source.map(|ip| format!("it left source-translated, as {ip}"));
                route.iter().map(NamedRoute::line).chain(source).collect()
            }
            Self::RejectedByRule(rules) => rules.lines(),
            Self::Unrouted(why) => why.iter().map(ToString::to_string).collect(),
            Self::ReachedNodeStack | Self::RefusedByProxy(..) => Vec::new(),
        }
    }
}

/// The rest of a sentence that begins with "packets".
impl fmt::Display for Untranslated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left { link, gateway: None, .. } => write!(f, "leave by {link}"),
            Self::Left { link, gateway: Some(Gateway::Default(ip)), .. } => {
                write!(f, "leave by {link} for the default gateway {ip}")
            }
            Self::Left { link, gateway: Some(Gateway::NextHop(ip)), .. } => {
                write!(f, "leave by {link} for the next hop {ip}")
            }
            Self::ReachedNodeStack => {
                f.write_str("reach the node's own stack, where nothing listens")
            }
            Self::RefusedByProxy(proxy, backend) => {
                write!(f, "are refused by {proxy}, which has no {backend} for it")
            }
            Self::RejectedByRule(_) => {
                f.write_str("are turned away by the proxy's rule for what it does not serve")
            }
            Self::Unrouted(_) => f.write_str("are forwarded and find no route"),
        }
    }
}

/// What shows that the node has the translation, and leaves out only this client or this flow.
#[derive(Debug)]
pub struct Exception {
    pub contrast: Contrast,
    /// Conntrack has no entry for the flow.
    pub is_untracked: bool,
}

impl Exception {
    fn evidence(&self) -> impl Iterator<Item = String> {
        const UNTRACKED: &str = "conntrack has no entry for it, so no NAT rule saw it: \
            look for a notrack rule, or for a program that takes it past netfilter";
        let lines = [self.contrast.to_string()].into_iter().chain(self.contrast.differences());
        lines.chain(self.is_untracked.then(|| UNTRACKED.into()))
    }
}

#[derive(Debug)]
pub struct VipNotTranslated {
    pub flow: FlowFacts,
    pub exception: Option<Exception>,
    pub fate: Untranslated,
    pub endpoints: Endpoints,
    pub proxy: Proxy,
}

impl Facts for VipNotTranslated {
    const CAUSE: Cause = Cause::VipNotTranslated;

    fn explain(&self) -> Explanation {
        let Self {
            flow: FlowFacts { node, subject, asked, .. },
            exception,
            fate,
            endpoints,
            proxy,
        } = self;
        Explanation::new(
            match exception.as_ref().map(|exception| exception.contrast.exception()) {
                Some(whom) => {
                    format!("{node} does not translate {subject} {whom}: its packets {fate}")
                }
                None => format!("nothing on {node} translates {subject}: its packets {fate}"),
            },
            format!("packets {fate}, still addressed to the VIP {}", asked.dst),
            endpoints,
        )
        .evidence(exception.iter().flat_map(Exception::evidence))
        .evidence(fate.evidence())
        .commands(proxy.inspect(node, &asked.dst.ip().to_string()))
        .next(proxy.restart(node).filter(|_| exception.is_none()))
    }
}

#[derive(Debug)]
pub struct FrontendNotTranslated {
    pub flow: FlowFacts,
    pub exception: Option<Exception>,
    pub kind: FrontendKind,
    /// None if the host sent it.
    pub arrived_on: Option<String>,
    pub fate: Untranslated,
    pub endpoints: Endpoints,
    pub proxy: Proxy,
}

impl Facts for FrontendNotTranslated {
    const CAUSE: Cause = Cause::FrontendNotTranslated;

    fn explain(&self) -> Explanation {
        let Self { flow, exception, kind, arrived_on, fate, endpoints, proxy } = self;
        let (FlowFacts { node, subject, .. }, frontend) = (flow, flow.asked.dst);
        let link = arrived_on.as_deref().unwrap_or("the host's own stack");
        let word = match kind {
            FrontendKind::NodePort => frontend.port().to_string(),
            _ => frontend.ip().to_string(),
        };
        Explanation::new(
            match exception.as_ref().map(|exception| exception.contrast.exception()) {
                Some(whom) => format!("{node} does not translate {kind} {frontend} of {subject} {whom}"),
                None => format!("nothing on {node} translates {kind} {frontend} of {subject}, arriving on {link}"),
            },
            format!("packets arrived on {link} and {fate}, still addressed to {frontend}"),
            endpoints,
        )
        .evidence(exception.iter().flat_map(Exception::evidence))
        .evidence(fate.evidence())
        .commands(proxy.inspect(node, &word))
        .next(proxy.restart(node).filter(|_| exception.is_none()))
    }
}

#[derive(Debug)]
pub struct StaleEndpoint {
    pub flow: FlowFacts,
    pub endpoints: Endpoints,
    pub proxy: Proxy,
}

impl Facts for StaleEndpoint {
    const CAUSE: Cause = Cause::StaleEndpoint;

    fn explain(&self) -> Explanation {
        let FlowFacts { node, subject, asked, destination } = &self.flow;
        Explanation::new(
            format!("{node} sends {subject} to {destination}, which is not one of its endpoints"),
            format!("{} was translated to {}", asked.dst, destination.address),
            &self.endpoints,
        )
        .commands(self.proxy.inspect(node, &destination.address.ip().to_string()))
        .next(subject.service().map(list_endpoints))
        .next(self.proxy.restart(node))
    }
}

#[derive(Debug)]
pub struct ReplyNotTranslated {
    pub flow: FlowFacts,
    /// The reply as it reached the client.
    pub reply: Tuple,
    /// If the reply stayed on one bridge: the sysctl that sends such packets through netfilter.
    pub bridge_setting: Option<(&'static str, Reply<i64>)>,
    /// The command that shows the datapath's own connections, if it keeps its own.
    pub connections: Option<Command>,
}

impl Facts for ReplyNotTranslated {
    const CAUSE: Cause = Cause::ReplyNotTranslated;

    fn explain(&self) -> Explanation {
        let Self { flow, reply, bridge_setting, connections } = self;
        let (subject, source, vip) = (&flow.subject, reply.src, flow.asked.dst);
        let explanation = Explanation::new(
            format!("replies from {subject} reach the client from {source}, not from {vip}"),
            format!("the reply came to the client as {reply}"),
            format!("a reply from {vip}"),
        );
        let Some((setting, value)) = bridge_setting else {
            let in_conntrack = || flow.on_node(format!("conntrack -L -d {}", vip.ip()));
            return explanation.next(connections.clone().unwrap_or_else(in_conntrack));
        };
        let load = if matches!(value, Reply::Known(_)) { "" } else { "modprobe br_netfilter && " };
        let remedy = format!("{load}sysctl -w {setting}=1");
        let value = match value {
            Reply::Known(value) => format!("{setting} = {value}"),
            Reply::Absent => format!("{setting} is missing: br_netfilter is not loaded"),
            Reply::Unavailable(why) => {
                format!("not seen: {setting}, which could not be read: {why}")
            }
        };
        explanation
            .evidence(["the reply crossed the bridge without passing conntrack", &value])
            .next(flow.on_node(format!("sysctl {setting}")))
            .next(flow.on_node(remedy).changes("sends bridged packets through netfilter"))
    }
}

/// A reply that the backend itself sent from another address or port than the one that it was asked on.
#[derive(Debug)]
pub struct ReplyFromElsewhere {
    pub flow: FlowFacts,
    pub reply: Tuple,
}

impl Facts for ReplyFromElsewhere {
    const CAUSE: Cause = Cause::ReplyNotTranslated;

    fn explain(&self) -> Explanation {
        let Self { flow: FlowFacts { destination, .. }, reply } = self;
        Explanation::new(
            format!(
                "{destination} answers from {}, which no NAT can match to the request",
                reply.src
            ),
            format!("the reply came to the client as {reply}"),
            format!("a reply from {}", destination.address),
        )
        .next(Command::on(destination.address.ip(), "ss -anup; ip address"))
    }
}
