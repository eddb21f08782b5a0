//! Cluster state, indexed so that any address can be looked up.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use itertools::Itertools;

use super::{ClusterChange, ClusterState, Node, Pod, Policy};
use crate::model::{
    host::Host,
    net::{DNS_PORT, Family, Protocol},
    service::{Name, Service, ServicePort},
};

/// What the cluster knows of a destination address.
#[derive(Clone, Debug)]
pub enum Target {
    Service {
        service: Arc<Service>,
        /// None if the Service has no such port.
        port: Option<ServicePort>,
        by: FrontendKind,
    },
    /// In the Service range, and no known Service's.
    Vip {
        /// False if the range was guessed from the Services' addresses.
        certain: bool,
    },
    /// A DNS cache on the node.
    LocalResolver,
    Other,
}

/// Which of a Service's addresses was used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum FrontendKind {
    #[strum(to_string = "ClusterIP")]
    ClusterIp,
    NodePort,
    #[strum(to_string = "external address")]
    ExternalIp,
    #[strum(to_string = "load-balancer address")]
    LoadBalancer,
    #[strum(to_string = "endpoint")]
    Endpoint,
}

impl FrontendKind {
    /// Whether clients outside the cluster use it.
    pub fn is_external(self) -> bool {
        matches!(self, Self::NodePort | Self::ExternalIp | Self::LoadBalancer)
    }
}

impl Target {
    pub fn port(&self) -> Option<&ServicePort> {
        if let Self::Service { port, .. } = self { port.as_ref() } else { None }
    }

    pub fn service(&self) -> Option<&Arc<Service>> {
        match self {
            Self::Service { service, .. } => Some(service),
            _ => None,
        }
    }

    pub fn frontend_kind(&self) -> Option<FrontendKind> {
        match self {
            Self::Service { by, .. } => Some(*by),
            Self::Vip { .. } => Some(FrontendKind::ClusterIp),
            Self::LocalResolver | Self::Other => None,
        }
    }

    /// Whether the address is virtual: it is translated to a backend, and is not one itself.
    pub fn is_virtual(&self) -> bool {
        self.frontend_kind().is_some_and(|kind| kind != FrontendKind::Endpoint)
    }
}

/// A port's place in its Service's list.
type PortNumber = u16;

/// An address and port that several Services may have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Shared {
    at: (Protocol, IpAddr, u16),
    service: Name,
    port: PortNumber,
    by: FrontendKind,
}

/// Cluster state, indexed by address.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub state: ClusterState,
    /// Part of the Service range, where the range itself was not given.
    pub guessed_cidrs: Vec<IpNet>,
    by_name: BTreeMap<Name, Arc<Service>>,
    by_cluster_ip: BTreeMap<IpAddr, Arc<Service>>,
    by_node_port: BTreeMap<(Protocol, u16), (Name, PortNumber)>,
    /// Sorted by name among those that share an address, so that the choice is always the same.
    by_socket: BTreeSet<Shared>,
    pods: BTreeMap<IpAddr, Arc<Pod>>,
    /// A pod has an address outside its Node's ranges, so the CNI does not go by those.
    ignores_pod_cidrs: bool,
}

impl Cluster {
    pub fn new(state: ClusterState) -> Self {
        let mut cluster = Self::default();
        let services = state.services.iter().flatten();
        state.api_service.iter().chain(services).for_each(|service| cluster.index(service));
        // A tree that is built in one go has full nodes, and takes half the memory.
        cluster.by_name = cluster.by_name.into_iter().collect();
        cluster.by_cluster_ip = cluster.by_cluster_ip.into_iter().collect();
        cluster.by_socket = cluster.by_socket.into_iter().collect();
        cluster.state = state;
        cluster.index_rest();
        cluster
    }

    pub fn apply(&mut self, change: &ClusterChange) {
        change.services.keys().for_each(|name| self.unindex(name));
        change.services.values().flatten().for_each(|service| self.index(service));
        self.state.apply(change);
        self.index_rest();
    }

    fn index_rest(&mut self) {
        self.pods.clear();
        // A terminating pod's address may already be another's, so live pods go in last.
        for terminating in [true, false] {
            let pods = self.state.pods.iter().flatten().filter(|pod| !pod.host_network);
            for pod in pods.filter(|pod| pod.terminating == terminating) {
                self.pods.extend(pod.addresses.iter().map(|ip| (*ip, pod.clone())));
            }
        }
        let on_nodes = self.pods.iter().filter_map(|(ip, pod)| Some((pod.node.as_deref()?, *ip)));
        let by_node = on_nodes.into_group_map();
        self.ignores_pod_cidrs = self.state.nodes.iter().flatten().any(|node| {
            by_node
                .get(node.name.as_str())
                .is_some_and(|ips| ips.iter().any(|ip| node.excludes(*ip)))
        });
        self.guessed_cidrs =
            Family::ALL.into_iter().filter_map(|family| self.guess_cidr(family)).collect();
    }

