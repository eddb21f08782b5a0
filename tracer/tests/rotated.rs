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
