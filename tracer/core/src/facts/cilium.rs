//! Faults that Cilium's own maps or drop notices show.

use std::{fmt, net::IpAddr};

use super::{
    Command, DropSite, Explanation, Facts, Few, FlowFacts, NamedAddress, Place, audit::FROM_RULES,
};
use crate::{
    datapath::cilium::{connections, in_agent, list_services, restart},
    model::{
        cause::Cause,
        cilium::{DropNotice, Identity, PodEntry},
        cluster::Policy,
        service::Name,
    },
    world::World,
};

/// As a line of evidence.
impl fmt::Display for DropNotice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, destination, reason, detail, endpoint } = self;
        write!(f, "Cilium says: {reason}")?;
        if *detail != 0 {
            write!(f, ", error {detail}")?;
        }
        write!(f, "; source identity {source}, destination identity {destination}")?;
        if *endpoint != 0 {
            write!(f, ", endpoint {endpoint}")?;
        }
        Ok(())
    }
}

/// A frontend whose entry in the Service map leads nowhere, for some flows or for all.
#[derive(Debug)]
pub struct BrokenService {
    pub flow: FlowFacts,
    /// None if the flow was refused.
    pub drop: Option<DropSite>,
    pub defects: Vec<String>,
    pub missing: Few<NamedAddress>,
}

impl Facts for BrokenService {
    const CAUSE: Cause = Cause::MissingEndpoint;

    fn explain(&self) -> Explanation {
        let Self { flow: FlowFacts { node, subject, asked, .. }, drop, defects, missing } = self;
        let vip = asked.dst;
        Explanation::new(
            format!("Cilium's Service map on {node} does not lead from {subject} to {missing}"),
            drop.as_ref()
                .map_or(format!("the flow to {vip} was refused on this node"), ToString::to_string),
            "a backend in each of the Service's slots",
        )
        .evidence(defects)
        .evidence(drop.as_ref().and_then(|drop| drop.drop.notice))
        .next(list_services(node, &vip.ip().to_string()))
        .next(restart(node))
    }
}

/// An entry of the endpoint map that leads to another interface than its pod's.
#[derive(Debug)]
pub struct MisdirectedPod {
    node: String,
    entry: PodEntry,
    /// The pod that has the address and the one that gets its packets, each with its interface.
    owner: (Place, String),
    receiver: (Option<Place>, String),
    /// What became of the flow. None if only the map was read.
    symptom: Option<String>,
}

impl MisdirectedPod {
    /// None if no pod on the node has the entry's address.
    pub fn new(entry: PodEntry, flow: Option<&FlowFacts>, world: &World) -> Option<Self> {
        let (host, owner) = (&world.host, world.host.pod_with(entry.address)?);
        let receiver = host.pods.get(&entry.link).map(|pod| world.place_of(pod));
        Some(Self {
            node: world.run.node.clone(),
            entry,
            owner: (world.place_of(owner), host.link_name(owner.link)),
            receiver: (receiver, host.link_name(entry.link)),
            symptom: flow.map(|flow| format!("the flow {} got no answer", flow.asked)),
        })
    }
}

impl Facts for MisdirectedPod {
    const CAUSE: Cause = Cause::WrongRoute;

    fn explain(&self) -> Explanation {
        let Self { node, entry, owner: (owner, own_link), receiver: (receiver, link), symptom } =
            self;
        let PodEntry { address, endpoint, link: index } = entry;
        let receiver = receiver.as_ref().map_or(link.clone(), ToString::to_string);
        let line = format!(
            "the endpoint map cilium_lxc has {address} as endpoint {endpoint}, on {link} (ifindex {})",
            index.0
        );
        Explanation::new(
            format!("Cilium on {node} delivers the packets for {owner} to {receiver}"),
            symptom.clone().unwrap_or_else(|| format!("{FROM_RULES}: {line}")),
            format!("an entry that leads to {own_link}"),
        )
        .evidence(symptom.as_ref().map(|_| line))
        .next(in_agent(node, &format!("cilium-dbg bpf endpoint list | grep -Fw {address}")))
        .next(restart(node))
    }
}

