//! A node that is cut off from its peers, and the faults of one peer or one Service that look like it.

use lab::{Lab, Node, Pod, Run, Service, Vip, WEB};

const THIRD: Vip = Vip("shop/third", 83, 80);
const BLOCK_TUNNEL: &str = "iptables -I INPUT -p udp --dport 8472 -j DROP";

/// A lab with a third node, whose pod serves [`THIRD`].
fn three_nodes() -> (Lab, Node, Pod) {
    let lab = Lab::new();
    let n3 = lab.third_node();
    let web3 = n3.pod("shop/web3", 3);
    lab.list_pod(&web3.backend);
    lab.add_services([Service::new(THIRD, vec![web3.backend.clone()])]);
    (lab, n3, web3)
}

fn causes(run: &Run) -> Vec<&str> {
    let mut causes = Vec::from_iter(run.findings().iter().filter_map(|f| f["cause"].as_str()));
    causes.dedup();
    causes
}

#[test]
fn the_tunnels_port_is_blocked_to_every_peer() {
    let (lab, n3, _web3) = three_nodes();
    for peer in [&lab.n2, &n3] {
        peer.sh(BLOCK_TUNNEL);
    }
    let run = lab.run(&lab.n1, "check");
    run.expect(
        "node_isolated",
        &["over IPv4", "over IPv6", "n2, n3", "udp port 8472", r#""certain":true"#],
    );
    assert_eq!((causes(&run), run.exit), (vec!["node_isolated"], Some(1)), "{run}");

    let monitor = lab.monitor(&lab.n1, "");
    let _calls = lab.call(&lab.client, &[WEB.both(), THIRD.both()].concat(), "--count 3");
    assert_ne!(monitor.wait_for_cause("node_isolated").status(), "healthy");
}

#[test]
fn one_family_is_cut_off_and_the_other_works() {
    let (lab, n3, _web3) = three_nodes();
    for peer in [&lab.n2, &n3] {
        peer.sh("ip6tables -I FORWARD -j DROP");
    }
    let run = lab.run(&lab.n1, "check");
    run.expect("node_isolated", &["over IPv6"]);
    assert!(!run.to_string().contains("over IPv4"), "{run}");
}

#[test]
fn one_dead_peer_is_that_peers_fault() {
    let (lab, _n3, _web3) = three_nodes();
    lab.n2.sh(BLOCK_TUNNEL);
    let run = lab.run(&lab.n1, "check");
    assert_eq!(causes(&run), ["no_reply"], "{run}");
    run.expect("no_reply", &["sent it on correctly"]);
    run.expect_end("healthy", 0);
}

#[test]
fn one_service_that_is_silent_on_every_peer_is_not_the_nodes_fault() {
    let (lab, _n3, web3) = three_nodes();
    lab.edit(THIRD, |third| {
        (third.endpoints, third.target_port) =
            (vec![web3.backend.clone(), lab.caller.backend.clone()], 9000)
    });
    for pod in [&web3, &lab.caller] {
        pod.sh_both("$iptables -I INPUT -p tcp --dport 9000 -j DROP");
    }
    let run = lab.run(&lab.n1, "check");
    assert_eq!(causes(&run), ["no_reply"], "{run}");
    run.expect_end("healthy", 0);
}

#[test]
fn a_node_whose_only_peer_is_silent_is_not_called_healthy() {
    let lab = Lab::new();
    lab.n2.sh(BLOCK_TUNNEL);
    let run = lab.run(&lab.n1, "check");
    assert!(run.last_line().contains("no pod on a peer answers"), "{run}");
    run.expect_end("unknown", 3);
}

#[test]
fn the_tunnel_has_no_entry_for_a_peer() {
    let lab = Lab::new();
    lab.n1.sh("bridge fdb del 02:00:00:00:01:02 dev flannel.1");
    let said = ["02:00:00:00:01:02", "peer n2", "192.168.50.12", "bridge fdb show dev flannel.1"];
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "fdb_entry_missing", &said);
    // The replies of a local backend meet the same gap.
    lab.trace(&lab.n1).finds(
        lab.call(&lab.caller, &lab::LOCAL.both(), ""),
        "fdb_entry_missing",
        &said,
    );

    lab.n1.sh("bridge fdb add 00:00:00:00:00:00 dev flannel.1 dst 192.168.50.12");
    lab.run(&lab.n1, "check").expect_end("healthy", 0);
}

#[test]
fn the_tunnels_entry_leads_to_another_peer() {
    let (lab, _n3, _web3) = three_nodes();
    lab.n1.sh("bridge fdb replace 02:00:00:00:01:02 dev flannel.1 dst 192.168.50.13");
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "wrong_route",
        &["its tunnel leads to n3"],
    );
}
