//! The CNIs and Service proxies that viptrace knows, with one module for each.
//!
//! A module says how to recognise its datapath, which of its drops are policy, and what the user
//! should run next. No cause rests on these names alone: they choose the command to suggest, and
//! tell a policy's drop from a fault. To add a datapath, write its module and put it in [`ALL`].

mod agent;
mod antrea;
mod calico;
pub mod cilium;
mod flannel;
mod kube_ovn;
mod kube_proxy_iptables;
mod kube_proxy_ipvs;
mod kube_proxy_nftables;
mod open_vswitch;
mod others;
pub mod ovn;
mod proxy;
mod purpose;
mod switch;

pub use agent::Agent;
pub use proxy::{NodeView, Proxy};
pub use purpose::Purpose;
pub use switch::Switch;

use crate::model::{
    firewall::Suspect,
    host::{Host, Link},
};

/// Every datapath. Where two fit a node equally well, the earlier one is taken.
pub const ALL: &[Datapath] = &[
    kube_proxy_ipvs::DATAPATH,
    kube_proxy_iptables::DATAPATH,
    kube_proxy_nftables::DATAPATH,
    cilium::DATAPATH,
    ovn::DATAPATH,
    antrea::DATAPATH,
    kube_ovn::DATAPATH,
    others::WEAVE_NET,
    calico::DATAPATH,
    flannel::DATAPATH,
    others::KUBE_ROUTER,
    others::KINDNET,
    others::AWS_VPC_CNI,
    others::AZURE_NPM,
];

/// What is known of one CNI, Service proxy or policy engine.
pub struct Datapath {
    /// The beginnings of its agents' pod names.
    pub agent_pods: &'static [&'static str],
    /// The pod that writes the node's routes and tunnels again when it restarts.
    pub cni_agent: Option<&'static Agent>,
    /// Set if it gives pods their network.
    pub cni: Option<Cni>,
    /// Recognises it as what translates a node's Service addresses.
    pub proxy: fn(&NodeView<'_>) -> Option<Proxy>,
    /// Whether it runs on a node, if it can translate addresses in BPF programs.
    pub runs_in_bpf: fn(&Host) -> bool,
    /// Set if it forwards packets in a software switch.
    pub switch: Option<&'static Switch>,
    /// The pod in which that switch's commands are run, if that is not the node.
    pub switch_tools: Option<&'static Agent>,
    /// The interfaces to namespaces of its own, which are no pods.
    pub own_pod_links: &'static [&'static str],
    /// The beginnings of the names of the BPF programs in which it enforces policy. The kernel cuts
    /// a name to 15 bytes.
    pub policy_programs: &'static [&'static str],
    /// What a netfilter drop rule is for, if the rule is one of its own.
    pub rule_purpose: fn(&Suspect<'_>) -> Option<Purpose>,
}

impl Datapath {
    /// The values for the parts that a datapath does not have.
    const NOTHING: Self = Self {
        agent_pods: &[],
        cni_agent: None,
        cni: None,
        proxy: |_| None,
        runs_in_bpf: |_| false,
        switch: None,
        switch_tools: None,
        own_pod_links: &[],
        policy_programs: &[],
        rule_purpose: |_| None,
    };
}

/// How to tell that a CNI is configured on a node, and that it runs.
pub struct Cni {
    pub name: &'static str,
    /// Its `type` in a configuration file.
    pub plugin: &'static str,
    /// The interface that its agent makes when it starts.
    pub main_link: Option<&'static str>,
    /// Interfaces that it makes in some modes only.
    pub optional_links: &'static [&'static str],
    /// The bridge that is made for its first pod. Other CNIs use the same name.
    pub pod_bridge: Option<&'static str>,
}

impl Cni {
    /// A CNI whose agent always makes one interface, and no other that matters here.
    const fn with_link(name: &'static str, plugin: &'static str, link: &'static str) -> Self {
        Self { name, plugin, main_link: Some(link), optional_links: &[], pod_bridge: None }
    }

    pub fn all() -> impl Iterator<Item = &'static Self> {
        ALL.iter().filter_map(|datapath| datapath.cni.as_ref())
    }

    /// The interfaces that no other CNI makes.
    pub fn own_links(&self) -> impl Iterator<Item = &'static str> {
        self.main_link.into_iter().chain(self.optional_links.iter().copied())
    }
}

/// Whether a pod with this name is a CNI's or a Service proxy's.
pub fn is_network_agent(pod: &str) -> bool {
    let own_name = ["rke2-", "openshift-"].iter().find_map(|vendor| pod.strip_prefix(vendor));
    ALL.iter().any(|datapath| starts_with_any(own_name.unwrap_or(pod), datapath.agent_pods))
        || contains_any(pod, &["multus", "cni", "azure-cns"])
}

pub fn cni_agents() -> impl Iterator<Item = &'static Agent> {
    ALL.iter().filter_map(|datapath| datapath.cni_agent)
}

/// Whether an interface leads to a namespace that a CNI keeps for itself.
pub fn is_cnis_own_pod(link: &Link) -> bool {
    ALL.iter().any(|datapath| datapath.own_pod_links.contains(&&*link.name))
}

/// Whether an interface is one that a known CNI makes.
pub fn is_cnis_own_link(link: &Link) -> bool {
    Cni::all().flat_map(Cni::own_links).any(|name| name == link.name)
}

/// The CNI that programs a software switch on this node. Each has kinds of policy of its own.
pub fn switch_owner(host: &Host) -> Option<&'static Datapath> {
    let runs = |cni: &Cni| cni.main_link.is_some_and(|name| host.link_named(name).is_some());
    ALL.iter().find(|datapath| datapath.switch.is_some() && datapath.cni.as_ref().is_some_and(runs))
}

/// Whether a CNI enforces policy in the BPF program with this name.
pub fn is_policy_program(name: &str) -> bool {
    ALL.iter().any(|datapath| starts_with_any(name, datapath.policy_programs))
}

fn starts_with_any(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

fn contains_any(text: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| text.contains(part))
}
