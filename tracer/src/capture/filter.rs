//! Gives the kernel the user's filter, so that other traffic is never reported.
//!
//! The kernel's filter may be wider than the core's, and is never narrower.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv6Addr},
};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{HashMap, LpmTrie, MapData, MapError, lpm_trie::Key},
};
use ipnet::{IpNet, Ipv6Net};
use tracer_core::model::{
    cluster::Cluster,
    filter::{Caller, Filter, Source},
    host::Host,
    net::{DNS_PORT, NetnsId, Protocol},
    report::ClientKind,
};
use tracer_ebpf::{
    packet::Address,
    settings::{Target, source},
};

use super::take_map;

const ANY_PORT: u16 = 0;

type TargetBytes = [u8; size_of::<Target>()];
/// A map, and what has been written to it.
type CachedMap<Map, Key> = (Map, BTreeMap<Key, u8>);

pub struct FilterMaps {
    targets: CachedMap<LpmTrie<MapData, TargetBytes, u8>, (Ipv6Net, u16)>,
    sources: CachedMap<LpmTrie<MapData, Address, u8>, Ipv6Net>,
    namespaces: CachedMap<HashMap<MapData, u64, u8>, NetnsId>,
}

impl FilterMaps {
    pub fn take(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            targets: (take_map(ebpf, "TARGETS")?, BTreeMap::new()),
            sources: (take_map(ebpf, "SOURCES")?, BTreeMap::new()),
            namespaces: (take_map(ebpf, "NAMESPACES")?, BTreeMap::new()),
        })
    }

    pub fn set_clients(
        &mut self,
        filter: &Filter,
        cluster: &Cluster,
        host: &Host,
        node: NetnsId,
    ) -> Result<()> {
        let (sources, namespaces) = Clients { filter, cluster, host, node }.bits();
        let (map, installed) = &mut self.namespaces;
        sync(installed, namespaces, |netns, bits| match bits {
            Some(bits) => map.insert(netns.0, bits, 0),
            None => map.remove(&netns.0),
        })?;
        let (map, installed) = &mut self.sources;
        sync(installed, sources, |net, bits| {
            write(map, Key::new(net.prefix_len().into(), net.addr().octets()), bits)
        })
    }

    /// Writes the destinations to follow. The time that this takes grows with the cluster.
    pub fn set_targets(&mut self, filter: &Filter, cluster: &Cluster, host: &Host) -> Result<()> {
        let (map, installed) = &mut self.targets;
        let targets =
            targets(filter, cluster, host).into_iter().map(|target| (target, 1)).collect();
        sync(installed, targets, |(net, port), present| {
            let target = zerocopy::transmute!(Target::new(net.addr().octets(), *port));
            write(map, Key::new(Target::PORT_BITS + u32::from(net.prefix_len()), target), present)
        })
    }
}

fn write<K: aya::Pod>(
    trie: &mut LpmTrie<MapData, K, u8>,
    key: Key<K>,
    value: Option<u8>,
) -> Result<(), MapError> {
    match value {
        Some(value) => trie.insert(&key, value, 0),
        None => trie.remove(&key),
    }
}

/// Writes only what differs. `write` is given no value for a key to remove.
fn sync<K: Ord>(
    installed: &mut BTreeMap<K, u8>,
    wanted: BTreeMap<K, u8>,
    mut write: impl FnMut(&K, Option<u8>) -> Result<(), MapError>,
) -> Result<()> {
    for (key, value) in wanted.iter().filter(|(key, value)| installed.get(key) != Some(value)) {
        write(key, Some(*value))?;
    }
    for key in installed.keys().filter(|key| !wanted.contains_key(key)) {
        write(key, None)?;
    }
    *installed = wanted;
    Ok(())
}

/// The kernel programs keep IPv4 addresses mapped into IPv6.
fn mapped(net: impl Into<IpNet>) -> Ipv6Net {
    match net.into() {
        IpNet::V4(net) => {
            Ipv6Net::new_assert(net.network().to_ipv6_mapped(), net.prefix_len() + 96)
        }
        IpNet::V6(net) => net.trunc(),
    }
}

fn everywhere() -> Ipv6Net {
    Ipv6Net::new_assert(Ipv6Addr::UNSPECIFIED, 0)
}

