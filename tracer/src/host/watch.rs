//! Follows the node's links, addresses, routes, rules and pods.
//!
//! A node may have tens of thousands of routes, so those are taken from the kernel's notifications
//! where that is safe. For all else, a notification only says that it is time to read it again.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use tracer_core::model::{
    cluster::Cluster,
    host::{Host, HostChange, HostItem, Link, Role, Route},
    net::{Family, IfIndex},
};

use super::{
    changes::{News, RouteChange},
    links,
    netlink::Netlink,
    netns::Namespaces,
    peers::Peers,
    roles::{NodeNetwork, leads_far, pod_network},
    routes,
};

/// The routes are all read again after this long, or after this many times as long as that takes. The
/// kernel tells nothing of some changes, such as the removal of a next-hop object.
const REREAD_ROUTES: Duration = Duration::from_secs(60);
const REST_FACTOR: u32 = 500;

/// The node as it was last read.
pub struct Watcher {
    pub host: Host,
    netlink: Netlink,
    namespaces: Namespaces,
    peers: Peers,
    /// All of it but the routes.
    items: BTreeSet<HostItem>,
    /// The number of routes on each link, and of those that [`leads_far`].
    route_counts: BTreeMap<IfIndex, (usize, usize)>,
    /// The routes that the kernel has more than once, with differences that a [`Route`] leaves out.
    twins: BTreeSet<Route>,
    routes_due: Instant,
}

impl Watcher {
    pub fn new(namespaces: Namespaces) -> io::Result<Self> {
        Ok(Self {
            host: Host::default(),
            netlink: Netlink::route()?,
            namespaces,
            peers: Peers::default(),
            items: BTreeSet::new(),
            route_counts: BTreeMap::new(),
            twins: BTreeSet::new(),
            routes_due: Instant::now(),
        })
    }

    /// What is to be read again although the kernel has told of nothing. A pod's namespace sends the node
    /// no notifications.
    pub fn untold(&mut self) -> Option<News> {
        let is_beyond_routes = self.peers.read_due(&self.netlink, &self.namespaces);
        let hides_routes = Instant::now() >= self.routes_due;
        (is_beyond_routes || hides_routes).then(|| News {
            is_beyond_routes,
            hides_routes,
            routes: Vec::new(),
        })
    }

    /// What has changed since the last call, if anything.
    pub fn refresh(
        &mut self,
        news: News,
        cluster: &Cluster,
        node: &str,
    ) -> io::Result<Option<HostChange>> {
        let (time, far_links) = (super::now(), self.far_links());
        // For each route that has changed, whether the node now has it.
        let mut routes = BTreeMap::new();
        // Links come last, so that a route which went with its link is not seen to go alone.
        if news.hides_routes
            || news.routes.into_iter().try_for_each(|it| self.follow(it, &mut routes)).is_none()
        {
            self.read_routes(&mut routes)?;
        }
        let mut change = HostChange { time, ..HostChange::default() };
        if news.is_beyond_routes
            || routes.keys().any(Route::is_default)
            || far_links != self.far_links()
        {
            let items = self.read_items(cluster, node)?;
            change.removed = self.items.difference(&items).cloned().collect();
            change.added = items.difference(&self.items).cloned().collect();
            self.items = items;
            self.host.apply(&change);
        }
        for (route, is_added) in routes {
            if is_added { &mut change.added } else { &mut change.removed }
                .push(HostItem::Route(route));
        }
        [&mut change.added, &mut change.removed]
            .into_iter()
            .for_each(|items| items.sort_unstable());
        Ok((!change.added.is_empty() || !change.removed.is_empty()).then_some(change))
    }

    fn far_links(&self) -> BTreeSet<IfIndex> {
        self.route_counts.iter().filter(|(_, (_, far))| *far > 0).map(|(link, _)| *link).collect()
    }

    /// Adds or removes a route. `changed` loses it if that undoes an earlier change.
    fn set(&mut self, route: Route, is_there: bool, changed: &mut BTreeMap<Route, bool>) {
        if !self.host.routes.set(&route, is_there) {
            return;
        }
        if let Some(link) = route.link {
            let (all, far) = self.route_counts.entry(link).or_default();
            let step = if is_there { 1 } else { -1 };
            *all = all.saturating_add_signed(step);
            *far = far.saturating_add_signed(step * isize::from(leads_far(&route)));
            if *all == 0 {
                self.route_counts.remove(&link);
            }
        }
        if changed.remove(&route).is_none() {
            changed.insert(route, is_there);
        }
    }

    /// None if the change cannot be followed without reading all the routes.
    fn follow(&mut self, change: RouteChange, changed: &mut BTreeMap<Route, bool>) -> Option<()> {
        let known = &self.host.routes;
        let is_to_pod = |link| self.host.links.get(&link).is_some_and(|it| it.role == Role::Pod);
        let (old, new): (Vec<Route>, _) = match change {
            RouteChange::Added(new) => {
                self.twins.extend(new.iter().filter(|route| known.contains(route)).cloned());
                (Vec::new(), new)
            }
            RouteChange::Removed(old) => (old, Vec::new()),
            RouteChange::Replaced(new) => {
                let Some(first) = new.first() else { return Some(()) };
                let same = known.to(first.table, first.to).filter(|old| old.metric == first.metric);
                (same.cloned().collect(), new)
            }
            RouteChange::LinkLost(link) | RouteChange::CarrierLost(link)
                if !self.route_counts.contains_key(&link) =>
            {
                return Some(());
            }
            RouteChange::CarrierLost(link) => return is_to_pod(link).then_some(()),
            RouteChange::LinkLost(link) => {
                is_to_pod(link).then_some(())?;
                (
                    known.iter().filter(|route| route.link == Some(link)).cloned().collect(),
                    Vec::new(),
                )
            }
        };
        // A mistake about these would be the costliest, and they seldom change.
        (!old.iter().chain(&new).any(Route::is_default)).then_some(())?;
        (!old.iter().any(|route| self.twins.contains(route))).then_some(())?;
        old.into_iter().for_each(|route| self.set(route, false, changed));
        new.into_iter().for_each(|route| self.set(route, true, changed));
        Some(())
    }

    fn read_routes(&mut self, changed: &mut BTreeMap<Route, bool>) -> io::Result<()> {
        let began = Instant::now();
        let mut all = routes::routes(&self.netlink)?;
        all.sort_unstable();
        self.twins = all.chunk_by(Route::eq).filter_map(|same| same.get(1).cloned()).collect();
        let gone = self.host.routes.iter().filter(|route| all.binary_search(route).is_err());
        let mut gone = BTreeSet::from_iter(gone.cloned());
        // A dump can skip an IPv6 route while others change, so its loss must show twice.
        if gone.iter().any(|route| route.family() == Family::V6) {
            routes::routes(&self.netlink)?.iter().for_each(|route| _ = gone.remove(route));
        }
        gone.into_iter().for_each(|route| self.set(route, false, changed));
        all.into_iter().for_each(|route| self.set(route, true, changed));
        self.routes_due = Instant::now() + REREAD_ROUTES.max(began.elapsed() * REST_FACTOR);
        Ok(())
    }

    fn read_items(&mut self, cluster: &Cluster, node: &str) -> io::Result<BTreeSet<HostItem>> {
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

        let around =
            NodeNetwork::new(&links, &addresses, self.far_links(), &self.host, (cluster, node));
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
        items.extend(routes::rules(&self.netlink)?.into_iter().map(HostItem::Rule));
        Ok(items)
    }
}
