//! The core's timing and bookkeeping.

use std::{sync::Arc, time::Duration};

use proptest::{prelude::*, test_runner::RngSeed};
use strum::VariantArray;
use tracer_core::{
    Engine, Peers,
    model::{
        cause::Cause,
        cluster::ClusterState,
        filter::View,
        host::{Address, HostChange, HostItem, Role, Route, RouteKind},
        net::{FlowId, NetnsId, PacketKey, Protocol, SocketId, Time},
        observation::{Call, Counters, Observation, Syscall},
        packet::{Dns, Kind, Packet, Point, ResponseCode},
        query::Query,
        report::{Outcome, Status},
    },
};

use crate::node::{BACKEND, CLIENT, Node, POD, UPLINK, VIP, pod, tuple};

#[test]
fn a_loop_is_named_whole_wherever_it_is_cut_short() {
    for hops in 5..9 {
        let mut node = Node::new();
        node.request(Kind::Syn, 1000, None);
        let round = [Point::TcEgress, Point::TcIngress];
        for (point, ttl) in round.into_iter().cycle().zip((0..64).rev()).take(hops) {
            let (kind, key) = (Kind::Syn, PacketKey(1000));
            let packet = Packet {
                tuple: tuple(kind, 1000, BACKEND),
                key,
                kind,
                len: 60,
                ttl,
                tunnel: None,
                fragment: None,
            };
            node.see_packet(point, UPLINK, packet);
        }
        node.wait(5000);
        let summary = node.end().findings.remove(0).summary;
        assert!(summary.ends_with("eth0 out -> eth0 in"), "after {hops} hops: {summary}");
    }
}

#[test]
fn a_flow_that_left_fails_after_two_seconds_and_one_that_did_not_after_four() {
    let mut node = Node::new();
    node.request(Kind::Syn, 1000, Some(BACKEND));
    node.request(Kind::Syn, 1001, None);
    node.wait(1950);
    assert_eq!(node.outcomes(), []);
    node.wait(2000);
    assert_eq!(node.outcomes(), [(Outcome::Unanswered, Some(Cause::NoReply))]);
    node.wait(100);
    assert_eq!(
        node.outcomes()[1],
        (Outcome::Unanswered, Some(Cause::Unexplained)),
        "a missing hop is no evidence of a drop"
    );
}

#[test]
fn a_retransmission_that_is_half_seen_at_the_timeout_is_not_the_one_judged() {
    let mut node = Node::new().link(UPLINK.0, "vpn0", |link| link.role = Role::Tunnel);
    node.request(Kind::Syn, 1000, Some(BACKEND));
    node.wait(3950);
    node.now = node.now + Duration::from_millis(55);
    node.request(Kind::Syn, 1000, None);
    node.observe(Observation::Tick(node.now));
    assert_eq!(node.outcomes(), [(Outcome::Unanswered, Some(Cause::NoReply))]);
}

#[test]
fn late_dns_reply_is_not_a_fault() {
    let mut node = Node::new();
    node.request(Kind::Datagram(Some(Dns::Query { id: 7 })), 1000, Some(BACKEND));
    node.wait(3000);
    assert_eq!(node.engine.verdict().findings.len(), 1);
    node.reply(Kind::Datagram(Some(Dns::Response { id: 7, code: ResponseCode(0) })), 1000);
    let verdict = node.end();
    assert_eq!((verdict.status, verdict.findings.len(), verdict.failed), (Status::Healthy, 0, 0));
}

#[test]
fn three_failures_break_a_node_and_retransmissions_do_not_count() {
    for (flows, status) in [(2, Status::Degraded), (3, Status::Broken)] {
        let mut node = Node::new();
        for _ in 0..3 {
            (0..flows).for_each(|flow| node.request(Kind::Syn, 1000 + flow, Some(VIP)));
            node.wait(1000);
        }
        let verdict = node.end();
        assert_eq!((verdict.status, verdict.findings[0].count), (status, flows.into()));
    }
}

#[test]
fn flows_that_need_the_same_evidence_share_one_query() {
    let mut node = Node::new();
    (0..100).for_each(|flow| node.request(Kind::Syn, 1000 + flow, Some(VIP)));
    node.wait(2500);
    assert_eq!(node.queries.iter().filter(|query| matches!(query, Query::Firewall(_))).count(), 1);
    assert_eq!(node.outcomes(), [(Outcome::Misrouted, Some(Cause::VipNotTranslated)); 100]);
}

#[test]
fn lost_events_prove_neither_silence_nor_health() {
    let mut node = Node::new();
    node.request(Kind::Syn, 1000, Some(BACKEND));
    node.request(Kind::Syn, 1001, Some(BACKEND));
    node.reply(Kind::SynAck, 1001);
    node.wait(100);
    node.observe(Observation::Counters(Counters {
        time: node.now,
        lost: 5,
        ..Counters::default()
    }));
    node.wait(5000);
    let verdict = node.end();
    assert_eq!((verdict.status, verdict.lost, verdict.findings.len()), (Status::Unknown, 5, 0));
}

#[test]
fn a_flow_counts_once_after_it_is_no_longer_followed() {
    let mut node = Node::new();
    node.request(Kind::Syn, 1000, Some(VIP));
    node.wait(200_000);
    let verdict = node.end();
    assert_eq!((verdict.flows, verdict.failed, verdict.findings[0].count), (1, 1, 1));
}

