//! A pod of the plugin's own, from its creation to its removal.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    cli::PodOptions,
    kubectl::{Kubectl, finish, finish_while, said, shielded},
    name::Name,
    terminal::{narrate, say},
};

pub const POLL: Duration = Duration::from_millis(300);
const REMOVAL: Duration = Duration::from_secs(30);

/// Removed when dropped.
pub struct OwnPod<'a> {
    pub node: Name,
    /// Chosen here, so that it can be removed even if the answer to its creation never comes.
    pub name: String,
    pub kubectl: &'a Kubectl,
    pub options: &'a PodOptions,
    may_exist: bool,
}

impl<'a> OwnPod<'a> {
    /// Its name begins with `prefix`, and it ends by itself after `lifetime`. `complete` adds to its manifest.
    pub fn create(
        kubectl: &'a Kubectl,
        options: &'a PodOptions,
        node: &Name,
        (prefix, lifetime): (&str, Duration),
        complete: impl FnOnce(&mut Value),
    ) -> Result<Self> {
        let name = format!("{prefix}-{:010x}", fastrand::u64(..1 << 40));
        let mut pod = Self { node: node.clone(), name, may_exist: true, kubectl, options };
        let namespace = &options.pod_namespace;
        narrate(&format!("starting {namespace}/{} on {node}", pod.name));
        let create = kubectl.command(&format!("create --namespace={namespace} -f -"), &[]);
        let mut manifest = pod.manifest(lifetime);
        complete(&mut manifest);
        let created = finish(create.stdin_bytes(manifest.to_string()).stdout_null());
        let Err(error) = created else { return Ok(pod) };
        pod.may_exist = !["(Forbidden)", "(NotFound)"].iter().any(|reason| said(&error, reason));
        let advice = match said(&error, "violates PodSecurity") {
            true => {
                ", since Pod Security refuses privileged pods there: choose another with --pod-namespace"
            }
            false => "",
        };
        Err(error.context(format!("cannot create a pod in the namespace {namespace}{advice}")))
    }

    /// It names its node and tolerates every taint, so a cordon does not stop it.
    fn manifest(&self, lifetime: Duration) -> Value {
        let seconds = lifetime.as_secs().min(i32::MAX as u64);
        let secrets = self.options.image_pull_secret.iter();
        let secrets: Vec<Value> = secrets.map(|name| json!({"name": name.to_string()})).collect();
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": self.name,
                "labels": {
                    "app.kubernetes.io/name": "viptrace",
                    "app.kubernetes.io/managed-by": "kubectl-viptrace",
                },
            },
            "spec": {
                "nodeName": self.node.to_string(),
                "dnsPolicy": "Default",
                "enableServiceLinks": false,
                "automountServiceAccountToken": false,
                "tolerations": [{"operator": "Exists"}],
                "restartPolicy": "Never",
                "activeDeadlineSeconds": seconds,
                "terminationGracePeriodSeconds": 1,
                "imagePullSecrets": secrets,
                "containers": [{
                    "name": "viptrace",
                    "image": self.options.image,
                    "imagePullPolicy": "IfNotPresent",
                    "command": ["viptrace", "remote", "wait", format!("{seconds}s")],
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                }],
            },
        })
    }

    /// How `kubectl` takes its name.
    pub fn words(&self) -> String {
        format!("{} --namespace={}", self.name, self.options.pod_namespace)
    }

    pub fn read(&self) -> Result<Value> {
        self.kubectl.get(&format!("pod {}", self.words()))
    }
}

/// The reason and the message of a status, a condition or an Event.
pub fn explanation(state: &Value) -> Option<String> {
    let message = state["message"].as_str().and_then(|message| message.lines().next());
    let parts: Vec<&str> = state["reason"].as_str().into_iter().chain(message).collect();
    (!parts.is_empty()).then(|| parts.join(": "))
}

impl Drop for OwnPod<'_> {
    fn drop(&mut self) {
        if !self.may_exist {
            return;
        }
        let (words, began) = (format!("delete pod {}", self.words()), Instant::now());
        let delete = self.kubectl.command(&format!("{words} --wait=false --ignore-not-found"), &[]);
        let in_time = || {
            ensure!(began.elapsed() < REMOVAL, "no answer");
            Ok(())
        };
        if let Err(error) = finish_while(shielded(delete).stdin_null().stdout_null(), in_time) {
            say(&format!("cannot remove the pod ({error:#}): run `kubectl {words}`"));
        }
    }
}
