//! Reads what the node has programmed for each Service frontend. The core compares that with what the
//! cluster asks for.

mod ipvs;
mod netfilter;
mod ovn;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use tracer_core::{
    datapath::{self, NodeView, Proxy},
    frontends_to_audit,
    model::{
        audit::{Balancer, BalancerKind, ClientGroup, Entry, Frontend, Reading, View},
        cluster::{Cluster, FrontendKind},
        firewall::Table,
        host::Host,
        net::{Family, IfIndex, Protocol},
        observation::Run,
        report::ClientKind,
    },
};

use crate::host::{self, Answerer, cilium, firewall::Firewalls, programs, tools::Tools};

/// The longest time that one of the node's programs may take to list its rules.
const TIMEOUT: Duration = Duration::from_secs(60);
const ALL_CLIENTS: [ClientKind; 3] = [ClientKind::Pod, ClientKind::Host, ClientKind::External];

/// One destination, as a packet has it.
#[derive(Clone, Copy)]
struct Destination {
    proto: Protocol,
    address: SocketAddr,
    is_node_port: bool,
}

/// What one reading looks up, and on what node.
pub struct Request {
    frontends: Vec<Frontend>,
    host: Host,
    /// The addresses at which NodePorts may be served, the Node's own first. Each family's unspecified
    /// address comes last, and is looked up only if no other serves any.
    node_addresses: Vec<IpAddr>,
    /// The interfaces of the pods that are on the cluster's own network, and not on a second one.
    pod_links: BTreeSet<IfIndex>,
}

impl Request {
    pub fn new(run: &Run, cluster: &Cluster, host: &Host) -> Self {
        let listed = cluster.node(&run.node).into_iter().flat_map(|node| &node.addresses);
        // IPVS keeps every Service's addresses on a device that is down.
        let is_up = |link| host.links.get(&link).is_some_and(|link| link.up);
        let own = host.addresses.iter().filter(|own| is_up(own.link)).map(|own| own.net.addr());
        let others: [IpAddr; 3] = [
            Ipv4Addr::LOCALHOST.into(),
            Ipv4Addr::UNSPECIFIED.into(),
            Ipv6Addr::UNSPECIFIED.into(),
        ];
        let is_listed = |ip| cluster.state.pods.is_none() || cluster.pod_with(ip).is_some();
        let pods =
            host.pods.values().filter(|pod| pod.addresses.first().copied().is_some_and(is_listed));
        Self {
            frontends: frontends_to_audit(cluster, &run.filter),
            host: host.clone(),
            node_addresses: listed.copied().chain(own).chain(others).unique().collect(),
            pod_links: pods.map(|pod| pod.link).collect(),
        }
    }

    /// Looks up the frontends that one group of clients uses.
    fn view(
        &self,
        clients: impl Into<ClientGroup>,
        look_up: impl Fn(Destination) -> Result<Option<Entry>>,
    ) -> Result<View> {
        let (clients, mut entries): (ClientGroup, _) = (clients.into(), BTreeMap::new());
        let wanted = self.frontends.iter().zip(0..).filter(|(frontend, _)| {
            frontend.kind.is_external() == (clients.kind == ClientKind::External)
        });
        let (node_ports, others): (Vec<_>, Vec<_>) =
            wanted.partition(|(frontend, _)| frontend.kind == FrontendKind::NodePort);
        for (&Frontend { proto, address, .. }, at) in others {
            let entry = look_up(Destination { proto, address, is_node_port: false })?;
            entries.extend(entry.map(|entry| (at, entry)));
        }
        // A proxy may be told to serve NodePorts at some addresses only. The first that has any counts.
        for family in Family::ALL {
            let before = entries.len();
            for ip in self.node_addresses.iter().filter(|ip| Family::of(**ip) == family) {
                for (it, at) in
                    node_ports.iter().filter(|(it, _)| Family::of(it.address.ip()) == family)
                {
                    let address = SocketAddr::new(*ip, it.address.port());
                    let entry =
                        look_up(Destination { proto: it.proto, address, is_node_port: true })?;
                    entries.extend(entry.map(|entry| (*at, entry)));
                }
                if entries.len() > before {
                    break;
                }
            }
        }
        Ok(View { clients, entries })
    }

    fn views(
        &self,
        kinds: &[ClientKind],
        look_up: impl Fn(ClientKind, Destination) -> Result<Option<Entry>>,
    ) -> Result<Vec<View>> {
        kinds.iter().map(|kind| self.view(*kind, |to| look_up(*kind, to))).collect()
    }
}

/// A balancer as it was read, or with the reason why it could not be for these clients.
fn balancer(kind: BalancerKind, clients: &[ClientKind], views: Result<Vec<View>>) -> Balancer {
    let empty = |kind: &ClientKind| View { clients: (*kind).into(), entries: BTreeMap::new() };
    let failure = views.as_ref().err().map(|error| format!("{error:#}"));
    Balancer { kind, failure, views: views.unwrap_or_else(|_| clients.iter().map(empty).collect()) }
}

