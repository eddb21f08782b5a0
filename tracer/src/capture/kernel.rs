//! What differs between kernels. It is read from BTF or tried out, never taken from a version number.

use std::{collections::BTreeMap, fs, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use aya::{
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported},
};
use nix::time::{ClockId, clock_getres};
use tracer_core::datapath::Switch;
use tracer_ebpf::settings::Offsets;

use super::{btf::Btf, names};
use crate::host::{
    cgroups,
    netns::{self, Identity},
};

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// Empty on a kernel that gives no reasons.
pub type DropReasons = BTreeMap<u32, String>;

/// Why TCP sends a reset, by number. Empty before Linux 6.10.
pub type ResetReasons = BTreeMap<u32, String>;

pub struct Kernel {
    pub offsets: Offsets,
    pub drop_reasons: DropReasons,
    pub reset_reasons: ResetReasons,
    pub identity: Identity,
    /// Whether a socket has one field for both versions of cgroups, as before Linux 5.15.
    shares_cgroup_field: bool,
}

/// The reason of a drop that has none.
pub const UNSPECIFIED: &str = "NOT_SPECIFIED";

/// For how many of its drops a kernel gives a reason.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
pub enum Reasons {
    #[strum(to_string = "without reasons")]
    None,
    /// The first dozen, as in Linux 5.17 and later releases of 5.15. tc, XDP and queues have none.
    #[strum(to_string = "with only some reasons")]
    Few,
    #[strum(to_string = "with reasons")]
    Most,
}

impl Reasons {
    pub fn of(reasons: &DropReasons) -> Self {
        match reasons.values().any(|name| name == "TC_INGRESS") {
            true => Self::Most,
            false if reasons.is_empty() => Self::None,
            false => Self::Few,
        }
    }
}

/// What the running kernel has and allows.
pub struct Features {
    pub reasons: Reasons,
    /// Whether BPF programs may read its memory.
    pub can_be_read: bool,
    pub has_reset_reasons: bool,
    shows_addresses: bool,
    /// Whether it takes every socket to be in cgroup v2's root.
    has_sockets_in_root: bool,
}

impl Features {
    pub fn of(kernel: &Kernel) -> Self {
        let read = BpfHelper::BPF_FUNC_probe_read_kernel;
        Self {
            reasons: Reasons::of(&kernel.drop_reasons),
            can_be_read: is_helper_supported(ProgramType::RawTracePoint, read).unwrap_or(true),
            has_reset_reasons: !kernel.reset_reasons.is_empty(),
            shows_addresses: names::kernel_shows_addresses(),
            has_sockets_in_root: kernel.shares_cgroup_field && cgroups::has_v1_network_cgroups(),
        }
    }

    /// What the drop hook cannot see here, as sentences.
    pub fn limits_of_drops(&self) -> impl Iterator<Item = String> + use<> {
        const VAGUER: &str = "a cause goes by the dropping function, and may be vaguer";
        let (reasons, cost) = match self.reasons {
            Reasons::None => (
                Some(format!("why the kernel drops a packet, since it gives no reasons: {VAGUER}")),
                "every drop, even a firewall's, is an uncertain kernel_drop, and some NICs' sent packets look dropped",
            ),
            Reasons::Few => (
                Some(format!(
                    "why the kernel drops some packets, since it gives only a few reasons: {VAGUER}"
                )),
                "a drop that has no reason is an uncertain kernel_drop, and some NICs' sent packets look dropped",
            ),
            Reasons::Most => (
                None,
                "a firewall's hook is unknown, a drop that has no reason is an uncertain kernel_drop, and a packet that a NIC's driver or queue drops without a reason counts as sent",
            ),
        };
        let functions = (!self.shows_addresses).then(|| {
            format!("the function that drops a packet, since kernel.kptr_restrict is 2 or CAP_SYSLOG is missing: {cost}")
        });
        reasons.into_iter().chain(functions)
    }

    /// What the cgroup hooks cannot see here, as a sentence.
    pub fn limit_of_cgroups(&self) -> Option<String> {
        self.has_sockets_in_root.then(|| {
            "processes, and a VIP that is rewritten at connect(): once cgroup v1's net_prio or net_cls is in use, this kernel runs no cgroup's hooks but the root's".into()
        })
    }
}

impl Kernel {
    /// The number of [`UNSPECIFIED`]. Without reasons, the programs take every drop to have zero.
    pub fn unspecified_reason(&self) -> u32 {
        self.drop_reasons
            .iter()
            .find(|(_, name)| *name == UNSPECIFIED)
            .map_or(0, |(value, _)| *value)
    }

    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path).map_err(|error| {
            let advice =
                "Use a kernel built with CONFIG_DEBUG_INFO_BTF, mount /sys, or pass --btf FILE";
            anyhow!("no usable BTF at {}: {error:#}. {advice}", path.display())
        })
    }

    fn parse(path: &Path) -> Result<Self> {
        let bytes = fs::read(path)?;
        let btf = Btf::parse(&bytes)?;
        let has_cookies = btf.offset_of("net", "net_cookie").is_some() && netns::has_cookies();
        let identity = if has_cookies { Identity::Cookie } else { Identity::Inode };
        let offsets = Offsets::resolve(|name, member| {
            let member = if member == "net_cookie" && !has_cookies { "ns.inum" } else { member };
            btf.offset_of(name, member).with_context(|| {
                format!("it has no {name}.{member}, so the kernel is too old or lacks IPv6")
            })
        })?;
        let mut reasons = drop_reasons(&btf);
        if reasons.keys().all(|value| *value > u16::MAX.into()) {
            reasons.clear();
        }
        if !reasons.is_empty() {
            // A software switch's module has reasons of its own.
            let modules =
                Switch::all().flat_map(|switch| fs::read(path.with_file_name(switch.module)));
            for module in modules {
                reasons.extend(btf.module(&module).iter().flat_map(drop_reasons));
            }
        }
        let shares_cgroup_field = btf.offset_of("sock_cgroup_data", "is_data").is_some();
        let reset_reasons = (btf.enum_values().filter(|(of, ..)| *of == "sk_rst_reason"))
            .map(|(_, name, value)| (value, name.replace("SK_RST_REASON_", "")))
            .filter(|(_, name)| name != UNSPECIFIED)
            .collect();
        Ok(Self { offsets, drop_reasons: reasons, reset_reasons, identity, shares_cgroup_field })
    }
}

fn drop_reasons(btf: &Btf<'_>) -> DropReasons {
    // A subsystem's reasons are an enum of their own, with the subsystem in the high bits.
    let is_reason = |(of, _, value): &(&str, &str, u32)| {
        *of == "skb_drop_reason" || (of.ends_with("_drop_reason") && *value > u16::MAX.into())
    };
    let reasons = btf.enum_values().filter(is_reason);
    reasons.map(|(_, name, value)| (value, name.replace("SKB_DROP_REASON_", ""))).collect()
}

/// The length of one of the kernel's ticks.
pub fn tick() -> Result<Duration> {
    Ok(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?.into())
}

/// The power of two of the kernel's ticks that is nearest to a quarter of a second.
pub fn epoch_bits(tick: Duration) -> u32 {
    Duration::from_millis(250).div_duration_f64(tick).log2().round() as u32
}
