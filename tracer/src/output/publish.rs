//! The Node condition and the Events that a monitor writes, and that `status` reads.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::{
    api::core::v1::{Event, EventSource, Node, NodeCondition, ObjectReference},
    apimachinery::pkg::apis::meta::v1::Time,
    jiff::Timestamp,
};
use kube::{
    Api,
    api::{ListParams, ObjectMeta, Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};
use tracer_core::model::report::Verdict;

use super::condition::{CONDITION, PublishedStatus, VerdictSummary};
use crate::{
    background::{self, jittered},
    cluster::{
        access::{self, Access},
        list_in_pages,
    },
};

/// The interval between heartbeats. It is long because each write wakes everything that watches
/// Nodes.
const HEARTBEAT: Duration = Duration::from_secs(80);
const BETWEEN_WRITES: Duration = Duration::from_secs(2);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Writes between two heartbeats that only name further Services that work.
const MINOR_WRITES: u32 = 2;
const LAST_WORD: Duration = Duration::from_secs(5);

pub struct Publisher {
    latest: watch::Sender<VerdictSummary>,
    ended: oneshot::Receiver<()>,
}

impl Publisher {
    pub fn start(access: Access, node: String) -> Result<Self> {
        let (latest, digests) = watch::channel(VerdictSummary::stopped());
        let (end, ended) = oneshot::channel();
        let writer = Writer { access, node, written: None, minor_writes: 0, failing: false };
        background::spawn(move || async move {
            writer.run(digests).await;
            let _ = end.send(());
        })?;
        Ok(Self { latest, ended })
    }

    pub fn offer(&self, verdict: &Verdict) {
        self.latest.send_replace(VerdictSummary::of(verdict));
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
                let pause = if self.write(verdict_summary).await {
                    BETWEEN_WRITES
                } else {
                    jittered(AFTER_FAILURE)
                };
                not_before = Instant::now() + pause;
            }
        }
        while !self.write(VerdictSummary::stopped()).await {
            sleep(BETWEEN_WRITES).await;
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
        let minor = self.minor_writes < MINOR_WRITES
            && !verdict_summary.works.is_subset(&last.verdict_summary.works);
        self.minor_writes += u32::from(minor);
        minor
    }

    /// Whether it worked. A failure is logged once, and not at each new try.
    async fn write(&mut self, verdict_summary: VerdictSummary) -> bool {
        let result = self.try_write(verdict_summary).await;
        match (&result, std::mem::replace(&mut self.failing, result.is_err())) {
            (Err(error), false) => {
                tracing::warn!("cannot publish the verdict: {}", access::reason(error))
            }
            (Ok(()), true) => {
                tracing::info!(target: crate::output::log::ALWAYS_SHOWN, "the verdict is published again")
            }
            _ => {}
        }
        result.is_ok()
    }

    async fn try_write(&mut self, verdict_summary: VerdictSummary) -> Result<()> {
        // An old connection may have gone dead with the very fault that is to be published.
        let client = self.access.connect().await?.client;
        let now = Timestamp::now();
        let same = self
            .written
            .as_ref()
            .filter(|last| last.verdict_summary.status == verdict_summary.status);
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
        let (nodes, options) = (Api::<Node>::all(client.clone()), PatchParams::default());
        timeout(access::ANSWER, nodes.patch_status(&self.node, &options, &patch))
            .await
            .context("no answer")??;
        if verdict_summary
            .is_an_event_after(self.written.as_ref().map(|last| &last.verdict_summary))
        {
            let events = Api::<Event>::namespaced(client.clone(), "default");
            let created = timeout(
                access::ANSWER,
                events.create(&PostParams::default(), &self.event(&verdict_summary, now)),
            )
            .await;
            if let Err(error) = created.context("no answer").and_then(|created| Ok(created?)) {
                tracing::warn!("cannot publish an Event: {}", access::reason(&error));
            }
        }
        self.written = Some(Written {
            verdict_summary,
            since,
            next_heartbeat: Instant::now() + jittered(HEARTBEAT),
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

/// What was last published on each Node that has these labels.
pub async fn read_all(access: &Access, labels: Option<&str>) -> Result<Vec<PublishedStatus>> {
    let reach = |error| anyhow::anyhow!("cannot reach the API server: {}", access::reason(&error));
    let nodes = Api::<Node>::all(access.connect().await.map_err(reach)?.client);
    let wanted = ListParams { label_selector: labels.map(Into::into), ..ListParams::default() };
    let published = list_in_pages(&nodes, wanted, |node| Some(read(node))).await;
    published.map_err(|error| anyhow::anyhow!("cannot list Nodes: {}", access::reason(&error)))
}

fn read(node: Node) -> PublishedStatus {
    let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
    let find = |wanted: &str| conditions.iter().find(|condition| condition.type_ == wanted);
    let ours = find(CONDITION);
    let age = |time: &Option<Time>| {
        Some(Timestamp::now().duration_since(time.as_ref()?.0).try_into().unwrap_or_default())
    };
    let text = |text: &Option<String>| text.clone().unwrap_or_default();
    PublishedStatus {
        node: text(&node.metadata.name),
        verdict_summary: ours
            .map(|ours| VerdictSummary::parse(&text(&ours.reason), &text(&ours.message))),
        age: ours.and_then(|ours| age(&ours.last_heartbeat_time)),
        lasted: ours.and_then(|ours| age(&ours.last_transition_time)),
        kubelet_unreachable: find("Ready").is_some_and(|ready| ready.status == "Unknown"),
    }
}
