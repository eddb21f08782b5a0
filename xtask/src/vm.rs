//! Runs scenarios in guests.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{
    guest::{Guest, Kernel},
    target_dir,
};

/// The test programs that a guest runs: those that need one, then those that the machine runs too.
pub const SCENARIOS: &[&str] = &["guest", "scenarios"];
const PROGRAMS: [&str; 2] = ["viptrace", "lab-client"];
/// Scenarios set these up in namespaces, from where the kernel does not load them by itself.
const MODULES: &str = "veth bridge br_netfilter vxlan tun nf_conntrack nf_tables";
const LIMIT: Duration = Duration::from_secs(4 * 3600);

/// One guest's run. It has its own copy of the programs, so that building may go on meanwhile.
struct Job {
    guest: Guest,
    folder: PathBuf,
}

/// Runs the scenarios that match any of `filters`, or all, on each kernel at the same time.
pub fn run(sh: &Shell, kernels: &[Kernel], suites: &[&str], filters: &[&str]) -> Result<()> {
    let suites = build(sh, suites)?;
    let jobs = kernels.iter().map(|kernel| Job::prepare(sh, *kernel, &suites, filters));
    let jobs: Vec<Job> = jobs.collect::<Result<_>>()?;
    let quiet = jobs.len() > 1;
    let results: Vec<Result<()>> = std::thread::scope(|scope| {
        let start = |job| scope.spawn(move || Job::run(job, quiet));
        let running: Vec<_> = jobs.iter().map(start).collect();
        running.into_iter().map(|thread| thread.join().expect("running does not panic")).collect()
    });
    results.into_iter().collect()
}

/// A test program's name and path.
type Suite<'a> = (&'a str, PathBuf);

fn build<'a>(sh: &Shell, suites: &[&'a str]) -> Result<Vec<Suite<'a>>> {
    let build = |suite: &str| {
        // With the whole workspace, this shares its build with `cargo xtask test`.
        let messages = cmd!(sh, "cargo test --locked --workspace --no-run --test {suite}")
            .args(["--test", "version", "--message-format", "json-render-diagnostics"])
            .read()?;
        let artifacts = messages.lines().flat_map(serde_json::from_str::<serde_json::Value>);
        let mut ours = artifacts.filter(|artifact| artifact["target"]["name"] == suite);
        let program = ours.find_map(|artifact| artifact["executable"].as_str().map(PathBuf::from));
        program.with_context(|| format!("cargo built no test program named {suite}"))
    };
    suites.iter().map(|suite| Ok((*suite, build(suite)?))).collect()
}

impl Job {
    fn prepare(sh: &Shell, kernel: Kernel, suites: &[Suite], filters: &[&str]) -> Result<Self> {
        let guest = Guest::prepare(sh, kernel)?;
        let name = format!("guest/job-{}-{}", guest.version, std::process::id());
        let (folder, built) = (target_dir(sh).join(name), target_dir(sh).join("debug"));
        let programs = PROGRAMS.map(|name| (name, built.join(name)));
        for (name, path) in programs.into_iter().chain(suites.to_vec()) {
            let copy = sh.create_dir(folder.join("bin"))?.join(name);
            cmd!(sh, "strip --strip-debug -o {copy} {path}").quiet().run()?;
        }
        let is_wanted = |(name, _): &(&str, &str)| {
            filters.is_empty()
                || filters.iter().any(|filter| format!("tunnels::{name}").contains(filter))
        };
        let skipped = kernel.lacks().filter(is_wanted);
        skipped
            .iter()
            .for_each(|(name, why)| eprintln!("Skipping {name} on Linux {}: {why}", guest.version));
        let filters = shlex::try_join(
            filters.iter().copied().chain(skipped.iter().flat_map(|(name, _)| ["--skip", name])),
        )?;
        let names: Vec<&str> = suites.iter().map(|(name, _)| *name).collect();
        let (suites, tools) = (names.join(" "), crate::setup::kubernetes_bin(sh));
        let (root, tools) = (sh.current_dir(), tools.display());
        let (root, dist) = (root.display(), sh.var("LAB_DIST").unwrap_or_default());
        let script = format!(
            "export PATH=/usr/sbin:/usr/bin LAB_CAUSES=/job/causes LAB_RECORDINGS=/job/recordings LAB_KUBERNETES='{tools}' LAB_DIST='{dist}'
            ulimit -n 65536 && modprobe -a {MODULES} && cp -r /job/bin /run/ && cd '{root}/tests' || exit
            for suite in {suites}; do /run/bin/$suite --test-threads=1 --nocapture {filters} || failed=1; done
            exit ${{failed:-0}}"
        );
        sh.write_file(folder.join("run"), script)?;
        Ok(Self { guest, folder })
    }

    fn run(&self, quiet: bool) -> Result<()> {
        let (sh, version) = (crate::shell()?, self.guest.version);
        eprintln!("Booting Linux {version}; its output is in {}/log", self.folder.display());
        let result = self.guest.run(&sh, &self.folder, LIMIT, quiet);
        let log = sh.read_file(self.folder.join("log")).unwrap_or_default();
        let mut causes = BTreeMap::<String, u32>::new();
        for line in sh.read_file(self.folder.join("causes")).unwrap_or_default().lines() {
            *causes.entry(line.into()).or_default() += 1;
        }
        println!("{}Named on Linux {version}: {causes:#?}", if quiet { &log } else { "" });
        if let Some(kept) = sh.var_os("LAB_RECORDINGS") {
            let recordings = self.folder.join("recordings/.");
            cmd!(sh, "cp -r {recordings} {kept}").quiet().run()?;
        }
        result.and_then(|()| Ok(sh.remove_path(&self.folder)?))
    }
}
