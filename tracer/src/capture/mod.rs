//! Loads and attaches the kernel programs. [`Events`] turns their records into observations.

mod btf;
mod cgroup;
mod clsact;
mod counters;
mod decode;
mod events;
mod filter;
mod held;
mod held_flow;
mod kernel;
mod measures;
mod names;
mod privileges;
mod probes;
mod sent;
mod tc;

use std::{
    borrow::Cow,
    os::fd::AsFd,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::{
    Ebpf, EbpfLoader, VerifierLogLevel,
    maps::{Array, Map},
    programs::{Program, RawTracePoint, Xdp},
};
pub use cgroup::Watched;
pub use events::Events;
pub use held::HOLD;
pub use kernel::KERNEL_BTF;
pub use privileges::check_privileges;
pub use probes::Probes;
pub use tc::TcMode;
use tracer_core::model::{
    filter::Filter,
    host::Host,
    mode::Mode,
    net::{IfIndex, NetnsId, Protocol},
    observation::{Hook, Observation},
};
use tracer_ebpf::{
    parse::TunnelPorts,
    settings::{MARKED_REASONS, Settings},
};
use zerocopy::IntoBytes;

use self::{
    cgroup::CgroupHooks,
    filter::FilterMaps,
    held::Sweeper,
    held_flow::HeldReader,
    kernel::{Features, Kernel},
    measures::Period,
    names::Names,
    tc::TcHooks,
};
use crate::host::{
    self,
    bpf::{self, AttachType, Target},
    netns::Identity,
};

const NO_MAPS: &str =
    "cannot create the BPF maps; viptrace needs Linux 5.9 or later, and a privileged pod";
const LOCKED_DOWN: &str = "BPF programs may not read the kernel, as under lockdown=confidentiality";
/// How often a blind spot that may end is said again, so that a monitor keeps it while it lasts.
const REPEAT_BLIND_SPOTS: Duration = Duration::from_secs(1);

pub struct Config {
    pub btf: PathBuf,
    /// An eBPF object to load in place of the built-in one.
    pub object: Option<PathBuf>,
    pub cgroup: Option<Watched>,
    pub xdp: Vec<String>,
    pub tc_mode: TcMode,
    /// Hooks that are not to be attached.
    pub disabled: Vec<Hook>,
    pub proto: Option<Protocol>,
    /// Keep packets' headers, and this many bytes of payload.
    pub snaplen: Option<u16>,
    pub mode: Mode,
}

impl Config {
    /// Whether the kernel may hold flows back and count them. It keeps no payload, and no hop at XDP.
    fn holds_flows(&self) -> bool {
        self.mode.is_monitor() && self.xdp.is_empty() && self.snaplen.unwrap_or(0) == 0
    }
}

/// Every hook detaches when this is dropped.
pub struct Capture {
    ebpf: Ebpf,
    features: Features,
    pub filter: FilterMaps,
    pub probes: Probes,
    tc: Option<TcHooks>,
    cgroup: Option<CgroupHooks>,
    /// The cgroup hooks' blind spots as they were last said, and when.
    cgroup_blind_spots: (Vec<String>, Instant),
    xdp: Vec<bpf::Link>,
    /// How the programs tell namespaces apart.
    pub identity: Identity,
    /// Each hook that was tried, and what came of it.
    pub hooks: Vec<(Hook, Result<String>)>,
}

impl Capture {
    /// Loads the maps. Nothing is attached yet.
    pub fn load(config: &Config, filter: &Filter) -> Result<(Self, Events)> {
        let is_monitor = config.mode.is_monitor();
        let kernel = Kernel::read(&config.btf)?;
        let features = Features::of(&kernel);
        let mut tunnel_ports = TunnelPorts::USUAL;
        let unusual =
            host::vxlan_ports()?.into_iter().find(|port| !tunnel_ports.vxlan.contains(port));
        tunnel_ports.vxlan[2] = unusual.unwrap_or(tunnel_ports.vxlan[2]);
        let logs = tracing::enabled!(tracing::Level::DEBUG);
        let tick = kernel::tick()?;
        let settings = Settings {
            offsets: kernel.offsets,
            tunnel_ports,
            capture: config.snaplen.is_some().into(),
            snaplen: config.snaplen.unwrap_or(0).into(),
            protocol: config.proto.map_or(0, Protocol::number).into(),
            drop_reasons: (!kernel.drop_reasons.is_empty()).into(),
            netns_cookies: (kernel.identity == Identity::Cookie).into(),
            epoch_bits: kernel::epoch_bits(tick),
            tick_micros: tick.as_micros() as u32,
            flood_burst: if is_monitor { 256 } else { 16_384 },
            every_fin: (!is_monitor).into(),
            samples: is_monitor.into(),
            holds: config.holds_flows().into(),
            by_source: filter.names_a_client().into(),
            logs: logs.into(),
            reads_kernel: features.can_be_read.into(),
            unspecified_reason: kernel.unspecified_reason(),
        };
        let log_level = if logs { log::Level::Debug as u8 } else { 0 };
        let object = match &config.object {
            Some(path) => Cow::Owned(
                std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?,
            ),
            None => Cow::Borrowed(aya::include_bytes_aligned!("../../bpf/viptrace.o")),
        };
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            // A log of each instruction that is verified would take minutes.
            .verifier_log_level(VerifierLogLevel::STATS)
            .map_max_entries("EVENTS", if is_monitor { 4 << 20 } else { 16 << 20 })
            .override_global("SETTINGS", settings.as_bytes(), true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .load(&object)
            .context(NO_MAPS)?;
        let harmless = ebpf.map_mut("HARMLESS").context("the BPF object has no map HARMLESS")?;
        let mut harmless: Array<_, u8> = harmless.try_into()?;
        for (number, name) in kernel.drop_reasons.range(..MARKED_REASONS) {
            harmless.set(*number, u8::from(tracer_core::is_always_harmless(name)), 0)?;
        }
        let names = Names::new(kernel.drop_reasons, &config.btf);
        let period = Period::new(config.mode, kernel.reset_reasons, host::now());
        let held = HeldReader { ports: tunnel_ports, captures: config.snaplen.is_some() };
        let events = Events::take(&mut ebpf, names, period, held, logs)?;
        let capture = Self {
            features,
            filter: FilterMaps::take(&mut ebpf)?,
            probes: Probes::take(&mut ebpf)?,
            identity: kernel.identity,
            tc: None,
            cgroup: None,
            cgroup_blind_spots: (Vec::new(), Instant::now()),
            xdp: Vec::new(),
            hooks: Vec::new(),
            ebpf,
        };
        Ok((capture, events))
    }

    /// A hook that fails lowers what can be said. Only `--xdp`, which was asked for, must work.
    pub fn attach(&mut self, config: &Config, host: &Host) -> Result<Vec<Observation>> {
        for interface in &config.xdp {
            self.attach_xdp(interface).with_context(|| {
                format!("cannot attach XDP to {interface}; if another XDP program is there, leave out --xdp")
            })?;
        }
        let wanted = |hook| match config.disabled.contains(&hook) {
            true => Err(anyhow!("--disable-hook turns it off")),
            false => Ok(()),
        };
        let can_read = self.features.can_be_read;
        let reading = |hook| {
            ensure!(can_read, LOCKED_DOWN);
            wanted(hook)
        };
        let drops = reading(Hook::Drop)
            .and_then(|()| self.attach_tracepoint("viptrace_drop", "kfree_skb"))
            .map(|name| format!("{name}, {}", self.features.reasons));
        let retransmits = reading(Hook::Retransmit)
            .and_then(|()| self.attach_tracepoint("viptrace_retx", "tcp_retransmit_skb"));
        if let Err(error) = self.attach_tracepoint("viptrace_xdp_err", "xdp_exception") {
            tracing::info!("XDP programs' failures are not counted: {error:#}");
        }
        let mut observations = Vec::new();
        let tc = wanted(Hook::Tc).and_then(|()| {
            let tc = self.tc.insert(TcHooks::new(config.tc_mode)?);
            observations = tc.follow(&mut self.ebpf, host, true);
            tc.summary()
        });
        let cgroup =
            reading(Hook::Cgroup).and_then(|()| self.attach_cgroup(config.cgroup.as_ref()));
        let of_drops = drops.iter().flat_map(|_| self.features.limits_of_drops());
        let of_cgroups = cgroup.iter().flat_map(|_| self.features.limit_of_cgroups());
        observations.extend(of_drops.chain(of_cgroups).map(Observation::Blind));
        observations.extend(self.cgroup_blind_spots());
        self.hooks = vec![(Hook::Cgroup, cgroup), (Hook::Tc, tc)];
        self.hooks.extend((!config.xdp.is_empty()).then(|| (Hook::Xdp, Ok(config.xdp.join(", ")))));
        self.hooks.extend([(Hook::Drop, drops), (Hook::Retransmit, retransmits)]);
        for (name, program) in self.ebpf.programs() {
            if let Some(count) =
                program.info().ok().and_then(|info| info.verified_instruction_count())
            {
                tracing::info!("the verifier went through {count} instructions of {name}");
            }
        }
        for (hook, result) in &self.hooks {
            let missing = result.as_ref().err().map(|error| {
                format!("{}: the {hook} hook is off ({})", purpose(*hook), brief(error))
            });
            observations.extend(missing.map(Observation::Blind));
        }
        Ok(observations)
    }

    /// Has the tc hooks measure connections from now on, and attaches the hooks that add to that.
    pub fn begin_measuring(&mut self, node: NetnsId) -> Result<Option<Observation>> {
        let gate = self.ebpf.map_mut("MEASURING").context("the BPF object has no map MEASURING")?;
        Array::<_, u64>::try_from(gate)?.set(0, node.0, 0)?;
        let can_read = self.features.can_be_read;
        if can_read
            && self.features.has_reset_reasons
            && let Err(error) = self.attach_tracepoint("viptrace_reset", "tcp_send_reset")
        {
            tracing::info!("resets have no reasons: {error:#}");
        }
        let queues = match can_read {
            true => self.attach_tracepoint("viptrace_queue", "qdisc_dequeue"),
            false => Err(anyhow!(LOCKED_DOWN)),
        };
        let why = queues.err().map(|error| brief(&error));
        Ok(why
            .map(|why| Observation::Blind(format!("the time that packets wait in queues ({why})"))))
    }

    /// Lets the kernel count a busy node's successes, if the run allows that. Without it, they are
    /// all followed in full.
    pub fn begin_counting(&mut self, config: &Config) -> Option<Sweeper> {
        let started = config.holds_flows().then(|| Sweeper::start(&mut self.ebpf))?;
        let warn = |error: &_| tracing::warn!("the kernel cannot count flows: {}", brief(error));
        started.inspect_err(warn).ok()
    }

    fn attach_cgroup(&mut self, watched: Option<&Watched>) -> Result<String> {
        let watched = watched.context("cgroup v2 is not mounted; mount it, or pass --cgroup")?;
        Ok(self.cgroup.insert(CgroupHooks::attach(&mut self.ebpf, watched)?).summary.clone())
    }

    /// Gives the cgroup hooks' blind spots, if they have changed or it is time to repeat them.
    fn cgroup_blind_spots(&mut self) -> Vec<Observation> {
        let current = self.cgroup.as_ref().map(CgroupHooks::blind_spots).unwrap_or_default();
        let (said, when) = &self.cgroup_blind_spots;
        if current == *said && when.elapsed() < REPEAT_BLIND_SPOTS {
            return Vec::new();
        }
        self.cgroup_blind_spots = (current.clone(), Instant::now());
        current.into_iter().map(Observation::Blind).collect()
    }

    fn attach_tracepoint(&mut self, name: &str, tracepoint: &str) -> Result<String> {
        let program: &mut RawTracePoint = program(&mut self.ebpf, name)?;
        program.load()?;
        program.attach(tracepoint)?;
        Ok(tracepoint.into())
    }

    fn attach_xdp(&mut self, interface: &str) -> Result<()> {
        let program: &mut Xdp = program(&mut self.ebpf, "viptrace_xdp")?;
        if program.fd().is_err() {
            program.load()?;
        }
        let target = Target::Interface(IfIndex(nix::net::if_::if_nametoindex(interface)?));
        self.xdp.push(bpf::link(program.fd()?.as_fd(), target, AttachType::BPF_XDP)?);
        Ok(())
    }

    /// Attaches to the interfaces that have appeared, and lets go of those that went.
    pub fn follow_links(&mut self, host: &Host) -> Vec<Observation> {
        self.tc.as_mut().map(|tc| tc.follow(&mut self.ebpf, host, false)).unwrap_or_default()
    }

    /// Keeps the tc hooks first, and says what the cgroup hooks do not see.
    pub fn upkeep(&mut self, host: &Host) -> Vec<Observation> {
        let mut observations = self.cgroup_blind_spots();
        if self.tc.as_ref().is_some_and(TcHooks::is_due) {
            observations.extend(self.follow_links(host));
        }
        observations
    }
}

/// What is not seen without a hook.
fn purpose(hook: Hook) -> &'static str {
    match hook {
        Hook::Cgroup => "processes, and a VIP that is rewritten at connect()",
        Hook::Tc => "packets' hops",
        Hook::Xdp => "arrivals before tc",
        Hook::Drop => "drops",
        Hook::Retransmit => "stalls in open connections",
    }
}

/// An error without the verifier's log, which `-v` shows.
pub fn brief(error: &anyhow::Error) -> String {
    tracing::info!("{error:#}");
    let text = format!("{error:#}");
    text.split(". Verifier output")
        .next()
        .and_then(|text| text.lines().next())
        .unwrap_or_default()
        .into()
}

fn program<'a, T>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut T>
where
    &'a mut T: TryFrom<&'a mut Program, Error = aya::programs::ProgramError>,
{
    Ok(ebpf
        .program_mut(name)
        .with_context(|| format!("the BPF object has no program {name}"))?
        .try_into()?)
}

fn take_map<T: TryFrom<Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<T> {
    Ok(ebpf
        .take_map(name)
        .with_context(|| format!("the BPF object has no map {name}"))?
        .try_into()?)
}
