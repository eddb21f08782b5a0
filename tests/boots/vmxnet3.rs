//! VMware's NIC as the uplink. Its driver frees each packet that it has sent as if it dropped it.

use lab::{API, Lab, WEB};

fn lab_on_nic() -> Lab {
    let lab = crate::lab();
    assert!(lab.n1.sh("ethtool -i eth0").contains("driver: vmxnet3"));
    lab
}

#[test]
fn an_untranslated_vip_is_no_drop() {
    let lab = lab_on_nic();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let run = lab.run(&lab.n1, "check");
    run.expect("vip_not_translated", &[API.0]);
    run.expect_end("broken", 1);
}

#[test]
fn a_silent_backend_elsewhere_is_not_the_nodes_fault() {
    let lab = lab_on_nic();
    lab.outside.sh_both("$iptables -I INPUT -p tcp --dport 6443 -j DROP");
    let trace = lab.trace(&lab.n1);
    let _others = lab.call(&lab.client, &WEB.both(), "").answered();
    let run = trace.finds(lab.call(&lab.client, &API.both(), ""), "no_reply", &["eth0"]);
    assert_eq!(run.status(), "healthy", "{run}");
}

#[test]
fn sent_packets_are_not_counted_as_drops() {
    let lab = lab_on_nic();
    // Over UDP, because the end of a TCP connection frees packets with no reason on any link. So
    // does other work on an old kernel, however little is sent.
    let [few, many] = [1, 50].map(|count| {
        let trace = lab.trace(&lab.n1);
        let _calls =
            lab.call(&lab.client, &WEB.both(), &format!("--udp --count {count}")).answered();
        let run = trace.stays_quiet(2 * count, "delivered");
        let drops = run.verdict["drops"].as_object().unwrap().values();
        drops.filter_map(serde_json::Value::as_u64).sum::<u64>()
    });
    println!("{few} drops with 2 datagrams, and {many} with 100");
    assert!(many < few + 20);
}

#[test]
fn a_real_drop_in_front_of_the_nic_is_still_named() {
    let lab = lab_on_nic();
    lab.call(&lab.client, &API.both(), "").answered();
    lab.n1.sh("tc qdisc replace dev eth0 root pfifo limit 0");
    lab.trace(&lab.n1).finds(lab.call(&lab.client, &API.both(), ""), "queue_drop", &["eth0"]);
}