#[test]
fn an_outage_that_is_read_late_explains_the_failures_since_the_last_tick() {
    let mut node = Node::new();
    let (to, net) = ("0.0.0.0/0".parse().unwrap(), "192.0.2.11/24".parse().unwrap());
    let route = Route {
        table: 254,
        to,
        kind: RouteKind::Unicast,
        link: Some(UPLINK),
        via: None,
        metric: 0,
    };
    let uplink = vec![HostItem::Address(Address { net, link: UPLINK }), HostItem::Route(route)];
    node.observe(Observation::Host(HostChange { added: uplink.clone(), ..HostChange::default() }));
    node.wait(1000);
    node.request(Kind::Syn, 1000, Some(BACKEND));
    let time = node.now + Duration::from_millis(900);
    node.observe(Observation::Host(HostChange { time, removed: uplink, added: Vec::new() }));
    node.wait(3000);
    assert_eq!(node.outcomes(), [(Outcome::Unanswered, Some(Cause::UplinkDown))]);
}

#[test]
fn a_shared_packet_lines_up_recordings_whose_clocks_disagree() {
    // By the wall clocks, the receiver stopped a minute before the client sent anything.
    let client = |engine| {
        let mut node = Node::start(engine, "n1", Time(0));
        node.wait(70_000);
        for port in [1000, 1001] {
            node.request(Kind::Syn, port, Some(BACKEND));
            node.wait(3000);
        }
        node
    };
    for (shares_a_packet, cause) in [(true, Cause::LostBetweenNodes), (false, Cause::NoReply)] {
        let mut receiver = Node::start(Engine::first_pass(), "n2", Time(1 << 50));
        let backend =
            HostItem::Address(Address { net: "10.244.2.3/32".parse().unwrap(), link: UPLINK });
        receiver.observe(Observation::Host(HostChange {
            added: vec![backend],
            removed: vec![pod(POD, CLIENT)],
            ..HostChange::default()
        }));
        receiver.observe(Observation::Cluster(Box::new(ClusterState {
            service_cidrs: vec!["10.244.2.0/24".parse().unwrap()],
            ..ClusterState::default()
        })));
        receiver.wait(1000);
        if shares_a_packet {
            receiver.see(
                Point::TcIngress,
                UPLINK,
                Kind::Syn,
                1000,
                tuple(Kind::Syn, 1000, BACKEND),
            );
        }
        receiver.wait(9000);
        let traffic = [client(Engine::first_pass()), receiver]
            .map(|node| Arc::new(node.engine.into_traffic()));
        let joined =
            client(Engine::replaying(View::default(), Peers::of(&traffic[0], &traffic), FlowId(1)));
        assert_eq!(joined.outcomes()[1].1, Some(cause));
    }
}

#[test]
fn the_page_on_causes_is_in_step_with_the_code() {
    let page = include_str!("../../../../docs/causes.md");
    let sections = page.split("\n### ").skip(1).map(|text| text.split('`').collect::<Vec<_>>());
    let documented = Vec::from_iter(sections.map(|parts| (parts[1].into(), parts[3].into())));
    let coded: Vec<_> = Cause::VARIANTS
        .iter()
        .map(|cause| (cause.to_string(), cause.scope().to_string()))
        .collect();
    assert_eq!(documented, coded);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(300) })]

    #[test]
    fn any_sightings_give_a_verdict_that_adds_up(steps: Vec<(u8, u8, u8)>) {
        let kinds = [Kind::Syn, Kind::SynAck, Kind::Rst, Kind::Fin, Kind::Datagram(None), Kind::Datagram(Some(Dns::Query { id: 1 }))];
        let mut node = Node::new();
        for (kind, port, what) in steps {
            let (kind, port) = (kinds[usize::from(kind) % kinds.len()], 1000 + u16::from(port % 4));
            match what % 5 {
                0 => node.request(kind, port, None),
                1 => node.request(kind, port, Some(VIP)),
                2 => node.request(kind, port, Some(BACKEND)),
                3 => node.reply(kind, port),
                _ => node.wait(u64::from(what) * 10),
            }
        }
        node.observe(Observation::End(node.now));
        let (outcomes, verdict) = (node.outcomes(), node.verdict.unwrap());
        prop_assert_eq!(verdict.flows, outcomes.len() as u64);
        prop_assert_eq!(verdict.failed, outcomes.iter().filter(|(outcome, _)| outcome.is_failure()).count() as u64);
    }
}

#[test]
fn a_call_that_is_reported_twice_is_one_flow() {
    for (second_socket, flows) in [(1, 1), (2, 2)] {
        let mut node = Node::new();
        for socket in [1, second_socket] {
            node.observe(Observation::Call(Call {
                time: node.now,
                syscall: Syscall::Connect,
                netns: NetnsId(POD.0.into()),
                socket: SocketId(socket),
                proto: Protocol::Tcp,
                dst: VIP.parse().unwrap(),
                pid: 1,
                command: "client".into(),
            }));
        }
        node.wait(5000);
        assert_eq!(node.end().flows, flows);
    }
}
