//! The audit: what the cluster asks for against what the rules do, with no traffic.

use std::time::{Duration, SystemTime};

use lab::{API, Backend, LOCAL, Lab, Program, Proxy, Service, Vip, WEB};
use serde_json::{Value, json};

/// No probe goes to its ports.
const QUIET: Vip = Vip("shop/quiet", 90, 80);
const FROM_RULES: &str = "from the rules, not from a packet";

fn quiet_service(endpoints: &[u8]) -> Service {
    let endpoints = endpoints.iter().map(|number| Backend::at(2, *number)).collect();
    Service { protocols: vec!["udp"], ..Service::new(QUIET, endpoints) }
}

/// Lists a Service that has these rules, and whose objects `change` has altered.
fn add_altered(lab: &Lab, service: Service, change: impl Fn(&mut Value)) {
    lab.add_services([Service { is_listed: false, ..service.clone() }]);
    for mut object in service.objects() {
        change(&mut object);
        lab.add_object(object);
    }
}

fn ago(seconds: u64) -> Value {
    humantime::format_rfc3339_seconds(SystemTime::now() - Duration::from_secs(seconds))
        .to_string()
        .into()
}

#[test]
fn each_kind_of_difference_is_named_in_each_kind_of_ruleset() {
    for (proxy, name) in [
        (Proxy::Iptables, "iptables-nft"),
        (Proxy::IptablesLegacy, "iptables-legacy"),
        (Proxy::Nftables, "nftables"),
    ] {
        let lab = Lab::with(proxy);
        lab.add_services([quiet_service(&[3, 4])]);
        let run = lab.run(&lab.n1, "check");
        run.expect_clean_audit(name);
        assert_eq!(run.verdict["audit"], json!({"read": [name], "frontends": 18, "endpoints": 20}));

        lab.edit(QUIET, |it| it.rules = Some(vec![Backend::at(2, 3)]));
        let run = lab.run(&lab.n1, "check");
        let phrases =
            [FROM_RULES, "shop/quiet", "shop/pod-2-4 (10.244.2.4:8080)", "[fd44:2::4]:8080"];
        run.expect("missing_endpoint", &phrases);
        run.expect_end("degraded", 1);
        run.keep_as("missing_endpoint");
        lab.run(&lab.n1, "check --no-audit").expect_end("healthy", 0);
        lab.run(&lab.n1, "check --ignore missing_endpoint:shop/quiet").expect_end("healthy", 0);
        lab.run(&lab.n1, "check --to shop/web").expect_end("healthy", 0);

        lab.edit(QUIET, |it| {
            it.rules = Some([2, 3, 4].map(|number| Backend::at(2, number)).into())
        });
        lab.run(&lab.n1, "check")
            .expect("stale_endpoint", &[FROM_RULES, "shop/caller (10.244.2.2:8080)"]);

        lab.edit(QUIET, |it| it.missing_on = vec!["n1"]);
        lab.run(&lab.n1, "check")
            .expect("vip_not_translated", &[FROM_RULES, "10.96.0.90:80/udp", name]);
    }
}

#[test]
fn node_ports_outside_addresses_and_sctp_are_audited() {
    let lab = Lab::new();
    let ingress = vec!["192.0.2.7".parse().unwrap()];
    let rules = Service { node_port: Some(30090), ingress, ..quiet_service(&[3]) };
    add_altered(&lab, rules, |object| {
        if object["kind"] == "Service" {
            object["spec"]["externalIPs"] = json!(["192.0.2.8"]);
        }
    });
    lab.n1.sh("ip6tables-save | grep -v 'dport 30090' | ip6tables-restore");
    let run = lab.run(&lab.n1, "check");
    run.expect("frontend_not_translated", &["IPv6 NodePort 30090/udp", "192.0.2.8:80/udp"]);
    assert!(!run.verdict["findings"].to_string().contains("192.0.2.7"), "{run}");

    let lab = Lab::with(Proxy::Nftables);
    lab.add_services([Service { protocols: vec!["sctp"], ..quiet_service(&[3]) }]);
    lab.run(&lab.n1, "check").expect_clean_audit("nftables");
    lab.n1.sh("nft delete element ip kube-proxy service-ips '{ 10.96.0.90 . sctp . 80 }'");
    lab.run(&lab.n1, "check").expect("vip_not_translated", &["10.96.0.90:80/sctp"]);
}

#[test]
fn a_rule_that_no_packet_reaches_is_missing() {
    let lab = Lab::new();
    lab.add_services([quiet_service(&[3])]);
    lab.n1.sh("iptables -t nat -I PREROUTING -p udp -d 10.96.0.90 -j RETURN");
    lab.run(&lab.n1, "check").expect("vip_not_translated", &["is not translated for pod clients"]);
    lab.run(&lab.n1, "check --from host").expect_end("healthy", 0);
}

