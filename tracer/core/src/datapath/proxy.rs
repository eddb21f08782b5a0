//! Finds what translates Service addresses on a node.

use super::ALL;
use crate::model::{
    firewall::{Ruleset, Table},
    host::Host,
    net::Family,
};

/// What a datapath is recognised by.
pub struct NodeView<'a> {
    host: &'a Host,
    /// The netfilter table that translates the most destinations.
    pub(super) nat_table: Option<&'a Table>,
}

impl NodeView<'_> {
    pub(super) fn has_link(&self, name: &str) -> bool {
        self.host.link_named(name).is_some()
    }
}

/// How strongly a sign shows that a datapath translates Services. The strongest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Sign {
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
    Command(fn(node: &str, word: &str) -> String),
}

/// What translates Service addresses on a node.
#[derive(Clone, Debug)]
pub struct Proxy {
    pub name: String,
    /// Its word for a backend, if it refuses a Service that has none without any netfilter rule.
    pub refuses_without: Option<&'static str>,
    sign: Sign,
    inspection: Inspection,
}

impl Proxy {
    pub(super) fn new(name: impl ToString, sign: Sign, inspection: Inspection) -> Self {
        Self { name: name.to_string(), refuses_without: None, sign, inspection }
    }

    /// A proxy that keeps its rules in this netfilter table.
    pub(super) fn in_table(table: &Table) -> Self {
        Self::new(table.backend, Sign::NatRules, Inspection::Listing(table.command()))
    }

    pub fn detect(host: &Host, ruleset: Option<&Ruleset>, family: Family) -> Self {
        let nat_table = ruleset.and_then(|ruleset| ruleset.nat_tables(family).first().copied());
        let node = NodeView { host, nat_table };
        let found = ALL.iter().filter_map(|datapath| (datapath.proxy)(&node));
        found.min_by_key(|proxy| proxy.sign).unwrap_or_else(|| {
            let everything = "(nft list ruleset; iptables-save; ip6tables-save)";
            Self::new("none found", Sign::None, Inspection::Listing(everything.into()))
        })
    }

    pub fn is_known(&self) -> bool {
        self.sign != Sign::None
    }

    /// A command that shows whether `node` has `word` in its Service rules, and where to run it.
    pub fn inspect(&self, node: &str, word: &str) -> String {
        match &self.inspection {
            Inspection::Listing(list) => format!("{list} | grep -Fw {word}  # on {node}"),
            Inspection::Command(command) => command(node, word),
        }
    }
}
