//! Samples of measured traffic, and of its thresholds.

use std::time::Duration;

use tracer_core::model::{
    histogram::{Bucket, Histogram},
    net::{PacketKey, Protocol, Time},
    observation::{Observation, RepeatedLookups},
    packet::ResponseCode,
    query::{Answer, LinkCounters, LinkCounts},
    threshold::{Share, Threshold},
    traffic::{Measures, PathTraffic, QueuedFlow, Reset, ResetSender, Segments, Traffic},
};

use super::{LINK, TIME, parsed, tuple};

pub fn observations() -> Vec<Observation> {
    let counts =
        LinkCounts { sent: 1, send_errors: 2, send_drops: 3, receive_errors: 4, receive_drops: 5 };
    vec![
        thresholds(),
        traffic(),
        Observation::Answer(LinkCounters { link: LINK }.into(), Answer::LinkCounters(counts)),
    ]
}

pub fn repeated_lookups() -> Observation {
    Observation::RepeatedLookups(RepeatedLookups {
        like: PacketKey(77),
        delays: Histogram { buckets: vec![Bucket { count: 5, sum_ns: 900 }] },
        codes: [(ResponseCode(0), 2), (ResponseCode(3), 3)].into(),
    })
}

fn thresholds() -> Observation {
    Observation::Thresholds(vec![
        Threshold::SlowTime(Duration::from_millis(1)),
        Threshold::SlowFactor(2),
        Threshold::GiveUpTime(Duration::from_millis(3)),
        Threshold::SlowRequests(4),
        Threshold::ResetRequests(5),
        Threshold::ResetShare(Share::percent(6)),
        Threshold::LossPackets(7),
        Threshold::LossFlows(8),
        Threshold::LossShare(Share::percent(9)),
        Threshold::QueueTime(Duration::from_millis(10)),
        Threshold::QueueFlows(11),
        Threshold::WarmUp(Duration::from_millis(12)),
    ])
}

fn traffic() -> Observation {
    use ResetSender::{Backend, BackendsHost, Between, Client, Node};
    let times = |count: u64| Histogram { buckets: vec![Bucket { count, sum_ns: 1000 * count }] };
    let segments = |sent: u64| Segments {
        sent,
        resent: 3,
        lost: 2,
        lossy_flows: [77].into(),
        largest_acked: 1448,
    };
    let reset = |by| Reset {
        by,
        cuts_request: by != Client,
        reason: (by == Backend).then(|| "TCP_ABORT_ON_CLOSE".into()),
    };
    let measures = Measures {
        connections: 11,
        requests: 12,
        handshakes: times(1),
        least_ack: Some(Duration::from_micros(80)),
        responses: times(2),
        server_times: times(3),
        given_up: times(4),
        streams: 13,
        resets: [Client, Backend, BackendsHost, Node, Between]
            .map(reset)
            .into_iter()
            .zip(1..)
            .collect(),
        to_server: segments(40),
        to_client: segments(50),
    };
    let (frontend, backend) = (parsed("10.96.0.80:80"), parsed("10.244.2.2:8080"));
    let tuple = tuple(Protocol::Tcp, "10.244.1.2:40000", "10.244.2.2:8080");
    Observation::Traffic(Box::new(Traffic {
        from: Time(7),
        until: TIME,
        paths: vec![PathTraffic { client: parsed("10.244.1.2"), frontend, backend, measures }],
        queued: vec![QueuedFlow { link: LINK, tuple, waits: times(5), bytes: 1514 }],
    }))
}
