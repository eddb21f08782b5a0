//! A busy node and floods: the monitor does less work, and must see no less.

use std::net::{SocketAddr, UdpSocket};

use lab::{API, Backend, Calls, LOCAL, Lab, Pod, Run, WEB, machine::with_reasons_or, wait_for};
use socket2::{Domain, Socket, Type};

/// Far more than a monitor follows one by one.
const MANY: u64 = 200;

fn many(lab: &Lab, from: &Pod, to: &[SocketAddr], how: &str) -> Calls {
    lab.call(from, to, &format!("--count {MANY} --wait 30000 {how}")).answered()
}

fn count_of(run: &Run, cause: &str) -> u64 {
    let findings = run.findings().iter().filter(|finding| finding["cause"] == cause);
    findings.filter_map(|finding| finding["count"].as_u64()).sum()
}

#[test]
fn every_connection_is_counted_under_its_own_backend_on_both_nodes() {
    let lab = Lab::new();
    lab.edit(WEB, |web| web.endpoints.push(lab.web1.backend.clone()));
    let [sender, receiver] = [&lab.n1, &lab.n2].map(|node| lab.monitor(node, "--no-probe"));
    for how in ["", "--reset"] {
        many(&lab, &lab.client, &WEB.both(), how);
    }
    let run = sender.wait_until("them all", |run| run.verdict["flows"] == 4 * MANY);
    for pod in [&lab.web1, &lab.web2] {
        let targets = run.verdict["targets"].as_array().unwrap().iter();
        let backends = targets.flat_map(|target| target["backends"].as_array().unwrap());
        let its = backends.filter(|backend| backend["pod"] == pod.backend.pod.as_deref().unwrap());
        let counted: u64 = its.map(|backend| backend["delivered"].as_u64().unwrap()).sum();
        assert_eq!(counted, pod.tcp.served() as u64, "{run}");
    }
    for series in [
        r#"viptrace_flows_total{cause="",outcome="delivered"}"#,
        "viptrace_handshake_seconds_count",
    ] {
        assert_eq!(sender.metric(series), Some(4.0 * MANY as f64), "{series}");
    }
    receiver.wait_until("its share", |run| run.verdict["flows"] == lab.web2.tcp.served());
    for monitor in [sender, receiver] {
        monitor.stop().expect_end("healthy", 0);
    }
}

#[test]
fn a_foreign_backend_among_many_successes_is_counted_exactly() {
    let lab = Lab::new();
    lab.edit(WEB, |web| web.rules = Some(vec![lab.web2.backend.clone(), lab.web1.backend.clone()]));
    let monitor = lab.monitor(&lab.n1, "--no-probe");
    many(&lab, &lab.client, &WEB.both(), "");
    let misrouted = lab.web1.tcp.served() as u64;
    let run = monitor
        .wait_until("each misrouted flow", |run| count_of(run, "stale_endpoint") == misrouted);
    run.expect("stale_endpoint", &["10.244.1.3"]);
}

#[test]
fn connections_that_were_only_counted_are_named_when_they_stall_or_are_reset() {
    // A connection that is masqueraded anew would go on unharmed if it got its old port by chance.
    let masquerade_to = |ports| {
        format!(
            "iptables -t nat -I POSTROUTING -p tcp -m conntrack --ctorigdst {} -j MASQUERADE --to-ports {ports} --random-fully",
            API.v4()[0].ip()
        )
    };
    let to_other_ports = format!("{}; conntrack -F", masquerade_to("40000-59999"));
    for (vip, how, fault, cause) in [
        (WEB, "--times 150", "iptables -I FORWARD -p tcp -j DROP", "firewall_drop"),
        (WEB, "--say T --times 1", "conntrack -F", "conntrack_invalid"),
        (API, "--times 150", &to_other_ports, "conntrack_invalid"),
    ] {
        let lab = Lab::new();
        lab.n1.sh(&masquerade_to("20000-39999"));
        let monitor = lab.monitor(&lab.n1, "--no-probe");
        let _open = many(&lab, &lab.client, &vip.v4(), how);
        monitor.wait_until("their start", |run| run.verdict["flows"].as_u64() >= Some(MANY));
        lab.n1.sh(fault);
        // A client that acknowledges before the server's next tick gets its translation back.
        let least = if how.contains("--say T") { MANY * 3 / 4 } else { MANY };
        let are_named = |run: &lab::Run| (least..=MANY).contains(&count_of(run, cause));
        monitor.wait_until(cause, are_named).expect(cause, &[vip.0]);
    }
}

#[test]
fn a_flood_of_drops_is_counted_exactly_and_hides_no_other_fault() {
    const FLOOD: usize = 20_000;
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab.edit(LOCAL, |local| local.endpoints = vec![Backend::at(2, 2)]);
    lab.n1.sh_both("$iptables -I FORWARD -d $(pick 10.244.2.2 fd44:2::2) -j DROP");
    let monitor = lab.monitor(&lab.n1, "--no-probe");
    let flood = |count| {
        lab.client.enter(|| {
            for vip in LOCAL.both().into_iter().cycle().take(count) {
                let socket = Socket::new(Domain::for_address(vip), Type::DGRAM, None).unwrap();
                socket.send_to(b"again", &vip.into()).unwrap();
            }
        })
    };
    flood(FLOOD / 2);
    let _calls = lab.call(&lab.client, &API.both(), "--count 2");
    flood(FLOOD / 2);
    let run = monitor.wait_until("both faults", |run| {
        count_of(run, "vip_not_translated") == 4 && count_of(run, "firewall_drop") > 0
    });
    assert!(run.verdict["not_seen"].to_string().contains("in a flood"), "{run}");
    let run = monitor.stop();
    // Without reasons, the count has the node's other drops too.
    let others = run.drops("NETFILTER_DROP").checked_sub(FLOOD as u64).unwrap();
    assert!(others <= with_reasons_or(0, 200) && run.verdict["lost"] == 0, "{run}");
    assert!(count_of(&run, "firewall_drop") < FLOOD as u64 / 4, "{run}");
}

#[test]
fn a_stream_of_identical_datagrams_is_sampled_like_any_other() {
    const DATAGRAMS: usize = 20_000;
    let lab = Lab::new();
    let trace = lab.trace(&lab.n1);
    // Over IPv6 they have no id, so they all have one key.
    let socket = lab.client.enter(|| UdpSocket::bind("[::]:0")).unwrap();
    socket.set_read_timeout(Some(lab::machine::patience())).unwrap();
    for _ in 0..DATAGRAMS {
        socket
            .send_to(b"the same", LOCAL.both()[1])
            .and_then(|_| socket.recv(&mut [0; 8]))
            .unwrap();
    }
    wait_for("them all", || lab.web1.udp.served() == DATAGRAMS);
    let run = trace.stays_quiet(1, "delivered");
    let mut report = std::process::Command::new(lab::binary("viptrace"));
    let packets = report.args(["report", "-o", "pcapng"]).arg(&run.recording).output().unwrap();
    // Each packet shown takes over 100 bytes.
    assert!(packets.stdout.len() < 100 * DATAGRAMS, "{} bytes", packets.stdout.len());
}
