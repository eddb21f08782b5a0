//! Faults of Cilium's own.

use std::net::SocketAddr;

use lab::{API, Server, Vip, WEB, kubernetes::CiliumMode, wait_for};
use serde_json::json;

use crate::stage::{LOCAL, LOCAL_DNS, MapEntry, Stage};

pub fn a_slot_is_missing(stage: &Stage) {
    let _missing = WEB.both().map(|vip| MapEntry::slot(stage.n1(), vip, 1).change(None));
    let entry = "cilium_lb4_services_v2 lacks slot 1 of 1 for 10.96.0.80:80";
    let phrases = [entry, "default/server", "cilium-dbg bpf lb list"];
    let run =
        stage.viptrace("trace").finds(stage.call(&WEB.both(), ""), "missing_endpoint", &phrases);
    stage.keep(&run, "missing_endpoint-trace");
    let run = stage.viptrace("check").wait();
    run.expect("missing_endpoint", &[entry, "from the rules, not from a packet"]);
    assert_eq!(run.exit, Some(1), "{run}");
    stage.keep(&run, "missing_endpoint-check");
}

/// No probe goes to a NodePort. Beside kube-proxy, Cilium has none.
pub fn a_udp_frontend_is_missing(stage: &Stage) {
    if stage.mode != CiliumMode::BesideKubeProxy {
        let node_port = SocketAddr::from(([192, 168, 50, 11], 30053));
        let _missing = MapEntry::slot(stage.n1(), node_port, 0).change(None);
        let run = stage.viptrace("check").wait();
        run.expect("frontend_not_translated", &[LOCAL_DNS.0, "IPv4 NodePort 30053/udp"]);
        stage.keep(&run, "frontend_not_translated");
    }
}

pub fn an_ingress_policy_denies_a_remote_client(stage: &Stage) {
    let _policy = stage.policy(&json!({"endpointSelector": {"matchLabels": {"app": "web"}},
        "ingress": [{"fromEndpoints": [{"matchLabels": {"app": "nobody"}}]}]}));
    wait_for("the policy", || !stage.call(&WEB.v4(), "--wait 300").all_answered());
    let identity = |node, pod| {
        let value = MapEntry::endpoint(node, pod).value();
        u32::from_ne_bytes(value[32..36].try_into().unwrap())
    };
    let (client, server) = (&stage.workload.client, &stage.workload.server);
    let both = format!(
        "from identity {} to identity {}",
        identity(stage.n1(), client),
        identity(stage.n2(), server)
    );
    let trace = stage.cluster.viptrace(stage.n2(), "trace");
    let run = trace.finds(
        stage.call(&WEB.both(), "--count 2"),
        "policy_drop",
        &[&both, "\"certain\":true"],
    );
    assert!(!["broken", "degraded"].contains(&run.status()), "{run}");
    stage.keep(&run, "policy_drop");
}

pub fn the_ipcache_lacks_a_peers_pod(stage: &Stage) {
    let _policy = stage.policy(&json!({"endpointSelector": {"matchLabels": {"app": "client"}},
        "egress": [{"toEndpoints": [{"matchLabels": {"app": "web"}}]}]}));
    wait_for("the policy", || !stage.call(&LOCAL.v4(), "--wait 300").all_answered());
    stage.call(&WEB.v4(), "").answered();
    let server = &stage.workload.server;
    let _missing = MapEntry::ipcache(stage.n1(), server).change(None);
    let phrase = format!(
        "ipcache on n1 has no entry for {}, pod default/server",
        server.ips[0].min(server.ips[1])
    );
    let run = stage.viptrace("trace").finds(
        stage.call(&WEB.v4(), ""),
        "bpf_drop",
        &[&phrase, "\"scope\":\"node\""],
    );
    stage.keep(&run, "bpf_drop-ipcache");
}

pub fn the_endpoint_map_leads_to_another_pod(stage: &Stage) {
    let its_entry = MapEntry::endpoint(stage.n1(), &stage.other).value();
    let _wrong = MapEntry::endpoint(stage.n1(), &stage.local).change(Some(&its_entry));
    let phrases = ["packets for pod default/local to pod default/other", "cilium_lxc"];
    let run = stage.viptrace("trace").finds(stage.call(&LOCAL.v4(), ""), "wrong_route", &phrases);
    stage.keep(&run, "wrong_route-trace");
    // These probes go to another Service, so only the audit can find it.
    let run = stage.viptrace("check --proto udp --from host --ignore no_reply").wait();
    run.expect("wrong_route", &phrases);
    stage.keep(&run, "wrong_route-check");
}

