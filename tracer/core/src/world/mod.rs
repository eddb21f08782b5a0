//! Everything known of the node and the cluster, apart from flows.

mod blind;
mod changes;
mod clients;
mod gaps;
mod history;
mod lag;
mod peer_paths;
mod uplink;

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

pub use blind::BlindSpot;
use blind::Impairments;
pub use changes::Changes;
pub use clients::{ClientResults, ClientTraits, Clients};
pub use gaps::GapKind;
use gaps::{Gap, Gaps};
pub use history::{Exit, ExitSource, History};
pub use lag::{Lag, Part};
pub use peer_paths::{Peer, PeerAddress, PeerPath};
pub use uplink::{Outage, UplinkFault, Uplinks};

use crate::model::{
    baseline::Baseline,
    cluster::{Cluster, ClusterChange, ClusterState, Pod},
    filter::{Ignore, Moment, View},
    host::{CniConfig, Host, HostChange, Link, PodNetwork},
    mode::Mode,
    net::{IfIndex, Time, WallTime},
    observation::{Counters, Hook, Hooked, Run},
    packet::{Point, Sighting},
    threshold::{Threshold, Thresholds},
};
use crate::{
    audit::Audit,
    facts::{Entrance, Place},
    recent::Recent,
};

/// The longest usual delay between a change and the kernel's notification of it.
const NOTICE_LAG: Duration = Duration::from_millis(250);

/// The kernel's count of lost events is read at least this often.
const COUNTERS_LAG: Duration = Duration::from_millis(500);
/// An event that is given before a tick may be this much later than the tick's time.
const TICK_LAG: Duration = Duration::from_millis(100);

/// The time of a change to the node. On a busy node a change may be read long after it was made.
#[derive(Clone, Copy, Debug)]
pub struct ChangeTime {
    pub read: Time,
    /// The earliest time at which the change can have been made.
    pub earliest: Time,
}

#[derive(Default)]
pub struct World {
    pub run: Run,
    pub view: View,
    pub mode: Mode,
    /// When the hooks were all attached, or when this file of a rotated recording began.
    pub ready: Time,
    pub now: Time,
    pub cluster: Arc<Cluster>,
    pub host: Host,
    pub cni: CniConfig,
    pub hooks: Vec<Hook>,
    pub hooked: BTreeMap<IfIndex, Hooked>,
    pub changes: Changes,
    pub uplinks: Uplinks,
    pub history: History,
    pub counters: Counters,
    pub gaps: Gaps,
    /// What this run cannot see, as sentences, each with when it was last said.
    pub blind: Vec<(String, Time)>,
    pub impairments: Impairments,
    pub untested: Vec<String>,
    pub peer_endpoints: BTreeMap<SocketAddr, String>,
    pub is_strict: bool,
    pub baseline: Option<Baseline>,
    /// The kubelet's words, if the pod that was started to probe from got no network.
    pub pod_without_network: Option<String>,
    pub lag: Lag,
    pub audit: Audit,
    /// The thresholds that the user set for the run.
    pub thresholds: Vec<Threshold>,
    /// Whether the run measures traffic. Only then has its recording the evidence for that.
    pub has_traffic: bool,
    /// When each pod address left this node, and when another pod got it.
    departed: Recent<IpAddr, (Time, Option<Time>)>,
}

impl World {
    pub fn set_cluster(&mut self, state: ClusterState) {
        let new = Arc::new(Cluster::new(state));
        if self.cluster_age().is_some() && new.state.age_s.is_none() {
            self.lag.resumed = Some(self.now);
        }
        if self.cluster.state.services.is_some() {
            let gone = self.cluster.services().filter(|old| new.service(&old.name).is_none());
            for name in new.services().chain(gone).map(|service| &service.name) {
                let [old, new] =
                    [&self.cluster, &new].map(|cluster| cluster.service(name).map(|s| &**s));
                self.lag.note(old, new, &self.run.node, self.now);
            }
        } else {
            let (start, wall_clock) = (self.run.started, self.wall_clock(self.run.started));
            new.services().for_each(|service| self.lag.note_timestamps(service, start, wall_clock));
        }
        self.cluster = new;
        self.audit.forget_what_changed(&self.lag);
        self.review_node();
    }

