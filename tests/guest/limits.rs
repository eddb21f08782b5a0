//! Tables that are full, damaged packets, and machines that hide something from viptrace.

use lab::{API, Namespace, Run, WEB, machine::Setting, machine::with_reasons_or};

#[test]
fn the_conntrack_table_is_full() {
    let lab = crate::lab_with("nf_conntrack");
    // Conntrack makes room by dropping any entry but an open connection's.
    let _open =
        lab.call(&lab.client, &API.both(), "--count 10 --say T --times 1 --wait 60000").answered();
    let _limit = Setting::new("net/netfilter/nf_conntrack_max", 16);
    for from in [&*lab.client, &*lab.n1] {
        lab.trace(&lab.n1).finds(
            lab.call(from, &WEB.both(), ""),
            "conntrack_full",
            &["of 16 entries"],
        );
    }
}

#[test]
fn the_neighbour_table_is_full() {
    let lab = crate::lab_with("veth");
    let _limits = ["ipv4", "ipv6"].map(|family| {
        [2, 3].map(|level| Setting::new(&format!("net/{family}/neigh/default/gc_thresh{level}"), 0))
    });
    // The kernel makes room by freeing an idle entry of any namespace.
    let hosts: [&Namespace; 8] = [
        &lab.fabric,
        &lab.outside,
        &lab.n1,
        &lab.n2,
        &lab.client,
        &lab.web1,
        &lab.caller,
        &lab.web2,
    ];
    for host in hosts {
        host.ip("neigh flush nud all");
    }
    // This frees the multicast entries too, and leaves one that stays busy.
    lab.n1.set("ipv6/neigh/eth0/retrans_time_ms=600000");
    lab.n1.sh("for host in 97 98 99; do ping -c1 -W0.1 fd50::$host || true; done");
    lab.client.sh_both(
        "$ip neigh replace $(pick 10.244.1.1 fd44:1::1) lladdr 02:00:00:00:02:01 dev eth0",
    );
    lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &API.both(), "--wait 1500"),
        "neighbor_failed",
        &["the neighbour table is full", "192.168.50.10", "fd50::10", "eth0", "gc_thresh3"],
    );
}

#[test]
fn a_peer_sends_tunnel_packets_with_bad_checksums() {
    let lab = crate::lab_with("act_pedit cls_u32");
    lab.n2.sh("ethtool -K eth0 tx off; ethtool -K flannel.1 tx off; tc qdisc add dev eth0 clsact
        tc filter add dev eth0 egress protocol ip u32 match ip dport 8472 0xffff action pedit munge offset 26 u16 set 0x1234");
    // Its requests, and its replies to ours.
    for (from, vip) in [(&lab.caller, lab::LOCAL), (&lab.client, WEB)] {
        let (cause, phrases): (_, &[&str]) = with_reasons_or(
            ("bad_checksum", &["192.168.50.12 (node n2)", "eth0", "UDP_CSUM", "# on n2"]),
            ("kernel_drop", &["eth0", "__udp4_lib_rcv"]),
        );
        lab.trace(&lab.n1).finds(lab.call(from, &vip.both(), ""), cause, phrases);
    }
}

#[test]
fn without_cgroup_v2_it_goes_on_and_says_so() {
    let lab = crate::lab_with("veth");
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let script =
        "umount -l /sys/fs/cgroup; exec \"$0\" check --node n1 --cluster cluster.json -o json";
    let mut command = lab.n1.command("unshare");
    command
        .args(["--mount", "sh", "-ec", script])
        .arg(lab::binary("viptrace"))
        .current_dir(lab.file(""));
    let run = Run::parse(&command.output().unwrap().stdout);
    run.expect("vip_not_translated", &["shop/web"]);
    assert!(
        run.status() == "broken"
            && run.verdict["not_seen"].to_string().contains("cgroup v2 is not mounted"),
        "{run}"
    );
}

#[test]
fn hidden_kernel_addresses_are_named_with_their_cost() {
    let lab = crate::lab_with("veth");
    assert!(!lab.doctors_blind_spots(&lab.n1).contains("kptr_restrict"));
    let _hidden = Setting::new("kernel/kptr_restrict", 2);
    assert!(lab.doctors_blind_spots(&lab.n1).contains("kernel.kptr_restrict is 2"));
    lab.run(&lab.n1, "check").expect_end("healthy", 0);

    lab.n1.sh_both("$iptables -I FORWARD -p tcp --dport 6443 -j DROP");
    let has_reasons = lab::machine::has_drop_reasons();
    let cause = if has_reasons { "firewall_drop" } else { "kernel_drop" };
    let run = lab.trace(&lab.n1).finds(lab.call(&lab.client, &API.both(), ""), cause, &[]);
    assert!(run.not_seen().contains("kernel.kptr_restrict is 2"), "{run}");
    assert!(has_reasons || run.finding(cause)["certain"] == false, "{run}");
}

#[test]
fn a_cluster_file_past_its_cgroups_memory_limit_is_refused() {
    let lab = crate::lab_with("veth");
    std::fs::File::create(lab.file("long.json")).unwrap().set_len(200 << 20).unwrap();
    let script = "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir -p small
        echo 100M >small/memory.max; echo $$ >small/cgroup.procs; exec \"$0\" check --node n1 --cluster \"$1\"";
    let mut command = lab.n1.command("sh");
    command.args(["-ec", script]).arg(lab::binary("viptrace")).arg(lab.file("long.json"));
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && message.contains("memory limit"), "{output:?}");
    std::fs::remove_dir("/sys/fs/cgroup/small").unwrap();
}
