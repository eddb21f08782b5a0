//! The rules over measured traffic, at the edges of their thresholds.

use std::time::Duration;

use proptest::{prelude::*, test_runner::RngSeed};
use tracer_core::model::{
    cause::Cause,
    histogram::{Bucket, Histogram},
    mode::Mode,
    net::{FlowId, Time},
    observation::Observation,
    packet::Kind,
    report::Verdict,
    traffic::{Measures, PathTraffic, Reset, ResetSender, Segments, Traffic},
};
use tracer_core::{Engine, Peers, model::filter::View};

use crate::{
    builder::api,
    node::{CLIENT, Node, VIP},
};

/// For each pair, that many durations of that many milliseconds.
fn times(pairs: &[(u64, u64)]) -> Histogram {
    let mut times = Histogram::default();
    for &(count, millis) in pairs {
        times.add_bucket(Bucket { count, sum_ns: count * millis * 1_000_000 });
    }
    times
}

fn answers(pairs: &[(u64, u64)]) -> Measures {
    let times = times(pairs);
    Measures {
        requests: times.count(),
        responses: times.clone(),
        server_times: times,
        ..Measures::default()
    }
}

fn address(backend: usize) -> String {
    format!("10.244.2.{}:53", backend + 3)
}

impl Node {
    /// With a Service that has had this many backends for over a minute.
    fn with_backends(self, count: usize) -> Self {
        let addresses = Vec::from_iter((0..count).map(address));
        let mut node = self.service(api(&Vec::from_iter(addresses.iter().map(String::as_str))));
        node.observe(Observation::Thresholds(Vec::new()));
        node.wait(61_000);
        node
    }

    /// Takes one client's traffic to each backend.
    fn measure(&mut self, client: [u8; 4], backends: Vec<Measures>) {
        let path = |(at, measures)| PathTraffic {
            client: client.into(),
            frontend: VIP.parse().unwrap(),
            backend: address(at).parse().unwrap(),
            measures,
        };
        let paths = backends.into_iter().enumerate().map(path).collect();
        let traffic = Traffic { until: self.now, paths, ..Traffic::default() };
        self.observe(Observation::Traffic(Box::new(traffic)));
    }
}

/// The verdict on a Service with a backend for each of these measures.
fn verdict(backends: Vec<Measures>) -> Verdict {
    let mut node = Node::new().with_backends(backends.len());
    node.measure(CLIENT, backends);
    node.end()
}

fn causes(backends: Vec<Measures>) -> Vec<Cause> {
    verdict(backends).findings.iter().map(|finding| finding.cause).collect()
}

#[test]
fn a_slow_backend_needs_three_requests_that_are_most_of_its_own() {
    for (its, is_slow) in [
        (&[(3, 600)][..], true),
        (&[(2, 600)], false),
        (&[(30, 400)], false),
        (&[(6, 600), (5, 1)], true),
        (&[(5, 600), (5, 1)], false),
    ] {
        let found = causes(vec![answers(&[(20, 2)]), answers(its)]);
        assert_eq!(found == [Cause::BackendSlow], is_slow, "{its:?}");
    }
}

#[test]
fn a_slow_backend_takes_ten_times_the_others() {
    let found =
        |slow| causes(vec![answers(&[(20, 200)]), answers(&[(20, 200)]), answers(&[(20, slow)])]);
    assert_eq!((found(1900), found(2100)), (vec![], vec![Cause::BackendSlow]));
}

#[test]
fn long_polls_among_quick_requests_are_no_backends_fault() {
    let mixed = || answers(&[(6, 3), (4, 30_000)]);
    assert_eq!(causes(vec![mixed(), mixed(), answers(&[(1, 3), (4, 30_000)])]), []);
}

#[test]
fn long_polls_beside_one_busy_connection_are_no_backends_fault() {
    let polls = || answers(&[(4, 30_000)]);
    assert_eq!(causes(vec![answers(&[(900, 3), (4, 30_000)]), polls(), polls()]), []);
    let with_one_pause = answers(&[(900, 3), (1, 30_000)]);
    assert_eq!(causes(vec![with_one_pause, polls()]), [Cause::BackendSlow]);
}

