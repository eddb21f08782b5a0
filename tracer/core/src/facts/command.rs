//! A command that a finding suggests. It is made so that it can be pasted as it stands.
//!
//! Whoever makes one must pass each name through [`quoted`].

use std::fmt::Display;

use super::{Place, terms::Entrance};
use crate::{
    datapath::{Agent, cni_agents},
    model::{cluster::Cluster, report::NextStep, text::quoted},
};

#[derive(Clone, Debug)]
pub struct Command {
    action: Action,
    /// A few words for the comment.
    note: Option<&'static str>,
    /// What it changes, as the rest of a sentence that begins with "it".
    change: Option<&'static str>,
}

#[derive(Clone, Debug)]
enum Action {
    /// A line for any machine that has `kubectl`.
    Kubectl(String),
    /// A line for the host with this name or address.
    On(String, String),
    InPodNetwork(String, Place),
    /// A line for an agent's container on this node.
    InAgent(String, &'static Agent, String),
    /// Restarts the first of these agents that the node has, or else the first.
    Restart(&'static [&'static Agent], String),
    /// Restarts the node's CNI agent, if cluster state lists one.
    RestartCni(String),
}

impl Command {
    fn new(action: Action) -> Self {
        Self { action, note: None, change: None }
    }

    pub fn kubectl(arguments: impl Display) -> Self {
        Self::new(Action::Kubectl(format!("kubectl {arguments}")))
    }

    /// A command for the host with this name or address.
    pub fn on(host: impl Display, line: impl Display) -> Self {
        Self::new(Action::On(line.to_string(), host.to_string()))
    }

    /// A command for a node's or a pod's network namespace.
    pub fn at(place: &Place, line: impl Display) -> Self {
        match place {
            Place::Node(node) => Self::on(node, line),
            pod => Self::new(Action::InPodNetwork(line.to_string(), pod.clone())),
        }
    }

    pub fn in_agent(agent: &'static Agent, node: &str, line: impl Display) -> Self {
        Self::new(Action::InAgent(line.to_string(), agent, node.into()))
    }

    /// None if there are no agents.
    pub fn restart(agents: &'static [&'static Agent], node: &str) -> Option<Self> {
        (!agents.is_empty()).then(|| Self::new(Action::Restart(agents, node.into())))
    }

    pub fn restart_cni(node: &str) -> Self {
        Self::new(Action::RestartCni(node.into()))
    }

    pub fn note(self, note: &'static str) -> Self {
        Self { note: Some(note), ..self }
    }

    /// Marks it as one that changes something. `what` follows the word "it".
    pub fn changes(self, what: &'static str) -> Self {
        Self { change: Some(what), ..self }
    }

    /// Writes it out, with a comment that says where to run it and what it changes.
    pub fn step(&self, cluster: &Cluster) -> Option<NextStep> {
        let restart = |agent: &Agent, node: &str| {
            let line = agent.restart(node, cluster);
            let line = format!("{line}  # CHANGES: it restarts {} on {}", agent.name, quoted(node));
            NextStep { line, changes_something: true }
        };
        let (line, place) = match &self.action {
            Action::Kubectl(line) => (line.clone(), None),
            Action::On(line, host) => (line.clone(), Some(format!("on {}", quoted(host)))),
            Action::InPodNetwork(line, pod) => in_pod_network(line, pod),
            Action::InAgent(line, agent, node) => match agent.exec(node, cluster) {
                Some(exec) => (format!("{exec} {}", as_arguments(line)), None),
                None => (line.clone(), Some(format!("on {}", quoted(node)))),
            },
            Action::Restart(agents, node) => {
                let listed = agents.iter().find(|agent| agent.pod(node, cluster).is_some());
                return Some(restart(listed.or(agents.first())?, node));
            }
            Action::RestartCni(node) => {
                let listed = cni_agents().find(|agent| agent.pod(node, cluster).is_some());
                return Some(restart(listed?, node));
            }
        };
        let change = self.change.map(|what| format!("CHANGES: it {what}"));
        let parts = place.into_iter().chain(change).chain(self.note.map(Into::into));
        let comment = itertools::join(parts, ", ");
        Some(NextStep {
            line: if comment.is_empty() { line } else { format!("{line}  # {comment}") },
            changes_something: self.change.is_some(),
        })
    }
}

/// Returns the line, and where to run it. A recording of the first release has no namespaces' paths.
fn in_pod_network(line: &str, pod: &Place) -> (String, Option<String>) {
    let (name, entrance) = match pod {
        Place::Pod(name, entrance) => (format!("pod {}", quoted(name)), entrance.as_ref()),
        Place::PodBehind(link, entrance) => {
            (format!("the pod behind {}", quoted(link)), entrance.as_ref())
        }
        Place::Node(_) | Place::UnknownPod => ("the pod".into(), None),
    };
    match (entrance, pod) {
        (Some(Entrance { node, path }), _) => (
            format!("nsenter --net={} {}", quoted(path), as_arguments(line)),
            Some(format!("on {}, for {name}", quoted(node))),
        ),
        (None, Place::Pod(pod, _)) => {
            (format!("kubectl exec {} -- {}", pod.as_arguments(), as_arguments(line)), None)
        }
        (None, _) => (line.into(), Some(format!("in the network namespace of {name}"))),
    }
}

/// Makes a line the arguments of a program that runs it elsewhere. A pipe's later steps can stay here.
fn as_arguments(line: &str) -> String {
    if line.contains([';', '$']) { format!("sh -c {}", quoted(line)) } else { line.into() }
}

/// The end of a pipeline that shows the rules with a word, or says that there are none.
pub fn find_rules(word: &str, lines_after: u8) -> String {
    let context = if lines_after == 0 { String::new() } else { format!(" -A{lines_after}") };
    let none = quoted(format!("no rule has {word}"));
    format!("grep -Fw{context} {} || echo {none}", quoted(word))
}

/// A capture that ends by itself.
pub fn capture(filter: impl Display) -> String {
    format!("timeout 10 tcpdump -nvi any -c 20 {}", quoted(filter))
}
