//! The whole check: linters, tests, a scenario on a freshly built eBPF object, and guests.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{
    arm64, boots,
    dist::Dist,
    ebpf::OBJECTS,
    guest::{Kernel, Machine, Nic},
    setup,
    vm::{self, Plan},
};

/// Scenarios mostly wait for timeouts, so many more of them fit than there are cores.
const THREADS: &str = "--test-threads=8";

const FAILED: &str = "some tests failed; their names and output are above";

/// Each guest, and what it runs unless it is to run everything.
const GUESTS: [(Machine, &[&str]); 3] = [
    // With a tunnel that has no link header, the oldest verifier sees all four tc programs.
    (Machine::of(Kernel::Linux5_10), &["a_forward_policy_of_drop", "tunnels::ipip_as_calico"]),
    (
        Machine::with_nic(Kernel::Linux6_1, Nic::Vmxnet3),
        &["ovn::the_incident", "another_services_missing_rule", "trace_and_monitor_share_clsact"],
    ),
    (
        Machine::with_nic(Kernel::Linux6_12, Nic::VirtioNet),
        &["ovn::the_incident", "a_forward_policy_of_drop"],
    ),
];

pub fn run(sh: &Shell, filter: Option<&str>, all: bool) -> Result<()> {
    // Installing leaves a core idle, and so do scenarios, which mostly wait.
    let build = || Ok(cmd!(sh, "cargo test --locked --workspace --no-run").run()?);
    side_by_side(build, setup::everything)?;
    if filter.is_some() {
        return tests(sh, filter).run().context(FAILED);
    }
    lint(sh)?;
    let [tracer, _] = &OBJECTS;
    let fresh = tracer.build(sh)?;
    tests(sh, Some("missing_api_rule")).env("VIPTRACE_OBJECT", fresh).run()?;
    let plans = GUESTS.map(|(machine, some)| Plan {
        machine,
        suites: vm::SCENARIOS,
        filters: if all { &[] } else { some },
    });
    side_by_side(|| tests(sh, None).run().context(FAILED), |sh| vm::run(sh, &plans))?;
    if all {
        programs(sh, None)?;
        boots::run(sh, "")?;
        packages(sh, &Dist::default(), None)?;
    }
    Ok(())
}

/// Tries the released packages. Every other run packs the debug build.
pub fn packages(sh: &Shell, dist: &Dist, filter: Option<&str>) -> Result<()> {
    setup::lab(sh)?;
    setup::node(sh)?;
    let packages = dist.run(sh)?;
    let _dist = sh.push_env("LAB_DIST", &packages);
    // `version` has Cargo build viptrace itself, which the lab looks for.
    let suites = "--test packages --test released --test version";
    let mut tests = cargo_test(sh).args(suites.split(' ')).arg("--").args(filter);
    if !dist.is_for_both() {
        let name = "one_archive_has_a_program_for_each_architecture";
        eprintln!("Skipping {name}: --native builds only one");
        tests = tests.args(["--skip", name]);
    }
    tests.run()?;
    if dist.is_for_both() && "arm64".contains(filter.unwrap_or_default()) {
        arm64::run(sh, &packages)?;
    }
    let machine = Machine::of(Kernel::Linux6_12);
    vm::run(sh, &[Plan { machine, suites: &["node"], filters: filter.as_slice() }])
}

/// Runs the tests with real servers under load.
pub fn programs(sh: &Shell, filter: Option<&str>) -> Result<()> {
    setup::lab(sh)?;
    setup::programs(sh)?;
    cmd!(sh, "cargo test --locked --workspace --no-run").run()?;
    // Each test takes all the processors that it can get.
    cargo_test(sh)
        .args(["--test", "programs", "--", "--test-threads=1"])
        .args(filter)
        .run()
        .context(FAILED)
}

/// Runs the tests with the real Cilium whose programs are in `image`.
pub fn cilium(sh: &Shell, image: &Path, filter: Option<&str>) -> Result<()> {
    const PARTS: [&str; 6] = [
        "usr/bin/cilium-agent",
        "usr/bin/cilium-dbg",
        "usr/bin/cilium-health-responder",
        "usr/local/bin/clang",
        "opt/cni/bin/cilium-cni",
        "var/lib/cilium/bpf",
    ];
    let image = std::path::absolute(image)?;
    let missing = Vec::from_iter(PARTS.into_iter().filter(|part| !image.join(part).exists()));
    ensure!(missing.is_empty(), "{} lacks {}", image.display(), missing.join(", "));
    setup::lab(sh)?;
    setup::packages(sh, &["bpftool", "ipset"])?;
    cmd!(sh, "cargo test --locked --workspace --no-run").run()?;
    // Each test has two agents, which compile their programs as they start.
    let tests = cargo_test(sh).args(["--test", "cilium", "--", "--test-threads=1"]).args(filter);
    tests.env("LAB_CILIUM", image).run().context(FAILED)
}

fn side_by_side(
    first: impl FnOnce() -> Result<()>,
    second: impl FnOnce(&Shell) -> Result<()> + Send,
) -> Result<()> {
    std::thread::scope(|scope| {
        let second = scope.spawn(|| second(&crate::shell()?));
        let first = first();
        first.and(second.join().expect("a task does not panic"))
    })
}

fn lint(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo fmt --all --check").run()?;
    // `--all-targets` leaves these out, even if they are named beside it.
    let slow_suites = [
        "--test=boots",
        "--test=cilium",
        "--test=guest",
        "--test=node",
        "--test=programs",
        "--test=released",
    ];
    for targets in [&["--all-targets"][..], &slow_suites] {
        cmd!(sh, "cargo clippy --locked --workspace {targets...} -- -D warnings").run()?;
    }
    for object in &OBJECTS {
        object.cargo(sh, "clippy")?.args(["--", "-D", "warnings"]).run()?;
    }
    let scripts = ["tests/kubernetes/kubectl", "tracer/src/host/firewall/fixtures/make.sh"];
    let of_deb = ["postinst", "prerm", "postrm"].map(|name| format!("deploy/debian/{name}"));
    Ok(cmd!(sh, "shellcheck .ci/run tests/guest/init {scripts...} {of_deb...}").run()?)
}

fn tests<'a>(sh: &'a Shell, filter: Option<&str>) -> Cmd<'a> {
    cargo_test(sh).args(["--", THREADS]).args(filter)
}

fn cargo_test(sh: &Shell) -> Cmd<'_> {
    // Only the test binaries run as root, so the build's files stay the user's.
    let runner = (!setup::is_root(sh))
        .then_some("--config=target.'cfg(unix)'.runner=['sudo','-E','--preserve-env=PATH']");
    cmd!(sh, "cargo test {runner...} --locked --workspace --no-fail-fast")
}
