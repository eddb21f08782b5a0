//! NodePorts and load-balancer addresses, called from outside.

use lab::{Backend, Lab, WEB};
use serde_json::json;

fn with_load_balancer() -> (Lab, [std::net::SocketAddr; 2]) {
    let (lab, addresses) = (
        Lab::new(),
        ["203.0.113.7:80", "[fd99::7]:80"]
            .map(|address| address.parse::<std::net::SocketAddr>().unwrap()),
    );
    lab.edit(WEB, |service| service.ingress = addresses.map(|address| address.ip()).into());
    lab.outside.sh("ip route add 203.0.113.7 via 192.168.50.11; ip route add fd99::7 via fd50::11");
    (lab, addresses)
}

#[test]
fn a_node_port_is_delivered_and_a_closed_port_is_not_the_nodes_fault() {
    let lab = Lab::new();
    for (node, number) in [(&lab.n1, 11), (&lab.n2, 12)] {
        let mut trace = lab.start(node, "trace --from external");
        let closed = lab.call(&lab.outside, &Backend::host(number).port(30081), "").failed();
        let _calls = ["", "--udp"]
            .map(|how| lab.call(&lab.outside, &Backend::host(number).port(30080), how).answered());
        trace.wait_for_flows(4, "outcome", "delivered");
        let run = trace.finds(closed, "backend_refused", &[":30081", r#""scope":"service""#]);
        let served =
            |flow: &&serde_json::Value| flow["service"] == WEB.0 && !flow["backend"].is_null();
        assert_eq!(
            (run.flows.values().filter(served).count(), run.status()),
            (4, "healthy"),
            "{run}"
        );
    }
}

#[test]
fn a_node_port_or_load_balancer_address_without_its_rule() {
    let (lab, addresses) = with_load_balancer();
    lab.edit(WEB, |service| service.missing_on = vec!["n1"]);
    lab.trace(&lab.n1).finds(
        lab.call(&lab.outside, &Backend::host(11).port(30080), ""),
        "frontend_not_translated",
        &["NodePort", "arrived on eth0"],
    );
    lab.trace(&lab.n1).finds(
        lab.call(&lab.outside, &addresses, ""),
        "frontend_not_translated",
        &["load-balancer address", "arrived on eth0"],
    );
}

#[test]
fn a_local_external_policy_and_source_ranges_are_honoured() {
    let (lab, addresses) = with_load_balancer();
    let drop = "$iptables -t raw -I PREROUTING -p tcp -m multiport --dports 80,30080 -j DROP";
    lab.edit(WEB, |service| {
        service.spec = json!({"loadBalancerSourceRanges": ["198.51.100.0/24"]})
    });
    lab.n1.sh_both(drop);
    lab.trace(&lab.n1).finds(
        lab.call(&lab.outside, &addresses, ""),
        "policy_drop",
        &["198.51.100.0/24"],
    );
    lab.edit(WEB, |service| service.spec = json!({"externalTrafficPolicy": "Local"}));
    lab.trace(&lab.n1).finds(
        lab.call(&lab.outside, &Backend::host(11).port(30080), ""),
        "no_endpoints",
        &["externalTrafficPolicy: Local"],
    );
}

#[test]
fn a_load_balancer_address_may_leave_untranslated() {
    let (lab, addresses) = with_load_balancer();
    lab.edit(WEB, |service| service.missing_on = vec!["n1"]);
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &addresses, ""), "no_reply", &[]);
    lab.fabric.sh("ip address add 203.0.113.7 dev lo; ip address add fd99::7 dev lo");
    let _balancer = lab::Server::tcp(&lab.fabric, "[::]:80", "balancer");
    let trace = lab.trace(&lab.n1);
    let _calls = lab.call(&lab.client, &addresses, "").answered();
    trace.stays_quiet(2, "delivered");
}

#[test]
fn a_client_cabled_straight_to_the_node_is_no_pod() {
    let (lab, client) = (Lab::new(), lab::Namespace::new());
    lab.n1.sh(&format!(
        "ip link add edge up type veth peer eth0 netns {}; ip address add 198.51.100.1/24 dev edge",
        client.pid()
    ));
    client.sh("ip address add 198.51.100.2/24 dev eth0; ip link set eth0 up; ip route add default via 198.51.100.1");
    let trace = lab.start(&lab.n1, "trace --from external");
    let _call = lab.call(&client, &["198.51.100.1:30080".parse().unwrap()], "").answered();
    assert_eq!(trace.stays_quiet(1, "delivered").flows[&1]["client"], "external");
}
