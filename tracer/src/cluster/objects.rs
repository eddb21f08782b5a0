//! The few fields of Kubernetes objects that viptrace needs. All others are ignored.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::UNIX_EPOCH,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracer_core::model::{
    cluster::{Node, Pod, Policy},
    net::{Family, Protocol},
    selector::{Labels, Operator, Requirement, Selector},
    service::{Endpoint, EndpointState, Name, Service, ServicePort},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
pub enum Kind {
    Service,
    EndpointSlice,
    Pod,
    Node,
    NetworkPolicy,
    ServiceCIDR,
}

impl Kind {
    pub fn group(self) -> &'static str {
        match self {
            Self::Service | Self::Pod | Self::Node => "",
            Self::EndpointSlice => "discovery.k8s.io",
            Self::NetworkPolicy | Self::ServiceCIDR => "networking.k8s.io",
        }
    }
}

#[derive(PartialEq)]
pub enum Object {
    Service(Box<Service>),
    Slice {
        /// Its name and family: a hand-made file may use one name for both.
        id: Box<str>,
        service: Name,
        endpoints: Box<[Endpoint]>,
    },
    /// A pod. None if it has finished, since its address may be another pod's by now.
    Pod(Name, Option<Arc<Pod>>),
    Node(Box<Node>),
    Policy(Box<Policy>),
    Ranges(Name, Vec<IpNet>),
}

impl Object {
    /// None for a kind that is not needed, or is another API group's of the same name.
    pub fn read(kind: &str, value: Value) -> Result<Option<Self>> {
        let version = value["apiVersion"].as_str();
        let group = version.map(|version| version.split_once('/').map_or("", |(group, _)| group));
        let ours =
            kind.parse().ok().filter(|kind: &Kind| group.is_none_or(|group| group == kind.group()));
        let read = match ours {
            Some(Kind::Service) => service,
            Some(Kind::Pod) => pod,
            Some(Kind::Node) => node,
            Some(Kind::EndpointSlice) => slice,
            Some(Kind::NetworkPolicy) => policy,
            Some(Kind::ServiceCIDR) => ranges,
            None => return Ok(None),
        };
        let object = Fields(&value);
        let name =
            object.text("/metadata/name").with_context(|| format!("a {kind} has no name"))?;
        let name =
            Name::new(&object.text("/metadata/namespace").unwrap_or("default".into()), &name);
        read(name.clone(), object).map(Some).with_context(|| {
            format!("{kind} {}", if kind == "Node" { name.name() } else { name.as_str() })
        })
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Service(_) => Kind::Service,
            Self::Slice { .. } => Kind::EndpointSlice,
            Self::Pod(..) => Kind::Pod,
            Self::Node(_) => Kind::Node,
            Self::Policy(_) => Kind::NetworkPolicy,
            Self::Ranges(..) => Kind::ServiceCIDR,
        }
    }

    /// The object's identity among the objects of its kind.
    pub fn identity(&self) -> String {
        match self {
            Self::Slice { id, service, .. } => format!("{service} {id}"),
            Self::Node(node) => node.name.clone(),
            Self::Service(service) => service.name.to_string(),
            Self::Policy(policy) => policy.name.to_string(),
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

/// Reads fields by JSON pointer. A null is the same as a missing field.
#[derive(Clone, Copy)]
struct Fields<'a>(&'a Value);

impl<'a> Fields<'a> {
    fn at(self, pointer: &str) -> Option<&'a Value> {
        self.0.pointer(pointer).filter(|value| !value.is_null())
    }

    fn get<T: DeserializeOwned>(self, pointer: &str) -> Result<Option<T>> {
        let value = self.at(pointer).map(|value| {
            T::deserialize(value).with_context(|| format!("{} is {value}", &pointer[1..]))
        });
        value.transpose()
    }

    fn text(self, pointer: &str) -> Option<String> {
        self.at(pointer).map(scalar).filter(|text| !text.is_empty())
    }

    fn is(self, pointer: &str, expected: &str) -> bool {
        self.text(pointer).is_some_and(|text| text == expected)
    }

    fn each(self, pointer: &str) -> impl Iterator<Item = Fields<'a>> + Clone + use<'a> {
        self.at(pointer).and_then(Value::as_array).into_iter().flatten().map(Fields)
    }

    fn labels(self, pointer: &str) -> Labels {
        let labels = self.at(pointer).and_then(Value::as_object).into_iter().flatten();
        BTreeMap::from_iter(labels.map(|(key, value)| (key.clone(), scalar(value)))).into()
    }

    /// The addresses or ranges in a list and in its older single field. `None` marks a headless Service.
    fn parsed<T: std::str::FromStr + PartialEq>(
        self,
        list: &str,
        item: &str,
        single: Option<&str>,
    ) -> Result<Vec<T>> {
        let texts = self
            .each(list)
            .filter_map(|entry| entry.text(item))
            .chain(single.and_then(|single| self.text(single)));
        let parse = |text: String| {
            text.trim()
                .parse()
                .ok()
                .with_context(|| format!("`{text}` in {} is not an address", &list[1..]))
        };
        let parsed: Result<Box<[T]>> =
            texts.unique().filter(|text| text != "None").map(parse).collect();
        parsed.map(Vec::from)
    }

    /// None for SCTP, which is not traced.
    fn protocol(self) -> Option<Protocol> {
        self.text("/protocol").map_or(Some(Protocol::Tcp), |protocol| protocol.parse().ok())
    }
}

