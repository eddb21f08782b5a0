//! The upgrade gate, on a node that has been drained.

use lab::{
    Vip,
    kubernetes::{Ended, Kubernetes, Node},
    wait_for,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::laptop::{Laptop, name};

const GATE: &str = "check node/n3 --strict -o json";

#[test]
fn a_drained_node_passes_only_while_it_works() {
    let (cluster, _workload) = Kubernetes::start("iptables", 3);
    let (laptop, n3) = (Laptop::new(&cluster), &cluster.nodes[2]);
    cluster.control.kubectl("cordon n3");
    cluster.control.kubectl("taint node n3 upgrading=yes:NoExecute");
    let baseline = passes_when_healthy(&laptop);

    // The CNI plugin turns forwarding on for each pod, and a hardening profile turns it off again.
    let run = laptop.run(GATE, |_| n3.set("ipv4/ip_forward=0")).of("n3");
    run.expect("forwarding_disabled", &[]);
    assert_eq!(run.exit, Some(1));

    n3.sh("iptables -P FORWARD DROP");
    let run = laptop.run(GATE, |_| {}).of("n3");
    run.expect("firewall_drop", &["FORWARD"]);
    assert_eq!(run.exit, Some(1));
    n3.sh("iptables -P FORWARD ACCEPT");

    stops_at_what_has_ceased_to_work(&laptop, &baseline);
    gives_the_kubelets_words_for_a_pod_without_network(&laptop);
    removes_both_pods_on_ctrl_c(&laptop);
    waits_for_the_proxys_pod(&laptop, n3);

    cluster.stop_proxy(n3);
    let ports = json!({"spec": {"ports": [{"port": 80, "targetPort": 8080, "protocol": "UDP"}]}});
    cluster.service_with(Vip("default/later", 90, 80), "web", &ports);
    let run = laptop.run(&format!("{GATE} -- --rule-lag 10m"), |_| {}).of("n3");
    run.expect_end("unknown", 3);
    assert!(run.verdict["incomplete"].to_string().contains("too soon"), "{run}");
    let run = laptop.run(&format!("{GATE} -- --rule-lag 0s"), |_| {}).of("n3");
    assert_eq!(
        (&run.finding("vip_not_translated")["service"], run.exit),
        (&json!("default/later"), Some(1))
    );
}

fn passes_when_healthy(laptop: &Laptop) -> Ended {
    let ended = laptop.run(GATE, |pod| {
        let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]);
        assert_eq!(spec["tolerations"], json!([{"operator": "Exists"}]));
        assert!(spec["volumes"].is_null() && spec["hostPID"].is_null(), "{spec}");
        assert_eq!(container["securityContext"]["capabilities"], json!({"drop": ["ALL"]}));
        assert_eq!(container["securityContext"]["runAsNonRoot"], true);
    });
    let run = ended.of("n3");
    run.expect_end("healthy", 0);
    assert!(
        run.verdict["probed_from"].to_string().contains("kube-system/viptrace-probe-"),
        "{run}"
    );
    ended
}

fn stops_at_what_has_ceased_to_work(laptop: &Laptop, baseline: &Ended) {
    let n2 = &laptop.cluster.nodes[1];
    let gate = format!("{GATE} --baseline {}", baseline.recordings[0].display());
    n2.sh_both("$iptables -I FORWARD -p tcp --dport 8080 -j REJECT --reject-with tcp-reset");
    let run = laptop.run(&gate, |_| {}).of("n3");
    run.expect_end("healthy", 1);
    assert_eq!(run.verdict["baseline"]["regressed"][0]["service"], "default/web", "{run}");
    n2.sh_both("$iptables -D FORWARD -p tcp --dport 8080 -j REJECT --reject-with tcp-reset");
    laptop.refused(&format!("{GATE} --baseline none.vtr"), &["none.vtr", "No such file"]);
}

fn gives_the_kubelets_words_for_a_pod_without_network(laptop: &Laptop) {
    const WORDS: &str =
        "failed to setup network for sandbox: no IP addresses available in range set";
    let plugin = laptop.plugin(&format!("{GATE} --start-timeout 8s"));
    wait_for("the plugin's pods", || laptop.pods().len() == 2);
    for pod in laptop.pods() {
        if pod["spec"]["hostNetwork"] == true {
            laptop.set_state(&pod, &json!({"running": {}}));
            continue;
        }
        laptop.set_state(&pod, &json!({"waiting": {"reason": "ContainerCreating"}}));
        let event = json!({"metadata": {"generateName": "event-"}, "type": "Warning",
            "involvedObject": {"kind": "Pod", "namespace": "kube-system", "name": name(&pod)},
            "reason": "FailedCreatePodSandBox", "message": WORDS});
        laptop.cluster.control.must("POST", "/api/v1/namespaces/kube-system/events", &event);
    }
    let run = laptop.end(plugin).of("n3");
    run.expect("cni_not_ready", &[WORDS, r#""certain":true"#]);
    run.expect_end("broken", 1);
}

fn removes_both_pods_on_ctrl_c(laptop: &Laptop) {
    let plugin = laptop.running(GATE, 2);
    plugin.signal(Signal::SIGINT);
    laptop.end(plugin).could_not_run(&["interrupted"]);
}

/// The old rules still work, so only a strict check minds.
fn waits_for_the_proxys_pod(laptop: &Laptop, n3: &Node) {
    let (control, pods) = (&laptop.cluster.control, "/api/v1/namespaces/kube-system/pods");
    let spec = json!({"nodeName": "n3", "hostNetwork": true, "containers": [{"name": "main", "image": "none"}]});
    control.must("POST", pods, &json!({"metadata": {"name": "kube-proxy-x7k2p"}, "spec": spec}));
    let app = laptop.cluster.pod(n3, "default/daemon", "daemon");
    laptop
        .run("check node/n3 -o json", |_| panic!("it has a pod"))
        .of("n3")
        .expect_end("healthy", 0);
    let run = laptop.run(GATE, |_| {}).of("n3");
    run.expect_end("unknown", 3);
    assert!(
        run.verdict["summary"].to_string().contains("kube-system/kube-proxy-x7k2p is not Ready"),
        "{run}"
    );

    let waiting = laptop.running(&format!("{GATE} --wait 5m"), 1);
    waiting.wait_for_output(r#""type":"flow""#);
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    control.must("PATCH", &format!("{pods}/kube-proxy-x7k2p/status"), &ready);
    laptop.end(waiting).of("n3").expect_end("healthy", 0);

    // A pod whose egress is limited would say little of the node.
    let policies = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
    let spec =
        json!({"podSelector": {"matchLabels": {"app": "daemon"}}, "policyTypes": ["Egress"]});
    control.must("POST", policies, &json!({"metadata": {"name": "closed"}, "spec": spec}));
    passes_when_healthy(laptop);
    laptop.cluster.remove_pod(n3, app);
}
