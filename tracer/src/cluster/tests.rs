//! Cluster files, in the forms that people save them.

use serde_json::{Value, json};
use tracer_core::model::{cluster::ClusterState, service::EndpointState};

use super::{MAX_FILE_BYTES, file::parse, read_text};

const YAML: &str = "\
# Saved by hand
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  clusterIP: 10.96.0.80
  selector: {version: 1, tier: no}
  ports:
  - port: 80
  externalIPs:
---
---
kind: EndpointSlice
metadata:
  name: web-x
  namespace: shop
  labels:
    kubernetes.io/service-name: web
ports: [{port: 8080}]
endpoints:
- addresses: ['10.244.1.3']
";

fn objects() -> Vec<Value> {
    vec![
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": "web"}, "future": [1],
            "spec": {"clusterIPs": ["10.96.0.80"], "selector": {"version": "1", "tier": "no"}, "ports": [{"port": 80, "protocol": "TCP"}]}}),
        json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "ports": [{"name": "", "port": 8080}],
            "metadata": {"namespace": "shop", "name": "web-x", "labels": {"kubernetes.io/service-name": "web"}},
            "endpoints": [{"addresses": ["10.244.1.3"], "conditions": {"ready": true}}]}),
    ]
}

fn list(items: &[Value]) -> String {
    format!("{:#}", json!({"items": items, "kind": "List"}))
}

fn read(bytes: impl AsRef<[u8]>) -> ClusterState {
    parse(&read_text(bytes.as_ref(), MAX_FILE_BYTES).unwrap()).unwrap()
}

#[test]
fn every_form_reads_the_same() {
    let clean = read(list(&objects()));
    assert_eq!(
        clean.services.as_ref().unwrap()[0].endpoints.as_ref().unwrap()[0].state,
        EndpointState::Ready
    );
    let [service, slice] = &objects()[..] else { unreachable!() };
    let mut kindless = service.clone();
    kindless.as_object_mut().unwrap().remove("kind");
    let others = [
        json!({"apiVersion": "serving.knative.dev/v1", "kind": "Service", "metadata": {"name": "fn"}}),
        json!({"kind": "Deployment", "spec": {"ports": 7}}),
    ];
    for text in [
        YAML.into(),
        list(&objects()),
        format!("{service}\n{slice}\n"),
        // YAML in its flow style begins like JSON.
        format!("{{kind: List, items: [{service}, {slice}]}}"),
        format!("{service}\n---\n{slice}\n"),
        format!("{} {slice}", json!({"kind": "ServiceList", "items": [kindless]})),
        json!(objects()).to_string(),
        format!("- {service}\n- {slice}\n"),
        format!(
            "apiVersion: v1\nitems: [{service}]\nkind: List\napiVersion: v1\nitems: [{slice}]\nkind: List\n"
        ),
        format!(
            "{service}\n==== START logs for container a of pod b/c ====\n{{\"kind\": \"Status\"}} no end\
             ==== END logs for container a of pod b/c ====\n{slice}\n"
        ),
        list(&[objects(), others.into(), objects()].concat()),
    ] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 =
            |order: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(order).collect::<Vec<u8>>();
        for bytes in [
            text.clone().into(),
            windows.clone().into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            assert_eq!(read(bytes), clean, "{text}");
        }
    }
}

#[test]
fn an_absent_kind_is_unknown_and_an_empty_list_of_it_is_empty() {
    let service = &objects()[0];
    let state = read(service.to_string());
    assert_eq!((&state.pods, &state.services.unwrap()[0].endpoints), (&None, &None));
    let state = read(format!("{service} {}", json!({"kind": "EndpointSliceList", "items": []})));
    assert_eq!(state.services.unwrap()[0].endpoints, Some(Vec::new()));
}

#[test]
fn a_bad_value_is_named_with_its_object() {
    for (good, bad, phrase) in [
        ("10.96.0.80", "10.96.0.800", "`10.96.0.800`"),
        ("port: 80\n", "port: 80000\n", "port is 80000"),
    ] {
        let error = format!("{:#}", parse(&YAML.replace(good, bad)).unwrap_err());
        assert!(error.contains("Service shop/web") && error.contains(phrase), "{error}");
    }
}

#[test]
fn deep_nesting_and_alias_bombs_are_refused() {
    let bomb =
        (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 10].join(",")));
    for text in [
        format!("kind: List\na: {}", "[".repeat(10_000)),
        format!("kind: List\na0: &a0 x\n{}", bomb.collect::<String>()),
    ] {
        assert!(parse(&text).is_err());
    }
}

#[test]
fn an_item_without_a_kind_is_not_lost_silently() {
    let error = parse(&list(&[json!({"metadata": {"name": "web"}})])).unwrap_err();
    assert!(error.to_string().contains("has no kind; its name is \"web\""), "{error}");
}

#[test]
fn what_only_looks_like_a_cluster_is_named() {
    for (text, phrase) in [
        ("apiVersion: v1\nkind: Config\nclusters: null\n", "a kubeconfig"),
        (
            r#"{"kind": "Status", "message": "Unauthorized"}"#,
            "error from the API server: Unauthorized",
        ),
        ("Error from server (Forbidden): pods is forbidden\n", "error message of kubectl's: Error"),
    ] {
        assert!(parse(text).unwrap_err().to_string().contains(phrase), "{text}");
    }
}
