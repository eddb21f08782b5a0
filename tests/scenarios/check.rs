//! Probes, and `doctor`.

use std::collections::BTreeSet;

use lab::{API, Backend, Lab, Program, Proxy, Run, Service, Vip, WEB, machine::with_reasons_or};
use nix::sys::signal::Signal;
use serde_json::json;

#[test]
fn a_thousand_services_name_exactly_the_hundred_broken_ones() {
    let lab = Lab::with(Proxy::Nftables);
    let service = |id: u16| Service {
        name: format!("many/s{id}"),
        missing_on: if id % 10 == 3 { vec!["n1", "n2"] } else { vec!["n2"] },
        ..Service::new(Vip("", id, 80), vec![lab.web2.backend.clone()])
    };
    lab.add_services((1000..2000).map(service));
    let run = lab.run(&lab.n1, "check");
    let named: BTreeSet<String> =
        run.findings().iter().map(|f| format!("{} {}", f["cause"], f["service"])).collect();
    let broken =
        (1003..2000).step_by(10).map(|id| format!("\"vip_not_translated\" \"many/s{id}\""));
    assert_eq!(named, broken.collect());
    assert!(
        run.findings().iter().all(|finding| finding["count"] == 12),
        "three tries, from two clients, in two families"
    );
    // The kernel holds a probe's last ACK for 200 ms, and a loaded machine may stall for longer.
    let accepted = [&lab.web1.tcp, &lab.web2.tcp, &lab.api_server].map(|server| server.served());
    assert!(accepted.iter().sum::<usize>() <= 10, "of 3,600 handshakes: {accepted:?}");
    assert_eq!((lab.web2.udp.served(), &run.verdict["lost"]), (0, &0.into()));
    assert_eq!(run.flows[&1]["service"], API.0);
    run.expect_end("degraded", 1);
}

#[test]
fn the_vip_fails_and_its_backends_answer() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let run = lab.run(&lab.n1, "check --to default/kubernetes");
    run.expect(
        "vip_not_translated",
        &["the VIP fails, its backends answer directly: 192.168.50.10:6443"],
    );
    run.expect_end("broken", 1);
}

#[test]
fn a_dead_backend_fails_only_the_check_that_names_it() {
    let lab = Lab::new();
    lab.edit(WEB, |service| service.target_port = 9000);
    lab.run(&lab.n1, "check").expect_end("healthy", 0);
    let run = lab.run(&lab.n1, "check --to shop/web");
    run.expect("backend_refused", &["so do its backends"]);
    assert_eq!(run.exit, Some(1));
}

#[test]
fn one_bad_backend_in_five_is_named_every_time() {
    let lab = Lab::new();
    let pods = [4, 5, 6].map(|number| lab.n2.pod(&format!("shop/more{number}"), number));
    lab.edit(WEB, |service| {
        service.endpoints.extend(pods.iter().chain([&lab.web1]).map(|pod| pod.backend.clone()))
    });
    pods[1].sh_both("$iptables -A INPUT -p tcp -j DROP");
    for check in [(); 5]
        .map(|()| lab.start(&lab.n1, "check --to 10.96.0.80:80 --proto tcp --from shop/client"))
    {
        let run = check.wait();
        run.expect("no_reply", &["shop/more5 (10.244.2.5:8080) on n2"]);
        let backends = run.verdict["targets"][0]["backends"].as_array().unwrap();
        let failing: Vec<_> = backends
            .iter()
            .filter(|backend| backend["delivered"] == 0)
            .map(|backend| &backend["pod"])
            .collect();
        assert_eq!((backends.len(), failing), (5, vec![&json!("shop/more5")]));
    }
}

#[test]
fn a_backend_that_no_rule_leads_to_is_listed_as_never_reached() {
    let lab = Lab::new();
    lab.edit(WEB, |service| {
        (service.rules, service.endpoints) = (
            Some(service.endpoints.clone()),
            vec![lab.web1.backend.clone(), lab.web2.backend.clone()],
        )
    });
    let text = String::from_utf8(
        lab.viptrace(&lab.n1, "check --to 10.96.0.80:80 --proto tcp").output().unwrap().stdout,
    )
    .unwrap();
    assert!(
        text.contains("shop/web1 10.244.1.3:8080 on n1: never reached")
            && text.contains("on n2: works"),
        "{text}"
    );
}

#[test]
fn wait_ends_once_the_node_is_fixed_or_the_time_is_up() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab.run(&lab.n1, "check --wait 1s").expect_end("broken", 1);
    let mut gate = lab.start(&lab.n1, "check --wait 60s");
    gate.wait_for_flows(12, "cause", "vip_not_translated");
    lab.edit(API, |api| api.missing_on.clear());
    gate.wait().expect_end("healthy", 0);
}

#[test]
fn events_lost_in_one_round_do_not_keep_a_later_one_from_passing() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let mut gate = lab.start(&lab.n1, "check --wait 10m");
    gate.wait_for_flows(1, "cause", "vip_not_translated");
    let witness = lab.trace(&lab.n1);
    [&gate, &witness].iter().for_each(|run| run.signal(Signal::SIGSTOP));
    lab.overflow_ring();
    [&gate, &witness].iter().for_each(|run| run.signal(Signal::SIGCONT));
    assert_ne!(witness.stop().verdict["lost"], 0);
    lab.edit(API, |api| api.missing_on.clear());
    let run = gate.wait();
    run.expect_end("healthy", 0);
    assert_eq!(run.verdict["lost"], 0, "{run}");
}

#[test]
fn udp_is_probed_only_when_named_and_frontends_are_listed() {
    let lab = Lab::new();
    let not_seen = lab.run(&lab.n1, "check").verdict["not_seen"].to_string();
    assert!(
        not_seen.contains("shop/web NodePort 30080")
            && not_seen.contains("shop/web:80")
            && lab.web2.udp.served() == 0,
        "{not_seen}"
    );
    lab.run(&lab.n1, "check --to shop/web:udp").expect_end("healthy", 0);
    assert_eq!(lab.web2.udp.served(), 4);
}

#[test]
fn a_probe_from_a_guests_pod_says_that_it_bypasses_the_guest() {
    let lab = Lab::new();
    lab.client.sh("ip tuntap add tap0 mode tap");
    let run = lab.run(&lab.n1, "check --from shop/client");
    assert!(run.verdict["not_seen"].to_string().contains("bypasses the guest"), "{run}");
}

#[test]
fn doctor_names_the_hooks_the_datapath_and_the_blind_spots() {
    let lab = Lab::with(Proxy::Nftables);
    let _other = Program::tc(&lab.n1, "lab_pass", "veth2 in", Backend::host(1).ips);
    let output = lab.viptrace(&lab.n1, "doctor").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    for phrase in [
        "kernel: ",
        "privileges",
        if lab::machine::has_tcx() {
            "tc hook: tcx on 6 interfaces"
        } else {
            "tc hook: clsact on 6 interfaces"
        },
        with_reasons_or("kfree_skb, with reasons", "kfree_skb, without reasons"),
        "proxy mode: nftables",
        "flannel",
        "lab_pass",
        "cluster.json, 4 Services",
        "no NetworkPolicies",
    ] {
        assert!(text.contains(phrase), "no {phrase} in\n{text}");
    }
    assert_eq!(output.status.code(), Some(0));
    let json =
        Run::parse(&lab.viptrace(&lab.n1, "doctor -o json --no-cluster").output().unwrap().stdout)
            .verdict;
    assert!(
        json["checks"]
            .as_array()
            .unwrap()
            .iter()
            .any(|check| check["name"] == "cluster state" && check["ok"] == false),
        "{json}"
    );
}
