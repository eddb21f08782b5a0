//! Failures that are no fault, although a rule would name one.

use crate::{
    facts::Diagnosis,
    flows::{DropKind, Failure, Flow, Path},
    model::{
        cause::{AbsorbedBy, Cause, RuleLag},
        net::{Protocol, Time},
        service::EndpointState,
    },
    rules::Case,
    world::{Part, World},
};

/// Why a failed flow makes no finding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Excuse {
    /// The proxy was still applying a change to its Service.
    RuleLag,
    PodEnded,
    /// The user asked to ignore its cause.
    Ignored,
}

/// Whether the flow failed only because its client's or its backend's pod had ended. Such packets
/// find no neighbour or route, and that is no fault.
pub fn is_after_pod_ended(case: &Case<'_>, diagnosis: Option<&Diagnosis>) -> bool {
    let is_symptom = diagnosis.is_none_or(|diagnosis| match diagnosis.cause.traits().absorbed_by {
        AbsorbedBy::EndedPod | AbsorbedBy::Either => true,
        AbsorbedBy::NodeState | AbsorbedBy::Nothing => false,
    });
    let notice = case.loss().and_then(|loss| loss.drop.notice);
    let is_symptom = is_symptom || notice.is_some_and(|notice| notice.reason.follows_ended_pod());
    let ended = |ip| case.world.had_ended(ip, case.flow.last_seen);
    let was_for_it = case.furthest().is_some_and(|path| ended(path.last().tuple().dst.ip()))
        || case.flow.backend_delisted.is_some();
    let never_left_it = case.request.is_none_or(|path| path.hops().next().is_none());
    let stalled = matches!(case.failure, Failure::Stalled(_));
    is_symptom && (was_for_it || ((never_left_it || stalled) && ended(case.flow.asked.src.ip())))
}

/// Whether it is a probe of a peer, at an endpoint that has since ceased to be ready.
pub fn is_to_departed_endpoint(flow: &Flow, world: &World) -> bool {
    let is_ready = || {
        let service = world.cluster.service(&flow.target.service()?.name)?;
        Some(service.endpoint_at(flow.asked.dst.ip())?.state == EndpointState::Ready)
    };
    flow.probed_peer.is_some() && flow.last_answer().is_none() && is_ready() != Some(true)
}

/// Whether a queue only drops some packets of a working flow, as a traffic shaper should. It is a
/// fault if one segment never gets through.
pub fn is_only_shaped(case: &Case<'_>) -> bool {
    const STUCK_AFTER_COPIES: u32 = 6;
    let working = match case.failure {
        Failure::Stalled(direction) => {
            case.flow.stall(direction).is_some_and(|stall| stall.copies < STUCK_AFTER_COPIES)
        }
        Failure::Silent => {
            case.flow.proto() == Protocol::Udp
                && case.flow.lookups.is_empty()
                && case.flow.last_answer().is_some()
        }
        _ => false,
    };
    let queued =
        |path: &Path| path.fatal_drop().is_some_and(|hop| hop.dropped == Some(DropKind::Queue));
    working
        && case.flow.paths.iter().any(queued)
        && case.loss().is_none_or(|loss| loss.kind == DropKind::Queue)
}

/// Whether the failure came in the time that a proxy takes to apply a change to a Service.
/// `sent` is when the failed packet was sent.
pub fn is_rule_lag(case: &Case<'_>, cause: Cause, sent: Time) -> bool {
    let (flow, lag) = (case.flow, &case.world.lag);
    let Some(name) = flow.target.service().map(|service| &service.name) else { return false };
    // A proxy refuses a Service until it has learnt of its first endpoint. It does not let it pass.
    let may_lack_endpoints = || {
        (case.loss().is_some() || flow.refusal(None).is_some() || flow.paths.is_empty())
            && !name.is_api_service()
            && lag.was_stamped(name, Part::Endpoints, sent)
    };
    let rules_changed =
        || sent < flow.rules_changed || lag.needed_new_rules(name, sent) || may_lack_endpoints();
    let backend = flow.backend().map(|backend| backend.ip());
    let remembered = || lag.is_remembered(name, backend) && rules_are_current(case);
    match cause.traits().rule_lag {
        RuleLag::Never => false,
        RuleLag::NewRules => rules_changed(),
        RuleLag::NewVip => backend.is_none() && rules_changed(),
        RuleLag::Hidden => {
            backend.is_none() && (rules_changed() || lag.was_listed(name, None, sent))
        }
        // A connection keeps the backend that its first packet got.
        RuleLag::OldEndpoint => {
            lag.was_listed(name, backend, flow.started) || rules_changed() || remembered()
        }
        // No proxy deletes a TCP entry. On a busy node a new connection meets one now and then.
        RuleLag::OldEntry if flow.proto().has_handshake() => {
            backend.is_some()
                && (lag.was_listed(name, backend, flow.started)
                    || (case.world.mode.is_monitor() && lag.is_remembered(name, backend)))
                || rules_changed()
        }
        // A trace may end before it is known whether the proxy deletes the entry.
        RuleLag::OldEntry => {
            case.world.mode.is_monitor()
                && flow.backend_was_listed
                && lag.was_listed(name, backend, sent)
        }
    }
}

/// Whether netfilter has this Service's endpoints, and no longer the flow's backend. A connection
/// still gets there if it has the ports of one that failed, whose conntrack entry lives on.
fn rules_are_current(case: &Case<'_>) -> bool {
    let (Ok(Some(rules)), Some(usable)) =
        (case.ruleset(case.node_netns()), case.usable_endpoints())
    else {
        return false;
    };
    !rules.translates_to(case.flow.destination())
        && usable.iter().any(|endpoint| rules.translates_to(endpoint.address))
}
