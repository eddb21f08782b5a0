//! Lists a kind from the API server's cache.
//!
//! The cache serves only whole lists: asking for pages would send each request on to etcd. So the
//! answer is parsed as it comes, and each object is made small before the next is read.

use std::{fmt, io::BufReader, marker::PhantomData};

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use kube::{Client, api::ListParams, core::Request};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use tokio::io::AsyncWriteExt;
use tokio_util::io::SyncIoBridge;

use super::{access::ANSWER, kind::Kind, request};

const BUFFER_BYTES: usize = 1 << 16;

pub struct List<T> {
    pub items: Vec<T>,
    /// The resource version from which a watch goes on.
    pub version: String,
}

/// Gives what `keep` makes of each object that the selectors in `wanted` admit.
pub async fn list<K: DeserializeOwned + 'static, T: Send + 'static>(
    client: &Client,
    kind: Kind,
    wanted: ListParams,
    keep: impl Fn(K) -> Option<T> + Send + 'static,
) -> Result<List<T>> {
    let from_cache = Request::new(kind.path()).list(&wanted.match_any())?;
    let mut body = request::send(client, from_cache).await?;
    let (mut near, far) = tokio::io::duplex(BUFFER_BYTES);
    let far = BufReader::with_capacity(BUFFER_BYTES, SyncIoBridge::new(far));
    let parsed = tokio::task::spawn_blocking(move || {
        serde_json::Deserializer::from_reader(far).deserialize_map(Whole(Items(keep, PhantomData)))
    });
    while let Some(frame) =
        tokio::time::timeout(6 * ANSWER, body.frame()).await.context("no answer")?
    {
        // Writing fails once the parser has ended, and its own result says why.
        if near.write_all(&frame?.into_data().unwrap_or_default()).await.is_err() {
            break;
        }
    }
    drop(near);
    parsed.await?.with_context(|| format!("the list of {kind} objects is not valid"))
}

/// Reads a list's `items`, through a function of each.
struct Items<F, K>(F, PhantomData<K>);

/// Reads the object that has the items.
struct Whole<F, K>(Items<F, K>);

impl<'de, K: Deserialize<'de>, T, F: Fn(K) -> Option<T>> Visitor<'de> for Whole<F, K> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<List<T>, A::Error> {
        #[derive(Deserialize)]
        struct Metadata {
            #[serde(default, rename = "resourceVersion")]
            version: String,
        }
        let mut list = List { items: Vec::new(), version: String::new() };
        while let Some(key) = fields.next_key::<String>()? {
            match &*key {
                "items" => list.items = fields.next_value_seed(&self.0)?,
                "metadata" => list.version = fields.next_value::<Metadata>()?.version,
                _ => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        Ok(list)
    }
}

impl<'de, K: Deserialize<'de>, T, F: Fn(K) -> Option<T>> DeserializeSeed<'de> for &Items<F, K> {
    type Value = Vec<T>;

    fn deserialize<D: Deserializer<'de>>(self, items: D) -> Result<Vec<T>, D::Error> {
        items.deserialize_any(self)
    }
}

impl<'de, K: Deserialize<'de>, T, F: Fn(K) -> Option<T>> Visitor<'de> for &Items<F, K> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_unit<E>(self) -> Result<Vec<T>, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Vec<T>, A::Error> {
        let mut kept = Vec::new();
        while let Some(item) = items.next_element()? {
            kept.extend((self.0)(item));
        }
        Ok(kept)
    }
}
