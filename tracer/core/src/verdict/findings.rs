//! Makes findings of the failed flows, by cause and Service.

use std::{collections::BTreeMap, sync::Arc};

use itertools::Itertools;

use super::{
    Extent,
    groups::{Group, Groups, Subject},
};
use crate::{
    facts::some_of,
    judge::Judgement,
    model::{
        cause::{Cause, Shown},
        report::{ClientKind, Finding, FindingHistory, Outcome, Retried, TargetResult},
        service::Name,
        traffic_report::{Culprit, Remote},
    },
    rules::node_state,
    world::World,
};

/// Retries become a finding from this many flows, if they are also this share of all flows.
const RETRIES_FROM: u64 = 10;
const RETRY_SHARE: f64 = 0.01;

impl Group {
    fn finding(&self, subject: &Subject, world: &World) -> Option<Finding> {
        // A few flows at the start or the end of a fault may seem contradicted, so most flows decide.
        let is_contradicted = self.contradicted > 0 && 2 * self.contradicted >= self.count;
        let examples = self.examples.iter().filter(|(_, d)| d.is_contradicted == is_contradicted);
        let (example, diagnosis) = examples.clone().next()?;
        let first = diagnosis.explanation();
        let explanations = || examples.clone().map(|(_, diagnosis)| diagnosis.explanation());
        // One example's sentence is enough, but another family's or backend's names other things.
        let others =
            explanations().map(|other| &other.summary).filter(|summary| **summary != first.summary);
        let in_rules = (self.examples.iter())
            .filter(|(_, other)| other.is_from_rules && !Arc::ptr_eq(other, diagnosis))
            .map(|(_, other)| &other.explanation().seen);
        let expected = explanations()
            .filter(|d| d.expected != first.expected)
            .map(|d| format!("also expected: {}", d.expected));
        let evidence = first
            .evidence
            .iter()
            .chain(in_rules)
            .chain(others)
            .chain(explanations().flat_map(|d| &d.evidence))
            .cloned()
            .chain(expected);
        let steps =
            explanations().flat_map(|each| &each.next).filter_map(|it| it.step(&world.cluster));
        let scanner = match subject {
            Subject::Scan(ip) => Some(
                example
                    .as_ref()
                    .and_then(|it| it.pod.as_ref())
                    .map_or(ip.to_string(), Name::to_string),
            ),
            _ => None,
        };
        let scan = scanner.iter().map(|client| {
            format!("{client} tried many addresses and ports that no Service has, as a scan does. For one of them: ")
        });
        Some(Finding {
            time: world.wall_time(self.first.unwrap_or(world.now)),
            cause: diagnosis.cause,
            scope: diagnosis.scope,
            service: match subject {
                Subject::Service(name) => Some(name.clone()),
                Subject::Node | Subject::Address(_) | Subject::Peer(_) | Subject::Scan(_) => None,
            },
            culprit: match subject {
                Subject::Peer(node) => Some(Culprit::Peer(Remote::Node(node.clone()))),
                Subject::Node | Subject::Service(_) | Subject::Address(_) | Subject::Scan(_) => {
                    None
                }
            },
            count: self.count,
            certain: examples.clone().any(|(_, diagnosis)| diagnosis.certain),
            retried: false,
            from_rules: diagnosis.is_from_rules,
            summary: scan.chain([first.summary.clone()]).collect(),
            seen: first.seen.clone(),
            expected: first.expected.clone(),
            evidence: evidence.unique().collect(),
            next: steps.unique().sorted_by_key(|step| step.changes_something).collect(),
            example: example.clone(),
            history: FindingHistory {
                is_in_rules: self.examples.iter().any(|(_, diagnosis)| diagnosis.is_from_rules),
                first: self.first,
                last: self.last,
                persists: self.persists,
                is_contradicted,
                scanner: scanner.clone(),
                of_node: *subject == Subject::Node,
                paths: (self.examples.iter().filter_map(|(report, _)| report.as_ref()))
                    .map(|report| (report.client, report.proto, report.dst))
                    .collect(),
            },
        })
    }
}

#[derive(Clone, Default)]
pub struct Findings {
    failures: Groups,
    /// By what happened to the first packet, with the one Service that they went to, if one.
    retries: BTreeMap<Option<Cause>, (Group, Subject)>,
}

impl Findings {
    pub fn new(extent: Extent) -> Self {
        Self { failures: Groups::new(extent), ..Self::default() }
    }

    pub fn add(&mut self, judgement: &Judgement) {
        let (report, diagnosis) = (&judgement.report, judgement.diagnosis.as_ref());
        let subject = report.service.clone().map_or(Subject::Address(report.dst), Subject::Service);
        let subject = judgement.probed_peer.clone().map_or(subject, Subject::Peer);
        let group = match diagnosis {
            _ if report.retried => self.retry_group(diagnosis.map(|d| d.cause), &subject),
            Some(diagnosis) if diagnosis.cause.is_of_traffic() => return,
            Some(diagnosis) if report.outcome != Outcome::Delivered => {
                let of_node = diagnosis.cause.is_node_state();
                let subject = if of_node { Subject::Node } else { subject };
                // Other addresses are followed only because the user has asked for them.
                let is_near_service = judgement.is_virtual || report.service.is_some();
                let stray_of =
                    (judgement.is_stray && is_near_service && !of_node).then(|| report.src.ip());
                self.failures.group((diagnosis.scope, diagnosis.cause, subject), stray_of)
            }
            _ => return,
        };
        group.count += judgement.count;
        group.contradicted +=
            judgement.count * u64::from(diagnosis.is_some_and(|d| d.is_contradicted));
        group.first = group.first.into_iter().chain([judgement.failing_since]).min();
        group.last = group.last.max(judgement.at);
        group.persists |= judgement.persists;
        diagnosis.into_iter().for_each(|diagnosis| group.add_example(Some(report), diagnosis));
    }

