//! A rotated recording of which a file is missing. It needs no root.
//!
//! In the fixture a flow goes unanswered, then the default route is deleted, and then a firewall
//! drops a flow.

use std::process::Command;

use serde_json::Value;

const FILES: usize = 28;
/// The files in which the unanswered flow waits. Without one of them, its silence may be unproven.
const SILENCE: std::ops::RangeInclusive<usize> = 1..=6;

fn verdict_without(missing: usize) -> Value {
    let name = |at| if at == 0 { "n1.vtr".into() } else { format!("n1.vtr.{at}") };
    let output = Command::new(env!("CARGO_BIN_EXE_viptrace"))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/runs/rotated"))
        .args(["report", "-o", "json"])
        .args((0..FILES).filter(|at| *at != missing).map(name))
        .output()
        .unwrap();
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().last().unwrap().unwrap()
}

#[test]
fn a_missing_file_is_said_and_hides_no_fault_outside_it() {
    for missing in 1..FILES - 1 {
        let verdict = verdict_without(missing);
        let findings = verdict["findings"].as_array().unwrap().iter();
        let certain = findings.filter(|finding| finding["certain"] == true);
        let mut causes = Vec::from_iter(certain.map(|finding| finding["cause"].as_str().unwrap()));
        if SILENCE.contains(&missing) && causes.len() == 2 {
            causes.push("no_reply");
        }
        assert_eq!(causes, ["uplink_down", "firewall_drop", "no_reply"], "without file {missing}");
        let said = format!("before n1.vtr.{}, which is missing", missing + 1);
        assert!(verdict["not_seen"].to_string().contains(&said), "{verdict}");
        assert_eq!(verdict["changes"].as_array().unwrap().len(), 1, "{}", verdict["changes"]);
    }
}

#[test]
fn last_counts_back_from_the_recordings_end() {
    let report = |arguments: &[&str]| {
        let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/runs/rotated");
        let mut command = Command::new(env!("CARGO_BIN_EXE_viptrace"));
        let output =
            command.args(["report", "-o", "json", folder]).args(arguments).output().unwrap();
        Vec::from_iter(
            serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten(),
        )
    };
    let all = report(&[]);
    let dropped = all.iter().find(|line| line["cause"] == "firewall_drop").unwrap();
    let before_end =
        all.last().unwrap()["duration_ns"].as_u64().unwrap() - dropped["at_ns"].as_u64().unwrap();
    let causes = |ns: u64| {
        let lines = report(&["--last", &format!("{ns}ns")]);
        ["no_reply", "firewall_drop"].map(|cause| lines.iter().any(|line| line["cause"] == cause))
    };
    assert_eq!(causes(before_end), [false, true]);
    assert_eq!(causes(before_end - 1_000_000), [false, false]);
    assert_eq!(report(&["--last", "100years"]), all);
}
