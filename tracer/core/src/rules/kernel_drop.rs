//! Drops that no other rule names. Each reason that is known has the settings behind it looked up.

use super::{Case, RuleResult, case::Loss};
use crate::{
    facts::{
        Diagnosis,
        kernel_drop::{KernelDrop, Meaning, SettingValue},
    },
    flows::{Direction, DropKind},
    model::{
        cause::Scope,
        net::{Family, NetnsId},
        query::SettingIn,
    },
};

/// A kind of drop, and the sysctls that decide it. In a sysctl's path, `*` stands for `all` and for
/// the interface that the packet came in by.
struct Known {
    reasons: &'static [&'static str],
    meaning: Meaning,
    settings: &'static [&'static str],
}

const fn known(
    reasons: &'static [&'static str],
    because: &'static str,
    settings: &'static [&'static str],
    command: &'static str,
) -> Known {
    Known { reasons, meaning: Meaning { because, command }, settings }
}

/// Its settings are those of the packet's sender.
static EXPIRED: Known = known(
    &[],
    "their TTL has run out",
    &["net/ipv4/ip_default_ttl", "net/ipv6/conf/default/hop_limit"],
    "nstat -as | grep HdrErrors",
);
static LOCAL_SOURCE: Known = known(
    &["IP_LOCAL_SOURCE"],
    "they arrive with one of the node's own addresses as their source",
    &["net/ipv4/conf/*/accept_local"],
    "ip address; sysctl -ar accept_local",
);
static LOOPBACK: Known = known(
    &["IP_LOCALNET"],
    "they have a loopback address on another interface",
    &["net/ipv4/conf/*/route_localnet"],
    "sysctl -ar route_localnet",
);
static BUFFER_FULL: Known = known(
    &["SOCKET_RCVBUFF", "SOCKET_BACKLOG"],
    "the socket's receive buffer is full",
    &["net/core/rmem_default", "net/core/rmem_max"],
    "ss -tuanmp",
);
static LINK_DOWN: Known = known(
    &["DEV_READY", "NO_CARRIER"],
    "the interface that they go out by is down, or has no carrier",
    &[],
    "ip link",
);
static OTHERS: [Known; 9] = [
    known(&["XFRM_POLICY"], "an IPsec policy refuses them", &[], "ip xfrm policy"),
    known(
        &["PROTO_MEM"],
        "UDP has used up its memory",
        &["net/ipv4/udp_mem"],
        "cat /proc/net/sockstat",
    ),
    known(
        &["CPU_BACKLOG"],
        "a processor's input queue is full",
        &["net/core/netdev_max_backlog"],
        "cat /proc/net/softnet_stat",
    ),
    known(
        &["IPV6DISABLED"],
        "IPv6 is off",
        &["net/ipv6/conf/*/disable_ipv6"],
        "sysctl -ar disable_ipv6",
    ),
    known(
        &["UNICAST_IN_L2_MULTICAST"],
        "they come in broadcast frames",
        &[
            "net/ipv4/conf/*/drop_unicast_in_l2_multicast",
            "net/ipv6/conf/*/drop_unicast_in_l2_multicast",
        ],
        "sysctl -ar drop_unicast; ip neigh",
    ),
    known(
        &["FRAG_REASM_TIMEOUT", "FRAG_TOO_FAR"],
        "some of their fragments did not come in time",
        &["net/ipv4/ipfrag_time", "net/ipv4/ipfrag_max_dist", "net/ipv6/ip6frag_time"],
        "nstat -as | grep Reasm",
    ),
    known(
        &["BRIDGE_INGRESS_STP_STATE"],
        "their bridge port is not forwarding",
        &[],
        "bridge link show",
    ),
    known(
        &["FULL_RING"],
        "nothing empties the queue of a tun or tap device",
        &[],
        "ip -s link; ip tuntap",
    ),
    known(
        &["TCP_MD5NOTFOUND", "TCP_MD5UNEXPECTED", "TCP_MD5FAILURE"],
        "the two ends disagree on a TCP MD5 key",
        &[],
        "ss -tani",
    ),
];

