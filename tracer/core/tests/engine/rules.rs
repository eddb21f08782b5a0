//! Single rules, for what is hard to bring about on a real kernel.

use tracer_core::model::{
    cause::{Cause, Scope},
    cluster::{self, ClusterState},
    host::{Address, HostChange, HostItem, Link},
    net::{IfIndex, NetnsId},
    observation::Observation,
    packet::{Drop, Kind, Point},
    query::{Answer, Query},
};

use crate::{
    builder::{PORT, api},
    node::{BACKEND, Node, POD, UPLINK, VIP, tuple},
};

const FORWARD: &[&str] = &["nf_hook_slow", "ip_forward"];

#[test]
fn forwarding_that_is_off_on_one_interface_names_that_setting() {
    Node::with_service()
        .setting("net/ipv4/conf/veth0/forwarding", 0)
        .setting("net/ipv4/ip_forward", 1)
        .dropped(BACKEND, "IP_INADDRERRORS", &["ip_error"])
        .finds(Cause::ForwardingDisabled, &["net.ipv4.conf.veth0.forwarding = 0"]);
}

#[test]
fn a_full_conntrack_table_is_certain_only_at_its_limit() {
    for (count, certain) in [(1000, true), (950, false)] {
        let finding = Node::with_service()
            .setting("net/netfilter/nf_conntrack_count", count)
            .setting("net/netfilter/nf_conntrack_max", 1000)
            .dropped(VIP, "NETFILTER_DROP", &["nf_hook_slow", "ip_rcv"])
            .finds(Cause::ConntrackFull, &["nf_conntrack_max=2000"]);
        assert_eq!(finding.certain, certain);
    }
}

#[test]
fn a_drop_is_policy_only_in_a_datapaths_policy_chain() {
    for (chain, rule, cause) in [
        ("cali-tw-cali12", "Drop if no policies passed packet", Cause::PolicyDrop),
        ("KUBE-POD-FW-AB", "-j REJECT", Cause::PolicyDrop),
        ("ANTREA-POL-X", "-j DROP", Cause::PolicyDrop),
        ("cali-fw-cali12", "Drop VXLAN encapped packets", Cause::FirewallDrop),
        ("SITE", "-j DROP", Cause::FirewallDrop),
    ] {
        let node = Node::with_service().drop_rule(chain, rule);
        node.dropped(BACKEND, "NETFILTER_DROP", FORWARD).finds(cause, &[chain, rule]);
    }
}

#[test]
fn the_next_command_is_for_the_datapath_that_translates_services() {
    for (links, command) in [
        (&["cilium_host"][..], "cilium-dbg bpf lb list"),
        (&["cilium_host", "kube-ipvs0"], "ipvsadm -Ln"),
        (&["br-int"], "ovn-nbctl ls-lb-list n1"),
        (&["br-int", "antrea-gw0"], "ovs-ofctl dump-flows br-int"),
        (&[], "nft list ruleset; iptables-save"),
    ] {
        let add = |node: Node, (name, index): (&&str, u32)| node.link(index, name, |_| {});
        let node = links.iter().zip(10..).fold(Node::with_service(), add);
        node.sent(VIP).finds(Cause::VipNotTranslated, &[command]);
    }
}

#[test]
fn a_drop_of_what_a_bridged_pod_sends_is_not_taken_for_a_flooded_copy() {
    let mut node = Node::with_service().bridged();
    let (netns, reason) = (NetnsId(POD.0.into()), Some("XFRM_POLICY".into()));
    let drop =
        Drop { netns, reason, function: None, stack: vec![], segment_size: None, notice: None };
    node.see(Point::Drop(drop.into()), POD, Kind::Syn, 1, tuple(Kind::Syn, PORT, VIP));
    node.finds(Cause::KernelDrop, &["XFRM_POLICY"]);
}

#[test]
fn a_switchs_drop_is_known_by_its_function_where_its_reason_has_no_name() {
    let finding = Node::with_service()
        .link(9, "br-int", |link: &mut Link| link.kind = Some("openvswitch".into()))
        .dropped(BACKEND, "reason 196609", &["ovs_dp_process_packet"])
        .finds(Cause::OvsDrop, &["Open vSwitch on n1", "in_port=veth0"]);
    assert!(finding.certain);
}

#[test]
fn a_service_without_endpoints_is_not_the_nodes_fault_wherever_its_packets_go() {
    let finding = Node::new().service(api(&[])).sent(VIP).finds(Cause::NoEndpoints, &[]);
    assert_eq!(finding.scope, Scope::Service);
}

#[test]
fn br_netfilter_is_said_to_be_missing_only_if_the_host_found_it_so() {
    for (answer, said, unsaid) in [
        (Answer::Absent, "br_netfilter is not loaded", "not seen: net"),
        (Answer::Unavailable("no answer in time".into()), "no answer in time", "not loaded"),
        (Answer::Setting(0), "bridge-nf-call-iptables = 0", "not loaded"),
    ] {
        let mut node =
            Node::with_service().bridged().answer(|q| matches!(q, Query::Setting(_)), answer);
        let (syn, other) = (tuple(Kind::Syn, PORT, BACKEND), IfIndex(3));
        node.request(Kind::Syn, PORT, None);
        node.see(Point::TcEgress, other, Kind::Syn, PORT.into(), syn);
        node.see(Point::TcIngress, other, Kind::SynAck, 7, syn.reversed());
        node.see(Point::TcEgress, POD, Kind::SynAck, 7, syn.reversed());
        let finding = node.finds(Cause::ReplyNotTranslated, &[said]);
        assert!(!finding.evidence.concat().contains(unsaid), "{finding:?}");
    }
}

#[test]
fn a_ruleset_that_could_not_be_read_is_not_blamed_on_missing_tools() {
    Node::with_service()
        .answer(|_| true, Answer::Unavailable("no answer in time".into()))
        .dropped(BACKEND, "NETFILTER_DROP", FORWARD)
        .finds(Cause::FirewallDrop, &["the ruleset could not be read: no answer in time"]);
}

#[test]
fn the_nodes_ipv6_address_is_missed_only_where_ipv6_is_in_use() {
    for uses_ipv6 in [false, true] {
        let mut node = Node::new();
        let mut held = vec!["192.0.2.11/24"];
        held.extend(uses_ipv6.then_some("fd44:1::1/64"));
        let address =
            |net: &&str| HostItem::Address(Address { net: net.parse().unwrap(), link: UPLINK });
        let added = held.iter().map(address).collect();
        node.observe(Observation::Host(HostChange { added, ..HostChange::default() }));
        let addresses = ["192.0.2.11", "fd50::11"].map(|ip| ip.parse().unwrap()).into();
        let nodes = Some(vec![cluster::Node {
            name: "n1".into(),
            addresses,
            pod_cidrs: Vec::new(),
            zone: None,
        }]);
        node.observe(Observation::Cluster(Box::new(ClusterState {
            nodes,
            ..ClusterState::default()
        })));
        node.wait(3000);
        let verdict = node.end();
        let is_down = verdict.findings.iter().any(|finding| finding.cause == Cause::UplinkDown);
        let is_said = verdict.not_seen.iter().any(|text| text.contains("only IPv4 is judged"));
        assert_eq!((is_down, is_said), (uses_ipv6, !uses_ipv6), "{verdict:?}");
    }
}
