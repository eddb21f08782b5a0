//! What measured traffic leaves behind for the rules of single flows, and the host's evidence.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::ServerId;
use crate::{
    flows::{Flow, Lookup},
    model::{
        net::{IfIndex, Time},
        query::{Answer, Query, Question},
        traffic::{Segments, Traffic},
        traffic_report::Remote,
    },
    recent::Recent,
};

/// The time for which a loss says that a path is lossy.
const LOSS_COUNTS_FOR: Duration = Duration::from_secs(60);
const MOST_ANSWERS: usize = 1024;

/// One client's queries to one resolver that look alike. Their names and types are not read.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct QueryKind {
    resolver: ServerId,
    client: Option<IfIndex>,
    len: u16,
    /// The number of queries that were sent just before it. AAAA is usually the second.
    position: usize,
}

#[derive(Clone, Copy, Default)]
pub struct QueryResults {
    pub answered: u32,
    pub unanswered: u32,
    pub last_answer: Time,
}

#[derive(Default)]
pub struct TrafficHistory {
    queries: Recent<QueryKind, QueryResults>,
    /// When something that was sent to a peer was last lost, and got through when sent again.
    last_loss: Recent<Remote, Time>,
    /// The largest payload that an address has lately acknowledged, with the start of that period and
    /// whether other segments were lost in it.
    largest_acked: Recent<IpAddr, (u32, Time, bool)>,
    /// The first and the latest answer to each query for evidence.
    answers: BTreeMap<Query, [Answer; 2]>,
}

impl TrafficHistory {
    pub fn note(&mut self, ip: IpAddr, remote: Option<Remote>, sent: &Segments, period: &Traffic) {
        /// The payload size that every IPv4 path carries.
        const ALWAYS_FITS: u32 = 536;
        if sent.largest_acked > ALWAYS_FITS {
            let same_period =
                self.largest_acked.get(&ip).filter(|(_, from, _)| *from == period.from);
            let (size, _, is_lossy) = same_period.copied().unwrap_or_default();
            let passed = (size.max(sent.largest_acked), period.from, is_lossy || sent.lost > 0);
            self.largest_acked.insert(ip, passed);
        }
        if let Some(remote) = remote.filter(|_| sent.lost > 0) {
            self.note_loss(remote, period.until);
        }
    }

    pub fn note_loss(&mut self, remote: Remote, time: Time) {
        self.last_loss.insert(remote, time);
    }

    pub fn is_lossy(&self, remote: &Remote, time: Time) -> bool {
        self.last_loss.get(remote).is_some_and(|last| time - *last < LOSS_COUNTS_FOR)
    }

    /// The largest payload that an address has acknowledged since `time`, or despite loss just before.
    pub fn passed_since(&self, ip: IpAddr, time: Time) -> Option<u32> {
        const JUST_BEFORE: Duration = Duration::from_secs(5);
        let (size, from, is_lossy) = *self.largest_acked.get(&ip)?;
        (from >= time || (is_lossy && from + JUST_BEFORE >= time)).then_some(size)
    }

    pub fn note_answer(&mut self, kind: QueryKind, time: Time) {
        let results = self.queries.entry(kind);
        results.answered = results.answered.saturating_add(1);
        results.last_answer = results.last_answer.max(time);
    }

    pub fn note_silence(&mut self, kind: QueryKind) {
        let results = self.queries.entry(kind);
        results.unanswered = results.unanswered.saturating_add(1);
    }

    pub fn results(&self, kind: &QueryKind) -> QueryResults {
        self.queries.get(kind).copied().unwrap_or_default()
    }

    pub fn keep_answer(&mut self, query: &Query, answer: &Answer) {
        if self.answers.len() >= MOST_ANSWERS {
            self.answers.retain(|query, _| !matches!(query, Query::Conntrack(_)));
            // Interfaces come and go with their pods. What is still needed is asked for again.
            if self.answers.len() >= MOST_ANSWERS / 2 {
                self.answers.retain(|query, _| !matches!(query, Query::Qdiscs(_)));
            }
        }
        let new = || [answer.clone(), answer.clone()];
        self.answers.entry(query.clone()).or_insert_with(new)[1] = answer.clone();
    }

    /// The first and the latest answer to a question.
    pub fn answers<Q: Question>(&self, question: Q) -> Option<(&Q::Reply, &Q::Reply)> {
        let [first, latest] = self.answers.get(&question.into())?;
        Q::reply(first).zip(Q::reply(latest))
    }

    pub fn age(&mut self) {
        self.queries.age();
        self.last_loss.age();
        self.largest_acked.age();
    }
}

impl Flow {
    /// The kind of one of its lookups, by its place among them.
    pub fn query_kind(&self, at: usize) -> QueryKind {
        const TOGETHER: Duration = Duration::from_millis(100);
        let (lookup, ip) = (&self.lookups[at], self.destination().ip());
        let pod = self.target.service().and_then(|service| service.endpoint_at(ip)?.pod.clone());
        let is_with_it = |earlier: &&Lookup| lookup.sent - earlier.sent < TOGETHER;
        QueryKind {
            resolver: pod.map_or(ServerId::Address(ip), ServerId::Pod),
            client: self.client.link(),
            len: lookup.len,
            position: self.lookups[..at].iter().filter(is_with_it).count() % 2,
        }
    }
}
