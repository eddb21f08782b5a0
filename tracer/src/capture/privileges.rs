//! The capabilities that tracing needs.

use anyhow::{Result, ensure};
use itertools::Itertools;
use procfs::process::Process;

#[derive(Clone, Copy, strum::Display)]
#[strum(prefix = "CAP_", serialize_all = "SCREAMING_SNAKE_CASE")]
enum Capability {
    NetAdmin = 12,
    NetRaw = 13,
    SysChroot = 18,
    SysPtrace = 19,
    SysAdmin = 21,
    Syslog = 34,
}

/// `CAP_SYS_ADMIN` enters pods' namespaces, and covers `CAP_BPF` and `CAP_PERFMON` as well.
const NEEDED: [Capability; 2] = [Capability::NetAdmin, Capability::SysAdmin];

/// The optional capabilities, each with what a run cannot see without it.
const HELPFUL: [(Capability, &str); 4] = [
    (Capability::SysPtrace, "pods that are not in /run/netns"),
    (Capability::SysChroot, "firewall rules under --host-root"),
    (Capability::NetRaw, "iptables-legacy's rules"),
    (Capability::Syslog, "the function that drops a packet"),
];

/// Says what is held, and what the lack of the rest hides.
pub fn check_privileges() -> Result<String> {
    let held = Process::myself()?.status()?.capeff;
    let lacks = |capability: Capability| held >> capability as u32 & 1 == 0;
    let missing = NEEDED.into_iter().filter(|needed| lacks(*needed)).join(", ");
    ensure!(
        missing.is_empty(),
        "missing privileges ({missing}): run it as root, with sudo, or in a privileged pod on the host network"
    );
    let hidden = HELPFUL.into_iter().filter(|(helpful, _)| lacks(*helpful));
    let hidden = hidden.map(|(helpful, what)| format!("; the lack of {helpful} hides {what}"));
    Ok(NEEDED.iter().join(" and ") + &hidden.collect::<String>())
}
