//! A node loses its Service rules and stays Ready.

use std::collections::BTreeSet;

use lab::{
    API, Run, WEB, holds_soon,
    kubernetes::{Kubernetes, succeed},
};
use serde_json::Value;

const SHORT_WINDOW: &str = "monitor.window=8s,monitor.extraArgs={--probe-interval=5s}";

#[track_caller]
fn wait_for_status(cluster: &Kubernetes, exit: i32, phrase: &str) {
    let matches = |(code, text): (_, String)| code == Some(exit) && text.contains(phrase);
    let came = holds_soon(|| matches(cluster.status("")));
    println!("{}", cluster.status("").1);
    assert!(came, "no {phrase:?} with exit status {exit}");
}

fn source(run: &Run) -> String {
    run.verdict["cluster_state"]["from"].to_string()
}

fn is_found_singled_out_and_recovers(mode: &'static str) -> Kubernetes {
    let (cluster, workload) = Kubernetes::start(mode, 3);
    cluster.control.add_admin_policy("elsewhere");
    cluster.install_chart(SHORT_WINDOW);
    let n1 = &cluster.nodes[0];
    let mut monitors: Vec<_> = cluster.nodes.iter().map(|node| cluster.monitor(node)).collect();
    wait_for_status(&cluster, 0, "3 nodes: 3 healthy");
    assert!(source(&monitors[0].verdict()).contains("the API server at https://10.96.0.1"));

    // Nothing but the monitor's own probes meets the fault.
    cluster.remove_service_rules(n1);
    monitors[0].wait_for_cause("vip_not_translated");
    wait_for_status(&cluster, 1, "default/kubernetes fails on n1, works on 2 other nodes");
    let described = cluster.control.kubectl("describe node n1");
    assert!(
        described.contains("ServicePathProblem   True")
            && described.contains("Warning  ServicePath"),
        "{described}"
    );
    assert_eq!(
        cluster.control.kubectl("get node n1 --no-headers").split_whitespace().nth(1),
        Some("Ready")
    );

    monitors.remove(0).stop();
    wait_for_status(&cluster, 3, "the monitor has stopped");
    let again = cluster.monitor(n1);
    let run = again.wait_for_status("broken");
    run.expect(
        "vip_not_translated",
        &[
            if mode == "iptables" { "default gateway 192.168.50.1" } else { "cluster-ips-check" },
            "192.168.50.10:6443",
        ],
    );
    assert!(
        source(&run).contains("saved endpoint https://192.168.50.10:6443, since https://10.96.0.1"),
        "{}",
        source(&run)
    );
    wait_for_status(&cluster, 1, "default/kubernetes fails on n1, works on 2 other nodes");

    cluster.restore_service_rules(n1);
    wait_for_status(&cluster, 0, "3 nodes: 3 healthy");
    again.wait_for_log("cleared vip_not_translated on default/kubernetes");
    cluster.call(&workload.client, &WEB.both(), "").answered();
    assert!(monitors.iter().all(|other| other.raised().is_empty()), "{}", monitors[0].log());
    assert_eq!(cluster.status("--stale-after 0s").0, Some(3));
    drop((monitors, again));
    cluster
}

