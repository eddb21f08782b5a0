//! A parser for the output of `iptables-save -c`.

use std::{
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use ipnet::IpNet;
use tracer_core::model::{
    firewall::{Action, Backend, Chain, Condition, Rule, Table},
    net::Protocol,
};

use super::negated;

pub fn parse(mut text: &str, backend: Backend, family: &str) -> Vec<Table> {
    let mut tables: Vec<Table> = Vec::new();
    while !text.is_empty() {
        let line = Line::first_of(text);
        text = text.get(line.text.len() + 1..).unwrap_or_default();
        if let Some(name) = line.text.strip_prefix('*') {
            tables.push(Table::new(backend, family, name));
        } else if let Some(table) = tables.last_mut() {
            add_chain(table, &line).or_else(|| add_rule(table, &line));
        }
    }
    tables
}

/// One entry of the listing. It spans several lines of text if a quoted word holds a newline.
struct Line<'a> {
    text: &'a str,
    /// Its words, without the `--comment` options. Quoted words keep their quotes, so that none
    /// looks like an option.
    words: Vec<&'a str>,
}

impl<'a> Line<'a> {
    /// Splits off the first entry.
    ///
    /// The quoting is not a shell's. The names of chains and interfaces are printed bare, even if
    /// they hold `"`, `'` or `#`.
    fn first_of(text: &'a str) -> Self {
        let (mut words, mut at) = (Vec::new(), 0);
        loop {
            let rest = &text[at..];
            let is_name = matches!(words.last(), Some(&("-A" | "-j" | "-g" | "-i" | "-o")));
            let quoted = if is_name { None } else { quoted_len(rest) };
            let len = quoted.or_else(|| rest.find([' ', '\n'])).unwrap_or(rest.len());
            if words.pop_if(|last| *last == "--comment").is_none() && len > 0 {
                words.push(&rest[..len]);
            }
            at += len;
            match text.as_bytes().get(at) {
                None | Some(b'\n') => return Self { text: &text[..at], words },
                Some(b' ') => at += 1,
                Some(_) => {}
            }
        }
    }
}

/// The length of the quoted string that `text` begins with, if it begins with a complete one.
fn quoted_len(text: &str) -> Option<usize> {
    let mut escaped = false;
    let inside = text.strip_prefix('"')?.bytes().position(|byte| {
        let closes = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    })?;
    Some(inside + 2)
}

/// The packet count in `[12:720]`.
fn packets(counters: &str) -> Option<u64> {
    counters.strip_prefix('[')?.split(':').next()?.parse().ok()
}

fn add_chain(table: &mut Table, line: &Line<'_>) -> Option<()> {
    let [name, policy, counters @ ..] = &line.words[..] else { return None };
    let name = name.strip_prefix(':')?;
    let default = Rule {
        text: format!("-P {name} DROP"),
        conditions: Vec::new(),
        action: Action::Drop,
        hits: counters.first().copied().and_then(packets),
    };
    let hook = name.parse().ok().filter(|_| *policy != "-");
    table.chains.insert(
        name.into(),
        Chain { hook, rules: Vec::new(), policy: (*policy == "DROP").then_some(default) },
    );
    Some(())
}

fn add_rule(table: &mut Table, line: &Line<'_>) -> Option<()> {
    let [counters, "-A", chain, words @ ..] = &line.words[..] else { return None };
    let jump = words.iter().position(|word| matches!(*word, "-j" | "-g"))?;
    let target = *words.get(jump + 1)?;
    let action = match target_action(target) {
        _ if let ["DNAT", "--to-destination", to, ..] = words[jump + 1..] => {
            table.nat_targets.extend(nat_target(to));
            Action::Translate(Vec::from_iter(nat_target(to)))
        }
        Some(action) => action,
        // Any other target that is not a chain only marks or logs.
        None if !table.chains.contains_key(target) => return None,
        None if words[jump] == "-g" => Action::Goto(target.into()),
        None => Action::Jump(target.into()),
    };
    let rule = Rule {
        text: line.text.split_once(' ')?.1.into(),
        conditions: conditions(&words[..jump]),
        action,
        hits: packets(counters),
    };
    table.chains.get_mut(*chain)?.rules.push(rule);
    Some(())
}

/// The action of a built-in target that ends the packet's way through the chain.
pub fn target_action(target: &str) -> Option<Action> {
    match target {
        "DROP" | "REJECT" => Some(Action::Drop),
        "ACCEPT" | "SNAT" | "MASQUERADE" => Some(Action::Accept),
        "DNAT" | "REDIRECT" | "NETMAP" => Some(Action::Translate(Vec::new())),
        "RETURN" => Some(Action::Return),
        _ => None,
    }
}

fn conditions(mut words: &[&str]) -> Vec<Condition> {
    const UNDERSTOOD: [&str; 8] =
        ["comment", "tcp", "udp", "sctp", "multiport", "conntrack", "state", "addrtype"];
    let mut conditions = Vec::new();
    while !words.is_empty() {
        let negate = words[0] == "!";
        let [option, rest @ ..] = &words[usize::from(negate)..] else { break };
        let takes = rest.iter().take_while(|word| !word.starts_with('-') && **word != "!").count();
        let values: Vec<&str> = rest[..takes].iter().flat_map(|value| value.split(',')).collect();
        words = &rest[takes..];
        let condition = match (*option, &values[..]) {
            ("-m", [module]) if UNDERSTOOD.contains(module) => continue,
            ("-s", _) => condition(&values, network, Condition::Source),
            ("-d", _) => condition(&values, network, Condition::Destination),
            // Without `/etc/protocols`, some releases print numbers.
            ("-p", [number]) if let Ok(number) = number.parse() => {
                Condition::Protocol(Protocol::numbered(number))
            }
            ("-p", [protocol]) => Condition::Protocol(protocol.parse().ok()),
            ("-i", [name]) => Condition::InputInterface(vec![name.replace('+', "*")]),
            ("--sport" | "--sports", _) => condition(&values, ports, Condition::SourcePort),
            ("--dport" | "--dports", _) => condition(&values, ports, Condition::DestinationPort),
            ("--rcheck", _) => Condition::Remembered,
            ("--src-type", ["LOCAL"]) => Condition::LocalSource,
            ("--dst-type", ["LOCAL"]) => Condition::LocalDestination,
            ("--ctstate" | "--state", _) => {
                condition(&values, |state| Some(state.to_lowercase()), Condition::State)
            }
            _ => Condition::Unknown,
        };
        conditions.push(negated(condition, negate));
    }
    conditions
}

/// A condition on a list of values. It is unknown if any of them cannot be read.
fn condition<T>(
    values: &[&str],
    parse: fn(&str) -> Option<T>,
    make: fn(Vec<T>) -> Condition,
) -> Condition {
    values.iter().map(|value| parse(value)).collect::<Option<_>>().map_or(Condition::Unknown, make)
}

fn network(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

fn ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (low, high) = text.split_once(':').unwrap_or((text, text));
    Some(low.parse().ok()?..=high.parse().ok()?)
}

/// Reads `10.0.0.1:80`, `[fd00::1]:80`, or an address alone, which gets port zero.
pub fn nat_target(text: &str) -> Option<SocketAddr> {
    text.parse()
        .or_else(|_| text.trim_matches(['[', ']']).parse().map(|ip| SocketAddr::new(ip, 0)))
        .ok()
}
