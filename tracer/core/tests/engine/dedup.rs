//! Counting repeated handshakes, in place of following them, changes no verdict.

use std::{sync::Arc, time::Duration};

use proptest::{prelude::*, test_runner::RngSeed};
use tracer_core::{
    Deduplicator, Engine, Peers,
    model::{
        cluster::{ClusterState, Pod},
        filter::View,
        mode::Mode,
        net::{FlowId, Time},
        observation::Observation,
        packet::{Kind, Point},
        report::Verdict,
    },
};

use crate::{
    builder::api,
    node::{BACKEND, Node, POD, VIP, tuple},
};

const MODE: Mode = Mode::Monitor { window: Duration::from_secs(600) };

fn monitor(deduplicates: bool) -> Node {
    let mut node = Node::new();
    (node.deduplicator, node.recorded) =
        (deduplicates.then(Deduplicator::default), Some(Vec::new()));
    node.observe(Observation::Mode(MODE));
    node
}

/// A burst of a thousand like handshakes.
fn busy_monitor() -> Node {
    let mut node = monitor(true);
    for port in 1000..2000 {
        node.request(Kind::Syn, port, Some(BACKEND));
        node.reply(Kind::SynAck, port);
    }
    node
}

#[test]
fn a_replay_of_what_a_monitor_observed_counts_the_repeats_and_has_no_window() {
    let mut live = busy_monitor();
    live.wait(700_000);
    let engine = Engine::replaying(View::default(), Peers::default(), FlowId(1));
    let mut replay = Node::start(engine, "n1", Time(0));
    live.recorded.take().unwrap().into_iter().for_each(|observation| replay.observe(observation));
    assert_eq!(replay.outcomes, live.outcomes);
    let (replay, live) = (replay.end(), live.end());
    assert_eq!((replay.flows, replay.window_ns, live.flows), (1000, None, 0));
}

#[test]
fn most_of_a_burst_is_only_counted() {
    let mut node = busy_monitor();
    node.wait(1000);
    assert!(node.outcomes.len() < 50, "{} were followed", node.outcomes.len());
    assert_eq!(node.end().targets[0].delivered, 1000);
}

#[test]
fn what_befalls_the_example_later_is_not_shared() {
    let mut node = monitor(true);
    for port in 1000..1100 {
        node.request(Kind::Syn, port, Some(BACKEND));
        node.reply(Kind::SynAck, port);
    }
    node.wait(300);
    // The client resets it under its backend's address, as it does when a translation is lost.
    let reset = tuple(Kind::Rst, 1000, BACKEND);
    node.see(Point::TcIngress, POD, Kind::Rst, 7, reset);
    node.wait(1000);
    let verdict = node.end();
    assert_eq!((verdict.flows, verdict.failed), (100, 1));
}

#[test]
fn flows_to_a_foreign_pod_that_were_only_counted_are_no_lag_of_the_rules() {
    let mut node = monitor(true);
    let foreign = Pod { addresses: vec![[10, 244, 2, 3].into()], ..Pod::default() };
    let real = "10.244.2.4:53";
    node.observe(Observation::Cluster(Box::new(ClusterState {
        services: Some(vec![api(&[real])]),
        pods: Some(vec![Arc::new(foreign)]),
        ..ClusterState::default()
    })));
    // Every such flow after the first to the real endpoint is only counted.
    for port in 1000..1100 {
        let backend = if port == 1050 { real } else { BACKEND };
        node.request(Kind::Syn, port, Some(backend));
        node.reply_from(backend, Kind::SynAck, port);
    }
    node.wait(3000);
    assert_eq!(node.end().failed, 99);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(100) })]

    #[test]
    fn the_verdict_is_the_same_with_and_without(fates in prop::collection::vec(0..16_u8, 0..300)) {
        let verdict = |deduplicates| {
            let mut node = monitor(deduplicates);
            for (port, fate) in (1000..).zip(&fates) {
                node.request(Kind::Syn, port, [Some(VIP), None].get(usize::from(*fate)).copied().unwrap_or(Some(BACKEND)));
                match fate {
                    ..3 => {}
                    3 => node.reply(Kind::Rst, port),
                    _ => node.reply(Kind::SynAck, port),
                }
                match fate {
                    4 => node.wait(300),
                    5..10 => node.request(Kind::Fin, port, Some(BACKEND)),
                    _ => {}
                }
            }
            node.wait(5000);
            let Verdict { status, flows, failed, findings, targets, .. } = node.end();
            let findings = Vec::from_iter(findings.iter().map(|finding| (finding.cause, finding.count)));
            (status, flows, failed, findings, Vec::from_iter(targets.into_iter().map(|target| (target.backends, target.handshake_ns))))
        };
        prop_assert_eq!(verdict(true), verdict(false));
    }
}
