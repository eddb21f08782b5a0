//! The routes and interfaces of CNIs that the lab does not run, laid out as their own source has them.

use lab::{API, Backend, LOCAL, Lab, Program, Run, WEB};
use serde_json::json;

/// Checks that flows from n1's pod and from n1 itself to a silent endpoint are only unanswered.
#[track_caller]
fn is_only_silent(lab: &Lab) -> Run {
    let run = lab.run(&lab.n1, "check --to shop/web:tcp");
    let to_vip = run.flows.values().filter(|flow| flow["service"] == WEB.0);
    assert!(
        to_vip.clone().count() >= 4 && to_vip.clone().all(|flow| flow["cause"] == "no_reply"),
        "{run}"
    );
    run
}

/// An endpoint on n2 that does not run, at these addresses.
fn silent_endpoint(lab: &Lab, ips: [&str; 2]) {
    let ips = ips.map(|ip| ip.parse().unwrap());
    lab.edit(WEB, |web| web.endpoints = vec![Backend { ips, ..Backend::at(2, 9) }]);
    lab.n2.sh_both(&format!("$ip route add blackhole $(pick {} {})", ips[0], ips[1]));
}

/// The AWS VPC CNI gives pods addresses of the nodes' own subnet, and a rule for each pod whose
/// address belongs to a second interface.
#[test]
fn a_pod_leaves_by_the_second_interface_that_its_address_belongs_to() {
    let lab = Lab::new();
    silent_endpoint(&lab, ["192.168.50.99", "fd50::99"]);
    lab.fabric
        .ip(&format!("link add second up master br0 type veth peer eth1 netns {}", lab.n1.pid()));
    lab.n1.ip("link set eth1 up");
    lab.n1.wait_for_link("eth1");
    lab.n1.sh_both(
        "$iptables -t nat -I POSTROUTING -j ACCEPT; gateway=$(pick 192.168.50.1 fd50::1)
        $ip address add $(pick 192.168.50.21/24 fd50::21/64) dev eth1 noprefixroute
        $ip route add $gateway dev eth1 table 2; $ip route add default via $gateway dev eth1 table 2
        $ip neigh replace $gateway lladdr 02:00:00:00:00:01 dev eth1
        $ip neigh replace $(pick 192.168.50.99 fd50::99) lladdr 02:00:00:00:00:12 dev eth0
        $ip rule add priority 512 to $(pick 10.244.1.2 fd44:1::2) lookup main
        $ip rule add priority 1024 fwmark 0x80/0x80 lookup main
        $ip rule add priority 1536 from $(pick 10.244.1.2 fd44:1::2) lookup 2",
    );
    lab.fabric.sh_both("$ip route add blackhole $(pick 192.168.50.99 fd50::99)");
    let run = is_only_silent(&lab);
    assert!(run.flows.values().any(|flow| flow["hops"].to_string().contains("eth1")), "{run}");
}

/// Calico leaves the main table's routes as they are, and sends peers' pods to WireGuard in another.
#[test]
fn calicos_wireguard_takes_pods_past_the_main_table() {
    let lab = Lab::new();
    lab.n1.sh("ip tuntap add wireguard.cali mode tun; ip link set wireguard.cali up");
    let _reader = lab.n1.spawn("socat -u TUN,tun-name=wireguard.cali,iff-no-pi OPEN:/dev/null");
    lab.n1.wait_for_link("wireguard.cali");
    lab.n1.sh_both(
        "$ip route add $(pick 10.244.2.0/24 fd44:2::/64) dev wireguard.cali table 1
        $ip route add throw $(pick 10.244.1.0/24 fd44:1::/64) table 1
        $ip rule add priority 99 not fwmark 0x100000/0x100000 lookup 1",
    );
    is_only_silent(&lab);
}

/// Calico hands out blocks of its own. Here n2's block and tunnel address are in n3's `podCIDR`.
#[test]
fn a_pod_outside_its_nodes_range_is_routed_by_its_block() {
    let lab = Lab::new();
    lab.list_third_node();
    silent_endpoint(&lab, ["10.244.3.70", "fd44:3::46"]);
    lab.n1.sh_both(
        "end=$(pick 10.244.3.64 fd44:3::40); $ip neigh add $end lladdr 02:00:00:00:01:02 dev flannel.1
        $ip route add $end/$(pick 26 122) via $end dev flannel.1 onlink",
    );
    is_only_silent(&lab);
}

#[test]
fn each_cni_gets_a_command_that_applies_to_it() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab.n1.ip("link add br-int type bridge");
    for (link, for_pod, for_host) in [
        ("antrea-gw0", "-c antrea-ovs -- ovs-ofctl", "iptables-save"),
        ("ovn0", "kubectl ko nbctl lb-list", "iptables-save"),
        ("bpfin.cali", "calico-node -bpf nat dump", "calico-node -bpf nat dump"),
        ("cilium_host", "cilium-dbg bpf lb list", "iptables-save"),
    ] {
        lab.n1.ip(&format!("link add {link} up type bridge"));
        for (from, command) in [("shop/client", for_pod), ("host", for_host)] {
            let run = lab.run(&lab.n1, &format!("check --no-audit --from {from} --to 10.96.0.1"));
            let first = run.finding("vip_not_translated")["next"][0].to_string();
            assert!(first.contains(command), "{link}, from {from}: {run}");
        }
        lab.n1.ip(&format!("link del {link}"));
        // Only the first two have a switch.
        lab.n1.sh(if link == "ovn0" { "ip link del br-int" } else { "true" });
    }
}

#[test]
fn an_admin_network_policy_that_selects_the_client_explains_a_drop() {
    let lab = Lab::new();
    let policy = |name: &str, namespace: &str, action: &str| {
        let subject =
            json!({"namespaces": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}});
        json!({"apiVersion": "policy.networking.k8s.io/v1alpha1", "kind": "AdminNetworkPolicy",
            "metadata": {"name": name}, "spec": {"subject": subject, "egress": [{"action": action}]}})
    };
    lab.n1.sh_both("$iptables -I FORWARD -p tcp --dport 8080 -j DROP");
    lab.add_object(policy("elsewhere", "bank", "Deny"));
    lab.add_object(policy("open", "shop", "Allow"));
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "firewall_drop", &[]);
    lab.add_object(policy("closed", "shop", "Deny"));
    let describe = "kubectl describe adminnetworkpolicy.policy.networking.k8s.io closed";
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "policy_drop", &[describe]);
}

#[test]
fn a_backends_ingress_policy_may_drop_the_hosts_probe_too() {
    let lab = Lab::new();
    lab.add_object(json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"namespace": "shop", "name": "deny"}, "spec": {"podSelector": {"matchLabels": {"app": "web1"}}}}));
    let _enforcer = Program::tc(&lab.n1, "cil_from_container", "veth3 out", lab.web1.backend.ips);
    let run = lab.run(&lab.n1, "check");
    run.expect("policy_drop", &["shop/deny", LOCAL.0]);
    run.expect_end("healthy", 0);
}
