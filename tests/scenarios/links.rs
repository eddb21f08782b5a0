//! Faults below IP: neighbours, MACs, hairpin, MTUs and queues.

use lab::{API, LOCAL, Lab, WEB};
use nix::sys::signal::Signal;

#[test]
fn a_peer_or_a_gateway_answers_no_arp() {
    let lab = Lab::new();
    lab.fabric.sh("ip link set port10 down; ip link set port12 down");
    let [direct, tunnelled] = [API, WEB].map(|vip| {
        (
            lab.start(&lab.n1, &format!("trace --to {}", vip.0)),
            lab.call(&lab.client, &vip.both(), ""),
        )
    });
    direct.0.finds(
        direct.1,
        "neighbor_failed",
        &["192.168.50.10 answers no ARP on eth0", "fd50::10 answers no neighbour discovery"],
    );
    tunnelled.0.finds(tunnelled.1, "neighbor_failed", &["192.168.50.12 (node n2)", "eth0"]);
}

#[test]
fn a_next_hop_is_not_blamed_for_a_packet_that_waited_for_an_earlier_one() {
    let lab = Lab::new();
    lab.n1.set("ipv4/neigh/eth0/mcast_solicit=1000 ipv6/neigh/eth0/mcast_solicit=1000");
    let (backend, silent) = ("$(pick 10.244.2.3 fd44:2::3)", "$(pick 192.168.50.99 fd50::99)");
    for change in [
        format!("replace {backend} via $(pick 192.168.50.12 fd50::12)"),
        format!("del {backend}"),
        format!("replace unreachable {backend}"),
    ] {
        lab.n1.sh_both(&format!("$ip route replace {backend} via {silent}"));
        let trace = lab.trace(&lab.n1);
        // So it cannot look at the route before that has changed.
        trace.signal(Signal::SIGSTOP);
        let calls = lab.call(&lab.client, &WEB.both(), "--wait 300").failed();
        // Flushing fails the entries, and so drops the packets that wait for them.
        lab.n1.sh_both(&format!("$ip route {change}; $ip neigh flush to {silent}"));
        trace.signal(Signal::SIGCONT);
        let run = trace.finds(calls, "neighbor_failed", &["a next hop toward", "eth0 in time"]);
        assert_eq!(run.finding("neighbor_failed")["certain"], false, "{run}");
    }
}

#[test]
fn a_pod_cannot_resolve_its_gateway() {
    let lab = Lab::new();
    lab.n1.sh("ip address flush dev cni0 scope global");
    lab.finds_without_gateway(
        &lab.n1,
        || lab.call(&lab.client, &API.both(), ""),
        "neighbor_failed",
        &["10.244.1.1", "pod shop/client"],
    );
}

