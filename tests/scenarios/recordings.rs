//! Recordings, their exports, and joining two nodes'. That a replay equals its live run is checked
//! for every scenario, by the lab.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Output},
};

use lab::{API, Backend, DNS, LOCAL, Lab, Run, WEB, binary, machine::with_reasons_or, wait_for};
use serde_json::Value;

fn report(files: &[&Path], arguments: &str) -> Output {
    Command::new(binary("viptrace"))
        .arg("report")
        .args(files)
        .args(arguments.split_whitespace())
        .output()
        .unwrap()
}

/// The flows and verdict of one node, out of several.
fn joined(runs: &[&Run], node: &str) -> Run {
    let output =
        report(&runs.iter().map(|run| &*run.recording).collect::<Vec<_>>(), "-o json").stdout;
    let lines = String::from_utf8(output).unwrap();
    let own =
        lines.lines().filter(|line| serde_json::from_str::<Value>(line).unwrap()["node"] == node);
    Run::parse(own.collect::<Vec<_>>().join("\n").as_bytes())
}

fn block_vxlan(lab: &Lab, from: &str) {
    lab.fabric.sh(&format!("nft add table bridge f; nft 'add chain bridge f c {{ type filter hook forward priority 0; ip saddr {from} udp dport 8472 drop; }}'"));
}

/// n1 lacks the API Service's rule and drops what goes to web1.
fn broken_run(lab: &Lab, arguments: &str) -> Run {
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    lab.n1.sh("iptables -I FORWARD -d 10.244.1.3 -j DROP");
    let mut trace = lab.start(&lab.n1, arguments);
    let _working = [
        lab.call(&lab.client, &WEB.both(), "").answered(),
        lab.call(&lab.client, &WEB.v4(), "--udp --say secret").answered(),
        lab.call(&lab.client, &DNS.v4(), "--dns private.example").answered(),
    ];
    lab.n1.sh("ip route add 10.96.0.0/12 via 192.168.50.1");
    let _failing =
        [lab.call(&lab.client, &API.v4(), "--count 3"), lab.call(&lab.client, &LOCAL.v4(), "")];
    trace.wait_for_flows(3, "cause", "vip_not_translated");
    trace.wait_for_flows(1, "cause", "firewall_drop");
    trace.stop()
}

#[test]
fn a_colleague_without_root_filters_a_recording() {
    let lab = Lab::new();
    let run = broken_run(&lab, "trace");
    assert_eq!(fs::metadata(&run.recording).unwrap().permissions().mode() & 0o777, 0o600);
    let copy = lab.file("viptrace");
    // A file that this process writes can stay open in another test's child, and then cannot be run.
    lab.outside.sh(&format!("install {} {}", binary("viptrace").display(), copy.display()));
    fs::set_permissions(lab.file(""), fs::Permissions::from_mode(0o755)).unwrap();
    let mut nobody = lab.outside.command("setpriv");
    nobody
        .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
        .arg(copy)
        .args(["report", "-", "-o", "json"]);
    let output = nobody.stdin(fs::File::open(&run.recording).unwrap()).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(Run::parse(&output.stdout).lines, run.lines, "{errors}");

    let first_failure = run.flows[&5]["at_ns"].as_u64().unwrap() - 100_000;
    let (since, until) =
        (format!("--since {first_failure}ns"), format!("--until {first_failure}ns"));
    for (filter, flows, exit) in [
        ("--to shop/web", 3, 0),
        ("--proto udp", 2, 0),
        ("--from host", 0, 3),
        ("--to default/kubernetes", 3, 1),
        (&since, 4, 1),
        (&until, 4, 0),
        ("--until 2020-01-01T00:00:00Z", 0, 3),
        ("--ignore vip_not_translated --ignore firewall_drop", 8, 0),
        ("--to shop/wbe", 0, 2),
    ] {
        let output = report(&[&run.recording], &format!("-o json {filter}"));
        assert_eq!(
            (Run::parse(&output.stdout).flows.len(), output.status.code()),
            (flows, Some(exit)),
            "{filter}"
        );
    }
}

