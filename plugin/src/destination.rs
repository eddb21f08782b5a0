//! What the plugin itself must know of `--to`. The tracer reads and checks all of it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{cluster::name_in, kubectl::Kubectl, name::Name};

pub struct Destination<'a> {
    pub typed: &'a str,
    /// The namespace of a name that has none.
    pub namespace: String,
}

impl Destination<'_> {
    fn without_port(&self) -> &str {
        self.typed.split(':').next().unwrap_or_default()
    }

    /// The Services that it may name, each as a namespace and a name, the likeliest first.
    fn services(&self) -> Vec<(Name, Name)> {
        let (text, own) = (self.without_port(), &*self.namespace);
        let labels = Vec::from_iter(text.split('.'));
        let readings = match (text.split_once('/'), &labels[..]) {
            (Some((word @ ("svc" | "service" | "services"), name)), _) => {
                vec![(word, name), (own, name)]
            }
            (Some((namespace, name)), _) if !namespace.contains('.') => vec![(namespace, name)],
            (None, [name]) => vec![(own, *name)],
            (None, [name, namespace] | [name, namespace, "svc", ..]) => vec![(*namespace, *name)],
            _ => Vec::new(),
        };
        let parse = |(namespace, name): (&str, &str)| namespace.parse().ok().zip(name.parse().ok());
        readings.into_iter().filter_map(parse).collect()
    }

    /// The nodes that have a ready endpoint of the Service that it names.
    pub fn backend_nodes(&self, kubectl: &Kubectl) -> Result<BTreeSet<Name>> {
        let services = self.services();
        ensure!(
            !services.is_empty(),
            "--backends needs --to namespace/service: name the nodes with --also"
        );
        let mut slices = Vec::new();
        for (namespace, name) in services {
            let words = format!(
                "endpointslices --namespace={namespace} -l kubernetes.io/service-name={name}"
            );
            let listed = kubectl.get(&words).with_context(|| {
                format!("cannot find the backends of {}: name them with --also", self.typed)
            })?;
            slices.extend(listed["items"].as_array().into_iter().flatten().cloned());
            if !slices.is_empty() {
                break;
            }
        }
        let endpoints = slices.iter().filter_map(|slice| slice["endpoints"].as_array()).flatten();
        let ready = endpoints.filter(|endpoint| endpoint["conditions"]["ready"] != false);
        Ok(ready.filter_map(|endpoint| name_in(&endpoint["nodeName"])).collect())
    }

    /// The pod that it names, for a tracer on another node. Its spec is left out, since that may hold secrets.
    pub fn pod(&self, kubectl: &Kubectl) -> Result<Option<Value>> {
        let named = self
            .without_port()
            .split_once('/')
            .filter(|(word, _)| ["pod", "pods", "po"].contains(word));
        let Some(name) = named.and_then(|(_, name)| name.parse::<Name>().ok()) else {
            return Ok(None);
        };
        let pod = kubectl.get_if_possible(&format!("pod {name} --namespace={}", self.namespace))?;
        let (metadata, spec) = (&pod["metadata"], &pod["spec"]);
        Ok((!pod.is_null()).then(|| json!({
            "kind": "Pod",
            "metadata": {"name": metadata["name"], "namespace": metadata["namespace"], "labels": metadata["labels"]},
            "spec": {"nodeName": spec["nodeName"], "hostNetwork": spec["hostNetwork"]},
            "status": pod["status"],
        })))
    }
}
