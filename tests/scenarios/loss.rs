//! Paths that lose some of their packets.

use std::io::Write;

use lab::{APP, App, DNS, Lab, Namespace, Node, Run};

/// Has a host drop every so many of the packets that reach it with data, as a lossy link would.
pub fn lose_one_in(host: &Namespace, every: u32) {
    host.sh_both(&format!(
        "$iptables -t raw -A PREROUTING -i eth0 -m length --length 250:65535 -m statistic --mode nth --every {every} --packet 1 -j DROP"
    ));
}

fn app(lab: &Lab, nodes: &[&Node]) -> App {
    lab.app(nodes, |_, talk| talk.answer_after(0))
}

fn trace_requests(lab: &Lab) -> Run {
    let trace = lab.trace(&lab.n1);
    lab.client.connect(&APP.both(), 20).all(|mut talk| talk.ask(40));
    trace.stop()
}

#[test]
fn loss_to_one_peer_is_named_and_no_backend_is_blamed() {
    let lab = Lab::new();
    let n3 = lab.third_node();
    let _app = app(&lab, &[&lab.n2, &n3, &n3]);
    lose_one_in(&n3, 25);
    let run = trace_requests(&lab);
    let phrases = [
        "of the packets from n1 to n3",
        "n2 0.0%",
        "not on this node's uplink",
        "\"scope\":\"network\"",
        "\"certain\":true",
    ];
    run.expect_only("packet_loss", &phrases);
    run.keep_as("packet_loss");
    let dropped = n3.sh("iptables -t raw -nvxL PREROUTING | awk '/DROP/ { print $1 }'");
    let (dropped, counted): (u64, _) =
        (dropped.trim().parse().unwrap(), &run.finding("packet_loss")["count"]);
    assert!(
        counted.as_u64().is_some_and(|counted| counted.abs_diff(dropped) <= dropped / 4),
        "{dropped}: {run}"
    );
    assert!(run.report("-o html").contains("Loss to each peer"));
}

#[test]
fn loss_to_every_peer_points_at_the_uplink() {
    let lab = Lab::new();
    let n3 = lab.third_node();
    let _app = app(&lab, &[&lab.n2, &n3]);
    [&lab.n2, &n3].into_iter().for_each(|node| lose_one_in(node, 25));
    trace_requests(&lab).expect_only(
        "packet_loss",
        &["all 2 peers", "the uplink eth0 has counted", "\"interface\":\"eth0\""],
    );
}

#[test]
fn loss_to_an_outside_address() {
    let lab = Lab::new();
    let _app = app(&lab, &[&lab.n2]);
    let _server = lab::Server::accepting(&lab.outside, "[::]:9000", |it| {
        lab::Conversation(it).answer_after(0)
    });
    lab.edit(APP, |app| app.endpoints = vec![lab::Backend::host(10)]);
    lose_one_in(&lab.outside, 25);
    let trace = lab.trace(&lab.n1);
    lab.client.connect(&APP.v4(), 10).all(|mut talk| talk.ask(40));
    trace.stop().expect_only("packet_loss", &["\"peer\":\"192.168.50.10\""]);
}

#[test]
fn loss_to_an_outside_client_counts_unless_it_is_on_the_internet() {
    let lab = Lab::new();
    let _app = app(&lab, &[&lab.n1]);
    lab.edit(APP, |app| app.node_port = Some(30090));
    lose_one_in(&lab.outside, 25);
    let requests = || {
        let trace = lab.trace(&lab.n1);
        let node_port = &lab::Backend::host(11).port(30090)[..1];
        lab.outside.connect(node_port, 10).all(|mut talk| talk.ask(40));
        trace
    };
    requests().stop().expect_only("packet_loss", &["\"peer\":\"192.168.50.10\""]);

    lab.outside.ip("address add 203.0.113.7/32 dev eth0");
    lab.outside.ip("route add 192.168.50.11 dev eth0 src 203.0.113.7");
    lab.n1.ip("route add 203.0.113.7 via 192.168.50.10");
    requests().stays_quiet(10, "delivered");
}

#[test]
fn drops_on_this_node_are_not_the_networks_loss() {
    let lab = Lab::new();
    let _app = app(&lab, &[&lab.n2]);
    for way in ["-o", "-i"] {
        lab.n1.sh_both(&format!(
            "$iptables -t mangle -F
            $iptables -t mangle -A FORWARD {way} flannel.1 -m length --length 250:65535 -m statistic --mode nth --every 25 --packet 1 -j DROP"
        ));
        let run = trace_requests(&lab);
        assert!(run.measured(APP.0, "/retransmissions") >= 3, "{run}");
        assert!(run.findings().iter().all(|finding| finding["cause"] == "firewall_drop"), "{run}");
    }
}

#[test]
fn loss_of_some_large_packets_is_no_black_hole() {
    let lab = Lab::new();
    let _app = lab.app(&[&lab.n2], |_, talk| talk.drain());
    lab.n2.sh("iptables -t raw -A PREROUTING -i eth0 -m length --length 1400:65535 -m statistic --mode random --probability 0.15 -j DROP");
    let trace = lab.trace(&lab.n1);
    lab.client.connect(&APP.both(), 6).all(|mut talk| {
        (0..40).try_for_each(|_| {
            talk.0
                .write_all(&[0; 1370])
                .map(|()| std::thread::sleep(std::time::Duration::from_millis(50)))
        })?;
        talk.0.shutdown(std::net::Shutdown::Write)?;
        talk.drain()
    });
    trace.stop().expect_only("packet_loss", &["to n2"]);
}

#[test]
fn lost_lookups_are_the_networks_and_take_from_their_first_query() {
    let lab = Lab::new();
    lab.n2.sh("iptables -t raw -A PREROUTING -i eth0 -p udp -m statistic --mode nth --every 10 --packet 5 -j DROP");
    for retry_millis in [600, 5000] {
        let trace = lab.trace(&lab.n1);
        assert_eq!(lab.client.look_up(DNS.v4()[0], 60, retry_millis), 60);
        lab::wait_for("every answer", || {
            trace.recorded_so_far().measured(DNS.0, "/dns/rcodes/NXDOMAIN") == 60
        });
        let run = trace.stop();
        run.expect_only("packet_loss", &["to n2"]);
        assert!(run.measured(DNS.0, "/dns/resent") >= 5, "{run}");
        assert!(run.measured(DNS.0, "/dns/delay_ns/max") >= retry_millis * 1_000_000, "{run}");
    }
}
