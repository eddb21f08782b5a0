//! Netfilter drops, and the rule that made each.

use std::{io::Write, process::Stdio};

use lab::{API, LOCAL, Lab, Process, Proxy, WEB, wait_for};

#[test]
fn a_forward_policy_of_drop() {
    let lab = Lab::new();
    lab.n1.sh_both("$iptables -P FORWARD DROP; $iptables -A FORWARD -p tcp --dport 22 -j DROP");
    let calls = |lab: &Lab| lab.call(&lab.client, &WEB.both(), "--count 3");
    let run = lab.trace(&lab.n1).finds(
        calls(&lab),
        "firewall_drop",
        &["forward hook", "table ip filter, chain FORWARD: its policy is drop"],
    );
    assert!(
        !run.verdict.to_string().contains("dport 22") && run.flows[&1]["outcome"] == "dropped",
        "{run}"
    );
    run.expect_end("broken", 1);
}

#[test]
fn an_iptables_legacy_rule_among_others() {
    let lab = Lab::with(Proxy::IptablesLegacy);
    lab.n1.sh_both(&format!("export XTABLES_LOCKFILE={}
        $iptables-legacy -N SITE; $iptables-legacy -A FORWARD -j SITE
        $iptables-legacy -A SITE -m mark --mark 7 -j DROP
        $iptables-legacy -A SITE -p tcp -m mark ! --mark 7 -m comment --comment 'the culprit' -j DROP", lab.file("lock").display()));
    let run = lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &LOCAL.both(), ""),
        "firewall_drop",
        &["iptables-legacy", "chain SITE", "the culprit"],
    );
    assert!(!run.verdict.to_string().contains("possibly"), "{run}");
}

#[test]
fn nftables_rules_on_every_hook() {
    let lab = Lab::new();
    let cases = [
        ("prerouting", "tcp dport 80 drop", &*lab.caller, LOCAL),
        ("forward", "tcp dport { 8080, 8081 } reject with tcp reset", &lab.caller, LOCAL),
        ("forward", "tcp sport 8080 drop", &lab.caller, LOCAL),
        ("postrouting", "tcp dport 6443 drop", &lab.caller, API),
        ("output", "tcp dport 6443 reject", &lab.n2, API),
        ("input", "udp dport 8472 drop", &lab.caller, LOCAL),
    ];
    for (hook, rule, from, vip) in cases {
        lab.n2.sh(&format!("nft add table inet site; nft flush table inet site
            nft 'add chain inet site {hook} {{ type filter hook {hook} priority -150; udp dport 9 drop; }}'
            nft 'add rule inet site {hook} {}'", rule.replace("6443", if hook == "output" { "443" } else { "6443" })));
        let phrases = [
            &*format!("{hook} hook"),
            &format!("nftables table inet site, chain {hook}: rule `{}", &rule[..9]),
            "nft list table inet site",
        ];
        let run =
            lab.trace(&lab.n2).finds(lab.call(from, &vip.both(), ""), "firewall_drop", &phrases);
        assert!(!run.verdict.to_string().contains("dport 9"), "{run}");
    }
}

#[test]
fn a_negated_match_on_conntrack_status() {
    let lab = Lab::new();
    lab.n1.sh("nft 'table inet site { chain forward { type filter hook forward priority 0
        ct state established accept; ct status != dnat drop; }; }'");
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &lab.web2.backend.port(8080), ""),
        "firewall_drop",
        &["table inet site, chain forward: rule `ct status != dnat drop`"],
    );
}

#[test]
fn the_first_chain_of_a_table_with_a_comment() {
    let lab = Lab::new();
    lab.n1.sh("nft 'table inet site { comment \"ours\"
        chain first { type filter hook forward priority 0; tcp dport 8080 drop; }; }'");
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "firewall_drop",
        &["table inet site, chain first: rule `tcp dport 8080 drop`"],
    );
}

