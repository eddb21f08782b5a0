//! Turns the statements of one nft rule into the model's rules and NAT targets.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
    slice,
};

use nftables::{
    expr::{Expression, NamedExpression, Verdict},
    stmt::Counter,
};
use serde_json::value::RawValue;
use tracer_core::model::firewall::{Action, Condition, Rule};

use super::{
    conditions::{Selector, address, port},
    json::{Compound, Expr, Lookup, Statement, decode},
    sets::{Element, Sets},
    text,
};
use crate::host::firewall::iptables;

/// The named objects of a table, which its rules refer to.
#[derive(Default)]
pub struct Scope {
    pub sets: Sets,
    /// The packet count of each named counter.
    pub counters: HashMap<String, u64>,
}

impl Scope {
    /// The model's rules for one of nft's: none if it has no verdict, and one for each element if
    /// it ends in a map. What it translates to is added to `nat_targets`.
    pub fn rules(
        &self,
        statements: &[&RawValue],
        text: String,
        nat_targets: &mut BTreeSet<SocketAddr>,
    ) -> Vec<Rule> {
        let (mut conditions, mut hits) = (Vec::new(), None);
        let mut action = None;
        for raw in statements {
            match Statement::decode(raw) {
                Statement::Match { op, left, right } => {
                    let elements = self.sets.elements(right);
                    let is_filled = elements.is_none() && right.get().starts_with("\"@");
                    conditions.extend((is_filled && op == "==").then_some(Condition::Remembered));
                    conditions.extend(Selector::decode(left).conditions(&op, elements.as_deref()));
                }
                Statement::Vmap(lookup) => return self.verdict_map(&lookup, &conditions, &text),
                Statement::Counter(counter) => hits = self.packets(&counter),
                Statement::Drop(_) => action = Some(Action::Drop),
                Statement::Accept(_) => action = Some(Action::Accept),
                Statement::Return(_) => action = Some(Action::Return),
                Statement::Jump(to) => action = Some(Action::Jump(to.target.into())),
                Statement::Goto(to) => action = Some(Action::Goto(to.target.into())),
                Statement::Dnat { addr, port } => {
                    let choices = self.nat_choices(addr, port);
                    nat_targets.extend(choices.iter().flat_map(|(_, targets)| targets));
                    let rule = |(more, targets): NatChoice| Rule {
                        text: text.clone(),
                        conditions: [&conditions[..], &more].concat(),
                        action: Action::Translate(targets),
                        hits,
                    };
                    return choices.into_iter().map(rule).collect();
                }
                Statement::Redirect(_) => action = Some(Action::Translate(Vec::new())),
                Statement::Xt { name } if name == "comment" => {}
                Statement::Xt { name } => {
                    action = iptables::target_action(&name);
                    conditions.extend(action.is_none().then_some(Condition::Unknown));
                }
                Statement::Text(statement) => {
                    action = inline_chain(&statement);
                    conditions.push(Condition::Unknown);
                }
                // An update can hold a limit, and fails when the set is full.
                Statement::Update { .. } | Statement::Unknown => {
                    conditions.push(Condition::Unknown)
                }
                Statement::Passive(_) => {}
            }
            if let Some(action) = action {
                return vec![Rule { text, conditions, action, hits }];
            }
        }
        Vec::new()
    }

    fn packets(&self, counter: &Counter<'_>) -> Option<u64> {
        match counter {
            Counter::Named(name) => self.counters.get(&**name).copied(),
            Counter::Anonymous(counter) => counter.as_ref()?.packets?.try_into().ok(),
        }
    }

    fn verdict_map(&self, lookup: &Lookup<'_>, before: &[Condition], text: &str) -> Vec<Rule> {
        let selector = Selector::decode(lookup.key);
        let name = decode::<String>(lookup.map);
        let head =
            format!("{} vmap {}", text::before_vmap(text), name.as_deref().unwrap_or("{...}"));
        let Some(elements) = self.sets.elements(lookup.map) else {
            // A map that cannot be read may hold a `drop` for any packet.
            let conditions = [before, &selector.conditions("==", None)].concat();
            return vec![Rule { text: text.into(), conditions, action: Action::Drop, hits: None }];
        };
        let rules = elements.iter().filter_map(|element| {
            let Some(Expression::Verdict(verdict)) = &element.value else { return None };
            let (action, verdict) = match verdict {
                Verdict::Accept => (Action::Accept, "accept".into()),
                Verdict::Drop => (Action::Drop, "drop".into()),
                Verdict::Return => (Action::Return, "return".into()),
                Verdict::Jump(to) => {
                    (Action::Jump(to.target.to_string()), format!("jump {}", to.target))
                }
                Verdict::Goto(to) => {
                    (Action::Goto(to.target.to_string()), format!("goto {}", to.target))
                }
                Verdict::Continue => return None,
            };
            // The element `*` applies only to packets that match no other.
            let is_catch_all = matches!(&element.key[..], [Expression::String(key)] if key == "*");
            let key = (!is_catch_all).then_some(slice::from_ref(element));
            Some(Rule {
                text: format!("{head}: {} : {verdict}", text::element(&selector, element)),
                conditions: [before, &selector.conditions("==", key)].concat(),
                action,
                hits: None,
            })
        });
        rules.collect()
    }

    /// What a `dnat` translates to. A port is zero unless it is one fixed number.
    fn nat_choices(&self, addr: Option<&RawValue>, to_port: Option<&RawValue>) -> Vec<NatChoice> {
        let fixed_port = to_port.and_then(decode).unwrap_or(0);
        let target = |value: &Expr| match value {
            Expression::Named(NamedExpression::Concat(parts)) => {
                Some(SocketAddr::new(address(parts.first()?)?, port(parts.get(1)?).unwrap_or(0)))
            }
            value => Some(SocketAddr::new(address(value)?, fixed_port)),
        };
        let Some(Compound::Map(lookup)) = addr.and_then(decode) else {
            let only = addr.and_then(decode).as_ref().and_then(target);
            return vec![(Vec::new(), Vec::from_iter(only))];
        };
        let Some(elements) = self.sets.elements(lookup.map) else {
            return vec![(vec![Condition::Unknown], Vec::new())];
        };
        let target = |element: &Element| target(element.value.as_ref()?);
        if is_generated(lookup.key) {
            let targets = elements.iter().filter_map(target).collect();
            return Vec::from_iter((!elements.is_empty()).then_some((Vec::new(), targets)));
        }
        let selector = Selector::decode(lookup.key);
        let choice = |element: &Element| {
            (
                selector.conditions("==", Some(slice::from_ref(element))),
                Vec::from_iter(target(element)),
            )
        };
        elements.iter().map(choice).collect()
    }
}

/// The targets among which a `dnat` chooses, and the conditions under which it does.
type NatChoice = (Vec<Condition>, Vec<SocketAddr>);

/// Whether a map's key is a generated number, as a load balancer's is. Such a map has every key.
fn is_generated(key: &RawValue) -> bool {
    use NamedExpression::{JHash, Numgen, SymHash};
    matches!(decode(key), Some(Numgen(_) | JHash(_) | SymHash(_)))
}

/// What `jump { ... }` may do to a packet. nft has no JSON for the rules between the braces.
fn inline_chain(statement: &str) -> Option<Action> {
    let body = statement.strip_prefix("jump {").or_else(|| statement.strip_prefix("goto {"))?;
    let mut words = body.split(|c: char| c.is_whitespace() || c == ',');
    let drops = words.any(|word| matches!(word, "drop" | "reject" | "queue"));
    Some(if drops { Action::Drop } else { Action::Accept })
}
