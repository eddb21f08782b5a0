//! Turns the audit's confirmed differences into diagnoses, one for each Service and cause.

use std::net::SocketAddr;

use itertools::Itertools;

use super::{
    Audit, Standing,
    compare::{Difference, DifferenceKind, Site},
    intent::Intent,
};
use crate::{
    datapath::Proxy,
    facts::{
        Diagnosis, NamedAddress,
        audit::{Mismatch, RulesDiffer},
        cilium::MisdirectedPod,
    },
    flows::Client,
    model::{
        audit::{ClientGroup, Frontend},
        cause::Cause,
        cilium::PodEntry,
        cluster::FrontendKind,
        filter::{Filter, Source},
        host::Host,
        report::ClientKind,
        service::Name,
    },
    world::World,
};

/// Whether an entry leads to another interface than that of the one pod that has its address.
pub fn is_misdirected(entry: &PodEntry, host: &Host) -> bool {
    host.pods_sharing(entry.address).is_empty()
        && host.pod_with(entry.address).is_some_and(|pod| pod.link != entry.link)
}

impl Difference {
    fn cause(&self) -> Cause {
        match (self.kind, self.frontend.kind) {
            (DifferenceKind::NoFrontend, FrontendKind::ClusterIp) => Cause::VipNotTranslated,
            (DifferenceKind::NoFrontend, _) => Cause::FrontendNotTranslated,
            (DifferenceKind::NoBackend(_), _) => Cause::MissingEndpoint,
            (DifferenceKind::ExtraBackend(_), _) => Cause::StaleEndpoint,
        }
    }

    /// Whether the user has asked about it, and does not ignore it.
    fn is_wanted(&self, site: &Site, world: &World) -> bool {
        let Some(intent) = Intent::of(&self.frontend, &world.cluster) else { return false };
        let passes = |filter: &Filter| {
            intent.passes(filter) && site.clients.iter().any(|group| is_asked_about(group, filter))
        };
        let is_ignored = world.ignores().any(|ignore| {
            ignore.cause == self.cause()
                && ignore
                    .to
                    .as_ref()
                    .is_none_or(|to| to.covers(self.frontend.address, &intent.target()))
        });
        passes(&world.run.filter) && passes(&world.view.filter) && !is_ignored
    }

    /// Whether a flow has worked with this frontend and backend, for one of the clients concerned.
    fn is_disproven(&self, site: &Site, world: &World) -> bool {
        let (Frontend { proto, address, kind, .. }, history) = (&self.frontend, &world.history);
        let is_concerned = |client: Client| {
            !site.spares_others
                || site.clients.iter().any(|group| {
                    let is_on_switch =
                        client.link().is_some_and(|link| group.links.contains(&link));
                    group.kind == client.kind() && (group.links.is_empty() || is_on_switch)
                })
        };
        let has_worked = |address: SocketAddr| {
            let mut clients =
                history.clients.get(&(*proto, address)).into_iter().flat_map(|all| all.iter());
            clients.any(|it| it.successes.last().is_some() && is_concerned(it.traits.client))
                && self
                    .kind
                    .backend()
                    .is_none_or(|to| history.translations.contains(&(*proto, address, to)))
        };
        let node = world.cluster.node(&world.run.node).filter(|_| *kind == FrontendKind::NodePort);
        let own = node.into_iter().flat_map(|node| &node.addresses);
        let own = own.filter(|ip| ip.is_ipv4() == address.is_ipv4());
        own.map(|ip| SocketAddr::new(*ip, address.port())).chain([*address]).any(has_worked)
    }
}

fn is_asked_about(group: &ClientGroup, filter: &Filter) -> bool {
    match filter.from {
        Some(Source::Host) => group.kind == ClientKind::Host,
        Some(Source::External) => group.kind == ClientKind::External,
        Some(Source::Pod(_) | Source::Namespace(_) | Source::Workload(_)) => {
            group.kind == ClientKind::Pod
        }
        Some(Source::Address(_) | Source::Netns(_)) => group.kind != ClientKind::External,
        None => filter.selector.is_none() || group.kind == ClientKind::Pod,
    }
}

