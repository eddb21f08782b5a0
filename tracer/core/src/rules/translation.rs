//! Address translation that is missing, or leads to the wrong place.

use std::time::Duration;

use super::{
    Case, RuleResult,
    case::{OrSkip, require},
    contrast::LATELY,
    filtering, routing,
};
use crate::{
    facts::{
        Diagnosis,
        translation::{
            Exception, FrontendNotTranslated, Gateway, ReplyFromElsewhere, ReplyNotTranslated,
            StaleEndpoint, Untranslated, VipNotTranslated,
        },
    },
    flows::{Client, DropKind, Failure, Flow, Hop, Path},
    model::{
        cause::Scope,
        cluster::{FrontendKind, Pod},
        net::Family,
        query::{Conntrack, Setting},
    },
    world::World,
};

/// Finds a packet for a ClusterIP that was never translated. A ClusterIP cannot be routed beyond
/// the node.
pub fn vip_not_translated(case: &Case<'_>) -> RuleResult {
    require(
        case.flow.target.frontend_kind() == Some(FrontendKind::ClusterIp) && case.is_in_handshake(),
    )?;
    let fate = untranslated_fate(case)?;
    // Without the Services, the client may have asked for an address or port that none has.
    // With old ones, it may have asked for a Service that has been deleted since.
    let is_current = case.world.cluster_age().is_none();
    let known =
        case.flow.target.service().is_some_and(|service| is_current || service.name.is_vital());
    let (flow, endpoints, proxy) = (case.facts(), case.endpoints(), case.proxy()?);
    let exception = exception(case)?;
    let is_contradicted = exception.is_some();
    let facts = VipNotTranslated { flow, exception, fate, endpoints, proxy };
    Ok(Diagnosis::of(facts).certain(known).contradicted(is_contradicted))
}

fn exception(case: &Case<'_>) -> RuleResult<Option<Exception>> {
    let Some(contrast) = case.contrast(LATELY) else { return Ok(None) };
    let by_netfilter = (case.ruleset(case.node_netns())?.zip(contrast.backend))
        .is_some_and(|(rules, backend)| rules.translates_to(backend));
    let has_left = case.request.is_some_and(|request| request.exit().is_some());
    let is_untracked =
        by_netfilter && has_left && case.ask(Conntrack { tuple: case.flow.asked })? == Some(&None);
    Ok(Some(Exception { contrast, is_untracked }))
}

/// Finds a packet that was never translated although it came to this node's NodePort, or to an
/// external address of a Service.
pub fn frontend_not_translated(case: &Case<'_>) -> RuleResult {
    let (_, _, kind) = case.frontend().filter(|(_, _, kind)| kind.is_external()).or_skip()?;
    require(
        case.is_in_handshake()
            && (case.flow.client == Client::External || kind == FrontendKind::NodePort),
    )?;
    // A balancer may send the packet to its backend in a tunnel, with its addresses unchanged.
    let request = case.request.or_skip()?;
    require(request.exit().is_none_or(|exit| exit.seen.packet.tunnel.is_none()))?;
    let (fate, first, exception) = (untranslated_fate(case)?, request.first(), exception(case)?);
    let is_contradicted = exception.is_some();
    Ok(Diagnosis::of(FrontendNotTranslated {
        flow: case.facts(),
        exception,
        kind,
        arrived_on: first.is_ingress().then(|| first.interface().into()),
        fate,
        endpoints: case.endpoints(),
        proxy: case.proxy()?,
    })
    .contradicted(is_contradicted))
}

/// What became of a request that kept the address it began with.
fn untranslated_fate(case: &Case<'_>) -> RuleResult<Untranslated> {
    let request = case.request.or_skip()?;
    let kept = |hop: &&Hop| hop.tuple().dst == case.flow.asked.dst;
    if let Some(exit) = request.exit().filter(kept) {
        return left_by(case, request, exit);
    }
    if request
        .no_socket_drop()
        .filter(kept)
        .is_some_and(|hop| hop.dropped_in() == Some(case.node_netns()))
    {
        return Ok(Untranslated::ReachedNodeStack);
    }
    let loss =
        case.loss().filter(|loss| kept(&loss.hop) && loss.netns == case.node_netns()).or_skip()?;
    if matches!(loss.kind, DropKind::Netfilter(_)) {
        return filtering::rejected_untranslated(case, loss);
    }
    require(request.arrival().is_some() && routing::disabled_forwarding(case, loss)?.is_none())?;
    routing::missing_route(case, loss).map(Untranslated::Unrouted)
}

