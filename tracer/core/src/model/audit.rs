//! A reading of what a node has programmed for the cluster's Services.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use super::{
    cilium::PodEntry,
    cluster::FrontendKind,
    firewall::Backend,
    net::{IfIndex, Protocol, Time},
    report::ClientKind,
    service::Name,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    /// When it began.
    pub time: Time,
    /// The age of the file that cluster state is from, if it is from one.
    pub file_age: Option<Duration>,
    /// What was looked up.
    pub frontends: Vec<Frontend>,
    pub balancers: Vec<Balancer>,
    /// Where Cilium delivers the packets for each pod on the node.
    pub pod_entries: Vec<PodEntry>,
}

/// One address and port of a Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    pub service: Name,
    pub kind: FrontendKind,
    pub proto: Protocol,
    /// A NodePort has its family's unspecified address.
    pub address: SocketAddr,
}

/// Something on the node that can translate Services' addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Balancer {
    pub kind: BalancerKind,
    /// Why it could not be read. Its views are then empty.
    pub failure: Option<String>,
    pub views: Vec<View>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum BalancerKind {
    Table {
        backend: Backend,
        family: String,
        name: String,
    },
    /// All of netfilter's tables, when they cannot be listed.
    Netfilter,
    Ipvs,
    Cilium,
    Ovn,
    /// One whose state viptrace has no reader for, by its name.
    Other(String),
}

impl BalancerKind {
    /// Whether it gets a packet before netfilter and IPVS do.
    pub fn comes_first(&self) -> bool {
        matches!(self, Self::Cilium | Self::Ovn | Self::Other(_))
    }
}

/// What a balancer does for some of the node's clients.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    pub clients: ClientGroup,
    /// The frontends that it has, by their place in [`Reading::frontends`].
    pub entries: BTreeMap<u32, Entry>,
}

/// Clients whose packets meet the same rules.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientGroup {
    pub kind: ClientKind,
    /// The interfaces of the pods on one logical switch. Empty for all clients of the kind.
    pub links: Vec<IfIndex>,
}

impl From<ClientKind> for ClientGroup {
    fn from(kind: ClientKind) -> Self {
        Self { kind, links: Vec::new() }
    }
}

/// What a balancer has for one frontend.
#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    /// `defects` are sentences on the parts of the entry that lead nowhere.
    Backends { addresses: Vec<SocketAddr>, defects: Vec<String> },
    /// It has backends, but no packet gets to it, for this reason.
    Bypassed(String),
    /// It is given to a proxy, or it is translated in a way that cannot be read.
    Unknown,
}

impl Entry {
    pub fn of(addresses: Vec<SocketAddr>) -> Self {
        Self::Backends { addresses, defects: Vec::new() }
    }

    pub fn backends(&self) -> &[SocketAddr] {
        if let Self::Backends { addresses, .. } = self { addresses } else { &[] }
    }

    pub fn defects(&self) -> &[String] {
        match self {
            Self::Backends { defects, .. } => defects,
            Self::Bypassed(why) => std::slice::from_ref(why),
            Self::Unknown => &[],
        }
    }
}
