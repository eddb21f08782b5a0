//! Defines the kinds of object that a CNI brings with it.

use serde_json::json;

use super::ControlPlane;

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

impl ControlPlane {
    /// Objects of the kind may have any fields.
    pub fn define(&self, api_version: &str, kind: &str, is_namespaced: bool) {
        let (group, version) = api_version.split_once('/').expect("a group and a version");
        let lower = kind.to_lowercase();
        let plural =
            lower.strip_suffix('y').map_or(format!("{lower}s"), |stem| format!("{stem}ies"));
        let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
        let subresources = if kind == "CiliumNode" { json!({"status": {}}) } else { json!({}) };
        // The API server asks for this in the groups under k8s.io.
        let annotations = json!({"api-approved.kubernetes.io": "unapproved, for a test"});
        let name = format!("{plural}.{group}");
        let definition = json!({"metadata": {"name": name, "annotations": annotations},
            "spec": {"group": group, "names": {"kind": kind, "plural": plural},
                "scope": if is_namespaced { "Namespaced" } else { "Cluster" },
                "versions": [{"name": version, "served": true, "storage": true,
                    "schema": {"openAPIV3Schema": schema}, "subresources": subresources}]}});
        self.must("POST", DEFINITIONS, &definition);
    }

    /// Defines every further kind of policy that viptrace reads, and adds an AdminNetworkPolicy
    /// named `closed`, which denies what the pods of a namespace send. Nothing enforces it.
    pub fn add_admin_policy(&self, namespace: &str) {
        let admin = "policy.networking.k8s.io/v1alpha1";
        self.define(admin, "AdminNetworkPolicy", false);
        self.define(admin, "BaselineAdminNetworkPolicy", false);
        self.define("policy.networking.k8s.io/v1alpha2", "ClusterNetworkPolicy", false);
        self.define("crd.antrea.io/v1beta1", "ClusterNetworkPolicy", false);
        self.define("crd.antrea.io/v1beta1", "NetworkPolicy", true);
        self.define("k8s.ovn.org/v1", "EgressFirewall", true);
        self.define("cilium.io/v2", "CiliumNetworkPolicy", true);
        self.define("cilium.io/v2", "CiliumClusterwideNetworkPolicy", false);
        self.define("crd.projectcalico.org/v1", "NetworkPolicy", true);
        self.define("crd.projectcalico.org/v1", "GlobalNetworkPolicy", false);
        let namespaces = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
        let policy = json!({"apiVersion": admin, "kind": "AdminNetworkPolicy",
            "metadata": {"name": "closed"},
            "spec": {"subject": {"namespaces": namespaces}, "egress": [{"action": "Deny"}]}});
        self.must("POST", &format!("/apis/{admin}/adminnetworkpolicies"), &policy);
    }
}
