//! The verdict's measured traffic as text: a table for each Service, with a row for each backend.

use std::{cmp::Reverse, net::SocketAddr};

use anstyle::Style;
use itertools::Itertools;
use tracer_core::model::{
    report::{TargetResult, Verdict},
    service::Name,
    traffic_report::{Culprit, DnsReport, Percentiles, Ratio, TrafficReport},
};

use super::{Page, text::nanos};

const MOST_TABLES: usize = 5;
const MOST_ROWS: usize = 10;
const TCP_HEADING: [&str; 8] =
    ["backend", "conns", "requests", "rtt", "response", "p99", "resent", "resets"];
const DNS_HEADING: [&str; 6] = ["resolver", "lookups", "delay", "longest", "resent", "answers"];

/// A backend that has measured traffic, or an address that was not seen to be translated.
pub struct Row<'a> {
    address: SocketAddr,
    pod: Option<&'a Name>,
    pub traffic: &'a TrafficReport,
    /// Whether a finding points at it.
    pub is_culprit: bool,
}

impl Row<'_> {
    pub fn name(&self) -> String {
        self.pod.map_or(self.address.to_string(), ToString::to_string)
    }

    /// The times of its answers, to requests or to lookups.
    pub fn times(&self) -> Option<Percentiles> {
        self.traffic.dns.as_ref().map_or(self.traffic.response_ns, |dns| dns.delay_ns)
    }
}

fn exchanges(traffic: &TrafficReport) -> u64 {
    traffic.requests.saturating_add(traffic.dns.as_ref().map_or(0, |dns| dns.lookups))
}

/// The targets that have measured traffic, each with its backends. In both, a finding's come first
/// and then the busiest.
pub fn measured(verdict: &Verdict) -> Vec<(&TargetResult, Vec<Row<'_>>)> {
    let targets = verdict.targets.iter().filter_map(|target| {
        let row = |address, pod, traffic| {
            let culprit = Some(Culprit::Backend(address));
            let is_culprit = verdict.findings.iter().any(|finding| finding.culprit == culprit);
            Row { address, pod, traffic, is_culprit }
        };
        let backends = target.backends.iter();
        let mut rows = backends
            .filter_map(|it| Some(row(it.address, it.pod.as_ref(), it.traffic.as_deref()?)))
            .collect_vec();
        if rows.is_empty() {
            rows.push(row(target.dst, None, target.traffic.as_deref()?));
        }
        rows.sort_by_key(|row| Reverse((row.is_culprit, exchanges(row.traffic))));
        let rank = (rows.first()?.is_culprit, exchanges(target.traffic.as_deref()?));
        Some((Reverse(rank), (target, rows)))
    });
    targets.sorted_by_key(|(rank, _)| *rank).map(|(_, table)| table).collect()
}

/// Such as `shop/web 10.96.0.80:80/tcp, from pod clients`.
pub fn title(TargetResult { service, dst, proto, client, .. }: &TargetResult) -> String {
    let service = service.as_ref().map(|name| format!("{name} ")).unwrap_or_default();
    format!("{service}{dst}/{proto}, from {client} clients")
}

pub fn tables(page: &mut Page, verdict: &Verdict) {
    let mut all = measured(verdict);
    // A probe's few lookups, or the times of flows that work, would crowd out a failure.
    if verdict.findings.iter().any(|finding| !finding.cause.is_of_traffic() && !finding.retried) {
        all.retain(|(_, rows)| rows[0].is_culprit);
    }
    for (target, rows) in all.iter().take(MOST_TABLES) {
        page.headed(Style::new().bold(), "MEASURED", &title(target));
        let shown = rows.iter().take(MOST_ROWS).sorted_by_key(|row| row.address);
        match rows[0].traffic.dns {
            None => table(page, &TCP_HEADING, shown.map(tcp_cells)),
            Some(_) => table(page, &DNS_HEADING, shown.filter_map(dns_cells)),
        }
        more(page, rows.len(), MOST_ROWS, "backends");
    }
    more(page, all.len(), MOST_TABLES, "addresses");
    page.gap();
    let lossy = verdict.peers.iter().filter(|peer| peer.lost > 0);
    let lossy = lossy.k_largest_by_key(MOST_TABLES, |peer| peer.lost).map(|peer| {
        let (part, whole) = (peer.lost, peer.sent);
        format!("to {}: {part} of {whole} ({})", peer.peer, Ratio { part, whole })
    });
    list(page, "lost", lossy);
    let queues = verdict.queues.iter().k_largest_by_key(MOST_TABLES, |queue| queue.wait_ns.max);
    list(
        page,
        "queues",
        queues.map(|it| {
            format!("{}: sampled packets waited up to {}", it.interface, nanos(it.wait_ns.max))
        }),
    );
}

fn list(page: &mut Page, label: &str, mut items: impl Iterator<Item = String>) {
    let text = items.join("; ");
    if !text.is_empty() {
        page.labelled(label, &text);
    }
}

fn more(page: &mut Page, count: usize, shown: usize, what: &str) {
    if count > shown {
        page.labelled("", &format!("and {} more {what} (all in -o json)", count - shown));
    }
}

fn time(ns: Option<u64>) -> String {
    ns.map_or("-".into(), |ns| nanos(ns).to_string())
}

fn tcp_cells(row: &Row<'_>) -> Vec<String> {
    let (traffic, times) = (row.traffic, row.times());
    let resets = traffic.resets.iter().map(|(by, count)| format!("{count} {by}")).join(", ");
    vec![
        row.name(),
        traffic.connections.to_string(),
        traffic.requests.to_string(),
        time(traffic.round_trip_ns),
        if times.is_none() && traffic.given_up > 0 {
            "none".into()
        } else {
            time(times.map(|it| it.median))
        },
        time(times.map(|times| times.p99)),
        traffic.retransmissions.to_string(),
        if resets.is_empty() { "0".into() } else { resets },
    ]
}

fn dns_cells(row: &Row<'_>) -> Option<Vec<String>> {
    let DnsReport { lookups, resent, unanswered, delay_ns, rcodes } = row.traffic.dns.as_ref()?;
    let none = (*unanswered > 0).then(|| format!("{unanswered} none"));
    Some(vec![
        row.name(),
        lookups.to_string(),
        time(delay_ns.map(|times| times.median)),
        time(delay_ns.map(|times| times.max)),
        Ratio { part: *resent, whole: *lookups }.to_string(),
        rcodes.iter().map(|(code, count)| format!("{count} {code}")).chain(none).join(", "),
    ])
}

/// Each row has a name, then numbers, then words.
fn table(page: &mut Page, heading: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    let rows =
        [heading.iter().map(|&name| name.into()).collect()].into_iter().chain(rows).collect_vec();
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    for row in &rows {
        let Some((words, cells)) = row.split_last() else { continue };
        let mut cells = cells.iter().enumerate().map(|(at, cell)| match (at, width(at)) {
            (0, width) => format!("{cell:<width$}"),
            (_, width) => format!("{cell:>width$}"),
        });
        page.line(&format!("  {}  {words}", cells.join("  ")));
    }
}
