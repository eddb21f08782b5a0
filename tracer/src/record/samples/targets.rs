//! Samples of what workloads, host names, pings and pods' namespaces add.

use std::sync::Arc;

use tracer_core::model::{
    cluster::{ClusterState, Owner, OwnerKind, Pod},
    filter::{Destination, Filter, Source},
    host::{HostChange, HostItem, PodNetwork},
    net::Protocol,
    observation::{Observation, Run},
    service::{Service, ServiceDetails},
};

use super::{LINK, NETNS, parsed};

pub fn observations() -> Vec<Observation> {
    use OwnerKind::{DaemonSet, Deployment, Node, StatefulSet};
    let owner = |kind| Owner { kind, name: parsed("shop/web") };
    let filter = Filter {
        from: Some(Source::Workload(owner(Deployment))),
        selector: None,
        to: Some(Destination::Networks(vec![parsed("192.0.2.7/32")], Some(443))),
        proto: Some(Protocol::Icmp),
    };
    let pod = |kind| Arc::new(Pod { owner: Some(owner(kind).into()), ..Pod::default() });
    let details = ServiceDetails {
        external_name: Some("db.example.com".into()),
        ..ServiceDetails::default()
    };
    let state = ClusterState {
        pods: Some([DaemonSet, StatefulSet, Node].map(pod).into()),
        services: Some(vec![Arc::new(Service { details, ..Service::default() })]),
        ..ClusterState::default()
    };
    let network = PodNetwork {
        link: LINK,
        netns: NETNS,
        addresses: Vec::new(),
        mac: None,
        mtu: 1400,
        has_guest: false,
        path: Some("/run/netns/cni-1".into()),
    };
    let added = vec![HostItem::Pod(network.into())];
    vec![
        Observation::Run(Box::new(Run { filter, ..Run::default() })),
        Observation::Cluster(state.into()),
        Observation::Host(HostChange { added, ..HostChange::default() }),
    ]
}
