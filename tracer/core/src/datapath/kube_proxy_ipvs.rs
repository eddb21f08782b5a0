//! kube-proxy in IPVS mode.

use super::{
    Datapath, Proxy, Purpose,
    kube_proxy_iptables::PROXIES,
    proxy::{Inspection, Sign},
};
use crate::{
    facts::{Command, command::find_rules},
    model::audit::BalancerKind,
};

pub const DATAPATH: Datapath = Datapath {
    agent_pods: &["kube-proxy"],
    proxy: |node| node.has_link("kube-ipvs0").then(proxy),
    rule_purpose: |rule| (rule.chain == "KUBE-IPVS-FILTER").then_some(Purpose::UnknownService),
    ..Datapath::NOTHING
};

pub fn proxy() -> Proxy {
    let mut proxy = Proxy::new("IPVS", Sign::OwnLink, Inspection::Command(list_services), PROXIES);
    proxy.refuses_without = Some("real server");
    proxy.with_kind(BalancerKind::Ipvs)
}

fn list_services(node: &str, word: &str) -> Command {
    Command::on(node, format!("ipvsadm -Ln | {}", find_rules(word, 3)))
}
