//! The commands that findings suggest, pasted as they stand.

use lab::{API, Backend, Calls, LOCAL, Lab, Node, Program, Server, Vip, WEB};

/// The lines of one finding that are to be run on its node.
struct Steps<'a> {
    node: &'a Node,
    reading: Vec<String>,
    changing: Vec<String>,
}

impl<'a> Steps<'a> {
    #[track_caller]
    fn of(lab: &Lab, node: &'a Node, cause: &str, call: impl FnOnce() -> Calls) -> Self {
        let trace = lab.trace(node);
        let run = trace.finds(call(), cause, &[]);
        let all =
            run.finding(cause)["next"].as_array().unwrap().iter().map(|it| it.as_str().unwrap());
        let here =
            all.filter(|line| line.contains(&format!("  # on {}", node.name))).map(String::from);
        let (changing, reading) = here.partition(|line| line.contains("CHANGES"));
        Self { node, reading, changing }
    }

    /// Checks that what only reads runs, and shows each of these between it.
    #[track_caller]
    fn show(self, phrases: &[&str]) -> Self {
        let mut shown = String::new();
        for line in &self.reading {
            let output = self.node.command("sh").args(["-c", line]).output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(!text.contains("sh: ") && !text.contains("Usage"), "{line}\n{text}");
            shown += &text;
        }
        assert!(phrases.iter().all(|it| shown.contains(it)), "{:#?}\n{shown}", self.reading);
        self
    }

    #[track_caller]
    fn mend(self, call: impl FnOnce() -> Calls) {
        assert!(!self.changing.is_empty());
        self.changing.iter().for_each(|line| drop(self.node.sh(line)));
        call().answered();
    }
}

#[test]
fn settings_and_policies_are_shown_and_mended() {
    let lab = Lab::new();
    for (fault, cause, shown) in [
        (
            "sysctl -qw net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0",
            "forwarding_disabled",
            "ip_forward = 0",
        ),
        ("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP", "firewall_drop", ":FORWARD DROP"),
    ] {
        lab.n1.sh(fault);
        let call = || lab.call(&lab.client, &API.both(), "");
        Steps::of(&lab, &lab.n1, cause, call).show(&[shown]).mend(call);
    }
    lab.n1.sh("bridge link set dev veth3 hairpin off");
    let call = || lab.call(&lab.web1, &LOCAL.v4(), "");
    Steps::of(&lab, &lab.n1, "hairpin_blocked", call).show(&["hairpin off"]).mend(call);

    lab.n1.set("bridge/bridge-nf-call-iptables=0");
    let call = || lab.call(&lab.client, &LOCAL.v4(), "");
    Steps::of(&lab, &lab.n1, "reply_not_translated", call)
        .show(&["bridge-nf-call-iptables = 0"])
        .mend(call);
}

#[test]
fn rules_routes_and_neighbours_are_shown() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1", "n2"]);
    lab.edit(LOCAL, |it| it.rules = Some(vec![Backend::at(1, 77)]));
    let call = |from: &lab::Namespace, vip: Vip| lab.call(from, &vip.both(), "");
    for (node, pod) in [(&lab.n1, &lab.client), (&lab.n2, &lab.caller)] {
        Steps::of(&lab, node, "vip_not_translated", || call(pod, API))
            .show(&["no rule has 10.96.0.1", "no rule has fd96::1"]);
    }
    Steps::of(&lab, &lab.n1, "stale_endpoint", || call(&lab.client, LOCAL))
        .show(&["10.244.1.77:8080"]);
    for (fault, cause, shown) in [
        ("ip route add blackhole 10.244.2.3", "no_route", "Invalid argument"),
        (
            "ip route replace 10.244.2.3 via 192.168.50.99",
            "neighbor_failed",
            "192.168.50.99 dev eth0",
        ),
        (
            "ip route del 10.244.2.3; ip neigh flush to 192.168.50.99; bridge fdb del 02:00:00:00:01:02 dev flannel.1",
            "fdb_entry_missing",
            "",
        ),
    ] {
        lab.n1.sh(fault);
        Steps::of(&lab, &lab.n1, cause, || lab.call(&lab.client, &WEB.v4(), "")).show(&[shown]);
    }
}

