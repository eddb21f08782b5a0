//! OVN, as OVN-Kubernetes sets it up. Its policies are switch flows, whose drops look like any other.

use super::{
    Agent, Cni, Datapath, Proxy, antrea, kube_ovn, open_vswitch,
    proxy::{Inspection, Sign},
};
use crate::{
    facts::Command,
    model::{audit::BalancerKind, host::Host, text::quoted},
};

/// The bridge that holds the pods' ports.
pub const BRIDGE: &str = "br-int";
const MANAGEMENT_PORT: &str = "ovn-k8s-mp0";
/// With a zone for each node, its pod has the node's own northbound database.
const AGENT: Agent = Agent {
    has_tools_on_node: true,
    ..Agent::new("ovnkube-node", ("app", "ovnkube-node")).with_tools_in("ovnkube-controller")
};

pub(super) const DATAPATH: Datapath = Datapath {
    agent_pods: &["ovnkube", "ovs-"],
    cni_agent: Some(&AGENT),
    cni: Some(Cni::with_link("OVN-Kubernetes", "ovn-k8s-cni-overlay", MANAGEMENT_PORT)),
    proxy: |node| {
        let is_anothers = node.has_link(antrea::GATEWAY) || node.has_link(kube_ovn::GATEWAY);
        (node.has_link(BRIDGE) && !is_anothers).then(proxy)
    },
    switch: Some(&open_vswitch::SWITCH),
    ..Datapath::NOTHING
};

/// Whether pods may be on networks of their own, each of which has only its own Services.
pub fn has_user_defined_networks(host: &Host) -> bool {
    let is_further_port = |name: &str| name.starts_with("ovn-k8s-mp") && name != MANAGEMENT_PORT;
    host.links.values().any(|link| is_further_port(&link.name))
}

pub(super) fn proxy() -> Proxy {
    let list = |node: &str, _word: &str| {
        Command::in_agent(&AGENT, node, format!("ovn-nbctl ls-lb-list {}", quoted(node)))
            .note("or wherever the northbound database is")
    };
    Proxy::new("OVN", Sign::SharedLink, Inspection::Command(list), &[&AGENT])
        .with_kind(BalancerKind::Ovn)
}
