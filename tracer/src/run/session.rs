//! The one loop that every live command shares.
//!
//! It never waits for a file, a pipe or a netlink dump. Other threads do that.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};
use tracer_core::{
    Output,
    model::{mode::Mode, observation::Observation, report::Verdict},
};

use super::{
    Auditing, Daemon, Node, Probing, node_thread::NodeThread, pipeline::Pipeline, signals::Signals,
    sources::Sources,
};
use crate::{
    host::{self, Queries},
    outbox::STALL,
    output::{LivePrinter, Printer},
    record::Recorder,
};

const TICK: Duration = Duration::from_millis(25);
/// The tick while records come fast, so that the ring never fills.
const FAST_TICK: Duration = Duration::from_millis(10);
const FAST_FROM_RECORDS: usize = 2000;
/// A monitor that has had no record for two ticks goes on this slowly, until the next comes.
const IDLE_TICK: Duration = Duration::from_millis(250);
/// How often pods that are being set up, cgroups, files and counters are looked at. A monitor does
/// that only about as often as it ticks when idle.
const POLL: Duration = Duration::from_millis(100);

/// When a run ends, unless a signal ends it first.
#[derive(Default)]
pub struct Until {
    pub duration: Option<Duration>,
    pub count: Option<u64>,
    pub probes_done: bool,
    /// Whether a signal leaves the job undone, so that the node cannot be called healthy.
    pub must_finish: bool,
}

/// A live run that has not begun.
pub struct Session {
    pub node: Node,
    pub printer: Printer,
    pub recorder: Option<Recorder>,
    pub probing: Option<Probing>,
    pub auditing: Option<Auditing>,
    pub daemon: Option<Daemon>,
}

struct Running {
    mode: Mode,
    sources: Sources,
    pipeline: Pipeline,
    queries: Queries,
    printer: LivePrinter,
    probing: Option<Probing>,
    auditing: Option<Auditing>,
    daemon: Option<Daemon>,
    verdict: Option<Box<Verdict>>,
    polled: Instant,
}

impl Session {
    /// A source that fails ends the run early. Its error is given once the verdict has been printed
    /// and the recording is complete.
    pub async fn run(self, until: Until) -> Result<Verdict> {
        let mut signals = Signals::new(self.node.config.capture.mode)?;
        let mut running = self.start().await?;
        let result = running.run_until(&until, &mut signals).await;
        running.finish(result, &mut signals).await
    }

    async fn start(self) -> Result<Running> {
        let Self { mut node, printer, recorder, mut probing, auditing, mut daemon } = self;
        let (mode, (post, inbox)) = (node.config.capture.mode, mpsc::unbounded_channel());
        probing.iter_mut().try_for_each(|probing| probing.prepare(&node, post.clone()))?;
        daemon.iter_mut().for_each(|daemon| daemon.prepare(&node));
        let queries = node.answerer.clone().serve(post)?;
        let (mut pipeline, printer) =
            (Pipeline::new(mode, recorder)?, LivePrinter::start(printer, mode)?);
        pipeline.extend(node.start().await?);
        let sources =
            Sources::new(node.events, NodeThread::start(node.follower, node.changes)?, inbox);
        // Whoever is told that the run has begun may count on the recording to say so too.
        pipeline.flush_recording(STALL).await;
        let (verdict, polled) = (None, Instant::now());
        Ok(Running {
            mode,
            sources,
            pipeline,
            queries,
            printer,
            probing,
            auditing,
            daemon,
            verdict,
            polled,
        })
    }
}

impl Running {
    async fn run_until(&mut self, until: &Until, signals: &mut Signals) -> Result<()> {
        let deadline = until.duration.and_then(|duration| Instant::now().checked_add(duration));
        let (mut pause, mut next) = (TICK, Instant::now());
        loop {
            self.act_on_outputs();
            tokio::select! {
                () = signals.next() => {
                    let undone = || Observation::Impaired("the rest of the check, which was interrupted".into());
                    self.pipeline.extend(until.must_finish.then(undone));
                    return Ok(());
                }
                woken = self.sources.node.woken() => {
                    woken?;
                    self.sources.follow_node(&mut self.pipeline)?;
                }
                readable = self.sources.events.readable(), if pause == IDLE_TICK => {
                    readable?;
                    (pause, next) = (TICK, next.min(Instant::now() + TICK));
                }
                () = sleep_until(next) => {
                    let began = Instant::now();
                    let probes_done = self.tick()?;
                    if (until.probes_done && probes_done)
                        || until.count.is_some_and(|count| self.pipeline.engine.concluded() >= count)
                        || deadline.is_some_and(|deadline| Instant::now() >= deadline)
                        || self.printer.is_closed()
                    {
                        return Ok(());
                    }
                    pause = self.pause_after(began);
                    next = began + pause;
                }
            }
        }
    }

