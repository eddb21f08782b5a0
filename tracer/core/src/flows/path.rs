//! The path of one packet through the node.

use std::{sync::Arc, time::Duration};

use super::DropKind;
use crate::{
    model::{
        host::{Link, Role},
        net::{IfIndex, NetnsId, PacketKey, Time, Tuple},
        packet::{Drop, Fragment, Kind, Point, Sighting},
    },
    world::World,
};

/// The most hops that a path keeps. A routing loop shows in far fewer.
const MAX_HOPS: usize = 24;
const USUAL_HOPS: usize = 2;
/// The time to wait for a packet's next hop or its drop.
pub const SETTLE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the client.
    Request,
    Reply,
}

impl Direction {
    pub fn opposite(self) -> Self {
        if self == Self::Request { Self::Reply } else { Self::Request }
    }
}

/// A sighting, with the interface as it was then.
#[derive(Clone, Debug)]
pub struct Hop {
    pub seen: Sighting,
    /// The node's interface. None for a drop in a pod, and for a drop without a device.
    pub link: Option<Arc<Link>>,
    pub dropped: Option<DropKind>,
    /// Whether the packet enters the pod that has its destination address here. A copy that a
    /// bridge floods does not count.
    pub enters_pod: bool,
    pub on_switch_port: bool,
}

impl Hop {
    pub fn new(mut seen: Sighting, world: &World) -> Self {
        // The packet's bytes are dropped to save memory, since no rule reads them.
        seen.bytes = None;
        let dst = match seen.packet.kind {
            Kind::Icmp(_) => seen.packet.tuple.src.ip(),
            _ => seen.packet.tuple.dst.ip(),
        };
        let (pod_netns, mut dropped) = match &seen.point {
            Point::Drop(drop) => (
                Some(drop.netns).filter(|netns| *netns != world.run.netns),
                Some(DropKind::of(drop)),
            ),
            _ => (None, None),
        };
        let link = world.link_of(&seen);
        let behind = |link: &Arc<Link>| world.host.pods.get(&link.index);
        let pod =
            pod_netns.and_then(|netns| world.host.pod_in(netns)).or(link.as_ref().and_then(behind));
        // A guest's addresses are not its pod's, so only a bridge port can have a flooded copy.
        let bridged =
            pod.and_then(|pod| world.host.links.get(&pod.link)).is_some_and(|l| l.master.is_some());
        // A pod that is starting has no address yet, and refuses the copies that it gets.
        let is_refused = dropped == Some(DropKind::OtherHost);
        let flooded = bridged
            && pod.is_some_and(|pod| {
                let is_known = is_refused || !pod.addresses.is_empty();
                !pod.has_guest && is_known && !pod.addresses.contains(&dst)
            });
        // What a pod sends is not addressed to it either, and is no copy.
        let came_into_pod = pod_netns.is_some() && seen.arrived_by.is_some();
        match dropped {
            Some(DropKind::OtherHost | DropKind::Other) if came_into_pod && flooded => {
                dropped = Some(DropKind::Harmless)
            }
            // The tunnel's port has no socket, so the packet never reached its backend.
            Some(DropKind::NoSocket) if seen.packet.tunnel.is_some() => {
                dropped = Some(DropKind::Other)
            }
            _ => {}
        }
        let to_pod = link.as_ref().is_some_and(|link| link.role == Role::Pod);
        let enters_pod = seen.point == Point::TcEgress && to_pod && !flooded;
        let on_switch_port =
            link.as_ref().is_some_and(|link| world.host.switch_of_port(link).is_some());
        Self { seen, link, dropped, enters_pod, on_switch_port }
    }

    pub fn tuple(&self) -> Tuple {
        self.seen.packet.tuple
    }

    pub fn time(&self) -> Time {
        self.seen.time
    }

    pub fn role(&self) -> Option<Role> {
        self.link.as_ref().map(|link| link.role)
    }

    pub fn index(&self) -> Option<IfIndex> {
        self.link.as_ref().map(|link| link.index)
    }

    pub fn interface(&self) -> &str {
        self.link.as_ref().map_or("an unknown interface", |link| &link.name)
    }

    pub fn drop(&self) -> Option<&Arc<Drop>> {
        match &self.seen.point {
            Point::Drop(drop) => Some(drop),
            _ => None,
        }
    }

    pub fn dropped_in(&self) -> Option<NetnsId> {
        self.drop().map(|drop| drop.netns)
    }

    pub fn is_later_fragment(&self) -> bool {
        self.seen.packet.fragment == Some(Fragment::Later)
    }

    pub fn is_ingress(&self) -> bool {
        matches!(self.seen.point, Point::Xdp | Point::TcIngress)
    }

    pub fn is_egress(&self) -> bool {
        self.seen.point == Point::TcEgress
    }

    pub fn faces_out(&self) -> bool {
        matches!(self.role(), Some(Role::Outward | Role::Tunnel))
    }

    /// Whether this is a packet's first hook on the node: it comes from a pod, from outside, or
    /// from the node's own stack.
    pub fn is_origin(&self) -> bool {
        match self.seen.point {
            Point::Xdp | Point::TcIngress => self.faces_out() || self.role() == Some(Role::Pod),
            // A packet that a switch's daemon sends on is new to the kernel, and came in by no interface.
            Point::TcEgress => self.seen.arrived_by.is_none() && !self.on_switch_port,
            Point::Drop(_) => false,
        }
    }

