//! The lab's own part of cgroup v2.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

/// A cgroup for viptrace to watch, with a child for the clients, as a node has for its pods.
pub struct Cgroup {
    pub path: PathBuf,
    /// What viptrace gets as `--cgroup`.
    pub watched: PathBuf,
}

/// While it lasts, this process's new sockets are in the lab's cgroup.
pub struct Membership {
    home: PathBuf,
}

pub fn root() -> PathBuf {
    let mut mounts = procfs::mounts().expect("/proc is mounted").into_iter();
    mounts.find(|mount| mount.fs_vfstype == "cgroup2").expect("cgroup v2 is mounted").fs_file.into()
}

impl Cgroup {
    pub fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "viptrace-lab-{}-{}",
            std::process::id(),
            COUNT.fetch_add(1, Ordering::Relaxed)
        );
        let path = root().join(name);
        fs::create_dir_all(path.join("pods")).expect("the lab runs as root");
        Self { watched: path.clone(), path }
    }

    pub fn join(&self) -> Membership {
        let own = fs::read_to_string("/proc/self/cgroup").expect("/proc is mounted");
        let home =
            root().join(own.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
        fs::write(self.path.join("pods/cgroup.procs"), "0").expect("the cgroup exists");
        Membership { home }
    }

    pub fn run_in(&self, command: &mut Command) {
        let members = File::options()
            .write(true)
            .open(self.path.join("pods/cgroup.procs"))
            .expect("the cgroup exists");
        // SAFETY: one system call between fork and exec.
        unsafe { command.pre_exec(move || (&members).write_all(b"0")) };
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for path in [self.path.join("pods"), self.path.join("new"), self.path.clone()] {
            let _ = fs::remove_dir(path);
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let _ = fs::write(self.home.join("cgroup.procs"), "0");
    }
}
