//! One node's result, and how it is read from its Node object.

use std::time::{Duration, SystemTime};

use serde::Deserialize;

use crate::{CONDITION, VerdictSummary};

/// What is known of one node.
pub struct NodeResult {
    pub node: String,
    pub zone: Option<String>,
    pub summary: VerdictSummary,
    /// Whether its monitor's last word is too old to say anything.
    pub is_stale: bool,
    /// The time since the result was last renewed, and the time since its status last changed.
    pub age: Option<Duration>,
    pub lasted: Option<Duration>,
    /// When the result was last renewed.
    pub time: Option<SystemTime>,
}

/// The few fields of a Node that are needed. The others are skipped without being held.
#[derive(Deserialize)]
pub struct NodeObject {
    metadata: Metadata,
    #[serde(default)]
    status: NodeStatus,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    #[serde(default)]
    labels: Labels,
}

#[derive(Default, Deserialize)]
struct Labels {
    #[serde(rename = "topology.kubernetes.io/zone")]
    zone: Option<String>,
    #[serde(rename = "kubernetes.io/os")]
    system: Option<String>,
    #[serde(rename = "eks.amazonaws.com/compute-type")]
    compute_type: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Default, Deserialize)]
struct NodeStatus {
    conditions: Option<Vec<Condition>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: Option<String>,
    message: Option<String>,
    last_heartbeat_time: Option<String>,
    last_transition_time: Option<String>,
}

impl NodeObject {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().flatten().find(|condition| condition.kind == kind)
    }

    /// Whether the control plane cannot reach the kubelet.
    fn is_out_of_touch(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == "Unknown")
    }

    /// Why no tracer can be started there, if none can.
    pub fn obstacle(&self) -> Option<&'static str> {
        let Labels { system, compute_type, kind, .. } = &self.metadata.labels;
        if compute_type.as_deref() == Some("fargate") || kind.as_deref() == Some("virtual-kubelet")
        {
            Some("it is a virtual node")
        } else if system.as_ref().is_some_and(|system| system != "linux") {
            Some("it does not run Linux")
        } else {
            self.is_out_of_touch().then_some("its kubelet is out of touch")
        }
    }

    /// The result of a check that has just ended there.
    pub fn checked(&self, summary: VerdictSummary, now: SystemTime) -> NodeResult {
        let (node, zone) = (self.metadata.name.clone(), self.metadata.labels.zone.clone());
        NodeResult {
            node,
            zone,
            summary,
            is_stale: false,
            age: Some(Duration::ZERO),
            lasted: None,
            time: Some(now),
        }
    }

    /// What its monitor last published.
    pub fn published(&self, now: SystemTime, stale_after: Duration) -> NodeResult {
        let Some(ours) = self.condition(CONDITION) else {
            let why = self.obstacle().unwrap_or("run `viptrace monitor --publish`");
            let why = format!("no monitor has published here: {why}");
            return NodeResult {
                age: None,
                time: None,
                ..self.checked(VerdictSummary::unknown(why), now)
            };
        };
        let age_of = |time: &Option<String>| {
            let time = humantime::parse_rfc3339(time.as_ref()?).ok()?;
            Some(now.duration_since(time).unwrap_or_default())
        };
        let [reason, message] = [&ours.reason, &ours.message].map(|it| it.as_deref().unwrap_or(""));
        let (last, age) =
            (VerdictSummary::parse(reason, message), age_of(&ours.last_heartbeat_time));
        let time = age.map(|age| now - age);
        let why = match age {
            _ if age.is_none_or(|age| age > stale_after) => "stale",
            _ if self.is_out_of_touch() => "the node is out of touch",
            _ => {
                let lasted = age_of(&ours.last_transition_time);
                return NodeResult { age, lasted, time, ..self.checked(last, now) };
            }
        };
        let summary = format!("{why}; it was {}: {}", last.status, last.summary);
        NodeResult {
            is_stale: true,
            age,
            time,
            ..self.checked(VerdictSummary::unknown(summary), now)
        }
    }
}
