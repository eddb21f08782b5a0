//! Frames that find no neighbour, carry the wrong MAC, or may not go back out of their port.

use std::{fmt, net::IpAddr};

use super::{Command, DropSite, Explanation, Facts, FlowFacts, NamedRoute, Place};
use crate::model::{cause::Cause, net::Mac, query::Neighbor, text::quoted};

#[derive(Debug)]
pub struct HairpinBlocked {
    pub flow: FlowFacts,
    pub port: String,
    pub bridge: String,
}

impl Facts for HairpinBlocked {
    const CAUSE: Cause = Cause::HairpinBlocked;

    fn explain(&self) -> Explanation {
        let Self { flow, port, bridge } = self;
        let (subject, own) = (&flow.subject, flow.destination.address);
        Explanation::new(
            format!(
                "a pod cannot reach itself through {subject}: hairpin is off on its port {port}"
            ),
            format!(
                "it was translated to the client's own {own}, and {bridge} did not send it back"
            ),
            format!("hairpin on for port {port} of {bridge}"),
        )
        .next(flow.on_node(format!("bridge -d link show dev {}", quoted(port))))
        .next(
            flow.on_node(format!("bridge link set dev {} hairpin on", quoted(port)))
                .changes("turns hairpin on for this pod"),
        )
    }
}

#[derive(Debug)]
pub struct WrongMac {
    pub flow: FlowFacts,
    pub frame: MisaddressedFrame,
    /// None if a bridge flooded the frame, and the kernel reported no drop.
    pub drop: Option<DropSite>,
    pub sender: FrameSender,
}

/// A frame whose destination MAC is not its receiver's.
#[derive(Debug)]
pub struct MisaddressedFrame {
    pub sent_to: Mac,
    pub receiver: Receiver,
    pub receiver_mac: Mac,
}

#[derive(Debug)]
pub enum Receiver {
    Pod(Place),
    /// One of the node's interfaces.
    Link(String),
}

/// Who holds the neighbour entry with the wrong MAC.
#[derive(Debug)]
pub enum FrameSender {
    Pod(Place),
    /// The far end of a tunnel, by its node's name or else its address.
    Peer(String),
    Node,
    Outside,
}

impl fmt::Display for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(place) => place.fmt(f),
            Self::Link(name) => f.write_str(name),
        }
    }
}

impl Facts for WrongMac {
    const CAUSE: Cause = Cause::WrongMac;

    fn explain(&self) -> Explanation {
        let MisaddressedFrame { sent_to: sent, receiver, receiver_mac: own } = &self.frame;
        let ip = self.flow.family().ip();
        Explanation::new(
            format!("frames for {receiver} are addressed to {sent}, but its MAC is {own}"),
            match &self.drop {
                Some(drop) => drop.to_string(),
                None => format!("the frame for {sent} found no port on {receiver}"),
            },
            format!("frames addressed to {own}"),
        )
        .next(match &self.sender {
            FrameSender::Pod(pod) => pod.run(format!("{ip} neigh")),
            FrameSender::Peer(peer) => {
                Command::on(peer, format!("({ip} neigh; bridge fdb) | grep {sent}"))
            }
            FrameSender::Node => self.flow.on_node(format!("{ip} neigh | grep {sent}")),
            FrameSender::Outside => {
                Command::on(self.flow.asked.src.ip(), format!("{ip} neigh | grep {sent}"))
                    .note("or on its router")
            }
        })
    }
}

/// A neighbour, and the interface on which it is looked for.
#[derive(Debug)]
pub struct NextHop {
    pub address: IpAddr,
    pub place: Place,
    /// None in a pod, whose interfaces' names are not known.
    pub link: Option<String>,
}

impl NextHop {
    fn interface(&self) -> String {
        interface(self.link.as_deref(), &self.place)
    }
}

fn interface(link: Option<&str>, place: &Place) -> String {
    link.map_or_else(|| format!("the interface of {place}"), Into::into)
}

