//! Other ways between nodes than VXLAN, and other ways to pods than veth.

use std::process::Command;

use lab::{API, Backend, DNS, Lab, Namespace, Run, WEB};

/// Runs `script` on both nodes, with `$n` the node's number and `$p` its peer's, and then routes
/// the peer's pods by the device `tun` that it made.
fn reroute(lab: &Lab, script: &str, routes: &str) {
    for node in [&lab.n1, &lab.n2] {
        let (n, folder) = (node.number, lab.file(""));
        node.sh(&format!(
            "cd {}; n={n} p={}; ip link del flannel.1\n{script}
            ip address add 10.244.$n.0/32 dev tun; ip address add fd44:$n::/128 dev tun; ip link set tun up\n{routes}",
            folder.display(),
            3 - n
        ));
    }
}

const DIRECT: &str = "ip route add 10.244.$p.0/24 dev tun; ip route add fd44:$p::/64 dev tun";

/// It works. Then the peer's firewall is named on both nodes. Then the fabric loses `outer`.
fn is_followed(lab: &Lab, wrapper: Option<&str>, outer: &str) {
    lab.call(&lab.client, &WEB.both(), "").answered();
    let trace = lab.trace(&lab.n1);
    let _calls =
        ["", "--udp"].map(|options| lab.call(&lab.client, &WEB.both(), options).answered());
    let run = trace.stays_quiet(4, "delivered");
    for flow in run.flows.values() {
        let last = flow["hops"].as_array().unwrap().last().unwrap();
        let interface = if wrapper.is_some() { "eth0" } else { "tun" };
        assert!(
            last["interface"] == interface && last["tunnel"]["kind"].as_str() == wrapper,
            "{flow}"
        );
    }

    lab.expect_counted_in_kernel(&lab.n1, &lab.client, &[WEB, DNS]);

    let joined = |cause: &str| {
        let [mut here, there] = [&lab.n1, &lab.n2].map(|node| lab.trace(node));
        let _calls = lab.call(&lab.client, &WEB.both(), "");
        here.wait_for_flows(2, "cause", "no_reply");
        let recordings = [there.stop().recording, here.stop().recording];
        let report = Command::new(lab::binary("viptrace"))
            .args(["report", "-o", "json"])
            .args(recordings)
            .output();
        Run::parse(&report.unwrap().stdout).expect(cause, &["n2"]);
    };
    lab.n2.sh_both("$iptables -I FORWARD -p tcp -j DROP");
    joined("firewall_drop");
    lab.fabric.sh(&format!(
        "nft 'add table bridge f; add chain bridge f c {{ type filter hook forward priority 0; }}; add rule bridge f c {outer} drop'"
    ));
    joined("lost_between_nodes");
}

#[test]
fn geneve() {
    let lab = crate::lab_with("geneve");
    reroute(
        &lab,
        "ip link add tun mtu 1450 type geneve id 1 remote 192.168.50.1$p",
        // Linux 5.10 takes the first address of a bridge's subnet for a broadcast, and answers no ARP for it.
        "ip route add 10.244.$p.0/24 via 10.244.$p.1 dev tun onlink; ip route add fd44:$p::/64 via fd44:$p:: dev tun onlink",
    );
    is_followed(&lab, Some("geneve"), "udp dport 6081");
}

#[test]
fn ipip() {
    let lab = crate::lab_with("sit");
    // This driver carries both families in IPv4.
    reroute(
        &lab,
        "ip link add tun type sit mode any local 192.168.50.1$n remote 192.168.50.1$p",
        DIRECT,
    );
    is_followed(&lab, Some("ipip"), "ip protocol { 4, 41 }");
    drop(lab);
    // While it is loaded, every new namespace gets a device of its own.
    Namespace::new().sh("modprobe -r sit");
}

