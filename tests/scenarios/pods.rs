//! Faults in a pod's own namespace: a second network, a duplicate address, and no free port.

use lab::{API, Backend, DNS, LOCAL, Lab, Pod, WEB};

/// Gives the client a macvlan interface on `parent`'s eth0.
fn with_second_network(lab: &Lab, parent: &lab::Namespace) {
    parent.ip(&format!(
        "link add net1 link eth0 netns {} type macvlan mode bridge",
        lab.client.pid()
    ));
    lab.client.sh_both(
        "ip link set net1 up; $ip address add $(pick 192.168.50.77/24 fd50::77/64) dev net1
        $ip route replace default via $(pick 192.168.50.1 fd50::1) dev net1",
    );
}

#[test]
fn a_second_network_has_the_pods_default_route() {
    // The node sees the packets only if the second network is on one of its own interfaces.
    for is_on_node in [true, false] {
        let lab = Lab::new();
        with_second_network(&lab, if is_on_node { &lab.n1 } else { &lab.outside });
        let said = [
            "pod shop/client",
            "macvlan interface net1",
            "default via 192.168.50.1 dev net1",
            "default via fd50::1",
            r#""scope":"pod""#,
        ];
        lab.trace(&lab.n1).finds(
            lab.call(&lab.client, &WEB.both(), ""),
            "pod_bypasses_node",
            &said,
        );
        lab.trace(&lab.n1).finds(
            lab.call(&lab.client, &DNS.both(), "--dns example.com"),
            "pod_bypasses_node",
            &said,
        );
        lab.run(&lab.n1, "check --from shop/client").expect("pod_bypasses_node", &said);
        lab.run(&lab.n1, "check").expect_end("healthy", 0);
    }
}

#[test]
fn a_second_network_with_a_route_for_services_is_fine() {
    let lab = Lab::new();
    with_second_network(&lab, &lab.n1);
    lab.client.sh_both(
        "for range in $(pick '10.96.0.0/12 10.244.0.0/16' 'fd96::/112 fd44::/16'); do
        $ip route add $range via $(pick 10.244.1.1 fd44:1::1) dev eth0; done",
    );
    lab.run(&lab.n1, "check --from shop/client").expect_end("healthy", 0);
    lab.edit(WEB, |web| web.missing_on = vec!["n1"]);
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "vip_not_translated", &[]);
}

/// Starts a pod on n2 that has web2's addresses, and serves nothing on port 9000.
fn twin_of_web2(lab: &Lab) -> Pod {
    let twin = lab.n2.pod("shop/twin", 7);
    twin.sh_both("$ip address flush dev eth0 scope global; $ip address add $(pick 10.244.2.3/32 fd44:2::3/128) dev eth0
        $ip route replace default via $(pick 10.244.2.1 fd44:2::1) dev eth0 onlink");
    twin
}

const TO_TWIN: &str = "$ip route replace $(pick 10.244.2.3 fd44:2::3) dev veth7";

#[test]
fn two_pods_have_one_address_and_the_wrong_one_gets_the_packets() {
    let lab = Lab::new();
    let (_twin, _server) = (twin_of_web2(&lab), lab::Server::tcp(&lab.web2, "[::]:9000", "web2"));
    lab.list_pod(&Backend { pod: Some("shop/twin".into()), ..lab.web2.backend.clone() });
    lab.n2.sh_both(TO_TWIN);
    let said =
        ["shop/web2", "shop/twin", "10.244.2.3", "fd44:2::3", "behind veth7", r#""scope":"node""#];
    // It makes no difference whether the wrong pod answers or refuses.
    for port in [8080, 9000] {
        lab.edit(WEB, |web| web.target_port = port);
        lab.trace(&lab.n2).finds(
            lab.call(&lab.caller, &WEB.both(), ""),
            "duplicate_address",
            &said,
        );
    }
    let said = ["shop/web2", "shop/twin", r#""scope":"network""#];
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "duplicate_address", &said);
}

#[test]
fn a_leftover_namespace_matters_only_once_it_gets_the_packets() {
    let lab = Lab::new();
    let twin = twin_of_web2(&lab);
    let trace = lab.trace(&lab.n2);
    lab.call(&lab.caller, &WEB.both(), "").answered();
    trace.stays_quiet(2, "delivered");
    lab.n2.sh_both(TO_TWIN);
    twin.sh_both("$iptables -I INPUT -p tcp -j REJECT --reject-with tcp-reset");
    let said = ["behind veth3 and veth7"];
    lab.trace(&lab.n2).finds(lab.call(&lab.caller, &WEB.both(), ""), "duplicate_address", &said);
    // Its replies go astray too.
    lab.trace(&lab.n2).finds(lab.call(&lab.web2, &LOCAL.both(), ""), "duplicate_address", &said);
}

#[test]
fn a_pod_has_used_up_its_local_ports() {
    let lab = Lab::new();
    lab.client.sh("sysctl -qw net.ipv4.ip_local_port_range='40000 40009'");
    let trace = lab.trace(&lab.n1);
    let _leaked =
        lab.call(&lab.client, &WEB.both(), "--count 10 --times 1 --wait 60000").answered();
    // TCP uses each port again for another destination.
    lab.call(&lab.client, &API.both(), "").answered();
    trace.stays_quiet(22, "delivered");

    let said = [
        "pod shop/client",
        "40000-40009",
        "lab-client (pid",
        "10 sockets in state ESTAB to 10.96.0.80:80",
        r#""scope":"pod""#,
        r#""certain":true"#,
    ];
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), "").failed(),
        "ports_exhausted",
        &said,
    );
    let _bound = lab.call(&lab.client, &WEB.v4(), "--udp --count 10 --times 250").answered();
    let trace = lab.trace(&lab.n1);
    trace.finds(
        lab.call(&lab.client, &DNS.both(), "--dns example.com").failed(),
        "ports_exhausted",
        &["EAGAIN"],
    );
}
