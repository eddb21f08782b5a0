//! Following flows: their hops, their replies, the filters and the statuses.

use std::{collections::BTreeMap, process::Stdio};

use lab::{API, Backend, LOCAL, Lab, Run, Server, Service, Vip, WEB};
use serde_json::Value;

fn hops(flow: &Value, field: &str) -> Vec<String> {
    let describe = |hop: &Value| {
        format!("{} {}", hop["hook"].as_str().unwrap(), hop["interface"].as_str().unwrap())
    };
    flow[field].as_array().unwrap().iter().map(describe).collect()
}

#[test]
fn one_flow_stays_one_through_nat_and_a_tunnel() {
    let lab = Lab::new();
    let trace = lab.trace(&lab.n1);
    let _calls = ["", "--udp", "--udp --unconnected"]
        .map(|how| lab.call(&lab.client, &WEB.both(), how).answered());
    let run = trace.stays_quiet(6, "delivered");
    assert_eq!(run.flows.len(), 6, "{run}");
    for flow in run.flows.values() {
        assert_eq!(
            hops(flow, "hops"),
            ["tc_ingress veth2", "tc_ingress cni0", "tc_egress flannel.1", "tc_egress eth0"]
        );
        assert_eq!(
            hops(flow, "reply"),
            ["tc_ingress eth0", "tc_ingress flannel.1", "tc_egress cni0", "tc_egress veth2"]
        );
        assert!(
            lab.web2
                .backend
                .port(8080)
                .iter()
                .any(|backend| flow["backend"] == backend.to_string()),
            "{flow}"
        );
        assert_eq!((&flow["pod"], &flow["service"]), (&"shop/client".into(), &"shop/web".into()));
        assert_eq!(flow["process"]["name"], "lab-client");
        assert_eq!(flow["hops"][3]["tunnel"]["dst"], "192.168.50.12");
        assert!(flow["hops"][0]["ns"] == 0 && flow["hops"][3]["ns"].as_u64() > Some(0), "{flow}");
    }
    run.expect_end("healthy", 0);
}

#[test]
fn a_thousand_connections_give_a_thousand_flows_with_their_real_backends() {
    // An emulated NIC loses some packets of such a burst.
    let lab = Lab::on_veths();
    let names = ["a", "b", "c"];
    let _servers = [20, 21, 22]
        .into_iter()
        .zip(names)
        .map(|(number, name)| {
            lab.outside.sh(&format!("ip address add 192.168.50.{number}/24 dev eth0"));
            Server::tcp(&lab.outside, &format!("192.168.50.{number}:8080"), name)
        })
        .collect::<Vec<_>>();
    let vip = Vip("shop/many", 90, 80);
    lab.add_services([Service::new(vip, [20, 21, 22].map(Backend::host).into())]);
    let trace = lab.trace(&lab.n1);
    let served: BTreeMap<u16, String> = lab
        .call(&lab.client, &vip.v4(), "--count 1000 --times 1 --wait 60000")
        .results()
        .into_iter()
        .collect();
    let run = trace.stays_quiet(1000, "delivered");
    assert_eq!((served.len(), run.flows.len(), &run.verdict["lost"]), (1000, 1000, &0.into()));
    for flow in run.flows.values() {
        let port = flow["src"].as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap();
        let number = 20 + names.iter().position(|name| *name == served[&port]).unwrap();
        assert_eq!(flow["backend"], format!("192.168.50.{number}:8080"));
        assert!(flow["hops"][2]["src"].as_str().unwrap().starts_with("192.168.50.11:"), "{flow}");
    }
}

#[test]
fn datagrams_that_look_alike_stay_apart() {
    let lab = Lab::new();
    lab.caller.sh("sysctl -qw net.ipv6.auto_flowlabels=0");
    let trace = lab.trace(&lab.n2);
    let _calls = lab.call(&lab.caller, &LOCAL.both(), "--udp --count 50 --times 3").answered();
    let run = trace.stays_quiet(100, "delivered");
    assert_eq!(run.flows.len(), 100);
    assert!(
        run.flows
            .values()
            .all(|flow| flow["hops"][0]["src"] == flow["src"] && !flow["backend"].is_null()),
        "{run}"
    );
}

