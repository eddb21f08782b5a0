//! The state that a rotated file must begin with, to be read alone.

use std::collections::{BTreeMap, BTreeSet};

use tracer_core::model::{
    host::{HostChange, HostItem},
    net::{IfIndex, Time},
    observation::{Hook, Hooked, Observation},
};

/// A monitor would collect them without end.
const MOST_BLIND_SPOTS: usize = 50;

/// The kinds of observation of which each replaces the last, in the order that the core needs them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Latest {
    Run,
    Mode,
    RuleLag,
    Thresholds,
    Strict,
    Baseline,
    PodWithoutNetwork,
    Cluster,
    Cni,
    Untested,
    PeerEndpoints,
    Counters,
}

#[derive(Default)]
pub struct Preamble {
    latest: BTreeMap<Latest, Observation>,
    host: BTreeSet<HostItem>,
    hooked: BTreeMap<IfIndex, Hooked>,
    blind: BTreeSet<String>,
    hooks: Vec<Hook>,
    time: Time,
}

impl Preamble {
    pub fn note(&mut self, observation: &Observation) {
        let mut keep = |kind: Latest| drop(self.latest.insert(kind, observation.clone()));
        match observation {
            Observation::Run(_) => keep(Latest::Run),
            Observation::Mode(_) => keep(Latest::Mode),
            Observation::RuleLag(_) => keep(Latest::RuleLag),
            Observation::Thresholds(_) => keep(Latest::Thresholds),
            Observation::Strict => keep(Latest::Strict),
            Observation::Baseline(_) => keep(Latest::Baseline),
            Observation::PodWithoutNetwork(_) => keep(Latest::PodWithoutNetwork),
            Observation::PeerEndpoints(_) => keep(Latest::PeerEndpoints),
            Observation::Cluster(_) => keep(Latest::Cluster),
            Observation::Cni(_) => keep(Latest::Cni),
            Observation::Untested(_) => keep(Latest::Untested),
            Observation::Counters(_) => keep(Latest::Counters),
            Observation::ClusterChange(change) => {
                if let Some(Observation::Cluster(state)) = self.latest.get_mut(&Latest::Cluster) {
                    state.apply(change);
                }
            }
            Observation::Host(change) => {
                for item in &change.removed {
                    self.host.remove(item);
                }
                self.host.extend(change.added.iter().cloned());
            }
            Observation::Hooked(hooked) => drop(self.hooked.insert(hooked.link, *hooked)),
            Observation::Blind(sentence) if self.blind.len() < MOST_BLIND_SPOTS => {
                self.blind.extend([sentence.clone()])
            }
            Observation::Ready { hooks, .. } => self.hooks.clone_from(hooks),
            Observation::Tick(time) => self.time = *time,
            _ => {}
        }
    }

    /// Ends with `Ready`, as the start of a run does.
    pub fn observations(&mut self) -> Vec<Observation> {
        let index = |item: &HostItem| match item {
            HostItem::Link(link) => Some(link.index),
            _ => None,
        };
        let links: BTreeSet<IfIndex> = self.host.iter().filter_map(index).collect();
        self.hooked.retain(|link, _| links.contains(link));
        let added = self.host.iter().cloned().collect();
        (self.latest.values().cloned())
            .chain([Observation::Host(HostChange { time: self.time, removed: Vec::new(), added })])
            .chain(self.hooked.values().copied().map(Observation::Hooked))
            .chain(self.blind.iter().cloned().map(Observation::Blind))
            .chain([Observation::Ready { time: self.time, hooks: self.hooks.clone() }])
            .collect()
    }

    /// What leads from this state to a `later` one, across a gap that ends at `time`.
    ///
    /// The node may have changed as early as the gap began, so that comes first. A Service may have
    /// changed as late as it ended, and its rules may still lag, so the cluster comes after the gap.
    pub fn changes_to(&self, later: Self, time: Time) -> Vec<Observation> {
        let removed = self.host.difference(&later.host).cloned().collect();
        let added = later.host.difference(&self.host).cloned().collect();
        let is_new = |(kind, new): &(Latest, Observation)| self.latest.get(kind) != Some(new);
        let (counters, others): (Vec<_>, Vec<_>) = (later.latest.into_iter())
            .filter(is_new)
            .map(|(_, new)| new)
            .partition(|new| matches!(new, Observation::Counters(_)));
        [Observation::Host(HostChange { time, removed, added })]
            .into_iter()
            .chain(later.hooked.into_values().map(Observation::Hooked))
            .chain(later.blind.into_iter().map(Observation::Blind))
            .chain(counters)
            .chain([Observation::Gap(time)])
            .chain(others)
            .collect()
    }
}
