//! Prometheus metrics. No label holds a pod or an address, and each has a limit on its values, so a
//! node has under 1,000 series whatever its traffic.

mod distribution;
mod gauges;
mod traffic;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use prometheus::{
    GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry,
    TextEncoder, core::Collector, exponential_buckets,
};
use strum::VariantArray;
use tracer_core::model::{
    observation::Hook,
    report::{FlowReport, MonitorStatus, Outcome, Status},
};

use self::{gauges::Gauges, traffic::TrafficMetrics};

const DROP_REASONS: usize = 100;
const SERVICES_NAMED: usize = 40;

/// The part of the metrics that the HTTP server has.
#[derive(Clone)]
pub struct MetricsPage {
    registry: Registry,
    status: IntGaugeVec,
}

impl MetricsPage {
    pub fn set_status(&self, now: Status) {
        for status in Status::VARIANTS {
            self.status.with_label_values(&[status.to_string()]).set((*status == now).into());
        }
    }

    pub fn text(&self) -> Result<String> {
        Ok(TextEncoder::new().encode_to_string(&self.registry.gather())?)
    }
}

pub struct Metrics {
    pub page: MetricsPage,
    findings: Gauges<3>,
    traffic: TrafficMetrics,
    flows: IntCounterVec,
    drops: IntCounterVec,
    handshakes: Histogram,
    lost: IntCounter,
    dropped_lines: IntCounterVec,
    hooks: IntGaugeVec,
    node: IntGaugeVec,
    /// It has no labels, and no series while there is no state.
    state_age: GaugeVec,
    /// The count of each reason that has a series of its own.
    reasons: BTreeMap<String, u64>,
}

fn listed<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> Result<C> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}

impl Metrics {
    pub fn new() -> Result<Self> {
        let registry = Registry::new_custom(Some("viptrace".into()), None)?;
        let gauges = |name, help, labels: &[&str]| {
            listed(&registry, IntGaugeVec::new(Opts::new(name, help), labels))
        };
        let counters = |name, help, labels: &[&str]| {
            listed(&registry, IntCounterVec::new(Opts::new(name, help), labels))
        };
        let handshakes = HistogramOpts::new(
            "handshake_seconds",
            "From a delivered flow's first packet to its first answer.",
        );
        let state_age =
            Opts::new("cluster_state_age_seconds", "Zero while cluster state is current.");
        let status =
            gauges("status", "One for the node's status, zero for the others.", &["status"])?;
        let metrics = Self {
            traffic: TrafficMetrics::new(&registry)?,
            findings: Gauges::new(
                &registry,
                "finding_flows",
                "Flows in the window behind each finding that is raised.",
                ["cause", "scope", "target_service"],
            )?,
            flows: counters("flows_total", "Flows by outcome and cause.", &["outcome", "cause"])?,
            drops: counters(
                "drops_total",
                "Drops on the node and in its pods, harmless ones too.",
                &["reason"],
            )?,
            handshakes: listed(
                &registry,
                Histogram::with_opts(handshakes.buckets(exponential_buckets(0.000125, 2.0, 16)?)),
            )?,
            lost: listed(
                &registry,
                IntCounter::new("lost_events_total", "Events that a full ring or table cost."),
            )?,
            dropped_lines: counters(
                "dropped_lines_total",
                "Lines of output that were dropped, because nobody was reading them.",
                &["stream"],
            )?,
            hooks: gauges("hook_attached", "One for each hook that is attached.", &["hook"])?,
            node: gauges("node_info", "Always one. Its label names the node.", &["node_name"])?,
            state_age: listed(&registry, GaugeVec::new(state_age, &[]))?,
            reasons: BTreeMap::new(),
            page: MetricsPage { registry, status },
        };
        metrics.page.set_status(Status::Unknown);
        metrics.flows.with_label_values(&["delivered", ""]);
        Ok(metrics)
    }

    pub fn set_node(&self, name: &str) {
        self.node.with_label_values(&[super::printable(name)]).set(1);
    }

    pub fn set_hooks(&self, attached: &[Hook]) {
        for hook in Hook::USUAL.iter().chain(attached) {
            self.hooks.with_label_values(&[hook.to_string()]).set(attached.contains(hook).into());
        }
    }

    /// Counts flows like this one.
    pub fn count(&self, flow: &FlowReport, count: usize, handshakes_ns: &[u64]) {
        let cause = flow.cause.map(|cause| cause.to_string()).unwrap_or_default();
        self.flows.with_label_values(&[flow.outcome.to_string(), cause]).inc_by(count as u64);
        let histogram = self.handshakes.local();
        for time in handshakes_ns.iter().filter(|_| flow.outcome == Outcome::Delivered) {
            histogram.observe(Duration::from_nanos(*time).as_secs_f64());
        }
    }

    /// `state_age` is None while there is no cluster state.
    pub fn update(
        &mut self,
        MonitorStatus { verdict, lost, measured, .. }: &MonitorStatus,
        state_age: Option<u64>,
    ) {
        self.page.set_status(verdict.status);
        self.lost.inc_by(lost.saturating_sub(self.lost.get()));
        match state_age {
            Some(age) => self.state_age.with_label_values::<&str>(&[]).set(age as f64),
            None => self.state_age.reset(),
        }
        self.set_drops(&verdict.drops);
        self.traffic.update(verdict, measured);
        let failures = verdict.findings.iter().filter(|finding| !finding.cause.is_of_traffic());
        self.findings.set_sums(failures.enumerate().map(|(at, finding)| {
            let service = finding.service.as_ref().filter(|_| at < SERVICES_NAMED);
            let service = service.map(ToString::to_string).unwrap_or_default();
            ([finding.cause.to_string(), finding.scope.to_string(), service], finding.count as f64)
        }));
    }

    pub fn set_dropped_lines(&self, stdout: u64, stderr: u64) {
        for (stream, total) in [("stdout", stdout), ("stderr", stderr)] {
            let counter = self.dropped_lines.with_label_values(&[stream]);
            counter.inc_by(total.saturating_sub(counter.get()));
        }
    }

    fn set_drops(&mut self, drops: &BTreeMap<String, u64>) {
        let mut other = 0;
        for (reason, count) in drops {
            if self.reasons.len() < DROP_REASONS || self.reasons.contains_key(reason) {
                let before = self.reasons.insert(reason.clone(), *count).unwrap_or(0);
                self.drops.with_label_values(&[reason]).inc_by(count.saturating_sub(before));
            } else {
                other += count;
            }
        }
        if other > 0 {
            let counter = self.drops.with_label_values(&["other"]);
            counter.inc_by(other.saturating_sub(counter.get()));
        }
    }
}