#[test]
fn a_replay_keeps_a_slow_backend_that_failed_only_later() {
    for (pause_s, is_kept) in [(0, false), (120, true)] {
        let mut node = Node::start(
            Engine::replaying(View::default(), Peers::default(), FlowId(1)),
            "n1",
            Time(0),
        );
        node.observe(Observation::Mode(Mode::Monitor { window: Duration::from_secs(60) }));
        let mut node = node.with_backends(2);
        node.measure(CLIENT, vec![answers(&[(20, 900)]), answers(&[(20, 2)])]);
        node.wait(pause_s * 1000);
        node.request(Kind::Syn, 1000, Some(&address(0)));
        node.reply(Kind::Rst, 1000);
        node.wait(10_000);
        let causes = Vec::from_iter(node.end().findings.iter().map(|finding| finding.cause));
        assert_eq!(causes[0], Cause::BackendRefused);
        assert_eq!(causes.contains(&Cause::BackendSlow), is_kept, "{causes:?}");
    }
}

#[test]
fn a_client_must_wait_a_second_to_have_given_up() {
    let hung =
        |millis| Measures { requests: 5, given_up: times(&[(5, millis)]), ..Measures::default() };
    let found = |millis| causes(vec![answers(&[(20, 2)]), hung(millis)]);
    assert_eq!((found(800), found(1000)), (vec![], vec![Cause::BackendSlow]));
}

#[test]
fn resets_need_three_requests_and_one_in_a_hundred() {
    for (count, requests, is_found) in [(3, 300, true), (3, 301, false), (2, 2, false)] {
        let reset = Reset { by: ResetSender::Backend, cuts_request: true, reason: None };
        let found = causes(vec![Measures {
            requests,
            resets: [(reset, count)].into(),
            ..Measures::default()
        }]);
        assert_eq!(found == [Cause::ConnectionReset], is_found, "{count} of {requests}");
    }
}

#[test]
fn loss_needs_three_packets_in_two_flows_and_one_in_a_hundred() {
    for (lost, flows, sent, is_found) in
        [(3, 2, 300, true), (3, 2, 301, false), (9, 1, 20, false), (2, 2, 20, false)]
    {
        let to_server = Segments {
            sent,
            resent: lost,
            lost,
            lossy_flows: (0..flows).collect(),
            largest_acked: 0,
        };
        let found = causes(vec![Measures { to_server, ..Measures::default() }]);
        assert_eq!(found == [Cause::PacketLoss], is_found, "{lost} of {sent} in {flows}");
    }
}

fn any_measures() -> impl Strategy<Value = Measures> {
    let count = || prop_oneof![0..10_u64, any::<u64>()];
    let times = move || {
        let buckets = prop::collection::vec((count(), any::<u64>()), 0..4);
        buckets.prop_map(|all| Histogram {
            buckets: all.into_iter().map(|(count, sum_ns)| Bucket { count, sum_ns }).collect(),
        })
    };
    (times(), times(), [count(), count(), count(), count()]).prop_map(
        |(answered, given_up, [requests, resets, sent, lost])| {
            let reset = Reset { by: ResetSender::Between, cuts_request: true, reason: None };
            Measures {
                requests,
                least_ack: Some(Duration::from_nanos(sent)),
                responses: answered.clone(),
                server_times: answered,
                given_up,
                resets: [(reset, resets)].into(),
                to_server: Segments {
                    sent,
                    resent: lost,
                    lost,
                    lossy_flows: [1, 2].into(),
                    largest_acked: 0,
                },
                ..Measures::default()
            }
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(200) })]

    /// A recording may hold any numbers.
    #[test]
    fn no_measures_change_the_nodes_status(backends in prop::collection::vec(any_measures(), 1..5)) {
        let (with, without) = (verdict(backends), verdict(Vec::new()));
        prop_assert_eq!((with.status, with.status_summary), (without.status, without.summary));
    }
}
