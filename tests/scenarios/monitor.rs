//! The daemon: its routes, its probes, its flight recorder and its API client.

use std::{
    fs,
    io::{Read, Write},
    process::Command,
};

use lab::{API, ApiStub, Backend, LOCAL, Lab, Run, Service, Vip, WEB, holds_soon, wait_for};

fn report(lab: &Lab) -> Run {
    let mut command = Command::new(lab::binary("viptrace"));
    Run::parse(
        &command.args(["report", "-o", "json"]).arg(lab.file("flight")).output().unwrap().stdout,
    )
}

#[test]
fn an_idle_node_is_probed_and_a_fault_is_raised_and_cleared() {
    let lab = Lab::new();
    let monitor = lab.monitor(&lab.n1, "--window 4s");
    let run = monitor.wait_until("both probes", |run| {
        run.verdict["probed_from"].to_string().contains("shop/client")
    });
    assert_eq!(
        (run.status(), lab.api_server.served(), lab.web2.tcp.served()),
        ("healthy", 0, 0),
        "{run}"
    );

    // It goes on trying the Service that failed, and so sees it repaired with no client's help.
    lab.edit(WEB, |web| web.missing_on = vec!["n1"]);
    lab.call(&lab.client, &WEB.both(), "--count 2 --wait 500").failed();
    monitor.wait_for_status("degraded").expect("vip_not_translated", &["shop/web"]);
    monitor.wait_for_log("raised vip_not_translated on shop/web (scope node)");
    let series = r#"viptrace_finding_flows{cause="vip_not_translated",scope="node",target_service="shop/web"}"#;
    assert!(
        monitor.metric(series).is_some()
            && monitor.metric(r#"viptrace_status{status="degraded"}"#) == Some(1.0)
    );
    assert_eq!([monitor.get("/healthz").0, monitor.get("/readyz").0], [200; 2]);

    lab.edit(WEB, |web| web.missing_on.clear());
    monitor.wait_for_log("cleared vip_not_translated on shop/web");
    monitor.wait_for_status("healthy");
    assert_eq!(monitor.metric(series), None);
    assert!(
        monitor.metric(r#"viptrace_flows_total{cause="vip_not_translated",outcome="misrouted"}"#)
            >= Some(4.0)
    );
    monitor.stop().expect_end("healthy", 0);
}

#[test]
fn without_probes_silence_is_unknown() {
    let lab = Lab::new();
    let monitor = lab.monitor(&lab.n1, "--window 4s --no-probe");
    assert_eq!(monitor.verdict().status(), "unknown");
    lab.call(&lab.client, &LOCAL.both(), "").answered();
    monitor.wait_for_status("healthy");
    assert_eq!(monitor.wait_for_status("unknown").verdict["flows"], 0);
    monitor.stop().expect_end("unknown", 3);
}

#[test]
fn slow_and_oversized_requests_keep_nobody_out() {
    let lab = Lab::new();
    let monitor = lab.monitor(&lab.n1, "--no-probe");
    let mut idle: Vec<_> = (0..200).map(|_| monitor.connect()).collect();
    let mut slow = idle.pop().unwrap();
    slow.write_all(b"GET /metrics HTTP/1.1\r\nHost").unwrap();
    assert_eq!(monitor.get("/healthz"), (200, "ok\n".into()));
    assert!(monitor.resources().descriptors < 200);
    for (request, status) in [
        (format!("GET / HTTP/1.1\r\nLong: {}\r\n\r\n", "x".repeat(20_000)), 431),
        ("GET /metrics HTTP/1.1\r\nContent-Length: 1000000000\r\n\r\n".into(), 413),
        ("POST /v1/verdict HTTP/1.1\r\n\r\n".into(), 405),
        ("GET /v1 HTTP/1.1\r\n\r\n".into(), 404),
        ("\0\0\0\r\n\r\n".into(), 400),
    ] {
        assert_eq!(monitor.send(&request).0, status, "{request:.40}");
    }
    assert!(slow.read_to_end(&mut Vec::new()).is_ok(), "the slow request is cut off");

    let taken =
        lab.viptrace(&lab.n1, &format!("monitor --listen {}", monitor.address)).output().unwrap();
    assert!(
        taken.status.code() == Some(2)
            && String::from_utf8_lossy(&taken.stderr).contains("--listen")
    );
    let _absent =
        lab.monitor(&lab.n1, "--no-probe --listen 192.0.2.1:9477 --listen [2001:db8::1]:9477");
    let _usual = lab::Monitor::start(&lab.n2, &mut lab.viptrace(&lab.n2, "monitor"));
    assert!(lab.n2.sh("ss -ltnH sport = :9477").contains("127.0.0.1:9477"));
}

#[test]
fn many_failing_services_with_odd_names_make_few_series() {
    let lab = Lab::with(lab::Proxy::Nftables);
    let vips = || (1000..1100).map(|id| Vip("", id, 80));
    lab.add_services(vips().map(|vip| Service {
        name: format!("many/s{}\"}}\n", vip.1),
        missing_on: vec!["n1", "n2"],
        ..Service::new(vip, vec![lab.web2.backend.clone()])
    }));
    let monitor = lab.monitor(&lab.n1, "--no-probe");
    let _calls = lab.call(&lab.client, &vips().flat_map(Vip::v4).collect::<Vec<_>>(), "");
    monitor.wait_until("them all", |run| run.findings().len() == 100);
    let page = monitor.get("/metrics").1;
    assert!(
        page.lines().all(|line| line.starts_with("viptrace_") || line.starts_with("# ")),
        "{page}"
    );
    assert_eq!(page.matches("\nviptrace_finding_flows").count(), 41);
    assert!(
        !page.contains("10.96.") && !page.contains("client") && !monitor.log().contains("}\n"),
        "{page}"
    );
}

#[test]
fn the_flight_recorder_keeps_failures_and_changes_and_few_successes() {
    let lab = Lab::new();
    let monitor = lab.monitor(&lab.n1, "--no-probe --record-dir flight");
    lab.call(&lab.client, &LOCAL.both(), "--count 50").answered();
    lab.n1.sh("ip link set eth0 down");
    let _calls = lab.call(&lab.client, &API.v4(), "--count 3");
    monitor.wait_until("the flows", |run| run.verdict["failed"] == 3);
    let live = monitor.wait_for_status("broken");
    // The monitor is still running, and is then given no chance to finish.
    assert!(holds_soon(|| report(&lab).verdict["failed"] == 3), "{}", report(&lab));
    drop(monitor);
    let saved = report(&lab);
    saved.expect("uplink_down", &["uplink eth0 is down"]);
    assert!(saved.verdict["changes"].to_string().contains("default via 192.168.50.1"), "{saved}");
    let delivered = saved.flows.values().filter(|flow| flow["outcome"] == "delivered").count();
    assert!(live.verdict["flows"] == 103 && (2..50).contains(&delivered), "{delivered}: {live}");
}

#[test]
fn the_flight_recorder_takes_up_a_flow_that_fails_late_and_stays_under_its_size() {
    let lab = Lab::new();
    fs::create_dir(lab.file("flight")).unwrap();
    for (name, size) in [("notes.txt", 10), ("viptrace-1.vtr", 40_000), ("viptrace-2.vtr", 40_000)]
    {
        fs::write(lab.file("flight").join(name), vec![0; size]).unwrap();
    }
    let monitor = lab.monitor(&lab.n1, "--no-probe --record-dir flight --record-size 64KiB");
    lab.call(&lab.client, &WEB.v4(), "--udp").answered();
    let _stream = lab.call(&lab.client, &WEB.v4(), "--udp --times 200").answered();
    wait_for("6 s of datagrams", || lab.web2.udp.served() > 30);
    lab.n1.sh("iptables -I FORWARD -p udp -j DROP");
    monitor.wait_for_cause("firewall_drop");
    monitor.stop();
    report(&lab).expect("firewall_drop", &["shop/web", "FORWARD"]);
    let files = fs::read_dir(lab.file("flight"))
        .unwrap()
        .map(|entry| entry.unwrap().metadata().unwrap().len());
    assert!(files.sum::<u64>() <= 64 << 10 && lab.file("flight/notes.txt").exists());
}

#[test]
fn an_expired_watch_lists_again_and_a_forbidden_kind_is_unknown() {
    let lab = Lab::with(lab::Proxy::Nftables);
    let api = ApiStub::start(&lab, &["networkpolicies"]);
    let monitor = lab.monitor(&lab.n1, "--no-cluster --kubeconfig kubeconfig --no-probe");
    assert!(monitor.verdict().verdict["not_seen"].to_string().contains("NetworkPolicy objects"));

    lab.edit(WEB, |web| {
        web.rules = Some(std::mem::replace(&mut web.endpoints, vec![Backend::at(2, 9)]))
    });
    lab.web2.sh("ip link set eth0 down");
    api.expire_watches(&lab);
    let is_stale =
        |run: Run| run.findings().iter().any(|finding| finding["cause"] == "stale_endpoint");
    wait_for("the new endpoints", || {
        lab.call(&lab.client, &WEB.v4(), "--wait 500").failed();
        is_stale(monitor.verdict())
    });
    assert_eq!(monitor.verdict().verdict["cluster_state"]["age_s"], 0);
    let requests = api.requests();
    assert!(
        requests
            .iter()
            .all(|request| !request.contains("/pods") || request.contains("spec.nodeName=n1"))
    );
}

#[test]
fn no_peer_is_probed_until_a_busy_api_server_has_said_which_policies_there_are() {
    let lab = Lab::new();
    let api = ApiStub::start(&lab, &[]);
    api.set_busy(Some(("/apis", 1)));
    let monitor = lab.monitor(&lab.n1, "--no-cluster --kubeconfig kubeconfig");
    assert!(api.requests()[1..].iter().all(|it| it == "/apis"), "{:?}", api.requests());
    api.set_busy(None);
    monitor.wait_until("a peer's result", |run| run.verdict["probed_peers"][0]["node"] == "n2");
}

#[test]
fn a_busy_api_server_is_left_alone_for_as_long_as_it_asks_and_nothing_is_listed_again() {
    let lab = Lab::new();
    let api = ApiStub::start(&lab, &[]);
    let monitor = lab.monitor(&lab.n1, "--no-cluster --kubeconfig kubeconfig");
    monitor.wait_until("a peer's result", |run| run.verdict["probed_peers"][0]["node"] == "n2");
    let since = |start: usize, parts: &[&str]| {
        let has_all = |request: &&String| parts.iter().all(|part| request.contains(part));
        api.requests()[start..].iter().filter(has_all).count()
    };
    assert_eq!(since(0, &["/nodes"]), since(0, &["/nodes", "metadata.name=n"]));

    let start = api.requests().len();
    api.set_busy(Some(("endpointslices", 11)));
    monitor.wait_for_log("too busy to tell of EndpointSlice objects");
    monitor.wait_until("old state", |run| run.not_seen().contains(" old"));
    api.set_busy(None);
    monitor.wait_for_log("cluster state is current again");
    assert_eq!(since(start, &["/endpointslices"]), 2, "{:?}", api.requests());
    assert_eq!(since(start, &["resourceVersion=0"]), 0, "{:?}", api.requests());
}

#[test]
fn the_state_folder_of_the_first_release_is_enough_to_name_a_fault() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/../tracer/tests/fixtures/state");
    lab.outside.sh(&format!("cp -r '{released}' '{}'", lab.file("state").display()));
    let run = lab.run(&lab.n1, "check --no-cluster --state-dir state");
    run.expect("vip_not_translated", &["default/kubernetes"]);
    assert!(run.verdict["cluster_state"]["from"].to_string().contains("saved state"), "{run}");
}

#[test]
fn a_cluster_file_that_was_saved_by_an_earlier_release_still_opens() {
    let lab = Lab::new();
    fs::create_dir(lab.file("state")).unwrap();
    fs::copy(lab.file("cluster.json"), lab.file("state/cluster.txt")).unwrap();
    fs::write(lab.file("state/api.json"), "{\"services\":").unwrap();
    let run = lab.run(&lab.n1, "check --no-cluster --api-server 192.168.50.10:9 --state-dir state");
    assert!(
        run.status() == "healthy"
            && run.verdict["cluster_state"]["from"].to_string().contains("cluster.txt"),
        "{run}"
    );
    assert!(
        run.verdict["not_seen"].to_string().contains("https://192.168.50.10:9 failed"),
        "{run}"
    );
}