#[test]
fn under_iptables_with_no_more_permissions_than_it_uses() {
    let cluster = is_found_singled_out_and_recovers("iptables");
    let recordings = cluster.host_path(&cluster.nodes[0]).join("recordings");
    let report =
        std::process::Command::new(lab::binary("viptrace")).arg("report").arg(recordings).output();
    assert!(
        String::from_utf8(report.unwrap().stdout)
            .unwrap()
            .contains("nothing on n1 translates default/kubernetes")
    );

    let audit = cluster.control.audit();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_string();
    let used = audit.iter().filter(|event| event["objectRef"].is_object()).map(|event| {
        let (verb, uri) = (text(&event["verb"]), text(&event["requestURI"]));
        let resource =
            [text(&event["objectRef"]["resource"]), text(&event["objectRef"]["subresource"])]
                .join("/");
        let only_its_own = resource == "pods/" || (resource == "nodes/" && verb == "watch");
        assert!(!only_its_own || uri.contains("fieldSelector"), "{uri}");
        format!("{verb} {}", resource.trim_end_matches('/'))
    });
    let roles = cluster.control.kubectl("get clusterrole,role viptrace -o json");
    let roles: Value = serde_json::from_str(&roles).unwrap();
    let each = |list: &Value| list.as_array().unwrap().clone();
    let mut granted = BTreeSet::new();
    for rule in each(&roles["items"]).iter().flat_map(|role| each(&role["rules"])) {
        for resource in each(&rule["resources"]) {
            granted.extend(
                each(&rule["verbs"])
                    .iter()
                    .map(|verb| format!("{} {}", text(verb), text(&resource))),
            );
        }
    }
    assert_eq!(used.collect::<BTreeSet<_>>(), granted);
}

#[test]
fn under_nftables() {
    is_found_singled_out_and_recovers("nftables");
}

#[test]
fn without_the_api() {
    let (cluster, workload) = Kubernetes::start("iptables", 2);
    cluster.install_chart(SHORT_WINDOW);
    let (n1, control) = (&cluster.nodes[0], &cluster.control);
    let check = |arguments: &str| {
        Run::parse(
            &cluster.in_pod(n1, &format!("check -o json {arguments}")).output().unwrap().stdout,
        )
    };

    // A first start, with the VIP already broken and nothing saved.
    cluster.remove_service_rules(n1);
    let run = check("");
    run.expect("vip_not_translated", &["default/kubernetes"]);
    assert_eq!(
        (run.status(), source(&run).contains("KUBERNETES_SERVICE_HOST")),
        ("broken", true),
        "{run}"
    );
    let run = check(
        "--api-server 192.168.50.10:6443 --from default/client --to default/web --rule-lag 0s",
    );
    run.expect("vip_not_translated", &["its backends answer directly"]);
    let monitor = cluster.monitor(n1);
    monitor.wait_for_status("broken").expect("vip_not_translated", &["default/kubernetes"]);
    assert_eq!(monitor.metric("viptrace_cluster_state_age_seconds"), None);
    cluster.restore_service_rules(n1);
    monitor.wait_until("current state", |run| run.verdict["cluster_state"]["age_s"] == 0);
    let doctor = succeed(&mut cluster.in_pod(n1, "doctor"));
    assert!(doctor.contains("the API server at") && doctor.contains("1 Pods"), "{doctor}");

    cluster.rotate_token();
    control.stop_api_server();
    let run = monitor
        .wait_until("old state", |run| run.verdict["cluster_state"]["age_s"].as_u64() > Some(1));
    assert!(run.verdict["not_seen"].to_string().contains(" s old"), "{run}");
    assert!(
        monitor.metric("viptrace_cluster_state_age_seconds") > Some(1.0)
            && monitor.get("/readyz").0 == 200
    );
    // The API's own death is no fault of the node.
    let run = monitor.wait_until("a dead API", |run| {
        run.status() == "healthy"
            && run.findings().iter().any(|finding| finding["cause"] == "backend_refused")
    });
    assert_eq!(run.finding("backend_refused")["service"], API.0);

    drop(monitor);
    let monitor = cluster.monitor(n1);
    assert!(source(&monitor.verdict()).contains("saved state"), "{}", monitor.log());
    cluster.remove_service_rules(n1);
    let _calls = cluster.call(&workload.client, &WEB.both(), "--count 2");
    let about_web = |finding: &Value| {
        finding["service"] == "default/web" && finding["cause"] == "vip_not_translated"
    };
    monitor.wait_until("the fault", |run| run.findings().iter().any(about_web));

    // It gets back in by the saved endpoint, with a token that has been replaced since it started.
    control.start_api_server();
    cluster.rotate_token();
    monitor.wait_for_log("cluster state is current again");
    wait_for_status(&cluster, 1, "default/kubernetes fails on n1");
}
