//! Finds what a netfilter table translates a destination to, by walking its rules as a packet would.
//!
//! No chain is known by its name. A condition that cannot be told, such as a random choice, is taken
//! both ways.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use itertools::{Either, Itertools};
use tracer_core::model::{
    audit::Entry,
    firewall::{Action, Chain, Condition, MAX_DEPTH, NetfilterHook, Rule, Table},
    net::Family,
    report::ClientKind,
};

use super::Destination;

/// A chain with more rules than this has an index.
const SHORT_CHAIN: usize = 8;
/// The most rules that are tried for one destination. Past that, its backends are unknown.
const MOST_STEPS: u32 = 200_000;

/// What a rule needs a packet's destination to have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key {
    Address(IpAddr),
    Port(u16),
    Nothing,
}

/// A table that translates destinations.
pub struct Nat<'a> {
    table: &'a Table,
    /// The base chains from which a translation can be reached.
    bases: Vec<(NetfilterHook, &'a str)>,
    /// The ports that some rule names without naming one address.
    bare_ports: BTreeSet<u16>,
    /// For each long chain, the places of its rules by their keys.
    indexes: HashMap<&'a str, HashMap<Key, Vec<usize>>>,
}

impl<'a> Nat<'a> {
    /// None if the table translates nothing.
    pub fn of(table: &'a Table) -> Option<Self> {
        let bases = table.chains.iter().filter_map(|(name, chain)| Some((chain.hook?, &**name)));
        let bases = bases.filter(|(_, name)| can_translate(table, name)).collect_vec();
        let long = table.chains.iter().filter(|(_, chain)| chain.rules.len() > SHORT_CHAIN);
        let indexes = long.map(|(name, chain)| (&**name, index(chain))).collect();
        let rules = table.chains.values().flat_map(|chain| &chain.rules);
        let bare = rules.filter(|rule| {
            let mut sets = rule.conditions.iter().filter_map(single_addresses);
            sets.all(|mut addresses| addresses.next().is_none())
        });
        let bare_ports =
            bare.filter_map(|rule| rule.conditions.iter().find_map(single_port)).collect();
        (!bases.is_empty()).then_some(Self { table, bases, bare_ports, indexes })
    }

    pub fn look_up(&self, client: ClientKind, to: Destination) -> Option<Entry> {
        if !self.table.serves(Family::of(to.address.ip())) {
            return None;
        }
        // The proxy has the NodePort, and may have been told to serve none at this node's addresses.
        if to.address.ip().is_unspecified() {
            return self.bare_ports.contains(&to.address.port()).then_some(Entry::Unknown);
        }
        // A pod or the host may be given other backends than an outsider. But a Service may also
        // admit some outsiders only.
        let stranger: IpAddr = match to.address {
            SocketAddr::V4(_) => Ipv4Addr::new(198, 51, 100, 1).into(),
            SocketAddr::V6(_) => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1).into(),
        };
        let of_stranger =
            (client == ClientKind::External).then(|| self.walk(client, Some(stranger), to));
        of_stranger.flatten().or_else(|| self.walk(client, None, to))
    }

    fn walk(&self, client: ClientKind, source: Option<IpAddr>, to: Destination) -> Option<Entry> {
        let hook = if client == ClientKind::Host {
            NetfilterHook::Output
        } else {
            NetfilterHook::Prerouting
        };
        let mut walk = Walk {
            nat: self,
            client,
            source,
            to,
            backends: BTreeSet::new(),
            steps: 0,
            is_in_doubt: false,
        };
        for (_, name) in self.bases.iter().filter(|(its, _)| *its == hook) {
            walk.settles(name, Named::default(), 0);
        }
        match walk {
            Walk { steps: MOST_STEPS.., .. } => Some(Entry::Unknown),
            Walk { backends, .. } if !backends.is_empty() => {
                Some(Entry::of(Vec::from_iter(backends)))
            }
            Walk { is_in_doubt, .. } => is_in_doubt.then_some(Entry::Unknown),
        }
    }
}

fn can_translate(table: &Table, base: &str) -> bool {
    let (mut seen, mut next) = (BTreeSet::from([base]), vec![base]);
    while let Some(name) = next.pop() {
        for rule in table.chains.get(name).into_iter().flat_map(|chain| &chain.rules) {
            match &rule.action {
                Action::Translate(_) => return true,
                Action::Jump(to) | Action::Goto(to) if seen.insert(to) => next.push(to),
                _ => {}
            }
        }
    }
    false
}

fn index(chain: &Chain) -> HashMap<Key, Vec<usize>> {
    let keyed = chain.rules.iter().enumerate().flat_map(|(at, rule)| {
        let addresses = rule.conditions.iter().find_map(single_addresses);
        let keys = addresses.map(|all| all.map(Key::Address).collect_vec());
        let keys =
            keys.or_else(|| Some(vec![Key::Port(rule.conditions.iter().find_map(single_port)?)]));
        keys.unwrap_or(vec![Key::Nothing]).into_iter().map(move |key| (key, at))
    });
    keyed.into_group_map()
}

/// The addresses that a condition asks the destination to be one of, unless it has a whole network.
fn single_addresses(condition: &Condition) -> Option<impl Iterator<Item = IpAddr>> {
    let Condition::Destination(nets) = condition else { return None };
    let is_single = |net: &ipnet::IpNet| net.prefix_len() == net.max_prefix_len();
    nets.iter().all(is_single).then(|| nets.iter().map(ipnet::IpNet::addr))
}

