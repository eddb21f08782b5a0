//! The cgroup hooks make way for the programs above them, and say what that costs.

use std::{fs, path::PathBuf};

use lab::{
    AttachMode, Balancer, Lab, WEB, effective_programs,
    old_kernel::{Links, as_rhel_8},
    wait_for,
};

const THEIRS: [&str; 2] = ["lab_connect4", "lab_connect6"];

/// A lab in which only a socket load balancer can translate `shop/web`, and the cgroup for that one.
fn lab_for_balancer() -> (Lab, PathBuf) {
    let mut lab = Lab::new();
    lab.edit(WEB, |service| service.missing_on = vec!["n1"]);
    let root = lab.watch_below_a_root();
    (lab, root)
}

fn run_for_pods(lab: &Lab) -> Vec<String> {
    effective_programs(&lab.cgroup().join("pods"))
}

fn is_hooked(lab: &Lab) -> bool {
    run_for_pods(lab).iter().any(|name| name.starts_with("viptrace"))
}

#[test]
fn a_balancer_above_us_attaches_and_runs_in_every_mode() {
    let (lab, root) = lab_for_balancer();
    for (mode, ours_first) in AttachMode::ALL.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let early = ours_first.then(|| lab.trace(&lab.n1));
        assert_eq!(is_hooked(&lab), ours_first);
        let balancer = Balancer::attach(&root, mode, WEB, &lab.web2.backend);
        let mut trace = early.unwrap_or_else(|| lab.trace(&lab.n1));
        let is_running =
            || THEIRS.iter().all(|name| run_for_pods(&lab).contains(&name.to_string()));
        assert!(ours_first || is_running(), "{mode:?}: {:?}", run_for_pods(&lab));
        wait_for("the balancer to run", is_running);
        let is_shared = mode == AttachMode::Multi;
        assert_eq!(is_hooked(&lab), is_shared, "{mode:?}");

        let _calls = ["", "--udp"].map(|how| lab.call(&lab.client, &WEB.both(), how).answered());
        trace.wait_for_flows(4, "outcome", "delivered");
        if !is_shared {
            let says_so =
                || trace.recorded_so_far().not_seen().contains("would displace lab_connect4");
            wait_for("the blind spot", says_so);
        }
        drop(balancer);
        wait_for("the hooks to come back", || is_hooked(&lab));
        let run = trace.stays_quiet(4, "delivered");
        assert_eq!(run.not_seen().contains("withdrawn"), !is_shared, "{run}");
        let shows_vip = |flow: &serde_json::Value| flow["service"] == WEB.0;
        assert!(!is_shared || run.flows.values().all(shows_vip), "{run}");
    }
}

#[test]
fn a_check_beside_a_balancer_is_right_in_every_mode() {
    let (lab, root) = lab_for_balancer();
    for mode in AttachMode::ALL {
        let balancer = Balancer::attach(&root, mode, WEB, &lab.web2.backend);
        let run = lab.run(&lab.n1, "check --to shop/web");
        assert!(run.flows.values().all(|flow| flow["outcome"] == "delivered"), "{mode:?}: {run}");
        run.expect_end("healthy", 0);
        drop(balancer);

        let _stale = Balancer::attach(&root, mode, WEB, &lab::Backend::at(2, 77));
        lab.run(&lab.n1, "check --to shop/web").expect("stale_endpoint", &["10.244.2.77:8080"]);
    }
}

#[test]
fn a_balancer_on_the_watched_cgroup_survives_a_kernel_that_says_it_is_old() {
    let lab = Lab::new();
    lab.edit(WEB, |service| service.missing_on = vec!["n1"]);
    for mode in AttachMode::ALL {
        let _balancer = Balancer::attach(&lab.cgroup(), mode, WEB, &lab.web2.backend);
        let (node, command) = (&lab.n1, lab.viptrace(&lab.n1, "trace -o json --duration 1s"));
        let run = as_rhel_8(Links::Backported, move || {
            assert!(node.sh("uname -r").starts_with("4.18.0"));
            lab::Run::of(command)
        });
        assert_eq!(run_for_pods(&lab), THEIRS, "{mode:?}");
        assert_eq!(run.not_seen().contains("withdrawn"), mode != AttachMode::Multi, "{run}");
        lab.call(&lab.client, &WEB.both(), "").answered();
    }
}

#[test]
fn without_links_it_goes_on_without_the_cgroup_hook() {
    let lab = Lab::new();
    lab.edit(WEB, |service| service.missing_on = vec!["n1"]);
    let command = lab.viptrace(&lab.n1, "check -o json --tc-mode clsact");
    let run = as_rhel_8(Links::Missing, move || lab::Run::of(command));
    run.expect("vip_not_translated", &[WEB.0]);
    assert!(run.not_seen().contains("this kernel has no BPF links"), "{run}");
    assert_eq!(run_for_pods(&lab), [""; 0]);
}

#[test]
fn a_watched_cgroup_that_is_made_again_is_hooked_again() {
    let mut lab = Lab::new();
    let watched = lab.watch_a_new_cgroup();
    let trace = lab.trace(&lab.n1);
    fs::remove_dir(&watched).unwrap();
    let says_so = || trace.recorded_so_far().not_seen().contains("cannot list the programs on");
    wait_for("the blind spot", says_so);
    fs::create_dir(&watched).unwrap();
    wait_for("the hooks to come back", || effective_programs(&watched).len() == 2);
    trace.stop();
}
