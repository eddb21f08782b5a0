//! A backend that is gone, refuses, or has no room.

use std::net::SocketAddr;

use itertools::Itertools;

use super::{
    Case, RuleResult,
    case::{OrSkip, require},
    switch::possible_backends,
};
use crate::{
    facts::{
        Diagnosis,
        backend::{
            BackendDeparted, BackendOverloaded, BackendRefused, BackendUnreachable, Listing,
            Refusal,
        },
    },
    flows::{DropKind, Failure},
    model::{
        net::{NetnsId, Protocol},
        packet::{IcmpMeaning, Kind},
        query::Listeners,
        service::EndpointState,
    },
};

pub fn backend_unreachable(case: &Case<'_>) -> RuleResult {
    let mut results = possible_backends(case).into_iter().map(|backend| is_gone(case, backend));
    let diagnosis = results.find_map(Result::ok).or_skip()?;
    Ok(diagnosis.certain(case.flow.backend().is_some() || !case.flow.target.is_virtual()))
}

fn is_gone(case: &Case<'_>, backend: SocketAddr) -> RuleResult {
    let host = &case.world.host;
    let service = case.flow.target.service().or_skip()?;
    require(
        service.endpoint_at(backend.ip()).is_some()
            && case.node_of(backend.ip()) == Some(case.node()),
    )?;
    // If the pod answered or the packet entered it, the pod was there, and has ended only since.
    let answered = case.reply.is_some_and(|reply| !matches!(reply.kind(), Kind::Icmp(_)));
    let entered =
        case.is_in_handshake() && case.request.is_some_and(|request| request.entry().is_some());
    require(!host.owns(backend.ip()) && host.knows_every_pod() && !answered && !entered)?;
    let link = host.pod_with(backend.ip()).and_then(|pod| host.links.get(&pod.link));
    require(link.is_none_or(|link| !link.carrier))?;
    let node = case.world.cluster.node(case.node());
    require(node.is_none_or(|node| !node.addresses.contains(&backend.ip())))?;
    Ok(Diagnosis::of(BackendUnreachable {
        node: case.node().into(),
        service: service.name.clone(),
        backend: case.named(backend),
        listed_pod: service.endpoint_at(backend.ip()).and_then(|endpoint| endpoint.pod.clone()),
        dead_link: link.map(|link| link.name.clone()),
    }))
}

/// Finds a backend on another node that had ended before its endpoint was removed.
pub fn backend_departed(case: &Case<'_>) -> RuleResult {
    let removed_after = case.flow.backend_delisted.or_skip()? - case.flow.started;
    let is_unreachable = case.reply.is_some_and(|reply| {
        matches!(reply.kind(), Kind::Icmp(icmp) if icmp.meaning() == IcmpMeaning::HostUnreachable)
    });
    require(case.peer().is_some() && (case.is_silence() || is_unreachable))?;
    Ok(Diagnosis::of(BackendDeparted { flow: case.facts(), removed_after }).certain(is_unreachable))
}

/// The namespace of a backend that is on this node.
fn local_backend(case: &Case<'_>) -> Option<NetnsId> {
    let (host, ip) = (&case.world.host, case.flow.destination().ip());
    host.pod_with(ip).map(|pod| pod.netns).or_else(|| host.owns(ip).then(|| case.node_netns()))
}

pub fn backend_refused(case: &Case<'_>) -> RuleResult {
    require(case.failure == Failure::Refused && case.loss().is_none())?;
    let (backend, proto) = (case.flow.destination(), case.flow.proto());
    let how = match case.reply.map(|reply| reply.kind()) {
        Some(Kind::Icmp(icmp)) => {
            // A closed TCP port answers with a reset, so this ICMP error would be a firewall's.
            let from_backend = [backend.ip(), case.flow.asked.dst.ip()].contains(&icmp.sender);
            require(
                proto == Protocol::Udp
                    && from_backend
                    && icmp.meaning() == IcmpMeaning::PortUnreachable,
            )?;
            Refusal::Icmp(icmp)
        }
        Some(_) => Refusal::Reset,
        None => {
            let hop = case.request.and_then(|request| request.no_socket_drop()).or_skip()?;
            // TCP drops much else in the same function, and would have answered with a reset.
            require(
                proto == Protocol::Udp || hop.drop().is_some_and(|drop| drop.reason.is_some()),
            )?;
            Refusal::NoSocket
        }
    };
    let netns = local_backend(case);
    let listeners = netns.map(|netns| case.ask(Listeners { netns, proto })).transpose()?.flatten();
    let listeners = listeners.map(|listeners| {
        let nearest = |at: &SocketAddr| (at.port() != backend.port(), at.port(), at.ip());
        listeners.iter().map(|listener| listener.address).sorted_by_key(nearest).collect()
    });
    let place = netns.map(|netns| case.place(netns));
    let endpoint = case.flow.target.service().and_then(|service| service.endpoint_at(backend.ip()));
    let removed_after = case.flow.backend_delisted.map(|time| time - case.flow.started);
    let listing =
        endpoint.filter(|e| e.state == EndpointState::Ready).map(|_| Listing { removed_after });
    Ok(Diagnosis::of(BackendRefused { flow: case.facts(), listing, how, place, listeners }))
}

/// Finds a backend whose accept queue is full. The kernel then ignores SYNs, and often reports no
/// drop.
pub fn backend_overloaded(case: &Case<'_>) -> RuleResult {
    require(
        case.failure == Failure::Silent
            && case.flow.proto() == Protocol::Tcp
            && case.reply.is_none(),
    )?;
    require(case.loss().is_none_or(|loss| loss.kind == DropKind::ListenOverflow))?;
    let (backend, netns) = (case.flow.destination(), local_backend(case).or_skip()?);
    let listeners = case.ask(Listeners { netns, proto: Protocol::Tcp })?.or_skip()?;
    let full = listeners.iter().find(|listener| {
        let ip = listener.address.ip();
        listener.address.port() == backend.port()
            && (ip.is_unspecified() || ip == backend.ip())
            && listener.queued > listener.backlog
    });
    let (backend, place) = (case.named(backend), case.place(netns));
    Ok(Diagnosis::of(BackendOverloaded { backend, place, listener: *full.or_skip()? }))
}