#[test]
fn a_pods_own_state_is_shown_from_the_node() {
    let lab = Lab::new();
    let _servers = (
        Server::tcp(&lab.web1, "127.0.0.1:9000", "web1"),
        Server::never_accepting(&lab.web1, "[::]:9001", 1),
    );
    let call = || lab.call(&lab.client, &LOCAL.both(), "");
    lab.edit(LOCAL, |service| service.target_port = 9000);
    Steps::of(&lab, &lab.n1, "backend_refused", call).show(&["127.0.0.1:9000"]);

    lab.edit(LOCAL, |service| service.target_port = 9001);
    let _filling = lab.call(&lab.client, &LOCAL.both(), "--wait 300").answered();
    Steps::of(&lab, &lab.n1, "backend_overloaded", call).show(&["LISTEN 2      1"]);

    lab.web1.sh("iptables -A INPUT -p tcp -m comment --comment mine -j DROP");
    lab.edit(LOCAL, |service| service.target_port = 8080);
    Steps::of(&lab, &lab.n1, "firewall_drop", || lab.call(&lab.client, &LOCAL.v4(), ""))
        .show(&["mine"]);

    lab.n1.set("bridge/bridge-nf-call-iptables=0");
    lab.client.ip("neigh replace 10.244.1.1 dev eth0 lladdr 02:00:00:00:00:99");
    Steps::of(&lab, &lab.n1, "wrong_mac", || lab.call(&lab.client, &API.v4(), ""))
        .show(&["02:00:00:00:00:99 PERMANENT"]);
}

#[test]
fn the_suggested_ping_is_as_large_as_the_lost_packets() {
    let lab = Lab::new();
    lab.n1.sh("ip link set flannel.1 mtu 1440
        iptables -I OUTPUT -p icmp -j DROP; ip6tables -I OUTPUT -p icmpv6 --icmpv6-type packet-too-big -j DROP");
    let call = || lab.call(&lab.client, &WEB.both(), "--size 20000 --times 1");
    let steps = Steps::of(&lab, &lab.n1, "mtu_black_hole", call);
    let steps =
        steps.show(&["1422(1450) bytes", "1402 data bytes", "100% packet loss", "mtu 1440"]);
    lab.n1.sh("ip link set flannel.1 mtu 1450");
    steps.reading.iter().for_each(|line| drop(lab.n1.sh(line)));
}

#[test]
fn a_stale_entry_is_shown_and_deleted() {
    let lab = Lab::new();
    let pinned = lab.call(&lab.client, &WEB.both(), "--udp --times 100").answered();
    lab.edit(WEB, |service| service.endpoints = vec![lab.caller.backend.clone()]);
    let call = || {
        lab.n2.sh("ip link del veth3");
        lab.call(&lab.client, &WEB.both(), "--udp").answered();
        pinned
    };
    let steps = Steps::of(&lab, &lab.n1, "stale_conntrack", call)
        .show(&["src=10.244.2.3", "src=fd44:2::3"]);
    steps.changing.iter().for_each(|line| drop(lab.n1.sh(line)));
    assert!(!lab.n1.sh("conntrack -L -p udp").contains("src=10.244.2.3"));
}

#[test]
fn queues_and_programs_are_shown() {
    let lab = Lab::new();
    let call = || lab.call(&lab.client, &API.v4(), "");
    lab.n1.sh("ping -c1 192.168.50.10; tc qdisc add dev eth0 root pfifo limit 0");
    Steps::of(&lab, &lab.n1, "queue_drop", call).show(&["qdisc pfifo", "limit 0p"]);
    lab.n1.sh("tc qdisc del dev eth0 root");
    let _program = Program::tc(&lab.n1, "lab_drop", "eth0 out", Backend::host(10).ips);
    Steps::of(&lab, &lab.n1, "bpf_drop", call).show(&["lab_"]);
}

#[test]
fn a_name_with_shell_syntax_stays_one_word() {
    let lab = Lab::new();
    let name = "a'b;$(>x)`>y`";
    lab.n1.command("ip").args(["link", "set", "veth3", "down"]).status().unwrap();
    lab.n1.command("ip").args(["link", "set", "veth3", "name", name, "up"]).status().unwrap();
    lab.n1.command("bridge").args(["link", "set", "dev", name, "hairpin", "off"]).status().unwrap();
    lab.n1.wait_for_link(name);
    let call = || lab.call(&lab.web1, &LOCAL.v4(), "");
    Steps::of(&lab, &lab.n1, "hairpin_blocked", call).show(&[name, "hairpin off"]).mend(call);
}
