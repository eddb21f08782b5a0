//! Packets that leave with the wrong source or by the wrong uplink, and those that only seem to.

use std::net::{IpAddr, SocketAddr};

use lab::{API, Lab, WEB};

const NO_MASQUERADE: &str = "$iptables -t nat -F POSTROUTING";
const SILENT_API: &str = "$iptables -I INPUT -p tcp --dport 6443 -j DROP";

#[test]
fn the_masquerade_rule_is_gone_on_a_node_with_a_tunnel() {
    let lab = Lab::new();
    lab.n1
        .sh_both("$iptables -t nat -I POSTROUTING ! -d $(pick 10.244.0.0/16 fd44::/16) -j RETURN");
    let said = ["10.244.1.2", "fd44:1::2", "goes by flannel.1"];
    let run = lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &API.both(), ""),
        "source_not_translated",
        &said,
    );
    assert_eq!(run.finding("source_not_translated")["certain"], false);
    // The host's own probes show that the endpoint answers.
    let run = lab.run(&lab.n1, "check");
    run.expect("source_not_translated", &[r#""certain":true"#, "answers other flows"]);
    run.expect_end("broken", 1);
}

#[test]
fn an_outside_endpoint_that_is_silent_to_all_is_not_a_missing_masquerade() {
    let lab = Lab::new();
    lab.n1.sh_both(NO_MASQUERADE);
    lab.outside.sh_both(SILENT_API);
    let run = lab.run(&lab.n1, "check --to default/kubernetes");
    run.expect("no_reply", &["the network may not route"]);
}

#[test]
fn pod_addresses_that_are_routed_natively_need_no_masquerade() {
    let lab = Lab::new();
    lab.n1.sh_both(NO_MASQUERADE);
    lab.n1.sh_both(
        "$ip route replace $(pick 10.244.2.0/24 fd44:2::/64) via $(pick 192.168.50.12 fd50::12)",
    );
    lab.outside.sh_both(
        "$ip route add $(pick 10.244.1.0/24 fd44:1::/64) via $(pick 192.168.50.11 fd50::11)",
    );
    let trace = lab.trace(&lab.n1);
    lab.call(&lab.client, &API.both(), "").answered();
    trace.stays_quiet(2, "delivered");
    lab.outside.sh_both(SILENT_API);
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &API.both(), ""),
        "no_reply",
        &["sent it on correctly"],
    );
}

#[test]
fn a_source_that_the_node_does_not_have_is_not_called_correct() {
    let lab = Lab::new();
    lab.n1.sh_both("$iptables -t nat -I POSTROUTING -p tcp --dport 6443 -j SNAT --to-source $(pick 192.168.50.99 fd50::99)");
    let trace = lab.trace(&lab.n1);
    lab.call(&lab.client, &WEB.both(), "").answered();
    let run = trace.finds(
        lab.call(&lab.client, &API.both(), ""),
        "no_reply",
        &["192.168.50.99, which is no address of this node"],
    );
    assert!(!run.to_string().contains("correctly"), "{run}");
    assert_eq!((run.status(), &run.finding("no_reply")["scope"]), ("unknown", &"unknown".into()));
}

/// Gives n1 a second uplink, by which the pods of its bridge reach the outside with their own addresses.
/// The mark 0x80 takes a packet back to the first uplink, where the network refuses pod addresses.
fn with_second_uplink() -> Lab {
    let lab = Lab::new();
    lab.n1.ip(&format!("link add eth1 up type veth peer eth1 netns {}", lab.outside.pid()));
    lab.outside.ip("link set eth1 up");
    for (host, number) in [(&*lab.n1, 11), (&lab.outside, 10)] {
        host.wait_for_link("eth1");
        host.sh_both(&format!(
            "$ip address add $(pick 192.168.60.{number}/24 fd60::{number}/64) dev eth1"
        ));
    }
    lab.outside.sh_both(
        "$ip route add $(pick 10.244.1.0/24 fd44:1::/64) via $(pick 192.168.60.11 fd60::11)
        $iptables -t raw -I PREROUTING -i eth0 -s $(pick 10.244.0.0/16 fd44::/16) -j DROP",
    );
    lab.n1.sh_both(&format!(
        "{NO_MASQUERADE}
        $ip route add default via $(pick 192.168.60.10 fd60::10) table 100
        $ip rule add priority 512 to $(pick 10.244.0.0/16 fd44::/16) lookup main
        $ip rule add priority 1024 fwmark 0x80/0x80 lookup main
        $ip rule add priority 1536 from $(pick 10.244.1.0/24 fd44:1::/64) lookup 100
        $iptables -t mangle -A PREROUTING -s $(pick 10.244.1.2 fd44:1::2) -j MARK --or-mark 0x80"
    ));
    lab
}

