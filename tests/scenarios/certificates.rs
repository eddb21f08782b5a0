//! An API server whose certificate is self-signed, and is also its kubeconfig's CA.

use lab::{ApiStub, Lab, Run};
use serde_json::json;

#[test]
fn only_the_very_certificate_that_the_kubeconfig_names_is_accepted() {
    let lab = Lab::new();
    let _api = ApiStub::start(&lab, &[]);
    lab.outside.sh(&format!(
        "cd {}; openssl ecparam -name prime256v1 -genkey -noout -out key
        new() {{ openssl req -x509 -key key -subj /CN=api -out $1 -addext subjectAltName=IP:$2 -days 2; }}
        new own 192.168.50.10; new twin 192.168.50.10; new misnamed 192.168.50.99
        openssl x509 -in own -signkey key -days -1 -out expired",
        lab.file("").display()
    ));
    for (port, (served, named, refusal)) in (7000..).zip([
        ("own", "own", None),
        ("twin", "own", Some("UnknownIssuer")),
        ("misnamed", "misnamed", Some("not valid for name")),
        ("expired", "expired", Some("invalid peer certificate")),
    ]) {
        let [certificate, key] = [served, "key"].map(|name| lab.file(name).display().to_string());
        let listen = format!("OPENSSL-LISTEN:{port},fork,verify=0,cert={certificate},key={key}");
        let _front = lab.outside.spawn(&format!("socat {listen} TCP:127.0.0.1:8001"));
        lab::wait_for("the server", || lab.outside.sh("ss -ltn").contains(&format!(":{port} ")));
        let server = json!({"server": format!("https://192.168.50.10:{port}"), "certificate-authority": named});
        let config = json!({"current-context": "lab", "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "lab", "user": {"token": "t"}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}]});
        std::fs::write(lab.file("kubeconfig"), config.to_string()).unwrap();
        let doctor = "doctor -o json --service-cidr 10.96.0.0/12 --kubeconfig kubeconfig";
        let run = Run::of(lab.viptrace(&lab.n1, doctor));
        let api = run.verdict["checks"]
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == "API")
            .unwrap();
        assert_eq!((&api["ok"], run.exit), (&refusal.is_none().into(), Some(0)), "{served}: {api}");
        assert!(api.to_string().contains(refusal.unwrap_or("")), "{api}");
    }
}

#[test]
fn a_strict_doctor_gives_3_if_a_check_fails() {
    let lab = Lab::new();
    std::fs::create_dir_all(lab.file("net.d")).unwrap();
    std::fs::write(lab.file("net.d/10.conf"), r#"{"type": "bridge"}"#).unwrap();
    let doctor = "doctor --strict -o json --cni-conf-dir net.d --service-cidr 10.96.0.0/12 --kubeconfig kubeconfig";
    let api = ApiStub::start(&lab, &[]);
    let run = Run::of(lab.viptrace(&lab.n1, doctor));
    assert_eq!(run.exit, Some(0), "{}", run.verdict);
    drop(api);
    assert_eq!(Run::of(lab.viptrace(&lab.n1, doctor)).exit, Some(3));
}
