//! Builds the static programs, for this machine or for the other architecture.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::{architecture::Architecture, setup, target_dir};

/// Each package, and its program.
pub const PROGRAMS: [(&str, &str); 2] =
    [("tracer", "viptrace"), ("kubectl-viptrace", "kubectl-viptrace")];
/// A plain release build is made to be quick. What is shipped is optimised in full, and as a whole.
const THOROUGH: [&str; 2] =
    ["--config=profile.release.lto='thin'", "--config=profile.release.opt-level=3"];
/// For the last step only. The core, which does most of the work on each packet, stays optimised for speed.
const STATIC_AND_SMALL: [&str; 5] = [
    "-Copt-level=s",
    "-Ctarget-feature=+crt-static",
    "-Clto=fat",
    "-Ccodegen-units=1",
    "-Clink-arg=-Wl,-z,pack-relative-relocs",
];
/// Large crates that no packet goes through. They are optimised for size.
const COLD: &str = "aho-corasick annotate-snippets clap_builder clap_complete clap_mangen \
    encoding_rs granit-parser hyper hyper-util indicatif jiff jsonpath-rust k8s-openapi kube-client \
    kube-core nftables pest regex-automata regex-syntax rustls serde-saphyr \
    tracing-subscriber";
const MOST_BYTES: u64 = 20_000_000;

/// Runs Cargo's release builds for one architecture.
pub struct Builder {
    architecture: Architecture,
    is_native: bool,
}

impl Builder {
    /// Installs a cross compiler if one is needed.
    pub fn new(sh: &Shell, architecture: Architecture) -> Result<Self> {
        let is_native = architecture == Architecture::native()?;
        if !is_native {
            setup::cross_toolchain(sh, architecture)?;
        }
        Ok(Self { architecture, is_native })
    }

    pub fn cargo<'a>(&self, sh: &'a Shell, command: &str) -> Cmd<'a> {
        let cargo = cmd!(sh, "cargo {command} --locked --release");
        if self.is_native {
            return cargo;
        }
        // The standard library is built from its source, so that no other Rust target is needed.
        // That changes what build scripts do, so they get a folder of their own.
        let (target, linker) = (self.architecture.rust_target(), self.architecture.tool("gcc"));
        cargo
            .env("RUSTC_BOOTSTRAP", "1")
            .args(["-Zbuild-std", "--target", &target, "--target-dir"])
            .arg(target_dir(sh).join("cross"))
            .arg(format!("--config=target.{target}.linker='{linker}'"))
    }

    /// Where the programs are put.
    pub fn folder(&self, sh: &Shell) -> PathBuf {
        match self.is_native {
            true => target_dir(sh).join("release"),
            false => {
                target_dir(sh).join(format!("cross/{}/release", self.architecture.rust_target()))
            }
        }
    }

    /// Builds viptrace and the plugin, and gives their folder.
    pub fn build(&self, sh: &Shell) -> Result<PathBuf> {
        let folder = self.folder(sh);
        let small = |name| format!("--config=profile.release.package.{name}.opt-level='s'");
        for (package, program) in PROGRAMS {
            self.cargo(sh, "rustc")
                .args(["--package", package, "--bin", program])
                .args(THOROUGH)
                .args(COLD.split(' ').map(small))
                .arg("--")
                .args(STATIC_AND_SMALL)
                .run()?;
            let bytes = folder.join(program).metadata()?.len();
            ensure!(bytes < MOST_BYTES, "{program} has {bytes} bytes, and may have {MOST_BYTES}");
        }
        Ok(folder)
    }
}
