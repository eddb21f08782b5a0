//! `check --strict`: a node is not called healthy while part of the job is undone.

use itertools::Itertools;

use crate::{
    datapath::is_network_agent,
    model::{
        cluster::Pod,
        net::Family,
        report::{ClientKind, Status, TargetResult, Verdict},
    },
    world::World,
};

/// Lists what was not done. A fault that was found all the same stands.
pub(super) fn apply(verdict: &mut Verdict, world: &World) {
    let undone = (unprobed(&verdict.targets, world).into_iter())
        .chain(world.audit.shortfall(world).map(|why| format!("the rules were not audited: {why}")))
        .chain(unready_agents(world))
        .collect_vec();
    if !undone.is_empty() && verdict.status == Status::Healthy {
        verdict.status = Status::Unknown;
        verdict.summary = format!("the check is not complete: {}", undone.join("; "));
        verdict.status_summary = verdict.summary.clone();
    }
    verdict.incomplete = Some(undone);
}

fn unprobed(targets: &[TargetResult], world: &World) -> Vec<String> {
    let has_result = |target: &&TargetResult| target.delivered + target.failed > 0;
    let from_pods = targets.iter().filter(|it| it.client == ClientKind::Pod).filter(has_result);
    if from_pods.clone().next().is_none() {
        return vec!["no pod was probed from".into()];
    } else if from_pods.clone().all(|target| target.delivered == 0) {
        return vec!["no probe from a pod was answered".into()];
    }
    let services = world.cluster.services().filter(|it| world.run.filter.holds_node_to(it));
    let addresses = services.flat_map(|service| &service.cluster_ips);
    let wanted = addresses.filter(|ip| world.run.filter.admits_address(**ip));
    let untested = wanted
        .map(|ip| Family::of(*ip))
        .unique()
        .filter(|family| from_pods.clone().all(|target| Family::of(target.dst.ip()) != *family));
    untested.map(|family| format!("no {family} Service was probed from a pod")).collect()
}

/// The old rules go on working for a while after their agent has died.
fn unready_agents(world: &World) -> Vec<String> {
    if world.cluster.state.pods.is_none() {
        return vec!["pods are unknown, and so is whether the proxy and the CNI are Ready".into()];
    }
    let unready = world.cluster.pods_on(&world.run.node).filter(|pod| !pod.ready && is_agent(pod));
    unready.map(|pod| format!("the network pod {} is not Ready", pod.name)).collect()
}

/// An application may have such a name too, and an operator serves no one node.
fn is_agent(pod: &Pod) -> bool {
    // A static pod's name ends in its node's.
    let name = pod.name.name();
    let name = pod.node.as_deref().and_then(|node| name.strip_suffix(node)).unwrap_or(name);
    is_network_agent(name)
        && !["operator", "controller"].iter().any(|word| name.contains(word))
        && (pod.host_network || pod.name.namespace().ends_with("-system"))
}
