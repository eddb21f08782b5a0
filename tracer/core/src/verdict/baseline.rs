//! Compares a verdict with that of an earlier run.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use crate::{
    facts::some_of,
    model::{
        baseline::{Baseline, BaselineReport, Compared, Tried},
        cause::Cause,
        cluster::{Cluster, PROBE_POD},
        net::Family,
        report::{ClientKind, Finding, TargetResult, Verdict},
        service::Service,
    },
};

impl Baseline {
    /// A failure that is in no finding was excused or ignored, and says nothing either way.
    pub fn of(verdict: &Verdict) -> Self {
        let is_failure = |it: &&Finding| !it.retried && !it.from_rules && !it.cause.is_of_traffic();
        let failures = verdict.findings.iter().filter(is_failure);
        let by_subject = failures.clone().into_group_map_by(|finding| finding.subject());
        let of_node = failures.clone().find(|finding| finding.history.of_node);
        let cause_at = |target: &TargetResult| {
            let subject =
                target.service.as_ref().map_or(target.dst.to_string(), |it| it.to_string());
            let own = by_subject.get(&subject).map_or(&[][..], Vec::as_slice);
            let path = (target.client, target.proto, target.dst);
            let exact = own.iter().find(|finding| finding.history.paths.contains(&path));
            Some(exact.or(own.first()).copied().or(of_node)?.cause)
        };
        let mut results = BTreeMap::<Tried, Option<Cause>>::new();
        for target in &verdict.targets {
            let cause = (target.failed > 0).then(|| cause_at(target)).flatten();
            if cause.is_some() || target.delivered > 0 {
                let known = results.entry(tried(target)).or_default();
                *known = known.or(cause);
            }
        }
        for probed in &verdict.probed_peers {
            let cause = by_subject.get(&probed.node).map(|findings| findings[0].cause);
            if cause.is_some() || probed.reached {
                results.insert(Tried::Peer { peer: probed.node.clone() }, cause);
            }
        }
        Self { results, probed_from: verdict.probed_from.clone() }
    }

    /// Adds the comparison to a later verdict. `cluster` is as that run last knew it.
    pub(super) fn compare(&self, verdict: &mut Verdict, cluster: &Cluster) {
        let (now, mut report) = (Self::of(verdict), BaselineReport::default());
        let is_same_client = clients(&self.probed_from).eq(clients(&now.probed_from));
        for tried in self.results.keys().merge(now.results.keys()).dedup() {
            let is_deleted = matches!(tried, Tried::Service { service, .. }
                if cluster.state.services.is_some() && cluster.service(service).is_none());
            let (then, now) = (self.results.get(tried).copied(), now.results.get(tried).copied());
            let list = match (then, now) {
                (Some(_), _) if is_deleted => &mut report.deleted,
                (Some(None), Some(Some(cause)))
                    if !is_same_client && may_be_policy(tried, cause, cluster) =>
                {
                    &mut report.new_failures
                }
                (Some(None), Some(Some(_))) => &mut report.regressed,
                (Some(Some(_)), Some(None)) => &mut report.mended,
                (Some(Some(_)), Some(Some(_))) => &mut report.still_failing,
                (None, Some(Some(_))) => &mut report.new_failures,
                (Some(None), None) => &mut report.not_tried,
                (Some(Some(_)) | None, None) | (Some(None) | None, Some(None)) => continue,
            };
            list.push(Compared { tried: tried.clone(), cause: now.flatten().or(then.flatten()) });
        }
        if !report.regressed.is_empty() {
            let names = some_of(report.regressed.iter().map(|it| it.tried.subject()).unique());
            verdict.summary =
                format!("worked in the baseline and fails now: {names}; {}", verdict.summary);
        }
        verdict.baseline = Some(Box::new(report));
    }
}

/// The plugin's own pod has another name in each run, and the same labels.
fn clients(probed_from: &[String]) -> impl Iterator<Item = &str> {
    probed_from.iter().map(|name| name.split_once(PROBE_POD).map_or(&**name, |(before, _)| before))
}

/// Whether the failure is what a policy would do to a pod that it does not admit. A drain takes away
/// the pod that the baseline was probed from.
fn may_be_policy(tried: &Tried, cause: Cause, cluster: &Cluster) -> bool {
    let Tried::Service { service, client: ClientKind::Pod, .. } = tried else { return false };
    let is_guarded = |service: &Arc<Service>| {
        let mut policies = cluster.state.policies.iter().flatten();
        policies.any(|it| {
            (it.ingress || it.is_opaque())
                && it.may_select(service.name.namespace(), &service.selector)
        })
    };
    cause == Cause::PolicyDrop
        || (cause == Cause::NoReply && cluster.service(service).is_some_and(is_guarded))
}

fn tried(target: &TargetResult) -> Tried {
    let &TargetResult { dst, proto, client, .. } = target;
    match target.service.clone() {
        Some(service) => {
            let (port, family) = (dst.port(), Family::of(dst.ip()));
            Tried::Service { service, port, proto, family, client }
        }
        None => Tried::Address { dst, proto, client },
    }
}
