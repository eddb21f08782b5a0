//! `backend_slow`: one backend answers far later than the Service's others, or not at all.

use std::time::Duration;

use itertools::Itertools;

use super::{Backend, TrafficFinding, TrafficTally};
use crate::{
    facts::{Diagnosis, traffic::slow::BackendSlow},
    model::{
        histogram::Histogram,
        threshold::{Share, Thresholds},
    },
    world::World,
};

/// The number of answers that the other backends must have given, to be compared with.
const ANSWERS_TO_COMPARE: u64 = 3;
/// If this share of the quick backends' requests is slow too, slow requests are normal here.
const SLOW_EVERYWHERE: Share = Share::percent(15);

/// What came of one backend's requests.
struct Times {
    answers: Histogram,
    given_up: Histogram,
    streams: u64,
}

impl Times {
    fn of(backend: &Backend<'_>, limits: &Thresholds) -> Self {
        let measures = &backend.sums.measures;
        // A client's timer starts a little before its request's last byte is sent.
        let given_up = measures.given_up.from(limits.give_up_time.mul_f64(0.95));
        Self { answers: measures.server_times.clone(), given_up, streams: measures.streams }
    }

    fn count(&self) -> u64 {
        self.answers.count().saturating_add(self.given_up.count())
    }

    fn median(&self) -> Option<Duration> {
        let mut all = self.answers.clone();
        all.merge(&self.given_up);
        all.median()
    }

    /// The requests that took at least `limit`. One that was given up counts unless the other
    /// backends take about as long as its client waited.
    fn slow(&self, limit: Duration, usual: Duration) -> u64 {
        let late = self.answers.from(limit).count().saturating_sub(self.streams);
        late.saturating_add(self.given_up.from(usual.saturating_mul(2)).count())
    }
}

pub fn find(tally: &TrafficTally, limits: &Thresholds, world: &World) -> Vec<TrafficFinding> {
    // The kubelet's quick probes reach only this node's backends, so each kind of client is apart.
    let clients = tally.rows.keys().map(|key| key.client).sorted().dedup();
    let groups = clients
        .flat_map(|client| tally.backends(|key| key.judged.slowness && key.client == client));
    groups.flat_map(|backends| in_service(&backends, limits, world)).collect()
}

fn in_service(backends: &[Backend<'_>], limits: &Thresholds, world: &World) -> Vec<TrafficFinding> {
    let timed = backends.iter().filter_map(|backend| {
        let times = Times::of(backend, limits);
        Some((times.median()?, times, backend))
    });
    let timed = timed.sorted_by_key(|(median, ..)| *median).collect_vec();
    // A slow backend is in the upper half, so this is the lower median of all but itself.
    let Some(middle) = timed.len().checked_sub(2).map(|last| last / 2) else { return Vec::new() };
    let usual = timed[middle].0;
    let limit = limits.slow_time.max(usual.saturating_mul(limits.slow_factor));
    let is_slow = |times: &Times| times.slow(limit, usual) > times.count() / 2;
    let quick = || timed.iter().map(|(_, times, _)| times).filter(|times| !is_slow(times));
    let total = |of: &dyn Fn(&Times) -> u64| quick().map(of).fold(0, u64::saturating_add);
    let (answers, slow_too) = (total(&|it| it.answers.count()), total(&|it| it.slow(limit, usual)));
    let unanswered = total(&|times| times.given_up.count());
    if answers < ANSWERS_TO_COMPARE
        || SLOW_EVERYWHERE.is_reached(slow_too.max(unanswered), total(&Times::count))
    {
        return Vec::new();
    }
    let finding = |(_, times, backend): &(Duration, Times, &Backend<'_>)| {
        let slow = times.slow(limit, usual);
        // One busy client on a kept connection can bury a backend's long polls in quick requests.
        let stands_out = slow > slow_too.saturating_mul(2) / quick().count() as u64;
        (is_slow(times) && stands_out && slow >= limits.slow_requests.into()).then(|| {
            let facts = BackendSlow {
                subject: backend.subject(),
                backend: backend.named(),
                node: backend.names.node.clone(),
                slow,
                requests: times.count(),
                server_time: times.answers.from(limit).median(),
                given_up: times.given_up.median().map(|time| (times.given_up.count(), time)),
                round_trip: backend.sums.measures.round_trip(),
                has_handshakes: backend.sums.measures.handshakes.count() > 0,
                retransmissions: backend.sums.measures.to_server.resent,
                others: timed.len() - 1,
                usual,
            };
            backend.finding(&Diagnosis::of(facts), slow, world)
        })
    };
    timed[middle + 1..].iter().rev().filter_map(finding).collect()
}
