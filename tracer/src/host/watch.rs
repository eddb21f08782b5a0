//! Follows the node's links, addresses, routes, rules and pods.
//!
//! A notification only says that it is time to read them again. The kernel sends none for the IPv4
//! routes that go with a link, and drops some when they come fast.

use std::{collections::BTreeSet, io, sync::Arc};

use nix::libc;
use tokio::io::{Interest, unix::AsyncFd};
use tracer_core::model::{
    cluster::Cluster,
    host::{Host, HostChange, HostItem, Link, Role},
};

use super::{
    links,
    netlink::Netlink,
    netns::Namespaces,
    notifications::Notifications,
    peers::Peers,
    roles::{NodeNetwork, pod_network},
    routes,
};

/// The kernel's notifications that the node has changed. Reading them never blocks.
pub struct NodeChanges(AsyncFd<Notifications>);

impl NodeChanges {
    pub fn new() -> io::Result<Self> {
        let socket = Notifications::of(&[
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
        ])?;
        // SAFETY: the socket owns its descriptor, and keeps it open until it is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    /// Waits until something may have changed.
    pub async fn readable(&self) -> io::Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// Whether the kernel has told of a change since the last call.
    pub fn take(&self) -> bool {
        self.0.get_ref().take()
    }
}

/// The node as it was last read.
pub struct Watcher {
    pub host: Host,
    netlink: Netlink,
    namespaces: Namespaces,
    peers: Peers,
    items: BTreeSet<HostItem>,
}

impl Watcher {
    pub fn new(namespaces: Namespaces) -> io::Result<Self> {
        Ok(Self {
            host: Host::default(),
            netlink: Netlink::route()?,
            namespaces,
            peers: Peers::default(),
            items: BTreeSet::new(),
        })
    }

    /// Whether a pod's namespace has changed. It sends the node no notifications, so it is read
    /// again.
    pub fn pod_has_changed(&mut self) -> bool {
        self.peers.read_due(&self.netlink, &self.namespaces)
    }

    /// What has changed since the last call, if anything.
    pub fn refresh(&mut self, cluster: &Cluster, node: &str) -> io::Result<Option<HostChange>> {
        let time = super::now();
        // Links come last, so that a route which went with its link is not seen to go alone.
        let routes = routes::routes(&self.netlink)?;
        let addresses = links::addresses(&self.netlink, false)?;
        let links = links::links(&self.netlink)?;
        let is_pair = |link: &Link| matches!(link.kind.as_deref(), Some("veth" | "netkit"));
        let paired = links
            .iter()
            .filter(|raw| is_pair(&raw.link))
            .filter_map(|raw| Some((raw.link.index, raw.peer?.0)));
        self.peers.update(
            &paired.collect(),
            self.items.is_empty(),
            &self.netlink,
            &self.namespaces,
        );

        let around = NodeNetwork {
            addresses: &addresses,
            routes: &routes,
            links: &links,
            cluster,
            node,
            before: &self.host,
        };
        let mut items = BTreeSet::new();
        for raw in &links {
            let peer = self.peers.behind(raw.link.index);
            let role = around.role(raw, peer);
            items.extend(peer.filter(|_| role == Role::Pod).map(|peer| {
                HostItem::Pod(Arc::new(pod_network(raw, peer, self.namespaces.on_node(&peer.path))))
            }));
            items.insert(HostItem::Link(Arc::new(Link { role, ..raw.link.clone() })));
        }
        items.extend(addresses.iter().copied().map(HostItem::Address));
        items.extend(routes.iter().cloned().map(HostItem::Route));
        items.extend(routes::rules(&self.netlink)?.into_iter().map(HostItem::Rule));

        let removed = self.items.difference(&items).cloned().collect();
        let change =
            HostChange { time, removed, added: items.difference(&self.items).cloned().collect() };
        let changed = items != self.items;
        self.items = items;
        Ok(changed.then(|| {
            self.host.apply(&change);
            change
        }))
    }
}
