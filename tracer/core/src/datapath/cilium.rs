//! Cilium, which enforces policy in BPF programs, and may translate Services there too.

use super::{
    Cni, Datapath, Proxy,
    proxy::{Inspection, Sign},
};

const HOST_LINK: &str = "cilium_host";

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["cilium"],
    cni: Some(Cni::with_link("Cilium", "cilium-cni", HOST_LINK)),
    proxy: |node| {
        let (name, inspection) = ("Cilium's BPF programs", Inspection::Command(list_services));
        node.has_link(HOST_LINK).then(|| Proxy::new(name, Sign::Installed, inspection))
    },
    policy_programs: &["cil_from_contai", "cil_to_containe", "cil_lxc_policy"],
    ..Datapath::NOTHING
};

fn list_services(node: &str, word: &str) -> String {
    format!("cilium-dbg bpf lb list | grep -Fw {word}  # in the Cilium agent on {node}")
}