#[test]
fn tshark_reads_the_pcapng_and_payload_is_kept_only_on_request() {
    let lab = Lab::new();
    for (arguments, has_payload) in [("trace", false), ("trace --snaplen 100", true)] {
        let run = broken_run(&lab, arguments);
        lab.n1.sh("ip route del 10.96.0.0/12");
        let capture = report(&[&run.recording], "-o pcapng").stdout;
        assert_eq!(
            ["secret", "private"].map(|word| String::from_utf8_lossy(&capture).contains(word)),
            [has_payload; 2]
        );
        fs::write(lab.file("out.pcapng"), capture).unwrap();
        let tshark = |arguments: &str| {
            lab.outside
                .sh(&format!("tshark -n -r {} {arguments}", lab.file("out.pcapng").display()))
        };
        assert_eq!(tshark("-Y _ws.malformed"), "");
        let flow = run.flows.values().find(|flow| flow["cause"] == "vip_not_translated").unwrap();
        let fields = "-T fields -E separator=' ' -e frame.interface_name -e ip.src -e tcp.srcport -e ip.dst -e tcp.dstport -e frame.comment";
        let packets =
            tshark(&format!("-Y 'frame.comment contains \"flow={} \"' {fields}", flow["id"]));
        let hops = flow["hops"].as_array().unwrap();
        assert!(packets.lines().count() >= hops.len(), "{packets}");
        for (packet, hop) in packets.lines().zip(hops) {
            let [interface, hook, src, dst] = ["interface", "hook", "src", "dst"]
                .map(|field| hop[field].as_str().unwrap().replace(':', " "));
            let comment = format!(
                "flow={} pod=shop/client service=default/kubernetes hook={hook} cause=vip_not_translated",
                flow["id"]
            );
            assert_eq!(packet, format!("n1 {interface} {hook} {src} {dst} {comment}"));
        }
        let drop = with_reasons_or("NETFILTER_DROP", "function=nf_hook_slow");
        let dropped =
            tshark(&format!("-Y 'frame.comment contains \"{drop}\"' -T fields -e ip.dst"));
        assert!(dropped.starts_with("10.244.1.3"));
    }
}

#[test]
fn a_browser_renders_the_page_filters_it_and_keeps_names_as_text() {
    const NAME: &str = "shop/<script>document.title='run'</script><img src=x>";
    let lab = Lab::new();
    lab.list_pod(&Backend { pod: Some(NAME.into()), ..Backend::at(1, 9) });
    let pod = lab.n1.pod("shop/odd", 9);
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let trace = lab.trace(&lab.n1);
    let _working = lab.call(&pod, &WEB.both(), "").answered();
    let run = trace.finds(lab.call(&pod, &API.v4(), "--count 3"), "vip_not_translated", &[]);
    fs::write(lab.file("report.html"), report(&[&run.recording], "-o html").stdout).unwrap();
    let page = lab.outside.sh(&format!(
        "cd {}; HOME=$PWD timeout 100 chromium --headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking \
         --user-data-dir=browser --dump-dom \"file://$PWD/report.html#filter=misrouted+kubernetes\"",
        lab.file("").display()
    ));
    assert!(
        page.contains("<title>viptrace: n1 broken</title>")
            && page.contains("&lt;script&gt;")
            && !page.contains("<img"),
        "{page}"
    );
    assert_eq!(
        (page.matches("<tr hidden").count(), page.matches("<ol>").count()),
        (2, 2),
        "{page}"
    );
    assert!(
        page.contains("<span id=\"shown\">3</span>") && page.contains("class=\"wrong\""),
        "{page}"
    );
}

