//! One client fails where another works, so the node does not lack the Service.

use lab::{API, Lab, WEB};

#[test]
fn the_service_rules_leave_out_one_pod() {
    for (rule, how, evidence) in [
        (
            "-t nat -I PREROUTING -j RETURN",
            "",
            "it comes in by veth2, and the working flow comes in by veth3",
        ),
        ("-t raw -I PREROUTING -j NOTRACK", "", "conntrack has no entry for it"),
        ("-t nat -I PREROUTING -j RETURN", "--udp --times 30", "its source is 10.244.1.2"),
    ] {
        let lab = Lab::new();
        lab.n1.sh_both(&format!("$iptables {rule} -s $(pick 10.244.1.2 fd44:1::2)"));
        let mut trace = lab.trace(&lab.n1);
        let calls = lab.call(&lab.client, &WEB.both(), how);
        let _working = lab.call(&lab.web1, &WEB.both(), how).answered();
        trace.wait_for_flows(2, "outcome", "delivered");
        let said = [
            "for pod shop/client, although it does for pod shop/web1",
            evidence,
            r#""certain":false"#,
        ];
        let run = trace.finds(calls, "vip_not_translated", &said);
        assert!(!run.to_string().contains("nothing on n1"), "{run}");
    }
}

#[test]
fn the_rules_serve_the_host_and_no_pod() {
    let lab = Lab::new();
    lab.n1.sh_both("$iptables -t nat -F PREROUTING");
    let run = lab.run(&lab.n1, "check");
    run.expect("vip_not_translated", &["although it does for the host", r#""certain":false"#]);
    run.expect_end("broken", 1);
}

#[test]
fn a_rule_that_goes_during_the_run_is_missing_for_certain() {
    let lab = Lab::new();
    let trace = lab.trace(&lab.n1);
    for client in [&lab.client, &lab.web1] {
        lab.call(client, &API.both(), "").answered();
    }
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let said = ["nothing on n1 translates", r#""certain":true"#];
    trace.finds(lab.call(&lab.client, &API.both(), ""), "vip_not_translated", &said);
}
