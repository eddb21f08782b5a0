//! Requests that are reset before any answer, and who reset them.

use lab::{APP, App, Lab, Run, machine};

use crate::slow::CLIENTS;

fn app(lab: &Lab) -> App {
    lab.app(&[&lab.n1, &lab.n2, &lab.n2], |_, talk| talk.answer_after(0))
}

/// Traces one request on each of many connections, of which some must fail.
fn trace_requests(lab: &Lab) -> Run {
    let trace = lab.trace(&lab.n1);
    let answered = lab
        .client
        .connect(&APP.both(), CLIENTS)
        .each(|mut talk| talk.give_up_after(5000).and_then(|()| talk.ask(1)));
    assert!(answered < 2 * CLIENTS);
    trace.stop()
}

#[test]
fn a_backend_that_resets_its_requests() {
    for (bad, pod) in [(0, "shop/app0"), (1, "shop/app1")] {
        let lab = Lab::new();
        let _app = lab.app(&[&lab.n1, &lab.n2, &lab.n2], move |at, mut talk| match at == bad {
            true => talk.hear().and_then(|()| talk.reset()),
            false => talk.answer_after(0),
        });
        let run = trace_requests(&lab);
        let phrases =
            ["the backend resets 100.0% of the requests", pod, "\"scope\":\"service\"", "0 of "];
        run.expect_only("connection_reset", &phrases);
        assert_eq!(
            run.measured(APP.0, "/resets/backend"),
            run.finding("connection_reset")["count"]
        );
        if bad == 0 && machine::kernel() >= (6, 10) {
            run.expect("connection_reset", &["the kernel's reason: "]);
            run.keep_as("connection_reset");
        }
    }
}

#[test]
fn a_firewall_on_the_way_that_resets_requests_is_not_the_backends_fault() {
    let lab = Lab::new();
    let _app = app(&lab);
    lab.n2.sh_both("$iptables -I FORWARD -o veth22 -p tcp --tcp-flags PSH PSH -j REJECT --reject-with tcp-reset");
    let phrases = [
        "something between this node and the backend resets",
        "shop/app2",
        "\"scope\":\"network\"",
    ];
    trace_requests(&lab).expect_only("connection_reset", &phrases);
}

#[test]
fn a_firewall_on_this_node_that_resets_requests_is_named() {
    let lab = Lab::new();
    let _app = app(&lab);
    lab.n2.sh_both("$iptables -I FORWARD -o veth22 -p tcp --tcp-flags PSH PSH -j REJECT --reject-with tcp-reset");
    let trace = lab.trace(&lab.n2);
    lab.caller.connect(&APP.both(), CLIENTS).each(|mut talk| talk.ask(1));
    trace.stop().expect_only("connection_reset", &["this node resets", "\"scope\":\"network\""]);
}

/// On a bridge the kernel sends the reset past NAT, so the client ignores it and stalls.
#[test]
fn a_firewall_whose_resets_leave_the_client_stalled_is_named_once() {
    let lab = Lab::new();
    let _app = app(&lab);
    lab.n1.sh("iptables -I FORWARD -d 10.244.2.22 -p tcp --tcp-flags PSH PSH -j REJECT --reject-with tcp-reset");
    let run = trace_requests(&lab);
    run.expect("firewall_drop", &["chain FORWARD", "tcp-reset"]);
    assert_eq!(run.findings().len(), 1, "{run}");
}

#[test]
fn resets_of_under_one_request_in_a_hundred_are_shown_and_no_finding() {
    let lab = Lab::new();
    let _app = lab.app(&[&lab.n2], |_, mut talk| {
        (0..150).try_for_each(|_| talk.hear().and_then(|()| talk.say()))?;
        talk.hear().and_then(|()| talk.reset())
    });
    let trace = lab.trace(&lab.n1);
    assert_eq!(lab.client.connect(&APP.v4(), 4).each(|mut talk| talk.ask(151)), 0);
    let run = trace.stays_quiet(4, "delivered");
    assert_eq!(run.measured(APP.0, "/resets/backend"), 4, "{run}");
}
