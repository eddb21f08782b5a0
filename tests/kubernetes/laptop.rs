//! A machine with the plugin and the real kubectl. The lab stands in for the kubelet: it writes pods'
//! status, and `./kubectl` runs what is to run in them.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use lab::{
    binary,
    kubernetes::{ControlPlane, Ended, Kubernetes, Plugin, tool},
    wait_for,
};
use serde_json::{Value, json};

const PODS: &str = "/api/v1/pods?labelSelector=app.kubernetes.io/managed-by=kubectl-viptrace";

pub struct Laptop<'a> {
    pub cluster: &'a Kubernetes,
    pub bin: PathBuf,
}

pub fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

impl<'a> Laptop<'a> {
    pub fn new(cluster: &'a Kubernetes) -> Self {
        let bin = cluster.control.file("bin");
        fs::create_dir(&bin).unwrap();
        let links = [
            ("kubectl", ControlPlane::source("tests/kubernetes/kubectl").into()),
            ("real", tool("kubectl")),
            ("viptrace", binary("viptrace")),
            ("kubectl-viptrace", binary("kubectl-viptrace")),
            ("cgroup", cluster.cgroup().into()),
        ];
        let nodes = cluster.nodes.iter().map(|node| (&*node.name, node.path()));
        links.into_iter().chain(nodes).for_each(|(name, to)| symlink(to, bin.join(name)).unwrap());
        Self { cluster, bin }
    }

    /// Those that have not been deleted.
    pub fn pods(&self) -> Vec<Value> {
        let list = self.cluster.control.must("GET", PODS, &Value::Null);
        let pods = list["items"].as_array().unwrap().iter();
        pods.filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()).cloned().collect()
    }

    pub fn set_state(&self, pod: &Value, state: &Value) {
        let status =
            json!({"status": {"containerStatuses": [{"name": "viptrace", "state": state}]}});
        let path = format!("/api/v1/namespaces/kube-system/pods/{}/status", name(pod));
        self.cluster.control.must("PATCH", &path, &status);
    }

    pub fn plugin(&self, arguments: &str) -> Plugin {
        self.cluster.plugin(&[&self.bin], arguments)
    }

    /// Waits for its pods, and gives their containers this state.
    pub fn start(&self, arguments: &str, pods: usize, state: Value) -> Plugin {
        let plugin = self.plugin(arguments);
        wait_for("the plugin's pods", || self.pods().len() == pods);
        self.pods().iter().for_each(|pod| self.set_state(pod, &state));
        plugin
    }

    pub fn running(&self, arguments: &str, pods: usize) -> Plugin {
        self.start(arguments, pods, json!({"running": {}}))
    }

    /// Runs it to its end. Each pod to probe from gets a network, and then `after_network` is called.
    #[track_caller]
    pub fn run(&self, arguments: &str, after_network: impl Fn(&Value)) -> Ended {
        let (mut plugin, mut seen, mut networks) = (self.plugin(arguments), Vec::new(), Vec::new());
        wait_for("the plugin's end", || {
            let new = self.pods().into_iter().filter(|pod| !seen.contains(&name(pod).to_string()));
            for pod in Vec::from_iter(new) {
                seen.push(name(&pod).into());
                if pod["spec"]["hostNetwork"] == true {
                    self.set_state(&pod, &json!({"running": {}}));
                    continue;
                }
                let node = self
                    .cluster
                    .nodes
                    .iter()
                    .find(|it| pod["spec"]["nodeName"] == it.name)
                    .unwrap();
                let full_name = format!("kube-system/{}", name(&pod));
                networks
                    .push((node, self.cluster.start_pod(node, &full_name, || after_network(&pod))));
            }
            plugin.has_ended()
        });
        let ended = self.end(plugin);
        networks.into_iter().for_each(|(node, pod)| self.cluster.remove_pod(node, pod));
        ended
    }

    /// However it ends, it leaves no pod.
    #[track_caller]
    pub fn end(&self, plugin: Plugin) -> Ended {
        let ended = plugin.wait();
        assert_eq!(self.pods(), [Value::Null; 0], "{}", ended.stderr);
        ended
    }

    #[track_caller]
    pub fn refused(&self, arguments: &str, phrases: &[&str]) {
        self.end(self.plugin(arguments)).could_not_run(phrases);
    }
}
