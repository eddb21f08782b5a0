//! A run whose readers are slow, or one of whose sources fails.

use std::{
    io::{PipeReader, PipeWriter, Write},
    net::TcpStream,
    os::fd::AsFd,
};

use lab::{API, Lab, Process, Run, WEB, wait_for};
use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::signal::Signal,
};

const ADDRESS: &str = "127.0.0.1:9477";

/// A pipe that is full, and whose reader never reads.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    let size = fcntl(writer.as_fd(), FcntlArg::F_SETPIPE_SZ(4096)).unwrap();
    writer.write_all(&vec![b'\n'; size as usize]).unwrap();
    (reader, writer)
}

fn served_status(lab: &Lab) -> Option<String> {
    let mut stream = lab.n1.enter(|| TcpStream::connect(ADDRESS)).ok()?;
    stream.write_all(b"GET /v1/verdict HTTP/1.1\r\nHost: node\r\n\r\n").ok()?;
    let answer = std::io::read_to_string(stream).ok()?;
    let verdict: serde_json::Value = serde_json::from_str(answer.split_once("\r\n\r\n")?.1).ok()?;
    verdict["status"].as_str().map(Into::into)
}

#[test]
fn a_monitor_that_nobody_reads_goes_on_judging_and_stops_when_told() {
    let lab = Lab::new();
    let (_reader, writer) = full_pipe();
    let mut command = lab.viptrace(&lab.n1, "monitor -o json --window 4s");
    let mut monitor = Process::spawn(command.stdout(writer.try_clone().unwrap()).stderr(writer));
    wait_for("healthy", || served_status(&lab).as_deref() == Some("healthy"));
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    wait_for("broken", || served_status(&lab).as_deref() == Some("broken"));
    monitor.signal(Signal::SIGTERM);
    assert_eq!(monitor.wait_for_exit(), Some(2), "its verdict could not be written");
}

#[test]
fn a_source_that_fails_still_ends_the_run_with_a_verdict_and_a_whole_recording() {
    let lab = Lab::new();
    lab.edit(WEB, |web| web.missing_on = vec!["n1"]);
    let mut gate = lab.start(&lab.n1, "check --wait 10m --from shop/client --to shop/web:80");
    gate.wait_for_flows(1, "cause", "vip_not_translated");
    // The next round has no pod to probe from.
    lab.n1.ip("link del veth2");
    let run: Run = gate.wait();
    assert!(run.verdict["not_seen"].to_string().contains("which an error ended"), "{run}");
    assert!(run.exit == Some(2) && run.status() != "healthy", "{run}");
}