#[test]
fn a_tunnel_devices_mac_changes() {
    let lab = Lab::new();
    let (receiver, client) = (
        lab.start(&lab.n2, "trace --from external"),
        lab.start(&lab.n2, "trace --from shop/caller"),
    );
    lab.n2.sh("ip link set flannel.1 address 02:00:00:00:01:77
        for ip in 10.244.1.0 fd44:1::; do ip neigh replace $ip lladdr 02:00:00:00:01:01 dev flannel.1; done");
    let (arriving, returning) =
        (lab.call(&lab.client, &WEB.both(), ""), lab.call(&lab.caller, &LOCAL.both(), ""));
    receiver.finds(
        arriving,
        "wrong_mac",
        &["02:00:00:00:01:02", "02:00:00:00:01:77", "changed its MAC", "# on n1"],
    );
    client.finds(returning, "wrong_mac", &["02:00:00:00:01:02", "02:00:00:00:01:77"]);
}

#[test]
fn a_pod_pins_the_wrong_gateway_mac() {
    let lab = Lab::new();
    lab.n1.sh(
        "sysctl -qw net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0",
    );
    let runs = [(&lab.n1, &lab.client, "02:00:00:00:02:01"), (&lab.n2, &lab.caller, "veth2")].map(|(node, pod, real)| {
        pod.sh_both(&format!("$ip neigh replace $(pick 10.244.{0}.1 fd44:{0}::1) dev eth0 lladdr 02:00:00:00:00:99", node.number));
        (lab.trace(node), lab.call(pod, &API.both(), ""), real)
    });
    for (trace, calls, real) in runs {
        trace.finds(calls, "wrong_mac", &["02:00:00:00:00:99", real]);
    }
}

#[test]
fn a_pod_with_no_address_yet_is_not_named_for_a_flooded_frame() {
    let lab = Lab::new();
    lab.client.ip("address flush dev eth0 scope global");
    lab.n1.sh_both(
        "$ip neigh replace $(pick 10.244.1.3 fd44:1::3) lladdr 02:00:00:00:09:08 dev cni0",
    );
    let trace = lab.trace(&lab.n1);
    trace.finds(lab.call(&lab.n1, &LOCAL.both(), ""), "wrong_mac", &["frames for pod shop/web1"]);
}

#[test]
fn a_pod_calls_itself_with_hairpin_off() {
    let lab = Lab::new();
    let trace = lab.trace(&lab.n1);
    let _works = lab.call(&lab.web1, &LOCAL.both(), "").answered();
    trace.stays_quiet(2, "delivered");
    lab.n1.sh("bridge link set dev veth3 hairpin off");
    lab.trace(&lab.n1).finds(
        lab.call(&lab.web1, &LOCAL.both(), ""),
        "hairpin_blocked",
        &["port veth3"],
    );
}

#[test]
fn a_narrow_link_on_the_node_with_its_icmp_blocked() {
    let lab = Lab::new();
    lab.n1.sh("ip link set flannel.1 mtu 1280
        iptables -I OUTPUT -p icmp -j DROP; ip6tables -I OUTPUT -p icmpv6 --icmpv6-type packet-too-big -j DROP");
    let run = lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), "--size 20000 --times 1"),
        "mtu_black_hole",
        &["1450 bytes", "flannel.1 has MTU 1280", "\"scope\":\"node\""],
    );
    assert!(run.flows.values().all(|flow| flow["outcome"] == "stalled"), "{run}");
}

#[test]
fn a_veth_that_is_narrower_than_its_pod() {
    let lab = Lab::new();
    lab.n2.sh("ip link set veth2 mtu 1300");
    lab.trace(&lab.n2).finds(
        lab.call(&lab.caller, &LOCAL.both(), "--size 1370 --times 1"),
        "mtu_black_hole",
        &["veth2 has MTU 1300"],
    );
}

#[test]
fn a_narrow_fabric_is_the_networks_fault() {
    let lab = Lab::new();
    lab.fabric.sh("nft add table bridge f; nft 'add chain bridge f c { type filter hook forward priority 0; meta length > 1300 drop; }'");
    let trace = lab.trace(&lab.n1);
    trace.finds(
        lab.call(&lab.client, &WEB.both(), "--size 20000 --times 1"),
        "mtu_black_hole",
        &["1450 bytes", "\"scope\":\"network\""],
    );
    let receiver = lab.trace(&lab.n2);
    receiver.finds(
        lab.call(&lab.client, &WEB.both(), "--say D --times 1"),
        "mtu_black_hole",
        &["10.244.1.2", "\"scope\":\"network\""],
    );
}

#[test]
fn a_queue_that_stops_new_flows() {
    let lab = Lab::new();
    let _resolved = lab.call(&lab.client, &API.both(), "").answered();
    lab.n1.sh("tc qdisc add dev eth0 root tbf rate 8bit burst 64 limit 1");
    lab.n2.sh("tc qdisc add dev flannel.1 root pfifo limit 0");
    let [tbf, fifo] = [(&lab.n1, &lab.client, API), (&lab.n2, &lab.caller, LOCAL)]
        .map(|(node, pod, vip)| (lab.trace(node), lab.call(pod, &vip.both(), "")));
    tbf.0.finds(tbf.1, "queue_drop", &["tbf qdisc on eth0"]);
    fifo.0.finds(fifo.1, "queue_drop", &["pfifo qdisc on flannel.1"]);
}

#[test]
fn a_queue_inside_the_pod() {
    let lab = Lab::new();
    let _resolved = lab.call(&lab.client, &API.both(), "").answered();
    lab.client.sh("tc qdisc add dev eth0 root pfifo limit 0");
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &API.both(), ""),
        "queue_drop",
        &["in pod shop/client"],
    );
}
