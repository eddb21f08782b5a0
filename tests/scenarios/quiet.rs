//! Healthy oddities. A false alarm gets a monitor uninstalled.

use std::time::Duration;

use lab::{API, Backend, DNS, LOCAL, Lab, Server, Service, Vip, WEB, wait_for};
use serde_json::json;
use simple_dns::RCODE;

/// Long enough for every timeout to pass, so that a false alarm would have been raised.
const LONG: &str = "trace --duration 6s";

#[track_caller]
fn assert_healthy(run: lab::Run) -> lab::Run {
    assert!(run.findings().is_empty() && run.verdict["failed"] == 0, "{run}");
    run.expect_end("healthy", 0);
    run
}

#[test]
fn a_node_local_cache_answers_the_vip_from_a_device_that_is_down() {
    let lab = Lab::new();
    lab.n1.sh("ip link add kube-ipvs0 type bridge");
    lab.n1.sh_both("$ip address add $(pick 10.96.0.10 fd96::a) dev lo; $ip address add $(pick 10.96.0.80 fd96::50) dev kube-ipvs0
        $iptables -t raw -A PREROUTING -p udp --dport 53 -j NOTRACK; $iptables -t raw -A OUTPUT -p udp --sport 53 -j NOTRACK");
    let _caches =
        DNS.both().map(|vip| Server::dns(&lab.n1, &vip.to_string(), |_| Some(RCODE::NoError)));
    let trace = lab.start(&lab.n1, LONG);
    let _calls = [
        lab.call(&lab.client, &DNS.both(), "--dns example.com").answered(),
        lab.call(&lab.client, &WEB.both(), "").answered(),
    ];
    assert_eq!(assert_healthy(trace.wait()).flows.len(), 4);
}

#[test]
fn the_underlay_routes_pods_and_the_way_back_differs() {
    let lab = Lab::new();
    lab.n1.sh_both("$ip route del $(pick 10.244.2.0/24 fd44:2::/64)");
    lab.fabric.sh_both(
        "$ip route add $(pick 10.244.2.0/24 fd44:2::/64) via $(pick 192.168.50.12 fd50::12)",
    );
    let traces = [&lab.n1, &lab.n2].map(|node| lab.start(node, LONG));
    let _calls = ["", "--udp"].map(|how| lab.call(&lab.client, &WEB.both(), how).answered());
    for trace in traces {
        assert_healthy(trace.wait());
    }

    // There a dead pod is silence, and no wrong route.
    lab.web2.sh_both("$iptables -A INPUT -p tcp -j DROP");
    lab.n1.sh("ip link del flannel.1");
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "no_reply", &[]);
}

#[test]
fn every_kind_of_service_and_endpoint() {
    let lab = Lab::new();
    let draining = Backend {
        conditions: json!({"ready": false, "serving": true, "terminating": true}),
        ..lab.web2.backend.clone()
    };
    lab.add_services([
        Service {
            spec: json!({"clusterIP": "None", "clusterIPs": ["None"]}),
            ..Service::new(Vip("shop/headless", 90, 80), vec![lab.web1.backend.clone()])
        },
        Service::new(Vip("shop/draining", 91, 80), vec![draining]),
    ]);
    lab.add_object(json!({"kind": "Service", "metadata": {"namespace": "shop", "name": "alias"}, "spec": {"type": "ExternalName", "externalName": "example.com"}}));
    assert_healthy(lab.run(&lab.n1, "check"));
    assert_eq!(
        assert_healthy(lab.run(&lab.n1, "check --to shop/headless")).flows[&1]["dst"],
        "10.244.1.3:8080"
    );
}

#[test]
fn rules_lag_a_few_seconds_behind_a_change() {
    let lab = Lab::new();
    lab.edit(WEB, |service| service.rules = Some(vec![lab.web1.backend.clone()]));
    let trace = lab.start(&lab.n1, LONG);
    let _old = lab.call(&lab.client, &WEB.both(), "--count 3").answered();
    lab.edit(WEB, |service| service.rules = None);
    let _new = lab.call(&lab.client, &WEB.both(), "").answered();

    // A new Service is called before the node has its rules.
    let vip = Vip("shop/new", 90, 80);
    lab.add_services([Service {
        missing_on: vec!["n1"],
        ..Service::new(vip, vec![lab.web2.backend.clone()])
    }]);
    let _early = lab.call(&lab.client, &vip.both(), "--wait 300").failed();
    let run = trace.wait();
    assert!(run.findings().is_empty(), "{run}");
    run.expect_end("healthy", 0);
}

