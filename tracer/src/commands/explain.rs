//! `viptrace explain`

use anyhow::{Context, Result};
use strum::VariantArray;
use tracer_core::model::cause::Cause;

use super::{Exit, flows};
use crate::output::{Format, Printer};

const CAUSES: &str = include_str!("../../../docs/causes.md");

const EXAMPLES: &str = "\
Examples:
  # What it looks like, how to confirm it, and how to mend it
  viptrace explain vip_not_translated";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Explain {
    /// A cause's code, as a finding or an alert gives it
    #[arg(value_parser = flows::cause)]
    cause: Option<Cause>,
}

impl Explain {
    pub fn run(self) -> Result<Exit> {
        let row = |cause: &Cause| format!("{:<24} scope {}\n", cause.to_string(), cause.scope());
        let text = match self.cause {
            Some(cause) => format!("{cause}\n{}", section(cause).context("the manual lacks it")?),
            None => Cause::VARIANTS.iter().map(row).collect(),
        };
        let mut printer = Printer::new(Format::Text);
        printer.write(&text);
        printer.finish().map(|()| Exit::Healthy)
    }
}

/// The text from a cause's heading to the next heading.
fn section(cause: Cause) -> Option<&'static str> {
    CAUSES.split_once(&format!("\n### `{cause}`\n"))?.1.split("\n##").next()
}
