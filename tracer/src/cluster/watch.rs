//! Lists and watches the kinds that a node needs, and no more of them than it needs.

use std::{fmt::Debug, time::Duration};

use anyhow::{Context, Result};
use futures_util::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;

use super::{access, kind::Kind, objects::Object};
use crate::background::jittered;

/// The interval at which Nodes are listed. A watch would wake every agent at every node's
/// heartbeat.
const RELIST: Duration = Duration::from_secs(600);
/// The duration of one watch. A watch that died silently is noticed when it should have ended.
const WATCH_SECONDS: u32 = 120;
const PING: Duration = Duration::from_secs(15);
const AFTER_DENIAL: Duration = Duration::from_secs(60);
/// The number of objects in a page. It is small because each page is held whole, and a Node lists
/// its images.
const PAGE: u32 = 200;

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
    /// The credentials do not allow it, or the cluster has no such kind.
    Denied(Kind),
    Applied(Object),
    Deleted(Object),
    /// The API server still answers.
    Alive,
}

type Stream = LocalBoxStream<'static, Result<WatchEvent>>;

/// The further kinds of policy that the cluster has. Asking for those that it lacks would cost each
/// node several requests a minute.
pub async fn other_policies(client: &Client) -> Vec<Kind> {
    let find = async {
        let groups = client.list_api_groups().await.ok()?.groups;
        let served = groups.iter().flat_map(|group| &group.versions);
        let mut kinds = Vec::new();
        for version in served.map(|version| &version.group_version) {
            let mut its = Vec::from_iter(
                Kind::OTHER_POLICIES.into_iter().filter(|it| it.api_version() == version),
            );
            if !its.is_empty() {
                let listed = client.list_api_group_resources(version).await.ok()?.resources;
                its.retain(|kind| listed.iter().any(|resource| resource.kind == kind.name()));
                kinds.append(&mut its);
            }
        }
        Some(kinds)
    };
    tokio::time::timeout(access::ANSWER, find).await.ok().flatten().unwrap_or_default()
}

/// After an error, what was listed can no longer be taken for current.
pub fn everything(client: &Client, node: &str, other_policies: &[Kind]) -> Stream {
    let all = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE);
    // The API server's cache has an index for these, and etcd has none.
    let only = |field: &str| all.clone().fields(&format!("{field}={node}")).any_semantic();
    let own_node = watch(client, Kind::Node, only("metadata.name")).flat_map(|event| {
        stream::iter(match event {
            Ok(WatchEvent::Listed(_, own)) => {
                own.into_iter().map(WatchEvent::Applied).map(Ok).collect()
            }
            Ok(WatchEvent::Denied(_)) => Vec::new(),
            event => vec![event],
        })
    });
    let pinging = client.clone();
    let streams = [
        watch(client, Kind::Service, all.clone()),
        watch(client, Kind::EndpointSlice, all.clone()),
        watch(client, Kind::NetworkPolicy, all.clone()),
        watch(client, Kind::Pod, only("spec.nodeName")),
        own_node.boxed_local(),
        slow_list(client, Kind::Node),
        slow_list(client, Kind::ServiceCIDR),
        every(PING, move || {
            let client = pinging.clone();
            async move { access::ping(&client).await.map(|()| WatchEvent::Alive) }
        }),
    ];
    let others = other_policies.iter().map(|kind| watch(client, *kind, all.clone()));
    stream::select_all(streams.into_iter().chain(others)).boxed_local()
}

fn api(client: &Client, kind: Kind) -> Api<DynamicObject> {
    let kind = GroupVersionKind::gvk(kind.group(), kind.version(), kind.name());
    Api::all_with(client.clone(), &ApiResource::from_gvk(&kind))
}

fn compact(kind: Kind, object: DynamicObject) -> Option<Object> {
    let read = serde_json::to_value(object).map_err(Into::into);
    let read = read.and_then(|value| Object::of_kind(kind, &value));
    read.inspect_err(|error| tracing::warn!("skipping an object: {error:#}")).ok()
}

fn is_denial(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if matches!(status.code, 403 | 404))
}

fn watch(client: &Client, kind: Kind, config: watcher::Config) -> Stream {
    const EXPIRED: u16 = 410;
    let start = (client.clone(), config);
    let events = move || watcher::watcher(api(&start.0, kind), start.1.clone()).boxed_local();
    let next = move |(mut stream, again): (Option<LocalBoxStream<'static, _>>, _)| async move {
        let events: &dyn Fn() -> LocalBoxStream<'static, watcher::Result<Event<DynamicObject>>> =
            &again;
        let mut listed = Vec::new();
        let event = loop {
            let Some(open) = &mut stream else {
                tokio::time::sleep(jittered(AFTER_DENIAL)).await;
                stream = Some(events());
                continue;
            };
            let event = match open.next().await? {
                Ok(Event::Init) => None,
                Ok(Event::InitApply(object)) => {
                    listed.extend(compact(kind, object));
                    continue;
                }
                Ok(Event::InitDone) => Some(WatchEvent::Listed(kind, std::mem::take(&mut listed))),
                Ok(Event::Apply(object)) => compact(kind, object).map(WatchEvent::Applied),
                Ok(Event::Delete(object)) => compact(kind, object).map(WatchEvent::Deleted),
                // The watcher lists again by itself.
                Err(watcher::Error::WatchError(status)) if status.code == EXPIRED => None,
                Err(
                    watcher::Error::InitialListFailed(error)
                    | watcher::Error::WatchStartFailed(error),
                ) if is_denial(&error) => {
                    stream = None;
                    Some(WatchEvent::Denied(kind))
                }
                Err(error) => break Err(error.into()),
            };
            listed.clear();
            if let Some(event) = event {
                break Ok(event);
            }
        };
        Some((event, (stream, again)))
    };
    stream::unfold((Some(events()), events), next).boxed_local()
}

fn slow_list(client: &Client, kind: Kind) -> Stream {
    let api = api(client, kind);
    every(RELIST, move || list(api.clone(), kind))
}

async fn list(api: Api<DynamicObject>, kind: Kind) -> Result<WatchEvent> {
    match list_in_pages(&api, ListParams::default(), |object| compact(kind, object)).await {
        Err(error) if error.downcast_ref().is_some_and(is_denial) => Ok(WatchEvent::Denied(kind)),
        listed => Ok(WatchEvent::Listed(kind, listed?)),
    }
}

/// What `keep` makes of each object.
pub async fn list_in_pages<K: Clone + DeserializeOwned + Debug, T>(
    api: &Api<K>,
    wanted: ListParams,
    keep: impl Fn(K) -> Option<T>,
) -> Result<Vec<T>> {
    let (mut kept, mut page) = (Vec::new(), wanted.limit(PAGE));
    loop {
        let list = tokio::time::timeout(6 * access::ANSWER, api.list(&page))
            .await
            .context("no answer")??;
        kept.extend(list.items.into_iter().filter_map(&keep));
        page.continue_token = list.metadata.continue_.filter(|token| !token.is_empty());
        if page.continue_token.is_none() {
            return Ok(kept);
        }
    }
}

/// At once, and then after each `period` or a little more.
fn every<F: Future<Output = Result<WatchEvent>> + 'static>(
    period: Duration,
    mut work: impl FnMut() -> F + 'static,
) -> Stream {
    let pauses =
        std::iter::once(Duration::ZERO).chain(std::iter::repeat_with(move || jittered(period)));
    stream::iter(pauses).then(tokio::time::sleep).then(move |()| work()).boxed_local()
}
