//! Chooses the addresses to probe, and says which are left out.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::{Result, bail};
use ipnet::IpNet;
use itertools::Itertools;
use tracer_core::model::{
    filter::Destination,
    net::{DNS_PORT, Family, Protocol},
    service::{API_PORT, Endpoint, EndpointState, Name, Service},
};

use super::Planner;

/// The number of a headless Service's endpoints that are probed in each family, unless it is named.
const HEADLESS_ENDPOINTS: usize = 16;

/// An address to probe, its protocol, and the ready endpoints behind it.
type Frontend = (SocketAddr, Protocol, Vec<SocketAddr>);

impl Planner<'_> {
    pub(super) fn services(&self) -> Box<dyn Iterator<Item = &Arc<Service>> + '_> {
        match self.monitor {
            Some(_) => Box::new(
                self.cluster
                    .service(&Name::api_service())
                    .into_iter()
                    .chain(self.cluster.dns_services()),
            ),
            None => Box::new(self.cluster.services()),
        }
    }

    /// Returns the addresses to probe. Those of the API and DNS Services come first.
    pub(super) fn targets(&self, untested: &mut Vec<String>) -> Result<Vec<Frontend>> {
        let to = self.filter.to.as_ref();
        let services = self.services().filter(|service| self.filter.holds_node_to(service));
        let services = services.sorted_by_key(|service| {
            (!service.name.is_api_service(), !service.name.is_dns_service())
        });
        let (mut targets, mut frontends, mut udp_ports) = (Vec::new(), Vec::new(), Vec::new());
        let mut left_out = Vec::new();
        for service in services {
            frontends.extend(frontends_of(service));
            left_out.extend(self.left_out_of(service).filter(|_| to.is_none()));
            for target @ (dst, proto, _) in &self.ports_of(service) {
                if to.is_none() && *proto == Protocol::Udp && dst.port() != DNS_PORT {
                    udp_ports.push(format!("{}:{}", service.name, dst.port()));
                } else {
                    targets.push(target.clone());
                }
            }
        }
        match to {
            _ if let Some((nets, port)) = self.filter.networks()
                && targets.is_empty() =>
            {
                let is_one_host = |net: &&IpNet| net.prefix_len() == net.max_prefix_len();
                let hosts = nets.iter().filter(is_one_host).map(IpNet::addr);
                targets.extend(hosts.flat_map(|ip| self.ports_at(ip, port)));
            }
            Some(Destination::Service(name, Some(port))) if targets.is_empty() => {
                let ips =
                    self.cluster.service(name).into_iter().flat_map(|service| &service.cluster_ips);
                let addresses = ips.filter_map(|ip| Some(SocketAddr::new(*ip, port.parse().ok()?)));
                targets.extend(
                    addresses
                        .map(|dst| (dst, self.filter.proto.unwrap_or(Protocol::Tcp), Vec::new())),
                );
            }
            // The API Service always has the range's first address.
            None if self.cluster.state.services.is_none()
                && targets.is_empty()
                && self.filter.admits_proto(Protocol::Tcp) =>
            {
                let first = |net: &IpNet| net.subnets(net.max_prefix_len()).ok()?.nth(1);
                let api = self.cluster.state.service_cidrs.first().and_then(first);
                targets.extend(
                    api.map(|api| {
                        (SocketAddr::new(api.addr(), API_PORT), Protocol::Tcp, Vec::new())
                    }),
                );
            }
            _ => {}
        }
        if let Some(monitor) = self.monitor {
            // A resolver's TCP and metrics ports take the same path as its UDP one.
            let is_dns = |dst: &SocketAddr| {
                self.cluster.dns_services().any(|dns| dns.cluster_ips.contains(&dst.ip()))
            };
            targets.retain(|(dst, proto, _)| *proto == Protocol::Udp || !is_dns(dst));
            targets.extend(monitor.retry.iter().map(|dst| (*dst, Protocol::Tcp, Vec::new())));
            return Ok(targets.into_iter().unique_by(|(dst, proto, _)| (*dst, *proto)).collect());
        }
        targets.retain(|(_, proto, _)| proto.is_followed_by_default());
        if let Some(to) = to.filter(|_| targets.is_empty()) {
            bail!(
                "{to} has no TCP or UDP port to probe: name one address and its port, such as --to 10.0.0.7:443"
            );
        }
        if !frontends.is_empty() && self.filter.networks().is_none() {
            untested.push(format!(
                "frontends not tested, since only a client outside the node can: {}",
                frontends.join(", ")
            ));
        }
        let of_others = self.services().filter(|it| !self.filter.holds_node_to(it) && to.is_none());
        let of_others = of_others.map(|service| &service.name).join(", ");
        if !of_others.is_empty() {
            untested.push(format!(
                "Services of another proxy, not probed or audited unless named with --to: {of_others}"
            ));
        }
        for (reason, services) in &left_out.into_iter().sorted().chunk_by(|(reason, _)| *reason) {
            untested.push(format!("{reason}: {}", services.map(|(_, service)| service).join(", ")));
        }
        if !udp_ports.is_empty() {
            untested.push(format!(
                "UDP ports not probed unless named with --to: {}",
                udp_ports.into_iter().unique().join(", ")
            ));
        }
        // Several headless Services may have one endpoint.
        Ok(targets.into_iter().unique_by(|(dst, proto, _)| (*dst, *proto)).collect())
    }

    /// Why all or part of a Service is not probed, and the Service in words.
    fn left_out_of(&self, service: &Service) -> Option<(&'static str, String)> {
        let name = &service.name;
        let most = Family::ALL.map(|family| serving(service, family).len()).into_iter().max()?;
        Some(match &service.details.external_name {
            Some(target) => (
                "ExternalName Services, not probed unless named with --to",
                format!("{name} points to {target}"),
            ),
            None if self.filter.proto == Some(Protocol::Sctp) => {
                service.ports.iter().find(|port| port.proto == Protocol::Sctp)?;
                ("SCTP ports, which are audited and never probed", name.to_string())
            }
            None if !service.is_headless() => return None,
            None if most == 0 => (
                "headless Services with no port or no endpoint known to be ready",
                name.to_string(),
            ),
            None if most > HEADLESS_ENDPOINTS => (
                "further endpoints of headless Services, not probed unless named with --to",
                format!("{name} has {most}, of which {HEADLESS_ENDPOINTS} were probed"),
            ),
            None => return None,
        })
    }

    /// The one port that was named at an address, or else those at which Services list it.
    fn ports_at(&self, ip: IpAddr, port: Option<u16>) -> Vec<Frontend> {
        let Some(port) = port else {
            let listed = self.services().flat_map(|service| service.endpoints.iter().flatten());
            let own =
                listed.filter(|it| it.address.ip() == ip && self.filter.admits_proto(it.proto));
            return own.map(|endpoint| (endpoint.address, endpoint.proto, Vec::new())).collect();
        };
        let usual = if port == DNS_PORT { Protocol::Udp } else { Protocol::Tcp };
        vec![(SocketAddr::new(ip, port), self.filter.proto.unwrap_or(usual), Vec::new())]
    }

    fn ports_of(&self, service: &Service) -> Vec<Frontend> {
        let to = self.filter.to.as_ref();
        let ports =
            service.ports.iter().filter(|p| p.proto != Protocol::Sctp).filter(|p| {
                self.filter.admits_proto(p.proto) && to.is_none_or(|to| to.covers_port(p))
            });
        let is_named = self.filter.names_a_server();
        let ips: Vec<IpAddr> = match is_named && self.filter.networks().is_some() {
            true => service.addresses().filter(|ip| self.filter.admits_address(*ip)).collect(),
            false => service.cluster_ips.clone(),
        };
        let mut targets = Vec::new();
        for port in ports {
            let ready = |family| {
                let usable = service.endpoints_of(port, family).filter(|endpoint| {
                    endpoint.state == EndpointState::Ready
                        && (!service.internal_local || endpoint.node.as_deref() == Some(self.node))
                });
                usable.map(|endpoint| endpoint.address).collect_vec()
            };
            targets.extend(
                ips.iter().map(|ip| {
                    (SocketAddr::new(*ip, port.port), port.proto, ready(Family::of(*ip)))
                }),
            );
            // A headless Service is its endpoints.
            for family in Family::ALL.into_iter().filter(|_| service.is_headless()) {
                let mut chosen = serving(service, family);
                chosen.truncate(HEADLESS_ENDPOINTS);
                let is_wanted = |address: &SocketAddr| is_named || chosen.contains(&address.ip());
                let addresses = ready(family).into_iter().filter(is_wanted);
                targets.extend(addresses.map(|address| (address, port.proto, Vec::new())));
            }
        }
        targets
    }
}

/// The addresses of a headless Service's endpoints that should answer. The first of each node come first.
fn serving(service: &Service, family: Family) -> Vec<IpAddr> {
    let serves = |endpoint: &&Endpoint| {
        service.is_headless()
            && endpoint.state == EndpointState::Ready
            && Family::of(endpoint.address.ip()) == family
            && endpoint.details.as_ref().is_none_or(|details| !details.is_optional)
    };
    let all = service.endpoints.iter().flatten().filter(serves);
    let spread = all.clone().unique_by(|endpoint| &endpoint.node).chain(all);
    spread.map(|endpoint| endpoint.address.ip()).unique().collect()
}

fn frontends_of(service: &Service) -> Vec<String> {
    let node_ports =
        service.ports.iter().filter_map(|port| Some(format!("NodePort {}", port.node_port?)));
    let addresses =
        service.external_ips.iter().chain(&service.load_balancer_ips).map(ToString::to_string);
    node_ports.chain(addresses).unique().map(|front| format!("{} {front}", service.name)).collect()
}
