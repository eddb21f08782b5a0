//! DNS failures: the query reached the resolver, and got an error or no answer.

use super::{Case, RuleResult, case::require, contrast::MOMENT};
use crate::{
    facts::{
        Diagnosis,
        dns::{DnsFailure, LookupFailure, Upstream},
    },
    flows::Failure,
};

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
    Ok(Diagnosis::of(DnsFailure { resolver: case.named(resolver), pod, symptom, upstream }))
}
