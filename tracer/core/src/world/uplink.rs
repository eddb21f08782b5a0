//! Tracks whether the node's uplink works, in each IP family that it uses.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use ipnet::IpNet;

use super::ChangeTime;
use crate::model::{
    cluster::Node,
    host::{Host, Link, MAIN_TABLE, Role, Route},
    net::{Family, Time},
};

#[derive(Clone, Debug)]
pub struct Outage {
    pub family: Family,
    pub fault: UplinkFault,
    pub link: Option<String>,
    /// None if it was so when the run began.
    pub since: Option<ChangeTime>,
    pub until: Option<Time>,
}

/// What is wrong with a node's uplink. Each string is the name of an interface.
#[derive(Clone, Debug)]
pub enum UplinkFault {
    Down(String),
    NoCarrier(String),
    /// The uplink is a bridge, and none of its outward ports has a carrier.
    DeadPort {
        link: String,
        port: String,
    },
    Removed(String),
    LostRoute(String, Route),
    LostAddress(String, IpNet),
    /// The Node's address is on no interface.
    NodeAddressMissing(IpAddr),
}

/// The uplink as it was when it last worked.
#[derive(Clone)]
struct Uplink {
    link: Arc<Link>,
    address: IpNet,
    default_route: Option<Route>,
}

#[derive(Default)]
pub struct Uplinks {
    known: BTreeMap<Family, Uplink>,
    pub outages: Vec<Outage>,
}

impl Uplinks {
    pub fn review(&mut self, host: &Host, node: Option<&Node>, time: Option<ChangeTime>) {
        for family in Family::ALL {
            let fault = self.fault(host, node, family);
            let open = self.outages.iter_mut().find(|o| o.family == family && o.until.is_none());
            match (fault, open) {
                (Some(fault), None) => {
                    let link = self.known.get(&family).map(|uplink| uplink.link.name.clone());
                    self.outages.push(Outage { family, fault, link, since: time, until: None });
                }
                (None, Some(outage)) => outage.until = time.map(|time| time.read),
                (Some(_), Some(_)) | (None, None) => {}
            }
        }
    }

    /// An outage that overlaps the time from `first` to `last`.
    pub fn during(&self, family: Family, first: Time, last: Time) -> Option<&Outage> {
        self.outages.iter().rfind(|outage| {
            outage.family == family
                && outage.since.is_none_or(|since| since.earliest <= last)
                && outage.until.is_none_or(|until| first <= until)
        })
    }

    /// The Node's IPv6 address, on a node that has had no IPv6 at all and works by IPv4. A cloud
    /// lists the address that it gave a machine, even if that was booted with `ipv6.disable=1`.
    pub fn unused_ipv6(&self, host: &Host, node: Option<&Node>) -> Option<IpAddr> {
        let addresses = &node?.addresses;
        let listed = addresses.iter().copied().find(IpAddr::is_ipv6)?;
        let has_ipv6 = self.known.contains_key(&Family::V6)
            || host.addresses.iter().any(|address| address.net.addr().is_ipv6())
            || host.routes.has_ipv6();
        (!has_ipv6 && addresses.iter().any(IpAddr::is_ipv4)).then_some(listed)
    }

    fn fault(&mut self, host: &Host, node: Option<&Node>, family: Family) -> Option<UplinkFault> {
        let in_family = |net: &IpNet| Family::of(net.addr()) == family;
        let own: Vec<IpNet> = node
            .iter()
            .flat_map(|node| &node.addresses)
            .map(|ip| IpNet::from(*ip))
            .filter(in_family)
            .collect();
        let unused = |node: &Node| {
            !node.addresses.is_empty() && own.is_empty() && !node.pod_cidrs.iter().any(in_family)
        };
        if node.is_some_and(unused)
            || family == Family::V6 && self.unused_ipv6(host, node).is_some()
        {
            return None;
        }
        let holder =
            host.addresses.iter().find(|a| own.iter().any(|net| net.addr() == a.net.addr()));
        let by_default = host
            .routes
            .defaults()
            .filter(|route| route.table == MAIN_TABLE && route.family() == family);
        let by_default = by_default.filter_map(|route| {
            let link = host.links.get(&route.link?)?.clone();
            let on_link = host.addresses.iter().find(|a| a.link == link.index && in_family(&a.net));
            // A routed fabric may keep the node's address on loopback.
            let address = on_link.or(holder)?.net;
            Some(Uplink { link, address, default_route: Some(route.clone()) })
        });
        let current = by_default.min_by_key(|uplink| link_fault(host, &uplink.link).is_some());
        let by_address = holder.and_then(|address| {
            let link = host.links.get(&address.link)?.clone();
            Some(Uplink { link, address: address.net, default_route: None })
        });
        let last = self.known.get(&family).cloned();
        let had_route = last.as_ref().is_some_and(|last| last.default_route.is_some());
        let current = current.or(by_address.clone().filter(|_| !had_route));
        if let Some(uplink) = &current {
            self.known.insert(family, uplink.clone());
        }

        let lost = last.filter(|_| current.is_none()).map(|last| fault_of_lost_uplink(host, &last));
        let dead =
            || current.iter().chain(&by_address).find_map(|uplink| link_fault(host, &uplink.link));
        let nowhere = || {
            let address = own.first().filter(|_| holder.is_none())?.addr();
            Some(UplinkFault::NodeAddressMissing(address))
        };
        lost.or_else(dead).or_else(nowhere)
    }
}

fn link_fault(host: &Host, link: &Link) -> Option<UplinkFault> {
    // A bridge keeps its carrier while any port has one, even a pod's.
    let mut ports = host.links.values().filter(|port| {
        port.role == Role::Outward && port.master.is_some() && host.routing_link(port) == link.index
    });
    let dead_port = ports.clone().next().filter(|_| ports.all(|port| !port.carrier));
    let name = || link.name.clone();
    if !link.up {
        Some(UplinkFault::Down(name()))
    } else if !link.carrier {
        Some(UplinkFault::NoCarrier(name()))
    } else {
        dead_port.map(|port| UplinkFault::DeadPort { link: name(), port: port.name.clone() })
    }
}

/// What has become of an uplink that no longer works.
fn fault_of_lost_uplink(host: &Host, last: &Uplink) -> UplinkFault {
    let name = last.link.name.clone();
    let Some(link) = host.links.get(&last.link.index) else { return UplinkFault::Removed(name) };
    link_fault(host, link).unwrap_or_else(|| match &last.default_route {
        Some(route) if host.owns(last.address.addr()) => {
            UplinkFault::LostRoute(name, route.clone())
        }
        _ => UplinkFault::LostAddress(name, last.address),
    })
}
