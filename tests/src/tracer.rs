//! Runs the real viptrace binary in the lab, and checks what it says.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufRead, BufReader, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{
        atomic::{AtomicU32, Ordering},
        mpsc::{self, Receiver},
    },
    time::Instant,
};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{Calls, Lab, Node, Process};

/// One of the workspace's binaries, from the same build as the caller.
pub fn binary(name: &str) -> PathBuf {
    let this = std::env::current_exe().expect("a path to this program");
    let found =
        this.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.exists());
    found.unwrap_or_else(|| panic!("{name} is not built: run `cargo xtask test`"))
}

/// A run that is still going.
pub struct Tracer {
    process: Process,
    lines: Receiver<String>,
    recording: PathBuf,
    run: Run,
}

/// What a run said.
#[derive(Default)]
pub struct Run {
    pub lines: Vec<String>,
    pub start: Value,
    /// The last line of each.
    pub flows: BTreeMap<u64, Value>,
    pub verdict: Value,
    pub exit: Option<i32>,
    pub recording: PathBuf,
}

impl Lab {
    /// `viptrace` on a node. It gets the lab's cluster file unless `arguments` say `--service-cidr`,
    /// `--cluster` or `--no-cluster`.
    pub fn viptrace(&self, node: &Node, arguments: &str) -> Command {
        let mut command = node.command(binary("viptrace"));
        command
            .args(arguments.split_whitespace().filter(|word| *word != "--no-cluster"))
            .current_dir(self.file(""))
            // It must not find the developer's own kubeconfig.
            .env("HOME", self.file(""));
        command.args(["--node", node.name]).arg("--cgroup").arg(&self.cgroup.watched);
        if !["--service-cidr", "--cluster ", "--no-cluster"]
            .iter()
            .any(|flag| arguments.contains(flag))
        {
            command.args(["--cluster", "cluster.json"]);
        }
        if !arguments.contains("--cni-conf-dir") {
            command.args(["--cni-conf-dir", "cni"]);
        }
        command.envs(std::env::var_os("VIPTRACE_OBJECT").map(|object| ("VIPTRACE_OBJECT", object)));
        command
    }

    /// Starts a command, and waits until its hooks are attached.
    #[track_caller]
    pub fn start(&self, node: &Node, arguments: &str) -> Tracer {
        Tracer::start(self.viptrace(node, arguments), &self.file(""))
    }

    #[track_caller]
    pub fn trace(&self, node: &Node) -> Tracer {
        self.start(node, "trace")
    }

    /// Checks that calls which end when a pod gives up on its gateway get this cause, as
    /// [`Tracer::finds`] does.
    ///
    /// Each call's only sign is one drop that a timer makes, and a kernel may call no tracing program
    /// for a few of those. So the calls are made again if one of them has no drop.
    #[track_caller]
    pub fn finds_without_gateway(
        &self,
        node: &Node,
        call: impl Fn() -> Calls,
        cause: &str,
        phrases: &[&str],
    ) {
        const TRIES: usize = 3;
        let attempt = || {
            let trace = self.trace(node);
            let calls = call().failed();
            (trace.stop(), calls.flows)
        };
        let saw_drops =
            |(run, _): &(Run, usize)| run.flows.values().all(|it| it["outcome"] == "dropped");
        let first_tries = std::iter::repeat_with(attempt).take(TRIES - 1).find(saw_drops);
        let (run, flows) = first_tries.unwrap_or_else(attempt);
        assert_eq!(run.flows.values().filter(|it| it["cause"] == cause).count(), flows, "{run}");
        run.expect(cause, phrases);
    }

    /// What `doctor` lists as not seen on a node.
    pub fn doctors_blind_spots(&self, node: &Node) -> String {
        Run::of(self.viptrace(node, "doctor -o json")).not_seen()
    }

    /// Runs a command to its own end.
    #[track_caller]
    pub fn run(&self, node: &Node, arguments: &str) -> Run {
        self.start(node, arguments).wait()
    }
}

