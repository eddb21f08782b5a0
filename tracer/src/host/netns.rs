//! Finds, identifies and briefly enters network namespaces.
//!
//! Only their paths are kept. An open descriptor would keep a deleted pod's namespace alive.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, OnceLock},
};

use nix::{
    libc,
    sched::{CloneFlags, setns},
};
use socket2::{Domain, Socket, Type};
use tracer_core::model::net::NetnsId;

const OWN: &str = "/proc/thread-self/ns/net";

/// What tells one namespace from another. The kernel programs must use the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Identity {
    /// Never reused. Linux 5.14 lets a process ask for it.
    Cookie,
    Inode,
}

static IDENTITY: OnceLock<Identity> = OnceLock::new();

impl Identity {
    /// Holds for the rest of the process.
    pub fn choose(self) {
        IDENTITY.get_or_init(|| self);
    }
}

pub fn has_cookies() -> bool {
    cookie().is_ok()
}

/// The identity of the calling thread's namespace.
pub fn current() -> io::Result<NetnsId> {
    let by_inode = || Ok(NetnsId(fs::metadata(OWN)?.ino()));
    match IDENTITY.get() {
        Some(Identity::Inode) => by_inode(),
        Some(Identity::Cookie) => cookie(),
        None => cookie().or_else(|_| by_inode()),
    }
}

fn cookie() -> io::Result<NetnsId> {
    let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
    let (mut cookie, mut len) = (0_u64, size_of::<u64>() as libc::socklen_t);
    let (fd, value) = (socket.as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: `value` points at `len` writable bytes.
    let result =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, value, &mut len) };
    nix::errno::Errno::result(result)?;
    Ok(NetnsId(cookie))
}

/// Runs `work` with the calling thread in another namespace. Sockets opened there stay there.
pub fn within<T>(namespace: &File, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let home = File::open(OWN)?;
    setns(namespace, CloneFlags::CLONE_NEWNET)?;
    let result = work();
    // Going on in a pod's namespace would attach hooks to the wrong interfaces.
    setns(home, CloneFlags::CLONE_NEWNET).expect("a thread can return to its own namespace");
    result
}

/// Where each known namespace can be opened.
#[derive(Clone)]
pub struct Namespaces {
    pub node: NetnsId,
    host_root: PathBuf,
    paths: Arc<Mutex<BTreeMap<NetnsId, PathBuf>>>,
}

impl Namespaces {
    pub fn new(host_root: &Path) -> io::Result<Self> {
        Ok(Self { node: current()?, host_root: host_root.into(), paths: Arc::default() })
    }

    /// A path for each namespace on the machine. Named ones come first: a process may end early.
    pub fn search(&self) -> impl Iterator<Item = PathBuf> {
        let roots = BTreeSet::from([Path::new("/"), &self.host_root]);
        let list = |folder: &str| -> Vec<PathBuf> {
            let entries = roots.iter().filter_map(|root| fs::read_dir(root.join(folder)).ok());
            entries.flatten().flatten().map(|entry| entry.path()).collect()
        };
        let named = ["run/netns", "run/docker/netns"].map(list).concat();
        let processes = list("proc").into_iter().map(|process| process.join("ns/net"));
        let mut seen = BTreeSet::new();
        named
            .into_iter()
            .chain(processes)
            .filter(move |path| fs::metadata(path).is_ok_and(|meta| seen.insert(meta.ino())))
    }

    /// The path by which a shell on the node finds a namespace that was found at `path`.
    pub fn on_node(&self, path: &Path) -> String {
        Path::new("/")
            .join(path.strip_prefix(&self.host_root).unwrap_or(path))
            .display()
            .to_string()
    }

    /// The root folders of the processes that are in a pod's namespace.
    pub fn roots_in(&self, netns: NetnsId) -> Vec<PathBuf> {
        let inode = |path: &Path| fs::metadata(path).map(|meta| meta.ino());
        let Ok(wanted) = self.enter(netns, || inode(Path::new(OWN))) else { return Vec::new() };
        let folders = [Path::new("/"), &self.host_root].map(|root| root.join("proc"));
        let processes = folders.iter().flat_map(fs::read_dir).flatten().flatten();
        let processes = processes.map(|entry| entry.path());
        let inside = processes.filter(|it| inode(&it.join("ns/net")).is_ok_and(|it| it == wanted));
        inside.map(|process| process.join("root")).collect()
    }

    pub fn set(&self, paths: BTreeMap<NetnsId, PathBuf>) {
        *self.paths.lock().expect("no holder of this lock panics") = paths;
    }

    /// Runs `work` in the node's namespace or a pod's.
    pub fn enter<T>(&self, netns: NetnsId, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if netns == self.node {
            return work();
        }
        let gone =
            || io::Error::new(io::ErrorKind::NotFound, "the pod's network namespace is gone");
        let path = self.paths.lock().expect("no holder of this lock panics").get(&netns).cloned();
        // The path may lead to another namespace by now.
        within(&File::open(path.ok_or_else(gone)?)?, || {
            if current()? == netns { work() } else { Err(gone()) }
        })
    }
}
