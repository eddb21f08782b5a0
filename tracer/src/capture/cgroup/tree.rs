//! Keeps the hooks on the watched cgroup and its children, where they are in no program's way.
//!
//! The root itself never gets any. A link there makes another program's plain `BPF_PROG_ATTACH`
//! fail, and some agents take every program on the root for their own.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::{fd::AsFd, unix::fs::DirEntryExt},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::Result;
use aya::Ebpf;
use itertools::Itertools;
use strum::VariantArray;

use super::{
    Watched,
    ancestors::{Ancestors, Exclusive},
    hook::{self, CgroupHook, Level, Programs},
};
use crate::host::{
    bpf::{self, Link, Target},
    cgroups, programs,
};

const RECOUNT_RESIDENTS: Duration = Duration::from_secs(30);
const MISSED: &str = "processes, and a VIP that is rewritten at connect()";

/// The hooks on one cgroup.
struct Hooked {
    path: PathBuf,
    links: BTreeMap<CgroupHook, Link>,
    /// Why a hook that should be there is not.
    error: Option<io::Error>,
}

pub struct Tree {
    path: PathBuf,
    ancestors: Ancestors,
    /// The hooks on the watched cgroup itself, unless it is the root.
    top: Option<(Hooked, Programs)>,
    /// Each child by its inode, since a cgroup may be removed and made again under the same name.
    children: BTreeMap<u64, Hooked>,
    child_programs: Programs,
    /// The hooks that are left to another program, each with that program and its name.
    withdrawn: BTreeMap<CgroupHook, (Exclusive, String)>,
    /// Why the other programs could not be read at the last review.
    unreadable: Option<String>,
    /// The names of the processes that are in the root itself, and when they were read.
    residents: Option<(Vec<String>, Instant)>,
}

impl Tree {
    pub fn attach(ebpf: &mut Ebpf, watched: &Watched) -> Result<Self> {
        let path = watched.path.clone();
        // A node that is itself a container, as in kind, has a root that is not the kernel's.
        let is_root = cgroups::is_root(&path) || !(watched.is_named || children(&path).is_empty());
        let highest = hook::load(ebpf, Level::Top)?;
        let (top, child_programs) = match is_root {
            true => (None, highest),
            false => (Some((Hooked::new(path.clone()), highest)), hook::load(ebpf, Level::Sub)?),
        };
        let mut tree = Self {
            ancestors: Ancestors::of(&path)?,
            path,
            top,
            children: BTreeMap::new(),
            child_programs,
            withdrawn: BTreeMap::new(),
            unreadable: None,
            residents: None,
        };
        tree.review();
        if let Some(why) = tree.unreadable {
            anyhow::bail!(why);
        }
        let has_none = tree.highest().all(|hooked| hooked.links.is_empty());
        let error = tree.highest().find_map(|hooked| hooked.error.as_ref());
        match error {
            Some(error) if has_none && error.kind() == io::ErrorKind::InvalidInput => {
                anyhow::bail!("this kernel has no BPF links for cgroups")
            }
            Some(error) if has_none && error.kind() != io::ErrorKind::PermissionDenied => {
                anyhow::bail!("cannot attach to {}: {error}", tree.path.display())
            }
            _ => Ok(tree),
        }
    }

    /// The cgroups that have the programs of [`Level::Top`].
    fn highest(&self) -> impl Iterator<Item = &Hooked> {
        let children = self.children.values().filter(|_| self.top.is_none());
        self.top.iter().map(|(top, _)| top).chain(children)
    }

    /// Withdraws the hooks that would displace another program, and attaches all others.
    pub fn review(&mut self) {
        self.unreadable = self
            .find_exclusive_programs()
            .err()
            .map(|error| format!("cannot list the programs on {}: {error}", self.path.display()));
        // If the other programs cannot be read, any hook may be in their way.
        let wanted = if self.unreadable.is_none() { self.wanted() } else { Vec::new() };
        for hooked in self.children.values_mut() {
            hooked.withdraw_all_but(&wanted);
        }
        if let Some((top, programs)) = &mut self.top {
            top.withdraw_all_but(&wanted);
            top.attach(programs, &wanted, false);
        }
        let has_sock_ops =
            self.top.as_ref().is_some_and(|(top, _)| top.links.contains_key(&CgroupHook::SockOps));
        let present = children(&self.path);
        self.children.retain(|inode, _| present.contains_key(inode));
        for (inode, path) in present {
            let child = self.children.entry(inode).or_insert_with(|| Hooked::new(path));
            child.attach(&self.child_programs, &wanted, has_sock_ops);
        }
        let is_old = |(_, read): &(_, Instant)| read.elapsed() >= RECOUNT_RESIDENTS;
        if self.top.is_none() && self.residents.as_ref().is_none_or(is_old) {
            self.residents = Some((cgroups::residents(&self.path), Instant::now()));
        }
    }

