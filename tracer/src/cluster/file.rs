//! Reads what `kubectl get -o json` or `-o yaml` prints: a List, or several documents.

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use tracer_core::model::cluster::ClusterState;

use super::{kind::Kind, objects::Object, store::Store};

const MAX_YAML_DEPTH: usize = 64;

#[derive(Deserialize)]
#[serde(expecting = "a Kubernetes object or List")]
struct Document {
    items: Option<Vec<Item>>,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

/// Each item is made compact as it is read, so that a large List is never held whole.
#[derive(Deserialize)]
#[serde(from = "Value")]
enum Item {
    Read(Result<Option<Object>>),
    /// The API leaves out the kind in a list of one kind. A nested List waits here too.
    Unread(Value),
}

impl From<Value> for Item {
    fn from(value: Value) -> Self {
        match value["kind"].as_str().filter(|kind| !kind.ends_with("List")).map(String::from) {
            Some(kind) => Self::Read(Object::read(&kind, value)),
            None => Self::Unread(value),
        }
    }
}

pub fn parse(text: &str) -> Result<ClusterState> {
    let documents = match text.trim_start().starts_with('{') {
        // YAML can begin with a brace too. If it is neither, the JSON error is the likelier one.
        true => json(text).or_else(|error| {
            let other = (!error.is_eof()).then(|| yaml(text).ok()).flatten();
            other.ok_or(error).context("it is not valid JSON")
        }),
        false => yaml(text),
    }?;
    ensure!(!documents.is_empty(), "it is empty");
    ensure!(
        documents
            .iter()
            .any(|document| document.items.is_some() || document.fields.contains_key("kind")),
        "it holds no Kubernetes object"
    );
    let mut store = Store::default();
    documents.into_iter().try_for_each(|document| add_document(&mut store, document))?;
    Ok(store.state())
}

fn json(text: &str) -> serde_json::Result<Vec<Document>> {
    serde_json::Deserializer::from_str(text).into_iter().collect()
}

fn yaml(text: &str) -> Result<Vec<Document>> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        // The file's size bounds these. The limits on aliases stay as they are.
        budget: serde_saphyr::budget! {
            max_depth: MAX_YAML_DEPTH,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_documents: usize::MAX,
            max_total_scalar_bytes: usize::MAX,
        },
    };
    serde_saphyr::from_multiple_with_options(text, options)
        .map_err(|error| anyhow!("it is not JSON or YAML of Kubernetes objects: {error}"))
}

fn add_document(store: &mut Store, Document { items, fields }: Document) -> Result<()> {
    let kind = fields.get("kind").and_then(Value::as_str).unwrap_or("List").to_string();
    // A tool may give any list the version `v1`, which says nothing of its items' group.
    let group =
        Kind::group_in(fields.get("apiVersion")).filter(|it| !it.is_empty()).map(String::from);
    let Some(item_kind) = kind.strip_suffix("List") else {
        return Object::read(&kind, fields.into()).map(|object| store.extend(object));
    };
    // An empty list of one kind says that there is none of it.
    Kind::named(item_kind, group.as_deref()).into_iter().for_each(|kind| store.know(kind));
    for item in items.into_iter().flatten() {
        match item {
            Item::Read(object) => store.extend(object?),
            Item::Unread(list) if list.get("kind").is_some() => {
                add_document(store, serde_json::from_value(list)?)?
            }
            Item::Unread(value) if item_kind.is_empty() => {
                bail!("an item of the List has no kind; its name is {}", value["metadata"]["name"])
            }
            Item::Unread(value) => store.extend(Object::read(item_kind, value)?),
        }
    }
    Ok(())
}