fn targets(filter: &Filter, cluster: &Cluster, host: &Host) -> Vec<(Ipv6Net, u16)> {
    let mut targets = Vec::new();
    let ranges = cluster.state.service_cidrs.iter().chain(&cluster.guessed_cidrs);
    let in_range = |ip: &IpAddr| {
        filter.to.is_none()
            && cluster.knows_services()
            && ranges.clone().any(|net| net.contains(ip))
    };
    // IPVS puts every VIP on a dummy device, and no NodePort is served there.
    let serves = |link| host.links.get(&link).is_some_and(|link| link.up);
    let own: Vec<IpAddr> = host
        .addresses
        .iter()
        .filter(|a| serves(a.link))
        .map(|address| address.net.addr())
        .collect();
    let is_only_a_port = filter.to.is_some() && !filter.names_a_server();
    for service in cluster.services().filter(|it| !is_only_a_port && filter.concerns(it)) {
        targets.extend(
            service.endpoints.iter().flatten().map(|e| (mapped(e.address.ip()), e.address.port())),
        );
        if filter.networks().is_some() {
            continue;
        }
        let outside = service.cluster_ips.iter().filter(|ip| !in_range(ip));
        targets.extend(outside.map(|ip| (mapped(*ip), ANY_PORT)));
        for port in &service.ports {
            targets.extend(
                service
                    .external_ips
                    .iter()
                    .chain(&service.load_balancer_ips)
                    .map(|ip| (mapped(*ip), port.port)),
            );
            targets.extend(
                port.node_port.iter().flat_map(|port| own.iter().map(|ip| (mapped(*ip), *port))),
            );
        }
    }
    let is_for_pings = filter.proto == Some(Protocol::Icmp);
    match filter.networks() {
        Some((nets, port)) => {
            targets.extend(nets.iter().map(|net| (mapped(*net), port.unwrap_or(ANY_PORT))))
        }
        None if filter.to.is_some() => {}
        None if cluster.knows_services() && !filter.names_a_client() && !is_for_pings => {
            targets.extend(ranges.map(|net| (mapped(*net), ANY_PORT)));
            targets.extend(
                host.addresses.iter().map(|address| (mapped(address.net.addr()), DNS_PORT)),
            );
        }
        None => targets.extend([(everywhere(), ANY_PORT)]),
    }
    targets
}

struct Clients<'a> {
    filter: &'a Filter,
    cluster: &'a Cluster,
    host: &'a Host,
    node: NetnsId,
}

impl Clients<'_> {
    /// The [`source`] bits of each address and of each namespace in scope.
    fn bits(&self) -> (BTreeMap<Ipv6Net, u8>, BTreeMap<NetnsId, u8>) {
        let (mut sources, mut namespaces) = (BTreeMap::new(), BTreeMap::new());
        sources.insert(everywhere(), self.of(ClientKind::External, None, &[]));
        if let Some(Source::Address(ip)) = self.filter.from {
            sources.insert(mapped(ip), source::CLIENT);
        }
        for pod in
            self.cluster.pods().filter(|pod| !pod.host_network && self.filter.names_a_client())
        {
            let bits = self.of(ClientKind::External, None, &pod.addresses);
            sources.extend(
                pod.addresses
                    .iter()
                    .filter(|_| bits & source::CLIENT != 0)
                    .map(|ip| (mapped(*ip), source::CLIENT)),
            );
        }
        let loopback: [IpAddr; 2] =
            [std::net::Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let own: Vec<IpAddr> =
            self.host.addresses.iter().map(|address| address.net.addr()).chain(loopback).collect();
        let pods = self.host.pods.values().map(|pod| (ClientKind::Pod, pod.netns, &pod.addresses));
        for (kind, netns, addresses) in pods.chain([(ClientKind::Host, self.node, &own)]) {
            let bits = self.of(kind, Some(netns), addresses);
            namespaces.insert(netns, bits);
            sources.extend(addresses.iter().map(|ip| (mapped(*ip), bits)));
        }
        (sources, namespaces)
    }

    fn of(&self, kind: ClientKind, netns: Option<NetnsId>, addresses: &[IpAddr]) -> u8 {
        let pod = addresses
            .iter()
            .find_map(|ip| self.cluster.pod_with(*ip))
            .filter(|_| kind != ClientKind::Host);
        let is_client = self.filter.admits_caller(Caller {
            kind,
            netns,
            addresses,
            pod: pod.map(|pod| &**pod),
        });
        // A resolver's upstream flows explain its clients' failures, whoever the filter names.
        let mut resolvers =
            self.cluster.dns_services().filter(|service| self.filter.concerns(service));
        let resolves = match kind {
            ClientKind::Pod => resolvers
                .any(|service| addresses.iter().any(|ip| service.endpoint_at(*ip).is_some())),
            ClientKind::Host => resolvers.next().is_some(),
            ClientKind::External => false,
        };
        u8::from(is_client) * source::CLIENT + u8::from(resolves) * source::RESOLVER
    }
}