    fn find_exclusive_programs(&mut self) -> io::Result<()> {
        if self.unreadable.is_some() {
            // The cgroup may have been removed and made again.
            self.ancestors = Ancestors::of(&self.path)?;
        }
        for hook in CgroupHook::VARIANTS {
            match self.ancestors.exclusive_program(*hook)? {
                None => drop(self.withdrawn.remove(hook)),
                Some(other) if self.withdrawn.get(hook).is_some_and(|(it, _)| *it == other) => {}
                Some(other) => {
                    let name = programs::by_id(&[other.id]).concat();
                    self.withdrawn.insert(*hook, (other, name));
                }
            }
        }
        Ok(())
    }

    fn wanted(&self) -> Vec<CgroupHook> {
        let is_free = |hook: &CgroupHook| !self.withdrawn.contains_key(hook);
        let is_of_use = |hook: &CgroupHook| !hook.needs_sock_ops() || is_free(&CgroupHook::SockOps);
        CgroupHook::VARIANTS.iter().copied().filter(is_free).filter(is_of_use).collect()
    }

    pub fn summary(&self) -> String {
        let place = if self.top.is_some() { "" } else { "the children of " };
        let hooks = match &self.wanted()[..] {
            all if all == CgroupHook::VARIANTS => "connect, sendmsg and sock_ops".into(),
            [] => "nothing for now".into(),
            some => some.iter().join(", "),
        };
        format!("{hooks} on {place}{}", self.path.display())
    }

    pub fn blind_spots(&self) -> Vec<String> {
        let withdrawn = self.withdrawn.iter().map(|(hook, (other, name))| {
            let place = other.cgroup.as_ref().map(|path| path.display().to_string());
            let place = place.unwrap_or_else(|| "a cgroup that is not mounted here".into());
            format!("some {MISSED}: the cgroup hook {hook} is withdrawn, because it would displace {name} on {place}")
        });
        let refused = self.highest().filter_map(|hooked| {
            let (path, error) = (hooked.path.display(), hooked.error.as_ref()?);
            Some(format!("{MISSED}, in the cgroup {path}: cannot attach there ({error})"))
        });
        let names = self.residents.iter().flat_map(|(names, _)| names).take(3).join(", ");
        let in_root = (!names.is_empty()).then(|| {
            format!("the calls of processes that are in the root cgroup itself, such as {names}: only its children are hooked")
        });
        let unreadable = self.unreadable.iter().map(|why| format!("{MISSED}: {why}"));
        unreadable.chain(withdrawn).chain(refused).chain(in_root).collect()
    }
}

impl Hooked {
    fn new(path: PathBuf) -> Self {
        Self { path, links: BTreeMap::new(), error: None }
    }

    fn withdraw_all_but(&mut self, wanted: &[CgroupHook]) {
        for hook in CgroupHook::VARIANTS.iter().rev().filter(|hook| !wanted.contains(hook)) {
            self.links.remove(hook);
        }
    }

    /// Attaches the hooks that are missing. The kernel refuses one that another program has to itself
    /// on this very cgroup.
    fn attach(&mut self, programs: &Programs, wanted: &[CgroupHook], inherits_sock_ops: bool) {
        self.error = None;
        for (hook, program) in programs.iter().filter(|(hook, _)| wanted.contains(hook)) {
            let has_sock_ops = inherits_sock_ops || self.links.contains_key(&CgroupHook::SockOps);
            if self.links.contains_key(hook) || (hook.needs_sock_ops() && !has_sock_ops) {
                continue;
            }
            let link = File::open(&self.path).and_then(|cgroup| {
                bpf::link(program.as_fd(), Target::Cgroup(cgroup.as_fd()), hook.attach_type())
            });
            match link {
                Ok(link) => drop(self.links.insert(*hook, link)),
                // A cgroup that has just been removed is no blind spot.
                Err(error) => self.error = Some(error).filter(|_| self.path.exists()),
            }
        }
    }
}

/// The children of a cgroup, by their inodes.
fn children(cgroup: &Path) -> BTreeMap<u64, PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    folders.map(|entry| (entry.ino(), entry.path())).collect()
}
