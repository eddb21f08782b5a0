//! Cluster state. `api.json` holds one [`ClusterState`] in JSON, where the fields' names count too.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use tracer_core::model::{cluster, selector, service};

use super::{Stored, net::Protocol};

/// `namespace/name`.
pub type Name = String;
type Labels = BTreeMap<String, String>;
pub type Selector = Vec<Requirement>;

impl Stored<service::Name> for Name {
    fn store(name: &service::Name) -> Self {
        name.as_str().into()
    }

    fn load(self) -> service::Name {
        Arc::<str>::from(self).into()
    }
}

impl Stored<selector::Labels> for Labels {
    fn store(labels: &selector::Labels) -> Self {
        labels.iter().cloned().collect()
    }

    fn load(self) -> selector::Labels {
        self.into()
    }
}

impl Stored<selector::Selector> for Selector {
    fn store(selector: &selector::Selector) -> Self {
        Stored::store(&selector.0)
    }

    fn load(self) -> selector::Selector {
        selector::Selector(Stored::load(self))
    }
}

/// A Service that takes its stored form only while it is written or read. A copy of them all would double
/// what a large cluster takes.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
#[serde(into = "Service", from = "Service")]
pub struct OneOfMany(Arc<service::Service>);

impl From<OneOfMany> for Service {
    fn from(one: OneOfMany) -> Self {
        Stored::store(&*one.0)
    }
}

impl From<Service> for OneOfMany {
    fn from(service: Service) -> Self {
        Self(service.load())
    }
}

impl Stored<Arc<service::Service>> for OneOfMany {
    fn store(service: &Arc<service::Service>) -> Self {
        Self(service.clone())
    }

    fn load(self) -> Arc<service::Service> {
        self.0
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

stored! { cluster:
    struct ClusterState {
        services: Option<Vec<OneOfMany>>,
        pods: Option<Vec<Pod>>,
        nodes: Option<Vec<Node>>,
        policies: Option<Vec<Policy>>,
        service_cidrs: Vec<IpNet>,
        age_s: Option<u64>,
        #[serde(default)]
        read_at: Option<u64>,
        #[serde(default)]
        origin: Option<Origin>,
        #[serde(default)]
        api_service: Option<Service>,
    }

    struct Origin {
        from: String,
        gaps: Vec<String>,
    }

    struct ClusterChange {
        services: BTreeMap<Name, Option<Service>>,
        pods: Option<Vec<Pod>>,
        nodes: Option<Vec<Node>>,
        policies: Option<Vec<Policy>>,
    }

    struct Pod {
        name: Name,
        node: Option<String>,
        addresses: Vec<IpAddr>,
        labels: Labels,
        host_network: bool,
        ready: bool,
        terminating: bool,
        restarts: u32,
        created: Option<u64>,
        meshed: bool,
        sandboxed: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        owner: Option<Box<Owner>>,
    }

    struct Owner {
        kind: OwnerKind,
        name: Name,
    }

    enum OwnerKind {
        Deployment,
        DaemonSet,
        StatefulSet,
        Node,
    }

    struct Node {
        name: String,
        addresses: Vec<IpAddr>,
        pod_cidrs: Vec<IpNet>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        zone: Option<String>,
    }

    struct Policy {
        name: Name,
        pods: Selector,
        ingress: bool,
        egress: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        kind: Option<PolicyKind>,
    }

    struct PolicyKind {
        resource: String,
        namespaces: Option<Selector>,
    }
}

stored! { service:
    struct Service {
        name: Name,
        cluster_ips: Vec<IpAddr>,
        external_ips: Vec<IpAddr>,
        load_balancer_ips: Vec<IpAddr>,
        source_ranges: Vec<IpNet>,
        ports: Vec<ServicePort>,
        selector: Labels,
        internal_local: bool,
        external_local: bool,
        endpoints: Option<Vec<Endpoint>>,
        #[serde(default, skip_serializing_if = "is_default")]
        details: ServiceDetails,
    }

    #[derive(Default, PartialEq)]
    struct ServiceDetails {
        has_other_proxy: bool,
        proxied_ips: Vec<IpAddr>,
        prefers_near: bool,
        is_customised: bool,
        changed: LastChanges,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        external_name: Option<String>,
    }

    #[derive(Default, PartialEq)]
    struct LastChanges {
        service: Option<u64>,
        endpoints: Option<u64>,
    }

    struct ServicePort {
        name: String,
        proto: Protocol,
        port: u16,
        node_port: Option<u16>,
    }

    struct Endpoint {
        address: SocketAddr,
        proto: Protocol,
        port_name: String,
        state: EndpointState,
        node: Option<String>,
        pod: Option<Name>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        details: Option<Box<EndpointDetails>>,
    }

    struct EndpointDetails {
        for_zones: Vec<String>,
        for_nodes: Vec<String>,
        is_optional: bool,
    }

    enum EndpointState {
        Ready,
        Draining,
        NotReady,
    }
}

stored! { selector:
    struct Requirement {
        key: String,
        operator: Operator,
        #[serde(default)]
        values: Vec<String>,
    }

    enum Operator {
        In,
        NotIn,
        Exists,
        DoesNotExist,
    }
}
