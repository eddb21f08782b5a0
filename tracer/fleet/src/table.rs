//! Every node's verdict side by side, and the odd ones out.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;
use serde::Serialize;
use tracer_core::model::{net::Brief, report::Status};

use crate::{
    NodeResult, Page,
    mesh::{self, MeshFinding},
    status_style,
};

/// The most lines of one kind. In a cluster of more nodes, the healthy ones share one line.
const ROWS: usize = 12;
const NODES_NAMED: usize = 5;

#[derive(Serialize)]
#[serde(tag = "type", rename = "verdict")]
struct Row {
    node: String,
    time: Option<String>,
    status: Status,
    summary: String,
    /// The condition is too old to say anything.
    stale: bool,
    /// The time since the monitor last wrote, and the time since its status last changed.
    age_s: Option<u64>,
    since_s: Option<u64>,
    fails: BTreeMap<String, String>,
    works: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    unreachable: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    reaches: BTreeSet<String>,
    /// Whether it is the likely culprit of its peers' failures.
    #[serde(skip)]
    is_culprit: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "comparison")]
struct Comparison {
    service: String,
    fails_on: Vec<String>,
    works_on: usize,
    causes: Vec<String>,
    summary: String,
}

/// One line of `-o json`.
#[derive(Serialize)]
#[serde(untagged)]
enum Line<'a> {
    Mesh(&'a MeshFinding),
    Comparison(&'a Comparison),
    Row(&'a Row),
}

pub struct Fleet {
    /// The worst first.
    rows: Vec<Row>,
    /// The likeliest to be one node's fault first.
    comparisons: Vec<Comparison>,
    mesh: Vec<MeshFinding>,
}

impl Row {
    fn new(result: NodeResult, is_culprit: bool) -> Self {
        let NodeResult { node, summary: it, is_stale, age, lasted, time, .. } = result;
        Self {
            node,
            time: time.map(|time| humantime::format_rfc3339_seconds(time).to_string()),
            status: it.status,
            summary: it.summary,
            stale: is_stale,
            age_s: age.map(|age| age.as_secs()),
            since_s: lasted.map(|age| age.as_secs()),
            fails: it.fails,
            works: it.works,
            unreachable: it.unreachable,
            reaches: it.reaches,
            is_culprit,
        }
    }

    fn is_odd(&self) -> bool {
        self.status != Status::Healthy || self.is_culprit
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
        let places = match works_on {
            0 if fails_on.len() == rows.len() && rows.len() > 1 => {
                format!("all {} nodes", rows.len())
            }
            0 => format!("{here}, and was not seen to work on any other node"),
            1 => format!("{here}, works on 1 other node"),
            count => format!("{here}, works on {count} other nodes"),
        };
        let causes = causes.into_iter().unique().collect_vec();
        let summary = format!("{service} fails on {places} ({})", causes.join(", "));
        Self { service: service.into(), fails_on, works_on, causes, summary }
    }
}

impl Fleet {
    pub fn new(results: Vec<NodeResult>) -> Self {
        let mesh = mesh::join(&results);
        let culprits = BTreeSet::from_iter(mesh.iter().filter_map(|finding| match finding {
            MeshFinding::Culprit { node, .. } => Some(node),
            MeshFinding::Split { .. } | MeshFinding::BrokenPaths { .. } => None,
        }));
        let rows = results.into_iter().sorted_by(|a, b| a.node.cmp(&b.node)).map(|result| {
            let is_culprit = culprits.contains(&result.node);
            Row::new(result, is_culprit)
        });
        let rank = |row: &Row| (row.status == Status::Healthy, row.status, !row.is_culprit);
        let rows = rows.sorted_by_key(rank).collect_vec();
        let failing: BTreeSet<&String> = rows.iter().flat_map(|row| row.fails.keys()).collect();
        let comparisons = failing.into_iter().map(|service| Comparison::new(service, &rows));
        let comparisons =
            comparisons.sorted_by_key(|each| (each.works_on == 0, each.fails_on.len())).collect();
        Self { rows, comparisons, mesh }
    }

    /// The worst node's status. A culprit or a split is a fault, even if no node finds one in itself.
    pub fn status(&self) -> Status {
        let worst = self.rows.first().map_or(Status::Unknown, |row| row.status);
        let is_blamed = self.mesh.iter().any(|it| !matches!(it, MeshFinding::BrokenPaths { .. }));
        if is_blamed { worst.min(Status::Degraded) } else { worst }
    }

    /// The objects of `-o json`, in order.
    pub fn lines(&self) -> impl Iterator<Item = impl Serialize> {
        (self.mesh.iter().map(Line::Mesh))
            .chain(self.comparisons.iter().map(Line::Comparison))
            .chain(self.rows.iter().map(Line::Row))
    }

    pub fn text(&self) -> String {
        let mut page = Page::default();
        let is_shown = |row: &&Row| row.is_odd() || self.rows.len() <= ROWS;
        let by_status = self.rows.chunk_by(|a, b| a.status == b.status);
        let shown = by_status.clone().flat_map(|rows| rows.iter().filter(is_shown).take(ROWS));
        let width = shown.map(|row| row.node.chars().count()).max().unwrap_or(0).max(4);
        page.line(&format!("{:<8}  {:<width$}  {:<7}  WHY", "STATUS", "NODE", "FOR"));
        for rows in by_status.clone() {
            let (style, word) = (status_style(rows[0].status), rows[0].status.to_string());
            let word = format!("{:<8}", word.to_uppercase());
            let shown = rows.iter().filter(is_shown).take(ROWS).collect_vec();
            for Row { node, since_s, summary, .. } in &shown {
                let lasted = match since_s {
                    None => "-".into(),
                    Some(seconds @ ..10) => format!("{seconds} s"),
                    Some(seconds) => Brief(Duration::from_secs(*seconds)).to_string(),
                };
                page.last_line(style, &word, &format!("{node:<width$}  {lasted:<7}  {summary}"));
            }
            match (shown.len(), rows.len() - shown.len()) {
                (_, 0) => {}
                (0, all) => page.last_line(style, &word, &format!("{all} nodes (all in -o json)")),
                (_, more) => {
                    page.last_line(style, &word, &format!("and {more} more (all in -o json)"))
                }
            }
        }
        some_lines(&mut page, self.mesh.iter().map(MeshFinding::summary));
        some_lines(&mut page, self.comparisons.iter().map(|comparison| &*comparison.summary));
        page.gap();
        let mut counts = by_status.map(|rows| format!("{} {}", rows.len(), rows[0].status));
        page.line(&format!("{} nodes: {}", self.rows.len(), counts.join(", ")));
        page.finish()
    }
}

fn some_lines<'a>(page: &mut Page, lines: impl ExactSizeIterator<Item = &'a str>) {
    let more = lines.len().saturating_sub(ROWS);
    page.gap();
    lines.take(ROWS).for_each(|line| page.line(line));
    if more > 0 {
        page.line(&format!("and {more} more (all in -o json)"));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::VerdictSummary;

    #[test]
    fn three_odd_nodes_of_5000_fit_a_screen() {
        let result = |number: usize| {
            let summary = match number % 2000 {
                7 => VerdictSummary::parse("Broken", "no_route | fails: a/b (no_route)"),
                _ => VerdictSummary::parse("Healthy", "the path works | works: a/b"),
            };
            let node = format!("n{number}");
            NodeResult {
                node,
                zone: None,
                summary,
                is_stale: false,
                age: None,
                lasted: None,
                time: None,
            }
        };
        let fleet = Fleet::new((0..5000).map(result).collect());
        let text = fleet.text();
        assert_eq!((text.lines().count(), fleet.lines().count()), (9, 5001), "{text}");
        assert!(
            text.contains("a/b fails on n2007, n4007, n7, works on 4997 other nodes"),
            "{text}"
        );
    }
}
