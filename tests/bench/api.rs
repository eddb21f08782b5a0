//! What one monitor and `status` ask of a real API server that has 5,000 Nodes and 10,000 Services.

use std::{
    fmt::Write,
    fs,
    thread::sleep,
    time::{Duration, Instant, SystemTime},
};

use lab::{
    Monitor,
    kubernetes::{Kubernetes, Node},
};
use serde_json::{Value, json};

use crate::{heading, sample::Sample};

const NODES: u32 = 5000;
const SERVICES: u32 = 10_000;
/// The time after a start or a recovery that still counts as part of it.
const SETTLING: Duration = Duration::from_secs(30);
const RUNS: usize = 5;
/// Counts what the API server sends, and each TLS ClientHello. A probe's handshake is in neither.
const COUNTERS: &str = "nft 'add table ip bench; add counter ip bench received; add counter ip bench hellos; \
    add chain ip bench in { type filter hook prerouting priority -400; }; \
    add chain ip bench out { type filter hook postrouting priority 400; }; \
    add rule ip bench in tcp sport 6443 tcp flags & (syn | rst) == 0 counter name received; \
    add rule ip bench out tcp dport 6443 @ih,0,16 0x1603 @ih,40,8 1 counter name hellos'";

#[derive(clap::Args)]
#[group(id = "api")]
pub struct Options {
    /// For `api`, how long the monitor runs undisturbed
    #[arg(long, default_value = "1h")]
    steady: humantime::Duration,
}

pub fn run(options: &Options) {
    let (cluster, workload) = Kubernetes::start("nftables", 2);
    let [n1, n2] = &cluster.nodes[..] else { unreachable!("it has two nodes") };
    [n1, n2].into_iter().for_each(|node| cluster.stop_proxy(node));
    // One real node answers for all the endpoints.
    n1.ip("route add 10.128.0.0/9 via 192.168.50.12");
    n2.ip("route add local 10.128.0.0/9 dev lo");
    let _server = (lab::Server::tcp(n2, "[::]:8080", "any"), workload);
    fill(&cluster);
    time_status(&cluster);

    cluster.install_chart("monitor.extraArgs={--no-audit}");
    n1.sh(COUNTERS);
    heading(&[
        "One monitor's",
        "Requests",
        "Lists among them",
        "TLS connections",
        "Received, MB",
        "Resident, MiB",
    ]);
    let mut meter = Meter { cluster: &cluster, node: n1, last: [0; 4] };
    let monitor = cluster.monitor(n1);
    sleep(SETTLING);
    meter.row("start", &monitor);
    sleep(*options.steady);
    meter.row(&format!("steady {}", options.steady), &monitor);
    cluster.control.stop_api_server();
    cluster.control.start_api_server();
    monitor.wait_for_log("cluster state is current again");
    sleep(SETTLING);
    meter.row("recovery", &monitor);
}

fn time_status(cluster: &Kubernetes) {
    let plugin = lab::binary("kubectl-viptrace");
    let timed = |run: &dyn Fn() -> String| -> Sample {
        let once = |_| {
            let (began, text) = (Instant::now(), run());
            assert!(text.contains("3 broken"), "{text}");
            began.elapsed().as_secs_f64()
        };
        (0..RUNS).map(once).collect()
    };
    let direct = timed(&|| cluster.status("--stale-after 1h").1);
    let folder = plugin.parent().expect("a folder");
    let by_plugin = timed(&|| cluster.plugin(&[folder], "status --stale-after 1h").wait().stdout);
    let lines = cluster.status("--stale-after 1h").1.lines().count();
    println!(
        "`status` takes {direct:.1} s, and the plugin's {by_plugin:.1} s. It prints {lines} lines.\n"
    );
}

struct Meter<'a> {
    cluster: &'a Kubernetes,
    node: &'a Node,
    last: [u64; 4],
}

impl Meter<'_> {
    /// Prints what has happened since the last row.
    fn row(&mut self, name: &str, monitor: &Monitor<'_>) {
        let audit = self.cluster.control.audit();
        let requests = Vec::from_iter(audit.iter().filter(|it| it["stage"] == "RequestReceived"));
        let lists = requests.iter().filter(|it| it["verb"] == "list").count();
        let counter = |name: &str, field: &str| {
            let listed = self.node.sh(&format!("nft -j list counter ip bench {name}"));
            let listed: Value = serde_json::from_str(&listed).expect("JSON");
            listed["nftables"][1]["counter"][field].as_u64().expect("a count")
        };
        let now = [
            requests.len() as u64,
            lists as u64,
            counter("hellos", "packets"),
            counter("received", "bytes"),
        ];
        let [requests, lists, hellos, bytes] = std::array::from_fn(|at| now[at] - self.last[at]);
        let (megabytes, resident) = (bytes as f64 / 1e6, monitor.resources().resident_kib / 1024);
        println!("| {name} | {requests} | {lists} | {hellos} | {megabytes:.2} | {resident} |");
        self.last = now;
    }
}

/// Each Node has 30 images, and each Service two endpoints.
fn fill(cluster: &Kubernetes) {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let range = |node: u32| format!("10.{}.{}", 128 + node / 256, node % 256);
    let node = |number: u32| {
        let image = |at: u32| {
            json!({"sizeBytes": 1 << 27, "names": [
            format!("registry.example/team/image-{at}@sha256:{number:064}"), format!("registry.example/team/image-{at}:1.0")]})
        };
        let (reason, fails) = if number % 2000 == 7 {
            ("Broken", " | fails: a/b (no_route)")
        } else {
            ("Healthy", " | works: a/b")
        };
        let ours = json!({"type": "ServicePathProblem", "status": "False", "reason": reason,
            "message": format!("a summary{fails}"), "lastHeartbeatTime": now, "lastTransitionTime": now});
        let address = json!({"type": "InternalIP", "address": format!("172.16.{}.{}", number / 250, number % 250 + 1)});
        (
            "/api/v1/nodes",
            json!({"metadata": {"name": format!("node-{number}")},
            "spec": {"podCIDR": format!("{}.0/24", range(number))},
            "status": {"addresses": [address], "conditions": [ours], "images": Vec::from_iter((0..30).map(image))}}),
        )
    };
    let service = |number: u32| {
        let (name, ports) = (format!("s{number}"), json!([{"port": 8080}]));
        let endpoint = |node: u32| json!({"addresses": [format!("{}.{}", range(node), 2 + number / NODES * 2 + node % 2)], "nodeName": format!("node-{node}")});
        let slice = json!({"metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4", "ports": ports, "endpoints": ([number % NODES, (number + 1) % NODES].map(endpoint))});
        [
            (
                "/api/v1/namespaces/default/services",
                json!({"metadata": {"name": name}, "spec": {"ports": ports}}),
            ),
            ("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", slice),
        ]
    };
    let mut config = String::new();
    for (path, object) in (0..NODES).map(node).chain((0..SERVICES).flat_map(service)) {
        let (url, json) = (format!("http://127.0.0.1:8001{path}"), Value::from(object.to_string()));
        writeln!(config, "next\nurl={url}\njson={json}\noutput=/dev/null\nfail").expect("a string");
    }
    let control = &cluster.control;
    fs::write(control.file("fill"), &config["next\n".len()..]).expect("a writable folder");
    let _proxy = control.spawn(&control.host, "kubectl", "--kubeconfig kubeconfig proxy");
    lab::wait_for("kubectl's proxy", || control.host.sh("ss -ltn").contains(":8001 "));
    control
        .host
        .sh(&format!("curl -sS --parallel --parallel-max 8 -K {}", control.file("fill").display()));
}
