//! Queues on this node in which packets wait long.

use std::{io::Write, thread::scope};

use lab::{APP, Lab, Namespace, Run};

/// A limit that has room for seconds of traffic, and so drops nothing.
fn shape(node: &Namespace, link: &str) {
    node.sh(&format!("tc qdisc add dev {link} root tbf rate 8mbit burst 32kb limit 20mb"));
}

/// Traces uploads from `filler`, beside the client's small requests.
fn trace_uploads(lab: &Lab, filler: &Namespace, uploads: usize, requests: usize) -> Run {
    let trace = lab.trace(&lab.n1);
    let (large, small) =
        (filler.connect(&APP.v4(), uploads), lab.client.connect(&APP.v4(), requests));
    scope(|scope| {
        scope.spawn(|| {
            large.all(|mut talk| {
                talk.0.write_all(&vec![0; 3_000_000 / uploads])?;
                talk.0.shutdown(std::net::Shutdown::Write)?;
                talk.drain()
            });
        });
        small.all(|mut talk| {
            (0..8).try_for_each(|_| {
                talk.ask(1).map(|()| std::thread::sleep(std::time::Duration::from_millis(100)))
            })
        });
    });
    trace.stop()
}

fn app(lab: &Lab, node: &lab::Node) -> lab::App {
    lab.app(&[node, node], |_, mut talk| {
        let mut first = [0];
        talk.0.peek(&mut first)?;
        // An upload is all zeros, and its download is of the same size.
        if first == [0] { talk.hear().and_then(|()| talk.drain()) } else { talk.answer_after(0) }
    })
}

#[test]
fn a_full_queue_on_the_uplink_is_named_with_the_pod_that_fills_it() {
    let lab = Lab::new();
    let _app = app(&lab, &lab.n2);
    shape(&lab.n1, "eth0");
    lab.web1.set("ipv4/tcp_congestion_control=reno");
    let run = trace_uploads(&lab, &lab.web1, 4, 4);
    run.expect_only(
        "queue_delay",
        &["in the tbf qdisc of eth0", "pod shop/web1 fills it", "\"scope\":\"node\"", "sampled"],
    );
    run.keep_as("queue_delay");
}

#[test]
fn a_pod_that_fills_its_own_limit_has_scope_pod() {
    let lab = Lab::new();
    let _app = app(&lab, &lab.n2);
    lab.client.set("ipv4/tcp_congestion_control=reno");
    // As the bandwidth plugin limits what a pod sends.
    lab.n1.sh("ip link add bwp0 mtu 1450 up type ifb; tc qdisc add dev veth2 ingress
        tc filter add dev veth2 parent ffff: u32 match u32 0 0 action mirred egress redirect dev bwp0");
    shape(&lab.n1, "bwp0");
    // Older kernels count an ifb's packets against their socket, which then queues only a few.
    let run = trace_uploads(&lab, &lab.client, 60, 0);
    run.expect_only(
        "queue_delay",
        &["the bandwidth limit of pod shop/client", "\"scope\":\"pod\""],
    );
}

#[test]
fn a_limit_on_what_a_pod_receives_has_scope_pod() {
    let lab = Lab::new();
    let _app = lab.app(&[&lab.n1], |_, talk| talk.drain());
    lab.client.set("ipv4/tcp_congestion_control=reno");
    shape(&lab.n1, "veth20");
    let run = trace_uploads(&lab, &lab.client, 4, 0);
    run.expect_only("queue_delay", &["the bandwidth limit of pod shop/app0", "\"scope\":\"pod\""]);
}

#[test]
fn one_flow_that_waits_behind_itself_is_shown_and_no_finding() {
    let lab = Lab::new();
    let _app = app(&lab, &lab.n2);
    shape(&lab.n1, "eth0");
    lab.client.set("ipv4/tcp_congestion_control=reno");
    let run = trace_uploads(&lab, &lab.client, 1, 0);
    assert!(run.findings().is_empty() && run.verdict["queues"][0]["interface"] == "eth0", "{run}");
}
