//! Flows that the Service, or the pod's own proxy, could never have served.

use std::{net::SocketAddr, sync::Arc};

use super::{Command, Explanation, Facts, Few, NamedAddress, Place, some_of};
use crate::model::{
    cause::Cause,
    net::{Family, Tuple},
    service::{Name, Service},
    text::quoted,
};

pub fn list_endpoints(service: &Name) -> Command {
    let (namespace, name) = (quoted(service.namespace()), quoted(service.name()));
    Command::kubectl(format!(
        "get endpointslices -n {namespace} -l kubernetes.io/service-name={name}"
    ))
}

pub fn describe(service: &Name) -> Command {
    Command::kubectl(format!("describe service {}", service.as_arguments()))
}

fn failed(asked: &Tuple) -> String {
    format!("a flow to {}/{} failed", asked.dst, asked.proto)
}

#[derive(Debug)]
pub struct ProxyRefused {
    pub pod: Place,
    /// The packet's destination before and after the pod's own redirect.
    pub original: SocketAddr,
    pub redirected: SocketAddr,
    pub listeners: Option<Few<SocketAddr>>,
}

impl Facts for ProxyRefused {
    const CAUSE: Cause = Cause::ProxyRefused;

    fn explain(&self) -> Explanation {
        let Self { pod, original, redirected, listeners } = self;
        let port = redirected.port();
        Explanation::new(
            format!("{pod} redirects its traffic to port {port}, where no proxy is listening"),
            format!("the packet for {original} was redirected to {redirected} inside the pod, and refused"),
            format!("a sidecar or mesh proxy listening on port {port}"),
        )
        .evidence(listeners.iter().map(|addresses| format!("the pod listens on: {addresses}")))
        .next(pod.run("ss -ltun"))
    }
}

#[derive(Debug)]
pub struct NoSuchPort {
    pub asked: Tuple,
    /// None if no Service owns the address.
    pub service: Option<Arc<Service>>,
}

impl Facts for NoSuchPort {
    const CAUSE: Cause = Cause::NoSuchPort;

    fn explain(&self) -> Explanation {
        let asked @ Tuple { proto, dst, .. } = &self.asked;
        let Some(Service { name, ports, .. }) = self.service.as_deref() else {
            return Explanation::new(
                format!("{} is in the Service range, but no Service owns it", dst.ip()),
                failed(asked),
                "a flow to a Service's ClusterIP",
            )
            .next(Command::kubectl(format!("get services -A | grep -Fw {}", dst.ip())));
        };
        let ports = some_of(ports.iter().map(|port| format!("{}/{}", port.port, port.proto)));
        Explanation::new(
            format!("{name} has no port {}/{proto}; it has {ports}", dst.port()),
            failed(asked),
            "a flow to one of the Service's ports",
        )
        .next(Command::kubectl(format!("get service {} -o wide", name.as_arguments())))
    }
}

#[derive(Debug)]
pub struct NoEndpoints {
    pub asked: Tuple,
    pub service: Name,
    /// The Service's port, which is not the flow's if that went to a NodePort.
    pub port: u16,
    pub not_ready: Few<NamedAddress>,
}

impl Facts for NoEndpoints {
    const CAUSE: Cause = Cause::NoEndpoints;

    fn explain(&self) -> Explanation {
        let Self { asked, service, port, not_ready } = self;
        let family = Family::of(asked.dst.ip());
        Explanation::new(
            format!("{service} has no ready endpoint for port {port}"),
            failed(asked),
            "at least one ready endpoint",
        )
        .evidence([format!("{family} endpoints listed but not ready: {not_ready}")])
        .next(list_endpoints(service))
    }
}

#[derive(Debug)]
pub struct NoLocalEndpoints {
    pub asked: Tuple,
    pub node: String,
    pub service: Name,
    pub policy: TrafficPolicy,
    /// The node of each ready endpoint.
    pub elsewhere: Vec<Option<Arc<str>>>,
}

/// The field of a Service that keeps a flow on its node.
#[derive(Debug, strum::Display)]
pub enum TrafficPolicy {
    #[strum(to_string = "internalTrafficPolicy")]
    Internal,
    #[strum(to_string = "externalTrafficPolicy")]
    External,
}

impl Facts for NoLocalEndpoints {
    const CAUSE: Cause = Cause::NoEndpoints;

    fn explain(&self) -> Explanation {
        let Self { asked, node, service, policy, elsewhere } = self;
        let nodes = some_of(elsewhere.iter().map(|node| node.as_deref().unwrap_or("no node")));
        Explanation::new(
            format!("{service} has {policy}: Local, and no ready endpoint on {node}"),
            failed(asked),
            format!("a ready endpoint on {node}"),
        )
        .evidence([format!("its ready endpoints are on: {nodes}")])
        .next(list_endpoints(service))
    }
}
