//! Drops that a network policy intended. Policies are not evaluated, since many are CRDs. The place
//! of a drop shows whether a policy made it.

use std::net::SocketAddr;

use itertools::Itertools;

use super::{
    Case, RuleResult,
    case::{Loss, require},
    cilium,
    filtering::{program_hook, programs_at, suspects},
    switch::ended_in_switch,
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
    model::{
        cluster::{FrontendKind, Pod, Policy},
        firewall::Suspect,
        host::Role,
    },
};

/// The policies that select the client for egress, or a backend for ingress.
pub fn selecting_policies<'a>(case: &Case<'a>) -> Vec<&'a Policy> {
    let client = case.flow.pod.as_deref().filter(|_| case.flow.client.link().is_some());
    let of_client = client.into_iter().flat_map(|pod| case.world.cluster.policies_of(pod));
    let all = of_client.filter(|policy| policy.egress).chain(ingress_policies(case));
    all.unique_by(|policy| (&policy.name, policy.kind.as_ref().map(|kind| &kind.resource)))
        .collect()
}

/// The policies that guard the backends whose ingress this node may enforce. That is its own pods',
/// but OVN may enforce any pod's where the packet enters the switch.
fn ingress_policies<'a>(case: &Case<'a>) -> Vec<&'a Policy> {
    let world = case.world;
    let is_in_switch = ended_in_switch(case).is_some();
    let backends = match case.usable_endpoints() {
        Some(all) if is_in_switch && case.flow.backend().is_none() => {
            all.iter().map(|endpoint| endpoint.address).collect()
        }
        _ => vec![case.flow.destination()],
    };
    // Other nodes' pods are not read, but a Service's endpoints have the labels that it selects.
    let pod_at = |backend: &SocketAddr| match world.cluster.pod_with(backend.ip()) {
        Some(pod) => Some(Pod::clone(pod)),
        None => Some(Pod {
            name: case.named(*backend).pod?,
            labels: case.flow.target.service()?.selector.clone(),
            ..Pod::default()
        }),
    };
    let enforced = backends.iter().filter(|backend| is_in_switch || world.is_local(backend.ip()));
    let pods = enforced.filter_map(pod_at).collect_vec();
    let all = world.cluster.state.policies.iter().flatten();
    all.filter(|policy| policy.ingress && pods.iter().any(|pod| policy.selects(pod))).collect()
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
        // A program on an uplink may go on to the policy of the pod that the packet is for.
        let on_pod = loss.hop.role() == Some(Role::Pod)
            || case.world.host.pod_with(loss.hop.tuple().dst.ip()).is_some();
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
    // Where Cilium gives its reason, nothing is left to guess.
    require(cilium::noticed(case)?.is_none())?;
    // A pod's policy never sees the tunnel around its packets.
    let policies =
        if loss.hop.seen.packet.tunnel.is_none() { selecting_policies(case) } else { Vec::new() };
    diagnose(case, loss.hop, PacketEnd::Dropped(drop), policies, (enforcer, sign))
}

fn diagnose(
    case: &Case<'_>,
    last: &Hop,
    end: PacketEnd,
    policies: Vec<&Policy>,
    (enforcer, sign): (Enforcer, PolicySign),
) -> RuleResult {
    let is_proven = sign == PolicySign::Proven;
    // No egress policy applies to the host, so what stops the host too is something else. But a
    // backend's ingress policy may shut the host out, in a place where policy is enforced.
    let may_enforce = sign > PolicySign::None || matches!(enforcer, Enforcer::Switch);
    let host_fails_too = case.world.history.host_dropped.contains(&case.flow.asked.dst)
        && !(may_enforce
            && policies.iter().any(|policy| policy.ingress)
            && !ingress_policies(case).is_empty());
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
