//! A guest's own files: its kernel, its initial RAM disk, and the tools that the machine lacks.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::Kernel;
use crate::{apt::Apt, architecture::Architecture, setup, target_dir};

/// What only guests run, and the libraries that a fresh machine lacks for it.
const TOOLS: &[&str] = &[
    "openvswitch-common",
    "openvswitch-switch",
    "ovn-common",
    "ovn-central",
    "ovn-host",
    "libxdp1",
    "libunbound8",
    "libevent-2.1-7",
    "libnuma1",
    "ipvsadm",
    "ipset",
    "libipset13",
    "libnl-3-200",
    "libnl-genl-3-200",
    "libpopt0",
    "wireguard-tools",
    "ethtool",
];
/// What an arm64 guest needs besides the lab's packages, since it cannot run the machine's programs.
const BASE_SYSTEM: &[&str] = &["busybox-static", "dash", "coreutils", "kmod", "libgcc-s1"];
/// What the guest needs to reach its root.
const BOOT_MODULES: [&str; 5] = ["virtio_pci", "9pnet_virtio", "9p", "overlay", "virtio_console"];

/// Gives the folder that has `vmlinuz`, `initrd` and `tools`, and makes it if it is out of date.
pub fn prepare(sh: &Shell, kernel: Kernel) -> Result<PathBuf> {
    let folder = target_dir(sh).join("guest").join(kernel.version());
    let recipe = format!("{TOOLS:?} {BASE_SYSTEM:?} {}", sh.read_file("tests/guest/init")?);
    let stamp = folder.join("recipe");
    if sh.read_file(&stamp).ok().as_ref() != Some(&recipe) {
        let version = kernel.version();
        eprintln!("Unpacking Linux {version} and the guest's tools in {}", folder.display());
        sh.remove_path(&folder)?;
        let release = unpack(sh, kernel, &folder).context("the guests need Debian 12 on x86-64")?;
        make_initrd(sh, &folder, &release)?;
        sh.write_file(stamp, recipe)?;
    }
    Ok(folder)
}

/// Gives the kernel's release.
fn unpack(sh: &Shell, kernel: Kernel, folder: &Path) -> Result<String> {
    let tools = folder.join("tools");
    // A real folder of one of these names would hide the machine's link of that name.
    for merged in ["lib", "bin", "sbin"] {
        sh.create_dir(tools.join("usr").join(merged))?;
        std::os::unix::fs::symlink(Path::new("usr").join(merged), tools.join(merged))?;
    }
    let apt = match kernel.foreign_release() {
        Some(release) => Apt::private(sh, &folder.join("apt"), release, kernel.architecture())?,
        None => Apt::of_machine(sh)?,
    };
    let image = apt.kernel_of(sh, kernel.package())?;
    apt.unpack(sh, &[&image], &tools)?;
    if kernel.architecture() == Architecture::Amd64 {
        Apt::of_machine(sh)?.unpack(sh, TOOLS, &tools)?;
        sh.copy_file("/bin/busybox", tools.join("bin"))?;
        let vswitchd = "../lib/openvswitch-switch/ovs-vswitchd";
        std::os::unix::fs::symlink(vswitchd, tools.join("usr/sbin/ovs-vswitchd"))?;
    } else {
        apt.unpack(sh, &apt.with_dependencies(sh, &[BASE_SYSTEM, setup::LAB].concat())?, &tools)?;
    }
    let release = image.trim_start_matches("linux-image-");
    sh.copy_file(tools.join(format!("boot/vmlinuz-{release}")), folder.join("vmlinuz"))?;
    cmd!(sh, "depmod -b {tools} {release}").quiet().run()?;
    Ok(release.into())
}

fn make_initrd(sh: &Shell, folder: &Path, release: &str) -> Result<()> {
    let (root, tools) = (folder.join("initrd.d"), folder.join("tools"));
    sh.copy_file(tools.join("bin/busybox"), sh.create_dir(root.join("bin"))?)?;
    sh.copy_file("tests/guest/init", &root)?;
    let steps = cmd!(sh, "modprobe -d {tools} -S {release} -a --show-depends {BOOT_MODULES...}");
    let steps = steps.read()?;
    let mut modules = Vec::new();
    for path in steps.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if !modules.contains(&path) {
            let module = cmd!(sh, "xz --decompress --stdout --force {path}").output()?.stdout;
            sh.write_file(root.join(format!("modules/{:02}", modules.len())), module)?;
            modules.push(path);
        }
    }
    let _in_root = sh.push_dir(&root);
    Ok(cmd!(sh, "sh -ec 'find . | cpio --quiet -o -H newc >../initrd'").quiet().run()?)
}
