//! Faults in the client's own namespace: a route past the node, and no free port.

use std::{fmt, net::IpAddr};

use super::{Explanation, Facts, FlowFacts, Place};
use crate::model::{
    cause::Cause,
    host::Route,
    net::Protocol,
    query::{PodLink, PortHolder, PortUse},
};

#[derive(Debug)]
pub struct PodBypassesNode {
    pub flow: FlowFacts,
    pub pod: Place,
    /// The pod's route to the Service, and its interface.
    pub route: Route,
    pub link: PodLink,
    /// The pod's interface that leads to the node.
    pub to_node: String,
}

impl Facts for PodBypassesNode {
    const CAUSE: Cause = Cause::PodBypassesNode;

    fn explain(&self) -> Explanation {
        let Self { flow, pod, route, link: PodLink { name, kind, .. }, to_node } = self;
        let (route, vip): (String, IpAddr) = (route.describe(Some(name)), flow.asked.dst.ip());
        let kind = kind.as_ref().map(|kind| format!("{kind} ")).unwrap_or_default();
        Explanation::new(
            format!("{pod} routes {} past the node, by its {kind}interface {name}", flow.subject),
            format!(
                "its own route to {vip} is `{route}`, so the node never translates its packets"
            ),
            format!("a route to the Service range by {to_node}"),
        )
        .evidence([format!("the pod's route: {route}")])
        .next(pod.run(format!("{ip} route get {vip}; {ip} route", ip = flow.family().ip())))
    }
}

#[derive(Debug)]
pub struct PortsExhausted {
    pub flow: FlowFacts,
    pub place: Place,
    pub ports: PortUse,
}

struct Holder<'a>(&'a PortHolder);

impl fmt::Display for Holder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PortHolder { process, state, peer, sockets } = self.0;
        let plural = if *sockets == 1 { "" } else { "s" };
        write!(f, "{sockets} socket{plural} in state {state}")?;
        peer.map_or(Ok(()), |peer| write!(f, " to {peer}"))?;
        process.as_ref().map_or(Ok(()), |(name, pid)| write!(f, ", held by {name} (pid {pid})"))
    }
}

impl Facts for PortsExhausted {
    const CAUSE: Cause = Cause::PortsExhausted;

    fn explain(&self) -> Explanation {
        let Self { flow, place, ports } = self;
        let (first, last, size) = (ports.range.start(), ports.range.end(), ports.size());
        let (error, sockets) = match flow.asked.proto {
            Protocol::Tcp => ("EADDRNOTAVAIL", "ss -tanp"),
            _ => ("EAGAIN", "ss -uanp"),
        };
        Explanation::new(
            format!(
                "{place} has used up its local ports {first}-{last}, so it cannot connect to {}",
                flow.subject
            ),
            format!(
                "connect() to {} sent no packet; without a free port it fails with {error}",
                flow.asked.dst
            ),
            "a free port in ip_local_port_range",
        )
        .evidence([format!(
            "net.ipv4.ip_local_port_range = {first} {last}, and {} of its {size} ports are in use",
            ports.in_use
        )])
        .evidence(ports.holders.iter().map(Holder))
        .next(place.run(format!("{sockets}; sysctl net.ipv4.ip_local_port_range")))
    }
}
