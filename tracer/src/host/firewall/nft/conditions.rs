//! Turns nft's matches into conditions on a packet.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::{IpNet, Ipv4Subnets, Ipv6Subnets};
use nftables::expr::{
    BinaryOperation, Expression, FibFlag, FibResult, MetaKey, NamedExpression, Payload,
};
use serde_json::value::RawValue;
use tracer_core::model::{
    firewall::Condition,
    net::{Family, Protocol},
};

use super::{
    json::{Compound, Expr, decode},
    sets::Element,
};
use crate::host::firewall::negated;

/// The left side of a match, or the key of a map: what is taken from the packet.
///
/// It has a field for each column of a concatenation. A field that cannot be decoded is None.
pub struct Selector(pub Vec<Option<Expr>>);

impl Selector {
    pub fn decode(raw: &RawValue) -> Self {
        // The crate ignores `tunnel`, and would take `vxlan ip saddr` for the outer address.
        let field = |raw: &RawValue| decode(raw).filter(|_| !raw.get().contains("\"tunnel\""));
        match decode(raw) {
            Some(Compound::Concat(fields)) => Self(fields.into_iter().map(field).collect()),
            _ => Self(vec![field(raw)]),
        }
    }

    /// The conditions for comparing it with `elements`, which are None if they are not known.
    pub fn conditions(&self, operator: &str, elements: Option<&[Element]>) -> Vec<Condition> {
        let mut conditions = Vec::new();
        for (at, field) in self.0.iter().enumerate() {
            conditions.extend(field.as_ref().and_then(implied));
            let column: Option<Vec<&Expr>> = elements
                .and_then(|elements| elements.iter().map(|element| element.key.get(at)).collect());
            // A packet can be outside a concatenation and still match any one of its columns.
            let testable = self.0.len() == 1 || matches!(operator, "==" | "in");
            let tested = field.as_ref().zip(column).filter(|_| testable);
            let condition = tested.and_then(|(field, values)| compare(field, operator, &values));
            conditions.push(condition.unwrap_or(Condition::Unknown));
        }
        // Each column is tested alone, so a packet that passes them all may be in no one element.
        if self.0.len() > 1 && elements.is_some_and(|elements| elements.len() > 1) {
            conditions.push(Condition::Unknown);
        }
        conditions
    }
}

/// The condition that a header's field implies: `tcp dport` also means that the packet is TCP.
fn implied(field: &Expr) -> Option<Condition> {
    let Expression::Named(NamedExpression::Payload(Payload::PayloadField(field))) = field else {
        return None;
    };
    match &*field.protocol {
        "ip" => Some(Condition::Family(Family::V4)),
        "ip6" => Some(Condition::Family(Family::V6)),
        "tcp" | "udp" | "icmp" | "icmpv6" | "igmp" | "sctp" | "dccp" | "udplite" => {
            Some(Condition::Protocol(field.protocol.parse().ok()))
        }
        _ => None,
    }
}

/// The condition for one field. None if it cannot be expressed.
fn compare(field: &Expr, operator: &str, values: &[&Expr]) -> Option<Condition> {
    match (field, operator, values) {
        (Expression::BinaryOperation(masked), "==" | "!=", [value]) => {
            Some(negated(masked_state(masked, value)?, operator == "!="))
        }
        (_, "==" | "in", _) => is_one_of(field, values),
        (_, "!=" | "!", _) => Some(negated(is_one_of(field, values)?, true)),
        (_, "<=" | ">", [Expression::Number(limit)]) => {
            Some(negated(is_one_of(field, &[&range(0, *limit)])?, operator == ">"))
        }
        (_, ">=" | "<", [Expression::Number(limit)]) => {
            Some(negated(is_one_of(field, &[&range(*limit, u16::MAX.into())])?, operator == "<"))
        }
        _ => None,
    }
}

fn range(low: u32, high: u32) -> Expr {
    let range = [low, high].map(Expression::Number);
    Expression::Range(Box::new(nftables::expr::Range { range }))
}

/// The condition for `ct state & MASK == VALUE`. A packet has exactly one state.
fn masked_state(masked: &BinaryOperation<'static>, value: &Expr) -> Option<Condition> {
    let BinaryOperation::AND(field, mask) = masked else { return None };
    let Condition::State(mask) = is_one_of(field, &[mask])? else { return None };
    match value {
        Expression::Number(0) => Some(negated(Condition::State(mask), true)),
        Expression::String(state) if mask.iter().any(|masked| masked == state) => {
            Some(Condition::State(vec![state.to_string()]))
        }
        _ => None,
    }
}

