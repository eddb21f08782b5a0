//! The commands that answer for many nodes: `status`, and `check --all-nodes`.

use std::{
    io::{self, Write},
    path::PathBuf,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tracer_fleet::{Fleet, NodeObject, Status, VerdictSummary};

use crate::{
    cli::{Format, Options},
    kubectl::{Kubectl, finish},
    recordings,
    remote::Exit,
    session::{Job, Session},
    terminal::{self, say},
};

#[derive(Deserialize)]
struct NodeList {
    items: Vec<NodeObject>,
}

/// Reads the API server's cache, and leaves out kubectl's own parsing, which takes most of the time.
fn list_nodes(kubectl: &Kubectl, selector: Option<&str>) -> Result<Vec<NodeObject>> {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query
        .append_pair("resourceVersion", "0")
        .extend_pairs(selector.map(|it| ("labelSelector", it)));
    let get = kubectl.command("get --raw", &[format!("/api/v1/nodes?{}", query.finish())]);
    let json = finish(get.stdout_capture()).context("cannot list Nodes")?;
    Ok(serde_json::from_slice::<NodeList>(&json).context("kubectl printed no list of Nodes")?.items)
}

pub fn status(
    kubectl: &Kubectl,
    selector: Option<&str>,
    stale_after: Duration,
    format: Format,
) -> Result<Exit> {
    let (nodes, now) = (list_nodes(kubectl, selector)?, SystemTime::now());
    show(&Fleet::new(nodes.iter().map(|node| node.published(now, stale_after)).collect()), format)
}

/// Checks `parallel` nodes at a time. After an interrupt no further node is begun.
pub fn check(
    kubectl: &Kubectl,
    job: &Job,
    options: &Options,
    selector: Option<&str>,
    parallel: usize,
) -> Result<Exit> {
    recordings::check_folder(&options.record_dir)?;
    let nodes = list_nodes(kubectl, selector)?;
    ensure!(
        !nodes.is_empty(),
        "no Node has the labels {}",
        selector.unwrap_or("that were asked for")
    );
    terminal::be_brief();
    say(&format!("checking {} nodes, {} at a time", nodes.len(), parallel.min(nodes.len())));
    let session = Session::new(kubectl, job, options, None)?;
    let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
    let work = || {
        while let Some(node) = nodes.get(next.fetch_add(1, Ordering::Relaxed)) {
            let was_begun = !terminal::was_interrupted();
            let (summary, saved) = check_one(&session, node).unwrap_or_else(|error| {
                (VerdictSummary::unknown(format!("not checked: {error:#}")), None)
            });
            let mut results = results.lock().expect("no holder of this lock panics");
            if was_begun {
                let saved =
                    saved.map(|path| format!("; saved {}", path.display())).unwrap_or_default();
                let (count, all, name) = (results.len() + 1, nodes.len(), node.name());
                say(&format!("[{count}/{all}] {name} is {}{saved}", summary.status));
            }
            results.push(node.checked(summary, SystemTime::now()));
        }
    };
    thread::scope(|scope| (0..parallel.min(nodes.len())).for_each(|_| drop(scope.spawn(work))));
    show(&Fleet::new(results.into_inner()?), options.output)
}

fn check_one(
    session: &Session<'_>,
    node: &NodeObject,
) -> Result<(VerdictSummary, Option<PathBuf>)> {
    ensure!(!terminal::was_interrupted(), "interrupted");
    node.obstacle().map_or(Ok(()), |why| Err(anyhow::anyhow!(why)))?;
    session.summarise(&node.name().parse()?)
}

fn show(fleet: &Fleet, format: Format) -> Result<Exit> {
    let mut out = anstream::stdout();
    let written = match format {
        Format::Text => out.write_all(fleet.text().as_bytes()),
        Format::Json => {
            fleet.lines().try_for_each(|line| writeln!(out, "{}", serde_json::to_string(&line)?))
        }
    };
    // A closed pipe is no error: the reader has all that it wanted.
    if written.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        written.context("cannot write the result")?;
    }
    Ok(match fleet.status() {
        Status::Broken | Status::Degraded => Exit::FAULT,
        Status::Healthy => Exit::HEALTHY,
        Status::Unknown => Exit::NO_EVIDENCE,
    })
}
