//! flannel, which neither translates Services nor enforces policy.

use super::{Agent, Cni, Datapath};

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["kube-flannel", "flannel"],
    cni_agent: Some(&Agent::new("kube-flannel-ds", ("app", "flannel"))),
    cni: Some(Cni {
        name: "flannel",
        plugin: "flannel",
        main_link: None,
        optional_links: &["flannel.1", "flannel-v6.1", "flannel-wg"],
        pod_bridge: Some("cni0"),
    }),
    ..Datapath::NOTHING
};
