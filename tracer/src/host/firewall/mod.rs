//! Reads a namespace's netfilter rules with the node's own `nft` and `iptables-save`.

mod counters;
mod iptables;
mod nft;
#[cfg(test)]
mod tests;

use std::{
    fs,
    path::Path,
    sync::{Arc, OnceLock},
};

use anyhow::{Result, ensure};
use tokio::task::spawn_blocking;
use tracer_core::model::{
    firewall::{Action, Backend, Condition, Ruleset, Table},
    net::NetnsId,
};

use self::counters::Baseline;
pub use self::iptables::nat_target;
use super::tools::Tools;

/// How much of a ruleset is read.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Whole,
    /// The tables that can translate addresses, without counters or text.
    Nat,
}

/// The reader of the node's and its pods' rulesets.
#[derive(Clone)]
pub struct Firewalls {
    tools: Tools,
    baseline: Arc<OnceLock<Baseline>>,
}

impl Firewalls {
    pub fn new(tools: Tools) -> Self {
        Self { tools, baseline: Arc::default() }
    }

    /// Notes the node's counters, so that later readings count only the packets since now.
    pub async fn take_baseline(self) {
        if let Ok(ruleset) = self.read(self.tools.namespaces.node).await {
            self.baseline.get_or_init(|| Baseline::of(ruleset));
        }
    }

    pub async fn read(&self, netns: NetnsId) -> Result<Ruleset> {
        let tables = self.tables(netns, Part::Whole).await?;
        let baseline = (netns == self.tools.namespaces.node).then(|| self.baseline.clone());
        let finish = move || {
            let mut ruleset = Ruleset { tables };
            ruleset.tables.iter_mut().for_each(keep_what_can_drop);
            if let Some(baseline) = baseline.as_deref().and_then(OnceLock::get) {
                baseline.subtract_from(&mut ruleset);
            }
            ruleset
        };
        Ok(spawn_blocking(finish).await?)
    }

    /// The node's tables that can translate addresses, with all their chains.
    pub async fn nat_tables(&self) -> Result<Vec<Table>> {
        self.tables(self.tools.namespaces.node, Part::Nat).await
    }

    async fn tables(&self, netns: NetnsId, part: Part) -> Result<Vec<Table>> {
        let has_nf_tables = self.has_nf_tables();
        let mut listings = Vec::new();
        for (tool, names, family) in
            [("iptables", "ip_tables_names", "ip"), ("ip6tables", "ip6_tables_names", "ip6")]
        {
            let names = self
                .tools
                .namespaces
                .enter(netns, || fs::read_to_string(format!("/proc/thread-self/net/{names}")));
            let (arguments, has_legacy) = match (part, names.unwrap_or_default()) {
                (Part::Whole, names) => (&["-c"][..], !names.is_empty()),
                (Part::Nat, names) => {
                    (&["-c", "-t", "nat"][..], names.lines().any(|it| it == "nat"))
                }
            };
            // Each tool runs only if its kernel module is there, because it would load the module.
            for (variant, backend, has_module) in [
                ("legacy", Backend::IptablesLegacy, has_legacy),
                ("nft", Backend::IptablesNft, has_nf_tables),
            ] {
                let program = format!("{tool}-{variant}-save");
                let arguments = arguments.iter().map(ToString::to_string).collect();
                if has_module && let Ok(text) = self.tools.run(netns, &program, arguments).await {
                    let parse = move || iptables::parse(&text, backend, family);
                    listings.push(spawn_blocking(parse).await?);
                }
            }
        }
        if has_nf_tables {
            let run = |arguments| self.tools.run(netns, "nft", arguments);
            let known: Vec<&Table> = listings.iter().flatten().collect();
            let tables = nft::read(run, &known, part).await?;
            listings.extend(tables);
        }
        let root = self.tools.host_root.display();
        ensure!(!listings.is_empty(), "neither nft nor iptables-save runs under {root}");
        Ok(listings.into_iter().flatten().collect())
    }

    /// Whether nf_tables is built in or loaded. A kernel without modules is taken to have it.
    fn has_nf_tables(&self) -> bool {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease");
        let built_in = self
            .tools
            .host_root
            .join("lib/modules")
            .join(release.unwrap_or_default().trim())
            .join("modules.builtin");
        !Path::new("/proc/modules").exists()
            || Path::new("/sys/module/nf_tables").exists()
            || fs::read_to_string(built_in).is_ok_and(|modules| modules.contains("/nf_tables.ko"))
    }
}

/// Discards the chains of a table that drops nothing. Most of a node's rules are a proxy's NAT, in
/// such tables.
fn keep_what_can_drop(table: &mut Table) {
    let mut rules = table.chains.values().flat_map(|chain| chain.rules.iter().chain(&chain.policy));
    if !rules.any(|rule| rule.action == Action::Drop) {
        table.chains.clear();
    }
}

fn negated(condition: Condition, negate: bool) -> Condition {
    if negate { Condition::Not(Box::new(condition)) } else { condition }
}
