//! Flows that left this node, and failed beyond it.

use super::{
    Case, NoDiagnosis, RuleResult,
    case::{OrSkip, require},
    departure::doubts,
    filtering::programs_at,
};
use crate::{
    facts::{
        Diagnosis,
        departure::Doubt,
        silence::{Departure, LastSeen, NoReply, RejectedRemotely, ReplyUnacknowledged},
    },
    flows::{Client, Direction, Failure},
    model::{cause::Scope, observation::Hook, packet::Kind, query::ProgramHook},
};

pub fn rejected_remotely(case: &Case<'_>) -> RuleResult {
    let Some(Kind::Icmp(icmp)) = case.reply.map(|reply| reply.kind()) else {
        return Err(NoDiagnosis::OtherRule);
    };
    require(
        case.request.is_some_and(|request| request.exit().is_some())
            && !case.world.is_local(icmp.sender),
    )?;
    let peer = case.node_of(icmp.sender).map(Into::into);
    Ok(Diagnosis::of(RejectedRemotely { flow: case.facts(), error: icmp, peer }))
}

pub fn no_reply(case: &Case<'_>) -> RuleResult {
    let (flow, world) = (case.flow, case.world);
    require(matches!(case.failure, Failure::Silent | Failure::Stalled(_)))?;
    if flow.client == Client::External
        && (case.reply.is_some() || case.failure == Failure::Stalled(Direction::Reply))
    {
        require(case.reply.is_none_or(|reply| reply.exit().is_some()))?;
        return Ok(Diagnosis::of(ReplyUnacknowledged {
            flow: case.facts(),
            client: case.named(flow.asked.src),
            client_node: case.node_of(flow.asked.src.ip()).map(Into::into),
        }));
    }
    // A reply that arrived and was then lost on this node is not silence.
    require(case.reply.is_none())?;
    let exit = case.request.and_then(|request| request.exit());
    let entry = case.request.and_then(|request| request.entry());
    let last_seen = match (case.failure, exit, entry) {
        (Failure::Stalled(direction), ..) => {
            let stall = flow.stall(direction).or_skip()?;
            LastSeen::Resent { copies: stall.copies, during: stall.last - stall.first }
        }
        (_, Some(exit), _) => LastSeen::Leaving(Departure::by(exit)),
        (_, None, Some(entry)) => LastSeen::EnteringPod { link: entry.interface().into() },
        (_, None, None) => return Err(NoDiagnosis::OtherRule),
    };
    let xdp = programs_at(case, exit.and_then(|exit| exit.index()).map(ProgramHook::Xdp))?;
    let backend = flow.destination().ip();
    let leaving = case.request.zip(exit).filter(|_| matches!(last_seen, LastSeen::Leaving(_)));
    let doubts = leaving.map_or(Ok(Vec::new()), |(request, exit)| doubts(case, request, exit))?;
    let sees_drops = world.hooks.contains(&Hook::Drop);
    // Without the drop hook, the reply may have been dropped as it came in.
    let is_certain = doubts.is_empty() && sees_drops;
    let scope =
        if doubts.iter().any(Doubt::is_suspicious) { Scope::Unknown } else { Scope::Network };
    Ok(Diagnosis::of(NoReply {
        flow: case.facts(),
        last_seen,
        doubts,
        peer: case.node_of(backend).filter(|node| *node != case.node()).map(Into::into),
        local_pod: world.host.pod_with(backend).map(|pod| case.place(pod.netns)),
        xdp_program: xdp.and_then(|programs| programs.first().cloned()),
        sees_drops,
    })
    .scope(scope)
    .certain(is_certain))
}
