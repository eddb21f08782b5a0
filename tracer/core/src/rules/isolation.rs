//! A node that cannot reach its peers: all of them, or one that its tunnel has no entry for.

use super::{
    Case, RuleResult,
    case::{OrSkip, require},
};
use crate::{
    facts::{
        Diagnosis,
        isolation::{FdbEntryMissing, NodeIsolated},
        silence::Departure,
    },
    flows::{DropKind, Path},
    model::query::TunnelPeer,
};

/// One dead peer is that peer's fault, and one dead Service is that Service's.
const PEERS_AND_SERVICES: usize = 2;

pub fn node_isolated(case: &Case<'_>) -> RuleResult {
    let peer = case.is_silence().then(|| case.peer()).flatten().or_skip()?;
    let results = case.world.history.peers.get(&peer.path).or_skip()?;
    let silent = results.isolation(case.flow.failing_since()).or_skip()?;
    require(
        silent.nodes.len() >= PEERS_AND_SERVICES && silent.services.len() >= PEERS_AND_SERVICES,
    )?;
    let facts = NodeIsolated {
        flow: case.facts(),
        addresses: peer.path.1,
        peers: silent.nodes.into_iter().collect(),
        services: silent.services.into_iter().collect(),
        departure: case.request.and_then(Path::exit).map(Departure::by),
    };
    // The peers' network policies may shut out one client.
    Ok(Diagnosis::of(facts).certain(silent.clients.len() > 1))
}

/// Finds a frame that a VXLAN device dropped because it has no peer to send that MAC to.
pub fn fdb_entry_missing(case: &Case<'_>) -> RuleResult {
    let loss = case.loss_of(|kind| kind == DropKind::Other)?;
    let hop = loss.path.hops().next_back().filter(|hop| hop.is_egress()).or_skip()?;
    let link = hop.link.as_ref().filter(|link| link.kind.as_deref() == Some("vxlan")).or_skip()?;
    let reason = loss.drop.reason.as_deref().unwrap_or("NOT_SPECIFIED");
    require(matches!(reason, "NOT_SPECIFIED" | "VXLAN_NO_REMOTE" | "NO_TX_TARGET"))?;
    require(loss.drop.function.as_deref().is_none_or(|function| function == "vxlan_xmit"))?;
    let mac = hop.seen.frame.or_skip()?.dst;
    require(case.ask(TunnelPeer { link: link.index, mac })? == Some(&None))?;
    let route = case.route_of(loss.path)?.and_then(|route| route.as_ref().ok());
    let dst = hop.tuple().dst.ip();
    let peer = case.node_of(dst).map(|name| (name.into(), case.address_of_node_with(dst)));
    Ok(Diagnosis::of(FdbEntryMissing {
        flow: case.facts(),
        drop: case.drop_site(loss),
        link: link.name.clone(),
        mac,
        route: route.map(|route| case.named_route(route)),
        peer,
    }))
}