impl Tracer {
    /// Starts a command that records in `folder`, and waits until its hooks are attached.
    #[track_caller]
    pub(crate) fn start(mut command: Command, folder: &Path) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let recording = folder.join(format!("{}.vtr", COUNT.fetch_add(1, Ordering::Relaxed)));
        let mut process = Process::spawn(
            command.args(["-o", "json", "-w"]).arg(&recording).stdout(Stdio::piped()),
        );
        let (sender, lines) = mpsc::channel();
        let stdout = BufReader::new(process.0.stdout.take().expect("a pipe"));
        std::thread::spawn(move || {
            stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut tracer = Self { process, lines, recording, run: Run::default() };
        tracer.wait_until("its start", |run| !run.start.is_null());
        tracer
    }

    #[track_caller]
    pub fn wait_until(&mut self, what: &str, done: impl Fn(&Run) -> bool) {
        let deadline = Instant::now() + crate::machine::patience();
        while !done(&self.run) {
            match self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(line) => self.run.add(line),
                Err(_) => {
                    self.signal(Signal::SIGINT);
                    self.lines.iter().for_each(|line| self.run.add(line));
                    panic!("viptrace did not report {what}:\n{}", self.run);
                }
            }
        }
    }

    /// The verdict on what it has recorded until now.
    pub fn recorded_so_far(&self) -> Run {
        let mut report = Command::new(binary("viptrace"));
        let output = report.args(["report", "-o", "json"]).arg(&self.recording).output();
        Run::parse(&output.expect("viptrace runs").stdout)
    }

    pub fn last_flow(&self) -> &Value {
        self.run.flows.values().next_back().expect("a flow")
    }

    pub fn signal(&self, signal: Signal) {
        self.process.signal(signal);
    }

    #[track_caller]
    pub fn wait_for_flows(&mut self, count: usize, field: &str, value: &str) {
        let matching = |run: &Run| run.flows.values().filter(|flow| flow[field] == value).count();
        self.wait_until(&format!("{count} flows with {field} {value}"), |run| {
            matching(run) >= count
        });
    }

    /// Checks that each of the flows gets this cause, that the finding says each of `phrases`, and
    /// that nothing else is held against the node.
    #[track_caller]
    pub fn finds(mut self, calls: Calls, cause: &str, phrases: &[&str]) -> Run {
        self.wait_for_flows(calls.flows, "cause", cause);
        let run = self.stop();
        run.expect(cause, phrases);
        run
    }

    /// Checks that each of the flows gets this outcome, and that there is no finding at all.
    #[track_caller]
    pub fn stays_quiet(mut self, flows: usize, outcome: &str) -> Run {
        self.wait_for_flows(flows, "outcome", outcome);
        let run = self.stop();
        assert!(run.findings().is_empty() && run.verdict["failed"] == 0, "{run}");
        run
    }

    #[track_caller]
    pub fn stop(self) -> Run {
        self.signal(Signal::SIGINT);
        self.wait()
    }

    /// Every run is replayed from its recording, and must say just the same.
    #[track_caller]
    pub fn wait(mut self) -> Run {
        self.wait_until("its verdict", |run| !run.verdict.is_null());
        self.run.exit = self.process.0.wait().expect("a status").code();
        let replay = Command::new(binary("viptrace"))
            .args(["report", "-o", "json"])
            .arg(&self.recording)
            .output();
        let replay = String::from_utf8(replay.expect("viptrace runs").stdout).expect("JSON");
        assert_eq!(
            replay.lines().collect::<Vec<_>>(),
            self.run.lines,
            "the replay differs from the live run"
        );
        let split = self.run.verdict["failed_split"].as_object().expect("a split").values();
        assert_eq!(split.filter_map(Value::as_u64).sum::<u64>(), self.run.verdict["failed"]);
        Run { recording: self.recording, ..self.run }
    }

    /// Ends it with no chance to clean up, and gives what it had said.
    pub fn kill(mut self) -> Run {
        self.signal(Signal::SIGKILL);
        self.process.0.wait().expect("a status");
        Run { recording: self.recording, ..self.run }
    }
}

impl Run {
    /// Runs a command that prints JSON to its end.
    pub fn of(mut command: Command) -> Self {
        let output = command.output().expect("viptrace runs");
        Self { exit: output.status.code(), ..Self::parse(&output.stdout) }
    }

    pub fn parse(output: &[u8]) -> Self {
        let mut run = Self::default();
        String::from_utf8_lossy(output).lines().for_each(|line| run.add(line.into()));
        run
    }

    fn add(&mut self, line: String) {
        let object: Value = serde_json::from_str(&line).expect("one JSON object a line");
        match object["type"].as_str() {
            Some("start") => self.start = object,
            Some("flow") => drop(self.flows.insert(object["id"].as_u64().expect("an id"), object)),
            Some("finding") => {}
            _ => self.verdict = object,
        }
        self.lines.push(line);
    }

