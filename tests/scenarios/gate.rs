//! `check --strict` and `--baseline`.

use lab::{Backend, LOCAL, Lab, Run, Service, Vip, WEB};
use serde_json::{Value, json};

const BROKEN: Vip = Vip("shop/broken", 90, 80);
const MENDED: Vip = Vip("shop/mended", 91, 80);
const DELETED: Vip = Vip("shop/deleted", 92, 80);

#[track_caller]
fn expect_incomplete(lab: &Lab, arguments: &str, phrase: &str) {
    let usual = lab.run(&lab.n1, &format!("check {arguments}"));
    usual.expect_end("healthy", 0);
    assert!(usual.verdict.get("incomplete").is_none(), "{usual}");
    let strict = lab.run(&lab.n1, &format!("check --strict {arguments}"));
    strict.expect_end("unknown", 3);
    assert!(strict.last_line().contains(phrase), "{strict}");
}

fn unready_pod(namespace: &str, name: &str, node: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name},
        "spec": {"nodeName": node}, "status": {"conditions": [{"type": "Ready", "status": "False"}]}})
}

#[test]
fn a_strict_check_names_each_part_that_was_not_done() {
    let lab = Lab::new();
    // None of these is this node's proxy or CNI.
    lab.add_object(unready_pod("shop", "picnic-0", "n1"));
    lab.add_object(unready_pod("kube-system", "cilium-operator-5d8f", "n1"));
    lab.add_object(unready_pod("kube-system", "kube-proxy-other", "n2"));
    let run = lab.run(&lab.n1, "check --strict");
    run.expect_end("healthy", 0);
    assert_eq!(run.verdict["incomplete"], json!([]));

    expect_incomplete(&lab, "--no-audit", "the rules were not audited");
    expect_incomplete(&lab, "--from host", "no pod was probed from");
    lab.client.sh("ip -6 address flush dev eth0");
    expect_incomplete(&lab, "--from shop/client", "no IPv6 Service was probed from a pod");
    lab.add_object(unready_pod("kube-system", "rke2-canal-abcde", "n1"));
    expect_incomplete(&lab, "", "kube-system/rke2-canal-abcde is not Ready");

    lab.edit(WEB, |web| web.missing_on = vec!["n1"]);
    lab.run(&lab.n1, "check --strict").expect_end("degraded", 1);
}

fn services_in(run: &Run, list: &str) -> Vec<String> {
    let all = run.verdict["baseline"][list].as_array().unwrap().iter();
    let mut names = Vec::from_iter(all.map(|it| it["service"].as_str().unwrap().to_string()));
    names.dedup();
    names
}

#[test]
fn only_what_has_ceased_to_work_stops_a_check_with_a_baseline() {
    let lab = Lab::new();
    let working = || vec![lab.web2.backend.clone()];
    lab.add_services([
        Service::new(BROKEN, vec![]),
        Service::new(MENDED, vec![]),
        Service::new(DELETED, working()),
    ]);
    let before = lab.run(&lab.n1, "check");
    let check = format!("check --baseline {}", before.recording.display());
    lab.edit(MENDED, |it| it.endpoints = working());
    lab.edit(DELETED, |it| (it.is_listed, it.missing_on) = (false, vec!["n1", "n2"]));
    lab.add_services([Service::new(Vip("shop/new", 93, 80), vec![])]);
    // A Service that was made again has another address.
    lab.edit(LOCAL, |it| it.vip = Vip(LOCAL.0, 94, 80));

    let run = lab.run(&lab.n1, &check);
    run.expect_end("healthy", 0);
    let lists = ["regressed", "mended", "still_failing", "new_failures", "not_tried", "deleted"];
    assert_eq!(
        lists.map(|list| services_in(&run, list).join(" ")),
        ["", MENDED.0, BROKEN.0, "shop/new", "", DELETED.0]
    );
    lab.run(&lab.n1, &format!("{check} --to shop/broken")).expect_end("unknown", 3);

    lab.edit(LOCAL, |it| it.endpoints = Vec::<Backend>::new());
    let run = lab.run(&lab.n1, &check);
    run.expect_end("healthy", 1);
    assert_eq!(services_in(&run, "regressed"), [LOCAL.0]);
    println!("{}", run.report(""));
    assert!(run.report("").contains("fails now: shop/local:80/tcp (no_endpoints)"));

    let after = lab.run(&lab.n1, "check");
    let compare = |then: &Run, now: &Run| {
        let mut report = std::process::Command::new(lab::binary("viptrace"));
        report.args(["report", "-o", "json", "--baseline"]).args([&then.recording, &now.recording]);
        Run::of(report)
    };
    let run = compare(&before, &after);
    assert_eq!((services_in(&run, "regressed"), run.exit), (vec![LOCAL.0.into()], Some(1)));
    assert_eq!(compare(&after, &after).exit, Some(0));
}

#[test]
fn a_policy_that_admitted_only_the_baselines_pod_does_not_stop_the_check() {
    let lab = Lab::new();
    let other = lab.n1.pod("tools/other", 9);
    lab.list_pod(&other.backend);
    lab.edit(WEB, |web| web.endpoints = vec![lab.web2.backend.clone()]);
    lab.n2.sh_both("$iptables -I FORWARD -p tcp --dport 8080 -j DROP");
    let [v4, v6] = lab.client.backend.ips;
    lab.n2.sh(&format!(
        "iptables -I FORWARD -s {v4} -j ACCEPT; ip6tables -I FORWARD -s {v6} -j ACCEPT"
    ));
    let before = lab.run(&lab.n1, "check --from shop/client");
    let from = |pod: &str| {
        lab.run(&lab.n1, &format!("check --from {pod} --baseline {}", before.recording.display()))
    };
    assert_eq!(services_in(&from("tools/other"), "regressed"), [WEB.0], "no policy explains it");

    lab.add_object(json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"namespace": "shop", "name": "own"}, "spec": {"podSelector": {}}}));
    let run = from("tools/other");
    assert_eq!(
        (services_in(&run, "new_failures"), run.exit),
        (vec![WEB.0.into()], Some(0)),
        "{run}"
    );

    lab.n2.sh_both("$iptables -D FORWARD 1");
    assert_eq!(services_in(&from("shop/client"), "regressed"), [WEB.0], "the pod is the same");
}

#[test]
fn a_fault_of_the_node_stops_the_check_although_the_baseline_had_it() {
    let lab = Lab::new();
    lab.edit(WEB, |web| web.missing_on = vec!["n1"]);
    let before = lab.run(&lab.n1, "check");
    let run = lab.run(&lab.n1, &format!("check --baseline {}", before.recording.display()));
    run.expect_end("degraded", 1);
    assert_eq!(services_in(&run, "still_failing"), [WEB.0]);
}

#[test]
fn a_baseline_that_proves_nothing_is_refused() {
    let lab = Lab::new();
    let (idle, whole) = (lab.trace(&lab.n1).stop(), lab.run(&lab.n1, "check"));
    let bytes = std::fs::read(&whole.recording).unwrap();
    std::fs::write(lab.file("cut.vtr"), &bytes[..bytes.len() - 40]).unwrap();
    for (file, phrase) in [
        (idle.recording.to_str().unwrap(), "no flow with an outcome"),
        ("cut.vtr", "it lacks the rest of the recording"),
        ("cluster.json", "cannot use --baseline"),
    ] {
        let output = lab.viptrace(&lab.n1, &format!("check --baseline {file}")).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && said.contains(phrase), "{said}");
    }
}
