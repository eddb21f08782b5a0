//! Runs `viptrace monitor`, and reads its routes and its log.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    process::Command,
};

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{
    DNS, Lab, Namespace, Node, Process, Run, Vip, machine::patience, namespace::holds_soon,
};

pub struct Monitor<'a> {
    pub process: Process,
    pub address: SocketAddr,
    node: &'a Namespace,
    /// Its standard output and its log.
    files: [NamedTempFile; 2],
}

/// What a process holds.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    pub resident_kib: u64,
    pub descriptors: usize,
    /// Of the descriptors, those that attach a BPF program.
    pub attachments: usize,
}

/// Sends an HTTP request, and gives the status and the body. The status is zero if there was no answer.
pub fn request(mut stream: TcpStream, request: &str) -> (u16, String) {
    let mut answer = String::new();
    // It may refuse before it has read all of the request.
    let _ = (stream.write_all(request.as_bytes()), stream.read_to_string(&mut answer));
    let status = answer.split(' ').nth(1).and_then(|status| status.parse().ok());
    (status.unwrap_or(0), answer.split_once("\r\n\r\n").map_or("", |(_, body)| body).into())
}

impl Lab {
    /// Checks that a monitor counts a rush to each Service exactly, and mostly in the kernel.
    #[track_caller]
    pub fn expect_counted_in_kernel(&self, node: &Node, from: &Namespace, services: &[Vip]) {
        let (monitor, all) = self.expect_counted(node, from, services, "");
        monitor.expect_few_packets(all);
    }

    /// Checks that a monitor counts a rush to each Service exactly, with `flags` for the client. Returns
    /// the monitor and the number of flows.
    #[track_caller]
    pub fn expect_counted<'a>(
        &self,
        node: &'a Node,
        from: &Namespace,
        services: &[Vip],
        flags: &str,
    ) -> (Monitor<'a>, u64) {
        const RUSH: u64 = 200;
        let monitor = self.monitor(node, "--no-probe --no-audit --window 20m -vv");
        let mut all = 0;
        // One flow shows the monitor where a NIC frees its sent packets. Until then, those release held flows.
        for count in [1, RUSH] {
            for vip in services {
                let how = if vip.0 == DNS.0 { "--dns example.test" } else { "" };
                self.call(from, &vip.v4(), &format!("--rush {count} --wait 30000 {how} {flags}"))
                    .answered();
                all += count;
            }
            let run = monitor.wait_until("them all", |run| run.verdict["flows"] == all);
            assert!(run.status() == "healthy" && run.verdict["failed"] == 0, "{run}");
        }
        (monitor, all)
    }

    #[track_caller]
    pub fn monitor<'a>(&self, node: &'a Node, arguments: &str) -> Monitor<'a> {
        Monitor::start(
            node,
            &mut self.viptrace(node, &format!("monitor --listen 127.0.0.1:0 {arguments}")),
        )
    }
}

impl<'a> Monitor<'a> {
    /// Waits until it is ready.
    #[track_caller]
    pub fn start(node: &'a Namespace, command: &mut Command) -> Self {
        let files = [(); 2].map(|()| NamedTempFile::new().expect("a temporary file"));
        let [output, log] = files.each_ref().map(|file| file.reopen().expect("a temporary file"));
        let process = Process::spawn(command.args(["-o", "json"]).stdout(output).stderr(log));
        let mut monitor = Self { process, address: ([0; 4], 0).into(), node, files };
        monitor.wait_for_log("; cluster state is from");
        let address = monitor
            .log()
            .split(", at http://")
            .nth(1)
            .and_then(|rest| rest.split([';', ' ']).next()?.parse().ok());
        monitor.address = address.expect("an address in its log");
        assert!(holds_soon(|| monitor.get("/readyz").0 == 200), "never ready:\n{}", monitor.log());
        monitor
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.files[1]).expect("its log")
    }

    #[track_caller]
    pub fn wait_for_log(&self, phrase: &str) {
        assert!(
            holds_soon(|| self.log().contains(phrase)),
            "no {phrase:?} in its log:\n{}",
            self.log()
        );
    }

    pub fn connect(&self) -> TcpStream {
        let stream = self.node.enter(|| TcpStream::connect(self.address));
        let stream = stream.unwrap_or_else(|error| panic!("{error}:\n{}", self.log()));
        stream.set_read_timeout(Some(patience())).expect("a timeout");
        stream
    }

    pub fn send(&self, text: &str) -> (u16, String) {
        request(self.connect(), text)
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n"))
    }

    pub fn verdict(&self) -> Run {
        Run::parse(self.get("/v1/verdict").1.as_bytes())
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, done: impl Fn(&Run) -> bool) -> Run {
        let mut last = Run::default();
        let came = holds_soon(|| {
            last = self.verdict();
            done(&last)
        });
        assert!(came, "the monitor did not report {what}:\n{last}{}", self.log());
        last
    }

    #[track_caller]
    pub fn wait_for_status(&self, status: &str) -> Run {
        self.wait_until(status, |run| run.status() == status)
    }

    #[track_caller]
    pub fn wait_for_cause(&self, cause: &str) -> Run {
        self.wait_until(cause, |run| run.findings().iter().any(|finding| finding["cause"] == cause))
    }

    /// `series` is a name, with its labels as they are served.
    pub fn metric(&self, series: &str) -> Option<f64> {
        let page = self.get("/metrics").1;
        page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    /// Each finding that it has raised so far.
    pub fn raised(&self) -> Vec<Value> {
        let output = fs::read_to_string(&self.files[0]).expect("its output");
        let lines = output.lines().flat_map(serde_json::from_str::<Value>);
        lines.filter(|line| line["change"] == "raised").collect()
    }

    /// Checks, by the log of `-vv`, that most of so many flows were not followed in full. One that is has
    /// at least four packets reported.
    #[track_caller]
    pub fn expect_few_packets(&self, flows: u64) {
        let reported = self.log().matches("reported packet").count() as u64;
        assert!(reported < 2 * flows, "{reported} packets for {flows} flows");
    }

    pub fn resources(&self) -> Resources {
        let process = procfs::process::Process::new(self.process.0.id() as i32).expect("it runs");
        let descriptors: Vec<_> = process.fd().expect("it runs").flatten().collect();
        let is_link = |fd: &&procfs::process::FDInfo| format!("{:?}", fd.target).contains("link");
        Resources {
            resident_kib: process.status().ok().and_then(|status| status.vmrss).expect("it runs"),
            attachments: descriptors.iter().filter(is_link).count(),
            descriptors: descriptors.len(),
        }
    }

    pub fn stop(mut self) -> Run {
        self.process.signal(Signal::SIGTERM);
        let exit = self.process.0.wait().expect("a status").code();
        Run { exit, ..Run::parse(&fs::read(&self.files[0]).expect("its output")) }
    }
}
