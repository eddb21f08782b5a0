//! The part of a verdict's text that is about peers, the baseline and a strict check.

use anstyle::AnsiColor;
use itertools::Itertools;
use tracer_core::model::{
    baseline::{BaselineReport, Compared},
    report::Verdict,
};
use tracer_fleet::{Page, coloured};

const NAMES: usize = 12;

pub fn lines(page: &mut Page, verdict: &Verdict) {
    if let Some(report) = &verdict.baseline {
        baseline(page, report);
        page.gap();
    }
    if !verdict.probed_peers.is_empty() {
        let silent = verdict.probed_peers.iter().filter(|peer| !peer.reached).collect_vec();
        let all = verdict.probed_peers.len();
        let names = some_of(silent.iter().map(|peer| peer.node.clone()).collect());
        let names = if silent.is_empty() { names } else { format!("; not reached: {names}") };
        page.labelled("peers", &format!("{} of {all} answer{names}", all - silent.len()));
    }
    verdict.incomplete.iter().flatten().for_each(|part| page.labelled("not done", part));
}

fn baseline(page: &mut Page, report: &BaselineReport) {
    let BaselineReport { regressed, mended, still_failing, new_failures, not_tried, deleted } =
        report;
    let (colour, headline) = match regressed.is_empty() {
        true => (AnsiColor::Green, "nothing that worked then fails now".into()),
        false => (AnsiColor::Red, format!("worked then, and fails now: {}", list(regressed))),
    };
    page.headed(coloured(colour), "BASELINE", &headline);
    for (label, what, paths) in [
        ("mended", "failed then, and works now", mended),
        ("still", "failed both times", still_failing),
        ("new", "fails now, and was not tried then", new_failures),
        ("untried", "worked then, and has no result now", not_tried),
        ("deleted", "no longer in the cluster", deleted),
    ] {
        if !paths.is_empty() {
            page.labelled(label, &format!("{what}: {}", list(paths)));
        }
    }
}

/// Such as "shop/web:80/tcp (no_route) from pod and host".
fn list(paths: &[Compared]) -> String {
    let describe = |alike: &[Compared]| {
        let clients = alike.iter().filter_map(|it| it.tried.client()).unique().join(" and ");
        format!("{}{}{clients}", alike[0], if clients.is_empty() { "" } else { " from " })
    };
    some_of(paths.chunk_by(|a, b| a.to_string() == b.to_string()).map(describe).collect())
}

fn some_of(names: Vec<String>) -> String {
    let more = names.len().checked_sub(NAMES + 1);
    let more = more.map(|more| format!(" and {} more (all in -o json)", more + 1));
    names.iter().take(NAMES).join(", ") + &more.unwrap_or_default()
}
