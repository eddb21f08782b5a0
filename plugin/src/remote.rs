//! Runs viptrace in a pod, and copies files to and from it.
//!
//! The other end is `viptrace remote`, which interrupts the tracer when its stdin ends.

use std::{
    cell::Cell,
    fs::File,
    io::{self, BufRead, BufReader, PipeReader, PipeWriter},
    process::ExitCode,
    sync::mpsc::{self, Receiver, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use duct::Expression;

use crate::{
    kubectl::{Running, finish, is_exit_notice, shielded},
    name::Name,
    terminal::{self, MOMENT, narrate, say},
    tracer_pod::TracerPod,
};

/// viptrace's exit status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Exit(u8);

impl Exit {
    pub const HEALTHY: Self = Self(0);
    pub const FAULT: Self = Self(1);
    pub const COULD_NOT_RUN: Self = Self(2);
    pub const NO_EVIDENCE: Self = Self(3);
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        exit.0.into()
    }
}

/// A duration as one word, which viptrace takes.
pub fn compact(duration: Duration) -> String {
    humantime::format_duration(duration).to_string().replace(' ', "")
}

/// `source` gives the command its stdin.
pub fn put(
    pod: &TracerPod,
    name: &str,
    source: impl FnOnce(Expression) -> Expression,
) -> Result<()> {
    let copied = finish(source(pod.remote("put", &[name.into()])));
    copied.map(drop).with_context(|| format!("cannot copy {name} to the pod on {}", pod.node()))
}

/// Puts new text in the place of a file that the tracer may be reading.
pub fn replace(pod: &TracerPod, name: &str, text: String) -> Result<()> {
    let copied = finish(pod.remote("replace", &[name.into()]).stdin_bytes(text));
    copied.map(drop).with_context(|| format!("cannot renew {name} in the pod on {}", pod.node()))
}

pub fn get(pod: &TracerPod, name: &str, file: File) -> Result<()> {
    let copied = finish(pod.remote("get", &[name.into()]).stdin_null().stdout_file(file));
    copied.map(drop).with_context(|| format!("cannot copy {name} from the pod on {}", pod.node()))
}

/// How a tracer's stderr ended.
#[derive(Default)]
struct Log {
    exit: Option<Exit>,
    /// The last line that was not shown to the user.
    unshown: Option<String>,
}

pub struct Tracer {
    node: Name,
    kubectl: Running,
    stdin: Option<PipeWriter>,
    log: JoinHandle<Log>,
    /// Gets a message whenever the tracer asks for current cluster state.
    requests: Receiver<()>,
}

impl Tracer {
    /// `sink` may take its result elsewhere than stdout.
    pub fn start(
        pod: &TracerPod,
        arguments: &[String],
        sink: impl FnOnce(Expression) -> Expression,
    ) -> Result<Self> {
        let ((its_stdin, stdin), (log, its_log)) = (io::pipe()?, io::pipe()?);
        let command = sink(shielded(pod.remote("run --", arguments)));
        let kubectl = Running::start(&command.stdin_file(its_stdin).stderr_file(its_log))?;
        let (request, requests) = mpsc::channel();
        let log = thread::spawn(|| pass_on(log, request));
        Ok(Self { node: pod.node().clone(), kubectl, stdin: Some(stdin), log, requests })
    }

    /// Waits for the first line of a run with `-o json`, which says that its hooks are attached.
    pub fn start_watching(pod: &TracerPod, arguments: &[String]) -> Result<Self> {
        let (result, its_result) = io::pipe()?;
        let tracer = Self::start(pod, arguments, |command| command.stdout_file(its_result))?;
        let (started, has_started) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(result).lines().map_while(Result::ok);
            let _ = lines.next().map(|_| started.send(()));
            lines.for_each(drop);
        });
        loop {
            match has_started.recv_timeout(MOMENT) {
                Ok(()) => return Ok(tracer),
                Err(RecvTimeoutError::Timeout) => terminal::go_on()?,
                Err(RecvTimeoutError::Disconnected) => {
                    tracer.stop()?;
                    bail!("viptrace could not start on {}", pod.node());
                }
            }
        }
    }

    /// Waits for its own end. An interrupt asks for its verdict now.
    ///
    /// `renew_state` is called when its audit needs to know whether the cluster has changed, and after
    /// each rest of `every`. A large cluster gets longer rests, so that most of the time is rest.
    pub fn wait(
        self,
        every: Option<Duration>,
        renew_state: impl Fn() -> Result<()>,
    ) -> Result<Exit> {
        const REST_PER_WORK: u32 = 4;
        let next = Cell::new(every.map(|rest| Instant::now() + rest));
        let _ = self.kubectl.wait(|| {
            let began = Instant::now();
            if self.requests.try_iter().count() > 0 || next.get().is_some_and(|time| began >= time)
            {
                match renew_state() {
                    Err(error) if terminal::was_interrupted() => return Err(error),
                    Err(error) => say(&format!("{error:#}")),
                    Ok(()) => {}
                }
                next.set(
                    every.map(|rest| Instant::now() + rest.max(began.elapsed() * REST_PER_WORK)),
                );
            }
            terminal::go_on()
        });
        self.stop()
    }

    /// An interrupt gives up on its verdict.
    pub fn stop(mut self) -> Result<Exit> {
        self.stdin = None;
        self.kubectl.wait(terminal::go_on)?;
        match self.log.join().unwrap_or_default() {
            Log { exit: Some(Exit::COULD_NOT_RUN), unshown: Some(why) } => bail!(why),
            Log { exit, .. } => {
                exit.with_context(|| format!("lost the tracer on {} before its verdict", self.node))
            }
        }
    }
}

/// The exit status is the log's last line.
fn pass_on(log: PipeReader, request: Sender<()>) -> Log {
    let mut end = Log::default();
    for line in BufReader::new(log).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line);
        match line.strip_prefix("exit status ").and_then(|code| code.parse().ok()) {
            Some(code @ 0..=3) => end.exit = Some(Exit(code)),
            _ if line == "cluster state is wanted" => drop(request.send(())),
            _ if is_exit_notice(&line) => {}
            _ => end.unshown = (!narrate(&line)).then(|| line.into()),
        }
    }
    end
}
