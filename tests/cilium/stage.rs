//! A cluster with Cilium, its workload, and the means to damage Cilium's maps.

use std::net::{IpAddr, SocketAddr};

use lab::{
    Calls, Run, Server, Tracer, Vip,
    kubernetes::{CiliumMode, Kubernetes, Node, Pod, Workload},
    wait_for,
};
use serde_json::{Value, json};
use simple_dns::RCODE;

/// Served by `local`, on n1. Both have a NodePort.
pub const LOCAL: Vip = Vip("default/local", 81, 80);
pub const LOCAL_DNS: Vip = Vip("default/local-dns", 82, 53);
pub const NODE_PORTS: [u16; 2] = [30080, 30053];
const MAPS: &str = "/sys/fs/bpf/tc/globals";

pub struct Stage {
    pub local: Pod,
    /// A further pod on n1. It is made early, since a new pod has the agent write its maps again.
    pub other: Pod,
    pub workload: Workload,
    pub cluster: Kubernetes,
    pub mode: CiliumMode,
    name: &'static str,
    _resolver: Server,
}

impl Stage {
    pub fn start(mode: CiliumMode, name: &'static str) -> Self {
        let small =
            "--bpf-ct-global-tcp-max=4096 --bpf-ct-global-any-max=4096 --bpf-nat-global-max=4096";
        let (cluster, workload) = Kubernetes::with_cilium(mode, small);
        let local = cluster.pod(&cluster.nodes[0], "default/local", "local");
        let other = cluster.pod(&cluster.nodes[0], "default/other", "other");
        let _resolver = Server::dns(&local, "[::]:53", |_| Some(RCODE::NameError));
        let ports =
            [json!({"port": 80, "targetPort": 8080}), json!({"port": 53, "protocol": "UDP"})];
        for ((vip, mut port), number) in [LOCAL, LOCAL_DNS].into_iter().zip(ports).zip(NODE_PORTS) {
            port["nodePort"] = number.into();
            cluster.service_with(
                vip,
                "local",
                &json!({"spec": {"type": "NodePort", "ports": [port]}}),
            );
        }
        let stage = Self { local, other, workload, cluster, mode, name, _resolver };
        wait_for("the Services", || {
            stage.call(&lab::WEB.both(), "--wait 500").all_answered()
                && stage.call(&LOCAL_DNS.both(), "--dns lab --wait 500").all_answered()
                && stage.call_from_outside(11, NODE_PORTS[1], "--dns lab --wait 500").all_answered()
                && stage.call_from_outside(12, NODE_PORTS[1], "--dns lab --wait 500").all_answered()
        });
        stage
    }

    pub fn n1(&self) -> &Node {
        &self.cluster.nodes[0]
    }

    pub fn n2(&self) -> &Node {
        &self.cluster.nodes[1]
    }

    /// Starts viptrace on n1. Faults here follow their Services closely, so no lag is allowed.
    pub fn viptrace(&self, arguments: &str) -> Tracer {
        self.cluster.viptrace(self.n1(), &format!("{arguments} --rule-lag 0s"))
    }

    /// A call from the client pod on n1.
    pub fn call(&self, to: &[SocketAddr], options: &str) -> Calls {
        self.cluster.call_on(self.n1(), &self.workload.client, to, options)
    }

    pub fn call_from_outside(&self, host: u8, port: u16, options: &str) -> Calls {
        self.cluster.call(&self.cluster.control.host, &lab::Backend::host(host).port(port), options)
    }

    pub fn keep(&self, run: &Run, name: &str) {
        run.keep_as(&format!("{name}-{}", self.name));
    }

    /// Applies a CiliumNetworkPolicy with this spec until the result is dropped.
    pub fn policy(&self, spec: &Value) -> Undo<'_> {
        const POLICIES: &str = "/apis/cilium.io/v2/namespaces/default/ciliumnetworkpolicies";
        let policy = json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNetworkPolicy",
            "metadata": {"name": "lab"}, "spec": spec});
        self.cluster.control.must("POST", POLICIES, &policy);
        Undo(Box::new(|| {
            self.cluster.control.must("DELETE", &format!("{POLICIES}/lab"), &Value::Null);
            wait_for("the policy to end", || {
                self.call(&[lab::WEB.both(), LOCAL.both()].concat(), "--wait 500").all_answered()
            });
        }))
    }
}

/// Runs a step when it is dropped, unless a test has failed.
pub struct Undo<'a>(Box<dyn Fn() + 'a>);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0();
        }
    }
}

/// One entry of a pinned map.
pub struct MapEntry<'a> {
    node: &'a Node,
    /// As `bpftool map` takes the map and the key.
    place: String,
}

fn words(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte} ")).collect()
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

impl<'a> MapEntry<'a> {
    pub fn new(node: &'a Node, map: &str, key: &[u8]) -> Self {
        Self { node, place: format!("pinned {MAPS}/{map} key {}", words(key)) }
    }

    /// Slot zero is the frontend itself. Later releases put the protocol in the key.
    pub fn slot(node: &'a Node, frontend: SocketAddr, slot: u8) -> Self {
        let map =
            if frontend.is_ipv4() { "cilium_lb4_services_v2" } else { "cilium_lb6_services_v2" };
        let entry = |proto: u8| {
            let key = [
                &octets(frontend.ip())[..],
                &frontend.port().to_be_bytes(),
                &[slot, 0, proto, 0, 0, 0],
            ];
            Self::new(node, map, &key.concat())
        };
        let mut found = None;
        wait_for("the slot", || {
            found = [0, 6, 17].map(entry).into_iter().find(|entry| !entry.value().is_empty());
            found.is_some()
        });
        found.unwrap()
    }

    pub fn endpoint(node: &'a Node, pod: &Pod) -> Self {
        Self::new(
            node,
            "cilium_lxc",
            &[&octets(pod.ips[0].min(pod.ips[1]))[..], &[0; 12], &[1, 0, 0, 0]].concat(),
        )
    }

    pub fn ipcache(node: &'a Node, pod: &Pod) -> Self {
        let map = node.in_agent(&format!("cd {MAPS}; ls cilium_ipcache* | tail -1"));
        let key = [&[64, 0, 0, 0, 0, 0, 0, 1][..], &octets(pod.ips[0].min(pod.ips[1])), &[0; 12]];
        Self::new(node, map.trim(), &key.concat())
    }

    /// Empty if there is no such entry.
    pub fn value(&self) -> Vec<u8> {
        let said = self.node.in_agent(&format!("bpftool -j map lookup {} || true", self.place));
        let said: Value = serde_json::from_str(&said).unwrap_or_default();
        let byte = |text: &Value| u8::from_str_radix(&text.as_str().unwrap()[2..], 16).unwrap();
        said["value"].as_array().into_iter().flatten().map(byte).collect()
    }

    pub fn delete(&self) {
        self.node.in_agent(&format!("bpftool map delete {}", self.place));
    }

    /// Gives it another value, or none, until the result is dropped.
    pub fn change(self, value: Option<&[u8]>) -> Undo<'a> {
        let old = self.value();
        let set = |this: &Self, value: &[u8]| {
            this.node.in_agent(&format!(
                "bpftool map update {} value {}",
                this.place,
                words(value)
            ));
        };
        value.map_or_else(|| self.delete(), |value| set(&self, value));
        Undo(Box::new(move || set(&self, &old)))
    }
}
