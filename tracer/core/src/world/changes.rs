//! The link, address, route and rule changes of a run, for findings to cite.

use std::{collections::VecDeque, net::IpAddr, time::Duration};

use super::ChangeTime;
use crate::{
    facts::NamedRoute,
    model::{
        host::{Host, HostChange, HostItem, Link, Role, Route},
        net::{Family, IfIndex, Time},
    },
};

const KEPT: usize = 1024;
/// A change longer ago than this is not "just before" a failure.
const RECENT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Change {
    pub time: Time,
    pub text: String,
    earliest: Time,
    item: HostItem,
    removed: bool,
}

#[derive(Default)]
pub struct Changes(VecDeque<Change>);

impl Changes {
    pub fn record(&mut self, change: &HostChange, stamp: ChangeTime, before: &Host, after: &Host) {
        let removed = change.removed.iter().map(|item| (item, true));
        for (item, removed) in removed.chain(change.added.iter().map(|item| (item, false))) {
            let (verb, host) = if removed { ("removed", before) } else { ("added", after) };
            let text = match item {
                HostItem::Link(link) if removed && after.links.contains_key(&link.index) => None,
                HostItem::Link(link) if removed => {
                    Some(format!("interface {} was removed", link.name))
                }
                HostItem::Link(link) => {
                    link_change(before.links.get(&link.index).map(|l| &**l), link)
                }
                HostItem::Address(address) => Some(format!(
                    "address {} on {} was {verb}",
                    address.net,
                    host.link_name(address.link)
                )),
                HostItem::Route(route) => {
                    Some(format!("route `{}` was {verb}", NamedRoute::new(route, host)))
                }
                HostItem::Rule(rule) => Some(format!("rule `{}` was {verb}", rule.text)),
                HostItem::Pod(_) => None,
            };
            self.0.extend(text.map(|text| Change {
                time: stamp.read,
                earliest: stamp.earliest,
                text,
                item: item.clone(),
                removed,
            }));
        }
        self.0.drain(..self.0.len().saturating_sub(KEPT));
    }

    /// The last change by `time` that bears on packets with these addresses and interfaces.
    pub fn just_before(&self, time: Time, ips: &[IpAddr], links: &[IfIndex]) -> Option<&Change> {
        let in_family = |family: Family| ips.iter().any(|ip| Family::of(*ip) == family);
        let bears = |change: &&Change| match &change.item {
            HostItem::Link(link) => link.role != Role::Pod || links.contains(&link.index),
            HostItem::Address(address) => {
                in_family(Family::of(address.net.addr())) && links.contains(&address.link)
            }
            HostItem::Route(route) => ips.iter().any(|ip| route.to.contains(ip)),
            HostItem::Rule(rule) => in_family(rule.family),
            HostItem::Pod(_) => false,
        };
        let recent =
            self.0.iter().filter(|change| change.earliest <= time && time - change.time < RECENT);
        // Of changes made together, the link's explains the routes that went with it.
        let is_link = |change: &Change| matches!(change.item, HostItem::Link(_));
        recent.filter(bears).max_by_key(|change| (change.time, is_link(change)))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Change> {
        self.0.iter()
    }

    pub fn removed_routes(&self) -> impl Iterator<Item = &Route> {
        self.0.iter().filter_map(|change| match &change.item {
            HostItem::Route(route) if change.removed => Some(route),
            _ => None,
        })
    }
}

fn link_change(old: Option<&Link>, new: &Link) -> Option<String> {
    let what = match old {
        None => "appeared".into(),
        Some(old) if old.up != new.up => format!("was set {}", if new.up { "up" } else { "down" }),
        Some(old) if old.carrier != new.carrier => {
            format!("{} its carrier", if new.carrier { "regained" } else { "lost" })
        }
        Some(old) if old.mtu != new.mtu => {
            format!("changed its MTU from {} to {}", old.mtu, new.mtu)
        }
        Some(old) if old.mac != new.mac => {
            format!("changed its MAC from {} to {}", old.mac?, new.mac?)
        }
        Some(old) if old.master != new.master => "joined or left a bridge".into(),
        Some(old) if old.hairpin != new.hairpin => "changed its hairpin mode".into(),
        Some(_) => return None,
    };
    Some(format!("interface {} {what}", new.name))
}
