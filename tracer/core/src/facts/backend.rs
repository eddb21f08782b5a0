//! A backend that is gone, refuses, or has no room.

use std::{net::SocketAddr, time::Duration};

use super::{Command, Explanation, Facts, Few, FlowFacts, NamedAddress, Place, service};
use crate::model::{
    cause::Cause,
    net::{Brief, Protocol},
    packet::Icmp,
    query::Listener,
    service::Name,
};

#[derive(Debug)]
pub struct BackendUnreachable {
    pub node: String,
    pub service: Name,
    pub backend: NamedAddress,
    /// The pod that the Service's endpoint names.
    pub listed_pod: Option<Name>,
    /// The node's interface to it, which is down. None if no namespace has its address.
    pub dead_link: Option<String>,
}

impl Facts for BackendUnreachable {
    const CAUSE: Cause = Cause::BackendUnreachable;

    fn explain(&self) -> Explanation {
        let Self { node, service, backend, listed_pod, dead_link } = self;
        Explanation::new(
            format!("{service} lists {backend} on {node}, but that pod is gone"),
            format!("packets for {} reached no pod", backend.address),
            "a running pod behind each listed endpoint",
        )
        .evidence([match dead_link {
            Some(link) => format!("its interface {link} is down"),
            None => format!("no pod namespace on {node} has {}", backend.address.ip()),
        }])
        .next(
            listed_pod
                .as_ref()
                .map(|pod| Command::kubectl(format!("describe pod {}", pod.as_arguments()))),
        )
        .next(service::list_endpoints(service))
    }
}

/// A backend on another node that fell silent, and that was then taken off its Service's list.
#[derive(Debug)]
pub struct BackendDeparted {
    pub flow: FlowFacts,
    /// The time from the flow's start until the endpoint was removed.
    pub removed_after: Duration,
}

impl Facts for BackendDeparted {
    const CAUSE: Cause = Cause::BackendUnreachable;

    fn explain(&self) -> Explanation {
        let FlowFacts { subject, destination, .. } = &self.flow;
        Explanation::new(
            format!("{destination} was gone while it was still listed as an endpoint of {subject}"),
            format!("packets for {} left this node, and reached no pod", destination.address),
            "an endpoint to be removed before its pod stops",
        )
        .evidence([format!("its endpoint was removed {} later", Brief(self.removed_after))])
        .next(
            destination
                .pod
                .as_ref()
                .map(|pod| Command::kubectl(format!("describe pod {}", pod.as_arguments()))),
        )
        .next(subject.service().map(service::list_endpoints))
    }
}

/// A backend that was a ready endpoint when a flow began.
#[derive(Clone, Copy, Debug)]
pub struct Listing {
    /// The time from the flow's start until it stopped being one, if it has.
    pub removed_after: Option<Duration>,
}

#[derive(Debug)]
pub struct BackendRefused {
    pub flow: FlowFacts,
    pub listing: Option<Listing>,
    pub how: Refusal,
    /// The backend's namespace, if that is on this node.
    pub place: Option<Place>,
    /// What listens there.
    pub listeners: Option<Few<SocketAddr>>,
}

#[derive(Debug)]
pub enum Refusal {
    Icmp(Icmp),
    Reset,
    /// The kernel found no socket, and no answer was seen.
    NoSocket,
}

impl Facts for BackendRefused {
    const CAUSE: Cause = Cause::BackendRefused;

    fn explain(&self) -> Explanation {
        let Self { flow, listing, how, place, listeners } = self;
        let (named, backend, proto) =
            (&flow.destination, flow.destination.address, flow.asked.proto);
        let list = if proto == Protocol::Sctp { "cat /proc/net/sctp/eps" } else { "ss -ltun" };
        let listening = place.as_ref().zip(listeners.as_ref());
        let describe = flow.subject.service().map(service::describe);
        let elsewhere = place.is_none() && describe.is_none();
        Explanation::new(
            match listing.and_then(|listing| listing.removed_after) {
                Some(delay) => format!(
                    "{named} was still listed when it refused {proto} port {}, and its endpoint was removed {} later",
                    backend.port(),
                    Brief(delay)
                ),
                None => format!("{named} refuses {proto} port {}; the path to it works", backend.port()),
            },
            match how {
                Refusal::Icmp(icmp) => format!("{backend} answered with {icmp}"),
                Refusal::Reset if proto == Protocol::Sctp => format!("{backend} answered the INIT with an ABORT"),
                Refusal::Reset => format!("{backend} answered the SYN with a reset"),
                Refusal::NoSocket => format!("the packet reached {backend} and found no socket"),
            },
            format!("a server listening on {backend}"),
        )
        .evidence(listening.map(|(place, addresses)| format!("{place} listens on: {addresses}")))
        .evidence(listing.map(|_| {
            format!("it was still listed as a ready endpoint of {} when it refused", flow.subject)
        }))
        .next(place.as_ref().map(|place| place.run(list)))
        .next(describe)
        .next(elsewhere.then(|| Command::on(backend.ip(), list)))
    }
}

#[derive(Debug)]
pub struct BackendOverloaded {
    pub backend: NamedAddress,
    pub place: Place,
    pub listener: Listener,
}

impl Facts for BackendOverloaded {
    const CAUSE: Cause = Cause::BackendOverloaded;

    fn explain(&self) -> Explanation {
        let Self { backend, place, listener: Listener { queued, backlog, .. } } = self;
        Explanation::new(
            format!("{backend} is not accepting: its queue holds {queued} connections, with a backlog of {backlog}"),
            format!("the SYN reached {} and got no answer", backend.address),
            "a server that accepts connections as they come",
        )
        .next(place.run(format!("ss -ltn sport = :{}", backend.address.port())))
    }
}
