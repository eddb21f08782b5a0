//! What a user sees while a run goes on, on a terminal and through a pipe.

use std::{
    fs::File,
    io::Read,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use lab::{API, Lab, Process, WEB, holds_soon};
use nix::{
    pty::{Winsize, openpty},
    sys::signal::Signal,
};

/// A process, and all that it has written so far.
struct Watched {
    process: Process,
    seen: Arc<Mutex<Vec<u8>>>,
}

impl Watched {
    fn on_terminal(mut command: Command) -> Self {
        let size = Winsize { ws_row: 40, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
        let terminal = openpty(&size, None).unwrap();
        command.env("TERM", "xterm").stdout(terminal.slave.try_clone().unwrap());
        Self::reading(Process::spawn(command.stderr(terminal.slave)), File::from(terminal.master))
    }

    fn through_pipe(mut command: Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        command.stdout(writer.try_clone().unwrap());
        Self::reading(Process::spawn(command.stderr(writer)), reader)
    }

    fn reading(process: Process, mut output: impl Read + Send + 'static) -> Self {
        let seen = Arc::<Mutex<Vec<u8>>>::default();
        let (shared, mut buffer) = (seen.clone(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(len @ 1..) = output.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..len]);
            }
        });
        Self { process, seen }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.seen.lock().unwrap()).into()
    }

    #[track_caller]
    fn wait_for(&self, phrase: &str) {
        assert!(holds_soon(|| self.text().contains(phrase)), "no {phrase} in\n{}", self.text());
    }
}

#[test]
fn a_fault_is_seen_to_come_and_go_and_its_repeats_are_folded() {
    let lab = Lab::new();
    let mut trace = Watched::through_pipe(lab.viptrace(&lab.n1, "trace --rule-lag 0s"));
    trace.wait_for("tracing on n1");
    let route = "shop/client -> shop/web 10.96.0.80:80/tcp";
    let _working = lab.call(&lab.client, &WEB.v4(), "--count 20").answered();
    trace.wait_for(&format!("delivered  {route}  via 10.244.2.3:8080  in "));
    lab.n1.sh("iptables -I FORWARD -p tcp --syn -j DROP");
    let failing = lab.call(&lab.client, &WEB.v4(), "--count 3");
    trace.wait_for(&format!("dropped    {route}  firewall_drop  (2 more)"));
    drop(failing);
    lab.n1.sh("iptables -D FORWARD 1");
    let _mended = lab.call(&lab.client, &WEB.v4(), "").answered();
    let flow_lines =
        |text: &str| Vec::from_iter(text.lines().filter(|it| it.contains(route)).map(String::from));
    lab::wait_for("the recovery", || {
        flow_lines(&trace.text()).last().unwrap().contains("delivered")
    });

    let text = trace.text();
    assert!(flow_lines(&text).len() < 8 && !text.contains("DEGRADED"), "{text}");
    for line in flow_lines(&text) {
        assert!(
            humantime::parse_rfc3339(&format!("2026-01-31T{}Z", &line[..12])).is_ok(),
            "{line}"
        );
    }
    trace.process.signal(Signal::SIGINT);
    assert_eq!(trace.process.wait_for_exit(), Some(1));
    trace.wait_for("n1: DEGRADED");
    let text = trace.text();
    assert!(!text.contains(['\x1b', '\r']), "{text}");
    let places =
        ["  inferred", "  next", "  seen", "veth2", "  evidence"].map(|it| text.find(it).unwrap());
    assert!(places.is_sorted(), "{text}");
}

#[test]
fn on_a_terminal_the_status_line_stays_below_the_flows() {
    let lab = Lab::new();
    let mut trace = Watched::on_terminal(lab.viptrace(&lab.n1, "trace -w live.vtr"));
    trace.wait_for("tracing on n1");
    let _calls = lab.call(&lab.client, &WEB.v4(), "").answered();
    trace.wait_for("1 flows, 0 failed");
    let text = trace.text();
    let (before, after) = text.split_once("via 10.244.2.3:8080").unwrap();
    let line = before.rsplit("\x1b[2K").next().unwrap();
    assert!(line.contains("\x1b[32mdelivered") && !line.contains("flows,"), "{text:?}");
    assert!(after.contains("1 flows, 0 failed"), "{text:?}");
    trace.process.signal(Signal::SIGINT);
    assert_eq!(trace.process.wait_for_exit(), Some(0));
    trace.wait_for("n1: HEALTHY");

    let report = || {
        let mut command = Command::new(lab::binary("viptrace"));
        command.arg("report").arg(lab.file("live.vtr"));
        command
    };
    for (report, shows_progress) in
        [(Watched::on_terminal(report()), true), (Watched::through_pipe(report()), false)]
    {
        report.wait_for("n1: HEALTHY");
        assert_eq!(report.text().contains("replaying"), shows_progress, "{:?}", report.text());
    }
}

#[test]
fn head_ends_a_trace_quietly() {
    let lab = Lab::new();
    let mut command = lab.viptrace(&lab.n1, "trace --probe --duration 10m");
    let mut trace = Process::spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()));
    let head = Command::new("head").arg("-1").stdin(trace.0.stdout.take().unwrap()).output();
    assert!(String::from_utf8(head.unwrap().stdout).unwrap().contains("delivered"));
    assert!(matches!(trace.wait_for_exit(), Some(0 | 3)));
    let errors = std::io::read_to_string(trace.0.stderr.take().unwrap()).unwrap();
    assert!(errors.lines().all(|line| line.starts_with("tracing on")), "{errors}");
}

#[test]
fn everything_in_json_has_its_time_and_an_old_pods_age_is_no_evidence() {
    let lab = Lab::new();
    let mut pod = lab.objects().into_iter().find(|it| it["metadata"]["name"] == "client").unwrap();
    pod["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z".into();
    lab.add_object(pod);
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let (began, trace) = (SystemTime::now() - Duration::from_secs(1), lab.trace(&lab.n1));
    lab.n1.ip("route add 203.0.113.0/24 dev eth0");
    let run = trace.finds(lab.call(&lab.client, &API.v4(), ""), "vip_not_translated", &[]);
    let [flow, finding, change, verdict] =
        [&run.flows[&1], &run.findings()[0], &run.verdict["changes"][0], &run.verdict]
            .map(|it| humantime::parse_rfc3339(it["time"].as_str().unwrap()).unwrap());
    assert!(
        [began, flow, finding, verdict].is_sorted() && (began..verdict).contains(&change),
        "{run}"
    );
    assert!(
        run.flows[&1]["pod_age_s"].is_u64() && !run.findings()[0].to_string().contains("days old"),
        "{run}"
    );
}
