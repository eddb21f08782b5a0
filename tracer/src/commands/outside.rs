//! Gives a run the addresses of an outside host name, as its client would find them.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use itertools::Itertools;
use tracer_core::{
    datapath::is_cnis_own_pod,
    model::{filter::Caller, net::NetnsId, observation::Observation, report::ClientKind},
};

use super::destination::{OutsideName, at_addresses};
use crate::{
    host::{cgroups, lookup::Resolver},
    run::Node,
};

impl OutsideName {
    /// Such as "db.example.com, which the ExternalName Service shop/db points to,".
    pub fn described(&self) -> String {
        match &self.service {
            Some(service) => {
                format!("{}, which the ExternalName Service {service} points to,", self.name)
            }
            None => self.name.clone(),
        }
    }

    /// Looks it up, and makes its addresses the run's destination.
    pub fn aim(&self, node: &mut Node) -> Result<()> {
        let (client, found) = look_up(&self.name, node);
        let name = self.described();
        let addresses = found.map_err(|error| {
            let no_service = if self.service.is_some() { "" } else { "is no Service's name, and " };
            anyhow!(
                "{name} {no_service}cannot be looked up as {client} would: {error:#}{}",
                self.suggestion
            )
        })?;
        node.instructions.push(Observation::Blind(format!(
            "any other address of {name} than {}: it was looked up once, as {client} would",
            addresses.iter().join(", ")
        )));
        node.follower.run.filter.to = Some(at_addresses(addresses, self.port));
        Ok(())
    }
}

/// Returns the client that was imitated, in words, and what it found.
fn look_up(name: &str, node: &Node) -> (String, Result<Vec<IpAddr>>) {
    let (cluster, host, namespaces) = (&node.first_cluster, node.host(), &node.answerer.namespaces);
    // A socket load balancer there may be what translates the DNS Service.
    node.config.cgroup().into_iter().for_each(|top| _ = cgroups::join(top));
    let is_up = |link| host.links.get(link).is_some_and(|it| it.carrier && !is_cnis_own_pod(it));
    let clients = host.pods.values().filter(|it| is_up(&it.link)).filter_map(|network| {
        let pod = network.addresses.iter().find_map(|ip| cluster.pod_with(*ip)).map(|pod| &**pod);
        let (netns, addresses) = (Some(network.netns), &network.addresses[..]);
        let caller = Caller { kind: ClientKind::Pod, netns, addresses, pod };
        node.run().filter.admits_caller(caller).then_some((network, pod))
    });
    // A resolver's own pod does not use the cluster's DNS.
    let chosen =
        clients.min_by_key(|(_, pod)| pod.is_none_or(|it| it.name.namespace() == "kube-system"));
    let of_node = || Resolver::of_root(&node.config.host_root);
    let from =
        |resolver: Result<Resolver>, netns: NetnsId| resolver?.look_up(name, namespaces, netns);
    let Some((network, pod)) = chosen else {
        return ("the host".into(), from(of_node(), namespaces.node));
    };
    let by_default = || {
        let servers = cluster.dns_services().next()?.cluster_ips.clone();
        let namespace = pod.map_or("default", |pod| pod.name.namespace());
        Some(Resolver::of_cluster(servers, namespace, &node.config.cluster_domain))
    };
    let own = Resolver::of_containers(namespaces.roots_in(network.netns), &node.config.host_root);
    let client = pod.map_or_else(
        || format!("the pod behind {}", host.link_name(network.link)),
        |pod| format!("pod {}", pod.name),
    );
    (client, from(own.or_else(by_default).map_or_else(of_node, Ok), network.netns))
}
