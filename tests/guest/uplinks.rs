//! Uplinks that are stacked on other devices.

use lab::{API, Lab, WEB};

/// Moves n1's addresses and default routes to the device `up0`, which `script` makes.
fn stack_uplink(lab: &Lab, script: &str) {
    lab.n1.sh(&format!("ip address flush dev eth0\n{script}"));
    lab.n1.ip("address add 192.168.50.11/24 dev up0
        address add fd50::11/64 dev up0
        link set up0 up
        route replace default via 192.168.50.1
        route replace ::/0 via fd50::1");
    lab.n1.wait_for_link("up0");
}

/// It works, and both an untranslated VIP and a silent backend get their own causes.
fn is_judged_rightly(lab: &Lab) {
    lab.call(&lab.client, &[API.both(), WEB.both()].concat(), "").answered();
    lab.run(&lab.n1, "check").expect_end("healthy", 0);
    lab.outside.sh_both("$iptables -I INPUT -p tcp --dport 6443 -j DROP");
    let finds = |cause: &str, phrase: &str| {
        let run =
            lab.trace(&lab.n1).finds(lab.call(&lab.client, &API.both(), ""), cause, &[phrase]);
        for hops in run.flows.values().map(|flow| flow["hops"].as_array().unwrap()) {
            let last = hops.iter().rev().take(2).map(|hop| &hop["interface"]);
            assert_eq!(last.collect::<Vec<_>>(), ["eth0", "up0"], "{run}");
        }
    };
    finds("no_reply", "n1 sent it on correctly");
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    finds("vip_not_translated", "the default gateway 192.168.50.1");
}

#[test]
fn a_bond() {
    let lab = crate::lab_with("bonding");
    stack_uplink(
        &lab,
        "ip link add up0 type bond mode active-backup miimon 100
        ip link set eth0 down; ip link set eth0 master up0",
    );
    is_judged_rightly(&lab);
    let trace = lab.trace(&lab.n1);
    lab.n1.ip("link set eth0 down");
    trace.finds(lab.call(&lab.client, &WEB.both(), ""), "uplink_down", &["up0"]);
}

#[test]
fn a_vlan() {
    let lab = crate::lab_with("8021q");
    lab.fabric.ip("link set port11 nomaster
        link add link port11 name vlan11 up master br0 type vlan id 7");
    stack_uplink(&lab, "ip link add link eth0 name up0 type vlan id 7");
    is_judged_rightly(&lab);
}
