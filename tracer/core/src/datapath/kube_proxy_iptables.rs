//! kube-proxy in iptables mode, and any other proxy that keeps its rules in iptables.

use super::{Agent, Datapath, Proxy, Purpose, contains_any, others::KUBE_ROUTER_AGENT};
use crate::model::firewall::Backend;

/// The programs that keep Service rules in netfilter or in IPVS, the likeliest first.
pub const PROXIES: &[&Agent] =
    &[&Agent::new("kube-proxy", ("k8s-app", "kube-proxy")), &KUBE_ROUTER_AGENT];
const NO_ENDPOINTS: &[&str] = &["has no endpoints", "has no local endpoints"];

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["kube-proxy"],
    proxy: |node| {
        node.nat_table.filter(|table| table.backend != Backend::Nftables).map(Proxy::in_table)
    },
    rule_purpose: |suspect| {
        contains_any(&suspect.rule.text, NO_ENDPOINTS).then_some(Purpose::NothingToServe)
    },
    ..Datapath::NOTHING
};
