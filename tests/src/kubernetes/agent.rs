//! viptrace as the chart runs it: with its arguments, its ServiceAccount and a pod's environment.

use std::{fs, path::PathBuf, process::Command};

use serde_json::{Value, json};

use super::{ControlPlane, Kubernetes, Node, succeed};
use crate::{Monitor, binary};

const ACCOUNT: &str = "/api/v1/namespaces/kube-system/serviceaccounts/viptrace";
const SECRETS: &str = "/run/secrets/kubernetes.io/serviceaccount";

impl Kubernetes {
    /// `values` are for `helm --set`.
    pub fn install_chart(&self, values: &str) {
        let control = &self.control;
        let arguments = format!(
            "template viptrace {} -n kube-system --set {values}",
            ControlPlane::source("deploy/chart")
        );
        let manifests = succeed(&mut control.command(&control.host, "helm", &arguments));
        fs::write(control.file("chart.yaml"), manifests).expect("a writable folder");
        control.kubectl("apply -f chart.yaml");
        fs::create_dir_all(control.file("secrets")).expect("a writable folder");
        fs::copy(control.file("ca.crt"), control.file("secrets/ca.crt"))
            .expect("a writable folder");
        fs::write(control.file("secrets/namespace"), "kube-system").expect("a writable folder");
        self.issue_token();
    }

    fn issue_token(&self) {
        // No kubelet renews it, and the usual hour is too short for a benchmark.
        let request = json!({"spec": {"expirationSeconds": 24 * 3600}});
        let answer = self.control.must("POST", &format!("{ACCOUNT}/token"), &request);
        let token = answer["status"]["token"].as_str().expect("a token");
        fs::write(self.control.file("secrets/token"), token).expect("a writable folder");
    }

    /// Puts a new token in place, and makes the old one worthless.
    pub fn rotate_token(&self) {
        self.control.must("DELETE", ACCOUNT, &Value::Null);
        self.control.kubectl("apply -f chart.yaml");
        self.issue_token();
    }

    /// Where the chart's hostPath is for a node.
    pub fn host_path(&self, node: &Node) -> PathBuf {
        self.control.file(&format!("state-{}", node.name))
    }

    /// `viptrace`, as in a pod of the chart. It is given the lab's cgroup, and no CNI configuration.
    pub fn in_pod(&self, node: &Node, arguments: &str) -> Command {
        let secrets = self.control.file("secrets");
        let script = format!(
            "mount -t tmpfs run /run; mkdir -p {SECRETS}; mount --bind {} {SECRETS}; exec \"$@\"",
            secrets.display()
        );
        let arguments =
            arguments.replace("/var/lib/viptrace", &self.host_path(node).display().to_string());
        let mut command = node.command("unshare");
        command.args(["--mount", "sh", "-ec", &script, "sh"]).arg(binary("viptrace"));
        command.args(arguments.split_whitespace()).arg("--cgroup").arg(&self.cgroup.path);
        command
            .arg("--cni-conf-dir")
            .arg(self.control.file("cni"))
            .env("HOME", self.control.file("home"));
        command.envs([
            ("NODE_NAME", &*node.name),
            ("KUBERNETES_SERVICE_HOST", "10.96.0.1"),
            ("KUBERNETES_SERVICE_PORT", "443"),
        ]);
        command
    }

    /// What the DaemonSet would run on a node.
    #[track_caller]
    pub fn monitor<'a>(&self, node: &'a Node) -> Monitor<'a> {
        let saved = self.control.file("daemonset.json");
        let current = self.control.call(
            "GET",
            "/apis/apps/v1/namespaces/kube-system/daemonsets/viptrace",
            &Value::Null,
        );
        // A kubelet starts its pods again while the API is down.
        if current.is_object() {
            fs::write(&saved, current.to_string()).expect("a writable folder");
        }
        let set: Value = serde_json::from_slice(&fs::read(saved).expect("the chart is installed"))
            .expect("JSON");
        let arguments =
            set["spec"]["template"]["spec"]["containers"][0]["args"].as_array().expect("arguments");
        let arguments: Vec<&str> = arguments.iter().filter_map(Value::as_str).collect();
        let arguments =
            arguments.join(" ").replace("$(HOST_IP)", &format!("192.168.50.1{}", node.number));
        Monitor::start(node, &mut self.in_pod(node, &arguments))
    }

    /// `viptrace status` on an administrator's machine. Gives its exit status and what it printed.
    pub fn status(&self, arguments: &str) -> (Option<i32>, String) {
        let mut command = self.control.host.command(binary("viptrace"));
        command
            .arg("status")
            .args(arguments.split_whitespace())
            .env("KUBECONFIG", self.control.file("kubeconfig"));
        let output = command.output().expect("viptrace runs");
        (
            output.status.code(),
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
        )
    }
}
