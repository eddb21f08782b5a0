//! The cluster state that a tracer is sent, read with the caller's credentials.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::Result;
use serde_json::Value;

use crate::{
    kubectl::{Kubectl, is_forbidden, said},
    name::Name,
    terminal::say_once,
};

/// Each resource, and its kind.
const SHARED: [(&str, &str); 5] = [
    ("nodes", "Node"),
    ("services", "Service"),
    ("endpointslices.discovery.k8s.io", "EndpointSlice"),
    ("networkpolicies.networking.k8s.io", "NetworkPolicy"),
    ("servicecidrs.networking.k8s.io", "ServiceCIDR"),
];

/// The further kinds of policy, which most clusters do not have.
const OTHER_POLICIES: [&str; 10] = [
    "adminnetworkpolicies.policy.networking.k8s.io",
    "baselineadminnetworkpolicies.policy.networking.k8s.io",
    "clusternetworkpolicies.policy.networking.k8s.io",
    "clusternetworkpolicies.crd.antrea.io",
    "networkpolicies.crd.antrea.io",
    "egressfirewalls.k8s.ovn.org",
    "ciliumnetworkpolicies.cilium.io",
    "ciliumclusterwidenetworkpolicies.cilium.io",
    "networkpolicies.crd.projectcalico.org",
    "globalnetworkpolicies.crd.projectcalico.org",
];

/// Reads cluster state for any number of nodes. What they have in common is read once for all that wait.
pub struct StateReader<'a> {
    kubectl: &'a Kubectl,
    /// A pod that every node is told of, because it is the destination.
    named_pod: Option<Value>,
    /// What every node is told, and when reading it began.
    shared: Mutex<Option<(Instant, Shared)>>,
}

#[derive(Clone)]
struct Shared {
    text: Arc<str>,
    knows_policies: bool,
    /// The time that reading it took.
    cost: Duration,
}

/// What one node is told.
pub struct NodeState {
    /// A cluster file.
    pub text: String,
    pub knows_pods: bool,
    pub knows_policies: bool,
}

impl<'a> StateReader<'a> {
    pub fn new(kubectl: &'a Kubectl, named_pod: Option<Value>) -> Self {
        Self { kubectl, named_pod, shared: Mutex::default() }
    }

    /// None of the state is from before `since`.
    pub fn for_node(&self, node: &Name, since: Instant) -> Result<NodeState> {
        let Shared { text, knows_policies, .. } = self.shared(since)?;
        let own = self.pods_on(node)?.map(|pods| {
            // If it is the node's own too, the later copy counts.
            document("Pod", self.named_pod.iter().cloned().chain(pods).collect())
        });
        Ok(NodeState {
            knows_pods: own.is_some(),
            knows_policies,
            text: own.unwrap_or_default() + &text,
        })
    }

    /// The age to which shared state should serve, so that a large cluster is not listed without end.
    pub fn rest(&self) -> Duration {
        const REST_PER_WORK: u32 = 10;
        const LONGEST: Duration = Duration::from_secs(120);
        let kept = self.shared.lock().expect("no holder of this lock panics");
        kept.as_ref().map_or(Duration::ZERO, |(_, it)| LONGEST.min(it.cost * REST_PER_WORK))
    }

    /// A node gets only its own: a pod's spec may hold secrets that another node has no right to.
    pub fn pods_on(&self, node: &Name) -> Result<Option<Vec<Value>>> {
        self.list(&format!("pods --field-selector spec.nodeName={node}"), "Pod")
    }

    fn shared(&self, since: Instant) -> Result<Shared> {
        let mut kept = self.shared.lock().expect("no holder of this lock panics");
        match kept.take().filter(|(read, _)| *read >= since) {
            Some(recent) => Ok(kept.insert(recent).1.clone()),
            None => Ok(kept.insert((Instant::now(), self.read_shared()?)).1.clone()),
        }
    }

    fn read_shared(&self) -> Result<Shared> {
        let began = Instant::now();
        let served = self.kubectl.command("api-resources --verbs=list -o name", &[]);
        // It fails if any one group is unavailable, and still lists the others.
        let served = served.stdin_null().stderr_null().read().unwrap_or_default();
        let others = OTHER_POLICIES.into_iter().filter(|it| served.lines().any(|line| line == *it));
        // A file with no document at all is refused.
        let (mut text, mut knows_policies) = (document("", Vec::new()), true);
        for (resource, kind) in SHARED.into_iter().chain(others.map(|resource| (resource, ""))) {
            match self.list(resource, kind)? {
                Some(items) => text += &document(kind, items),
                None => knows_policies &= !resource.contains("policies"),
            }
        }
        Ok(Shared { text: text.into(), knows_policies, cost: began.elapsed() })
    }

    /// None if it is forbidden, or newer than the cluster. `kind` is empty if only the items name theirs.
    fn list(&self, resource: &str, kind: &str) -> Result<Option<Vec<Value>>> {
        let what = if kind.is_empty() { resource.into() } else { format!("every {kind}") };
        match self.kubectl.get(&format!("{resource} --all-namespaces")) {
            Ok(mut list) => Ok(serde_json::from_value(list["items"].take())?),
            Err(error) if is_forbidden(&error) => {
                say_once(&format!("you may not list {what}, so the tracer judges without them"));
                Ok(None)
            }
            Err(error) if said(&error, "doesn't have a resource type") => Ok(None),
            Err(error) => Err(error.context(format!("cannot list {what}"))),
        }
    }
}

/// Only a list that names its kind can say that there is none of it.
fn document(kind: &str, mut items: Vec<Value>) -> String {
    // A Node's images are most of its size.
    for status in items.iter_mut().filter_map(|item| item.get_mut("status")?.as_object_mut()) {
        status.remove("images");
    }
    format!(r#"{{"kind":"{kind}List","items":{}}}"#, Value::from(items))
}
