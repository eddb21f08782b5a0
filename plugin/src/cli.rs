//! The command line.

use std::{fs::File, path::PathBuf};

use clap::{Args, Parser, Subcommand, ValueEnum};
use humantime::Duration;

use crate::name::{Name, Target};

/// Runs viptrace on a node, and brings back its verdict and its recording.
#[derive(Parser)]
#[command(
    name = "kubectl-viptrace",
    bin_name = "kubectl viptrace",
    version,
    after_help = "\
Exit status: 0 healthy, 1 a fault, 2 could not run, 3 no evidence either way.

Examples:
  kubectl viptrace check node/n1 --strict --wait 5m
  kubectl viptrace check --all-nodes -l pool=batch
  kubectl viptrace check shop/web-0 --to shop/db --backends
  kubectl viptrace trace web-0 -n shop --duration 20s -- --proto udp
  kubectl viptrace check deploy/web -n shop --to svc/db
  kubectl viptrace status
  kubectl viptrace report node/n1 --last 30m -o html > n1.html"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub access: Access,
}

#[derive(Subcommand)]
pub enum Command {
    /// Probe the Services from a pod, a node or every node, then give the verdict
    Check {
        /// The client: POD, NAMESPACE/POD, deploy/NAME, ds/NAME, sts/NAME or node/NAME
        #[arg(required_unless_present = "all_nodes")]
        target: Option<Target>,
        /// Check every node, and compare them
        #[arg(long, conflicts_with_all = ["target", "backends", "also", "baseline"])]
        all_nodes: bool,
        /// Only Nodes with these labels
        #[arg(short = 'l', long, value_name = "SELECTOR", conflicts_with = "target")]
        selector: Option<String>,
        /// Check this many nodes at a time, up to 64
        #[arg(long, value_name = "N", default_value_t = 8, conflicts_with = "target", value_parser = clap::value_parser!(u8).range(1..=64))]
        parallel: u8,
        #[command(flatten)]
        check: CheckOptions,
        #[command(flatten)]
        options: Options,
    },
    /// Follow a pod's or a node's flows, then give the verdict
    Trace {
        /// The client: POD, NAMESPACE/POD, deploy/NAME, ds/NAME, sts/NAME or node/NAME
        target: Target,
        /// End after this long, unless Ctrl-C comes first
        #[arg(long, value_name = "D", default_value = "1h")]
        duration: Duration,
        #[command(flatten)]
        options: Options,
    },
    /// Show every monitor's published verdict, and point out the odd node
    Status {
        /// Only Nodes with these labels
        #[arg(short = 'l', long, value_name = "SELECTOR")]
        selector: Option<String>,
        /// A node whose monitor has not written for this long is unknown
        #[arg(long, value_name = "D", default_value = "5m")]
        stale_after: Duration,
        /// The form of the result
        #[arg(short, long, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Bring back the end of a node's flight recording, and give its verdict
    Report(Report),
    /// Write the man pages in a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
}

#[derive(Args)]
#[command(next_help_heading = "As for kubectl")]
pub struct Access {
    /// The cluster's credentials
    #[arg(long, value_name = "FILE", global = true)]
    pub kubeconfig: Option<String>,
    /// The context to use
    #[arg(long, value_name = "NAME", global = true)]
    pub context: Option<String>,
    /// The namespace of a pod, workload or Service that is named without one
    #[arg(short, long, value_name = "NAME", global = true)]
    pub namespace: Option<Name>,
}

#[derive(Clone, Copy, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    Text,
    /// One object a line
    Json,
}

#[derive(Args)]
pub struct CheckOptions {
    /// Repeat until the node is healthy, for at most this long
    #[arg(long, value_name = "D")]
    pub wait: Option<Duration>,
    /// Exit with 3 if no pod was probed from, a family was not tested, the rules were not audited, or a proxy or CNI pod there is not Ready
    #[arg(long)]
    pub strict: bool,
    /// Compare with this earlier recording, and exit with 1 if anything that worked then fails now
    #[arg(long, value_name = "FILE", value_parser = readable_file)]
    pub baseline: Option<PathBuf>,
    /// Also probe one ready endpoint on every other node, directly
    #[arg(long, conflicts_with = "to")]
    pub peers: bool,
}

fn readable_file(text: &str) -> Result<PathBuf, String> {
    let kind =
        File::open(text).and_then(|file| file.metadata()).map_err(|error| error.to_string())?;
    kind.is_file().then(|| text.into()).ok_or("it is not a file".into())
}

#[derive(Args)]
pub struct Report {
    /// node/NAME, or a pod on that node
    pub target: Target,
    /// How far to go back from the recording's end
    #[arg(long, value_name = "D", default_value = "30m")]
    pub last: Duration,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json", "html", "pcapng"])]
    pub output: String,
    /// The monitor's --record-dir, as a path on the node [default: where the chart's monitor has it]
    #[arg(long, value_name = "DIR")]
    pub flight_dir: Option<String>,
    /// Save the recording here
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub record_dir: PathBuf,
    /// More options for `viptrace report`
    #[arg(last = true, value_name = "MORE")]
    pub more: Vec<String>,
    #[command(flatten)]
    pub pod: PodOptions,
}

#[derive(Args)]
pub struct Options {
    /// The destination: namespace/service, svc/NAME, pod/NAME, a DNS name, an address or a CIDR, each with an optional :port; or :PORT alone
    #[arg(long, value_name = "DST")]
    pub to: Option<String>,
    /// Record on the nodes of that Service's backends too, and join the recordings
    #[arg(long, requires = "to")]
    pub backends: bool,
    /// Record on this node, or this pod's node, too, and join the recordings
    #[arg(long, value_name = "TARGET")]
    pub also: Vec<Target>,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Format,
    /// Save the recordings here
    #[arg(long, value_name = "DIR", default_value = ".")]
    pub record_dir: PathBuf,
    /// More options for viptrace on the client's node
    #[arg(last = true, value_name = "MORE")]
    pub more: Vec<String>,
    #[command(flatten)]
    pub pod: PodOptions,
}

#[derive(Args)]
#[command(next_help_heading = "The tracer's pod")]
pub struct PodOptions {
    /// viptrace's image
    #[arg(long, env = "VIPTRACE_IMAGE", default_value = concat!("localhost/viptrace:", env!("CARGO_PKG_VERSION")))]
    pub image: String,
    /// A Secret in the pod's namespace to pull it with
    #[arg(long, value_name = "NAME")]
    pub image_pull_secret: Vec<Name>,
    /// A namespace that admits privileged pods
    #[arg(long, value_name = "NAME", env = "VIPTRACE_NAMESPACE", default_value = "kube-system")]
    pub pod_namespace: Name,
    /// Give up if it is not running by then
    #[arg(long, value_name = "D", default_value = "2m")]
    pub start_timeout: Duration,
}
