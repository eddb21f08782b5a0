//! A node so busy that the kernel only counts its successes. The counts are exact, and no fault hides.

use std::net::SocketAddr;

use lab::{API, DNS, LOCAL, Lab, Monitor, Namespace, Run, Server, Vip, WEB, wait_for};
use simple_dns::RCODE;

const LOOK_UP: &str = "--dns example.test";
/// The flows of one rush. A monitor follows far fewer in a second.
const RUSH: u64 = 500;

/// Makes flows as fast as it can, one after the other, to each address at once. Gives their number.
fn rush(lab: &Lab, from: &Namespace, to: &[SocketAddr], how: &str) -> u64 {
    lab.call(from, to, &format!("--rush {RUSH} --wait 30000 {how}")).answered();
    RUSH * to.len() as u64
}

/// Connections and lookups at once. `how` is for the lookups.
fn both_rushes(lab: &Lab, from: &Namespace, how: &str) -> u64 {
    let lookups = lab.call(from, &DNS.v4(), &format!("--rush {RUSH} --wait 30000 {LOOK_UP} {how}"));
    let connections = rush(lab, from, &WEB.v4(), "");
    lookups.answered();
    connections + RUSH
}

fn count_of(run: &Run, cause: &str, service: Vip) -> u64 {
    let findings =
        run.findings().iter().filter(|it| it["cause"] == cause && it["service"] == service.0);
    findings.filter_map(|finding| finding["count"].as_u64()).sum()
}

fn monitor<'a>(lab: &Lab, node: &'a lab::Node, more: &str) -> Monitor<'a> {
    lab.monitor(node, &format!("--no-probe --no-audit --window 20m {more}"))
}

#[test]
fn most_flows_never_reach_the_daemon_and_all_are_counted_on_both_nodes() {
    let lab = Lab::new();
    let [sender, receiver] = [&lab.n1, &lab.n2].map(|node| monitor(&lab, node, "-vv"));
    let mut connections = 0;
    let mut lookups = 0;
    for client in [&*lab.client, &*lab.n1] {
        connections +=
            rush(&lab, client, &WEB.both(), "") + rush(&lab, client, &WEB.both(), "--reset");
        lookups += rush(&lab, client, &DNS.both(), LOOK_UP);
    }
    lookups += rush(&lab, &lab.client, &DNS.both(), "--dns example.test --unconnected");
    let masqueraded = rush(&lab, &lab.client, &API.both(), "");

    let all = connections + lookups + masqueraded;
    let run = sender.wait_until("them all", |run| run.verdict["flows"] == all);
    assert_eq!(run.measured(DNS.0, "/dns/lookups"), 2 * lookups, "{run}");
    for series in [
        r#"viptrace_flows_total{cause="",outcome="delivered"}"#,
        "viptrace_handshake_seconds_count",
    ] {
        wait_for(series, || sender.metric(series) == Some(all as f64));
    }
    sender.wait_until("their measures", |run| run.measured(API.0, "/connections") == masqueraded);
    receiver.wait_until("its connections", |run| {
        let targets =
            run.verdict["targets"].as_array().unwrap().iter().filter(|it| it["proto"] == "tcp");
        targets.filter_map(|it| it["delivered"].as_u64()).sum::<u64>() == connections
    });
    for monitor in [sender, receiver] {
        monitor.expect_few_packets(all);
        let run = monitor.stop();
        assert_eq!((&run.verdict["failed"], &run.verdict["lost"]), (&0.into(), &0.into()), "{run}");
        run.expect_end("healthy", 0);
    }
}

