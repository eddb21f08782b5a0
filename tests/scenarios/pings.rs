//! `--proto icmp`

use lab::{Backend, Lab, Namespace, WEB};

fn ping(from: &Namespace, addresses: [std::net::IpAddr; 2]) {
    from.sh(&addresses.map(|ip| format!("ping -c2 -i0.3 -W1 {ip} || true")).join("\n"));
}

#[test]
fn pings_are_followed_through_a_tunnel_and_through_nat_and_only_when_asked_for() {
    let lab = Lab::new();
    let [pings, usual] =
        ["--proto icmp", "--from shop/client"].map(|it| lab.start(&lab.n1, &format!("trace {it}")));
    ping(&lab.client, lab.web2.backend.ips);
    ping(&lab.client, Backend::host(10).ips);
    ping(&lab.n1, lab.web1.backend.ips);
    let _call = lab.call(&lab.client, &WEB.v4(), "").answered();
    let run = pings.stays_quiet(6, "delivered");
    assert!(run.flows.len() == 6 && run.flows.values().all(|it| it["proto"] == "icmp"), "{run}");
    let last_hop = |id: u64| run.flows[&id]["hops"].as_array().unwrap().last().unwrap().to_string();
    assert!(last_hop(1).contains("vxlan") && last_hop(3).contains("192.168.50.11"), "{run}");
    assert!(run.report("--to 10.244.2.3/icmp").contains("shop/client -> 10.244.2.3/icmp"));
    assert_eq!(usual.stays_quiet(1, "delivered").flows.len(), 1);
}

#[test]
fn a_ping_that_fails_gets_its_cause() {
    let lab = Lab::new();
    for (host, fault, cause, phrase) in [
        (
            &*lab.web2,
            "$iptables -A INPUT -p $(pick icmp icmpv6) -m length --length 84:104 -j DROP",
            "no_reply",
            "--proto icmp",
        ),
        (
            &lab.n1,
            "$iptables -A FORWARD -p tcp -j DROP; $iptables -A FORWARD -o flannel.1 -p $(pick icmp icmpv6) -j DROP",
            "firewall_drop",
            "-o flannel.1",
        ),
        (
            &lab.n1,
            "$ip route add unreachable $(pick 10.244.2.3 fd44:2::3)",
            "no_route",
            "unreachable",
        ),
    ] {
        host.sh_both(fault);
        let mut trace = lab.start(&lab.n1, "trace --proto icmp --to pod/web2 -n shop");
        ping(&lab.client, lab.web2.backend.ips);
        trace.wait_for_flows(2, "cause", cause);
        let run = trace.stop();
        run.expect(cause, &[phrase]);
        assert!(!run.verdict.to_string().contains("-p tcp"), "{run}");
    }
}

#[test]
fn a_ping_to_a_services_address_is_no_test_whether_or_not_it_is_answered() {
    let lab = Lab::new();
    lab.edit(WEB, |web| web.ingress = vec!["192.0.2.80".parse().unwrap()]);
    // IPVS puts each ClusterIP on an interface, so the node itself answers.
    lab.n1.ip("address add fd96::50 dev lo");
    let trace = lab.start(&lab.n1, "trace --proto icmp");
    ping(&lab.client, WEB.ips());
    lab.client.sh("ping -c1 -W1 192.0.2.80 || true");
    let run = trace.stays_quiet(3, "sent");
    assert!(run.not_seen().contains("no test of it") && run.flows[&1]["service"] == WEB.0, "{run}");
    run.expect_end("unknown", 3);
    crate::input::assert_refused(
        &mut lab.viptrace(&lab.n1, "check --proto icmp"),
        &["trace --proto icmp"],
    );
}
