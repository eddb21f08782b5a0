//! Samples of what the audit reads, and of what Cilium says.

use std::{sync::Arc, time::Duration};

use tracer_core::model::{
    audit::{Balancer, BalancerKind, ClientGroup, Entry, Frontend, Reading, View},
    cilium::{DropNotice, DropReason, Identity, PodEntry},
    cluster::{FrontendKind, PolicyKind},
    firewall::{Action, Backend, Chain, Condition, Rule, Ruleset, Table},
    net::Protocol,
    observation::Observation,
    packet::Point,
    query::{Answer, CiliumEndpoint, CiliumIdentity, CiliumService, Firewall},
    report::ClientKind,
    service::{EndpointDetails, LastChanges, ServiceDetails},
};

use super::{LINK, NETNS, TIME, cluster, parsed, sightings};

pub fn observations() -> Vec<Observation> {
    let (address, proto) = (parsed("10.244.1.3"), Protocol::Sctp);
    let pod = PodEntry { address, link: LINK, endpoint: 1403 };
    vec![
        Observation::RuleLag(Duration::from_secs(15)),
        detailed_cluster(),
        reading(pod),
        noticed_drop(),
        translating_rule(),
        Observation::Answer(
            CiliumService { proto, address: parsed("10.96.0.80:80") }.into(),
            Answer::CiliumService(Some(Entry::Unknown)),
        ),
        Observation::Answer(CiliumEndpoint { address }.into(), Answer::CiliumEndpoint(Some(pod))),
        Observation::Answer(
            CiliumIdentity { address }.into(),
            Answer::CiliumIdentity(Some(Identity(9))),
        ),
    ]
}

fn detailed_cluster() -> Observation {
    let mut state = cluster();
    state.nodes.as_mut().unwrap()[0].zone = Some("east".into());
    state.policies.as_mut().unwrap()[0].kind = Some(PolicyKind {
        resource: "egressfirewall.k8s.ovn.org".into(),
        namespaces: Some(parsed("a=b")),
    });
    let service = Arc::make_mut(&mut state.services.as_mut().unwrap()[0]);
    service.details = ServiceDetails {
        has_other_proxy: true,
        proxied_ips: vec![parsed("192.0.2.2")],
        prefers_near: false,
        is_customised: true,
        changed: LastChanges { service: Some(1), endpoints: Some(2) },
        external_name: None,
    };
    service.endpoints.as_mut().unwrap()[0].details = Some(Box::new(EndpointDetails {
        for_zones: vec!["east".into()],
        for_nodes: vec!["n2".into()],
        is_optional: true,
    }));
    Observation::Cluster(Box::new(state))
}

fn reading(pod: PodEntry) -> Observation {
    use FrontendKind::{ClusterIp, Endpoint, ExternalIp, LoadBalancer, NodePort};
    let frontend = |kind| Frontend {
        service: parsed("shop/web"),
        kind,
        proto: Protocol::Udp,
        address: parsed("10.96.0.80:80"),
    };
    let entries = [
        Entry::Backends {
            addresses: vec![parsed("10.244.2.3:8080")],
            defects: vec!["slot 2".into()],
        },
        Entry::Bypassed("on no interface".into()),
        Entry::Unknown,
    ];
    let view = |kind| View {
        clients: ClientGroup { kind, links: vec![LINK] },
        entries: (0..).zip(entries.clone()).collect(),
    };
    let views = [ClientKind::Pod, ClientKind::Host, ClientKind::External].map(view).into();
    let table =
        BalancerKind::Table { backend: Backend::Nftables, family: "ip".into(), name: "nat".into() };
    let unread = |kind| Balancer { kind, failure: Some("no tool".into()), views: Vec::new() };
    let others = [
        BalancerKind::Netfilter,
        BalancerKind::Ipvs,
        BalancerKind::Cilium,
        BalancerKind::Ovn,
        BalancerKind::Other("Antrea".into()),
    ];
    Observation::Audit(Box::new(Reading {
        time: TIME,
        file_age: Some(Duration::from_secs(3)),
        frontends: [ClusterIp, NodePort, ExternalIp, LoadBalancer, Endpoint].map(frontend).into(),
        balancers: [Balancer { kind: table, failure: None, views }]
            .into_iter()
            .chain(others.map(unread))
            .collect(),
        pod_entries: vec![pod],
    }))
}

fn noticed_drop() -> Observation {
    let (source, destination) = (Identity(2), Identity(40_000));
    let notice =
        DropNotice { source, destination, reason: DropReason(133), detail: -2, endpoint: 1403 };
    let noticed = sightings().into_iter().find_map(|mut sample| {
        let Observation::Packet(sighting) = &mut sample else { return None };
        let Point::Drop(drop) = &mut sighting.point else { return None };
        Arc::make_mut(drop).notice = Some(notice);
        Some(sample)
    });
    noticed.unwrap()
}

fn translating_rule() -> Observation {
    let rule = Rule {
        text: "-j DNAT".into(),
        conditions: vec![
            Condition::LocalSource,
            Condition::LocalDestination,
            Condition::Remembered,
        ],
        action: Action::Translate(vec![parsed("10.244.2.3:8080")]),
        hits: None,
    };
    let mut table = Table::new(Backend::IptablesNft, "ip", "nat");
    table.chains.insert("c".into(), Chain { rules: vec![rule], ..Chain::default() });
    let ruleset = Arc::new(Ruleset { tables: vec![table] });
    Observation::Answer(Firewall { netns: NETNS }.into(), Answer::Firewall(ruleset))
}
