//! Scenarios that need a kernel module or a kernel-wide setting. `cargo xtask vm` runs them.

mod ipvs;
mod limits;
mod netem;
mod ovn;
mod root_cgroup;
mod sctp;
mod tunnels;
mod uplinks;

/// Every scenario here begins with this, and so none runs on a developer's own kernel.
fn lab_with(modules: &str) -> lab::Lab {
    assert!(
        lab::machine::is_guest(),
        "this changes the whole kernel: run it with `cargo xtask vm`"
    );
    let lab = lab::Lab::new();
    lab.n1.sh(&format!("modprobe -a {modules}"));
    lab
}
