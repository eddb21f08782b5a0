//! Everything that the core learns, in the order that it learns it.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use serde::Serialize;

use super::{
    audit::Reading,
    baseline::Baseline,
    cluster::{ClusterChange, ClusterState},
    filter::{Filter, Ignore},
    histogram::Histogram,
    host::{CniConfig, HostChange},
    mode::Mode,
    net::{IfIndex, NetnsId, PacketKey, ProbeId, Protocol, SocketId, Time, Tuple},
    packet::{ResponseCode, Sighting},
    query::{Answer, Connection, Query},
    threshold::Threshold,
    traffic::Traffic,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// Comes first.
    Run(Box<Run>),
    /// Comes next, unless it is the default.
    Mode(Mode),
    /// The time that a proxy may take to apply a change. It comes before cluster state.
    RuleLag(Duration),
    /// The thresholds that the user has set. It also says that the run measures traffic.
    Thresholds(Vec<Threshold>),
    /// The node is not to be called healthy while part of the check is undone.
    Strict,
    /// The earlier run that the verdict is compared with.
    Baseline(Baseline),
    /// The pod that was started on this node to probe from got no network. It holds the kubelet's words.
    PodWithoutNetwork(String),
    Cluster(Box<ClusterState>),
    ClusterChange(Box<ClusterChange>),
    Host(HostChange),
    Cni(CniConfig),
    /// Translated connections that were open before the run, or before a recording takes them up.
    Connections(Vec<Connection>),
    Hooked(Hooked),
    /// Something that this run cannot see, as a sentence.
    Blind(String),
    /// Like `Blind`, for a blind spot that could hide a failure. It withholds `healthy`, and is
    /// repeated every few seconds for as long as it lasts.
    Impaired(String),
    /// What this round of probes leaves out, as sentences.
    Untested(Vec<String>),
    /// The endpoints that this round probes to test the path to their nodes, each with its node.
    PeerEndpoints(BTreeMap<SocketAddr, String>),
    /// Every hook that could be attached has been.
    Ready {
        time: Time,
        hooks: Vec<Hook>,
    },
    Packet(Sighting),
    Call(Call),
    Socket(SocketEvent),
    Probe(Probe),
    ProbeEnded {
        time: Time,
        socket: SocketId,
        result: ProbeResult,
    },
    Repeats(Repeats),
    RepeatedLookups(RepeatedLookups),
    Traffic(Box<Traffic>),
    Answer(Query, Answer),
    /// What the node has programmed for the cluster's Services.
    Audit(Box<Reading>),
    Counters(Counters),
    /// Every event before this time has been given.
    Tick(Time),
    /// `check --wait` begins again, and earlier flows no longer count.
    Round,
    /// The recording goes on in its next file.
    Rotated,
    /// What happened between the last tick and this time was not observed, or not recorded.
    Gap(Time),
    /// Between the last tick and this time, the recording has records that this version cannot read.
    Unreadable(Time),
    /// The run is over. Only answers follow.
    End(Time),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Run {
    pub node: String,
    pub netns: NetnsId,
    pub started: Time,
    /// The same moment, in nanoseconds since the Unix epoch.
    pub wall_clock: u64,
    pub filter: Filter,
    pub ignore: Vec<Ignore>,
    /// Follow no more flows than this.
    pub count: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Hook {
    Cgroup,
    Tc,
    Xdp,
    Drop,
    Retransmit,
}

impl Hook {
    /// The hooks that are attached by default.
    pub const USUAL: [Self; 4] = [Self::Cgroup, Self::Tc, Self::Drop, Self::Retransmit];
}

/// Says that the tc hooks have been attached to an interface.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hooked {
    pub time: Time,
    pub link: IfIndex,
    /// For an interface that appeared during the run, the packets that it had received by then.
    pub missed: u64,
}

/// A `connect()` or `sendmsg()`, before any socket load balancer.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub time: Time,
    pub syscall: Syscall,
    pub netns: NetnsId,
    pub socket: SocketId,
    pub proto: Protocol,
    pub dst: SocketAddr,
    pub pid: u32,
    pub command: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Syscall {
    Connect,
    Sendmsg,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SocketEvent {
    pub time: Time,
    pub netns: NetnsId,
    pub socket: Option<SocketId>,
    /// Its source is the socket's own end.
    pub tuple: Tuple,
    pub key: PacketKey,
    pub step: SocketStep,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SocketStep {
    /// The SYN is about to be sent.
    Opened,
    Established,
    /// Sizes are of TCP payload.
    Retransmitted {
        size: u32,
        mean_acked_size: u32,
    },
}

/// A probe that viptrace is about to send.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    pub time: Time,
    pub id: ProbeId,
    pub netns: NetnsId,
    pub socket: SocketId,
    pub proto: Protocol,
    pub dst: SocketAddr,
    /// For a probe straight to an endpoint, the Service address whose failure it checks.
    pub control_for: Option<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ProbeResult {
    Answered,
    /// The error that the socket gave.
    Failed(String),
}

/// Flows that began, hop for hop, just as another did. A monitor only counts them.
#[derive(Clone, Debug, PartialEq)]
pub struct Repeats {
    /// The key of that other flow's first packet.
    pub like: PacketKey,
    /// When the last of them began.
    pub at: Time,
    /// How long each of them took to get its first answer.
    pub durations_ns: Vec<u64>,
}

/// The DNS lookups of some [`Repeats`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RepeatedLookups {
    pub like: PacketKey,
    pub delays: Histogram,
    pub codes: BTreeMap<ResponseCode, u64>,
}

/// Totals since the run began.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counters {
    pub time: Time,
    /// The number of events that were lost because a ring or a map was full.
    pub lost: u64,
    /// Every drop on the node and in its pods, by the kernel's reason.
    pub drops: BTreeMap<String, u64>,
}
