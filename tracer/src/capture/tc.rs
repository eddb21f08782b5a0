//! The tc hooks: first on every interface that is up, by tcx or else by clsact.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use aya::{
    Ebpf,
    programs::{
        LinkOrder, ProgramError, SchedClassifier,
        tc::{SchedClassifierLink, TcAttachOptions},
    },
};
use tracer_core::model::{
    host::{Host, Link, Role},
    net::IfIndex,
    observation::{Hooked, Observation},
};

use super::{brief, clsact::Clsact, program};
use crate::host::{self, notifications::Notifications, programs, traffic_control::Side};

/// The time to wait before attaching by clsact to a pod's new veth. The bandwidth plugin fails if
/// it finds a clsact qdisc there.
const CNI_SETTLES: Duration = Duration::from_secs(3);
const RECHECK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum TcMode {
    /// tcx where the kernel has it
    Auto,
    Clsact,
}

struct Hooks {
    links: BTreeMap<Side, SchedClassifierLink>,
    /// Under clsact: nothing ran before them when last checked, and no filter has changed since.
    are_first: bool,
}

pub struct TcHooks {
    mode: TcMode,
    hooked: BTreeMap<IfIndex, Hooks>,
    first_seen: BTreeMap<IfIndex, Instant>,
    last_error: Option<String>,
    checked: Instant,
    /// A pod's interface is still waiting for its CNI.
    is_waiting: bool,
    /// The ids of our programs that are loaded.
    ours: BTreeSet<u32>,
    /// Why each of the others could not be.
    refused: BTreeMap<&'static str, String>,
    filter_changes: Notifications,
    /// Last, so that this run counts as alive until its filters are gone.
    clsact: Clsact,
}

impl TcHooks {
    pub fn new(mode: TcMode) -> Result<Self> {
        Ok(Self {
            mode,
            hooked: BTreeMap::new(),
            first_seen: BTreeMap::new(),
            last_error: None,
            checked: Instant::now(),
            is_waiting: false,
            ours: BTreeSet::new(),
            refused: BTreeMap::new(),
            filter_changes: Notifications::of(&[nix::libc::RTNLGRP_TC])?,
            clsact: Clsact::new()?,
        })
    }

    pub fn summary(&self) -> Result<String> {
        let mode = if self.mode == TcMode::Auto { "tcx" } else { "clsact" };
        match self.hooked.values().filter(|hooks| !hooks.links.is_empty()).count() {
            0 => {
                Err(anyhow!(self.last_error.clone().unwrap_or_else(|| "no interface is up".into())))
            }
            count => Ok(format!("{mode} on {count} interfaces")),
        }
    }

    pub fn is_due(&self) -> bool {
        self.is_waiting || self.checked.elapsed() >= RECHECK
    }

    pub fn follow(&mut self, ebpf: &mut Ebpf, host: &Host, at_start: bool) -> Vec<Observation> {
        self.hooked.retain(|index, _| host.links.contains_key(index));
        self.first_seen.retain(|index, _| host.links.contains_key(index));
        if self.filter_changes.take() {
            self.hooked.values_mut().for_each(|hooks| hooks.are_first = false);
        }
        let (now, mut observations) = (Instant::now(), Vec::new());
        let rechecks = now - self.checked >= RECHECK;
        (self.checked, self.is_waiting) = (if rechecks { now } else { self.checked }, false);
        for link in host.links.values() {
            if at_start {
                self.clsact.clear_dead(link);
            }
            let age = now - *self.first_seen.entry(link.index).or_insert(now);
            let settling = self.mode == TcMode::Clsact
                && link.role == Role::Pod
                && !at_start
                && age < CNI_SETTLES;
            self.is_waiting |= settling;
            let is_fresh = |hooks: &Hooks| hooks.are_first || !rechecks;
            if !link.up || settling || self.hooked.get(&link.index).is_some_and(is_fresh) {
                continue;
            }
            let mut links =
                self.hooked.remove(&link.index).map(|hooks| hooks.links).unwrap_or_default();
            let (was_hooked, mut trusted) = (links.len() == 2, true);
            let doubts = observations.len();
            for side in [Side::Ingress, Side::Egress] {
                match self.keep_first(ebpf, link, side, &mut links) {
                    Ok(None) => {}
                    Ok(Some(doubt)) => {
                        trusted &= side == Side::Egress;
                        observations.push(Observation::Blind(doubt));
                    }
                    // An interface that went while it was being attached to is no blind spot.
                    Err(_) if host::received_packets(link.index).is_err() => {}
                    Err(error) => {
                        let error = self.last_error.insert(brief(&error));
                        observations.push(Observation::Blind(format!(
                            "tc {side} on {}: {error}",
                            link.name
                        )));
                    }
                }
            }
            let are_first = self.mode == TcMode::Clsact && observations.len() == doubts;
            if !was_hooked && trusted && links.len() == 2 {
                let missed =
                    if at_start { 0 } else { host::received_packets(link.index).unwrap_or(0) };
                observations.push(Observation::Hooked(Hooked {
                    time: host::now(),
                    link: link.index,
                    missed,
                }));
            }
            self.hooked.insert(link.index, Hooks { links, are_first });
        }
        observations
    }

    /// Attaches, or attaches again if another program has got in front. Says if the hook may be blind.
    fn keep_first(
        &mut self,
        ebpf: &mut Ebpf,
        link: &Link,
        side: Side,
        links: &mut BTreeMap<Side, SchedClassifierLink>,
    ) -> Result<Option<String>> {
        let name = match (side, link.mac) {
            (Side::Ingress, Some(_)) => "viptrace_in",
            (Side::Egress, Some(_)) => "viptrace_out",
            (Side::Ingress, None) => "viptrace_ip_in",
            (Side::Egress, None) => "viptrace_ip_out",
        };
        let program: &mut SchedClassifier = program(ebpf, name)?;
        if program.fd().is_err() {
            // The verifier would take as long to refuse it again for each interface.
            if let Some(error) = self.refused.get(name) {
                bail!("{error}");
            }
            let loaded = program.load().map_err(anyhow::Error::from);
            loaded.inspect_err(|error| drop(self.refused.insert(name, brief(error))))?;
            self.ours.insert(program.info()?.id());
        }
        if self.mode == TcMode::Auto {
            let first = programs::first_on_tcx(link.index, side);
            if links.contains_key(&side) && first.is_some_and(|id| self.ours.contains(&id)) {
                return Ok(None);
            }
            // Other runs of viptrace pass every packet on, so their place does not matter.
            let running = programs::on_tcx(&link.name, side);
            let mut from_first_other =
                running.iter().skip_while(|name| name.starts_with(programs::OURS));
            if links.contains_key(&side)
                && !from_first_other.any(|name| name.starts_with(programs::OURS))
            {
                return Ok(None);
            }
            // One program cannot be on a hook twice.
            links.remove(&side);
            match program.attach_with_options(
                &link.name,
                side.into(),
                TcAttachOptions::TcxOrder(LinkOrder::first()),
            ) {
                Ok(id) => {
                    links.insert(side, program.take_link(id)?);
                    return Ok(None);
                }
                Err(ProgramError::SyscallError(error))
                    if error.io_error.kind() == std::io::ErrorKind::InvalidInput =>
                {
                    self.mode = TcMode::Clsact;
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.clsact.keep_first(program, link, side, links)
    }
}
