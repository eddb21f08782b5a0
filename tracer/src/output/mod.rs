//! Shows flows and verdicts. Results go to stdout, and everything else to stderr.

mod gate;
pub mod html;
pub mod http;
mod live;
pub mod log;
mod measures;
pub mod metrics;
pub mod pcapng;
pub mod publish;
mod text;

use std::{
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
pub use live::LivePrinter;
use serde::Serialize;
use tracer_core::model::report::{FindingChange, FlowReport, Start, Transition, Verdict};
pub use tracer_fleet::{Page, printable};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    /// One object a line
    Json,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Line<'a> {
    Start(&'a Start),
    Flow(&'a FlowReport),
    Finding(&'a FindingChange),
    Verdict(&'a Verdict),
}

/// A closed stderr must not end the run, as `eprintln!` would make it.
pub fn to_stderr(line: &str) {
    let _ = writeln!(io::stderr(), "{}", printable(line));
}

pub struct Printer {
    format: Format,
    /// Set when stdout carries a recording.
    on_stderr: bool,
    /// Drawn only on a terminal.
    status: Option<ProgressBar>,
    flows: u64,
    failed: u64,
    has_verdict: bool,
    error: Option<io::Error>,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            on_stderr: false,
            status: None,
            flows: 0,
            failed: 0,
            has_verdict: false,
            error: None,
        }
    }

    /// For a run that the user waits for.
    pub fn live(format: Format, on_stderr: bool) -> Self {
        let shares_terminal = format == Format::Json && (on_stderr || io::stdout().is_terminal());
        let style = ProgressStyle::with_template("{spinner} {elapsed} {prefix}{wide_msg}").ok();
        let status = style
            .filter(|_| !shares_terminal)
            .map(|style| ProgressBar::new_spinner().with_style(style));
        Self { on_stderr, status, ..Self::new(format) }
    }

    pub fn start(&mut self, start: &Start) {
        self.line(&Line::Start(start));
        if let Some(status) = &self.status {
            if self.format == Format::Text {
                to_stderr(&format!(
                    "tracing on {} with hooks {}; Ctrl-C gives the verdict",
                    start.node,
                    itertools::join(&start.hooks, ", ")
                ));
            }
            if !status.is_hidden() {
                status.enable_steady_tick(Duration::from_millis(120));
            }
        }
    }

    pub fn flow(&mut self, flow: &FlowReport) {
        self.line(&Line::Flow(flow));
        self.flows += 1;
        self.failed += u64::from(flow.outcome.is_failure());
        if let Some(status) = self.status.as_ref().filter(|status| !status.is_hidden()) {
            let last = printable(&format!("{} {}", flow.outcome, text::route(flow)));
            status
                .set_message(format!("{} flows, {} failed; last: {last}", self.flows, self.failed));
        }
    }

    /// A monitor shows no flow but the example of a finding that it raises.
    pub fn finding(&mut self, change: &FindingChange) {
        let example =
            change.finding.example.as_ref().filter(|_| change.change == Transition::Raised);
        example.into_iter().for_each(|flow| self.line(&Line::Flow(flow)));
        self.line(&Line::Finding(change));
    }

    pub fn show_probing(&self, (done, all): (usize, usize)) {
        self.status
            .iter()
            .for_each(|status| status.set_prefix(format!("probed {done} of {all}; ")));
    }

    pub fn verdict(&mut self, verdict: &Verdict) {
        self.status.take().iter().for_each(ProgressBar::finish_and_clear);
        match self.format {
            Format::Json => self.line(&Line::Verdict(verdict)),
            Format::Text => {
                let gap = if std::mem::replace(&mut self.has_verdict, true) { "\n" } else { "" };
                self.write(&format!("{gap}{}", text::verdict(verdict)));
            }
        }
    }

    pub fn line(&mut self, object: &impl Serialize) {
        if self.format == Format::Json {
            match serde_json::to_string(object) {
                Ok(line) => self.write(&(line + "\n")),
                Err(error) => self.error = Some(error.into()),
            }
        }
    }

    pub fn write(&mut self, text: &str) {
        if self.error.is_none() {
            let written = match (self.on_stderr, self.format) {
                (true, _) => anstream::stderr().write_all(text.as_bytes()),
                (false, Format::Text) => anstream::stdout().write_all(text.as_bytes()),
                (false, Format::Json) => io::stdout().write_all(text.as_bytes()),
            };
            self.error = written.err();
        }
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// A closed pipe is no error: the reader has all that it wanted.
    pub fn finish(self) -> Result<()> {
        let error = self.error.filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
        error.map_or(Ok(()), Err).context("cannot write the result")
    }
}