#[test]
fn two_recordings_join_into_one_path() {
    let lab = Lab::new();
    let traces = [&lab.n1, &lab.n2].map(|node| lab.trace(node));
    let _calls = ["", "--udp"].map(|how| lab.call(&lab.client, &WEB.both(), how).answered());
    let [near, far] = traces.map(|trace| trace.stays_quiet(4, "delivered"));
    let run = joined(&[&far, &near], "n1");
    assert_eq!(run.flows.len(), 4);
    for flow in run.flows.values() {
        let hops = flow["hops"].as_array().unwrap();
        assert_eq!(
            (&hops[0]["interface"], &hops[6]["interface"], &hops[6]["node"]),
            (&"veth2".into(), &"veth3".into(), &"n2".into())
        );
        assert!(hops.is_sorted_by_key(|hop| hop["ns"].as_u64()), "{flow}");
    }
}

#[test]
fn blocked_vxlan_is_lost_between_nodes_only_if_the_receiver_was_watching() {
    let lab = Lab::new();
    block_vxlan(&lab, "192.168.50.0/24");
    let too_early = lab.run(&lab.n2, "trace --duration 100ms");
    let [far, filtered] =
        ["trace", "trace --to default/kubernetes"].map(|arguments| lab.start(&lab.n2, arguments));
    let near = lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "no_reply", &[]);
    let (far, filtered) = (far.stop(), filtered.stop());
    joined(&[&near, &far], "n1")
        .expect("lost_between_nodes", &["from n1 to n2", "UDP port 8472", "wall clocks"]);
    for other in [too_early, filtered] {
        joined(&[&near, &other], "n1").expect("no_reply", &[]);
    }
}

#[test]
fn a_reply_that_never_comes_back_is_lost_between_nodes_too() {
    let lab = Lab::new();
    block_vxlan(&lab, "192.168.50.12");
    let far = lab.trace(&lab.n2);
    let near = lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), ""), "no_reply", &[]);
    joined(&[&near, &far.stop()], "n1").expect("lost_between_nodes", &["from n2 to n1"]);
}

#[test]
fn the_receiving_nodes_cause_replaces_no_reply() {
    let lab = Lab::new();
    lab.n2.sh_both("$iptables -P FORWARD DROP");
    let mut far = lab.trace(&lab.n2);
    let near =
        lab.trace(&lab.n1).finds(lab.call(&lab.client, &WEB.both(), "--count 3"), "no_reply", &[]);
    far.wait_for_flows(6, "cause", "firewall_drop");
    let far = far.stop();
    let run = joined(&[&near, &far], "n1");
    run.expect("firewall_drop", &["firewall of n2"]);
    assert_eq!(
        (run.findings().len(), run.status(), joined(&[&near, &far], "n2").status()),
        (1, "unknown", "broken")
    );
}

#[test]
fn rotated_files_read_together_and_alone() {
    let lab = Lab::new();
    fs::create_dir(lab.file("parts")).unwrap();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let live = lab
        .viptrace(&lab.n1, "trace --probe --duration 4s -o json -w parts/run --rotate 1B")
        .output()
        .unwrap();
    assert_eq!(
        Run::parse(&report(&[&lab.file("parts")], "-o json").stdout).lines,
        Run::parse(&live.stdout).lines
    );
    let parts = fs::read_dir(lab.file("parts"))
        .unwrap()
        .map(|part| Run::parse(&report(&[&part.unwrap().path()], "-o json").stdout));
    let parts: Vec<Run> = parts.collect();
    assert!(
        parts.len() > 3
            && parts.iter().all(|part| part.start["node"] == "n1"
                && !part.verdict["not_seen"].to_string().contains("cut"))
    );
    assert!(
        parts
            .iter()
            .filter(|part| part.flows.values().any(|flow| flow["service"] == API.0))
            .count()
            > 1
    );
}

