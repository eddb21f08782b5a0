//! The audit of real kube-proxy's rules.

use lab::{Vip, kubernetes::Kubernetes};
use serde_json::json;

/// A Service that no probe goes to, with a frontend of each kind.
fn quiet(policy: &str) -> serde_json::Value {
    let port = |name: &str| json!({"name": name.to_lowercase(), "port": 80, "targetPort": 8080, "protocol": name});
    json!({"spec": {"type": "NodePort", "ports": [port("UDP"), port("SCTP")], "externalTrafficPolicy": policy,
        "sessionAffinity": if policy == "Local" { "ClientIP" } else { "None" },
        "externalIPs": [if policy == "Local" { "192.0.2.7" } else { "192.0.2.8" }]}})
}

/// `removals` are scripts that each remove one rule or element, with the cause that follows.
fn is_quiet_until_a_rule_is_removed(mode: &'static str, read: &str, removals: [(&str, &str); 3]) {
    let (cluster, _workload) = Kubernetes::start(mode, 2);
    let n1 = &cluster.nodes[0];
    let _second = cluster.pod(n1, "default/second", "web");
    cluster.service_with(Vip("default/quiet", 90, 80), "web", &quiet("Cluster"));
    cluster.service_with(Vip("default/nearby", 91, 80), "web", &quiet("Local"));
    let mut lonely = quiet("Cluster");
    lonely["spec"]["externalIPs"] = json!([]);
    cluster.service_with(Vip("default/lonely", 92, 80), "nobody", &lonely);

    for number in 100..103 {
        let brief = Vip("default/brief", number, 80);
        cluster.service(brief, "web");
        let check = cluster.viptrace(n1, "check");
        let pod = cluster.pod(n1, &format!("default/web-{number}"), "web");
        cluster.remove_service(brief);
        cluster.remove_pod(n1, pod);
        let run = check.wait();
        assert!(run.findings().iter().all(|finding| finding["scope"] != "node"), "{run}");
    }
    cluster.viptrace(n1, "check --rule-lag 0s --wait 50s").wait().expect_clean_audit(read);

    cluster.stop_proxy(n1);
    for (removal, cause) in removals {
        n1.sh(removal);
        let run = cluster.viptrace(n1, "check --rule-lag 0s --proto udp").wait();
        let finding = run.finding(cause);
        assert!(finding["service"] == "default/quiet" && finding["from_rules"] == true, "{run}");
    }
}

#[test]
fn in_iptables_mode() {
    let without =
        |pattern| format!("iptables-save -t nat | grep -v '{pattern}' | iptables-restore");
    let [backend, outside, vip] =
        ["quiet:udp -> 10.244.2", "192.0.2.8/32 -p udp", "10.96.0.90/32 -p udp"].map(without);
    is_quiet_until_a_rule_is_removed(
        "iptables",
        "iptables",
        [
            (&backend, "missing_endpoint"),
            (&outside, "frontend_not_translated"),
            (&vip, "vip_not_translated"),
        ],
    );
}

#[test]
fn in_nftables_mode() {
    let without =
        |ip| format!("nft delete element ip kube-proxy service-ips '{{ {ip} . udp . 80 }}'");
    let backend = "nft flush chain ip kube-proxy $(nft list chains ip | grep -o 'endpoint-.*quiet/udp.*10.244.2[^ ]*')";
    is_quiet_until_a_rule_is_removed(
        "nftables",
        "nftables",
        [
            (backend, "missing_endpoint"),
            (&without("192.0.2.8"), "frontend_not_translated"),
            (&without("10.96.0.90"), "vip_not_translated"),
        ],
    );
}