#[test]
fn one_way_udp_a_late_dns_reply_and_ping() {
    let lab = Lab::new();
    let _sink = Server::udp(&lab.web2, "[::]:8125", |_| None);
    let _slow = [5353, 5354].map(|port| {
        Server::dns(&lab.web2, &format!("[::]:{port}"), |_| {
            std::thread::sleep(Duration::from_millis(1300));
            Some(RCODE::NoError)
        })
    });
    let statsd = Vip("shop/statsd", 90, 8125);
    lab.add_services([Service {
        protocols: vec!["udp"],
        target_port: 8125,
        ..Service::new(statsd, vec![lab.web2.backend.clone()])
    }]);
    lab.edit(DNS, |service| service.target_port = 5353);
    let trace = lab.start(&lab.n1, LONG);
    let _calls = [
        lab.call(&lab.client, &statsd.both(), "--udp --times 25"),
        lab.call(&lab.client, &DNS.v4(), "--dns example.com --wait 100").failed(),
    ];
    lab.client.sh("ping -c1 -W1 10.96.0.80 || true");
    let run = assert_healthy(trace.wait());
    assert_eq!(run.flows.values().filter(|flow| flow["outcome"] == "sent").count(), 2);
    assert!(run.drops("NO_SOCKET") > 0, "{run}");
}

#[test]
fn resets_at_close_duplicates_a_retransmission_and_shaping() {
    let lab = Lab::new();
    lab.n1.sh("tc qdisc add dev flannel.1 root tbf rate 4mbit burst 4000 limit 6000
        nft add table inet acks; nft 'add chain inet acks c { type filter hook forward priority 0; tcp dport 8080 tcp flags == ack numgen inc mod 3 0 drop; }'
        nft add table inet once; nft 'add chain inet once c { type filter hook forward priority 0; tcp dport 6443 quota until 100 bytes drop; }'");
    let trace = lab.start(&lab.n1, LONG);
    let _calls = [
        lab.call(&lab.client, &WEB.both(), "--size 100000 --times 3 --wait 500").answered(),
        lab.call(&lab.client, &WEB.both(), "--udp --size 1300 --count 10 --times 10"),
        lab.call(&lab.client, &LOCAL.both(), "--say D --times 1 --wait 1 --reset").answered(),
        lab.call(&lab.client, &LOCAL.both(), "--say T --times 1 --wait 1").answered(),
        lab.call(&lab.client, &API.v4(), "").answered(),
    ];
    let run = assert_healthy(trace.wait());
    assert!(run.drops("QDISC") > 0 && run.verdict["retried"]["flows"].as_u64() > Some(0), "{run}");
}

#[test]
fn flooding_multicast_and_tcpdump() {
    let lab = Lab::new();
    let _bystander = lab.n1.pod("shop/bystander", 4);
    lab.n1.sh("for port in veth2 veth3; do bridge link set dev $port learning off; done; ip link set cni0 type bridge fdb_flush");
    let _tcpdump = lab.n1.spawn("tcpdump -Z root -i any -c 20 -w /dev/null tcp");
    wait_for("tcpdump", || lab.n1.sh("ss -0").lines().count() > 1);
    let trace = lab.start(&lab.n1, LONG);
    lab.client.sh("ping -c1 -W1 ff02::1%eth0; ping -c1 -W1 -b 10.244.1.255 || true");
    let _calls = ["", "--udp", "--udp --times 20"]
        .map(|how| [WEB, LOCAL].map(|vip| lab.call(&lab.client, &vip.both(), how).answered()));
    let run = assert_healthy(trace.wait());
    assert!(run.flows.len() == 12 && run.drops("OTHERHOST") > 0, "{run}");
}

#[test]
fn path_mtu_discovery_works_and_gso_packets_exceed_the_mtu() {
    let lab = Lab::new();
    lab.n1.sh("ip link set flannel.1 mtu 1300");
    let trace = lab.start(&lab.n1, LONG);
    let _calls = [WEB, LOCAL]
        .map(|vip| lab.call(&lab.client, &vip.both(), "--size 200000 --times 2").answered());
    let _datagrams = lab.call(&lab.web1, &WEB.both(), "--udp --size 1350 --times 5").answered();
    let run = assert_healthy(trace.wait());
    assert!(run.drops("PKT_TOO_BIG") > 0, "{run}");
}

#[test]
fn a_drop_policy_with_accept_rules_and_strict_rp_filter() {
    let lab = Lab::new();
    for node in [&lab.n1, &lab.n2] {
        node.sh("sysctl -qw net.ipv4.conf.all.rp_filter=1");
        node.sh_both("$iptables -P FORWARD DROP; for side in s d; do $iptables -A FORWARD -$side $(pick 10.244.0.0/16 fd44::/16) -j ACCEPT; done
            [ $v = 4 ] || ip6tables -A FORWARD -p icmpv6 -j ACCEPT");
    }
    for node in [&lab.n1, &lab.n2] {
        assert_healthy(lab.run(node, "check"));
    }
}

#[test]
fn pods_end_while_their_servers_are_still_sending() {
    let lab = Lab::new();
    let traces =
        [&lab.n1, &lab.n2].map(|node| lab.start(node, "trace --duration 12s --from shop/*"));
    let _calls = [&lab.client, &lab.caller]
        .map(|pod| lab.call(pod, &API.both(), "--say T --times 1 --wait 20000").answered());
    let _others = [&lab.web1, &lab.web2].map(|pod| lab.call(pod, &API.both(), "").answered());
    for node in [&lab.n1, &lab.n2] {
        node.sh("ip link del veth2");
    }
    lab.n1.sh("ip neigh flush dev cni0");
    for run in traces.map(lab::Tracer::wait) {
        assert!(run.findings().is_empty() && run.status() == "healthy", "{run}");
    }
}
