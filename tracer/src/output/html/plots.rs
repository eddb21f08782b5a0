//! Measured traffic as bars: the times of each backend, and the loss to each peer.

use itertools::Itertools;
use maud::{Markup, html};
use tracer_core::model::{
    report::Verdict,
    traffic_report::{Culprit, Ratio},
};

use crate::output::{
    measures::{Row, measured, title},
    text::nanos,
};

const MOST_PLOTS: usize = 20;
const MOST_BARS: usize = 50;

/// A bar, whose length is `part` of the row's.
fn bar(class: &str, part: f64) -> Markup {
    html! { i.(class) style={ "width: " (format!("{:.1}", part.clamp(0.0, 1.0) * 100.0)) "%" } {} }
}

pub fn times(verdict: &Verdict) -> Markup {
    let all = measured(verdict);
    html! {
        @if !all.is_empty() {
            h3 { "Response times" }
            p.dim { "Each bar shows the round trip, the median and the 99th percentile, from dark to light." }
        }
        @for (target, rows) in all.iter().take(MOST_PLOTS) {
            @let longest = rows.iter().filter_map(|row| row.times()).map(|times| times.p99).max();
            figure.plot {
                figcaption { (title(target)) }
                @for row in rows.iter().take(MOST_BARS) { (backend(row, longest.unwrap_or(1))) }
            }
        }
    }
}

fn backend(row: &Row<'_>, longest_ns: u64) -> Markup {
    let (traffic, part) = (row.traffic, |ns: u64| ns as f64 / longest_ns.max(1) as f64);
    let words = [
        row.times().map(|times| format!("{}, p99 {}", nanos(times.median), nanos(times.p99))),
        traffic.round_trip_ns.map(|ns| format!("round trip {}", nanos(ns))),
        (traffic.given_up > 0).then(|| format!("{} given up", traffic.given_up)),
        (traffic.reset_requests > 0).then(|| format!("{} reset", traffic.reset_requests)),
    ];
    html! {
        code.bad[row.is_culprit] { (row.name()) }
        div.bars.culprit[row.is_culprit] {
            @if let Some(times) = row.times() { (bar("tail", part(times.p99))) (bar("usual", part(times.median))) }
            @if let Some(ns) = traffic.round_trip_ns { (bar("trip", part(ns))) }
        }
        span { (words.iter().flatten().join(", ")) }
    }
}

pub fn loss(verdict: &Verdict) -> Markup {
    let peers = verdict.peers.iter().filter(|peer| peer.sent > 0);
    let peers = peers.map(|peer| (&peer.peer, Ratio { part: peer.lost, whole: peer.sent }));
    let peers = peers.sorted_by(|(_, a), (_, b)| b.value().total_cmp(&a.value())).collect_vec();
    html! {
        @if let Some((_, worst)) = peers.first() {
            h3 { "Loss to each peer" }
            figure.plot {
                @for (peer, loss) in peers.iter().take(MOST_BARS) {
                    @let culprit = Some(Culprit::Peer((*peer).clone()));
                    @let is_culprit = verdict.findings.iter().any(|finding| finding.culprit == culprit);
                    code.bad[is_culprit] { (peer) }
                    // Loss of under a few percent does not fill the row.
                    div.bars.culprit[is_culprit] { (bar("usual", loss.value() / worst.value().max(0.05))) }
                    span { (loss) ", " (loss.part) " of " (loss.whole) }
                }
            }
        }
    }
}
