//! Large packets that vanish while small ones pass.

use super::{
    Case, RuleResult,
    case::{OrSkip, require},
};
use crate::{
    facts::{Diagnosis, link_layer::Receiver, mtu::MtuBlackHole},
    flows::{Direction, DropKind, Failure, Hop},
    model::{
        cause::Scope,
        packet::{IcmpMeaning, Kind},
    },
};

/// The packet size that every IPv4 link is expected to carry.
const ALWAYS_FITS: u32 = 576;

pub fn mtu_black_hole(case: &Case<'_>) -> RuleResult {
    let (flow, loss) = (case.flow, case.loss());
    let stall = match case.failure {
        Failure::Stalled(direction) => flow.stall(direction),
        _ => None,
    };
    let size = stall
        .map(|stall| stall.size)
        .or(loss.map(|loss| loss.hop.seen.packet.len.into()))
        .or_skip()?;
    let got_through = flow.paths.iter().filter(|path| path.fatal_drop().is_none());
    let seen_passing = got_through
        .map(|path| u32::from(path.first().seen.packet.len))
        .filter(|len| *len < size)
        .max();
    let passed =
        seen_passing.max(stall.and_then(|stall| stall.passed_size).filter(|passed| *passed < size));
    let limit = loss.and_then(|loss| narrowest(case, loss.hop)).filter(|(_, mtu)| *mtu < size);

    let toward = match case.failure {
        Failure::Stalled(Direction::Reply) => flow.asked.src.ip(),
        _ => flow.destination().ip(),
    };
    let kernel_reported_it = loss.is_some_and(|loss| {
        loss.kind == DropKind::TooBig || (loss.kind == DropKind::Other && limit.is_some())
    });
    let mut certain = kernel_reported_it;
    if kernel_reported_it {
        // If the sender of a datagram got the ICMP error, path-MTU discovery works.
        require(stall.is_some() || !was_told(case))?;
    } else {
        let stall = stall.filter(|_| size > ALWAYS_FITS).or_skip()?;
        let (history, peer) = (&case.world.history, flow.destination().ip());
        // If segments as large get through, the path only loses some.
        let acked = history.traffic.passed_since(toward, stall.first);
        require(acked.is_none_or(|payload| flow.packet_size(payload) < size))?;
        certain = history.reached.get(&peer).is_some_and(|span| span.last > stall.first);
        let small_fail_too = history.silent.get(&peer).is_some_and(|span| span.last > stall.first);
        let large_never_passed = stall.passed_size.is_none_or(|passed| passed * 2 < size);
        // A drop by a rule has a cause of its own, unless small packets are seen to pass that rule.
        let named = loss.is_some_and(|loss| loss.kind != DropKind::Other);
        require(!small_fail_too && loss.is_none_or(|loss| loss.kind != DropKind::Queue))?;
        require(if named { certain && large_never_passed } else { certain || large_never_passed })?;
    }

    let backend = flow.destination().ip();
    let ends = match flow.client_netns(case.world) {
        Some(netns) => (case.place(netns), backend),
        None => {
            let netns =
                case.world.host.pod_with(backend).map_or(case.node_netns(), |pod| pod.netns);
            (case.place(netns), flow.asked.src.ip())
        }
    };
    let facts = MtuBlackHole {
        ends,
        flow: case.facts(),
        toward,
        size,
        passed,
        drop: loss.map(|loss| case.drop_site(loss)),
        narrowest: limit,
        announced: too_big_errors(case).next(),
    };
    let scope = if loss.is_some() { Scope::Node } else { Scope::Network };
    Ok(Diagnosis::of(facts).scope(scope).certain(certain))
}

fn too_big_errors(case: &Case<'_>) -> impl Iterator<Item = u32> {
    case.flow.paths.iter().filter_map(|path| match path.kind() {
        Kind::Icmp(icmp) if icmp.meaning() == IcmpMeaning::TooBig => Some(icmp.info),
        _ => None,
    })
}

fn was_told(case: &Case<'_>) -> bool {
    case.flow.paths.iter().any(|path| {
        matches!(path.kind(), Kind::Icmp(icmp) if icmp.meaning() == IcmpMeaning::TooBig)
            && path.fatal_drop().is_none()
    })
}

/// The smallest MTU where the packet was dropped, or where it was going.
fn narrowest(case: &Case<'_>, drop: &Hop) -> Option<(Receiver, u32)> {
    let host = &case.world.host;
    let dst = drop.seen.packet.tunnel.map_or(drop.tuple().dst.ip(), |tunnel| tunnel.dst);
    let pod = host.pod_with(dst);
    let routed =
        host.routes.best_in(crate::model::host::MAIN_TABLE, dst).and_then(|route| route.link);
    // A veth drops what is too large for its other end, and that drop is in the sender's namespace.
    let sender = drop.dropped_in().and_then(|netns| host.pod_in(netns)).map(|pod| pod.link);
    let links = [drop.index(), routed, sender, pod.map(|pod| pod.link)].into_iter().flatten();
    let links = links
        .filter_map(|index| host.links.get(&index))
        .map(|link| (Receiver::Link(link.name.clone()), link.mtu));
    links
        .chain(pod.map(|pod| (Receiver::Pod(case.place(pod.netns)), pod.mtu)))
        .min_by_key(|(_, mtu)| *mtu)
}
