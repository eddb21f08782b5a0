//! IPVS, under real kube-proxy.

use lab::{
    API, ApiStub, DNS, LOCAL, Process, WEB,
    kubernetes::{kube_proxy_arguments, tool},
    wait_for,
};
use nix::sys::signal::Signal;

#[test]
fn healthy_then_a_missing_service_an_empty_one_and_a_stale_server() {
    let lab = crate::lab_with("ip_vs ip_vs_rr dummy ip_set xt_set");
    for vip in [API, DNS, WEB, LOCAL] {
        lab.edit(vip, |service| service.missing_on = vec!["n1"]);
    }
    let _api = ApiStub::start(&lab, &[]);
    let mut command = lab.n1.command(tool("kube-proxy"));
    command.args(kube_proxy_arguments("n1", "ipvs").split_whitespace()).current_dir(lab.file(""));
    let mut proxy = Process::spawn(command.stderr(std::process::Stdio::null()));
    // It writes its iptables rules last.
    let has_rules = |tool: &str| lab.n1.sh(&format!("{tool}-save -t nat")).contains("CLUSTER-IP");
    wait_for("kube-proxy", || {
        std::thread::sleep(std::time::Duration::from_secs(2));
        assert_eq!(proxy.0.try_wait().unwrap(), None);
        has_rules("iptables") && has_rules("ip6tables")
    });
    // It would repair what is broken below.
    proxy.signal(Signal::SIGSTOP);

    let run = lab.run(&lab.n1, "check");
    assert!(
        run.findings().is_empty() && run.flows.values().all(|flow| !flow["backend"].is_null()),
        "{run}"
    );
    run.expect_end("healthy", 0);
    run.expect_clean_audit("IPVS");
    lab.expect_counted_in_kernel(&lab.n1, &lab.client, &[WEB, DNS]);

    // No probe goes to these UDP ports.
    lab.n1.sh(
        "ipvsadm -D -u 192.168.50.11:30080; ipvsadm -e -m -u 10.96.0.81:80 -r 10.244.1.3:8080 -w 0",
    );
    let run = lab.run(&lab.n1, "check");
    let said = |cause| run.finding(cause).to_string();
    assert!(said("frontend_not_translated").contains("IPv4 NodePort 30080/udp"), "{run}");
    assert!(said("missing_endpoint").contains("shop/web1 (10.244.1.3:8080)"), "{run}");

    lab.n1.sh_both(
        "ipvsadm -D -t $(pick 10.96.0.1 [fd96::1]):443
        ipvsadm -d -t $(pick 10.96.0.81 [fd96::51]):80 -r $(pick 10.244.1.3 [fd44:1::3]):8080",
    );
    for (vip, phrase) in [(API, "the node's own stack"), (LOCAL, "no real server")] {
        let trace = lab.trace(&lab.n1);
        trace.finds(
            lab.call(&lab.client, &vip.both(), ""),
            "vip_not_translated",
            &[phrase, "ipvsadm -Ln"],
        );
    }

    lab.n1.sh_both(
        "ipvsadm -a -m -t $(pick 10.96.0.81 [fd96::51]):80 -r $(pick 10.244.2.9 [fd44:2::9]):8080",
    );
    let trace = lab.trace(&lab.n1);
    trace.finds(
        lab.call(&lab.client, &LOCAL.both(), ""),
        "stale_endpoint",
        &["10.244.2.9:8080", "ipvsadm -Ln"],
    );
}
