//! `viptrace check`

use std::time::Duration;

use anyhow::Result;
use tracer_core::model::{mode::Mode, report::Verdict};

use super::{
    Exit,
    options::{FilterOptions, NodeOptions, OutputOptions, ProbeFlags, duration},
};
use crate::run::{Auditing, Probing, Rounds, Session, Until};

const EXAMPLES: &str = "\
Examples:
  # Probe every Service, from a pod and from the host
  viptrace check

  # Probe each backend of one Service, from one pod
  viptrace check --from shop/web-0 --to shop/db:5432

  # Gate an upgrade: exit with 0 once the node is healthy
  viptrace check --wait 5m

  # On a node that cannot reach the API
  viptrace check --cluster cluster.json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Check {
    /// Repeat until the node is healthy, for at most this long
    #[arg(long, value_name = "D", value_parser = duration)]
    wait: Option<Duration>,
    /// Do not compare the node's Service rules with the cluster's
    #[arg(long)]
    no_audit: bool,
    #[command(flatten)]
    flows: FilterOptions,
    #[command(flatten)]
    output: OutputOptions,
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    probes: ProbeFlags,
}

impl Check {
    pub async fn run(self) -> Result<Exit> {
        // One dead backend must not stop every node's upgrade, unless it is the one asked about.
        let exit: fn(&Verdict) -> Exit = if self.flows.to.is_some() {
            Exit::by_findings
        } else {
            |verdict| Exit::by_status(verdict.status)
        };
        let node = self.node.open(&self.flows, None, self.output.snaplen(), Mode::Trace).await?;
        let rounds = self.wait.map_or(Rounds::One, |limit| Rounds::Until {
            limit,
            is_over: Box::new(move |verdict| exit(verdict) == Exit::Healthy),
        });
        let probing = Probing::new(&node, self.probes.options(), rounds);
        let auditing = (!self.no_audit).then(|| Auditing::start(&node)).transpose()?;
        let session = Session { auditing, ..self.output.session(node, Some(probing))? };
        Ok(exit(&session.run(Until { probes_done: true, ..Until::default() }).await?))
    }
}
