//! Decides when the audit reads the node's rules.

use std::{
    path::PathBuf,
    sync::mpsc::{self, Receiver},
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tracer_core::model::{
    audit::Reading,
    observation::{Observation, Run},
};

use super::{Node, pipeline::Pipeline};
use crate::{
    audit::{Reader, Request},
    background, output,
};

/// An environment variable. It says that the caller rewrites the cluster file when it is asked to.
pub const CALLER_RENEWS_STATE: &str = "VIPTRACE_CALLER_RENEWS_STATE";
/// The line on stderr that asks for that.
const ASKS_FOR_STATE: &str = "cluster state is wanted";
const RENEWAL_WAIT: Duration = Duration::from_secs(60);
/// The time between a reading and the one that confirms it. It lets a change that the proxy has
/// already applied reach viptrace too.
const BEFORE_SECOND: Duration = Duration::from_secs(1);
const SHORTEST_REST: Duration = Duration::from_secs(10);
/// A monitor rests this many times as long as its readings kept a processor busy.
const REST_PER_WORK: u32 = 300;

#[derive(Clone, Copy)]
enum Step {
    WaitUntil(Instant),
    /// The caller has been asked for a cluster file that is newer than this.
    AwaitState(SystemTime),
    Reading,
    Done,
}

pub struct Auditing {
    run: Run,
    is_monitor: bool,
    /// The cluster file, and when the run began to use it.
    file: Option<(PathBuf, SystemTime)>,
    requests: UnboundedSender<Request>,
    /// Each reading, with the processor time that it took.
    readings: Receiver<(Reading, Duration)>,
    step: Step,
    is_second: bool,
    /// The processor time taken since the last rest.
    work: Duration,
}

impl Auditing {
    pub fn start(node: &Node) -> Result<Self> {
        let ((requests, mut inbox), (post, readings)) = (unbounded_channel(), mpsc::channel());
        let reader = Reader::new(node.answerer.clone());
        background::spawn(move || async move {
            while let Some(request) = inbox.recv().await {
                let before = processor_time();
                let reading = reader.read(request).await;
                // Sending fails only when the run is over.
                let _ = post.send((reading, processor_time().saturating_sub(before)));
            }
        })?;
        Ok(Self {
            run: node.run().clone(),
            is_monitor: node.config.capture.mode.is_monitor(),
            file: node.follower.source.file.clone().map(|path| (path, SystemTime::now())),
            requests,
            readings,
            step: Step::WaitUntil(Instant::now()),
            is_second: false,
            work: Duration::ZERO,
        })
    }

    pub(super) fn begin_round(&mut self) {
        (self.step, self.is_second) = (Step::WaitUntil(Instant::now()), false);
    }

    /// Does what is due. Says whether this round's audit is over.
    pub(super) fn advance(&mut self, pipeline: &mut Pipeline) -> bool {
        self.step = match self.step {
            Step::WaitUntil(time) if Instant::now() >= time => {
                let (cluster, host) = (pipeline.engine.cluster(), pipeline.engine.host());
                if cluster.services().next().is_none() {
                    self.rest()
                } else if self.requests.send(Request::new(&self.run, cluster, host)).is_ok() {
                    Step::Reading
                } else {
                    Step::Done
                }
            }
            Step::AwaitState(asked) if self.file_time() > Some(asked) => {
                Step::WaitUntil(Instant::now() + 2 * BEFORE_SECOND)
            }
            Step::AwaitState(asked) if asked.elapsed().is_ok_and(|it| it > RENEWAL_WAIT) => {
                self.rest()
            }
            Step::Reading => match self.readings.try_recv() {
                Ok((reading, work)) => self.pass_on(reading, work, pipeline),
                Err(mpsc::TryRecvError::Empty) => Step::Reading,
                Err(mpsc::TryRecvError::Disconnected) => Step::Done,
            },
            step => step,
        };
        matches!(self.step, Step::Done)
    }

    fn pass_on(&mut self, reading: Reading, work: Duration, pipeline: &mut Pipeline) -> Step {
        let file_age = self.file_time().map(|time| time.elapsed().unwrap_or_default());
        let began = Instant::now();
        pipeline.observe(Observation::Audit(Box::new(Reading { file_age, ..reading })));
        self.work += work + began.elapsed();
        if self.is_second || !pipeline.engine.needs_second_reading() {
            return self.rest();
        }
        self.is_second = true;
        if self.file.is_some() && std::env::var_os(CALLER_RENEWS_STATE).is_some() {
            output::to_stderr(ASKS_FOR_STATE);
            return Step::AwaitState(SystemTime::now());
        }
        Step::WaitUntil(Instant::now() + BEFORE_SECOND)
    }

    fn rest(&mut self) -> Step {
        let rest = (std::mem::take(&mut self.work) * REST_PER_WORK).max(SHORTEST_REST);
        self.is_second = false;
        if self.is_monitor { Step::WaitUntil(Instant::now() + rest) } else { Step::Done }
    }

    /// When the cluster file was written. For a pipe or a folder, that is when it was read.
    fn file_time(&self) -> Option<SystemTime> {
        let (path, read) = self.file.as_ref()?;
        let metadata = path.metadata().ok().filter(std::fs::Metadata::is_file);
        Some(metadata.and_then(|metadata| metadata.modified().ok()).unwrap_or(*read))
    }
}

/// The processor time of this process and of the programs that it has run. Other work that is done
/// during a reading counts as the reading's, which only makes the rest longer.
fn processor_time() -> Duration {
    let all = [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].into_iter().flat_map(getrusage);
    let micros: i64 =
        all.map(|usage| (usage.user_time() + usage.system_time()).num_microseconds()).sum();
    Duration::from_micros(micros.unsigned_abs())
}