fn is_one_of(field: &Expr, values: &[&Expr]) -> Option<Condition> {
    let Expression::Named(field) = field else { return None };
    match field {
        NamedExpression::Payload(Payload::PayloadField(field)) => {
            match (&*field.protocol, &*field.field) {
                ("ip" | "ip6", "saddr") => all(values, networks).map(Condition::Source),
                ("ip" | "ip6", "daddr") => all(values, networks).map(Condition::Destination),
                ("ip", "protocol") | ("ip6", "nexthdr") => protocol(values),
                (_, "sport") => all(values, ports).map(Condition::SourcePort),
                (_, "dport") => all(values, ports).map(Condition::DestinationPort),
                _ => None,
            }
        }
        NamedExpression::Meta(meta) => match meta.key {
            MetaKey::L4proto => protocol(values),
            MetaKey::Nfproto | MetaKey::Protocol => family(values),
            MetaKey::Iif | MetaKey::Iifname => {
                all(values, interface).map(Condition::InputInterface)
            }
            _ => None,
        },
        NamedExpression::Fib(fib) if fib.result == FibResult::Type && fib.flags.len() == 1 => {
            let [Expression::String(kind)] = values else { return None };
            let is_source = fib.flags.contains(&FibFlag::Saddr);
            let condition =
                if is_source { Condition::LocalSource } else { Condition::LocalDestination };
            (kind == "local").then_some(condition)
        }
        NamedExpression::CT(ct) if ct.key == "state" => all(values, states).map(Condition::State),
        _ => None,
    }
}

/// What all the values stand for. None if any of them cannot be read.
fn all<T, Items: IntoIterator<Item = T>>(
    values: &[&Expr],
    read: fn(&Expr) -> Option<Items>,
) -> Option<Vec<T>> {
    let mut items = Vec::with_capacity(values.len());
    for value in values {
        items.extend(read(value)?);
    }
    Some(items)
}

pub fn address(value: &Expr) -> Option<IpAddr> {
    let Expression::String(address) = value else { return None };
    address.parse().ok()
}

pub fn port(value: &Expr) -> Option<u16> {
    let Expression::Number(port) = value else { return None };
    (*port).try_into().ok()
}

fn networks(value: &Expr) -> Option<Vec<IpNet>> {
    match value {
        Expression::Named(NamedExpression::Prefix(prefix)) => {
            Some(vec![IpNet::new(address(&prefix.addr)?, prefix.len.try_into().ok()?).ok()?])
        }
        Expression::Range(range) => match (address(&range.range[0])?, address(&range.range[1])?) {
            (IpAddr::V4(low), IpAddr::V4(high)) => {
                Some(Ipv4Subnets::new(low, high, 0).map(IpNet::V4).collect())
            }
            (IpAddr::V6(low), IpAddr::V6(high)) => {
                Some(Ipv6Subnets::new(low, high, 0).map(IpNet::V6).collect())
            }
            _ => None,
        },
        value => Some(vec![address(value)?.into()]),
    }
}

fn ports(value: &Expr) -> Option<[RangeInclusive<u16>; 1]> {
    match value {
        Expression::Range(range) => Some([port(&range.range[0])?..=port(&range.range[1])?]),
        value => Some([port(value)?..=port(value)?]),
    }
}

fn protocol(values: &[&Expr]) -> Option<Condition> {
    let protocol = match values {
        [Expression::String(name)] if name != "*" => name.parse().ok(),
        // nft prints numbers on a node without /etc/protocols.
        [Expression::Number(number)] => Protocol::numbered(*number),
        _ => return None,
    };
    Some(Condition::Protocol(protocol))
}

fn family(values: &[&Expr]) -> Option<Condition> {
    let [Expression::String(name)] = values else { return None };
    match &**name {
        "ip" | "ipv4" => Some(Condition::Family(Family::V4)),
        "ip6" | "ipv6" => Some(Condition::Family(Family::V6)),
        _ => None,
    }
}

fn interface(value: &Expr) -> Option<[String; 1]> {
    match value {
        // A final `\*` is a literal asterisk, which a condition cannot express.
        Expression::String(name) if !name.ends_with("\\*") => Some([name.to_string()]),
        _ => None,
    }
}

/// The states in `new`, `new,related` or `new | related`.
fn states(value: &Expr) -> Option<Vec<String>> {
    let each = |values: &[Expr]| all(&values.iter().collect::<Vec<_>>(), states);
    match value {
        Expression::String(state) => Some(vec![state.to_string()]),
        Expression::List(values) => each(values),
        Expression::BinaryOperation(operation) => match &**operation {
            BinaryOperation::OR(values) => each(values),
            _ => None,
        },
        _ => None,
    }
}
