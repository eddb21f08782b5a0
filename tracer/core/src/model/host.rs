//! The node's links, addresses, routes, rules and pod namespaces.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;

use super::{
    net::{Family, IfIndex, Mac, NetnsId, Time},
    routes::Routes,
};
use crate::datapath::Switch;

pub const MAIN_TABLE: u32 = 254;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HostItem {
    Link(Arc<Link>),
    Address(Address),
    Route(Route),
    Rule(RoutingRule),
    Pod(Arc<PodNetwork>),
}

/// The first change adds all that there is. A changed item is removed and added.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostChange {
    pub time: Time,
    pub removed: Vec<HostItem>,
    pub added: Vec<HostItem>,
}

impl HostChange {
    pub fn is_only_of_routes(&self) -> bool {
        self.removed.iter().chain(&self.added).all(|item| matches!(item, HostItem::Route(_)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub index: IfIndex,
    pub name: String,
    /// The driver's kind, such as `veth`. None for hardware.
    pub kind: Option<String>,
    pub role: Role,
    pub up: bool,
    pub carrier: bool,
    pub mtu: u32,
    /// None for a device without an Ethernet header.
    pub mac: Option<Mac>,
    pub master: Option<IfIndex>,
    /// Set for a bridge port only.
    pub hairpin: Option<bool>,
}

impl Link {
    /// Whether it is a software switch's own interface, such as one of its bridges.
    pub fn is_switch_internal(&self) -> bool {
        Switch::owning(self).is_some()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// Leads to a pod.
    Pod,
    /// Leads off the node.
    Outward,
    /// Wraps packets and sends them off the node by another interface.
    Tunnel,
    /// A bridge, loopback, or anything else that stays on the node.
    #[default]
    Internal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub net: IpNet,
    pub link: IfIndex,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    pub table: u32,
    pub to: IpNet,
    pub kind: RouteKind,
    pub link: Option<IfIndex>,
    pub via: Option<IpAddr>,
    pub metric: u32,
}

impl Route {
    pub fn is_default(&self) -> bool {
        self.to.prefix_len() == 0 && self.kind == RouteKind::Unicast
    }

    pub fn family(&self) -> Family {
        Family::of(self.to.addr())
    }

    /// As `ip route` would print it, with its table. `link` is the name of its interface.
    pub fn describe(&self, link: Option<&str>) -> String {
        let mut words = Vec::new();
        words.extend((self.kind != RouteKind::Unicast).then(|| self.kind.to_string()));
        words.push(if self.to.prefix_len() == 0 { "default".into() } else { self.to.to_string() });
        words.extend(self.via.map(|via| format!("via {via}")));
        words.extend(link.filter(|_| !self.kind.rejects()).map(|link| format!("dev {link}")));
        words.push(format!("table {}", table_name(self.table)));
        words.join(" ")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum RouteKind {
    Unicast,
    Local,
    Blackhole,
    Unreachable,
    Prohibit,
    Other,
}

impl RouteKind {
    pub fn rejects(self) -> bool {
        matches!(self, Self::Blackhole | Self::Unreachable | Self::Prohibit)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RoutingRule {
    pub family: Family,
    pub priority: u32,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    /// None if the rule rejects or skips.
    pub table: Option<u32>,
    pub rejects: bool,
    /// As `ip rule` would print it.
    pub text: String,
    /// The mark and the mask that it matches.
    pub mark: Option<(u32, u32)>,
}

impl RoutingRule {
    /// Whether it applies only to some source addresses.
    pub fn is_by_source(&self) -> bool {
        self.from.is_some_and(|net| net.prefix_len() > 0)
    }

    /// Whether it applies only to some marks, and `mark` is one of them.
    pub fn is_for_mark(&self, mark: u32) -> bool {
        self.mark.is_some_and(|(value, mask)| (value ^ mark) & mask == 0)
    }

    /// Whether it has no condition on the mark, or one that `mark` meets.
    pub fn allows_mark(&self, mark: u32) -> bool {
        self.mark.is_none() || self.is_for_mark(mark)
    }

    /// Whether its addresses allow this packet. It may have other conditions.
    pub fn may_match(&self, src: IpAddr, dst: IpAddr) -> bool {
        self.family == Family::of(dst)
            && self.from.is_none_or(|net| net.contains(&src))
            && self.to.is_none_or(|net| net.contains(&dst))
    }
}

/// The namespace behind a pod's interface.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodNetwork {
    pub link: IfIndex,
    pub netns: NetnsId,
    pub addresses: Vec<IpAddr>,
    pub mac: Option<Mac>,
    pub mtu: u32,
    /// It holds a tap device, so its workload runs in a guest with a network stack of its own.
    pub has_guest: bool,
    /// The namespace's file, as a path on the node.
    pub path: Option<String>,
}

impl PodNetwork {
    /// The address that it has in a family on its end of [`Self::link`].
    pub fn address(&self, family: Family) -> Option<IpAddr> {
        self.addresses.iter().copied().find(|ip| Family::of(*ip) == family)
    }

    /// Whether it has further addresses in a family, as a pod with a second network does.
    pub fn is_multihomed(&self, family: Family) -> bool {
        self.addresses.iter().filter(|ip| Family::of(**ip) == family).count() > 1
    }
}

/// What the CNI configuration folders hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum CniConfig {
    /// Missing or unreadable, which is not the same as empty.
    #[default]
    Unknown,
    Empty {
        folder: String,
    },
    Found {
        file: String,
        /// The `type` of each plugin, delegates included.
        plugins: Vec<String>,
        bridge: Option<String>,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Host {
    pub links: BTreeMap<IfIndex, Arc<Link>>,
    pub addresses: BTreeSet<Address>,
    pub routes: Routes,
    pub rules: BTreeSet<RoutingRule>,
    pub pods: BTreeMap<IfIndex, Arc<PodNetwork>>,
    pod_by_address: BTreeMap<IpAddr, Arc<PodNetwork>>,
    pod_by_netns: BTreeMap<NetnsId, Arc<PodNetwork>>,
    /// The addresses that several running pods have.
    duplicates: BTreeMap<IpAddr, Vec<Arc<PodNetwork>>>,
}

impl Host {
    pub fn apply(&mut self, change: &HostChange) {
        for item in &change.removed {
            match item {
                HostItem::Link(link) => drop(self.links.remove(&link.index)),
                HostItem::Address(address) => drop(self.addresses.remove(address)),
                HostItem::Route(route) => drop(self.routes.set(route, false)),
                HostItem::Rule(rule) => drop(self.rules.remove(rule)),
                HostItem::Pod(pod) => drop(self.pods.remove(&pod.link)),
            }
        }
        for item in change.added.iter().cloned() {
            match item {
                HostItem::Link(link) => drop(self.links.insert(link.index, link)),
                HostItem::Address(address) => drop(self.addresses.insert(address)),
                HostItem::Route(route) => drop(self.routes.set(&route, true)),
                HostItem::Rule(rule) => drop(self.rules.insert(rule)),
                HostItem::Pod(pod) => drop(self.pods.insert(pod.link, pod)),
            }
        }
        if !change.is_only_of_routes() {
            self.index_pods();
        }
    }

    /// A copy of all but its routes.
    pub fn without_routes(&mut self) -> Self {
        let routes = std::mem::take(&mut self.routes);
        let copy = self.clone();
        self.routes = routes;
        copy
    }

    fn index_pods(&mut self) {
        let pods = || self.pods.values();
        self.pod_by_netns = pods().map(|pod| (pod.netns, pod.clone())).collect();
        self.pod_by_address =
            pods().flat_map(|pod| pod.addresses.iter().map(|ip| (*ip, pod.clone()))).collect();
        let running = pods().filter(|pod| self.links.get(&pod.link).is_some_and(|l| l.carrier));
        self.duplicates.clear();
        for pod in running {
            for ip in Family::ALL.into_iter().filter_map(|family| pod.address(family)) {
                let holders = self.duplicates.entry(ip).or_default();
                if holders.iter().all(|holder| holder.netns != pod.netns) {
                    holders.push(pod.clone());
                }
            }
        }
        self.duplicates.retain(|_, holders| holders.len() > 1);
    }

    /// The running pods that have this address, if there are several.
    pub fn pods_sharing(&self, ip: IpAddr) -> &[Arc<PodNetwork>] {
        self.duplicates.get(&ip).map_or(&[], Vec::as_slice)
    }

    /// Whether `ip` is a group's address, or the broadcast address of one of the node's subnets.
    pub fn is_group(&self, ip: IpAddr) -> bool {
        let is_broadcast = |net: IpNet| net.prefix_len() < 31 && net.broadcast() == ip;
        ip.is_multicast()
            || ip == std::net::Ipv4Addr::BROADCAST
            || (ip.is_ipv4() && self.addresses.iter().any(|address| is_broadcast(address.net)))
    }

    pub fn link_named(&self, name: &str) -> Option<&Arc<Link>> {
        self.links.values().find(|link| link.name == name)
    }

    pub fn link_name(&self, index: IfIndex) -> String {
        self.links.get(&index).map_or_else(|| format!("if{}", index.0), |link| link.name.clone())
    }

    /// The software switch that `link` is a port of. Its master is then one of the switch's own.
    pub fn switch_of_port(&self, link: &Link) -> Option<&'static Switch> {
        Switch::owning(self.links.get(&link.master?)?)
    }

    /// The interface that has the addresses and routes for what `link` receives: its bridge, or itself.
    pub fn routing_link(&self, link: &Link) -> IfIndex {
        // The kernel does not know which of a switch's bridges a port is on. An uplink's bridge takes
        // over its MAC, or at least the default route.
        let bridges = || self.links.values().filter(|bridge| bridge.is_switch_internal());
        let by_mac = || bridges().find(|bridge| bridge.mac == link.mac);
        let has_default = |bridge: &&Arc<Link>| {
            self.routes.defaults().any(|route| route.link == Some(bridge.index))
        };
        let is_uplink = link.role == Role::Outward && self.switch_of_port(link).is_some();
        let bridge = is_uplink.then(|| by_mac().or_else(|| bridges().find(has_default))).flatten();
        bridge.map(|bridge| bridge.index).or(link.master).unwrap_or(link.index)
    }

    pub fn owns(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.addresses.iter().any(|address| address.net.addr() == ip)
    }

    pub fn pod_with(&self, ip: IpAddr) -> Option<&Arc<PodNetwork>> {
        self.pod_by_address.get(&ip)
    }

    pub fn pod_in(&self, netns: NetnsId) -> Option<&Arc<PodNetwork>> {
        self.pod_by_netns.get(&netns)
    }

    pub fn pod_links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.links.values().filter(|link| link.role == Role::Pod)
    }

    /// Whether every pod interface's namespace was found, so that a missing pod is really missing.
    pub fn knows_every_pod(&self) -> bool {
        self.pod_links().all(|link| self.pods.contains_key(&link.index))
    }

    /// Whether a policy rule for this source may choose the route.
    pub fn routes_by_source(&self, src: IpAddr, dst: IpAddr) -> bool {
        self.rules.iter().any(|rule| rule.is_by_source() && rule.may_match(src, dst))
    }
}

pub fn table_name(table: u32) -> String {
    match table {
        253 => "default".into(),
        MAIN_TABLE => "main".into(),
        255 => "local".into(),
        _ => table.to_string(),
    }
}
