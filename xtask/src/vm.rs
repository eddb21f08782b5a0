//! Runs scenarios in guests.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{
    guest::{Guest, Machine},
    target_dir,
};

/// The test programs that a guest runs: those that need one, then those that the machine runs too.
pub const SCENARIOS: &[&str] = &["guest", "scenarios"];
const PROGRAMS: [&str; 2] = ["viptrace", "lab-client"];
/// Scenarios set these up in namespaces, from where the kernel does not load them by itself.
const MODULES: &str = "veth bridge br_netfilter vxlan tun nf_conntrack nf_tables";
const LIMIT: Duration = Duration::from_secs(6 * 3600);

/// What one guest is to run: the tests of `suites` that match any of `filters`, or all of them.
#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub machine: Machine,
    pub suites: &'a [&'a str],
    pub filters: &'a [&'a str],
}

/// One guest's run. It has its own copy of the programs, so that building may go on meanwhile.
pub struct Job {
    guest: Guest,
    folder: PathBuf,
}

/// Runs each plan in a guest of its own, all at the same time.
pub fn run(sh: &Shell, plans: &[Plan<'_>]) -> Result<()> {
    let jobs: Vec<Job> = plans.iter().map(|plan| plan.prepare(sh)).collect::<Result<_>>()?;
    let quiet = jobs.len() > 1;
    let results: Vec<Result<String>> = std::thread::scope(|scope| {
        let start = |job| scope.spawn(move || Job::run(job, quiet));
        let running: Vec<_> = jobs.iter().map(start).collect();
        running.into_iter().map(|thread| thread.join().expect("running does not panic")).collect()
    });
    results.into_iter().try_for_each(|result| result.map(drop))
}

/// Builds a test program, and gives its path.
fn build(sh: &Shell, suite: &str) -> Result<PathBuf> {
    // With the whole workspace, this shares its build with `cargo xtask test`.
    let messages = cmd!(sh, "cargo test --locked --workspace --no-run --test {suite}")
        .args(["--test", "version", "--message-format", "json-render-diagnostics"])
        .read()?;
    let artifacts = messages.lines().flat_map(serde_json::from_str::<serde_json::Value>);
    let mut ours = artifacts.filter(|artifact| artifact["target"]["name"] == suite);
    let program = ours.find_map(|artifact| artifact["executable"].as_str().map(PathBuf::from));
    program.with_context(|| format!("cargo built no test program named {suite}"))
}

impl Plan<'_> {
    fn prepare(&self, sh: &Shell) -> Result<Job> {
        let job = Job::new(sh, self.machine)?;
        for suite in self.suites {
            job.add_program(sh, suite, &build(sh, suite)?)?;
        }
        for name in PROGRAMS {
            job.add_program(sh, name, &target_dir(sh).join("debug").join(name))?;
        }
        if let Some(other) = sh.var_os("LAB_VIPTRACE") {
            job.add_program(sh, "viptrace", Path::new(&other))?;
        }
        let (kernel, mut arguments) = (self.machine.kernel, self.filters.to_vec());
        for (name, why) in kernel.lacks() {
            let is_wanted = self.filters.iter().any(|filter| name.contains(filter));
            if self.suites == SCENARIOS && (self.filters.is_empty() || is_wanted) {
                eprintln!("Skipping {name} on Linux {}: {why}", kernel.version());
                arguments.extend(["--skip", name]);
            }
        }
        let (arguments, suites) = (shlex::try_join(arguments)?, self.suites.join(" "));
        let (root, tools) = (sh.current_dir(), crate::setup::kubernetes_bin(sh));
        let (root, tools) = (root.display(), tools.display());
        let dist = sh.var("LAB_DIST").unwrap_or_default();
        let script = format!(
            "export LAB_CAUSES=/job/causes LAB_RECORDINGS=/job/recordings LAB_KUBERNETES='{tools}' LAB_DIST='{dist}'
            cd '{root}/tests' || exit
            for suite in {suites}; do /run/bin/$suite --test-threads=1 --nocapture {arguments} || failed=1; done
            exit ${{failed:-0}}"
        );
        job.set_script(sh, &script)?;
        Ok(job)
    }
}

impl Job {
    pub fn new(sh: &Shell, machine: Machine) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let (version, number) = (machine.kernel.version(), COUNT.fetch_add(1, Ordering::Relaxed));
        let name = format!("guest/job-{version}-{}-{number}", std::process::id());
        Ok(Self { guest: Guest::prepare(sh, machine)?, folder: target_dir(sh).join(name) })
    }

    /// The guest finds it in `/run/bin`.
    pub fn add_program(&self, sh: &Shell, name: &str, path: &Path) -> Result<()> {
        let copy = sh.create_dir(self.folder.join("bin"))?.join(name);
        let strip = self.guest.machine.kernel.architecture().tool("strip");
        Ok(cmd!(sh, "{strip} --strip-debug -o {copy} {path}").quiet().run()?)
    }

    pub fn set_script(&self, sh: &Shell, script: &str) -> Result<()> {
        let drivers = self.guest.machine.nic.map_or("", |_| "vmxnet3 virtio_net");
        let start = format!(
            "export PATH=/usr/sbin:/usr/bin
            ulimit -n 65536 && modprobe -a {MODULES} {drivers} && cp -r /job/bin /run/ || exit"
        );
        Ok(sh.write_file(self.folder.join("run"), format!("{start}\n{script}"))?)
    }

    /// Gives what the script printed.
    pub fn run(&self, quiet: bool) -> Result<String> {
        let (sh, version) = (crate::shell()?, self.guest.machine.kernel.version());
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
        result?;
        sh.remove_path(&self.folder)?;
        Ok(log)
    }
}
