//! Finds the nodes that a run is for.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    kubectl::{Kubectl, is_forbidden},
    name::{Name, Target},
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
