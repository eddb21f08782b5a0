//! Cilium, which enforces policy in BPF programs, and may translate Services there too.
//!
//! It always translates pods' flows to ClusterIPs. Only with its socket load balancer does it do so
//! for the host as well. Without that, kube-proxy runs beside it.

use super::{
    Agent, Cni, Datapath, NodeView, Proxy,
    proxy::{Inspection, Sign},
};
use crate::{
    facts::{Command, command::find_rules},
    model::{audit::BalancerKind, host::Host},
};

const AGENT: Agent = Agent::new("cilium", ("k8s-app", "cilium")).with_tools_in("cilium-agent");
const HOST_LINK: &str = "cilium_host";
const PROGRAMS: &str = "cil_";

pub(super) const DATAPATH: Datapath = Datapath {
    // GKE calls the agent anetd.
    agent_pods: &["cilium", "anetd"],
    cni_agent: Some(&AGENT),
    cni: Some(Cni::with_link("Cilium", "cilium-cni", HOST_LINK)),
    proxy: detect,
    runs_in_bpf: runs_on,
    policy_programs: &[
        "cil_from_contai",
        "cil_to_containe",
        "cil_lxc_policy",
        "cil_from_overla",
        "cil_from_netdev",
    ],
    own_pod_links: &["lxc_health"],
    ..Datapath::NOTHING
};

pub fn runs_on(host: &Host) -> bool {
    host.link_named(HOST_LINK).is_some()
}

pub fn is_own_program(name: &str) -> bool {
    name.starts_with(PROGRAMS)
}

pub fn in_agent(node: &str, line: &str) -> Command {
    Command::in_agent(&AGENT, node, line)
}

/// A new agent writes its maps and programs again.
pub fn restart(node: &str) -> Option<Command> {
    Command::restart(&[&AGENT], node)
}

/// The command that shows how full the CT maps are, and what would give them more room.
pub fn connections(node: &str) -> Command {
    in_agent(node, "cilium-dbg bpf ct list global | wc -l")
        .note("if near their size, raise bpf-ct-global-tcp-max and bpf-ct-global-any-max")
}

/// The command that shows the Service map's entries that have a word.
pub fn list_services(node: &str, word: &str) -> Command {
    in_agent(node, &format!("cilium-dbg bpf lb list | {}", find_rules(word, 0)))
}

fn detect(node: &NodeView<'_>) -> Option<Proxy> {
    let sign = match node.connect_programs {
        _ if !node.has_link(HOST_LINK) => return None,
        _ if node.has_connect_program(PROGRAMS) => Sign::Replacement,
        _ if node.is_for_pod => Sign::InFront,
        None => Sign::Installed,
        Some(_) => return None,
    };
    Some(proxy(sign))
}

pub(super) fn proxy(sign: Sign) -> Proxy {
    let list = Inspection::Command(list_services);
    let mut proxy = Proxy::new("Cilium's BPF programs", sign, list, &[&AGENT]);
    proxy.connections = Some(connections);
    proxy.with_kind(BalancerKind::Cilium)
}
