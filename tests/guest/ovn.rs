//! Real OVN, laid out as OVN-Kubernetes does it:
//!
//! ```text
//! pod - its switch - cluster router - join - gateway router (SNAT) - br-ex - eth0
//! ```
//!
//! The node has two pod switches. `good` has every load balancer, and `n3` lacks the API's.

use lab::{
    API, Backend, DNS, LOCAL, Lab, Namespace, Node, Process, Server, WEB, machine, wait_for,
};
use procfs::{Current, Uptime};
use serde_json::json;
use simple_dns::RCODE;

struct Ovn {
    /// Behind the ports of these names.
    good: Namespace,
    broken: Namespace,
    node: Node,
    environment: String,
    _daemons: Vec<Process>,
    _servers: [Server; 2],
}

impl Ovn {
    fn start(lab: &Lab) -> Self {
        // For 10 s after boot, Debian's ovs-vswitchd counts no cores, and so handles no upcalls.
        let is_up_for_long = || Uptime::current().expect("/proc is mounted").uptime > 10.5;
        wait_for("10 s of uptime", is_up_for_long);
        let (node, folder) = (lab.bare_node(), lab.file("").display().to_string());
        let environment = format!(
            "export OVS_RUNDIR={folder} OVN_RUNDIR={folder} OVS_LOGDIR={folder} OVN_LOGDIR={folder}; cd {folder}"
        );
        let sh = |script: &str| node.sh(&format!("{environment}\n{script}"));
        let daemon =
            |line: &str| node.spawn(&format!("sh -c '{environment}; exec {line} --log-file'"));
        let mut daemons = Vec::new();
        for (name, schema) in
            [("db", "openvswitch/vswitch"), ("ovnnb_db", "ovn/ovn-nb"), ("ovnsb_db", "ovn/ovn-sb")]
        {
            sh(&format!("ovsdb-tool create {name}.db /usr/share/{schema}.ovsschema"));
            daemons.push(daemon(&format!(
                "ovsdb-server {folder}/{name}.db --remote=punix:{name}.sock"
            )));
            wait_for("a database", || lab.file(&format!("{name}.sock")).exists());
        }
        sh(&format!(
            "ovs-vsctl --no-wait init -- set open . external_ids:system-id=n3 external_ids:ovn-remote=unix:{folder}/ovnsb_db.sock \
            external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip=192.168.50.13 external_ids:ovn-bridge-mappings=physnet:br-ex"
        ));
        daemons.extend(["ovs-vswitchd --pidfile", "ovn-northd", "ovn-controller"].map(daemon));

        let mut northbound = String::from(
            "lr-add cluster -- lr-add gateway -- set logical_router gateway options:chassis=n3 \
            -- ls-add good -- ls-add n3 -- ls-add join -- ls-add ext \
            -- lsp-add ext physnet -- lsp-set-type physnet localnet -- lsp-set-addresses physnet unknown \
            -- lsp-set-options physnet network_name=physnet",
        );
        let links = [
            ("cluster", "n3", "10.244.3.1/25"),
            ("cluster", "good", "10.244.3.129/25"),
            ("cluster", "join", "100.64.0.1/16"),
            ("gateway", "join", "100.64.0.2/16"),
            ("gateway", "ext", "192.168.50.113/24"),
        ];
        for (at, (router, switch, address)) in links.into_iter().enumerate() {
            let port = format!("{switch}-{router}");
            northbound += &format!(
                " -- lrp-add {router} r{port} 0a:58:00:00:01:0{at} {address} -- lsp-add {switch} {port} -- lsp-set-type {port} router \
                -- lsp-set-addresses {port} router -- lsp-set-options {port} router-port=r{port}"
            );
        }
        let mut ports = String::new();
        let mut pod = |name: &str, switch: &str, number: u8| {
            let (namespace, mac) = (Namespace::new(), format!("0a:58:00:00:02:{number:02x}"));
            node.ip(&format!(
                "link add {name} up type veth peer eth0 address {mac} netns {}",
                namespace.pid()
            ));
            namespace.ip(&format!(
                "address add 10.244.3.{number}/25 dev eth0\nlink set eth0 up\nroute add default via 10.244.3.{}",
                number - 4
            ));
            ports += &format!(
                " -- add-port br-int {name} -- set interface {name} external_ids:iface-id=pod-{name}"
            );
            northbound += &format!(
                " -- lsp-add {switch} pod-{name} -- lsp-set-addresses pod-{name} '{mac} 10.244.3.{number}'"
            );
            lab.list_pod(&Backend { pod: Some(format!("shop/{name}")), ..Backend::at(3, number) });
            namespace
        };
        let (good, broken) = (pod("good", "good", 133), pod("broken", "n3", 5));
        sh(&format!(
            "ovs-vsctl --timeout=120 --may-exist add-br br-int -- set bridge br-int fail-mode=secure \
                -- add-br br-ex -- add-port br-ex eth0 {ports}
            ip address flush dev eth0; ip address add 192.168.50.13/24 dev br-ex; ip address add fd50::13/64 dev br-ex
            ip link set br-ex up; ip route add default via 192.168.50.1; ip route replace ::/0 via fd50::1 dev br-ex
            ovn-nbctl --timeout=120 {northbound} \
                -- --policy=src-ip lr-route-add cluster 10.244.3.0/24 100.64.0.2 \
                -- lr-route-add gateway 10.244.0.0/16 100.64.0.1 -- lr-route-add gateway 0.0.0.0/0 192.168.50.1 \
                -- lr-nat-add gateway snat 192.168.50.113 10.244.0.0/16 \
                -- lb-add api 10.96.0.1:443 192.168.50.10:6443 tcp -- ls-lb-add good api \
                -- lb-add web 10.96.0.80:80 192.168.50.10:8080 tcp -- ls-lb-add good web -- ls-lb-add n3 web \
                -- lb-add udp 10.96.0.80:80 192.168.50.10:8080 udp -- ls-lb-add good udp \
                -- lb-add local 10.96.0.81:80 10.244.3.5:8080 tcp -- ls-lb-add good local
            for pod in good broken; do ovn-nbctl --timeout=120 wait-until logical_switch_port pod-$pod up=true; done
            ovn-nbctl --timeout=120 --wait=hv sync"
        ));
        lab.edit(WEB, |web| web.endpoints = vec![Backend::host(10)]);
        lab.edit(LOCAL, |local| local.endpoints = vec![Backend::at(3, 5)]);
        let servers = [
            Server::tcp(&lab.outside, "[::]:8080", "web"),
            Server::tcp(&broken, "[::]:8080", "local"),
        ];
        // The gateway router holds a packet back until it has learnt its next hop.
        for vip in [API, WEB] {
            wait_for("OVN", || lab.call(&good, &vip.v4(), "").all_answered());
        }
        Self { good, broken, node, environment, _daemons: daemons, _servers: servers }
    }

