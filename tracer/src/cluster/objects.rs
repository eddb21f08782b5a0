//! The few fields of Kubernetes objects that viptrace needs. All others are ignored.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use itertools::Itertools;
use serde_json::Value;
use tracer_core::model::{
    cluster::{MESH_PROXIES, Node, Owner, OwnerKind, Pod, Policy},
    net::Family,
    service::{
        Endpoint, EndpointDetails, EndpointState, LastChanges, Name, Service, ServiceDetails,
        ServicePort,
    },
};

use super::{fields::Fields, kind::Kind, policies};

#[derive(PartialEq)]
pub enum Object {
    Service(Box<Service>),
    Slice {
        /// Its name and family: a hand-made file may use one name for both.
        id: Box<str>,
        service: Name,
        endpoints: Box<[Endpoint]>,
        /// When it last changed, in seconds since the Unix epoch.
        changed: Option<u64>,
    },
    /// A pod. None if it has finished, since its address may be another pod's by now.
    Pod(Name, Option<Arc<Pod>>),
    Node(Box<Node>),
    Policy(Kind, Box<Policy>),
    Ranges(Name, Vec<IpNet>),
}

impl Object {
    /// None for a kind that is not needed, or is another API group's of the same name.
    pub fn read(kind: &str, value: Value) -> Result<Option<Self>> {
        let group = Kind::group_in(value.get("apiVersion"));
        Kind::named(kind, group).map(|kind| Self::of_kind(kind, &value)).transpose()
    }

    pub fn of_kind(kind: Kind, value: &Value) -> Result<Self> {
        let object = Fields(value);
        let name =
            object.text("/metadata/name").with_context(|| format!("a {kind} has no name"))?;
        let name =
            Name::new(&object.text("/metadata/namespace").unwrap_or("default".into()), &name);
        let read = match kind {
            Kind::Service => service(name.clone(), object),
            Kind::Pod => pod(name.clone(), object),
            Kind::Node => node(name.clone(), object),
            Kind::EndpointSlice => slice(name.clone(), object),
            Kind::ServiceCIDR => ranges(name.clone(), object),
            _ => policies::read(kind, name.clone(), object).map(|it| Self::Policy(kind, it.into())),
        };
        read.with_context(|| {
            format!("{kind} {}", if kind == Kind::Node { name.name() } else { name.as_str() })
        })
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Service(_) => Kind::Service,
            Self::Slice { .. } => Kind::EndpointSlice,
            Self::Pod(..) => Kind::Pod,
            Self::Node(_) => Kind::Node,
            Self::Policy(kind, _) => *kind,
            Self::Ranges(..) => Kind::ServiceCIDR,
        }
    }

    /// The object's identity among the objects of its kind.
    pub fn identity(&self) -> String {
        match self {
            Self::Slice { id, service, .. } => format!("{service} {id}"),
            Self::Node(node) => node.name.clone(),
            Self::Service(service) => service.name.to_string(),
            Self::Policy(_, policy) => policy.name.to_string(),
            Self::Pod(name, _) | Self::Ranges(name, _) => name.to_string(),
        }
    }

    /// The Service that the object is, or that it is an EndpointSlice of.
    pub fn service(&self) -> Option<&Name> {
        match self {
            Self::Service(service) => Some(&service.name),
            Self::Slice { service, .. } => Some(service),
            _ => None,
        }
    }
}

fn service(name: Name, object: Fields<'_>) -> Result<Object> {
    let mut ports = Vec::new();
    for port in object.each("/spec/ports") {
        let number = port.get("/port")?.context("a port has no number")?;
        let node_port = port.get("/nodePort")?.filter(|port| *port != 0);
        let name = port.text("/name").unwrap_or_default();
        ports.extend(port.protocol().map(|proto| ServicePort {
            name,
            proto,
            port: number,
            node_port,
        }));
    }
    ports.shrink_to_fit();
    Ok(Object::Service(Box::new(Service {
        name,
        cluster_ips: object.parsed("/spec/clusterIPs", "", Some("/spec/clusterIP"))?,
        external_ips: object.parsed("/spec/externalIPs", "", None)?,
        load_balancer_ips: object.parsed("/status/loadBalancer/ingress", "/ip", None)?,
        source_ranges: object.parsed("/spec/loadBalancerSourceRanges", "", None)?,
        ports,
        selector: object.labels("/spec/selector"),
        internal_local: object.is("/spec/internalTrafficPolicy", "Local"),
        external_local: object.is("/spec/externalTrafficPolicy", "Local"),
        endpoints: None,
        details: service_details(object),
    })))
}