#[test]
fn one_flow_in_a_thousand_goes_to_a_stale_backend_that_answers() {
    let lab = Lab::new();
    let stale_resolver = Server::dns(&lab.caller, "[::]:53", |_| Some(RCODE::NameError));
    lab.n1.sh("for to in 'tcp -d 10.96.0.80 10.244.1.3:8080' 'udp -d 10.96.0.10 10.244.2.2:53'; do
        iptables -t nat -I PREROUTING -p ${to% *} -m statistic --mode nth --every 1000 --packet 700 \\
            -j DNAT --to ${to##* }; done");
    let monitor = monitor(&lab, &lab.n1, "");
    // A socket that got a stale lookup's port again would follow its conntrack entry.
    let from_new_ports = |round| format!("--port {}", 10_000 + round * RUSH);
    let all: u64 = (0..6).map(|round| both_rushes(&lab, &lab.client, &from_new_ports(round))).sum();
    assert_eq!((lab.web1.tcp.served(), stale_resolver.served()), (3, 6));
    let run = monitor.wait_until("each stale flow", |run| {
        [WEB, DNS].map(|service| count_of(run, "stale_endpoint", service)) == [3, 3]
            && run.verdict["flows"] == all
    });
    assert_eq!(run.findings().len(), 2, "{run}");
    assert_eq!((&run.verdict["failed"], &run.verdict["lost"]), (&6.into(), &0.into()), "{run}");
}

#[test]
fn a_service_that_breaks_during_a_rush_is_named_and_stays_named() {
    let lab = Lab::new();
    let monitor = lab.monitor(&lab.n2, "--no-audit");
    monitor.wait_for_status("healthy");
    both_rushes(&lab, &lab.caller, "");
    lab.n2.skip_translation(API);
    let is_named = || count_of(&monitor.verdict(), "vip_not_translated", API) > 0;
    let mut calls = Vec::new();
    let mut rush_and_call = || {
        calls.push(lab.call(&lab.caller, &API.v4(), ""));
        both_rushes(&lab, &lab.caller, "");
    };
    wait_for("the broken Service", || {
        rush_and_call();
        is_named()
    });
    for _ in 0..5 {
        rush_and_call();
        assert!(is_named(), "{}", monitor.verdict());
    }
    let run = monitor.verdict();
    assert_eq!((run.findings().len(), &run.verdict["lost"]), (1, &0.into()), "{run}");
}

/// The rule takes one client port in 64, so the flows around each failure are held.
#[test]
fn each_failure_among_held_flows_has_its_cause_and_its_process() {
    const SOME_PORTS: &str = "-m u32 --u32 0>>22&0x3C@0>>16&0x3F=0";
    let cases = [
        (WEB, "", "n1", "FORWARD -p tcp --dport 8080 -j DROP", "firewall_drop"),
        (WEB, "", "web2", "INPUT -p tcp -j REJECT --reject-with tcp-reset", "backend_refused"),
        (WEB, "", "web2", "INPUT -p tcp -j DROP", "no_reply"),
        (WEB, "", "client", "OUTPUT -p tcp -j DROP", "firewall_drop"),
        (WEB, "", "client", "OUTPUT -t nat -p tcp -j REDIRECT --to-ports 15001", "proxy_refused"),
        (DNS, LOOK_UP, "n1", "FORWARD -p udp --dport 53 -j DROP", "firewall_drop"),
        (DNS, LOOK_UP, "web2", "INPUT -p udp -j REJECT", "backend_refused"),
    ];
    let lab = Lab::new();
    lab.web2.set("ipv4/icmp_ratemask=0");
    for ((vip, how, place, rule, cause), port) in cases.into_iter().zip((10_000..).step_by(1024)) {
        let place: &Namespace = match place {
            "n1" => &lab.n1,
            "web2" => &lab.web2,
            _ => &lab.client,
        };
        let (chain, rest) = rule.split_once(' ').unwrap();
        let words = |verb| {
            [vec![verb, chain], SOME_PORTS.split(' ').collect(), rest.split(' ').collect()].concat()
        };
        let iptables =
            |verb| assert!(place.command("iptables").args(words(verb)).status().unwrap().success());
        iptables("-I");
        let monitor = monitor(&lab, &lab.n1, "");
        let mut calls = lab.call(
            &lab.client,
            &vip.v4(),
            &format!("--rush {RUSH} --wait 30000 --patience 100 --port {port} {how}"),
        );
        // A slow machine's client may give up on more, which are then answered or reset all the same.
        assert!(calls.results()[0].1.starts_with("error"), "{rule}");
        let failed = (port..port + RUSH).filter(|port| port % 64 == 0).count() as u64;
        monitor.wait_until(rule, |run| {
            run.verdict["flows"] == RUSH && count_of(run, cause, vip) == failed
        });
        let run = monitor.stop();
        let processes = Vec::from_iter(run.flows.values().map(|flow| &flow["process"]["name"]));
        assert!(
            !processes.is_empty() && processes.iter().all(|name| *name == "lab-client"),
            "{run}"
        );
        iptables("-D");
    }
}

#[test]
fn a_resolver_that_leaves_out_second_queries_is_named_during_a_rush() {
    // That is well past the least that makes a finding.
    const ONE_IN: u64 = 20;
    let lab = Lab::new();
    lab.edit(DNS, |service| service.target_port = 5353);
    let mut queries = 0;
    let _resolver = Server::dns(&lab.web2, "[::]:5353", move |aaaa| {
        queries += u64::from(aaaa);
        (!aaaa || queries % ONE_IN != ONE_IN / 2).then_some(RCODE::NoError)
    });
    let monitor = monitor(&lab, &lab.n1, "");
    let mut trace = lab.trace(&lab.n1);
    lab.call(
        &lab.client,
        &DNS.v4(),
        &format!("--rush {RUSH} --wait 30000 --patience 200 --port 10000 {LOOK_UP}"),
    )
    .failed();
    let has_each = |run: &Run| {
        let findings = Vec::from_iter(run.findings().iter().map(|it| (&it["cause"], &it["count"])));
        findings == [(&"packet_loss".into(), &(RUSH / ONE_IN).into())]
            && [&run.verdict["flows"], &run.verdict["failed"]] == [RUSH, RUSH / ONE_IN]
    };
    let run = monitor.wait_until("each lost lookup", has_each);
    assert_eq!(run.measured(DNS.0, "/dns/lookups"), 2 * RUSH, "{run}");
    trace.wait_for_flows((RUSH / ONE_IN) as usize, "cause", "packet_loss");
    let run = trace.stop();
    assert!(has_each(&run), "{run}");
}

#[test]
fn a_scan_is_one_finding_and_hides_no_other() {
    const ADDRESSES: u16 = 3000;
    let lab = Lab::new();
    lab.edit(LOCAL, |local| local.missing_on = vec!["n1"]);
    let monitor = monitor(&lab, &lab.n1, "--cluster cluster.json --service-cidr 10.96.0.0/16");
    let _calls = lab.call(&lab.client, &LOCAL.v4(), "--count 3");
    let _mistaken = lab.call(&lab.web1, &Vip("", WEB.1, 81).v4(), "--count 3");
    lab.client.enter(|| {
        for number in 0..ADDRESSES {
            let to =
                Vip("", if number % 2 == 0 { 1000 + number } else { API.1 }, 1000 + number).v4()[0];
            let socket = socket2::Socket::new(
                socket2::Domain::IPV4,
                socket2::Type::STREAM.nonblocking(),
                None,
            );
            socket.unwrap().connect(&to.into()).unwrap_err();
            std::thread::sleep(std::time::Duration::from_micros(500));
        }
    });
    let run = monitor.wait_until("each flow", |run| run.verdict["failed"] == ADDRESSES + 6);
    let findings = Vec::from_iter(
        run.findings()
            .iter()
            .map(|it| (it["cause"].as_str().unwrap(), it["count"].as_u64().unwrap())),
    );
    assert_eq!(
        findings,
        [("vip_not_translated", 3), ("no_such_port", ADDRESSES.into()), ("no_such_port", 3)],
        "{run}"
    );
    assert!(
        run.findings()[1]["summary"].as_str().unwrap().starts_with("shop/client tried"),
        "{run}"
    );
    assert!(run.verdict.to_string().len() < 64_000 && run.verdict["lost"] == 0, "{run}");
}

#[test]
fn a_pod_whose_calls_to_many_plain_addresses_are_dropped_is_not_said_to_scan() {
    let lab = Lab::new();
    lab.n1.sh("iptables -I FORWARD -p tcp -j DROP");
    let mut trace = lab.start(&lab.n1, "trace --from shop/client");
    let peers = Vec::from_iter((100..140).map(|host| SocketAddr::from(([10, 244, 2, host], 9042))));
    let _calls = lab.call(&lab.client, &peers, "");
    trace.wait_for_flows(peers.len(), "cause", "firewall_drop");
    let run = trace.stop();
    assert_eq!(run.findings().len(), peers.len(), "{run}");
}
