//! Places measured traffic: whose it is, whether the user asked for it, and what it may be held against.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use super::{Judged, RowKey, RowNames, TrafficTally, queues};
use crate::{
    flows::{Flow, Interest},
    model::{
        cause::Cause,
        cluster::{FrontendKind, Target},
        host::Role,
        net::{Family, FlowId, Protocol, Time, Tuple},
        query::{LinkCounters, Query},
        service::EndpointState,
        traffic::{PathTraffic, Sums, Traffic},
        traffic_report::Remote,
    },
    recent::Recent,
    world::World,
};

/// The time before the host is asked for the same evidence again.
const ASK_EVERY: Duration = Duration::from_secs(2);
/// The time for which it is remembered which node an address is on.
const PLACES_KEPT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Intake {
    /// All that has been taken since a monitor last gave its status.
    pub lately: Sums,
    /// When each lookup that has no answer yet was first sent, and by which flow.
    pub(super) open_lookups: Recent<(IpAddr, SocketAddr, u16), (Time, FlowId), { 1 << 12 }>,
    asked: std::collections::BTreeMap<Query, Time>,
    /// The node that each address is on. Looking that up goes through all nodes.
    places: Recent<IpAddr, Option<Arc<str>>, { 1 << 12 }>,
    places_cleared: Time,
}

impl Intake {
    /// Adds a period's traffic to a tally. Gives the queries for the evidence that it calls for.
    pub fn take(
        &mut self,
        traffic: &Traffic,
        world: &mut World,
        to: &mut TrafficTally,
    ) -> Vec<Query> {
        if world.now - self.places_cleared >= PLACES_KEPT {
            (self.places, self.places_cleared) = (Recent::default(), world.now);
        }
        let mut queries = Vec::new();
        for path in &traffic.paths {
            self.take_path(path, traffic, world, to);
        }
        let has_loss =
            |path: &PathTraffic| path.measures.to_server.lost | path.measures.to_client.lost != 0;
        if traffic.paths.iter().any(has_loss) {
            queries.extend(uplink_queries(world));
        }
        queries.extend(queues::evidence_for(&traffic.queued, world));
        for queued in traffic.queued.iter().filter(|_| world.is_in_view(traffic.until)) {
            self.lately.waits.merge(&queued.waits);
            let flows = [queued.tuple, queued.tuple.reversed()];
            let flow =
                flows.into_iter().find_map(|tuple| measured_flow(tuple, traffic.until, world));
            queues::add(to, queued, flow.as_ref(), world);
        }
        self.due(queries, world.now)
    }

    /// The queries that have not been asked lately.
    pub(super) fn due(&mut self, mut queries: Vec<Query>, now: Time) -> Vec<Query> {
        self.asked.retain(|_, time| now - *time < ASK_EVERY);
        queries.retain(|query| {
            !self.asked.contains_key(query) && self.asked.insert(query.clone(), now).is_none()
        });
        queries
    }

    fn take_path(
        &mut self,
        path: &PathTraffic,
        period: &Traffic,
        world: &mut World,
        to: &mut TrafficTally,
    ) {
        let PathTraffic { client, frontend, backend, measures } = path;
        let remote_client = self.remote(*client, world).filter(is_nearby);
        let server = self.remote(backend.ip(), world);
        world.history.traffic.note(backend.ip(), server, &measures.to_server, period);
        world.history.traffic.note(*client, remote_client.clone(), &measures.to_client, period);

        let tuple =
            Tuple { proto: Protocol::Tcp, src: SocketAddr::new(*client, 0), dst: *frontend };
        let Some(flow) = measured_flow(tuple, period.until, world) else { return };
        let (key, names) = self.row_of(&flow, *backend, world);
        self.lately.measures.merge(measures);
        if let Some(client) = remote_client.filter(|_| key.judged.loss) {
            to.add_to_client(&client, &measures.to_client);
        }
        if let Some(row) = to.row(&key, &names) {
            row.sums.measures.merge(measures);
        }
    }

    /// Where an address is, unless it is on this node.
    pub(super) fn remote(&mut self, ip: IpAddr, world: &World) -> Option<Remote> {
        if world.is_local(ip) {
            return None;
        }
        let node = self.places.get(&ip).cloned().unwrap_or_else(|| {
            let node = world.cluster.node_of(ip).map(Arc::from);
            self.places.insert(ip, node.clone());
            node
        });
        match node {
            Some(node) => (*node != world.run.node).then_some(Remote::Node(node)),
            None => Some(Remote::Address(ip)),
        }
    }

