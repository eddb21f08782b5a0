//! Faults of a Service or its backends, and beyond the node. None of them is the node's.

use std::time::Duration;

use lab::{API, Backend, LOCAL, Lab, Server, Vip, WEB, wait_for};
use serde_json::json;

#[test]
fn a_service_with_no_ready_endpoint() {
    let lab = Lab::new();
    lab.edit(WEB, |service| {
        (service.endpoints[0].conditions, service.rules) =
            (json!({"ready": false}), Some(Vec::new()))
    });
    let (iptables, nftables) = (lab.trace(&lab.n1), lab.trace(&lab.n2));
    iptables
        .finds(
            lab.call(&lab.client, &WEB.both(), ""),
            "no_endpoints",
            &["no ready endpoint for port 80", "shop/web2"],
        )
        .expect_end("unknown", 1);
    nftables.finds(
        lab.call(&lab.caller, &WEB.both(), "--udp"),
        "no_endpoints",
        &["\"scope\":\"service\""],
    );
}

#[test]
fn a_local_traffic_policy_with_no_endpoint_here() {
    let lab = Lab::new();
    lab.edit(WEB, |service| {
        (service.spec, service.missing_on) = (json!({"internalTrafficPolicy": "Local"}), vec!["n1"])
    });
    lab.n1.sh_both("$iptables -I FORWARD -d $(pick 10.96.0.80 fd96::50) -j DROP");
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "no_endpoints",
        &["internalTrafficPolicy: Local", "are on: n2"],
    );
}

#[test]
fn a_port_or_an_address_that_no_service_has() {
    let lab = Lab::new();
    let [port, address] = ["--to shop/web", "--from shop/web1"]
        .map(|filter| lab.start(&lab.n1, &format!("trace {filter}")));
    let calls = [
        lab.call(&lab.client, &Vip("", 80, 81).both(), ""),
        lab.call(&lab.web1, &Vip("", 77, 80).both(), ""),
    ];
    let [wrong_port, unowned] = calls;
    port.finds(wrong_port, "no_such_port", &["no port 81/tcp", "80/tcp, 80/udp"]);
    address.finds(unowned, "no_such_port", &["no Service owns it"]);
}

#[test]
fn a_wrong_target_port_or_a_server_on_localhost() {
    let lab = Lab::new();
    let _localhost = Server::tcp(&lab.web1, "127.0.0.1:9000", "web1");
    [WEB, LOCAL].into_iter().for_each(|vip| lab.edit(vip, |service| service.target_port = 9000));
    for (vip, how, phrase) in [
        (LOCAL, "", "listens on: 127.0.0.1:9000, [::]:8080"),
        (LOCAL, "--udp", "[::]:8080"),
        (WEB, "", "shop/web2"),
        (WEB, "--udp", "port-unreachable"),
    ] {
        let run = lab.trace(&lab.n1).finds(
            lab.call(&lab.client, &vip.both(), how),
            "backend_refused",
            &[phrase],
        );
        assert!(run.flows.values().all(|flow| flow["outcome"] == "refused"), "{run}");
    }
}

#[test]
fn a_listed_endpoint_whose_pod_is_gone() {
    let lab = Lab::new();
    lab.n1.sh("ip link del veth3");
    lab.edit(WEB, |service| service.endpoints = vec![Backend::at(2, 9)]);
    let (bridged, routed) = (lab.trace(&lab.n1), lab.trace(&lab.n2));
    let (gone, never_there) =
        (lab.call(&lab.client, &LOCAL.both(), ""), lab.call(&lab.caller, &WEB.both(), ""));
    bridged.finds(gone, "backend_unreachable", &["shop/web1"]);
    routed.finds(never_there, "backend_unreachable", &["shop/pod-2-9"]);
}

#[test]
fn a_backend_that_does_not_accept() {
    let lab = Lab::new();
    let _servers =
        [&*lab.web1, &*lab.n2].map(|place| Server::never_accepting(place, "[::]:9000", 1));
    lab.edit(LOCAL, |service| service.target_port = 9000);
    lab.edit(API, |api| (api.target_port, api.endpoints) = (9000, vec![Backend::host(12)]));
    let _filling = [(&lab.client, LOCAL), (&lab.caller, API)]
        .map(|(from, vip)| lab.call(from, &vip.both(), "--wait 300").answered());
    let (pod, host) = (lab.trace(&lab.n1), lab.trace(&lab.n2));
    let (to_pod, to_host) =
        (lab.call(&lab.client, &LOCAL.both(), ""), lab.call(&lab.caller, &API.both(), ""));
    pod.finds(to_pod, "backend_overloaded", &["holds 2 connections", "backlog of 1"]);
    host.finds(to_host, "backend_overloaded", &["holds 2 connections"]);
}

