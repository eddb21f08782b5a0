//! Antrea, which translates pods' Services in its switch, and by default leaves the rest to kube-proxy.

use super::{
    Agent, Cni, Datapath, Proxy, Purpose,
    open_vswitch::SWITCH,
    proxy::{Inspection, Sign},
};
use crate::facts::{Command, command::find_rules};

pub const GATEWAY: &str = "antrea-gw0";
const AGENT: Agent =
    Agent::new("antrea-agent", ("component", "antrea-agent")).with_tools_in("antrea-ovs");

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["antrea"],
    cni_agent: Some(&AGENT),
    cni: Some(Cni::with_link("Antrea", "antrea", GATEWAY)),
    proxy: |node| {
        let sign = if node.is_for_pod { Sign::Replacement } else { Sign::Installed };
        let proxy = || Proxy::new("Antrea", sign, Inspection::Command(list_flows), &[&AGENT]);
        node.has_link(GATEWAY).then(proxy)
    },
    switch: Some(&SWITCH),
    switch_tools: Some(&AGENT),
    rule_purpose: |rule| Purpose::policy_in(rule, &["ANTREA-POL"]),
    ..Datapath::NOTHING
};

fn list_flows(node: &str, word: &str) -> Command {
    let list = "ovs-ofctl dump-flows br-int -O OpenFlow15 --names";
    Command::in_agent(&AGENT, node, format!("{list} | {}", find_rules(word, 0)))
}
