//! What `deploy/` holds, checked by the programs that read it.

use std::{fs, process::Command};

use lab::{
    API, APP, Lab, Namespace, Process, holds_soon,
    kubernetes::{ControlPlane, Kubernetes, succeed, tool},
};
use serde_json::{Value, json};

fn run(host: &Namespace, program: &str, arguments: &str) -> Command {
    let mut command = host.command(tool(program));
    command.args(arguments.split(' ')).current_dir(ControlPlane::source(""));
    command
}

#[test]
fn helm_lints_the_chart_and_the_alerts_pass_their_tests() {
    let host = Namespace::new();
    let all = "podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true,debug.node=n1,apiServer=https://[fd50::10]:6443";
    succeed(&mut run(&host, "helm", "lint --strict deploy/chart"));
    succeed(&mut run(&host, "helm", &format!("lint --strict deploy/chart --set {all}")));
    succeed(&mut run(&host, "promtool", "check rules deploy/chart/files/alerts.yaml"));
    succeed(&mut run(&host, "promtool", "test rules tests/kubernetes/alerts.test.yaml"));
}

#[test]
fn the_api_server_accepts_the_manifests() {
    let (cluster, _workload) = Kubernetes::start("nftables", 2);
    for file in ["viptrace", "debug-pod"] {
        let path = ControlPlane::source(&format!("deploy/{file}.yaml"));
        cluster.control.kubectl(&format!("apply --validate=strict -f {path}"));
    }
    let pod = cluster.control.must(
        "GET",
        "/api/v1/namespaces/kube-system/pods/viptrace-debug-pod",
        &Value::Null,
    );
    let set = cluster.control.must(
        "GET",
        "/apis/apps/v1/namespaces/kube-system/daemonsets/viptrace",
        &Value::Null,
    );
    for spec in [&pod["spec"], &set["spec"]["template"]["spec"]] {
        assert_eq!((&spec["hostNetwork"], &spec["dnsPolicy"]), (&json!(true), &json!("Default")));
        assert_eq!(spec["tolerations"], json!([{"operator": "Exists"}]));
    }
    let rule = "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms[0].matchExpressions[0]";
    cluster
        .install_chart(&format!("dashboard.enabled=true,{rule}.key=pool,{rule}.operator=Exists"));
    for (name, labels) in [
        ("real", json!({"pool": "a"})),
        ("fargate", json!({"pool": "a", "eks.amazonaws.com/compute-type": "fargate"})),
        ("aci", json!({"pool": "a", "type": "virtual-kubelet"})),
    ] {
        cluster.control.must(
            "POST",
            "/api/v1/nodes",
            &json!({"metadata": {"name": name, "labels": labels}}),
        );
    }
    cluster.control.kubectl("label node aci fargate real kubernetes.io/os=linux");
    let places = || {
        cluster.control.kubectl("get pods -n kube-system -l app.kubernetes.io/component=monitor -o jsonpath={..matchFields..values[0]}")
    };
    assert!(holds_soon(|| places() == "real"), "{}", places());
    let (exit, text) = cluster.status("");
    assert!(exit == Some(3) && text.contains("no monitor has published here"), "{text}");
    let debug = "debug node/n1 --profile=sysadmin --image=viptrace:0.1.0 -- viptrace check";
    assert!(cluster.control.kubectl(debug).contains("node-debugger-n1"));
}

#[test]
fn prometheus_scrapes_it_and_every_panel_has_data() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let _app = lab.app(&[&lab.n2, &lab.n2], |at, talk| talk.answer_after(700 * at as u64));
    let monitor = lab.monitor(&lab.n1, "--window 5m");
    lab.client.connect(&APP.both(), 12).all(|mut talk| talk.ask(2));
    monitor.wait_for_cause("backend_slow");
    lab.n1.sh("echo unwanted | socat -u - UDP:127.0.0.1:9");
    monitor.wait_for_cause("vip_not_translated");
    fs::write(lab.file("metrics"), monitor.get("/metrics").1).unwrap();
    succeed(
        run(&lab.n1, "promtool", "check metrics")
            .stdin(fs::File::open(lab.file("metrics")).unwrap()),
    );

    let config = json!({"global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [ControlPlane::source("deploy/chart/files/alerts.yaml")],
        "scrape_configs": [{"job_name": "viptrace", "static_configs": [{"targets": [monitor.address]}]}]});
    fs::write(lab.file("prometheus.yml"), config.to_string()).unwrap();
    let mut prometheus = run(
        &lab.n1,
        "prometheus",
        "--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address=127.0.0.1:9090 --log.level=error",
    );
    let _prometheus = Process::spawn(prometheus.current_dir(lab.file("")));

    let dashboard = fs::read(ControlPlane::source("deploy/chart/files/dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&dashboard).unwrap();
    let targets = dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    for query in queries.chain([r#"ALERTS{alertname="ViptraceNodeBroken"}"#]) {
        let query = query.replace("$instance", ".*").replace("$__rate_interval", "1m");
        let ask = || {
            run(&lab.n1, "promtool", "query instant http://127.0.0.1:9090")
                .arg(&query)
                .output()
                .unwrap()
        };
        assert!(
            holds_soon(|| String::from_utf8_lossy(&ask().stdout).contains("=>")),
            "{query}: {:?}",
            ask()
        );
    }

    let firing = || {
        let answer = lab.n1.sh("curl -s http://127.0.0.1:9090/api/v1/alerts");
        let alerts = serde_json::from_str::<Value>(&answer).unwrap()["data"]["alerts"].take();
        alerts.as_array().unwrap().iter().find(|alert| alert["state"] == "firing").cloned()
    };
    // The rule itself waits for a minute.
    assert!((0..3).any(|_| holds_soon(|| firing().is_some())));
    let alert = firing().unwrap();
    let labels = json!({"alertname": "ViptraceNodeBroken", "instance": monitor.address, "severity": "critical"});
    let notes = ["node", "cause", "runbook_url"].map(|name| &alert["annotations"][name]);
    assert_eq!(alert["labels"], labels);
    assert_eq!(notes, ["n1", "vip_not_translated", "docs/causes.md#vip_not_translated"]);
}
