//! The names that `--from` and `--to` take.

use std::{collections::BTreeSet, net::Ipv4Addr};

use lab::{Backend, DNS, LOCAL, Lab, Run, Server, Service, Vip, WEB};
use serde_json::{Value, json};
use simple_dns::{CLASS, Packet, QTYPE, RCODE, ResourceRecord, TYPE, rdata::RData};

use crate::input::assert_refused;

/// The values of one field over all flows.
fn all(run: &Run, field: &str) -> Vec<String> {
    let values = run.flows.values().map(|flow| flow[field].as_str().unwrap_or("-").into());
    BTreeSet::from_iter(values).into_iter().collect()
}

fn give_owner(lab: &Lab, pod: &str, kind: &str, name: &str) {
    let is_it = |it: &Value| it["kind"] == "Pod" && it["metadata"]["name"] == pod;
    let mut pod = lab.objects().into_iter().find(is_it).unwrap();
    pod["metadata"]["ownerReferences"] = json!([{"kind": kind, "name": name}]);
    lab.add_object(pod);
}

#[test]
fn every_spelling_of_a_destination() {
    let lab = Lab::new();
    let (web, web2) = (["10.96.0.80:80", "[fd96::50]:80"], ["10.244.2.3:8080", "[fd44:2::3]:8080"]);
    for (arguments, expected) in [
        ("--to svc/web -n shop", &web[..]),
        ("--to service/web:tcp --from shop/client", &web),
        ("--to web -n shop", &web),
        ("--to Web.Shop", &web),
        ("--to web.shop.svc.cluster.local.:80", &web),
        ("--to 10.96.0.80:80/tcp", &web[..1]),
        ("--to [fd96::50]:80/tcp", &web[1..]),
        ("--to pod/web2:8080 -n shop", &web2),
        ("--to pod/web2 -n shop --proto tcp", &web2),
        ("--to web2.web.shop.svc:8080", &web2),
        ("--to :443", &["10.96.0.1:443", "[fd96::1]:443"]),
    ] {
        let run = lab.run(&lab.n1, &format!("check --no-audit {arguments}"));
        assert_eq!(
            (all(&run, "dst"), run.exit),
            (expected.iter().map(|it| it.to_string()).collect(), Some(0)),
            "{arguments}: {run}"
        );
        assert!(!arguments.ends_with("/tcp") || all(&run, "proto") == ["tcp"], "{run}");
    }
    let whole = lab.run(&lab.n1, "check --no-audit");
    let replay =
        Run::parse(whole.report("-o json --to svc/web --from pod/client -n shop").as_bytes());
    assert_eq!([all(&replay, "dst"), all(&replay, "pod")], [&web[..], &["shop/client"]]);
}

#[test]
fn a_port_alone_is_followed_to_any_address() {
    let lab = Lab::new();
    let trace = lab.start(&lab.n1, "trace --to :6443");
    let _other = lab.call(&lab.client, &WEB.both(), "").answered();
    let _calls = lab.call(&lab.client, &Backend::host(10).port(6443), "").answered();
    assert_eq!(trace.stays_quiet(2, "delivered").flows.len(), 2);
}

#[test]
fn every_spelling_of_a_client() {
    let lab = Lab::new();
    give_owner(&lab, "client", "ReplicaSet", "front-end-5d8f7c9b6");
    give_owner(&lab, "web1", "StatefulSet", "db");
    give_owner(&lab, "caller", "DaemonSet", "agent");
    for (node, from, pod) in [
        (&lab.n1, "pod/web1", "shop/web1"),
        (&lab.n1, "web1", "shop/web1"),
        (&lab.n1, "deploy/front-end", "shop/client"),
        (&lab.n1, "statefulset/db", "shop/web1"),
        (&lab.n2, "ds/agent", "shop/caller"),
    ] {
        let run = lab
            .run(node, &format!("check --no-audit -n shop --from {from} --to default/kubernetes"));
        assert_eq!((all(&run, "pod"), run.exit), (vec![pod.into()], Some(0)), "{from}: {run}");
    }
    for (arguments, phrase) in [
        ("--from pod/clinet -n shop", "did you mean pod/client?"),
        ("--from pod/client", "did you mean pod/client -n shop?"),
        ("--from deploy/frontend -n shop", "did you mean deploy/front-end?"),
        ("--from deploy/db -n shop", "did you mean sts/db?"),
        ("--to svc/wbe -n shop", "did you mean svc/web?"),
        ("--to svc/web", "did you mean svc/web -n shop?"),
        ("--to pod/wbe2 -n shop", "did you mean pod/web2?"),
        ("--to wbe.shop.svc.cluster.local", "did you mean web.shop.svc.cluster.local?"),
        ("--to wbe.shop", "did you mean web.shop?"),
        ("--to 10.96.0.80:80/tcp --proto udp", "--proto says udp"),
    ] {
        assert_refused(&mut lab.viptrace(&lab.n1, &format!("trace {arguments}")), &[phrase]);
    }
}

