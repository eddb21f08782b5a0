//! Loss and delay that netem makes, on the way to a peer and on this node's own uplink.

use lab::{APP, App, Lab, Node, Run};

fn app(lab: &Lab, nodes: &[&Node], slow: Option<usize>) -> App {
    lab.app(nodes, move |at, talk| talk.answer_after(if Some(at) == slow { 1500 } else { 0 }))
}

fn trace_requests(lab: &Lab, clients: usize, times: usize) -> Run {
    let trace = lab.trace(&lab.n1);
    lab.client.connect(&APP.both(), clients).all(|mut talk| talk.ask(times));
    trace.stop()
}

#[test]
fn a_link_that_loses_a_few_packets_in_a_hundred() {
    let lab = crate::lab_with("sch_netem");
    let n3 = lab.third_node();
    let _app = app(&lab, &[&lab.n2, &n3], None);
    let trace = lab.trace(&lab.n1);
    let clients = lab.client.connect(&APP.both(), 12);
    lab.fabric.sh("tc qdisc add dev port13 root netem loss 4%");
    clients.all(|mut talk| talk.ask(60));
    trace.stop().expect_only("packet_loss", &["from n1 to n3", "n2 0.0%"]);
}

#[test]
fn a_distant_backend_is_not_a_slow_one() {
    let lab = crate::lab_with("sch_netem");
    let n3 = lab.third_node();
    let _app = app(&lab, &[&lab.n2, &lab.n2, &n3], None);
    let before_run = lab.client.connect(&APP.both(), 12);
    let mut trace = lab.trace(&lab.n1);
    let clients = lab.client.connect(&APP.both(), 12);
    lab.fabric.sh("tc qdisc add dev port13 root netem delay 700ms");
    [clients, before_run].into_iter().for_each(|clients| clients.all(|mut talk| talk.ask(3)));
    trace.wait_for_flows(24, "outcome", "delivered");
    let run = trace.stop();
    assert!(run.findings().is_empty(), "{run}");
    assert!(run.measured(APP.0, "/response_ns/max") >= 700_000_000, "{run}");
}

#[test]
fn a_slow_backend_far_away_has_its_time_split() {
    let lab = crate::lab_with("sch_netem");
    let _app = app(&lab, &[&lab.n2, &lab.n2], Some(1));
    lab.fabric.sh("tc qdisc add dev port12 root netem delay 60ms");
    let run = trace_requests(&lab, 10, 2);
    run.expect_only("backend_slow", &["shop/app1", "the server takes 1.5 s"]);
    assert!(run.verdict["peers"][0]["round_trip_ns"].as_u64() >= Some(60_000_000), "{run}");
}

#[test]
fn a_delay_on_this_nodes_uplink_is_its_queues() {
    let lab = crate::lab_with("sch_netem");
    let _app = app(&lab, &[&lab.n2, &lab.n2], None);
    lab.n1.sh("tc qdisc add dev eth0 root netem delay 150ms");
    trace_requests(&lab, 4, 6)
        .expect_only("queue_delay", &["in the netem qdisc of eth0", "\"scope\":\"node\""]);
}