/// A pod on another node that policy takes for an outsider, because the ipcache lacks its address.
#[derive(Debug)]
pub struct UnknownPeer {
    pub flow: FlowFacts,
    pub drop: DropSite,
    pub address: IpAddr,
    pub pod: Option<Name>,
    /// What the ipcache gives the address instead.
    pub identity: Option<Identity>,
}

impl Facts for UnknownPeer {
    const CAUSE: Cause = Cause::BpfDrop;

    fn explain(&self) -> Explanation {
        let Self { flow: FlowFacts { node, .. }, drop, address, pod, identity } = self;
        let pod = pod.as_ref().map_or("a pod on another node".into(), |pod| format!("pod {pod}"));
        let identity = identity.map_or("no identity".into(), |it| format!("the identity {it}"));
        Explanation::new(
            format!("Cilium's ipcache on {node} has no entry for {address}, {pod}, so policy takes it for an outsider"),
            drop,
            format!("an entry for {address} with the pod's own identity"),
        )
        .evidence([format!("the ipcache gives {address} {identity}")])
        .evidence(drop.drop.notice)
        .next(in_agent(node, &format!("cilium-dbg bpf ipcache get {address}")))
        .next(restart(node))
    }
}

/// A drop that Cilium says a policy asked for.
#[derive(Debug)]
pub struct DeniedByPolicy {
    pub flow: FlowFacts,
    pub drop: DropSite,
    pub notice: DropNotice,
    pub policies: Few<Policy>,
}

impl Facts for DeniedByPolicy {
    const CAUSE: Cause = Cause::PolicyDrop;

    fn explain(&self) -> Explanation {
        const KINDS: &str =
            "networkpolicies,ciliumnetworkpolicies,ciliumclusterwidenetworkpolicies";
        let Self { flow: FlowFacts { node, subject, .. }, drop, notice, policies } = self;
        let DropNotice { source, destination, .. } = notice;
        let (seen_as, proto) = (drop.tuple.dst, drop.tuple.proto);
        let look_up = |identity: &Identity| format!("cilium-dbg identity get {}", identity.0);
        let known = [source, destination].into_iter().filter(|identity| identity.0 != 0);
        Explanation::new(
            format!("Cilium's policy drops flows to {subject}, from identity {source} to identity {destination}"),
            drop,
            format!("a policy that allows {seen_as}/{proto}, if this flow is meant to work"),
        )
        .evidence([notice])
        .evidence(policies.first().map(|_| format!("policies that may apply: {policies}")))
        .next(Command::kubectl(format!("get {KINDS} --all-namespaces")))
        .next(known.clone().next().map(|_| in_agent(node, &itertools::join(known.map(look_up), "; "))))
    }
}

/// A new flow that Cilium could make no entry for.
#[derive(Debug)]
pub struct CtMapFull {
    pub node: String,
    pub drop: DropSite,
}

impl Facts for CtMapFull {
    const CAUSE: Cause = Cause::ConntrackFull;

    fn explain(&self) -> Explanation {
        let Self { node, drop } = self;
        Explanation::new(
            format!("Cilium's CT map on {node} has no room, so new flows are dropped"),
            drop,
            "room for each new flow",
        )
        .evidence(drop.drop.notice)
        .next(connections(node))
    }
}

/// A drop for any other of Cilium's reasons.
#[derive(Debug)]
pub struct DroppedByCilium {
    pub flow: FlowFacts,
    pub drop: DropSite,
    pub notice: DropNotice,
}

impl Facts for DroppedByCilium {
    const CAUSE: Cause = Cause::BpfDrop;

    fn explain(&self) -> Explanation {
        let Self { flow: FlowFacts { node, subject, .. }, drop, notice } = self;
        Explanation::new(
            format!("Cilium on {node} drops flows to {subject}: {}", notice.reason),
            drop,
            "Cilium's programs to let it pass",
        )
        .evidence([notice])
        .next(in_agent(node, "timeout 10 cilium-dbg monitor --type drop"))
        .next(notice.reason.follows_ended_pod().then(|| restart(node)).flatten())
    }
}