    pub fn is_at_same_hook(&self, other: &Self) -> bool {
        self.seen.link == other.seen.link && self.seen.point == other.seen.point
    }
}

/// The hops and drops of one transmission of one packet. Never empty.
#[derive(Clone, Debug)]
pub struct Path {
    pub direction: Direction,
    steps: Vec<Hop>,
}

impl Path {
    pub fn new(direction: Direction, first: Hop) -> Self {
        let mut steps = Vec::with_capacity(USUAL_HOPS);
        steps.push(first);
        Self { direction, steps }
    }

    pub fn push(&mut self, hop: Hop) {
        // A bridge floods to every port. Those copies must not crowd out the real one.
        let is_copy = |hop: &Hop| {
            hop.dropped == Some(DropKind::Harmless)
                || (hop.is_egress() && hop.role() == Some(Role::Pod) && !hop.enters_pod)
        };
        if is_copy(&hop) && self.steps.iter().filter(|step| is_copy(step)).count() >= 2 {
            return;
        }
        self.steps.truncate(MAX_HOPS - 1);
        self.steps.push(hop);
    }

    /// Whether `hop` is this packet sent again, and not a further step of it.
    pub fn is_repeated_by(&self, hop: &Hop) -> bool {
        let first = self.first();
        match (first.dropped, hop.dropped) {
            (None, None) => {
                first.is_at_same_hook(hop) && hop.seen.packet.ttl >= first.seen.packet.ttl
            }
            (Some(kind), _) => kind != DropKind::Harmless,
            (None, Some(_)) => false,
        }
    }

    pub fn first(&self) -> &Hop {
        &self.steps[0]
    }

    pub fn last(&self) -> &Hop {
        &self.steps[self.steps.len() - 1]
    }

    pub fn kind(&self) -> Kind {
        self.first().seen.packet.kind
    }

    pub fn key(&self) -> PacketKey {
        self.first().seen.packet.key
    }

    pub fn started(&self) -> Time {
        self.first().time()
    }

    /// Whether it was last seen as fragments.
    pub fn is_fragmented(&self) -> bool {
        self.last().seen.packet.fragment.is_some()
    }

    /// Whether it went into a tunnel, or came out of one.
    pub fn is_tunnelled(&self) -> bool {
        self.hops().any(|hop| hop.seen.packet.tunnel.is_some() || hop.role() == Some(Role::Tunnel))
    }

    /// Hops and drops, in order.
    pub fn steps(&self) -> &[Hop] {
        &self.steps
    }

    pub(super) fn steps_mut(&mut self) -> &mut [Hop] {
        &mut self.steps
    }

    pub fn hops(&self) -> impl DoubleEndedIterator<Item = &Hop> + Clone {
        self.steps.iter().filter(|step| step.dropped.is_none())
    }

    /// The drop that ended the packet. A drop that a later hop follows was only that of a copy.
    pub fn fatal_drop(&self) -> Option<&Hop> {
        let after_last_hop = self.steps.iter().rev().take_while(|step| step.dropped.is_some());
        let is_fatal = |step: &&Hop| step.dropped.is_some_and(DropKind::is_fatal);
        // The first fragment goes on, although it is of no use without the others.
        let of_fragment = self.steps.iter().filter(|step| step.is_later_fragment()).find(is_fatal);
        let drop = of_fragment.or_else(|| after_last_hop.filter(is_fatal).last())?;
        // A bridge that floods drops what it has no further port for, without a reason.
        let by_bridge = drop.drop()?.function.as_deref() == Some("br_flood");
        (!(by_bridge && self.hops().any(|hop| hop.enters_pod))).then_some(drop)
    }

    /// The drop that shows that it arrived, and that nothing was listening.
    pub fn no_socket_drop(&self) -> Option<&Hop> {
        self.steps.iter().find(|step| step.dropped == Some(DropKind::NoSocket))
    }

    /// The hop by which it left the node.
    pub fn exit(&self) -> Option<&Hop> {
        let last = self.hops().next_back().filter(|_| self.fatal_drop().is_none())?;
        // A dummy device discards packets without reporting a drop.
        let swallowed =
            last.link.as_ref().is_some_and(|link| link.kind.as_deref() == Some("dummy"));
        (last.is_egress() && (last.faces_out() || swallowed)).then_some(last)
    }

    /// The hop by which it went into a pod.
    pub fn entry(&self) -> Option<&Hop> {
        self.hops().rfind(|hop| hop.enters_pod)
    }

    /// The last hop by which it came in before it was routed.
    pub fn arrival(&self) -> Option<&Hop> {
        self.hops().rfind(|hop| hop.is_ingress())
    }

    /// Whether no further hop of the packet is about to be seen.
    pub fn is_complete(&self, now: Time) -> bool {
        self.is_settled() || now - self.last().time() >= SETTLE
    }

    /// Whether the packet was dropped, was delivered, or left the node. A packet that has only
    /// entered a tunnel device has not left yet.
    pub fn is_settled(&self) -> bool {
        self.fatal_drop().is_some()
            || self.no_socket_drop().is_some()
            || self.entry().is_some()
            || self.exit().is_some_and(|hop| hop.role() == Some(Role::Outward))
    }
}
