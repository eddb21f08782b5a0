//! A real proxy in the pod, behind a REDIRECT rule.

use lab::{API, Lab, Process, wait_for};

/// The proxy's own connections are told apart by their user, as in Istio.
fn redirect(lab: &Lab) {
    lab.client.sh_both("$iptables -t nat -A OUTPUT -p tcp -m owner ! --uid-owner 1337 -j REDIRECT --to-ports 15001");
}

fn start_proxy(lab: &Lab) -> Process {
    let config = "global\n maxconn 64\n uid 1337\ndefaults\n mode tcp\n timeout connect 6s\n timeout client 9s\n timeout server 9s\n retries 0
listen mesh\n bind 127.0.0.1:15001\n bind [::1]:15001\n server original *:0\n";
    std::fs::write(lab.file("haproxy.cfg"), config).unwrap();
    let proxy = lab.client.spawn(&format!("haproxy -db -f {}", lab.file("haproxy.cfg").display()));
    wait_for("the proxy", || lab.client.sh("ss -ltn").matches(":15001").count() == 2);
    proxy
}

#[test]
fn a_proxy_hides_a_broken_node_from_the_application_and_not_from_the_trace() {
    let lab = Lab::new();
    redirect(&lab);
    let _proxy = start_proxy(&lab);
    let mut trace = lab.trace(&lab.n1);
    let _calls = lab.call(&lab.client, &API.v4(), "--count 2").answered();
    trace.wait_for_flows(2, "outcome", "proxied");
    trace.stays_quiet(2, "delivered").expect_end("healthy", 0);

    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let trace = lab.trace(&lab.n1);
    let every_connect_succeeded =
        lab.call(&lab.client, &API.v4(), "--count 6 --wait 500").answered();
    let run = trace.finds(every_connect_succeeded, "vip_not_translated", &["eth0"]);
    assert_eq!(run.flows.values().filter(|flow| flow["outcome"] == "proxied").count(), 6);
    run.expect_end("broken", 1);
}

#[test]
fn a_probe_that_only_reaches_a_proxy_proves_nothing() {
    let lab = Lab::new();
    redirect(&lab);
    let _proxy = start_proxy(&lab);
    lab.run(&lab.n1, "check --to default/kubernetes").expect_end("unknown", 3);
    lab.run(&lab.n1, "check --from shop/client").expect_end("unknown", 3);
}

#[test]
fn a_proxy_that_is_not_listening_is_the_pods_fault() {
    let lab = Lab::new();
    redirect(&lab);
    let run = lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &API.both(), "--count 3"),
        "proxy_refused",
        &["port 15001", "\"scope\":\"pod\""],
    );
    run.expect_end("unknown", 1);

    lab.web2.sh_both("$iptables -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006");
    lab.trace(&lab.n2).finds(
        lab.call(&lab.caller, &lab::WEB.both(), ""),
        "proxy_refused",
        &["pod shop/web2", "port 15006"],
    );
}

#[test]
fn behind_a_proxy_its_onward_connections_are_measured() {
    let lab = Lab::new();
    let _app = crate::slow::app_with_a_slow_backend(&lab);
    redirect(&lab);
    let _proxy = start_proxy(&lab);
    let trace = lab.trace(&lab.n1);
    lab.client.connect(&lab::APP.v4(), 48).all(|mut talk| talk.ask(2));
    let run = trace.stop();
    run.expect_only("backend_slow", &["shop/app2"]);
    assert_eq!(run.measured(lab::APP.0, "/requests"), 96, "{run}");
}