#[test]
fn another_hosts_firewall_answers() {
    let lab = Lab::new();
    lab.outside.sh("nft add table inet f; nft 'add chain inet f i { type filter hook input priority 0; tcp dport 6443 reject with icmpx admin-prohibited; }'");
    lab.n2.sh_both("$iptables -I FORWARD -p tcp --dport 8080 -j REJECT");
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &API.both(), ""),
        "rejected_remotely",
        &["192.168.50.10", "admin-prohibited", "code 13"],
    );
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "rejected_remotely",
        &["(on n2)", "port-unreachable"],
    );
}

#[test]
fn silence_beyond_the_node() {
    let lab = Lab::new();
    lab.fabric.sh("nft add table bridge f; nft 'add chain bridge f c { type filter hook forward priority 0; udp dport 8472 drop; tcp dport 6443 drop; }'");
    let [tunnelled, plain] = [WEB, API].map(|vip| {
        (
            lab.start(&lab.n1, &format!("trace --to {}", vip.0)),
            lab.call(&lab.client, &vip.both(), ""),
        )
    });
    tunnelled
        .0
        .finds(tunnelled.1, "no_reply", &["UDP port 8472", "viptrace trace --to", "# on n2"])
        .expect_end("unknown", 1);
    plain.0.finds(plain.1, "no_reply", &["192.168.50.10:6443", "\"scope\":\"network\""]);
}

#[test]
fn a_backend_exits_and_its_endpoint_is_removed_two_seconds_later() {
    for is_local in [false, true] {
        let lab = Lab::new();
        let pod = if is_local { &lab.web1 } else { &lab.web2 };
        let server = Server::tcp(pod, "[::]:9000", "brief");
        lab.edit(WEB, |web| (web.endpoints, web.target_port) = (vec![pod.backend.clone()], 9000));
        let mut trace = lab.trace(&lab.n1);
        lab.call(&lab.client, &WEB.both(), "").answered();
        drop(server);
        lab.call(&lab.client, &WEB.both(), "--count 3").failed();
        trace.wait_for_flows(6, "cause", "backend_refused");
        std::thread::sleep(Duration::from_secs(2));
        lab.edit(WEB, |web| web.endpoints = vec![lab.caller.backend.clone()]);
        let _successor = Server::tcp(&lab.caller, "[::]:9000", "successor");
        // Its flows are named again once viptrace has read the new list.
        wait_for("the new endpoint to be known", || {
            lab.call(&lab.client, &WEB.v4(), "").answered();
            trace.recorded_so_far().to_string().contains("was removed")
        });
        let run = trace.stop();
        run.expect(
            "backend_refused",
            &[pod.backend.pod.as_deref().unwrap(), "still listed when it refused"],
        );
        assert_eq!(run.finding("backend_refused")["scope"], "service");
        assert_eq!(run.verdict["failed_split"]["in_finding"], 6, "{run}");
        let line = run.last_line();
        assert!(
            line.starts_with(
                "n1: FLOWS FAILED  backend_refused on 1 of 1 Services, for the Service's owner"
            ),
            "{line}"
        );
        run.expect_end("healthy", 1);
    }
}

#[test]
fn a_pod_on_a_peer_ends_before_its_endpoint_is_removed() {
    let lab = Lab::new();
    lab.n2.sh_both(
        "ip link del veth3 || true; $ip route add blackhole $(pick 10.244.2.0/24 fd44:2::/64)",
    );
    let mut trace = lab.trace(&lab.n1);
    let calls = lab.call(&lab.client, &WEB.both(), "");
    trace.wait_for_flows(2, "cause", "no_reply");
    lab.relist(WEB, vec![lab.caller.backend.clone()]);
    trace.finds(calls, "backend_unreachable", &["shop/web2", "still listed"]);
}
