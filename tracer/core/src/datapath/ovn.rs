//! OVN, as OVN-Kubernetes sets it up. Its policies are switch flows, whose drops look like any other.

use super::{
    Cni, Datapath, Proxy, open_vswitch,
    proxy::{Inspection, Sign},
};

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["ovnkube", "ovs-"],
    cni: Some(Cni::with_link("OVN-Kubernetes", "ovn-k8s-cni-overlay", "ovn-k8s-mp0")),
    proxy: |node| {
        let inspection = Inspection::Command(list_load_balancers);
        node.has_link("br-int").then(|| Proxy::new("OVN", Sign::SharedLink, inspection))
    },
    switch: Some(&open_vswitch::SWITCH),
    ..Datapath::NOTHING
};

fn list_load_balancers(node: &str, _word: &str) -> String {
    format!("ovn-nbctl ls-lb-list {node}  # where the northbound database is")
}
