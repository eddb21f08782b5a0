//! Quotes rules as `nft list` prints them.
//!
//! nft escapes nothing in its text, so a comment or a name can hold quotes, braces and newlines.
//! The text is therefore only searched for what the JSON says is in it.

use std::collections::HashMap;

use itertools::Itertools;
use nftables::expr::{Expression, MetaKey, NamedExpression};

use super::{conditions::Selector, json::Expr, sets::Element};

/// What `nft -a` prints between a rule or an object and its handle.
const HANDLE: &str = " # handle ";

/// The family and name of each table in a listing.
pub fn table_names(listing: &str) -> impl Iterator<Item = (&str, &str)> {
    listing
        .lines()
        .filter_map(|line| line.strip_prefix("table ")?.strip_suffix(" {")?.split_once(' '))
}

/// The part of a listing that follows a table's name. None if the table is not in it.
pub fn from_table(mut listing: String, family: &str, name: &str) -> Option<String> {
    let head = format!("table {family} {name} {{{HANDLE}");
    let starts_line = |at: &usize| *at == 0 || listing[..*at].ends_with('\n');
    let at = listing.match_indices(&head).map(|(at, _)| at).find(starts_line)?;
    listing.drain(..at + head.len());
    Some(listing)
}

/// Whether the table that [`from_table`] found is dormant, so that it sees no packets.
///
/// The flags come from the text because nft 1.0.6 prints them wrongly in JSON.
pub fn is_dormant(table: &str) -> bool {
    let flags = table.lines().nth(1).and_then(|line| line.strip_prefix("\tflags "));
    flags.is_some_and(|flags| flags.split([',', ' ']).any(|flag| flag == "dormant"))
}

/// The rules in a table's text listing, found by their handles.
pub struct RuleTexts<'a> {
    listing: &'a str,
    /// For each handle, the offsets at which a line ends with it. A comment can imitate such a
    /// line, and later tables in the listing use the same handles.
    ends: HashMap<u64, Vec<usize>>,
    /// The offset at which the last rule found ends.
    position: usize,
}

impl<'a> RuleTexts<'a> {
    pub fn new(listing: &'a str) -> Self {
        let ends = listing.match_indices(HANDLE).filter_map(|(at, _)| {
            let (handle, _) = listing[at + HANDLE.len()..].split_once('\n')?;
            Some((handle.parse().ok()?, at))
        });
        Self { listing, ends: ends.into_group_map(), position: 0 }
    }

    /// The text of a rule, without its counters. Rules must be asked for in the listing's order.
    pub fn next(&mut self, handle: u64, comment: Option<&str>) -> Option<String> {
        let comment = comment.map(|text| format!(" comment \"{text}\"")).unwrap_or_default();
        let (end, statements) = self.ends.get(&handle)?.iter().find_map(|&end| {
            let before = self.listing.get(self.position..end)?.strip_suffix(&comment)?;
            // A rule is indented by two tabs. The lines of a chain within it are indented further.
            let mut lines =
                before.rmatch_indices("\n\t\t").map(|(at, indent)| &before[at + indent.len()..]);
            Some((end, lines.find(|line| !line.starts_with(['\t', '}']))?))
        })?;
        self.position = end;
        Some(without_counters(statements) + &comment)
    }
}

/// The words of a rule. Spaces within quotes do not end a word.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    let ends_word = move |c: char| {
        quoted ^= c == '"';
        c.is_ascii_whitespace() && !quoted
    };
    text.split(ends_word).filter(|word| !word.is_empty())
}

/// A rule without its `counter packets 1 bytes 60`, so that its text is the same at each reading.
fn without_counters(statements: &str) -> String {
    let mut kept = Vec::new();
    for word in words(statements) {
        kept.push(word);
        if let [.., "counter", "packets", _, "bytes", _] = kept[..] {
            kept.truncate(kept.len() - 5);
        }
    }
    kept.join(" ")
}

/// The part of a rule's text before its verdict map.
pub fn before_vmap(rule: &str) -> String {
    words(rule).take_while(|word| *word != "vmap").join(" ")
}

/// The key and comment of a map's element. It is written from the JSON, because an element has no
/// handle to find its text by.
pub fn element(selector: &Selector, element: &Element) -> String {
    let fields = selector.0.iter().map(Option::as_ref).chain(std::iter::repeat(None));
    let key = element.key.iter().zip(fields).map(|(key, field)| value(key, field)).join(" . ");
    match &element.comment {
        Some(comment) => format!("{key} comment \"{comment}\""),
        None => key,
    }
}

/// A value as nft prints it for a field: interfaces are quoted, and marks are in hexadecimal.
fn value(key: &Expr, field: Option<&Expr>) -> String {
    use MetaKey::{Iif, Iifname, Mark, Oif, Oifname};
    let meta = match field {
        Some(Expression::Named(NamedExpression::Meta(meta))) => Some(meta.key),
        Some(Expression::Named(NamedExpression::CT(ct))) if ct.key == "mark" => Some(Mark),
        _ => None,
    };
    match (key, meta) {
        (Expression::String(name), Some(Iif | Iifname | Oif | Oifname)) if name != "*" => {
            format!("\"{name}\"")
        }
        (Expression::String(text), _) => text.to_string(),
        (Expression::Number(mark), Some(Mark)) => format!("{mark:#010x}"),
        (Expression::Number(number), _) => number.to_string(),
        (Expression::Range(range), _) => range.range.iter().map(|end| value(end, field)).join("-"),
        (Expression::Named(NamedExpression::Prefix(prefix)), _) => {
            format!("{}/{}", value(&prefix.addr, field), prefix.len)
        }
        _ => "...".into(),
    }
}
