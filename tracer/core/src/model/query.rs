//! Evidence that a rule asks the host for, and what comes back.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use super::{
    firewall::Ruleset,
    host::Route,
    net::{IfIndex, Mac, NetnsId, Protocol, Tuple},
};

/// A query that knows the type of its answer.
pub trait Question: Into<Query> {
    type Reply;

    fn reply(answer: &Answer) -> Option<&Self::Reply>;
}

macro_rules! questions {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* } -> $reply:ty;)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Query {
            $($name($name),)*
        }

        #[derive(Clone, Debug, PartialEq)]
        pub enum Answer {
            $($name($reply),)*
            /// What was asked about does not exist.
            Absent,
            /// Why it could not be read.
            Unavailable(String),
        }

        $(
            $(#[$doc])*
            #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl From<$name> for Query {
                fn from(question: $name) -> Self {
                    Self::$name(question)
                }
            }

            impl Question for $name {
                type Reply = $reply;

                fn reply(answer: &Answer) -> Option<&$reply> {
                    match answer {
                        Answer::$name(reply) => Some(reply),
                        _ => None,
                    }
                }
            }
        )*
    };
}

questions! {
    /// The route that a packet takes. `forwarded` is its source and the interface it came in by.
    RouteTo { netns: NetnsId, dst: IpAddr, forwarded: Option<(IpAddr, IfIndex)>, mark: u32 }
        -> Result<Route, RouteError>;
    NeighborOf { netns: NetnsId, link: IfIndex, address: IpAddr } -> Option<Neighbor>;
    /// One of the node's sysctls, by its path under `/proc/sys`.
    Setting { path: String } -> i64;
    /// The node's conntrack entry that has this tuple in either direction.
    Conntrack { tuple: Tuple } -> Option<Connection>;
    Firewall { netns: NetnsId } -> Arc<Ruleset>;
    Listeners { netns: NetnsId, proto: Protocol } -> Vec<Listener>;
    /// The programs and filters at a hook, apart from viptrace's.
    Programs { hook: ProgramHook } -> Vec<String>;
    Qdiscs { link: IfIndex } -> Vec<Qdisc>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouteError {
    Unreachable,
    Prohibited,
    /// A blackhole route, or a source address that the kernel refuses.
    Invalid,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Neighbor {
    /// As `ip neigh` names it.
    pub state: String,
    /// Unless resolution failed or is still going on.
    pub mac: Option<Mac>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Connection {
    pub original: Tuple,
    pub reply: Tuple,
    pub replied: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listener {
    pub address: SocketAddr,
    /// Connections waiting to be accepted.
    pub queued: u32,
    pub backlog: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProgramHook {
    Xdp(IfIndex),
    TcIngress(IfIndex),
    TcEgress(IfIndex),
    CgroupIngress,
    CgroupEgress,
    CgroupConnect,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Qdisc {
    pub kind: String,
    pub handle: String,
    pub drops: u32,
    pub queued: u32,
}
