//! Installs what is missing on a Debian or Ubuntu machine, and says so first.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering},
};

use anyhow::{Context, Result, bail};
use xshell::{Cmd, Shell, cmd};

use crate::{apt::Apt, architecture::Architecture, target_dir};

/// Packages that the lab builds its nodes with.
pub const LAB: &[&str] = &["iproute2", "nftables", "iptables", "util-linux", "procps"];
/// Packages that scenarios and linters use besides.
const TESTS: &[&str] = &[
    "conntrack",
    "socat",
    "bpftool",
    "tcpdump",
    "iputils-ping",
    "haproxy",
    "dnsmasq-base",
    "tshark",
    "chromium",
    "g++",
    "shellcheck",
    "curl",
    "openssl",
    "containernetworking-plugins",
];

/// Debian has none of these, or has them only as services that start when they are installed.
const CONDA: &[&str] =
    &["kubernetes-server=1.34", "kubernetes-client=1.34", "kubernetes-helm", "etcd"];

/// bpf-linker reads rustc's bitcode, so its LLVM must be as new as rustc's.
const LLVM: u32 = 22;
const BPF_LINKER: &str = "0.13.0";

/// What every scenario needs.
pub fn lab(sh: &Shell) -> Result<()> {
    packages(sh, &[LAB, TESTS].concat())?;
    kubernetes(sh)
}

pub fn everything(sh: &Shell) -> Result<()> {
    packages(sh, crate::guest::PACKAGES)?;
    lab(sh)?;
    for (tool, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !succeeds(cmd!(sh, "cargo {tool} --version")) {
            eprintln!("Installing {component}");
            cmd!(sh, "rustup component add {component}").run()?;
        }
    }
    ebpf_toolchain(sh)
}