#[test]
fn a_namespace_called_svc_or_pod_keeps_its_meaning() {
    let lab = Lab::new();
    let pod = lab.n1.pod("pod/client", 9);
    lab.list_pod(&pod.backend);
    let backends = || vec![lab.web2.backend.clone()];
    lab.add_services(
        [Vip("svc/web", 90, 80), Vip("pod/web2", 91, 80), Vip("shop/tcp", 92, 80)]
            .map(|vip| Service::new(vip, backends())),
    );
    for to in ["svc/web", "pod/web2", "shop/tcp"] {
        let run =
            lab.run(&lab.n1, &format!("check --no-audit -n shop --from pod/client --to {to}"));
        assert_eq!([all(&run, "service"), all(&run, "pod")], [[to], ["pod/client"]], "{run}");
    }
}

/// Has the cluster's resolver give the outside host's address for these names, and for no others.
fn serve_names(lab: &Lab, names: &'static [&'static str]) -> Server {
    lab.edit(DNS, |dns| dns.target_port = 5353);
    Server::udp(&lab.web2, "[::]:5353", move |query| {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?.clone();
        let mut reply = query.into_reply();
        if !names.contains(&&*question.qname.to_string()) {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == QTYPE::TYPE(TYPE::A) {
            let address = RData::A(Ipv4Addr::new(192, 168, 50, 10).into());
            reply.answers.push(ResourceRecord::new(question.qname, CLASS::IN, 30, address));
        }
        reply.build_bytes_vec().ok()
    })
}

#[test]
fn an_outside_name_is_looked_up_as_the_pod_would() {
    let lab = Lab::new();
    let _resolver =
        serve_names(&lab, &["db.example.com", "legacy.shop.svc.cluster.local", "local.shop"]);
    lab.add_object(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": "ext"},
        "spec": {"type": "ExternalName", "externalName": "db.example.com", "ports": [{"port": 6443}]}}));
    for to in ["db.example.com:6443", "legacy:6443", "svc/ext"] {
        let run = lab.run(&lab.n1, &format!("check --from shop/client --to {to}"));
        assert_eq!(
            (all(&run, "dst"), run.exit),
            (vec!["192.168.50.10:6443".into()], Some(0)),
            "{run}"
        );
        assert!(run.not_seen().contains("looked up once, as pod shop/client would"), "{run}");
    }
    assert_eq!(all(&lab.run(&lab.n1, "check --to local.shop"), "service"), [LOCAL.0]);
    let run = lab.run(&lab.n1, "check");
    assert!(
        run.exit == Some(0) && run.not_seen().contains("shop/ext points to db.example.com"),
        "{run}"
    );
    assert_refused(
        &mut lab.viptrace(&lab.n1, "check --to none.example.com:80"),
        &["10.96.0.10:53 knows no address"],
    );

    // A container's own files come first.
    std::fs::write(lab.file("resolv.conf"), "search example.com\r\nnameserver fd96::a\r\n")
        .unwrap();
    let script = format!(
        "mount --bind {} /etc/resolv.conf && touch {} && exec sleep 60",
        lab.file("resolv.conf").display(),
        lab.file("mounted").display()
    );
    let _container = lab.client.spawn(&format!("unshare -m sh -c '{script}'"));
    lab::wait_for("the container", || lab.file("mounted").exists());
    assert_eq!(
        all(&lab.run(&lab.n1, "check --from shop/client --to db:6443"), "dst"),
        ["192.168.50.10:6443"]
    );
}
