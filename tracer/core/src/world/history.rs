//! What other flows showed, for the rules that compare a failure with them.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hash,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{
    Clients,
    peer_paths::{PeerPath, PeerResults},
};
use crate::{
    flows::{Client, Flow, Hop},
    model::{
        net::{Family, IfIndex, Protocol, Time},
        report::FlowReport,
    },
    recent::Recent,
    traffic::TrafficHistory,
};

impl<K: Hash + Eq> Recent<K, Span> {
    pub fn extend_to(&mut self, key: K, time: Time) {
        let mut span = self.get(&key).copied().unwrap_or(Span::at(time));
        span.extend_to(time);
        self.insert(key, span);
    }
}

/// When the first and the last such flow began.
#[derive(Clone, Copy)]
pub struct Span {
    pub first: Time,
    pub last: Time,
}

impl Span {
    pub fn at(time: Time) -> Self {
        Self { first: time, last: time }
    }

    pub fn extend_to(&mut self, time: Time) {
        (self.first, self.last) = (self.first.min(time), self.last.max(time));
    }

    pub fn overlaps(self, start: Time, end: Time) -> bool {
        self.first <= end && start <= self.last
    }
}

/// How a packet left the node, as far as that decides whether a reply can come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Exit {
    pub link: IfIndex,
    pub source: ExitSource,
    /// The far end of its tunnel.
    pub tunnel_peer: Option<IpAddr>,
}

impl Exit {
    /// How a flow's request left by this hop.
    pub fn of(flow: &Flow, hop: &Hop) -> Option<Self> {
        let source = hop.tuple().src.ip();
        let source = match flow.client {
            Client::Pod { .. } if source == flow.asked.src.ip() => ExitSource::Pod(flow.family()),
            Client::External if source == flow.asked.src.ip() => ExitSource::RemoteClient,
            _ => ExitSource::Address(source),
        };
        let tunnel_peer = hop.seen.packet.tunnel.map(|tunnel| tunnel.dst);
        Some(Self { link: hop.index()?, source, tunnel_peer })
    }
}

/// The source address with which a packet left the node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ExitSource {
    /// That of the pod on this node which sent it.
    Pod(Family),
    /// That of the client elsewhere which sent it.
    RemoteClient,
    /// The host's own, or one that source NAT gave it.
    Address(IpAddr),
}

/// Recent results of other flows. Entries expire, which makes a diagnosis less exact but never
/// wrong.
#[derive(Default)]
pub struct History {
    /// The newest flow that each address served.
    pub served: Recent<(Protocol, SocketAddr), Arc<FlowReport>>,
    pub clients: Recent<(Protocol, SocketAddr), Clients>,
    /// Each frontend and backend between which a flow has worked.
    pub translations: Recent<(Protocol, SocketAddr, SocketAddr), ()>,
    pub peers: BTreeMap<PeerPath, PeerResults>,
    /// The ways out of the node by which a flow has been answered.
    pub working_exits: Recent<Exit, ()>,
    /// The families in which a flow has gone to another node's pod through a tunnel.
    pub tunnels_pods: BTreeSet<Family>,
    /// Each tunnel endpoint and other node such that the first has led to the second.
    pub tunnel_leads_to: Recent<(IpAddr, Arc<str>), ()>,
    /// Destinations that did not answer a flow that left with one of the node's own addresses.
    pub silent_to_node: Recent<IpAddr, ()>,
    /// Flows that an address gave to its own endpoints, and to other pods.
    pub to_own_endpoints: Recent<SocketAddr, Span>,
    pub to_foreign_pods: Recent<SocketAddr, Span>,
    /// Flows that a destination answered, and that it did not.
    pub reached: Recent<IpAddr, Span>,
    pub silent: Recent<IpAddr, Span>,
    /// Interfaces by which a pod on another node was reached.
    pub reaches_pods: Recent<(IfIndex, Family), ()>,
    /// Addresses to which a host client's flow was dropped on this node.
    pub host_dropped: Recent<SocketAddr, ()>,
    pub queue_drops: Recent<IfIndex, ()>,
    /// When each resolver has answered queries.
    pub resolvers: Recent<IpAddr, Span>,
    /// A resolver's last failed upstream flow, by its pod's interface, or None for the host.
    pub upstream: Recent<Option<IfIndex>, Arc<FlowReport>>,
    pub traffic: TrafficHistory,
}

impl History {
    /// Keeps less of what grows with the number of addresses that are called. Only a monitor does.
    pub fn trim(&mut self) {
        const MOST_ADDRESSES: usize = 1024;
        self.served.age_past(MOST_ADDRESSES);
        self.clients.age_past(MOST_ADDRESSES);
        self.translations.age_past(4 * MOST_ADDRESSES);
        self.host_dropped.age_past(4 * MOST_ADDRESSES);
        self.silent_to_node.age_past(4 * MOST_ADDRESSES);
        [&mut self.to_own_endpoints, &mut self.to_foreign_pods]
            .into_iter()
            .for_each(|it| it.age_past(4 * MOST_ADDRESSES));
        [&mut self.reached, &mut self.silent]
            .into_iter()
            .for_each(|it| it.age_past(4 * MOST_ADDRESSES));
    }

    pub fn age(&mut self, now: Time) {
        self.clients.age();
        self.translations.age();
        self.peers.values_mut().for_each(|results| results.age(now));
        self.working_exits.age();
        self.tunnel_leads_to.age();
        self.silent_to_node.age();
        self.served.age();
        [&mut self.to_own_endpoints, &mut self.to_foreign_pods].into_iter().for_each(Recent::age);
        [&mut self.reached, &mut self.silent].into_iter().for_each(Recent::age);
        self.host_dropped.age();
        self.queue_drops.age();
        self.resolvers.age();
        self.upstream.age();
        self.traffic.age();
    }
}