#[test]
fn fragmented_datagrams_are_followed() {
    let lab = Lab::new();
    let trace = lab.trace(&lab.n1);
    let _calls =
        [WEB, LOCAL].map(|vip| lab.call(&lab.client, &vip.both(), "--udp --size 4000").answered());
    assert_eq!(trace.stays_quiet(4, "delivered").flows.len(), 4);
}

#[test]
fn host_clients_and_the_receiving_node_are_followed() {
    let lab = Lab::new();
    let (sender, receiver) = (lab.trace(&lab.n1), lab.trace(&lab.n2));
    let _calls = ["", "--udp"].map(|how| lab.call(&lab.n1, &WEB.both(), how).answered());
    for (trace, client) in [(sender, "host"), (receiver, "external")] {
        let run = trace.stays_quiet(4, "delivered");
        assert!(
            run.flows.len() == 4
                && run.flows.values().all(|f| f["client"] == client && f["service"] == "shop/web"),
            "{run}"
        );
    }
}

#[test]
fn a_backend_on_the_hosts_own_network_is_named() {
    let lab = Lab::new();
    let _server = Server::tcp(&lab.n2, "[::]:6443", "n2");
    lab.edit(API, |api| api.endpoints = vec![Backend::host(12)]);
    let trace = lab.trace(&lab.n2);
    let _calls = [&*lab.caller, &*lab.n2].map(|from| lab.call(from, &API.both(), "").answered());
    let run = trace.stays_quiet(4, "delivered");
    assert!(
        run.flows
            .values()
            .all(|flow| flow["backend"].as_str().is_some_and(|to| to.ends_with(":6443"))),
        "{run}"
    );
}

#[test]
fn an_idle_node_is_unknown_and_other_namespaces_never_show() {
    let (lab, other) = (Lab::new(), Lab::on_veths());
    other.n1.sh("iptables -P FORWARD DROP");
    let trace = lab.start(&lab.n1, "trace --duration 3s");
    // The other lab has the same addresses, and its client is even in this lab's cgroup.
    let _calls = [
        lab.call(&other.client, &WEB.both(), ""),
        lab.call(&lab.caller, &API.both(), "").answered(),
    ];
    let run = trace.wait();
    assert!(run.flows.is_empty() && run.verdict["drops"]["NETFILTER_DROP"].is_null(), "{run}");
    run.expect_end("unknown", 3);
}

#[test]
fn filters_choose_the_flows() {
    let lab = Lab::new();
    let netns = format!("--from netns:{}", lab.web1.path().display());
    let cases = [
        ("--from shop/client", 6),
        ("--from shop/*", 8),
        ("--from host", 2),
        ("--from fd44:1::3", 1),
        (&netns, 2),
        ("-l app=web1", 2),
        ("--to shop/web", 6),
        ("--to shop/web:udp", 2),
        ("--to 10.96.0.1:443", 2),
        ("--to fd96::/112", 5),
        ("--proto udp", 2),
        ("--from shop/client --to default/kubernetes", 2),
    ];
    let traces = cases.map(|(filter, _)| lab.start(&lab.n1, &format!("trace {filter}")));
    let clients = [
        (&*lab.client, WEB, ""),
        (&lab.client, WEB, "--udp"),
        (&lab.client, API, ""),
        (&lab.web1, WEB, ""),
        (&lab.n1, API, ""),
    ];
    let _calls = clients.map(|(from, vip, how)| lab.call(from, &vip.both(), how).answered());
    for (trace, (filter, flows)) in traces.into_iter().zip(cases) {
        let run = trace.stays_quiet(flows, "delivered");
        assert_eq!(run.flows.len(), flows, "{filter}:\n{run}");
    }
}

#[test]
fn count_ends_the_run_and_a_short_run_leaves_flows_pending() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let (counted, short) = (
        lab.start(&lab.n1, "trace --count 3 --to shop/web"),
        lab.start(&lab.n1, "trace --to default/kubernetes"),
    );
    let _calls = [
        lab.call(&lab.client, &API.v4(), "--wait 100").failed(),
        lab.call(&lab.client, &WEB.v4(), "--count 9"),
    ];
    short.signal(nix::sys::signal::Signal::SIGTERM);
    let short = short.wait();
    assert_eq!(short.flows[&1]["outcome"], "pending");
    short.expect_end("unknown", 3);
    assert_eq!(counted.wait().verdict["flows"], 3);
}

