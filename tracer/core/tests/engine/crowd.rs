//! A monitor with more flows than it has room for gives the counts that a trace of them does.

use std::sync::Arc;

use proptest::{prelude::*, test_runner::RngSeed};
use tracer_core::model::{
    cluster::ClusterState,
    net::{NetnsId, PacketKey, Time},
    observation::{Observation, SocketEvent, SocketStep},
    packet::{Dns, Kind, Point, ResponseCode},
    report::{Status, Verdict},
    service::{Name, Service},
};

use crate::{
    builder::api,
    node::{BACKEND, Node, POD, UPLINK, VIP, tuple},
};

const QUERY: Kind = Kind::Datagram(Some(Dns::Query { id: 7 }));
const RESPONSE: Kind = Kind::Datagram(Some(Dns::Response { id: 7, code: ResponseCode::NO_ERROR }));

fn counts(verdict: Verdict) -> impl PartialEq + std::fmt::Debug {
    let findings =
        Vec::from_iter(verdict.findings.iter().map(|it| (it.cause, it.retried, it.count)));
    let targets = Vec::from_iter(verdict.targets.iter().map(|it| (it.dst, it.flows, it.delivered)));
    (verdict.status, verdict.flows, verdict.failed, verdict.retried.flows, findings, targets)
}

/// Each round begins 500 flows, answers or repeats some of an earlier round's, and lasts 250 ms.
fn play(mut node: Node, fates: &[u8]) -> Verdict {
    // No lookup stays unanswered, since only later ones would tell a lost one from an ignored one.
    let fate_of =
        |port: u16| fates[usize::from(port) % fates.len()] % [6, 3][usize::from(port % 2)];
    let kinds = |port: u16| {
        if port.is_multiple_of(2) { (Kind::Syn, Kind::SynAck) } else { (QUERY, RESPONSE) }
    };
    let ports = |round: u16, ago: u16| {
        round
            .checked_sub(ago)
            .filter(|it| *it < 12)
            .map_or(0..0, |it| 1000 + it * 500..1500 + it * 500)
    };
    for round in 0..16 {
        for port in ports(round, 0) {
            node.request(kinds(port).0, port, Some(if fate_of(port) == 0 { VIP } else { BACKEND }));
            (fate_of(port) == 1).then(|| node.reply(kinds(port).1, port));
        }
        ports(round, 2)
            .filter(|port| fate_of(*port) == 2)
            .for_each(|port| node.reply(kinds(port).1, port));
        for port in ports(round, 4).filter(|port| matches!(fate_of(*port), 3 | 4)) {
            node.request(Kind::Syn, port, Some(BACKEND));
            (fate_of(port) == 3).then(|| node.reply(Kind::SynAck, port));
        }
        node.wait(250);
    }
    node.wait(6000);
    node.end()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(6) })]

    #[test]
    fn flows_that_wait_in_their_thousands_each_get_their_own_outcome(fates in prop::collection::vec(0..6_u8, 7)) {
        prop_assert_eq!(counts(play(Node::monitor(600, Time(0)), &fates)), counts(play(Node::new(), &fates)));
    }
}

#[test]
fn a_failed_flow_that_was_forgotten_is_not_counted_again_when_it_retries() {
    let mut node = Node::monitor(600, Time(0));
    for _ in 0..3 {
        for port in 1000..5000 {
            node.request(Kind::Syn, port, Some(VIP));
            (port % 500 == 0).then(|| node.wait(50));
        }
        node.wait(4000);
    }
    let verdict = node.end();
    assert_eq!((verdict.flows, verdict.failed, verdict.lost), (4000, 4000, 0));
}

#[test]
fn flows_that_there_is_no_room_to_wait_for_are_counted_and_withhold_healthy() {
    let mut node = Node::monitor(600, Time(0));
    node.request(Kind::Syn, 999, Some(BACKEND));
    node.reply(Kind::SynAck, 999);
    for port in 1000..61_000 {
        node.request(Kind::Syn, port, Some(BACKEND));
        (port % 2000 == 0).then(|| node.wait(50));
    }
    node.wait(100);
    let verdict = node.end();
    assert_eq!((verdict.flows, verdict.lost, verdict.status), (60_001, 0, Status::Unknown));
    assert!(verdict.not_seen.iter().any(|it| it.contains("too many were waiting")), "{verdict:?}");
}

#[test]
fn frozen_flows_get_their_outcome_after_others_have_filled_the_table_and_traffic_stops() {
    let mut node = Node::monitor(600, Time(0));
    // Each of these has a backend of its own, so none is like another.
    let backend = |port: u16| format!("10.245.{}.{}:53", port / 256, port % 256);
    for port in 1000..5400 {
        node.request(Kind::Syn, port, Some(&backend(port)));
        node.request(Kind::Syn, port + 5000, Some(BACKEND));
        (port % 500 == 0).then(|| node.wait(50));
    }
    node.wait(200);
    (1000..5400).for_each(|port| node.reply_from(&backend(port), Kind::SynAck, port));
    node.wait(6000);
    let verdict = node.end();
    assert_eq!((verdict.flows, verdict.failed), (8800, 4400));
}

