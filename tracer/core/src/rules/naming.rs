//! Turns what a case holds into facts that carry their own names.

use std::net::SocketAddr;

use itertools::Itertools;

use super::{Case, RuleResult, case::Loss};
use crate::{
    datapath::Proxy,
    facts::{
        Diagnosis, DropSite, Endpoints, FlowFacts, NamedAddress, NamedRoute, Note, Place, Subject,
    },
    flows::{Hop, Path},
    model::{host::Route, net::NetnsId},
};

impl Case<'_> {
    pub fn facts(&self) -> FlowFacts {
        FlowFacts {
            node: self.node().into(),
            subject: self.subject(),
            asked: self.flow.asked,
            destination: self.named(self.flow.destination()),
        }
    }

    pub fn subject(&self) -> Subject {
        match self.flow.target.service() {
            Some(service) => Subject::Service(service.name.clone()),
            None => Subject::Address(self.flow.asked.dst),
        }
    }

    pub fn named(&self, address: SocketAddr) -> NamedAddress {
        let service = self.flow.target.service();
        let listed = || service?.endpoint_at(address.ip())?.pod.as_ref();
        let pod = self.world.cluster.pod_with(address.ip()).map(|pod| &pod.name);
        NamedAddress { address, pod: pod.or_else(listed).cloned() }
    }

    pub fn named_route(&self, route: &Route) -> NamedRoute {
        NamedRoute::new(route, &self.world.host)
    }

    pub fn endpoints(&self) -> Endpoints {
        let usable = self.usable_endpoints();
        Endpoints(usable.map(|usable| usable.iter().map(|endpoint| endpoint.address).collect()))
    }

    /// The node, or the pod that has this namespace.
    pub fn place(&self, netns: NetnsId) -> Place {
        if netns == self.node_netns() {
            return Place::Node(self.node().into());
        }
        let Some(network) = self.world.host.pod_in(netns) else { return Place::UnknownPod };
        match network.addresses.iter().find_map(|ip| self.world.cluster.pod_with(*ip)) {
            Some(pod) => Place::Pod(pod.name.clone()),
            None => Place::PodBehind(self.world.host.link_name(network.link)),
        }
    }

    /// What translates Services on this node.
    pub fn proxy(&self) -> RuleResult<Proxy> {
        let ruleset = self.ruleset(self.node_netns())?;
        Ok(Proxy::detect(&self.world.host, ruleset, self.flow.family()))
    }

    pub fn drop_site(&self, loss: Loss<'_>) -> DropSite {
        DropSite {
            direction: loss.path.direction,
            tuple: loss.hop.tuple(),
            place: self.place(loss.netns),
            after: loss.path.hops().next_back().map(|hop| hop.interface().into()),
            drop: loss.drop.clone(),
        }
    }

    /// Adds what bears on any cause: the change just before, the pod's age, what was not seen.
    pub(super) fn annotate(&self, diagnosis: Diagnosis) -> Diagnosis {
        let (flow, world) = (self.flow, self.world);
        let ips = [flow.asked.src.ip(), flow.asked.dst.ip(), flow.destination().ip()];
        let links = flow.paths.iter().flat_map(Path::steps).filter_map(Hop::index).collect_vec();
        let time = self.furthest().map_or(flow.started, Path::started);
        let change = world.changes.just_before(time, &ips, &links).map(|change| Note::Change {
            description: change.text.clone(),
            into_run: world.elapsed(change.time),
        });
        let age = (flow.pod.as_ref())
            .and_then(|pod| Some(Note::PodAge(pod.name.clone(), world.age_of(pod, flow.started)?)));
        let unhooked = flow.unhooked(world).map(Note::Unhooked);
        diagnosis.notes([change, age, unhooked].into_iter().flatten())
    }
}
