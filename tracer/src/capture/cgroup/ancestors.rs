//! Finds the programs that viptrace's own would displace.
//!
//! The kernel skips a program that was attached without `BPF_F_ALLOW_MULTI` wherever a cgroup below
//! has a program on the same hook. It gives no error, so a socket load balancer would silently stop.

use std::{
    fs::File,
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use super::hook::CgroupHook;
use crate::host::{
    bpf::{self, Target},
    cgroups,
};

/// A program that must be the only one on its hook.
#[derive(Clone, PartialEq)]
pub struct Exclusive {
    pub id: u32,
    /// None if its cgroup is not mounted here.
    pub cgroup: Option<PathBuf>,
}

/// The watched cgroup and those above it.
pub struct Ancestors {
    visible: Vec<(PathBuf, File)>,
    /// The highest one of the watched cgroup's own mount, unless that is the root.
    edge: Option<File>,
}

impl Ancestors {
    pub fn of(watched: &Path) -> io::Result<Self> {
        let mut paths = cgroups::lineage(watched)?;
        let edge =
            paths.last().filter(|path| !cgroups::is_root(path)).map(File::open).transpose()?;
        // A bind mount hides the root, which another mount may show.
        paths.extend(cgroups::find_root().filter(|root| edge.is_some() && cgroups::is_root(root)));
        let open = |path: PathBuf| File::open(&path).map(|folder| (path, folder));
        Ok(Self { visible: paths.into_iter().map(open).collect::<io::Result<_>>()?, edge })
    }

    pub fn exclusive_program(&self, hook: CgroupHook) -> io::Result<Option<Exclusive>> {
        let (hook, mut shared) = (hook.attach_type(), Vec::new());
        for (path, folder) in &self.visible {
            let attached = bpf::attached(Target::Cgroup(folder.as_fd()), hook)?;
            if let (Some(id), false) = (attached.ids.first(), attached.allow_multi) {
                return Ok(Some(Exclusive { id: *id, cgroup: Some(path.clone()) }));
            }
            shared.extend(attached.ids);
        }
        // The mode of a hidden cgroup's program cannot be read. It is proven to be shared only if
        // it runs although the edge has programs too.
        let Some(edge) = self.edge.as_ref().map(File::as_fd) else { return Ok(None) };
        if !bpf::attached(Target::Cgroup(edge), hook)?.ids.is_empty() {
            return Ok(None);
        }
        let hidden = bpf::effective(edge, hook)?.into_iter().find(|id| !shared.contains(id));
        Ok(hidden.map(|id| Exclusive { id, cgroup: None }))
    }
}