#[test]
fn a_reply_goes_to_the_newer_of_two_waiting_flows_with_the_same_ports() {
    let mut node = Node::monitor(600, Time(0));
    for first_key in [0, 100_000] {
        for port in 1000..3000 {
            let key = first_key + u64::from(port);
            node.see(Point::TcIngress, POD, Kind::Syn, key, tuple(Kind::Syn, port, VIP));
            node.see(Point::TcEgress, UPLINK, Kind::Syn, key, tuple(Kind::Syn, port, BACKEND));
        }
        node.wait(500);
    }
    (1000..3000).for_each(|port| node.reply(Kind::SynAck, port));
    node.wait(3000);
    let delivered = node.outcomes.iter().filter(|(_, (outcome, _))| !outcome.is_failure());
    assert_eq!(Vec::from_iter(delivered.map(|(id, _)| id.0)), Vec::from_iter(2001..=4000));
}

#[test]
fn a_udp_flow_that_was_forgotten_while_it_worked_is_seen_to_fail() {
    const DATAGRAM: Kind = Kind::Datagram(None);
    let mut node = Node::monitor(600, Time(0));
    let to_sink = |node: &mut Node, port, key, leaves_as: &str| {
        node.see(Point::TcIngress, POD, DATAGRAM, key, tuple(DATAGRAM, port, "10.96.0.9:8125"));
        node.see(Point::TcEgress, UPLINK, DATAGRAM, key, tuple(DATAGRAM, port, leaves_as));
    };
    for round in 0..3 {
        (1000..4000)
            .for_each(|port| to_sink(&mut node, port, round << 16 | u64::from(port), BACKEND));
        node.wait(250);
    }
    node.wait(3000);
    to_sink(&mut node, 1000, 7, "10.96.0.9:8125");
    node.wait(3000);
    assert_eq!(node.end().failed, 1);
}

#[test]
fn frozen_flows_take_their_endpoints_removal_as_of_when_it_came() {
    const OTHER: &str = "10.244.2.4:53";
    let on_peer = |endpoints: &[&str]| {
        let mut service = api(endpoints);
        let listed = Arc::make_mut(&mut service).endpoints.iter_mut().flatten();
        listed.for_each(|endpoint| endpoint.node = Some("n2".into()));
        service
    };
    for removed_after in [200, 1000] {
        let play = |node: Node| {
            let mut node = node.service(on_peer(&[BACKEND, OTHER]));
            node.wait(10_000);
            (1000..4000).for_each(|port| node.request(Kind::Syn, port, Some(BACKEND)));
            node.wait(removed_after);
            node.change(Some(on_peer(&[OTHER])));
            node.wait(4000);
            counts(node.end())
        };
        assert_eq!(play(Node::monitor(600, Time(0))), play(Node::new()), "{removed_after}");
    }
}

#[test]
fn a_stalled_connection_that_was_forgotten_is_not_counted_again_as_it_goes_on_stalling() {
    let mut node = Node::monitor(600, Time(0));
    (1000..2800).for_each(|port| node.succeed(port));
    node.wait(100);
    for backoff in (0..9).map(|doublings| 200 << doublings) {
        for port in 1000..2800 {
            node.observe(Observation::Socket(SocketEvent {
                time: node.now,
                netns: NetnsId(POD.0.into()),
                socket: None,
                tuple: tuple(Kind::Syn, port, VIP),
                key: PacketKey(u64::from(port) << 40),
                step: SocketStep::Retransmitted { size: 100, mean_acked_size: 100 },
            }));
        }
        node.wait(backoff);
        // Other flows come all the while.
        (0..500).for_each(|port| node.succeed(3000 + 500 * backoff.ilog2() as u16 + port));
        node.wait(50);
    }
    let verdict = node.end();
    assert_eq!((verdict.flows, verdict.failed), (1800 + 9 * 500, 1800));
}

#[test]
fn the_api_service_is_listed_when_busier_services_have_filled_the_list() {
    let address = |number: u16| format!("10.97.{}.{}", number / 200, number % 200 + 1);
    let other = |number: u16| {
        Arc::new(Service {
            name: Name::new("shop", &format!("app{number}")),
            cluster_ips: vec![address(number).parse().unwrap()],
            ..(*api(&[BACKEND])).clone()
        })
    };
    let services = Some((0..600).map(other).chain([api(&[BACKEND])]).collect());
    let mut node = Node::monitor(600, Time(0));
    node.observe(Observation::Cluster(Box::new(ClusterState { services, ..Default::default() })));
    // So many flows come before and after the API's that it is forgotten when the list is full.
    for port in 1000..7000 {
        node.vip = if port == 4000 { VIP.into() } else { format!("{}:53", address(port % 600)) };
        node.succeed(port);
        (port % 200 == 0).then(|| node.wait(500));
    }
    node.wait(4000);
    let verdict = node.end();
    assert_eq!((verdict.flows, verdict.failed, verdict.targets.len()), (6000, 0, 512));
    assert!(verdict.targets.iter().any(|it| it.service == Some(Name::api_service())));
}
