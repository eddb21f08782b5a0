//! Headless Services, whose endpoints a plain `check` probes directly.

use std::collections::BTreeSet;

use lab::{Backend, Lab, Run, Service, Vip};
use serde_json::json;

fn add_headless(lab: &Lab, name: &'static str, target_port: u16, endpoints: Vec<Backend>) {
    let spec = json!({"clusterIP": "None", "clusterIPs": ["None"]});
    let service = Service { spec, target_port, ..Service::new(Vip(name, 99, 80), endpoints) };
    service.objects().into_iter().for_each(|object| lab.add_object(object));
}

fn probed(run: &Run, service: &str) -> BTreeSet<String> {
    let flows = run.flows.values().filter(|flow| flow["service"] == service);
    flows.map(|flow| flow["dst"].as_str().unwrap().into()).collect()
}

#[test]
fn their_endpoints_are_probed_and_judged() {
    let lab = Lab::new();
    add_headless(
        &lab,
        "shop/zdb",
        8080,
        vec![lab.web2.backend.clone(), lab.caller.backend.clone()],
    );
    let run = lab.run(&lab.n1, "check");
    assert!(probed(&run, "shop/zdb").len() == 4 && run.findings().is_empty(), "{run}");

    add_headless(&lab, "shop/closed", 9000, vec![lab.web2.backend.clone()]);
    let run = lab.run(&lab.n1, "check");
    run.expect("backend_refused", &["shop/closed", "shop/web2"]);
    run.expect_end("healthy", 0);

    lab.n1.sh_both("$iptables -I FORWARD -d $(pick 10.244.2.2 fd44:2::2) -j DROP");
    let run = lab.run(&lab.n1, "check");
    run.expect("firewall_drop", &["shop/zdb"]);
    run.expect_end("degraded", 1);
}

#[test]
fn a_large_one_is_sampled_and_endpoints_that_are_not_meant_to_answer_are_spared() {
    let lab = Lab::new();
    let many = Vec::from_iter((30..50).map(|number| Backend::at(2, number)));
    let addresses = many.iter().flat_map(|it| it.ips).map(|ip| format!("address add {ip} dev lo"));
    lab.n2.ip(&Vec::from_iter(addresses).join("\n"));
    let _server = lab::Server::tcp(&lab.n2, "[::]:9000", "many");
    add_headless(&lab, "shop/many", 9000, many);
    let states = [
        json!({"ready": false}),
        json!({"ready": true, "serving": false}),
        json!({"ready": true, "terminating": true}),
    ];
    let starting = states
        .into_iter()
        .zip(60..)
        .map(|(conditions, at)| Backend { conditions, ..Backend::at(2, at) });
    add_headless(&lab, "shop/starting", 9000, starting.collect());
    add_headless(&lab, "shop/self", 8080, vec![lab.client.backend.clone()]);

    let run = lab.run(&lab.n1, "check --from shop/client");
    assert_eq!([probed(&run, "shop/many").len(), probed(&run, "shop/starting").len()], [32, 0]);
    for phrase in ["shop/many has 20, of which 16 were probed", "known to be ready: shop/starting"]
    {
        assert!(run.not_seen().contains(phrase), "{run}");
    }
    assert!(run.findings().is_empty() && run.exit == Some(0), "{run}");
}
