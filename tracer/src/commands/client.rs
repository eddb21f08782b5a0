//! Finds the client that `--from` names.

use std::fs::File;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use tracer_core::model::{
    cluster::{Cluster, Owner, OwnerKind},
    filter::Source,
    service::Name,
};

use super::names::{means_pod, suggestion, suggestion_as};
use crate::host::netns;

const FORMS: &str = "expected namespace/pod, namespace/*, pod/NAME, deploy/NAME, ds/NAME, sts/NAME, an address, host, external or netns:PATH";

/// Reads what was typed. A pod's name is not checked, and may stand for another form.
pub fn parse(text: &str, namespace: &str) -> Result<Source> {
    if let Some(path) = text.strip_prefix("netns:") {
        return File::open(path)
            .and_then(|file| netns::within(&file, netns::current))
            .map(Source::Netns)
            .with_context(|| format!("cannot enter the network namespace {path} (`ip netns` and `lsns -t net` list them, as root)"));
    }
    let is_bare_name =
        text.starts_with(|first: char| first.is_ascii_lowercase()) && !text.contains(['/', ':']);
    let bare = || is_bare_name.then(|| Source::Pod(Name::new(namespace, text)));
    text.parse().ok().or_else(bare).ok_or_else(|| anyhow!("invalid --from `{text}`: {FORMS}"))
}

/// Checks a client against the cluster. `namespace` is that of a pod or workload named without one.
pub fn resolve(source: Source, namespace: &str, cluster: &Cluster) -> Result<Source> {
    match source {
        Source::Pod(typed) => {
            require_pods(cluster)?;
            find(&typed, namespace, cluster)
        }
        Source::Namespace(namespace) => {
            require_pods(cluster)?;
            // Such pods may yet start, so this is no error.
            let known = cluster.pods().map(|pod| pod.name.namespace()).unique();
            if !known.clone().contains(&&*namespace) {
                let line = format!(
                    "no pod is in the namespace {namespace} yet{}",
                    suggestion(&namespace, known)
                );
                tracing::warn!("{}", crate::output::printable(&line));
            }
            Ok(Source::Namespace(namespace))
        }
        other => Ok(other),
    }
}

pub fn require_pods(cluster: &Cluster) -> Result<()> {
    ensure!(
        cluster.state.pods.is_some(),
        "naming pods needs cluster state that lists Pods: pass --kubeconfig or --cluster FILE, or give the pod's address"
    );
    Ok(())
}

/// A namespace that is called `pod` or `deploy` outranks that word's other meaning.
fn find(typed: &Name, namespace: &str, cluster: &Cluster) -> Result<Source> {
    let pod = |name: &Name| {
        let pod = cluster.pods().find(|pod| pod.name == *name)?;
        Some(if pod.host_network { Source::Host } else { Source::Pod(name.clone()) })
    };
    let (word, name) = (typed.namespace(), Name::new(namespace, typed.name()));
    if let Some(source) = pod(typed).or_else(|| pod(&name).filter(|_| means_pod(word))) {
        return Ok(source);
    }
    // Of the API, a node asks only for its own pods.
    let here = if cluster.state.origin.is_some() { " on this node" } else { "" };
    let pods = cluster.pods().map(|pod| &pod.name);
    let owners = cluster.pods().filter_map(|pod| pod.owner.as_deref());
    if means_pod(word) {
        bail!("no pod is named {name}{here}{}", suggestion_as(word, &name, pods));
    }
    let Some(kind) = word.parse().ok().filter(|kind| *kind != OwnerKind::Node) else {
        let workloads = owners.map(|owner| format!("{}/{}", owner.kind, owner.name.name()));
        let known = pods.map(Name::to_string).chain(workloads);
        bail!("no pod is named {typed}{here}{}", suggestion(typed.as_str(), known));
    };
    let owner = Owner { kind, name };
    let own = cluster.pods().filter(|pod| pod.owner.as_deref() == Some(&owner)).collect_vec();
    if own.is_empty() {
        let same_name = owners.clone().find(|other| other.name == owner.name);
        let hint = match same_name {
            Some(other) => {
                suggestion_as(&other.kind.to_string(), &owner.name, [&other.name].into_iter())
            }
            None => suggestion_as(
                word,
                &owner.name,
                owners.filter(|it| it.kind == kind).map(|it| &it.name),
            ),
        };
        bail!("no pod{here} belongs to {typed} in the namespace {namespace}{hint}");
    }
    Ok(if own.iter().all(|pod| pod.host_network) { Source::Host } else { Source::Workload(owner) })
}
