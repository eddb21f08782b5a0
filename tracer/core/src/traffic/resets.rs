//! `connection_reset`: requests are reset before any answer.

use itertools::Itertools;

use super::{Backend, TrafficFinding, TrafficTally};
use crate::{
    facts::{Diagnosis, traffic::resets::ConnectionReset},
    model::{
        cause::Scope,
        threshold::Thresholds,
        traffic::{Reset, ResetSender},
        traffic_report::Ratio,
    },
    world::World,
};

/// A backend's resets that cut a request off, each kind with its count.
fn of_requests<'a>(backend: &'a Backend<'_>) -> impl Iterator<Item = (&'a Reset, u64)> + Clone {
    let resets = backend.sums.measures.resets.iter().filter(|(reset, _)| reset.cuts_request);
    resets.map(|(reset, count)| (reset, *count))
}

fn ratio(backend: &Backend<'_>) -> Ratio {
    let part = of_requests(backend).fold(0, |sum: u64, (_, count)| sum.saturating_add(count));
    Ratio { part, whole: backend.sums.measures.requests.max(part) }
}

pub fn find(tally: &TrafficTally, limits: &Thresholds, world: &World) -> Vec<TrafficFinding> {
    let mut found = Vec::new();
    for backends in tally.backends(|key| key.judged.resets) {
        let ratios = backends.iter().map(ratio).collect_vec();
        let sum = |of: fn(&Ratio) -> u64| ratios.iter().map(of).fold(0, u64::saturating_add);
        let (all_reset, all_requests) = (sum(|it| it.part), sum(|it| it.whole));
        for (backend, reset @ Ratio { part, whole }) in backends.iter().zip(ratios.iter().copied())
        {
            if part < limits.reset_requests.into() || !limits.reset_share.is_reached(part, whole) {
                continue;
            }
            let by_sender = of_requests(backend).map(|(reset, count)| (reset.by, count));
            let senders = by_sender.into_grouping_map().reduce(|a, _, b| a.saturating_add(b));
            let senders = senders.into_iter().sorted_by_key(|(by, count)| (!count, *by));
            let senders = senders.collect_vec();
            let Some(&(by, _)) = senders.first() else { continue };
            let reasons = of_requests(backend).filter_map(|(reset, _)| reset.reason.clone());
            let reasons = reasons.unique().collect_vec();
            // The kernel gives a reason only for a reset of its TCP, and not for a firewall's.
            let is_certain = by != ResetSender::BackendsHost || !reasons.is_empty();
            let facts = ConnectionReset {
                subject: backend.subject(),
                backend: backend.named(),
                backends_node: backend.names.node.clone(),
                node: world.run.node.clone(),
                reset,
                senders,
                reasons,
                round_trip: backend.sums.measures.round_trip(),
                others: Ratio { part: all_reset - part, whole: all_requests - whole },
            };
            let is_on_path = matches!(by, ResetSender::Node | ResetSender::Between);
            let scope = if is_on_path { Scope::Network } else { Scope::Service };
            let diagnosis = Diagnosis::of(facts).scope(scope).certain(is_certain);
            found.push(backend.finding(&diagnosis, part, world));
        }
    }
    found
}
