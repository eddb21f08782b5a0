//! Software switches, which forward packets past netfilter and are seen only at their ports.

use std::sync::LazyLock;

use itertools::Itertools;

use super::{ALL, starts_with_any};
use crate::model::{
    host::Link,
    packet::{Drop, Sighting},
};

/// How to recognise a software switch and its drops.
#[derive(Debug)]
pub struct Switch {
    pub name: &'static str,
    /// The kernel module whose BTF names its drop reasons.
    pub module: &'static str,
    /// The driver of its own interfaces.
    pub(super) link_kind: &'static str,
    /// The beginning of its drop reasons.
    pub(super) drop_reasons: &'static str,
    /// The beginnings of its functions' names, for a kernel that cannot name those reasons.
    pub(super) functions: &'static [&'static str],
    /// Makes the command that shows what it does with a packet that came in by this port.
    pub trace: fn(port: &str, packet: &Sighting) -> String,
}

impl Switch {
    /// Each switch that some datapath uses, once.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        static SWITCHES: LazyLock<Vec<&Switch>> = LazyLock::new(|| {
            let used = ALL.iter().filter_map(|datapath| datapath.switch);
            used.unique_by(|switch| switch.name).collect()
        });
        SWITCHES.iter().copied()
    }

    /// The switch of which `link` is an internal interface, such as a bridge's own.
    pub fn owning(link: &Link) -> Option<&'static Self> {
        let kind = link.kind.as_deref()?;
        Self::all().find(|switch| switch.link_kind == kind)
    }

    /// The switch that made this drop, if one did.
    pub fn of_drop(drop: &Drop) -> Option<&'static Self> {
        let [reason, function] = [&drop.reason, &drop.function].map(|n| n.as_deref().unwrap_or(""));
        Self::all().find(|switch| {
            reason.starts_with(switch.drop_reasons) || starts_with_any(function, switch.functions)
        })
    }
}
