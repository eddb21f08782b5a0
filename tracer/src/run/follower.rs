//! Keeps up with the node and the cluster, and keeps the hooks and the kernel's filter in step.
//!
//! Any of this may block, on netlink or on a file, so a live run does it on a thread of its own.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tracer_core::model::{
    cluster::Cluster,
    host::{CniConfig, HostItem, Role},
    observation::{Observation, Run},
};

use crate::{
    capture::Capture,
    cluster::{self, Update},
    host::{News, Watcher, cni},
};

const REREAD_FILES: Duration = Duration::from_millis(500);
const NO_FILTER: &str = "cannot give the kernel its filter";
pub const NO_DUMP: &str = "cannot read the node's interfaces and routes";

pub struct Follower {
    pub run: Run,
    pub source: cluster::Source,
    pub cni: CniConfig,
    pub watcher: Watcher,
    pub capture: Capture,
    cni_folders: Vec<PathBuf>,
    files_read: Instant,
    /// The kernel's filter is out of date, and may be renewed from this time on.
    filter_is_old: bool,
    next_filter: Instant,
}

impl Follower {
    pub fn new(
        run: Run,
        source: cluster::Source,
        watcher: Watcher,
        capture: Capture,
        cni_folders: Vec<PathBuf>,
    ) -> Self {
        Self {
            run,
            source,
            cni: cni::read(&cni_folders),
            watcher,
            capture,
            cni_folders,
            files_read: Instant::now(),
            filter_is_old: true,
            next_filter: Instant::now(),
        }
    }

    /// Gives the kernel its filter, if that is out of date and it is not too soon.
    pub fn renew_filter(&mut self, cluster: &Cluster) -> Result<()> {
        let began = Instant::now();
        if !self.filter_is_old || began < self.next_filter {
            return Ok(());
        }
        self.install_clients(cluster)?;
        let (filter, host) = (&self.run.filter, &self.watcher.host);
        self.capture.filter.set_targets(filter, cluster, host).context(NO_FILTER)?;
        // It takes longer in a larger cluster, whose endpoints also change more often.
        let pause = (began.elapsed() * 100).min(Duration::from_secs(5));
        (self.filter_is_old, self.next_filter) = (false, Instant::now() + pause);
        Ok(())
    }

    fn install_clients(&mut self, cluster: &Cluster) -> Result<()> {
        let (Run { filter, netns, .. }, host) = (&self.run, &self.watcher.host);
        self.capture.filter.set_clients(filter, cluster, host, *netns).context(NO_FILTER)
    }

    /// Reads the node's state again, and follows what has changed.
    pub fn reread_node(
        &mut self,
        news: News,
        cluster: &Cluster,
        post: &impl Fn(Observation),
    ) -> Result<()> {
        let Some(change) = self.watcher.refresh(news, cluster, &self.run.node).context(NO_DUMP)?
        else {
            return Ok(());
        };
        // NodePorts are served at the node's addresses.
        let is_target = |item: &HostItem| match item {
            HostItem::Address(_) => true,
            HostItem::Link(link) => link.role != Role::Pod,
            _ => false,
        };
        self.filter_is_old |= change.added.iter().chain(&change.removed).any(is_target);
        // The core must know of a new interface or pod before any of its packets are reported.
        let is_only_of_routes = change.is_only_of_routes();
        post(Observation::Host(change));
        if is_only_of_routes {
            return Ok(());
        }
        self.install_clients(cluster)?;
        self.capture.follow_links(&self.watcher.host).into_iter().for_each(post);
        Ok(())
    }

    /// Looks at the parts of the node that send no notification.
    pub fn poll_node(&mut self, cluster: &Cluster, post: &impl Fn(Observation)) -> Result<()> {
        self.capture.upkeep(&self.watcher.host).into_iter().for_each(post);
        self.watcher.untold().map_or(Ok(()), |news| self.reread_node(news, cluster, post))
    }

    /// Gives what has changed in the cluster and in the CNI's configuration.
    pub fn poll_cluster(&mut self) -> Vec<Observation> {
        let (mut updates, mut observations) = (self.source.updates(), Vec::new());
        if self.files_read.elapsed() >= REREAD_FILES {
            self.files_read = Instant::now();
            let cni = cni::read(&self.cni_folders);
            if cni != self.cni {
                observations.push(Observation::Cni(cni.clone()));
                self.cni = cni;
            }
            updates.extend(self.source.reread_file());
        }
        self.filter_is_old |= !updates.is_empty();
        observations.extend(updates.into_iter().map(|update| match update {
            Update::Whole(state) => Observation::Cluster(Box::new(state)),
            Update::Change(change) => Observation::ClusterChange(Box::new(change)),
        }));
        observations
    }
}
