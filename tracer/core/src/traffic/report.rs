//! Puts the sums into the verdict: beside each address and backend, and for each peer and queue.

use std::{collections::BTreeMap, net::SocketAddr};

use itertools::Itertools;

use super::{RowNames, TrafficTally};
use crate::model::{
    histogram::Histogram,
    net::{Protocol, Time},
    report::{BackendResult, ClientKind, TargetResult},
    traffic::Sums,
    traffic_report::{PeerReport, Percentiles, QueueReport, Remote, TrafficReport},
};

type TargetKey = (SocketAddr, Protocol, ClientKind);

impl TrafficTally {
    /// The sampled waits of the packets to and from each address and port.
    fn waits(&self) -> BTreeMap<(Protocol, SocketAddr), Histogram> {
        let mut waits = BTreeMap::<_, Histogram>::new();
        for (tuple, flow) in self.queues.values().flat_map(|queue| &queue.flows) {
            for end in [tuple.src, tuple.dst] {
                waits.entry((tuple.proto, end)).or_default().merge(&flow.waits);
            }
        }
        waits
    }

    /// Gives each target and backend its traffic. One that had no new flow is added.
    pub fn add_to_targets(&self, targets: &mut Vec<TargetResult>) {
        let key_of = |target: &TargetResult| (target.dst, target.proto, target.client);
        if self.rows.keys().all(|key| key.is_probe) {
            return;
        }
        let mut places: BTreeMap<TargetKey, usize> = targets.iter().map(key_of).zip(0..).collect();
        // Where a socket or the host translates, the hooks see only the backend's address.
        let by_backend: BTreeMap<TargetKey, TargetKey> = (targets.iter())
            .flat_map(|it| it.backends.iter().map(move |backend| (backend.address, it)))
            .map(|(backend, it)| ((backend, it.proto, it.client), key_of(it)))
            .collect();
        let mut sums = BTreeMap::<TargetKey, BTreeMap<SocketAddr, (&RowNames, Sums)>>::new();
        for (key, row) in self.rows.iter().filter(|(key, _)| !key.is_probe) {
            let own = (key.frontend, key.proto, key.client);
            let target =
                by_backend.get(&own).filter(|_| !places.contains_key(&own)).unwrap_or(&own);
            let backend = sums.entry(*target).or_default().entry(key.backend);
            backend.or_insert((&row.names, Sums::default())).1.merge(&row.sums);
        }
        let waits = self.waits();
        for (key @ (dst, proto, client), backends) in sums {
            let at = *places.entry(key).or_insert_with(|| {
                let service = backends.values().find_map(|(names, _)| names.service.clone());
                targets.push(without_flows(dst, proto, client, service.map(|(name, _)| name)));
                targets.len() - 1
            });
            let (target, mut total) = (&mut targets[at], Sums::default());
            for (address, (names, mut sums)) in backends {
                sums.waits = waits.get(&(proto, address)).cloned().unwrap_or_default();
                total.merge(&sums);
                let known = target.backends.iter().position(|it| it.address == address);
                // No hook saw a translation, so the address itself has these measures.
                if known.is_none() && address == dst {
                    continue;
                }
                let at = known.unwrap_or_else(|| {
                    target.backends.push(backend_without_flows(address, names));
                    target.backends.len() - 1
                });
                target.backends[at].traffic = Some(Box::new(TrafficReport::of(&sums)));
            }
            target.backends.sort_by_key(|backend| backend.address);
            target.traffic = Some(Box::new(TrafficReport::of(&total)));
        }
        targets.sort_by(|a, b| a.service.cmp(&b.service));
    }

    pub fn peer_reports(&self) -> Vec<PeerReport> {
        let waits = self.waits();
        let mut by_peer = BTreeMap::<&Remote, Histogram>::new();
        let remote =
            self.rows.iter().filter_map(|(key, row)| Some((key, row.names.remote.as_ref()?)));
        for (key, peer) in remote.unique_by(|(key, _)| (key.proto, key.backend)) {
            let its = waits.get(&(key.proto, key.backend));
            its.into_iter().for_each(|its| by_peer.entry(peer).or_default().merge(its));
        }
        // A node may have thousands of outside clients.
        let peers = (self.peers(|_| true).into_iter())
            .filter(|(peer, its)| matches!(peer, Remote::Node(_)) || !its.is_sound_client());
        let peers = peers.map(|(peer, mut traffic)| {
            traffic.sums.waits = by_peer.remove(peer).unwrap_or_default();
            let loss = traffic.loss();
            let traffic = TrafficReport::of(&traffic.sums);
            PeerReport { peer: peer.clone(), sent: loss.whole, lost: loss.part, traffic }
        });
        peers.collect()
    }

    pub fn queue_reports(&self) -> Vec<QueueReport> {
        let reports = self.queues.values().filter_map(|queue| {
            let (interface, flows) = (queue.link.name.clone(), queue.flows.len() as u64);
            Some(QueueReport { interface, flows, wait_ns: Percentiles::of(&queue.waits)? })
        });
        reports.collect()
    }
}

fn without_flows(
    dst: SocketAddr,
    proto: Protocol,
    client: ClientKind,
    service: Option<crate::model::service::Name>,
) -> TargetResult {
    TargetResult {
        service,
        dst,
        proto,
        client,
        flows: 0,
        delivered: 0,
        failed: 0,
        handshake_ns: None,
        backends: Vec::new(),
        traffic: None,
        last_success: Time(0),
        example: None,
    }
}

fn backend_without_flows(address: SocketAddr, names: &RowNames) -> BackendResult {
    BackendResult {
        address,
        pod: names.pod.clone(),
        node: names.node.as_deref().map(Into::into),
        delivered: 0,
        failed: 0,
        answers_directly: None,
        traffic: None,
    }
}