#[test]
fn without_cluster_state_it_traces_and_says_what_it_cannot_judge() {
    let lab = Lab::new();
    let trace = lab.start(&lab.n1, "trace --no-cluster");
    let _calls = lab.call(&lab.client, &WEB.both(), "").answered();
    let run = trace.stays_quiet(2, "delivered");
    assert!(run.verdict["not_seen"].to_string().contains("--cluster"), "{run}");
    run.expect_end("unknown", 3);
}

#[test]
fn a_working_path_to_storage_is_cleared_with_its_handshake_time() {
    let lab = Lab::new();
    let _target = Server::tcp(&lab.outside, "[::]:3260", "iscsi");
    let run = lab.run(&lab.n1, "trace --from host --to 192.168.50.10:3260 --probe");
    assert!(
        run.verdict["summary"]
            .as_str()
            .unwrap()
            .contains("the path works: 1 flow succeeded, handshake"),
        "{run}"
    );
    assert!(run.verdict["targets"][0]["handshake_ns"]["max"].as_u64() > Some(0));
    run.expect_end("healthy", 0);
}

#[test]
fn a_busy_broken_node_fits_one_screen() {
    let lab = Lab::new();
    let services = (100..140).map(|id| Service {
        name: format!("shop/s{id}"),
        ..Service::new(Vip("", id, 80), vec![lab.web2.backend.clone()])
    });
    lab.add_services(services);
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let output = lab.viptrace(&lab.n1, "check").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.lines().count() <= 45 && !text.contains('\x1b'), "{text}");
    for phrase in [
        "MISROUTED",
        "-> default/kubernetes 10.96.0.1:443/tcp",
        "  seen",
        "  expected",
        "  inferred",
        "  next",
        "WORKING",
    ] {
        assert!(text.contains(phrase), "no {phrase} in\n{text}");
    }
    assert!(text.contains("n1: BROKEN  vip_not_translated on 1 of 44 Services"), "{text}");
}

#[test]
fn only_commands_and_the_last_line_are_wider_than_a_narrow_terminal() {
    let lab = Lab::new();
    lab.n2.sh("ip link set eth0 down");
    let output = lab.viptrace(&lab.n1, "check --from shop/client --to [fd96::50]:80").output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(text.contains("flannel.1 out"), "{text}");
    for line in text.lines().rev().skip(1).filter(|line| !line.contains("  # ")) {
        assert!(line.chars().count() <= 80, "{line}\n{text}");
    }
}

#[test]
fn a_closed_stdout_ends_the_run_quietly() {
    let lab = Lab::new();
    let mut command = lab.viptrace(&lab.n1, "trace -o json");
    let mut process = lab::Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
    drop(process.0.stdout.take());
    let exit = process.wait_for_exit();
    let errors = std::io::read_to_string(process.0.stderr.take().unwrap()).unwrap();
    assert_eq!((exit, &*errors), (Some(3), ""));
}

#[test]
fn the_kernels_log_shows_only_when_very_verbose() {
    let lab = Lab::new();
    for (flag, shows) in [("-v", false), ("-vv", true)] {
        let output = lab
            .viptrace(&lab.n1, &format!("check --to {} -o json {flag}", WEB.0))
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        let lines = ["reported packet", "reported handshake"];
        assert_eq!(lines.map(|line| log.contains(line)), [shows; 2], "{log}");
        assert_eq!(Run::parse(&output.stdout).status(), "healthy", "{log}");
    }
}

#[test]
fn a_time_namespace_does_not_upset_the_timeouts() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let mut shifted = lab.n1.command("unshare");
    shifted.args(["--time", "--fork", "--monotonic", "86400"]).arg(lab::binary("viptrace"));
    shifted
        .args(lab.viptrace(&lab.n1, "check -o json --to default/kubernetes").get_args())
        .current_dir(lab.file(""));
    let run = Run::parse(&shifted.output().unwrap().stdout);
    run.expect("vip_not_translated", &[]);
    assert!(
        run.verdict["duration_ns"].as_u64() > Some(2_000_000_000)
            && run.flows[&1]["hops"][0]["ns"] == 0,
        "{run}"
    );
}
