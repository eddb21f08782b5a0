//! Backends that answer late, or never.

use lab::{APP, App, Backend, Lab, Run, WEB};

/// With this many connections to each address, every one of three backends gets enough.
pub const CLIENTS: usize = 24;

/// Three backends, of which the last takes 700 ms.
pub fn app_with_a_slow_backend(lab: &Lab) -> App {
    lab.app(&[&lab.n1, &lab.n2, &lab.n2], |at, talk| {
        talk.answer_after(if at == 2 { 700 } else { 0 })
    })
}

pub fn ask_twice(lab: &Lab) {
    lab.client.connect(&APP.both(), CLIENTS).all(|mut talk| talk.ask(2));
}

#[test]
fn one_slow_backend_is_named_with_the_servers_time_and_the_networks() {
    let lab = Lab::new();
    let _app = app_with_a_slow_backend(&lab);
    let trace = lab.trace(&lab.n1);
    ask_twice(&lab);
    let run = trace.stop();
    let phrases = [
        "shop/app2",
        "on n2 answers slowly: the server takes",
        "and the network",
        "\"scope\":\"service\"",
    ];
    run.expect_only("backend_slow", &phrases);
    run.keep_as("backend_slow");
    let counts = ["/connections", "/requests"].map(|field| run.measured(APP.0, field));
    assert_eq!(counts, [2 * CLIENTS as u64, 4 * CLIENTS as u64], "{run}");

    let text = run.report("");
    let row = text.lines().find(|line| line.starts_with("  shop/app2"));
    assert!(
        row.is_some_and(|row| row.contains(" ms")) && text.contains("n1: TRAFFIC IMPAIRED"),
        "{text}"
    );
    assert!(run.report("-o html").contains("class=\"bars culprit\""));
    for quiet in ["--threshold slow-time=5s", "--ignore backend_slow:shop/app", "--to shop/web"] {
        assert!(
            Run::parse(run.report(&format!("-o json {quiet}")).as_bytes()).findings().is_empty(),
            "{quiet}"
        );
    }
}

#[test]
fn a_backend_that_accepts_and_hangs() {
    let lab = Lab::with(lab::Proxy::Nftables);
    let _app = lab.app(&[&lab.n1, &lab.n2, &lab.n2], |at, talk| match at {
        0 => talk.drain(),
        _ => talk.answer_after(0),
    });
    for resets in [false, true] {
        let trace = lab.trace(&lab.n1);
        lab.client.connect(&APP.both(), CLIENTS).each(|mut talk| {
            let answer = talk.give_up_after(1200).and_then(|()| talk.ask(1));
            if resets { talk.reset() } else { answer }
        });
        lab::wait_for("the closes", || !trace.recorded_so_far().findings().is_empty());
        trace
            .stop()
            .expect_only("backend_slow", &["shop/app0", "does not answer", "gave up after"]);
    }
}

#[test]
fn connections_from_before_the_run_count() {
    let lab = Lab::new();
    let _app = app_with_a_slow_backend(&lab);
    let (from_pod, from_host) =
        (lab.client.connect(&APP.both(), CLIENTS), lab.n1.connect(&APP.both(), CLIENTS));
    for clients in [from_pod, from_host] {
        let trace = lab.trace(&lab.n1);
        clients.all(|mut talk| talk.ask(3));
        let run = trace.stop();
        run.expect("backend_slow", &["shop/app2", "the network at most"]);
        assert_eq!((run.findings().len(), run.exit), (1, Some(1)), "{run}");
    }
}

#[test]
fn a_lower_threshold_finds_a_backend_that_is_less_slow() {
    let lab = Lab::new();
    let _app = lab.app(&[&lab.n2, &lab.n2], |at, talk| talk.answer_after(300 * at as u64));
    let trace = lab.start(&lab.n1, "trace --threshold slow-time=250ms,slow-factor=2");
    ask_twice(&lab);
    trace.stop().expect_only("backend_slow", &["shop/app1"]);
}

#[test]
fn a_services_only_backend_has_its_times_shown_and_no_finding() {
    let lab = Lab::new();
    let _app = lab.app(&[&lab.n2], |_, talk| talk.answer_after(700));
    let trace = lab.trace(&lab.n1);
    lab.client.connect(&APP.v4(), 6).all(|mut talk| talk.ask(1));
    let run = trace.stays_quiet(6, "delivered");
    assert!(run.measured(APP.0, "/response_ns/median") >= 700_000_000, "{run}");
    assert!(run.report("").contains("\n  shop/app0  "), "{}", run.report(""));
}

#[test]
fn a_backend_is_not_judged_in_its_first_minute() {
    let lab = Lab::new();
    let app = app_with_a_slow_backend(&lab);
    let all: Vec<Backend> = app.pods.iter().map(|pod| pod.backend.clone()).collect();
    lab.relist(APP, all[..2].to_vec());
    let mut trace = lab.trace(&lab.n1);
    lab.relist(APP, all);
    // Once this Service's new name shows, the file has been read.
    lab.edit(WEB, |web| web.name = "shop/renamed".into());
    lab::wait_for("the new endpoint", || {
        lab.call(&lab.client, &WEB.v4(), "").answered();
        trace.recorded_so_far().lines.concat().contains("shop/renamed")
    });
    ask_twice(&lab);
    trace.wait_for_flows(2 * CLIENTS, "service", APP.0);
    let run = trace.stop();
    assert!(run.findings().is_empty(), "{run}");
    assert!(run.report("--threshold warm-up=0s").contains("backend_slow"));
}

#[test]
fn a_monitor_raises_it_and_leaves_the_nodes_status_and_alerts_alone() {
    let lab = Lab::new();
    let _app = app_with_a_slow_backend(&lab);
    let monitor = lab.monitor(&lab.n1, "--window 20s --record-dir flight");
    monitor.wait_for_status("healthy");
    ask_twice(&lab);
    assert_eq!(monitor.wait_for_cause("backend_slow").status(), "healthy");
    let gauge = r#"viptrace_traffic_findings{cause="backend_slow",peer="",scope="service",target_service="shop/app"}"#;
    assert_eq!(monitor.metric(gauge), Some(1.0));
    lab::wait_for("every answer", || {
        monitor.metric("viptrace_response_seconds_count") == Some(4.0 * CLIENTS as f64)
    });
    let p99 = monitor
        .metric(r#"viptrace_service_response_seconds{statistic="p99",target_service="shop/app"}"#);
    assert!(p99 >= Some(0.7), "{p99:?}");
    assert!(!monitor.get("/metrics").1.contains("viptrace_finding_flows{"));
    monitor.wait_for_log("cleared backend_slow");
    lab::wait_for("the gauge to go", || monitor.metric(gauge).is_none());
    monitor.stop().expect_end("healthy", 0);
    let replay = Run { recording: lab.file("flight"), ..Run::default() }.report("");
    assert!(replay.contains("backend_slow") && replay.contains("shop/app2"), "{replay}");
}
