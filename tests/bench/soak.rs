//! A monitor under traffic, while pods, endpoints and faults come and go.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use lab::{API, Backend, DNS, LOCAL, WEB};

use crate::{
    contender::Tool,
    heading,
    load::{Load, Work},
    stage::Stage,
};

const MINUTES: u32 = 20;
const PODS_AT_ONCE: usize = 20;

pub fn run(stage: &Stage) {
    let (lab, node) = (&stage.lab, stage.node());
    stage.list_services(0..1000);
    let monitor =
        Tool::viptrace(stage, "monitor --no-audit --record-dir flight --record-size 10MB");
    let (mut load, mut pods, mut turn) = (Load::new(stage), VecDeque::new(), 0_u32);
    let (began, mut connections) = (Instant::now(), 0);
    heading(&["Minute", "Pods made", "Connections and lookups", "Resident MiB", "Descriptors"]);
    for minute in 1..=MINUTES {
        while began.elapsed() < Duration::from_secs(60) * minute {
            turn += 1;
            let number = 4 + (turn % 250) as u8;
            pods.push_back(node.pod(&format!("churn/p{turn}"), number));
            pods.drain(..pods.len().saturating_sub(PODS_AT_ONCE));
            lab.edit(LOCAL, |local| local.endpoints = vec![Backend::at(1, number)]);
            // The API Service is broken for the first part of every other minute.
            let broken = began.elapsed().as_secs() % 120 < 20;
            lab.edit(API, |api| api.missing_on = Vec::from_iter(broken.then_some(node.name)));

            let calls = [(API, ""), (WEB, ""), (WEB, "--udp"), (DNS, "--dns example.test")];
            let _calls = calls.map(|(vip, how)| {
                lab.call(&pods[pods.len() / 2], &vip.both(), &format!("--count 5 {how}"))
            });
            connections += stage.client().enter(|| {
                load.repeat(Work::Datagrams, Duration::from_millis(20));
                let works =
                    [Work::Connections, Work::ResetConnections, Work::ShortRequests, Work::Lookups];
                works
                    .map(|work| u64::from(load.repeat(work, Duration::from_millis(50)).0))
                    .iter()
                    .sum::<u64>()
            });
            std::thread::sleep(Duration::from_secs(1));
        }
        let ([resident, _], descriptors) = (monitor.resident_mib(), monitor.proc().fd_count());
        let descriptors = descriptors.expect("it runs");
        println!("| {minute} | {turn} | {connections} | {resident:.1} | {descriptors} |");
    }
    let run = monitor.stop();
    let findings = run.findings().iter().map(|it| format!("{} on {}", it["cause"], it["service"]));
    println!(
        "\nLost: {}. Last findings: {}",
        run.verdict["lost"],
        Vec::from_iter(findings).join(", ")
    );
}
