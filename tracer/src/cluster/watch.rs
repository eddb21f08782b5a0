//! Chooses what a node lists and watches: the kinds that it needs, and no more of them than it needs.

use std::{cell::Cell, rc::Rc, time::Duration};

use anyhow::Result;
use futures_util::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use kube::{Client, api::ListParams};
use serde_json::Value;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    access,
    follow::{compact, follow},
    kind::Kind,
    list::list,
    objects::Object,
    peer_nodes::PeerNodes,
    request::{self, Refusal},
};
use crate::background::jittered;

/// The interval at which a kind that is not watched is listed. A watch of all Nodes would wake at
/// every node's heartbeat.
const RELIST: Duration = Duration::from_secs(600);
/// The silence after which the server is asked whether it is still there.
const PING_AFTER: Duration = Duration::from_secs(15);

/// The kinds of which a `Listed` or a `Denied` must come before the state is whole.
pub const KINDS: [Kind; 6] = [
    Kind::Service,
    Kind::EndpointSlice,
    Kind::NetworkPolicy,
    Kind::Pod,
    Kind::Node,
    Kind::ServiceCIDR,
];

pub enum WatchEvent {
    /// The complete list of the objects of one kind.
    Listed(Kind, Vec<Object>),
    /// Some objects of a kind that is read only in part. They are added to those that are known.
    ListedSome(Kind, Vec<Object>),
    /// The credentials do not allow it, or the cluster has no such kind.
    Denied(Kind),
    /// The server is too busy to tell of this kind's changes, until `Watching` or `Listed` comes.
    Behind(Kind),
    Watching(Kind),
    Applied(Object),
    Deleted(Object),
    /// The API server still answers.
    Alive,
}

/// After an error, what was listed can no longer be taken for current.
pub type Events = LocalBoxStream<'static, Result<WatchEvent>>;

/// The further kinds of policy that the cluster has. Asking for those that it lacks would cost each
/// node several requests a minute.
pub async fn other_policies(client: &Client) -> Result<Vec<Kind>> {
    let groups = discover(client, "/apis").await?;
    let served = each(&groups["groups"]).flat_map(|group| each(&group["versions"]));
    let mut kinds = Vec::new();
    for version in served.filter_map(|version| version["groupVersion"].as_str()) {
        let mut its = Vec::from_iter(
            Kind::OTHER_POLICIES.into_iter().filter(|it| it.api_version() == version),
        );
        if !its.is_empty() {
            let listed = discover(client, &format!("/apis/{version}")).await?;
            its.retain(|kind| each(&listed["resources"]).any(|it| it["kind"] == kind.name()));
            kinds.append(&mut its);
        }
    }
    Ok(kinds)
}

fn each(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// Reads a discovery document, which is null if the server has none. It waits for a busy server,
/// because a kind of policy that is missed would have its silence taken for a broken path.
async fn discover(client: &Client, path: &str) -> Result<Value> {
    loop {
        let answer = request::fetch(client, hyper::Request::get(path).body(Vec::new())?).await;
        match answer.map_err(anyhow::Error::downcast) {
            Ok(body) => return Ok(serde_json::from_slice(&body)?),
            Err(Ok(Refusal::Busy(wait))) => sleep(wait).await,
            Err(Ok(Refusal::Denied(_) | Refusal::Expired)) => return Ok(Value::Null),
            Err(Err(error)) => return Err(error),
        }
    }
}

/// With `peers`, only those other Nodes are read. Without it, all are.
pub fn everything(
    client: &Client,
    node: &str,
    other_policies: &[Kind],
    peers: Option<&PeerNodes>,
) -> Events {
    // The API server's cache has an index for these fields.
    let only = |kind, field: &str| follow(client, kind, Some(format!("{field}={node}")));
    let is_only_source = peers.is_some();
    let own_node = only(Kind::Node, "metadata.name").flat_map(move |event| {
        stream::iter(match event {
            Ok(WatchEvent::Listed(kind, own)) if is_only_source => {
                vec![Ok(WatchEvent::ListedSome(kind, own))]
            }
            Ok(WatchEvent::Listed(_, own)) => {
                own.into_iter().map(WatchEvent::Applied).map(Ok).collect()
            }
            Ok(WatchEvent::Denied(_) | WatchEvent::Behind(_) | WatchEvent::Watching(_))
                if !is_only_source =>
            {
                Vec::new()
            }
            event => vec![event],
        })
    });
    let whole = [Kind::Service, Kind::EndpointSlice, Kind::NetworkPolicy];
    let whole = whole.iter().chain(other_policies).map(|kind| follow(client, *kind, None));
    let in_part = [
        only(Kind::Pod, "spec.nodeName"),
        own_node.boxed_local(),
        peers.map_or_else(|| relist(client, Kind::Node), |peers| peers.events(client)),
        relist(client, Kind::ServiceCIDR),
    ];
    with_pings(client, stream::select_all(whole.chain(in_part)).boxed_local())
}

/// Lists a kind at once, and then now and again.
fn relist(client: &Client, kind: Kind) -> Events {
    let next = move |(client, mut pause): (Client, Duration)| async move {
        let event = loop {
            sleep(pause).await;
            let keep = move |object: Value| compact(kind, &object);
            match list(&client, kind, ListParams::default(), keep).await.map_err(|it| it.downcast())
            {
                Ok(listed) => break Ok(WatchEvent::Listed(kind, listed.items)),
                Err(Ok(Refusal::Busy(wait))) => pause = wait,
                Err(Ok(Refusal::Denied(_) | Refusal::Expired)) => {
                    break Ok(WatchEvent::Denied(kind));
                }
                Err(Err(error)) => break Err(error),
            }
        };
        Some((event, (client, jittered(RELIST))))
    };
    stream::unfold((client.clone(), Duration::ZERO), next).boxed_local()
}

/// Asks a silent server whether it is there. A large cluster is never silent, and so costs no pings.
fn with_pings(client: &Client, events: Events) -> Events {
    let due = Rc::new(Cell::new(Instant::now() + PING_AFTER));
    let next = |(client, due): (Client, Rc<Cell<Instant>>)| async move {
        while Instant::now() < due.get() {
            sleep_until(due.get()).await;
        }
        Some((access::ping(&client).await.map(|()| WatchEvent::Alive), (client, due)))
    };
    let pings = stream::unfold((client.clone(), due.clone()), next);
    let all = stream::select(events, pings);
    all.inspect(move |_| due.set(Instant::now() + jittered(PING_AFTER))).boxed_local()
}
