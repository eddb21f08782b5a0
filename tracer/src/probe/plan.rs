//! Plans a round of probes, and chooses where they are sent from.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use itertools::Itertools;
use tracer_core::datapath::is_cnis_own_pod;
use tracer_core::model::{
    cluster::{Cluster, Pod},
    filter::{Caller, Filter, Source},
    host::{Host, PodNetwork},
    net::{DNS_PORT, Family, NetnsId, Protocol},
    report::ClientKind,
    service::Service,
};

use super::{
    Payload,
    peers::{Choice, PeerPlan},
};

/// What the user asked for, besides the filter.
#[derive(Clone, Debug)]
pub struct ProbeOptions {
    /// Names to ask each resolver for.
    pub dns_names: Vec<String>,
    /// Probes a second.
    pub rate: u32,
    /// Whether to test the paths to other nodes too.
    pub peers: bool,
}

/// One address to probe, and the namespace to probe it from.
#[derive(Clone, Debug)]
pub struct ProbeTarget {
    pub netns: NetnsId,
    pub dst: SocketAddr,
    pub payload: Payload,
    /// The ready endpoints behind it that this node may use.
    pub backends: Vec<SocketAddr>,
}

pub struct Plan {
    pub targets: Vec<ProbeTarget>,
    /// Whether to go on until each backend has been seen.
    pub every_backend: bool,
    /// The Services and clients that are not probed, as sentences.
    pub untested: Vec<String>,
    /// The targets that stand for other nodes, each with its node.
    pub peer_endpoints: BTreeMap<SocketAddr, String>,
    /// The peers whose Node has to be read before they can be probed.
    pub unknown_peers: Vec<String>,
}

/// What is known of the node and the cluster when a round of probes is planned.
pub struct Planner<'a> {
    pub filter: &'a Filter,
    pub cluster: &'a Cluster,
    pub host: &'a Host,
    pub node: &'a str,
    pub netns: NetnsId,
    pub monitor: Option<&'a MonitorProbes>,
}

/// The state of a monitor's periodic probes. The user did not ask for them, so they must be light
/// and must not mislead.
#[derive(Default)]
pub struct MonitorProbes {
    /// TCP addresses to try besides the API and DNS Services.
    pub retry: Vec<SocketAddr>,
    /// The pods that were there a round ago. A newer one may be half set up.
    pub settled: BTreeSet<NetnsId>,
    /// The peers that did not answer, which are probed out of turn.
    pub failing_peers: BTreeSet<String>,
}

impl Plan {
    pub fn new(planner: &Planner<'_>, options: &ProbeOptions) -> Result<Self> {
        ensure!(
            planner.filter.proto != Some(Protocol::Icmp),
            "no probe is a ping, which would be no test of a Service: use `trace --proto icmp`, and send the pings yourself"
        );
        let mut untested = Vec::new();
        let frontends = planner.targets(&mut untested)?;
        let families = frontends.iter().map(|(dst, ..)| Family::of(dst.ip())).sorted().dedup();
        let mut sources = Vec::new();
        for family in families {
            sources.extend(
                planner.sources(family, &mut untested).into_iter().map(|netns| (family, netns)),
            );
        }
        if let Some(from) =
            planner.filter.from.as_ref().filter(|_| sources.is_empty() && !frontends.is_empty())
        {
            ensure!(
                *from != Source::External,
                "a probe cannot come from outside the node: use `trace --from external`, and call the Service from another machine"
            );
            bail!(
                "nothing on {} matches --from and has an address to probe from; run this on the pod's own node",
                planner.node
            );
        }
        let mut targets = Vec::new();
        for (dst, proto, backends) in frontends {
            let payloads = match proto {
                Protocol::Tcp => vec![Payload::Handshake],
                Protocol::Udp if dst.port() == DNS_PORT => {
                    options.dns_names.iter().cloned().map(Payload::Lookup).collect()
                }
                Protocol::Udp => vec![Payload::Datagram],
                Protocol::Sctp | Protocol::Icmp => Vec::new(),
            };
            // A pod's call to its own address never leaves it.
            let is_own = |netns: NetnsId| {
                planner.filter.to.is_none()
                    && planner.host.pod_with(dst.ip()).is_some_and(|pod| pod.netns == netns)
            };
            let from = sources
                .iter()
                .filter(|(family, netns)| *family == Family::of(dst.ip()) && !is_own(*netns));
            let target = |((_, netns), payload): (&(Family, NetnsId), Payload)| ProbeTarget {
                netns: *netns,
                dst,
                payload,
                backends: backends.clone(),
            };
            targets.extend(from.cartesian_product(payloads).map(target));
        }
        let mut plan = Self {
            targets,
            every_backend: planner.filter.names_a_server(),
            untested: untested.into_iter().unique().collect(),
            peer_endpoints: BTreeMap::new(),
            unknown_peers: Vec::new(),
        };
        if options.peers {
            plan.add_peers(planner, &sources);
        }
        Ok(plan)
    }

