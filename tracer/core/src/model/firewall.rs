//! A netfilter ruleset, reduced to what can drop a packet, and the search for the rule that did.
//!
//! The kernel does not say which rule dropped a packet. So the chains on the hook are walked with
//! what is known of the packet, and the counters choose among the rules that are left.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::RangeInclusive,
};

use ipnet::IpNet;

use super::{
    net::{Family, Protocol},
    text::quoted,
};

/// The kernel's own limit on jumps.
pub const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ruleset {
    pub tables: Vec<Table>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub backend: Backend,
    /// As nftables names it: `ip`, `ip6`, `inet`, `bridge` or `netdev`.
    pub family: String,
    pub name: String,
    pub chains: BTreeMap<String, Chain>,
    /// What its DNAT rules translate to. Port zero stands for an unchanged port.
    pub nat_targets: BTreeSet<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Backend {
    IptablesNft,
    IptablesLegacy,
    Nftables,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum NetfilterHook {
    Ingress,
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    Egress,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    /// Set for a base chain.
    pub hook: Option<NetfilterHook>,
    pub rules: Vec<Rule>,
    /// A base chain's default, if that is to drop.
    pub policy: Option<Rule>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub text: String,
    pub conditions: Vec<Condition>,
    pub action: Action,
    /// Packets that it matched during the run. None if it has no counter.
    pub hits: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Drop,
    Accept,
    Return,
    Jump(String),
    Goto(String),
    /// Destination NAT to one of these, where port zero stands for an unchanged port. It is empty
    /// if they are not known.
    Translate(Vec<SocketAddr>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Source(Vec<IpNet>),
    Destination(Vec<IpNet>),
    SourcePort(Vec<RangeInclusive<u16>>),
    DestinationPort(Vec<RangeInclusive<u16>>),
    /// None stands for any other protocol.
    Protocol(Option<Protocol>),
    Family(Family),
    /// Names, each of which may end in `*`.
    InputInterface(Vec<String>),
    /// Conntrack states, in lower case.
    State(Vec<String>),
    Not(Box<Condition>),
    Unknown,
    /// The source is one of the node's own addresses.
    LocalSource,
    LocalDestination,
    /// An earlier packet has put it on a list, as session affinity does with a client.
    Remembered,
}

/// What is known of a dropped packet.
pub struct Dropped<'a> {
    /// None for IP in IP.
    pub proto: Option<Protocol>,
    pub src: SocketAddr,
    pub dst: SocketAddr,
    pub hook: Option<NetfilterHook>,
    pub input: Option<&'a str>,
    /// A SYN, which conntrack never finds established.
    pub opening: bool,
    /// False for a fragment after the first.
    pub has_ports: bool,
}

impl Condition {
    /// None if it cannot be told.
    fn holds(&self, packet: &Dropped<'_>) -> Option<bool> {
        let Dropped { proto, src, dst, .. } = packet;
        match self {
            Self::Source(nets) => Some(nets.iter().any(|net| net.contains(&src.ip()))),
            Self::Destination(nets) => Some(nets.iter().any(|net| net.contains(&dst.ip()))),
            Self::SourcePort(_) | Self::DestinationPort(_) if !packet.has_ports => None,
            Self::SourcePort(ports) => Some(ports.iter().any(|range| range.contains(&src.port()))),
            Self::DestinationPort(ports) => {
                Some(ports.iter().any(|range| range.contains(&dst.port())))
            }
            Self::Protocol(wanted) => Some(wanted == proto),
            Self::Family(wanted) => Some(*wanted == Family::of(dst.ip())),
            Self::InputInterface(names) => packet.input.map(|input| {
                names.iter().any(|name| match name.strip_suffix('*') {
                    Some(prefix) => input.starts_with(prefix),
                    None => input == name,
                })
            }),
            Self::State(states) => {
                let later = |state: &String| state == "established" || state == "related";
                (packet.opening && states.iter().all(later)).then_some(false)
            }
            Self::Not(condition) => condition.holds(packet).map(|holds| !holds),
            Self::Unknown | Self::LocalSource | Self::LocalDestination | Self::Remembered => None,
        }
    }
}

impl Rule {
    fn matches(&self, packet: &Dropped<'_>) -> Option<bool> {
        let results = || self.conditions.iter().map(|condition| condition.holds(packet));
        if results().any(|result| result == Some(false)) {
            Some(false)
        } else {
            results().all(|result| result.is_some()).then_some(true)
        }
    }
}

/// A rule or a chain's default that may have dropped a packet.
#[derive(Clone, Copy, Debug)]
pub struct Suspect<'a> {
    pub table: &'a Table,
    pub chain: &'a str,
    pub rule: &'a Rule,
    pub is_default: bool,
    /// The packet is known to reach it and to match it.
    sure: bool,
}

impl Table {
    pub fn new(backend: Backend, family: &str, name: &str) -> Self {
        Self {
            backend,
            family: family.into(),
            name: name.into(),
            chains: BTreeMap::new(),
            nat_targets: BTreeSet::new(),
        }
    }

    pub fn serves(&self, family: Family) -> bool {
        !matches!((self.family.as_str(), family), ("ip", Family::V6) | ("ip6", Family::V4))
    }

    /// The command that prints it.
    pub fn command(&self) -> String {
        self.backend.command(&self.family, &self.name)
    }
}

impl Backend {
    /// The command that prints one of its tables.
    pub fn command(self, family: &str, table: &str) -> String {
        let iptables = if family == "ip6" { "ip6tables" } else { "iptables" };
        let (family, table) = (quoted(family), quoted(table));
        match self {
            Self::IptablesNft => format!("{iptables}-save -c -t {table}"),
            Self::IptablesLegacy => format!("{iptables}-legacy-save -c -t {table}"),
            Self::Nftables => format!("nft list table {family} {table}"),
        }
    }
}

/// One base chain's walk.
struct Walk<'a, 'b> {
    table: &'a Table,
    packet: &'b Dropped<'b>,
    /// Whether each chain settles the packet. It also keeps the walk linear in the table's size.
    visited: BTreeMap<&'a str, bool>,
    suspects: Vec<Suspect<'a>>,
}

impl<'a> Walk<'a, '_> {
    /// Whether the packet surely gets its verdict in this chain.
    fn settles(&mut self, name: &str, mut sure: bool, depth: usize) -> bool {
        let Some((name, chain)) = self.table.chains.get_key_value(name) else { return false };
        if let Some(settles) = self.visited.get(name.as_str()) {
            return *settles;
        }
        self.visited.insert(name, false);
        let mut may_return = false;
        for rule in chain.rules.iter().filter(|_| depth <= MAX_DEPTH) {
            let certain = match rule.matches(self.packet) {
                Some(false) => continue,
                result => result.is_some(),
            };
            let settled = match &rule.action {
                Action::Drop => {
                    let (table, sure) = (self.table, sure && certain);
                    self.suspects.push(Suspect {
                        table,
                        chain: name,
                        rule,
                        is_default: false,
                        sure,
                    });
                    true
                }
                Action::Accept | Action::Translate(_) => true,
                Action::Return => false,
                Action::Jump(to) | Action::Goto(to) => self.settles(to, sure && certain, depth + 1),
            };
            let returns = !settled && matches!(rule.action, Action::Return | Action::Goto(_));
            may_return |= returns;
            if certain && (settled || returns) {
                self.visited.insert(name, !may_return);
                return !may_return;
            }
            sure &= !(settled || returns);
        }
        false
    }
}

