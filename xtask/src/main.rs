//! `cargo xtask`: the commands that a contributor runs.

mod apt;
mod architecture;
mod arm64;
mod bench;
mod boots;
mod dist;
mod ebpf;
mod guest;
mod manifests;
mod setup;
mod test;
mod vm;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use xshell::{Shell, cmd};

use crate::guest::{Kernel, Machine, Nic};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what the lab, the linters and the eBPF build need
    Setup,
    /// Compile the kernel programs and replace the committed objects
    BuildEbpf,
    /// Make the plain manifests from the chart
    Manifests,
    /// Show a healthy node, break it, and show the verdict
    Demo,
    /// Build the static programs, the tarballs, the .debs and the image archives
    Dist(dist::Dist),
    /// Run `dist`, and try its packages on the machine, on arm64, and in a guest with a kubelet and systemd
    TestDist {
        #[command(flatten)]
        dist: dist::Dist,
        filter: Option<String>,
    },
    /// Run the tests with real Cilium; with a filter, only those that match
    TestCilium {
        /// A folder with Cilium's programs, laid out as in its own image
        #[arg(value_name = "DIR")]
        image: PathBuf,
        filter: Option<String>,
    },
    /// Run the tests with real servers under load; with a filter, only those that match
    TestPrograms { filter: Option<String> },
    /// Run the linters and every test; with a filter, only the tests that match
    Test {
        /// Run every scenario in each guest, `test-programs`, `boots` and `test-dist` too. That takes hours without KVM
        #[arg(long, conflicts_with = "filter")]
        all: bool,
        filter: Option<String>,
    },
    /// Measure what viptrace costs; `bench --help` lists the parts
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the scenarios in a QEMU guest; with filters, only those that match one
    Vm {
        /// Repeat it to run several at once
        #[arg(long, required = true)]
        kernel: Vec<Kernel>,
        /// Give the traced node an emulated NIC of this model as its uplink
        #[arg(long)]
        nic: Option<Nic>,
        filter: Vec<String>,
    },
    /// Run the tests that need a guest booted in a way of their own; with a filter, only those modules
    Boots {
        #[arg(default_value = "", hide_default_value = true)]
        filter: String,
    },
}

/// A failure is printed as one plain message, whatever `RUST_BACKTRACE` says.
fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask failed: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    // `cargo run` sets these. Some build scripts watch them, and would run again after a plain `cargo`.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
        {
            // SAFETY: no other thread has been started.
            unsafe { std::env::remove_var(name) };
        }
    }
    let task = Task::parse();
    let sh = shell()?;
    match task {
        Task::Setup => setup::everything(&sh),
        Task::BuildEbpf => {
            setup::ebpf_toolchain(&sh)?;
            ebpf::OBJECTS.iter().try_for_each(|object| object.regenerate(&sh))
        }
        Task::Manifests => setup::lab(&sh).and_then(|()| manifests::regenerate(&sh)),
        Task::Demo => {
            setup::packages(&sh, setup::LAB)?;
            cmd!(sh, "cargo build --locked --package tracer --package lab").run()?;
            Ok(setup::as_root(&sh, target_dir(&sh).join("debug/lab-demo")).run()?)
        }
        Task::Dist(dist) => dist.run(&sh).map(drop),
        Task::TestDist { dist, filter } => test::packages(&sh, &dist, filter.as_deref()),
        Task::TestCilium { image, filter } => test::cilium(&sh, &image, filter.as_deref()),
        Task::TestPrograms { filter } => test::programs(&sh, filter.as_deref()),
        Task::Test { all, filter } => test::run(&sh, filter.as_deref(), all),
        Task::Bench { arguments } => bench::run(&sh, &arguments),
        Task::Boots { filter } => setup::lab(&sh).and_then(|()| boots::run(&sh, &filter)),
        Task::Vm { kernel, nic, filter } => {
            setup::lab(&sh)?;
            let filters: Vec<&str> = filter.iter().map(String::as_str).collect();
            let plan = |kernel| vm::Plan {
                machine: Machine { nic, ..Machine::of(kernel) },
                suites: vm::SCENARIOS,
                filters: &filters,
            };
            vm::run(&sh, &kernel.into_iter().map(plan).collect::<Vec<_>>())
        }
    }
}

/// A shell in the workspace's root.
fn shell() -> Result<Shell> {
    let sh = Shell::new()?;
    sh.change_dir(
        Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(1).unwrap_or(Path::new(".")),
    );
    // Debian keeps `ip`, `nft` and `iptables` off an ordinary user's path.
    sh.set_var("PATH", format!("{}:/usr/sbin:/sbin", sh.var("PATH")?));
    Ok(sh)
}

fn target_dir(sh: &Shell) -> PathBuf {
    sh.current_dir().join(sh.var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}