    fn retry_group(&mut self, cause: Option<Cause>, subject: &Subject) -> &mut Group {
        let (group, only) =
            self.retries.entry(cause).or_insert((Group::default(), subject.clone()));
        if only != subject {
            *only = Subject::Node;
        }
        group
    }

    pub fn merge(&mut self, other: &Self) {
        self.failures.merge(&other.failures);
        for (cause, (group, subject)) in &other.retries {
            self.retry_group(*cause, subject).merge(group);
        }
    }

    pub fn retried(&self, flows: u64) -> Retried {
        let name =
            |cause: &Option<Cause>| cause.map_or("unknown".into(), |cause| cause.to_string());
        let first_packet: BTreeMap<String, u64> =
            self.retries.iter().map(|(cause, (group, _))| (name(cause), group.count)).collect();
        let retried = first_packet.values().sum();
        Retried { flows: retried, share: retried as f64 / flows.max(1) as f64, first_packet }
    }

    /// The node's own findings first, and among them the API's and DNS's.
    pub fn list(&self, flows: u64, targets: &[TargetResult], world: &World) -> Vec<Finding> {
        let mut failures = self.failures.all.clone();
        for diagnosis in node_state::current_faults(world) {
            if !world.ignores().any(|ignore| ignore.cause == diagnosis.cause && ignore.to.is_none())
            {
                let group =
                    failures.entry((diagnosis.scope, diagnosis.cause, Subject::Node)).or_default();
                group.add_example(None, &Arc::new(diagnosis));
            }
        }
        for (service, diagnosis) in world.audit.faults(world) {
            let subject = service.map_or(Subject::Node, Subject::Service);
            let group = failures.entry((diagnosis.scope, diagnosis.cause, subject)).or_default();
            group.examples.push((None, Arc::new(diagnosis)));
        }
        let comparison = Comparison::new(targets);
        let failed = failures.iter().filter_map(|((.., subject), group)| {
            Some(comparison.apply(group.finding(subject, world)?))
        });
        let is_slow = |group: &Group| {
            group.count >= RETRIES_FROM && group.count as f64 >= RETRY_SHARE * flows as f64
        };
        // Lost lookups count towards their peer's finding.
        let retries = self.retries.iter().filter(|(cause, _)| **cause != Some(Cause::PacketLoss));
        let slow = retries
            .map(|(_, retries)| retries)
            .filter(|(group, _)| is_slow(group))
            .filter_map(|(group, subject)| {
                let finding = group.finding(subject, world)?;
                let summary = format!(
                    "{} of {flows} flows succeeded only on a retry: {}",
                    group.count, finding.summary
                );
                Some(Finding { retried: true, summary, ..finding })
            });
        let rank = |finding: &Finding| {
            let vital = finding
                .service
                .as_ref()
                .map(|name| (!name.is_api_service(), !name.is_dns_service()));
            let vital = (finding.from_rules, vital);
            let of_state = Some(finding.cause).filter(|cause| cause.is_node_state());
            (finding.scope, finding.retried, of_state.is_none(), of_state, vital)
        };
        failed.chain(slow).sorted_by_key(rank).collect()
    }
}

/// What the rest of the run adds to one finding.
struct Comparison<'a> {
    by_service: BTreeMap<&'a Name, Vec<&'a TargetResult>>,
    working: Vec<&'a Name>,
}

impl<'a> Comparison<'a> {
    fn new(targets: &'a [TargetResult]) -> Self {
        let mut by_service = BTreeMap::<_, Vec<_>>::new();
        for target in targets.iter().filter(|target| target.client != ClientKind::External) {
            target.service.iter().for_each(|name| by_service.entry(name).or_default().push(target));
        }
        let works = |results: &[&TargetResult]| {
            results.iter().any(|r| r.delivered > 0) && results.iter().all(|r| r.failed == 0)
        };
        let working = by_service
            .iter()
            .filter(|(_, results)| works(results))
            .map(|(name, _)| *name)
            .collect();
        Self { by_service, working }
    }

    fn apply(&self, mut finding: Finding) -> Finding {
        let results = finding.service.as_ref().and_then(|name| self.by_service.get(name));
        let backends = results.into_iter().flatten().flat_map(|result| &result.backends);
        let directly = |answers: bool| {
            let matching =
                backends.clone().filter(|backend| backend.answers_directly == Some(answers));
            matching.map(|backend| backend.address).unique().collect_vec()
        };
        let (answering, silent) = (directly(true), directly(false));
        let control = match (answering.is_empty(), silent.is_empty()) {
            (true, true) => None,
            (false, true) => {
                Some(format!("the VIP fails, its backends answer directly: {}", some_of(answering)))
            }
            (true, false) => {
                Some(format!("the VIP fails, and so do its backends directly: {}", some_of(silent)))
            }
            (false, false) => Some(format!(
                "probed directly, these backends answer: {}; these fail: {}",
                some_of(answering),
                some_of(silent)
            )),
        };
        let lacks_rule = finding.cause.traits().outcome == Shown::Untranslated
            && !finding.history.is_contradicted
            && !finding.from_rules;
        let others = lacks_rule.then(|| match self.working.len() {
            0 => "no other Service was seen to work here".into(),
            _ => format!("other Services that work here: {}", some_of(&self.working)),
        });
        finding.evidence.splice(..0, control.into_iter().chain(others));
        finding
    }
}
