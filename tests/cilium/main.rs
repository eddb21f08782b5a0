//! Real Cilium in four modes. `cargo xtask test-cilium DIR` runs these, and their recordings are
//! among the fixtures.

mod faults;
mod healthy;
mod stage;

use lab::kubernetes::CiliumMode;
use stage::Stage;

/// What holds in every mode.
fn in_any_mode(stage: &Stage) {
    healthy::every_path_works(stage);
    healthy::services_come_and_go(stage);
    healthy::a_silent_peer_is_no_wrong_route(stage);
    faults::a_slot_is_missing(stage);
    faults::a_udp_frontend_is_missing(stage);
    faults::the_endpoint_map_leads_to_another_pod(stage);
    faults::a_tail_call_is_missing(stage);
    faults::an_ingress_policy_denies_a_remote_client(stage);
    faults::the_ipcache_lacks_a_peers_pod(stage);
}

#[test]
fn socket_balancing_with_vxlan() {
    let stage = Stage::start(CiliumMode::SocketVxlan, "socket");
    in_any_mode(&stage);
    faults::a_udp_socket_keeps_a_removed_backend(&stage);
}

#[test]
fn tc_balancing_with_bpf_host_routing() {
    let stage = Stage::start(CiliumMode::TcHostRouting, "tc");
    in_any_mode(&stage);
    faults::the_ct_map_is_full(&stage);
}

#[test]
fn native_routing() {
    let stage = Stage::start(CiliumMode::Native, "native");
    in_any_mode(&stage);
    healthy::an_empty_node_is_not_probed_from_the_health_endpoint(stage);
}

#[test]
fn beside_kube_proxy() {
    let stage = Stage::start(CiliumMode::BesideKubeProxy, "kube_proxy");
    in_any_mode(&stage);
    faults::kube_proxy_has_lost_its_rules(&stage);
}
