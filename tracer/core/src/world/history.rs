//! What other flows showed, for the rules that compare a failure with them.

use std::{
    hash::Hash,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use crate::{
    model::{
        net::{Family, IfIndex, Protocol, Time},
        report::FlowReport,
    },
    recent::Recent,
};

impl<K: Hash + Eq> Recent<K, Span> {
    pub fn extend_to(&mut self, key: K, time: Time) {
        let Span { first, last } =
            self.get(&key).copied().unwrap_or(Span { first: time, last: time });
        self.insert(key, Span { first: first.min(time), last: last.max(time) });
    }
}

/// When the first and the last such flow began.
#[derive(Clone, Copy)]
pub struct Span {
    pub first: Time,
    pub last: Time,
}

/// Recent results of other flows. Entries expire, which makes a diagnosis less exact but never
/// wrong.
#[derive(Default)]
pub struct History {
    /// The newest flow that each address served.
    pub served: Recent<(Protocol, SocketAddr), Arc<FlowReport>>,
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
    /// Resolvers that have answered a query.
    pub resolvers: Recent<IpAddr, ()>,
    /// A resolver's last failed upstream flow, by its pod's interface, or None for the host.
    pub upstream: Recent<Option<IfIndex>, Arc<FlowReport>>,
}

impl History {
    pub fn age(&mut self) {
        self.served.age();
        [&mut self.to_own_endpoints, &mut self.to_foreign_pods].into_iter().for_each(Recent::age);
        [&mut self.reached, &mut self.silent].into_iter().for_each(Recent::age);
        self.host_dropped.age();
        self.queue_drops.age();
        self.resolvers.age();
        self.upstream.age();
    }
}
