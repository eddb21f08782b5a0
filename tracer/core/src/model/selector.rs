//! Kubernetes label selectors.

use std::{collections::BTreeMap, str::FromStr, sync::Arc};

use serde::Deserialize;

/// Sorted by key. A map of one or two entries would take ten times the memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels(Arc<[(String, String)]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&String> {
        self.iter().find(|(own, _)| own == key).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = &(String, String)> {
        self.0.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<BTreeMap<String, String>> for Labels {
    fn from(labels: BTreeMap<String, String>) -> Self {
        Self(labels.into_iter().collect())
    }
}

/// Selects what meets all its requirements. An empty one selects everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Requirement {
    pub key: String,
    pub operator: Operator,
    #[serde(default)]
    pub values: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn selects(&self, labels: &Labels) -> bool {
        self.0.iter().all(|wanted| wanted.is_met_by(labels.get(&wanted.key).map(String::as_str)))
    }

    /// Whether it may select something of which only this one label is known.
    pub fn allows(&self, key: &str, value: &str) -> bool {
        self.0.iter().all(|wanted| wanted.key != key || wanted.is_met_by(Some(value)))
    }
}

impl Requirement {
    fn is_met_by(&self, value: Option<&str>) -> bool {
        let is_listed = self.values.iter().any(|listed| Some(listed.as_str()) == value);
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}

/// Reads the form that `kubectl -l` takes.
impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_set = false;
        let terms = text.split(|letter| {
            in_set = (in_set || letter == '(') && letter != ')';
            letter == ',' && !in_set
        });
        let parse = |term: &str| {
            requirement(term.trim()).ok_or_else(|| {
                format!("`{term}` is not like `app=web`, `app!=web`, `app in (a,b)` or `!app`")
            })
        };
        terms.map(parse).collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(term: &str) -> Option<Requirement> {
    let (key, operator, values) = if let Some((head, set)) = term.split_once('(') {
        let (key, word) = head.trim_end().rsplit_once(' ')?;
        let operator = match word {
            "in" => Operator::In,
            "notin" => Operator::NotIn,
            _ => return None,
        };
        (key, operator, set.strip_suffix(')')?.split(',').collect())
    } else if let Some((key, value)) = term.split_once("!=") {
        (key, Operator::NotIn, vec![value])
    } else if let Some((key, value)) = term.split_once("==").or_else(|| term.split_once('=')) {
        (key, Operator::In, vec![value])
    } else if let Some(key) = term.strip_prefix('!') {
        (key, Operator::DoesNotExist, Vec::new())
    } else {
        (term, Operator::Exists, Vec::new())
    };
    let key = key.trim();
    let values: Vec<String> = values.into_iter().map(|value| value.trim().into()).collect();
    let plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    (!key.is_empty() && plain(key) && values.iter().all(|value| plain(value)))
        .then(|| Requirement { key: key.into(), operator, values })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectl_forms_select_as_kubectl_does() {
        let labels = Labels::from(BTreeMap::from([
            ("app".into(), "web".into()),
            ("tier".into(), "front".into()),
        ]));
        for (text, expected) in [
            ("app=web", true),
            ("app == web, tier", true),
            ("app!=web", false),
            ("zone!=a", true),
            ("app in (db, web),!zone", true),
            ("tier notin (front,back)", false),
            ("zone", false),
        ] {
            assert_eq!(text.parse::<Selector>().unwrap().selects(&labels), expected, "{text}");
        }
    }

    #[test]
    fn a_malformed_selector_is_refused() {
        for text in ["", "app=web,", "app in (a", "app within (a)", "a b", "=web"] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
