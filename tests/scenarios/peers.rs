//! Probes of the paths to other nodes, and the silences that are no broken path.

use lab::{Backend, Lab, Node, Pod, Run, Service, Vip};
use serde_json::{Value, json};

const THIRD: Vip = Vip("far/third", 83, 80);
const BLOCK_TUNNEL: &str = "iptables -I INPUT -p udp --dport 8472 -j DROP";

/// A lab with a third node, whose pod serves [`THIRD`]. Like a monitor's, its state lacks that pod.
fn three_nodes() -> (Lab, Node, Pod) {
    let lab = Lab::new();
    let n3 = lab.third_node();
    let web3 = n3.pod("far/web3", 3);
    let spec = json!({"selector": {"app": "third"}});
    lab.add_services([Service { spec, ..Service::new(THIRD, vec![web3.backend.clone()]) }]);
    (lab, n3, web3)
}

fn peers(run: &Run) -> Value {
    let all = run.verdict["probed_peers"].as_array().into_iter().flatten();
    Value::Object(
        all.map(|it| (it["node"].as_str().unwrap().into(), it["reached"].clone())).collect(),
    )
}

fn of_peers(run: &Run) -> Vec<Value> {
    let named = run.findings().iter().filter(|finding| finding["peer"].is_string());
    named.map(|finding| json!([finding["peer"], finding["cause"], finding["scope"]])).collect()
}

/// Returns a `check` in which this Service is another proxy's, so only probes of peers go to its endpoints.
fn check_without_probing(lab: &Lab, service: &str) -> String {
    let mut objects = lab.objects();
    for object in &mut objects {
        if object["kind"] == "Service" && object["metadata"]["name"] == service {
            object["metadata"]["labels"]["service.kubernetes.io/service-proxy-name"] =
                "other".into();
        }
    }
    std::fs::write(lab.file("peers.json"), json!(objects).to_string()).unwrap();
    "check --peers --no-audit --cluster peers.json".into()
}

#[test]
fn a_peer_that_does_not_answer_is_named() {
    let (lab, n3, _web3) = three_nodes();
    let run = lab.run(&lab.n1, "check --peers");
    run.expect_end("healthy", 0);
    assert_eq!((peers(&run), run.findings().len()), (json!({"n2": true, "n3": true}), 0));
    assert_eq!(peers(&lab.run(&lab.n1, "check")), json!({}));

    n3.sh(BLOCK_TUNNEL);
    let run = lab.run(&lab.n1, "check --peers");
    run.expect_end("healthy", 1);
    assert_eq!(peers(&run), json!({"n2": true, "n3": false}));
    assert_eq!(of_peers(&run), [json!(["n3", "no_reply", "network"])]);
    assert!(run.last_line().contains("on the path to n3"), "{}", run.last_line());
}

#[test]
fn a_peer_that_is_down_is_not_this_nodes_fault() {
    let (lab, n3, _web3) = three_nodes();
    n3.ip("link set eth0 down");
    let run = lab.run(&lab.n1, &check_without_probing(&lab, "third"));
    run.expect_end("healthy", 1);
    assert_eq!(of_peers(&run), [json!(["n3", "neighbor_failed", "network"])]);
}

#[test]
fn a_packet_that_waits_behind_the_tunnel_for_a_peers_mac_was_not_sent() {
    let (lab, n3, _web3) = three_nodes();
    n3.ip("link set eth0 down");
    lab.n1.sh("echo 30000 > /proc/sys/net/ipv4/neigh/eth0/retrans_time_ms");
    let run = lab.run(&lab.n1, &check_without_probing(&lab, "third"));
    assert_eq!(of_peers(&run), [json!(["n3", "neighbor_failed", "network"])]);
    assert_eq!(run.findings()[0]["seen"], "the packet for 192.168.50.13 never left");
}

#[test]
fn a_path_that_this_node_breaks_is_its_own_fault() {
    let (lab, _n3, _web3) = three_nodes();
    lab.n1.sh("bridge fdb del 02:00:00:00:01:03 dev flannel.1");
    let run = lab.run(&lab.n1, "check --peers");
    assert_eq!(
        (of_peers(&run), run.exit),
        (vec![json!(["n3", "fdb_entry_missing", "node"])], Some(1))
    );
}

