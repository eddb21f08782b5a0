//! Builds a table from its JSON listings and its text listing.

use itertools::Itertools;
use tracer_core::model::firewall::{Action, Backend, Chain, Condition, Rule, Table};

use super::{
    json::{self, Object},
    rules::Scope,
    text::RuleTexts,
};

/// A table's name and chains, without their rules.
pub struct Outline {
    pub family: String,
    pub name: String,
    pub chains: Vec<json::Chain>,
}

impl Outline {
    /// The tables in the output of `nft -j list chains`. None if that is not JSON.
    pub fn all_in(listing: &str) -> Option<Vec<Self>> {
        let chains = json::objects(listing)?.filter_map(|object| match object {
            Object::Chain(chain) => Some(chain),
            _ => None,
        });
        let tables = chains.chunk_by(|chain| (chain.family.clone(), chain.table.clone()));
        let outlines = tables.into_iter();
        Some(
            outlines
                .map(|((family, name), chains)| Self { family, name, chains: chains.collect() })
                .collect(),
        )
    }
}

pub struct Parsed {
    pub table: Table,
    /// Whether a rule that drops was missing from the text listing, and is named by its handle.
    pub lacks_text: bool,
}

/// Builds a table. `listings` is its whole JSON listing, or listings of its parts. None if none of
/// them is JSON.
pub fn parse(outline: &Outline, listings: &[String], text: &str) -> Option<Parsed> {
    let mut readable = listings.iter().filter_map(|listing| json::objects(listing)).peekable();
    readable.peek()?;

    let mut table = Table::new(Backend::Nftables, &outline.family, &outline.name);
    let (mut scope, mut rules) = (Scope::default(), Vec::new());
    for object in readable.flatten() {
        match object {
            Object::Chain(chain) => {
                table.chains.insert(chain.name.clone(), empty_chain(&chain));
            }
            Object::Rule(rule) => rules.push(rule),
            Object::Set(set) if set.table == table.name => scope.sets.add(&set),
            Object::Counter(counter) if counter.table == table.name => {
                scope.counters.insert(counter.name, counter.packets);
            }
            Object::Set(_) | Object::Counter(_) => {}
        }
    }
    rules.iter().for_each(|rule| scope.sets.remove_filled_by(rule));

    let (mut texts, mut lacks_text) = (RuleTexts::new(text), false);
    for rule in rules {
        let text = texts.next(rule.handle, rule.comment.as_deref());
        let is_missing = text.is_none();
        let text = text.unwrap_or_else(|| format!("# handle {}", rule.handle));
        let made = scope.rules(&rule.statements, text, &mut table.nat_targets);
        lacks_text |= is_missing && made.iter().any(|rule| rule.action == Action::Drop);
        let chain = table.chains.entry(rule.chain).or_default();
        // Most of a proxy's chains have one or two rules, for which a Vec would reserve four.
        if chain.rules.is_empty() {
            chain.rules.reserve_exact(made.len());
        }
        chain.rules.extend(made);
    }
    if listings.len() > 1 {
        add_unlisted_chains(&mut table, outline);
    }
    Some(Parsed { table, lacks_text })
}

fn empty_chain(chain: &json::Chain) -> Chain {
    let drops = chain.policy.as_deref() == Some("drop");
    Chain {
        hook: chain.hook.as_ref().and_then(|hook| hook.parse().ok()),
        rules: Vec::new(),
        policy: drops.then(|| drop_rule("policy drop", Vec::new())),
    }
}

/// Adds the chains that nft failed to list. Each gets one rule that may drop any packet.
fn add_unlisted_chains(table: &mut Table, outline: &Outline) {
    for chain in &outline.chains {
        table.chains.entry(chain.name.clone()).or_insert_with(|| Chain {
            rules: vec![drop_rule("(not listed by nft -j)", vec![Condition::Unknown])],
            ..empty_chain(chain)
        });
    }
}

fn drop_rule(text: &str, conditions: Vec<Condition>) -> Rule {
    Rule { text: text.into(), conditions, action: Action::Drop, hits: None }
}
