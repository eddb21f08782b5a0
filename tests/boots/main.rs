//! Scenarios that need a guest of their own. `cargo xtask boots` boots one for each module.

mod lockdown;
mod net_cls;
mod processors;
mod vmxnet3;
mod without_ipv6;

fn lab() -> lab::Lab {
    assert!(lab::machine::is_guest(), "this needs a guest: run it with `cargo xtask boots`");
    lab::Lab::new()
}
