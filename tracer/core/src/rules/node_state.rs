//! The two causes that need only the node's state as evidence, and the failures that they explain.

use std::time::Duration;

use super::Case;
use crate::{
    datapath::{Cni, is_network_agent},
    facts::{
        Diagnosis,
        node_state::{CniFault, CniNotReady, LinkState, UplinkDown},
    },
    flows::Client,
    model::{
        cause::AbsorbedBy,
        cluster::Pod,
        host::{CniConfig, Role},
        net::Family,
    },
    world::{Outage, World},
};

const SETTING_UP: Duration = Duration::from_secs(30);

/// What is wrong with the node now, whether or not any flow has met it.
pub fn current_faults(world: &World) -> Vec<Diagnosis> {
    let outages = world.uplinks.outages.iter().filter(|outage| {
        outage.until.is_none() && !outage.since.is_some_and(|since| world.is_after_view(since.read))
    });
    let outages = outages.map(|outage| uplink_down(outage, world));
    outages.chain(pod_without_network(world)).chain(cni_not_ready(world)).collect()
}

/// It is certain only if the kubelet itself blames the network.
fn pod_without_network(world: &World) -> Option<Diagnosis> {
    let words = world.pod_without_network.as_ref()?;
    let is_blamed = ["network", "cni"].iter().any(|word| words.to_lowercase().contains(word));
    Some(cni_fault(CniFault::PodWithoutNetwork(words.clone()), world).certain(is_blamed))
}

/// Replaces a cause that is only a symptom of the node's state.
pub(super) fn absorb(case: &Case<'_>, diagnosis: Diagnosis) -> Diagnosis {
    match diagnosis.cause.traits().absorbed_by {
        AbsorbedBy::NodeState | AbsorbedBy::Either => explain(case).unwrap_or(diagnosis),
        AbsorbedBy::EndedPod | AbsorbedBy::Nothing => diagnosis,
    }
}

/// Returns the fault in the node's state that explains this failure, if there is one.
pub(super) fn explain(case: &Case<'_>) -> Option<Diagnosis> {
    let (flow, world) = (case.flow, case.world);
    let to = flow.destination().ip();
    let stays = flow.client != Client::External
        && (world.is_local(to) || case.node_of(to) == Some(case.node()));
    // A tunnel carries one family in another.
    let outer =
        flow.paths.iter().flat_map(|path| path.steps()).find_map(|hop| hop.seen.packet.tunnel);
    let in_tunnel =
        case.furthest().is_some_and(|path| path.hops().any(|hop| hop.role() == Some(Role::Tunnel)));
    let families = Family::ALL.into_iter().filter(|family| match outer {
        Some(tunnel) => *family == Family::of(tunnel.dst) || *family == flow.family(),
        None => in_tunnel || *family == flow.family(),
    });
    let outage = families
        .filter_map(|family| world.uplinks.during(family, flow.started, flow.last_seen))
        .next();
    let uplink = outage.filter(|_| !stays).map(|outage| uplink_down(outage, world));
    // A host client's failure may be the very reason why the CNI cannot start.
    uplink.or_else(|| cni_not_ready(world).filter(|_| flow.client != Client::Host))
}

fn uplink_down(outage: &Outage, world: &World) -> Diagnosis {
    Diagnosis::of(UplinkDown {
        node: world.run.node.clone(),
        family: outage.family,
        fault: outage.fault.clone(),
        link: outage.link.clone(),
        since: outage.since.map(|time| world.elapsed(time.read)),
        until: outage.until.map(|time| world.elapsed(time)),
    })
}

fn cni_not_ready(world: &World) -> Option<Diagnosis> {
    if world.host.pod_links().any(|link| link.up && link.carrier) {
        return None;
    }
    let fault = match &world.cni {
        CniConfig::Unknown => return None,
        CniConfig::Empty { folder } => CniFault::NoConfiguration(folder.clone()),
        CniConfig::Found { file, plugins, bridge } => {
            let cni = Cni::all().find(|cni| plugins.iter().any(|plugin| plugin == cni.plugin));
            let (link, state) = faulty_link(world, cni, bridge.as_deref())?;
            let (file, plugins, cni) = (file.clone(), plugins.clone(), cni.map(|cni| cni.name));
            CniFault::Link { file, plugins, cni, link: link.into(), state }
        }
    };
    Some(cni_fault(fault, world))
}

fn cni_fault(fault: CniFault, world: &World) -> Diagnosis {
    let node = &world.run.node;
    let agents = world.cluster.pods_on(node).filter(|pod| is_network_agent(pod.name.name()));
    let agents = world.cluster.state.pods.is_some().then(|| agents.cloned().collect());
    Diagnosis::of(CniNotReady { node: node.clone(), fault, agents })
}

/// The configured CNI's interface that is gone or down. `bridge` is the one that its file names.
fn faulty_link<'a>(
    world: &'a World,
    cni: Option<&Cni>,
    bridge: Option<&'a str>,
) -> Option<(&'a str, LinkState)> {
    let usual_bridge = cni.and_then(|cni| cni.pod_bridge);
    let own = cni.into_iter().flat_map(Cni::own_links).chain(usual_bridge);
    let named = |name| world.host.link_named(name);
    let present: Vec<_> =
        own.filter_map(|name| world.host.link_named(name)).chain(bridge.and_then(named)).collect();
    if let Some(link) = present.iter().find(|link| !link.up) {
        return Some((&link.name, LinkState::Down));
    }
    // Some interfaces are made for the first pod, so they are missed only once a pod is waiting.
    // The API tells of a pod before the kubelet has begun on it.
    let is_new = |pod: &Pod| {
        world.cluster.state.origin.is_some()
            && world.age_of(pod, world.now).is_none_or(|age| age < SETTING_UP)
    };
    let pod_waits = world
        .cluster
        .pods_on(&world.run.node)
        .any(|pod| !pod.host_network && !pod.terminating && !is_new(pod));
    let main_link = cni.and_then(|cni| cni.main_link).filter(|name| named(name).is_none());
    let pod_bridge = bridge.or(usual_bridge).filter(|_| pod_waits && present.is_empty());
    Some((main_link.or(pod_bridge)?, LinkState::Gone))
}