/// YAML reads an unquoted `1` or `true` as what it looks like, even in a label.
fn scalar(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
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
    })))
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
        for ip in endpoint.parsed::<IpAddr>("/addresses", "", None)? {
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
                });
            }
        }
    }
    let listed = endpoints.first().map(|endpoint| Family::of(endpoint.address.ip()).to_string());
    let id =
        format!("{} {}", name.name(), object.text("/addressType").or(listed).unwrap_or_default());
    let (id, endpoints) = (id.as_str().into(), endpoints.into());
    Ok(Object::Slice { id, service: Name::new(name.namespace(), &owner), endpoints })
}

fn pod(name: Name, object: Fields<'_>) -> Result<Object> {
    const PROXIES: [&str; 5] =
        ["istio-proxy", "linkerd-proxy", "envoy-sidecar", "consul-dataplane", "kuma-sidecar"];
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
    let created = object
        .text("/metadata/creationTimestamp")
        .and_then(|time| humantime::parse_rfc3339_weak(&time).ok());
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
        created: created
            .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
            .map(|age| age.as_secs()),
        meshed: containers
            .any(|container| PROXIES.iter().any(|proxy| container.is("/name", proxy)))
            || object.is("/metadata/annotations/ambient.istio.io~1redirection", "enabled"),
        sandboxed: SANDBOXES.iter().any(|sandbox| runtime.contains(sandbox))
            || labels.get("kubevirt.io").is_some_and(|role| role == "virt-launcher"),
        labels,
    };
    Ok(Object::Pod(name, Some(Arc::new(pod))))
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
    })))
}

fn policy(name: Name, object: Fields<'_>) -> Result<Object> {
    let equal = |(key, value)| Requirement { key, operator: Operator::In, values: vec![value] };
    let mut requirements: Vec<Requirement> =
        object.get("/spec/podSelector/matchExpressions")?.unwrap_or_default();
    requirements.extend(object.labels("/spec/podSelector/matchLabels").iter().cloned().map(equal));
    let types: Vec<String> = object.get("/spec/policyTypes")?.unwrap_or_default();
    let has = |wanted: &str| types.iter().any(|kind| kind == wanted);
    Ok(Object::Policy(Box::new(Policy {
        name,
        pods: Selector(requirements),
        ingress: has("Ingress") || types.is_empty(),
        egress: has("Egress") || (types.is_empty() && object.each("/spec/egress").next().is_some()),
    })))
}

fn ranges(name: Name, object: Fields<'_>) -> Result<Object> {
    Ok(Object::Ranges(name, object.parsed("/spec/cidrs", "", None)?))
}
