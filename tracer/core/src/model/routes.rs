//! All of a node's routes. There may be tens of thousands, so no usual question goes through them all.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use super::{
    host::{Route, RouteKind},
    net::Family,
};

#[derive(Clone, Debug, Default)]
pub struct Routes {
    all: BTreeSet<Route>,
    defaults: BTreeSet<Route>,
    for_ipv6: usize,
}

impl Routes {
    /// Adds or removes a route, and returns whether that is a change.
    pub fn set(&mut self, route: &Route, is_there: bool) -> bool {
        let set = |routes: &mut BTreeSet<Route>| match is_there {
            true => routes.insert(route.clone()),
            false => routes.remove(route),
        };
        if route.is_default() {
            set(&mut self.defaults);
        }
        let is_change = set(&mut self.all);
        if is_change && route.family() == Family::V6 {
            self.for_ipv6 = self.for_ipv6.saturating_add_signed(if is_there { 1 } else { -1 });
        }
        is_change
    }

    pub fn contains(&self, route: &Route) -> bool {
        self.all.contains(route)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Route> {
        self.all.iter()
    }

    /// The default routes of every table.
    pub fn defaults(&self) -> impl Iterator<Item = &Route> + Clone {
        self.defaults.iter()
    }

    pub fn has_ipv6(&self) -> bool {
        self.for_ipv6 > 0
    }

    /// The routes for just this prefix in one table.
    pub fn to(&self, table: u32, to: IpNet) -> impl Iterator<Item = &Route> {
        let least = Route { table, to, kind: RouteKind::Unicast, link: None, via: None, metric: 0 };
        self.all.range(least..).take_while(move |route| (route.table, route.to) == (table, to))
    }

    /// The most specific route to `ip` in one table.
    pub fn best_in(&self, table: u32, ip: IpAddr) -> Option<&Route> {
        let mut prefixes = std::iter::successors(Some(IpNet::from(ip)), IpNet::supernet);
        prefixes
            .find_map(|to| self.to(table, to).max_by_key(|route| std::cmp::Reverse(route.metric)))
    }
}
