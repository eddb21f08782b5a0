//! Compares one reading with what the cluster asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use itertools::Itertools;

use super::intent::Intent;
use crate::{
    datapath::Proxy,
    facts::some_of,
    model::{
        audit::{Balancer, BalancerKind, ClientGroup, Entry, Frontend, Reading, View},
        cluster::FrontendKind,
        net::{Family, IfIndex, Protocol},
        report::{AuditReport, ClientKind},
        service::{Endpoint, Name},
    },
    world::World,
};

/// One way in which a frontend differs from what the cluster asks for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Difference {
    pub frontend: Frontend,
    pub kind: DifferenceKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DifferenceKind {
    NoFrontend,
    NoBackend(SocketAddr),
    ExtraBackend(SocketAddr),
}

impl DifferenceKind {
    pub fn backend(self) -> Option<SocketAddr> {
        match self {
            Self::NoFrontend => None,
            Self::NoBackend(address) | Self::ExtraBackend(address) => Some(address),
        }
    }
}

/// Where a difference was found.
#[derive(Clone, Debug, Default)]
pub struct Site {
    pub balancers: BTreeSet<BalancerKind>,
    pub clients: BTreeSet<ClientGroup>,
    /// Whether other clients of the frontend do not have this difference.
    pub spares_others: bool,
    pub defects: Vec<String>,
}

#[derive(Default)]
pub struct Comparison {
    pub differences: BTreeMap<Difference, Site>,
    pub report: AuditReport,
    /// What could not be compared, as sentences.
    pub gaps: BTreeSet<String>,
    /// Whether a gap leaves out the rules that the node's own clients use.
    pub lacks_cluster_ips: bool,
}

/// One balancer's rules for one group of clients.
#[derive(Clone, Copy)]
struct Layer<'a> {
    balancer: &'a Balancer,
    view: &'a View,
    /// Whether it is a Service proxy in this family. Any other balancer can have a frontend, but
    /// cannot be said to lack one.
    is_proxy: bool,
}

/// The layers that one group of clients meets, in one family, in the order that it meets them.
struct Stack<'a> {
    clients: ClientGroup,
    family: Family,
    layers: Vec<Layer<'a>>,
}

pub fn compare(reading: &Reading, world: &World, knows_endpoints: bool) -> Comparison {
    let comparer = Comparer::new(reading, world, knows_endpoints);
    let stacks = Family::ALL.into_iter().flat_map(|family| comparer.stacks(family)).collect_vec();
    let (mut result, mut unread) = (Comparison::default(), BTreeSet::new());
    for (frontend, at) in reading.frontends.iter().zip(0..) {
        let Some(intent) = comparer.intent(frontend) else { continue };
        let (usable, required) = comparer.endpoints(&intent);
        let is_internal = frontend.kind == FrontendKind::ClusterIp;
        let met = stacks.iter().filter(|stack| {
            stack.family == intent.family()
                && is_internal != (stack.clients.kind == ClientKind::External)
        });
        let (mut found, mut audited) = (BTreeMap::<DifferenceKind, Site>::new(), 0);
        for stack in met {
            let deciding = match stack.deciding(at, &intent) {
                Ok(layers) => layers,
                Err(Undecided::Unreadable) => {
                    unread.insert(&frontend.service);
                    continue;
                }
                Err(Undecided::NoProxy) => continue,
            };
            audited += 1;
            let entries =
                deciding.iter().filter_map(|layer| layer.view.entries.get(&at)).collect_vec();
            for kind in comparer.differences(&intent, &entries, &usable, &required) {
                let site = found.entry(kind).or_default();
                site.balancers.extend(deciding.iter().map(|layer| layer.balancer.kind.clone()));
                site.clients.insert(stack.clients.clone());
                site.defects = entries.iter().flat_map(|entry| entry.defects()).cloned().collect();
            }
        }
        result.report.frontends += u64::from(audited > 0);
        result.report.endpoints += u64::from(audited > 0) * required.len() as u64;
        result.differences.extend(found.into_iter().map(|(kind, site)| {
            let spares_others = site.clients.len() < audited;
            (Difference { frontend: frontend.clone(), kind }, Site { spares_others, ..site })
        }));
    }
    let proxies = stacks.iter().flat_map(|stack| &stack.layers).filter(|layer| layer.is_proxy);
    result.report.read = proxies.map(|layer| comparer.name(layer.balancer)).unique().collect();
    let bare = comparer.bare_stacks(&stacks);
    result.gaps = comparer.gaps(&bare);
    result.lacks_cluster_ips = !unread.is_empty()
        || reading.balancers.iter().any(|balancer| balancer.failure.is_some())
        || bare.iter().any(|(_, kind)| *kind == ClientKind::Pod);
    if !unread.is_empty() {
        let names = some_of(unread);
        result.gaps.insert(format!("not audited, since their backends cannot be read: {names}"));
    }
    result
}