    pub fn findings(&self) -> &[Value] {
        self.verdict["findings"].as_array().expect("a verdict")
    }

    pub fn status(&self) -> &str {
        self.verdict["status"].as_str().expect("a verdict")
    }

    /// How many drops it counted whose reason begins so. Without reasons, that is all of them.
    pub fn drops(&self, reason: &str) -> u64 {
        let reason = crate::machine::with_reasons_or(reason, "NOT_SPECIFIED");
        let counts = self.verdict["drops"].as_object().expect("a verdict").iter();
        counts.filter(|(name, _)| name.starts_with(reason)).filter_map(|(_, it)| it.as_u64()).sum()
    }

    pub fn not_seen(&self) -> String {
        self.verdict["not_seen"].to_string()
    }

    #[track_caller]
    pub fn finding(&self, cause: &str) -> &Value {
        self.findings()
            .iter()
            .find(|finding| finding["cause"] == cause)
            .unwrap_or_else(|| panic!("no {cause}:\n{self}"))
    }

    #[track_caller]
    pub fn expect(&self, cause: &str, phrases: &[&str]) {
        let said = self.finding(cause).to_string();
        for phrase in phrases {
            assert!(said.contains(phrase), "the finding does not say {phrase:?}:\n{self}");
        }
        let blames_node =
            |finding: &&Value| finding["scope"] == "node" && finding["cause"] != cause;
        assert_eq!(self.findings().iter().find(blames_node), None, "{self}");
        // `cargo xtask vm` counts these, for the table of kernels.
        if let Some(path) = std::env::var_os("LAB_CAUSES") {
            let doubt = if self.finding(cause)["certain"] == true { "" } else { ", not certain" };
            let file = File::options().create(true).append(true).open(path);
            file.and_then(|mut file| writeln!(file, "{cause}{doubt}")).expect("a writable file");
        }
    }

    /// Checks that its only finding has this cause and says each of `phrases`, that the node is
    /// healthy all the same, and that the exit status is that of a fault.
    #[track_caller]
    pub fn expect_only(&self, cause: &str, phrases: &[&str]) {
        self.expect(cause, phrases);
        assert_eq!(self.findings().len(), 1, "{self}");
        self.expect_end("healthy", 1);
    }

    /// The measured traffic of each of a Service's addresses.
    pub fn traffic(&self, service: &str) -> impl Iterator<Item = &Value> {
        let targets = self.verdict["targets"].as_array().expect("a verdict").iter();
        targets.filter(move |target| target["service"] == service).map(|target| &target["traffic"])
    }

    /// The sum of one of a Service's measures, by its JSON pointer.
    pub fn measured(&self, service: &str, pointer: &str) -> u64 {
        self.traffic(service).filter_map(|traffic| traffic.pointer(pointer)?.as_u64()).sum()
    }

    /// Gives its recording a name, by which `LAB_RECORDINGS` keeps it.
    pub fn keep_as(&self, name: &str) {
        let named = self.recording.with_file_name(format!("{name}.vtr"));
        std::fs::copy(&self.recording, named).expect("a writable folder");
    }

    /// Checks that it has no finding, and that its audit read this and left nothing out.
    #[track_caller]
    pub fn expect_clean_audit(&self, read: &str) {
        let has_read = self.verdict["audit"]["read"].to_string().contains(read);
        let is_whole = !self.not_seen().contains("not audited");
        assert!(self.findings().is_empty() && has_read && is_whole, "{self}");
    }

    /// What `report` prints of its recording, with these further arguments.
    pub fn report(&self, arguments: &str) -> String {
        let mut report = Command::new(binary("viptrace"));
        let output =
            report.arg("report").arg(&self.recording).args(arguments.split_whitespace()).output();
        String::from_utf8(output.expect("viptrace runs").stdout).expect("text")
    }

    /// The last line of its verdict as text.
    pub fn last_line(&self) -> String {
        self.report("").lines().next_back().expect("a verdict").into()
    }

    #[track_caller]
    pub fn expect_end(&self, status: &str, exit: i32) {
        assert_eq!((self.status(), self.exit), (status, Some(exit)), "{self}");
    }
}

impl std::fmt::Display for Run {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.flows.values().take(4).try_for_each(|flow| writeln!(f, "{flow}"))?;
        ["status", "summary", "findings", "drops", "audit", "peers", "queues", "not_seen"]
            .iter()
            .try_for_each(|field| writeln!(f, "{field}: {:.3000}", self.verdict[field].to_string()))
    }
}
