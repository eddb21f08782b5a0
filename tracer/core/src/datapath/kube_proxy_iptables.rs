//! kube-proxy in iptables mode, and any other proxy that keeps its rules in iptables.

use super::{Datapath, Proxy, Purpose, contains_any};
use crate::model::firewall::Backend;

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