pub fn a_tail_call_is_missing(stage: &Stage) {
    const IPV4_FROM_POD: u8 = 7;
    let victim = &stage.other;
    let call = |to: &[SocketAddr], options| stage.cluster.call_on(stage.n1(), victim, to, options);
    wait_for("the pod's programs", || call(&WEB.v4(), "--wait 500").all_answered());
    let id = u16::from_ne_bytes(
        MapEntry::endpoint(stage.n1(), victim).value()[6..8].try_into().unwrap(),
    );
    MapEntry::new(stage.n1(), &format!("cilium_calls_{id:05}"), &[IPV4_FROM_POD, 0, 0, 0]).delete();
    let phrases = ["missed tail call", "\"scope\":\"node\"", "\"certain\":true"];
    let run = stage.viptrace("trace").finds(call(&API.v4(), "--count 3"), "bpf_drop", &phrases);
    run.expect_end("broken", 1);
    stage.keep(&run, "bpf_drop-tail_call");
}

/// The agent cannot find the lab's pods' namespaces, so it does not end their sockets.
pub fn a_udp_socket_keeps_a_removed_backend(stage: &Stage) {
    let (cluster, vip) = (&stage.cluster, Vip("default/echo", 90, 80));
    let start = |name: &str| {
        let pod = cluster.pod(stage.n2(), name, "echo");
        (Server::udp(&pod, "[::]:8080", |_| Some(b"echo".into())), pod)
    };
    let (old_server, old) = start("default/echo-old");
    let ports = json!({"spec": {"ports": [{"port": 80, "targetPort": 8080, "protocol": "UDP"}]}});
    cluster.service_with(vip, "echo", &ports);
    wait_for("the Service", || stage.call(&vip.v4(), "--udp --wait 300").all_answered());

    let trace = stage.viptrace("trace --to default/echo");
    let mut pinned = stage.call(&vip.v4(), "--udp --times 200");
    wait_for("its first datagram", || old_server.served() > 2);
    let _new = start("default/echo-new");
    cluster.remove_pod(stage.n2(), old);
    wait_for("the new backend", || stage.call(&vip.v4(), "--udp --wait 300").all_answered());
    pinned.flows = 1;
    let run = trace.finds(pinned, "stale_conntrack", &["ss -K --udp", "pod default/client"]);
    assert!(!run.finding("stale_conntrack")["next"].to_string().contains("conntrack -D"), "{run}");
    stage.keep(&run, "stale_conntrack");
}

/// The map evicts its oldest entries, so an open connection loses its translation.
pub fn the_ct_map_is_full(stage: &Stage) {
    let server = Server::never_accepting(&stage.workload.server, "[::]:9000", 8);
    let vip = Vip("default/idle", 91, 80);
    stage.cluster.service_with(
        vip,
        "web",
        &json!({"spec": {"ports": [{"port": 80, "targetPort": 9000}]}}),
    );
    MapEntry::slot(stage.n1(), vip.v4()[0], 1);
    let mut trace = stage.viptrace("trace --to default/idle");
    let _client =
        stage.workload.client.enter(|| std::net::TcpStream::connect(vip.v4()[0])).unwrap();
    let mut accepted = server.accept();
    trace.wait_for_flows(1, "outcome", "delivered");
    stage.workload.client.enter(|| {
        for port in 10_000..30_000 {
            let closed = SocketAddr::new(stage.local.ips[0].min(stage.local.ips[1]), port);
            assert!(std::net::TcpStream::connect(closed).is_err());
        }
    });
    std::io::Write::write_all(&mut accepted, b"news").unwrap();
    trace.wait_for_flows(1, "cause", "conntrack_invalid");
    let run = trace.stop();
    run.expect("conntrack_invalid", &["cilium-dbg bpf ct list", "bpf-ct-global-tcp-max"]);
    stage.keep(&run, "conntrack_invalid");
}

/// Cilium still serves the pods, so only the host's flows and the NodePorts fail.
pub fn kube_proxy_has_lost_its_rules(stage: &Stage) {
    stage.cluster.stop_proxy(stage.n1());
    stage.n1().sh("iptables-save -t nat | grep -v -- '-d 10.96.0.80/32' | iptables-restore");
    let run = stage.viptrace("check").wait();
    run.expect("vip_not_translated", &["iptables-save", "for host clients"]);
    assert!(!run.finding("vip_not_translated")["next"].to_string().contains("cilium-dbg"), "{run}");
    stage.keep(&run, "vip_not_translated");
}
