//! Builds the report of a flow, which the outputs show.

use super::{Flow, Hop, Path};
use crate::{
    facts::Unhooked,
    model::{
        cause::Cause,
        net::Time,
        packet::{Kind, Point},
        report::{DropReport, FlowReport, HopHook, HopReport, LookupReport, Outcome, Process},
    },
    world::World,
};

/// What a ping to a virtual address leaves unknown, and why.
pub const PING_IS_NO_TEST: &str = "whether the Service works: a ping to its address is no test of it, \
    since only its own ports are translated. Try one of those, with `viptrace check --to`";

impl Flow {
    /// Builds the flow's report. `request` and `reply` are the two packets whose hops it lists.
    pub fn report(
        &self,
        (outcome, cause): (Outcome, Option<Cause>),
        (request, reply): (Option<&Path>, Option<&Path>),
        world: &World,
    ) -> FlowReport {
        let zero = request.or(reply).map_or(self.started, Path::started);
        let hops = |path: Option<&Path>| {
            path.iter().flat_map(|path| path.hops()).map(|hop| hop_report(hop, zero)).collect()
        };
        let lost = |path: &Path| Some(drop_report(path.fatal_drop()?, path, zero, world));
        let first_sent = self.requests().next().map_or(self.started, Path::started);
        let first_answer = self.replies().find(|reply| self.reaches_client(reply));
        let answered = first_answer.map(|reply| reply.last().time()).or(self.established);
        let resent = self.lookups.iter().filter(|lookup| lookup.last_sent > lookup.began());
        let longest_retry = resent.filter_map(|it| Some(nanos(it.answer?.0, it.began()))).max();
        let age = self.pod.as_ref().and_then(|pod| world.age_of(pod, self.started));
        let unhooked = outcome.is_failure().then(|| self.unhooked(world)).flatten();
        FlowReport {
            id: self.id,
            node: world.run.node.clone(),
            time: world.wall_time(self.started),
            at_ns: nanos(self.started, world.run.started),
            proto: self.proto(),
            src: self.asked.src,
            dst: self.asked.dst,
            client: self.client.kind(),
            pod: self.pod.as_ref().map(|pod| pod.name.clone()),
            service: self.target.service().map(|service| service.name.clone()),
            backend: self.backend(),
            outcome,
            cause,
            process: self.call.as_ref().map(|call| Process {
                name: call.command.clone(),
                pid: call.pid,
                call: call.syscall,
                lead_ns: nanos(first_sent, call.time),
            }),
            hops: hops(request),
            reply: hops(reply),
            drop: reply.and_then(lost).or_else(|| request.and_then(lost)),
            handshake_ns: answered
                .filter(|_| !self.predates_run)
                .map(|time| nanos(time, first_sent).max(longest_retry.unwrap_or(0))),
            dns: (self.lookups.iter())
                .map(|lookup| LookupReport {
                    id: lookup.id,
                    rcode: lookup.answer.map(|(_, code)| code.to_string()),
                    delay_ns: lookup.answer.map(|(time, _)| nanos(time, lookup.began())),
                })
                .collect(),
            retried: outcome == Outcome::Delivered && self.was_retried(),
            probe: self.probe.map(|probe| probe.id),
            pod_age_s: age.filter(|_| outcome.is_failure()).map(|age| age.as_secs()),
            not_seen: (unhooked.map(|unhooked| unhooked.to_string()).into_iter())
                .chain(self.is_ping_to_vip().then(|| PING_IS_NO_TEST.into()))
                .collect(),
            started: self.started,
        }
    }

    /// Says which of its pod's packets were sent before the hooks were on the pod's interface.
    pub fn unhooked(&self, world: &World) -> Option<Unhooked> {
        let index = self.client.link()?;
        let link = world.host.links.get(&index)?.name.clone();
        match world.hooked.get(&index) {
            None => Some(Unhooked::Always { link }),
            Some(hooked) if hooked.time > self.started => {
                Some(Unhooked::StartOfFlow { link, length: hooked.time - self.started })
            }
            Some(hooked) => (hooked.missed > 0).then(|| Unhooked::StartOfPod {
                link,
                packets: hooked.missed,
                into_run: world.elapsed(hooked.time),
            }),
        }
    }
}

fn nanos(later: Time, earlier: Time) -> u64 {
    later.0.saturating_sub(earlier.0)
}

fn hop_report(hop: &Hop, zero: Time) -> HopReport {
    // An ICMP error travels in the opposite direction to the packet that it quotes.
    let (tuple, icmp) = match hop.seen.packet.kind {
        Kind::Icmp(icmp) => {
            (hop.tuple().reversed(), Some(format!("{} from {}", icmp.meaning(), icmp.sender)))
        }
        _ => (hop.tuple(), None),
    };
    HopReport {
        icmp,
        hook: match hop.seen.point {
            Point::Xdp => HopHook::Xdp,
            Point::TcEgress => HopHook::TcEgress,
            Point::TcIngress | Point::Drop(_) => HopHook::TcIngress,
        },
        interface: hop.interface().into(),
        src: tuple.src,
        dst: tuple.dst,
        ns: nanos(hop.time(), zero),
        tunnel: hop.seen.packet.tunnel,
        node: None,
    }
}

fn drop_report(hop: &Hop, path: &Path, zero: Time, world: &World) -> DropReport {
    DropReport {
        reason: hop.drop().and_then(|drop| drop.reason.clone()),
        function: hop.drop().and_then(|drop| drop.function.clone()),
        interface: hop.link.as_ref().map(|link| link.name.clone()),
        in_pod: hop.dropped_in() != Some(world.run.netns),
        node: None,
        of_reply: path.direction == super::Direction::Reply,
        later_fragment: hop.is_later_fragment(),
        src: hop.tuple().src,
        dst: hop.tuple().dst,
        ns: nanos(hop.time(), zero),
    }
}
