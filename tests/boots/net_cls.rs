//! A node whose pods are in cgroup v1. Before Linux 5.15, that turns off cgroup v2's socket hooks
//! until the next boot.

use lab::API;

#[test]
fn the_silent_hooks_are_named_and_faults_are_still_found() {
    let lab = crate::lab();
    assert!(!lab.doctors_blind_spots(&lab.n1).contains("net_cls"));
    lab.n1.sh("mkdir /run/net_cls; mount -t cgroup -o net_cls,net_prio none /run/net_cls
        mkdir /run/net_cls/kubepods; echo $$ >/run/net_cls/kubepods/cgroup.procs");
    let trace = lab.trace(&lab.n1);
    let _calls = lab.call(&lab.client, &API.both(), "").answered();
    let run = trace.stays_quiet(2, "delivered");
    assert!(run.flows.values().all(|flow| flow["process"].is_null()), "{run}");
    assert!(run.not_seen().contains("net_prio or net_cls"), "{run}");

    lab.run(&lab.n1, "check").expect_end("healthy", 0);
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab.run(&lab.n1, "check").expect("vip_not_translated", &[API.0]);
}
