//! A reading of what a node has programmed.

use std::{collections::BTreeMap, net::SocketAddr};

use tracer_core::model::{audit, cluster, report};

use super::{
    cilium::PodEntry,
    cluster::Name,
    firewall::Backend,
    net::{IfIndex, Protocol, Time},
    run::Nanoseconds,
};

stored! { audit:
    struct Reading {
        time: Time,
        file_age: Option<Nanoseconds>,
        frontends: Vec<Frontend>,
        balancers: Vec<Balancer>,
        pod_entries: Vec<PodEntry>,
    }

    struct Frontend {
        service: Name,
        kind: FrontendKind,
        proto: Protocol,
        address: SocketAddr,
    }

    struct Balancer {
        kind: BalancerKind,
        failure: Option<String>,
        views: Vec<View>,
    }

    enum BalancerKind {
        Table { backend: Backend, family: String, name: String },
        Netfilter,
        Ipvs,
        Cilium,
        Ovn,
        Other(name: String),
    }

    struct View {
        clients: ClientGroup,
        entries: BTreeMap<u32, Entry>,
    }

    struct ClientGroup {
        kind: ClientKind,
        links: Vec<IfIndex>,
    }

    enum Entry {
        Backends { addresses: Vec<SocketAddr>, defects: Vec<String> },
        Bypassed(why: String),
        Unknown,
    }
}

stored! { cluster:
    enum FrontendKind {
        ClusterIp,
        NodePort,
        ExternalIp,
        LoadBalancer,
        Endpoint,
    }
}

stored! { report:
    enum ClientKind {
        Pod,
        Host,
        External,
    }
}
