//! The metrics of measured traffic: the node's totals, and the busiest Services and peers.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use prometheus::{IntCounter, IntCounterVec, Opts, Registry};
use tracer_core::model::{
    report::Verdict,
    traffic::Sums,
    traffic_report::{Culprit, Ratio, Remote},
};

use super::{SERVICES_NAMED, distribution::Distribution, gauges::Gauges, listed};

const PEERS_NAMED: usize = 20;

pub struct TrafficMetrics {
    findings: Gauges<4>,
    responses: Distribution,
    round_trips: Distribution,
    lookup_delays: Distribution,
    queue_waits: Distribution,
    requests: IntCounter,
    segments: IntCounter,
    retransmissions: IntCounter,
    resets: IntCounterVec,
    lookups: IntCounter,
    resent_lookups: IntCounter,
    lookup_answers: IntCounterVec,
    service_responses: Gauges<2>,
    peer_round_trips: Gauges<1>,
    peer_loss: Gauges<1>,
}

fn seconds(ns: u64) -> f64 {
    Duration::from_nanos(ns).as_secs_f64()
}

impl TrafficMetrics {
    pub fn new(registry: &Registry) -> Result<Self> {
        let times = |name, help| Distribution::new(registry, name, help);
        let counter = |name, help| listed(registry, IntCounter::new(name, help));
        let counters = |name, help, labels: &[&str]| {
            listed(registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let metrics = Self {
            findings: Gauges::new(
                registry,
                "traffic_findings",
                "Findings about slow backends, resets, loss and queues that are raised.",
                ["cause", "scope", "target_service", "peer"],
            )?,
            responses: times(
                "response_seconds",
                "From a request's last byte to its answer's first.",
            )?,
            round_trips: times(
                "round_trip_seconds",
                "From a SYN to its SYN-ACK, for connections with data.",
            )?,
            lookup_delays: times(
                "dns_delay_seconds",
                "From a lookup's first query to its answer.",
            )?,
            queue_waits: times(
                "queue_wait_seconds",
                "Sampled waits of over 11 ms in the node's queues.",
            )?,
            requests: counter("requests_total", "TCP requests that have ended, in any way.")?,
            segments: counter("segments_total", "TCP segments with data, in both directions.")?,
            retransmissions: counter(
                "retransmissions_total",
                "TCP segments that were sent again.",
            )?,
            resets: counters(
                "resets_total",
                "Resets of connections with data, by their sender and whether they cut a request off.",
                &["sender", "cut_request"],
            )?,
            lookups: counter("dns_lookups_total", "DNS lookups over UDP.")?,
            resent_lookups: counter(
                "dns_resent_lookups_total",
                "DNS lookups that were sent again.",
            )?,
            lookup_answers: counters(
                "dns_answers_total",
                "DNS answers by their response code.",
                &["rcode"],
            )?,
            service_responses: Gauges::new(
                registry,
                "service_response_seconds",
                "The response times in the window, for the busiest address of each of the busiest Services.",
                ["target_service", "statistic"],
            )?,
            peer_round_trips: Gauges::new(
                registry,
                "peer_round_trip_seconds",
                "The median round-trip time in the window, to the lossiest and busiest nodes.",
                ["peer"],
            )?,
            peer_loss: Gauges::new(
                registry,
                "peer_loss_ratio",
                "The share of the packets to those nodes that were lost in the window.",
                ["peer"],
            )?,
        };
        metrics.resets.with_label_values(&["backend", "true"]);
        metrics.lookup_answers.with_label_values(&["NOERROR"]);
        Ok(metrics)
    }

    /// `new` is what has been measured since the last call.
    pub fn update(&mut self, verdict: &Verdict, new: &Sums) {
        self.count(new);
        self.set_findings(verdict);
        let services = verdict.targets.iter().filter_map(|target| {
            let traffic = target.traffic.as_deref()?;
            Some((target.service.as_ref()?, traffic.requests, traffic.response_ns?))
        });
        let busiest =
            services.sorted_by_key(|(_, requests, _)| !requests).unique_by(|(name, ..)| *name);
        self.service_responses.set_sums(busiest.take(SERVICES_NAMED).flat_map(
            |(name, _, times)| {
                [("median", times.median), ("p99", times.p99)]
                    .map(|(statistic, ns)| ([name.to_string(), statistic.into()], seconds(ns)))
            },
        ));
        let nodes = verdict.peers.iter().filter(|peer| matches!(peer.peer, Remote::Node(_)));
        let nodes =
            nodes.k_largest_by_key(PEERS_NAMED, |peer| (peer.lost, peer.sent)).collect_vec();
        self.peer_loss.set_sums(
            nodes
                .iter()
                .map(|it| ([it.peer.to_string()], Ratio { part: it.lost, whole: it.sent }.value())),
        );
        self.peer_round_trips.set_sums(
            nodes
                .iter()
                .filter_map(|it| Some(([it.peer.to_string()], seconds(it.traffic.round_trip_ns?)))),
        );
    }

    fn count(&self, Sums { measures, lookups, waits }: &Sums) {
        self.responses.add(&measures.responses);
        self.round_trips.add(&measures.handshakes);
        self.lookup_delays.add(&lookups.delays);
        self.queue_waits.add(waits);
        self.requests.inc_by(measures.requests);
        self.segments.inc_by(measures.to_server.sent + measures.to_client.sent);
        self.retransmissions.inc_by(measures.to_server.resent + measures.to_client.resent);
        for (reset, count) in &measures.resets {
            self.resets
                .with_label_values(&[reset.by.label(), &reset.cuts_request.to_string()])
                .inc_by(*count);
        }
        self.lookups.inc_by(lookups.count);
        self.resent_lookups.inc_by(lookups.resent);
        for (code, count) in &lookups.codes {
            self.lookup_answers.with_label_values(&[code.to_string()]).inc_by(*count);
        }
    }

    fn set_findings(&mut self, verdict: &Verdict) {
        let findings = verdict.findings.iter().filter(|finding| finding.cause.is_of_traffic());
        self.findings.set_sums(findings.enumerate().map(|(at, finding)| {
            let peer = match &finding.culprit {
                Some(Culprit::Peer(Remote::Node(node))) => Some(node.to_string()),
                _ => None,
            };
            let [service, peer] = [finding.service.as_ref().map(ToString::to_string), peer]
                .map(|name| name.filter(|_| at < SERVICES_NAMED).unwrap_or_default());
            ([finding.cause.to_string(), finding.scope.to_string(), service, peer], 1.0)
        }));
    }
}