    pub fn change_cluster(&mut self, change: &ClusterChange) {
        for (name, new) in &change.services {
            let old = self.cluster.service(name).map(|service| &**service);
            self.lag.note(old, new.as_deref(), &self.run.node, self.now);
        }
        Arc::make_mut(&mut self.cluster).apply(change);
        self.audit.forget_what_changed(&self.lag);
        if change.nodes.is_some() {
            self.review_node();
        }
    }

    /// The Node's addresses may have changed.
    fn review_node(&mut self) {
        if !self.host.links.is_empty() {
            self.uplinks.review(
                &self.host,
                self.cluster.node(&self.run.node),
                Some(self.change_time(self.now)),
            );
        }
    }

    /// When a change that was read at this time was made. It was after the last tick, since a tick
    /// comes only once every change before it has been given.
    pub fn change_time(&self, read: Time) -> ChangeTime {
        ChangeTime { read, earliest: self.now.min(read.before(NOTICE_LAG)) }
    }

    /// None while cluster state is current.
    pub fn cluster_age(&self) -> Option<Duration> {
        let ClusterState { age_s, read_at, .. } = &self.cluster.state;
        let since = read_at.map(|then| self.wall_clock(self.now).as_secs().saturating_sub(then));
        since.or(*age_s).map(Duration::from_secs)
    }

    /// Forgets the state that is older than `start`. Only a monitor calls this.
    pub fn age(&mut self, start: Time) {
        self.history.age(self.now);
        self.lag.age(self.now, self.thresholds().warm_up);
        self.uplinks.outages.retain(|outage| outage.until.is_none_or(|until| until >= start));
    }

    /// Forgets the blind spots that arose during the run, and were last said before `start`.
    pub fn forget_blind_spots(&mut self, start: Time) {
        self.blind.retain(|(_, time)| *time <= self.ready || *time >= start);
    }

    /// Forgets what earlier flows and readings showed, and the events that were lost among them.
    pub fn begin_round(&mut self) {
        (self.history, self.gaps, self.audit) = Default::default();
        self.impairments.begin_round(self.now);
    }

    pub fn change_host(&mut self, change: &HostChange) {
        let at_start = self.host.links.is_empty();
        let (before, stamp) = (self.host.without_routes(), self.change_time(change.time));
        self.host.apply(change);
        if !at_start {
            self.changes.record(change, stamp, &before, &self.host);
        }
        for ip in before
            .pods
            .values()
            .flat_map(|pod| &pod.addresses)
            .filter(|ip| self.host.pod_with(**ip).is_none())
        {
            self.departed.insert(*ip, (stamp.earliest, None));
        }
        for ip in self.host.pods.values().flat_map(|pod| &pod.addresses) {
            if let Some((gone, None)) = self.departed.get(ip).copied() {
                self.departed.insert(*ip, (gone, Some(change.time)));
            }
        }
        self.impairments.review_pods(&self.host, (!at_start).then_some(change.time));
        self.hooked.retain(|link, _| self.host.links.contains_key(link));
        let node = self.cluster.node(&self.run.node);
        self.uplinks.review(&self.host, node, (!at_start).then_some(stamp));
    }

    pub fn set_counters(&mut self, counters: Counters) {
        if counters.lost > self.counters.lost {
            let (from, until) = (self.now.before(COUNTERS_LAG), counters.time);
            self.gaps.add(Gap { kind: GapKind::Lost, from, until });
        }
        self.counters = counters;
    }

    /// Notes that events are missing from the last tick until `time`.
    pub fn note_gap(&mut self, kind: GapKind, time: Time) {
        self.gaps.add(Gap { kind, from: self.now, until: time + TICK_LAG });
        self.now = self.now.max(time);
    }

