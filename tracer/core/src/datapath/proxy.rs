//! Finds what translates Service addresses on a node. That may differ between its clients.

use itertools::Itertools;

use super::{
    ALL, Agent, cilium, kube_proxy_iptables::PROXIES, kube_proxy_ipvs, ovn, starts_with_any,
};
use crate::facts::{Command, command::find_rules};
use crate::model::{
    audit::BalancerKind,
    firewall::{Ruleset, Table},
    host::Host,
    net::Family,
};

/// What a datapath is recognised by.
#[derive(Clone, Copy)]
pub struct NodeView<'a> {
    host: &'a Host,
    /// The netfilter table that translates the most destinations.
    pub(super) nat_table: Option<&'a Table>,
    /// The other programs that run at `connect()`. None if they are not known.
    pub(super) connect_programs: Option<&'a [String]>,
    /// Whether the question is about a pod's flow to a ClusterIP. Several CNIs translate only those.
    pub(super) is_for_pod: bool,
}

impl<'a> NodeView<'a> {
    pub fn new(host: &'a Host, is_for_pod: bool) -> Self {
        Self { host, nat_table: None, connect_programs: None, is_for_pod }
    }

    pub fn with_rules(self, ruleset: Option<&'a Ruleset>, family: Family) -> Self {
        let nat_table = ruleset.and_then(|ruleset| ruleset.nat_tables(family).first().copied());
        Self { nat_table, ..self }
    }

    pub fn with_connect_programs(self, connect_programs: Option<&'a [String]>) -> Self {
        Self { connect_programs, ..self }
    }

    /// Whether a CNI runs here that may translate addresses in BPF programs.
    pub fn has_bpf_cni(&self) -> bool {
        ALL.iter().any(|datapath| (datapath.runs_in_bpf)(self.host))
    }

    pub(super) fn has_link(&self, name: &str) -> bool {
        self.host.link_named(name).is_some()
    }

    pub(super) fn has_connect_program(&self, prefix: &str) -> bool {
        self.connect_programs.into_iter().flatten().any(|name| starts_with_any(name, &[prefix]))
    }
}

/// How strongly a sign shows that a datapath translates a flow. The strongest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sign {
    /// It translates every Service, for every client.
    Replacement,
    /// It gets the flow first, and leaves what it does not have to kube-proxy.
    InFront,
    /// An interface that only this proxy makes.
    OwnLink,
    /// An interface that other datapaths have too.
    SharedLink,
    NatRules,
    /// The datapath runs here, and may leave Services to another.
    Installed,
    None,
}

/// A command that shows a node's Service rules.
#[derive(Clone, Debug)]
pub(super) enum Inspection {
    /// It lists every rule on the node, for `grep`.
    Listing(String),
    /// It is made from the node's name and the word to look for.
    Command(fn(node: &str, word: &str) -> Command),
}

/// What translates Service addresses on a node.
#[derive(Clone, Debug)]
pub struct Proxy {
    pub name: String,
    pub kind: BalancerKind,
    /// Its word for a backend, if it refuses a Service that has none without any netfilter rule.
    pub refuses_without: Option<&'static str>,
    /// Makes the command that shows its connections, if it tracks them apart from conntrack.
    pub connections: Option<fn(node: &str) -> Command>,
    /// The programs of which one writes its rules.
    agents: &'static [&'static Agent],
    sign: Sign,
    /// Its own first, then that of the proxy behind it.
    inspections: Vec<Inspection>,
}

impl Proxy {
    pub(super) fn new(
        name: &str,
        sign: Sign,
        inspection: Inspection,
        agents: &'static [&'static Agent],
    ) -> Self {
        let (kind, inspections) = (BalancerKind::Other(name.into()), vec![inspection]);
        Self {
            name: name.into(),
            kind,
            refuses_without: None,
            connections: None,
            agents,
            sign,
            inspections,
        }
    }

    /// A proxy that keeps its rules in this netfilter table.
    pub(super) fn in_table(Table { backend, family, name, .. }: &Table) -> Self {
        let (family, name) = (family.clone(), name.clone());
        Self::of(&BalancerKind::Table { backend: *backend, family, name }, &Host::default())
    }

    pub(super) fn with_kind(self, kind: BalancerKind) -> Self {
        Self { kind, ..self }
    }

    /// The proxy that the audit has read as this kind.
    pub fn of(kind: &BalancerKind, host: &Host) -> Self {
        let everything = "(nft list ruleset; iptables-save; ip6tables-save)";
        let listed =
            |name: &str, sign, list| Self::new(name, sign, Inspection::Listing(list), PROXIES);
        let proxy = match kind {
            BalancerKind::Table { backend, family, name } => {
                listed(&backend.to_string(), Sign::NatRules, backend.command(family, name))
            }
            BalancerKind::Netfilter => listed("netfilter", Sign::None, everything.into()),
            BalancerKind::Other(name) => listed(name, Sign::None, everything.into()),
            BalancerKind::Ipvs => kube_proxy_ipvs::proxy(),
            BalancerKind::Cilium => cilium::proxy(Sign::InFront),
            BalancerKind::Ovn => Self::all(NodeView::new(host, true))
                .find(|proxy| proxy.kind == *kind)
                .unwrap_or_else(ovn::proxy),
        };
        proxy.with_kind(kind.clone())
    }

    /// Each proxy that the node has a sign of, the likeliest first.
    fn all(node: NodeView<'_>) -> impl Iterator<Item = Self> {
        ALL.iter().filter_map(|datapath| (datapath.proxy)(&node)).sorted_by_key(|proxy| proxy.sign)
    }

    pub fn detect(node: NodeView<'_>) -> Self {
        let mut all = Self::all(node);
        let Some(mut first) = all.next() else {
            return Self::of(&BalancerKind::Other("none found".into()), node.host);
        };
        let behind = all.find(|other| first.sign == Sign::InFront && !other.kind.comes_first());
        first.inspections.extend(behind.into_iter().flat_map(|other| other.inspections));
        first
    }

    pub fn is_known(&self) -> bool {
        self.sign != Sign::None
    }

    /// Whether it leaves nothing to kube-proxy.
    pub fn is_replacement(&self) -> bool {
        self.sign == Sign::Replacement
    }

    /// The commands that show whether `node` has `word` in its Service rules.
    pub fn inspect(&self, node: &str, word: &str) -> Vec<Command> {
        let command = |inspection: &Inspection| match inspection {
            Inspection::Listing(list) => {
                Command::on(node, format!("{list} | {}", find_rules(word, 0)))
            }
            Inspection::Command(command) => command(node, word),
        };
        self.inspections.iter().map(command).collect()
    }

    /// The command that has its rules on `node` written again.
    pub fn restart(&self, node: &str) -> Option<Command> {
        Command::restart(self.agents, node)
    }
}
