//! Reads what `kubectl get -o json` or `-o yaml` prints, and what `kubectl cluster-info dump` does.

use std::fmt;

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use serde::{
    Deserialize, Deserializer,
    de::{
        MapAccess, SeqAccess, Visitor,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use serde_json::{Map, Value};
use tracer_core::model::cluster::ClusterState;

use super::{kind::Kind, objects::Object, store::Store};

const MAX_YAML_DEPTH: usize = 64;
const KUBECTL_ERRORS: [&str; 4] = [
    "Error from server",
    "error: ",
    "The connection to the server",
    "Unable to connect to the server",
];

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

/// One value at the top of a file. `jq .items` leaves a bare array.
struct TopLevel(Document);

impl<'de> Deserialize<'de> for TopLevel {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(TopLevelVisitor).map(Self)
    }
}

struct TopLevelVisitor;

impl<'de> Visitor<'de> for TopLevelVisitor {
    type Value = Document;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object or List")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Document, A::Error> {
        Document::deserialize(MapAccessDeserializer::new(fields))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Document, A::Error> {
        let items = Some(Vec::deserialize(SeqAccessDeserializer::new(items))?);
        Ok(Document { items, fields: Map::new() })
    }
}

pub fn parse(text: &str) -> Result<ClusterState> {
    let mut store = Store::default();
    add_text(&mut store, text)?;
    Ok(store.state())
}

/// Adds all the objects in one file's text.
pub fn add_text(store: &mut Store, text: &str) -> Result<()> {
    let first_line = text.trim_start().lines().next().unwrap_or_default();
    let is_complaint = KUBECTL_ERRORS.iter().any(|start| first_line.starts_with(start));
    ensure!(!is_complaint, "it is an error message of kubectl's: {first_line:.300}");
    let mut documents = Vec::new();
    for part in between_logs(text) {
        documents.extend(documents_in(part)?.into_iter().map(|TopLevel(document)| document));
    }
    ensure!(!documents.is_empty(), "it is empty");
    documents.iter().try_for_each(refuse_other_files)?;
    ensure!(
        documents
            .iter()
            .any(|document| document.items.is_some() || document.fields.contains_key("kind")),
        "it holds no Kubernetes object"
    );
    documents.into_iter().try_for_each(|document| add_document(store, document))
}

/// Refuses what has a `kind`, and would otherwise read as a cluster with nothing in it.
fn refuse_other_files(Document { fields, .. }: &Document) -> Result<()> {
    let text = |field: &str| fields.get(field).and_then(Value::as_str).unwrap_or_default();
    let is_kubeconfig = fields.contains_key("clusters") && fields.contains_key("contexts");
    ensure!(
        !is_kubeconfig && (text("kind"), text("apiVersion")) != ("Config", "v1"),
        "it is a kubeconfig, which goes with --kubeconfig"
    );
    ensure!(
        text("kind") != "Status",
        "it is an error from the API server: {:.300}",
        text("message")
    );
    Ok(())
}

/// The parts of the text around the containers' logs that `kubectl cluster-info dump` puts in it.
fn between_logs(text: &str) -> impl Iterator<Item = &str> {
    let mut parts = text.split("\n==== START logs for container ");
    let first = parts.next();
    let after_log = |part| str::rsplit_once(part, "==== END logs for container ");
    first.into_iter().chain(parts.filter_map(move |it| Some(after_log(it)?.1.split_once('\n')?.1)))
}

fn documents_in(text: &str) -> Result<Vec<TopLevel>> {
    if text.trim_start().starts_with(['{', '[']) {
        // YAML can begin with a brace too. If it is neither, the JSON error is the likelier one.
        return json(text).or_else(|error| {
            let other = (!error.is_eof()).then(|| yaml(text).ok()).flatten();
            other.ok_or(error).context("it is not valid JSON")
        });
    }
    let mut documents = Vec::new();
    for (start, end) in yaml_outputs(text).into_iter().chain([text.len()]).tuple_windows() {
        documents.extend(yaml(&text[start..end]).map_err(|error| match start {
            0 => error,
            _ => error.context(format!("from its line {} on", text[..start].lines().count() + 1)),
        })?);
    }
    Ok(documents)
}

/// The offsets at which an output of `kubectl get -o yaml` begins. One that follows another with no
/// `---` between them shows by the return of their first key.
fn yaml_outputs(text: &str) -> Vec<usize> {
    let (mut starts, mut first_key, mut offset) = (vec![0], None, 0);
    for line in text.split_inclusive('\n') {
        let key = line.split_once(':').map(|(key, _)| key);
        let key = key.filter(|key| key.starts_with(|first: char| first.is_ascii_alphabetic()));
        if line.starts_with("---") {
            first_key = None;
        } else if key.is_some() && key == first_key {
            starts.push(offset);
        }
        (first_key, offset) = (first_key.or(key), offset + line.len());
    }
    starts
}

fn json(text: &str) -> serde_json::Result<Vec<TopLevel>> {
    serde_json::Deserializer::from_str(text).into_iter().collect()
}

fn yaml(text: &str) -> Result<Vec<TopLevel>> {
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
