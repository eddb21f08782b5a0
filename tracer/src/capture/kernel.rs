//! What differs between kernels, read from the running kernel's BTF.

use std::{collections::BTreeMap, fs, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow};
use nix::time::{ClockId, clock_getres};
use tracer_core::datapath::Switch;
use tracer_ebpf::settings::Offsets;

use super::btf::Btf;
use crate::host::netns::{self, Identity};

pub const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// Empty on a kernel that gives no reasons.
pub type DropReasons = BTreeMap<u32, String>;

pub struct Kernel {
    pub offsets: Offsets,
    pub drop_reasons: DropReasons,
    pub identity: Identity,
}

impl Kernel {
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
        Ok(Self { offsets, drop_reasons: reasons, identity })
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

/// The power of two of the kernel's ticks that is nearest to a quarter of a second.
pub fn epoch_bits() -> Result<u32> {
    let tick = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
    Ok(Duration::from_millis(250).div_duration_f64(tick).log2().round() as u32)
}
