//! Routes that are missing, wrong or circular, and the settings that stop forwarding.

use lab::{API, LOCAL, Lab, WEB, machine::with_reasons_or};

#[test]
fn forwarding_is_off() {
    let lab = Lab::new();
    for node in [&lab.n1, &lab.n2] {
        node.sh("sysctl -qw net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0");
    }
    let runs = [(&lab.n1, &lab.client), (&lab.n2, &lab.caller)]
        .map(|(node, pod)| (lab.trace(node), lab.call(pod, &API.both(), "")));
    for (trace, calls) in runs {
        trace.finds(
            calls,
            "forwarding_disabled",
            &["net.ipv4.ip_forward = 0", "net.ipv6.conf.all.forwarding = 0"],
        );
    }
}

#[test]
fn forwarding_is_off_on_one_interface() {
    let lab = Lab::new();
    lab.n2.sh("sysctl -qw net.ipv4.conf.flannel/1.forwarding=0");
    lab.trace(&lab.n2).finds(
        lab.call(&lab.caller, &LOCAL.v4(), ""),
        "forwarding_disabled",
        &["flannel/1.forwarding"],
    );
}

#[test]
fn strict_rp_filter_with_the_way_back_elsewhere() {
    let lab = Lab::new();
    // On n2 the pod's ARP is refused as well. On n1 its gateway's MAC is known, so its SYN is.
    lab.n2.sh(
        "sysctl -qw net.ipv4.conf.veth2.rp_filter=1; ip route replace 10.244.2.2 via 192.168.50.1",
    );
    lab.n1.sh("sysctl -qw net.ipv4.conf.all.rp_filter=1; ip route add 10.244.1.2 via 192.168.50.1
        ip neigh replace 10.244.1.2 dev cni0 lladdr 02:00:00:00:00:99");
    lab.client.sh("ip neigh replace 10.244.1.1 dev eth0 lladdr 02:00:00:00:02:01");
    let bridged = (lab.trace(&lab.n1), lab.call(&lab.client, &API.v4(), ""));
    lab.finds_without_gateway(
        &lab.n2,
        || lab.call(&lab.caller, &API.v4(), ""),
        "rp_filter",
        &[
            "conf.veth2.rp_filter = 1",
            "reverse route to 10.244.2.2: 10.244.2.2/32 via 192.168.50.1",
        ],
    );
    bridged.0.finds(bridged.1, "rp_filter", &["conf.all.rp_filter = 1", "cni0"]);
}

#[test]
fn rp_filter_looks_the_way_back_up_with_the_packets_mark() {
    let lab = Lab::new();
    lab.n2.sh("sysctl -qw net.ipv4.conf.all.rp_filter=1 net.ipv4.conf.all.src_valid_mark=1
        ip route add default via 192.168.50.1 table 51; ip rule add fwmark 0x200 lookup 51
        iptables -t mangle -A PREROUTING -i veth2 -j MARK --set-mark 0x200");
    let said = ["src_valid_mark = 1", "default via 192.168.50.1 dev eth0 table 51", "fwmark 0x200"];
    lab.trace(&lab.n2).finds(lab.call(&lab.caller, &API.v4(), ""), "rp_filter", &said);
}

#[test]
fn a_backend_has_no_route_or_one_that_rejects() {
    let lab = Lab::new();
    for (kind, from, node, vip) in [
        ("blackhole", &*lab.client, &lab.n1, WEB),
        ("unreachable", &lab.caller, &lab.n2, LOCAL),
        ("prohibit", &lab.n1, &lab.n1, WEB),
    ] {
        let peer = 3 - node.number;
        node.sh_both(&format!("$ip route replace {kind} $(pick 10.244.{peer}.3 fd44:{peer}::3)"));
        let trace = lab.start(node, &format!("trace --to {}", vip.0));
        trace.finds(
            lab.call(from, &vip.both(), ""),
            "no_route",
            &[&format!("no route to 10.244.{peer}.3"), kind],
        );
    }
    lab.n2.sh_both("$ip route flush root $(pick 10.244.1.0/24 fd44:1::/64); $ip route del default");
    lab.trace(&lab.n2).finds(
        lab.call(&lab.caller, &LOCAL.both(), ""),
        "no_route",
        &["no route covers fd44:1::3"],
    );
}

#[test]
fn connect_has_no_route_to_the_vip() {
    let lab = Lab::new();
    for place in [&*lab.n1, &*lab.client] {
        place.sh_both("$ip route del default");
    }
    let [host, pod] = [("host", &*lab.n1), ("shop/client", &*lab.client)].map(|(name, from)| {
        (lab.start(&lab.n1, &format!("trace --from {name}")), lab.call(from, &WEB.both(), ""))
    });
    host.0.finds(host.1, "no_route", &["n1 has no route to 10.96.0.80", "before any NAT"]);
    pod.0.finds(pod.1, "no_route", &["pod shop/client has no route to fd96::50"]);
}

#[test]
fn a_peers_route_is_deleted_during_the_run() {
    let lab = Lab::new();
    let trace = lab.trace(&lab.n1);
    lab.n1.sh_both("$ip route del $(pick 10.244.2.0/24 fd44:2::/64)");
    trace.finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "wrong_route",
        &[
            "default via 192.168.50.1 dev eth0 table main",
            "just before: route `10.244.2.0/24",
            "was removed",
        ],
    );
}

#[test]
fn one_peer_is_routed_unlike_the_others() {
    let lab = Lab::new();
    lab.list_third_node();
    lab.n1.sh_both(
        "$ip route del $(pick 10.244.2.0/24 fd44:2::/64)
        $ip route add $(pick 10.244.3.0/24 fd44:3::/64) via $(pick 192.168.50.13 fd50::13)",
    );
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "wrong_route",
        &["n3 by `10.244.3.0/24 via 192.168.50.13", "\"certain\":true"],
    );
}

