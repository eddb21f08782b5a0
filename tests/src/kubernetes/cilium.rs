//! Real Cilium as the nodes' network. Its programs are in the folder that `LAB_CILIUM` names, laid
//! out as in its own image.
//!
//! Left to itself, an agent attaches to the root cgroup, writes kernel-wide settings and loads
//! modules. So each runs in a mount namespace in which it can do none of that.

use std::{
    ffi::OsStr,
    fs,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::{Kubernetes, Node, Workload, succeed};
use crate::{Namespace, Process, cgroup::Cgroup, holds_soon};

/// The kinds that an agent waits for, with their versions and whether they are namespaced. Its
/// operator would define them.
const KINDS: [(&str, &str, bool); 9] = [
    ("CiliumNetworkPolicy", "v2", true),
    ("CiliumClusterwideNetworkPolicy", "v2", false),
    ("CiliumEndpoint", "v2", true),
    ("CiliumIdentity", "v2", false),
    ("CiliumNode", "v2", false),
    ("CiliumCIDRGroup", "v2alpha1", false),
    ("CiliumPodIPPool", "v2alpha1", false),
    ("CiliumLoadBalancerIPPool", "v2alpha1", false),
    ("CiliumL2AnnouncementPolicy", "v2alpha1", false),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CiliumMode {
    /// Services are translated at `connect()`, and pods' packets go through VXLAN.
    SocketVxlan,
    /// Pods' Services are translated at tc, and their packets go past the node's stack.
    TcHostRouting,
    /// Services are translated at `connect()`, and the nodes route pods' packets as they are.
    Native,
    /// kube-proxy translates for the host and for outside clients.
    BesideKubeProxy,
}

impl CiliumMode {
    fn arguments(self) -> &'static str {
        match self {
            Self::SocketVxlan => "--kube-proxy-replacement=true",
            Self::TcHostRouting => {
                "--kube-proxy-replacement=true --bpf-lb-sock-hostns-only --enable-bpf-masquerade"
            }
            Self::Native => {
                "--kube-proxy-replacement=true --routing-mode=native --auto-direct-node-routes \
                --ipv4-native-routing-cidr=10.244.0.0/16 --ipv6-native-routing-cidr=fd44::/16"
            }
            Self::BesideKubeProxy => "--kube-proxy-replacement=false",
        }
    }
}

fn image(path: &str) -> PathBuf {
    let folder = std::env::var_os("LAB_CILIUM").expect("run `cargo xtask test-cilium DIR`");
    PathBuf::from(folder).join(path)
}

/// The CNI configuration, and the folder of its plugin.
pub(super) fn cni() -> (Value, PathBuf) {
    (json!({"cniVersion": "1.0.0", "name": "cilium", "type": "cilium-cni"}), image("opt/cni/bin"))
}

/// One node's agent, with its mounts and its cgroup.
pub(super) struct Agent {
    process: Option<Process>,
    mounts: Process,
    pub cgroup: Cgroup,
}

impl Agent {
    fn confined(node: &Namespace) -> Self {
        let cgroup = Cgroup::new();
        let script = format!(
            "for part in kernel vm fs; do mount --bind -o ro /proc/sys/$part /proc/sys/$part; done
            mount -t tmpfs run /run; mount -t bpf bpf /sys/fs/bpf
            mkdir -p /run/bin /run/cilium/cgroupv2; ln -s /bin/true /run/bin/modprobe
            mount --bind {} /run/cilium/cgroupv2
            echo confined; exec cat",
            cgroup.path.display()
        );
        let mut command = node.command("unshare");
        command.args(["--mount", "sh", "-ec", &script]);
        let mut mounts = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let said = BufReader::new(mounts.0.stdout.take().expect("a pipe")).lines().next();
        assert_eq!(said.and_then(Result::ok).as_deref(), Some("confined"));
        Self { process: None, mounts, cgroup }
    }

    pub fn command(&self, node: &Namespace, program: impl AsRef<OsStr>) -> Command {
        let own = ["usr/bin", "usr/local/bin"].map(|folder| image(folder).display().to_string());
        let mut command = node.command("nsenter");
        command.args(["--mount", "--target", &self.mounts.0.id().to_string()]).arg(program);
        command.env("PATH", format!("/run/bin:{}:/usr/sbin:/usr/bin:/sbin:/bin", own.join(":")));
        command
    }
}

impl Kubernetes {
    /// A cluster of two nodes. `more` are further arguments for the agents.
    pub fn with_cilium(mode: CiliumMode, more: &str) -> (Self, Workload) {
        let mut this = Self::without_network("iptables", 2);
        for (kind, version, is_namespaced) in KINDS {
            this.control.define(&format!("cilium.io/{version}"), kind, is_namespaced);
        }
        let log = |node: &Node| this.control.file(&format!("cilium-{}.log", node.name));
        let logs: Vec<PathBuf> = this.nodes.iter().map(log).collect();
        for (node, log) in this.nodes.iter_mut().zip(&logs) {
            let mut agent = Agent::confined(node);
            let arguments = format!(
                "--cgroup-root=/run/cilium/cgroupv2 --k8s-kubeconfig-path={} --lib-dir={} --ipam=kubernetes \
                --enable-ipv6 --devices=eth0 --enable-l7-proxy=false --bpf-map-dynamic-size-ratio=0 {} {more}",
                this.control.file("kubeconfig").display(),
                image("var/lib/cilium").display(),
                mode.arguments()
            );
            let log = fs::File::create(log).expect("a writable folder");
            let mut command = agent.command(node, "cilium-agent");
            command.args(arguments.split_whitespace()).env("K8S_NODE_NAME", &node.name);
            command.stdout(log.try_clone().expect("a descriptor")).stderr(log);
            agent.process = Some(Process::spawn(&mut command));
            node.cilium = Some(agent);
        }
        for (node, log) in this.nodes.iter().zip(logs) {
            if mode == CiliumMode::BesideKubeProxy {
                this.restore_service_rules(node);
            }
            let said = || {
                let log = fs::read_to_string(&log).unwrap_or_default();
                Vec::from_iter(log.lines().filter(|line| !line.contains("level=info"))).join("\n")
            };
            // Its health endpoint is the last thing that it makes.
            let is_ready = || node.sh("ip -o link").contains("lxc_health");
            let has_ended = || said().contains("level=fatal");
            assert!(holds_soon(|| is_ready() || has_ended()) && !has_ended(), "{}", said());
        }
        this.with_workload()
    }
}

impl Node {
    /// Runs a script where Cilium's agent runs, and gives what it printed.
    #[track_caller]
    pub fn in_agent(&self, script: &str) -> String {
        succeed(self.program("sh").args(["-ec", script]))
    }
}