    /// Says whether every probe has been sent and has its outcome, and the audit is over.
    fn tick(&mut self) -> Result<bool> {
        let poll_every = if self.mode.is_monitor() { IDLE_TICK - TICK } else { POLL };
        let poll = self.polled.elapsed() >= poll_every;
        if poll {
            self.polled = Instant::now();
        }
        self.sources.tick(&mut self.pipeline, poll)?;
        self.pipeline.flush_recording_if_due();
        self.act_on_outputs();
        self.printer.tick();
        let is_audited = self.auditing.as_mut().is_none_or(|it| it.advance(&mut self.pipeline));
        let Some(probing) = &mut self.probing else { return Ok(false) };
        let is_round_held = !is_audited && !self.mode.is_monitor();
        let (observations, done) = probing.advance(&self.pipeline.engine, is_round_held)?;
        if observations.contains(&Observation::Round) {
            self.auditing.iter_mut().for_each(Auditing::begin_round);
        }
        self.printer.show_probing(probing.progress());
        self.pipeline.extend(observations);
        Ok(done)
    }

    /// The time from a tick that began at `began` to the next.
    fn pause_after(&self, began: Instant) -> Duration {
        match self.sources.last_records {
            _ if self.sources.is_behind => Duration::ZERO,
            (time, FAST_FROM_RECORDS..) if time >= began.into_std() => FAST_TICK,
            _ if self.pipeline.engine.has_frozen_flows() => TICK,
            (time, _) if self.mode.is_monitor() && time.elapsed() > 2 * TICK => IDLE_TICK,
            _ => TICK,
        }
    }

    fn act_on_outputs(&mut self) {
        for output in self.pipeline.outputs.drain(..) {
            self.probing.iter_mut().for_each(|probing| probing.handle(&output));
            self.daemon.iter_mut().for_each(|daemon| daemon.handle(&output, &self.printer));
            match output {
                Output::Query(query) => self.queries.ask(query),
                Output::Start(start) => self.printer.begin(start),
                Output::Flow(flow) if !self.mode.is_monitor() => self.printer.flow(flow),
                Output::Finding(change) => self.printer.finding(change),
                Output::Verdict(verdict) => self.verdict = Some(verdict),
                Output::Flow(_)
                | Output::Control(_)
                | Output::Counted(_)
                | Output::Repeated(..)
                | Output::Status(_) => {}
            }
        }
    }

    /// `result` is how the loop ended.
    async fn finish(mut self, result: Result<()>, signals: &mut Signals) -> Result<Verdict> {
        let result = self.end_observations(result).await;
        let verdict = self.last_verdict().await?;
        self.pipeline.flush_recording(STALL).await;
        // The kernel takes seconds to detach from hundreds of interfaces, so the verdict comes first.
        self.printer.verdict(verdict.clone());
        if let Some(daemon) = self.daemon {
            daemon.stop().await;
        }
        self.sources.node.stop().await;
        signals.wait_for(|patience| self.pipeline.flush_recording(patience)).await;
        signals.wait_for(|patience| self.printer.flush(patience)).await;
        result.and(self.printer.finish()).map(|()| *verdict)
    }

    /// Passes on the last observations and the end. Gives the first error that any source has had.
    async fn end_observations(&mut self, result: Result<()>) -> Result<()> {
        const MOST_BATCHES: usize = 32;
        let (sources, pipeline, time) = (&mut self.sources, &mut self.pipeline, host::now());
        let mut result = match result {
            Ok(()) => timeout(STALL, sources.await_last_change(pipeline)).await.unwrap_or(Ok(())),
            error => error,
        };
        result = result.and(sources.events.sweep(Duration::ZERO));
        for _ in 0..MOST_BATCHES {
            let drained = sources.drain(pipeline);
            let is_drained = matches!(drained, Ok(true));
            result = result.and(drained.map(drop));
            if is_drained {
                break;
            }
        }
        pipeline.extend(sources.events.period.end(time));
        let counters = sources.events.counters();
        result = result.and(counters.map(|last| pipeline.observe(Observation::Counters(last))));
        if let Err(error) = &result {
            let sentence = format!("the rest of the run, which an error ended: {error:#}");
            pipeline.extend([Observation::Blind(sentence), Observation::Gap(time)]);
        }
        pipeline.observe(Observation::End(time));
        result
    }

    /// The verdict comes once the host has answered the last queries, each of which has a time limit.
    async fn last_verdict(&mut self) -> Result<Box<Verdict>> {
        loop {
            self.act_on_outputs();
            if let Some(verdict) = self.verdict.take() {
                return Ok(verdict);
            }
            let next = self.sources.inbox.recv().await.context("no query can be answered")?;
            self.pipeline.extend(matches!(next, Observation::Answer(..)).then_some(next));
        }
    }
}
