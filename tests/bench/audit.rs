//! What the audit adds to `check` and to `monitor`, on real kube-proxy's rules.

use std::{
    process::Stdio,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{
    API, ApiStub, DNS, LOCAL, Process, Run, Service, Vip, WEB,
    kubernetes::{kube_proxy_arguments, tool},
};
use serde_json::json;

use crate::{contender::Tool, heading, sample::Sample, stage::Stage};

const RUNS: usize = 3;
const LONGEST_SYNC: Duration = Duration::from_secs(900);
const WATCHED: Duration = Duration::from_secs(60);
const FIRST_NUMBER: u16 = 1000;
/// The CNI's own rules, which go with the lab's proxy.
const MASQUERADE: &str = "nft 'add table inet cni; \
    add chain inet cni out { type nat hook postrouting priority 110; }; \
    add rule inet cni out ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade; \
    add rule inet cni out ip6 saddr fd44::/16 ip6 daddr != fd44::/16 masquerade'";

/// `stage` is only the first of several.
pub fn run(stage: Stage) {
    heading(&[
        "Mode",
        "Services",
        "`check`, s",
        "With `--no-audit`, s",
        "`monitor`, % of a core",
        "With `--no-audit`",
    ]);
    let mut first = Some(stage);
    for (mode, services) in [("iptables", 10), ("iptables", 10_000), ("nftables", 10_000)] {
        let stage = first.take().unwrap_or_else(|| Stage::new(false));
        program(&stage, mode, services);
        let [with, without] = ["", "--no-audit"].map(|flag| {
            let times: Sample = (0..RUNS).map(|_| check(&stage, flag, services)).collect();
            let monitor = Tool::viptrace(&stage, &format!("monitor {flag}"));
            let share = monitor.share_during(|| sleep(WATCHED));
            monitor.stop();
            (times, share)
        });
        println!(
            "| {mode} | {services} | {:.1} | {:.1} | {:.2} | {:.2} |",
            with.0, without.0, with.1, without.1
        );
    }
}

/// Has kube-proxy write the node's rules for this many more Services, and then ends it.
fn program(stage: &Stage, mode: &str, services: u16) {
    let (lab, node) = (&stage.lab, stage.node());
    for vip in [API, DNS, WEB, LOCAL, crate::stage::VIP] {
        lab.edit(vip, |service| service.missing_on = vec![node.name]);
    }
    lab.add_services((FIRST_NUMBER..FIRST_NUMBER + services).map(|number| {
        let vip = Vip("", number, 80);
        Service {
            name: format!("many/s{number}"),
            missing_on: vec!["n1", "n2"],
            spec: json!({"clusterIPs": [vip.ips()[0]], "ipFamilies": ["IPv4"]}),
            ..Service::new(vip, vec![stage.server().backend.clone()])
        }
    }));
    node.sh("nft flush ruleset");
    node.sh(MASQUERADE);
    let _api = ApiStub::start(lab, &[]);
    let mut command = node.command(tool("kube-proxy"));
    command.args(kube_proxy_arguments(node.name, mode).split_whitespace());
    let _proxy = Process::spawn(command.current_dir(lab.file("")).stderr(Stdio::null()));
    let last = [Vip("", FIRST_NUMBER + services - 1, 80).v4()[0], WEB.both()[1]];
    let began = Instant::now();
    while !lab.call(stage.client(), &last, "--wait 1000").all_answered() {
        assert!(began.elapsed() < LONGEST_SYNC, "kube-proxy has written no rules");
        sleep(Duration::from_secs(1));
    }
    // A monitor audits few Services by a file that is minutes old.
    let file = std::fs::File::open(lab.file("cluster.json")).expect("the cluster file");
    file.set_modified(std::time::SystemTime::now() + LONGEST_SYNC).expect("the lab's own file");
}

fn check(stage: &Stage, flag: &str, services: u16) -> f64 {
    let mut command = stage.lab.viptrace(stage.node(), &format!("check -o json {flag}"));
    let began = Instant::now();
    let output = command.output().expect("viptrace runs");
    let (seconds, run) = (began.elapsed().as_secs_f64(), Run::parse(&output.stdout));
    let audited = run.verdict["audit"]["frontends"].as_u64();
    assert!(
        audited.is_none_or(|count| count > services.into()) && audited.is_some() == flag.is_empty(),
        "{run}"
    );
    assert!(run.findings().iter().all(|finding| finding["scope"] != "node"), "{run}");
    seconds
}
