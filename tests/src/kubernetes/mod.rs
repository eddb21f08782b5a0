//! A real Kubernetes in the lab's namespaces: a control plane, and nodes with kube-proxy and the CNI
//! plugins. The lab stands in for the kubelet, unless a guest starts one.

mod agent;
mod cilium;
mod control_plane;
mod custom_kinds;
mod kubelet;
mod plugin;
mod workload;

use std::{
    ffi::OsStr,
    net::SocketAddr,
    ops::Deref,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

pub use cilium::CiliumMode;
pub use control_plane::{ControlPlane, succeed};
pub use kubelet::{Kubelet, PAUSE};
pub use plugin::{Ended, Plugin};
use serde_json::json;
use simple_dns::RCODE;
pub use workload::{Pod, pod_object};

use crate::{
    API, Calls, DNS, Namespace, Process, Server, Tracer, WEB,
    cgroup::Cgroup,
    cluster::node_object,
    lab::{FORWARDING, fabric, plug, route_by_tunnel},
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
    /// Set if Cilium gives the pods their network.
    cilium: Option<cilium::Agent>,
    namespace: Namespace,
}

impl Node {
    /// A program that sees the node's own mounts, if it has any.
    fn program(&self, path: impl AsRef<OsStr>) -> Command {
        match &self.cilium {
            Some(agent) => agent.command(self, path),
            None => self.command(path),
        }
    }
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
    pub fabric: Namespace,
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
        let this = Self::without_network(mode, nodes);
        for node in &this.nodes {
            this.route_pods(node);
            this.restore_service_rules(node);
        }
        this.with_workload()
    }

    /// Gives a node a route to each other node's pods.
    fn route_pods(&self, node: &Node) {
        for peer in self.nodes.iter().map(|peer| peer.number).filter(|peer| *peer != node.number) {
            node.ip(&format!(
                "route add 10.244.{peer}.0/24 via 192.168.50.1{peer}\nroute add fd44:{peer}::/64 via fd50::1{peer}"
            ));
        }
    }

    /// Has the pods' traffic between nodes go through VXLAN, on port 8472.
    pub fn use_tunnels(&self) {
        for node in &self.nodes {
            let own = node.number;
            node.ip(&format!(
                "link add flannel.1 address 02:00:00:00:01:0{own} up type vxlan id 1 dstport 8472 local 192.168.50.1{own} nolearning
                address add 10.244.{own}.0/32 dev flannel.1
                address add fd44:{own}::/128 dev flannel.1"
            ));
            let peers = self.nodes.iter().map(|peer| peer.number).filter(|peer| *peer != own);
            peers.for_each(|peer| route_by_tunnel(node, peer));
        }
    }

    fn without_network(mode: &'static str, nodes: u8) -> Self {
        let fabric = fabric();
        let control = ControlPlane::start(&fabric);
        let node = |number: u8| {
            let namespace = Namespace::new();
            namespace.set(FORWARDING);
            namespace.set("bridge/bridge-nf-call-iptables=1 bridge/bridge-nf-call-ip6tables=1");
            plug(&namespace, &fabric, 10 + number, None);
            let mut object = node_object(number);
            object["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]);
            control.must("POST", "/api/v1/nodes", &object);
            control.host.ip(&format!("route add 10.244.{number}.0/24 via 192.168.50.1{number}"));
            Node {
                name: format!("n{number}"),
                number,
                proxy: Mutex::default(),
                cilium: None,
                namespace,
            }
        };
        let nodes = (1..=nodes).map(node).collect();
        Self { nodes, control, mode, cgroup: Cgroup::new(), fabric }
    }

    fn with_workload(self) -> (Self, Workload) {
        let client = self.pod(&self.nodes[0], "default/client", "client");
        let server = self.pod(&self.nodes[1], "default/server", "web");
        let resolver = Server::dns(&server, "[::]:53", |_| Some(RCODE::NameError));
        self.control.must(
            "POST",
            "/api/v1/namespaces/kube-system/pods",
            &workload::pod_object("dns", "dns", "n2"),
        );
        self.mark_running("kube-system/dns", &self.nodes[1], &server.ips);
        self.service(crate::Vip("default/web", WEB.1, WEB.2), "web");
        self.service(DNS, "dns");
        for node in &self.nodes {
            for (addresses, options) in
                [(&API.v4()[..], ""), (&WEB.both(), ""), (&DNS.both(), "--dns lab")]
            {
                wait_for("the Service rules", || {
                    self.call_on(node, node, addresses, &format!("{options} --wait 500"))
                        .all_answered()
                });
            }
        }
        (self, Workload { client, server, _resolver: resolver })
    }

    /// `options` are `lab-client`'s.
    pub fn call(&self, from: &Namespace, addresses: &[SocketAddr], options: &str) -> Calls {
        Calls::start(&self.cgroup, from, addresses, options)
    }

    /// Like [`Self::call`], for a client on a node that may have a cgroup of its own.
    pub fn call_on(
        &self,
        node: &Node,
        from: &Namespace,
        to: &[SocketAddr],
        options: &str,
    ) -> Calls {
        Calls::start(self.cgroup_of(node), from, to, options)
    }

    fn cgroup_of<'a>(&'a self, node: &'a Node) -> &'a Cgroup {
        node.cilium.as_ref().map_or(&self.cgroup, |agent| &agent.cgroup)
    }

    /// Starts `viptrace` on a node, with an administrator's credentials.
    #[track_caller]
    pub fn viptrace(&self, node: &Node, arguments: &str) -> Tracer {
        let mut command = node.program(crate::binary("viptrace"));
        command.args(arguments.split_whitespace()).args(["--node", &node.name]);
        command.arg("--kubeconfig").arg(self.control.file("kubeconfig"));
        command.arg("--cgroup").arg(&self.cgroup_of(node).path);
        command.arg("--cni-conf-dir").arg(self.control.file("cni"));
        Tracer::start(command, &self.control.file(""))
    }

    /// Ends kube-proxy, so that its rules stay as they are.
    pub fn stop_proxy(&self, node: &Node) {
        *node.proxy.lock().expect("no test has failed") = None;
    }

    pub fn cgroup(&self) -> &Path {
        &self.cgroup.path
    }

    /// Ends kube-proxy, which would repair them. The Node stays Ready.
    pub fn remove_service_rules(&self, node: &Node) {
        self.stop_proxy(node);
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
