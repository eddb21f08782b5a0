//! The elements of sets and maps, named or written in a rule.

use std::{borrow::Cow, collections::HashMap};

use nftables::expr::{Expression, NamedExpression};
use serde_json::value::RawValue;

use super::json::{self, Compound, Expr, Statement, decode};

/// An element of a set or a map. A part that cannot be decoded is left out.
#[derive(Clone, Default)]
pub struct Element {
    /// The key's columns. Only a concatenation has more than one.
    pub key: Vec<Expr>,
    pub comment: Option<String>,
    /// What a map maps the key to.
    pub value: Option<Expr>,
}

impl Element {
    fn decode(raw: &RawValue) -> Self {
        let (key, value) = match decode::<(&RawValue, &RawValue)>(raw) {
            Some((key, value)) => (key, decode(value)),
            None => (raw, None),
        };
        Self { value, ..decode(key).map(Self::with_key).unwrap_or_default() }
    }

    fn with_key(key: Expr) -> Self {
        match key {
            Expression::Named(NamedExpression::Elem(elem)) => {
                Self { comment: elem.comment.map(Into::into), ..Self::with_key(*elem.val) }
            }
            Expression::Named(NamedExpression::Concat(key)) => Self { key, ..Self::default() },
            key => Self { key: vec![key], ..Self::default() },
        }
    }
}

/// A table's named sets and maps, by `@name`.
///
/// Those that rules fill are left out, because their elements may have been different when the
/// packet came.
#[derive(Default)]
pub struct Sets(HashMap<String, Vec<Element>>);

impl Sets {
    pub fn add(&mut self, set: &json::Set<'_>) {
        let is_dynamic =
            |flag: &Expr| matches!(flag, Expression::String(flag) if flag == "dynamic");
        let dynamic = match &set.flags {
            Some(Expression::List(flags)) => flags.iter().any(is_dynamic),
            flag => flag.as_ref().is_some_and(is_dynamic),
        };
        if !dynamic {
            let elements = set.elements.iter().map(|raw| Element::decode(raw));
            self.0.insert(format!("@{}", set.name), elements.collect());
        }
    }

    /// Leaves out the sets that a rule fills. nft 1.0.6 does not print the `dynamic` flag in JSON.
    pub fn remove_filled_by(&mut self, rule: &json::Rule<'_>) {
        for raw in rule.statements.iter().filter(|raw| raw.get().contains('@')) {
            match Statement::decode(raw) {
                Statement::Update { set } => self.0.remove(&set),
                // For example, `update @name { ip saddr : ip daddr }`.
                Statement::Text(text) => text.split(' ').nth(1).and_then(|set| self.0.remove(set)),
                _ => None,
            };
        }
    }

    /// The elements of an operand: a named set, a set written in the rule, or a single value. None
    /// if they are not known.
    pub fn elements(&self, operand: &RawValue) -> Option<Cow<'_, [Element]>> {
        if let Some(Compound::Set(elements)) = decode(operand) {
            return Some(elements.into_iter().map(Element::decode).collect());
        }
        match decode(operand)? {
            Expression::String(name) if name.starts_with('@') => self.0.get(&*name).map(Cow::from),
            value => Some(vec![Element::with_key(value)].into()),
        }
    }
}
