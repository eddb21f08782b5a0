//! The Node condition and the Events that a monitor writes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, NodeCondition, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Client,
    api::{ObjectMeta, Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::json;
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tracer_core::model::report::Verdict;
use tracer_fleet::{CONDITION, VerdictSummary};

use crate::{
    background::{self, jittered},
    cluster::{
        Kind,
        access::{self, Access},
        request::{self, Refusal},
    },
};

/// The interval between heartbeats, and the jitter that is added to it. It is long because each write
/// wakes everything that watches Nodes, and it ends before the 90 s after which an idle connection does.
const HEARTBEAT: Duration = Duration::from_secs(76);
const JITTER: Duration = Duration::from_secs(10);
const BETWEEN_WRITES: Duration = Duration::from_secs(2);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Writes between two heartbeats that only name further Services or peers that work.
const MINOR_WRITES: u32 = 2;
const LAST_WORD: Duration = Duration::from_secs(5);
/// A Node's Events live in the default namespace.
const EVENTS: &str = "/api/v1/namespaces/default/events";

pub struct Publisher {
    latest: watch::Sender<VerdictSummary>,
    ended: oneshot::Receiver<()>,
}

impl Publisher {
    pub fn start(access: Access, node: String) -> Result<Self> {
        let (latest, digests) = watch::channel(VerdictSummary::stopped());
        let (end, ended) = oneshot::channel();
        let writer =
            Writer { access, node, client: None, written: None, minor_writes: 0, failing: false };
        background::spawn(move || async move {
            writer.run(digests).await;
            let _ = end.send(());
        })?;
        Ok(Self { latest, ended })
    }

    pub fn offer(&self, verdict: &Verdict) {
        self.latest.send_replace(VerdictSummary::brief(verdict));
    }

    /// A monitor that has stopped sees nothing, and must not leave the node marked healthy.
    pub async fn stop(self) {
        drop(self.latest);
        let _ = timeout(LAST_WORD, self.ended).await;
    }
}

struct Written {
    verdict_summary: VerdictSummary,
    since: Timestamp,
    next_heartbeat: Instant,
}

struct Writer {
    access: Access,
    node: String,
    /// The connection of the last write.
    client: Option<Client>,
    written: Option<Written>,
    minor_writes: u32,
    failing: bool,
}

impl Writer {
    /// Heartbeats follow verdicts, so a monitor that hangs goes stale.
    async fn run(mut self, mut digests: watch::Receiver<VerdictSummary>) {
        let mut not_before = Instant::now();
        while digests.changed().await.is_ok() {
            let verdict_summary = digests.borrow_and_update().clone();
            if Instant::now() >= not_before && self.is_due(&verdict_summary) {
                let pause = match self.write(verdict_summary).await {
                    Ok(()) => BETWEEN_WRITES,
                    Err(asked) => asked.max(jittered(AFTER_FAILURE)),
                };
                not_before = Instant::now() + pause;
            }
        }
        while let Err(asked) = self.write(VerdictSummary::stopped()).await {
            sleep(asked.max(BETWEEN_WRITES)).await;
        }
    }

    fn is_due(&mut self, verdict_summary: &VerdictSummary) -> bool {
        let Some(last) = self.written.as_ref().filter(|last| Instant::now() < last.next_heartbeat)
        else {
            self.minor_writes = 0;
            return true;
        };
        if verdict_summary.differs_from(&last.verdict_summary) {
            return true;
        }
        let minor =
            self.minor_writes < MINOR_WRITES && verdict_summary.adds_to(&last.verdict_summary);
        self.minor_writes += u32::from(minor);
        minor
    }

    /// A failure gives the wait that the server asked for. It is logged once, and not at each new try.
    async fn write(&mut self, verdict_summary: VerdictSummary) -> Result<(), Duration> {
        let result = self.try_write(verdict_summary).await;
        if result.as_ref().is_err_and(|error| !error.is::<Refusal>()) {
            self.client = None;
        }
        match (&result, std::mem::replace(&mut self.failing, result.is_err())) {
            (Err(error), false) => {
                tracing::warn!("cannot publish the verdict: {}", access::reason(error))
            }
            (Ok(()), true) => {
                tracing::info!(target: crate::output::log::ALWAYS_SHOWN, "the verdict is published again")
            }
            _ => {}
        }
        result.map_err(|error| request::wait_asked_by(&error).unwrap_or_default())
    }

    async fn try_write(&mut self, verdict_summary: VerdictSummary) -> Result<()> {
        let same = self
            .written
            .as_ref()
            .filter(|last| last.verdict_summary.status == verdict_summary.status);
        // An old connection may have gone dead with the very fault that is to be published.
        let client = match self.client.take().filter(|_| same.is_some() || self.failing) {
            Some(client) => client,
            None => self.access.connect().await?.client,
        };
        self.client = Some(client.clone());
        let now = Timestamp::now();
        let since = same.map_or(now, |last| last.since);
        let condition = NodeCondition {
            type_: CONDITION.into(),
            status: verdict_summary.condition_status().into(),
            reason: Some(verdict_summary.reason().into()),
            message: Some(verdict_summary.message()),
            last_heartbeat_time: Some(Time(now)),
            last_transition_time: Some(Time(since)),
        };
        // A strategic merge leaves the kubelet's conditions alone.
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        let (nodes, options) = (Request::new(Kind::Node.path()), PatchParams::default());
        let patch = nodes.patch_subresource("status", &self.node, &options, &patch)?;
        timeout(access::ANSWER, request::fetch(&client, patch)).await.context("no answer")??;
        if verdict_summary
            .is_an_event_after(self.written.as_ref().map(|last| &last.verdict_summary))
        {
            let event = serde_json::to_vec(&self.event(&verdict_summary, now))?;
            let create = Request::new(EVENTS).create(&PostParams::default(), event)?;
            if let Err(error) = request::fetch(&client, create).await {
                tracing::warn!("cannot publish an Event: {}", access::reason(&error));
            }
        }
        self.written = Some(Written {
            verdict_summary,
            since,
            next_heartbeat: Instant::now() + HEARTBEAT + JITTER.mul_f64(fastrand::f64()),
        });

        Ok(())
    }

    fn event(&self, verdict_summary: &VerdictSummary, now: Timestamp) -> Event {
        let node = || Some(self.node.clone());

        Event {
            metadata: ObjectMeta {
                generate_name: Some("viptrace-".into()),
                ..ObjectMeta::default()
            },
            // `kubectl describe node` looks for Events whose uid is the name, as the kubelet's are.
            involved_object: ObjectReference {
                kind: Some("Node".into()),
                name: node(),
                uid: node(),
                ..ObjectReference::default()
            },
            type_: Some(
                if verdict_summary.status.is_fault() { "Warning" } else { "Normal" }.into(),
            ),
            reason: Some(format!("ServicePath{}", verdict_summary.reason())),
            message: Some(verdict_summary.message()),
            source: Some(EventSource { component: Some("viptrace".into()), host: node() }),
            count: Some(1),
            first_timestamp: Some(Time(now)),
            last_timestamp: Some(Time(now)),
            ..Event::default()
        }
    }
}
