//! Kube-OVN. OVN's load balancers translate pods' flows to ClusterIPs, and kube-proxy the rest.

use super::{
    Cni, Datapath, Proxy, open_vswitch,
    proxy::{Inspection, Sign},
};
use crate::model::audit::BalancerKind;

pub const GATEWAY: &str = "ovn0";

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["kube-ovn"],
    cni: Some(Cni::with_link("Kube-OVN", "kube-ovn", GATEWAY)),
    proxy: |node| {
        let proxy = || Proxy::new("OVN", Sign::InFront, Inspection::Command(list_load_balancers));
        (node.has_link(GATEWAY) && node.is_for_pod).then(|| proxy().with_kind(BalancerKind::Ovn))
    },
    switch: Some(&open_vswitch::SWITCH),
    switch_tools: Some("the ovs-ovn pod"),
    ..Datapath::NOTHING
};

/// Its switches are named after subnets, and not after nodes.
fn list_load_balancers(_node: &str, word: &str) -> String {
    format!("kubectl ko nbctl lb-list | grep -Fw {word}")
}
