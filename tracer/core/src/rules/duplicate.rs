//! One address that several pods have. An address then does not say which pod got a packet.

use std::{net::IpAddr, sync::Arc};

use itertools::Itertools;

use super::{Case, RuleResult, case::require};
use crate::{
    facts::{Diagnosis, duplicate::DuplicateAddress},
    flows::{Hop, Path},
    model::{cause::Scope, host::PodNetwork},
};

/// Finds a failed flow whose backend, or whose client, shares its address with another pod.
pub fn duplicate_address(case: &Case<'_>) -> RuleResult {
    let (flow, host) = (case.flow, &case.world.host);
    require(case.loss().is_none_or(|loss| loss.netns != case.node_netns()))?;
    let (client, backend) = (flow.asked.src.ip(), flow.destination().ip());
    let astray =
        flow.replies().filter_map(Path::entry).rfind(|hop| hop.index() != flow.client.link());
    if astray.is_some() && flow.client.link().is_some() && !host.pods_sharing(client).is_empty() {
        return Ok(diagnosis(case, client, astray));
    }
    let entry = case.request.and_then(Path::entry);
    if !host.pods_sharing(backend).is_empty() {
        require(reached_listed_pod(case) != Some(true))?;
        return Ok(diagnosis(case, backend, entry));
    }
    // Only cluster state shows a duplicate elsewhere, and one of the two Pod objects may be stale.
    require(case.peer().is_some() && case.world.cluster.all_pods_with(backend).count() > 1)?;
    Ok(diagnosis(case, backend, entry).scope(Scope::Network).certain(false))
}

/// Finds a flow that was answered by a pod which only shares its backend's address.
pub fn misdelivered(case: &Case<'_>) -> Option<Diagnosis> {
    let backend = case.flow.destination().ip();
    case.world.host.pods_sharing(backend).first()?;
    let entry = case.flow.requests().rev().find_map(Path::entry)?;
    let is_right = reached_listed_pod(case);
    // A namespace that a failed clean-up left behind is no fault for as long as it gets no packets.
    let both_run = case.world.cluster.all_pods_with(backend).count() > 1;
    is_right
        .map_or(both_run, |is_right| !is_right)
        .then(|| case.annotate(diagnosis(case, backend, Some(entry)).certain(is_right.is_some())))
}

/// Whether the request went into the pod that its endpoint names. That is known only if one of the
/// pods has a second address, which is its own.
fn reached_listed_pod(case: &Case<'_>) -> Option<bool> {
    let (flow, world, backend) = (case.flow, case.world, case.flow.destination().ip());
    let listed = flow.target.service()?.endpoint_at(backend)?.pod.as_ref()?;
    let entered = flow.requests().rev().find_map(Path::entry)?.index()?;
    world.host.pods_sharing(backend).iter().find_map(|network| {
        match (world.pod_of(network)?.name == *listed, network.link == entered) {
            (true, is_entered) => Some(is_entered),
            (false, is_entered) => is_entered.then_some(false),
        }
    })
}

fn diagnosis(case: &Case<'_>, address: IpAddr, entry: Option<&Hop>) -> Diagnosis {
    let (host, cluster) = (&case.world.host, &case.world.cluster);
    let holder =
        |network: &Arc<PodNetwork>| (case.place(network.netns), host.link_name(network.link));
    Diagnosis::of(DuplicateAddress {
        flow: case.facts(),
        address,
        listed: cluster
            .all_pods_with(address)
            .map(|pod| (pod.name.clone(), pod.node.clone()))
            .collect(),
        holders: host.pods_sharing(address).iter().map(holder).collect_vec(),
        entered_by: entry.map(|hop| hop.interface().into()),
    })
}
