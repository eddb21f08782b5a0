//! `viptrace doctor`: tries everything that a trace needs, and says what came of it.

use std::time::Duration;

use anstyle::AnsiColor;
use anyhow::Result;
use itertools::Itertools;
use serde::Serialize;
use tracer_core::{
    datapath::{Cni, NodeView, Proxy, Switch},
    model::{
        cluster::Cluster,
        host::{CniConfig, Role},
        mode::Mode,
        net::{Brief, Family},
        observation::Observation,
        query::ProgramHook,
    },
};

use super::{Exit, flows::FilterOptions, options::NodeOptions};
use crate::{
    capture,
    host::programs,
    output::{Format, Page, Printer},
    run::Node,
};

const EXAMPLES: &str = "\
Examples:
  # See what a trace would see on this node
  viptrace doctor

  # In a script: exit with 3 unless every check passes
  viptrace doctor --strict";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Doctor {
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    /// Exit with 3 if any check fails
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    node: NodeOptions,
}

#[derive(Default, Serialize)]
#[serde(tag = "type", rename = "doctor")]
struct DoctorReport {
    checks: Vec<Check>,
    not_seen: Vec<String>,
}

#[derive(Serialize)]
struct Check {
    name: String,
    ok: bool,
    detail: String,
}

impl Doctor {
    pub async fn run(self) -> Result<Exit> {
        let mut found = DoctorReport::default();
        found.add(
            "kernel",
            std::fs::read_to_string("/proc/sys/kernel/osrelease")
                .map(|r| r.trim().into())
                .map_err(Into::into),
        );
        found.add("privileges", capture::check_privileges());
        let result = async {
            found
                .examine(self.node.open(&FilterOptions::default(), None, None, Mode::Trace).await?)
                .await
        }
        .await;
        let mut printer = Printer::new(self.output);
        match self.output {
            Format::Json => printer.line(&found),
            Format::Text => printer.write(&found.text()),
        }
        let has_failed = self.strict && found.checks.iter().any(|check| !check.ok);
        printer
            .finish()
            .and(result)
            .map(|()| if has_failed { Exit::NoEvidence } else { Exit::Healthy })
    }
}

impl DoctorReport {
    fn add(&mut self, name: &str, result: Result<String>) {
        let (ok, detail) = (result.is_ok(), result.unwrap_or_else(|error| capture::brief(&error)));
        self.checks.push(Check { name: name.into(), ok, detail });
    }

    async fn examine(&mut self, mut node: Node) -> Result<()> {
        self.add("BTF", Ok(node.config.capture.btf.display().to_string()));
        let cluster = Cluster::new(node.first_cluster.state.clone());
        for observation in node.start().await? {
            if let Observation::Blind(sentence) | Observation::Impaired(sentence) = observation {
                self.not_seen.push(sentence);
            }
        }
        for (hook, result) in std::mem::take(&mut node.follower.capture.hooks) {
            self.add(&format!("{hook} hook"), result);
        }
        if node.config.capture.xdp.is_empty() {
            self.add("xdp hook", Ok("off; --xdp IFACE turns it on".into()));
        }
        self.datapath(&node).await;
        self.cluster(&node, &cluster);
        self.not_seen.push(
            "anything beyond this node, and a packet that a program takes without a drop".into(),
        );
        Ok(())
    }

