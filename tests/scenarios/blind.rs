//! A run that could miss a failure does not say "healthy", and lost events undo no proof.

use lab::{API, Lab, Run};
use nix::sys::signal::Signal;

/// Runs `viptrace check` by way of `wrapper`, a script that ends by running its arguments.
fn check_under(lab: &Lab, unshare: &[&str], wrapper: &str) -> Run {
    let check = lab.viptrace(&lab.n1, "check -o json");
    let mut command = lab.n1.command("unshare");
    command.args(unshare).args(["sh", "-ec", wrapper, "sh"]).current_dir(lab.file(""));
    command.arg(check.get_program()).args(check.get_args());
    Run::of(command)
}

#[test]
fn a_check_that_cannot_enter_the_pods_says_what_to_mount() {
    let lab = Lab::new();
    lab.n1.sh_both("$iptables -P FORWARD DROP");
    let run = check_under(
        &lab,
        &["--pid", "--fork", "--mount-proc"],
        // In a guest, viptrace itself is in /run.
        r#"exec 9<"$1"; shift; mount -t tmpfs none /run; exec /proc/self/fd/9 "$@""#,
    );
    assert!(run.verdict["summary"].to_string().contains("mount the node's /run/netns"), "{run}");
    run.expect_end("unknown", 3);
}

#[test]
fn a_check_without_the_drop_hook_is_not_healthy() {
    let lab = Lab::new();
    let run = lab.run(&lab.n1, "check --disable-hook drop");
    assert!(run.last_line().starts_with("n1: UNKNOWN  the drop hook is off"), "{run}");
    run.expect_end("unknown", 3);
    lab.run(&lab.n1, "check --disable-hook cgroup").expect_end("healthy", 0);
}

#[test]
fn a_monitor_is_not_healthy_while_it_has_no_descriptor_to_spare() {
    let lab = Lab::new();
    let monitor = lab.monitor(&lab.n1, "--window 4s");
    monitor.wait_for_status("healthy");
    let limit = |most: usize| {
        lab.n1.sh(&format!("prlimit --pid {} --nofile={most}:", monitor.process.0.id()))
    };
    limit(monitor.resources().descriptors + 8);
    let run = monitor.wait_for_status("unknown");
    assert!(run.verdict["summary"].to_string().contains("file descriptor"), "{run}");
    limit(1024);
    monitor.wait_for_status("healthy");
}

#[test]
fn lost_events_do_not_clear_a_fault_that_goes_on() {
    let lab = Lab::new();
    lab.n1.sh_both("$iptables -I FORWARD -p tcp --dport 6443 -j DROP");
    let monitor = lab.monitor(&lab.n1, "--no-probe --window 4s --record-dir flight");
    let _calls = lab.call(&lab.client, &API.both(), "--count 3 --wait 60000");
    monitor.wait_for_cause("firewall_drop");
    // Each burst hides the SYNs that are sent again meanwhile.
    for _ in 0..3 {
        let lost = monitor.metric("viptrace_lost_events_total");
        monitor.process.signal(Signal::SIGSTOP);
        lab.overflow_ring();
        monitor.process.signal(Signal::SIGCONT);
        lab::wait_for("the loss", || monitor.metric("viptrace_lost_events_total") > lost);
        let run = monitor.wait_for_cause("firewall_drop");
        assert_eq!(run.finding("firewall_drop")["certain"], true, "{run}");
    }
    assert!(!monitor.log().contains("cleared firewall_drop"), "{}", monitor.log());
}
