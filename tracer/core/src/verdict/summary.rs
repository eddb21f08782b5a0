//! The one line that says what the verdict comes to.

use std::time::Duration;

use itertools::Itertools;

use super::status::{Assessment, Unproven};
use crate::{
    facts::some_of,
    model::{
        cause::{Cause, Scope},
        net::Brief,
        report::{FailedSplit, Finding, Status, TargetResult, Verdict},
        traffic_report::Culprit,
    },
    world::PeerAddress,
};

/// It leads with the node's own faults. If there are none, it leads with what fails.
pub fn line(
    assessment: &Assessment<'_>,
    findings: &[Finding],
    targets: &[TargetResult],
    failed: FailedSplit,
) -> String {
    let (own, others): (Vec<_>, Vec<_>) = findings.iter().partition(|f| f.scope == Scope::Node);
    let by_scope = others.iter().copied().chunk_by(|finding| finding.scope);
    let others = by_scope.into_iter().map(|(scope, findings)| {
        let findings = findings.collect_vec();
        let has_service = findings.iter().any(|finding| finding.service.is_some());
        format!("{}, {}", causes(&findings, targets), owner(scope, has_service))
    });
    let others = others.collect_vec();
    let parts = match assessment {
        Assessment::Broken | Assessment::Degraded => [vec![causes(&own, targets)], others].concat(),
        Assessment::Unknown(why @ Unproven::Blind(_)) => {
            [vec![reason(why, targets)], others].concat()
        }
        Assessment::Unknown(why) => [others, vec![reason(why, targets)]].concat(),
        Assessment::Healthy(succeeded) if !others.is_empty() => {
            let is_sure = findings.iter().all(|f| f.certain || f.scope != Scope::Network);
            let claim =
                if is_sure { "not this node's fault" } else { "no fault was found on this node" };
            [others, vec![format!("{claim}, and {} succeeded", flows(*succeeded))]].concat()
        }
        Assessment::Healthy(succeeded) => {
            let failures =
                (failed.total() > 0).then(|| format!("{} failed: {failed}", flows(failed.total())));
            [works(*succeeded, targets)].into_iter().chain(failures).collect()
        }
    };
    parts.join("; ")
}

/// Adds the findings about measured traffic. They lead if no flow failed.
pub fn with_traffic(verdict: &Verdict, found: &[Finding]) -> String {
    let by_cause = found.iter().chunk_by(|finding| (finding.cause, finding.scope));
    let parts = by_cause.into_iter().map(|((cause, scope), findings)| {
        let findings = findings.collect_vec();
        let name =
            |it: &&Finding| it.service.as_ref().map_or_else(|| it.subject(), ToString::to_string);
        let owner = match (cause, &findings[0].culprit) {
            (Cause::PacketLoss, Some(Culprit::Interface(_))) => "to fix on this node's uplink",
            (Cause::ConnectionReset, _) if scope == Scope::Network => {
                "to fix on the way to the backend"
            }
            (Cause::QueueDelay, _) if scope == Scope::Pod => "for the pod's owner to fix",
            _ => owner(scope, findings[0].service.is_some()),
        };
        format!("{cause} on {}, {owner}", some_of(findings.iter().map(name).unique()))
    });
    let parts = parts.collect_vec();
    match verdict.status {
        _ if parts.is_empty() => verdict.summary.clone(),
        Status::Healthy if verdict.findings.is_empty() => {
            let succeeded = verdict.targets.iter().map(|target| target.delivered).sum();
            format!("{}; {} succeeded", parts.join("; "), flows(succeeded))
        }
        _ if verdict.findings.is_empty() => format!("{}; {}", parts.join("; "), verdict.summary),
        _ => format!("{}; also {}", verdict.summary, parts.join("; ")),
    }
}

fn owner(scope: Scope, has_service: bool) -> &'static str {
    match scope {
        Scope::Node => "to fix on this node",
        Scope::Network => "to fix in the network or on the far host",
        Scope::Service if has_service => "for the Service's owner to fix",
        Scope::Service => "for the server's owner to fix",
        Scope::Pod => "for the client pod's owner to fix",
        Scope::Policy => "for the policy's owner to fix",
        Scope::Unknown => "whose fault is not known",
    }
}

fn reason(why: &Unproven<'_>, targets: &[TargetResult]) -> String {
    match why {
        Unproven::Blind(spot) => spot.to_string(),
        Unproven::NoSuccess if targets.is_empty() => "no flow was seen".into(),
        Unproven::NoSuccess => "no flow proves that the path works".into(),
        Unproven::Unexplained => "this node is not cleared".into(),
        Unproven::SilentPeers((family, addresses), nodes) => {
            let what = if *addresses == PeerAddress::Pod { "pod on a peer" } else { "peer node" };
            format!(
                "no {what} answers over {family}, so this node is not cleared; tried: {}",
                some_of(*nodes)
            )
        }
        Unproven::NoSuccessOf(client, family) => {
            format!("no {client} flow over {family} succeeded, so this node is not cleared")
        }
        Unproven::ProxiedProbes => "some probes only reached their pod's proxy".into(),
        Unproven::LostEvents => "some flows succeeded, but not all could be followed".into(),
    }
}

fn flows(count: u64) -> String {
    format!("{count} flow{}", if count == 1 { "" } else { "s" })
}

/// Such as "vip_not_translated on 1 of 14 Services".
fn causes(findings: &[&Finding], targets: &[TargetResult]) -> String {
    let tried = targets.iter().filter_map(|target| target.service.as_ref()).dedup().count();
    let describe = |cause: Cause| {
        let its = findings.iter().filter(|finding| finding.cause == cause);
        let is_only_in_rules = its.clone().all(|finding| finding.from_rules);
        let peers = its.clone().filter_map(|finding| finding.culprit.as_ref()).collect_vec();
        let services = match its.filter_map(|finding| finding.service.as_ref()).unique().count() {
            0 => None,
            1 if is_only_in_rules => Some(" in the rules of 1 Service".into()),
            services if is_only_in_rules => Some(format!(" in the rules of {services} Services")),
            services => Some(format!(" on {services} of {} Services", tried.max(services))),
        };
        let peers = (!peers.is_empty()).then(|| format!(" on the path to {}", some_of(peers)));
        format!("{cause}{}", services.into_iter().chain(peers).join(" and"))
    };
    findings.iter().map(|finding| finding.cause).unique().map(describe).join(", ")
}

fn works(succeeded: u64, targets: &[TargetResult]) -> String {
    let spreads = targets.iter().filter_map(|target| target.handshake_ns);
    let times = spreads.flat_map(|spread| [spread.min, spread.max]).minmax().into_option();
    let brief = |ns| Brief(Duration::from_nanos(ns)).to_string();
    let times = match times.map(|(min, max)| (brief(min), brief(max))) {
        Some((min, max)) if min == max => format!(", handshake {min}"),
        Some((min, max)) => format!(", handshakes {min} to {max}"),
        None => String::new(),
    };
    format!("the path works: {} succeeded{times}", flows(succeeded))
}
