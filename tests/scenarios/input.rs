//! Bad input, and cluster files as users really save them.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use lab::{Lab, Run};

#[track_caller]
pub fn assert_refused(command: &mut Command, phrases: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(
        (output.status.code(), message.lines().count(), output.stdout.len()),
        (Some(2), 1, 0),
        "{message}"
    );
    assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
}

#[test]
fn bad_input_gets_one_message_with_the_remedy() {
    let lab = Lab::new();
    fs::write(
        lab.file("table.txt"),
        "NAME         TYPE        CLUSTER-IP\nkubernetes   ClusterIP   10.96.0.1\n",
    )
    .unwrap();
    fs::write(lab.file("cut.json"), &fs::read(lab.file("cluster.json")).unwrap()[..900]).unwrap();
    fs::write(lab.file("deep.json"), "{\"a\":".repeat(100_000)).unwrap();
    fs::write(lab.file("empty"), "").unwrap();
    fs::File::create(lab.file("huge")).unwrap().set_len(2 << 30).unwrap();
    let unrelated = format!("trace --from netns:{}", lab.caller.path().display());
    for (arguments, phrases) in [
        (
            "trace --from shop/clinet",
            &["no pod is named shop/clinet", "did you mean shop/client?"][..],
        ),
        ("trace --to default/kubernets", &["did you mean default/kubernetes?"]),
        ("trace --to shop/web:tpc", &["did you mean tcp?"]),
        ("trace --xdp eht0", &["no interface is named eht0", "did you mean eth0?"]),
        ("trace --no-cluster --to shop/web", &["--cluster"]),
        ("trace --cluster nowhere.json", &["nowhere.json", "No such file", "kubectl get"]),
        ("trace --cluster table.txt", &["table.txt", "-o json"]),
        ("trace --cluster cut.json", &["not valid JSON", "line 1"]),
        ("trace --cluster deep.json", &["recursion limit"]),
        ("trace --cluster empty", &["it is empty"]),
        ("trace --cluster huge", &["larger than 1024 MiB"]),
        ("trace --btf nowhere", &["no usable BTF", "CONFIG_DEBUG_INFO_BTF"]),
        ("trace --btf cut.json", &["no usable BTF"]),
        (&unrelated, &["no veth to this node"]),
        ("check --from shop/caller", &["the pod's own node"]),
        ("check --from external", &["outside the node"]),
        ("check --to 192.168.50.77", &["name one address and its port"]),
        ("trace -w cluster.json", &["--force"]),
    ] {
        assert_refused(&mut lab.viptrace(&lab.n1, arguments), phrases);
    }
}

#[test]
fn missing_privileges_are_named() {
    let lab = Lab::new();
    let mut command = lab.n1.command("setpriv");
    command
        .args(["--bounding-set=-all", "--inh-caps=-all"])
        .arg(lab::binary("viptrace"))
        .args(["trace", "--cgroup"])
        .arg(lab.cgroup());
    assert_refused(&mut command, &["CAP_NET_ADMIN", "privileged pod"]);
}

#[test]
fn a_cluster_file_from_powershell_on_stdin_gives_the_same_verdict() {
    let lab = Lab::new();
    let documents = lab
        .objects()
        .iter()
        .map(|object| format!("---\r\n{object:#}\r\n").replace("\n ", "\r\n "))
        .collect::<String>();
    let utf16: Vec<u8> =
        format!("\u{feff}{documents}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let mut child = lab
        .viptrace(&lab.n1, "check --cluster - -o json")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(&utf16).unwrap();
    let (saved, clean) =
        (Run::parse(&child.wait_with_output().unwrap().stdout), lab.run(&lab.n1, "check"));
    assert_eq!((saved.status(), &saved.verdict["flows"]), ("healthy", &clean.verdict["flows"]));
}

#[test]
fn saved_state_is_used_when_there_is_no_other_and_its_age_is_told() {
    let lab = Lab::new();
    lab.run(&lab.n1, "check --state-dir state/new");
    lab.edit(lab::API, |api| api.missing_on = vec!["n1"]);
    let run = lab.run(&lab.n1, "check --no-cluster --state-dir state/new");
    run.expect("vip_not_translated", &["default/kubernetes"]);
    assert!(run.verdict["not_seen"].to_string().contains(" old"), "{run}");
}

#[test]
fn names_from_the_cluster_stay_text() {
    let lab = Lab::new();
    lab.edit(lab::WEB, |service| {
        (service.name, service.endpoints) = ("shop/\x1b[2Jweb\n".into(), Vec::new())
    });
    let output = lab.viptrace(&lab.n1, "check").env("CLICOLOR_FORCE", "1").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.contains("shop/\\u{1b}[2Jweb\\n")
            && !text.contains("\x1b[2J")
            && text.contains("\x1b[32m"),
        "{text}"
    );
}

