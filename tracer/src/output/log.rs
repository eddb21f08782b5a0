//! The log on stderr. A thread writes it, so that a reader that has stopped holds nothing up.

use std::{
    io::{self, Write},
    sync::OnceLock,
};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::printable;
use crate::outbox::{Items, Outbox, STALL};

/// The log target of a monitor's messages that are shown without `-v`.
pub const ALWAYS_SHOWN: &str = "viptrace::always";
const MOST_WAITING: u64 = 1 << 14;

static LINES: OnceLock<Outbox<Vec<u8>>> = OnceLock::new();

/// Queues what is written to it. The subscriber writes each event in one call.
struct Queue;

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LINES.get().iter().for_each(|lines| lines.offer(line.into()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `verbose` is the number of times that `-v` was given.
pub fn start(verbose: u8) -> io::Result<()> {
    let level = match verbose {
        0 => LevelFilter::WARN,
        1 => LevelFilter::INFO,
        _ => LevelFilter::DEBUG,
    };
    let lines = Outbox::start(MOST_WAITING, write_lines)?;
    LINES.get_or_init(|| lines);
    let targets = Targets::new()
        .with_default(level.min(LevelFilter::WARN))
        .with_targets([
            ("viptrace", level),
            ("viptrace_programs", level),
            (ALWAYS_SHOWN, LevelFilter::INFO),
        ])
        // Their errors come back to us, and their debug logs would bury the kernel programs'.
        .with_targets([("aya", LevelFilter::ERROR), ("kube", LevelFilter::OFF)]);
    tracing_subscriber::fmt()
        .with_max_level(level.max(LevelFilter::INFO))
        .with_writer(|| Queue)
        .with_target(verbose > 1)
        .log_internal_errors(false)
        .finish()
        .with(targets)
        .init();
    Ok(())
}

/// A closed stderr must not end the run, so errors are ignored.
fn write_lines(lines: Items<Vec<u8>>) {
    let mut said = 0;
    for line in lines {
        let _ = anstream::stderr().write_all(&line);
        let total = dropped_lines();
        if let more @ 1.. = total - std::mem::replace(&mut said, total) {
            super::to_stderr(&format!(
                "{more} lines of this log were dropped: nobody was reading it"
            ));
        }
    }
}

pub fn dropped_lines() -> u64 {
    LINES.get().map_or(0, Outbox::dropped)
}

/// Writes the rest of the log, and after it the error that ended the run, if there was one.
pub async fn finish(error: Option<&anyhow::Error>) {
    let Some(lines) = LINES.get() else { return };
    if let Some(error) = error {
        lines.push((printable(&format!("viptrace: {error:#}")) + "\n").into());
    }
    lines.flush(STALL).await;
}
