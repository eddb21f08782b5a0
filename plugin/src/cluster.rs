//! What is read from the cluster, with the caller's credentials.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    kubectl::{Kubectl, Refusal},
    name::{Name, Target},
    terminal::say,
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
const OTHER_POLICIES: [&str; 6] = [
    "adminnetworkpolicies.policy.networking.k8s.io",
    "baselineadminnetworkpolicies.policy.networking.k8s.io",
    "clusternetworkpolicies.policy.networking.k8s.io",
    "clusternetworkpolicies.crd.antrea.io",
    "networkpolicies.crd.antrea.io",
    "egressfirewalls.k8s.ovn.org",
];

pub struct Place {
    pub node: Name,
    pub pod: Option<ClientPod>,
}

pub struct ClientPod {
    /// `namespace/name`
    pub name: String,
    /// None on the host's network.
    pub address: Option<IpAddr>,
}

fn name_in(value: &Value) -> Option<Name> {
    value.as_str()?.parse().ok()
}

pub fn locate(kubectl: &Kubectl, target: &Target) -> Result<Place> {
    let (namespace, name) = match target {
        Target::Pod { namespace, name } => (namespace, name),
        Target::Node(node) => {
            return match kubectl.get(&format!("node {node}")) {
                // Starting a pod there needs no right to read it.
                Err(error) if !is_forbidden(&error) => {
                    Err(error.context(format!("cannot find the node {node}")))
                }
                _ => Ok(Place { node: node.clone(), pod: None }),
            };
        }
    };
    let within = namespace.as_ref().map(|name| format!("--namespace={name}")).unwrap_or_default();
    let pod = kubectl.get(&format!("pod {name} {within}"));
    let pod = pod.with_context(|| format!("cannot find the pod {name} (a node is node/NAME)"))?;
    let namespace = name_in(&pod["metadata"]["namespace"]).context("a pod has no namespace")?;
    let name = format!("{namespace}/{name}");
    let node = name_in(&pod["spec"]["nodeName"]);
    let node = node.with_context(|| format!("the pod {name} is on no node yet"))?;
    let address = pod["status"]["podIP"].as_str().and_then(|address| address.parse().ok());
    let on_host = pod["spec"]["hostNetwork"] == true;
    ensure!(address.is_some() || on_host, "the pod {name} has no address yet: try node/{node}");
    Ok(Place { node, pod: Some(ClientPod { name, address: address.filter(|_| !on_host) }) })
}

/// The nodes with a ready endpoint of `namespace/service[:port]`.
pub fn backend_nodes(kubectl: &Kubectl, to: &str) -> Result<BTreeSet<Name>> {
    let names = to.split(':').next().and_then(|service| service.split_once('/'));
    let (namespace, service): (Name, Name) = names
        .filter(|(namespace, _)| !namespace.contains('.'))
        .and_then(|(namespace, name)| namespace.parse().ok().zip(name.parse().ok()))
        .context("--backends needs --to namespace/service: name the nodes with --also")?;
    let slices = kubectl
        .get(&format!(
            "endpointslices --namespace={namespace} -l kubernetes.io/service-name={service}"
        ))
        .with_context(|| format!("cannot find the backends of {to}: name them with --also"))?;
    let slices = slices["items"].as_array().into_iter().flatten();
    let endpoints = slices.filter_map(|slice| slice["endpoints"].as_array()).flatten();
    let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] != false);
    Ok(ready.filter_map(|endpoint| name_in(&endpoint["nodeName"])).collect())
}

/// What every node is told, as a cluster file.
pub fn shared_state(kubectl: &Kubectl) -> Result<String> {
    let lists = SHARED.into_iter().map(|(resource, kind)| list(kubectl, resource, kind));
    let served = kubectl.command("api-resources --verbs=list -o name", &[]);
    // It fails if any one group is unavailable, and still lists the others.
    let served = served.stdin_null().stderr_null().read().unwrap_or_default();
    let others = OTHER_POLICIES.into_iter().filter(|it| served.lines().any(|line| line == *it));
    let lists = lists.chain(others.map(|resource| list(kubectl, resource, "")));
    let lists: Vec<Option<String>> = lists.collect::<Result<_>>()?;
    // A file with no document at all is refused.
    Ok(lists.into_iter().flatten().chain([r#"{"kind":"List","items":[]}"#.into()]).collect())
}

/// Only its own: a pod's spec may hold secrets that another node has no right to.
pub fn pods_on(kubectl: &Kubectl, node: &Name) -> Result<Option<String>> {
    list(kubectl, &format!("pods --field-selector spec.nodeName={node}"), "Pod")
}

/// None if it is forbidden, or newer than the cluster. `kind` is empty if only the items name theirs.
fn list(kubectl: &Kubectl, resource: &str, kind: &str) -> Result<Option<String>> {
    let what = if kind.is_empty() { resource.into() } else { format!("every {kind}") };
    let is_unknown = |error: &anyhow::Error| said(error, "doesn't have a resource type");
    match kubectl.get(&format!("{resource} --all-namespaces")) {
        Ok(list) => {
            // Only a list that names its kind can say that there is none of it.
            Ok(Some(format!(r#"{{"kind":"{kind}List","items":{}}}"#, list["items"])))
        }
        Err(error) if is_forbidden(&error) => {
            say(&format!("you may not list {what}, so the tracer judges without them"));
            Ok(None)
        }
        Err(error) if is_unknown(&error) => Ok(None),
        Err(error) => Err(error.context(format!("cannot list {what}"))),
    }
}

fn is_forbidden(error: &anyhow::Error) -> bool {
    said(error, "(Forbidden)")
}

fn said(error: &anyhow::Error, phrase: &str) -> bool {
    error.downcast_ref().is_some_and(|Refusal(words)| words.contains(phrase))
}
