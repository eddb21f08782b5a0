//! viptrace follows packets from pods to Service VIPs, and says why they fail.

mod audit;
mod background;
mod capture;
mod cluster;
mod commands;
mod gzip;
mod host;
mod outbox;
mod output;
mod probe;
mod record;
mod run;

use std::process::ExitCode;

use clap::Parser;

use crate::{
    commands::{Cli, Exit},
    output::log,
};

#[global_allocator]
static ALLOCATOR: host::memory::Allocator = host::memory::Allocator;

fn main() -> ExitCode {
    let cli = Cli::parse();
    host::resolver::use_only_built_in_modules();
    let exit = match log::start(cli.verbose).and_then(|()| background::runtime()) {
        Ok(runtime) => runtime.block_on(async {
            let result = cli.run().await;
            log::finish(result.as_ref().err()).await;
            result.unwrap_or(Exit::CouldNotRun)
        }),
        Err(error) => {
            output::to_stderr(&format!("viptrace: cannot start: {error}"));
            Exit::CouldNotRun
        }
    };
    ExitCode::from(exit.code())
}
