//! Replays the recordings in `fixtures`, which real kernels made. It needs no root.
//!
//! Beside each recording, or folder of recordings, is a snapshot of what `report` says of it.
//! `UPDATE_EXPECT=1 cargo test` rewrites the snapshots.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use itertools::Itertools;
use serde_json::Value;
use strum::VariantNames;
use tracer_core::model::cause::Cause;

const SNAPSHOT: &str = "snap";

struct Replay {
    path: PathBuf,
    exit: Option<i32>,
    text: String,
    lines: Vec<Value>,
}

impl Replay {
    fn of(path: PathBuf) -> Self {
        let report = |format| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_viptrace"));
            command.args(["report", "-o", format]).arg(path.file_name().unwrap());
            command.current_dir(path.parent().unwrap()).env_clear().output().unwrap()
        };
        let (text, json) = (report("text"), report("json"));
        assert_eq!(String::from_utf8_lossy(&text.stderr), "", "{}", path.display());
        let lines = serde_json::Deserializer::from_slice(&json.stdout).into_iter();
        Self {
            exit: text.status.code(),
            text: String::from_utf8(text.stdout).unwrap(),
            lines: lines.map(Result::unwrap).collect(),
            path,
        }
    }

    fn name(&self) -> &str {
        self.path.file_stem().unwrap().to_str().unwrap()
    }

    fn objects(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.lines.iter().filter(move |line| line["type"] == kind)
    }

    fn findings(&self) -> impl Iterator<Item = &Value> {
        self.objects("verdict").flat_map(|verdict| verdict["findings"].as_array().unwrap())
    }

    fn check_snapshot(&self) {
        let last_of_each = self.objects("flow").into_grouping_map_by(|flow| flow["id"].as_u64());
        let flows = last_of_each.reduce(|_, _, later| later).into_values();
        let counts = flows
            .map(|flow| format!("{} {} {}", flow["node"], flow["outcome"], flow["cause"]))
            .counts();
        let counts = counts.iter().sorted().map(|(what, count)| format!("{count} {what}\n"));
        let snapshot = format!(
            "# Exit status\n{:?}\n\n# Text\n{}\n# Flows\n{}\n# Findings\n{:#}\n",
            self.exit,
            self.text,
            counts.collect::<String>(),
            Value::from_iter(self.findings().cloned()),
        );
        expect_test::expect_file![self.path.with_extension(SNAPSHOT)].assert_eq(&snapshot);
    }
}

/// Replays all that one folder of fixtures holds, and checks each against its snapshot.
fn replay_all(folder: &str) -> Vec<Replay> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(folder);
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let recordings = paths.filter(|path| path.extension().is_none_or(|end| end != SNAPSHOT));
    let replays = recordings.sorted().map(Replay::of).collect_vec();
    assert!(!replays.is_empty());
    replays.iter().for_each(Replay::check_snapshot);
    replays
}

/// A recording's name is its cause's code, and perhaps a dash and the kind of fault.
#[test]
fn every_cause_has_a_recording_that_still_gives_it() {
    let mut missing = BTreeSet::from_iter(Cause::VARIANTS.iter().copied());
    for replay in replay_all("causes") {
        let code = replay.name().split('-').next().unwrap();
        assert!(replay.findings().any(|finding| finding["cause"] == code), "{}", replay.name());
        missing.remove(code);
    }
    assert!(missing.is_empty(), "no recording in tests/fixtures/causes gives {missing:?}");
}

#[test]
fn healthy_oddities_have_no_finding() {
    for replay in replay_all("healthy") {
        assert_eq!((replay.findings().next(), replay.exit), (None, Some(0)), "{}", replay.name());
    }
}

/// Each name is a cause's code or `healthy`, then dashes, the fault and the mode that Cilium ran in.
#[test]
fn real_ciliums_faults_are_named_and_its_healthy_runs_are_quiet() {
    for replay in replay_all("cilium") {
        let causes = replay.findings().map(|finding| &finding["cause"]).dedup().collect_vec();
        match replay.name().split('-').next().unwrap() {
            "healthy" => assert_eq!((causes.len(), replay.exit), (0, Some(0)), "{}", replay.name()),
            code => assert_eq!(causes, [code], "{}", replay.name()),
        }
    }
}

#[test]
fn flight_recordings_joined_nodes_and_blind_runs_say_what_they_did() {
    replay_all("runs");
}

#[test]
fn every_suggested_command_is_whole_shell_and_those_that_change_something_say_so() {
    const CHANGES: [&str; 8] = [
        "sysctl -w",
        " delete ",
        "link set",
        "conntrack -D",
        "ss -K",
        "ethtool -K",
        " -P ",
        "crictl stop",
    ];
    for replay in replay_all("causes").into_iter().chain(replay_all("cilium")) {
        let lines = replay.findings().flat_map(|finding| finding["next"].as_array().unwrap());
        let lines = lines.map(|line| line.as_str().unwrap()).collect_vec();
        for line in &lines {
            assert_eq!(
                CHANGES.iter().any(|it| line.contains(it)),
                line.contains("CHANGES"),
                "{line}"
            );
        }
        let parsed = Command::new("sh").args(["-nc", &lines.join("\n")]).status().unwrap();
        assert!(parsed.success(), "{}: {lines:#?}", replay.name());
        assert!(lines.len() >= replay.findings().count(), "{}: {lines:#?}", replay.name());
    }
}

#[test]
fn explain_gives_each_causes_own_section_in_any_letter_case() {
    let explain = |code: &str| {
        Command::new(env!("CARGO_BIN_EXE_viptrace")).args(["explain", code]).output().unwrap()
    };
    for code in Cause::VARIANTS {
        let text = String::from_utf8(explain(&code.to_uppercase()).stdout).unwrap();
        let parts = ["**What you see.**", "**To confirm it.**", "**To mend it.**"];
        assert!(
            text.starts_with(code) && parts.iter().all(|it| text.matches(it).count() == 1),
            "{text}"
        );
    }
    let misspelt = explain("no_rout");
    assert!(String::from_utf8_lossy(&misspelt.stderr).contains("did you mean no_route?"));
    assert_eq!(misspelt.status.code(), Some(2));
}
