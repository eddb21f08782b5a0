//! The lab's Services, and the Kubernetes objects that describe them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde_json::{Value, json};

/// A Service's name, its number in the Service range, and its port.
#[derive(Clone, Copy, Debug)]
pub struct Vip(pub &'static str, pub u16, pub u16);

/// Served outside the nodes.
pub const API: Vip = Vip("default/kubernetes", 1, 443);
/// Served by web2.
pub const DNS: Vip = Vip("kube-system/kube-dns", 10, 53);
/// Served by web2, over TCP and UDP, and on NodePort 30080.
pub const WEB: Vip = Vip("shop/web", 80, 80);
/// Served by web1.
pub const LOCAL: Vip = Vip("shop/local", 81, 80);

impl Vip {
    pub fn ips(self) -> [IpAddr; 2] {
        let [high, low] = self.1.to_be_bytes();
        [
            Ipv4Addr::new(10, 96, high, low).into(),
            Ipv6Addr::new(0xfd96, 0, 0, 0, 0, 0, 0, self.1).into(),
        ]
    }

    pub fn both(self) -> [SocketAddr; 2] {
        self.ips().map(|ip| SocketAddr::new(ip, self.2))
    }

    pub fn v4(self) -> [SocketAddr; 1] {
        [self.both()[0]]
    }
}

#[derive(Clone, Debug)]
pub struct Backend {
    pub ips: [IpAddr; 2],
    pub pod: Option<String>,
    pub node: Option<String>,
    pub conditions: Value,
}

impl Backend {
    /// Host `number` in the pod range of node `node`, whether or not a pod has that address.
    pub fn at(node: u8, number: u8) -> Self {
        let ips = [
            Ipv4Addr::new(10, 244, node, number).into(),
            format!("fd44:{node}::{number}").parse().expect("an address"),
        ];
        Self {
            ips,
            pod: Some(format!("shop/pod-{node}-{number}")),
            node: Some(format!("n{node}")),
            conditions: json!({"ready": true}),
        }
    }

    /// Host `number` on the fabric.
    pub fn host(number: u8) -> Self {
        let ips = [
            Ipv4Addr::new(192, 168, 50, number).into(),
            format!("fd50::{number}").parse().expect("an address"),
        ];
        Self { ips, pod: None, node: None, conditions: json!({"ready": true}) }
    }

    pub fn port(&self, port: u16) -> [SocketAddr; 2] {
        self.ips.map(|ip| SocketAddr::new(ip, port))
    }
}

#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    pub vip: Vip,
    pub target_port: u16,
    pub protocols: Vec<&'static str>,
    pub node_port: Option<u16>,
    /// Load-balancer addresses.
    pub ingress: Vec<IpAddr>,
    /// What the cluster lists.
    pub endpoints: Vec<Backend>,
    /// What the nodes' rules say, where that differs.
    pub rules: Option<Vec<Backend>>,
    /// Nodes that have no rule for it.
    pub missing_on: Vec<&'static str>,
    /// False if only the nodes' rules have it, and the cluster file does not.
    pub is_listed: bool,
    /// Further fields of its spec.
    pub spec: Value,
}

impl Service {
    pub fn new(vip: Vip, endpoints: Vec<Backend>) -> Self {
        Self {
            name: vip.0.into(),
            vip,
            target_port: 8080,
            protocols: vec!["tcp"],
            node_port: None,
            ingress: Vec::new(),
            endpoints,
            rules: None,
            missing_on: Vec::new(),
            is_listed: true,
            spec: json!({}),
        }
    }

    /// The Service and its EndpointSlices.
    pub fn objects(&self) -> Vec<Value> {
        let (namespace, name) = self.name.split_once('/').expect("namespace/name");
        let ports = |port: u16, node_port: Option<u16>| -> Vec<Value> {
            let each = |proto: &&str| json!({"name": proto, "protocol": proto.to_uppercase(), "port": port, "targetPort": "main", "nodePort": node_port});
            self.protocols.iter().map(each).collect()
        };
        let mut spec = json!({"clusterIP": self.vip.ips()[0], "clusterIPs": self.vip.ips(), "ipFamilies": ["IPv4", "IPv6"], "ports": ports(self.vip.2, self.node_port)});
        merge(&mut spec, &self.spec);
        let ingress: Vec<Value> = self.ingress.iter().map(|ip| json!({"ip": ip})).collect();
        let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": namespace, "name": name},
            "spec": spec, "status": {"loadBalancer": {"ingress": ingress}}});
        let slice = |(family, kind): (usize, &str)| {
            let endpoint = |backend: &Backend| {
                let pod = backend.pod.as_ref().and_then(|pod| pod.split_once('/'));
                let target = pod.map(|(namespace, name)| json!({"kind": "Pod", "namespace": namespace, "name": name}));
                json!({"addresses": [backend.ips[family]], "conditions": backend.conditions, "nodeName": backend.node, "targetRef": target})
            };
            json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": kind,
                "metadata": {"namespace": namespace, "name": format!("{name}-{family}"), "labels": {"kubernetes.io/service-name": name}},
                "endpoints": self.endpoints.iter().map(endpoint).collect::<Vec<_>>(), "ports": ports(self.target_port, None)})
        };
        std::iter::once(service)
            .chain(["IPv4", "IPv6"].into_iter().enumerate().map(slice))
            .collect()
    }
}

pub(crate) fn merge(object: &mut Value, more: &Value) {
    for (key, value) in more.as_object().into_iter().flatten() {
        object[key] = value.clone();
    }
}

pub fn node_object(number: u8) -> Value {
    let addresses =
        Backend::host(10 + number).ips.map(|ip| json!({"type": "InternalIP", "address": ip}));
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{number}")},
        "spec": {"podCIDRs": [format!("10.244.{number}.0/24"), format!("fd44:{number}::/64")]}, "status": {"addresses": addresses}})
}

pub fn pod_object(backend: &Backend) -> Value {
    let created = humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string();
    let (namespace, name) =
        backend.pod.as_ref().and_then(|pod| pod.split_once('/')).expect("namespace/name");
    json!({"apiVersion": "v1", "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name, "labels": {"app": name}, "creationTimestamp": created},
        "spec": {"nodeName": backend.node},
        "status": {"phase": "Running", "podIPs": backend.ips.map(|ip| json!({"ip": ip})), "conditions": [{"type": "Ready", "status": "True"}]}})
}
