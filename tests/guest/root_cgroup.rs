//! viptrace as it runs on a node, where it watches the real root cgroup.

use std::fs;

use lab::{API, effective_programs, wait_for};

#[test]
fn the_root_gets_no_program_and_its_new_children_do() {
    let mut lab = crate::lab_with("veth");
    let root = lab.watch_below_a_root();
    let trace = lab.trace(&lab.n1);
    assert_eq!(effective_programs(&root), [""; 0]);
    let late = root.join("late.slice");
    fs::create_dir(&late).unwrap();
    wait_for("the new child's hooks", || effective_programs(&late).len() == 2);
    fs::remove_dir(&late).unwrap();

    let _calls = lab.call(&lab.client, &API.both(), "").answered();
    let run = trace.stays_quiet(2, "delivered");
    assert!(run.flows.values().all(|flow| flow["process"]["name"] == "lab-client"), "{run}");
    assert!(run.not_seen().contains("processes that are in the root cgroup itself"), "{run}");
    run.expect_end("healthy", 0);
}
