//! Chooses one pod of a Deployment, DaemonSet or StatefulSet, as `kubectl exec deploy/NAME` does.

use anyhow::{Context, Result};
use serde_json::Value;
use tracer_fleet::{OwnerKind, nearest};

use crate::{kubectl::Kubectl, name::Name, terminal::narrate};

#[derive(Clone, Copy)]
pub struct Kind(OwnerKind);

impl Kind {
    pub fn named(word: &str) -> Option<Self> {
        word.parse().ok().filter(|kind| *kind != OwnerKind::Node).map(Self)
    }

    /// The name of the workload of this kind that a pod belongs to.
    fn owner_of(self, pod: &Value) -> Option<&str> {
        pod["metadata"]["ownerReferences"].as_array()?.iter().find_map(|reference| {
            let (kind, name) =
                OwnerKind::of_reference(reference["kind"].as_str()?, reference["name"].as_str()?)?;
            (kind == self.0).then_some(name)
        })
    }
}

/// A pod that is ready is preferred, and one that is being deleted comes last.
pub fn one_pod(kubectl: &Kubectl, kind: Kind, name: &Name) -> Result<Value> {
    let (word, name) = (kind.0, name.to_string());
    let listed =
        kubectl.get("pods").with_context(|| format!("cannot list the pods of {word}/{name}"))?;
    let pods = || listed["items"].as_array().into_iter().flatten();
    let drawbacks = |pod: &&Value| {
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let is_ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
        let has_address = pod["status"]["podIP"].is_string() && pod["status"]["phase"] == "Running";
        (!pod["metadata"]["deletionTimestamp"].is_null(), !has_address, !is_ready)
    };
    let chosen = pods().filter(|pod| kind.owner_of(pod) == Some(&name)).min_by_key(drawbacks);
    let pod = chosen.with_context(|| {
        let meant = nearest(&name, pods().filter_map(|pod| kind.owner_of(pod)));
        let hint = meant.map(|meant| format!("; did you mean {word}/{meant}?")).unwrap_or_default();
        format!(
            "no pod belongs to {word}/{name} in the namespace {}{hint}",
            kubectl.usual_namespace()
        )
    })?;
    narrate(&format!(
        "taking the pod {} for {word}/{name}",
        pod["metadata"]["name"].as_str().unwrap_or_default()
    ));
    Ok(pod.clone())
}
