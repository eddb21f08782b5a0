//! What the cluster says should happen. A kind that could not be read is `None`, never empty.

mod index;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

pub use index::{Cluster, FrontendKind, Target};
use ipnet::IpNet;

use super::{
    selector::{Labels, Selector},
    service::{Name, Service},
};

/// The start of the name of the pod that the plugin makes, on a node that has none to probe from.
pub const PROBE_POD: &str = "viptrace-probe";
/// The names of the containers that are a service mesh's proxy.
pub const MESH_PROXIES: [&str; 5] =
    ["istio-proxy", "linkerd-proxy", "envoy-sidecar", "consul-dataplane", "kuma-sidecar"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterState {
    pub services: Option<Vec<Arc<Service>>>,
    pub pods: Option<Vec<Arc<Pod>>>,
    pub nodes: Option<Vec<Node>>,
    pub policies: Option<Vec<Policy>>,
    pub service_cidrs: Vec<IpNet>,
    /// Set if this is state saved earlier, which may be out of date.
    pub age_s: Option<u64>,
    /// When such state was last known to be current, in seconds since the Unix epoch.
    pub read_at: Option<u64>,
    /// How it was got, unless from a file.
    pub origin: Option<Origin>,
    /// Where Services are unknown, the API Service as a pod's environment gives it.
    pub api_service: Option<Arc<Service>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    /// Such as "the API server at https://10.96.0.1".
    pub from: String,
    /// What it lacks and why, as sentences.
    pub gaps: Vec<String>,
}

/// What has changed in current state. A kind that is `None` has not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterChange {
    /// Each Service that has changed, or None if it is gone.
    pub services: BTreeMap<Name, Option<Arc<Service>>>,
    pub pods: Option<Vec<Arc<Pod>>>,
    pub nodes: Option<Vec<Node>>,
    pub policies: Option<Vec<Policy>>,
}

impl ClusterState {
    pub fn apply(&mut self, change: &ClusterChange) {
        if let Some(services) = &mut self.services {
            services.retain(|service| !change.services.contains_key(&service.name));
            services.extend(change.services.values().flatten().cloned());
        }
        self.pods = change.pods.clone().or(self.pods.take());
        self.nodes = change.nodes.clone().or(self.nodes.take());
        self.policies = change.policies.clone().or(self.policies.take());
    }

    /// The same state, as of `read_at`. Endpoints change too fast for old ones to be evidence.
    pub fn aged(mut self, read_at: u64, now: u64) -> Self {
        self.services
            .iter_mut()
            .flatten()
            .for_each(|service| Arc::make_mut(service).endpoints = None);
        Self { age_s: Some(now.saturating_sub(read_at)), read_at: Some(read_at), ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub name: Name,
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub labels: Labels,
    pub host_network: bool,
    pub ready: bool,
    pub terminating: bool,
    pub restarts: u32,
    /// Seconds since the Unix epoch.
    pub created: Option<u64>,
    /// A mesh's proxy takes its connections.
    pub meshed: bool,
    /// It runs in a virtual machine or a sandbox, with a network stack of its own.
    pub sandboxed: bool,
    pub owner: Option<Box<Owner>>,
}

impl Pod {
    /// Whether the kubelet runs it from a file, so that its Pod object only mirrors it.
    pub fn is_static(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.kind == OwnerKind::Node)
    }
}

/// What keeps a pod running. It is named in its pod's namespace.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub kind: OwnerKind,
    pub name: Name,
}

/// It prints as `kubectl` abbreviates it, and is read from any of `kubectl`'s spellings.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString)]
pub enum OwnerKind {
    #[strum(to_string = "deploy", serialize = "deployment", serialize = "deployments")]
    Deployment,
    #[strum(to_string = "ds", serialize = "daemonset", serialize = "daemonsets")]
    DaemonSet,
    #[strum(to_string = "sts", serialize = "statefulset", serialize = "statefulsets")]
    StatefulSet,
    #[strum(to_string = "node")]
    Node,
}

impl OwnerKind {
    /// Returns the owner's kind and name, from those in one of a pod's `ownerReferences`.
    pub fn of_reference<'a>(kind: &str, name: &'a str) -> Option<(Self, &'a str)> {
        Some(match kind {
            // A Deployment names each of its ReplicaSets after itself and a hash.
            "ReplicaSet" => (Self::Deployment, name.rsplit_once('-')?.0),
            "DaemonSet" => (Self::DaemonSet, name),
            "StatefulSet" => (Self::StatefulSet, name),
            "Node" => (Self::Node, name),
            _ => return None,
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    /// Its InternalIPs. An ExternalIP is often on no interface.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub zone: Option<String>,
}

impl Node {
    /// Whether it has a range of pod addresses in this family, and `ip` is outside it.
    pub fn excludes(&self, ip: IpAddr) -> bool {
        self.pod_cidrs.iter().any(|net| net.addr().is_ipv4() == ip.is_ipv4())
            && !self.pod_cidrs.iter().any(|net| net.contains(&ip))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub name: Name,
    pub pods: Selector,
    pub ingress: bool,
    pub egress: bool,
    /// None for a NetworkPolicy.
    pub kind: Option<PolicyKind>,
}

/// A kind of policy other than NetworkPolicy, and where one of that kind applies.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicyKind {
    /// As `kubectl` takes it, such as `egressfirewall.k8s.ovn.org`.
    pub resource: String,
    /// The namespaces that it selects. None if it applies in its own.
    pub namespaces: Option<Selector>,
}

impl Policy {
    pub fn selects(&self, pod: &Pod) -> bool {
        self.reaches(pod.name.namespace()) && self.pods.selects(&pod.labels)
    }

    /// Whether it may select a pod of which only the namespace and some labels are known.
    pub fn may_select(&self, namespace: &str, labels: &Labels) -> bool {
        self.reaches(namespace) && labels.iter().all(|(key, value)| self.pods.allows(key, value))
    }

    /// Whether it is of a kind of which only the namespace is read. It then claims neither direction,
    /// so that no drop is put down to it, although it may shut any pod there in or out.
    pub fn is_opaque(&self) -> bool {
        let groups = [".cilium.io", ".projectcalico.org"];
        self.kind.iter().any(|kind| groups.iter().any(|group| kind.resource.ends_with(group)))
    }

    /// Namespaces are not read, so a selector is tested only against a namespace's name.
    fn reaches(&self, namespace: &str) -> bool {
        match self.kind.as_ref().and_then(|kind| kind.namespaces.as_ref()) {
            Some(selector) => selector.allows("kubernetes.io/metadata.name", namespace),
            None => self.name.namespace() == namespace,
        }
    }
}
