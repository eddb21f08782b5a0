//! What the core says: flows, findings and the verdict. Serialised, these are the JSON interface.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use serde::Serialize;

use super::{
    baseline::BaselineReport,
    cause::{Cause, Scope},
    host::Link,
    net::{FlowId, ProbeId, Protocol, Time, WallTime, WithPort},
    observation::{Hook, Syscall},
    packet::Tunnel,
    service::Name,
    traffic::Sums,
    traffic_report::{Culprit, PeerReport, QueueReport, TrafficReport},
};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Start {
    pub node: String,
    pub hooks: Vec<Hook>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ClientKind {
    Pod,
    Host,
    External,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Delivered,
    Dropped,
    Misrouted,
    Refused,
    Unanswered,
    Stalled,
    Reset,
    Proxied,
    Sent,
    Pending,
}

impl Outcome {
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::Delivered | Self::Proxied | Self::Sent | Self::Pending)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FlowReport {
    pub id: FlowId,
    pub node: String,
    /// When it began, on the wall clock and since the start of the run.
    pub time: WallTime,
    pub at_ns: u64,
    pub proto: Protocol,
    /// Its port is zero if `connect()` failed before one was chosen.
    pub src: SocketAddr,
    pub dst: SocketAddr,
    pub client: ClientKind,
    pub pod: Option<Name>,
    pub service: Option<Name>,
    pub backend: Option<SocketAddr>,
    pub outcome: Outcome,
    pub cause: Option<Cause>,
    pub process: Option<Process>,
    pub hops: Vec<HopReport>,
    pub reply: Vec<HopReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drop: Option<DropReport>,
    /// From the first packet to the first answer, or to that of a lookup that had to be sent again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub handshake_ns: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub dns: Vec<LookupReport>,
    /// It succeeded only because its first packet was sent again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub retried: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe: Option<ProbeId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_age_s: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub not_seen: Vec<String>,
    #[serde(skip)]
    pub started: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Process {
    pub name: String,
    pub pid: u32,
    pub call: Syscall,
    /// How long before the flow's first hop the call was made.
    pub lead_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum HopHook {
    Xdp,
    TcIngress,
    TcEgress,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct HopReport {
    pub hook: HopHook,
    pub interface: String,
    pub src: SocketAddr,
    pub dst: SocketAddr,
    /// Since the first of `hops`.
    pub ns: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
    /// Set if the reply is an ICMP error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub icmp: Option<String>,
    /// Set for a hop from another node's recording.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DropReport {
    pub reason: Option<String>,
    pub function: Option<String>,
    /// None in a pod, and where the kernel gave none.
    pub interface: Option<String>,
    pub in_pod: bool,
    pub of_reply: bool,
    /// Whether only a fragment after the first was dropped.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub later_fragment: bool,
    /// Set for a drop from another node's recording.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub src: SocketAddr,
    pub dst: SocketAddr,
    pub ns: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LookupReport {
    pub id: u16,
    /// None if no reply came.
    pub rcode: Option<String>,
    pub delay_ns: Option<u64>,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    serde::Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    Broken,
    Degraded,
    Healthy,
    Unknown,
}

impl Status {
    pub fn is_fault(self) -> bool {
        matches!(self, Self::Broken | Self::Degraded)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    /// When its first flow began to fail. Without flows, it is when it was judged.
    pub time: WallTime,
    pub cause: Cause,
    pub scope: Scope,
    pub service: Option<Name>,
    /// Set for a cause that shows in measured traffic, or in the probes of one peer.
    #[serde(flatten)]
    pub culprit: Option<Culprit>,
    /// Flows, not retransmissions. For a slow or reset backend it is requests, and for loss packets.
    pub count: u64,
    pub certain: bool,
    /// Its flows succeeded, but only on a retry.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub retried: bool,
    /// Only the audit of the node's rules shows it, and no packet.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub from_rules: bool,
    /// What is inferred.
    pub summary: String,
    pub seen: String,
    pub expected: String,
    pub evidence: Vec<String>,
    /// Those that only read come first.
    pub next: Vec<NextStep>,
    #[serde(skip)]
    pub example: Option<Arc<FlowReport>>,
    #[serde(skip)]
    pub history: FindingHistory,
}

/// A command that can be pasted. Its comment says where to run it, and what it changes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(transparent)]
pub struct NextStep {
    pub line: String,
    #[serde(skip)]
    pub changes_something: bool,
}

impl Finding {
    /// Its culprit or its scan, else its Service, else the address that its flows went to, else the node.
    pub fn subject(&self) -> String {
        if let Some(culprit) = &self.culprit {
            return itertools::join(
                self.service.iter().map(Name::to_string).chain([culprit.to_string()]),
                " ",
            );
        }
        if let Some(client) = &self.history.scanner {
            return format!("the addresses that {client} tried");
        }
        let address = self.example.as_ref().map(|flow| flow.dst).filter(|_| !self.history.of_node);
        let name = self.service.as_ref().map(Name::to_string);
        name.or(address.map(|address| WithPort(address).to_string()))
            .unwrap_or_else(|| "the node".into())
    }
}

/// What a sliding window needs to know of a finding's flows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FindingHistory {
    /// When the first began to fail, and when one last failed.
    pub first: Option<Time>,
    pub last: Time,
    /// One of them kept failing.
    pub persists: bool,
    /// Other flows of the run speak against most of them.
    pub is_contradicted: bool,
    /// The audit shows it, whether or not packets do too.
    pub is_in_rules: bool,
    /// The client, if it is about the many addresses that one has tried.
    pub scanner: Option<String>,
    /// It is about no one Service or address.
    pub of_node: bool,
    pub paths: Vec<(ClientKind, Protocol, SocketAddr)>,
}

/// What has happened to a finding in a monitor's window.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Transition {
    Raised,
    Cleared,
    /// Its flows stopped, and nothing showed that the fault had ended.
    Expired,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FindingChange {
    pub change: Transition,
    /// Its time is that of the change.
    #[serde(flatten)]
    pub finding: Finding,
}

/// A monitor's verdict on its window, with what the daemon needs besides.
#[derive(Clone, Debug, PartialEq)]
pub struct MonitorStatus {
    pub verdict: Verdict,
    /// TCP ClusterIPs that the node has failed to reach, and has not reached since.
    pub retry: Vec<SocketAddr>,
    /// Events lost since the run began.
    pub lost: u64,
    /// The traffic that has been measured since the last status.
    pub measured: Sums,
}

/// Where cluster state came from, unless from a file.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ClusterReport {
    pub from: String,
    /// Zero while it is current. None if there is none.
    pub age_s: Option<u64>,
}

/// How much the latest audit compared.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct AuditReport {
    /// What it read, such as `iptables-nft`.
    pub read: Vec<String>,
    pub frontends: u64,
    /// An endpoint counts once for each frontend that must lead to it.
    pub endpoints: u64,
}

/// The results of one kind of client's flows to one address.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TargetResult {
    pub service: Option<Name>,
    pub dst: SocketAddr,
    pub proto: Protocol,
    pub client: ClientKind,
    pub flows: u64,
    pub delivered: u64,
    pub failed: u64,
    pub handshake_ns: Option<Spread>,
    pub backends: Vec<BackendResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Box<TrafficReport>>,
    #[serde(skip)]
    pub last_success: Time,
    /// A flow that did not fail, if there is one.
    #[serde(skip)]
    pub example: Option<Arc<FlowReport>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub min: u64,
    pub mean: u64,
    pub max: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct BackendResult {
    pub address: SocketAddr,
    pub pod: Option<Name>,
    pub node: Option<String>,
    pub delivered: u64,
    pub failed: u64,
    /// Whether it answered a probe that went straight to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answers_directly: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic: Option<Box<TrafficReport>>,
}

/// Flows that succeeded only on a retry.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Retried {
    pub flows: u64,
    /// Of all flows, from 0 to 1.
    pub share: f64,
    /// What happened to their first packets, by cause, or `unknown`.
    pub first_packet: BTreeMap<String, u64>,
}

/// What became of each failed flow. The fields add up to the verdict's `failed`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct FailedSplit {
    pub in_finding: u64,
    /// It failed in the seconds that a proxy takes to apply a change.
    pub rule_lag: u64,
    pub pod_ended: u64,
    /// The user asked to ignore its cause.
    pub ignored: u64,
    /// It was only shown, or was only evidence for another flow.
    pub not_in_scope: u64,
    /// It has a cause, which too few flows have to make a finding.
    pub under_threshold: u64,
}

impl FailedSplit {
    /// Each count, with what it counts in words.
    pub fn parts(&self) -> [(u64, &'static str); 6] {
        let Self { in_finding, rule_lag, pod_ended, ignored, not_in_scope, under_threshold } =
            *self;
        [
            (in_finding, "in findings"),
            (rule_lag, "while rules lagged behind a change"),
            (pod_ended, "after their pod had ended"),
            (ignored, "with a cause that is ignored"),
            (not_in_scope, "not in scope"),
            (under_threshold, "too few for a finding"),
        ]
    }

    pub fn total(&self) -> u64 {
        self.parts().iter().map(|(count, _)| count).sum()
    }
}

impl std::ops::AddAssign for FailedSplit {
    fn add_assign(&mut self, other: Self) {
        let Self { in_finding, rule_lag, pod_ended, ignored, not_in_scope, under_threshold } =
            other;
        self.in_finding += in_finding;
        self.rule_lag += rule_lag;
        self.pod_ended += pod_ended;
        self.ignored += ignored;
        self.not_in_scope += not_in_scope;
        self.under_threshold += under_threshold;
    }
}

/// Such as "10 in findings, 3 not in scope".
impl std::fmt::Display for FailedSplit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = self.parts().into_iter().filter(|(count, _)| *count > 0);
        f.write_str(&itertools::join(parts.map(|(count, what)| format!("{count} {what}")), ", "))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Verdict {
    pub node: String,
    /// The end of the time that it covers.
    pub time: WallTime,
    pub status: Status,
    pub flows: u64,
    pub failed: u64,
    pub failed_split: FailedSplit,
    pub lost: u64,
    pub findings: Vec<Finding>,
    pub summary: String,
    /// The summary without the findings about measured traffic, which leave the status alone.
    #[serde(skip)]
    pub status_summary: String,
    pub duration_ns: u64,
    pub retried: Retried,
    pub targets: Vec<TargetResult>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<PeerReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub queues: Vec<QueueReport>,
    /// Every drop on the node and in its pods, harmless ones too, by the kernel's reason.
    pub drops: BTreeMap<String, u64>,
    pub changes: Vec<ChangeReport>,
    /// What could not be seen, tested or judged.
    pub not_seen: Vec<String>,
    /// The pods that probes were sent from.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub probed_from: Vec<String>,
    /// The other nodes that were probed directly, as far as they have a result.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub probed_peers: Vec<ProbedPeer>,
    /// For a strict check, the parts of its job that were not done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub baseline: Option<Box<BaselineReport>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_state: Option<ClusterReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audit: Option<AuditReport>,
    /// Set if only the last so much of the run is judged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window_ns: Option<u64>,
}

/// Whether an endpoint on another node answers this one.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ProbedPeer {
    pub node: String,
    pub reached: bool,
}

/// A change to a link, an address, a route or a rule.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ChangeReport {
    pub time: WallTime,
    pub at_ns: u64,
    pub what: String,
}

/// The flow, pod and Service that a packet belongs to.
#[derive(Clone, Debug, PartialEq)]
pub struct PacketOwner {
    pub flow: FlowId,
    pub pod: Option<Name>,
    pub service: Option<Name>,
    /// Where it was seen. None for a drop in a pod, or without a device.
    pub link: Option<Arc<Link>>,
    /// When this same packet was first seen. A retransmission is another packet.
    pub first_seen: Time,
    pub is_reply: bool,
}