/// Finds the kind of a drop by its reason, or by the packet where the kernel's reason is a vague one.
fn classify(case: &Case<'_>, loss: Loss<'_>) -> Option<&'static Known> {
    let (reason, function) = (loss.drop.reason.as_deref(), loss.drop.function.as_deref());
    let all = OTHERS.iter().chain([&LOCAL_SOURCE, &LOOPBACK, &BUFFER_FULL, &LINK_DOWN]);
    let by_reason =
        all.into_iter().find(|known| reason.is_some_and(|r| known.reasons.contains(&r)));
    let (tuple, function) = (loss.hop.tuple(), function.unwrap_or_default());
    let at_lookup = matches!(function, "ip_rcv_finish_core" | "br_nf_pre_routing_finish");
    let last_link =
        loss.path.hops().next_back().filter(|hop| hop.is_egress()).and_then(|hop| hop.index());
    let is_down = last_link
        .and_then(|link| case.world.host.links.get(&link))
        .is_some_and(|link| !link.carrier);
    by_reason.or(match () {
        () if function.ends_with("_forward") && loss.hop.seen.packet.ttl <= 1 => Some(&EXPIRED),
        () if at_lookup && (tuple.src.ip().is_loopback() || tuple.dst.ip().is_loopback()) => {
            Some(&LOOPBACK)
        }
        () if at_lookup && case.world.host.owns(tuple.src.ip()) => Some(&LOCAL_SOURCE),
        () => is_down.then_some(&LINK_DOWN),
    })
}

fn settings(
    case: &Case<'_>,
    loss: Loss<'_>,
    paths: &[&str],
    netns: NetnsId,
) -> RuleResult<Vec<SettingValue>> {
    let host = &case.world.host;
    let arrival = loss.path.arrival().and_then(|hop| hop.link.as_ref());
    let link = arrival
        .filter(|_| netns == case.node_netns())
        .map(|link| host.link_name(host.routing_link(link)));
    let other_family = if case.flow.family() == Family::V4 { "/ipv6/" } else { "/ipv4/" };
    let mut values = Vec::new();
    for path in
        paths.iter().filter(|path| !path.contains(other_family) || path.ends_with("udp_mem"))
    {
        let scopes = ["all"].into_iter().chain(link.as_deref().filter(|_| path.contains('*')));
        for scope in scopes {
            let name = path.replace('/', ".").replace('*', &scope.replace('.', "/"));
            let value = case.ask(SettingIn { netns, path: path.replace('*', scope) })?;
            values.extend(value.cloned().map(|value| SettingValue {
                place: case.place(netns),
                name,
                value,
            }));
        }
    }
    Ok(values)
}

pub fn kernel_drop(case: &Case<'_>) -> RuleResult {
    let loss = case.loss_of(|kind| kind != DropKind::TooBig)?;
    let known = classify(case, loss);
    let is = |other: &Known| known.is_some_and(|known| std::ptr::eq(known, other));
    let sender = case.world.host.pod_with(loss.path.first().tuple().src.ip()).map(|pod| pod.netns);
    let netns = if is(&EXPIRED) { sender } else { Some(loss.netns) };
    let settings =
        known.zip(netns).map(|(known, netns)| settings(case, loss, known.settings, netns));
    let settings = settings.transpose()?.unwrap_or_default();
    // A pod whose default TTL is fine has asked for a low one, as traceroute does.
    let is_on_purpose = is(&EXPIRED)
        && case.flow.family() == Family::V4
        && loss.path.first().seen.packet.ttl <= 1
        && settings.iter().any(|setting| setting.value != "1");
    let scope = match loss.path.direction {
        _ if is_on_purpose => Scope::Pod,
        _ if !is(&BUFFER_FULL) || loss.netns == case.node_netns() => Scope::Node,
        Direction::Request => Scope::Service,
        Direction::Reply => Scope::Pod,
    };
    let (subject, drop, meaning) =
        (case.subject(), case.drop_site(loss), known.map(|k| &k.meaning));
    // With neither a reason nor a function, it may be anything, even a copy that was freed.
    let is_known = loss.drop.function.is_some()
        || loss.drop.reason.as_deref().is_some_and(|reason| reason != "NOT_SPECIFIED");
    let facts = KernelDrop { subject, drop, meaning, settings };
    Ok(Diagnosis::of(facts).scope(scope).certain(is_known))
}