    fn sh(&self, script: &str) {
        self.node.sh(&format!("{}\n{script}", self.environment));
    }
}

#[test]
fn the_incident_a_switch_lacks_the_api_load_balancer() {
    let lab = crate::lab_with("openvswitch");
    let ovn = Ovn::start(&lab);
    let _udp = Server::udp(&lab.outside, "[::]:8080", |_| Some(b"web".into()));

    let trace = lab.trace(&ovn.node);
    // The first round goes up to ovs-vswitchd, and the second finds its flows in the kernel.
    ovn.sh("ovs-appctl revalidator/purge");
    for _ in ["cold", "warm"] {
        lab.call(&ovn.good, &[API.v4(), LOCAL.v4()].concat(), "").answered();
        lab.call(&ovn.good, &WEB.v4(), "--udp").answered();
    }
    let run = trace.stays_quiet(6, "delivered");
    run.expect_end("healthy", 0);
    lab.expect_counted_in_kernel(&ovn.node, &ovn.good, &[API]);
    let is_whole = |flow: &serde_json::Value| {
        let (hops, exit) = (
            flow["hops"].as_array().unwrap(),
            if flow["service"] == LOCAL.0 { "broken" } else { "eth0" },
        );
        flow["pod"] == "shop/good"
            && !flow["backend"].is_null()
            && hops[0]["interface"] == "good"
            && hops[hops.len() - 1]["interface"] == exit
    };
    assert!(run.flows.len() == 6 && run.flows.values().all(is_whole), "{run}");

    let trace = lab.trace(&ovn.node);
    lab.call(&ovn.broken, &WEB.v4(), "").answered();
    let run = trace.finds(
        lab.call(&ovn.broken, &API.v4(), "--count 3"),
        "vip_not_translated",
        &[
            "leave by eth0 for the default gateway 192.168.50.1",
            "it left source-translated, as 192.168.50.113",
            "other Services that work here: shop/web",
            "ovn-nbctl ls-lb-list n3  # on n3, or wherever the northbound database is",
        ],
    );
    run.expect_end("broken", 1);
}