pub struct Reader {
    tools: Tools,
    firewalls: Firewalls,
    cgroup: Option<PathBuf>,
}

impl Reader {
    pub fn new(Answerer { namespaces, firewalls, cgroup, host_root }: Answerer) -> Self {
        Self { tools: Tools { namespaces, host_root }, firewalls, cgroup }
    }

    pub async fn read(&self, request: Request) -> Reading {
        let (time, host) = (host::now(), &request.host);
        let mut balancers = self.netfilter(&request).await;
        balancers.extend(ipvs::read(&request));
        balancers.extend(self.in_front(&request).await);
        let map =
            datapath::cilium::runs_on(host).then(|| cilium::Endpoints::open(&self.tools.host_root));
        let addresses = host.pods.values().flat_map(|pod| &pod.addresses);
        let look_up = |ip: &IpAddr| map.as_ref()?.as_ref().ok()?.look_up(*ip).ok()?;
        let pod_entries = addresses.filter_map(look_up).collect();
        Reading { time, file_age: None, frontends: request.frontends, balancers, pod_entries }
    }

    async fn netfilter(&self, request: &Request) -> Vec<Balancer> {
        let tables = match in_time(self.firewalls.nat_tables()).await {
            Ok(tables) => tables,
            Err(error) => return vec![balancer(BalancerKind::Netfilter, &ALL_CLIENTS, Err(error))],
        };
        let read = |table: &Table| {
            let nat = netfilter::Nat::of(table)?;
            let views = request.views(&ALL_CLIENTS, |client, to| Ok(nat.look_up(client, to)));
            let (family, name) = (table.family.clone(), table.name.clone());
            Some(balancer(
                BalancerKind::Table { backend: table.backend, family, name },
                &ALL_CLIENTS,
                views,
            ))
        };
        tables.iter().filter_map(read).collect()
    }

    /// The CNI's own balancer, if it has one that gets packets before netfilter does.
    async fn in_front(&self, request: &Request) -> Option<Balancer> {
        let node = |is_for_pod| NodeView::new(&request.host, is_for_pod);
        let cgroup = self.cgroup.as_deref().filter(|_| node(true).has_bpf_cni());
        let programs = cgroup.and_then(|cgroup| programs::at_connect(cgroup).ok());
        let [for_pods, for_others] = [true, false].map(|is_for_pod| {
            Proxy::detect(node(is_for_pod).with_connect_programs(programs.as_deref()))
        });
        let kind =
            for_pods.is_known().then_some(for_pods.kind).filter(BalancerKind::comes_first)?;
        let clients: &[_] = match kind {
            _ if for_others.is_replacement() => &ALL_CLIENTS,
            // Without its socket load balancer, Cilium may still serve outside clients.
            BalancerKind::Cilium => &[ClientKind::Pod, ClientKind::External],
            BalancerKind::Ovn if for_others.kind == kind => &ALL_CLIENTS,
            _ => &[ClientKind::Pod],
        };
        let views = match kind {
            BalancerKind::Cilium => self.cilium(request, clients),
            BalancerKind::Ovn => self.ovn(request, clients).await,
            _ => Err(anyhow::anyhow!("viptrace cannot read its state")),
        };
        // Beside kube-proxy, Cilium serves outside clients only if it is told to.
        let is_used = |view: &View| {
            for_others.is_replacement()
                || view.clients.kind == ClientKind::Pod
                || !view.entries.is_empty()
        };
        Some(balancer(
            kind,
            clients,
            views.map(|views| views.into_iter().filter(is_used).collect()),
        ))
    }

    fn cilium(&self, request: &Request, clients: &[ClientKind]) -> Result<Vec<View>> {
        // A family that is turned off has no maps.
        let [v4, v6] =
            Family::ALL.map(|family| cilium::Services::open(&self.tools.host_root, family));
        let (v4, v6) = match (v4, v6) {
            (Err(error), Err(_)) => return Err(error),
            (v4, v6) => (v4.ok(), v6.ok()),
        };
        request.views(clients, |_, to| match if to.address.is_ipv4() { &v4 } else { &v6 } {
            // Outside clients never meet that entry.
            _ if to.address.ip().is_unspecified() => Ok(None),
            Some(maps) => maps.look_up(to.proto, to.address),
            None => Ok(Some(Entry::Unknown)),
        })
    }

    async fn ovn(&self, request: &Request, clients: &[ClientKind]) -> Result<Vec<View>> {
        ensure!(
            !datapath::ovn::has_user_defined_networks(&request.host),
            "user-defined networks each have Services of their own"
        );
        in_time(ovn::Bridge::read(&self.tools)).await?.views(request, clients)
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIMEOUT, work).await.context("its rules take over a minute to list")?
}
