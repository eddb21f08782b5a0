//! Calico, which enforces policy in netfilter chains or in BPF programs.

use super::{Cni, Datapath, Purpose, contains_any};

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
    cni: Some(Cni {
        name: "Calico",
        plugin: "calico",
        main_link: None,
        optional_links: &["vxlan.calico", "vxlan-v6.calico"],
        pod_bridge: None,
    }),
    policy_programs: &["cali_tc_", "calico_tc"],
    rule_purpose: |suspect| {
        Purpose::policy_in(suspect, POLICY_CHAINS)
            .filter(|_| !contains_any(&suspect.rule.text, NOT_POLICY))
    },
    ..Datapath::NOTHING
};
