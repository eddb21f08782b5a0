//! What the cluster asks a node to program.
//!
//! Proxies differ in which endpoints they use. So a frontend has a few endpoints that every proxy
//! must have, and more that a proxy may have.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use itertools::Itertools;

use crate::model::{
    audit::Frontend,
    cluster::{Cluster, FrontendKind, Target},
    filter::Filter,
    net::Family,
    service::{Endpoint, EndpointDetails, EndpointState, Service, ServicePort},
};

/// The frontends to look up, those of the API and DNS Services first.
pub fn frontends_to_audit(cluster: &Cluster, filter: &Filter) -> Vec<Frontend> {
    let is_audited =
        |service: &Service| !service.details.is_customised && filter.holds_node_to(service);
    let services = cluster.services().filter(|service| is_audited(service));
    let all = services.sorted_by_key(|service| !service.name.is_vital());
    all.flat_map(|service| frontends_of(service))
        .filter(|frontend| {
            Intent::of(frontend, cluster).is_some_and(|intent| intent.passes(filter))
        })
        .collect()
}

/// A Service is served only in the families in which it has a ClusterIP.
fn frontends_of(service: &Service) -> Vec<Frontend> {
    let mut frontends = Vec::new();
    for (cluster_ip, port) in service.cluster_ips.iter().cartesian_product(&service.ports) {
        let any: IpAddr = match cluster_ip {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let balanced =
            service.load_balancer_ips.iter().filter(|ip| !service.details.proxied_ips.contains(ip));
        let addresses = [(FrontendKind::ClusterIp, *cluster_ip, port.port)]
            .into_iter()
            .chain(port.node_port.map(|number| (FrontendKind::NodePort, any, number)))
            .chain(service.external_ips.iter().map(|ip| (FrontendKind::ExternalIp, *ip, port.port)))
            .chain(balanced.map(|ip| (FrontendKind::LoadBalancer, *ip, port.port)));
        let own_family = addresses.filter(|(_, ip, _)| ip.is_ipv4() == any.is_ipv4());
        frontends.extend(own_family.map(|(kind, ip, number)| Frontend {
            service: service.name.clone(),
            kind,
            proto: port.proto,
            address: SocketAddr::new(ip, number),
        }));
    }
    frontends
}

/// One frontend, with its Service and port as they are now.
pub struct Intent<'a> {
    pub frontend: &'a Frontend,
    pub service: &'a Arc<Service>,
    port: &'a ServicePort,
}

impl<'a> Intent<'a> {
    /// None if the Service or its port has gone.
    pub fn of(frontend: &'a Frontend, cluster: &'a Cluster) -> Option<Self> {
        let service = cluster.service(&frontend.service)?;
        let number = |port: &ServicePort| match frontend.kind {
            FrontendKind::NodePort => port.node_port,
            _ => Some(port.port),
        };
        let mut ports = service.ports.iter().filter(|port| port.proto == frontend.proto);
        let port = ports.find(|port| number(port) == Some(frontend.address.port()))?;
        Some(Self { frontend, service, port })
    }

    pub fn target(&self) -> Target {
        let (service, port) = (self.service.clone(), Some(self.port.clone()));
        Target::Service { service, port, by: self.frontend.kind }
    }

    pub fn passes(&self, filter: &Filter) -> bool {
        filter.admits_proto(self.frontend.proto)
            && filter.to.as_ref().is_none_or(|to| to.covers(self.frontend.address, &self.target()))
    }

    pub fn family(&self) -> Family {
        Family::of(self.frontend.address.ip())
    }

    pub fn listed(&self) -> impl Iterator<Item = &'a Endpoint> + Clone + use<'a> {
        self.service.endpoints_of(self.port, self.family())
    }

    /// The endpoints that a proxy may have.
    pub fn allowed(&self) -> impl Iterator<Item = &'a Endpoint> + use<'a> {
        self.listed().filter(|e| e.state != EndpointState::NotReady || is_optional(e))
    }

    /// The ready endpoints that the traffic policy lets this node use. It must have one of them.
    pub fn usable(&self, node: &str) -> Vec<&'a Endpoint> {
        let is_local = match self.frontend.kind {
            FrontendKind::ClusterIp => self.service.internal_local,
            _ => self.service.external_local,
        };
        let (ready, others): (Vec<_>, Vec<_>) =
            self.listed().partition(|e| e.state == EndpointState::Ready && !is_optional(e));
        // Two slices may list one address in different states, and a proxy then takes either.
        let others = BTreeSet::from_iter(others.iter().map(|endpoint| endpoint.address));
        let is_usable = |endpoint: &&Endpoint| {
            (!is_local || endpoint.node.as_deref() == Some(node))
                && !others.contains(&endpoint.address)
        };
        ready.into_iter().filter(is_usable).unique_by(|endpoint| endpoint.address).collect()
    }

    /// Those of the `usable` endpoints that this node must have, whether or not its proxy follows
    /// hints.
    pub fn required(
        &self,
        usable: &[&'a Endpoint],
        node: &str,
        zone: Option<&str>,
    ) -> Vec<&'a Endpoint> {
        let details = || usable.iter().filter_map(|endpoint| endpoint.details.as_deref());
        let by_node = details().any(|hints| hints.for_nodes.iter().any(|name| name == node));
        let has_hints = details().any(EndpointDetails::has_hints);
        // OpenShift's OVN keeps lookups on the node.
        let prefers_near = self.service.details.prefers_near
            || self.service.name.as_str() == "openshift-dns/dns-default";
        let is_required = |endpoint: &&&Endpoint| match endpoint.details.as_deref() {
            Some(hints) if by_node => hints.for_nodes.iter().any(|name| name == node),
            Some(hints) if has_hints => hints.for_zones.iter().any(|name| Some(&**name) == zone),
            _ => !has_hints && (!prefers_near || endpoint.node.as_deref() == Some(node)),
        };
        usable.iter().filter(is_required).copied().collect()
    }
}

fn is_optional(endpoint: &Endpoint) -> bool {
    endpoint.details.as_ref().is_some_and(|details| details.is_optional)
}