impl Ruleset {
    /// The rules that may have dropped `packet`, the likeliest first.
    pub fn suspects(&self, packet: &Dropped<'_>) -> Vec<Suspect<'_>> {
        let family = Family::of(packet.dst.ip());
        let mut suspects = Vec::new();
        for table in self.tables.iter().filter(|table| table.serves(family)) {
            for (name, chain) in &table.chains {
                if chain.hook.is_none() || packet.hook.is_some_and(|hook| chain.hook != Some(hook))
                {
                    continue;
                }
                let mut walk =
                    Walk { table, packet, visited: BTreeMap::new(), suspects: Vec::new() };
                let settled = walk.settles(name, true, 0);
                let sure = walk.suspects.is_empty();
                suspects.append(&mut walk.suspects);
                if let Some(rule) = chain.policy.as_ref().filter(|_| !settled) {
                    suspects.push(Suspect { table, chain: name, rule, is_default: true, sure });
                }
            }
        }
        // Reloading a chain zeroes its counters, so a sure match outlives a still counter.
        let rank = |suspect: &Suspect<'_>| match (suspect.rule.hits, suspect.sure) {
            (Some(1..) | None, true) if !suspect.is_default => Some(0),
            (Some(1..), _) => Some(1),
            (None, _) => Some(2),
            (Some(0), true) if !suspect.is_default => Some(3),
            (Some(0), _) => None,
        };
        let best = suspects.iter().filter_map(rank).min();
        suspects.retain(|suspect| best.is_some() && rank(suspect) == best);
        suspects
    }

    /// The tables that translate destinations in a family, the largest first.
    pub fn nat_tables(&self, family: Family) -> Vec<&Table> {
        let targets = |table: &Table| {
            table.nat_targets.iter().filter(|to| Family::of(to.ip()) == family).count()
        };
        let mut tables: Vec<&Table> =
            self.tables.iter().filter(|table| targets(table) > 0).collect();
        tables.sort_by_key(|table| std::cmp::Reverse(targets(table)));
        tables
    }

    pub fn translates_to(&self, backend: SocketAddr) -> bool {
        let forms = [backend, SocketAddr::new(backend.ip(), 0)];
        self.tables.iter().any(|table| forms.iter().any(|to| table.nat_targets.contains(to)))
    }
}
