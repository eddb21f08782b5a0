//! Connection tracking that is stale, lost or out of ports.

use lab::{API, Backend, DNS, LOCAL, Lab, Proxy, Server, WEB};
use simple_dns::RCODE;

#[test]
fn a_udp_socket_outlives_its_backend_during_the_run() {
    let lab = Lab::new();
    let mut trace = lab.trace(&lab.n1);
    let pinned = lab.call(&lab.client, &WEB.both(), "--udp --times 100").answered();
    trace.wait_for_flows(2, "outcome", "delivered");
    lab.edit(WEB, |service| service.endpoints = vec![lab.caller.backend.clone()]);
    lab.n2.sh("ip link del veth3");
    let _fresh = lab.call(&lab.client, &WEB.both(), "--udp").answered();
    trace.finds(
        pinned,
        "stale_conntrack",
        &[
            "old backend 10.244.2.3:8080",
            "new flows work: one from",
            "conntrack -D -p udp -s 10.244.1.2",
        ],
    );
}

#[test]
fn a_dns_socket_was_pinned_before_the_run() {
    let lab = Lab::with(Proxy::Nftables);
    let _replacement = Server::dns(&lab.caller, "[::]:53", |_| Some(RCODE::NoError));
    let pinned = lab.call(&lab.client, &DNS.both(), "--dns example.com --times 100").answered();
    lab.edit(DNS, |service| service.endpoints = vec![lab.caller.backend.clone()]);
    lab.n2.sh("ip link del veth3");
    lab.start(&lab.n1, "trace --probe --duration 60s --to kube-system/kube-dns").finds(
        pinned,
        "stale_conntrack",
        &["conntrack entry: udp"],
    );
}

#[test]
fn a_dns_socket_began_before_its_service_had_rules() {
    let lab = Lab::new();
    lab.edit(DNS, |service| service.missing_on = vec!["n1"]);
    let pinned = lab.call(&lab.client, &DNS.both(), "--dns example.com --times 100");
    lab::wait_for("both entries", || {
        lab.n1.sh("conntrack -L -p udp --dport 53").lines().count() == 2
    });
    lab.edit(DNS, |service| service.missing_on.clear());
    lab.start(&lab.n1, "trace --probe --duration 60s --to kube-system/kube-dns").finds(
        pinned,
        "stale_conntrack",
        &["no translation"],
    );
}

#[test]
fn one_stale_udp_rule_is_not_stale_conntrack() {
    let lab = Lab::new();
    lab.edit(DNS, |service| {
        service.rules = Some(vec![lab.web2.backend.clone(), Backend::at(2, 77)])
    });
    let trace = lab.trace(&lab.n1);
    let mut calls = lab.call(&lab.client, &DNS.both(), "--dns example.com --count 20 --times 30");
    calls.flows = 1;
    trace.finds(calls, "stale_endpoint", &["2.77:53"]);
}

#[test]
fn state_is_lost_while_the_server_sends() {
    let lab = Lab::new();
    let trace = lab.trace(&lab.n1);
    let calls = lab.call(&lab.client, &WEB.both(), "--say T --times 1").answered();
    lab.n1.sh("conntrack -F");
    let run = trace.finds(calls, "conntrack_invalid", &["the client shop/client"]);
    assert!(run.flows.values().all(|flow| flow["outcome"] == "reset"), "{run}");
}

#[test]
fn state_is_lost_under_a_connection_from_before_the_run() {
    let lab = Lab::new();
    let calls = lab.call(&lab.client, &API.both(), "--say T --times 1 --wait 20000").answered();
    let trace = lab.trace(&lab.n1);
    lab.n1.sh("conntrack -F");
    trace.finds(calls, "conntrack_invalid", &["the node n1 itself reset it"]);
}

#[test]
fn state_is_lost_while_the_client_sends() {
    let lab = Lab::new();
    lab.n2.sh("sysctl -qw net.netfilter.nf_conntrack_tcp_loose=0");
    let (new_port, no_pickup) =
        (lab.trace(&lab.n1), lab.start(&lab.n2, "trace --from shop/caller"));
    let [reset, stalled] =
        [&lab.client, &lab.caller].map(|pod| lab.call(pod, &API.both(), "--times 60").answered());
    for node in [&lab.n1, &lab.n2] {
        node.sh("conntrack -F");
    }
    new_port.finds(reset, "conntrack_invalid", &["reset it"]);
    no_pickup.finds(stalled, "conntrack_invalid", &[]);
}

#[test]
fn source_nat_has_one_port() {
    let lab = Lab::new();
    lab.n1.sh_both(
        "$iptables -t nat -I POSTROUTING -p tcp --dport 6443 -j MASQUERADE --to-ports 40000",
    );
    lab.n2.sh("nft add table inet one; nft 'add chain inet one post { type nat hook postrouting priority 90; udp dport 8080 masquerade to :40000; }'");
    for (node, pod, vip, how, address) in [
        (&lab.n1, &lab.client, API, "--times 1", "192.168.50.11"),
        (&lab.n2, &lab.caller, LOCAL, "--udp", "10.244.2.0"),
    ] {
        let trace = lab.trace(node);
        let _first = lab.call(pod, &vip.both(), how).answered();
        trace.finds(
            lab.call(pod, &vip.both(), how),
            "nat_clash",
            &[&format!("run out of ports on {address}")],
        );
    }
}

#[test]
fn a_rule_drops_an_old_connection_that_is_in_a_zone() {
    for zone in ["--zone 7", "--zone-orig 7"] {
        let lab = Lab::new();
        lab.n1.sh_both(&format!("$iptables -t raw -A PREROUTING -j CT {zone}"));
        let calls = lab.call(&lab.client, &WEB.both(), "--times 150").answered();
        let trace = lab.trace(&lab.n1);
        lab.n1.sh_both("$iptables -I FORWARD -p tcp --dport 8080 -j DROP");
        trace.finds(calls, "firewall_drop", &["--dport 8080 -j DROP"]);
    }
}

#[test]
fn state_that_is_lost_from_a_zone_is_still_named() {
    let lab = Lab::new();
    lab.n1.sh_both("$iptables -t raw -A PREROUTING -j CT --zone 7");
    let trace = lab.trace(&lab.n1);
    let calls = lab.call(&lab.client, &WEB.both(), "--say T --times 1").answered();
    lab.n1.sh("conntrack -F");
    trace.finds(calls, "conntrack_invalid", &[]);
}

#[test]
fn a_tcp_client_with_a_fixed_port_is_pinned_by_its_first_try() {
    for (first_rules, holds) in
        [(None, "no translation"), (Some(Backend::at(2, 77)), "old backend")]
    {
        let lab = Lab::new();
        lab.n2.sh_both("$ip route add blackhole $(pick 10.244.2.77 fd44:2::77)");
        lab.edit(WEB, |web| match first_rules {
            Some(gone) => web.rules = Some(vec![gone]),
            None => web.missing_on = vec!["n1"],
        });
        lab.call(&lab.client, &WEB.both(), "--port 5000 --wait 300").failed();
        lab.edit(WEB, |web| (web.rules, web.missing_on) = (None, Vec::new()));
        let trace = lab.trace(&lab.n1);
        lab.call(&lab.client, &WEB.both(), "").answered();
        let pinned = lab.call(&lab.client, &WEB.both(), "--port 5000");
        trace.finds(
            pinned,
            "stale_conntrack",
            &[holds, "conntrack -D -p tcp -s 10.244.1.2 --sport 5000"],
        );
    }
}
