//! The two `bpf()` commands that aya has no suitable call for.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

pub use aya_obj::generated::bpf_attach_type as AttachType;
use aya_obj::generated::{BPF_F_ALLOW_MULTI, bpf_attr, bpf_cmd};
use nix::{errno::Errno, libc};
use tracer_core::model::net::IfIndex;

const BPF_F_QUERY_EFFECTIVE: u32 = 1;

/// What a program is attached to.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cgroup(BorrowedFd<'a>),
    Interface(IfIndex),
}

impl Target<'_> {
    fn number(self) -> u32 {
        match self {
            Self::Cgroup(folder) => folder.as_raw_fd() as u32,
            Self::Interface(index) => index.0,
        }
    }
}

/// An attachment of a program. It ends when this is dropped, or when the process ends.
pub struct Link {
    _descriptor: OwnedFd,
}

/// Attaches a program by a link, which never replaces another program.
///
/// aya's own calls fall back to ways that do: for a cgroup if the kernel's version number is below
/// 5.7, and for XDP if the kernel refuses the link.
pub fn link(program: BorrowedFd<'_>, target: Target<'_>, hook: AttachType) -> io::Result<Link> {
    // SAFETY: all zeros is a valid `bpf_attr`, and `link_create` is the member that this command
    // reads. It returns a new descriptor.
    unsafe {
        let mut attr: bpf_attr = std::mem::zeroed();
        attr.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
        attr.link_create.__bindgen_anon_2.target_fd = target.number();
        attr.link_create.attach_type = hook as u32;
        let descriptor = call(bpf_cmd::BPF_LINK_CREATE, &mut attr)?;
        Ok(Link { _descriptor: OwnedFd::from_raw_fd(descriptor) })
    }
}

/// The programs at one hook.
pub struct Attached {
    /// Their ids, in the order that they run.
    pub ids: Vec<u32>,
    /// On a cgroup, whether they still run where a cgroup below has programs of its own.
    pub allow_multi: bool,
}

/// Lists the programs that are attached to `target` itself.
pub fn attached(target: Target<'_>, hook: AttachType) -> io::Result<Attached> {
    query(target, hook, 0)
}

/// Lists the ids of the programs that run for a cgroup, its ancestors' among them.
pub fn effective(cgroup: BorrowedFd<'_>, hook: AttachType) -> io::Result<Vec<u32>> {
    Ok(query(Target::Cgroup(cgroup), hook, BPF_F_QUERY_EFFECTIVE)?.ids)
}

fn query(target: Target<'_>, hook: AttachType, flags: u32) -> io::Result<Attached> {
    let mut ids = vec![0_u32; 256];
    // SAFETY: all zeros is a valid `bpf_attr`, and `query` is the member that this command reads.
    // The kernel writes at most `prog_cnt` ids.
    let (count, flags) = unsafe {
        let mut attr: bpf_attr = std::mem::zeroed();
        attr.query.__bindgen_anon_1.target_fd = target.number();
        attr.query.attach_type = hook as u32;
        attr.query.query_flags = flags;
        attr.query.prog_ids = ids.as_mut_ptr() as u64;
        attr.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
        call(bpf_cmd::BPF_PROG_QUERY, &mut attr)?;
        (attr.query.__bindgen_anon_2.prog_cnt, attr.query.attach_flags)
    };
    ids.truncate(count as usize);
    Ok(Attached { ids, allow_multi: flags & BPF_F_ALLOW_MULTI != 0 })
}

/// # Safety
///
/// Each pointer in `attr` must be valid for what the command does with it.
unsafe fn call(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<libc::c_int> {
    let (command, size) = (command as libc::c_int, size_of::<bpf_attr>());
    // SAFETY: `attr` is as long as is said, and the caller answers for its pointers.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, &raw mut *attr, size) };
    Ok(Errno::result(result)? as libc::c_int)
}
