//! `--proto sctp`

use lab::{Lab, Process, Service, Vip};

const SIGNALLING: Vip = Vip("shop/signalling", 90, 38412);

fn associate(lab: &Lab) -> [Process; 2] {
    SIGNALLING
        .both()
        .map(|to| lab.client.spawn(&format!("socat -T5 EXEC:hostname SCTP-CONNECT:{to}")))
}

#[test]
fn associations_are_followed_and_their_faults_named() {
    let lab = crate::lab_with("sctp");
    let service = Service::new(SIGNALLING, vec![lab.web2.backend.clone()]);
    lab.add_services([Service { protocols: vec!["sctp"], ..service }]);
    let _server = lab.web2.spawn("socat SCTP6-LISTEN:8080,fork,ipv6only=0 EXEC:cat");
    lab::wait_for("the server", || lab.web2.sh("cat /proc/net/sctp/eps").contains("8080"));
    let (trace, _clients) = (lab.start(&lab.n1, "trace --proto sctp"), associate(&lab));
    let run = trace.stays_quiet(2, "delivered");
    let is_right = |flow: &serde_json::Value| {
        flow["proto"] == "sctp" && flow["service"] == SIGNALLING.0 && flow["backend"].is_string()
    };
    assert!(run.flows.len() == 2 && run.flows.values().all(is_right), "{run}");

    let finds = |cause: &str, phrase: &str| {
        let (mut trace, _clients) = (lab.start(&lab.n1, "trace --proto sctp"), associate(&lab));
        trace.wait_for_flows(2, "cause", cause);
        trace.stop().expect(cause, &[phrase]);
    };
    lab.n1.sh_both("$iptables -A FORWARD -p sctp -j DROP");
    finds("firewall_drop", "chain FORWARD");
    lab.edit(SIGNALLING, |service| service.target_port = 9000);
    lab.n1.sh_both("$iptables -F FORWARD");
    finds("backend_refused", "ABORT");
    lab.edit(SIGNALLING, |service| service.missing_on = vec!["n1"]);
    finds("vip_not_translated", "default gateway");
}
