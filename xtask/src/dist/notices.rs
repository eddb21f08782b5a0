//! The licences of the libraries that the programs hold.

use std::{collections::BTreeMap, fmt::Write, path::Path};

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::architecture::Architecture;

const KERNEL_CRATES: &str = "--features=tracer-ebpf/kernel";
const SHIPPED: [&str; 3] = ["-ptracer", "-pkubectl-viptrace", "-ptracer-ebpf"];
const FILE_PREFIXES: [&str; 4] = ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"];
const GLIBC: &str = "/usr/share/doc/libc6/copyright";

/// Lists the libraries, and then gives each text once, with those that it came with.
pub fn gather(sh: &Shell, architecture: Architecture) -> Result<String> {
    let target = architecture.rust_target();
    let tree = ["--edges=normal,no-proc-macro", "--prefix=none", "--target", &target];
    let linked = cmd!(sh, "cargo tree --locked {tree...} {SHIPPED...} {KERNEL_CRATES}").read()?;
    let metadata = ["--format-version=1", "--filter-platform", &target];
    let metadata = cmd!(sh, "cargo metadata --locked {metadata...} {KERNEL_CRATES}").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut notices = String::from("viptrace and kubectl-viptrace hold these libraries.\n\n");
    notices += "glibc: LGPL-2.1-or-later\nRust's standard library: MIT OR Apache-2.0\n";
    let mut texts = BTreeMap::from([(sh.read_file(GLIBC)?, vec!["glibc".to_string()])]);
    for package in metadata["packages"].as_array().context("cargo listed no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or_default();
        let name = format!("{} v{}", field("name"), field("version"));
        // The project's own crates have their path after their name.
        if !linked.lines().any(|line| line == name) {
            continue;
        }
        writeln!(notices, "{name}: {} {}", field("license"), field("repository"))?;
        let folder = Path::new(field("manifest_path")).with_file_name("");
        for file in sh.read_dir(folder)?.iter().filter(|file| is_notice(file)) {
            texts.entry(sh.read_file(file)?).or_default().push(name.clone());
        }
    }
    for (text, names) in texts {
        write!(notices, "\n{:=<80}\n{}\n\n{text}", "", names.join("\n"))?;
    }
    Ok(notices)
}

fn is_notice(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
    file.is_file() && FILE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