#[test]
fn a_mark_sends_one_pod_out_of_the_wrong_uplink() {
    let lab = with_second_uplink();
    let trace = lab.trace(&lab.n1);
    lab.call(&lab.web1, &API.both(), "").answered();
    let said = [
        "out of eth0, and not out of eth1",
        "fwmark 0x80/0x80",
        "1536: from 10.244.1.0/24",
        "fd50::10",
    ];
    trace.finds(lab.call(&lab.client, &API.both(), ""), "wrong_route", &said);
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &API.both(), ""), "wrong_route", &said);
}

#[test]
fn a_mark_that_goes_with_a_masquerade_is_meant() {
    let lab = with_second_uplink();
    lab.n1
        .sh_both("$iptables -t nat -A POSTROUTING -m mark --mark 0x80/0x80 -o eth0 -j MASQUERADE");
    let trace = lab.trace(&lab.n1);
    lab.call(&lab.client, &API.both(), "").answered();
    trace.stays_quiet(2, "delivered");
    lab.outside.sh_both(SILENT_API);
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &API.both(), ""), "no_reply", &[]);
}

/// n1 rewrites the requests to the load-balancer address, and n2 rewrites the replies.
fn with_direct_server_return() -> (Lab, [SocketAddr; 2]) {
    let lab = Lab::new();
    let ips: [IpAddr; 2] = ["203.0.113.5", "fd77::5"].map(|ip| ip.parse().unwrap());
    lab.edit(WEB, |web| (web.ingress, web.target_port) = (ips.into(), 80));
    lab.outside
        .sh_both("$ip route add $(pick 203.0.113.5 fd77::5) via $(pick 192.168.50.11 fd50::11)");
    let stateless = |rule: &str| {
        format!("nft -f - <<E
        table $(pick ip ip6) direct {{
          chain raw {{ type filter hook prerouting priority -300; meta l4proto {{ tcp, udp }} {rule} notrack; }}
        }}\nE")
    };
    lab.n1.sh_both(&stateless("$(pick ip ip6) daddr $(pick 203.0.113.5 fd77::5) $(pick ip ip6) daddr set $(pick 10.244.2.3 fd44:2::3)"));
    lab.n2.sh_both(&stateless("th sport 80 $(pick ip ip6) daddr $(pick 192.168.50.10 fd50::10) $(pick ip ip6) saddr set $(pick 203.0.113.5 fd77::5)"));
    (lab, ips.map(|ip| SocketAddr::new(ip, 80)))
}

#[test]
fn a_reply_need_not_pass_the_node_that_saw_the_request() {
    let (lab, frontends) = with_direct_server_return();
    let _server = lab::Server::tcp(&lab.web2, "[::]:80", "web2");
    let [balancer, backend] = [&lab.n1, &lab.n2].map(|node| lab.trace(node));
    let monitor = lab.monitor(&lab.n1, "--no-probe");
    lab.call(&lab.outside, &frontends, "").answered();
    // A connection that stays open shows the balancer nothing but its SYN.
    let _open = lab.call(&lab.outside, &frontends, "--times 100").answered();
    let run = balancer.stays_quiet(2, "sent");
    run.expect_end("healthy", 0);
    backend.stays_quiet(4, "delivered").expect_end("healthy", 0);
    monitor.wait_until("all four", |run| run.verdict["flows"] == 4 && run.status() == "healthy");
}

#[test]
fn a_client_that_gets_no_direct_reply_is_still_noticed() {
    let (lab, frontends) = with_direct_server_return();
    lab.web2.sh_both("$iptables -I INPUT -p tcp --dport 80 -j DROP");
    lab.trace(&lab.n1).finds(lab.call(&lab.outside, &frontends, ""), "no_reply", &[]);
}
