//! Turns what a case holds into facts that carry their own names.

use std::{net::SocketAddr, time::Duration};

use itertools::Itertools;

use super::{Case, RuleResult, case::Loss, filtering::programs_at};
use crate::{
    datapath::{NodeView, Proxy},
    facts::{
        Command, Diagnosis, DropSite, Endpoints, FlowFacts, NamedAddress, NamedRoute, Note, Place,
        Subject,
    },
    flows::{Hop, Path},
    model::{cluster::FrontendKind, host::Route, net::NetnsId, query::ProgramHook},
};

/// The age up to which a pod's network or its policies may still be being set up.
const NEW_POD: Duration = Duration::from_secs(60);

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
        self.world.host.pod_in(netns).map_or(Place::UnknownPod, |pod| self.world.place_of(pod))
    }

    /// What translates Services on this node, for this flow.
    pub fn proxy(&self) -> RuleResult<Proxy> {
        let ruleset = self.ruleset(self.node_netns())?;
        let node = self.node_view().with_rules(ruleset, self.flow.family());
        let hook = node.has_bpf_cni().then_some(ProgramHook::CgroupConnect);
        Ok(Proxy::detect(node.with_connect_programs(programs_at(self, hook)?.map(Vec::as_slice))))
    }

    /// The command that shows the datapath's connections, if it tracks them apart from conntrack.
    pub fn own_connections(&self) -> RuleResult<Option<Command>> {
        let proxy = self.node_view().has_bpf_cni().then(|| self.proxy()).transpose()?;
        Ok(proxy.and_then(|proxy| proxy.connections).map(|command| command(self.node())))
    }

    pub fn node_view(&self) -> NodeView<'_> {
        let to_cluster_ip = self.flow.target.frontend_kind() == Some(FrontendKind::ClusterIp);
        NodeView::new(&self.world.host, self.flow.client.link().is_some() && to_cluster_ip)
    }

    pub fn drop_site(&self, loss: Loss<'_>) -> DropSite {
        DropSite {
            direction: loss.path.direction,
            kind: loss.path.kind(),
            is_later_fragment: loss.hop.is_later_fragment(),
            tuple: loss.hop.tuple(),
            place: self.place(loss.netns),
            after: loss.path.hops().next_back().map(|hop| hop.interface().into()),
            drop: loss.drop.clone(),
        }
    }

    /// Adds what bears on any cause: the change just before, a new pod's age, what was not seen.
    pub(super) fn annotate(&self, diagnosis: Diagnosis) -> Diagnosis {
        let (flow, world) = (self.flow, self.world);
        let ips = [flow.asked.src.ip(), flow.asked.dst.ip(), flow.destination().ip()];
        let links = flow.paths.iter().flat_map(Path::steps).filter_map(Hop::index).collect_vec();
        let time = self.furthest().map_or(flow.started, Path::started);
        let change = world.changes.just_before(time, &ips, &links).map(|change| Note::Change {
            description: change.text.clone(),
            into_run: world.elapsed(change.time),
        });
        let age = flow.pod.as_ref().and_then(|pod| {
            let age = world.age_of(pod, flow.started).filter(|age| *age < NEW_POD)?;
            Some(Note::PodAge(pod.name.clone(), age))
        });
        let unhooked = flow.unhooked(world).map(Note::Unhooked);
        let mark = self.loss().filter(|loss| loss.netns == self.node_netns()).and_then(|loss| {
            let (mark, tuple) = (loss.hop.seen.mark, loss.hop.tuple());
            let mut rules = world.host.rules.iter().filter(|rule| rule.is_for_mark(mark));
            let rule =
                rules.find(|rule| mark != 0 && rule.may_match(tuple.src.ip(), tuple.dst.ip()));
            Some(Note::Mark(mark, rule?.clone()))
        });
        let shown = self.loss().map(|loss| (loss.path.direction, loss.path.kind()));
        let is_other = |path: &&Path| {
            path.started() >= flow.failing_since()
                && shown
                    .is_none_or(|(way, kind)| way != path.direction || !kind.is_like(path.kind()))
        };
        let other_drop = flow.paths.iter().rev().filter(is_other).find_map(Loss::of);
        let other_drop = other_drop.map(|loss| Note::AlsoDropped(self.drop_site(loss)));
        diagnosis.notes([other_drop, mark, change, age, unhooked].into_iter().flatten())
    }
}
