//! `kubectl viptrace` runs viptrace on a node, and brings back its verdict and its recording.
//!
//! Every request goes through the user's own `kubectl`, with its contexts and credential plugins.

mod cli;
mod cluster;
mod destination;
mod fleet;
mod flight;
mod kubectl;
mod name;
mod pod;
mod probe_pod;
mod recordings;
mod remote;
mod session;
mod state;
mod terminal;
mod tracer_pod;
mod workload;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use crate::{
    cli::{Cli, Command, Options},
    kubectl::Kubectl,
    remote::Exit,
    session::{Job, Session},
};

fn main() -> ExitCode {
    let exit = run(Cli::parse()).unwrap_or_else(|error| {
        terminal::say(&format!("kubectl viptrace: {error:#}"));
        Exit::COULD_NOT_RUN
    });
    exit.into()
}

fn run(cli: Cli) -> Result<Exit> {
    terminal::catch_interrupts()?;
    let kubectl = &Kubectl::new(&cli.access);
    let on_one_node = |job, options: Options, target| {
        recordings::check_folder(&options.record_dir)?;
        let place = cluster::locate(kubectl, &target)?;
        Session::new(kubectl, &job, &options, place.pod.as_ref())?.run(place)
    };
    match cli.command {
        Command::Check { target: Some(target), check, options, .. } => {
            on_one_node(Job::Check(check), options, target)
        }
        Command::Check { selector, parallel, check, options, .. } => fleet::check(
            kubectl,
            &Job::Check(check),
            &options,
            selector.as_deref(),
            parallel.into(),
        ),
        Command::Trace { target, duration, options } => {
            on_one_node(Job::Trace { duration: *duration }, options, target)
        }
        Command::Status { selector, stale_after, output } => {
            fleet::status(kubectl, selector.as_deref(), *stale_after, output)
        }
        Command::Report(options) => flight::report(kubectl, &options),
        Command::Man { folder } => clap_mangen::generate_to(Cli::command(), &folder)
            .map(|()| Exit::HEALTHY)
            .with_context(|| format!("cannot write man pages in {}", folder.display())),
    }
}
