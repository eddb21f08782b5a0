//! kube-proxy in nftables mode, and any other proxy that keeps its rules in nftables.

use super::{Datapath, Proxy, Purpose, contains_any};
use crate::model::firewall::{Backend, Suspect};

const UNKNOWN_SERVICE: &[&str] = &["invalid ports of ClusterIPs", "unallocated ClusterIPs"];

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["kube-proxy"],
    proxy: |node| {
        node.nat_table.filter(|table| table.backend == Backend::Nftables).map(Proxy::in_table)
    },
    rule_purpose,
    ..Datapath::NOTHING
};

fn rule_purpose(Suspect { chain, rule, .. }: &Suspect<'_>) -> Option<Purpose> {
    if rule.text.contains("no-endpoint-") || *chain == "reject-chain" {
        return Some(Purpose::NothingToServe);
    }
    contains_any(&rule.text, UNKNOWN_SERVICE).then_some(Purpose::UnknownService)
}
