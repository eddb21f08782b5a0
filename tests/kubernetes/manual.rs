//! The manual's commands, and the `kubectl` lines that findings suggest, on a real cluster.

use std::{collections::BTreeSet, fs, path::PathBuf, process::Output};

use lab::{
    Run, Vip, binary,
    kubernetes::{ControlPlane, Kubernetes, Pod, pod_object, tool},
};
use serde_json::{Value, json};

use crate::laptop::Laptop;

/// The beginnings of the lines that build or install, or that need a kubelet or the reader's own tools.
/// `cargo xtask test-dist` covers those that can be tested.
const NOT_RUN: &str = "cargo |cd target/dist|sudo tar|sudo dpkg|sudoedit|sudo systemctl|sudo ctr|skopeo|\
    export |kubectl exec|kubectl debug|for |done|upgrade ";

/// Each line of each `sh` block.
fn commands() -> Vec<String> {
    let pages = fs::read_dir(ControlPlane::source("docs")).unwrap().map(|it| it.unwrap().path());
    let pages = pages.filter(|page| page.extension().is_some_and(|it| it == "md"));
    let mut lines = Vec::new();
    for page in
        BTreeSet::from_iter(pages).into_iter().chain([ControlPlane::source("README.md").into()])
    {
        let text = fs::read_to_string(page).unwrap().replace("\\\n", "");
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        lines.extend(
            blocks
                .flat_map(str::lines)
                .map(|line| line.split("  #").next().unwrap().trim().to_string()),
        );
    }
    lines.retain(|line| !NOT_RUN.split('|').any(|start| line.starts_with(start)));
    let mut seen = BTreeSet::new();
    lines.retain(|line| seen.insert(line.clone()));
    lines
}

/// A reader with the manual's example objects and files.
struct Reader<'a> {
    laptop: Laptop<'a>,
    home: PathBuf,
    _pods: Vec<Pod>,
}

impl<'a> Reader<'a> {
    fn new(cluster: &'a Kubernetes) -> Self {
        let (control, [n1, n2]) = (&cluster.control, &cluster.nodes[..]) else { unreachable!() };
        control.kubectl("create namespace shop");
        control.kubectl("label nodes --all pool=batch");
        lab::wait_for("its account", || {
            control.kubectl("get serviceaccounts -n shop").contains("default")
        });
        let pods = [(n1, "web-0", "web"), (n2, "db-0", "db"), (n2, "lone", "none")].map(|(node, name, app)| {
            let mut pod = pod_object(name, app, &node.name);
            let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-7d4b9"), "uid": "1"});
            pod["metadata"]["ownerReferences"] = json!([owner]);
            control.must("POST", "/api/v1/namespaces/shop/pods", &pod);
            cluster.start_pod(node, &format!("shop/{name}"), || {})
        });
        cluster.service(Vip("shop/web", 90, 80), "web");
        cluster.service(Vip("shop/db", 91, 5432), "db");
        let home = control.file("home");
        fs::create_dir_all(home.join("state/recordings")).unwrap();
        std::os::unix::fs::symlink(ControlPlane::source("deploy"), home.join("deploy")).unwrap();
        let recording = cluster.viptrace(n1, "check --wait 1m").wait().recording;
        for name in ["n1.vtr", "n2.vtr", "before.vtr", "after.vtr", "state/recordings/flight.vtr"] {
            fs::copy(&recording, home.join(name)).unwrap();
        }
        let state = control.kubectl("get nodes,pods,services,endpointslices -A -o json");
        fs::write(home.join("cluster.json"), state).unwrap();
        Self { laptop: Laptop::new(cluster), home, _pods: pods.into() }
    }