#[test]
fn a_policy_rule_sends_pods_into_a_vpn() {
    let lab = Lab::new();
    lab.n1.sh("ip tuntap add vpn0 mode tun; ip link set vpn0 up");
    let _reader = lab.n1.spawn("socat -u TUN,tun-name=vpn0,iff-no-pi OPEN:/dev/null");
    lab::wait_for("the VPN", || lab.n1.sh("ip link show vpn0").contains("LOWER_UP"));
    lab.n1.sh_both("$ip route add default dev vpn0 table 52; $ip rule add priority 5270 to $(pick 10.244.2.0/24 fd44:2::/64) lookup 52");
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "wrong_route",
        &["default dev vpn0 table 52", "5270: from all to 10.244.2.0/24 lookup 52"],
    );
}

#[test]
fn the_receiving_node_has_lost_the_way_back() {
    let lab = Lab::new();
    lab.n2.sh_both("$ip route del $(pick 10.244.1.0/24 fd44:1::/64)");
    lab.trace(&lab.n2).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "wrong_route",
        &["10.244.1.2 on n1"],
    );
}

#[test]
fn two_routes_point_at_each_other() {
    let lab = Lab::new();
    lab.n2.sh_both(
        "$ip route replace $(pick 10.244.2.3 fd44:2::3) via $(pick 192.168.50.11 fd50::11)",
    );
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "routing_loop",
        &["flannel.1 out -> eth0 out -> eth0 in"],
    );

    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab.fabric.sh_both(
        "$ip route add $(pick 10.96.0.0/12 fd96::/112) via $(pick 192.168.50.11 fd50::11)",
    );
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &API.both(), ""),
        "routing_loop",
        &["eth0 out -> eth0 in"],
    );
}

#[test]
fn other_drops_give_the_kernels_reason_and_function() {
    let lab = Lab::new();
    lab.n2.sh_both("$ip xfrm policy add dir fwd src $(pick 10.244.2.2 fd44:2::2) action block");
    lab.client.sh("sysctl -qw net.ipv4.ip_default_ttl=1 net.ipv6.conf.eth0.hop_limit=1");
    let [policy, ttl] = [(&lab.n2, &lab.caller, LOCAL), (&lab.n1, &lab.client, API)]
        .map(|(node, pod, vip)| (lab.trace(node), lab.call(pod, &vip.both(), "")));
    policy.0.finds(
        policy.1,
        "kernel_drop",
        &with_reasons_or(
            ["XFRM_POLICY in ip_forward", "ip xfrm policy"],
            ["no reason given", "in ip_forward"],
        ),
    );
    ttl.0.finds(
        ttl.1,
        "kernel_drop",
        &[
            with_reasons_or("IP_INHDR in ip_forward", "in ip_forward"),
            "TTL has run out",
            "ip_default_ttl = 1 in pod shop/client",
        ],
    );
}

#[test]
fn a_udp_call_has_no_route_to_the_vip() {
    let lab = Lab::new();
    lab.client.sh_both("$ip route del default");
    let trace = lab.trace(&lab.n1);
    let mut calls = lab.call(&lab.client, &lab::DNS.both(), "--dns example.com");
    // Programs connect a UDP socket only to learn their own address, too.
    let _sends_nothing = lab.call(&lab.web1, &WEB.both(), "--udp --times 0");
    calls = calls.failed();
    assert_eq!(trace.finds(calls, "no_route", &["pod shop/client"]).flows.len(), 2);
}

#[test]
fn one_aggregate_route_for_all_pods_is_not_wrong() {
    let lab = Lab::new();
    lab.list_third_node();
    lab.n1.sh("ip link del flannel.1");
    lab.n1
        .sh_both("$ip route add $(pick 10.244.0.0/16 fd44::/16) via $(pick 192.168.50.1 fd50::1)");
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "no_reply", &[]);
}

#[test]
fn a_gateway_by_proxy_arp_goes_with_forwarding() {
    let lab = Lab::new();
    lab.n2.sh("ip -4 address del 10.244.2.1/32 dev veth2; ip route replace 10.244.2.2 dev veth2; sysctl -qw net.ipv4.conf.veth2.proxy_arp=1 net.ipv4.ip_forward=0");
    lab.caller.sh("ip route replace default via 169.254.1.1 dev eth0 onlink");
    lab.finds_without_gateway(
        &lab.n2,
        || lab.call(&lab.caller, &API.v4(), ""),
        "forwarding_disabled",
        &["ip_forward = 0"],
    );
}
