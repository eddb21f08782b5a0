//! What must stay quiet.

use lab::{DNS, Vip, WEB};

use crate::stage::{LOCAL, LOCAL_DNS, NODE_PORTS, Stage};

pub fn every_path_works(stage: &Stage) {
    let run = stage.viptrace("check").wait();
    run.expect_clean_audit("Cilium");
    run.expect_end("healthy", 0);
    stage.keep(&run, "healthy-check");

    let trace = stage.viptrace("trace");
    let calls = [
        stage.call(&[WEB.both(), LOCAL.both()].concat(), ""),
        stage.call(&[DNS.both(), LOCAL_DNS.both()].concat(), "--dns lab"),
        stage.call_from_outside(11, NODE_PORTS[0], ""),
        stage.call_from_outside(11, NODE_PORTS[1], "--dns lab"),
    ];
    let flows = calls.map(lab::Calls::answered).iter().map(|calls| calls.flows).sum();
    let run = trace.stays_quiet(flows, "delivered");
    assert!(run.flows.values().all(|flow| !flow["backend"].is_null()), "{run}");
    stage.keep(&run, "healthy-trace");

    // n2 passes a NodePort's flows on to n1.
    let trace = stage.cluster.viptrace(stage.n2(), "trace");
    let _calls = [
        stage.call_from_outside(12, NODE_PORTS[0], "").answered(),
        stage.call_from_outside(12, NODE_PORTS[1], "--dns lab").answered(),
    ];
    stage.keep(&trace.stays_quiet(4, "delivered"), "healthy-forwarded");
}

pub fn services_come_and_go(stage: &Stage) {
    for number in 100..104 {
        let brief = Vip("default/brief", number, 80);
        stage.cluster.service(brief, "web");
        let check = stage.cluster.viptrace(stage.n1(), "check");
        stage.cluster.remove_service(brief);
        let run = check.wait();
        assert!(run.findings().iter().all(|finding| finding["scope"] != "node"), "{run}");
    }
}

pub fn a_silent_peer_is_no_wrong_route(stage: &Stage) {
    let server = &stage.workload.server;
    server.sh_both("$iptables -I INPUT -p tcp --dport 8080 -j DROP");
    let run = stage.viptrace("check --to default/web").wait();
    assert!(run.flows.values().all(|flow| flow["cause"] == "no_reply"), "{run}");
    run.expect("no_reply", &["n2"]);
    stage.keep(&run, "no_reply");
    server.sh_both("$iptables -D INPUT 1");
}

pub fn an_empty_node_is_not_probed_from_the_health_endpoint(stage: Stage) {
    let Stage { cluster, workload, local, other, .. } = stage;
    for pod in [workload.client, local, other] {
        cluster.remove_pod(&cluster.nodes[0], pod);
    }
    let run = cluster.viptrace(&cluster.nodes[0], "check --to default/web").wait();
    assert_eq!(run.verdict["probed_from"], serde_json::json!(["host"]), "{run}");
    assert!(run.not_seen().contains("no pod is on n1"), "{run}");
}
