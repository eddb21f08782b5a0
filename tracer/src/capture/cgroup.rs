//! The cgroup hooks: on the watched cgroup, and on its children, which run first.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::DirEntryExt,
    path::{Path, PathBuf},
};

use anyhow::Result;
use aya::{
    Ebpf,
    programs::{
        CgroupAttachMode, CgroupSockAddr, SockOps, cgroup_sock_addr::CgroupSockAddrLink,
        sock_ops::SockOpsLink,
    },
};

use super::program;

const CALLS: [&str; 4] = ["c4", "c6", "s4", "s6"];
/// The mode of attachment. A link never replaces another program, whatever the mode says.
const MODE: CgroupAttachMode = CgroupAttachMode::Single;

pub struct CgroupHooks {
    top: PathBuf,
    _links: (Vec<CgroupSockAddrLink>, SockOpsLink),
    /// The hooks on each child cgroup, by its inode, since a cgroup may be removed and made again
    /// under the same name.
    children: BTreeMap<u64, Vec<CgroupSockAddrLink>>,
}

impl CgroupHooks {
    pub fn attach(ebpf: &mut Ebpf, top: &Path) -> Result<Self> {
        // A call whose socket's next step could not be seen would look like a refused one.
        let sockets: &mut SockOps = program(ebpf, "viptrace_sock")?;
        sockets.load()?;
        let link = sockets.attach(File::open(top)?, MODE)?;
        let link = sockets.take_link(link)?;
        let mut hooks = Self {
            top: top.into(),
            _links: (attach_calls(ebpf, top, "top")?, link),
            children: BTreeMap::new(),
        };
        hooks.follow_children(ebpf);
        Ok(hooks)
    }

    pub fn follow_children(&mut self, ebpf: &mut Ebpf) {
        let entries = fs::read_dir(&self.top).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        let present: BTreeMap<u64, PathBuf> =
            folders.map(|entry| (entry.ino(), entry.path())).collect();
        self.children.retain(|inode, _| present.contains_key(inode));
        for (inode, path) in present {
            self.children.entry(inode).or_insert_with(|| {
                let failed = |error: &anyhow::Error| {
                    tracing::info!("cannot attach to {}: {error:#}", path.display())
                };
                attach_calls(ebpf, &path, "sub").inspect_err(failed).unwrap_or_default()
            });
        }
    }
}

fn attach_calls(ebpf: &mut Ebpf, cgroup: &Path, level: &str) -> Result<Vec<CgroupSockAddrLink>> {
    let cgroup = File::open(cgroup)?;
    let attach = |call: &str| {
        let program: &mut CgroupSockAddr = program(ebpf, &format!("viptrace_{level}_{call}"))?;
        if program.fd().is_err() {
            program.load()?;
        }
        let link = program.attach(&cgroup, MODE)?;
        Ok(program.take_link(link)?)
    };
    CALLS.into_iter().map(attach).collect()
}
