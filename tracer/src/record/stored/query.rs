//! The core's questions to the host, and the answers.

use std::net::{IpAddr, SocketAddr};

use tracer_core::model::query;

use super::{
    firewall::Ruleset,
    host::Route,
    net::{IfIndex, Mac, NetnsId, Protocol, Tuple},
};

stored! { query:
    enum Query {
        RouteTo(question: RouteTo),
        NeighborOf(question: NeighborOf),
        Setting(question: Setting),
        Conntrack(question: Conntrack),
        Firewall(question: Firewall),
        Listeners(question: Listeners),
        Programs(question: Programs),
        Qdiscs(question: Qdiscs),
    }

    enum Answer {
        RouteTo(route: Result<Route, RouteError>),
        NeighborOf(entry: Option<Neighbor>),
        Setting(value: i64),
        Conntrack(entry: Option<Connection>),
        Firewall(ruleset: Ruleset),
        Listeners(listeners: Vec<Listener>),
        Programs(names: Vec<String>),
        Qdiscs(qdiscs: Vec<Qdisc>),
        Unavailable(why: String),
        Absent,
    }

    struct RouteTo {
        netns: NetnsId,
        dst: IpAddr,
        forwarded: Option<(IpAddr, IfIndex)>,
        mark: u32,
    }

    struct NeighborOf {
        netns: NetnsId,
        link: IfIndex,
        address: IpAddr,
    }

    struct Setting {
        path: String,
    }

    struct Conntrack {
        tuple: Tuple,
    }

    struct Firewall {
        netns: NetnsId,
    }

    struct Listeners {
        netns: NetnsId,
        proto: Protocol,
    }

    struct Programs {
        hook: ProgramHook,
    }

    struct Qdiscs {
        link: IfIndex,
    }

    enum RouteError {
        Unreachable,
        Prohibited,
        Invalid,
    }

    struct Neighbor {
        state: String,
        mac: Option<Mac>,
    }

    struct Connection {
        original: Tuple,
        reply: Tuple,
        replied: bool,
    }

    struct Listener {
        address: SocketAddr,
        queued: u32,
        backlog: u32,
    }

    enum ProgramHook {
        Xdp(link: IfIndex),
        TcIngress(link: IfIndex),
        TcEgress(link: IfIndex),
        CgroupIngress,
        CgroupEgress,
        CgroupConnect,
    }

    struct Qdisc {
        kind: String,
        handle: String,
        drops: u32,
        queued: u32,
    }
}
