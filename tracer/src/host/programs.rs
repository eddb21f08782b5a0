//! The other BPF programs at a hook.

use std::{fs::File, os::fd::AsFd, path::Path};

use anyhow::{Context, Result};
use aya::programs::{ProgramInfo, SchedClassifier, loaded_programs};
use itertools::Itertools;
use nix::net::if_::if_indextoname;
use tracer_core::model::{net::IfIndex, query::ProgramHook};

use super::{
    bpf::{self, AttachType as Attach, Target},
    links,
    traffic_control::{self, Side},
};

/// The start of the name of each of viptrace's programs.
pub const OURS: &str = "viptrace_";
const MOST_CGROUPS: usize = 4096;

pub fn at(hook: ProgramHook, cgroup: Option<&Path>) -> Result<Vec<String>> {
    let on_cgroups = |types: &[Attach]| on_cgroups(cgroup.context("there is no cgroup v2")?, types);
    let names = match hook {
        ProgramHook::Xdp(link) => by_id(&Vec::from_iter(links::xdp_program(link)?)),
        ProgramHook::TcIngress(link) => on_tc(link, Side::Ingress)?,
        ProgramHook::TcEgress(link) => on_tc(link, Side::Egress)?,
        ProgramHook::CgroupIngress => on_cgroups(&[Attach::BPF_CGROUP_INET_INGRESS])?,
        ProgramHook::CgroupEgress => on_cgroups(&[Attach::BPF_CGROUP_INET_EGRESS])?,
        ProgramHook::CgroupConnect => {
            on_cgroups(&[Attach::BPF_CGROUP_INET4_CONNECT, Attach::BPF_CGROUP_INET6_CONNECT])?
        }
    };
    Ok(names.into_iter().filter(|name| !name.starts_with(OURS)).unique().collect())
}

/// The programs that run at `connect()` for a cgroup, without those of the cgroups below it.
pub fn at_connect(cgroup: &Path) -> Result<Vec<String>> {
    let cgroup = File::open(cgroup)?;
    let hooks = [Attach::BPF_CGROUP_INET4_CONNECT, Attach::BPF_CGROUP_INET6_CONNECT];
    let ids: Vec<Vec<u32>> =
        hooks.iter().map(|hook| bpf::effective(cgroup.as_fd(), *hook)).try_collect()?;
    Ok(by_id(&ids.concat()))
}

fn name(program: &ProgramInfo) -> String {
    match program.name() {
        [] => format!("program {}", program.id()),
        name => String::from_utf8_lossy(name).into(),
    }
}

/// The names of the programs that have these ids.
pub fn by_id(ids: &[u32]) -> Vec<String> {
    let programs = loaded_programs().take_while(|_| !ids.is_empty()).flatten();
    programs.filter(|program| ids.contains(&program.id())).map(|program| name(&program)).collect()
}

/// In the order that they run. Empty on a kernel without tcx.
pub fn on_tcx(interface: &str, side: Side) -> Vec<String> {
    let programs = SchedClassifier::query_tcx(interface, side.into()).map(|(_, programs)| programs);
    programs.unwrap_or_default().iter().map(name).collect()
}

fn on_tc(link: IfIndex, side: Side) -> Result<Vec<String>> {
    let tcx = on_tcx(&if_indextoname(link.0)?.to_string_lossy(), side);
    Ok(tcx
        .into_iter()
        .chain(traffic_control::filters(link, side)?.into_iter().map(|filter| filter.name))
        .collect())
}

/// The programs that apply to `top`, and those of the cgroups below it.
fn on_cgroups(top: &Path, types: &[Attach]) -> Result<Vec<String>> {
    let folders =
        walkdir::WalkDir::new(top).into_iter().flatten().filter(|entry| entry.file_type().is_dir());
    let mut ids = Vec::new();
    for cgroup in folders.take(MOST_CGROUPS).filter_map(|entry| File::open(entry.path()).ok()) {
        for attach in types {
            ids.extend(bpf::effective(cgroup.as_fd(), *attach)?);
        }
    }
    Ok(by_id(&ids.into_iter().unique().collect_vec()))
}

/// The id of the program that runs first. It costs far less than [`on_tcx`].
pub fn first_on_tcx(link: IfIndex, side: Side) -> Option<u32> {
    let attach =
        if side == Side::Ingress { Attach::BPF_TCX_INGRESS } else { Attach::BPF_TCX_EGRESS };
    bpf::attached(Target::Interface(link), attach).ok()?.ids.first().copied()
}