    /// Each peer is probed from one source: a pod, unless a proxy or a policy may stand in its way.
    fn add_peers(&mut self, planner: &Planner<'_>, sources: &[(Family, NetnsId)]) {
        let sources = sources.iter().filter(|(_, netns)| planner.may_call_any_pod(*netns));
        let sources: BTreeMap<Family, NetnsId> = sources.rev().copied().collect();
        let choice = planner.monitor.map_or(Choice::All, |monitor| Choice::InTurn {
            time: Duration::from_nanos(crate::host::wall_clock()),
            failing: &monitor.failing_peers,
        });
        let families = sources.keys().copied().collect_vec();
        let peers = PeerPlan::new(planner.cluster, planner.node, &families, &choice);
        for (node, mut endpoints) in peers.endpoints {
            let dst = endpoints.remove(0);
            let netns = sources[&Family::of(dst.ip())];
            self.targets.push(ProbeTarget {
                netns,
                dst,
                payload: Payload::PeerHandshake,
                backends: endpoints,
            });
            self.peer_endpoints.insert(dst, node);
        }
        self.untested.extend(peers.untested);
        self.unknown_peers = peers.unknown;
    }
}

impl Planner<'_> {
    /// Returns the namespaces to probe from: one pod and the host, or the one client that the
    /// filter names.
    fn sources(&self, family: Family, untested: &mut Vec<String>) -> Vec<NetnsId> {
        let admits = |kind, netns, addresses: &[IpAddr], pod| {
            let addresses =
                addresses.iter().copied().filter(|ip| Family::of(*ip) == family).collect_vec();
            !addresses.is_empty()
                && self.filter.admits_caller(Caller {
                    kind,
                    netns: Some(netns),
                    addresses: &addresses,
                    pod,
                })
        };
        let pods = self.host.pods.values().map(|network| {
            (
                &**network,
                network
                    .addresses
                    .iter()
                    .find_map(|ip| self.cluster.pod_with(*ip))
                    .map(|pod| &**pod),
            )
        });
        let is_up = |network: &PodNetwork| {
            self.host
                .links
                .get(&network.link)
                .is_some_and(|link| link.carrier && !is_cnis_own_pod(link))
        };
        let pods = pods.filter(|(network, pod)| {
            let is_fit = |monitor: &MonitorProbes| {
                // A file has no NetworkPolicies where the cluster has none, but the API would say so.
                let state = &self.cluster.state;
                let knows_policies =
                    state.origin.is_none() || (state.pods.is_some() && state.policies.is_some());
                knows_policies
                    && monitor.settled.contains(&network.netns)
                    && !self.drawbacks(network, *pod)[..4].contains(&true)
            };
            is_up(network)
                && self.monitor.is_none_or(is_fit)
                && admits(ClientKind::Pod, network.netns, &network.addresses, *pod)
        });
        let chosen = pods
            .min_by_key(|(network, pod)| (self.drawbacks(network, *pod), pod.map(|pod| &pod.name)));
        let own = self.host.addresses.iter().map(|address| address.net.addr()).collect_vec();
        let from_host = admits(ClientKind::Host, self.netns, &own, None);
        let has_pods = (self.host.pods.keys().filter_map(|link| self.host.links.get(link)))
            .any(|link| !is_cnis_own_pod(link));
        match chosen {
            Some((network, pod)) if network.has_guest || pod.is_some_and(|pod| pod.sandboxed) => {
                let name = pod
                    .map_or_else(|| self.host.link_name(network.link), |pod| pod.name.to_string());
                untested.push(format!("{name} runs in a virtual machine or sandbox: a probe from it bypasses the guest and its network stack"));
            }
            None if !self.host.knows_every_pod() && !has_pods => untested.push(format!(
                "no pod on {} can be entered, so only the host's view was probed",
                self.node
            )),
            None if !self.filter.names_a_client() && !has_pods => {
                untested.push(format!(
                    "no pod is on {}, so only the host's view was probed",
                    self.node
                ));
            }
            None if self.monitor.is_some() => untested.push(format!(
                "no pod on {} suits {family} probes, so only the host sends them",
                self.node
            )),
            None if !self.filter.names_a_client() => untested
                .push(format!("no pod on {} has an {family} address to probe from", self.node)),
            _ => {}
        }
        chosen
            .map(|(network, _)| network.netns)
            .into_iter()
            .chain(from_host.then_some(self.netns))
            .collect()
    }

    fn may_call_any_pod(&self, netns: NetnsId) -> bool {
        let Some(network) = self.host.pod_in(netns) else { return true };
        let pod = network.addresses.iter().find_map(|ip| self.cluster.pod_with(*ip));
        let is_guarded = |pod: &Pod| self.cluster.policies_of(pod).any(|policy| policy.is_opaque());
        !self.drawbacks(network, pod.map(|pod| &**pod))[..3].contains(&true)
            && !pod.is_some_and(|pod| is_guarded(pod))
    }

    /// What would make a pod's probes say less about the node, the worst first. A monitor
    /// takes no pod with any of the first four.
    fn drawbacks(&self, network: &PodNetwork, pod: Option<&Pod>) -> [bool; 7] {
        let is = |test: &dyn Fn(&Pod) -> bool| pod.is_some_and(test);
        let serves = |service: &Service| {
            network.addresses.iter().any(|ip| service.endpoint_at(*ip).is_some())
        };
        [
            is(&|pod| pod.meshed),
            is(&|pod| self.cluster.policies_of(pod).any(|policy| policy.egress)),
            network.has_guest || is(&|pod| pod.sandboxed),
            is(&|pod| pod.terminating),
            Family::ALL.into_iter().any(|family| network.is_multihomed(family)),
            pod.is_none(),
            self.services().any(|service| serves(service)),
        ]
    }
}
