//! The core's questions to the host, and the answers.

use std::{
    net::{IpAddr, SocketAddr},
    ops::RangeInclusive,
};

use tracer_core::model::query;

use super::{
    audit::Entry,
    cilium::{Identity, PodEntry},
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
        SettingIn(question: SettingIn),
        PodLinks(question: PodLinks),
        LocalPorts(question: LocalPorts),
        TunnelPeer(question: TunnelPeer),
        CiliumService(question: CiliumService),
        CiliumEndpoint(question: CiliumEndpoint),
        CiliumIdentity(question: CiliumIdentity),
        LinkCounters(question: LinkCounters),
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
        SettingIn(value: String),
        PodLinks(links: Vec<PodLink>),
        LocalPorts(ports: PortUse),
        TunnelPeer(peer: Option<IpAddr>),
        CiliumService(entry: Option<Entry>),
        CiliumEndpoint(entry: Option<PodEntry>),
        CiliumIdentity(identity: Option<Identity>),
        LinkCounters(counts: LinkCounts),
    }

    struct RouteTo {
        netns: NetnsId,
        dst: IpAddr,
        forwarded: Option<(IpAddr, IfIndex)>,
        mark: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        source: Option<IpAddr>,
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

    struct SettingIn {
        netns: NetnsId,
        path: String,
    }

    struct PodLinks {
        netns: NetnsId,
    }

    struct LocalPorts {
        netns: NetnsId,
        proto: Protocol,
        dst: Option<SocketAddr>,
    }

    struct TunnelPeer {
        link: IfIndex,
        mac: Mac,
    }

    struct CiliumService {
        proto: Protocol,
        address: SocketAddr,
    }

    struct CiliumEndpoint {
        address: IpAddr,
    }

    struct CiliumIdentity {
        address: IpAddr,
    }

    struct LinkCounters {
        link: IfIndex,
    }

    struct LinkCounts {
        sent: u64,
        send_errors: u64,
        send_drops: u64,
        receive_errors: u64,
        receive_drops: u64,
    }

    struct PodLink {
        index: IfIndex,
        name: String,
        kind: Option<String>,
        addresses: Vec<IpAddr>,
    }

    struct PortUse {
        range: RangeInclusive<u16>,
        in_use: u32,
        unusable: u32,
        holders: Vec<PortHolder>,
    }

    struct PortHolder {
        process: Option<(String, u32)>,
        state: String,
        peer: Option<SocketAddr>,
        sockets: u32,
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
