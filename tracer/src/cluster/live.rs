//! Keeps cluster state current from the API, and says how old it is when it cannot.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    sync::mpsc::{self, Receiver, Sender},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use tokio::time::{sleep, timeout_at};
use tracer_core::model::{
    cluster::{ClusterChange, ClusterState, Origin},
    service::Name,
};

use super::{
    Update,
    access::{self, Access, Connection},
    kind::Kind,
    objects::Object,
    peer_nodes::PeerNodes,
    saved::StateDir,
    store::Store,
    watch::{self, KINDS, WatchEvent},
};
use crate::background::{self, jittered};

/// The time for which changes are collected, so that they are sent as one update.
const BATCH: Duration = Duration::from_millis(200);
/// The longest wait for the first list. After it a run begins without the API's state, and takes
/// that up when it comes.
const FIRST_LIST: Duration = Duration::from_secs(20);
const SAVE_EVERY: Duration = Duration::from_secs(30);
const RETRY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(8)];

/// The first update comes once the state is loaded or given up on, and is whole.
pub fn follow(
    access: Access,
    node: String,
    folder: Option<StateDir>,
    peers: Option<PeerNodes>,
) -> Result<Receiver<Update>> {
    let (updates, receiver) = mpsc::channel();
    background::spawn(move || {
        let last = folder.as_ref().and_then(StateDir::load);
        last.iter().for_each(|(state, _)| access.learn_endpoints(state));
        access.set_endpoints(folder.iter().flat_map(StateDir::api_endpoints).collect());
        ApiWatcher { access, node, folder, peers, updates, last, last_sent: None, saved: None }
            .run()
    })?;
    Ok(receiver)
}

#[derive(Clone, Copy, PartialEq)]
enum Freshness {
    Current,
    Old,
}

struct ApiWatcher {
    access: Access,
    node: String,
    folder: Option<StateDir>,
    peers: Option<PeerNodes>,
    updates: Sender<Update>,
    /// The state, and when it was last known to be current.
    last: Option<(ClusterState, SystemTime)>,
    last_sent: Option<Freshness>,
    /// When the state was saved, and whether it has changed since.
    saved: Option<(Instant, bool)>,
}

/// What one connection has listed, and what of that has not been passed on yet.
#[derive(Default)]
struct WatchCache {
    store: Store,
    /// The kinds that are asked for, and those of them for which no answer has come yet.
    wanted: Vec<Kind>,
    unlisted: BTreeSet<Kind>,
    relisted: bool,
    kinds: BTreeSet<Kind>,
    services: BTreeSet<Name>,
}

impl ApiWatcher {
    async fn run(mut self) {
        let [shortest, longest] = RETRY;
        let mut pause = shortest;
        loop {
            let began = Instant::now();
            let Err(error) = self.stay_connected().await;
            self.report_stale(&format!(
                "the API server cannot be reached: {}",
                access::reason(&error)
            ));
            pause = if began.elapsed() > 4 * longest { shortest } else { (pause * 2).min(longest) };
            sleep(jittered(pause)).await;
        }
    }

    async fn stay_connected(&mut self) -> Result<Infallible> {
        let Connection { client, from } = self.access.connect().await?;
        let first_list = tokio::time::Instant::now() + FIRST_LIST;
        let mut discovery = std::pin::pin!(watch::other_policies(&client));
        let others = match timeout_at(first_list, &mut discovery).await {
            Ok(others) => others?,
            Err(_) => {
                self.report_stale(&format!("{from} is slow to list"));
                discovery.await?
            }
        };
        let mut events = watch::everything(&client, &self.node, &others, self.peers.as_ref());
        let wanted = [&KINDS[..], &others].concat();
        let mut cache = WatchCache {
            unlisted: wanted.iter().copied().collect(),
            wanted,
            ..WatchCache::default()
        };
        let mut due = Some(first_list);
        loop {
            let next = match due {
                // Under a steady stream of events, the timeout alone would never fire.
                Some(time) if time <= tokio::time::Instant::now() => None,
                Some(time) => timeout_at(time, events.next()).await.ok(),
                None => Some(events.next().await),
            };
            match (next, cache.is_whole()) {
                (Some(Some(Ok(WatchEvent::Behind(kind)))), _) => {
                    cache.unlisted.insert(kind);
                    due = None;
                    self.report_stale(&format!("{from} is too busy to tell of {kind} objects"));
                }
                (Some(next), was_whole) => {
                    cache.apply(next.context("the watches ended")??);
                    let soon = tokio::time::Instant::now() + BATCH * u32::from(was_whole);
                    due = if cache.is_whole() {
                        due.filter(|_| was_whole).or(Some(soon))
                    } else {
                        due
                    };
                }
                (None, is_whole) => {
                    due = None;
                    match is_whole {
                        true => self.send_update(&mut cache, &from),
                        false => self.report_stale(&format!("{from} is slow to list")),
                    }
                }
            }
        }
    }

