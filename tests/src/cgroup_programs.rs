//! Attaches a socket load balancer as CNIs do that use no links, and lists a cgroup's programs.

use std::{
    fs::File,
    io,
    os::fd::{AsFd, AsRawFd},
    path::Path,
};

use aya::programs::{CgroupSockAddr, loaded_programs};
use aya_obj::generated::{
    BPF_F_ALLOW_MULTI, BPF_F_ALLOW_OVERRIDE, bpf_attach_type, bpf_attr, bpf_cmd,
};
use nix::{errno::Errno, libc};

use crate::{Backend, Program, Vip};

const BPF_F_QUERY_EFFECTIVE: u32 = 1;
const HOOKS: [(&str, bpf_attach_type); 2] = [
    ("lab_connect4", bpf_attach_type::BPF_CGROUP_INET4_CONNECT),
    ("lab_connect6", bpf_attach_type::BPF_CGROUP_INET6_CONNECT),
];

/// The flags of `BPF_PROG_ATTACH`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum AttachMode {
    Flagless = 0,
    Override = BPF_F_ALLOW_OVERRIDE,
    Multi = BPF_F_ALLOW_MULTI,
}

impl AttachMode {
    pub const ALL: [Self; 3] = [Self::Flagless, Self::Override, Self::Multi];
}

/// A socket load balancer that was attached with `BPF_PROG_ATTACH`. It detaches when dropped.
pub struct Balancer {
    program: Program,
    cgroup: File,
}

impl Balancer {
    /// Sends calls to `vip` to port 8080 of `backend`.
    #[track_caller]
    pub fn attach(cgroup: &Path, mode: AttachMode, vip: Vip, backend: &Backend) -> Self {
        let program = Program::load(vip.ips(), backend.ips, 8080, 0).expect("the lab's object");
        let mut this = Self { program, cgroup: File::open(cgroup).expect("the cgroup exists") };
        for (name, hook) in HOOKS {
            this.connect_program(name).load().expect("the program loads");
            let attached = this.command(bpf_cmd::BPF_PROG_ATTACH, name, hook, mode);
            assert!(attached.is_ok(), "{name} cannot be attached as {mode:?}: {attached:?}");
        }
        this
    }

    fn connect_program(&mut self, name: &str) -> &mut CgroupSockAddr {
        let program = self.program.program(name).ok();
        program.and_then(|program| program.try_into().ok()).expect("a connect program")
    }

    fn command(
        &mut self,
        command: bpf_cmd,
        name: &str,
        hook: bpf_attach_type,
        mode: AttachMode,
    ) -> io::Result<()> {
        let program = self.connect_program(name).fd().map_err(io::Error::other)?;
        let program = program.as_fd().as_raw_fd();
        // SAFETY: all zeros is a valid `bpf_attr`, and these commands read no pointer from it.
        unsafe {
            let mut attr: bpf_attr = std::mem::zeroed();
            attr.__bindgen_anon_5.__bindgen_anon_1.target_fd = self.cgroup.as_raw_fd() as u32;
            attr.__bindgen_anon_5.attach_bpf_fd = program as u32;
            attr.__bindgen_anon_5.attach_type = hook as u32;
            attr.__bindgen_anon_5.attach_flags = mode as u32;
            bpf(command, &mut attr)
        }
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        for (name, hook) in HOOKS {
            let _ = self.command(bpf_cmd::BPF_PROG_DETACH, name, hook, AttachMode::Flagless);
        }
    }
}

/// The names of the programs that run at a `connect()` in a cgroup, for IPv4 and then for IPv6.
pub fn effective_programs(cgroup: &Path) -> Vec<String> {
    let cgroup = File::open(cgroup).expect("the cgroup exists");
    let ids = HOOKS.into_iter().flat_map(|(_, hook)| {
        let mut ids = [0_u32; 64];
        // SAFETY: all zeros is a valid `bpf_attr`, and the kernel writes at most `prog_cnt` ids.
        unsafe {
            let mut attr: bpf_attr = std::mem::zeroed();
            attr.query.__bindgen_anon_1.target_fd = cgroup.as_raw_fd() as u32;
            attr.query.attach_type = hook as u32;
            attr.query.query_flags = BPF_F_QUERY_EFFECTIVE;
            attr.query.prog_ids = ids.as_mut_ptr() as u64;
            attr.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
            bpf(bpf_cmd::BPF_PROG_QUERY, &mut attr).expect("the cgroup can be queried");
        }
        ids
    });
    let ids: Vec<u32> = ids.collect();
    let loaded: Vec<_> = loaded_programs().flatten().collect();
    let programs = ids.iter().flat_map(|id| loaded.iter().find(|program| program.id() == *id));
    programs.map(|program| String::from_utf8_lossy(program.name()).into()).collect()
}

/// # Safety
///
/// Each pointer in `attr` must be valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<()> {
    // SAFETY: the caller answers for the pointers.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attr, size_of_val(attr)) };
    Ok(Errno::result(result).map(drop)?)
}
