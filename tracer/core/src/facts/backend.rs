//! A backend that is gone, refuses, or has no room.

use std::net::SocketAddr;

use super::{Explanation, Facts, Few, FlowFacts, NamedAddress, Place, service};
use crate::model::{cause::Cause, packet::Icmp, query::Listener, service::Name};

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
        .next(listed_pod.as_ref().map(|pod| format!("kubectl describe pod {}", pod.as_arguments())))
        .next(service::list_endpoints(service))
    }
}

#[derive(Debug)]
pub struct BackendRefused {
    pub flow: FlowFacts,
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
        let Self { flow, how, place, listeners } = self;
        let (named, backend, proto) =
            (&flow.destination, flow.destination.address, flow.asked.proto);
        let listening = place.as_ref().zip(listeners.as_ref());
        let describe = flow.subject.service().map(service::describe);
        let elsewhere = place.is_none() && describe.is_none();
        Explanation::new(
            format!("{named} refuses {proto} port {}; the path to it works", backend.port()),
            match how {
                Refusal::Icmp(icmp) => format!("{backend} answered with {icmp}"),
                Refusal::Reset => format!("{backend} answered the SYN with a reset"),
                Refusal::NoSocket => format!("the packet reached {backend} and found no socket"),
            },
            format!("a server listening on {backend}"),
        )
        .evidence(listening.map(|(place, addresses)| format!("{place} listens on: {addresses}")))
        .next(place.as_ref().map(|place| place.run("ss -ltun")))
        .next(describe)
        .next(elsewhere.then(|| format!("ss -ltun  # on {}", backend.ip())))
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
