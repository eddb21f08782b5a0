//! Shows flows and verdicts. Results go to stdout, and everything else to stderr.

mod flow_lines;
mod gate;
pub mod html;
pub mod http;
mod live;
pub mod log;
mod measures;
pub mod metrics;
pub mod one_per_packet;
pub mod pcapng;
pub mod publish;
mod text;

use std::{
    io::{self, BufWriter, IsTerminal, Stdout, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
pub use live::LivePrinter;
use serde::Serialize;
use tracer_core::model::{
    report::{FindingChange, FlowReport, Start, Transition, Verdict},
    text::is_unprintable,
};
pub use tracer_fleet::{Page, printable};

use self::flow_lines::FlowLines;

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

/// Escapes the characters that JSON allows as they are, and that a terminal would obey.
fn escape_for_terminal(json: String) -> String {
    // JSON has already escaped the control characters below the space.
    if json.is_ascii() && !json.contains('\x7f') {
        return json;
    }
    let escape = |letter: char| match is_unprintable(letter) {
        true => format!("\\u{:04x}", u32::from(letter)),
        false => letter.into(),
    };
    json.chars().map(escape).collect()
}

fn json_line(object: &impl Serialize) -> io::Result<String> {
    const ROOM_FOR_A_FLOW: usize = 1024;
    let mut bytes = Vec::with_capacity(ROOM_FOR_A_FLOW);
    serde_json::to_writer(&mut bytes, object)?;
    Ok(escape_for_terminal(String::from_utf8(bytes).map_err(io::Error::other)?) + "\n")
}

pub struct Printer {
    format: Format,
    /// Set when stdout carries a recording.
    on_stderr: bool,
    /// The lines of JSON that have not been flushed. A pipe takes so many bytes in one piece.
    json: BufWriter<Stdout>,
    /// Drawn only on a terminal.
    status: Option<ProgressBar>,
    /// Set if each flow gets a line of text.
    flow_lines: Option<FlowLines>,
    flows: u64,
    failed: u64,
    /// Whether a verdict needs a blank line before it.
    has_text: bool,
    error: Option<io::Error>,
}

impl Printer {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            on_stderr: false,
            json: BufWriter::with_capacity(nix::libc::PIPE_BUF, io::stdout()),
            status: None,
            flow_lines: None,
            flows: 0,
            failed: 0,
            has_text: false,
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

    /// Has it print a line for each flow, as JSON always does.
    pub fn with_flow_lines(self) -> Self {
        Self { flow_lines: (self.format == Format::Text).then(FlowLines::default), ..self }
    }

    pub fn start(&mut self, start: &Start) {
        self.line(&Line::Start(start));
        if let Some(status) = &self.status {
            if self.format == Format::Text {
                to_stderr(&format!(
                    "tracing on {} with hooks {}; {}Ctrl-C gives the verdict",
                    start.node,
                    itertools::join(&start.hooks, ", "),
                    if self.flow_lines.is_some() { "times are UTC; " } else { "" }
                ));
            }
            if !status.is_hidden() {
                status.enable_steady_tick(Duration::from_millis(120));
            }
        }
    }

    pub fn flow(&mut self, flow: &Arc<FlowReport>) {
        self.line(&Line::Flow(flow));
        let lines = self.flow_lines.as_mut().and_then(|it| it.add(flow.clone(), Instant::now()));
        self.write_above_status(&lines.unwrap_or_default());
        self.flows += 1;
        self.failed += u64::from(flow.outcome.is_failure());
        if let Some(status) = self.status.as_ref().filter(|status| !status.is_hidden()) {
            let last = printable(&format!("{} {}", flow.outcome, text::route(flow)));
            status
                .set_message(format!("{} flows, {} failed; last: {last}", self.flows, self.failed));
        }
    }

    /// Prints the counts of repeated flows that are due, or all if the run `has_ended`.
    pub fn show_repeats(&mut self, has_ended: bool) {
        let lines = self.flow_lines.as_mut().map(|it| it.due(Instant::now(), has_ended));
        self.write_above_status(&lines.unwrap_or_default());
    }

    fn write_above_status(&mut self, text: &str) {
        if !text.is_empty() {
            self.has_text = true;
            self.status.clone().unwrap_or_else(ProgressBar::hidden).suspend(|| self.write(text));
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
        self.show_repeats(true);
        self.status.take().iter().for_each(ProgressBar::finish_and_clear);
        match self.format {
            Format::Json => self.line(&Line::Verdict(verdict)),
            Format::Text => {
                let gap = if std::mem::replace(&mut self.has_text, true) { "\n" } else { "" };
                self.write(&format!("{gap}{}", text::verdict(verdict)));
            }
        }
    }

    pub fn line(&mut self, object: &impl Serialize) {
        if self.format == Format::Json {
            match json_line(object) {
                Ok(line) => self.write(&line),
                Err(error) => self.error = Some(error),
            }
        }
    }

    pub fn write(&mut self, text: &str) {
        if self.error.is_none() {
            let written = match (self.on_stderr, self.format) {
                (true, _) => anstream::stderr().write_all(text.as_bytes()),
                (false, Format::Text) => anstream::stdout().write_all(text.as_bytes()),
                (false, Format::Json) => self.json.write_all(text.as_bytes()),
            };
            self.error = written.err();
        }
    }

    pub fn flush(&mut self) {
        if self.error.is_none() {
            self.error = self.json.flush().err();
        }
    }

    pub fn has_failed(&self) -> bool {
        self.error.is_some()
    }

    /// A closed pipe is no error: the reader has all that it wanted.
    pub fn finish(mut self) -> Result<()> {
        self.flush();
        let error = self.error.filter(|error| error.kind() != io::ErrorKind::BrokenPipe);
        error.map_or(Ok(()), Err).context("cannot write the result")
    }
}
