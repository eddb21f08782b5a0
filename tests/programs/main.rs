//! Five real HAProxy, nginx or CoreDNS backends behind a Service, under wrk's load or a stream of lookups.

use std::{
    fs,
    process::Stdio,
    thread::{scope, sleep},
    time::{Duration, Instant},
};

use lab::{APP, APP_PORT, DNS, Lab, Pod, Process, kubernetes::tool, wait_for};

const RUNS: usize = 10;
const HEALTHY_RUN: Duration = Duration::from_secs(600);
const ANSWER: &str = "http-request return status 200 content-type text/plain string hello";
const ADDRESS: &str = "template IN A {\n answer \"{{ .Name }} 5 IN A 10.96.0.80\"\n }
 template IN AAAA {\n rcode NOERROR\n }";

type Server = fn(&Lab, &Pod, &str) -> Process;

fn five_pods(lab: &Lab) -> Vec<Pod> {
    let pods = lab.app_pods(&[&lab.n1, &lab.n1, &lab.n2, &lab.n2, &lab.n2]);
    lab.edit(DNS, |dns| dns.endpoints = pods.iter().map(|pod| pod.backend.clone()).collect());
    pods
}

/// Starts a server in each pod, with the rule that `rule` gives for its place.
fn start(
    lab: &Lab,
    pods: &[Pod],
    server: Server,
    rule: impl Fn(usize) -> &'static str,
) -> Vec<Process> {
    pods.iter().enumerate().map(|(at, pod)| server(lab, pod, rule(at))).collect()
}

/// Starts a server, and waits until it has its port.
fn serve(pod: &Pod, port: u16, command: &str) -> Process {
    let server = pod.spawn(command);
    let protocol = if port == 53 { "--udp" } else { "--tcp" };
    wait_for(command, || pod.sh(&format!("ss -ln {protocol}")).contains(&format!(":{port} ")));
    server
}

fn haproxy(lab: &Lab, pod: &Pod, rule: &str) -> Process {
    let config = format!(
        "global\n maxconn 500\n nbthread 1\ndefaults\n mode http\n timeout client 30s\n timeout tarpit 800ms
frontend app\n bind :::{APP_PORT} v4v6\n {rule}\n {ANSWER}\n"
    );
    fs::write(lab.file("haproxy.cfg"), config).unwrap();
    serve(pod, APP_PORT, &format!("haproxy -db -f {}", lab.file("haproxy.cfg").display()))
}

fn nginx(lab: &Lab, pod: &Pod, rule: &str) -> Process {
    let [file, pid, spool] = ["nginx.conf", "nginx.pid", "spool"].map(|name| lab.file(name));
    let spools = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {};", spool.display()));
    let config = format!(
        "daemon off; master_process off; pid {}; events {{}}
        http {{ access_log off; {} server {{ listen {APP_PORT}; {rule} return 200 hello; }} }}",
        pid.display(),
        spools.concat()
    );
    fs::write(&file, config).unwrap();
    serve(pod, APP_PORT, &format!("{} -e stderr -c {}", tool("nginx").display(), file.display()))
}

fn coredns(lab: &Lab, pod: &Pod, rule: &str) -> Process {
    let file = lab.file("Corefile");
    fs::write(&file, format!(".:53 {{\n {rule}\n}}\n")).unwrap();
    serve(pod, 53, &format!("{} -conf {}", tool("coredns").display(), file.display()))
}

fn wrk(lab: &Lab, seconds: u64, header: &str) {
    let mut wrk = lab.client.command("wrk");
    wrk.args([
        "-t1",
        "-c64",
        "-H",
        header,
        &format!("-d{seconds}s"),
        &format!("http://{}/", APP.v4()[0]),
    ]);
    assert_eq!(Process::spawn(wrk.stdout(Stdio::null())).0.wait().unwrap().code(), Some(0));
}

fn one_bad_web_server_is_named_each_time(server: Server, fault: &'static str, cause: &str) {
    let lab = Lab::new();
    let pods = five_pods(&lab);
    for bad in (0..pods.len()).cycle().take(RUNS) {
        let _servers = start(&lab, &pods, server, |at| if at == bad { fault } else { "" });
        let trace = lab.trace(&lab.n1);
        wrk(&lab, 4, "Connection: keep-alive");
        trace.stop().expect_only(cause, &[&format!("shop/app{bad} ")]);
    }
}

#[test]
fn one_slow_web_server_of_five() {
    one_bad_web_server_is_named_each_time(
        haproxy,
        "http-request tarpit deny_status 200",
        "backend_slow",
    );
}

#[test]
fn one_web_server_of_five_that_resets() {
    one_bad_web_server_is_named_each_time(
        nginx,
        "reset_timedout_connection on; return 444;",
        "connection_reset",
    );
}

#[test]
fn one_failing_resolver_of_five() {
    let lab = Lab::new();
    let pods = five_pods(&lab);
    let faults = [
        ("template IN A {\n rcode SERVFAIL\n }", "dns_failure"),
        ("erratic {\n drop 1\n }", "no_reply"),
    ];
    for (bad, (fault, cause)) in (0..pods.len()).cycle().zip(faults.into_iter().cycle()).take(RUNS)
    {
        // Only on its own node is a query seen to reach the resolver.
        let cause =
            if pods[bad].backend.node == lab.client.backend.node { "dns_failure" } else { cause };
        let _servers = start(&lab, &pods, coredns, |at| if at == bad { fault } else { ADDRESS });
        let trace = lab.trace(&lab.n1);
        lab.client.look_up(DNS.v4()[0], 100, 700);
        trace.stop().expect_only(cause, &[&format!("shop/app{bad}")]);
    }
}

/// The load swings between kept connections and a new one for each request.
#[test]
fn ten_healthy_minutes_raise_nothing() {
    let lab = Lab::new();
    let pods = five_pods(&lab);
    let _servers = [start(&lab, &pods, haproxy, |_| ""), start(&lab, &pods, coredns, |_| ADDRESS)];
    let (monitor, began) = (lab.monitor(&lab.n1, ""), Instant::now());
    let client = &lab.client;
    scope(|scope| {
        scope.spawn(|| {
            while began.elapsed() < HEALTHY_RUN {
                client.look_up(DNS.v4()[0], 50, 5000);
                sleep(Duration::from_secs(1));
            }
        });
        while began.elapsed() < HEALTHY_RUN {
            wrk(&lab, 27, "Connection: keep-alive");
            wrk(&lab, 3, "Connection: close");
        }
    });
    let [requests, lookups] =
        ["requests", "dns_lookups"].map(|name| monitor.metric(&format!("viptrace_{name}_total")));
    println!("{requests:?} requests and {lookups:?} lookups were measured");
    assert!(requests > Some(10_000.0) && lookups > Some(1000.0));
    assert!(monitor.raised().is_empty(), "{}", monitor.log());
    monitor.stop().expect_end("healthy", 0);
}
