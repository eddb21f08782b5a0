//! One offline page. maud escapes every value, and control characters are spelled out, so
//! names from the cluster stay text.

mod drawing;
mod plots;

use std::{collections::BTreeMap, sync::Arc};

use maud::{DOCTYPE, Markup, PreEscaped, html};
use tracer_core::model::{
    net::FlowId,
    report::{Finding, FlowReport, Outcome, Verdict},
};

use super::{
    printable,
    text::{nanos, route},
};

/// Rows in the table: of failed flows, and of the others.
const MOST_ROWS: usize = 2500;
/// Findings drawn for each node. Further ones are listed.
const MOST_DRAWN: usize = 8;

#[derive(Default)]
pub struct Html {
    failed: BTreeMap<FlowId, Arc<FlowReport>>,
    others: BTreeMap<FlowId, Arc<FlowReport>>,
}

impl Html {
    pub fn flow(&mut self, flow: Arc<FlowReport>) {
        self.failed.remove(&flow.id);
        self.others.remove(&flow.id);
        let rows = if flow.outcome.is_failure() { &mut self.failed } else { &mut self.others };
        if rows.len() < MOST_ROWS {
            rows.insert(flow.id, flow);
        }
    }

    pub fn page(&self, verdicts: &[Verdict]) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'";
                    title { "viptrace: " (itertools::join(verdicts.iter().map(|v| format!("{} {}", v.node, v.status)), ", ")) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { "viptrace report" }
                    @for verdict in verdicts { (self.node(verdict)) }
                    (self.table(verdicts.iter().map(|verdict| verdict.flows).sum()))
                    script { (PreEscaped(include_str!("filter.js"))) }
                }
            }
        };
        page.into_string().lines().map(|line| printable(line) + "\n").collect()
    }

    fn node(&self, verdict: &Verdict) -> Markup {
        let failures =
            self.failed.values().filter(|flow| flow.node == verdict.node).map(|flow| &**flow);
        html! {
            section {
                h2 { (verdict.node) " " span.badge.(verdict.status) { (verdict.status) } }
                p { (verdict.summary) }
                p.dim { (verdict.flows) " flows, " (verdict.failed) " failed, " (verdict.lost) " events lost, in " (nanos(verdict.duration_ns)) }
                @for finding in verdict.findings.iter().take(MOST_DRAWN) { (self.finding(finding)) }
                @for finding in verdict.findings.iter().skip(MOST_DRAWN) { p { code { (finding.cause) } " " (finding.summary) } }
                (plots::times(verdict))
                (plots::loss(verdict))
                @if verdict.failed > 0 || !verdict.changes.is_empty() {
                    h3 { "Timeline" }
                    (drawing::timeline(failures, verdict))
                    ul { @for change in &verdict.changes { li { span.dim { (nanos(change.at_ns)) } " " (change.what) } } }
                }
                @for note in &verdict.not_seen { p.dim { "Not seen: " (note) } }
            }
        }
    }

    fn finding(&self, finding: &Finding) -> Markup {
        html! {
            article {
                h3 {
                    code { (finding.cause) } " "
                    span.dim { "scope " (finding.scope) @if finding.culprit.is_none() { ", flows: " (finding.count) } @if !finding.certain { ", not certain" } }
                }
                p { (finding.summary) }
                dl { dt { "next" } dd { @for step in &finding.next { div { code { (step.line) } } } } }
                @if let Some(flow) = &finding.example {
                    (drawing::path(flow))
                    @if let Some(working) = self.most_like(flow) { (drawing::path(working)) }
                }
                dl {
                    dt { "seen" } dd { (finding.seen) }
                    dt { "expected" } dd { (finding.expected) }
                    dt { "evidence" } dd { @for line in &finding.evidence { div { (line) } } }
                }
            }
        }
    }

    /// The working flow that is best to compare a failure with.
    fn most_like(&self, flow: &FlowReport) -> Option<&FlowReport> {
        let working = self
            .others
            .values()
            .filter(|other| other.outcome == Outcome::Delivered && !other.hops.is_empty());
        let unlike = |other: &FlowReport| {
            [
                other.client != flow.client,
                other.dst.is_ipv4() != flow.dst.is_ipv4(),
                other.service != flow.service,
                other.node != flow.node,
                other.proto != flow.proto,
            ]
        };
        working.map(|other| &**other).min_by_key(|other| unlike(other))
    }

    fn table(&self, all: u64) -> Markup {
        let rows = self.failed.len() + self.others.len();
        html! {
            section {
                h2 { "Flows" }
                p {
                    input #filter type="search" placeholder="Filter by any words" aria-label="Filter the flows";
                    " " span #shown { (rows) } " of " (rows) " shown"
                    @if (rows as u64) < all { span.dim { ". The table stops there; " code { "-o json" } " has all " (all) "." } }
                }
                table {
                    thead { tr { @for name in ["Node", "At", "Flow", "Process", "Backend", "Outcome", "Cause"] { th { (name) } } } }
                    tbody {
                        @for flow in self.failed.values().chain(self.others.values()) {
                            tr {
                                td { (flow.node) } td { (nanos(flow.at_ns)) } td { (route(flow)) }
                                td { @if let Some(process) = &flow.process { (process.name) } }
                                td { @if let Some(backend) = flow.backend { (backend) } }
                                td.bad[flow.outcome.is_failure()] { (flow.outcome) }
                                td { @if let Some(cause) = flow.cause { code { (cause) } } }
                            }
                        }
                    }
                }
            }
        }
    }
}
