//! Reads a namespace's netfilter rules with the node's own `nft` and `iptables-save`.

mod counters;
mod iptables;
mod nft;
#[cfg(test)]
mod tests;

use std::{
    ffi::CString,
    fs, io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, OnceLock},
};

use anyhow::{Result, ensure};
use tokio::{process::Command, task::spawn_blocking};
use tracer_core::model::{
    firewall::{Action, Backend, Condition, Ruleset, Table},
    net::NetnsId,
};

use self::counters::Baseline;
use super::netns::Namespaces;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The reader of the node's and its pods' rulesets.
#[derive(Clone)]
pub struct Firewalls {
    namespaces: Namespaces,
    host_root: PathBuf,
    baseline: Arc<OnceLock<Baseline>>,
}

impl Firewalls {
    pub fn new(namespaces: Namespaces, host_root: &Path) -> Self {
        Self { namespaces, host_root: host_root.into(), baseline: Arc::default() }
    }

    /// Notes the node's counters, so that later readings count only the packets since now.
    pub async fn take_baseline(self) {
        if let Ok(ruleset) = self.read(self.namespaces.node).await {
            self.baseline.get_or_init(|| Baseline::of(ruleset));
        }
    }

    pub async fn read(&self, netns: NetnsId) -> Result<Ruleset> {
        let has_nf_tables = self.has_nf_tables();
        let mut listings = Vec::new();
        for (tool, names, family) in
            [("iptables", "ip_tables_names", "ip"), ("ip6tables", "ip6_tables_names", "ip6")]
        {
            let names =
                self.namespaces.enter(netns, || fs::read(format!("/proc/thread-self/net/{names}")));
            // Each tool runs only if its kernel module is there, because it would load the module.
            for (variant, backend, has_module) in [
                ("legacy", Backend::IptablesLegacy, names.is_ok_and(|names| !names.is_empty())),
                ("nft", Backend::IptablesNft, has_nf_tables),
            ] {
                let program = format!("{tool}-{variant}-save");
                if has_module && let Ok(text) = self.run(netns, &program, vec!["-c".into()]).await {
                    let parse = move || iptables::parse(&text, backend, family);
                    listings.push(spawn_blocking(parse).await?);
                }
            }
        }
        if has_nf_tables {
            let run = |arguments| self.run(netns, "nft", arguments);
            let known: Vec<&Table> = listings.iter().flatten().collect();
            let tables = nft::read(run, &known).await?;
            listings.extend(tables);
        }
        let root = self.host_root.display();
        ensure!(!listings.is_empty(), "neither nft nor iptables-save runs under {root}");

        let baseline = (netns == self.namespaces.node).then(|| self.baseline.clone());
        let finish = move || {
            let mut ruleset = Ruleset { tables: listings.into_iter().flatten().collect() };
            ruleset.tables.iter_mut().for_each(keep_what_can_drop);
            if let Some(baseline) = baseline.as_deref().and_then(OnceLock::get) {
                baseline.subtract_from(&mut ruleset);
            }
            ruleset
        };
        Ok(spawn_blocking(finish).await?)
    }

    /// Whether nf_tables is built in or loaded. A kernel without modules is taken to have it.
    fn has_nf_tables(&self) -> bool {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease");
        let built_in = self
            .host_root
            .join("lib/modules")
            .join(release.unwrap_or_default().trim())
            .join("modules.builtin");
        !Path::new("/proc/modules").exists()
            || Path::new("/sys/module/nf_tables").exists()
            || fs::read_to_string(built_in).is_ok_and(|modules| modules.contains("/nf_tables.ko"))
    }

    /// Runs one of the node's programs in a namespace, and returns its output.
    async fn run(
        &self,
        netns: NetnsId,
        program: &str,
        arguments: Vec<String>,
    ) -> io::Result<String> {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("PATH", PATH).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
        if self.host_root != Path::new("/") {
            let root = CString::new(self.host_root.as_os_str().as_encoded_bytes())?;
            // SAFETY: between fork and exec this makes two system calls, and allocates nothing.
            unsafe {
                command.pre_exec(move || {
                    Ok(nix::unistd::chroot(root.as_c_str())
                        .and_then(|()| nix::unistd::chdir(c"/"))?)
                })
            };
        }
        let output = self.namespaces.enter(netns, || command.spawn())?.wait_with_output().await?;
        if !output.status.success() {
            return Err(io::Error::other(format!("{program} ended with {}", output.status)));
        }
        Ok(String::from_utf8(output.stdout)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into()))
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