fn left_by(case: &Case<'_>, request: &Path, exit: &Hop) -> RuleResult<Untranslated> {
    let route = case.route_of(request)?.and_then(|route| route.as_ref().ok());
    // A program or a switch may have sent it another way than the routing table would.
    let routed_by = exit.link.as_ref().map(|link| case.world.host.routing_link(link));
    let on_path = |link| request.hops().any(|hop| hop.is_egress() && hop.index() == link);
    let route = route.filter(|route| route.link == routed_by || on_path(route.link));
    let default = || {
        case.world
            .host
            .routes
            .defaults()
            .find(|route| route.link == routed_by && route.family() == case.flow.family())
    };
    let gateway = route.or_else(default).and_then(|route| {
        route.via.map(if route.is_default() { Gateway::Default } else { Gateway::NextHop })
    });
    Ok(Untranslated::Left {
        link: exit.interface().into(),
        gateway,
        route: route.map(|route| case.named_route(route)),
        new_source: Some(exit.tuple().src.ip()).filter(|src| *src != case.flow.asked.src.ip()),
    })
}

pub fn stale_endpoint(case: &Case<'_>) -> RuleResult {
    let (service, ..) =
        case.frontend().filter(|(service, ..)| service.endpoints.is_some()).or_skip()?;
    require(
        case.flow.backend().is_some_and(|backend| service.endpoint_at(backend.ip()).is_none()),
    )?;
    // An open connection rightly keeps a backend that has since been taken off the list.
    require(case.is_in_handshake() && !redirected_on_purpose(case.flow, case.world))?;
    let (flow, endpoints, proxy) = (case.facts(), case.endpoints(), case.proxy()?);
    Ok(Diagnosis::of(StaleEndpoint { flow, endpoints, proxy }))
}

/// Whether a node-local DNS cache answered. Such a cache takes the DNS Service's flows without
/// being one of its endpoints.
fn redirected_on_purpose(flow: &Flow, world: &World) -> bool {
    flow.target.service().is_some_and(|service| service.name.is_dns_service())
        && flow.backend().is_some_and(|backend| world.is_local(backend.ip()))
        && (flow.last_answer().is_some() || flow.established.is_some())
}

/// Whether its backend is known to belong to something other than its Service.
///
/// An address that cluster state does not know at all may be a backend that is newer than the state.
pub fn has_foreign_backend(flow: &Flow, world: &World) -> bool {
    let Some(service) = flow.target.service().filter(|service| service.endpoints.is_some()) else {
        return false;
    };
    let Some(backend) = flow.backend().filter(|to| service.endpoint_at(to.ip()).is_none()) else {
        return false;
    };
    let selects = |pod: &Pod| {
        !service.selector.is_empty()
            && pod.name.namespace() == service.name.namespace()
            && service.selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
    };
    let foreign = match world.cluster.pod_with(backend.ip()) {
        Some(pod) => !pod.terminating && !selects(pod),
        None => {
            world.cluster.target(flow.proto(), backend, &world.host, None).frontend_kind()
                == Some(FrontendKind::Endpoint)
        }
    };
    let chosen_earlier = flow.predates_run || flow.backend_was_listed;
    foreign && flow.target.is_virtual() && !chosen_earlier && !redirected_on_purpose(flow, world)
}

impl Case<'_> {
    /// Whether the flows that went to a foreign pod were only rules lagging behind a change: they
    /// stopped within seconds, and the real endpoints took over.
    pub fn was_rule_lag(&self) -> bool {
        let lag = self.world.lag.allowed().max(Duration::from_secs(10));
        let (history, vip) = (&self.world.history, &self.flow.asked.dst);
        let spans = history.to_foreign_pods.get(vip).zip(history.to_own_endpoints.get(vip));
        spans.is_some_and(|(foreign, proper)| {
            // This flow is not among them until it has been judged.
            let last = foreign.last.max(self.flow.started);
            last < proper.first && last - foreign.first < lag
        })
    }
}

pub fn reply_not_translated(case: &Case<'_>) -> RuleResult {
    require(case.failure == Failure::Untranslated)?;
    let reply = case.reply.or_skip()?;
    let hop = case.flow.untranslated(reply).or_skip()?;
    // An address of the node's own would be the work of source NAT.
    let sent_as = reply.first().tuple().src;
    let is_as_sent = reply.first().is_origin() || sent_as.ip() == case.flow.destination().ip();
    if case.flow.aliases.iter().all(|alias| alias.dst != sent_as)
        && (is_as_sent || !case.world.host.owns(sent_as.ip()))
    {
        let facts = ReplyFromElsewhere { flow: case.facts(), reply: hop.tuple() };
        return Ok(Diagnosis::of(facts).scope(Scope::Service).certain(is_as_sent));
    }
    let bridge = |hop: &Hop| hop.link.as_ref().and_then(|link| link.master);
    let stayed_on_bridge = bridge(hop).is_some() && bridge(hop) == bridge(reply.first());
    let setting = match case.flow.family() {
        Family::V4 => "net.bridge.bridge-nf-call-iptables",
        Family::V6 => "net.bridge.bridge-nf-call-ip6tables",
    };
    let value =
        stayed_on_bridge.then(|| case.reply_to(Setting { path: setting.replace('.', "/") }));
    let bridge_setting = value.transpose()?.map(|value| (setting, value.map(|value| *value)));
    let (flow, connections) = (case.facts(), case.own_connections()?);
    Ok(Diagnosis::of(ReplyNotTranslated { flow, reply: hop.tuple(), bridge_setting, connections }))
}
