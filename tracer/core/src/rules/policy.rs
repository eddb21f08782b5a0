//! Drops that a network policy intended. Policies are not evaluated, since many are CRDs. The place
//! of a drop shows whether a policy made it.

use itertools::Itertools;

use super::{
    Case, RuleResult,
    case::{Loss, require},
    filtering::{program_hook, programs_at, suspects},
    switch::{ended_in_switch, possible_backends},
};
use crate::{
    datapath::{Purpose, is_policy_program},
    facts::{
        Diagnosis,
        filtering::RuleSearch,
        policy::{Enforcer, OutsideSourceRanges, PolicyDrop, PolicyTarget},
        switch::PacketEnd,
    },
    flows::{Direction, DropKind, Hop},
    model::{cluster::FrontendKind, firewall::Suspect, host::Role, service::Name},
};

/// The NetworkPolicies that select the client for egress, or a backend here for ingress.
fn selecting_policies<'a>(case: &Case<'a>) -> Vec<&'a Name> {
    let (flow, world) = (case.flow, case.world);
    let client = flow.pod.as_deref().filter(|_| flow.client.link().is_some());
    let backends = possible_backends(case)
        .into_iter()
        .map(|backend| backend.ip())
        .filter(|ip| world.is_local(*ip));
    let egress = client
        .into_iter()
        .flat_map(|pod| world.cluster.policies_of(pod))
        .filter(|policy| policy.egress);
    let ingress = backends
        .filter_map(|ip| world.cluster.pod_with(ip))
        .flat_map(|pod| world.cluster.policies_of(pod))
        .filter(|policy| policy.ingress);
    egress.chain(ingress).map(|policy| &policy.name).unique_by(|name| name.as_str()).collect()
}

/// What the place of a drop says about policy. The weakest comes first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum PolicySign {
    None,
    /// A CNI enforces policy there, and drops packets for other reasons too.
    Possible,
    /// Nothing but policy is enforced there.
    Proven,
}

fn enforcer(case: &Case<'_>, loss: Loss<'_>) -> RuleResult<(Enforcer, PolicySign)> {
    if loss.kind.is_by_program() {
        let programs = programs_at(case, program_hook(loss))?;
        let is_known =
            programs.is_some_and(|names| names.iter().any(|name| is_policy_program(name)));
        let on_pod = loss.hop.role() == Some(Role::Pod);
        let sign = if is_known && on_pod { PolicySign::Possible } else { PolicySign::None };
        return Ok((
            Enforcer::Programs(programs.map(|names| names.iter().cloned().collect())),
            sign,
        ));
    }
    let suspects = suspects(case, loss)?;
    let rules = suspects.as_known().map_or(&[][..], Vec::as_slice);
    let may_be_policy = |rule: &Suspect<'_>| {
        !rule.is_default && matches!(Purpose::of(rule), Purpose::Policy | Purpose::Other)
    };
    require(rules.is_empty() || rules.iter().any(may_be_policy))?;
    let sign = match rules.iter().filter(|rule| Purpose::of(rule) == Purpose::Policy).count() {
        0 => PolicySign::None,
        count if count < rules.len() => PolicySign::Possible,
        _ => PolicySign::Proven,
    };
    Ok((Enforcer::Netfilter(RuleSearch::of(&suspects)), sign))
}

pub fn policy_drop(case: &Case<'_>) -> RuleResult {
    if let Some(ended) = ended_in_switch(case) {
        // A switch looks inside its own tunnels.
        let enforcer = (Enforcer::Switch, PolicySign::None);
        return diagnose(case, ended.port, ended.facts(case), selecting_policies(case), enforcer);
    }
    let loss =
        case.loss_of(|kind| matches!(kind, DropKind::Netfilter(_)) || kind.is_by_program())?;
    require(loss.netns == case.node_netns())?;
    let ((enforcer, sign), drop) = (enforcer(case, loss)?, case.drop_site(loss));
    if let Some((service, _, FrontendKind::LoadBalancer)) = case.frontend()
        && !service.source_ranges.is_empty()
        && !service.source_ranges.iter().any(|range| range.contains(&case.flow.asked.src.ip()))
    {
        let (flow, ranges) = (case.facts(), service.source_ranges.iter().copied().collect());
        return Ok(Diagnosis::of(OutsideSourceRanges { flow, drop, ranges, enforcer }));
    }
    // A pod's policy never sees the tunnel around its packets.
    let policies =
        if loss.hop.seen.packet.tunnel.is_none() { selecting_policies(case) } else { Vec::new() };
    diagnose(case, loss.hop, PacketEnd::Dropped(drop), policies, (enforcer, sign))
}

fn diagnose(
    case: &Case<'_>,
    last: &Hop,
    end: PacketEnd,
    policies: Vec<&Name>,
    (enforcer, sign): (Enforcer, PolicySign),
) -> RuleResult {
    let is_proven = sign == PolicySign::Proven;
    // No pod policy applies to the host, so what stops the host too is something else.
    let host_fails_too = case.world.history.host_dropped.contains(&case.flow.asked.dst);
    require(is_proven || ((sign > PolicySign::None || !policies.is_empty()) && !host_fails_too))?;
    let is_reply = case.furthest().is_some_and(|path| path.direction == Direction::Reply);
    let address = if is_reply { last.tuple().src } else { last.tuple().dst };
    // What a switch translates the VIP to before it drops a packet is not seen.
    let is_hidden =
        last.on_switch_port && address == case.flow.asked.dst && case.flow.target.is_virtual();
    let seen_as = if is_hidden {
        PolicyTarget::OneOf(case.endpoints())
    } else {
        PolicyTarget::Address(address)
    };
    let were_read = case.world.cluster.state.policies.is_some();
    let policies = were_read.then(|| policies.into_iter().cloned().collect());
    let facts = PolicyDrop { flow: case.facts(), end, seen_as, is_proven, policies, enforcer };
    Ok(Diagnosis::of(facts).certain(is_proven))
}
