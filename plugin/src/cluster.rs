//! Finds the node that a target is on.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    kubectl::{Kubectl, is_forbidden},
    name::{Name, Target},
    terminal, workload,
};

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

pub fn name_in(value: &Value) -> Option<Name> {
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
    // A namespace that is called `deploy` outranks that word's other meaning.
    let kind = namespace.as_ref().and_then(|word| workload::Kind::named(&word.to_string()));
    let pod = match (pod, kind) {
        (Err(_), Some(kind)) if !terminal::was_interrupted() => {
            workload::one_pod(kubectl, kind, name)?
        }
        (pod, _) => {
            pod.with_context(|| format!("cannot find the pod {name} (a node is node/NAME)"))?
        }
    };
    let name = name_in(&pod["metadata"]["name"]).context("a pod has no name")?;
    let namespace = name_in(&pod["metadata"]["namespace"]).context("a pod has no namespace")?;
    let name = format!("{namespace}/{name}");
    let node = name_in(&pod["spec"]["nodeName"]);
    let node = node.with_context(|| format!("the pod {name} is on no node yet"))?;
    let address = pod["status"]["podIP"].as_str().and_then(|address| address.parse().ok());
    let on_host = pod["spec"]["hostNetwork"] == true;
    ensure!(address.is_some() || on_host, "the pod {name} has no address yet: try node/{node}");
    Ok(Place { node, pod: Some(ClientPod { name, address: address.filter(|_| !on_host) }) })
}
