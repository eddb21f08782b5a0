//! The counters of drop rules, measured from the start of the run.

use std::collections::BTreeMap;

use tracer_core::model::firewall::{Action, Backend, Rule, Ruleset};

/// What identifies a drop rule from one reading to the next.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RuleId {
    backend: Backend,
    family: String,
    table: String,
    chain: String,
    text: String,
    /// The number of earlier rules in the chain with the same text.
    occurrence: usize,
}

/// Each drop rule's packet count when the run began.
pub struct Baseline(BTreeMap<RuleId, u64>);

impl Baseline {
    pub fn of(mut ruleset: Ruleset) -> Self {
        let mut counts = BTreeMap::new();
        for_each_drop_rule(&mut ruleset, |id, rule| {
            counts.extend(rule.hits.map(|hits| (id, hits)))
        });
        Self(counts)
    }

    pub fn subtract_from(&self, ruleset: &mut Ruleset) {
        for_each_drop_rule(ruleset, |id, rule| {
            let before = self.0.get(&id).copied().unwrap_or(0);
            // A counter below its baseline has been reset, so all of its count is new.
            rule.hits = rule.hits.map(|hits| hits.checked_sub(before).unwrap_or(hits));
        });
    }
}

fn for_each_drop_rule(ruleset: &mut Ruleset, mut visit: impl FnMut(RuleId, &mut Rule)) {
    for table in &mut ruleset.tables {
        for (name, chain) in &mut table.chains {
            let mut seen = BTreeMap::<String, usize>::new();
            let rules = chain.rules.iter_mut().chain(&mut chain.policy);
            for rule in rules.filter(|rule| rule.action == Action::Drop) {
                let occurrence =
                    *seen.entry(rule.text.clone()).and_modify(|count| *count += 1).or_default();
                let id = RuleId {
                    backend: table.backend,
                    family: table.family.clone(),
                    table: table.name.clone(),
                    chain: name.clone(),
                    text: rule.text.clone(),
                    occurrence,
                };
                visit(id, rule);
            }
        }
    }
}
