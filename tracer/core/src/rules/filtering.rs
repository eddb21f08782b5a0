//! Drops by a firewall or a BPF program.

use super::{
    Case, NoDiagnosis, RuleResult,
    case::{Loss, OrSkip, require},
};
use crate::{
    datapath::{NodeView, Proxy, Purpose},
    evidence::Reply,
    facts::{
        Diagnosis, Few,
        filtering::{BpfDrop, DroppingHook, FirewallDrop, RefusedCall, RuleSearch},
        translation::Untranslated,
    },
    flows::{Client, DropKind, Failure},
    model::{
        cause::Scope,
        cluster::Target,
        firewall::{Dropped, NetfilterHook, Suspect},
        net::{Protocol, Tuple},
        observation::ProbeResult,
        packet::{Kind, Tunnel},
        query::{Firewall, ProgramHook, Programs},
    },
};

fn hook_of(case: &Case<'_>, loss: Loss<'_>) -> Option<NetfilterHook> {
    // A tail call can take `ip_forward` off the stack. But only forwarding lowers the TTL.
    // Of a datagram that was not sampled only the drop is seen, so its flow's others stand in.
    let others = || case.flow.paths(loss.path.direction).rev().find_map(|path| path.arrival());
    let arrival = loss.path.arrival().or_else(others);
    let forwarded = arrival.is_some_and(|hop| loss.hop.seen.packet.ttl < hop.seen.packet.ttl);
    match loss.kind {
        DropKind::Netfilter(Some(NetfilterHook::Prerouting))
            if forwarded && loss.hop.link.is_some() =>
        {
            Some(NetfilterHook::Forward)
        }
        // In the middle of a connection no earlier hop is seen, so the TTL cannot tell the two apart.
        DropKind::Netfilter(Some(NetfilterHook::Prerouting))
            if arrival.is_none()
                && loss.path.kind() == Kind::Segment
                && loss.hop.tuple().dst.is_ipv4() =>
        {
            None
        }
        DropKind::Netfilter(hook) => hook,
        _ => None,
    }
}

/// The rules that may have made a netfilter drop.
pub fn suspects<'a>(case: &Case<'a>, loss: Loss<'_>) -> RuleResult<Reply<Vec<Suspect<'a>>>> {
    let host = &case.world.host;
    let arrival = loss.path.arrival().and_then(|hop| hop.link.as_ref());
    // Rules on a bridge's ports and rules on the bridge name the same packet's input differently.
    let input = arrival.filter(|link| loss.netns == case.node_netns() && link.master.is_none());
    let input = input.map(|link| host.link_name(link.index));
    let (Tuple { proto, src, dst }, hook, input) =
        (loss.hop.tuple(), hook_of(case, loss), input.as_deref());
    let (opening, has_ports) = (loss.path.kind() == Kind::Syn, !loss.hop.is_later_fragment());
    let packet = match loss.hop.seen.packet.tunnel {
        None => Dropped { proto: Some(proto), src, dst, hook, input, opening, has_ports },
        // Netfilter saw only the outer headers.
        Some(Tunnel { src, dst, port, .. }) => {
            let (src, dst) = ((src, 0).into(), (dst, port.unwrap_or(0)).into());
            Dropped {
                proto: port.map(|_| Protocol::Udp),
                src,
                dst,
                hook,
                input,
                opening: false,
                has_ports,
            }
        }
    };
    Ok(case.reply_to(Firewall { netns: loss.netns })?.map(|ruleset| ruleset.suspects(&packet)))
}

pub fn program_hook(loss: Loss<'_>) -> Option<ProgramHook> {
    let link = loss.hop.index();
    match loss.kind {
        DropKind::Xdp => link.map(ProgramHook::Xdp),
        DropKind::TcIngress => link.map(ProgramHook::TcIngress),
        DropKind::TcEgress => link.map(ProgramHook::TcEgress),
        DropKind::CgroupIngress => Some(ProgramHook::CgroupIngress),
        DropKind::CgroupEgress => Some(ProgramHook::CgroupEgress),
        _ => None,
    }
}

pub fn programs_at<'a>(
    case: &Case<'a>,
    hook: Option<ProgramHook>,
) -> RuleResult<Option<&'a Vec<String>>> {
    hook.map_or(Ok(None), |hook| case.ask(Programs { hook }))
}

/// How a proxy rejected a packet for a Service that it has no translation for.
pub fn rejected_untranslated(case: &Case<'_>, loss: Loss<'_>) -> RuleResult<Untranslated> {
    require(matches!(loss.kind, DropKind::Netfilter(_)) && case.frontend().is_some())?;
    let suspects = suspects(case, loss)?;
    let rules = suspects.as_known().or_skip()?;
    let has_endpoints = case.usable_endpoints().is_some_and(|usable| !usable.is_empty());
    if rules.is_empty() {
        let proxy = Proxy::detect(NodeView::new(&case.world.host, false));
        let hook =
            matches!(hook_of(case, loss), Some(NetfilterHook::Input | NetfilterHook::Output));
        require(hook && has_endpoints && case.failure == Failure::Refused)?;
        return Ok(Untranslated::RefusedByProxy(proxy.name, proxy.refuses_without.or_skip()?));
    }
    // It cannot always be told which of a proxy's reject rules matched. If the Service has
    // endpoints, none of them should.
    let fits = |rule: &Suspect<'_>| {
        Purpose::of(rule) == Purpose::UnknownService
            || (has_endpoints && Purpose::of(rule) == Purpose::NothingToServe)
    };
    require(rules.iter().all(fits))?;
    Ok(Untranslated::RejectedByRule(RuleSearch::of(&suspects)))
}

