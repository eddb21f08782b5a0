//! Answers for a whole cluster: a check of every node, the monitors' mesh, and a node's evidence.

use lab::{
    Vip, holds_soon,
    kubernetes::{Kubernetes, Pod},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::laptop::Laptop;

fn lines(text: &str, kind: &str) -> Vec<Value> {
    let all = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    all.filter(|line| line["type"] == kind).collect()
}

#[test]
fn a_check_of_all_nodes_names_the_broken_one() {
    let (cluster, _workload) = Kubernetes::start("iptables", 4);
    let laptop = Laptop::new(&cluster);
    cluster.service(Vip("default/empty", 90, 80), "none");
    let labels = json!({"eks.amazonaws.com/compute-type": "fargate"});
    let virtual_node = json!({"metadata": {"name": "fargate-1", "labels": labels}});
    cluster.control.must("POST", "/api/v1/nodes", &virtual_node);
    cluster.nodes[2].sh("iptables -P FORWARD DROP");

    let ended = laptop.run("check --all-nodes --parallel 3 -- --rule-lag 0s", |_| {});
    println!("{}{}", ended.stderr, ended.stdout);
    let rows = ended.stdout.lines().skip(1).take(5);
    let rows =
        Vec::from_iter(rows.map(|row| Vec::from_iter(row.split_whitespace().take(2)).join(" ")));
    assert_eq!(rows[1..], ["UNKNOWN fargate-1", "HEALTHY n1", "HEALTHY n2", "HEALTHY n4"]);
    assert!(rows[0].ends_with(" n3") && ended.exit == Some(1) && ended.stderr.contains("[5/5]"));
    assert!(
        ended.stdout.contains("default/web fails on n3, works on 3 other nodes (firewall_drop)")
    );
    assert_eq!(ended.stdout.matches("default/empty").count(), 1);
    assert!(matches!(&ended.recordings[..], [only] if only.to_str().unwrap().contains("/n3-")));

    cluster.control.kubectl("label node n1 n2 pool=a");
    let ended = laptop.run("check --all-nodes -l pool=a --peers -o json -- --rule-lag 0s", |_| {});
    let verdicts = lines(&ended.stdout, "verdict");
    let verdicts =
        Vec::from_iter(verdicts.iter().map(|it| json!([it["node"], it["status"], it["reaches"]])));
    assert_eq!(verdicts, [json!(["n1", "healthy", ["n2"]]), json!(["n2", "healthy", null])]);
    assert_eq!(lines(&ended.stdout, "comparison")[0]["fails_on"], json!(["n1", "n2"]));
    assert_eq!(ended.exit, Some(0));

    let ended = laptop.run("check --all-nodes -l pool=a --to default/wob", |_| {});
    assert_eq!(
        (ended.stdout.matches("did you mean default/web").count(), ended.exit),
        (2, Some(3))
    );
    laptop.refused("check --all-nodes -l pool=none", &["no Node has the labels pool=none"]);

    let plugin = laptop.start("check --all-nodes --parallel 5", 6, json!({"waiting": {}}));
    plugin.signal(Signal::SIGINT);
    let ended = laptop.end(plugin);
    assert!(
        ended.exit == Some(3) && ended.stdout.contains("5 nodes: 5 unknown"),
        "{}",
        ended.stdout
    );
}

#[test]
fn status_names_the_node_whose_tunnel_port_is_blocked_and_no_other() {
    let (cluster, _workload) = Kubernetes::start("nftables", 4);
    let laptop = Laptop::new(&cluster);
    cluster.use_tunnels();
    let on_each =
        cluster.nodes.iter().map(|it| cluster.pod(it, &format!("default/d-{}", it.name), "daemon"));
    let _daemons: Vec<Pod> = on_each.collect();
    cluster.service(Vip("default/daemon", 90, 80), "daemon");
    cluster.install_chart("monitor.window=20s");
    let monitors = Vec::from_iter(cluster.nodes.iter().map(|node| cluster.monitor(node)));
    let wait_for_status = |done: &dyn Fn(Option<i32>, &str) -> bool| {
        let is_done = |(exit, text): (_, String)| done(exit, &text);
        assert!(holds_soon(|| is_done(cluster.status("-o json"))), "{}", cluster.status("").1);
    };
    wait_for_status(&|exit, text| {
        let reaches_all = |it: &Value| it["reaches"].as_array().is_some_and(|all| all.len() == 3);
        exit == Some(0) && lines(text, "verdict").iter().all(reaches_all)
    });
    assert!(monitors.iter().all(|it| it.raised().is_empty()), "{}", monitors[0].log());

    // As a security group does: the node itself sees no drop.
    cluster.fabric.sh("nft 'add table bridge cloud; add chain bridge cloud group { type filter hook forward priority 0; }; \
        add rule bridge cloud group ip daddr 192.168.50.13 udp dport 8472 drop'");
    wait_for_status(&|_, text| text.contains("n1, n2, n4 cannot reach it"));
    let ((exit, text), json) = (cluster.status(""), cluster.status("-o json").1);
    println!("{text}");
    assert_eq!((exit, lines(&json, "culprit").len()), (Some(1), 1));
    assert_eq!(text.matches("is the likely culprit").count(), 1);
    assert!(text.contains("n3 is the likely culprit") && !text.contains("split"));
    let is_odd = |it: &Value| it["status"] != "healthy";
    assert!(lines(&json, "verdict").into_iter().filter(is_odd).all(|it| it["node"] == "n3"));

    let from_laptop = laptop.run("status -o json", |_| {});
    assert_eq!(
        (lines(&from_laptop.stdout, "culprit"), from_laptop.exit),
        (lines(&json, "culprit"), exit)
    );
    assert!(
        laptop.run("status -l a!=b --stale-after 0s", |_| {}).stdout.contains("4 nodes: 4 unknown")
    );

    brings_back_the_flight_recording(&laptop);
    cluster.fabric.sh("nft delete table bridge cloud");
    wait_for_status(&|_, text| !text.contains("culprit") && !text.contains("unreachable"));
    spares_the_api_server(&cluster);
}

fn brings_back_the_flight_recording(laptop: &Laptop) {
    let folder = laptop.cluster.host_path(&laptop.cluster.nodes[0]).join("recordings");
    let report = format!("report node/n1 --last 30m --flight-dir {}", folder.display());
    let ended = laptop.run(&format!("{report} -o html"), |_| {});
    assert!(
        ended.stdout.starts_with("<!DOCTYPE html>") && ended.stdout.contains("n3"),
        "{}",
        ended.stderr
    );
    let saved =
        ended.folder().join(ended.stderr.split("saved ").nth(1).unwrap().lines().next().unwrap());
    let replay =
        std::process::Command::new(lab::binary("viptrace")).arg("report").arg(saved).output();
    let replay = String::from_utf8(replay.unwrap().stdout).unwrap();
    assert!(replay.contains(" on the path to n3") && ended.exit == Some(1), "{replay}");
    let lacking = laptop.run("report node/n1 --flight-dir /none", |_| {});
    lacking.could_not_run(&["n1 has no flight recording in /none"]);
}

/// Every list comes from the cache, and no monitor lists other Nodes than by name.
fn spares_the_api_server(cluster: &Kubernetes) {
    let audit = cluster.control.audit();
    let lists = Vec::from_iter(audit.iter().filter(|event| event["verb"] == "list"));
    assert!(lists.iter().any(|event| event["objectRef"]["resource"] == "nodes"));
    for event in lists {
        let uri = event["requestURI"].as_str().unwrap();
        assert!(uri.contains("resourceVersion=0") && !uri.contains("limit="), "{uri}");
        assert!(!uri.contains("/nodes") || uri.contains("metadata.name"), "{uri}");
    }
}