#[test]
fn what_is_no_cluster_file_or_no_recording_is_named() {
    let lab = Lab::new();
    let _api = lab::ApiStub::start(&lab, &[]);
    let recording = lab.run(&lab.n1, "check --ignore No_Reply:svc/web -n shop").recording;
    fs::rename(recording, lab.file("n1.vtr")).unwrap();
    let folder = lab.file("").display().to_string();
    lab.outside.sh(&format!(
        "cd {folder}; gzip -k cluster.json n1.vtr; script -qec 'cat n1.vtr' /dev/null >typed.vtr"
    ));
    for (file, phrase) in
        [("kubeconfig", "it is a kubeconfig"), ("cluster.json.gz", "`gunzip -k cluster.json.gz`")]
    {
        assert_refused(&mut lab.viptrace(&lab.n1, &format!("check --cluster {file}")), &[phrase]);
    }
    for (file, phrase) in
        [("n1.vtr.gz", "`gunzip -k n1.vtr.gz`"), ("typed.vtr", "went through a terminal")]
    {
        let mut report = Command::new(lab::binary("viptrace"));
        assert_refused(report.args(["report", file]).current_dir(&folder), &[phrase]);
    }
}

#[test]
fn a_folder_of_cluster_files_reads_as_one() {
    let lab = Lab::new();
    fs::create_dir_all(lab.file("saved/shop")).unwrap();
    for (at, object) in lab.objects().iter().enumerate() {
        let name = [format!("saved/{at}.JSON"), format!("saved/shop/{at}.txt")];
        fs::write(lab.file(&name[at % 2]), format!("\u{feff}[{object}]")).unwrap();
    }
    fs::write(lab.file("saved/notes.md"), "Taken on Monday").unwrap();
    let [saved, clean] =
        ["check --cluster saved --state-dir state", "check"].map(|it| lab.run(&lab.n1, it));
    assert_eq!((saved.status(), &saved.verdict["flows"]), ("healthy", &clean.verdict["flows"]));
    assert_eq!(lab.run(&lab.n1, "check --no-cluster --state-dir state").status(), "healthy");
    fs::remove_file(lab.file("saved/notes.md")).unwrap();
    fs::write(lab.file("saved/pods.json"), "{").unwrap();
    assert_refused(
        &mut lab.viptrace(&lab.n1, "check --cluster saved"),
        &["saved/pods.json", "not valid JSON"],
    );
}

#[test]
fn a_cluster_file_that_does_not_fit_in_memory_is_refused() {
    let lab = Lab::new();
    let wide = format!(r#"{{"kind": "List", "items": [], "more": [{}0]}}"#, "0,".repeat(4 << 20));
    fs::write(lab.file("wide.json"), wide).unwrap();
    fs::File::create(lab.file("long.json")).unwrap().set_len(300 << 20).unwrap();
    for (file, limit) in [("wide.json", "--data=100000000"), ("long.json", "--as=300000000")] {
        let check = lab.viptrace(&lab.n1, &format!("check --cluster {file}"));
        let mut limited = lab.n1.command("prlimit");
        limited
            .arg(limit)
            .arg(check.get_program())
            .args(check.get_args())
            .current_dir(lab.file(""));
        assert_refused(limited.env("HOME", lab.file("")), &[file, "too large", "memory limit"]);
    }
}

#[test]
fn names_stay_text_in_metrics_html_and_json() {
    let lab = Lab::new();
    let name = "shop/\x1b[2J\u{9b}web\u{202e}";
    lab.edit(lab::WEB, |service| (service.name, service.endpoints) = (name.into(), Vec::new()));
    let monitor = lab.monitor(&lab.n1, "--no-audit");
    let run = lab.trace(&lab.n1).finds(
        lab.call(&lab.client, &lab::WEB.both(), "--count 3"),
        "no_endpoints",
        &[],
    );
    monitor.wait_for_cause("no_endpoints");
    lab::wait_for("the gauge", || monitor.get("/metrics").1.contains("[2J"));
    assert_eq!(run.findings()[0]["service"], name);
    for output in
        [monitor.get("/metrics").1, monitor.log(), run.report("-o html"), run.report("-o json")]
    {
        assert!(
            output.contains("[2J") && !output.contains(['\x1b', '\u{9b}', '\u{202e}']),
            "{output}"
        );
    }
}
