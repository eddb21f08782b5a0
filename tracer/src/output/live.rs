//! The results of a live run. A thread prints them, so that a slow reader holds nothing up.

use std::{
    io,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tracer_core::model::{
    mode::Mode,
    report::{FindingChange, FlowReport, Start, Verdict},
};

use super::Printer;
use crate::outbox::{Items, Outbox};

/// The printer looks for folded repeats this often.
const TICK: Duration = Duration::from_millis(250);

enum Message {
    Start(Start),
    Flow(Arc<FlowReport>),
    Finding(Box<FindingChange>),
    /// How many targets have been probed, of how many.
    Probing((usize, usize)),
    /// Some time has passed.
    Tick,
    Verdict(Box<Verdict>),
}

pub struct LivePrinter {
    outbox: Outbox<Message, Result<()>>,
    probed: (usize, usize),
    /// None if the printer needs no ticks.
    last_tick: Option<Instant>,
}

impl LivePrinter {
    pub fn start(printer: Printer, mode: Mode) -> io::Result<Self> {
        let most_waiting = if mode.is_monitor() { 1 << 13 } else { 1 << 17 };
        let last_tick = printer.flow_lines.as_ref().map(|_| Instant::now());
        let outbox = Outbox::start(most_waiting, |messages| print(printer, messages))?;
        Ok(Self { outbox, probed: (0, 0), last_tick })
    }

    pub fn begin(&self, start: Start) {
        self.outbox.push(Message::Start(start));
    }

    pub fn flow(&self, flow: Arc<FlowReport>) {
        self.outbox.offer(Message::Flow(flow));
    }

    pub fn finding(&self, change: Box<FindingChange>) {
        self.outbox.offer(Message::Finding(change));
    }

    pub fn show_probing(&mut self, probed: (usize, usize)) {
        if std::mem::replace(&mut self.probed, probed) != probed && !self.outbox.is_full() {
            self.outbox.push(Message::Probing(probed));
        }
    }

    pub fn tick(&mut self) {
        if self.last_tick.is_some_and(|last| last.elapsed() >= TICK) && !self.outbox.is_full() {
            self.last_tick = Some(Instant::now());
            self.outbox.push(Message::Tick);
        }
    }

    pub fn verdict(&self, verdict: Box<Verdict>) {
        self.outbox.push(Message::Verdict(verdict));
    }

    /// The flows and findings that were not printed, because too many were waiting for the reader.
    pub fn dropped_lines(&self) -> u64 {
        self.outbox.dropped()
    }

    /// Whether the reader has gone, even if there has been nothing to write since.
    pub fn is_closed(&self) -> bool {
        let stdout = io::stdout();
        let mut watched = [PollFd::new(stdout.as_fd(), PollFlags::empty())];
        self.outbox.has_stopped() || poll(&mut watched, PollTimeout::ZERO) == Ok(1)
    }

    pub async fn flush(&self, patience: Duration) {
        self.outbox.flush(patience).await;
    }

    pub fn finish(self) -> Result<()> {
        if let dropped @ 1.. = self.dropped_lines() {
            tracing::warn!("{dropped} lines of the result were dropped: they were read too slowly");
        }
        self.outbox.close().context("cannot write the result: nobody is reading it")?
    }
}

fn print(mut printer: Printer, mut messages: Items<Message>) -> Result<()> {
    while let Some(message) = messages.next() {
        match message {
            Message::Start(start) => printer.start(&start),
            Message::Flow(flow) => printer.flow(&flow),
            Message::Finding(change) => printer.finding(&change),
            Message::Probing(probed) => printer.show_probing(probed),
            Message::Tick => printer.show_repeats(false),
            Message::Verdict(verdict) => printer.verdict(&verdict),
        }
        if !messages.has_more() {
            printer.flush();
        }
        if printer.has_failed() {
            break;
        }
    }
    printer.finish()
}
