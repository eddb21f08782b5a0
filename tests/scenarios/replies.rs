//! Replies, fragments and errors that are dropped, whatever tuple they have.

use std::net::UdpSocket;

use lab::{DNS, LOCAL, Lab, Server, WEB, machine::with_reasons_or};
use nix::sys::socket::{setsockopt, sockopt::UdpGsoSegment};
use simple_dns::{Packet, RCODE};

/// Gives the cluster's resolver answers that take three fragments.
fn with_large_answers(lab: &Lab) -> Server {
    lab.edit(DNS, |dns| dns.target_port = 5353);
    Server::udp(&lab.web2, "[::]:5353", |query| {
        let mut reply = Packet::parse(query).ok()?.into_reply();
        *reply.rcode_mut() = RCODE::NoError;
        let mut bytes = reply.build_bytes_vec().ok()?;
        bytes.resize(3000, 0);
        Some(bytes)
    })
}

/// Drops later fragments before the kernel can reassemble them.
fn later_fragments_dropped(hook: &str) -> String {
    format!(
        "nft -f - <<E
        table {hook}
            ip frag-off & 0x1fff != 0 counter drop
            frag frag-off != 0 counter drop
        }}\n}}\nE"
    )
}

#[test]
fn a_filter_lets_only_the_first_fragment_of_an_answer_through() {
    for hook in [
        "inet early { chain pre { type filter hook prerouting priority -450;",
        "netdev early { chain out { type filter hook egress device veth2 priority 0;",
    ] {
        let lab = Lab::new();
        let _resolver = with_large_answers(&lab);
        let trace = lab.trace(&lab.n1);
        lab.call(&lab.client, &DNS.both(), "--dns example.com").answered();
        trace.stays_quiet(2, "delivered");

        lab.n1.sh(&later_fragments_dropped(hook));
        let trace = lab.trace(&lab.n1);
        let calls = lab.call(&lab.client, &DNS.both(), "--dns example.com");
        let run =
            trace.finds(calls, "firewall_drop", &["a later fragment of the reply", "frag-off"]);
        assert!(run.flows.values().all(|flow| flow["drop"]["later_fragment"] == true), "{run}");
    }
}

#[test]
fn the_firewall_drops_a_local_backends_syn_ack() {
    let lab = Lab::new();
    lab.edit(LOCAL, |local| local.endpoints = vec![lab.web2.backend.clone()]);
    let rule = "-p tcp --tcp-flags SYN,ACK SYN,ACK -j DROP";
    lab.n2.sh_both(&format!("$iptables -I FORWARD {rule}; $iptables -I INPUT {rule}"));
    for client in [&*lab.caller, &*lab.n2, &*lab.client] {
        let trace = lab.trace(&lab.n2);
        // The SYN is sent again, and the backend's kernel then frees it as a duplicate.
        let calls = lab.call(client, &LOCAL.both(), "--wait 3500").failed();
        trace.finds(calls, "firewall_drop", &["drops replies from", "SYN,ACK -j DROP"]);
    }
}

#[test]
fn a_refusal_that_the_firewall_drops_is_shown_beside_the_refusal() {
    let lab = Lab::new();
    lab.edit(WEB, |web| web.target_port = 9000);
    lab.n1.sh_both("$iptables -I FORWARD -p tcp --tcp-flags RST RST -j DROP");
    let said = ["besides, the reset", with_reasons_or("NETFILTER_DROP", "nf_hook_slow")];
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "backend_refused", &said);
}

#[test]
fn udp_is_not_one_way_if_its_answer_comes_from_another_port_and_is_lost() {
    let lab = Lab::new();
    lab.edit(LOCAL, |local| local.target_port = 9000);
    let [server, other] =
        ["[::]:9000", "[::]:9001"].map(|at| lab.web1.enter(|| UdpSocket::bind(at)).unwrap());
    server.set_read_timeout(Some(lab::machine::patience())).unwrap();
    let answer_both = || {
        for _ in 0..2 {
            other.send_to(b"answer", server.recv_from(&mut [0; 8]).unwrap().1).unwrap();
        }
    };
    let (trace, calls) = (lab.trace(&lab.n1), lab.call(&lab.client, &LOCAL.both(), "--udp"));
    answer_both();
    trace.finds(
        calls,
        "reply_not_translated",
        &["answers from 10.244.1.3:9001", r#""scope":"service""#],
    );

    lab.n1.sh_both("$iptables -I FORWARD -p udp --sport 9001 -j DROP");
    let (trace, calls) = (lab.trace(&lab.n1), lab.call(&lab.client, &LOCAL.both(), "--udp"));
    answer_both();
    trace.finds(calls, "firewall_drop", &["drops replies from shop/local", "--sport 9001"]);
}

#[test]
fn a_page_that_is_used_again_does_not_tie_a_drop_to_the_flow_before() {
    let lab = Lab::new();
    lab.client.sh_both("$iptables -I OUTPUT -p udp --dport 9 -j DROP");
    // That frees the first packet's page before its `sendto()` returns.
    lab.n2.sh_both("$iptables -t raw -I PREROUTING -p udp --dport 8080 -j DROP");
    lab.call(&lab.client, &WEB.both(), "").answered();
    let trace = lab.trace(&lab.n1);
    let _sockets = lab.client.enter(|| {
        WEB.both().map(|vip| {
            let any = if vip.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
            let socket = UdpSocket::bind(any).unwrap();
            setsockopt(&socket, UdpGsoSegment, &1200).unwrap();
            socket.send_to(b"question", vip).unwrap();
            socket.send_to(b"question", (vip.ip(), 9)).unwrap_err();
            socket
        })
    });
    let run = trace.stop();
    assert_eq!(run.flows.len(), 4, "{run}");
    for flow in run.flows.values() {
        let was_dropped = flow["dst"].as_str().unwrap().ends_with(":9");
        assert_eq!(flow["drop"].is_object(), was_dropped, "{run}");
    }
}

#[test]
fn a_dropped_reply_that_is_in_pages_is_not_delivered() {
    let lab = Lab::new();
    for (vip, pod) in [(lab::LOCAL, &lab.web1), (lab::WEB, &lab.web2)] {
        pod.udp.segment_replies();
        let trace = lab.trace(&lab.n1);
        let _calls = lab.call(&lab.client, &vip.both(), "--udp").answered();
        trace.stays_quiet(2, "delivered");

        lab.n1.sh_both("$iptables -I FORWARD -p udp --sport 8080 -j DROP");
        let trace = lab.trace(&lab.n1);
        trace.finds(lab.call(&lab.client, &vip.both(), "--udp"), "firewall_drop", &[vip.0]);
        lab.n1.sh_both("$iptables -D FORWARD 1");
    }
}