fn single_port(condition: &Condition) -> Option<u16> {
    match condition {
        Condition::DestinationPort(ports)
            if let [only] = &ports[..]
                && only.len() == 1 =>
        {
            Some(*only.start())
        }
        _ => None,
    }
}

/// The parts of a packet's destination that the rules on its way have named.
#[derive(Clone, Copy, Default)]
struct Named {
    address: bool,
    proto: bool,
    port: bool,
}

impl Named {
    fn and(self, rule: &Rule) -> Self {
        let has = |test: fn(&Condition) -> bool| rule.conditions.iter().any(test);
        Self {
            address: self.address || has(|it| single_addresses(it).is_some()),
            proto: self.proto || has(|it| matches!(it, Condition::Protocol(_))),
            port: self.port || has(|it| matches!(it, Condition::DestinationPort(_))),
        }
    }

    /// Whether the rules are for this frontend alone. An `iptables-save` that is older than the
    /// proxy's own may print a rule's protocol and leave out its port.
    fn singles_out(self, to: Destination) -> bool {
        if to.is_node_port { self.port } else { self.address && (self.port || !self.proto) }
    }
}

/// The way of a new connection's first packet through one table.
struct Walk<'a> {
    nat: &'a Nat<'a>,
    client: ClientKind,
    source: Option<IpAddr>,
    to: Destination,
    backends: BTreeSet<SocketAddr>,
    steps: u32,
    /// It may meet a translation that is not for this destination alone, or whose target is unknown.
    is_in_doubt: bool,
}

impl Walk<'_> {
    /// Whether the packet surely gets its verdict in this chain.
    fn settles(&mut self, name: &str, named: Named, depth: usize) -> bool {
        let nat = self.nat;
        let Some(chain) = nat.table.chains.get(name).filter(|_| depth <= MAX_DEPTH) else {
            return false;
        };
        let places = match nat.indexes.get(name) {
            None => Either::Left(0..chain.rules.len()),
            Some(index) => {
                let keys = [
                    Key::Address(self.to.address.ip()),
                    Key::Port(self.to.address.port()),
                    Key::Nothing,
                ];
                Either::Right(keys.iter().filter_map(|key| index.get(key)).kmerge().copied())
            }
        };
        let mut may_return = false;
        for rule in places.map(|at| &chain.rules[at]) {
            if self.steps >= MOST_STEPS {
                break;
            }
            self.steps += 1;
            // Such a jump only marks or logs, and its conditions may be costly to test.
            let is_idle = matches!(&rule.action, Action::Jump(to)
                if nat.table.chains.get(to).is_none_or(|chain| chain.rules.is_empty()));
            let is_certain = match if is_idle { Some(false) } else { self.matches(rule) } {
                Some(false) => continue,
                result => result.is_some(),
            };
            let named = named.and(rule);
            let settled = match &rule.action {
                Action::Translate(targets) => {
                    self.translate(targets, named.singles_out(self.to));
                    true
                }
                Action::Drop | Action::Accept => true,
                Action::Return => false,
                Action::Jump(to) | Action::Goto(to) => self.settles(to, named, depth + 1),
            };
            let returns = !settled && matches!(rule.action, Action::Return | Action::Goto(_));
            may_return |= returns;
            if is_certain && (settled || returns) {
                return !may_return;
            }
        }
        false
    }

    fn translate(&mut self, targets: &[SocketAddr], is_singled_out: bool) {
        self.is_in_doubt |= targets.is_empty() || !is_singled_out;
        let port =
            |to: &SocketAddr| if to.port() == 0 { self.to.address.port() } else { to.port() };
        let targets = targets.iter().filter(|_| is_singled_out);
        self.backends.extend(targets.map(|to| SocketAddr::new(to.ip(), port(to))).collect_vec());
    }

    /// None if it cannot be told.
    fn matches(&self, rule: &Rule) -> Option<bool> {
        let mut result = Some(true);
        for condition in &rule.conditions {
            match self.holds(condition) {
                Some(false) => return Some(false),
                None => result = None,
                Some(true) => {}
            }
        }
        result
    }

    fn holds(&self, condition: &Condition) -> Option<bool> {
        let Destination { proto, address, is_node_port } = self.to;
        let is_host = self.client == ClientKind::Host;
        match condition {
            Condition::Destination(nets) => {
                Some(nets.iter().any(|net| net.contains(&address.ip())))
            }
            Condition::DestinationPort(ports) => {
                Some(ports.iter().any(|it| it.contains(&address.port())))
            }
            Condition::Source(nets) => {
                self.source.map(|ip| nets.iter().any(|net| net.contains(&ip)))
            }
            Condition::Protocol(wanted) => Some(*wanted == Some(proto)),
            Condition::Family(wanted) => Some(*wanted == Family::of(address.ip())),
            Condition::Remembered => Some(false),
            Condition::LocalSource => Some(is_host),
            Condition::LocalDestination => Some(is_node_port),
            Condition::State(states) => Some(states.iter().any(|state| state == "new")),
            Condition::InputInterface(_) => is_host.then_some(false),
            Condition::Not(condition) => self.holds(condition).map(|holds| !holds),
            Condition::SourcePort(_) | Condition::Unknown => None,
        }
    }
}