    fn index(&mut self, service: &Arc<Service>) {
        self.unindex(&service.name);
        self.by_name.insert(service.name.clone(), service.clone());
        self.by_cluster_ip.extend(service.cluster_ips.iter().map(|ip| (*ip, service.clone())));
        self.by_node_port
            .extend(node_ports(service).map(|(at, port)| (at, (service.name.clone(), port))));
        self.by_socket.extend(shared_frontends(service));
    }

    fn unindex(&mut self, name: &Name) {
        let Some(service) = self.by_name.remove(name) else { return };
        // Its address or NodePort may have gone to another Service already.
        for ip in &service.cluster_ips {
            if self.by_cluster_ip.get(ip).is_some_and(|other| other.name == *name) {
                self.by_cluster_ip.remove(ip);
            }
        }
        for (at, _) in node_ports(&service) {
            if self.by_node_port.get(&at).is_some_and(|(owner, _)| owner == name) {
                self.by_node_port.remove(&at);
            }
        }
        for shared in shared_frontends(&service) {
            self.by_socket.remove(&shared);
        }
    }

    /// The API Service has the range's first address, so the range holds at least the smallest
    /// block that begins there and covers the ClusterIPs near it.
    fn guess_cidr(&self, family: Family) -> Option<IpNet> {
        const SMALLEST_HOST_BITS: u8 = 8;
        const LARGEST_HOST_BITS: u8 = 20;
        let in_family = |ip: &IpAddr| Family::of(*ip) == family;
        if self.state.service_cidrs.iter().any(|net| in_family(&net.addr())) {
            return None;
        }
        let api = self.service(&Name::api_service())?;
        let first = api.cluster_ips.iter().copied().find(in_family)?;
        let block = |host_bits: u8| {
            let net = IpNet::new(first, IpNet::from(first).max_prefix_len() - host_bits).ok()?;
            let second = net.trunc().subnets(net.max_prefix_len()).ok()?.nth(1)?;
            (second.addr() == first).then(|| net.trunc())
        };
        let covered =
            |net: &IpNet| self.by_cluster_ip.range(net.network()..=net.broadcast()).count();
        (SMALLEST_HOST_BITS..=LARGEST_HOST_BITS).rev().filter_map(block).max_by_key(covered)
    }

    pub fn services(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.by_name.values()
    }

    pub fn dns_services(&self) -> impl Iterator<Item = &Arc<Service>> {
        Name::dns_services().filter_map(|name| self.by_name.get(&name))
    }

    pub fn service(&self, name: &Name) -> Option<&Arc<Service>> {
        self.by_name.get(name)
    }

    /// Whether anything says which addresses are Services'.
    pub fn knows_services(&self) -> bool {
        self.state.services.is_some() || !self.state.service_cidrs.is_empty()
    }

    /// One endpoint may serve several Services. Then `preferred` is chosen if it is among them.
    pub fn target(
        &self,
        proto: Protocol,
        dst: SocketAddr,
        host: &Host,
        preferred: Option<&Name>,
    ) -> Target {
        if let Some(service) = self.by_cluster_ip.get(&dst.ip()) {
            let port = service.port(proto, dst.port()).cloned();
            return Target::Service { service: service.clone(), port, by: FrontendKind::ClusterIp };
        }
        if proto == Protocol::Icmp
            && let Some(service) =
                self.balanced_at(dst.ip()).filter(|_| self.node_of(dst.ip()).is_none())
        {
            return Target::Service {
                service: service.clone(),
                port: None,
                by: FrontendKind::LoadBalancer,
            };
        }
        let at = (proto, dst.ip(), dst.port());
        let first = Shared { at, service: Name::default(), port: 0, by: FrontendKind::ClusterIp };
        let sharing = || self.by_socket.range(&first..).take_while(|shared| shared.at == at);
        let chosen = preferred.and_then(|name| sharing().find(|shared| shared.service == *name));
        // A client that goes straight to an endpoint most likely has it from a headless Service.
        let is_headless = |shared: &&Shared| {
            shared.by == FrontendKind::Endpoint
                && self.by_name.get(&shared.service).is_some_and(|service| service.is_headless())
        };
        let shared = chosen.or_else(|| sharing().find(is_headless)).or_else(|| sharing().next());
        // Not every proxy serves NodePorts on loopback.
        let on_node = || !dst.ip().is_loopback() && host.owns(dst.ip());
        let node_port = || {
            let (name, port) = self.by_node_port.get(&(proto, dst.port())).filter(|_| on_node())?;
            Some((name, *port, FrontendKind::NodePort))
        };
        let found =
            shared.map(|shared| (&shared.service, shared.port, shared.by)).or_else(node_port);
        let within = |nets: &[IpNet]| nets.iter().any(|net| net.contains(&dst.ip()));
        match found.and_then(|(name, port, by)| Some((self.by_name.get(name)?, port, by))) {
            Some((service, port, by)) => {
                let port = service.ports.get(usize::from(port)).cloned();
                Target::Service { service: service.clone(), port, by }
            }
            None if within(&self.state.service_cidrs) => Target::Vip { certain: true },
            None if host.owns(dst.ip()) || host.pod_with(dst.ip()).is_some() => {
                let resolver = dst.port() == DNS_PORT && on_node() && self.knows_services();
                if resolver { Target::LocalResolver } else { Target::Other }
            }
            None if within(&self.guessed_cidrs) => Target::Vip { certain: false },
            None => Target::Other,
        }
    }

