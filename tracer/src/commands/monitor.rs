//! `viptrace monitor`

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tracer_core::model::mode::Mode;

use super::{
    Exit,
    flows::{FilterOptions, VerdictOptions},
    options::{NodeOptions, ProbeFlags, duration},
};
use crate::{
    output::{Format, Printer, publish::Publisher},
    record::{FlightFolder, Recorder},
    run::{Auditing, Daemon, Probing, Rounds, Session, Until},
};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);

const EXAMPLES: &str = "\
Examples:
  # Serve Prometheus on every address, and write the Node condition
  viptrace monitor --listen :9477 --publish

  # Keep state and a flight recording on the node
  viptrace monitor --state-dir /var/lib/viptrace --record-dir /var/log/viptrace";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Monitor {
    /// Serve /v1/verdict, /metrics, /healthz and /readyz here; :PORT for every address; repeat it for several
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9477", value_parser = listen_address)]
    listen: Vec<SocketAddr>,
    /// Judge the last so much time, from 1s to 1h
    #[arg(long, value_name = "D", default_value = "60s", value_parser = period)]
    window: Duration,
    /// End after this long [default: until a signal]
    #[arg(long, value_name = "D", value_parser = duration)]
    duration: Option<Duration>,
    /// Write the verdict as a Node condition, and its changes as Events
    #[arg(long)]
    publish: bool,
    /// Keep failures, examples and node changes here, for `viptrace report`
    #[arg(long, value_name = "DIR")]
    record_dir: Option<PathBuf>,
    /// Remove the oldest recordings there to stay under this size
    #[arg(long, value_name = "SIZE", default_value = "100MB", requires = "record_dir")]
    record_size: ByteSize,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    verdict: VerdictOptions,
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    probes: ProbeFlags,
    /// Probe the API and DNS Services this often [default: 5s, or half of a shorter window]
    #[arg(long, value_name = "D", value_parser = period)]
    probe_interval: Option<Duration>,
    /// Send no probes; an idle node is then unknown
    #[arg(long, conflicts_with = "probe_interval")]
    no_probe: bool,
    /// Do not probe endpoints on other nodes, a few nodes at a time
    #[arg(long)]
    no_peers: bool,
    /// Do not compare the node's Service rules with the cluster's
    #[arg(long)]
    no_audit: bool,
}

fn period(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(3600);
    Some(duration(text)?)
        .filter(|period| allowed.contains(period))
        .ok_or("expected 1s to 1h".into())
}

/// Brackets may hold either family, so that a manifest can write `[$(HOST_IP)]:9477`.
fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let parse = || {
        let (host, port) = text.rsplit_once(':')?;
        let ip = match host.trim_matches(['[', ']']) {
            "" => Ipv6Addr::UNSPECIFIED.into(),
            "localhost" => IpAddr::from([127, 0, 0, 1]),
            host => host.parse().ok()?,
        };
        Some(SocketAddr::new(ip, port.parse().ok()?))
    };
    parse().ok_or("expected an address and port, such as 127.0.0.1:9477 or :9477")
}

impl Monitor {
    pub async fn run(self) -> Result<Exit> {
        let interval = self.probe_interval.unwrap_or(PROBE_INTERVAL.min(self.window / 2));
        ensure!(
            interval < self.window,
            "--probe-interval must be shorter than --window, or an idle node would keep turning unknown"
        );
        let mut daemon = Daemon::listen(&self.listen)?;
        let folder =
            self.record_dir.map(|path| FlightFolder::create(path, self.record_size)).transpose()?;
        let snaplen = folder.as_ref().map(|_| 0);
        let node = self
            .node
            .open(
                &FilterOptions::judged_by(self.verdict),
                None,
                snaplen,
                Mode::Monitor { window: self.window },
            )
            .await?;
        if self.publish {
            let access = node.follower.source.access.clone();
            let access =
                access.context("--publish needs the API: run it in a pod, or pass --kubeconfig")?;
            daemon.publisher = Some(Publisher::start(access, node.run().node.clone())?);
        }
        let probing = (!self.no_probe).then(|| {
            Probing::new(&node, self.probes.options(&node, !self.no_peers), Rounds::Every(interval))
        });
        let auditing = (!self.no_audit).then(|| Auditing::start(&node)).transpose()?;
        let recorder = folder.map(Recorder::in_folder);
        let printer = Printer::new(self.output);
        let session = Session { node, printer, recorder, probing, auditing, daemon: Some(daemon) };
        Ok(Exit::by_status(
            session.run(Until { duration: self.duration, ..Until::default() }).await?.status,
        ))
    }
}
