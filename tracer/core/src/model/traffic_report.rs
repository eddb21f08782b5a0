//! What the core says of measured traffic. Serialised, these are part of the JSON interface.

use std::{collections::BTreeMap, fmt, net::IpAddr, net::SocketAddr, sync::Arc, time::Duration};

use serde::Serialize;

use super::{histogram::Histogram, traffic::Sums};

/// Where a packet goes when it leaves this node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(untagged)]
pub enum Remote {
    Node(Arc<str>),
    /// An address that is on no known node.
    Address(IpAddr),
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// What a finding points at, if that is not just a Service.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Culprit {
    Backend(SocketAddr),
    Peer(Remote),
    Interface(String),
}

impl fmt::Display for Culprit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backend(address) => address.fmt(f),
            Self::Peer(peer) => peer.fmt(f),
            Self::Interface(name) => name.fmt(f),
        }
    }
}

/// Some durations, in nanoseconds. Each is right to within a quarter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Percentiles {
    pub median: u64,
    pub p99: u64,
    pub max: u64,
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}

impl Percentiles {
    pub fn of(times: &Histogram) -> Option<Self> {
        let at = |percent: u64| times.percentile(percent).map(nanos);
        Some(Self { median: at(50)?, p99: at(99)?, max: at(100)? })
    }
}

/// The measured traffic to an address, a backend or a peer.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TrafficReport {
    pub connections: u64,
    pub requests: u64,
    pub round_trip_ns: Option<u64>,
    pub response_ns: Option<Percentiles>,
    /// The requests that their clients closed on, unanswered.
    pub given_up: u64,
    /// Segments with data, in both directions.
    pub segments: u64,
    pub retransmissions: u64,
    /// Every reset, by who sent it.
    pub resets: BTreeMap<&'static str, u64>,
    /// The requests that were reset before any answer.
    pub reset_requests: u64,
    /// The sampled waits in this node's queues. Those of under 11 ms are not seen.
    pub queue_wait_ns: Option<Percentiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns: Option<DnsReport>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct DnsReport {
    pub lookups: u64,
    pub resent: u64,
    pub unanswered: u64,
    pub delay_ns: Option<Percentiles>,
    pub rcodes: BTreeMap<String, u64>,
}

impl TrafficReport {
    pub fn of(Sums { measures, lookups, waits }: &Sums) -> Self {
        let (mut resets, mut reset_requests) = (BTreeMap::new(), 0);
        for (reset, count) in &measures.resets {
            super::traffic::add(resets.entry(reset.by.label()).or_default(), *count);
            super::traffic::add(&mut reset_requests, count * u64::from(reset.cuts_request));
        }
        let (sent, received) = (&measures.to_server, &measures.to_client);
        Self {
            connections: measures.connections,
            requests: measures.requests,
            round_trip_ns: measures.round_trip().map(nanos),
            response_ns: Percentiles::of(&measures.responses),
            given_up: measures.given_up.count(),
            segments: sent.sent.saturating_add(received.sent),
            retransmissions: sent.resent.saturating_add(received.resent),
            resets,
            reset_requests,
            queue_wait_ns: Percentiles::of(waits),
            dns: (lookups.count > 0).then(|| DnsReport {
                lookups: lookups.count,
                resent: lookups.resent,
                unanswered: lookups.overdue.saturating_sub(lookups.answered_late),
                delay_ns: Percentiles::of(&lookups.delays),
                rcodes: lookups.codes.iter().map(|(code, n)| (code.to_string(), *n)).collect(),
            }),
        }
    }
}

/// The measured traffic to one other node or outside address.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PeerReport {
    pub peer: Remote,
    /// The segments and DNS queries that were sent there, to its servers and to its clients.
    pub sent: u64,
    pub lost: u64,
    /// The traffic to its servers.
    #[serde(flatten)]
    pub traffic: TrafficReport,
}

/// The sampled waits in one interface's queue.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct QueueReport {
    pub interface: String,
    pub flows: u64,
    pub wait_ns: Percentiles,
}

/// A part of a whole, which prints as a percentage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ratio {
    pub part: u64,
    pub whole: u64,
}

impl Ratio {
    /// From 0 to 1.
    pub fn value(self) -> f64 {
        self.part as f64 / self.whole.max(self.part).max(1) as f64
    }
}

impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.1}%", self.value() * 100.0)
    }
}
