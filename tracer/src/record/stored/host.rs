//! The node's links, addresses, routes, rules and pods.

use std::net::IpAddr;

use ipnet::IpNet;
use tracer_core::model::host;

use super::net::{Family, IfIndex, Mac, NetnsId, Time};

stored! { host:
    struct HostChange {
        time: Time,
        removed: Vec<HostItem>,
        added: Vec<HostItem>,
    }

    enum HostItem {
        Link(link: Link),
        Address(address: Address),
        Route(route: Route),
        Rule(rule: RoutingRule),
        Pod(pod: PodNetwork),
    }

    struct Link {
        index: IfIndex,
        name: String,
        kind: Option<String>,
        role: Role,
        up: bool,
        carrier: bool,
        mtu: u32,
        mac: Option<Mac>,
        master: Option<IfIndex>,
        hairpin: Option<bool>,
    }

    enum Role {
        Pod,
        Outward,
        Tunnel,
        Internal,
    }

    struct Address {
        net: IpNet,
        link: IfIndex,
    }

    struct Route {
        table: u32,
        to: IpNet,
        kind: RouteKind,
        link: Option<IfIndex>,
        via: Option<IpAddr>,
        metric: u32,
    }

    enum RouteKind {
        Unicast,
        Local,
        Blackhole,
        Unreachable,
        Prohibit,
        Other,
    }

    struct RoutingRule {
        family: Family,
        priority: u32,
        from: Option<IpNet>,
        to: Option<IpNet>,
        table: Option<u32>,
        rejects: bool,
        text: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        mark: Option<(u32, u32)>,
    }

    struct PodNetwork {
        link: IfIndex,
        netns: NetnsId,
        addresses: Vec<IpAddr>,
        mac: Option<Mac>,
        mtu: u32,
        has_guest: bool,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        path: Option<String>,
    }

    enum CniConfig {
        Unknown,
        Empty { folder: String },
        Found { file: String, plugins: Vec<String>, bridge: Option<String> },
    }
}
