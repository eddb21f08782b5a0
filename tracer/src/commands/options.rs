//! The options that several commands share, and what they set up.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, ensure};
use clap::Args;
use ipnet::IpNet;
use tracer_core::model::{
    cluster::Cluster,
    filter::Source,
    mode::Mode,
    observation::{Hook, Run},
};

use super::{
    flows::{Chosen, FilterOptions},
    names,
};
use crate::{
    capture::{self, TcMode},
    cluster::{self, PeerNodes, access::Access},
    host::{cgroups, cni},
    output::{Format, Printer},
    probe::ProbeOptions,
    record::Recorder,
    run::{Node, NodeConfig, Probing, Session},
};

fn hook(text: &str) -> Result<Hook, &'static str> {
    Hook::USUAL
        .into_iter()
        .find(|hook| hook.to_string() == text)
        .ok_or("expected cgroup, tc, drop or retransmit")
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write it like 500ms, 10s or 5m"))
}

fn rule_lag(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(600);
    Some(duration(text)?).filter(|lag| *lag <= LONGEST).ok_or("expected at most 10m".into())
}

#[derive(Args)]
pub struct ApiOptions {
    /// The cluster's credentials [default: $KUBECONFIG, ~/.kube/config, or the pod's ServiceAccount]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Reach the API here, such as https://192.0.2.10:6443, in place of its usual address
    #[arg(long, value_name = "URL", value_parser = server_url)]
    api_server: Option<hyper::Uri>,
}

impl ApiOptions {
    pub async fn access(self) -> Result<Option<Access>> {
        Access::find(self.kubeconfig.as_deref(), self.api_server).await
    }
}

fn server_url(text: &str) -> Result<hyper::Uri, &'static str> {
    let url = if text.contains("://") { text.parse() } else { format!("https://{text}").parse() };
    let is_http = |url: &hyper::Uri| matches!(url.scheme_str(), Some("http" | "https"));
    url.ok().filter(is_http).ok_or("expected a URL, such as https://192.0.2.10:6443")
}

#[derive(Args)]
#[command(next_help_heading = "The node and its cluster")]
pub struct NodeOptions {
    #[command(flatten)]
    api: ApiOptions,
    /// In place of the API: what `kubectl get nodes,pods,services,endpointslices,networkpolicies -A -o json` or `-o yaml` prints, a folder of such files, or - for stdin
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// The range of ClusterIPs; repeat it for each family
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    service_cidr: Vec<IpNet>,
    /// The cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", value_parser = dns_name)]
    cluster_domain: String,
    /// The time that the proxy may take to apply a change to a Service, up to 10m
    #[arg(long, value_name = "D", default_value = "15s", value_parser = rule_lag)]
    rule_lag: Duration,
    /// This node's name [default: the host name]
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: Option<String>,
    /// Watch only this subtree [default: all of cgroup v2]
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// Where the node's files are [default: /host if a root is mounted there, else /]
    #[arg(long, value_name = "DIR")]
    host_root: Option<PathBuf>,
    /// The CNI configuration folder [default: the usual ones under the host root]
    #[arg(long, value_name = "DIR")]
    cni_conf_dir: Option<PathBuf>,
    /// Save cluster state here, and use it when there is no other
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Also watch this uplink at XDP; attaching resets some NICs
    #[arg(long, value_name = "IFACE")]
    xdp: Vec<String>,
    /// How to attach at tc
    #[arg(long, value_name = "MODE", default_value = "auto")]
    tc_mode: TcMode,
    /// Do without this hook: cgroup, tc, drop or retransmit
    #[arg(long, value_name = "HOOK", value_delimiter = ',', value_parser = hook)]
    disable_hook: Vec<Hook>,
    /// The running kernel's BTF
    #[arg(long, value_name = "FILE", default_value = capture::KERNEL_BTF)]
    btf: PathBuf,
    /// An eBPF object to use in place of the built-in one
    #[arg(long, env = "VIPTRACE_OBJECT", hide = true)]
    object: Option<PathBuf>,
}

