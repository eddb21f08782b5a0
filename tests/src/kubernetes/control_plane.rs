//! Real etcd, kube-apiserver and kube-controller-manager, at 192.168.50.10.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use serde_json::{Value, json};

use super::tool;
use crate::{Namespace, Process, folder::LabFolder, lab::plug, wait_for};

const URL: &str = "https://192.168.50.10:6443";
/// It is of use only in the lab's own namespaces.
const ADMIN_TOKEN: &str = "lab";

pub struct ControlPlane {
    api_server: Mutex<Option<Process>>,
    others: Vec<Process>,
    pub host: Namespace,
    folder: LabFolder,
}

impl ControlPlane {
    pub(super) fn start(fabric: &Namespace) -> Self {
        let (host, folder) = (Namespace::new(), LabFolder::new());
        plug(&host, fabric, 10, None);
        let mut this = Self { api_server: Mutex::default(), others: Vec::new(), host, folder };
        // Clients trust only an authority's certificate, and take no such one as a server's own.
        this.host.sh(&format!(
            "cd {}; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
            $new -subj /CN=authority -keyout ca.key -out ca.crt
            $new -subj /CN=api -keyout api.key -out api.crt -CA ca.crt -CAkey ca.key \
                -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:192.168.50.10,IP:10.96.0.1
            openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
            echo {ADMIN_TOKEN},admin,admin,system:masters >tokens.csv",
            this.file("").display()
        ));
        let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": URL, "certificate-authority": "ca.crt"}}],
            "users": [{"name": "lab", "user": {"token": ADMIN_TOKEN}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}]});
        let audit = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy",
            "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]});
        for (name, content) in [("kubeconfig", config), ("audit.json", audit)] {
            fs::write(this.file(name), content.to_string()).expect("a writable folder");
        }
        this.others.push(this.spawn(&this.host, "etcd", "--data-dir etcd"));
        this.start_api_server();
        this.others.push(this.spawn(
            &this.host,
            "kube-controller-manager",
            "--kubeconfig kubeconfig --leader-elect=false --secure-port 0 --flex-volume-plugin-dir flex \
            --kube-api-qps 200 --root-ca-file ca.crt --controllers endpointslice-controller,\
            serviceaccount-controller,daemonset-controller,root-ca-certificate-publisher-controller",
        ));
        for namespace in ["default", "kube-system"] {
            let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/default");
            wait_for("the controllers", || {
                this.call("GET", &path, &Value::Null)["kind"] == "ServiceAccount"
            });
        }
        this
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// One of Kubernetes' programs, run in the control plane's folder.
    pub fn command(&self, host: &Namespace, program: &str, arguments: &str) -> Command {
        let mut command = host.command(tool(program));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.file(""))
            .env("HOME", self.file(""));
        command
    }

    pub fn spawn(&self, host: &Namespace, program: &str, arguments: &str) -> Process {
        let log = fs::File::create(self.file(&format!("{program}-{}.log", host.pid())));
        Process::spawn(
            self.command(host, program, arguments).stderr(log.expect("a writable folder")),
        )
    }

    pub fn start_api_server(&self) {
        let arguments = "--etcd-servers http://127.0.0.1:2379 --advertise-address 192.168.50.10 \
            --tls-cert-file api.crt --tls-private-key-file api.key --token-auth-file tokens.csv \
            --authorization-mode RBAC --service-account-issuer https://kubernetes.default.svc \
            --service-account-key-file accounts.key --service-account-signing-key-file accounts.key \
            --service-cluster-ip-range 10.96.0.0/12,fd96::/112 --allow-privileged \
            --kubelet-preferred-address-types InternalIP \
            --audit-policy-file audit.json --audit-log-path audit.log";
        *self.api_server.lock().expect("no test has failed") =
            Some(self.spawn(&self.host, "kube-apiserver", arguments));
        wait_for("the API server", || self.curl("GET", "/readyz", &Value::Null) == b"ok");
    }

    pub fn stop_api_server(&self) {
        *self.api_server.lock().expect("no test has failed") = None;
    }

    fn curl(&self, method: &str, path: &str, body: &Value) -> Vec<u8> {
        let kind =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let mut curl = self.host.command("curl");
        curl.args(["-s", "-m", "30", "-X", method, "--oauth2-bearer", ADMIN_TOKEN, "--cacert"])
            .arg(self.file("ca.crt"));
        if !body.is_null() {
            curl.args(["-H", &format!("Content-Type: {kind}"), "--data-raw", &body.to_string()]);
        }
        curl.arg(format!("{URL}{path}")).output().expect("curl runs").stdout
    }

    /// Gives the answer, whether or not it is a failure.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Value {
        serde_json::from_slice(&self.curl(method, path, body)).unwrap_or_default()
    }

    #[track_caller]
    pub fn must(&self, method: &str, path: &str, body: &Value) -> Value {
        let answer = self.call(method, path, body);
        assert!(answer.is_object() && answer["status"] != "Failure", "{method} {path}: {answer}");
        answer
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        succeed(&mut self.command(
            &self.host,
            "kubectl",
            &format!("--kubeconfig kubeconfig {arguments}"),
        ))
    }

    /// What ServiceAccounts have asked for.
    pub fn audit(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.file("audit.log")).unwrap_or_default();
        log.lines().flat_map(serde_json::from_str).collect()
    }

    /// A file of the repository.
    pub fn source(path: &str) -> String {
        Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path).display().to_string()
    }
}

/// Gives what it printed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let [printed, errors] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} failed: {printed}{errors}");
    printed.into()
}