/// Why nothing can be said of a frontend.
enum Undecided {
    NoProxy,
    Unreadable,
}

impl<'a> Stack<'a> {
    /// The layers that decide what becomes of a frontend: those that have it, or else all that
    /// should. The order of netfilter's tables and IPVS is not known, so they decide together.
    fn deciding(&self, at: u32, intent: &Intent<'_>) -> Result<Vec<Layer<'a>>, Undecided> {
        for (_, group) in &self.layers.iter().chunk_by(|layer| layer.balancer.kind.comes_first()) {
            let group = group.copied().collect_vec();
            // OVN-Kubernetes has rules that only turn a NodePort into its ClusterIP, beside its own.
            let is_detour = |entry: &Entry| matches!(entry.backends(), [to] if intent.service.cluster_ips.contains(&to.ip()));
            let has_it = |layer: &Layer<'_>| {
                layer.view.entries.get(&at).is_some_and(|entry| layer.is_proxy || !is_detour(entry))
            };
            let having = group.iter().copied().filter(has_it).collect_vec();
            if having.iter().any(|layer| layer.view.entries[&at] == Entry::Unknown) {
                return Err(Undecided::Unreadable);
            } else if having.iter().any(|layer| layer.is_proxy) {
                return Ok(having);
            } else if !having.is_empty() {
                return Err(Undecided::Unreadable);
            } else if group.iter().any(|layer| layer.balancer.failure.is_some()) {
                return Err(Undecided::NoProxy);
            }
        }
        let proxies = self.layers.iter().copied().filter(|layer| layer.is_proxy).collect_vec();
        if proxies.is_empty() { Err(Undecided::NoProxy) } else { Ok(proxies) }
    }
}

struct Comparer<'a> {
    reading: &'a Reading,
    world: &'a World,
    knows_endpoints: bool,
    zone: Option<&'a str>,
    /// The node's addresses, each with its interface.
    own: BTreeMap<IpAddr, IfIndex>,
    /// The addresses and ports that several Services claim. Only one of them can have it.
    contested: BTreeSet<(Protocol, SocketAddr)>,
}

impl<'a> Comparer<'a> {
    fn new(reading: &'a Reading, world: &'a World, knows_endpoints: bool) -> Self {
        let zone = world.cluster.node(&world.run.node).and_then(|node| node.zone.as_deref());
        let own = world.host.addresses.iter().map(|own| (own.net.addr(), own.link)).collect();
        let external = reading.frontends.iter().filter(|frontend| frontend.kind.is_external());
        let claims = external.map(|it| (it.proto, it.address, &it.service)).unique();
        let contested = claims.map(|(proto, address, _)| (proto, address)).duplicates().collect();
        Self { reading, world, knows_endpoints, zone, own, contested }
    }

    fn name(&self, balancer: &Balancer) -> String {
        Proxy::of(&balancer.kind, &self.world.host).name
    }