impl Audit {
    /// The differences with this standing that are wanted, and that no packet disproves.
    pub(super) fn standing<'a>(
        &'a self,
        wanted: Standing,
        world: &'a World,
    ) -> impl Iterator<Item = (&'a Difference, &'a Site)> {
        let all = self.differences.iter().filter(move |(_, (standing, _))| *standing == wanted);
        all.map(|(difference, (_, site))| (difference, site))
            .filter(|(it, site)| it.is_wanted(site, world) && !it.is_disproven(site, world))
    }

    /// Each fault, with its Service if it has one.
    pub fn faults(&self, world: &World) -> Vec<(Option<Name>, Diagnosis)> {
        let mut faults = Vec::new();
        let confirmed = self.standing(Standing::Confirmed, world);
        for (service, all) in &confirmed.chunk_by(|(it, _)| &it.frontend.service) {
            let all = all.collect_vec();
            // A node that lacks a whole Service has one fault, however many frontends that has.
            let lacks_vip = all.iter().any(|(it, _)| it.cause() == Cause::VipNotTranslated);
            let cause_of = |difference: &Difference| match difference.cause() {
                Cause::FrontendNotTranslated if lacks_vip => Cause::VipNotTranslated,
                cause => cause,
            };
            for cause in all.iter().map(|(it, _)| cause_of(it)).unique() {
                let its = all.iter().filter(|(it, _)| cause_of(it) == cause).copied().collect_vec();
                faults.push((Some(service.clone()), self.diagnose(cause, &its, world)));
            }
        }
        let is_ignored = world.ignores().any(|ignore| ignore.cause == Cause::WrongRoute);
        let misdirected = self.misdirected.iter().filter(|(entry, standing)| {
            **standing == Standing::Confirmed && is_misdirected(entry, &world.host) && !is_ignored
        });
        faults.extend(misdirected.filter_map(|(entry, _)| misdirected_pod(entry, world)));
        faults
    }

    fn diagnose(
        &self,
        cause: Cause,
        differences: &[(&Difference, &Site)],
        world: &World,
    ) -> Diagnosis {
        let mismatch = |(Difference { frontend, kind }, site): &(&Difference, &Site)| Mismatch {
            frontend: frontend.clone(),
            backend: kind.backend().map(|address| named(address, &frontend.service, world)),
            only_for: (site.clients.iter().filter(|_| site.spares_others))
                .map(|group| {
                    (
                        group.kind,
                        group.links.iter().map(|link| world.host.link_name(*link)).collect(),
                    )
                })
                .collect(),
            defects: site.defects.clone(),
        };
        let balancers = differences.iter().take(1).flat_map(|(_, site)| &site.balancers);
        let facts = RulesDiffer {
            node: world.run.node.clone(),
            cause,
            mismatches: differences.iter().map(mismatch).collect(),
            proxies: balancers.map(|kind| Proxy::of(kind, &world.host)).collect(),
            endpoints: differences.first().and_then(|(first, _)| {
                let usable = Intent::of(&first.frontend, &world.cluster)?.usable(&world.run.node);
                let all =
                    usable.iter().map(|e| NamedAddress { address: e.address, pod: e.pod.clone() });
                (!usable.is_empty()).then(|| all.collect())
            }),
            file_age: self.file_age,
        };
        Diagnosis::of(facts).in_rules(cause)
    }
}

fn named(address: SocketAddr, service: &Name, world: &World) -> NamedAddress {
    let listed =
        world.cluster.service(service).and_then(|it| it.endpoint_at(address.ip())?.pod.as_ref());
    let pod = listed.or_else(|| world.cluster.pod_with(address.ip()).map(|pod| &pod.name));
    NamedAddress { address, pod: pod.cloned() }
}

/// None if a flow has reached the pod all the same, or if the user has asked about other Services.
fn misdirected_pod(entry: &PodEntry, world: &World) -> Option<(Option<Name>, Diagnosis)> {
    let filters = [&world.run.filter, &world.view.filter];
    let mut services =
        world.cluster.services().filter(|it| it.endpoint_at(entry.address).is_some());
    let service = services.find(|service| filters.iter().all(|filter| filter.concerns(service)));
    let is_wanted = service.is_some() || filters.iter().all(|filter| filter.to.is_none());
    let facts = MisdirectedPod::new(*entry, None, world)?;
    (is_wanted && !world.history.reached.contains(&entry.address)).then(|| {
        (service.map(|it| it.name.clone()), Diagnosis::of(facts).in_rules(Cause::WrongRoute))
    })
}
