//! Kube-OVN. OVN's load balancers translate pods' flows to ClusterIPs, and kube-proxy the rest.

use super::{
    Agent, Cni, Datapath, Proxy, open_vswitch,
    proxy::{Inspection, Sign},
};
use crate::{
    facts::{Command, command::find_rules},
    model::audit::BalancerKind,
};

pub const GATEWAY: &str = "ovn0";

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["kube-ovn"],
    cni_agent: Some(&Agent::new("kube-ovn-cni", ("app", "kube-ovn-cni"))),
    cni: Some(Cni::with_link("Kube-OVN", "kube-ovn", GATEWAY)),
    proxy: |node| {
        // Its load balancers are written centrally, so no restart on the node mends them.
        let proxy =
            || Proxy::new("OVN", Sign::InFront, Inspection::Command(list_load_balancers), &[]);
        (node.has_link(GATEWAY) && node.is_for_pod).then(|| proxy().with_kind(BalancerKind::Ovn))
    },
    switch: Some(&open_vswitch::SWITCH),
    switch_tools: Some(&Agent::new("ovs-ovn", ("app", "ovs"))),
    ..Datapath::NOTHING
};

/// Its switches are named after subnets, and not after nodes.
fn list_load_balancers(_node: &str, word: &str) -> Command {
    Command::kubectl(format!("ko nbctl lb-list | {}", find_rules(word, 0)))
}
