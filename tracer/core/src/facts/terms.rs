//! The things that many facts speak of: places, addresses, routes and drops, each with its name.

use std::{
    fmt::{self, Display},
    net::SocketAddr,
    sync::Arc,
};

use itertools::Itertools;

use super::Command;
use crate::{
    flows::Direction,
    model::{
        host::{Host, Route},
        net::{Family, Tuple, WithPort},
        packet::{Drop, Kind},
        service::Name,
    },
};

/// What is known of any flow that a rule explains.
#[derive(Debug)]
pub struct FlowFacts {
    pub node: String,
    pub subject: Subject,
    /// The tuple that the client asked for.
    pub asked: Tuple,
    /// The destination after any NAT.
    pub destination: NamedAddress,
}

impl FlowFacts {
    pub fn family(&self) -> Family {
        Family::of(self.asked.dst.ip())
    }

    pub fn on_node(&self, line: impl Display) -> Command {
        Command::on(&self.node, line)
    }
}

/// What a flow went to: a Service, or an address that is no Service's.
#[derive(Debug)]
pub enum Subject {
    Service(Name),
    Address(SocketAddr),
}

impl Subject {
    pub fn service(&self) -> Option<&Name> {
        if let Self::Service(name) = self { Some(name) } else { None }
    }
}

impl Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service(name) => name.fmt(f),
            Self::Address(address) => WithPort(*address).fmt(f),
        }
    }
}

/// An address, and the pod that has it.
#[derive(Debug)]
pub struct NamedAddress {
    pub address: SocketAddr,
    pub pod: Option<Name>,
}

impl Display for NamedAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) => write!(f, "{pod} ({})", WithPort(self.address)),
            None => WithPort(self.address).fmt(f),
        }
    }
}

/// A network namespace.
#[derive(Clone, Debug)]
pub enum Place {
    Node(String),
    Pod(Name, Option<Entrance>),
    /// A pod that cluster state does not name, by the node's interface to it.
    PodBehind(String, Option<Entrance>),
    UnknownPod,
}

/// The file by which a pod's namespace is entered, and the node that has that file.
#[derive(Clone, Debug)]
pub struct Entrance {
    pub node: String,
    pub path: String,
}

impl Place {
    pub fn is_node(&self) -> bool {
        matches!(self, Self::Node(_))
    }

    pub fn run(&self, line: impl Display) -> Command {
        Command::at(self, line)
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(node) => f.write_str(node),
            Self::Pod(pod, _) => write!(f, "pod {pod}"),
            Self::PodBehind(link, _) => write!(f, "the pod behind {link}"),
            Self::UnknownPod => f.write_str("a pod"),
        }
    }
}

/// A route, and the name of its interface. It prints as `ip route` would, with its table.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamedRoute {
    route: Route,
    link: Option<String>,
}

impl NamedRoute {
    pub fn new(route: &Route, host: &Host) -> Self {
        Self { route: route.clone(), link: route.link.map(|link| host.link_name(link)) }
    }

    /// As a line of evidence.
    pub fn line(&self) -> String {
        format!("route: {self}")
    }
}

impl Display for NamedRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.route.describe(self.link.as_deref()))
    }
}

/// A packet that was dropped, where, and what the kernel said of it.
#[derive(Clone, Debug)]
pub struct DropSite {
    pub direction: Direction,
    pub kind: Kind,
    pub is_later_fragment: bool,
    pub tuple: Tuple,
    pub place: Place,
    /// The last interface on which it was seen.
    pub after: Option<String>,
    pub drop: Arc<Drop>,
}

impl DropSite {
    pub fn reason(&self) -> &str {
        self.drop.reason.as_deref().unwrap_or("no reason given")
    }

    pub fn function(&self) -> &str {
        self.drop.function.as_deref().unwrap_or("an unknown function")
    }
}

impl Display for DropSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match (self.kind, self.direction) {
            (Kind::Icmp(_), _) => "the ICMP error about",
            (Kind::Rst, _) => "the reset",
            (_, Direction::Reply) => "the reply",
            (_, Direction::Request) => "the packet",
        };
        if self.is_later_fragment {
            f.write_str("a later fragment of ")?;
        }
        write!(f, "{what} {} was dropped", self.tuple)?;
        match (&self.place, &self.after) {
            (Place::Node(_), Some(link)) => write!(f, " after {link}")?,
            (Place::Node(_), None) => {}
            (pod, _) => write!(f, " in {pod}")?,
        }
        write!(f, ": {} in {}", self.reason(), self.function())
    }
}

/// The endpoints that a proxy may use for a flow. None if they are unknown.
#[derive(Debug)]
pub struct Endpoints(pub Option<Few<SocketAddr>>);

impl Display for Endpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            None => f.write_str("one of the Service's endpoints"),
            Some(only) if only.count == 1 => write!(f, "its ready endpoint {only}"),
            Some(all) => write!(f, "one of {} ready endpoints: {all}", all.count),
        }
    }
}

/// The first few of a list, and how long the list is.
#[derive(Debug)]
pub struct Few<T> {
    first: Vec<T>,
    count: usize,
}

impl<T> Few<T> {
    pub fn first(&self) -> Option<&T> {
        self.first.first()
    }
}

impl<T> FromIterator<T> for Few<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        const SHOWN: usize = 5;
        let mut items = items.into_iter().fuse();
        let first = items.by_ref().take(SHOWN).collect_vec();
        Self { count: first.len() + items.count(), first }
    }
}

impl<T: Display> Display for Few<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.first.iter().format(", ");
        match self.count - self.first.len() {
            _ if self.count == 0 => f.write_str("none"),
            0 => write!(f, "{shown}"),
            more => write!(f, "{shown} and {more} more"),
        }
    }
}

/// The first few of a list, and how many more there are.
pub fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    Few::from_iter(items).to_string()
}
