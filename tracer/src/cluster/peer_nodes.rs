//! The other Nodes that a monitor reads, one by one.
//!
//! If each monitor listed them all, the API server's work would grow with the square of the cluster.
//! So a monitor reads the first few that have endpoints, and then those that it probes or fails to
//! reach.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use itertools::Itertools;
use kube::{Client, api::ListParams};
use serde_json::Value;
use tokio::{sync::Notify, time::sleep};
use tracer_core::model::cluster::{ClusterState, Node};

use super::{
    follow::compact,
    kind::Kind,
    list::list,
    objects::Object,
    request::Refusal,
    watch::{Events, WatchEvent},
};

/// The number of Nodes that are read for having endpoints, and the number that are kept in all.
const UNASKED: usize = 16;
const MOST_KEPT: usize = 128;
/// The age at which a Node is read again if it is wanted, and the age at which one of the first is.
const RECENT: Duration = Duration::from_secs(120);
const OLD: Duration = Duration::from_secs(3600);
/// The time between two requests, once the first Nodes have been read.
const PACE: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Wanted {
    queue: VecDeque<String>,
    /// When each Node was last asked for.
    asked: BTreeMap<String, Instant>,
}

/// A handle by which any thread can ask for a Node. It then comes as a change to cluster state.
#[derive(Clone, Default)]
pub struct PeerNodes {
    wanted: Arc<Mutex<Wanted>>,
    wake: Arc<Notify>,
}

impl PeerNodes {
    fn lock(&self) -> MutexGuard<'_, Wanted> {
        self.wanted.lock().expect("no holder of this lock panics")
    }

    /// Has a Node read, unless that was done lately.
    pub fn want(&self, name: &str) {
        self.want_unless_within(name, RECENT);
    }

    fn want_unless_within(&self, name: &str, age: Duration) {
        let Wanted { queue, asked } = &mut *self.lock();
        if queue.len() < UNASKED && asked.get(name).is_none_or(|time| time.elapsed() > age) {
            asked.insert(name.into(), Instant::now());
            queue.push_back(name.into());
            self.wake.notify_one();
        }
    }

    /// Asks for the first Nodes that have endpoints, beginning with those of the API and DNS Services.
    pub(super) fn want_first(&self, state: &ClusterState, own: &str) {
        let services = || state.services.iter().flatten();
        let services = services().filter(|service| service.name.is_vital()).chain(services());
        let endpoints = services.flat_map(|service| service.endpoints.iter().flatten());
        let nodes = endpoints.filter_map(|endpoint| endpoint.node.as_deref());
        for name in nodes.filter(|name| *name != own).unique().take(UNASKED) {
            // Where endpoints come and go, the first Nodes are others each time.
            let is_wanted = {
                let asked = &self.lock().asked;
                asked.len() < UNASKED || asked.contains_key(name)
            };
            if is_wanted {
                self.want_unless_within(name, OLD);
            }
        }
    }

    /// Reads the Nodes that are wanted. A new connection begins with none of the earlier ones.
    pub(super) fn events(&self, client: &Client) -> Events {
        *self.lock() = Wanted::default();
        let next = |(nodes, client, count): (Self, Client, usize)| async move {
            if count >= UNASKED {
                sleep(PACE).await;
            }
            Some((nodes.next(&client).await, (nodes, client, count + 1)))
        };
        stream::unfold((self.clone(), client.clone(), 0), next).boxed_local()
    }

    async fn next(&self, client: &Client) -> Result<WatchEvent> {
        if let Some(name) = self.take_surplus() {
            return Ok(gone(name));
        }
        let name = loop {
            let next = self.lock().queue.pop_front();
            match next {
                Some(name) => break name,
                None => self.wake.notified().await,
            }
        };
        loop {
            let wanted = ListParams::default().fields(&format!("metadata.name={name}"));
            let keep = |node: Value| compact(Kind::Node, &node);
            match list(client, Kind::Node, wanted, keep).await.map_err(anyhow::Error::downcast) {
                Ok(mut found) => {
                    return Ok(found.items.pop().map_or(gone(name), WatchEvent::Applied));
                }
                Err(Ok(Refusal::Busy(wait))) => sleep(wait).await,
                Err(Ok(Refusal::Denied(_) | Refusal::Expired)) => return Ok(WatchEvent::Alive),
                Err(Err(error)) => return Err(error),
            }
        }
    }

    /// The Node that was wanted longest ago, if too many are kept.
    fn take_surplus(&self) -> Option<String> {
        let asked = &mut self.lock().asked;
        let oldest =
            asked.iter().min_by_key(|(_, time)| **time).filter(|_| asked.len() > MOST_KEPT);
        let name = oldest?.0.clone();
        asked.remove(&name).map(|_| name)
    }
}

fn gone(name: String) -> WatchEvent {
    WatchEvent::Deleted(Object::Node(Box::new(Node { name, ..Node::default() })))
}