fn service_details(object: Fields<'_>) -> ServiceDetails {
    const TOPOLOGY: [&str; 2] =
        ["service.kubernetes.io/topology-mode", "service.kubernetes.io/topology-aware-hints"];
    const CUSTOMISING: [&str; 8] = [
        "service.cilium.io/global",
        "io.cilium/global-service",
        "service.cilium.io/type",
        "service.cilium.io/node",
        "service.cilium.io/node-selector",
        "service.cilium.io/proxy-delegation",
        "kube-router.io/service.local",
        "kube-router.io/service.skiplbips",
    ];
    let has_any = |keys: &[&str]| {
        let annotations = object.at("/metadata/annotations").unwrap_or(&Value::Null);
        let mut values = keys.iter().filter_map(|key| annotations.get(key));
        values.any(|value| {
            !matches!(value.as_str(), Some("false" | "Disabled" | "disabled" | "none"))
        })
    };
    let proxied =
        object.each("/status/loadBalancer/ingress").filter(|it| it.is("/ipMode", "Proxy"));
    ServiceDetails {
        has_other_proxy: object
            .at("/metadata/labels/service.kubernetes.io~1service-proxy-name")
            .is_some(),
        proxied_ips: proxied
            .filter_map(|ingress| ingress.text("/ip")?.trim().parse().ok())
            .collect(),
        prefers_near: object.text("/spec/trafficDistribution").is_some() || has_any(&TOPOLOGY),
        is_customised: has_any(&CUSTOMISING),
        changed: LastChanges { service: last_change(object), endpoints: None },
        external_name: object
            .text("/spec/externalName")
            .filter(|_| object.is("/spec/type", "ExternalName"))
            .map(Into::into),
    }
}

/// The latest of an object's timestamps. A writer that owns only its labels and annotations does
/// not count.
fn last_change(object: Fields<'_>) -> Option<u64> {
    const TRIGGER: &str = "/metadata/annotations/endpoints.kubernetes.io~1last-change-trigger-time";
    let owns_content = |writer: &Fields<'_>| {
        let owned = writer.at("/fieldsV1").and_then(Value::as_object);
        owned.is_none_or(|fields| fields.keys().any(|key| key != "f:metadata"))
    };
    let written =
        object.each("/metadata/managedFields").filter(owns_content).map(|it| it.time("/time"));
    written.chain(["/metadata/creationTimestamp", TRIGGER].map(|at| object.time(at))).max()?
}

fn endpoint_details(endpoint: Fields<'_>, is_first_address: bool) -> Option<Box<EndpointDetails>> {
    let names = |list| endpoint.each(list).filter_map(|hint| hint.text("/name")).collect();
    let is_published_early =
        endpoint.is("/conditions/ready", "true") && endpoint.is("/conditions/serving", "false");
    let details = EndpointDetails {
        for_zones: names("/hints/forZones"),
        for_nodes: names("/hints/forNodes"),
        is_optional: !is_first_address
            || endpoint.is("/conditions/terminating", "true")
            || is_published_early,
    };
    (details != EndpointDetails::default()).then(|| details.into())
}

fn slice(name: Name, object: Fields<'_>) -> Result<Object> {
    let owner = object.text("/metadata/labels/kubernetes.io~1service-name").unwrap_or_default();
    let mut endpoints = Vec::new();
    for endpoint in object.each("/endpoints").filter(|_| !object.is("/addressType", "FQDN")) {
        // An absent condition is unknown, which the API says to read as ready.
        let state = match (endpoint.get("/conditions/ready")?, endpoint.get("/conditions/serving")?)
        {
            (None | Some(true), _) => EndpointState::Ready,
            (_, None | Some(true)) if endpoint.is("/conditions/terminating", "true") => {
                EndpointState::Draining
            }
            _ => EndpointState::NotReady,
        };
        let namespace = endpoint.text("/targetRef/namespace").unwrap_or(name.namespace().into());
        let pod =
            endpoint.text("/targetRef/name").filter(|_| endpoint.is("/targetRef/kind", "Pod"));
        let node: Option<Arc<str>> = endpoint.text("/nodeName").map(Into::into);
        let pod = pod.map(|pod| Name::new(&namespace, &pod));
        for (at, ip) in endpoint.parsed::<IpAddr>("/addresses", "", None)?.into_iter().enumerate() {
            for port in object.each("/ports") {
                let (Some(number), Some(proto)) = (port.get("/port")?, port.protocol()) else {
                    continue;
                };
                endpoints.push(Endpoint {
                    address: SocketAddr::new(ip, number),
                    proto,
                    port_name: port.text("/name").unwrap_or_default().into(),
                    state,
                    node: node.clone(),
                    pod: pod.clone(),
                    details: endpoint_details(endpoint, at == 0),
                });
            }
        }
    }
    let listed = endpoints.first().map(|endpoint| Family::of(endpoint.address.ip()).to_string());
    let id =
        format!("{} {}", name.name(), object.text("/addressType").or(listed).unwrap_or_default());
    let (id, endpoints) = (id.as_str().into(), endpoints.into());
    Ok(Object::Slice {
        id,
        service: Name::new(name.namespace(), &owner),
        endpoints,
        changed: last_change(object),
    })
}