pub fn firewall_drop(case: &Case<'_>) -> RuleResult {
    let loss = case.loss_of(|kind| matches!(kind, DropKind::Netfilter(_)))?;
    if hook_of(case, loss) == Some(NetfilterHook::Output) {
        // NAT itself drops a host's packet when its new destination has no route.
        require(
            !case.route_from(loss.netns, loss.hop.tuple().dst.ip())?.is_some_and(Result::is_err),
        )?;
    }
    let suspects = suspects(case, loss)?;
    let rules = suspects.as_known().map_or(&[][..], Vec::as_slice);
    // A proxy rejects the flows of a Service that has no endpoints. If the endpoints are unknown,
    // that cannot be told from a fault of the node.
    let rejected = match rules {
        [] => case.failure == Failure::Refused,
        _ => rules.iter().any(|suspect| {
            matches!(Purpose::of(suspect), Purpose::NothingToServe | Purpose::UnknownService)
        }),
    };
    if rejected
        && case.flow.target.is_virtual()
        && case.flow.backend().is_none()
        && case.usable_endpoints().is_none()
    {
        return Err(NoDiagnosis::Unexplainable);
    }
    let hook = hook_of(case, loss)
        .or_else(|| rules.first().and_then(|s| s.table.chains.get(s.chain)?.hook));
    let facts = FirewallDrop {
        subject: case.subject(),
        drop: case.drop_site(loss),
        hook,
        rejects: case.failure == Failure::Refused,
        rules: RuleSearch::of(&suspects),
    };
    // A node's firewall is meant to keep outsiders from the ports that are no Service's.
    let is_unasked = case.flow.client == Client::External
        && matches!(case.flow.target, Target::Other)
        && case.world.run.filter.to.is_none();
    let is_nodes = loss.netns == case.node_netns() && !is_unasked;
    Ok(Diagnosis::of(facts)
        .scope(if is_nodes { Scope::Node } else { Scope::Policy })
        // Conntrack and NAT drop with the same reason.
        .certain(suspects.as_known().is_none_or(|rules| !rules.is_empty())))
}

pub fn bpf_drop(case: &Case<'_>) -> RuleResult {
    if case.failure == Failure::NeverSent {
        return refused_call(case);
    }
    let loss = case.loss_of(DropKind::is_by_program)?;
    let programs = programs_at(case, program_hook(loss))?;
    // A socket filter gives the same reason as a cgroup's program, and an old kernel gives none. So
    // in those cases a program must be found there.
    let is_plain = loss.kind != DropKind::CgroupIngress && loss.drop.reason.is_some();
    require(is_plain || programs.is_none_or(|names| !names.is_empty()))?;
    let in_pod = loss.netns != case.node_netns();
    let hook = match loss.kind {
        DropKind::Xdp => DroppingHook::Xdp,
        DropKind::TcIngress => DroppingHook::TcIngress,
        DropKind::TcEgress => DroppingHook::TcEgress,
        DropKind::CgroupIngress => DroppingHook::CgroupIngress,
        _ => DroppingHook::CgroupEgress,
    };
    let facts = BpfDrop {
        flow: case.facts(),
        drop: case.drop_site(loss),
        hook,
        link: (!in_pod).then(|| loss.hop.interface().into()),
        programs: programs.map(|names| names.iter().cloned().collect()),
    };
    let is_pods_own = in_pod && !hook.is_on_cgroup();
    Ok(Diagnosis::of(facts).scope(if is_pods_own { Scope::Policy } else { Scope::Node }))
}

/// Finds a `connect()` that a cgroup's program refused: it had a route, and still sent nothing.
fn refused_call(case: &Case<'_>) -> RuleResult {
    let flow = case.flow;
    // A probe whose call did not fail has sent a packet, even if no hook saw it.
    require(flow.probe.is_none() || matches!(flow.probe_result, Some(ProbeResult::Failed(_))))?;
    let netns = flow.client_netns(case.world);
    require(case.route_from(netns.or_skip()?, flow.asked.dst.ip())?.is_some_and(Result::is_ok))?;
    let programs = programs_at(case, Some(ProgramHook::CgroupConnect))?
        .filter(|names| !names.is_empty())
        .or_skip()?;
    // A socket load balancer refuses a Service without endpoints in just this way.
    if flow.target.is_virtual() && case.usable_endpoints().is_none() {
        return Err(NoDiagnosis::Unexplainable);
    }
    let programs = Few::from_iter(programs.iter().cloned());
    Ok(Diagnosis::of(RefusedCall { flow: case.facts(), programs }).certain(false))
}
