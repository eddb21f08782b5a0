//! The tracer's pod, in which viptrace runs.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use duct::Expression;
use serde_json::{Value, json};

use crate::{
    cli::PodOptions,
    kubectl::Kubectl,
    name::Name,
    pod::{OwnPod, POLL, explanation},
};

/// Where the node's root is mounted.
pub const HOST_ROOT: &str = "/host";
const NOT_PULLED: [&str; 4] =
    ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"];

pub struct TracerPod<'a>(OwnPod<'a>);

impl<'a> TracerPod<'a> {
    /// It needs no scheduler, CNI, cluster DNS or ServiceAccount token, and ends by itself after `lifetime`.
    pub fn create(
        kubectl: &'a Kubectl,
        options: &'a PodOptions,
        node: &Name,
        lifetime: Duration,
    ) -> Result<Self> {
        let pod = OwnPod::create(kubectl, options, node, ("viptrace", lifetime), |pod| {
            let spec = &mut pod["spec"];
            (spec["hostNetwork"], spec["hostPID"]) = (true.into(), true.into());
            spec["volumes"] = json!([
                {"name": "host", "hostPath": {"path": "/"}},
                {"name": "files", "emptyDir": {}},
            ]);
            let container = &mut spec["containers"][0];
            container["workingDir"] = "/tmp".into();
            container["env"] = json!([
                {"name": "NODE_NAME", "value": node.to_string()},
                // The tracer is not to look for the API.
                {"name": "KUBERNETES_SERVICE_HOST", "value": ""},
            ]);
            container["securityContext"] =
                json!({"privileged": true, "runAsUser": 0, "readOnlyRootFilesystem": true});
            container["volumeMounts"] = json!([
                {"name": "host", "mountPath": HOST_ROOT, "readOnly": true,
                    "mountPropagation": "HostToContainer"},
                {"name": "files", "mountPath": "/tmp"},
            ]);
        });
        pod.map(Self)
    }

    pub fn node(&self) -> &Name {
        &self.0.node
    }

    pub fn wait_until_running(&self) -> Result<()> {
        let (began, node) = (Instant::now(), self.node());
        let PodOptions { image, start_timeout, .. } = self.0.options;
        loop {
            let pod = self.0.read()?;
            let status = &pod["status"];
            let mut containers = status["containerStatuses"].as_array().into_iter().flatten();
            let own = containers.find(|container| container["name"] == "viptrace");
            let state = own.map_or(&Value::Null, |container| &container["state"]);
            if state["running"].is_object() {
                return Ok(());
            }
            let told = [&state["waiting"], &state["terminated"], status].map(explanation);
            let why = told.into_iter().flatten().next();
            let why = why.unwrap_or("its kubelet has said nothing".into());
            if NOT_PULLED.iter().any(|reason| state["waiting"]["reason"] == *reason) {
                bail!(
                    "{node} cannot pull the image {image}: push viptrace's image to a registry, and name it with --image ({why})"
                );
            }
            let has_ended = status["phase"] == "Failed" || state["terminated"].is_object();
            ensure!(!has_ended, "the pod on {node} ended as it started, from {image} ({why})");
            ensure!(
                began.elapsed() < **start_timeout,
                "the pod on {node} is not running after {start_timeout} ({why}): raise --start-timeout, or run viptrace on the node itself"
            );
            std::thread::sleep(POLL);
        }
    }

    /// `viptrace remote` in the pod.
    pub fn remote(&self, step: &str, arguments: &[String]) -> Expression {
        let exec = format!("exec -i {} -c viptrace -- viptrace remote {step}", self.0.words());
        self.0.kubectl.command(&exec, arguments)
    }
}
