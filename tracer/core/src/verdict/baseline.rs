//! Compares a verdict with that of an earlier run.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::{
    facts::some_of,
    model::{
        baseline::{Baseline, BaselineReport, Compared, Tried},
        cause::Cause,
        cluster::Cluster,
        net::Family,
        report::{Finding, TargetResult, Verdict},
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
        Self { results }
    }

    /// Adds the comparison to a later verdict. `cluster` is as that run last knew it.
    pub(super) fn compare(&self, verdict: &mut Verdict, cluster: &Cluster) {
        let (now, mut report) = (Self::of(verdict), BaselineReport::default());
        for tried in self.results.keys().merge(now.results.keys()).dedup() {
            let is_deleted = matches!(tried, Tried::Service { service, .. }
                if cluster.state.services.is_some() && cluster.service(service).is_none());
            let (then, now) = (self.results.get(tried).copied(), now.results.get(tried).copied());
            let list = match (then, now) {
                (Some(_), _) if is_deleted => &mut report.deleted,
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
