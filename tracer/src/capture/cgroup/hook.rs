//! The five hooks that viptrace uses on a cgroup, and their programs.

use std::collections::BTreeMap;

use anyhow::Result;
use aya::{
    Ebpf,
    programs::{CgroupSockAddr, ProgramFd, SockOps},
};
use strum::VariantArray;

use crate::{capture::program, host::bpf::AttachType};

/// A hook of a cgroup. They are attached in this order, and detached in the opposite one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum CgroupHook {
    SockOps,
    Connect4,
    Connect6,
    Sendmsg4,
    Sendmsg6,
}

impl CgroupHook {
    pub fn attach_type(self) -> AttachType {
        match self {
            Self::SockOps => AttachType::BPF_CGROUP_SOCK_OPS,
            Self::Connect4 => AttachType::BPF_CGROUP_INET4_CONNECT,
            Self::Connect6 => AttachType::BPF_CGROUP_INET6_CONNECT,
            Self::Sendmsg4 => AttachType::BPF_CGROUP_UDP4_SENDMSG,
            Self::Sendmsg6 => AttachType::BPF_CGROUP_UDP6_SENDMSG,
        }
    }

    /// Whether it is of use only together with sock_ops. A `connect()` whose socket's next step
    /// could not be seen would look like a refused one.
    pub fn needs_sock_ops(self) -> bool {
        matches!(self, Self::Connect4 | Self::Connect6)
    }
}

/// Which set of programs a cgroup gets.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    /// The highest cgroup that has any.
    Top,
    /// A child of that one. Its programs run first, and so before a socket load balancer's on the top.
    Sub,
}

pub type Programs = BTreeMap<CgroupHook, ProgramFd>;

pub fn load(ebpf: &mut Ebpf, level: Level) -> Result<Programs> {
    let mut programs = Programs::new();
    for hook in CgroupHook::VARIANTS {
        let call = match (hook, level) {
            (CgroupHook::SockOps, Level::Sub) => continue,
            (CgroupHook::SockOps, Level::Top) => {
                let sockets: &mut SockOps = program(ebpf, "viptrace_sock")?;
                sockets.load()?;
                programs.insert(*hook, sockets.fd()?.try_clone()?);
                continue;
            }
            (CgroupHook::Connect4, _) => "c4",
            (CgroupHook::Connect6, _) => "c6",
            (CgroupHook::Sendmsg4, _) => "s4",
            (CgroupHook::Sendmsg6, _) => "s6",
        };
        let calls: &mut CgroupSockAddr = program(ebpf, &format!("viptrace_{level}_{call}"))?;
        calls.load()?;
        programs.insert(*hook, calls.fd()?.try_clone()?);
    }
    Ok(programs)
}
