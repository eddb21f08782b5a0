//! A node without its uplink, or without its CNI.

use std::fs;

use lab::{API, Lab, WEB};
use serde_json::json;

#[test]
fn the_uplink_goes_during_the_run() {
    for (on_fabric, script, phrase) in [
        (true, "ip link set port11 down", "eth0 has no carrier"),
        (false, "ip address flush dev eth0 scope global", "eth0 lost its address 192.168.50.11/24"),
        (false, "ip link del eth0", "eth0 was removed"),
    ] {
        let lab = Lab::on_veths();
        let trace = lab.trace(&lab.n1);
        let _worked = lab.call(&lab.client, &API.both(), "").answered();
        if on_fabric {
            lab.fabric.sh(script)
        } else {
            lab.n1.sh(script)
        };
        let calls = lab.call(&lab.client, &[API.both(), WEB.both()].concat(), "");
        let run = trace.finds(calls, "uplink_down", &[phrase, "into the run"]);
        assert_eq!(run.findings().len(), 1, "{run}");
        run.expect_end("broken", 1);
    }
}

#[test]
fn one_familys_default_route_goes_with_no_traffic() {
    let lab = Lab::new();
    let trace = lab.start(&lab.n1, "trace --duration 2s");
    lab.n1.sh("ip -6 route del default");
    let run = trace.wait();
    run.expect("uplink_down", &["IPv6", "lost its default route"]);
    run.expect_end("broken", 1);
}

#[test]
fn the_nodes_address_is_on_no_interface_at_start() {
    let lab = Lab::new();
    lab.n1.sh("ip address del 192.168.50.11/24 dev eth0");
    lab.run(&lab.n1, "trace --duration 200ms")
        .expect("uplink_down", &["192.168.50.11 is on no interface"]);
}

#[test]
fn a_route_that_comes_straight_back_is_no_outage() {
    let lab = Lab::new();
    let trace = lab.trace(&lab.n1);
    lab.n1.sh("ip route del default; sleep 0.2; ip route add default via 192.168.50.1");
    let _calls = lab.call(&lab.client, &API.both(), "").answered();
    trace.stays_quiet(2, "delivered").expect_end("healthy", 0);
}

fn without_pods() -> Lab {
    let lab = Lab::new();
    lab.n1.sh("ip link del veth2; ip link del veth3");
    lab.edit(lab::LOCAL, |service| service.endpoints = vec![lab.web2.backend.clone()]);
    lab.add_object(json!({"kind": "Pod", "metadata": {"namespace": "kube-system", "name": "cilium-x7"},
        "spec": {"nodeName": "n1", "hostNetwork": true}, "status": {"containerStatuses": [{"ready": false, "restartCount": 14}]}}));
    lab
}

#[test]
fn an_empty_cni_folder_and_a_missing_one() {
    let lab = without_pods();
    let unknown = lab.run(&lab.n1, "check");
    assert!(unknown.verdict["not_seen"].to_string().contains("no pod is on n1"), "{unknown}");
    unknown.expect_end("healthy", 0);
    fs::create_dir(lab.file("cni")).unwrap();
    let run = lab.run(&lab.n1, "check");
    run.expect(
        "cni_not_ready",
        &["folder cni is empty", "cilium-x7 is not ready, with 14 restarts"],
    );
    run.expect_end("broken", 1);
    lab.run(&lab.n2, "check").expect_end("healthy", 0);
}

#[test]
fn cilium_is_configured_and_never_came_up_because_the_api_vip_is_broken() {
    let lab = without_pods();
    fs::create_dir(lab.file("cni")).unwrap();
    fs::write(
        lab.file("cni/05-cilium.conflist"),
        json!({"plugins": [{"type": "cilium-cni"}]}).to_string(),
    )
    .unwrap();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let run = lab.run(&lab.n1, "check");
    assert!(run.finding("cni_not_ready").to_string().contains("cilium_host is gone"), "{run}");
    assert_eq!(run.finding("vip_not_translated")["service"], API.0);

    lab.n1.sh("ip link add cilium_host type veth peer cilium_net");
    lab.run(&lab.n1, "trace --duration 100ms").expect("cni_not_ready", &["cilium_host is down"]);
    lab.n1.sh("ip link set cilium_host up; ip link set cilium_net up");
    lab.run(&lab.n1, "trace --duration 100ms").expect_end("unknown", 3);
}
