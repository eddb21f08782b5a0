//! Which backends on other nodes have answered, and which were silent.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use super::history::Span;
use crate::{
    flows::PATIENCE,
    model::{
        net::{Family, IfIndex, Time},
        service::Name,
    },
};

/// The most entries in each map.
const KEPT: usize = 512;
/// The time for which an answer or a silence says something of the path.
const RELEVANT: Duration = Duration::from_secs(30);

/// The kind of address that a backend on another node has. Each takes a path of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerAddress {
    Pod,
    Node,
}

/// One path to the other nodes.
pub type PeerPath = (Family, PeerAddress);

/// The other node that a flow's packets left for.
#[derive(Clone, Debug)]
pub struct Peer {
    pub node: Arc<str>,
    pub path: PeerPath,
}

/// A backend, and the interface of the pod that called it. That is None for the host.
pub type Pair = (SocketAddr, Option<IfIndex>);

struct Answers {
    span: Span,
    /// Whether it had been silent before.
    is_recovery: bool,
}

struct Silence {
    node: Arc<str>,
    service: Option<Name>,
    span: Span,
}

/// The latest results on one path.
#[derive(Default)]
pub struct PeerResults {
    /// The pairs whose latest flow was answered.
    answering: BTreeMap<Pair, Answers>,
    silent: BTreeMap<Pair, Silence>,
}

/// What was tried on a path on which nothing answers.
#[derive(Debug, Default)]
pub struct Isolation {
    pub nodes: BTreeSet<Arc<str>>,
    pub services: BTreeSet<Name>,
    pub clients: BTreeSet<Option<IfIndex>>,
}

impl PeerResults {
    pub fn add_answer(&mut self, pair: Pair, time: Time) {
        let silence = self.silent.get(&pair);
        if silence.is_none_or(|silence| silence.span.last < time) {
            let new = Answers { span: Span::at(time), is_recovery: silence.is_some() };
            make_room(&mut self.answering, &pair).entry(pair).or_insert(new).span.extend_to(time);
        }
    }

    pub fn add_silence(&mut self, pair: Pair, node: &Arc<str>, service: Option<Name>, time: Time) {
        if self.answering.get(&pair).is_some_and(|answers| answers.span.last < time) {
            self.answering.remove(&pair);
        }
        let new = Silence { node: node.clone(), service, span: Span::at(time) };
        make_room(&mut self.silent, &pair).entry(pair).or_insert(new).span.extend_to(time);
    }

    /// What was silent around `time`. None if any backend answered then.
    pub fn isolation(&self, time: Time) -> Option<Isolation> {
        let since = time.before(RELEVANT);
        let recoveries = self.answering.values().filter(|answers| answers.is_recovery);
        let recovered = recoveries.map(|answers| answers.span.first);
        // Answers that came only once the path had recovered say nothing of how it was.
        let until = recovered.filter(|first| *first > time + PATIENCE).min();
        let until =
            until.map_or(time + RELEVANT, |first| first.before(PATIENCE).max(time + PATIENCE));
        if self.answering.values().any(|answers| answers.span.overlaps(since, until)) {
            return None;
        }
        let mut isolation = Isolation::default();
        for ((_, client), silence) in &self.silent {
            if silence.span.overlaps(since, until) {
                isolation.nodes.insert(silence.node.clone());
                isolation.services.extend(silence.service.clone());
                isolation.clients.insert(*client);
            }
        }
        Some(isolation)
    }

    /// Forgets what no flow that is still followed can need.
    pub fn age(&mut self, now: Time) {
        let start = now.before(3 * RELEVANT);
        self.answering.retain(|_, answers| answers.span.last >= start);
        self.silent.retain(|_, silence| silence.span.last >= start);
    }
}

fn make_room<'a, V>(map: &'a mut BTreeMap<Pair, V>, pair: &Pair) -> &'a mut BTreeMap<Pair, V> {
    if map.len() >= KEPT && !map.contains_key(pair) {
        map.pop_first();
    }
    map
}
