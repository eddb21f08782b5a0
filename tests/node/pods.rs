//! The image under a real kubelet, containerd and runc, judging another pod of theirs.

use std::path::{Path, PathBuf};

use lab::{
    Run, holds_soon,
    kubernetes::{ControlPlane, Kubernetes, PAUSE},
    packages::{self, IMAGE},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

const PODS: &str = "/api/v1/namespaces/kube-system/pods";

fn is_ready(pod: &Value) -> bool {
    pod["status"]["containerStatuses"][0]["ready"] == true
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

/// A node takes minutes to start in an emulator, so one serves every case.
#[test]
fn the_image_runs_as_the_daemonset_a_debug_pod_and_the_plugins_pod() {
    let (cluster, workload) = Kubernetes::start("iptables", 2);
    let n1 = &cluster.nodes[0];
    cluster.remove_pod(n1, workload.client);
    let _kubelet = cluster.start_kubelet(n1);
    let bin = unpack_tarball(&cluster);
    the_gate_brings_its_own_pod(&cluster, &bin);
    let app = json!({"metadata": {"name": "app"},
        "spec": {"nodeName": "n1", "containers": [{"name": "app", "image": PAUSE}]}});
    cluster.control.must("POST", "/api/v1/namespaces/default/pods", &app);
    let app = cluster.wait_for_pod("default", "app", is_ready);
    let address = app["status"]["podIP"].as_str().unwrap();
    let monitor = start_daemonset(&cluster);

    n1.sh(&format!("iptables -I FORWARD -s {address} -m comment --comment culprit -j DROP"));
    names_the_rule(&cluster, name(&monitor));
    names_the_rule(&cluster, name(&start_unprivileged_pod(&cluster)));
    kubectl_debug_names_the_rule(&cluster, address);
    n1.sh(&format!("iptables -D FORWARD -s {address} -m comment --comment culprit -j DROP"));

    cluster.remove_service_rules(n1);
    wait_for_status(&cluster, "BROKEN");
    let report = cluster.plugin(&[&bin], "report node/n1 --last 1h -o json").wait();
    report.of("n1").finding("vip_not_translated");
    the_plugin_needs_no_api_vip(&cluster, &bin);
}

/// The node is cordoned, tainted and has no pod.
fn the_gate_brings_its_own_pod(cluster: &Kubernetes, bin: &Path) {
    let gate = || cluster.plugin(&[bin], "check node/n1 --strict -o json").wait().of("n1");
    cluster.control.kubectl("cordon n1");
    cluster.control.kubectl("taint node n1 upgrading=yes:NoExecute");
    let run = gate();
    run.expect_end("healthy", 0);
    assert!(run.verdict["probed_from"].to_string().contains("viptrace-probe-"), "{run}");

    let (config, moved) = ("/etc/cni/net.d/10-lab.conf", "/etc/cni/10-lab.conf");
    std::fs::rename(config, moved).unwrap();
    let run = gate();
    run.expect("cni_not_ready", &["the kubelet says", "cni plugin not initialized"]);
    run.expect_end("broken", 1);
    // containerd reads its folder again after a write, but not after a file is moved into it.
    std::fs::copy(moved, config).unwrap();
    cluster.control.kubectl("taint node n1 upgrading-");
    cluster.control.kubectl("uncordon n1");
    println!("the gate passed a drained node, and stopped one without a CNI");
}

#[track_caller]
fn wait_for_status(cluster: &Kubernetes, status: &str) {
    let is_it = |line: &str| line.split_whitespace().take(2).eq([status, "n1"]);
    assert!(holds_soon(|| cluster.status("").1.lines().any(is_it)), "{}", cluster.status("").1);
    println!("the DaemonSet's pod published {status}");
}

/// The committed manifest, as it is. The lab is only its scheduler.
fn start_daemonset(cluster: &Kubernetes) -> Value {
    cluster.control.kubectl(&format!("apply -f {}", ControlPlane::source("deploy/viptrace.yaml")));
    let pod = cluster.wait_for_pod("kube-system", "viptrace-", |_| true);
    let binding = json!({"metadata": {"name": name(&pod)}, "target": {"name": "n1"}});
    cluster.control.must("POST", &format!("{PODS}/{}/binding", name(&pod)), &binding);
    let pod = cluster.wait_for_pod("kube-system", name(&pod), is_ready);
    wait_for_status(cluster, "HEALTHY");
    pod
}

fn start_unprivileged_pod(cluster: &Kubernetes) -> Value {
    let (control, chart) = (&cluster.control, ControlPlane::source("deploy/chart"));
    let values = "privileged=false,monitor.enabled=false,debug.node=n1";
    let install =
        format!("install few {chart} --kubeconfig kubeconfig -n kube-system --set {values}");
    lab::kubernetes::succeed(&mut control.command(&control.host, "helm", &install));
    let pod = cluster.wait_for_pod("kube-system", "few-pod", is_ready);
    assert!(pod["spec"]["containers"][0]["securityContext"]["privileged"].is_null());
    pod
}

#[track_caller]
fn expect_the_rule(output: &[u8]) -> Run {
    let run = Run::parse(output);
    run.expect("firewall_drop", &["chain FORWARD", "culprit"]);
    assert_eq!(run.start["hooks"], json!(["cgroup", "tc", "drop", "retransmit"]));
    let blind = ["outside this container", "namespaces were not found"];
    assert!(!blind.iter().any(|phrase| run.verdict.to_string().contains(phrase)), "{run}");
    assert!(run.flows.values().any(|flow| flow["drop"]["function"].is_string()), "{run}");
    run
}

fn names_the_rule(cluster: &Kubernetes, pod: &str) {
    let exec = format!(
        "--kubeconfig kubeconfig exec -n kube-system {pod} -- \
        viptrace check --from default/app --to default/web -o json"
    );
    let output = cluster.control.command(&cluster.control.host, "kubectl", &exec).output().unwrap();
    assert!(!output.stdout.is_empty() && output.status.code() == Some(1), "{output:?}");
    let run = expect_the_rule(&output.stdout);
    assert!(run.flows.values().any(|flow| flow["pod"] == "default/app"), "{run}");
    println!("{pod} named the rule");
}

/// Its ServiceAccount may read nothing, so it knows only the API Service.
fn kubectl_debug_names_the_rule(cluster: &Kubernetes, address: &str) {
    cluster.control.kubectl(&format!(
        "debug node/n1 --profile=sysadmin --image={IMAGE} -- viptrace check --from {address} -o json"
    ));
    let has_ended = |pod: &Value| pod["status"]["phase"] == "Failed";
    let pod = cluster.wait_for_pod("default", "node-debugger-n1", has_ended);
    let log = cluster.control.kubectl(&format!("logs {}", name(&pod)));
    let result: Vec<&str> = log.lines().filter(|line| line.starts_with('{')).collect();
    assert!(!result.is_empty(), "{log}");
    expect_the_rule(result.join("\n").as_bytes());
    println!("kubectl debug named the rule");
}

fn unpack_tarball(cluster: &Kubernetes) -> PathBuf {
    let (folder, tarball) = (cluster.control.file(""), packages::file(".tar.gz"));
    let script =
        format!("tar -xf '{}' --strip-components=1 -C {}", tarball.display(), folder.display());
    cluster.control.host.sh(&script);
    folder.join("bin")
}

fn the_plugin_needs_no_api_vip(cluster: &Kubernetes, bin: &Path) {
    let plugin = |arguments: &str| cluster.plugin(&[bin], arguments);
    let check = plugin("check app -o json").wait();
    let run = check.of("n1");
    run.expect("vip_not_translated", &["192.168.50.10:6443"]);
    run.expect_end("broken", 1);
    let mut report = std::process::Command::new(bin.join("viptrace"));
    let replay = report.args(["report", "-o", "json"]).args(&check.recordings).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&replay.stdout), check.stdout);
    assert!(!check.stderr.contains("WARN"), "{}", check.stderr);
    println!("the plugin said:\n{}", check.stderr);

    let trace = plugin("trace node/n1 -o json -- --probe");
    trace.wait_for_output("vip_not_translated");
    trace.signal(Signal::SIGINT);
    let trace = trace.wait();
    trace.of("n1").finding("vip_not_translated");
    assert_eq!((trace.exit, trace.recordings.len()), (Some(1), 1), "{}", trace.stderr);

    let unpulled = plugin("check node/n1 --image 127.0.0.1:1/viptrace").wait();
    unpulled.could_not_run(&["n1 cannot pull the image", "connection refused"]);
    let path = format!("{PODS}?labelSelector=app.kubernetes.io/managed-by=kubectl-viptrace");
    let left = || cluster.control.must("GET", &path, &Value::Null)["items"].take();
    assert!(holds_soon(|| left() == json!([])), "{}", left());
}
