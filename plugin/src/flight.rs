//! `report`: brings back the end of the flight recording that a node's monitor keeps.
//!
//! It reads the node's folder from a pod of its own, so the monitor need not be running.

use std::convert::identity;

use anyhow::{Context, Result};

use crate::{
    cli::Report,
    cluster,
    kubectl::{Kubectl, finish},
    name::Name,
    recordings,
    remote::{Exit, Tracer, compact},
    session::SPARE,
    tracer_pod::{HOST_ROOT, TracerPod},
};

/// Where the chart and the systemd unit have the recordings, unless they are told otherwise.
const USUAL_FOLDER: &str = "/var/lib/viptrace/recordings";

pub fn report(kubectl: &Kubectl, options: &Report) -> Result<Exit> {
    recordings::check_folder(&options.record_dir)?;
    let node = cluster::locate(kubectl, &options.target)?.node;
    let folder = options.flight_dir.clone().map_or_else(|| monitors_folder(kubectl, &node), Ok)?;
    let lifetime = SPARE.saturating_add(*options.pod.start_timeout);
    let pod = TracerPod::create(kubectl, &options.pod, &node, lifetime)?;
    pod.wait_until_running()?;

    let last = compact(*options.last);
    let collect = pod.remote(
        "collect",
        &[format!("{HOST_ROOT}/{}", folder.trim_start_matches('/')), last.clone()],
    );
    let count = finish(collect.stdin_null().stdout_capture()).with_context(|| {
        format!("{node} has no flight recording in {folder}: run a monitor with --record-dir there, or pass --flight-dir")
    })?;
    let count: u16 = String::from_utf8(count)?
        .trim()
        .parse()
        .context("the pod's viptrace gave no count of files")?;
    let files: Vec<String> = (1..=count).map(|number| format!("{number}.vtr")).collect();
    recordings::save_parts(&pod, &files, &options.record_dir)?;

    let report =
        ["report".into(), format!("--last={last}"), format!("--output={}", options.output)];
    let arguments = [&report[..], &files, &options.more].concat();
    Tracer::start(&pod, &arguments, identity)?.wait(None, || Ok(()))
}

/// The folder on the node that the chart's monitor there records in, or else the usual one.
fn monitors_folder(kubectl: &Kubectl, node: &Name) -> Result<String> {
    let monitors = "-l app.kubernetes.io/name=viptrace,app.kubernetes.io/component=monitor";
    let pods = kubectl.get_if_possible(&format!(
        "pods --all-namespaces {monitors} --field-selector spec.nodeName={node}"
    ))?;
    let mut volumes = pods["items"][0]["spec"]["volumes"].as_array().into_iter().flatten();
    let state = volumes.find(|volume| volume["name"] == "state");
    let path = state.and_then(|state| state["hostPath"]["path"].as_str());
    Ok(path.map_or(USUAL_FOLDER.into(), |path| format!("{path}/recordings")))
}
