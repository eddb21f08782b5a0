//! One run, from finding the nodes to the joined verdict.

use std::{
    collections::BTreeSet,
    convert::identity,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use humantime::format_duration;
use tempfile::NamedTempFile;

use crate::{
    cli::Options,
    cluster::{self, ClientPod, Place},
    kubectl::Kubectl,
    name::Name,
    pod::TracerPod,
    remote::{self, Exit, Tracer},
    terminal::say,
};

/// A pod's time beyond its run's, for probes and copies. Then it ends, even if the caller has gone.
const SPARE: Duration = Duration::from_secs(15 * 60);
const MOST_PEERS: usize = 8;
const STATE: &str = "cluster.json";

#[derive(Clone, Copy)]
pub enum Job {
    Check { wait: Option<Duration> },
    Trace { duration: Duration },
}

pub fn run(kubectl: &Kubectl, job: Job, options: &Options) -> Result<Exit> {
    // A folder that cannot be written must not cost the evidence.
    new_recording(&options.record_dir, "viptrace")?;
    let Place { node, pod: client_pod } = cluster::locate(kubectl, &options.target)?;
    let peers = peer_nodes(kubectl, options, &node)?;
    let lifetime = job.length().saturating_add(SPARE).saturating_add(*options.pod.start_timeout);
    let create = |node| TracerPod::create(kubectl, &options.pod, node, lifetime);
    let client = create(&node)?;
    let peers: Vec<TracerPod> = peers.iter().map(create).collect::<Result<_>>()?;
    let pods = || std::iter::once(&client).chain(&peers);
    pods().try_for_each(TracerPod::wait_until_running)?;

    let shared = cluster::shared_state(kubectl)?;
    let mut knows_pods = true;
    for pod in pods() {
        let own = cluster::pods_on(kubectl, &pod.node)?;
        knows_pods &= own.is_some();
        remote::put(pod, STATE, |put| put.stdin_bytes(own.unwrap_or_default() + &shared))?;
    }

    let watch = |peer| {
        let arguments = arguments(Job::Trace { duration: lifetime }, peer, options, "json");
        Tracer::start_watching(peer, &arguments)
    };
    let watching: Vec<Tracer> = peers.iter().map(watch).collect::<Result<_>>()?;
    let mut arguments = arguments(job, &client, options, &options.output);
    arguments.extend(client_pod.map(|pod| format!("--from={}", source(pod, knows_pods))));
    arguments.extend(options.more.clone());
    // With peers, the joined result takes the place of the client's own.
    let sink = |run: duct::Expression| if peers.is_empty() { run } else { run.stdout_null() };
    let renew_state = || {
        let own = cluster::pods_on(kubectl, &node)?.unwrap_or_default();
        remote::replace(&client, STATE, own + &cluster::shared_state(kubectl)?)
    };
    let exit = Tracer::start(&client, &arguments, sink)?.wait(renew_state);
    if matches!(exit, Ok(Exit::COULD_NOT_RUN)) {
        return exit;
    }

    // Whatever has been recorded is worth having, even if a tracer was lost.
    let stopped: Vec<Result<Exit>> = watching.into_iter().map(Tracer::stop).collect();
    let saved: Vec<Result<PathBuf>> = pods().map(|pod| save(pod, &options.record_dir)).collect();
    let exit = exit?;
    stopped.into_iter().try_for_each(|stopped| stopped.map(drop))?;
    let saved: Vec<PathBuf> = saved.into_iter().collect::<Result<_>>()?;
    if peers.is_empty() {
        return Ok(exit);
    }
    // A peer that was idle says nothing against the client's verdict.
    Ok(match join(&client, peers.iter().zip(&saved[1..]), &options.output)? {
        joined @ (Exit::COULD_NOT_RUN | Exit::FAULT) => joined,
        _ => exit,
    })
}

impl Job {
    fn length(self) -> Duration {
        match self {
            Self::Check { wait } => wait.unwrap_or_default(),
            Self::Trace { duration } => duration,
        }
    }
}

fn peer_nodes(kubectl: &Kubectl, options: &Options, client: &Name) -> Result<BTreeSet<Name>> {
    let mut nodes = match options.to.as_ref().filter(|_| options.backends) {
        Some(to) => cluster::backend_nodes(kubectl, to)?,
        None => BTreeSet::new(),
    };
    for target in &options.also {
        nodes.insert(cluster::locate(kubectl, target)?.node);
    }
    nodes.remove(client);
    ensure!(
        nodes.len() <= MOST_PEERS,
        "that is {} other nodes: choose up to {MOST_PEERS} with --also",
        nodes.len()
    );
    if options.backends && nodes.is_empty() {
        say(&format!("no other node has a ready backend, so only {client} records"));
    }
    Ok(nodes)
}

fn recording(pod: &TracerPod) -> String {
    format!("{}.vtr", pod.node)
}

fn arguments(job: Job, pod: &TracerPod, options: &Options, output: &str) -> Vec<String> {
    let time = |flag: &str, time| {
        format!("--{flag}={}", format_duration(time).to_string().replace(' ', ""))
    };
    let (command, limit) = match job {
        Job::Check { wait } => ("check", wait.map(|wait| time("wait", wait))),
        Job::Trace { duration } => ("trace", Some(time("duration", duration))),
    };
    let always = [
        command.into(),
        format!("--cluster={STATE}"),
        format!("--write={}", recording(pod)),
        format!("--output={output}"),
    ];
    always
        .into_iter()
        .chain(limit)
        .chain(options.to.iter().map(|to| format!("--to={to}")))
        .collect()
}

/// The tracer knows a pod's name only from the list of pods.
fn source(pod: ClientPod, knows_pods: bool) -> String {
    match pod.address {
        Some(_) if knows_pods => pod.name,
        Some(address) => address.to_string(),
        None => "host".into(),
    }
}

/// Only its owner can read it, and its name is one that no file had.
fn new_recording(folder: &Path, label: &str) -> Result<NamedTempFile> {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let prefix = format!("{label}-{}-", now.replace([':', '-'], ""));
    let file = tempfile::Builder::new().prefix(&prefix).suffix(".vtr").tempfile_in(folder);
    file.with_context(|| format!("cannot save in {}: choose --record-dir", folder.display()))
}

fn save(pod: &TracerPod, folder: &Path) -> Result<PathBuf> {
    let file = new_recording(folder, &pod.node.to_string())?;
    remote::get(pod, &recording(pod), file.reopen()?)?;
    let (_, path) = file.keep()?;
    say(&format!("saved {}", path.components().collect::<PathBuf>().display()));
    Ok(path)
}

/// `viptrace report` runs in the client's pod, so that the caller needs no viptrace.
fn join<'a>(
    client: &TracerPod,
    peers: impl Iterator<Item = (&'a TracerPod<'a>, &'a PathBuf)>,
    output: &str,
) -> Result<Exit> {
    let mut arguments = vec!["report".into(), format!("--output={output}"), recording(client)];
    for (peer, saved) in peers {
        remote::put(client, &recording(peer), |put| put.stdin_path(saved))?;
        arguments.push(recording(peer));
    }
    Tracer::start(client, &arguments, identity)?.wait(|| Ok(()))
}
