//! The machine that the lab runs on: the developer's own, or a guest.

use std::{fs, sync::LazyLock, time::Duration};

/// Whether this is a guest of `cargo xtask vm`, where kernel-wide settings may be changed.
pub fn is_guest() -> bool {
    static GUEST: LazyLock<bool> = LazyLock::new(|| {
        let arguments = fs::read_to_string("/proc/cmdline").unwrap_or_default();
        arguments.split_whitespace().any(|word| word == "viptrace.lab")
    });
    *GUEST
}

/// How long to wait for what takes a moment. An emulated guest with several processors goes by the
/// real clock, and is tens of times slower.
pub fn patience() -> Duration {
    static IS_SLOW: LazyLock<bool> =
        LazyLock::new(|| is_guest() && fs::exists("/sys/devices/system/cpu/cpu1").unwrap_or(true));
    Duration::from_secs(if *IS_SLOW { 300 } else { 60 })
}

/// The running kernel's major and minor version.
pub fn kernel() -> (u32, u32) {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").expect("/proc is mounted");
    let mut numbers = release.split(['.', '-']).map_while(|number| number.trim().parse().ok());
    numbers.next().zip(numbers.next()).expect("a kernel version")
}

pub fn has_tcx() -> bool {
    kernel() >= (6, 6)
}

pub fn has_drop_reasons() -> bool {
    kernel() >= (5, 17)
}

/// `usual` on a kernel that gives drop reasons, and otherwise `vaguer`.
pub fn with_reasons_or<T>(usual: T, vaguer: T) -> T {
    if has_drop_reasons() { usual } else { vaguer }
}

/// A sysctl of the whole kernel, which gets its old value back when this is dropped.
pub struct Setting {
    path: String,
    old: String,
}

impl Setting {
    /// `path` is below `/proc/sys`.
    pub fn new(path: &str, value: u32) -> Self {
        assert!(is_guest(), "only a guest's kernel may be changed");
        let path = format!("/proc/sys/{path}");
        let old = fs::read_to_string(&path).expect("the kernel has this setting");
        fs::write(&path, value.to_string()).expect("the kernel takes this value");
        Self { path, old }
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        let _ = fs::write(&self.path, &self.old);
    }
}

/// False after a boot with `ipv6.disable=1`. The lab then has only IPv4.
pub fn has_ipv6() -> bool {
    static IPV6: LazyLock<bool> =
        LazyLock::new(|| fs::exists("/proc/net/if_inet6").unwrap_or(true));
    *IPV6
}
