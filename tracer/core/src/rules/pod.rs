//! Faults in the client's own namespace: a route past the node, and no free port.

use super::{
    Case, RuleResult,
    case::{OrSkip, require},
};
use crate::{
    facts::{
        Diagnosis,
        pod::{PodBypassesNode, PortsExhausted},
    },
    flows::{Client, Failure},
    model::{
        cause::Scope,
        cluster::FrontendKind,
        net::{DNS_PORT, Protocol},
        observation::Syscall,
        query::{LocalPorts, PodLink, PodLinks},
    },
};

/// Finds a pod that sends a ClusterIP out of its second network, where nothing translates it.
pub fn pod_bypasses_node(case: &Case<'_>) -> RuleResult {
    let (flow, host) = (case.flow, &case.world.host);
    let pod = flow.client.link().and_then(|link| host.pods.get(&link)).or_skip()?;
    let reached_node =
        flow.requests().any(|path| path.hops().any(|hop| hop.index() == Some(pod.link)));
    require(
        flow.target.frontend_kind() == Some(FrontendKind::ClusterIp) && case.is_in_handshake(),
    )?;
    require(pod.is_multihomed(flow.family()) && !reached_node)?;
    // Programs connect a UDP socket only to learn their own address, too.
    let has_sent = flow.call.as_ref().is_some_and(|call| call.syscall == Syscall::Sendmsg);
    require(!flow.is_only_a_call() || has_sent || flow.asked.dst.port() == DNS_PORT)?;

    let route = case.route_from(pod.netns, flow.destination().ip())?;
    let route = route.and_then(|route| route.as_ref().ok()).or_skip()?;
    let links = case.ask(PodLinks { netns: pod.netns })?.or_skip()?;
    let address = pod.address(flow.family()).or_skip()?;
    let to_node = links.iter().find(|link| link.addresses.contains(&address)).or_skip()?;
    let is_other = |link: &&PodLink| Some(link.index) == route.link && link.index != to_node.index;
    Ok(Diagnosis::of(PodBypassesNode {
        flow: case.facts(),
        pod: case.place(pod.netns),
        route: route.clone(),
        link: links.iter().find(is_other).or_skip()?.clone(),
        to_node: to_node.name.clone(),
    }))
}

/// Finds a `connect()` that had a route, and no free port.
pub fn ports_exhausted(case: &Case<'_>) -> RuleResult {
    let (flow, proto) = (case.flow, case.flow.proto());
    require(case.failure == Failure::NeverSent)?;
    let netns = flow.client_netns(case.world).or_skip()?;
    require(!case.route_from(netns, flow.asked.dst.ip())?.is_some_and(Result::is_err))?;
    let dst = (proto == Protocol::Tcp).then_some(flow.asked.dst);
    let ports = case.ask(LocalPorts { netns, proto, dst })?.or_skip()?;
    // A UDP call that sends nothing is usual, so only a range with no port left explains it. A TCP
    // port counts even if it is for another peer, since a socket load balancer may have changed ours.
    require(match proto {
        Protocol::Tcp => ports.is_nearly_all(ports.in_use),
        _ => ports.in_use >= ports.size(),
    })?;
    let facts =
        PortsExhausted { flow: case.facts(), place: case.place(netns), ports: ports.clone() };
    Ok(Diagnosis::of(facts)
        .scope(if flow.client == Client::Host { Scope::Node } else { Scope::Pod })
        .certain(ports.unusable >= ports.size()))
}
