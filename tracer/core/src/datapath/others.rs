//! Datapaths of which only a few names are known.

use super::{Agent, Cni, Datapath, Purpose};

pub const WEAVE_NET: Datapath = Datapath {
    agent_pods: &["weave-net"],
    cni_agent: Some(&Agent::new("weave-net", ("name", "weave-net"))),
    cni: Some(Cni::with_link("Weave Net", "weave-net", "weave")),
    rule_purpose: |rule| Purpose::policy_in(rule, &["WEAVE-NPC"]),
    ..Datapath::NOTHING
};

pub const KUBE_ROUTER_AGENT: Agent = Agent::new("kube-router", ("k8s-app", "kube-router"));

pub const KUBE_ROUTER: Datapath = Datapath {
    agent_pods: &["kube-router"],
    cni_agent: Some(&KUBE_ROUTER_AGENT),
    rule_purpose: |rule| Purpose::policy_in(rule, &["KUBE-POD-FW-", "KUBE-NWPLCY-"]),
    ..Datapath::NOTHING
};

/// Its policy engine also runs alone, as kube-network-policies.
pub const KINDNET: Datapath = Datapath {
    agent_pods: &["kindnet"],
    cni_agent: Some(&Agent::new("kindnet", ("app", "kindnet"))),
    rule_purpose: |rule| rule.table.name.ends_with("-network-policies").then_some(Purpose::Policy),
    ..Datapath::NOTHING
};

pub const AWS_VPC_CNI: Datapath = Datapath {
    agent_pods: &["aws-node"],
    cni_agent: Some(&Agent::new("aws-node", ("k8s-app", "aws-node"))),
    policy_programs: &["handle_ingress", "handle_egress"],
    ..Datapath::NOTHING
};

pub const AZURE_NPM: Datapath =
    Datapath { rule_purpose: |rule| Purpose::policy_in(rule, &["AZURE-NPM"]), ..Datapath::NOTHING };
