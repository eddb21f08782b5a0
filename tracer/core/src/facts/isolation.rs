//! A node that cannot reach its peers: all of them, or one that its tunnel has no entry for.

use std::{net::IpAddr, sync::Arc};

use super::{
    Command, DropSite, Explanation, Facts, Few, FlowFacts, NamedRoute, command::capture,
    silence::Departure,
};
use crate::{
    model::{cause::Cause, net::Mac, packet::Tunnel, service::Name, text::quoted},
    world::PeerAddress,
};

#[derive(Debug)]
pub struct NodeIsolated {
    pub flow: FlowFacts,
    pub addresses: PeerAddress,
    pub peers: Few<Arc<str>>,
    pub services: Few<Name>,
    pub departure: Option<Departure>,
}

impl Facts for NodeIsolated {
    const CAUSE: Cause = Cause::NodeIsolated;

    fn explain(&self) -> Explanation {
        let Self { flow, addresses, peers, services, departure } = self;
        let what = match addresses {
            PeerAddress::Pod => "pod on another node",
            PeerAddress::Node => "other node's own address",
        };
        let filter = match departure.as_ref().and_then(|departure| departure.tunnel) {
            Some(Tunnel { port: Some(port), .. }) => format!("udp port {port}"),
            Some(Tunnel { dst, .. }) => format!("host {dst}"),
            None => format!("host {}", flow.destination.address.ip()),
        };
        Explanation::new(
            format!("{} is cut off: no {what} answers it over {}", flow.node, flow.family()),
            departure.as_ref().map_or("open connections stall".into(), Departure::unanswered),
            "an answer from at least one peer",
        )
        .evidence([format!("peers tried: {peers}"), format!("Services tried: {services}")])
        .next(
            flow.on_node(capture(filter))
                .note("and on a peer, then check the firewall or security group between them"),
        )
    }
}

#[derive(Debug)]
pub struct FdbEntryMissing {
    pub flow: FlowFacts,
    pub drop: DropSite,
    pub link: String,
    pub mac: Mac,
    pub route: Option<NamedRoute>,
    /// The node that has the packet's destination, and that node's address.
    pub peer: Option<(String, Option<IpAddr>)>,
}

impl Facts for FdbEntryMissing {
    const CAUSE: Cause = Cause::FdbEntryMissing;

    fn explain(&self) -> Explanation {
        let Self { flow, drop, link, mac, route, peer } = self;
        let whose = peer.as_ref().map(|(node, _)| format!(", the MAC of peer {node}"));
        let address = peer.as_ref().and_then(|(_, address)| *address);
        let far_end = address.map_or("the peer's address".into(), |address| address.to_string());
        Explanation::new(
            format!(
                "the VXLAN device {link} has no FDB entry for {mac}{}",
                whose.unwrap_or_default()
            ),
            drop,
            format!("an FDB entry that sends {mac} to {far_end}"),
        )
        .evidence(route.iter().map(NamedRoute::line))
        .next(flow.on_node(format!("bridge fdb show dev {}", quoted(link))))
        .next(Command::restart_cni(&flow.node))
    }
}