#[test]
fn other_layouts_and_other_programs_rules_are_read_by_what_they_do() {
    let lab = Lab::new();
    let mapped = Vip("shop/mapped", 91, 80);
    lab.add_services([
        Service { missing_on: vec!["n1"], ..quiet_service(&[3, 4]) },
        Service {
            name: mapped.0.into(),
            vip: mapped,
            missing_on: vec!["n1"],
            ..quiet_service(&[3])
        },
    ]);
    lab.n1.sh_both(
        "f=$(pick ip ip6); nft -f - <<E
        table $f mine {
          chain pick {
            $f daddr $(pick 10.96.0.90 fd96::5a) udp dport 80 dnat $f addr . port to numgen inc mod 2 map { 0 : $(pick 10.244.2.3 fd44:2::3) . 8080, 1 : $(pick 10.244.2.4 fd44:2::4) . 8080 }
            dnat $f addr . port to $f daddr . udp dport map { $(pick 10.96.0.91 fd96::5b) . 80 : $(pick 10.244.2.3 fd44:2::3) . 8080 }
          }
          chain a { type nat hook prerouting priority -90; jump pick; }
          chain b { type nat hook output priority -90; jump pick; }
        }\nE
        # A host port, which has the same number as the Services' port.
        $iptables -t nat -I PREROUTING -m addrtype --dst-type LOCAL -p udp --dport 80 -j DNAT --to $(pick 10.244.1.2 fd44:1::2)",
    );
    lab.run(&lab.n1, "check").expect_clean_audit("nftables");
}

#[test]
fn what_a_proxy_may_leave_out_or_keep_is_no_fault() {
    let lab = Lab::new();
    let (here, there) = (lab.web1.backend.clone(), lab.web2.backend.clone());
    let service = |number: u16, rules: &[&Backend]| Service {
        name: format!("shop/s{number}"),
        vip: Vip("", number, 80),
        endpoints: vec![here.clone(), there.clone()],
        rules: Some(rules.iter().copied().cloned().collect()),
        ..quiet_service(&[])
    };
    let with_spec = |number, rules, spec| Service { spec, ..service(number, rules) };
    let (local, remote, both) = ([&here], [&there], [&here, &there]);
    let leaving = |serving| Backend {
        conditions: json!({"ready": false, "serving": serving, "terminating": true}),
        ..there.clone()
    };
    lab.add_services([
        with_spec(100, &local, json!({"internalTrafficPolicy": "Local"})),
        with_spec(101, &local, json!({"trafficDistribution": "PreferSameNode"})),
        Service { endpoints: vec![here.clone(), leaving(true)], ..service(102, &local) },
        Service { endpoints: vec![here.clone(), leaving(false)], ..service(103, &both) },
        Service { endpoints: vec![leaving(true)], ..service(104, &remote) },
        Service { endpoints: vec![], ..service(105, &[]) },
    ]);
    add_altered(&lab, service(106, &remote), |object| {
        let endpoints = object.get_mut("endpoints").and_then(Value::as_array_mut);
        for (endpoint, zone) in endpoints.into_iter().flatten().zip(["east", "west"]) {
            endpoint["hints"] = json!({"forZones": [{"name": zone}]});
        }
    });
    add_altered(&lab, service(107, &both), |object| {
        let ingress = json!([{"ip": "192.0.2.7", "ipMode": "Proxy"}, {"hostname": "lb.example"}]);
        object["status"] = json!({"loadBalancer": {"ingress": ingress}});
    });
    // NodePorts are served at one address only.
    lab.n1.sh(
        "iptables-save | sed 's/-m addrtype --dst-type LOCAL/-d 10.244.1.1/' | iptables-restore",
    );
    let run = lab.run(&lab.n1, "check");
    run.expect_clean_audit("iptables-nft");
    run.keep_as("audit");
}

#[test]
fn an_endpoint_that_is_hinted_for_this_node_must_be_there() {
    let lab = Lab::new();
    add_altered(
        &lab,
        Service { rules: Some(vec![Backend::at(2, 4)]), ..quiet_service(&[3, 4]) },
        |object| {
            let endpoints = object.get_mut("endpoints").and_then(Value::as_array_mut);
            for (endpoint, node) in endpoints.into_iter().flatten().zip(["n1", "n2"]) {
                endpoint["hints"] = json!({"forNodes": [{"name": node}]});
            }
        },
    );
    lab.run(&lab.n1, "check").expect("missing_endpoint", &["shop/pod-2-3"]);
}

#[test]
fn a_recent_timestamp_excuses_a_difference_and_a_failed_probe() {
    let lab = Lab::new();
    let new = Service { protocols: vec!["tcp"], missing_on: vec!["n1"], ..quiet_service(&[3]) };
    add_altered(&lab, new, |object| object["metadata"]["creationTimestamp"] = ago(100));
    let grown =
        Service { name: "shop/grown".into(), vip: Vip("", 91, 80), ..quiet_service(&[3, 4]) };
    add_altered(&lab, Service { rules: Some(vec![Backend::at(2, 3)]), ..grown }, |object| {
        if object["kind"] == "EndpointSlice" {
            object["metadata"]["annotations"] =
                json!({"endpoints.kubernetes.io/last-change-trigger-time": ago(100)});
        }
    });
    let run = lab.run(&lab.n1, "check --rule-lag 10m");
    run.expect_end("healthy", 0);
    assert!(run.findings().is_empty() && run.verdict["failed_split"]["rule_lag"] != 0, "{run}");
    assert!(run.not_seen().contains("less than 10 min before: shop/grown, shop/quiet"), "{run}");
    let run = lab.run(&lab.n1, "check");
    assert_ne!(run.finding("vip_not_translated")["count"], 0, "{run}");
    assert_eq!(run.finding("missing_endpoint")["from_rules"], true, "{run}");
}

