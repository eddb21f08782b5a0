//! Traffic that overflows the kernel's key and socket tables. A packet or a handshake that is still
//! waiting must be traced all the same, and entries that are no longer needed are not a loss.

use std::{
    io::Write,
    net::UdpSocket,
    process::Stdio,
    time::{Duration, Instant},
};

use lab::{API, LOCAL, Lab, Pod, Process, Run, Tracer, machine};

/// Enough entries to fill nearly all of a table's slots, and few enough events to fit the ring.
const BATCH: u32 = 10_000;

/// The node's own DNS port. The kernel follows traffic to it, but the daemon makes no flows of it,
/// so it fills the tables at little cost.
const FILLER: (&str, u16) = ("10.244.2.1", 53);

/// Batches that are sure to evict an entry. A slow guest sends only as many as it must.
fn batches_to_evict() -> u32 {
    if machine::is_guest() { 2 } else { 5 }
}

/// Sends datagrams that arrive at once, each with a key of its own, and waits for the daemon.
fn fill_keys(lab: &Lab, trace: &mut Tracer, batches: u32) {
    // Until it execs, another test's child holds the socket of an earlier call.
    let mut server = None;
    lab::wait_for("the filler's port", || {
        server = lab.n2.enter(|| UdpSocket::bind(FILLER)).ok();
        server.is_some()
    });
    let server = server.unwrap();
    server.set_read_timeout(Some(machine::patience())).unwrap();
    let client = lab.caller.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    client.connect(FILLER).unwrap();
    for _ in 0..batches {
        for _ in 0..BATCH {
            client.send(&fastrand::u64(..).to_ne_bytes()).unwrap();
            server.recv(&mut [0; 8]).unwrap();
        }
        // The ring is read in order, so it is empty once this connection has been reported.
        let (port, _) = lab.call(&lab.caller, &API.v4(), "--wait 60000").results().remove(0);
        let src = format!("10.244.2.2:{port}");
        trace.wait_until(&src, |run| run.flows.values().any(|flow| flow["src"] == *src));
    }
}

/// Starts a script on n2 itself, in the lab's cgroup. Bash makes sockets without a thread for each.
fn bash(lab: &Lab, script: &str) -> Process {
    let script = format!("echo $$ >{}/pods/cgroup.procs; {script}", lab.cgroup().display());
    Process::spawn(lab.n2.command("bash").args(["-ec", &script]).stdin(Stdio::piped()))
}

/// Connects UDP sockets and closes them again.
fn fill_sockets(lab: &Lab, batches: u32) {
    let (count, (ip, port)) = (batches * BATCH, FILLER);
    let script = format!("for ((i = 0; i < {count}; i++)); do : >/dev/udp/{ip}/{port}; done");
    assert!(bash(lab, &script).0.wait().unwrap().success());
}

/// Points the rules of `LOCAL` at a pod that is no Service's endpoint. The kernel's filter does not
/// match that address, so only a key or a socket can link a translated packet to its flow.
///
/// Packets to the pod wait on n2 until [`answer_arp`] is called.
fn unlisted_backend(lab: &Lab) -> Pod {
    let pod = lab.n2.pod("shop/unlisted", 4);
    pod.set("ipv4/conf/eth0/arp_ignore=8");
    lab.n2.set("ipv4/neigh/veth4/mcast_solicit=1000");
    lab.edit(LOCAL, |local| local.rules = Some(vec![pod.backend.clone()]));
    pod
}

fn answer_arp(pod: &Pod) {
    pod.set("ipv4/conf/eth0/arp_ignore=0");
}

fn flows_that_left_for_the_backend(run: &Run) -> usize {
    let has_hop = |flow: &&serde_json::Value| {
        flow["hops"].as_array().unwrap().iter().any(|hop| hop["dst"] == "10.244.2.4:8080")
    };
    run.flows.values().filter(has_hop).count()
}

