//! No failure vanishes: each is in a finding, or is counted under the reason why it is not.

use std::net::SocketAddr;

use lab::{API, Backend, DNS, Lab, Program, WEB};

#[test]
fn all_flows_of_a_named_client_are_in_scope() {
    let lab = Lab::new();
    let no_service: [SocketAddr; 2] = Backend::host(10).port(7000);
    lab.n1.sh_both("$iptables -I FORWARD -p tcp --dport 7000 -j DROP; $iptables -I INPUT -p tcp --dport 22 -j DROP");
    let (named, unnamed) = (lab.start(&lab.n1, "trace --from shop/client"), lab.trace(&lab.n1));
    lab.call(&lab.client, &API.both(), "").answered();
    named.finds(lab.call(&lab.client, &no_service, ""), "firewall_drop", &["192.168.50.10:7000"]);
    unnamed.stays_quiet(2, "delivered");

    // A node's firewall is meant to stop an outsider's call to its other ports.
    let trace = lab.start(&lab.n1, "trace --from external");
    let calls = lab.call(&lab.outside, &Backend::host(11).port(22), "");
    trace.finds(calls, "firewall_drop", &[r#""scope":"policy""#]);
}

#[test]
fn a_failure_that_no_rule_explains_makes_the_node_unknown() {
    let lab = Lab::new();
    // The program takes the packets and reports no drop.
    let _thief = Program::tc(&lab.n1, "lab_steal", "veth2 in clsact", WEB.ips());
    let trace = lab.trace(&lab.n1);
    lab.call(&lab.client, &API.both(), "").answered();
    let said = ["last seen coming in by veth2", r#""certain":false"#, r#""scope":"unknown""#];
    let run = trace.finds(lab.call(&lab.client, &WEB.both(), ""), "unexplained", &said);
    assert_eq!(run.verdict["failed_split"]["in_finding"], 2, "{run}");
    run.expect_end("unknown", 3);
}

#[test]
fn failures_without_a_finding_are_counted_by_their_reason() {
    let lab = Lab::new();
    lab.edit(WEB, |web| web.target_port = 9000);
    let mut ignoring = lab.start(&lab.n1, "trace --ignore backend_refused");
    let mut stateless = lab.start(&lab.n1, "trace --no-cluster");
    let monitor = lab.monitor(&lab.n1, "--no-probe");
    lab.call(&lab.client, &API.both(), "").answered();
    lab.call(&lab.client, &WEB.both(), "").failed();
    for trace in [&mut ignoring, &mut stateless] {
        trace.wait_for_flows(2, "outcome", "refused");
    }
    let watched = monitor.wait_until("both failures", |run| run.verdict["failed"] == 2);
    for (run, part) in [
        (ignoring.stop(), "ignored"),
        (stateless.stop(), "not_in_scope"),
        (watched, "under_threshold"),
    ] {
        assert!(
            run.findings().is_empty() && run.verdict["failed_split"][part] == 2,
            "{part}: {run}"
        );
    }
}

#[test]
fn a_probe_that_gets_an_older_flows_port_is_a_flow_of_its_own() {
    let lab = Lab::new();
    for client in [&*lab.n1, &*lab.client] {
        client.sh("sysctl -qw net.ipv4.ip_local_port_range='40000 40001'");
    }
    for _ in 0..3 {
        let run = lab.run(&lab.n1, "check --to kube-system/kube-dns");
        assert!(run.flows.values().all(|flow| flow["outcome"] == "delivered"), "{run}");
        run.expect_end("healthy", 0);
    }
}

#[test]
fn a_datagram_with_a_control_message_belongs_to_its_socket() {
    let lab = Lab::new();
    let trace = lab.start(&lab.n1, "trace --from host");
    let _calls =
        lab.call(&lab.n1, &DNS.both(), "--dns example.com --control --times 15").answered();
    lab.call(&lab.n1, &WEB.both(), "--udp --control --times 15").answered();
    let run = trace.stays_quiet(4, "delivered");
    assert!(run.flows.values().all(|flow| flow["process"]["name"] == "lab-client"), "{run}");
    assert_eq!(run.flows.len(), 4, "{run}");
}
