//! `packet_loss`: segments or lookups that leave this node for one peer are lost, and others arrive.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Row, RowKey, TrafficFinding, TrafficTally, intake::uplink_queries};
use crate::{
    facts::{
        Diagnosis, NamedAddress,
        traffic::loss::{PacketLoss, Uplink},
    },
    model::{
        query::Query,
        threshold::{Share, Thresholds},
        traffic::{Segments, Sums, add},
        traffic_report::{Culprit, Ratio, Remote},
    },
    world::World,
};

/// A path that is expected to lose this many packets, and loses none, is not like the lossy one.
const EXPECTED_LOSSES: f64 = 5.0;

/// All that was sent to one peer.
#[derive(Default)]
pub struct PeerTraffic<'a> {
    /// The traffic to its servers.
    pub sums: Sums,
    /// Everything that was sent there. Its losses are those that a retransmission proved.
    sent: Segments,
    lost_flows: u64,
    rows: Vec<(&'a RowKey, &'a Row)>,
}

impl PeerTraffic<'_> {
    pub fn loss(&self) -> Ratio {
        Ratio { part: self.sent.lost.saturating_add(self.lost_flows), whole: self.sent.sent }
    }

    /// Whether only clients are there, and nothing that was sent to them was lost.
    pub fn is_sound_client(&self) -> bool {
        self.rows.is_empty() && self.sent.lost == 0
    }

    fn is_lossy(&self, limits: &Thresholds) -> bool {
        let Ratio { part, whole } = self.loss();
        part >= limits.loss_packets.into()
            && self.sent.lossy_flows.len() >= limits.loss_flows as usize
            && limits.loss_share.is_reached(part, whole)
    }

    /// The one backend that has all the loss, if the peer's other traffic is enough to have shown some.
    fn only_lossy_backend(&self) -> Option<NamedAddress> {
        let lossy = self.rows.iter().filter(|(_, row)| row.sums.lost() + row.lost_flows > 0);
        let (key, row) = lossy.unique_by(|(key, _)| key.backend).exactly_one().ok()?;
        let its = self.rows.iter().filter(|(other, _)| other.backend == key.backend);
        let (lost, sent) = its.fold((0, 0), |(lost, sent): (u64, u64), (_, row)| {
            (lost.saturating_add(row.sums.lost() + row.lost_flows), sent.saturating_add(row.sent()))
        });
        let expected =
            Ratio { part: lost, whole: sent }.value() * self.sent.sent.saturating_sub(sent) as f64;
        (lost == self.loss().part && expected >= EXPECTED_LOSSES)
            .then(|| NamedAddress { address: key.backend, pod: row.names.pod.clone() })
    }
}

impl Row {
    fn sent(&self) -> u64 {
        self.sums.measures.to_server.sent.saturating_add(self.queries)
    }
}

impl TrafficTally {
    /// The traffic to each peer, from the rows that are `wanted`.
    pub(super) fn peers(&self, wanted: fn(&RowKey) -> bool) -> BTreeMap<&Remote, PeerTraffic<'_>> {
        let mut peers = BTreeMap::<_, PeerTraffic<'_>>::new();
        for (key, row) in self.rows.iter().filter(|(key, _)| wanted(key)) {
            let Some(remote) = &row.names.remote else { continue };
            let peer = peers.entry(remote).or_default();
            peer.sums.merge(&row.sums);
            let to_server = row.sums.measures.to_server.clone();
            peer.sent.merge(&Segments { sent: row.sent(), lost: row.sums.lost(), ..to_server });
            peer.lost_flows += row.lost_flows;
            peer.rows.push((key, row));
        }
        for (client, segments) in &self.to_clients {
            peers.entry(client).or_default().sent.merge(segments);
        }
        peers
    }
}

pub fn find(tally: &TrafficTally, limits: &Thresholds, world: &World) -> Vec<TrafficFinding> {
    let peers = tally.peers(|key| key.judged.loss);
    let (lossy, others): (Vec<_>, Vec<_>) = peers.iter().partition(|(_, it)| it.is_lossy(limits));
    let mut all = Ratio { part: 0, whole: 0 };
    for (_, peer) in &lossy {
        add(&mut all.part, peer.loss().part);
        add(&mut all.whole, peer.loss().whole);
    }
    // A peer with little traffic may lose none by chance, and so does not clear the uplink.
    let is_clean = |peer: &PeerTraffic<'_>| {
        let Ratio { part, whole } = peer.loss();
        let expected = all.value() * whole as f64;
        expected >= EXPECTED_LOSSES && !Share::percent(25).is_reached(part, expected as u64)
    };
    let has_clean_peer = others.iter().any(|(_, peer)| is_clean(peer));
    let uplinks = uplinks(world);
    let busiest = uplinks.iter().max_by_key(|uplink| uplink.latest.sent).map(|it| it.name.clone());
    let finding = |group: &[(&&Remote, &PeerTraffic<'_>)], culprit: Culprit| {
        let is_in_group = |peer: &Remote| group.iter().any(|(it, _)| **it == peer);
        let rest = peers.iter().filter(|(peer, it)| !is_in_group(peer) && it.sent.sent > 0);
        let rest = rest.map(|(peer, it)| ((*peer).clone(), it.loss()));
        let mut sums = Sums::default();
        group.iter().for_each(|(_, peer)| sums.merge(&peer.sums));
        let rows = || group.iter().flat_map(|(_, peer)| &peer.rows);
        let only_backend =
            group.iter().exactly_one().ok().and_then(|(_, it)| it.only_lossy_backend());
        let is_certain = only_backend.is_none() && group.iter().any(|(_, it)| it.sent.lost > 0);
        let facts = PacketLoss {
            node: world.run.node.clone(),
            lossy: group.iter().map(|(peer, it)| ((**peer).clone(), it.loss())).collect(),
            others: rest.sorted_by_key(|(_, loss)| !loss.whole).collect(),
            has_clean_peer,
            address: rows().next().map(|(key, _)| key.backend.ip()),
            only_backend,
            round_trip: sums.measures.round_trip(),
            server_time: sums.measures.server_times.median(),
            slowest: sums
                .measures
                .responses
                .percentile(100)
                .max(sums.lookups.delays.percentile(100)),
            uplinks: uplinks.clone(),
        };
        let count = group.iter().fold(0, |sum: u64, (_, it)| sum.saturating_add(it.loss().part));
        let lossy_rows = rows().filter(|(_, row)| row.sums.lost() + row.lost_flows > 0);
        let subjects: BTreeSet<_> =
            lossy_rows.map(|(key, row)| key.subject(&row.names).to_string()).collect();
        TrafficFinding {
            subjects,
            lost_flows: group.iter().map(|(_, peer)| peer.lost_flows).sum(),
            ..TrafficFinding::new(&Diagnosis::of(facts).certain(is_certain), culprit, count, world)
        }
    };
    if lossy.len() > 1 && !has_clean_peer {
        return vec![finding(&lossy, Culprit::Interface(busiest.unwrap_or("the uplink".into())))];
    }
    lossy.iter().map(|one @ (peer, _)| finding(&[*one], Culprit::Peer((**peer).clone()))).collect()
}

fn uplinks(world: &World) -> Vec<Uplink> {
    let uplink = |query: Query| {
        let Query::LinkCounters(question) = query else { return None };
        let name = world.host.link_name(question.link);
        let (first, latest) = world.history.traffic.answers(question)?;
        Some(Uplink { name, first: *first, latest: *latest })
    };
    uplink_queries(world).filter_map(uplink).collect()
}
