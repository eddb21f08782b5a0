//! A node without an uplink, or without a pod network.

use std::{sync::Arc, time::Duration};

use super::{Command, Explanation, Facts, some_of};
use crate::{
    model::{
        cause::Cause,
        cluster::Pod,
        net::{Brief, Family},
        text::quoted,
    },
    world::UplinkFault,
};

#[derive(Debug)]
pub struct UplinkDown {
    pub node: String,
    pub family: Family,
    pub fault: UplinkFault,
    /// The uplink as it last worked.
    pub link: Option<String>,
    /// How far into the run the outage began and ended. None if outside the run.
    pub since: Option<Duration>,
    pub until: Option<Duration>,
}

impl Facts for UplinkDown {
    const CAUSE: Cause = Cause::UplinkDown;

    fn explain(&self) -> Explanation {
        let Self { node, family, fault, link, since, until } = self;
        let what = match fault {
            UplinkFault::Down(link) => format!("uplink {link} is down"),
            UplinkFault::NoCarrier(link) => format!("uplink {link} has no carrier"),
            UplinkFault::DeadPort { link, port } => {
                format!("port {port} of uplink {link} has no carrier")
            }
            UplinkFault::Removed(link) => format!("uplink {link} was removed"),
            UplinkFault::LostRoute(link, route) => {
                format!("uplink {link} lost its default route `{}`", route.describe(Some(link)))
            }
            UplinkFault::LostAddress(link, address) => {
                format!("uplink {link} lost its address {address}")
            }
            UplinkFault::NodeAddressMissing(ip) => {
                format!("the Node's address {ip} is on no interface")
            }
        };
        let when = |time: Duration| format!("{} into the run", Brief(time));
        let since = since.map_or("since before the run".into(), when);
        let until = until.map(|time| format!(", until {}", when(time))).unwrap_or_default();
        let link =
            link.as_ref().map(|name| format!(" show dev {}", quoted(name))).unwrap_or_default();
        let ip = family.ip();
        Explanation::new(
            format!("{node} is cut off: {what}, {since}"),
            format!("{family}: {what}, {since}{until}"),
            "an uplink with a carrier, the Node's address and a default route",
        )
        .next(Command::on(node, format!("{ip} address{link}; {ip} route show default")))
        .next(match fault {
            UplinkFault::Down(link) => {
                let line = format!("ip link set dev {} up", quoted(link));
                Some(Command::on(node, line).changes("brings the uplink up"))
            }
            _ => None,
        })
    }
}

#[derive(Debug)]
pub struct CniNotReady {
    pub node: String,
    pub fault: CniFault,
    /// The node's CNI and proxy pods. None if pods are unknown.
    pub agents: Option<Vec<Arc<Pod>>>,
}

#[derive(Debug)]
pub enum CniFault {
    /// The configuration folder is empty.
    NoConfiguration(String),
    /// A new pod got no network, in the kubelet's words.
    PodWithoutNetwork(String),
    Link {
        /// The configuration file, and the plugins that it names.
        file: String,
        plugins: Vec<String>,
        /// None if viptrace does not know it.
        cni: Option<&'static str>,
        link: String,
        state: LinkState,
    },
}

#[derive(Debug, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum LinkState {
    Down,
    Gone,
}

impl Facts for CniNotReady {
    const CAUSE: Cause = Cause::CniNotReady;

    fn explain(&self) -> Explanation {
        let Self { node, fault, agents } = self;
        let (what, command) = match fault {
            CniFault::NoConfiguration(folder) => (
                format!("the CNI configuration folder {folder} is empty"),
                // A tracer's pod has the node's files under `/host`.
                format!(
                    "ls -l {}",
                    quoted(
                        folder
                            .strip_prefix("/host")
                            .filter(|rest| rest.starts_with('/'))
                            .unwrap_or(folder)
                    )
                ),
            ),
            CniFault::PodWithoutNetwork(words) => (
                format!("a new pod got none, and the kubelet says: {words}"),
                "journalctl --no-pager -u kubelet --since -10min".into(),
            ),
            CniFault::Link { file, plugins, cni, link, state } => {
                let cni =
                    cni.map_or_else(|| format!("the {} plugin", some_of(plugins)), Into::into);
                let what = format!("{file} names {cni}, whose interface {link} is {state}");
                (what, "ip -br link".into())
            }
        };
        let states = match agents.as_deref() {
            None => vec!["not seen: this node's CNI and proxy pods".into()],
            Some([]) => vec![format!("no CNI or proxy pod is on {node}")],
            Some(agents) => agents.iter().map(|pod| describe(pod)).collect(),
        };
        let failing = agents.iter().flatten().find(|pod| !pod.ready);
        Explanation::new(
            format!("{node} has no pod network: {what}"),
            match fault {
                CniFault::PodWithoutNetwork(_) => "a pod on the pod network did not start",
                CniFault::NoConfiguration(_) | CniFault::Link { .. } => "no pod interface is up",
            },
            "a CNI that has written its configuration and brought up its interfaces",
        )
        .evidence(states)
        .next(failing.map(|pod| {
            Command::kubectl(format!("logs {} --all-containers", pod.name.as_arguments()))
        }))
        .next(Command::on(node, command))
        .next(Command::restart_cni(node))
    }
}

fn describe(pod: &Pod) -> String {
    let readiness = if pod.ready { "ready" } else { "not ready" };
    format!("pod {} is {readiness}, with {} restarts", pod.name, pod.restarts)
}