#[test]
fn the_first_chain_of_a_table_with_flags() {
    let lab = Lab::new();
    // With a name of the second length, nft 1.0.6 stops in the middle of the table's JSON.
    for name in ["site", "owned-and-with-a-rather-long-name"] {
        // A table with the `owner` flag lasts as long as the process that made it.
        let mut nft = lab.n1.command("nft");
        let owner = Process::spawn(nft.arg("-i").stdin(Stdio::piped()).stdout(Stdio::null()));
        let script = format!(
            "add table inet {name} {{ flags owner; }}
            add chain inet {name} first {{ type filter hook forward priority 0; }}
            add rule inet {name} first tcp dport 8080 drop"
        );
        writeln!(owner.0.stdin.as_ref().unwrap(), "{script}").unwrap();
        wait_for("the rule", || lab.n1.sh("nft list ruleset inet").contains("8080 drop"));
        lab.trace(&lab.n1).finds(
            lab.call(&lab.client, &WEB.both(), ""),
            "firewall_drop",
            &[&format!("table inet {name}, chain first: rule `tcp dport 8080 drop`")],
        );
    }
}

#[test]
fn rules_that_only_look_guilty_are_not_blamed() {
    let lab = Lab::new();
    lab.n1.sh("nft 'table inet asleep { flags dormant
            chain first { type filter hook forward priority -5; drop; }
            chain second { type filter hook forward priority -5; drop; }; }
        table inet site { chain forward { type filter hook forward priority 0
            limit rate 1/second tcp dport 22 drop
            ct status dnat tcp dport 8080 meta mark 0 drop comment \"the culprit\"; }; }'");
    let run = lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "firewall_drop",
        &["the culprit"],
    );
    let verdict = run.verdict.to_string();
    assert!(["asleep", "dport 22", "possibly"].iter().all(|word| !verdict.contains(word)), "{run}");
}

#[test]
fn an_iptables_comment_with_a_newline() {
    for (proxy, variant) in [(Proxy::Iptables, "nft"), (Proxy::IptablesLegacy, "legacy")] {
        let lab = Lab::with(proxy);
        lab.n1.sh_both(&format!(
            "export XTABLES_LOCKFILE={}
            $iptables-{variant} -A FORWARD -p tcp -m comment --comment 'first\nsecond' -j DROP",
            lab.file("lock").display()
        ));
        lab.trace(&lab.n1).finds(
            lab.call(&lab.client, &WEB.both(), ""),
            "firewall_drop",
            &["chain FORWARD: rule `-A FORWARD -p tcp", "first", "second"],
        );
    }
}

#[test]
fn the_receiving_node_names_its_own_drop() {
    let lab = Lab::new();
    lab.n2.sh_both("$iptables -I FORWARD -i flannel.1 -j DROP");
    lab.trace(&lab.n2).finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "firewall_drop",
        &["-i flannel.1 -j DROP"],
    );
}

#[test]
fn the_cause_stands_without_the_nodes_tools() {
    let lab = Lab::new();
    lab.n1.sh_both("$iptables -P FORWARD DROP");
    std::fs::create_dir(lab.file("empty")).unwrap();
    lab.start(&lab.n1, "trace --host-root empty").finds(
        lab.call(&lab.client, &WEB.both(), ""),
        "firewall_drop",
        &["forward hook", "not seen: the rule"],
    );
}

#[test]
fn a_pods_own_firewall_is_its_policy() {
    let lab = Lab::new();
    lab.web1.sh_both("$iptables -A INPUT -p tcp -j DROP");
    lab.client.sh_both("$iptables -A OUTPUT -p tcp --dport 443 -j DROP");
    for (vip, pod) in [(LOCAL, "pod shop/web1"), (API, "pod shop/client")] {
        lab.trace(&lab.n1)
            .finds(
                lab.call(&lab.client, &vip.both(), ""),
                "firewall_drop",
                &[pod, "\"scope\":\"policy\""],
            )
            .expect_end("unknown", 1);
    }
}
