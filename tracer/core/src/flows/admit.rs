//! Decides whether a new flow is followed, and as what.

use std::{net::IpAddr, sync::Arc};

use super::{Client, Flow, Hop, Interest};
use crate::{
    model::{
        cause::Cause,
        cluster::{FrontendKind, Pod, Target},
        filter::{Caller, Destination, Filter},
        host::Role,
        net::{DNS_PORT, Family, FlowId, NetnsId, PEER_PROBE_TTL, Protocol, Time, Tuple},
    },
    world::World,
};

impl Client {
    pub(super) fn in_netns(netns: NetnsId, world: &World) -> Option<Self> {
        if netns == world.run.netns {
            return Some(Self::Host);
        }
        world.host.pod_in(netns).map(|pod| Self::Pod { link: pod.link, netns: Some(netns) })
    }

    pub(super) fn with_address(ip: IpAddr, world: &World) -> Self {
        match world.host.pod_with(ip) {
            Some(pod) => Self::Pod { link: pod.link, netns: Some(pod.netns) },
            None if world.host.owns(ip) => Self::Host,
            None => Self::External,
        }
    }

    /// Returns the client that sent the first packet seen of a flow. None if an earlier hook must
    /// have seen the packet, which means that the filter left its flow out.
    pub(super) fn sending(hop: &Hop, world: &World) -> Option<Self> {
        let src = hop.tuple().src.ip();
        let by_program =
            hop.dropped.is_some_and(|kind| kind.is_by_program()) && hop.seen.arrived_by.is_some();
        if let Some(link) = hop.link.as_ref().filter(|link| link.role == Role::Pod)
            && (hop.is_ingress() || (by_program && Some(link.index) == hop.seen.arrived_by))
        {
            let netns = world.host.pods.get(&link.index).map(|pod| pod.netns);
            return Some(Self::Pod { link: link.index, netns });
        }
        let client = Self::with_address(src, world);
        let first_hook = match client {
            Self::Host if hop.seen.arrived_by.is_none() => return Some(client),
            Self::Host => return None,
            Self::External if hop.is_origin() && hop.is_ingress() => return Some(client),
            Self::External => hop.seen.arrived_by,
            Self::Pod { netns, .. } if netns == hop.dropped_in() => return Some(client),
            // A pod's macvlan or ipvlan interface hands its packets straight to the node's uplink.
            Self::Pod { .. }
                if hop.is_egress() && hop.is_origin() && hop.seen.packet.tunnel.is_none() =>
            {
                return Some(client);
            }
            Self::Pod { link, .. } => Some(link),
        };
        let before_hooks = by_program || hop.dropped == Some(super::DropKind::Xdp);
        let unseen = first_hook.is_none_or(|link| !world.was_hooked(link, hop.time()));
        (before_hooks || unseen).then_some(client)
    }
}

impl Flow {
    pub(super) fn new(id: FlowId, client: Client, asked: Tuple, time: Time, world: &World) -> Self {
        let pod = pod_of(client, asked, world).cloned();
        let preferred = world.run.filter.service();
        Self {
            id,
            interest: Interest::Judged,
            probed_peer: None,
            client,
            pod,
            asked,
            target: world.cluster.target(asked.proto, asked.dst, &world.host, preferred),
            target_is_old: false,
            rules_changed: Time(0),
            started: time,
            last_seen: time,
            call: None,
            probe: None,
            probe_result: None,
            opened: None,
            wire: None,
            aliases: Vec::new(),
            tracked_backend: None,
            backend_was_listed: false,
            backend_delisted: None,
            reuses_entry: false,
            established: None,
            predates_run: false,
            replied_before: false,
            paths: Vec::new(),
            lookups: Vec::new(),
            stalls: [None; 2],
        }
    }

    /// A flow that stands for measured traffic with this tuple, if the user asked for it.
    pub fn standing_for(tuple: Tuple, time: Time, world: &World) -> Option<Self> {
        let flow =
            Self::new(FlowId(0), Client::with_address(tuple.src.ip(), world), tuple, time, world);
        let interest = flow.interest_to(world).filter(|interest| interest.counts())?;
        Some(Self { interest, ..flow }).filter(|flow| flow.is_in_view(world))
    }

    pub fn client_netns(&self, world: &World) -> Option<NetnsId> {
        if self.client == Client::Host { Some(world.run.netns) } else { self.client.netns() }
    }

    fn passes(&self, filter: &Filter, world: &World) -> bool {
        let mut addresses = addresses_of(self.client, self.asked, world);
        addresses.retain(|ip| Family::of(*ip) == self.family());
        let netns = self.client_netns(world);
        let caller = Caller {
            kind: self.client.kind(),
            netns,
            addresses: &addresses,
            pod: self.pod.as_deref(),
        };
        // A control probe belongs with the address that it checks.
        let dst =
            if let Interest::Control(address) = self.interest { address } else { self.asked.dst };
        filter.admits_proto(self.proto())
            && filter.admits_caller(caller)
            && filter.to.as_ref().is_none_or(|to| to.covers(dst, &self.target))
    }

