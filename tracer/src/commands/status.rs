//! `viptrace status`

use std::time::Duration;

use anyhow::{Context, Result};

use super::{
    Exit,
    options::{ApiOptions, duration},
};
use crate::output::{Format, Printer, fleet::Fleet, publish};

const EXAMPLES: &str = "\
Examples:
  # Compare all nodes
  viptrace status

  # Compare one pool, for a script
  viptrace status -l pool=batch -o json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Status {
    /// Only Nodes with these labels, as for kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    selector: Option<String>,
    /// A node whose monitor has not written for this long is unknown
    #[arg(long, value_name = "D", default_value = "5m", value_parser = duration)]
    stale_after: Duration,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    api: ApiOptions,
}

impl Status {
    pub async fn run(self) -> Result<Exit> {
        let access = self.api.access().await?;
        let access = access.context("no cluster to ask: pass --kubeconfig, or set KUBECONFIG")?;
        let fleet = Fleet::new(
            publish::read_all(&access, self.selector.as_deref()).await?,
            self.stale_after,
        );
        let mut printer = Printer::new(self.output);
        fleet.comparisons.iter().for_each(|comparison| printer.line(comparison));
        fleet.rows.iter().for_each(|row| printer.line(row));
        if self.output == Format::Text {
            printer.write(&fleet.text());
        }
        printer.finish()?;
        Ok(fleet
            .rows
            .iter()
            .map(|row| Exit::by_status(row.status))
            .min()
            .unwrap_or(Exit::NoEvidence))
    }
}