    /// The row for a flow's traffic to a backend.
    pub fn row_of(
        &mut self,
        flow: &Flow,
        backend: SocketAddr,
        world: &World,
    ) -> (RowKey, RowNames) {
        let backend = backend_on_host(flow, backend, world).unwrap_or(backend);
        let is_known = backend != flow.asked.dst || !flow.target.is_virtual();
        let service = flow.target.service();
        let endpoint = service.and_then(|service| service.endpoint_at(backend.ip()));
        let listed_on = endpoint.and_then(|endpoint| endpoint.node.clone());
        let remote = match &listed_on {
            Some(node) => (**node != world.run.node).then(|| Remote::Node(node.clone())),
            None if !is_known && flow.target.frontend_kind() == Some(FrontendKind::ClusterIp) => {
                None
            }
            None => self.remote(backend.ip(), world),
        };
        let is_settled = service.is_none_or(|service| match endpoint {
            Some(endpoint) => {
                let arrived = world.lag.arrival(&service.name, backend.ip());
                endpoint.state == EndpointState::Ready
                    && arrived.is_none_or(|time| world.now - time >= world.thresholds().warm_up)
            }
            None => service.endpoints.is_none() || !is_known,
        });
        let counts = |cause| flow.interest == Interest::Judged && !flow.ignores(cause, world);
        let judged = Judged {
            slowness: is_settled && is_known && counts(Cause::BackendSlow),
            resets: is_settled && counts(Cause::ConnectionReset),
            loss: counts(Cause::PacketLoss),
        };
        let port = match &flow.target {
            Target::Service { port: Some(port), .. } => port.port,
            _ => flow.asked.dst.port(),
        };
        let pod = || world.cluster.pod_with(backend.ip()).map(|pod| pod.name.clone());
        let names = RowNames {
            service: service.map(|service| (service.name.clone(), port)),
            pod: endpoint.and_then(|endpoint| endpoint.pod.clone()).or_else(pod),
            node: match &remote {
                Some(Remote::Node(node)) => Some(node.clone()),
                Some(Remote::Address(_)) => None,
                None => is_known.then(|| world.run.node.as_str().into()),
            },
            remote,
        };
        let (frontend, client, is_probe) =
            (flow.asked.dst, flow.client.kind(), flow.probe.is_some());
        (RowKey { frontend, backend, proto: flow.proto(), client, judged, is_probe }, names)
    }
}

/// A client on the internet loses packets all day, on a network that is nobody's here to mend.
fn is_nearby(client: &Remote) -> bool {
    match client {
        Remote::Node(_) => true,
        Remote::Address(IpAddr::V4(ip)) => ip.is_private(),
        Remote::Address(IpAddr::V6(ip)) => ip.is_unique_local(),
    }
}

/// The counters of each interface that leads off the node.
pub(super) fn uplink_queries(world: &World) -> impl Iterator<Item = Query> {
    const MOST_UPLINKS: usize = 8;
    let uplinks = world.host.links.values().filter(|link| link.role == Role::Outward && link.up);
    uplinks.take(MOST_UPLINKS).map(|link| LinkCounters { link: link.index }.into())
}

/// A flow that stands for the traffic with this tuple, if the user asked for it.
fn measured_flow(tuple: Tuple, time: Time, world: &World) -> Option<Flow> {
    Flow::standing_for(tuple, time, world).or_else(|| {
        // A socket or the host translates before any hook, so the user may have named the VIP.
        let target = world.cluster.target(tuple.proto, tuple.dst, &world.host, None);
        let Target::Service { service, port: Some(port), by: FrontendKind::Endpoint } = target
        else {
            return None;
        };
        let vip = service.cluster_ips.iter().find(|ip| ip.is_ipv4() == tuple.dst.is_ipv4())?;
        Flow::standing_for(Tuple { dst: SocketAddr::new(*vip, port.port), ..tuple }, time, world)
    })
}

/// A packet for a backend on the host's own network passes no hook after its translation. It is known
/// all the same if the Service has just one such backend here.
fn backend_on_host(flow: &Flow, seen: SocketAddr, world: &World) -> Option<SocketAddr> {
    let Target::Service { service, port: Some(port), .. } = &flow.target else { return None };
    let endpoints = service.endpoints_of(port, Family::of(seen.ip())).map(|it| it.address);
    let here = endpoints.filter(|address| seen == flow.asked.dst && world.host.owns(address.ip()));
    itertools::Itertools::exactly_one(here).ok().filter(|_| flow.target.is_virtual())
}
