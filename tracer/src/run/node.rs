//! Opens the sources of a live run: the kernel's hooks, the node's state and the cluster's.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use tokio::sync::oneshot;
use tracer_core::model::{
    cluster::Cluster,
    host::Host,
    observation::{Observation, Run},
    query::Connection,
    threshold::Threshold,
};

use super::follower::{Follower, NO_DUMP};
use crate::{
    background,
    capture::{self, Capture, Events},
    cluster,
    host::{
        self, Answerer, News, NodeChanges, Watcher, cgroups, conntrack, firewall::Firewalls,
        netns::Namespaces, tools::Tools,
    },
};

/// The start waits this long for the firewall's counters, which take seconds on a large node.
const BASELINE_WAIT: Duration = Duration::from_millis(700);

pub struct NodeConfig {
    pub host_root: PathBuf,
    pub cni_folders: Vec<PathBuf>,
    pub cluster_domain: String,
    pub rule_lag: Duration,
    pub thresholds: Vec<Threshold>,
    pub capture: capture::Config,
}

impl NodeConfig {
    /// The cgroup whose subtree is watched.
    pub fn cgroup(&self) -> Option<&Path> {
        self.capture.cgroup.as_ref().map(|watched| watched.path.as_path())
    }
}

pub struct Node {
    /// Until the run begins. From then on the core has it, and keeps it current.
    pub first_cluster: Cluster,
    pub follower: Follower,
    pub events: Events,
    pub changes: NodeChanges,
    pub answerer: Answerer,
    pub config: NodeConfig,
    /// What the command has to tell the core before the run begins.
    pub instructions: Vec<Observation>,
    /// What was read before the run began.
    first_reading: Option<Observation>,
}

impl Node {
    /// Reads the node and loads the programs. Nothing is attached yet.
    pub fn open(
        mut run: Run,
        cluster: Cluster,
        source: cluster::Source,
        config: NodeConfig,
    ) -> Result<Self> {
        capture::check_privileges()?;
        // Each interface's hooks and each probe hold descriptors.
        getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most))?;
        // Before Linux 5.11 maps count as locked memory. If this fails there, loading says so.
        let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
        let (capture, events) = Capture::load(&config.capture, &run.filter)?;
        capture.identity.choose();
        let namespaces = Namespaces::new(&config.host_root)?;
        run.netns = namespaces.node;
        // Listening begins first, so that no change can fall between that and the first reading.
        let changes = NodeChanges::new()?;
        let mut watcher = Watcher::new(namespaces.clone())?;
        let host = watcher.refresh(News::ANYTHING, &cluster, &run.node).context(NO_DUMP)?;
        let host_root = config.host_root.clone();
        let tools = Tools { namespaces: namespaces.clone(), host_root: host_root.clone() };
        let firewalls = Firewalls::new(tools);
        let cgroup = config.cgroup().map(Into::into);
        Ok(Self {
            first_cluster: cluster,
            follower: Follower::new(run, source, watcher, capture, config.cni_folders.clone()),
            events,
            changes,
            answerer: Answerer { namespaces, firewalls, cgroup, host_root },
            config,
            instructions: Vec::new(),
            first_reading: host.map(Observation::Host),
        })
    }

    pub fn run(&self) -> &Run {
        &self.follower.run
    }

    pub fn host(&self) -> &Host {
        &self.follower.watcher.host
    }

    /// Attaches every hook. Gives all that the core must know before the first packet.
    pub async fn start(&mut self) -> Result<Vec<Observation>> {
        let cluster = std::mem::take(&mut self.first_cluster);
        self.follower.renew_filter(&cluster)?;
        let Follower { capture, watcher, run, .. } = &mut self.follower;
        let mut hooked = capture.attach(&self.config.capture, &watcher.host)?;
        hooked.extend(capture.begin_measuring(run.netns)?);
        self.events.sweeper = capture.begin_counting(&self.config.capture);
        let (firewalls, (done, baseline)) = (self.answerer.firewalls.clone(), oneshot::channel());
        background::spawn(move || async move {
            firewalls.take_baseline().await;
            // The start may have stopped waiting.
            let _ = done.send(());
        })?;
        let host = &watcher.host;
        let to_service = |Connection { original, reply, .. }: &Connection| {
            original.dst != reply.src
                || cluster.target(original.proto, original.dst, host, None).is_virtual()
        };
        let connections = conntrack::open_connections(to_service).unwrap_or_else(|error| {
            tracing::info!("cannot read conntrack: {error}");
            Vec::new()
        });
        // After this, the reading goes on in the background.
        let _ = tokio::time::timeout(BASELINE_WAIT, baseline).await;

        let (run, mode) = (&mut self.follower.run, self.config.capture.mode);
        (run.started, run.wall_clock) = (host::now(), host::wall_clock());
        let mut observations = vec![Observation::Run(Box::new(run.clone()))];
        observations.extend(mode.is_monitor().then_some(Observation::Mode(mode)));
        observations.push(Observation::RuleLag(self.config.rule_lag));
        observations.push(Observation::Thresholds(self.config.thresholds.clone()));
        observations.append(&mut self.instructions);
        observations.push(Observation::Cluster(Box::new(cluster.state)));
        observations.extend(self.first_reading.take());
        observations.push(Observation::Cni(self.follower.cni.clone()));
        observations.push(Observation::Connections(connections));
        observations.extend(hooked);
        observations.extend(self.blind_spots().into_iter().map(Observation::Blind));
        observations.extend(host::descriptors::shortage());
        let attached = self.follower.capture.hooks.iter().filter(|(_, result)| result.is_ok());
        let hooks = attached.map(|(hook, _)| *hook).collect();
        observations.push(Observation::Ready { time: self.run().started, hooks });
        Ok(observations)
    }

    fn blind_spots(&self) -> Vec<String> {
        let host = self.host();
        let unfound = host.pod_links().filter(|link| !host.pods.contains_key(&link.index)).count();
        let narrow = self
            .config
            .cgroup()
            .filter(|top| !cgroups::is_root(top) && cgroups::find_root().as_deref() == Some(*top));
        let sentences = [
            (unfound > 0).then(|| format!("the inside of {unfound} pods, whose namespaces were not found: use hostPID, or mount the node's /run/netns")),
            narrow.map(|top| format!("processes outside this container, since {} is its own cgroup: mount the node's cgroup v2", top.display())),
        ];
        sentences.into_iter().flatten().collect()
    }

    /// Where cluster state is from, in words.
    pub fn origin(&self, cluster: &Cluster) -> String {
        match (&cluster.state.origin, &self.follower.source.file) {
            (Some(origin), _) => origin.from.clone(),
            (None, Some(file)) if file.as_os_str() == "-" => "standard input".into(),
            (None, Some(file)) => format!("the file {}", file.display()),
            (None, None) if cluster.knows_services() => "--service-cidr only".into(),
            (None, None) => "nowhere".into(),
        }
    }
}
