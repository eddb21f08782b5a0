//! Every node's verdict side by side, and the odd ones out.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;
use serde::Serialize;
use tracer_core::model::{net::Brief, report::Status};

use super::{
    Page,
    condition::{PublishedStatus, VerdictSummary},
    text::status_style,
};

/// More nodes than this of one status are collapsed into one line.
const ROWS: usize = 20;
const NODES_NAMED: usize = 5;

#[derive(Serialize)]
#[serde(tag = "type", rename = "verdict")]
pub struct Row {
    node: String,
    pub status: Status,
    summary: String,
    /// The condition is too old to say anything.
    stale: bool,
    /// The time since the monitor last wrote, and the time since its status last changed.
    age_s: Option<u64>,
    since_s: Option<u64>,
    fails: BTreeMap<String, String>,
    works: BTreeSet<String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "comparison")]
pub struct Comparison {
    service: String,
    fails_on: Vec<String>,
    works_on: usize,
    causes: Vec<String>,
    summary: String,
}

pub struct Fleet {
    /// The worst first.
    pub rows: Vec<Row>,
    /// The likeliest to be one node's fault first.
    pub comparisons: Vec<Comparison>,
}

impl Row {
    fn new(published: PublishedStatus, stale_after: Duration) -> Self {
        let is_old = published.age.is_none_or(|age| age > stale_after);
        let stale =
            published.verdict_summary.is_some() && (is_old || published.kubelet_unreachable);
        let verdict_summary = match published.verdict_summary {
            None => VerdictSummary::unknown(
                "no monitor has published here: run `viptrace monitor --publish`".into(),
            ),
            Some(last) if stale => {
                let why = if is_old { "stale" } else { "the node is out of touch" };
                VerdictSummary::unknown(format!("{why}; it was {}: {}", last.status, last.summary))
            }
            Some(verdict_summary) => verdict_summary,
        };
        Self {
            node: published.node,
            status: verdict_summary.status,
            summary: verdict_summary.summary,
            stale,
            age_s: published.age.map(|age| age.as_secs()),
            since_s: published.lasted.filter(|_| !stale).map(|age| age.as_secs()),
            fails: verdict_summary.fails,
            works: verdict_summary.works,
        }
    }
}

impl Comparison {
    fn new(service: &str, rows: &[Row]) -> Self {
        let failing =
            rows.iter().filter_map(|row| Some((row.node.clone(), row.fails.get(service)?.clone())));
        let (fails_on, causes): (Vec<String>, Vec<String>) = failing.unzip();
        let works_on = rows.iter().filter(|row| row.works.contains(service)).count();
        let here = if fails_on.len() > NODES_NAMED {
            format!("{} nodes", fails_on.len())
        } else {
            fails_on.join(", ")
        };
        let elsewhere = match works_on {
            0 => "and was not seen to work on any other node".into(),
            1 => "works on 1 other node".into(),
            count => format!("works on {count} other nodes"),
        };
        let causes = causes.into_iter().unique().collect_vec();
        let summary = format!("{service} fails on {here}, {elsewhere} ({})", causes.join(", "));
        Self { service: service.into(), fails_on, works_on, causes, summary }
    }
}

impl Fleet {
    pub fn new(published: Vec<PublishedStatus>, stale_after: Duration) -> Self {
        let rows = published.into_iter().map(|published| Row::new(published, stale_after));
        let rows =
            rows.sorted_by_key(|row| (row.status == Status::Healthy, row.status)).collect_vec();
        let failing: BTreeSet<&String> = rows.iter().flat_map(|row| row.fails.keys()).collect();
        let comparisons = failing.into_iter().map(|service| Comparison::new(service, &rows));
        let comparisons =
            comparisons.sorted_by_key(|each| (each.works_on == 0, each.fails_on.len())).collect();
        Self { rows, comparisons }
    }

    pub fn text(&self) -> String {
        let mut page = Page::default();
        let width = self.rows.iter().map(|row| row.node.chars().count()).max().unwrap_or(0).max(4);
        page.line(&format!("{:<8}  {:<width$}  {:<7}  WHY", "STATUS", "NODE", "FOR"));
        let mut counts = Vec::new();
        for (status, rows) in &self.rows.iter().chunk_by(|row| row.status) {
            let (rows, style) = (rows.collect_vec(), status_style(status));
            let word = format!("{:<8}", status.to_string().to_uppercase());
            for row in rows.iter().take(ROWS) {
                let lasted = row
                    .since_s
                    .map_or("-".into(), |seconds| Brief(Duration::from_secs(seconds)).to_string());
                page.last_line(
                    style,
                    &word,
                    &format!("{:<width$}  {lasted:<7}  {}", row.node, row.summary),
                );
            }
            if rows.len() > ROWS {
                page.last_line(
                    style,
                    &word,
                    &format!("and {} more (all in -o json)", rows.len() - ROWS),
                );
            }
            counts.push(format!("{} {status}", rows.len()));
        }
        page.gap();
        self.comparisons.iter().take(ROWS).for_each(|comparison| page.line(&comparison.summary));
        page.gap();
        page.line(&format!("{} nodes: {}", self.rows.len(), counts.join(", ")));
        page.finish()
    }
}