    /// Whether viptrace on another node sent it, to test the path to this one.
    pub fn is_probe_by_peer(&self) -> bool {
        /// No host starts near the probes' TTL, and no path in a cluster has this many hops.
        const MOST_HOPS: u8 = 32;
        let ttl = self.requests().next().map(|path| path.first().seen.packet.ttl);
        self.interest == Interest::Judged
            && self.client == Client::External
            && self.target.frontend_kind() == Some(FrontendKind::Endpoint)
            && ttl.is_some_and(|ttl| (PEER_PROBE_TTL - MOST_HOPS..=PEER_PROBE_TTL).contains(&ttl))
    }

    /// Whether it is a ping to a Service's virtual address. That is no test, since a proxy translates
    /// only the Service's ports.
    pub fn is_ping_to_vip(&self) -> bool {
        self.proto() == Protocol::Icmp && self.target.is_virtual()
    }

    pub fn is_in_view(&self, world: &World) -> bool {
        world.is_in_view(self.started) && self.passes(&world.view.filter, world)
    }

    pub fn ignores(&self, cause: Cause, world: &World) -> bool {
        let covers = |to: &Destination| to.covers(self.asked.dst, &self.target);
        world.ignores().any(|ignore| ignore.cause == cause && ignore.to.as_ref().is_none_or(covers))
    }

    /// Whether the run that `world` describes would have followed a packet arriving with this tuple.
    pub fn would_follow_arrival(tuple: Tuple, world: &World) -> bool {
        let flow = Self::new(FlowId(0), Client::External, tuple, world.now, world);
        world.run.count.is_none() && flow.interest_to(world).is_some()
    }

    /// Whether a flow that is for no Service is a client's own call to one other host.
    fn is_unicast_request(&self, world: &World) -> bool {
        /// The start of Linux's usual range of ephemeral ports.
        const EPHEMERAL: u16 = 32768;
        const PRIVILEGED: u16 = 1024;
        let (Tuple { src, dst, .. }, ip) = (self.asked, self.asked.dst.ip());
        // Without a SYN, a server's packets to its client look like a flow of its own.
        let is_from_server = (self.proto() == Protocol::Udp || self.predates_run)
            && [PRIVILEGED, EPHEMERAL]
                .iter()
                .any(|end| (1..*end).contains(&src.port()) && dst.port() >= *end);
        let stays_in_namespace = ip.is_loopback() || ip.is_unspecified() || ip == src.ip();
        // A switch may flood other hosts' frames to the uplink.
        let is_for_another_host = self.client == Client::External
            && !world.is_local(ip)
            && world.cluster.node_of(ip).is_none();
        !(is_from_server || stays_in_namespace || is_for_another_host || world.host.is_group(ip))
    }

    /// Returns why the flow is to be followed. None if the user did not ask for it and no rule
    /// needs it.
    pub(super) fn interest_to(&self, world: &World) -> Option<Interest> {
        let filter = &world.run.filter;
        let is_ping = self.proto() == Protocol::Icmp;
        let is_asked_for =
            self.proto().is_followed_by_default() || filter.proto == Some(self.proto());
        // The reply to a ping that was not seen has its id as the destination port.
        if !is_asked_for || (is_ping && self.asked.dst.port() != 0) {
            return None;
        }
        let takes_any_address = filter.names_a_client() || is_ping;
        let unrelated = matches!(self.target, Target::Other)
            && filter.to.is_none()
            && world.cluster.knows_services()
            && !(takes_any_address && self.is_unicast_request(world));
        if !unrelated && self.passes(filter, world) {
            let named = filter.to.is_some() || takes_any_address;
            let service = self.target.service().filter(|_| self.target.is_virtual());
            let has_other_proxy = service.is_some_and(|service| service.details.has_other_proxy);
            let judged = match has_other_proxy {
                _ if self.is_ping_to_vip() => false,
                true => filter.names_a_server(),
                false => named || !matches!(self.target, Target::Other),
            };
            return Some(if judged { Interest::Judged } else { Interest::Shown });
        }
        let addresses = addresses_of(self.client, self.asked, world);
        let mut dns_services = world.cluster.dns_services();
        let is_upstream = self.proto() == Protocol::Udp
            && self.asked.dst.port() == DNS_PORT
            && (self.client == Client::Host
                || dns_services
                    .any(|service| addresses.iter().any(|ip| service.endpoint_at(*ip).is_some())));
        (is_upstream && self.client != Client::External).then_some(Interest::Upstream)
    }
}

/// The pod that sent a flow.
pub(super) fn pod_of(client: Client, asked: Tuple, world: &World) -> Option<&Arc<Pod>> {
    let network = client.link().and_then(|link| world.host.pods.get(&link));
    let is_unique = world.host.pods_sharing(asked.src.ip()).is_empty();
    let by_source = world.cluster.pod_with(asked.src.ip()).filter(|_| is_unique);
    by_source.or_else(|| world.pod_of(network?))
}

/// Returns the client's addresses: the flow's own source first, then its pod's others.
fn addresses_of(client: Client, asked: Tuple, world: &World) -> Vec<IpAddr> {
    let pod = client.link().and_then(|link| world.host.pods.get(&link));
    let mut addresses = vec![asked.src.ip()];
    addresses.extend(pod.iter().flat_map(|pod| &pod.addresses));
    if client == Client::Host && asked.src.ip().is_unspecified() {
        addresses.extend(world.host.addresses.iter().map(|address| address.net.addr()));
    }
    addresses
}
