//! A Service, its addresses and its endpoints.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use ipnet::IpNet;
use serde::Serialize;

use super::{
    net::{Family, Protocol},
    selector::Labels,
    text::quoted,
};

pub const API_PORT: u16 = 443;
const API_SERVICE: &str = "default/kubernetes";
/// The cluster's DNS Service: the usual name, then Kubespray's, RKE2's and OpenShift's.
const DNS_SERVICES: [&str; 4] = [
    "kube-system/kube-dns",
    "kube-system/coredns",
    "kube-system/rke2-coredns-rke2-coredns",
    "openshift-dns/dns-default",
];

/// `namespace/name`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or("", |(_, name)| name)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// How `kubectl` takes it.
    pub fn as_arguments(&self) -> String {
        format!("-n {} {}", quoted(self.namespace()), quoted(self.name()))
    }

    pub fn api_service() -> Self {
        Self(API_SERVICE.into())
    }

    pub fn is_api_service(&self) -> bool {
        self.as_str() == API_SERVICE
    }

    pub fn is_dns_service(&self) -> bool {
        DNS_SERVICES.contains(&self.as_str())
    }

    /// The API and DNS Services, which every pod needs.
    pub fn is_vital(&self) -> bool {
        self.is_api_service() || self.is_dns_service()
    }

    pub fn dns_services() -> impl Iterator<Item = Self> {
        DNS_SERVICES.into_iter().map(|name| Self(name.into()))
    }
}

/// Takes the text as it is, for a name that was stored.
impl From<Arc<str>> for Name {
    fn from(text: Arc<str>) -> Self {
        Self(text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl FromStr for Name {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let valid = |part: &str| !part.is_empty() && !part.contains(['/', ':']);
        let (namespace, name) = text.split_once('/').ok_or(())?;
        (valid(namespace) && valid(name)).then(|| Self(text.into())).ok_or(())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Service {
    pub name: Name,
    /// Empty for a headless or ExternalName Service.
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub load_balancer_ips: Vec<IpAddr>,
    pub source_ranges: Vec<IpNet>,
    pub ports: Vec<ServicePort>,
    pub selector: Labels,
    /// `internalTrafficPolicy: Local`
    pub internal_local: bool,
    /// `externalTrafficPolicy: Local`
    pub external_local: bool,
    /// None if EndpointSlices could not be read.
    pub endpoints: Option<Vec<Endpoint>>,
    pub details: ServiceDetails,
}

/// What decides how much of a Service a node must have programmed, and since when.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceDetails {
    /// It has the label `service.kubernetes.io/service-proxy-name`.
    pub has_other_proxy: bool,
    /// Its load-balancer addresses that have `ipMode: Proxy`, and so reach no node.
    pub proxied_ips: Vec<IpAddr>,
    /// It asks that endpoints near the client be preferred.
    pub prefers_near: bool,
    /// Its annotations let a CNI leave frontends out, or add backends from elsewhere.
    pub is_customised: bool,
    pub changed: LastChanges,
    /// For an ExternalName Service, the DNS name that it points to.
    pub external_name: Option<Arc<str>>,
}

/// When a Service's objects last changed, by their own timestamps, in seconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LastChanges {
    pub service: Option<u64>,
    pub endpoints: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub name: String,
    pub proto: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

/// One port of one endpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub proto: Protocol,
    pub port_name: Arc<str>,
    pub state: EndpointState,
    pub node: Option<Arc<str>>,
    pub pod: Option<Name>,
    /// None for most endpoints.
    pub details: Option<Box<EndpointDetails>>,
}

/// What lets a proxy treat an endpoint otherwise than its state says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EndpointDetails {
    /// The zones and the nodes that its topology hints name.
    pub for_zones: Vec<String>,
    pub for_nodes: Vec<String>,
    /// Some proxies have it and some do not: it is terminating or does not serve yet, or it is an endpoint's second address.
    pub is_optional: bool,
}

impl EndpointDetails {
    pub fn has_hints(&self) -> bool {
        !self.for_zones.is_empty() || !self.for_nodes.is_empty()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointState {
    Ready,
    /// Terminating and still serving. Proxies use it when none is ready.
    Draining,
    NotReady,
}

impl Service {
    /// Whether its clients go straight to its endpoints.
    pub fn is_headless(&self) -> bool {
        self.cluster_ips.is_empty() && self.details.external_name.is_none()
    }

    pub fn port(&self, proto: Protocol, port: u16) -> Option<&ServicePort> {
        self.ports.iter().find(|candidate| candidate.proto == proto && candidate.port == port)
    }

    /// Every listed endpoint of a port, in any state.
    pub fn endpoints_of<'a>(
        &'a self,
        port: &'a ServicePort,
        family: Family,
    ) -> impl Iterator<Item = &'a Endpoint> + Clone {
        self.endpoints.iter().flatten().filter(move |endpoint| {
            endpoint.proto == port.proto
                && *endpoint.port_name == port.name
                && Family::of(endpoint.address.ip()) == family
        })
    }

    pub fn endpoint_at(&self, ip: IpAddr) -> Option<&Endpoint> {
        self.endpoints.iter().flatten().find(|endpoint| endpoint.address.ip() == ip)
    }

    /// Its ClusterIPs, external addresses and load-balancer addresses.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.cluster_ips.iter().chain(&self.external_ips).chain(&self.load_balancer_ips).copied()
    }
}
