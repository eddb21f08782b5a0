//! Follows one kind: it is listed once, and then watched from where the last watch ended.

use std::time::Duration;

use anyhow::Result;
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, LocalBoxStream},
};
use http_body_util::BodyExt;
use hyper::StatusCode;
use kube::{
    Client,
    api::{ListParams, WatchParams},
    core::Request,
};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::{
    codec::{FramedRead, LinesCodec},
    io::StreamReader,
};

use super::{
    access::ANSWER,
    kind::Kind,
    list::list,
    objects::Object,
    request::{self, Refusal},
    watch::{Events, WatchEvent},
};
use crate::background::jittered;

/// The shortest duration of one watch. One that died silently is noticed when it should have ended.
const WATCH: Duration = Duration::from_secs(195);
/// The least time from one watch's start to the next request.
const BETWEEN_WATCHES: Duration = Duration::from_secs(1);
const AFTER_DENIAL: Duration = Duration::from_secs(60);
/// The time for which a busy server may hold a kind back before what was listed counts as old.
const BEHIND_AFTER: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// More than any object that etcd takes.
const MOST_EVENT_BYTES: usize = 16 << 20;

/// An open watch.
struct Watch {
    lines: LocalBoxStream<'static, Result<String>>,
    ends_by: Instant,
}

#[derive(Deserialize)]
struct Line {
    #[serde(rename = "type")]
    kind: String,
    object: Value,
}

struct Follower {
    client: Client,
    kind: Kind,
    fields: Option<String>,
    /// None until the kind has been listed, and once the server cannot go on from there.
    version: Option<String>,
    watch: Option<Watch>,
    was_listed: bool,
    next_request: Instant,
    busy_since: Option<Instant>,
}

/// `fields` is a field selector.
pub fn follow(client: &Client, kind: Kind, fields: Option<String>) -> Events {
    let follower = Follower {
        client: client.clone(),
        kind,
        fields,
        version: None,
        watch: None,
        was_listed: false,
        next_request: Instant::now(),
        busy_since: None,
    };
    stream::unfold(follower, |mut it| async move { Some((it.next().await, it)) }).boxed_local()
}

pub fn compact(kind: Kind, object: &Value) -> Option<Object> {
    let read = Object::of_kind(kind, object);
    read.inspect_err(|error| tracing::warn!("skipping an object: {error:#}")).ok()
}

impl Follower {
    async fn next(&mut self) -> Result<WatchEvent> {
        loop {
            let event = match self.step().await {
                Ok(event) => event,
                Err(error) => self.take_refusal(error.downcast()?),
            };
            if let Some(event) = event {
                return Ok(event);
            }
        }
    }

    /// Only this kind waits, or is listed again. The others go on as they were.
    fn take_refusal(&mut self, refusal: Refusal) -> Option<WatchEvent> {
        let now = Instant::now();
        self.watch = None;
        match refusal {
            Refusal::Busy(asked) => {
                let since = *self.busy_since.get_or_insert(now);
                self.next_request = now + asked.max(((now - since) / 2).min(LONGEST_BACKOFF));
                (self.was_listed && self.next_request - since > BEHIND_AFTER)
                    .then_some(WatchEvent::Behind(self.kind))
            }
            Refusal::Denied(_) => {
                (self.version, self.next_request) = (None, now + jittered(AFTER_DENIAL));
                Some(WatchEvent::Denied(self.kind))
            }
            Refusal::Expired => {
                self.version = None;
                None
            }
        }
    }

    async fn step(&mut self) -> Result<Option<WatchEvent>> {
        let Some(watch) = &mut self.watch else {
            sleep_until(self.next_request).await;
            let event = match self.version.clone() {
                Some(version) => self.begin_watch(&version).await?,
                None => self.list().await?,
            };
            self.busy_since = None;
            return Ok(Some(event));
        };
        match timeout_at(watch.ends_by, watch.lines.next()).await {
            Ok(Some(line)) => self.take_line(serde_json::from_str(&line?)?),
            Ok(None) | Err(_) => {
                self.watch = None;
                Ok(None)
            }
        }
    }

    async fn list(&mut self) -> Result<WatchEvent> {
        let wanted = ListParams { field_selector: self.fields.clone(), ..ListParams::default() };
        let kind = self.kind;
        let listed = list(&self.client, kind, wanted, move |it: Value| compact(kind, &it)).await?;
        (self.version, self.was_listed) = (Some(listed.version), true);
        Ok(WatchEvent::Listed(kind, listed.items))
    }

    async fn begin_watch(&mut self, version: &str) -> Result<WatchEvent> {
        let length = jittered(WATCH);
        let wanted = WatchParams { field_selector: self.fields.clone(), ..WatchParams::default() };
        let wanted = wanted.timeout(length.as_secs() as u32);
        let request = Request::new(self.kind.path()).watch(&wanted, version)?;
        let body = request::send(&self.client, request).await?.into_data_stream();
        let codec = LinesCodec::new_with_max_length(MOST_EVENT_BYTES);
        let lines = FramedRead::new(StreamReader::new(body.map_err(std::io::Error::other)), codec);
        let now = Instant::now();
        self.watch =
            Some(Watch { lines: lines.err_into().boxed_local(), ends_by: now + length + ANSWER });
        self.next_request = now + BETWEEN_WATCHES;
        Ok(WatchEvent::Watching(self.kind))
    }

    fn take_line(&mut self, Line { kind, object }: Line) -> Result<Option<WatchEvent>> {
        if kind == "ERROR" {
            let code = StatusCode::from_u16(serde_json::from_value(object["code"].clone())?)?;
            return request::fail(code, &object, None);
        }
        if let Some(version) = object["metadata"]["resourceVersion"].as_str() {
            self.version = Some(version.into());
        }
        Ok(match &*kind {
            "ADDED" | "MODIFIED" => compact(self.kind, &object).map(WatchEvent::Applied),
            "DELETED" => compact(self.kind, &object).map(WatchEvent::Deleted),
            _ => Some(WatchEvent::Alive),
        })
    }
}
