//! Chooses the endpoints by which the paths to the other nodes are tested.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use itertools::Itertools;
use tracer_core::model::{
    cluster::{Cluster, Policy},
    net::{Family, Protocol},
    service::{Endpoint, EndpointState, Service},
};

/// The endpoints that are tried on a peer before it counts as silent. One that answers ends the search.
const ENDPOINTS: usize = 3;
/// The peers that a monitor probes at one time, besides those that have failed.
const AT_A_TIME: usize = 4;
const MOST_FAILING: usize = 8;
/// The time for which a monitor stays with the same peers. In a large cluster it is longer, because
/// each new peer's Node must be read from the API.
const TURN: Duration = Duration::from_secs(30);
const LONG_TURN: Duration = Duration::from_secs(300);
const SMALL_CLUSTER: usize = 16;

/// Each peer, with the endpoints to try there, the best first.
#[derive(Default)]
pub struct PeerPlan {
    pub endpoints: BTreeMap<String, Vec<SocketAddr>>,
    /// The peers whose Node has to be read before they can be probed.
    pub unknown: Vec<String>,
    pub untested: Vec<String>,
}

/// Which peers are wanted.
pub enum Choice<'a> {
    All,
    /// A monitor's. `time` is the wall clock's, so that all monitors take their turns together.
    InTurn {
        time: Duration,
        failing: &'a BTreeSet<String>,
    },
}

type Candidates<'a> = BTreeMap<&'a str, Vec<(&'a Service, &'a Endpoint)>>;

impl PeerPlan {
    /// `families` are those that there is a source for.
    pub fn new(cluster: &Cluster, own: &str, families: &[Family], choice: &Choice<'_>) -> Self {
        // A kind of policy may be among what could not be read.
        let state = &cluster.state;
        if state.origin.as_ref().is_some_and(|origin| !origin.gaps.is_empty()) {
            let why = "peers not tested, since cluster state is not whole";
            return Self { untested: vec![why.into()], ..Self::default() };
        }
        let candidates = candidates(cluster, families);
        let chosen = match choice {
            Choice::All => {
                cluster.nodes().map(|it| &*it.name).chain(candidates.keys().copied()).collect()
            }
            Choice::InTurn { time, failing } => {
                let failing = failing.iter().take(MOST_FAILING).map(String::as_str);
                let failing = failing.filter(|node| candidates.contains_key(node));
                in_turn(candidates.keys().copied(), own, *time)
                    .chain(failing)
                    .collect::<BTreeSet<_>>()
            }
        };
        let (mut plan, mut unusable) = (Self::default(), Vec::new());
        for name in chosen.into_iter().filter(|name| *name != own) {
            let node = cluster.node(name);
            let addresses = node.map_or(&[][..], |node| &node.addresses);
            let endpoints = best(candidates.get(name).map_or(&[], Vec::as_slice), addresses);
            match choice {
                Choice::InTurn { .. } if node.is_none() && state.origin.is_some() => {
                    plan.unknown.push(name.into())
                }
                _ if endpoints.is_empty() => unusable.push(name),
                _ => drop(plan.endpoints.insert(name.into(), endpoints)),
            }
        }
        if !unusable.is_empty() {
            let names = unusable.join(", ");
            plan.untested.push(format!(
                "peers not tested, since no pod there is a ready TCP endpoint that is free of ingress policies: {names}"
            ));
        }
        plan
    }
}

/// The ready TCP endpoints that no ingress policy may select, by their nodes.
fn candidates<'a>(cluster: &'a Cluster, families: &[Family]) -> Candidates<'a> {
    let shutting_in =
        cluster.state.policies.iter().flatten().filter(|it| it.ingress || it.is_opaque());
    let shutting_in = shutting_in.collect_vec();
    let mut candidates = Candidates::new();
    for service in cluster.services() {
        // Only a Service's selector tells of the labels of a pod on another node.
        let may_select = |it: &&&Policy| it.may_select(service.name.namespace(), &service.selector);
        let policies = shutting_in.iter().filter(may_select).collect_vec();
        let is_open = |endpoint: &Endpoint| match cluster.pod_with(endpoint.address.ip()) {
            Some(pod) => !shutting_in.iter().any(|policy| policy.selects(pod)),
            None => {
                let namespace = endpoint.pod.as_ref().map(|pod| pod.namespace());
                policies.is_empty() && namespace.is_none_or(|it| it == service.name.namespace())
            }
        };
        for endpoint in service.endpoints.iter().flatten() {
            if let Some(node) = &endpoint.node
                && endpoint.state == EndpointState::Ready
                && endpoint.proto == Protocol::Tcp
                && families.contains(&Family::of(endpoint.address.ip()))
                && is_open(endpoint)
            {
                candidates.entry(node).or_default().push((service, endpoint));
            }
        }
    }
    candidates
}

/// Chooses different pods of one family. One on the node's own address would not test the pod network.
fn best(candidates: &[(&Service, &Endpoint)], own_addresses: &[IpAddr]) -> Vec<SocketAddr> {
    let in_pods = candidates.iter().filter(|(_, it)| !own_addresses.contains(&it.address.ip()));
    // Every pod may call the resolvers, whatever else guards the cluster.
    let ranked = in_pods
        .sorted_by_key(|(service, it)| (it.address.is_ipv6(), !service.name.is_dns_service()));
    let addresses = ranked.map(|(_, it)| it.address).unique_by(SocketAddr::ip).collect_vec();
    let of_family = addresses.iter().filter(|it| it.is_ipv6() == addresses[0].is_ipv6());
    of_family.take(ENDPOINTS).copied().collect()
}

/// Every monitor puts the nodes in the same ring, and takes those at the same distances from itself.
/// So each node is probed by as many peers as it probes, at all times.
fn in_turn<'a>(
    nodes: impl Iterator<Item = &'a str>,
    own: &str,
    time: Duration,
) -> impl Iterator<Item = &'a str> {
    // Names that sort together are often of one zone.
    let place = |name: &str| BuildHasherDefault::<DefaultHasher>::default().hash_one(name);
    let own_place = place(own);
    let others = nodes.filter(|name| *name != own);
    let ring =
        others.sorted_by_cached_key(|name| place(name).wrapping_sub(own_place)).collect_vec();
    let turn = if ring.len() <= SMALL_CLUSTER { TURN } else { LONG_TURN };
    let first = (time.as_secs() / turn.as_secs()) as usize * AT_A_TIME;
    (0..AT_A_TIME.min(ring.len())).map(move |step| ring[(first + step) % ring.len()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_is_probed_by_four_peers_in_every_turn_and_by_all_in_time() {
        let nodes = (0..41).map(|number| format!("n{number}")).collect_vec();
        let chosen = |own: &str, turn| {
            in_turn(nodes.iter().map(|it| &**it), own, LONG_TURN * turn).collect_vec()
        };
        for turn in 0..3 {
            let counts = nodes.iter().flat_map(|own| chosen(own, turn)).counts();
            assert!(counts.len() == 41 && counts.values().all(|count| *count == 4), "{counts:?}");
        }
        assert_eq!((0..10).flat_map(|turn| chosen("n7", turn)).unique().count(), 40);
    }
}
