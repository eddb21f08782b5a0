//! The guests that boot in a way of their own, each for a module of `tests/boots`.

use anyhow::{Result, ensure};
use xshell::Shell;

use crate::{
    guest::{Kernel, Machine, Nic},
    vm::{self, Plan},
};

const fn plan(filters: &'static [&'static str], machine: Machine) -> Plan<'static> {
    Plan { machine, suites: &["boots"], filters }
}

const fn booted_with(kernel: Kernel, arguments: &'static str) -> Machine {
    Machine { arguments, ..Machine::of(kernel) }
}

const PLANS: [Plan<'static>; 8] = [
    plan(&["vmxnet3::"], Machine::with_nic(Kernel::Linux5_10, Nic::Vmxnet3)),
    plan(&["vmxnet3::"], Machine::with_nic(Kernel::Linux6_1, Nic::Vmxnet3)),
    plan(&["vmxnet3::"], Machine::with_nic(Kernel::Linux6_12, Nic::Vmxnet3)),
    plan(&["lockdown::"], booted_with(Kernel::Linux5_10, "lockdown=confidentiality")),
    plan(&["lockdown::"], booted_with(Kernel::Linux6_12, "lockdown=confidentiality")),
    plan(&["without_ipv6::"], booted_with(Kernel::Linux6_1, "ipv6.disable=1")),
    plan(&["net_cls::"], Machine::of(Kernel::Linux5_10)),
    plan(&["processors::"], Machine { processors: 4, ..Machine::of(Kernel::Linux6_12) }),
];

/// Runs those whose module's name has `filter` in it, one after the other: a guest with several
/// processors goes by the real clock.
pub fn run(sh: &Shell, filter: &str) -> Result<()> {
    let wanted = PLANS.iter().filter(|plan| plan.filters[0].contains(filter));
    let results: Vec<Result<()>> = wanted.map(|plan| vm::run(sh, &[*plan])).collect();
    ensure!(!results.is_empty(), "no module of tests/boots has {filter} in its name");
    results.into_iter().collect()
}