/// The name of the protocol that finds a MAC for an address.
fn resolution(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "ARP" } else { "neighbour discovery" }
}

#[derive(Debug)]
pub struct NeighborSilent {
    pub next_hop: NextHop,
    /// The node that has the next hop's address.
    pub peer: Option<String>,
    pub destination: IpAddr,
    /// None while the packet waits in the neighbour's queue.
    pub drop: Option<DropSite>,
    pub entry: Option<Neighbor>,
    pub route: Option<NamedRoute>,
}

impl Facts for NeighborSilent {
    const CAUSE: Cause = Cause::NeighborFailed;

    fn explain(&self) -> Explanation {
        let Self { next_hop, peer, destination, drop, entry, route } = self;
        let (address, interface) = (next_hop.address, next_hop.interface());
        let protocol = resolution(address);
        let node = peer.as_ref().map(|node| format!(" (node {node})")).unwrap_or_default();
        Explanation::new(
            format!("the next hop {address}{node} answers no {protocol} on {interface}"),
            match drop {
                Some(drop) => drop.to_string(),
                None => format!("the packet for {destination} never left"),
            },
            format!("a MAC address for {address}"),
        )
        .evidence(entry.iter().map(|entry| format!("neighbour {address} is {}", entry.state)))
        .evidence(route.iter().map(NamedRoute::line))
        .next(next_hop.place.run(format!("ip neigh show {address}")))
    }
}

/// A packet was dropped while it waited for a neighbour, and its route now leads to none that is silent.
#[derive(Debug)]
pub struct NeighborUnknown {
    pub place: Place,
    /// The interface on which it waited, as in [`NextHop`].
    pub link: Option<String>,
    pub destination: IpAddr,
    pub drop: DropSite,
    /// The present next hop, if it has an entry.
    pub entry: Option<(IpAddr, Neighbor)>,
    pub route: Option<NamedRoute>,
}

impl Facts for NeighborUnknown {
    const CAUSE: Cause = Cause::NeighborFailed;

    fn explain(&self) -> Explanation {
        let Self { place, link, destination, drop, entry, route } = self;
        let (interface, protocol) = (interface(link.as_deref(), place), resolution(*destination));
        let state = |(address, entry): &(IpAddr, Neighbor)| {
            format!("neighbour {address} is now {}", entry.state)
        };
        Explanation::new(
            format!(
                "a next hop toward {destination} did not answer {protocol} on {interface} in time"
            ),
            drop,
            "a MAC address for the next hop",
        )
        .evidence(["its route or its neighbour entry has changed since"])
        .evidence(entry.iter().map(state))
        .evidence(route.iter().map(NamedRoute::line))
        .next(place.run("ip neigh show nud failed nud incomplete"))
    }
}

#[derive(Debug)]
pub struct NeighborTableFull {
    pub flow: FlowFacts,
    pub next_hop: NextHop,
    pub drop: DropSite,
    /// The sysctl that limits the table, and its value.
    pub setting: &'static str,
    pub limit: Option<i64>,
}

impl Facts for NeighborTableFull {
    const CAUSE: Cause = Cause::NeighborFailed;

    fn explain(&self) -> Explanation {
        let Self { flow, next_hop, drop, setting, limit } = self;
        let (address, interface) = (next_hop.address, next_hop.interface());
        Explanation::new(
            format!("the neighbour table is full, and has no room for the next hop {address} on {interface}"),
            drop,
            format!("an entry for {address}"),
        )
        .evidence(limit.map(|limit| format!("{setting} = {limit}")))
        .next(flow.on_node(format!("dmesg | grep 'neighbor table overflow'; sysctl {setting}")))
        .next(limit.map(|limit| {
            let line = format!("sysctl -w {setting}={}", limit.saturating_mul(2));
            flow.on_node(line).changes("doubles the limit")
        }))
    }
}
