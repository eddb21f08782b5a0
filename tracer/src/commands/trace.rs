//! `viptrace trace`

use std::time::Duration;

use anyhow::Result;
use tracer_core::model::mode::Mode;

use super::{
    Exit,
    flows::FilterOptions,
    options::{NodeOptions, OutputOptions, ProbeFlags, duration},
};
use crate::run::{Probing, Rounds, Session, Until};

const EXAMPLES: &str = "\
Examples:
  # Watch one pod for 20 seconds
  viptrace trace --from shop/web-0 --duration 20s

  # Watch one Service until Ctrl-C, and keep a recording
  viptrace trace --to default/kubernetes -w n1.vtr

  # Watch a Deployment's calls to a host outside the cluster
  viptrace trace -n shop --from deploy/web --to api.example.com:443

  # Watch calls to NodePorts from other machines
  viptrace trace --from external --count 10";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Trace {
    /// Send probes too; the run ends with them unless --duration is given
    #[arg(long)]
    probe: bool,
    /// End after this long, such as 500ms, 10s or 5m [default: until Ctrl-C]
    #[arg(long, value_name = "D", value_parser = duration)]
    duration: Option<Duration>,
    /// End once this many flows have an outcome
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    #[command(flatten)]
    flows: FilterOptions,
    #[command(flatten)]
    output: OutputOptions,
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    probes: ProbeFlags,
}

impl Trace {
    pub async fn run(self) -> Result<Exit> {
        let node =
            self.node.open(&self.flows, self.count, self.output.snaplen(), Mode::Trace).await?;
        let probing =
            self.probe.then(|| Probing::new(&node, self.probes.options(&node, false), Rounds::One));
        let until = Until {
            duration: self.duration,
            count: self.count,
            probes_done: self.duration.is_none(),
            must_finish: false,
        };
        let session = self.output.session(node, probing)?;
        let session = Session { printer: session.printer.with_flow_lines(), ..session };
        Ok(Exit::by_findings(&session.run(until).await?))
    }
}
