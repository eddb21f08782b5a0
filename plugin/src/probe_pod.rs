//! The pod that is started on a node which has no other to probe from.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use tracer_fleet::{MESH_PROXIES, PROBE_POD};

use crate::{
    cli::PodOptions,
    kubectl::Kubectl,
    name::Name,
    pod::{OwnPod, POLL, explanation},
    terminal,
};

/// The time that the network gets after the kubelet's first complaint. It tries again every 15 s at most.
const SECOND_TRY: Duration = Duration::from_secs(20);
const NOBODY: u32 = 65534;

/// How the pod's start ended.
pub enum Start {
    Running,
    /// In the kubelet's words.
    NoNetwork(String),
    /// Something else stopped it, which says nothing of the node's network.
    Failed(String),
}

/// Whether one of a node's pods can send probes to any Service.
pub fn is_among(kubectl: &Kubectl, pods: &[Value]) -> Result<bool> {
    for pod in pods.iter().filter(|pod| is_usable(pod)) {
        let namespace = pod["metadata"]["namespace"].as_str().unwrap_or_default();
        let policies = format!("networkpolicies.networking.k8s.io --namespace={namespace}");
        if !each(&kubectl.get_if_possible(&policies)?["items"]).any(|it| may_confine(it, pod)) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a policy of the pod's namespace may limit its egress. An expression is taken to match.
fn may_confine(policy: &Value, pod: &Value) -> bool {
    let labels = policy["spec"]["podSelector"]["matchLabels"].as_object();
    each(&policy["spec"]["policyTypes"]).any(|direction| direction == "Egress")
        && labels.into_iter().flatten().all(|(key, value)| pod["metadata"]["labels"][key] == *value)
}

/// Whether a listed pod has a network that probes can be sent from, straight to the node.
fn is_usable(pod: &Value) -> bool {
    let mut containers =
        each(&pod["spec"]["containers"]).chain(each(&pod["spec"]["initContainers"]));
    pod["spec"]["hostNetwork"] != true
        && pod["spec"]["runtimeClassName"].is_null()
        && pod["metadata"]["deletionTimestamp"].is_null()
        && pod["status"]["podIP"].is_string()
        && conditions(pod).any(|it| it["type"] == "Ready" && it["status"] == "True")
        && !containers.any(|it| MESH_PROXIES.iter().any(|proxy| it["name"] == *proxy))
        && pod["metadata"]["annotations"]["ambient.istio.io/redirection"] != "enabled"
}

fn conditions(object: &Value) -> impl Iterator<Item = &Value> {
    each(&object["status"]["conditions"])
}

fn each(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// It meets Pod Security's restricted level, and asks meshes to leave it alone.
pub fn create<'a>(
    kubectl: &'a Kubectl,
    options: &'a PodOptions,
    node: &Name,
    lifetime: Duration,
) -> Result<OwnPod<'a>> {
    OwnPod::create(kubectl, options, node, (PROBE_POD, lifetime), |pod| {
        let labels = &mut pod["metadata"]["labels"];
        labels["app.kubernetes.io/component"] = "probe".into();
        labels["sidecar.istio.io/inject"] = "false".into();
        labels["istio.io/dataplane-mode"] = "none".into();
        pod["metadata"]["annotations"] = json!({"linkerd.io/inject": "disabled"});
        pod["spec"]["containers"][0]["securityContext"] = json!({
            "runAsNonRoot": true,
            "runAsUser": NOBODY,
            "runAsGroup": NOBODY,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
    })
}

/// Waits for the pod's address. The network has until `deadline` to come up, and a short time anyway.
pub fn wait(pod: &OwnPod, deadline: Instant) -> Result<Start> {
    let (began, timeout) = (Instant::now(), *pod.options.start_timeout);
    let mut first_complaint = None;
    loop {
        let object = pod.read()?;
        let status = &object["status"];
        let state = &status["containerStatuses"][0]["state"];
        let told = [&state["waiting"], &state["terminated"], status].map(explanation);
        let told = told.into_iter().flatten().next();
        if status["phase"] == "Failed" || state["terminated"].is_object() {
            return Ok(Start::Failed(told.unwrap_or("it ended".into())));
        } else if status["podIP"].is_string() {
            return Ok(Start::Running);
        }
        let warnings = told.iter().cloned().chain(warnings(pod, &object)?).collect::<Vec<_>>();
        let complaint = warnings.iter().rfind(|words| is_about_network(words));
        first_complaint = first_complaint.or(complaint.map(|_| Instant::now()));
        let has_had_time = began.elapsed() >= timeout
            || first_complaint.is_some_and(|it| it.elapsed() >= SECOND_TRY);
        if has_had_time && Instant::now() >= deadline {
            return Ok(match (complaint, warnings.last()) {
                (Some(words), _) => Start::NoNetwork(words.clone()),
                // A CNI that hangs makes no event for minutes. The tracer's pod, which needs none, runs.
                (None, Some(words)) if words == "ContainerCreating" => Start::NoNetwork(format!(
                    "ContainerCreating, with no address after {}",
                    humantime::format_duration(Duration::from_secs(began.elapsed().as_secs()))
                )),
                (None, words) => {
                    Start::Failed(words.cloned().unwrap_or("its kubelet has said nothing".into()))
                }
            });
        }
        terminal::pause(3 * POLL)?;
    }
}

/// What the kubelet holds against the node, the pod and its sandbox. The most exact comes last.
fn warnings(pod: &OwnPod, object: &Value) -> Result<Vec<String>> {
    let namespace = &pod.options.pod_namespace;
    let selector = format!("involvedObject.name={},type=Warning", pod.name);
    // The caller may lack the right to read either.
    let node = pod.kubectl.get_if_possible(&format!("node {}", pod.node))?;
    let events = format!("events --namespace={namespace} --field-selector {selector}");
    let events = pod.kubectl.get_if_possible(&events)?;
    let is_unmet = |it: &&Value| it["status"] == "False" && it["message"].is_string();
    let of_node = conditions(&node).filter(is_unmet).filter(|it| it["type"] == "Ready");
    let of_pod =
        conditions(object).filter(is_unmet).filter(|it| it["type"] == "PodReadyToStartContainers");
    let mut events = events["items"].as_array().cloned().unwrap_or_default();
    events.sort_by_key(|event| event["lastTimestamp"].as_str().map(String::from));
    Ok(of_node.chain(of_pod).chain(&events).filter_map(explanation).collect())
}

fn is_about_network(words: &str) -> bool {
    ["network", "cni"].iter().any(|word| words.to_lowercase().contains(word))
}
