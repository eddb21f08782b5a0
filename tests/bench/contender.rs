//! The tracers that are compared, and what a process uses.

use std::{
    fs::{self, File},
    net::TcpStream,
    os::unix::fs::MetadataExt,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use lab::{Process, Program, Run, wait_for};
use nix::{sys::signal::Signal, time::clock_getcpuclockid, unistd::Pid};

use crate::stage::Stage;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Contender {
    NoTracer,
    /// An empty tc program on the same interfaces
    Floor,
    /// The floor once more, to show the noise
    FloorAgain,
    Monitor,
    Trace,
    Tcpdump,
    Bpftrace,
}

pub enum Running {
    Nothing,
    Floor(#[expect(dead_code, reason = "it detaches when dropped")] Program),
    Tool(Tool),
}

impl Contender {
    pub fn start(self, stage: &Stage) -> Running {
        let (node, lab) = (stage.node(), &stage.lab);
        match self {
            Self::NoTracer => Running::Nothing,
            Self::Floor | Self::FloorAgain => Running::Floor(Program::empty_everywhere(node)),
            Self::Monitor => Running::Tool(Tool::viptrace(stage, "monitor")),
            Self::Trace => Running::Tool(Tool::viptrace(stage, "trace")),
            Self::Tcpdump => {
                let mut command = node.command("tcpdump");
                command.args(["-Z", "root", "-i", "any", "-w"]).arg(lab.file("any.pcap"));
                Running::Tool(Tool::start(stage, &mut command, "listening on"))
            }
            Self::Bpftrace => {
                let cgroup = fs::metadata(lab.cgroup().join("pods")).expect("the cgroup").ino();
                let program = format!(
                    "tracepoint:skb:kfree_skb /cgroup == {cgroup}/ {{ @[args->reason] = count(); }}
                    interval:ms:100 /!@said/ {{ @said = 1; printf(\"counting\\n\"); }}"
                );
                let script =
                    "mount -t tracefs none /sys/kernel/tracing; exec bpftrace -Bline -e \"$0\"";
                let mut command = node.command("unshare");
                command.args(["--mount", "sh", "-ec", script, &program]);
                Running::Tool(Tool::start(stage, &mut command, "counting"))
            }
        }
    }
}

/// A process that writes to a file.
pub struct Tool {
    process: Process,
    output: std::path::PathBuf,
}

impl Tool {
    pub fn spawn(stage: &Stage, command: &mut Command) -> Self {
        let output = stage.lab.file("output");
        let file = File::create(&output).expect("a writable folder");
        command.stderr(file.try_clone().expect("a descriptor")).stdout(file);
        Self { process: Process::spawn(command), output }
    }

    fn start(stage: &Stage, command: &mut Command, ready: &str) -> Self {
        let tool = Self::spawn(stage, command);
        wait_for(ready, || tool.output().contains(ready));
        tool.settle();
        tool
    }

    pub fn viptrace(stage: &Stage, arguments: &str) -> Self {
        let mut command = stage.lab.viptrace(stage.node(), arguments);
        Self::start(stage, command.args(["-o", "json"]), r#""type":"start""#)
    }

    pub fn wait_for_start(&self) {
        let began = Instant::now();
        while !self.output().contains(r#""type":"start""#) {
            assert!(began.elapsed().as_secs() < 60, "it did not start: {}", self.output());
            sleep(Duration::from_millis(5));
        }
    }

    /// The body of one of a monitor's pages.
    pub fn get(&self, stage: &Stage, path: &str) -> String {
        let stream = stage.node().enter(|| TcpStream::connect("127.0.0.1:9477"));
        lab::request(
            stream.expect("it listens"),
            &format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n"),
        )
        .1
    }

    /// The flows that a monitor has counted since it started.
    pub fn flows(&self, stage: &Stage) -> f64 {
        let page = self.get(stage, "/metrics");
        let series = page.lines().filter(|line| line.starts_with("viptrace_flows_total"));
        series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).expect("its output")
    }

    pub fn proc(&self) -> procfs::process::Process {
        procfs::process::Process::new(self.process.0.id() as i32).expect("it runs")
    }

    /// Its own time, and that of the programs that it has run.
    pub fn cpu(&self) -> Duration {
        let clock = clock_getcpuclockid(Pid::from_raw(self.proc().pid));
        let stat = self.proc().stat().expect("it runs");
        let children = (stat.cutime + stat.cstime) as f64 / procfs::ticks_per_second() as f64;
        Duration::from(clock.and_then(|clock| clock.now()).expect("it runs"))
            + Duration::from_secs_f64(children)
    }

    /// Percent of a core, while `work` runs.
    pub fn share_during(&self, work: impl FnOnce()) -> f64 {
        let (before, began) = (self.cpu(), std::time::Instant::now());
        work();
        100.0 * (self.cpu() - before).div_duration_f64(began.elapsed())
    }

    /// Waits until it has caught up.
    pub fn settle(&self) {
        (0..600).any(|_| self.share_during(|| sleep(Duration::from_millis(250))) < 5.0);
    }

    /// Now, and at its highest.
    pub fn resident_mib(&self) -> [f64; 2] {
        let status = self.proc().status().expect("it runs");
        [status.vmrss, status.vmhwm].map(|kib| kib.unwrap_or(0) as f64 / 1024.0)
    }

    /// The number after `field` in the description of each of its descriptors that has `among`.
    pub fn descriptors(&self, among: &str, field: &str) -> Vec<u64> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.proc().pid)).expect("it runs");
        let texts = files.flatten().flat_map(|file| fs::read_to_string(file.path()));
        let number = |text: String| {
            text.lines().find_map(|line| line.strip_prefix(field)?.trim().parse().ok())
        };
        texts.filter(|text| text.contains(among)).filter_map(number).collect()
    }

    /// Gives viptrace's verdict, if it is viptrace.
    pub fn stop(mut self) -> Run {
        self.process.signal(Signal::SIGINT);
        self.process.0.wait().expect("a status");
        let output = self.output();
        let verdict = output.lines().rfind(|line| line.starts_with(r#"{"type":"verdict""#));
        Run::parse(verdict.unwrap_or("").as_bytes())
    }
}
