//! `kubectl viptrace` on one node, with the real kubectl and API server.

use std::{fs, os::unix::fs::PermissionsExt};

use lab::{Vip, binary, kubernetes::Kubernetes, wait_for};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::laptop::Laptop;

#[test]
fn the_plugin_from_a_healthy_node_to_a_broken_one() {
    let (cluster, _workload) = Kubernetes::start("iptables", 2);
    let laptop = Laptop::new(&cluster);
    checks_a_healthy_pod(&laptop);
    names_what_stops_it(&laptop);
    gives_the_verdict_on_ctrl_c(&laptop);
    joins_two_nodes(&laptop);
    its_tracer_stops_when_it_is_killed(&laptop);
    reads_the_further_kinds_of_policy(&laptop);
    audits_against_the_cluster_as_it_is_now(&laptop);
    cluster.remove_service_rules(&cluster.nodes[0]);
    does_without_what_it_may_not_list(&laptop);
}

fn checks_a_healthy_pod(laptop: &Laptop) {
    let plugin = laptop.running("check client -n default --context lab --image mine:1", 1);
    let spec = &laptop.pods()[0]["spec"];
    let container = &spec["containers"][0];
    assert_eq!(
        json!([spec["nodeName"], spec["activeDeadlineSeconds"], container["image"]]),
        json!(["n1", 1020, "mine:1"])
    );
    assert_eq!(container["volumeMounts"].as_array().unwrap().len(), 2, "it has a token: {spec}");
    let ended = laptop.end(plugin);
    assert!(ended.exit == Some(0) && ended.stdout.contains("n1: HEALTHY"), "{}", ended.stderr);
    let [recording] = &ended.recordings[..] else { panic!("{}", ended.stderr) };
    assert_eq!(recording.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let replay =
        std::process::Command::new(binary("viptrace")).arg("report").arg(recording).output();
    assert_eq!(String::from_utf8(replay.unwrap().stdout).unwrap(), ended.stdout);
    println!("{}{}", ended.stderr, ended.stdout);
}

fn names_what_stops_it(laptop: &Laptop) {
    laptop.refused("check node/n9", &["cannot find the node n9", "not found"]);
    laptop.refused("check client -n kube-system", &["cannot find the pod client", "not found"]);
    laptop.refused("check client --context none", &["context", "none"]);
    laptop.refused("check client --to 10.96.0.0/12 --backends", &["--to namespace/service"]);
    laptop.refused("check client --start-timeout 0s", &["not running", "kubelet has said nothing"]);

    let labels = json!({"pod-security.kubernetes.io/enforce": "baseline"});
    let strict = json!({"metadata": {"labels": labels}});
    laptop.cluster.control.must("PATCH", "/api/v1/namespaces/default", &strict);
    laptop.refused("check client --pod-namespace default", &["Pod Security", "--pod-namespace"]);

    let unpulled = json!({"waiting": {"reason": "ErrImagePull", "message": "no \u{1b}[2Jsuch"}});
    laptop.end(laptop.start("check node/n2", 1, unpulled)).could_not_run(&[
        "n2 cannot pull the image localhost/viptrace:",
        "--image",
        r"no \u{1b}[2Jsuch",
    ]);
    laptop
        .end(laptop.running("check client --to default/wob", 1))
        .could_not_run(&["did you mean default/web"]);
}

fn gives_the_verdict_on_ctrl_c(laptop: &Laptop) {
    let starting = laptop.start("trace client", 1, json!({"waiting": {}}));
    starting.signal(Signal::SIGTERM);
    laptop.end(starting).could_not_run(&["interrupted"]);

    let tracing = laptop.running("trace client --also default/server", 2);
    tracing.wait_for_output("tracing on n1");
    tracing.signal(Signal::SIGINT);
    let ended = laptop.end(tracing);
    assert_eq!((ended.exit, ended.recordings.len()), (Some(3), 2), "{}", ended.stderr);
    assert_eq!(ended.stdout.matches(": UNKNOWN").count(), 2, "{}", ended.stdout);
}

fn joins_two_nodes(laptop: &Laptop) {
    let n2 = &laptop.cluster.nodes[1];
    n2.sh_both("$iptables -I FORWARD -p tcp --dport 8080 -j DROP");
    let check = "check default/client --to default/web --backends -o json";
    let ended = laptop.end(laptop.running(check, 2));
    ended.of("n1").expect("firewall_drop", &["firewall of n2"]);
    ended.of("n2").finding("firewall_drop");
    assert_eq!((ended.exit, ended.recordings.len()), (Some(1), 2), "{}", ended.stderr);
    n2.sh_both("$iptables -D FORWARD -p tcp --dport 8080 -j DROP");
}

fn its_tracer_stops_when_it_is_killed(laptop: &Laptop) {
    let tracing = laptop.running("trace node/n1", 1);
    tracing.wait_for_output("tracing on n1");
    tracing.signal(Signal::SIGKILL);
    tracing.wait_for_output("n1: UNKNOWN");
    let pod = laptop.pods().remove(0);
    assert_eq!(
        pod["spec"]["containers"][0]["command"],
        json!(["viptrace", "remote", "wait", "4620s"])
    );
    laptop.cluster.control.kubectl(
        "delete pod -n kube-system -l app.kubernetes.io/managed-by=kubectl-viptrace --wait=false",
    );
}

/// So does the tracer, when it has the API to itself.
fn reads_the_further_kinds_of_policy(laptop: &Laptop) {
    let (cluster, n1) = (laptop.cluster, &laptop.cluster.nodes[0]);
    cluster.control.add_admin_policy("default");
    n1.sh_both("$iptables -I FORWARD -p tcp --dport 8080 -j DROP");
    let by_plugin = laptop.end(laptop.running("check client --to default/web -o json", 1)).of("n1");
    let by_itself = cluster.viptrace(n1, "check --from default/client --to default/web").wait();
    for run in [by_plugin, by_itself] {
        run.expect("policy_drop", &["adminnetworkpolicy.policy.networking.k8s.io closed"]);
    }
    n1.sh_both("$iptables -D FORWARD -p tcp --dport 8080 -j DROP");
}

fn audits_against_the_cluster_as_it_is_now(laptop: &Laptop) {
    let cluster = laptop.cluster;
    cluster.stop_proxy(&cluster.nodes[0]);
    let ports = json!({"spec": {"ports": [{"port": 80, "targetPort": 8080, "protocol": "UDP"}]}});
    let [kept, brief] = [Vip("default/kept", 90, 80), Vip("default/brief", 91, 80)];
    [kept, brief].into_iter().for_each(|vip| cluster.service_with(vip, "web", &ports));
    let hold = fs::File::create(laptop.bin.join("hold")).unwrap();
    hold.lock().unwrap();
    let plugin = laptop.running("check node/n1 -o json -- --rule-lag 0s --proto udp", 1);
    let folder = laptop.bin.join(laptop.pods()[0]["metadata"]["name"].as_str().unwrap());
    wait_for("the first state", || folder.join("cluster.json").exists());
    cluster.remove_service(brief);
    hold.unlock().unwrap();
    let run = laptop.end(plugin).of("n1");
    let named = Vec::from_iter(run.findings().iter().map(|it| json!([it["cause"], it["service"]])));
    assert_eq!(named, [json!(["vip_not_translated", kept.0])], "{run}");
}

/// With just the rights that the manual names.
fn does_without_what_it_may_not_list(laptop: &Laptop) {
    let control = &laptop.cluster.control;
    for command in [
        "create role tracer -n kube-system --verb create,get,delete --resource pods,pods/exec",
        "create rolebinding tracer -n kube-system --role tracer --user oncall",
        "create clusterrole reader --verb list --resource services",
        "create clusterrolebinding reader --clusterrole reader --user oncall",
        "create role client --verb get --resource pods",
        "create rolebinding client --role client --user oncall",
    ] {
        control.kubectl(command);
    }
    let mut config: Value =
        serde_json::from_slice(&fs::read(control.file("kubeconfig")).unwrap()).unwrap();
    config["users"][0]["user"]["as"] = "oncall".into();
    fs::write(control.file("kubeconfig"), config.to_string()).unwrap();

    let ended = laptop.end(laptop.running("check client -o json", 1));
    let run = ended.of("n1");
    run.expect("vip_not_translated", &[]);
    run.expect_end("broken", 1);
    for kind in ["Node", "Pod", "EndpointSlice", "NetworkPolicy"] {
        assert!(ended.stderr.contains(&format!("may not list every {kind},")), "{}", ended.stderr);
    }
    laptop.refused("check client --pod-namespace kube-public", &["cannot create a pod", "oncall"]);
}
