//! `viptrace status`

use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use kube::api::ListParams;
use tracer_fleet::{Fleet, NodeObject, NodeResult};

use super::{
    Exit,
    options::{ApiOptions, duration},
};
use crate::{
    cluster::{
        self, Kind,
        access::{self, Access},
        request,
    },
    output::{Format, Printer},
};

/// The longest wait for a server that has too many requests.
const PATIENCE: Duration = Duration::from_secs(60);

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
        let fleet = Fleet::new(read_all(&access, self.selector, self.stale_after).await?);
        let mut printer = Printer::new(self.output);
        fleet.lines().for_each(|line| printer.line(&line));
        if self.output == Format::Text {
            printer.write(&fleet.text());
        }
        printer.finish()?;
        Ok(Exit::by_status(fleet.status()))
    }
}

/// What was last published on each Node that has these labels.
async fn read_all(
    access: &Access,
    label_selector: Option<String>,
    stale_after: Duration,
) -> Result<Vec<NodeResult>> {
    let reach = |error| anyhow!("cannot reach the API server: {}", access::reason(&error));
    let client = access.connect().await.map_err(reach)?.client;
    let (wanted, began) = (ListParams { label_selector, ..ListParams::default() }, Instant::now());
    loop {
        let read = move |node: NodeObject| Some(node.published(SystemTime::now(), stale_after));
        match cluster::list(&client, Kind::Node, wanted.clone(), read).await {
            Ok(listed) => return Ok(listed.items),
            Err(error) => match request::wait_asked_by(&error) {
                Some(wait) if began.elapsed() + wait < PATIENCE => tokio::time::sleep(wait).await,
                _ => bail!("cannot list Nodes: {}", access::reason(&error)),
            },
        }
    }
}
