//! BPF datapaths that go around netfilter, or drop.

use lab::{API, Backend, LOCAL, Lab, Program, WEB};

#[test]
fn a_socket_load_balancer_still_shows_the_vip_and_its_backend() {
    let lab = Lab::new();
    lab.edit(WEB, |service| service.missing_on = vec!["n1"]);
    let _balancer = Program::balancer(&lab.cgroup(), WEB, lab.web2.backend.ips, 8080);
    let trace = lab.trace(&lab.n1);
    let _calls = [(&*lab.client, ""), (&lab.client, "--udp"), (&lab.n1, "")]
        .map(|(from, how)| lab.call(from, &WEB.both(), how).answered());
    let run = trace.stays_quiet(6, "delivered");
    for flow in run.flows.values() {
        assert!(
            WEB.both().iter().any(|vip| flow["dst"] == vip.to_string())
                && flow["hops"][0]["dst"] == flow["backend"],
            "{flow}"
        );
    }
    let probed = lab.run(&lab.n1, "check --to shop/web");
    assert_eq!(probed.flows[&1]["backend"], "10.244.2.3:8080");
    probed.expect_end("healthy", 0);
    lab.expect_counted_in_kernel(&lab.n1, &lab.client, &[WEB]);
}

#[test]
fn a_socket_load_balancer_with_a_stale_backend_or_none() {
    let lab = Lab::new();
    let _balancers = [(WEB, 8080), (API, 0)]
        .map(|(vip, port)| Program::balancer(&lab.cgroup(), vip, Backend::at(2, 77).ips, port));
    let [stale, refused] = [WEB, API].map(|vip| {
        (
            lab.start(&lab.n1, &format!("trace --to {}", vip.0)),
            lab.call(&lab.client, &vip.both(), ""),
        )
    });
    stale.0.finds(stale.1, "stale_endpoint", &["10.244.2.77:8080"]);
    refused.0.finds(refused.1, "bpf_drop", &["cgroup connect", "lab_connect4"]);
}

#[test]
fn redirects_skip_hops_and_are_healthy() {
    let lab = Lab::new();
    let _balancers = [(LOCAL, &lab.web1), (WEB, &lab.web2)]
        .map(|(vip, pod)| Program::balancer(&lab.cgroup(), vip, pod.backend.ips, 8080));
    // The pods take frames for the node's MACs, which is what such a redirect hands them.
    lab.caller.sh("ip link set eth0 address 02:00:00:00:01:02");
    let programs = [
        Program::tc(&lab.n2, "lab_to_neigh", "veth2 in to flannel.1", lab.web1.backend.ips),
        Program::tc(&lab.n2, "lab_to_peer", "flannel.1 in to veth2", lab.caller.backend.ips),
    ];
    let trace = lab.trace(&lab.n2);
    let _calls =
        ["", "--udp --times 15"].map(|how| lab.call(&lab.caller, &LOCAL.both(), how).answered());
    lab::wait_for("3 s of datagrams", || lab.web1.udp.served() >= 30);
    let run = trace.stays_quiet(4, "delivered");
    assert!(programs.iter().all(|program| program.matched() >= 4));
    lab.expect_counted_in_kernel(&lab.n2, &lab.caller, &[LOCAL]);
    // Only its socket shows that such a check got its answer.
    lab.expect_counted(&lab.n2, &lab.caller, &[LOCAL], "--check");
    assert!(
        run.flows
            .values()
            .all(|flow| flow["service"] == "shop/local"
                && !flow["reply"].to_string().contains("veth2")),
        "{run}"
    );
}

#[test]
fn a_tc_program_drops() {
    let lab = Lab::new();
    let cases = [
        ("veth2 in", API.ips(), "tc ingress on veth2"),
        ("eth0 out clsact", Backend::host(10).ips, "tc egress on eth0"),
        ("veth2 out", lab.client.backend.ips, "tc egress on veth2"),
    ];
    for (place, matched, phrase) in cases {
        let _program = Program::tc(&lab.n1, "lab_drop", place, matched);
        lab.trace(&lab.n1).finds(
            lab.call(&lab.client, &API.both(), ""),
            "bpf_drop",
            &[phrase, "lab_drop"],
        );
        lab.n1.sh("for link in eth0 veth2; do tc qdisc del dev $link clsact || true; done");
    }
}

#[test]
fn an_xdp_program_drops() {
    let lab = Lab::on_veths();
    for native in [false, true] {
        let _program = Program::xdp_drop(&lab.n1, "eth0", native, Backend::host(11).ips);
        lab.trace(&lab.n1).finds(
            lab.call(&lab.client, &API.both(), ""),
            "bpf_drop",
            &["XDP on eth0", "lab_xdp_drop"],
        );
    }
}

#[test]
fn a_cgroup_program_drops() {
    let lab = Lab::new();
    let _program = Program::cgroup_drop(&lab.cgroup().join("pods"), API.ips());
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &API.both(), ""),
        "bpf_drop",
        &["cgroup egress", "lab_skb_drop"],
    );
}
