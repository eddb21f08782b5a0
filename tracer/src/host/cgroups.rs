//! Finds cgroup v2, and joins a part of it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use procfs::process::{Process, StatFlags};

/// A container's own cgroup is mounted like the root, but only the root lacks this file.
pub fn is_root(cgroup: &Path) -> bool {
    !cgroup.join("cgroup.type").exists()
}

/// The widest view of cgroup v2 that is mounted here.
pub fn find_root() -> Option<PathBuf> {
    let mounts = Process::myself().and_then(|process| process.mountinfo()).ok()?;
    let mounts = mounts
        .into_iter()
        .filter(|mount| mount.fs_type == "cgroup2")
        .map(|mount| mount.mount_point);
    mounts.min_by_key(|path| !is_root(path))
}

pub fn check(cgroup: &Path) -> Result<()> {
    let advice = "`findmnt -t cgroup2` shows where cgroup v2 is";
    let found = statfs(cgroup)
        .with_context(|| format!("cannot open --cgroup {} ({advice})", cgroup.display()))?;
    ensure!(
        found.filesystem_type() == CGROUP2_SUPER_MAGIC && cgroup.is_dir(),
        "--cgroup {} is not a cgroup v2 folder; {advice}",
        cgroup.display()
    );
    Ok(())
}

/// The cgroups that are above `cgroup` and are mounted here, nearest first, after `cgroup` itself.
pub fn lineage(cgroup: &Path) -> std::io::Result<Vec<PathBuf>> {
    let is_cgroup =
        |path: &&Path| statfs(*path).is_ok_and(|it| it.filesystem_type() == CGROUP2_SUPER_MAGIC);
    Ok(cgroup.canonicalize()?.ancestors().take_while(is_cgroup).map(Into::into).collect())
}

/// The names of the other processes that are in `cgroup` itself. Kernel threads are left out.
pub fn residents(cgroup: &Path) -> Vec<String> {
    let pids = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    let pids = pids.lines().flat_map(str::parse::<i32>);
    let others = pids.filter(|pid| *pid as u32 != std::process::id());
    let stats = others.flat_map(|pid| Process::new(pid)?.stat());
    let of_users = stats.filter(|stat| stat.flags & StatFlags::PF_KTHREAD.bits() == 0);
    of_users.map(|stat| stat.comm).unique().collect()
}

/// Whether cgroup v1's `net_prio` or `net_cls` controller has cgroups besides its root.
pub fn has_v1_network_cgroups() -> bool {
    let is_used = |controller: &procfs::CGroupController| {
        matches!(controller.name.as_str(), "net_prio" | "net_cls")
            && controller.hierarchy != 0
            && controller.num_cgroups > 1
    };
    procfs::cgroups().is_ok_and(|controllers| controllers.0.iter().any(is_used))
}

/// Moves this process under `top` unless it is there, so that the cgroup's programs, a socket load
/// balancer among them, treat its probes as they treat a pod's connections.
pub fn join(top: &Path) -> Result<()> {
    let pid = std::process::id().to_string();
    let members = || {
        let files = walkdir::WalkDir::new(top)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir());
        files.map(|entry| entry.path().join("cgroup.procs"))
    };
    let holds_us = |file: PathBuf| {
        fs::read_to_string(file).is_ok_and(|pids| pids.lines().any(|line| line == pid))
    };
    // A cgroup that hands controllers to its children takes no processes itself.
    let inside = is_root(top)
        || members().any(holds_us)
        || members().any(|file| fs::write(file, &pid).is_ok());
    ensure!(inside, "cannot join {}, so probes bypass its programs", top.display());
    Ok(())
}