impl NodeOptions {
    /// Checks every name and path, then reads the node. Nothing is attached yet.
    pub async fn open(
        self,
        flows: &FilterOptions,
        count: Option<u64>,
        snaplen: Option<u16>,
        mode: Mode,
    ) -> Result<Node> {
        let node = match self.node.filter(|name| !name.is_empty()) {
            Some(name) => name,
            None => nix::unistd::gethostname()?.to_string_lossy().to_lowercase(),
        };
        let access = self.api.access().await?;
        let mut source =
            cluster::Source::new(self.cluster, access, self.service_cidr, self.state_dir)?;
        source.peer_nodes = mode.is_monitor().then(PeerNodes::default);
        let cluster = Cluster::new(source.load(&node)?);
        let more_pods = match flows.to.as_ref().and_then(|to| to.pod_name()) {
            Some(name) => source.pods_named(name).await,
            None => Vec::new(),
        };
        let context = source.access.as_ref().and_then(Access::namespace);
        let Chosen { filter, ignore, outside } =
            flows.choose(&cluster, context.as_deref(), &more_pods)?;
        self.xdp.iter().try_for_each(|interface| names::check_interface(interface))?;
        self.cgroup.as_deref().map(cgroups::check).transpose()?;

        let mounted = Some(Path::new("/host")).filter(|root| root.join("etc").is_dir());
        let host_root = self.host_root.unwrap_or_else(|| mounted.unwrap_or(Path::new("/")).into());
        ensure!(
            host_root.is_dir(),
            "--host-root {} is not a folder: give the place where the node's root is mounted",
            host_root.display()
        );

        let config = NodeConfig {
            cni_folders: self
                .cni_conf_dir
                .map_or_else(|| cni::usual_folders(&host_root), |folder| vec![folder]),
            host_root,
            cluster_domain: self.cluster_domain,
            rule_lag: self.rule_lag,
            thresholds: flows.thresholds(),
            capture: capture::Config {
                btf: self.btf,
                object: self.object,
                cgroup: (self.cgroup.map(|path| capture::Watched { path, is_named: true }))
                    .or_else(|| {
                        Some(capture::Watched { path: cgroups::find_root()?, is_named: false })
                    }),
                xdp: itertools::Itertools::unique(self.xdp.into_iter()).collect(),
                tc_mode: self.tc_mode,
                disabled: self.disable_hook,
                proto: filter.proto,
                snaplen,
                mode,
            },
        };
        let mut node = Node::open(
            Run { node, filter, ignore, count, ..Run::default() },
            cluster,
            source,
            config,
        )?;
        if matches!(node.run().filter.from, Some(Source::Netns(_))) {
            // Only now is it known how this kernel's namespaces are told apart.
            node.follower.run.filter.from = flows.client("")?;
        }
        if let Some(Source::Netns(netns)) = node.run().filter.from {
            let in_scope = netns == node.run().netns || node.host().pod_in(netns).is_some();
            ensure!(
                in_scope,
                "that network namespace has no veth to this node: run viptrace in the namespace that it is connected to"
            );
        }
        outside.iter().try_for_each(|name| name.aim(&mut node))?;
        Ok(node)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Probes")]
pub struct ProbeFlags {
    /// Also ask the resolvers for this name, such as one outside the cluster
    #[arg(long, value_name = "NAME", value_parser = dns_name)]
    dns_name: Vec<String>,
    /// Probes a second, at most
    #[arg(long, value_name = "N", default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rate: u32,
}

impl ProbeFlags {
    pub fn options(self, node: &Node, peers: bool) -> ProbeOptions {
        let api = format!("kubernetes.default.svc.{}", node.config.cluster_domain);
        ProbeOptions {
            dns_names: std::iter::once(api).chain(self.dns_name).collect(),
            rate: self.rate,
            peers,
        }
    }
}

fn dns_name(text: &str) -> Result<String, &'static str> {
    simple_dns::Name::new(text)
        .map(|_| text.into())
        .map_err(|_| "expected a DNS name, such as example.com")
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputOptions {
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Record the run for `viptrace report`; - for stdout, with the result on stderr
    #[arg(short, long, value_name = "FILE")]
    write: Option<PathBuf>,
    /// Overwrite the recording if it exists
    #[arg(long, requires = "write")]
    force: bool,
    /// Record this many bytes of each packet's payload too
    #[arg(long, value_name = "BYTES", requires = "write", value_parser = clap::value_parser!(u16).range(..=1792))]
    snaplen: Option<u16>,
    /// Go on in FILE.1, FILE.2 and so on whenever the recording has grown by this much, such as 100MB
    #[arg(long, value_name = "SIZE", requires = "write")]
    rotate: Option<bytesize::ByteSize>,
}

impl OutputOptions {
    /// How much payload to capture, if packets are captured at all.
    pub fn snaplen(&self) -> Option<u16> {
        self.write.as_ref().map(|_| self.snaplen.unwrap_or(0))
    }

    pub fn session(self, node: Node, probing: Option<Probing>) -> Result<Session> {
        let streams = self.write.as_deref() == Some(Path::new("-"));
        ensure!(
            !(streams && std::io::stdout().is_terminal()),
            "-w - would write a recording to the terminal: redirect it to a file, and use `kubectl exec` without -t"
        );
        ensure!(!(streams && self.rotate.is_some()), "--rotate needs a file to write to");
        probing.as_ref().map(|probing| probing.check(&node)).transpose()?;
        let recorder = self
            .write
            .map(|path| Recorder::create(&path, self.force, self.rotate.map(|size| size.0)))
            .transpose()?;
        let printer = Printer::live(self.output, streams);
        Ok(Session { node, printer, recorder, probing, auditing: None, daemon: None })
    }
}