#[test]
fn a_packet_that_works_outranks_the_rules() {
    let lab = Lab::new();
    lab.edit(LOCAL, |local| (local.missing_on, local.protocols) = (vec!["n1"], vec!["tcp"]));
    let _balancer = Program::balancer(&lab.cgroup(), LOCAL, lab.web1.backend.ips, 8080);
    lab.run(&lab.n1, "check").expect_clean_audit("iptables-nft");
}

#[test]
fn what_cannot_be_read_is_listed_and_never_missing() {
    let lab = Lab::new();
    lab.add_services([Service { missing_on: vec!["n1"], ..quiet_service(&[3]) }]);
    let not_audited = |arguments: &str, why: &str| {
        let run = lab.run(&lab.n1, arguments);
        assert!(run.findings().is_empty() && run.not_seen().contains(why), "{run}");
    };
    std::fs::create_dir(lab.file("empty")).unwrap();
    not_audited(
        "check --host-root empty",
        "not audited: netfilter, since neither nft nor iptables-save",
    );

    lab.n1.sh_both("$iptables -t nat -A KUBE-SERVICES -m mark --mark 7 -p udp -j REDIRECT");
    not_audited("check", "not audited, since their backends cannot be read: shop/quiet");
    lab.edit(API, |_| {});

    lab.n1.ip("link add bpfin.cali type veth peer bpfout.cali");
    not_audited("check", "not audited: Calico's BPF programs");
    lab.n1.ip("link del bpfin.cali");

    let file = std::fs::File::open(lab.file("cluster.json")).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(3600)).unwrap();
    not_audited("check", "since cluster state is 60 min old");
}

#[test]
fn another_proxys_service_is_left_alone_unless_it_is_named() {
    let lab = Lab::new();
    let foreign = Service { protocols: vec!["tcp"], missing_on: vec!["n1"], ..quiet_service(&[3]) };
    add_altered(&lab, foreign, |object| {
        object["metadata"]["labels"]["service.kubernetes.io/service-proxy-name"] = "other".into();
    });
    let run = lab.run(&lab.n1, "check");
    run.expect_end("healthy", 0);
    assert!(run.verdict["failed"] == 0 && run.not_seen().contains("another proxy"), "{run}");

    let mut trace = lab.trace(&lab.n1);
    let _calls =
        [lab.call(&lab.client, &WEB.v4(), "").answered(), lab.call(&lab.client, &QUIET.v4(), "")];
    trace.wait_for_flows(1, "service", QUIET.0);
    trace.stop().expect_end("healthy", 0);
    lab.run(&lab.n1, "check --to shop/quiet").expect("vip_not_translated", &[]);
}

#[test]
fn a_monitor_raises_a_difference_and_clears_it() {
    let lab = Lab::new();
    lab.add_services([Service { rules: Some(vec![Backend::at(2, 3)]), ..quiet_service(&[3, 4]) }]);
    let monitor = lab.monitor(&lab.n1, "");
    assert_eq!(monitor.wait_for_cause("missing_endpoint").status(), "degraded");
    lab.relist(QUIET, vec![Backend::at(2, 3)]);
    monitor.wait_for_status("healthy");
}

#[test]
fn a_listing_without_ports_and_node_ports_at_no_address_are_not_audited() {
    let lab = Lab::new();
    lab.add_services([quiet_service(&[3])]);
    lab.n1.sh(
        "iptables -t nat -N NODEPORTS; iptables -t nat -I KUBE-SERVICES -d 10.96.0.90 -p udp -j DNAT --to 10.244.2.3:9
        iptables-save | sed 's/-A KUBE-SERVICES \\(.*\\)-m addrtype --dst-type LOCAL/-A NODEPORTS \\1/' | iptables-restore",
    );
    let run = lab.run(&lab.n1, "check");
    assert!(
        run.findings().is_empty() && run.not_seen().contains("read: shop/quiet, shop/web"),
        "{run}"
    );
}

#[test]
fn a_backend_that_only_returning_clients_get_is_missing() {
    let lab = Lab::with(Proxy::Nftables);
    lab.add_services([Service { rules: Some(vec![Backend::at(2, 3)]), ..quiet_service(&[3, 4]) }]);
    lab.n1.sh(
        "nft 'add set ip kube-proxy seen { type ipv4_addr; flags dynamic, timeout; timeout 1h; }
        insert rule ip kube-proxy KUBE-SVC-90-udp meta l4proto udp ip saddr @seen update @seen { ip saddr } dnat to 10.244.2.4:8080'",
    );
    lab.run(&lab.n1, "check").expect("missing_endpoint", &["10.244.2.4:8080"]);
}