#[test]
fn a_datagram_that_waits_for_arp_is_followed_after_its_key_is_evicted() {
    /// Longer than the kernel reserves a slot for a key.
    const SLOT_EXPIRY: Duration = Duration::from_secs(7);
    let lab = Lab::new();
    let backend = unlisted_backend(&lab);
    let sockets = [(); 2].map(|()| lab.caller.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap());
    let send = |socket: &UdpSocket| {
        socket.send_to(&fastrand::u64(..).to_ne_bytes(), LOCAL.v4()[0]).unwrap();
    };
    // The daemon learns these flows' translations from conntrack, and the kernel programs do not.
    // So the daemon can join a hop to its flow however long the datagram waits.
    lab.n2.set("netfilter/nf_conntrack_udp_timeout=900");
    sockets.iter().for_each(send);
    lab.n2.ip("neigh flush dev veth4");
    let mut trace = lab.trace(&lab.n2);

    // The first key gets a slot, and loses it once that expires. The second spills, and is evicted.
    send(&sockets[0]);
    let expiry = Instant::now() + SLOT_EXPIRY;
    fill_keys(&lab, &mut trace, 1);
    send(&sockets[1]);
    fill_keys(&lab, &mut trace, batches_to_evict() - 1);
    std::thread::sleep(expiry.saturating_duration_since(Instant::now()));
    fill_keys(&lab, &mut trace, 1);
    answer_arp(&backend);

    trace.wait_until("both translated hops", |run| flows_that_left_for_the_backend(run) == 2);
    let run = trace.stop();
    assert_eq!(run.verdict["lost"], 0, "{run}");
}

#[test]
fn a_udp_socket_that_is_evicted_before_it_sends_is_followed() {
    let lab = Lab::new();
    let backend = unlisted_backend(&lab);
    answer_arp(&backend);
    let mut trace = lab.trace(&lab.n2);
    fill_sockets(&lab, 1);
    // The node's own packets are translated before any hook sees them.
    let connected = lab.file("connected");
    let script = format!(
        "exec 3<>/dev/udp/{}/80; : >{}; read; echo hello >&3; read",
        LOCAL.ips()[0],
        connected.display()
    );
    let client = bash(&lab, &script);
    lab::wait_for("the socket", || connected.exists());
    fill_sockets(&lab, batches_to_evict());
    writeln!(client.0.stdin.as_ref().unwrap()).unwrap();

    trace.wait_until("the translated hop", |run| flows_that_left_for_the_backend(run) == 1);
    let run = trace.stop();
    assert_eq!(run.verdict["lost"], 0, "{run}");
}

#[test]
fn a_handshake_is_seen_to_end_after_its_socket_is_evicted() {
    let lab = Lab::new();
    let backend = unlisted_backend(&lab);
    // Without tc, only the socket can show that the handshake ended.
    let mut trace = lab.start(&lab.n2, "trace --disable-hook tc");
    fill_sockets(&lab, 1);
    let _client = bash(&lab, &format!("exec 3<>/dev/tcp/{}/80; read", LOCAL.ips()[0]));
    lab::wait_for("the SYN", || lab.n2.sh("ip neigh show dev veth4").contains("10.244.2.4"));
    fill_sockets(&lab, batches_to_evict());
    answer_arp(&backend);

    trace.wait_until("the handshake", |run| {
        run.flows.values().any(|flow| flow["outcome"] == "delivered")
    });
    let run = trace.stop();
    assert_eq!(run.verdict["lost"], 0, "{run}");
}

#[test]
fn evicting_keys_and_sockets_that_are_no_longer_needed_is_not_a_loss() {
    let lab = Lab::new();
    let mut trace = lab.trace(&lab.n2);
    fill_sockets(&lab, 2);
    fill_keys(&lab, &mut trace, 2);
    let run = trace.stays_quiet(2, "delivered");
    assert_eq!(run.verdict["lost"], 0, "{run}");
    run.expect_end("healthy", 0);
}
