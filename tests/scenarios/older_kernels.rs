//! A kernel that lacks something gives a vaguer answer, never a wrong one, and says what it lacks.

use std::fs;

use lab::{API, LOCAL, Lab, Program, Run, WEB, machine::with_reasons_or};

/// Copies a file with each of these names spelt otherwise, so that it is no longer found there.
fn without(lab: &Lab, from: &str, names: &[&str], to: &str) {
    let mut bytes = fs::read(from).unwrap();
    for name in names.iter().map(|name| format!("{name}\0")) {
        let places: Vec<usize> = bytes
            .windows(name.len())
            .enumerate()
            .filter(|(_, text)| *text == name.as_bytes())
            .map(|(at, _)| at)
            .collect();
        assert!(!places.is_empty(), "{from} has no {name}");
        places.into_iter().for_each(|at| bytes[at + name.len() - 2] = b'X');
    }
    fs::write(lab.file(to), bytes).unwrap();
}

#[track_caller]
fn assert_lacks(run: &Run, phrase: &str) {
    assert!(run.verdict["not_seen"].to_string().contains(phrase), "{run}");
}

#[test]
fn without_drop_reasons_or_namespace_cookies() {
    let lab = Lab::new();
    let newer: &[&str] = with_reasons_or(&["skb_drop_reason", "net_cookie"], &["net_cookie"]);
    without(&lab, "/sys/kernel/btf/vmlinux", newer, "btf");
    let run =
        lab.run(&lab.n1, &format!("check --btf btf --from netns:{}", lab.client.path().display()));
    run.expect_end("healthy", 0);
    assert!(run.flows.values().all(|flow| flow["process"]["name"] == "viptrace"), "{run}");
    assert_lacks(&run, "it gives no reasons");

    let names = |vip: lab::Vip, cause, phrase| {
        lab.start(&lab.n1, "trace --btf btf").finds(
            lab.call(&lab.client, &vip.both(), ""),
            cause,
            &[phrase],
        )
    };
    lab.n1.sh_both("$iptables -I FORWARD -p tcp --dport 6443 -j DROP");
    names(API, "firewall_drop", "chain FORWARD");
    let policy = Program::tc(&lab.n1, "cil_from_container", "veth2 in", WEB.ips());
    names(WEB, "policy_drop", "cil_from_contai");
    drop(policy);
    let filter = Program::cgroup_drop(&lab.cgroup().join("pods"), WEB.ips());
    names(WEB, "bpf_drop", "lab_skb_drop");
    drop(filter);
    lab.web1.sh("ip link set eth0 address 02:00:00:00:09:09");
    lab.n1.sh_both(
        "$ip neigh replace $(pick 10.244.1.3 fd44:1::3) lladdr 02:00:00:00:09:08 dev cni0",
    );
    let trace = lab.start(&lab.n1, "trace --btf btf");
    trace.finds(lab.call(&lab.n1, &LOCAL.both(), ""), "wrong_mac", &["no reason given"]);
}

#[test]
fn each_hook_can_be_done_without() {
    let lab = Lab::new();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab.n1.sh_both("$iptables -I FORWARD -p tcp -d $(pick 10.244.2.3 fd44:2::3) -j DROP");
    for (hook, expected) in [
        ("cgroup", &["vip_not_translated", "firewall_drop"][..]),
        ("retransmit", &["vip_not_translated", "firewall_drop"]),
        ("drop", &["vip_not_translated", "unexplained"]),
        // Without hops only the audit finds the missing rule.
        ("tc", &["firewall_drop", "vip_not_translated", "unexplained"]),
    ] {
        let run = lab.run(&lab.n1, &format!("check --from shop/client --disable-hook {hook}"));
        let causes: Vec<_> =
            run.findings().iter().map(|finding| finding["cause"].as_str().unwrap()).collect();
        assert_eq!(causes, expected, "without {hook}: {run}");
        assert!(!run.start["hooks"].to_string().contains(hook), "{}", run.start);
        assert_lacks(&run, &format!("the {hook} hook is off"));
    }
    lab.run(&lab.n1, "check --disable-hook tc,drop").expect_end("degraded", 1);
    lab.run(&lab.n1, "check --disable-hook tc,drop --no-audit").expect_end("unknown", 3);
}

#[test]
fn a_program_that_cannot_be_loaded_leaves_the_others() {
    let lab = Lab::new();
    let object = concat!(env!("CARGO_MANIFEST_DIR"), "/../tracer/bpf/viptrace.o");
    without(&lab, object, &["viptrace_drop", "viptrace_sock"], "object");
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let run = lab.run(&lab.n1, "check --object object");
    run.expect("vip_not_translated", &["default/kubernetes"]);
    assert_eq!(run.start["hooks"], serde_json::json!(["tc", "retransmit"]));
    assert_lacks(&run, "the drop hook is off");
}
