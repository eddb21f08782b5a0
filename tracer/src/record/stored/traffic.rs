//! Measured traffic, and the thresholds that it is judged by.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use tracer_core::model::{histogram, threshold, traffic};

use super::{
    net::{IfIndex, Time, Tuple},
    run::Nanoseconds,
};

stored! { traffic:
    struct Traffic {
        from: Time,
        until: Time,
        paths: Vec<PathTraffic>,
        queued: Vec<QueuedFlow>,
    }

    struct PathTraffic {
        client: IpAddr,
        frontend: SocketAddr,
        backend: SocketAddr,
        measures: Measures,
    }

    struct QueuedFlow {
        link: IfIndex,
        tuple: Tuple,
        waits: Histogram,
        bytes: u64,
    }

    struct Measures {
        connections: u64,
        requests: u64,
        handshakes: Histogram,
        least_ack: Option<Nanoseconds>,
        responses: Histogram,
        server_times: Histogram,
        given_up: Histogram,
        streams: u64,
        resets: BTreeMap<Reset, u64>,
        to_server: Segments,
        to_client: Segments,
    }

    struct Segments {
        sent: u64,
        resent: u64,
        lost: u64,
        lossy_flows: BTreeSet<u32>,
        largest_acked: u32,
    }

    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    struct Reset {
        by: ResetSender,
        cuts_request: bool,
        reason: Option<String>,
    }

    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    enum ResetSender {
        Client,
        Backend,
        BackendsHost,
        Node,
        Between,
    }
}

stored! { histogram:
    struct Histogram {
        buckets: Vec<Bucket>,
    }

    struct Bucket {
        count: u64,
        sum_ns: u64,
    }
}

stored! { threshold:
    enum Threshold {
        SlowTime(time: Nanoseconds),
        SlowFactor(factor: u32),
        GiveUpTime(time: Nanoseconds),
        SlowRequests(count: u32),
        ResetRequests(count: u32),
        ResetShare(share: Share),
        LossPackets(count: u32),
        LossFlows(count: u32),
        LossShare(share: Share),
        QueueTime(time: Nanoseconds),
        QueueFlows(count: u32),
        WarmUp(time: Nanoseconds),
    }

    struct Share {
        millionths: u32,
    }
}
