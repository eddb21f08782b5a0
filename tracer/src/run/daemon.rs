//! What a monitor does with the core's outputs: the log, metrics, HTTP and the Node condition.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use itertools::Itertools;
use tokio::sync::watch;
use tracer_core::{
    Output,
    model::{
        cause::Scope,
        report::{FindingChange, MonitorStatus, Status, Transition, Verdict},
    },
};

use super::Node;
use crate::cluster::PeerNodes;
use crate::output::{
    LivePrinter,
    http::{self, LatestVerdict},
    log::{self, ALWAYS_SHOWN},
    metrics::Metrics,
    printable,
    publish::Publisher,
};

const TRIM_EVERY: Duration = Duration::from_secs(10);

pub struct Daemon {
    pub publisher: Option<Publisher>,
    addresses: Vec<SocketAddr>,
    latest: watch::Sender<LatestVerdict>,
    metrics: Metrics,
    /// Where cluster state came from at the start, in words, and whether it comes from a file.
    origin: String,
    has_cluster_file: bool,
    peer_nodes: Option<PeerNodes>,
    status: Status,
    trimmed: Instant,
}

impl Daemon {
    /// Serves from now on, so that a slow start does not look like a dead daemon.
    pub fn listen(addresses: &[SocketAddr]) -> Result<Self> {
        let (latest, reader) =
            watch::channel(LatestVerdict { verdict: None, posted: Instant::now() });
        let metrics = Metrics::new()?;
        let serve =
            |address: &SocketAddr| http::serve(*address, reader.clone(), metrics.page.clone());
        let addresses = addresses.iter().map(serve).collect::<Result<_>>()?;
        Ok(Self {
            publisher: None,
            addresses,
            latest,
            metrics,
            origin: String::new(),
            has_cluster_file: false,
            peer_nodes: None,
            status: Status::Unknown,
            trimmed: Instant::now(),
        })
    }

    pub(super) fn prepare(&mut self, node: &Node) {
        self.origin = node.origin(&node.first_cluster);
        self.has_cluster_file = node.follower.source.file.is_some();
        self.peer_nodes.clone_from(&node.follower.source.peer_nodes);
        self.metrics.set_node(&node.run().node);
    }

    pub(super) async fn stop(self) {
        if let Some(publisher) = self.publisher {
            publisher.stop().await;
        }
    }

    pub(super) fn handle(&mut self, output: &Output, printer: &LivePrinter) {
        match output {
            Output::Start(start) => {
                self.metrics.set_hooks(&start.hooks);
                let (name, hooks, address) = (
                    printable(&start.node),
                    itertools::join(&start.hooks, ", "),
                    itertools::join(&self.addresses, " and "),
                );
                let from = printable(&self.origin);
                tracing::info!(target: ALWAYS_SHOWN, "monitoring {name} with hooks {hooks}, at http://{address}; cluster state is from {from}");
            }
            Output::Counted(flow) => self.metrics.count(flow, 1, flow.handshake_ns.as_slice()),
            Output::Repeated(flow, times) => self.metrics.count(flow, times.len(), times),
            Output::Finding(change) => log_change(change),
            Output::Status(status) => {
                self.metrics.set_dropped_lines(printer.dropped_lines(), log::dropped_lines());
                self.post(status);
            }
            Output::Query(_) | Output::Flow(_) | Output::Control(_) | Output::Verdict(_) => {}
        }
    }

    fn post(&mut self, status: &MonitorStatus) {
        let verdict = &status.verdict;
        // A file counts as current.
        let age = verdict
            .cluster_state
            .as_ref()
            .map_or(self.has_cluster_file.then_some(0), |state| state.age_s);
        self.metrics.update(status, age);
        self.peer_nodes.iter().for_each(|nodes| want_failing_peers(nodes, verdict));
        self.publisher.iter().for_each(|publisher| publisher.offer(verdict));
        if std::mem::replace(&mut self.status, verdict.status) != verdict.status {
            tracing::info!(target: ALWAYS_SHOWN, "{}", printable(&format!("{} is {}: {}", verdict.node, verdict.status, verdict.summary)));
        }
        self.latest.send_replace(LatestVerdict {
            verdict: Some(Arc::new(verdict.clone())),
            posted: Instant::now(),
        });
        if self.trimmed.elapsed() >= TRIM_EVERY {
            self.trimmed = Instant::now();
            // SAFETY: it takes no pointer. Without it, glibc keeps what a burst of flows took.
            #[cfg(target_env = "gnu")]
            unsafe {
                nix::libc::malloc_trim(0)
            };
        }
    }
}

/// A peer's addresses tell a wrong route from its silence, and a re-created node may have new ones.
fn want_failing_peers(nodes: &PeerNodes, verdict: &Verdict) {
    const MOST: usize = 8;
    let backends = verdict.targets.iter().flat_map(|target| &target.backends);
    let of_backends = backends.filter(|it| it.failed > 0).filter_map(|it| it.node.as_ref());
    let probed = verdict.probed_peers.iter().filter(|peer| !peer.reached).map(|peer| &peer.node);
    let others = probed.chain(of_backends).filter(|name| **name != verdict.node);
    others.unique().take(MOST).for_each(|name| nodes.want(name));
}

fn log_change(FindingChange { change, finding }: &FindingChange) {
    let what =
        format!("{change} {} on {} (scope {})", finding.cause, finding.subject(), finding.scope);
    let next =
        finding.next.first().map(|step| format!("; next: {}", step.line)).unwrap_or_default();
    let line = printable(&match change {
        Transition::Raised => format!("{what}: {}{next}", finding.summary),
        Transition::Cleared => what,
        Transition::Expired => format!("{what}: its flows stopped, and none was seen to succeed"),
    });
    match (change, finding.scope) {
        (Transition::Raised, Scope::Node) => tracing::warn!(target: ALWAYS_SHOWN, "{line}"),
        _ => tracing::info!(target: ALWAYS_SHOWN, "{line}"),
    }
}
