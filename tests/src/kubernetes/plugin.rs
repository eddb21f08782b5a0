//! `kubectl viptrace`, on an administrator's machine.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tempfile::TempDir;

use super::{Kubernetes, tool};
use crate::{Process, Run, holds_soon};

/// A run that is still going, in a folder of its own.
pub struct Plugin {
    process: Process,
    folder: TempDir,
}

pub struct Ended {
    pub exit: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// In the order of their nodes' names.
    pub recordings: Vec<PathBuf>,
    folder: TempDir,
}

impl Kubernetes {
    /// `path` are the folders in which it and its `kubectl` are found.
    pub fn plugin(&self, path: &[&Path], arguments: &str) -> Plugin {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let file = |name| fs::File::create(folder.path().join(name)).expect("a writable folder");
        let tools = tool("");
        let path = path.iter().copied().chain([&*tools, Path::new("/usr/bin")]);
        let mut command = self.control.command(&self.control.host, "kubectl", "viptrace");
        command
            .arg("--kubeconfig")
            .arg(self.control.file("kubeconfig"))
            .args(arguments.split_whitespace())
            .env("PATH", std::env::join_paths(path).expect("plain paths"))
            .current_dir(&folder)
            .stdout(file("stdout"))
            .stderr(file("stderr"))
            .process_group(0);
        Plugin { process: Process::spawn(&mut command), folder }
    }
}

impl Plugin {
    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).expect("its output")
    }

    #[track_caller]
    pub fn wait_for_output(&self, phrase: &str) {
        let said = || self.read("stdout") + &self.read("stderr");
        assert!(holds_soon(|| said().contains(phrase)), "no {phrase:?} in:\n{}", said());
    }

    /// To its whole process group, as a terminal does.
    pub fn signal(&self, signal: Signal) {
        killpg(Pid::from_raw(self.process.0.id() as i32), signal).expect("it runs");
    }

    pub fn has_ended(&mut self) -> bool {
        self.process.0.try_wait().expect("a status").is_some()
    }

    #[track_caller]
    pub fn wait(mut self) -> Ended {
        let ended = holds_soon(|| self.has_ended());
        assert!(ended, "it did not end:\n{}", self.read("stderr"));
        let files = self.folder.path().read_dir().expect("its folder").flatten();
        let mut recordings: Vec<PathBuf> = files.map(|entry| entry.path()).collect();
        recordings.retain(|path| path.extension().is_some_and(|ending| ending == "vtr"));
        recordings.sort();
        Ended {
            exit: self.process.0.wait().expect("a status").code(),
            stdout: self.read("stdout"),
            stderr: self.read("stderr"),
            recordings,
            folder: self.folder,
        }
    }
}

impl Ended {
    /// Where it ran.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// What it said of one node, with `-o json`.
    #[track_caller]
    pub fn of(&self, node: &str) -> Run {
        let is_own = |line: &&str| {
            serde_json::from_str::<serde_json::Value>(line).expect("JSON")["node"] == node
        };
        let run = Run::parse(
            self.stdout.lines().filter(is_own).collect::<Vec<_>>().join("\n").as_bytes(),
        );
        assert!(run.verdict.is_object(), "no verdict of {node}:\n{}", self.stderr);
        Run { exit: self.exit, ..run }
    }

    #[track_caller]
    pub fn could_not_run(&self, phrases: &[&str]) {
        let says_all = phrases.iter().all(|phrase| self.stderr.contains(phrase));
        assert!(self.exit == Some(2) && says_all, "{:?}: {}", self.exit, self.stderr);
        assert_eq!((&*self.stdout, self.recordings.len()), ("", 0));
    }
}