    /// None if the frontend is not to be judged.
    fn intent(&self, frontend: &'a Frontend) -> Option<Intent<'a>> {
        let is_vital = frontend.service.is_vital() && frontend.kind == FrontendKind::ClusterIp;
        let is_contested = self.contested.contains(&(frontend.proto, frontend.address));
        Intent::of(frontend, &self.world.cluster).filter(|intent| {
            (self.knows_endpoints || is_vital) && !is_contested && !self.is_cached(intent)
        })
    }

    /// Whether a DNS cache on the node has taken the frontend's address. IPVS takes every Service's.
    fn is_cached(&self, intent: &Intent<'_>) -> bool {
        let holds_api = |link: &IfIndex| {
            let api = self.world.cluster.service(&Name::api_service());
            api.is_some_and(|api| api.cluster_ips.iter().any(|ip| self.own.get(ip) == Some(link)))
        };
        intent.service.name.is_dns_service()
            && self.own.get(&intent.frontend.address.ip()).is_some_and(|link| !holds_api(link))
    }

    /// The endpoints of which the node must have one, and those of which it must have all.
    fn endpoints(&self, intent: &Intent<'a>) -> (Vec<&'a Endpoint>, Vec<&'a Endpoint>) {
        let node = &self.world.run.node;
        let usable = if self.knows_endpoints { intent.usable(node) } else { Vec::new() };
        let required = intent.required(&usable, node, self.zone);
        (usable, required)
    }

    fn stacks(&self, family: Family) -> Vec<Stack<'a>> {
        let balancers = self.reading.balancers.iter().sorted_by_key(|it| !it.kind.comes_first());
        let layers = balancers.flat_map(|balancer| {
            let is_proxy = self.is_proxy(balancer, family);
            balancer.views.iter().map(move |view| Layer { balancer, view, is_proxy })
        });
        let layers = layers.collect_vec();
        let mut groups = BTreeSet::from_iter(layers.iter().map(|layer| layer.view.clients.clone()));
        let has_switches = groups.iter().any(|group| !group.links.is_empty());
        groups.extend([ClientKind::Pod, ClientKind::Host, ClientKind::External].map(Into::into));
        groups.retain(|group| !(has_switches && *group == ClientKind::Pod.into()));
        let stack = |clients: ClientGroup| {
            let covers = |layer: &Layer<'_>| {
                layer.view.clients == clients || layer.view.clients == clients.kind.into()
            };
            Stack { layers: layers.iter().copied().filter(covers).collect(), clients, family }
        };
        groups.into_iter().map(stack).collect()
    }

    /// Whether a balancer translates some ClusterIP in this family to one of its endpoints.
    fn is_proxy(&self, balancer: &Balancer, family: Family) -> bool {
        let is_right = |(at, entry): (&u32, &Entry)| {
            let frontend = self.reading.frontends.get(*at as usize);
            let frontend = frontend.filter(|frontend| frontend.kind == FrontendKind::ClusterIp);
            let intent = frontend.and_then(|frontend| Intent::of(frontend, &self.world.cluster));
            intent.filter(|intent| intent.family() == family).is_some_and(|intent| {
                let is_listed =
                    |backend: &SocketAddr| intent.listed().any(|e| e.address == *backend);
                entry
                    .backends()
                    .iter()
                    .any(|to| intent.service.endpoints.is_none() || is_listed(to))
            })
        };
        balancer.views.iter().flat_map(|view| &view.entries).any(is_right)
    }

    /// An address, with all of the node's own made the same. OVN reaches a backend on the host's
    /// network by an address that it gives the node.
    fn place(&self, address: SocketAddr) -> (Option<IpAddr>, u16) {
        (Some(address.ip()).filter(|ip| !self.own.contains_key(ip)), address.port())
    }

    fn differences(
        &self,
        intent: &Intent<'_>,
        entries: &[&Entry],
        usable: &[&Endpoint],
        required: &[&Endpoint],
    ) -> Vec<DifferenceKind> {
        if entries.iter().all(|entry| matches!(entry, Entry::Bypassed(_))) {
            // A proxy need not have a frontend that has no endpoint to go to.
            let is_needed = !self.knows_endpoints || !usable.is_empty();
            return Vec::from_iter(is_needed.then_some(DifferenceKind::NoFrontend));
        }
        let backends = || entries.iter().flat_map(|entry| entry.backends()).copied();
        let is_local_cache = intent.service.name.is_dns_service()
            && backends().next().is_some()
            && backends().all(|to| {
                self.world.is_local(to.ip()) && intent.service.endpoint_at(to.ip()).is_none()
            });
        if !self.knows_endpoints || is_local_cache {
            return Vec::new();
        }
        let present = BTreeSet::from_iter(backends().map(|to| self.place(to)));
        let is_present = |endpoint: &&&Endpoint| present.contains(&self.place(endpoint.address));
        let has_any = usable.iter().any(|endpoint| is_present(&endpoint));
        let wanted = if has_any || !required.is_empty() { required } else { usable };
        let missing = wanted.iter().filter(|endpoint| !is_present(endpoint));
        let allowed = BTreeSet::from_iter(intent.allowed().map(|e| self.place(e.address)));
        let extra = backends().filter(|to| {
            !allowed.contains(&self.place(*to))
                && entries.iter().all(|entry| entry.backends().contains(to))
        });
        (missing.map(|endpoint| DifferenceKind::NoBackend(endpoint.address)))
            .chain(extra.map(DifferenceKind::ExtraBackend))
            .collect()
    }

    /// The families and kinds of client that have Services, and for which no proxy's rules were found.
    fn bare_stacks(&self, stacks: &[Stack<'_>]) -> Vec<(Family, ClientKind)> {
        let has_work = |stack: &Stack<'_>| {
            let is_external = stack.clients.kind == ClientKind::External;
            self.own.keys().any(|ip| Family::of(*ip) == stack.family && !ip.is_loopback())
                && self.reading.frontends.iter().any(|frontend| {
                    Family::of(frontend.address.ip()) == stack.family
                        && frontend.kind.is_external() == is_external
                })
        };
        let is_bare = |stack: &&Stack<'_>| {
            stack.layers.iter().all(|layer| !layer.is_proxy && layer.balancer.failure.is_none())
        };
        let bare = stacks.iter().filter(is_bare).filter(|stack| has_work(stack));
        bare.map(|stack| (stack.family, stack.clients.kind)).collect()
    }

    fn gaps(&self, bare: &[(Family, ClientKind)]) -> BTreeSet<String> {
        let failed = self.reading.balancers.iter().filter_map(|balancer| {
            Some(format!(
                "not audited: {}, since {}",
                self.name(balancer),
                balancer.failure.as_ref()?
            ))
        });
        let bare = bare.iter().copied().into_group_map().into_iter().map(|(family, kinds)| {
            let kinds = kinds.iter().dedup().join(", ");
            format!("not audited: {family} Services for {kinds} clients, since no rules for them were found")
        });
        failed.chain(bare).collect()
    }
}
