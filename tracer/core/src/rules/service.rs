//! Flows that the Service, or the pod's own proxy, could never have served.

use super::{
    Case, NoDiagnosis, RuleResult,
    case::{OrSkip, require},
    contrast::MOMENT,
};
use crate::{
    facts::{
        Diagnosis, Note,
        service::{NoEndpoints, NoLocalEndpoints, NoSuchPort, ProxyRefused, TrafficPolicy},
    },
    flows::Client,
    model::{
        cluster::{FrontendKind, Target},
        query::Listeners,
        service::Service,
    },
};

/// Finds a packet that was redirected inside a pod to a port where no proxy listens.
pub fn proxy_refused(case: &Case<'_>) -> RuleResult {
    let request = case.request.or_skip()?;
    let refusal = request.no_socket_drop().or_skip()?;
    let netns = refusal.dropped_in().filter(|netns| *netns != case.node_netns()).or_skip()?;
    let entered_as =
        request.entry().map(|hop| hop.tuple()).or(case.flow.opened).unwrap_or(case.flow.asked);
    let redirected = refusal.tuple().dst;
    let at_client = Some(netns) == case.flow.client.netns() && request.hops().next().is_none();
    require(redirected != entered_as.dst && (at_client || request.entry().is_some()))?;
    let listeners = case.ask(Listeners { netns, proto: case.flow.proto() })?;
    Ok(Diagnosis::of(ProxyRefused {
        pod: case.place(netns),
        original: entered_as.dst,
        redirected,
        listeners: listeners.map(|all| all.iter().map(|listener| listener.address).collect()),
    }))
}

/// Casts doubt on the claim that nothing serves an address, if another flow to it was answered.
fn unless_served(case: &Case<'_>, diagnosis: Diagnosis) -> Diagnosis {
    let contrast = case.contrast(MOMENT);
    diagnosis.contradicted(contrast.is_some()).notes(contrast.map(Note::Contrast))
}

pub fn no_such_port(case: &Case<'_>) -> RuleResult {
    let (asked, current) = (case.flow.asked, case.world.cluster.state.age_s.is_none());
    match &case.flow.target {
        Target::Service { service, port: None, .. } => {
            let facts = NoSuchPort { asked, service: Some(service.clone()) };
            Ok(unless_served(case, Diagnosis::of(facts).certain(current)))
        }
        // A translated flow shows that this node knows a Service that the cluster state does not.
        Target::Vip { certain }
            if case.world.cluster.state.services.is_some()
                && case.request.map_or(case.flow.backend().is_none(), |request| {
                    request.last().tuple().dst == asked.dst && case.flow.tracked_backend.is_none()
                }) =>
        {
            let facts = NoSuchPort { asked, service: None };
            Ok(unless_served(case, Diagnosis::of(facts).certain(*certain && current)))
        }
        _ => Err(NoDiagnosis::OtherRule),
    }
}

pub fn no_endpoints(case: &Case<'_>) -> RuleResult {
    require(case.is_in_handshake())?;
    let (service, port, kind) = case.frontend().or_skip()?;
    let usable = case.usable_endpoints().or_skip()?;
    let (asked, name, node) = (case.flow.asked, service.name.clone(), case.node());
    if usable.is_empty() {
        let listed = service.endpoints_of(port, case.flow.family());
        let not_ready = listed.map(|endpoint| case.named(endpoint.address)).collect();
        let facts = NoEndpoints { asked, service: name, port: port.port, not_ready };
        return Ok(unless_served(case, Diagnosis::of(facts)));
    }
    let policy = local_policy(service, kind, case.flow.client).or_skip()?;
    require(usable.iter().all(|endpoint| endpoint.node.as_deref() != Some(node)))?;
    let elsewhere = usable.iter().map(|endpoint| endpoint.node.clone()).collect();
    Ok(Diagnosis::of(NoLocalEndpoints {
        asked,
        node: node.into(),
        service: name,
        policy,
        elsewhere,
    }))
}

/// The Service's traffic policy that restricts this flow to endpoints on this node, if there is
/// one.
fn local_policy(service: &Service, kind: FrontendKind, client: Client) -> Option<TrafficPolicy> {
    match kind {
        FrontendKind::ClusterIp => service.internal_local.then_some(TrafficPolicy::Internal),
        // kube-proxy gives pods and the host every endpoint, even through an external address.
        _ => (service.external_local && client == Client::External)
            .then_some(TrafficPolicy::External),
    }
}
