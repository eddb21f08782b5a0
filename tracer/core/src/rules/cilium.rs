//! Faults that Cilium's own maps or drop notices show.

use std::net::IpAddr;

use itertools::Itertools;

use super::{
    Case, NoDiagnosis, RuleResult,
    case::{Loss, OrSkip, require},
    filtering::{program_hook, programs_at},
    policy::selecting_policies,
};
use crate::{
    audit::is_misdirected,
    datapath::cilium::{is_own_program, runs_on},
    facts::{
        Diagnosis,
        cilium::{
            BrokenService, CtMapFull, DeniedByPolicy, DroppedByCilium, MisdirectedPod, UnknownPeer,
        },
    },
    flows::{DropKind, Failure},
    model::{
        audit::Entry,
        cause::Scope,
        cilium::{DropNotice, DropReason},
        query::{CiliumEndpoint, CiliumIdentity, CiliumService},
        service::EndpointState,
    },
};

/// The drop, if one of Cilium's programs made it and said why. Another program may leave anything
/// in a packet's control block.
pub fn noticed<'a>(case: &Case<'a>) -> RuleResult<Option<(Loss<'a>, DropNotice)>> {
    let loss =
        case.loss().filter(|loss| matches!(loss.kind, DropKind::TcIngress | DropKind::TcEgress));
    let Some((loss, notice)) = loss.and_then(|loss| Some((loss, loss.drop.notice?))) else {
        return Ok(None);
    };
    let is_ciliums = runs_on(&case.world.host)
        || programs_at(case, program_hook(loss))?
            .into_iter()
            .flatten()
            .any(|name| is_own_program(name));
    Ok(is_ciliums.then_some((loss, notice)))
}

/// What Cilium's Service map has for the flow's frontend.
pub fn service_entry<'a>(case: &Case<'a>) -> RuleResult<Option<&'a Entry>> {
    if !runs_on(&case.world.host) {
        return Ok(None);
    }
    let question = CiliumService { proto: case.flow.proto(), address: case.flow.asked.dst };
    Ok(case.ask(question)?.and_then(Option::as_ref).filter(|entry| **entry != Entry::Unknown))
}

/// Finds a flow for which Cilium chose a slot or a backend that its maps do not have.
pub fn broken_service(case: &Case<'_>) -> RuleResult {
    let usable = case.usable_endpoints().or_skip()?;
    require(case.flow.backend().is_none() && case.is_in_handshake())?;
    let dropped = noticed(case)?.filter(|(_, notice)| notice.reason == DropReason::NO_BACKEND);
    // It may answer with an ICMP error in place of the drop.
    require(dropped.is_some() || matches!(case.failure, Failure::NeverSent | Failure::Refused))?;
    let entry = service_entry(case)?.or_skip()?;
    require(!entry.defects().is_empty() || entry.backends().is_empty())?;
    let ready = usable.iter().filter(|endpoint| endpoint.state == EndpointState::Ready);
    let missing =
        ready.map(|e| e.address).filter(|to| !entry.backends().contains(to)).collect_vec();
    require(!missing.is_empty())?;
    Ok(Diagnosis::of(BrokenService {
        flow: case.facts(),
        drop: dropped.map(|(loss, _)| case.drop_site(loss)),
        defects: entry.defects().to_vec(),
        missing: missing.into_iter().map(|address| case.named(address)).collect(),
    }))
}

/// Finds a flow one of whose ends is a pod that the endpoint map has on another interface.
pub fn misdirected_pod(case: &Case<'_>) -> RuleResult {
    let (flow, host) = (case.flow, &case.world.host);
    require(runs_on(host) && case.request.is_some())?;
    let was_for = case.furthest().or_skip()?.last().tuple().dst.ip();
    let ends = [was_for, flow.destination().ip()].into_iter().dedup();
    for address in ends.filter(|ip| host.pod_with(*ip).is_some()) {
        let entry = case.ask(CiliumEndpoint { address })?.copied().flatten();
        if let Some(entry) = entry.filter(|entry| is_misdirected(entry, host)) {
            let facts = MisdirectedPod::new(entry, Some(&case.facts()), case.world);
            return Ok(Diagnosis::of(facts.or_skip()?));
        }
    }
    Err(NoDiagnosis::OtherRule)
}

/// Finds a drop for which Cilium gives a policy, or its full CT map, as the reason.
pub fn denied(case: &Case<'_>) -> RuleResult {
    let (loss, notice) = noticed(case)?.or_skip()?;
    if notice.reason == DropReason::CT_FULL {
        return Ok(Diagnosis::of(CtMapFull {
            node: case.node().into(),
            drop: case.drop_site(loss),
        }));
    }
    require(notice.reason.is_policy())?;
    let tuple = loss.hop.tuple();
    let ends = [(tuple.src.ip(), notice.source), (tuple.dst.ip(), notice.destination)];
    let mistaken = ends.into_iter().find(|(ip, identity)| {
        identity.is_outside() && is_peers_pod(case, *ip, *ip == tuple.src.ip())
    });
    let (flow, drop) = (case.facts(), case.drop_site(loss));
    if let Some((address, _)) = mistaken {
        let is_new = case.flow.target.service().is_some_and(|service| {
            case.world.lag.has_new_endpoint(&service.name, address, case.flow.started)
        });
        let identity = case.ask(CiliumIdentity { address })?.copied();
        if !is_new && identity.is_none_or(|found| found.is_none_or(|it| it.is_outside())) {
            let pod = case.named((address, 0).into()).pod;
            let facts = UnknownPeer { flow, drop, address, pod, identity: identity.flatten() };
            return Ok(Diagnosis::of(facts).certain(identity.is_some()));
        }
    }
    let policies = selecting_policies(case).into_iter().cloned().collect();
    Ok(Diagnosis::of(DeniedByPolicy { flow, drop, notice, policies }).certain(mistaken.is_none()))
}

/// Whether an address is that of a pod on another node. A node's range shows that only for a sender,
/// since a client may call an address that no pod has.
fn is_peers_pod(case: &Case<'_>, ip: IpAddr, is_sender: bool) -> bool {
    let cluster = &case.world.cluster;
    let Some(node) = case.node_of(ip).filter(|node| *node != case.node()) else { return false };
    let is_nodes = cluster.node(node).is_some_and(|node| node.addresses.contains(&ip));
    !is_nodes && (is_sender || case.named((ip, 0).into()).pod.is_some())
}

/// Finds a drop for any other of Cilium's reasons.
pub fn dropped(case: &Case<'_>) -> RuleResult {
    let (loss, notice) = noticed(case)?.or_skip()?;
    // Cilium also drops the flows of a Service that has no endpoints.
    if notice.reason == DropReason::NO_BACKEND && case.usable_endpoints().is_none() {
        return Err(NoDiagnosis::Unexplainable);
    }
    let facts = DroppedByCilium { flow: case.facts(), drop: case.drop_site(loss), notice };
    Ok(Diagnosis::of(facts).scope(if notice.reason.is_intended() {
        Scope::Policy
    } else {
        Scope::Node
    }))
}
