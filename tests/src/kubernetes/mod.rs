//! A real Kubernetes in the lab's namespaces: a control plane, and nodes with kube-proxy and the CNI
//! plugins. The lab stands in for the kubelet, unless a guest starts one.

mod agent;
mod control_plane;
mod kubelet;
mod plugin;
mod workload;

use std::{
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
    sync::Mutex,
};

pub use control_plane::{ControlPlane, succeed};
pub use kubelet::{Kubelet, PAUSE};
pub use plugin::{Ended, Plugin};
use serde_json::json;
use simple_dns::RCODE;
pub use workload::Pod;

use crate::{
    API, Calls, DNS, Namespace, Process, Server, WEB,
    cgroup::Cgroup,
    cluster::node_object,
    lab::{FORWARDING, fabric, plug},
    wait_for,
};

/// One of the programs that `cargo xtask setup` gets from conda-forge.
pub fn tool(name: &str) -> PathBuf {
    let beside_build = || crate::binary("viptrace").with_file_name("../kubernetes/bin");
    Path::new(&std::env::var_os("LAB_KUBERNETES").map_or_else(beside_build, PathBuf::from))
        .join(name)
}

/// What keeps kube-proxy from changing settings of the whole kernel.
pub fn kube_proxy_arguments(node: &str, mode: &str) -> String {
    let own_score = std::fs::read_to_string("/proc/self/oom_score_adj").expect("/proc is mounted");
    format!(
        "--kubeconfig kubeconfig --hostname-override {node} --proxy-mode {mode} --cluster-cidr 10.244.0.0/16,fd44::/16 \
        --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
        --oom-score-adj={own_score}"
    )
}

/// 192.168.50.1N. n1 uses the bridge plugin, and the others ptp.
pub struct Node {
    pub name: String,
    pub number: u8,
    proxy: Mutex<Option<Process>>,
    namespace: Namespace,
}

impl Deref for Node {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

pub struct Kubernetes {
    pub nodes: Vec<Node>,
    pub control: ControlPlane,
    mode: &'static str,
    cgroup: Cgroup,
    _fabric: Namespace,
}

/// The pods that every test has.
pub struct Workload {
    /// On n1.
    pub client: Pod,
    /// On n2. It serves `default/web` and the DNS Service.
    pub server: Pod,
    _resolver: Server,
}

impl Kubernetes {
    /// `mode` is kube-proxy's.
    pub fn start(mode: &'static str, nodes: u8) -> (Self, Workload) {
        let fabric = fabric();
        let control = ControlPlane::start(&fabric);
        let node = |number: u8| {
            let namespace = Namespace::new();
            namespace.set(FORWARDING);
            namespace.set("bridge/bridge-nf-call-iptables=1 bridge/bridge-nf-call-ip6tables=1");
            plug(&namespace, &fabric, 10 + number, None);
            for peer in (1..=nodes).filter(|peer| *peer != number) {
                namespace.ip(&format!(
                    "route add 10.244.{peer}.0/24 via 192.168.50.1{peer}\nroute add fd44:{peer}::/64 via fd50::1{peer}"
                ));
            }
            let mut object = node_object(number);
            object["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]);
            control.must("POST", "/api/v1/nodes", &object);
            control.host.ip(&format!("route add 10.244.{number}.0/24 via 192.168.50.1{number}"));
            Node { name: format!("n{number}"), number, proxy: Mutex::default(), namespace }
        };
        let nodes = (1..=nodes).map(node).collect();
        let this = Self { nodes, control, mode, cgroup: Cgroup::new(), _fabric: fabric };
        this.nodes.iter().for_each(|node| this.restore_service_rules(node));

        let client = this.pod(&this.nodes[0], "default/client", "client");
        let server = this.pod(&this.nodes[1], "default/server", "web");
        let resolver = Server::dns(&server, "[::]:53", |_| Some(RCODE::NameError));
        this.control.must(
            "POST",
            "/api/v1/namespaces/kube-system/pods",
            &workload::pod_object("dns", "dns", "n2"),
        );
        this.mark_running("kube-system/dns", &server.ips);
        this.service(crate::Vip("default/web", WEB.1, WEB.2), "web");
        this.service(DNS, "dns");
        for node in &this.nodes {
            for (addresses, options) in
                [(&API.v4()[..], ""), (&WEB.both(), ""), (&DNS.both(), "--dns lab")]
            {
                wait_for("the Service rules", || {
                    this.call(node, addresses, &format!("{options} --wait 500")).all_answered()
                });
            }
        }
        (this, Workload { client, server, _resolver: resolver })
    }

    /// `options` are `lab-client`'s.
    pub fn call(&self, from: &Namespace, addresses: &[SocketAddr], options: &str) -> Calls {
        Calls::start(&self.cgroup, from, addresses, options)
    }

    pub fn cgroup(&self) -> &Path {
        &self.cgroup.path
    }

    /// Ends kube-proxy, which would repair them. The Node stays Ready.
    pub fn remove_service_rules(&self, node: &Node) {
        *node.proxy.lock().expect("no test has failed") = None;
        node.sh_both(match self.mode {
            "iptables" => "$iptables -t nat -F KUBE-SERVICES",
            _ => "nft flush map $(pick ip ip6) kube-proxy service-ips",
        });
    }

    pub fn restore_service_rules(&self, node: &Node) {
        let proxy =
            self.control.spawn(node, "kube-proxy", &kube_proxy_arguments(&node.name, self.mode));
        *node.proxy.lock().expect("no test has failed") = Some(proxy);
    }
}
