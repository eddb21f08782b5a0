//! The line that a trace prints for each flow as it gets its outcome. Repeats are folded.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anstyle::AnsiColor;
use tracer_core::model::{
    cause::Cause,
    net::WithPort,
    report::{FlowReport, Outcome},
};
use tracer_fleet::coloured;

use super::{printable, text};

/// The time for which a line's repeats are counted before they get a line of their own.
const FOLD: Duration = Duration::from_secs(5);
/// The same, once another result of the same route has been printed. A fault's end is shown this soon.
const FOLD_AFTER_CHANGE: Duration = Duration::from_secs(1);

type FlowResult = (Outcome, Option<Cause>, bool);

/// The flows with one route and one result since their last line.
struct Repeats {
    printed: Instant,
    count: u64,
    latest: Arc<FlowReport>,
}

#[derive(Default)]
struct Route {
    results: BTreeMap<FlowResult, Repeats>,
    last_printed: Option<FlowResult>,
}

#[derive(Default)]
pub struct FlowLines(BTreeMap<String, Route>);

impl FlowLines {
    /// Returns the flow's line, unless it repeats a recent one.
    pub fn add(&mut self, flow: Arc<FlowReport>, now: Instant) -> Option<String> {
        let result = (flow.outcome != Outcome::Pending).then_some((
            flow.outcome,
            flow.cause,
            flow.retried,
        ))?;
        let route = self.0.entry(text::route(&flow)).or_default();
        if let Some(repeats) = route.results.get_mut(&result) {
            (repeats.count, repeats.latest) = (repeats.count + 1, flow);
            return None;
        }
        // Earlier repeats come first, so that the last line always has the latest result.
        let mut lines: String = route.results.values_mut().filter_map(|it| it.take(now)).collect();
        lines += &line(&flow, None);
        route.results.insert(result, Repeats { printed: now, count: 0, latest: flow });
        route.last_printed = Some(result);
        Some(lines)
    }

    /// Returns the lines of the repeats whose time has come, or of all if the run `has_ended`.
    pub fn due(&mut self, now: Instant, has_ended: bool) -> String {
        let mut lines = String::new();
        self.0.retain(|_, Route { results, last_printed }| {
            let last = *last_printed;
            results.retain(|result, repeats| {
                let fold = if last == Some(*result) { FOLD } else { FOLD_AFTER_CHANGE };
                if !has_ended && now - repeats.printed < fold {
                    return true;
                }
                let Some(line) = repeats.take(now) else { return false };
                lines += &line;
                *last_printed = Some(*result);
                true
            });
            !results.is_empty()
        });
        lines
    }
}

impl Repeats {
    fn take(&mut self, now: Instant) -> Option<String> {
        let count = Some(std::mem::take(&mut self.count)).filter(|count| *count > 0)?;
        self.printed = now;
        Some(line(&self.latest, Some(count)))
    }
}

/// The time is when the flow began. For folded repeats it is the last one's.
fn line(flow: &FlowReport, repeats: Option<u64>) -> String {
    let style = coloured(match flow.outcome {
        Outcome::Delivered if !flow.retried => AnsiColor::Green,
        outcome if outcome.is_failure() => AnsiColor::Red,
        _ => AnsiColor::Yellow,
    });
    let is_single = repeats.is_none();
    let details = [
        flow.cause.map(|cause| cause.to_string()),
        flow.retried.then(|| "only on a retry".into()),
        flow.backend.filter(|_| is_single).map(|backend| format!("via {}", WithPort(backend))),
        flow.handshake_ns.filter(|_| is_single).map(|ns| format!("in {}", text::nanos(ns))),
        repeats.map(|count| format!("({count} more)")),
    ];
    let words =
        itertools::join([text::route(flow)].into_iter().chain(details.into_iter().flatten()), "  ");
    let outcome = flow.outcome.to_string();
    format!("{} {style}{outcome:<10}{style:#} {}\n", flow.time.of_day(), printable(&words))
}
