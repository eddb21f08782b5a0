//! Reads the fields of a Kubernetes object.

use std::{collections::BTreeMap, time::UNIX_EPOCH};

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracer_core::model::{
    net::Protocol,
    selector::{Labels, Operator, Requirement, Selector},
};

/// Reads fields by JSON pointer. A null is the same as a missing field.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a Value);

impl<'a> Fields<'a> {
    pub fn at(self, pointer: &str) -> Option<&'a Value> {
        self.0.pointer(pointer).filter(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(self, pointer: &str) -> Result<Option<T>> {
        let value = self.at(pointer).map(|value| {
            T::deserialize(value).with_context(|| format!("{} is {value}", &pointer[1..]))
        });
        value.transpose()
    }

    pub fn text(self, pointer: &str) -> Option<String> {
        self.at(pointer).map(scalar).filter(|text| !text.is_empty())
    }

    pub fn is(self, pointer: &str, expected: &str) -> bool {
        self.text(pointer).is_some_and(|text| text == expected)
    }

    pub fn each(self, pointer: &str) -> impl Iterator<Item = Fields<'a>> + Clone + use<'a> {
        self.at(pointer).and_then(Value::as_array).into_iter().flatten().map(Fields)
    }

    pub fn labels(self, pointer: &str) -> Labels {
        let labels = self.at(pointer).and_then(Value::as_object).into_iter().flatten();
        BTreeMap::from_iter(labels.map(|(key, value)| (key.clone(), scalar(value)))).into()
    }

    /// The addresses or ranges in a list and in its older single field. `None` marks a headless Service.
    pub fn parsed<T: std::str::FromStr + PartialEq>(
        self,
        list: &str,
        item: &str,
        single: Option<&str>,
    ) -> Result<Vec<T>> {
        let texts = self
            .each(list)
            .filter_map(|entry| entry.text(item))
            .chain(single.and_then(|single| self.text(single)));
        let parse = |text: String| {
            text.trim()
                .parse()
                .ok()
                .with_context(|| format!("`{text}` in {} is not an address", &list[1..]))
        };
        let parsed: Result<Box<[T]>> =
            texts.unique().filter(|text| text != "None").map(parse).collect();
        parsed.map(Vec::from)
    }

    /// A timestamp, in seconds since the Unix epoch.
    pub fn time(self, pointer: &str) -> Option<u64> {
        let time = humantime::parse_rfc3339_weak(&self.text(pointer)?).ok()?;
        Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs())
    }

    /// A label selector. One that is missing selects everything.
    pub fn selector(self, pointer: &str) -> Result<Selector> {
        let equal = |(key, value)| Requirement { key, operator: Operator::In, values: vec![value] };
        let mut requirements: Vec<Requirement> =
            self.get(&format!("{pointer}/matchExpressions"))?.unwrap_or_default();
        requirements
            .extend(self.labels(&format!("{pointer}/matchLabels")).iter().cloned().map(equal));
        Ok(Selector(requirements))
    }

    /// None for a protocol that Kubernetes does not have.
    pub fn protocol(self) -> Option<Protocol> {
        let named = self.text("/protocol").map_or(Some(Protocol::Tcp), |it| it.parse().ok());
        named.filter(|proto| *proto != Protocol::Icmp)
    }
}

/// YAML reads an unquoted `1` or `true` as what it looks like, even in a label.
fn scalar(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}