#[test]
fn ipip_as_calico_has_it() {
    let lab = crate::lab_with("ipip");
    for (node, peer) in [(&lab.n1, 2), (&lab.n2, 1)] {
        node.ip(&format!("link set tunl0 up\nroute replace 10.244.{peer}.0/24 via 192.168.50.1{peer} dev tunl0 onlink"));
    }
    let trace = lab.trace(&lab.n1);
    let _calls = lab.call(&lab.client, &WEB.v4(), "").answered();
    let run = trace.stays_quiet(1, "delivered");
    assert!(run.lines[1].contains("tunl0") && run.lines[1].contains("ipip"), "{run}");
    lab.expect_counted_in_kernel(&lab.n1, &lab.client, &[WEB, DNS]);
    lab.n1.ip("route del 10.244.2.0/24");
    lab.n1.ip("route add 10.244.3.0/24 via 192.168.50.13 dev tunl0 onlink");
    lab.list_third_node();
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.v4(), ""), "wrong_route", &["tunl0"]);
    drop(lab);
    Namespace::new().sh("modprobe -r ipip");
}

#[test]
fn gre_whose_link_header_is_not_ethernets() {
    let lab = crate::lab_with("ip_gre");
    // With no remote address, the device's link header is its outer IP and GRE headers.
    reroute(
        &lab,
        "ip link add tun type gre local 192.168.50.1$n key 7",
        "for next in 10.244.$p.0 fd44:$p::; do ip neigh replace $next lladdr 192.168.50.1$p dev tun; done
        ip route add 10.244.$p.0/24 via 10.244.$p.0 dev tun onlink; ip route add fd44:$p::/64 via fd44:$p:: dev tun onlink",
    );
    let trace = lab.trace(&lab.n1);
    let _calls = ["", "--udp"].map(|how| lab.call(&lab.client, &WEB.both(), how).answered());
    let run = trace.stays_quiet(4, "delivered");
    for path in run.flows.values().flat_map(|flow| [&flow["hops"], &flow["reply"]]) {
        assert!(path.as_array().unwrap().iter().any(|hop| hop["interface"] == "tun"), "{run}");
    }
    drop(lab);
    Namespace::new().sh("modprobe -r ip_gre");
}

#[test]
fn wireguard() {
    let lab = crate::lab_with("wireguard");
    lab.n1.sh(&format!(
        "cd {}; umask 077; for n in 1 2; do wg genkey | tee key$n | wg pubkey >public$n; done",
        lab.file("").display()
    ));
    reroute(
        &lab,
        "ip link add tun mtu 1450 type wireguard
        wg set tun listen-port 51820 private-key key$n peer $(cat public$p) endpoint 192.168.50.1$p:51820 \
            allowed-ips 10.244.$p.0/24,fd44:$p::/64",
        DIRECT,
    );
    is_followed(&lab, None, "udp dport 51820");
    lab.n1.sh(&format!(
        "wg set tun peer $(cat {}) allowed-ips 192.0.2.0/24",
        lab.file("public2").display()
    ));
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "kernel_drop", &["wg_xmit"]);
}

#[test]
fn netkit_pods() {
    let lab = crate::lab_with("veth");
    let pod = Namespace::new();
    lab.n2.ip(&format!(
        "link add lxc9 type netkit\nlink set nk0 netns {} name eth0\nlink set lxc9 up
        route add 10.244.2.9 dev lxc9\nroute add fd44:2::9 dev lxc9",
        pod.pid()
    ));
    pod.ip(
        "address add 10.244.2.9/32 dev eth0\naddress add fd44:2::9/128 dev eth0\nlink set eth0 up
        route add default dev eth0\nroute add ::/0 dev eth0",
    );
    lab.list_pod(&Backend::at(2, 9));
    lab.run(&lab.n2, "check --from shop/pod-2-9").expect_end("healthy", 0);
    lab.expect_counted_in_kernel(&lab.n2, &pod, &[WEB, DNS]);
    lab.edit(API, |api| api.missing_on = vec!["n2"]);
    let run = lab.trace(&lab.n2).finds(
        lab.call(&pod, &API.both(), ""),
        "vip_not_translated",
        &["shop/pod-2-9"],
    );
    assert!(run.flows.values().all(|flow| flow["hops"][0]["interface"] == "lxc9"), "{run}");
    assert!(lab.doctors_blind_spots(&lab.n2).contains("netkit"));
}
