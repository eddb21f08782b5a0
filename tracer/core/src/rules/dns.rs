//! DNS failures: a query got an error or no answer, by the resolver's fault or the network's.

use std::time::Duration;

use super::{Case, RuleResult, case::require, contrast::MOMENT};
use crate::{
    facts::{
        Diagnosis,
        dns::{DnsFailure, LookupFailure, Upstream},
        traffic::loss::LostLookup,
    },
    flows::{Failure, Lookup, Path},
    model::traffic_report::Remote,
};

/// The number of like queries without an answer from which that is the resolver's habit, even on a
/// path that loses packets.
const HABIT: u32 = 3;

/// A lookup to a resolver elsewhere that went unanswered, though the resolver answers such queries.
pub fn lost_lookup(case: &Case<'_>) -> RuleResult {
    let (flow, resolver) = (case.flow, case.flow.destination());
    require(!flow.lookups.is_empty() && flow.lookup_error().is_none())?;
    require(matches!(case.failure, Failure::Silent | Failure::Lookup))?;
    require(
        flow.requests().any(|path| path.exit().is_some()) && !case.world.is_local(resolver.ip()),
    )?;
    require(flow.paths.iter().all(|path| Path::fatal_drop(path).is_none()))?;
    require(match flow.lookups.iter().position(|lookup| lookup.answer.is_none()) {
        Some(at) => is_by_chance(case, at),
        None => flow.lookups.iter().any(Lookup::was_lost),
    })?;
    Ok(Diagnosis::of(LostLookup { resolver: case.named(resolver) }))
}

/// Whether other lookups show that this unanswered one was lost, and not left out by the resolver.
fn is_by_chance(case: &Case<'_>, at: usize) -> bool {
    let (flow, history) = (case.flow, &case.world.history);
    let (lookup, ip) = (&flow.lookups[at], flow.destination().ip());
    let like_it = history.traffic.results(&flow.query_kind(at));
    let remote = case.node_of(ip).map_or(Remote::Address(ip), |node| Remote::Node(node.into()));
    let still_answers =
        history.resolvers.get(&ip).is_some_and(|it| it.last + MOMENT >= lookup.sent);
    if history.traffic.is_lossy(&remote, lookup.sent) {
        return still_answers && (like_it.answered > 0 || like_it.unanswered < HABIT);
    }
    // A client with a socket for each type asks two queries that look alike. If the resolver ignores
    // one type, half of them go unanswered.
    let is_half = flow.lookups.len() == 1 && 3 * like_it.unanswered >= 2 * like_it.answered;
    let was_answered_since = like_it.last_answer + Duration::from_millis(100) >= lookup.sent;
    like_it.answered > 0 && was_answered_since && lookup.sends == 1 && !is_half
}

pub fn dns_failure(case: &Case<'_>) -> RuleResult {
    let (flow, world) = (case.flow, case.world);
    require(!flow.lookups.is_empty() && case.loss().is_none())?;
    let resolver = flow.destination();
    let here = world.is_local(resolver.ip());
    // The resolver is blamed for silence only if the query is known to have reached it.
    let answered = [&world.history.resolvers, &world.history.reached]
        .map(|answers| answers.get(&resolver.ip()).map(|span| span.last));
    let reached = here
        || answered.into_iter().flatten().any(|time| time + MOMENT >= flow.started)
            && flow.last_answer().is_none();
    require(
        case.failure == Failure::Lookup
            || (case.failure == Failure::Silent && case.reply.is_none() && reached),
    )?;

    let symptom = match flow.lookup_error() {
        Some((code, delay)) => LookupFailure::Error { code, delay },
        None => {
            let unanswered = flow.lookups.iter().filter(|lookup| lookup.answer.is_none());
            let ids = unanswered.map(|lookup| lookup.id).collect();
            LookupFailure::Unanswered { ids, of_queries: flow.lookups.len() }
        }
    };
    let its_link = world.host.pod_with(resolver.ip()).map(|pod| pod.link);
    let upstream = match world.history.upstream.get(&its_link) {
        _ if !here => Upstream::Elsewhere(case.node_of(resolver.ip()).map(Into::into)),
        Some(failed) => Upstream::Failed(failed.clone()),
        None => Upstream::NoFailureSeen,
    };
    let pod = world.cluster.pod_with(resolver.ip()).map(|pod| pod.name.clone());
    // One query that another host leaves unanswered may as well have been lost on the way.
    let unanswered = flow.lookups.iter().enumerate().find(|(_, lookup)| lookup.answer.is_none());
    let is_repeated = unanswered.is_none_or(|(at, lookup)| {
        let like_it = world.history.traffic.results(&flow.query_kind(at));
        lookup.sends > 1 || (like_it.unanswered > 1 && like_it.last_answer < lookup.sent)
    });
    let is_certain = here || is_repeated || flow.lookup_error().is_some();
    let facts = DnsFailure {
        node: case.node().into(),
        resolver: case.named(resolver),
        pod,
        symptom,
        upstream,
    };
    Ok(Diagnosis::of(facts).certain(is_certain))
}