#[test]
fn one_bad_endpoint_is_no_broken_path() {
    let (lab, n3, web3) = three_nodes();
    lab.edit(THIRD, |third| third.target_port = 8081);
    assert_eq!(peers(&lab.run(&lab.n1, "check --peers"))["n3"], true, "a reset is an answer");

    let other = n3.pod("far/other", 4);
    lab.edit(THIRD, |it| {
        (it.target_port, it.endpoints) = (8080, vec![web3.backend.clone(), other.backend.clone()])
    });
    web3.sh_both("$iptables -I INPUT -j DROP");
    let run = lab.run(&lab.n1, "check --peers");
    assert_eq!(
        (&peers(&run)["n3"], of_peers(&run), run.exit),
        (&json!(true), vec![], Some(0)),
        "{run}"
    );
}

#[test]
fn a_peer_whose_endpoints_may_be_guarded_is_not_tested() {
    let policy = |version: &str, kind: &str, spec: Value| json!({"apiVersion": version, "kind": kind, "metadata": {"namespace": "far", "name": "closed"}, "spec": spec});
    let selecting = |labels: Value| {
        policy(
            "networking.k8s.io/v1",
            "NetworkPolicy",
            json!({"podSelector": {"matchLabels": labels}}),
        )
    };
    for (policy, is_tested) in [
        (selecting(json!({"app": "another"})), true),
        (selecting(json!({"app": "third"})), false),
        (selecting(json!({"tier": "not in the Service's selector"})), false),
        (policy("cilium.io/v2", "CiliumNetworkPolicy", json!({"ingress": [{}]})), false),
    ] {
        let (lab, n3, _web3) = three_nodes();
        n3.sh_both("$iptables -I FORWARD -j DROP");
        lab.add_object(policy);
        let run = lab.run(&lab.n1, "check --peers");
        assert_eq!(peers(&run).get("n3").is_some(), is_tested, "{run}");
        assert_eq!(run.not_seen().contains("free of ingress policies: n3"), !is_tested, "{run}");
        assert_eq!(run.exit, Some(is_tested.into()), "{run}");
    }
}

#[test]
fn an_endpoint_on_the_nodes_own_address_does_not_test_the_pod_network() {
    let (lab, _n3, _web3) = three_nodes();
    lab.edit(THIRD, |it| {
        it.endpoints = vec![Backend { node: Some("n3".into()), ..Backend::host(13) }]
    });
    let run = lab.run(&lab.n1, "check --peers");
    assert!(peers(&run).get("n3").is_none() && run.not_seen().contains("policies: n3"), "{run}");
}

#[test]
fn a_monitor_finds_a_silent_peer_that_no_client_calls_and_sees_it_return() {
    let (lab, n3, _web3) = three_nodes();
    n3.sh(BLOCK_TUNNEL);
    let monitor = lab.monitor(&lab.n1, "--probe-interval 1s --record-dir flight");
    let run = monitor.wait_for_cause("no_reply");
    assert_eq!(
        (run.status(), of_peers(&run)),
        ("healthy", vec![json!(["n3", "no_reply", "network"])])
    );
    // A probe that is still open gets through with its next SYN, and is then no failure.
    monitor.wait_until("a third round", |run| run.verdict["failed"].as_u64() > Some(6));
    n3.sh("iptables -F INPUT");
    monitor.wait_until("its return", |run| peers(run)["n3"] == true && run.findings().is_empty());
    monitor.wait_for_log("cleared no_reply on n3");
    monitor.stop();
    let mut report = std::process::Command::new(lab::binary("viptrace"));
    report.args(["report", "-o", "json", "--last", "1h"]).arg(lab.file("flight"));
    let run = Run::of(report);
    assert_eq!(of_peers(&run), [json!(["n3", "no_reply", "network"])], "{run}");

    let monitor = lab.monitor(&lab.n1, "--probe-interval 1s --no-peers");
    let run = monitor.wait_until("three rounds", |run| run.verdict["flows"].as_u64() > Some(20));
    assert_eq!(peers(&run), json!({}));
}

#[test]
fn the_probed_node_blames_no_service_for_a_peers_probes_and_names_its_own_fault() {
    let lab = Lab::new();
    // A port that a Service declares, and that nothing serves or calls.
    lab.edit(lab::WEB, |web| web.target_port = 8081);
    let check = &check_without_probing(&lab, "web");
    let trace = lab.trace(&lab.n2);
    assert_eq!(peers(&lab.run(&lab.n1, check))["n2"], true);
    let run = trace.stop();
    assert!(run.findings().is_empty() && run.verdict["failed_split"]["not_in_scope"] == 3, "{run}");

    lab.n2.sh("iptables -I FORWARD -p tcp -j DROP");
    let trace = lab.trace(&lab.n2);
    assert_eq!(peers(&lab.run(&lab.n1, check))["n2"], false);
    trace.stop().expect("firewall_drop", &["FORWARD"]);
}
