//! The failed flows of a tally, in groups that each become a finding.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::Extent;
use crate::{
    facts::Diagnosis,
    model::{
        cause::{Cause, Scope},
        net::Time,
        report::FlowReport,
        service::Name,
    },
};

/// Differing examples whose evidence is merged into one finding.
const EXAMPLES: usize = 6;
/// The number of groups of one client's stray flows from which they are one group.
const SCAN_FROM: u32 = 32;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// The node as a whole.
    Node,
    Service(Name),
    Address(SocketAddr),
    /// Another node, which was probed directly.
    Peer(Arc<str>),
    /// The many addresses and ports that one client has tried, and that no Service has.
    Scan(IpAddr),
}

pub type Key = (Scope, Cause, Subject);

#[derive(Clone, Default)]
pub struct Group {
    pub count: u64,
    /// How many of them another flow speaks against.
    pub contradicted: u64,
    pub first: Option<Time>,
    pub last: Time,
    pub persists: bool,
    pub examples: Vec<(Option<Arc<FlowReport>>, Arc<Diagnosis>)>,
    /// The client, if all of them are its stray flows.
    stray_of: Option<IpAddr>,
}

impl Group {
    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        self.contradicted += other.contradicted;
        self.first = self.first.into_iter().chain(other.first).min();
        self.last = self.last.max(other.last);
        self.persists |= other.persists;
        other
            .examples
            .iter()
            .for_each(|(report, diagnosis)| self.add_example(report.as_ref(), diagnosis));
    }

    pub fn add_example(&mut self, report: Option<&Arc<FlowReport>>, diagnosis: &Arc<Diagnosis>) {
        let path = |report: Option<&Arc<FlowReport>>| report.map(|r| (r.client, r.dst, r.backend));
        let mut alike = self
            .examples
            .iter()
            .filter(|(_, known)| known.is_contradicted == diagnosis.is_contradicted);
        let has_room = alike.clone().count() < EXAMPLES;
        if has_room
            && (report.is_none() || alike.all(|(known, _)| path(known.as_ref()) != path(report)))
        {
            self.examples.push((report.cloned(), diagnosis.clone()));
            self.examples.sort_by_key(|(report, _)| {
                report.as_ref().map(|report| (report.client, report.dst.is_ipv6()))
            });
        }
    }
}

#[derive(Clone, Default)]
pub struct Groups {
    pub all: BTreeMap<Key, Group>,
    extent: Extent,
    /// The number of groups that each cause has had, and that each client's stray flows have begun.
    per_cause: BTreeMap<Cause, usize>,
    per_client: BTreeMap<IpAddr, u32>,
}

impl Groups {
    pub fn new(extent: Extent) -> Self {
        Self { extent, ..Self::default() }
    }

    /// The group for some flows. `stray_of` is their client, if they are its stray flows.
    pub fn group(&mut self, mut key: Key, stray_of: Option<IpAddr>) -> &mut Group {
        // Past this many groups for a cause, further addresses and Services share one.
        let most = if self.extent == Extent::Slice { 128 } else { 1 << 17 };
        let is_full = self.per_cause.get(&key.1).is_some_and(|groups| *groups >= most);
        let is_vital = matches!(&key.2, Subject::Service(name) if name.is_vital());
        if let Some(client) = stray_of.filter(|client| self.is_scanning(*client, &key, is_full)) {
            key.2 = Subject::Scan(client);
        } else if is_full && !is_vital && !self.all.contains_key(&key) {
            key.2 = Subject::Node;
        }
        let groups = self.per_cause.entry(key.1).or_default();
        let group = self.all.entry(key).or_insert_with(|| {
            *groups += 1;
            Group { stray_of, ..Group::default() }
        });
        group.stray_of = group.stray_of.filter(|known| Some(*known) == stray_of);
        group
    }

    /// Notes a client's stray flows. Once it has too many groups, they become one for each cause.
    fn is_scanning(&mut self, client: IpAddr, key: &Key, is_full: bool) -> bool {
        let before = self.per_client.get(&client).copied().unwrap_or(0);
        let groups = match key.2 {
            _ if before >= SCAN_FROM => return true,
            Subject::Scan(_) => SCAN_FROM,
            _ if is_full || self.all.contains_key(key) => return false,
            _ => before + 1,
        };
        self.per_client.insert(client, groups);
        if groups >= SCAN_FROM {
            let own = Vec::from_iter(self.all.extract_if(.., |_, it| it.stray_of == Some(client)));
            for ((scope, cause, _), group) in own {
                self.per_cause.entry(cause).and_modify(|groups| *groups -= 1);
                self.group((scope, cause, Subject::Scan(client)), Some(client)).merge(&group);
            }
        }
        groups >= SCAN_FROM
    }

    pub fn merge(&mut self, other: &Self) {
        for (key, group) in &other.all {
            self.group(key.clone(), group.stray_of).merge(group);
        }
    }
}
