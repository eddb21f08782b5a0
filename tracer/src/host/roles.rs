//! Tells a pod's interface from an uplink by what it is connected to, never by its name.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use itertools::Itertools;
use tracer_core::model::{
    cluster::Cluster,
    host::{Address, Host, Link, PodNetwork, Role, Route},
    net::IfIndex,
};

use super::{links::RawLink, peers::Peer};

pub struct NodeNetwork<'a> {
    links: &'a [RawLink],
    /// The links that are stacked on each, as a VLAN is.
    stacked: HashMap<IfIndex, Vec<IfIndex>>,
    addresses: HashMap<IfIndex, Vec<&'a Address>>,
    /// The links that have a route that [`leads_far`].
    far_links: BTreeSet<IfIndex>,
    /// The node's routes as they are now, and its links as they were last read.
    before: &'a Host,
    cluster: &'a Cluster,
    node: &'a str,
}

fn is_host(net: &ipnet::IpNet) -> bool {
    net.prefix_len() == net.max_prefix_len()
}

/// Whether a route leads further than one to a pod would.
pub fn leads_far(route: &Route) -> bool {
    route.is_default() || (route.via.is_some() && !is_host(&route.to))
}

impl<'a> NodeNetwork<'a> {
    pub fn new(
        links: &'a [RawLink],
        addresses: &'a [Address],
        far_links: BTreeSet<IfIndex>,
        before: &'a Host,
        (cluster, node): (&'a Cluster, &'a str),
    ) -> Self {
        let stacked =
            links.iter().filter_map(|it| Some((it.parent?, it.link.index))).into_group_map();
        let addresses = addresses.iter().into_group_map_by(|address| address.link);
        Self { links, stacked, addresses, far_links, before, cluster, node }
    }

    pub fn role(&self, raw: &RawLink, peer: Option<&Peer>) -> Role {
        match raw.link.kind.as_deref() {
            Some("veth" | "netkit") if raw.peer.is_none() => Role::Internal,
            Some("veth" | "netkit") if self.leads_out(raw, peer) => Role::Outward,
            Some("veth" | "netkit") => Role::Pod,
            Some(
                "vxlan" | "geneve" | "ipip" | "ip6tnl" | "sit" | "gre" | "gretap" | "ip6gre"
                | "ip6gretap" | "wireguard" | "tun" | "vti" | "xfrm",
            ) => Role::Tunnel,
            Some("loopback" | "bridge" | "dummy" | "vrf" | "ifb") => Role::Internal,
            _ if raw.link.is_switch_internal() => Role::Internal,
            _ => Role::Outward,
        }
    }

    fn leads_out(&self, raw: &RawLink, peer: Option<&Peer>) -> bool {
        let link = &raw.link;
        // The addresses and routes of a VLAN on it count as its own.
        let carried = || self.stacked.get(&link.index).into_iter().flatten().chain([&link.index]);
        let own = || carried().filter_map(|link| self.addresses.get(link)).flatten();
        let node = self.cluster.node(self.node);
        let in_pod_range = |ip: IpAddr| {
            node.is_some_and(|node| node.pod_cidrs.iter().any(|net| net.contains(&ip)))
        };
        if carried().any(|link| self.far_links.contains(link))
            || own().any(|address| {
                node.is_some_and(|node| node.addresses.contains(&address.net.addr()))
            })
        {
            return true;
        }
        // An uplink that loses its routes and addresses does not become a pod's interface.
        let was_uplink =
            self.before.links.get(&link.index).is_some_and(|old| old.role == Role::Outward);
        let Some(peer) = peer else { return was_uplink };
        let far = peer
            .addresses
            .iter()
            .filter(|address| raw.peer.is_some_and(|(_, end)| end == address.link));
        let is_listed = |ip: IpAddr| {
            self.cluster
                .pod_with(ip)
                .is_some_and(|pod| pod.node.as_deref().is_none_or(|on| on == self.node))
        };
        if far.map(|address| address.net.addr()).any(|ip| in_pod_range(ip) || is_listed(ip)) {
            return false;
        }
        let holds = |ip: IpAddr| peer.addresses.iter().any(|address| address.net.addr() == ip);
        let by_its_bridge = |route: &&Route| {
            // All the ports of a software switch have the same master, whatever their bridge.
            let in_switch = |index| {
                self.links
                    .iter()
                    .any(|raw| Some(raw.link.index) == index && raw.link.is_switch_internal())
            };
            link.master.is_some()
                && (route.link == link.master || (in_switch(route.link) && in_switch(link.master)))
        };
        let holds_gateway = self
            .before
            .routes
            .defaults()
            .filter(by_its_bridge)
            .any(|route| route.via.is_some_and(holds));
        // A pod's way out is the node. What has another, or none, is a network of its own.
        let routes_through_us =
            peer.default_routes.iter().any(|route| route.link == raw.peer.map(|(_, end)| end));
        let on_subnet = own().any(|address| !is_host(&address.net));
        let into_switch =
            far_end(raw, peer).is_some_and(|end| end.master.is_some()) && !has_guest(peer);
        let on_other_switch = link.master.is_some() && link.hairpin.is_none();
        let other_subnet = on_subnet && node.is_some_and(|node| !node.pod_cidrs.is_empty());
        holds_gateway
            || into_switch
            || other_subnet
            || ((on_subnet || on_other_switch || was_uplink) && !routes_through_us)
    }
}

fn far_end<'a>(raw: &RawLink, peer: &'a Peer) -> Option<&'a Link> {
    peer.links.iter().find(|link| raw.peer.is_some_and(|(_, index)| index == link.index))
}

fn has_guest(peer: &Peer) -> bool {
    peer.links.iter().any(|link| link.kind.as_deref() == Some("tun") && link.mac.is_some())
}

pub fn pod_network(raw: &RawLink, peer: &Peer, path: String) -> PodNetwork {
    let end = far_end(raw, peer);
    let link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    // The addresses of its end of this link come first: they are the ones that it sends from.
    let mut addresses = peer.addresses.clone();
    addresses.sort_by_key(|address| Some(address.link) != end.map(|end| end.index));
    PodNetwork {
        link: raw.link.index,
        netns: peer.netns,
        addresses: addresses
            .iter()
            .map(|address| address.net.addr())
            .filter(|ip| !link_local(ip))
            .collect(),
        mac: end.and_then(|end| end.mac),
        mtu: end.map_or(raw.link.mtu, |end| end.mtu),
        has_guest: has_guest(peer),
        path: Some(path),
    }
}
