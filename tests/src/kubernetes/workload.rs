//! Pods and Services, made and removed as a kubelet and a user would.

use std::{fs, net::IpAddr, ops::Deref};

use ipnet::IpNet;
use serde_json::{Value, json};

use super::{Kubernetes, Node, cilium, succeed};
use crate::{Namespace, Server, Vip};

pub const PLUGINS: &str = "/usr/lib/cni";

/// Serves its name on TCP port 8080.
pub struct Pod {
    pub name: String,
    pub ips: Vec<IpAddr>,
    pub tcp: Server,
    namespace: Namespace,
}

impl Deref for Pod {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

pub fn pod_object(name: &str, app: &str, node: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"app": app}},
        "spec": {"nodeName": node, "containers": [{"name": "main", "image": "none"}]}})
}

/// The path of the collection that `namespace/name` is in, and its name.
fn place<'a>(resource: &str, name: &'a str) -> (String, &'a str) {
    let (namespace, name) = name.split_once('/').expect("namespace/name");
    (format!("/api/v1/namespaces/{namespace}/{resource}"), name)
}

impl Kubernetes {
    pub fn pod(&self, node: &Node, name: &str, app: &str) -> Pod {
        let (pods, short) = place("pods", name);
        self.control.must("POST", &pods, &pod_object(short, app, &node.name));
        self.start_pod(node, name, || {})
    }

    /// Gives a pod that the API has its network. `before_running` is called before the API is told.
    pub fn start_pod(&self, node: &Node, name: &str, before_running: impl FnOnce()) -> Pod {
        let ((_, short), namespace) = (place("pods", name), Namespace::new());
        let result: Value =
            serde_json::from_str(&self.cni("ADD", node, name, &namespace)).expect("a CNI result");
        let address = |ip: &Value| Some(ip["address"].as_str()?.parse::<IpNet>().ok()?.addr());
        let ips: Vec<IpAddr> =
            result["ips"].as_array().into_iter().flatten().filter_map(address).collect();
        namespace.wait_for_link("eth0");
        let tcp = Server::tcp(&namespace, "[::]:8080", short);
        before_running();
        self.mark_running(name, node, &ips);
        Pod { name: name.into(), ips, tcp, namespace }
    }

    pub(super) fn mark_running(&self, name: &str, node: &Node, ips: &[IpAddr]) {
        let (pods, short) = place("pods", name);
        let listed: Vec<Value> = ips.iter().map(|ip| json!({"ip": ip})).collect();
        let status = json!({"status": {"phase": "Running", "podIP": ips[0], "podIPs": listed,
            "hostIP": format!("192.168.50.1{}", node.number),
            "conditions": [{"type": "Ready", "status": "True"}]}});
        self.control.must("PATCH", &format!("{pods}/{short}/status"), &status);
    }

    /// The pod's network goes while the proxies still send flows to it.
    pub fn remove_pod(&self, node: &Node, pod: Pod) {
        let (pods, short) = place("pods", &pod.name);
        self.control.must("DELETE", &format!("{pods}/{short}?gracePeriodSeconds=30"), &Value::Null);
        self.cni("DEL", node, &pod.name, &pod);
        self.control.must("DELETE", &format!("{pods}/{short}?gracePeriodSeconds=0"), &Value::Null);
    }

    pub(super) fn cni_config(&self, node: &Node) -> Value {
        let (n, plugin) = (node.number, if node.number == 1 { "bridge" } else { "ptp" });
        json!({"cniVersion": "1.0.0", "name": "lab", "type": plugin, "isGateway": true, "hairpinMode": true,
            "ipam": {"type": "host-local", "dataDir": self.control.file(&format!("ipam-{n}")),
                "ranges": [[{"subnet": format!("10.244.{n}.0/24")}], [{"subnet": format!("fd44:{n}::/64")}]],
                "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}})
    }

    fn cni(&self, command: &str, node: &Node, name: &str, pod: &Namespace) -> String {
        let (namespace, id) = name.split_once('/').expect("namespace/name");
        let (config, plugins) = match node.cilium {
            Some(_) => cilium::cni(),
            None => (self.cni_config(node), PLUGINS.into()),
        };
        let plugin = plugins.join(config["type"].as_str().expect("a plugin"));
        let arguments = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={id}");
        let path = self.control.file(&format!("{id}.conf"));
        let input = fs::write(&path, config.to_string())
            .and_then(|()| fs::File::open(path))
            .expect("a writable folder");
        let variables = [
            ("CNI_COMMAND", command),
            ("CNI_CONTAINERID", id),
            ("CNI_IFNAME", "eth0"),
            ("CNI_PATH", PLUGINS),
            ("CNI_ARGS", &arguments),
        ];
        succeed(node.program(plugin).envs(variables).env("CNI_NETNS", pod.path()).stdin(input))
    }

    /// Port 53 is UDP. Any other goes to the pods' port 8080.
    pub fn service(&self, vip: Vip, app: &str) {
        self.service_with(vip, app, &json!({}));
    }

    /// `more` is merged into the Service's object.
    pub fn service_with(&self, vip: Vip, app: &str, more: &Value) {
        let (services, name) = place("services", vip.0);
        let port = match vip.2 {
            53 => json!({"port": 53, "protocol": "UDP"}),
            port => json!({"port": port, "targetPort": 8080}),
        };
        let spec = json!({"selector": {"app": app}, "ipFamilyPolicy": "RequireDualStack", "clusterIP": vip.ips()[0],
            "clusterIPs": vip.ips(), "ports": [port]});
        let mut object = json!({"metadata": {"name": name}, "spec": spec});
        for part in ["metadata", "spec"] {
            crate::cluster::merge(&mut object[part], &more[part]);
        }
        self.control.must("POST", &services, &object);
    }

    pub fn remove_service(&self, vip: Vip) {
        let (services, name) = place("services", vip.0);
        self.control.must("DELETE", &format!("{services}/{name}"), &Value::Null);
    }
}