    /// Runs a line in a shell on n1. `viptrace` gets the lab's cgroup wherever it attaches.
    fn shell(&self, line: &str) -> Output {
        let cluster = self.laptop.cluster;
        let function = r#"viptrace() { case $1 in trace|check|monitor|doctor)
            set -- "$@" --node n1 --cgroup "$CGROUP" --cni-conf-dir cni ;; esac; "$VIPTRACE" "$@"; }"#;
        let mut command = cluster.nodes[0].command("bash");
        command
            .args(["-o", "pipefail", "-c", &format!("{function}\nnode=n1\n{line}")])
            .current_dir(&self.home);
        command
            .env("PATH", format!("{}:/usr/sbin:/usr/bin", tool("").display()))
            .env("HOME", &self.home);
        command
            .env("KUBECONFIG", cluster.control.file("kubeconfig"))
            .env("CGROUP", cluster.cgroup());
        command.env("VIPTRACE", binary("viptrace")).output().unwrap()
    }

    #[track_caller]
    fn stdout(&self, line: &str) -> String {
        let output = self.shell(line);
        assert!(matches!(output.status.code(), Some(0 | 1)), "{line}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Puts the lab's paths in a line, and makes its run short.
    fn adapt(&self, line: &str) -> String {
        let line = line.trim_start_matches("sudo ").replace("target/release/", "");
        let line =
            line.replace("~/.kube/config", "$KUBECONFIG").replace("/var/lib/viptrace", "state");
        let line = line
            .replace("before/", &format!("{}/before/", self.home.display()))
            .replace("|| break", "");
        let mut words = Vec::from_iter(line.split_whitespace().map(String::from));
        if let Some(at) = words.iter().position(|word| word == "--duration") {
            words.drain(at..at + 2);
        }
        if let Some(at) = words.iter().position(|word| word == "trace" || word == "monitor") {
            words.insert(at + 1, "--duration=100ms".into());
        }
        if let Some(at) = words.iter().position(|word| word == "-w") {
            words.insert(at, "--force".into());
        }
        words.join(" ")
    }

    /// Runs a line of the manual, and returns what went wrong.
    fn trouble_with(&self, written: &str) -> Option<String> {
        let line = self.adapt(written);
        let (exit, errors) = if let Some(arguments) = line.strip_prefix("kubectl viptrace ") {
            let mut arguments =
                self.stdout(&format!("echo {}", arguments.split('>').next().unwrap()));
            if arguments.starts_with("report") {
                arguments +=
                    &format!("--flight-dir {}", self.home.join("state/recordings").display());
            }
            let ended = self.laptop.run(&arguments, |_| {});
            (ended.exit, ended.stderr)
        } else {
            // Each installation is to be the first.
            let line = match line.split_whitespace().next() {
                Some("helm") if line.contains(" upgrade ") => {
                    line.replace("upgrade", "template").replace("--reuse-values", "")
                }
                Some("helm") => line + " --dry-run=client",
                // No kubelet is there to finish a deletion.
                _ if line.starts_with("kubectl delete") => line + " --wait=false",
                _ => line.replace("kubectl apply", "kubectl apply --dry-run=client"),
            };
            let output = self.shell(&line);
            (output.status.code(), String::from_utf8_lossy(&output.stderr).into())
        };
        let may_lack_evidence = written.contains("viptrace ") && !written.starts_with("helm");
        let ran = exit == Some(0) || (may_lack_evidence && exit == Some(3));
        (!ran).then(|| format!("{written}: {exit:?}\n{errors}"))
    }
}

#[test]
fn the_manuals_commands_run() {
    let (cluster, _workload) = Kubernetes::start("iptables", 2);
    let (reader, lines) = (Reader::new(&cluster), commands());
    assert!(lines.len() > 30, "{lines:#?}");
    let troubles = Vec::from_iter(lines.iter().filter_map(|line| reader.trouble_with(line)));
    assert!(troubles.is_empty(), "{}", troubles.join("\n"));
}

#[test]
fn kubectls_own_output_is_read_and_the_suggested_kubectl_lines_work() {
    let (cluster, _workload) = Kubernetes::start("iptables", 2);
    let reader = Reader::new(&cluster);
    let check = |arguments: &str| {
        Run::parse(reader.stdout(&format!("viptrace check -o json {arguments}")).as_bytes())
    };
    for save in [
        "for kind in pods services; do kubectl get $kind -A -o yaml; done >saved",
        "kubectl cluster-info dump -A --request-timeout 2s >saved",
        "kubectl cluster-info dump -A --request-timeout 2s -o yaml >saved",
        "rm saved; kubectl cluster-info dump -A --request-timeout 2s --output-directory saved",
    ] {
        reader.stdout(save);
        assert_eq!(
            check("--cluster saved --from shop/web-0 --to db.shop").status(),
            "healthy",
            "{save}"
        );
    }
    // That pod is on another node, and is no Service's endpoint.
    assert_eq!(check("-n shop --from deploy/web --to pod/lone:8080").status(), "healthy");
    let ended = reader.laptop.run("check deploy/web -n shop --to pod/lone:8080 -o json", |_| {});
    assert_eq!(ended.of("n1").verdict["probed_from"], json!(["shop/web-0"]), "{}", ended.stderr);
    reader.laptop.refused("check deploy/wbe -n shop", &["did you mean deploy/web?"]);

    let steps = |run: Run, cause: &str| -> Vec<String> {
        serde_json::from_value(run.finding(cause)["next"].clone()).unwrap()
    };
    cluster.service(Vip("shop/empty", 92, 80), "nothing");
    let shown = reader.stdout(&steps(check("--to shop/empty"), "no_endpoints")[0]);
    assert!(shown.contains("empty-") && shown.contains("<unset>"), "{shown}");

    cluster.remove_service_rules(&cluster.nodes[0]);
    let remedy = || steps(check("--to shop/db --rule-lag 0s"), "vip_not_translated").pop().unwrap();
    for line in [None, Some(remedy())] {
        for node in ["n1", "n2"] {
            let mut proxy = pod_object(&format!("kube-proxy-x{node}"), "proxy", node);
            proxy["metadata"]["labels"] = json!({"k8s-app": "kube-proxy"});
            proxy["spec"]["terminationGracePeriodSeconds"] = 0.into();
            let _: Value =
                cluster.control.call("POST", "/api/v1/namespaces/kube-system/pods", &proxy);
        }
        let line = line.unwrap_or_else(remedy);
        assert!(
            line.contains("CHANGES") && reader.stdout(&line).contains("kube-proxy-xn1"),
            "{line}"
        );
        let left = cluster.control.kubectl("get pods -n kube-system -o name");
        assert!(left.contains("kube-proxy-xn2") && !left.contains("kube-proxy-xn1"), "{left}");
    }
}
