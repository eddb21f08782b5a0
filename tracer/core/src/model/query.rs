//! Evidence that a rule asks the host for, and what comes back.

use std::{
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
    sync::Arc,
};

use super::{
    audit::Entry,
    cilium::{Identity, PodEntry},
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
    /// `source` is that of a packet which the namespace itself sent.
    RouteTo {
        netns: NetnsId,
        dst: IpAddr,
        forwarded: Option<(IpAddr, IfIndex)>,
        mark: u32,
        source: Option<IpAddr>
    } -> Result<Route, RouteError>;
    NeighborOf { netns: NetnsId, link: IfIndex, address: IpAddr } -> Option<Neighbor>;
    /// One of the node's sysctls, by its path under `/proc/sys`.
    Setting { path: String } -> i64;
    /// The node's conntrack entry that has this tuple in either direction, in any zone.
    Conntrack { tuple: Tuple } -> Option<Connection>;
    Firewall { netns: NetnsId } -> Arc<Ruleset>;
    Listeners { netns: NetnsId, proto: Protocol } -> Vec<Listener>;
    /// The programs and filters at a hook, apart from viptrace's.
    Programs { hook: ProgramHook } -> Vec<String>;
    Qdiscs { link: IfIndex } -> Vec<Qdisc>;
    /// A sysctl of any namespace, as text.
    SettingIn { netns: NetnsId, path: String } -> String;
    PodLinks { netns: NetnsId } -> Vec<PodLink>;
    /// How a namespace's ephemeral ports are used. `dst` is None for UDP, where it makes no difference.
    LocalPorts { netns: NetnsId, proto: Protocol, dst: Option<SocketAddr> } -> PortUse;
    /// The peer to which a VXLAN device of the node sends frames for a MAC.
    TunnelPeer { link: IfIndex, mac: Mac } -> Option<IpAddr>;
    /// What Cilium's Service map has for a frontend.
    CiliumService { proto: Protocol, address: SocketAddr } -> Option<Entry>;
    /// What Cilium's endpoint map has for a pod on this node.
    CiliumEndpoint { address: IpAddr } -> Option<PodEntry>;
    /// The identity that Cilium's ipcache gives an address.
    CiliumIdentity { address: IpAddr } -> Option<Identity>;
    LinkCounters { link: IfIndex } -> LinkCounts;
}

/// The packets that an interface has counted since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinkCounts {
    pub sent: u64,
    pub send_errors: u64,
    pub send_drops: u64,
    pub receive_errors: u64,
    /// Those that the NIC had no room for are among them.
    pub receive_drops: u64,
}

impl RouteTo {
    /// The question for an unmarked packet that `netns` sends from any address.
    pub fn plain(netns: NetnsId, dst: IpAddr) -> Self {
        Self { netns, dst, forwarded: None, mark: 0, source: None }
    }
}

/// An interface inside a pod.
#[derive(Clone, Debug, PartialEq)]
pub struct PodLink {
    pub index: IfIndex,
    pub name: String,
    pub kind: Option<String>,
    pub addresses: Vec<IpAddr>,
}

/// The use of a namespace's `ip_local_port_range`.
#[derive(Clone, Debug, PartialEq)]
pub struct PortUse {
    pub range: RangeInclusive<u16>,
    /// The ports that are reserved, or that any socket has.
    pub in_use: u32,
    /// Of those, the ports that cannot be used again for the destination that was asked about.
    pub unusable: u32,
    /// What holds the ports, the largest first. It is empty unless nearly all are in use.
    pub holders: Vec<PortHolder>,
}

/// The sockets that one process has in one state to one peer.
#[derive(Clone, Debug, PartialEq)]
pub struct PortHolder {
    /// Its name and id. None for sockets that no process has, such as those in TIME-WAIT.
    pub process: Option<(String, u32)>,
    /// As `ss` names it.
    pub state: String,
    pub peer: Option<SocketAddr>,
    pub sockets: u32,
}

impl PortUse {
    /// The number of ports in the range.
    pub fn size(&self) -> u32 {
        self.range.len() as u32
    }

    /// Whether `ports` are nearly all of the range. Some may have been freed since a call failed.
    pub fn is_nearly_all(&self, ports: u32) -> bool {
        ports >= self.size() - self.size() / 10
    }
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
