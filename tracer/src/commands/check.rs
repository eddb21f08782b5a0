//! `viptrace check`

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use tracer_core::model::{mode::Mode, observation::Observation, report::Verdict};
use tracer_fleet::VerdictSummary;

use super::{
    Exit,
    baseline::Baselines,
    flows::FilterOptions,
    options::{NodeOptions, OutputOptions, ProbeFlags, duration},
};
use crate::{
    output::{Format, Printer},
    run::{Auditing, Probing, Rounds, Session, Until},
};

const EXAMPLES: &str = "\
Examples:
  # Probe every Service, from a pod and from the host
  viptrace check

  # Probe each backend of one Service, from one pod
  viptrace check --from shop/web-0 --to shop/db:5432

  # Gate an upgrade: exit with 0 once the node is healthy
  viptrace check --strict --wait 5m --baseline before.vtr

  # Also test the path to every other node
  viptrace check --peers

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
    /// Exit with 3 if no pod was probed from, a family was not tested, the rules were not audited, or a proxy or CNI pod here is not Ready
    #[arg(long)]
    strict: bool,
    /// Compare with this earlier recording, and exit with 1 if anything that worked then fails now
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Also probe one ready endpoint on every other node, directly
    #[arg(long, conflicts_with_all = ["to", "proto"])]
    peers: bool,
    /// The kubelet's words about the plugin's pod to probe from, which got no network
    #[arg(long, value_name = "TEXT", hide = true)]
    pod_without_network: Option<String>,
    /// End with a line of JSON, by which the plugin compares this node with others
    #[arg(long, hide = true)]
    summary: bool,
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
        let has_target = self.flows.to.is_some();
        let baselines = self.baseline.as_deref().map(Baselines::read).transpose()?;
        let mut node =
            self.node.open(&self.flows, None, self.output.snaplen(), Mode::Trace).await?;
        let baseline = baselines.map(|all| all.of(&node.run().node)).transpose()?;
        node.instructions.extend(self.strict.then_some(Observation::Strict));
        node.instructions.extend(baseline.map(Observation::Baseline));
        node.instructions.extend(self.pod_without_network.map(Observation::PodWithoutNetwork));
        let rounds = self.wait.map_or(Rounds::One, |limit| Rounds::Until {
            limit,
            is_over: Box::new(move |verdict| exit(verdict, has_target) == Exit::Healthy),
        });
        let probing = Probing::new(&node, self.probes.options(&node, self.peers), rounds);
        let auditing = (!self.no_audit).then(|| Auditing::start(&node)).transpose()?;
        let session = Session { auditing, ..self.output.session(node, Some(probing))? };
        let must_finish = self.strict || self.summary || self.baseline.is_some();
        let verdict =
            session.run(Until { probes_done: true, must_finish, ..Until::default() }).await?;
        if self.summary {
            let mut printer = Printer::new(Format::Json);
            printer.line(&VerdictSummary::whole(&verdict));
            printer.finish()?;
        }
        Ok(exit(&verdict, has_target))
    }
}

/// One dead backend must not stop every node's upgrade, unless it is what the user asked about.
fn exit(verdict: &Verdict, has_target: bool) -> Exit {
    match Exit::by_baseline(verdict) {
        Some(exit) => exit,
        None if has_target => Exit::by_findings(verdict),
        None if verdict.probed_peers.iter().any(|peer| !peer.reached) => Exit::Fault,
        None => Exit::by_status(verdict.status),
    }
}