fn pod(name: Name, object: Fields<'_>) -> Result<Object> {
    const SANDBOXES: [&str; 4] = ["kata", "gvisor", "runsc", "firecracker"];
    if object.is("/status/phase", "Succeeded") || object.is("/status/phase", "Failed") {
        return Ok(Object::Pod(name, None));
    }
    let labels = object.labels("/metadata/labels");
    let mut containers = object.each("/spec/containers").chain(object.each("/spec/initContainers"));
    let statuses = object.each("/status/containerStatuses");
    let ready = object.each("/status/conditions").find(|condition| condition.is("/type", "Ready"));
    let containers_ready = || {
        statuses.clone().next().is_some()
            && statuses.clone().all(|status| status.is("/ready", "true"))
    };
    let all_statuses = statuses.clone().chain(object.each("/status/initContainerStatuses"));
    let restarts: Vec<Option<u32>> =
        all_statuses.map(|status| status.get("/restartCount")).try_collect()?;
    let runtime = object.text("/spec/runtimeClassName").unwrap_or_default();
    let pod = Pod {
        name: name.clone(),
        node: object.text("/spec/nodeName"),
        addresses: object.parsed("/status/podIPs", "/ip", Some("/status/podIP"))?,
        host_network: object.is("/spec/hostNetwork", "true"),
        ready: ready.map_or_else(containers_ready, |ready| {
            ready.is("/status", "True") || ready.is("/status", "true")
        }),
        terminating: object.at("/metadata/deletionTimestamp").is_some(),
        restarts: restarts.into_iter().flatten().fold(0, u32::saturating_add),
        created: object.time("/metadata/creationTimestamp"),
        meshed: containers
            .any(|container| MESH_PROXIES.iter().any(|proxy| container.is("/name", proxy)))
            || object.is("/metadata/annotations/ambient.istio.io~1redirection", "enabled"),
        sandboxed: SANDBOXES.iter().any(|sandbox| runtime.contains(sandbox))
            || labels.get("kubevirt.io").is_some_and(|role| role == "virt-launcher"),
        owner: owner(name.namespace(), object).map(Box::new),
        labels,
    };
    Ok(Object::Pod(name, Some(Arc::new(pod))))
}

fn owner(namespace: &str, pod: Fields<'_>) -> Option<Owner> {
    pod.each("/metadata/ownerReferences").find_map(|reference| {
        let name = reference.text("/name")?;
        let (kind, name) = OwnerKind::of_reference(&reference.text("/kind")?, &name)?;
        Some(Owner { kind, name: Name::new(namespace, name) })
    })
}

fn node(name: Name, object: Fields<'_>) -> Result<Object> {
    let internal =
        object.each("/status/addresses").filter(|address| address.is("/type", "InternalIP"));
    let addresses: Vec<Option<IpAddr>> =
        internal.map(|address| address.get("/address")).try_collect()?;
    Ok(Object::Node(Box::new(Node {
        name: name.name().into(),
        addresses: addresses.into_iter().flatten().collect(),
        pod_cidrs: object.parsed("/spec/podCIDRs", "", Some("/spec/podCIDR"))?,
        zone: object.text("/metadata/labels/topology.kubernetes.io~1zone"),
    })))
}

fn ranges(name: Name, object: Fields<'_>) -> Result<Object> {
    Ok(Object::Ranges(name, object.parsed("/spec/cidrs", "", None)?))
}
