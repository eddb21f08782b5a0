//! Runs the README's example in an emulated arm64 guest, with the programs of the arm64 .deb.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    architecture::Architecture,
    dist::{self, programs::Builder},
    guest::{Kernel, Machine},
    vm::Job,
};

/// What the example must print.
const EXPECTED: [&str; 4] = ["aarch64", "kubectl viptrace check", "HEALTHY", "vip_not_translated"];

pub fn run(sh: &Shell, packages: &Path) -> Result<()> {
    let job = Job::new(sh, Machine::of(Kernel::Linux6_1OnArm64))?;
    let builder = Builder::new(sh, Architecture::Arm64)?;
    let of_lab = ["lab-demo", "lab-client"];
    builder
        .cargo(sh, "build")
        .arg("-plab")
        .args(of_lab.map(|name| format!("--bin={name}")))
        .run()?;
    for name in of_lab {
        job.add_program(sh, name, &builder.folder(sh).join(name))?;
    }
    let (deb, root) = (packages.join(dist::deb_name(Architecture::Arm64)), sh.create_temp_dir()?);
    cmd!(sh, "dpkg-deb --extract {deb}").arg(root.path()).quiet().run()?;
    for name in ["viptrace", "kubectl-viptrace"] {
        job.add_program(sh, name, &root.path().join("usr/bin").join(name))?;
    }
    job.set_script(sh, "uname -m && /run/bin/kubectl-viptrace --help && /run/bin/lab-demo")?;
    let output = job.run(false)?;
    for phrase in EXPECTED {
        ensure!(output.contains(phrase), "the example on arm64 did not print {phrase}");
    }
    Ok(())
}
