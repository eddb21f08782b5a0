//! What was measured after the handshakes: response times, loss, resets and waits in queues.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use super::{
    histogram::Histogram,
    net::{IfIndex, Time, Tuple},
    packet::ResponseCode,
};

/// The most flows that [`Segments::lossy_flows`] tells apart.
pub const MOST_LOSSY_FLOWS: usize = 64;

/// What the hooks measured in one period.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Traffic {
    pub from: Time,
    pub until: Time,
    pub paths: Vec<PathTraffic>,
    pub queued: Vec<QueuedFlow>,
}

/// The TCP connections from one client to one backend.
#[derive(Clone, Debug, PartialEq)]
pub struct PathTraffic {
    pub client: IpAddr,
    /// The destination at the first hook. It is the backend if a socket or the host translated it.
    pub frontend: SocketAddr,
    /// The destination at the last hook. It is the frontend if no hook saw a translation.
    pub backend: SocketAddr,
    pub measures: Measures,
}

/// The sampled packets of one flow that waited in one interface's queue.
#[derive(Clone, Debug, PartialEq)]
pub struct QueuedFlow {
    pub link: IfIndex,
    pub tuple: Tuple,
    pub waits: Histogram,
    pub bytes: u64,
}

/// The measures of some TCP connections. Only those that carry data count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Measures {
    pub connections: u64,
    pub requests: u64,
    /// The times from a SYN to its SYN-ACK.
    pub handshakes: Histogram,
    /// The least time in which a request was acknowledged. No round trip need be longer.
    pub least_ack: Option<Duration>,
    /// The times from a request's last byte to its answer's first.
    pub responses: Histogram,
    /// The same without the network's part, for the exchanges in which nothing was lost.
    pub server_times: Histogram,
    /// The times after which clients closed with an acknowledged request unanswered.
    pub given_up: Histogram,
    /// The late answers that turned out to be only the start of a stream.
    pub streams: u64,
    /// A reason that came after its reset has a count of zero.
    pub resets: BTreeMap<Reset, u64>,
    pub to_server: Segments,
    pub to_client: Segments,
}

/// The segments with data, or the DNS queries, that went in one direction.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Segments {
    pub sent: u64,
    pub resent: u64,
    /// Those that left this node, and had to be sent again.
    pub lost: u64,
    /// A number for each flow that lost some.
    pub lossy_flows: BTreeSet<u32>,
    /// The payload size of the largest segment that was acknowledged.
    pub largest_acked: u32,
}

/// A kind of reset.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reset {
    pub by: ResetSender,
    /// Whether it came while a request had no answer, and was no usual end of a connection.
    pub cuts_request: bool,
    /// The kernel's name for why a socket on this node sent it.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ResetSender {
    Client,
    /// The backend's own socket.
    Backend,
    /// The backend's address, but no socket: it has no such connection, or its firewall rejects it.
    BackendsHost,
    Node,
    /// Something between this node and the end that it claims to be from.
    Between,
}

impl ResetSender {
    /// Its name in JSON and in metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Backend | Self::BackendsHost => "backend",
            Self::Node => "node",
            Self::Between => "between",
        }
    }
}

/// The measures of some DNS lookups.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lookups {
    pub count: u64,
    /// Those that were sent more than once.
    pub resent: u64,
    /// Those that had no answer in the usual time, and those of them that got one later.
    pub overdue: u64,
    pub answered_late: u64,
    /// Queries that were taken for lost, until a second answer showed that they were not.
    pub answered_twice: u64,
    /// The times from a lookup's first query to its answer.
    pub delays: Histogram,
    pub codes: BTreeMap<ResponseCode, u64>,
}

/// All that is measured of some traffic.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sums {
    pub measures: Measures,
    pub lookups: Lookups,
    /// The sampled waits in this node's queues.
    pub waits: Histogram,
}

/// Adds without overflow, since a recording may hold any number.
pub(crate) fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}

impl Measures {
    pub fn merge(&mut self, other: &Self) {
        add(&mut self.connections, other.connections);
        add(&mut self.requests, other.requests);
        add(&mut self.streams, other.streams);
        self.least_ack = self.least_ack.into_iter().chain(other.least_ack).min();
        self.handshakes.merge(&other.handshakes);
        self.responses.merge(&other.responses);
        self.server_times.merge(&other.server_times);
        self.given_up.merge(&other.given_up);
        for (reset, count) in &other.resets {
            add(self.resets.entry(reset.clone()).or_default(), *count);
        }
        self.to_server.merge(&other.to_server);
        self.to_client.merge(&other.to_client);
    }

    /// The usual round-trip time to the backend. Where no handshake was seen, it is an upper bound.
    pub fn round_trip(&self) -> Option<Duration> {
        self.handshakes.median().or(self.least_ack)
    }
}

impl Segments {
    pub fn merge(&mut self, other: &Self) {
        add(&mut self.sent, other.sent);
        add(&mut self.resent, other.resent);
        add(&mut self.lost, other.lost);
        other.lossy_flows.iter().for_each(|flow| self.note_lossy(*flow));
        self.largest_acked = self.largest_acked.max(other.largest_acked);
    }

    pub fn note_lossy(&mut self, flow: u32) {
        if self.lossy_flows.len() < MOST_LOSSY_FLOWS {
            self.lossy_flows.insert(flow);
        }
    }
}

impl Sums {
    pub fn merge(&mut self, other: &Self) {
        self.measures.merge(&other.measures);
        self.waits.merge(&other.waits);
        let (ours, theirs) = (&mut self.lookups, &other.lookups);
        add(&mut ours.count, theirs.count);
        add(&mut ours.resent, theirs.resent);
        add(&mut ours.overdue, theirs.overdue);
        add(&mut ours.answered_late, theirs.answered_late);
        add(&mut ours.answered_twice, theirs.answered_twice);
        ours.delays.merge(&theirs.delays);
        theirs
            .codes
            .iter()
            .for_each(|(code, count)| add(ours.codes.entry(*code).or_default(), *count));
    }

    /// The segments and queries that were lost on their way to the server.
    pub fn lost(&self) -> u64 {
        self.measures.to_server.lost.saturating_sub(self.lookups.answered_twice)
    }
}