    /// Whether part of the recording is missing or unreadable, in the view and from `start` on.
    pub fn has_unrecorded_time(&self, start: Time) -> bool {
        let is_before_view =
            |time| self.view.since.is_some_and(|since| self.compare(time, since).is_lt());
        self.gaps.iter().any(|gap| {
            gap.kind != GapKind::Lost
                && gap.until >= start
                && !is_before_view(gap.until)
                && !self.is_after_view(gap.from)
        })
    }

    pub fn note_blind(&mut self, sentence: String) {
        const MOST: usize = 50;
        match self.blind.iter().position(|(known, _)| *known == sentence) {
            Some(at) => self.blind[at].1 = self.now,
            None => self.blind.extend((self.blind.len() < MOST).then_some((sentence, self.now))),
        }
    }

    /// None for a drop in a pod, whose interfaces have numbers of their own.
    pub fn link_of(&self, seen: &Sighting) -> Option<Arc<Link>> {
        let in_pod = matches!(&seen.point, Point::Drop(drop) if drop.netns != self.run.netns);
        self.host.links.get(&seen.link.filter(|_| !in_pod)?).cloned()
    }

    pub fn was_hooked(&self, link: IfIndex, at: Time) -> bool {
        self.hooked.get(&link).is_some_and(|hooked| hooked.time <= at)
    }

    /// Whether the pod that had this address ended before `time`.
    pub fn had_ended(&self, ip: IpAddr, time: Time) -> bool {
        /// The longest time for which a packet waits for ARP before it is dropped.
        const ARP_TIMEOUT: Duration = Duration::from_secs(4);
        let was_gone = |(gone, back): (Time, Option<Time>)| {
            gone <= time && back.is_none_or(|back| time < back + ARP_TIMEOUT)
        };
        self.departed.get(&ip).copied().is_some_and(was_gone)
    }

    /// The pod that has a namespace. An address that several pods have does not say which it is.
    pub fn pod_of(&self, network: &PodNetwork) -> Option<&Arc<Pod>> {
        let mut own = network.addresses.iter().filter(|ip| self.host.pods_sharing(**ip).is_empty());
        own.find_map(|ip| self.cluster.pod_with(*ip))
    }

    /// The pod that has a namespace, as findings name it.
    pub fn place_of(&self, network: &PodNetwork) -> Place {
        let node = self.run.node.clone();
        let entrance = network.path.clone().map(|path| Entrance { node, path });
        match self.pod_of(network) {
            Some(pod) => Place::Pod(pod.name.clone(), entrance),
            None => Place::PodBehind(self.host.link_name(network.link), entrance),
        }
    }

    pub fn is_local(&self, ip: IpAddr) -> bool {
        self.host.owns(ip) || self.host.pod_with(ip).is_some()
    }

    /// How far into the run a moment is.
    pub fn elapsed(&self, time: Time) -> Duration {
        time - self.run.started
    }

    pub fn wall_clock(&self, time: Time) -> Duration {
        Duration::from_nanos(self.run.wall_clock) + (time - self.run.started)
    }

    pub fn wall_time(&self, time: Time) -> WallTime {
        WallTime(self.wall_clock(time))
    }

    pub fn is_in_view(&self, time: Time) -> bool {
        self.view.since.is_none_or(|since| self.compare(time, since).is_ge())
            && !self.is_after_view(time)
    }

    pub fn is_after_view(&self, time: Time) -> bool {
        self.view.until.is_some_and(|until| self.compare(time, until).is_gt())
    }

    fn compare(&self, time: Time, moment: Moment) -> std::cmp::Ordering {
        match moment {
            Moment::IntoRun(offset) => (time - self.run.started).cmp(&offset),
            Moment::SinceEpoch(offset) => self.wall_clock(time).cmp(&offset),
        }
    }

    pub fn thresholds(&self) -> Thresholds {
        Thresholds::with(self.thresholds.iter().chain(&self.view.thresholds))
    }

    pub fn ignores(&self) -> impl Iterator<Item = &Ignore> {
        self.run.ignore.iter().chain(&self.view.ignore)
    }

    pub fn age_of(&self, pod: &Pod, at: Time) -> Option<Duration> {
        self.wall_clock(at).checked_sub(Duration::from_secs(pod.created?))
    }
}
