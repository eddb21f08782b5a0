//! A kernel booted with `ipv6.disable=1`.

use lab::{API, WEB};

#[test]
fn ipv4_works_as_ever() {
    let lab = crate::lab();
    assert!(!lab::machine::has_ipv6());
    let run = lab.run(&lab.n1, "check");
    assert_eq!(run.start["hooks"], serde_json::json!(["cgroup", "tc", "drop", "retransmit"]));
    run.expect_end("healthy", 0);
    assert!(run.not_seen().contains("only IPv4 is judged"), "{run}");
    let monitor = lab.monitor(&lab.n1, "");
    monitor.wait_for_status("healthy");

    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab.n1.sh("iptables -I FORWARD -p tcp -d 10.244.2.3 -j DROP");
    for (vip, cause) in [(API, "vip_not_translated"), (WEB, "firewall_drop")] {
        let trace = lab.start(&lab.n1, &format!("trace --to {}", vip.0));
        trace.finds(lab.call(&lab.client, &vip.v4(), ""), cause, &[vip.0]);
    }
    monitor.wait_for_cause("vip_not_translated");
}
