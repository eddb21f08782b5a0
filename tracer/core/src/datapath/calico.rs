//! Calico, which enforces policy in netfilter chains or in BPF programs. In its eBPF mode it
//! also translates Services.

use super::{
    Agent, Cni, Datapath, Proxy, Purpose, contains_any,
    proxy::{Inspection, Sign},
};
use crate::facts::{Command, command::find_rules};

const AGENT: Agent =
    Agent::new("calico-node", ("k8s-app", "calico-node")).with_tools_in("calico-node");
/// The eBPF mode makes this interface, unless its translation for the host is turned off.
const BPF_LINK: &str = "bpfin.cali";

/// Under nftables, the name of the iptables table comes in front of each.
const POLICY_CHAINS: &[&str] = &[
    "cali-fw-",
    "cali-tw-",
    "cali-fh-",
    "cali-th-",
    "cali-fhfw-",
    "cali-thfw-",
    "cali-pi-",
    "cali-po-",
    "cali-gi-",
    "cali-go-",
    "cali-pri-",
    "cali-pro-",
];
/// The comments of the rules in those chains that no policy made.
const NOT_POLICY: &[&str] = &["encapped packets", "Endpoint admin disabled"];

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["calico", "canal"],
    cni_agent: Some(&AGENT),
    cni: Some(Cni {
        name: "Calico",
        plugin: "calico",
        main_link: None,
        optional_links: &["vxlan.calico", "vxlan-v6.calico", "wireguard.cali", "wg-v6.cali"],
        pod_bridge: None,
    }),
    proxy: |node| {
        let is_bpf = node.has_link(BPF_LINK) || node.has_connect_program("calico_connect");
        is_bpf.then(bpf_proxy)
    },
    runs_in_bpf: |host| {
        host.links.values().any(|link| link.name.starts_with("cali") || link.name == BPF_LINK)
    },
    policy_programs: &["cali_tc_", "calico_tc"],
    rule_purpose: |suspect| {
        Purpose::policy_in(suspect, POLICY_CHAINS)
            .filter(|_| !contains_any(&suspect.rule.text, NOT_POLICY))
    },
    ..Datapath::NOTHING
};

fn bpf_proxy() -> Proxy {
    let list =
        |node: &str, word: &str| in_agent(node, &format!("nat dump | {}", find_rules(word, 3)));
    let mut proxy = Proxy::new(
        "Calico's BPF programs",
        Sign::Replacement,
        Inspection::Command(list),
        &[&AGENT],
    );
    proxy.connections = Some(|node| in_agent(node, "conntrack dump"));
    proxy
}

fn in_agent(node: &str, arguments: &str) -> Command {
    Command::in_agent(&AGENT, node, format!("calico-node -bpf {arguments}"))
}
