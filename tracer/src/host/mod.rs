//! Reads the node's state over netlink and from its files. It changes nothing.

mod answers;
pub mod bpf;
pub mod cgroups;
mod changes;
pub mod cilium;
pub mod cni;
pub mod conntrack;
pub mod descriptors;
pub mod firewall;
mod links;
pub mod lookup;
pub mod memory;
pub mod netlink;
pub mod netns;
pub mod notifications;
mod peers;
mod ports;
pub mod programs;
pub mod resolver;
mod roles;
mod routes;
mod sockets;
pub mod tools;
pub mod traffic_control;
mod watch;

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub use answers::{Answerer, Queries};
pub use changes::{News, NodeChanges};
pub use links::{received_packets, vxlan_ports};
use nix::time::ClockId;
use tracer_core::model::net::Time;
pub use watch::Watcher;

/// The clock that the kernel programs stamp their records with.
pub fn now() -> Time {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| time_namespace_offset().unwrap_or(0));
    let time = ClockId::CLOCK_MONOTONIC.now().expect("Linux has a monotonic clock");
    Time((Duration::from(time).as_nanos() as u64).saturating_add_signed(-*OFFSET))
}

/// In nanoseconds. A time namespace shifts this process's clock, and not the kernel programs'.
fn time_namespace_offset() -> Option<i64> {
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").ok()?;
    let mut numbers = offsets.strip_prefix("monotonic")?.split_whitespace().map(str::parse::<i64>);
    Some(numbers.next()?.ok()? * 1_000_000_000 + numbers.next()?.ok()?)
}

pub fn wall_clock() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