    async fn datapath(&mut self, node: &Node) {
        let host = node.host();
        let named = |role: Role| {
            or_none(host.links.values().filter(|link| link.role == role).map(|link| &link.name))
        };
        let pods = host.pod_links().count();
        self.add(
            "interfaces",
            Ok(format!(
                "uplinks: {}; tunnels: {}; {pods} pods",
                named(Role::Outward),
                named(Role::Tunnel)
            )),
        );
        let running =
            Cni::all().filter(|cni| cni.own_links().any(|name| host.link_named(name).is_some()));
        let running = format!("interfaces of: {}", or_none(running.map(|cni| cni.name)));
        self.add(
            "CNI",
            match &node.follower.cni {
                CniConfig::Found { file, plugins, .. } => {
                    Ok(format!("{} in {file}; {running}", plugins.join(", ")))
                }
                CniConfig::Empty { folder } => Err(anyhow::anyhow!("{folder} is empty; {running}")),
                CniConfig::Unknown => Err(anyhow::anyhow!(
                    "no configuration can be read: pass --host-root or --cni-conf-dir; {running}"
                )),
            },
        );

        let ruleset = node.answerer.firewalls.read(node.run().netns).await;
        let programs = node.config.cgroup().and_then(|top| programs::at_connect(top).ok());
        let proxy = |(is_for_pod, family)| {
            let view = NodeView::new(host, is_for_pod).with_rules(ruleset.as_ref().ok(), family);
            Proxy::detect(view.with_connect_programs(programs.as_deref()))
        };
        let proxies =
            [true, false].into_iter().cartesian_product(Family::ALL).map(proxy).collect_vec();
        self.add(
            "proxy mode",
            Ok(or_none(
                proxies.iter().filter(|proxy| proxy.is_known()).map(|proxy| &proxy.name).unique(),
            )),
        );
        if ruleset.is_err() {
            self.not_seen.push(
                "which firewall rule drops a packet: pass --host-root, or install nft or iptables"
                    .into(),
            );
        }
        self.add(
            "firewall",
            ruleset.map(|ruleset| {
                or_none(ruleset.tables.iter().map(|table| table.backend.to_string()).unique())
            }),
        );

        let on_links = host.links.keys().flat_map(|link| {
            [ProgramHook::Xdp(*link), ProgramHook::TcIngress(*link), ProgramHook::TcEgress(*link)]
        });
        let hooks = on_links.chain([
            ProgramHook::CgroupConnect,
            ProgramHook::CgroupIngress,
            ProgramHook::CgroupEgress,
        ]);
        let others = hooks.flat_map(|hook| {
            programs::at(hook, node.answerer.cgroup.as_deref()).unwrap_or_default()
        });
        self.add("other BPF programs", Ok(or_none(others.unique())));
        if let Some(Switch { name, .. }) = host.links.values().find_map(|link| Switch::owning(link))
        {
            self.not_seen.push(format!("a packet's way inside {name}, between the port that it enters and the one that it leaves by"));
        }
        if host.links.values().any(|link| link.kind.as_deref() == Some("netkit")) {
            self.not_seen.push(
                "what a netkit device's own programs redirect or drop, since they run before tc"
                    .into(),
            );
        }
    }

    fn cluster(&mut self, node: &Node, cluster: &Cluster) {
        let state = &cluster.state;
        let services = state.services.as_deref();
        let endpoints = services
            .and_then(|services| services.iter().map(|s| s.endpoints.as_ref().map(Vec::len)).sum());
        let kinds = [
            ("Services", services.map(<[_]>::len), "a wrong port, or which Services to probe"),
            ("endpoints", endpoints, "missing and stale endpoints"),
            ("Pods", state.pods.as_ref().map(Vec::len), "pods' names"),
            ("Nodes", state.nodes.as_ref().map(Vec::len), "peers, and the Node's own address"),
            (
                "NetworkPolicies",
                state.policies.as_ref().map(Vec::len),
                "which policies select a pod",
            ),
        ];
        let counts = kinds
            .iter()
            .filter_map(|(kind, count, _)| Some(format!(", {} {kind}", (*count)?)))
            .join("");
        let age = state
            .age_s
            .map(|age| format!(", {} old", Brief(Duration::from_secs(age))))
            .unwrap_or_default();
        self.not_seen.extend(state.origin.iter().flat_map(|origin| origin.gaps.clone()));
        self.add(
            "cluster state",
            match cluster.knows_services() {
                true => Ok(format!("{}{age}{counts}", node.origin(cluster))),
                false => Err(anyhow::anyhow!(
                    "none: pass --kubeconfig, --cluster FILE or --service-cidr CIDR"
                )),
            },
        );
        let source = &node.follower.source;
        if source.access.is_some() && source.file.is_none() {
            let is_current = state.services.is_some() && state.age_s.is_none();
            let why = state.origin.iter().flat_map(|origin| &origin.gaps).join("; ");
            let result = is_current.then(|| "its Services were read".into());
            self.add("API", result.ok_or_else(|| anyhow::anyhow!("not read: {why}")));
        }
        let unknown = kinds.iter().filter(|(_, count, _)| count.is_none());
        self.not_seen
            .extend(unknown.map(|(kind, _, lost)| format!("{lost}: cluster state has no {kind}")));
    }

    fn text(&self) -> String {
        let mut page = Page::default();
        for Check { name, ok, detail } in &self.checks {
            let (colour, word) =
                if *ok { (AnsiColor::Green, "ok") } else { (AnsiColor::Yellow, "MISSING") };
            page.headed(colour.on_default().bold(), word, &format!("{name}: {detail}"));
        }
        page.gap();
        self.not_seen.iter().for_each(|sentence| page.labelled("not seen", sentence));
        page.finish()
    }
}

fn or_none(items: impl Iterator<Item = impl std::fmt::Display>) -> String {
    Some(itertools::join(items, ", "))
        .filter(|list| !list.is_empty())
        .unwrap_or_else(|| "none found".into())
}