pub fn packages(sh: &Shell, wanted: &[&str]) -> Result<()> {
    let format = "--showformat=${db:Status-Status}";
    let installed = |name: &str| {
        let status = cmd!(sh, "dpkg-query --show {format} {name}").ignore_stderr().read();
        status.is_ok_and(|status| status == "installed")
    };
    let missing: Vec<&str> = wanted.iter().copied().filter(|name| !installed(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing with apt-get: {}", missing.join(" "));
    update_package_lists(sh)?;
    as_root(sh, "env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "-y"])
        .arg("--no-install-recommends")
        .args(&missing)
        .run()
        .with_context(|| format!("cannot install {}", missing.join(" ")))
}

pub fn update_package_lists(sh: &Shell) -> Result<()> {
    static UPDATED: AtomicBool = AtomicBool::new(false);
    if UPDATED.swap(true, Ordering::Relaxed) {
        return Ok(());
    }
    as_root(sh, "apt-get").args(["update", "-qq"]).run().context("this needs Debian or Ubuntu")
}

pub fn kubernetes_bin(sh: &Shell) -> PathBuf {
    target_dir(sh).join("kubernetes/bin")
}

fn kubernetes(sh: &Shell) -> Result<()> {
    let (prefix, wanted) = (target_dir(sh).join("kubernetes"), CONDA.join(" ") + " prometheus");
    if sh.read_file(prefix.join("packages")).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    eprintln!("Installing in {}: {wanted}", prefix.display());
    sh.remove_path(&prefix)?;
    cmd!(sh, "micromamba create -qy -p {prefix} -c conda-forge {CONDA...}")
        .run()
        .context("Kubernetes comes from conda-forge: put micromamba on the PATH")?;
    unpack_programs(sh, &["prometheus"], &["bin/prometheus", "bin/promtool"])?;
    Ok(sh.write_file(prefix.join("packages"), wanted)?)
}

/// Puts programs from Debian's packages beside Kubernetes' own, unless they are there. Installing the
/// packages would start their services. The programs' paths are relative to `/usr`.
fn unpack_programs(sh: &Shell, packages: &[&str], programs: &[&str]) -> Result<()> {
    let (bin, debian) = (kubernetes_bin(sh), target_dir(sh).join("kubernetes/debian"));
    let mut names = programs.iter().filter_map(|program| Path::new(program).file_name());
    if names.all(|name| bin.join(name).exists()) {
        return Ok(());
    }
    eprintln!("Unpacking in {}: {}", debian.display(), packages.join(" "));
    Apt::of_machine(sh)?.unpack(sh, packages, &debian)?;
    let _in_usr = sh.push_dir(debian.join("usr"));
    Ok(cmd!(sh, "ln -f {programs...} {bin}").quiet().run()?)
}

/// The load generator, the resolver and the second web server of the tests with real servers.
pub fn programs(sh: &Shell) -> Result<()> {
    packages(sh, &["wrk"])?;
    if !kubernetes_bin(sh).join("coredns").exists() {
        let prefix = target_dir(sh).join("kubernetes");
        eprintln!("Installing in {}: coredns", prefix.display());
        cmd!(sh, "micromamba install -qy -p {prefix} -c conda-forge coredns").run()?;
    }
    unpack_programs(sh, &["nginx"], &["sbin/nginx"])
}

/// What a guest needs to be a node.
pub fn node(sh: &Shell) -> Result<()> {
    packages(sh, &["systemd", "libseccomp2"])?;
    let programs = ["bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr", "sbin/runc"];
    unpack_programs(sh, &["containerd", "runc"], &programs)
}

/// What builds for another architecture than the machine's.
pub fn cross_toolchain(sh: &Shell, architecture: Architecture) -> Result<()> {
    let compiler = format!("gcc-{}-linux-gnu", architecture.gnu_name().replace('_', "-"));
    packages(sh, &[&compiler, &format!("libc6-dev-{}-cross", architecture.name())])?;
    install_rust_sources(sh)
}

pub fn ebpf_toolchain(sh: &Shell) -> Result<()> {
    install_rust_sources(sh)?;
    let hint = format!("if your release has no LLVM {LLVM}, add LLVM's own apt repository");
    packages(sh, &[&format!("llvm-{LLVM}")]).context(hint)?;
    if !succeeds(cmd!(sh, "bpf-linker --version")) {
        packages(sh, &[&format!("llvm-{LLVM}-dev"), &format!("libpolly-{LLVM}-dev")])?;
        eprintln!("Installing with cargo: bpf-linker {BPF_LINKER} ");
        cmd!(
            sh,
            "cargo install bpf-linker --version {BPF_LINKER} --locked --no-default-features --debug"
        )
        .args(["--features", &format!("llvm-{LLVM}")])
        .env("PATH", format!("{}:{}", llvm_bin().display(), sh.var("PATH")?))
        .run()?;
    }
    Ok(())
}

fn install_rust_sources(sh: &Shell) -> Result<()> {
    if rust_sources(sh)?.join("rust/library").exists() {
        return Ok(());
    }
    eprintln!("Installing rust-src, to compile the standard library for other targets");
    if succeeds(cmd!(sh, "rustup component add rust-src")) {
        return Ok(());
    }
    if !succeeds(cmd!(sh, "micromamba --version")) {
        bail!("cannot install rust-src: `rustup component add rust-src` failed");
    }
    let version = cmd!(sh, "rustc --version").read()?;
    let version = version.split(' ').nth(1).context("rustc printed no version")?;
    let prefix = target_dir(sh).join("rust-src");
    cmd!(sh, "micromamba create -qy -p {prefix} -c conda-forge --no-deps rust-src={version}")
        .run()?;
    let (from, to) = (prefix.join("lib/rustlib/src"), rust_sources(sh)?);
    Ok(cmd!(sh, "cp -rLT --remove-destination {from} {to}").run()?)
}

pub fn rust_sources(sh: &Shell) -> Result<PathBuf> {
    Ok(Path::new(&cmd!(sh, "rustc --print sysroot").read()?).join("lib/rustlib/src"))
}

pub fn llvm_bin() -> PathBuf {
    format!("/usr/lib/llvm-{LLVM}/bin").into()
}

pub fn is_root(sh: &Shell) -> bool {
    cmd!(sh, "id -u").read().is_ok_and(|id| id == "0")
}

pub fn as_root(sh: &Shell, program: impl AsRef<OsStr>) -> Cmd<'_> {
    let program = program.as_ref();
    if is_root(sh) { cmd!(sh, "{program}") } else { cmd!(sh, "sudo {program}") }
}

pub fn succeeds(command: Cmd<'_>) -> bool {
    command.quiet().ignore_stdout().ignore_stderr().run().is_ok()
}
