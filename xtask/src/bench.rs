//! Runs the benchmark on the binary that is shipped.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    architecture::Architecture,
    dist::programs::{Builder, PROGRAMS},
    setup, target_dir,
};

const PACKAGES: &[&str] = &["tcpdump", "bpftrace", "time"];

pub fn run(sh: &Shell, arguments: &[String]) -> Result<()> {
    setup::packages(sh, &[setup::LAB, PACKAGES].concat())?;
    if arguments.iter().any(|part| part == "api" || part == "audit") {
        setup::lab(sh)?;
    }
    let built = Builder::new(sh, Architecture::native()?)?.build(sh)?;
    let shipped = PROGRAMS.map(|(_, program)| built.join(program));
    cmd!(sh, "cargo build --locked --package lab").run()?;
    let lab = ["lab-bench", "lab-client"].map(|name| target_dir(sh).join("debug").join(name));
    // The lab looks for its programs beside itself.
    let folder = sh.create_dir(target_dir(sh).join("bench"))?;
    cmd!(sh, "cp --remove-destination {shipped...} {lab...} {folder}").quiet().run()?;
    Ok(setup::as_root(sh, folder.join("lab-bench")).args(arguments).run()?)
}
