//! The pods that program a node's datapath, and the `kubectl` lines that reach them.

use crate::model::{
    cluster::{Cluster, Pod},
    text::quoted,
};

/// A program of which each node has one pod.
#[derive(Debug)]
pub struct Agent {
    /// Its DaemonSet's usual name.
    pub name: &'static str,
    /// The key and the value of its pods' usual label.
    pub label: (&'static str, &'static str),
    /// The container that has its tools. Without one, that is its pod's default.
    pub container: Option<&'static str>,
    /// Whether its tools are often on the node itself.
    pub has_tools_on_node: bool,
}

impl Agent {
    pub(super) const fn new(name: &'static str, label: (&'static str, &'static str)) -> Self {
        Self { name, label, container: None, has_tools_on_node: false }
    }

    pub(super) const fn with_tools_in(self, container: &'static str) -> Self {
        Self { container: Some(container), ..self }
    }

    /// Its pod on a node, by its label or else by the name that a DaemonSet or the kubelet would give it.
    pub fn pod<'a>(&self, node: &'a str, cluster: &'a Cluster) -> Option<&'a Pod> {
        let is_own = |pod: &&Pod| {
            let suffix =
                pod.name.name().strip_prefix(self.name).and_then(|it| it.strip_prefix('-'));
            pod.labels.get(self.label.0).is_some_and(|value| value == self.label.1)
                || suffix.is_some_and(|suffix| !suffix.contains('-') || suffix == node)
        };
        cluster.pods_on(node).map(|pod| &**pod).filter(is_own).min_by_key(|pod| pod.terminating)
    }

    /// The arguments by which `kubectl` finds its pod in any namespace.
    fn selection(&self, node: &str) -> String {
        let (key, value) = self.label;
        format!("-A -l {key}={value} --field-selector spec.nodeName={}", quoted(node))
    }

    /// The start of a line that runs a program in its pod. None if that is better done on the node.
    pub fn exec(&self, node: &str, cluster: &Cluster) -> Option<String> {
        const NAMES: &str =
            "-o jsonpath='-n {.items[0].metadata.namespace} {.items[0].metadata.name}'";
        let pod = match self.pod(node, cluster) {
            Some(pod) => pod.name.as_arguments(),
            None if self.has_tools_on_node => return None,
            None => format!("$(kubectl get pod {} {NAMES})", self.selection(node)),
        };
        let container = self.container.map(|name| format!(" -c {name}")).unwrap_or_default();
        Some(format!("kubectl exec {pod}{container} --"))
    }

    /// The line that restarts it.
    pub fn restart(&self, node: &str, cluster: &Cluster) -> String {
        match self.pod(node, cluster) {
            // Deleting the Pod object of a static pod leaves its container running.
            Some(pod) if pod.is_static() => {
                format!("crictl stop $(crictl ps -q --name '^{}$')", self.name)
            }
            Some(pod) => format!("kubectl delete pod {}", pod.name.as_arguments()),
            None => format!("kubectl delete pod {}", self.selection(node)),
        }
    }
}
