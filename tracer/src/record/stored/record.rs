//! The kinds of record.

use std::{collections::BTreeMap, net::SocketAddr};

use tracer_core::model::observation;

use super::{
    audit::Reading,
    baseline::Baseline,
    cluster::{ClusterChange, ClusterState},
    host::{CniConfig, HostChange},
    net::{IfIndex, NetnsId, PacketKey, ProbeId, Protocol, SocketId, Time},
    packet::{Call, Sighting, SocketEvent},
    query::{Answer, Connection, Query},
    run::{Mode, Nanoseconds, Run},
    traffic::{Histogram, Threshold, Traffic},
};

/// One record of a recording.
pub type Record = Observation;

stored! { observation:
    #[cfg_attr(test, derive(strum::VariantNames, strum::IntoStaticStr))]
    enum Observation {
        Run(run: Box<Run>),
        Cluster(state: Box<ClusterState>),
        ClusterChange(change: Box<ClusterChange>),
        Host(change: HostChange),
        Cni(config: CniConfig),
        Connections(connections: Vec<Connection>),
        Hooked(hooked: Hooked),
        Blind(sentence: String),
        Untested(sentences: Vec<String>),
        Ready { time: Time, hooks: Vec<Hook> },
        Packet(sighting: Sighting),
        Call(call: Call),
        Socket(event: SocketEvent),
        Probe(probe: Probe),
        ProbeEnded { time: Time, socket: SocketId, result: ProbeResult },
        Answer(query: Query, answer: Answer),
        Counters(counters: Counters),
        Tick(time: Time),
        Round,
        Rotated,
        Gap(time: Time),
        End(time: Time),
        Mode(mode: Mode),
        Repeats(repeats: Repeats),
        Unreadable(time: Time),
        Impaired(sentence: String),
        RuleLag(lag: Nanoseconds),
        Audit(reading: Box<Reading>),
        Thresholds(set: Vec<Threshold>),
        Traffic(traffic: Box<Traffic>),
        Strict,
        Baseline(baseline: Baseline),
        PodWithoutNetwork(words: String),
        PeerEndpoints(endpoints: Vec<(SocketAddr, String)>),
        RepeatedLookups(lookups: RepeatedLookups),
    }

    #[serde(rename_all = "lowercase")]
    enum Hook {
        Cgroup,
        Tc,
        Xdp,
        Drop,
        Retransmit,
    }

    struct Hooked {
        time: Time,
        link: IfIndex,
        missed: u64,
    }

    struct Probe {
        time: Time,
        id: ProbeId,
        netns: NetnsId,
        socket: SocketId,
        proto: Protocol,
        dst: SocketAddr,
        control_for: Option<SocketAddr>,
    }

    enum ProbeResult {
        Answered,
        Failed(error: String),
    }

    struct Counters {
        time: Time,
        lost: u64,
        drops: BTreeMap<String, u64>,
    }

    struct Repeats {
        like: PacketKey,
        at: Time,
        durations_ns: Vec<u64>,
    }

    struct RepeatedLookups {
        like: PacketKey,
        delays: Histogram,
        codes: BTreeMap<u8, u64>,
    }
}
