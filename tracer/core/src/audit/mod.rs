//! The audit: it compares what the cluster asks for with what the node has programmed.
//!
//! A difference is a fault only if two readings in a row have it, no recent change explains it, and
//! no packet was seen to disprove it.

mod compare;
mod faults;
mod intent;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;

use self::compare::{Comparison, Difference, Site, compare};
pub use self::{faults::is_misdirected, intent::frontends_to_audit};
use crate::{
    facts::some_of,
    model::{
        audit::Reading,
        cilium::PodEntry,
        net::{Brief, Time},
        report::AuditReport,
        service::Name,
    },
    world::{Lag, World},
};

/// An older cluster file is likely to differ from the cluster, so its endpoints are no evidence.
const OLDEST_FILE: Duration = Duration::from_secs(300);
/// The most differences that are kept from one reading.
const MOST_DIFFERENCES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Standing {
    /// A recent change explains it.
    Lagging,
    /// Only one reading has had it.
    Unconfirmed,
    Confirmed,
}

/// The result of the latest reading.
#[derive(Default)]
pub struct Audit {
    time: Time,
    file_age: Option<Duration>,
    report: Option<AuditReport>,
    differences: BTreeMap<Difference, (Standing, Site)>,
    /// The entries of Cilium's endpoint map that lead to another interface than their pod's.
    misdirected: BTreeMap<PodEntry, Standing>,
    gaps: BTreeSet<String>,
    /// A balancer could not be read, or cluster state is not fit to compare with.
    is_partial: bool,
}

impl Audit {
    /// The result once another reading has come.
    pub fn after(&self, reading: &Reading, world: &World) -> Self {
        let age = world.cluster_age().or(reading.file_age.filter(|age| *age > OLDEST_FILE));
        let has_slices = world.cluster.services().all(|service| service.endpoints.is_some());
        let Comparison { differences, report, mut gaps, lacks_cluster_ips } =
            compare(reading, world, age.is_none() && has_slices);
        gaps.extend(
            match age.map(Brief) {
                Some(age) => Some(format!("cluster state is {age} old")),
                None => (!has_slices).then(|| "endpoints are unknown".into()),
            }
            .map(|why| format!("not audited: all but the API and DNS ClusterIPs, since {why}")),
        );
        let customised = world.cluster.services().filter(|service| service.details.is_customised);
        let customised =
            customised.filter(|service| world.run.filter.holds_node_to(service)).collect_vec();
        gaps.extend((!customised.is_empty()).then(|| {
            let names = some_of(customised.iter().map(|service| &service.name));
            format!("not audited, since their annotations change what a CNI programs: {names}")
        }));
        gaps.extend(differences.len().checked_sub(MOST_DIFFERENCES + 1).map(|more| {
            format!(
                "not audited: {} further differences between the rules and the cluster",
                more + 1
            )
        }));

        let standing =
            |is_known| if is_known { Standing::Confirmed } else { Standing::Unconfirmed };
        let vital_first =
            differences.into_iter().sorted_by_key(|(it, _)| !it.frontend.service.is_vital());
        let differences = vital_first.take(MOST_DIFFERENCES).map(|(difference, site)| {
            let standing = standing(self.differences.contains_key(&difference));
            (difference, (standing, site))
        });
        let is_wrong = |entry: &&PodEntry| is_misdirected(entry, &world.host);
        let misdirected = reading.pod_entries.iter().filter(is_wrong);
        let mut audit = Self {
            time: reading.time,
            file_age: reading.file_age,
            report: Some(report).filter(|report| report.frontends > 0),
            differences: differences.collect(),
            misdirected: misdirected
                .map(|it| (*it, standing(self.misdirected.contains_key(it))))
                .collect(),
            gaps,
            is_partial: age.is_some() || !has_slices || lacks_cluster_ips,
        };
        audit.forget_what_changed(&world.lag);
        audit
    }

    /// Excuses the differences that a change explains. It is called after each change, since the
    /// reading is then older than the cluster's state.
    pub fn forget_what_changed(&mut self, lag: &Lag) {
        for (Difference { frontend, kind }, (standing, _)) in &mut self.differences {
            if lag.explains(&frontend.service, kind.backend().map(|to| to.ip()), self.time) {
                *standing = Standing::Lagging;
            }
        }
    }

    /// The number of differences that another reading could turn into faults.
    pub fn unconfirmed(&self, world: &World) -> usize {
        self.standing(Standing::Unconfirmed, world).count()
            + self.misdirected.values().filter(|it| **it == Standing::Unconfirmed).count()
    }

    pub fn report(&self) -> Option<AuditReport> {
        self.report.clone()
    }

    /// Why it cannot vouch for the node's rules, if it cannot.
    pub fn shortfall(&self, world: &World) -> Option<&'static str> {
        let is_open = |standing| self.standing(standing, world).next().is_some();
        if self.report.is_none() {
            Some("none were compared with the cluster")
        } else if self.is_partial {
            Some("only some could be read or compared")
        } else if is_open(Standing::Lagging) || is_open(Standing::Unconfirmed) {
            Some("they differ from the cluster, and it is too soon to call that a fault")
        } else {
            None
        }
    }

    /// What was not compared, or not judged, as sentences.
    pub fn not_seen(&self, world: &World) -> Vec<String> {
        let unjudged = |standing, why: &str| {
            let services = self.standing(standing, world).map(|(it, _)| &it.frontend.service);
            let services: Vec<&Name> = services.dedup().collect();
            (!services.is_empty())
                .then(|| format!("the rules differ from the cluster, {why}: {}", some_of(services)))
        };
        let lagging = format!("which changed them less than {} before", Brief(world.lag.allowed()));
        (self.gaps.iter().cloned())
            .chain(unjudged(Standing::Lagging, &lagging))
            .chain(unjudged(Standing::Unconfirmed, "in one reading only"))
            .collect()
    }
}
