//! The command line: a file for each subcommand, and wiring only.

mod baseline;
mod check;
mod client;
mod destination;
mod doctor;
mod explain;
mod flows;
mod manual;
mod monitor;
mod names;
mod options;
mod outside;
mod remote;
mod report;
mod status;
mod thresholds;
mod trace;

use std::path::PathBuf;

use anyhow::Result;
use clap::{ArgAction, Parser, Subcommand};
use tracer_core::model::{
    cause::Cause,
    report::{Status, Verdict},
};

/// Follows packets from pods to Service VIPs, and says why they fail.
#[derive(Parser)]
#[command(
    name = "viptrace",
    version,
    after_help = "\
Exit status: 0 healthy, 1 a fault, 2 could not run, 3 no evidence either way.

Examples:
  viptrace check                    # on the node: probe every Service
  viptrace trace --from shop/web-0  # on the node: watch one pod
  viptrace status                   # anywhere: compare the monitors"
)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log more; twice adds each packet and handshake that the kernel programs report
    #[arg(short, long, action = ArgAction::Count, global = true)]
    pub verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Follow flows hop by hop, then give the verdict
    Trace(trace::Trace),
    /// Probe the Services and audit their rules, then give the verdict
    Check(check::Check),
    /// Judge the node continuously, and serve its verdict and metrics
    Monitor(monitor::Monitor),
    /// Replay recordings, of one node or several, without root
    Report(report::Report),
    /// Show every node's published verdict, and point out the odd one
    Status(status::Status),
    /// Say what can and cannot be seen here, and what would fix that
    Doctor(doctor::Doctor),
    /// Print the manual's section on a cause, or list the causes
    Explain(explain::Explain),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages in a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
    /// The steps of `kubectl viptrace` in its pod
    #[command(hide = true, subcommand)]
    Remote(remote::Remote),
}

/// The exit statuses, in the order in which they take precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    CouldNotRun,
    Fault,
    NoEvidence,
    Healthy,
}

impl Exit {
    pub fn code(self) -> u8 {
        match self {
            Self::Healthy => 0,
            Self::Fault => 1,
            Self::CouldNotRun => 2,
            Self::NoEvidence => 3,
        }
    }

    /// The status of a run for which any finding that names a cause is a fault.
    fn by_findings(verdict: &Verdict) -> Self {
        let has_cause = verdict.findings.iter().any(|finding| finding.cause != Cause::Unexplained);
        if has_cause { Self::Fault } else { Self::by_status(verdict.status) }
    }

    /// The status of a run that has a baseline. What has ceased to work is a fault, whatever its scope.
    fn by_baseline(verdict: &Verdict) -> Option<Self> {
        let has_regressed = !verdict.baseline.as_ref()?.regressed.is_empty();
        Some(if has_regressed { Self::Fault } else { Self::by_status(verdict.status) })
    }

    /// The status of a run for which only the node's own faults count.
    fn by_status(status: Status) -> Self {
        match status {
            Status::Broken | Status::Degraded => Self::Fault,
            Status::Unknown => Self::NoEvidence,
            Status::Healthy => Self::Healthy,
        }
    }
}

impl Cli {
    pub async fn run(self) -> Result<Exit> {
        match self.command {
            Command::Trace(command) => command.run().await,
            Command::Check(command) => command.run().await,
            Command::Monitor(command) => command.run().await,
            Command::Status(command) => command.run().await,
            Command::Report(command) => command.run(),
            Command::Doctor(command) => command.run().await,
            Command::Explain(command) => command.run(),
            Command::Completions { shell } => manual::completions(shell),
            Command::Man { folder } => manual::man_pages(&folder),
            Command::Remote(command) => command.run().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_example_parses_and_fits_a_narrow_terminal() {
        let top = Cli::command();
        let pages = top.get_subcommands().chain([&top]).filter_map(|page| page.get_after_help());
        let pages = Vec::from_iter(pages.map(ToString::to_string));
        assert_eq!(pages.len(), 8);
        for line in pages.iter().flat_map(|page| page.lines()) {
            assert!(line.len() < 80, "{line}");
            if let Some(command) = line.split(['#', '>']).next().filter(|c| c.contains("viptrace "))
            {
                assert!(Cli::try_parse_from(command.split_whitespace()).is_ok(), "{line}");
            }
        }
    }
}
