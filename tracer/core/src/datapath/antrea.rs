//! Antrea, which translates pods' Services in its switch, and by default leaves the rest to kube-proxy.

use super::{
    Cni, Datapath, Proxy, Purpose,
    open_vswitch::SWITCH,
    proxy::{Inspection, Sign},
};

pub const GATEWAY: &str = "antrea-gw0";
const SWITCH_TOOLS: &str = "the antrea-ovs container of the Antrea agent";

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["antrea"],
    cni: Some(Cni::with_link("Antrea", "antrea", GATEWAY)),
    proxy: |node| {
        let sign = if node.is_for_pod { Sign::Replacement } else { Sign::Installed };
        node.has_link(GATEWAY).then(|| Proxy::new("Antrea", sign, Inspection::Command(list_flows)))
    },
    switch: Some(&SWITCH),
    switch_tools: Some(SWITCH_TOOLS),
    rule_purpose: |rule| Purpose::policy_in(rule, &["ANTREA-POL"]),
    ..Datapath::NOTHING
};

fn list_flows(node: &str, word: &str) -> String {
    let list = "ovs-ofctl dump-flows br-int -O OpenFlow15 --names";
    format!("{list} | grep -Fw {word}  # in {SWITCH_TOOLS} on {node}")
}