    fn send_update(&mut self, cache: &mut WatchCache, from: &str) {
        if !cache.store.knows(Kind::Service) {
            return self.report_stale(&format!(
                "{from} does not let these credentials list and watch Services"
            ));
        }
        let is_whole =
            std::mem::take(&mut cache.relisted) || self.last_sent != Some(Freshness::Current);
        let change = cache.take_change();
        let changed = is_whole || change != ClusterChange::default();
        let (state, update) = match self.last.take().filter(|_| !is_whole) {
            Some((mut state, _)) => {
                state.apply(&change);
                (state, Update::Change(change))
            }
            None => {
                let state = cache.state(from);
                (state.clone(), Update::Whole(state))
            }
        };
        self.save(&state, changed);
        self.peers.iter().for_each(|peers| peers.want_first(&state, &self.node));
        if self.last_sent.replace(Freshness::Current) == Some(Freshness::Old) {
            tracing::info!(target: crate::output::log::ALWAYS_SHOWN, "cluster state is current again, from {from}");
        }
        self.last = Some((state, SystemTime::now()));
        if changed {
            // Sending fails only when the run is over.
            let _ = self.updates.send(update);
        }
    }

    fn save(&mut self, state: &ClusterState, changed: bool) {
        let before = self.access.endpoints();
        self.access.learn_endpoints(state);
        let Some(folder) = &self.folder else { return };
        if self.saved.is_none() || self.access.endpoints() != before {
            folder.save_api_endpoints(&self.access.endpoints());
        }
        self.saved = Some(match self.saved.map(|(time, behind)| (time, behind || changed)) {
            Some((time, true)) if time.elapsed() < SAVE_EVERY => (time, true),
            Some((time, false)) => {
                folder.confirm();
                (time, false)
            }
            _ => (Instant::now(), !folder.save_state(state)),
        });
    }

    fn report_stale(&mut self, why: &str) {
        if self.last_sent.replace(Freshness::Old) != Some(Freshness::Old) {
            tracing::warn!("{why}");
            let _ = self.updates.send(Update::Whole(super::old_state(self.last.take(), Some(why))));
        }
    }
}

impl WatchCache {
    fn is_whole(&self) -> bool {
        self.unlisted.is_empty()
    }

    fn apply(&mut self, event: WatchEvent) {
        match event {
            WatchEvent::Listed(kind, objects) => {
                let first_or_wide =
                    !self.store.knows(kind) || matches!(kind, Kind::Service | Kind::EndpointSlice);
                let ranges = |store: &Store| (kind == Kind::ServiceCIDR).then(|| store.ranges());
                let before = ranges(&self.store);
                self.store.replace(kind, objects);
                self.relisted |= first_or_wide || ranges(&self.store) != before;
                self.kinds.insert(kind);
                self.unlisted.remove(&kind);
            }
            WatchEvent::ListedSome(kind, objects) => {
                self.relisted |= !self.store.knows(kind);
                self.store.know(kind);
                self.store.extend(objects);
                self.kinds.insert(kind);
                self.unlisted.remove(&kind);
            }
            WatchEvent::Watching(kind) => drop(self.unlisted.remove(&kind)),
            WatchEvent::Denied(kind) => {
                self.relisted |= self.store.knows(kind);
                self.store.forget(kind);
                self.unlisted.remove(&kind);
            }
            // Most changes to an object are to fields that do not matter here.
            WatchEvent::Applied(object) if self.store.holds(&object) => {}
            WatchEvent::Applied(object) => {
                self.touch(&object);
                self.store.extend([object]);
            }
            WatchEvent::Deleted(object) => {
                self.touch(&object);
                self.store.remove(&object);
            }
            WatchEvent::Alive | WatchEvent::Behind(_) => {}
        }
    }

    fn touch(&mut self, object: &Object) {
        self.kinds.insert(object.kind());
        self.services.extend(object.service().cloned());
    }

    fn take_change(&mut self) -> ClusterChange {
        let (kinds, store) = (std::mem::take(&mut self.kinds), &self.store);
        let services = std::mem::take(&mut self.services).into_iter();
        ClusterChange {
            services: services.map(|name| (name.clone(), store.service(&name))).collect(),
            pods: kinds.contains(&Kind::Pod).then(|| store.pods()).flatten(),
            nodes: kinds.contains(&Kind::Node).then(|| store.nodes()).flatten(),
            policies: kinds.iter().any(|kind| kind.is_policy()).then(|| store.policies()).flatten(),
        }
    }

    fn state(&self, from: &str) -> ClusterState {
        // Clusters before 1.33 have no ServiceCIDRs.
        let denied = self
            .wanted
            .iter()
            .copied()
            .filter(|kind| !self.store.knows(*kind) && *kind != Kind::ServiceCIDR);
        let gaps = denied
            .map(|kind| format!("{kind} objects, which these credentials may not list and watch"));
        ClusterState {
            origin: Some(Origin { from: from.into(), gaps: gaps.collect() }),
            ..self.store.state()
        }
    }
}