    /// The Service that has this load-balancer address. It looks at all Services.
    fn balanced_at(&self, ip: IpAddr) -> Option<&Arc<Service>> {
        self.services().find(|service| service.load_balancer_ips.contains(&ip))
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> + Clone {
        self.state.pods.iter().flatten()
    }

    pub fn pods_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.pods().filter(move |pod| pod.node.as_deref() == Some(node))
    }

    pub fn pod_with(&self, ip: IpAddr) -> Option<&Arc<Pod>> {
        self.pods.get(&ip)
    }

    /// Every pod that has this address and is not terminating. It looks at all pods.
    pub fn all_pods_with(&self, ip: IpAddr) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods()
            .filter(move |pod| !pod.host_network && !pod.terminating && pod.addresses.contains(&ip))
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.state.nodes.iter().flatten()
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes().find(|node| node.name == name)
    }

    /// A Node's ranges of pod addresses. It has none where the CNI manages addresses itself.
    pub fn pod_ranges<'a>(&self, node: &'a Node) -> &'a [IpNet] {
        if self.ignores_pod_cidrs { &[] } else { &node.pod_cidrs }
    }

    /// The node that has this address, or whose pod does.
    pub fn node_of(&self, ip: IpAddr) -> Option<&str> {
        let holds = |node: &&Node| {
            node.addresses.contains(&ip)
                || self.pod_ranges(node).iter().any(|net| net.contains(&ip))
        };
        let by_pod = self.pod_with(ip).and_then(|pod| pod.node.as_deref());
        by_pod.or_else(|| self.nodes().find(holds).map(|node| node.name.as_str()))
    }

    pub fn policies_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Policy> {
        self.state.policies.iter().flatten().filter(|policy| policy.selects(pod))
    }
}

fn node_ports(service: &Service) -> impl Iterator<Item = ((Protocol, u16), PortNumber)> {
    let numbered = service.ports.iter().zip(0..=PortNumber::MAX);
    numbered.filter_map(|(port, number)| Some(((port.proto, port.node_port?), number)))
}

fn shared_frontends(service: &Service) -> impl Iterator<Item = Shared> {
    service.ports.iter().zip(0..=PortNumber::MAX).flat_map(move |(port, number)| {
        let external =
            service.external_ips.iter().map(|ip| (*ip, port.port, FrontendKind::ExternalIp));
        let balanced =
            service.load_balancer_ips.iter().map(|ip| (*ip, port.port, FrontendKind::LoadBalancer));
        let endpoints =
            Family::ALL.into_iter().flat_map(|family| service.endpoints_of(port, family));
        let endpoints =
            endpoints.map(|e| (e.address.ip(), e.address.port(), FrontendKind::Endpoint));
        external.chain(balanced).chain(endpoints).map(move |(ip, at, by)| Shared {
            at: (port.proto, ip, at),
            service: service.name.clone(),
            port: number,
            by,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(ips: &[&str]) -> Vec<String> {
        let service = |(at, ip): (usize, &&str)| {
            let name = if at == 0 { "kubernetes".into() } else { at.to_string() };
            let (name, cluster_ips) = (Name::new("default", &name), vec![ip.parse().unwrap()]);
            Arc::new(Service { name, cluster_ips, ..Service::default() })
        };
        let services = Some(ips.iter().enumerate().map(service).collect());
        let cluster = Cluster::new(ClusterState { services, ..ClusterState::default() });
        cluster.guessed_cidrs.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn the_guessed_range_is_the_smallest_that_covers_the_services() {
        assert_eq!(guess(&["10.96.0.1", "10.96.0.10"]), ["10.96.0.0/24"]);
        assert_eq!(guess(&["10.96.0.1", "10.109.3.7"]), ["10.96.0.0/12"]);
        assert_eq!(guess(&["fd96::1", "fd96::a1b2"]), ["fd96::/112"]);
    }

    #[test]
    fn a_second_range_does_not_stretch_the_guess() {
        assert_eq!(guess(&["10.43.0.1", "10.43.200.1", "10.42.0.9"]), ["10.43.0.0/16"]);
        assert_eq!(guess(&["10.43.0.17"]), [""; 0]);
    }
}