#[test]
fn a_killed_runs_recording_opens_and_says_that_it_was_cut() {
    let lab = Lab::new();
    let mut trace = lab.trace(&lab.n1);
    let _calls = lab.call(&lab.client, &WEB.both(), "").answered();
    trace.wait_for_flows(2, "outcome", "delivered");
    // The promise is about time: at most the last second is lost.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let output = report(&[&trace.kill().recording], "-o json");
    let run = Run::parse(&output.stdout);
    assert!(
        run.flows.len() == 2 && run.verdict["not_seen"].to_string().contains("it was cut"),
        "{run}"
    );
    assert!(String::from_utf8_lossy(&output.stderr).contains("it was cut"));
}

#[test]
fn a_stream_holds_only_the_recording_and_force_overwrites() {
    let lab = Lab::new();
    let output = lab.viptrace(&lab.n1, "check -w -").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("n1: HEALTHY"));
    fs::write(lab.file("streamed"), output.stdout).unwrap();
    assert_eq!(report(&[&lab.file("streamed")], "").status.code(), Some(0));
    assert!(lab.viptrace(&lab.n1, "check -w streamed --force").output().unwrap().status.success());
    assert_eq!(fs::metadata(lab.file("streamed")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_full_disk_is_reported_and_tracing_goes_on() {
    let lab = Lab::new();
    fs::create_dir(lab.file("small")).unwrap();
    let script = format!(
        "mount -t tmpfs -o size=8k tmpfs small; {} trace --count 402 -o json -w small/run --node n1 --cluster cluster.json --cgroup {} >out 2>log; cp small/run kept",
        binary("viptrace").display(),
        lab.cgroup().display()
    );
    let mut trace = lab::Process::spawn(
        lab.n1.command("unshare").args(["--mount", "sh", "-c", &script]).current_dir(lab.file("")),
    );
    let holds = |file: &str, phrase: &str| {
        fs::read_to_string(lab.file(file)).is_ok_and(|text| text.contains(phrase))
    };
    wait_for("the start", || holds("out", "start"));
    lab.call(&lab.client, &WEB.both(), "--count 200").answered();
    wait_for("the error", || holds("log", "No space left on device"));
    lab.call(&lab.client, &API.both(), "").answered();
    trace.0.wait().unwrap();
    assert_eq!(Run::parse(&fs::read(lab.file("out")).unwrap()).verdict["flows"], 402);
    let kept = Run::parse(&report(&[&lab.file("kept")], "-o json").stdout);
    assert!(
        kept.start["node"] == "n1" && kept.verdict["not_seen"].to_string().contains("it was cut"),
        "{kept}"
    );
}

#[test]
fn with_one_per_packet_wireshark_finds_only_true_retransmissions() {
    let lab = Lab::new();
    lab.n1.sh("iptables -A FORWARD -d 10.244.1.3 -j DROP");
    let mut trace = lab.trace(&lab.n1);
    let _working = lab.call(&lab.client, &WEB.both(), "--count 2").answered();
    trace.wait_for_flows(4, "outcome", "delivered");
    let run = trace.finds(lab.call(&lab.client, &LOCAL.v4(), ""), "firewall_drop", &[]);
    let count = |arguments: &str, filter: &str| {
        fs::write(lab.file("out.pcapng"), report(&[&run.recording], arguments).stdout).unwrap();
        let read = format!("tshark -n -r {} -Y '{filter}'", lab.file("out.pcapng").display());
        lab.outside.sh(&read).lines().count()
    };
    let (once, resent) = ("-o pcapng --one-per-packet", "tcp.analysis.retransmission");
    let of_working = format!("{resent} and frame.comment contains \"shop/web\"");
    assert!(count("-o pcapng", &of_working) > 0 && count(once, &of_working) == 0);
    assert_eq!(
        count(once, "tcp.flags == 0x12 and tcp.srcport == 80 and tcp.analysis.acks_frame"),
        4
    );
    assert!(
        count(
            once,
            &format!("{resent} and ip.dst == 10.96.0.81 and frame.comment contains \"cause=\"")
        ) > 0
    );
}