#[test]
fn the_audit_reads_each_switchs_load_balancers() {
    let lab = crate::lab_with("openvswitch");
    let ovn = Ovn::start(&lab);
    lab.edit(DNS, |dns| (dns.endpoints, dns.target_port) = (vec![Backend::host(10)], 5353));
    let _resolver = Server::dns(&lab.outside, "[::]:5353", |_| Some(RCODE::NameError));
    ovn.sh(
        "nb='ovn-nbctl --timeout=120 --wait=hv'
        $nb lb-add udp 10.96.0.81:80 10.244.3.5:8080 udp -- lb-add udp 10.96.0.10:53 192.168.50.10:5353 udp \
            -- ls-lb-add n3 api -- ls-lb-add n3 udp -- ls-lb-add n3 local \
            -- lb-add ports 192.168.50.13:30080 192.168.50.10:8080 tcp -- lr-lb-add gateway ports \
            -- lb-add udp 192.168.50.13:30080 192.168.50.10:8080 udp \
            -- lr-lb-add gateway api -- lr-lb-add gateway web -- lr-lb-add gateway udp -- lr-lb-add gateway local \
            -- set load_balancer udp options:affinity_timeout=60",
    );
    // The lab's OVN has no IPv6, and its host has no way to the Services.
    let check = |more: &str| {
        lab.run(&ovn.node, &format!("check --from shop/good --to 10.96.0.0/24 {more}"))
    };
    let rules = |run: &lab::Run| {
        let all = run.findings().iter().filter(|finding| finding["from_rules"] == true);
        all.map(|finding| format!("{} {}", finding["cause"], finding["seen"])).collect::<Vec<_>>()
    };
    let run = check("--proto tcp");
    assert!(run.findings().is_empty() && run.verdict["audit"]["read"] == json!(["OVN"]), "{run}");
    let run = lab.run(&ovn.node, "check");
    assert!(rules(&run).is_empty() && run.verdict["audit"]["frontends"] == 8, "{run}");

    ovn.sh("ovn-nbctl --timeout=120 --wait=hv ls-lb-del n3 api");
    let run = check("--proto tcp");
    run.expect(
        "vip_not_translated",
        &["10.96.0.1:443/tcp is not translated for the pods behind broken"],
    );
    run.keep_as("vip_not_translated-audit_ovn");

    ovn.sh("ovn-nbctl --timeout=120 --wait=hv ls-lb-add n3 api -- lb-del udp 192.168.50.13:30080 \
            -- --may-exist lb-add udp 10.96.0.81:80 10.244.3.5:8080,10.244.3.133:8080 udp");
    let found = rules(&lab.run(&ovn.node, "check")).join("\n");
    assert!(
        found.contains("NodePort 30080/udp is not") && found.contains("leads to shop/good"),
        "{found}"
    );
}

#[test]
fn an_openflow_drop_an_acl_and_a_dead_uplink() {
    let lab = crate::lab_with("openvswitch");
    let ovn = Ovn::start(&lab);
    ovn.sh("ovs-ofctl add-flow br-ex priority=100,tcp,tp_dst=6443,actions=drop");
    let run = lab.trace(&ovn.node).finds(
        lab.call(&ovn.good, &API.v4(), "--count 3"),
        "ovs_drop",
        &["the last port that saw them is good", "ofproto/trace"],
    );
    let (finding, has_reasons) = (run.finding("ovs_drop"), machine::kernel() >= (6, 6));
    assert_eq!(
        (finding["certain"] == true, finding.to_string().contains("OVS_DROP_")),
        (has_reasons, has_reasons),
        "{run}"
    );
    // The command that it suggests runs as it stands.
    ovn.sh(finding["next"][0].as_str().unwrap());

    ovn.sh("ovn-nbctl --wait=hv acl-add n3 from-lport 1001 'tcp.dst==80' drop");
    // Under a CNI that has kinds of policy of its own, a drop is not the node's until those are read.
    ovn.node.ip("link add ovn-k8s-mp0 up type bridge");
    let denied = || lab.call(&ovn.broken, &WEB.v4(), "--count 3");
    let run = lab.trace(&ovn.node).finds(denied(), "ovs_drop", &["it may be intended"]);
    assert_eq!(run.status(), "unknown", "{run}");
    lab.add_object(json!({"apiVersion": "crd.antrea.io/v1beta1", "kind": "ClusterNetworkPolicy",
        "metadata": {"name": "strict"}, "spec": {"egress": [{"action": "Drop"}],
            "appliedTo": [{"podSelector": {"matchLabels": {"app": "broken"}}}]}}));
    lab.trace(&ovn.node).finds(
        denied(),
        "policy_drop",
        &["clusternetworkpolicy.crd.antrea.io strict"],
    );
    ovn.node.ip("link del ovn-k8s-mp0");

    lab.add_object(json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"namespace": "shop", "name": "deny"},
        "spec": {"podSelector": {"matchLabels": {"app": "broken"}}, "policyTypes": ["Egress"]}}));
    let run = lab.trace(&ovn.node).finds(
        lab.call(&ovn.broken, &WEB.v4(), "--count 3"),
        "policy_drop",
        &["shop/deny"],
    );
    assert_eq!(run.status(), "unknown", "{run}");

    lab.fabric.ip("link set port13 down");
    lab.run(&ovn.node, "trace --duration 2s")
        .expect("uplink_down", &["port eth0 of uplink br-ex has no carrier"]);
}
