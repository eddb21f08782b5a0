//! A sample of each kind of record, for the golden bytes.
//!
//! Between them they hold every variant of every stored enum. Neighbouring fields of one type have
//! different values, so that swapping two changes the bytes.

mod audit;
mod gate;
mod targets;
mod traffic;

use std::{collections::BTreeMap, fmt::Debug, str::FromStr, sync::Arc, time::Duration};

use tracer_core::model::{
    cause::Cause,
    cluster::{ClusterChange, ClusterState, Node, Origin, Pod, Policy},
    filter::{Destination, Filter, Ignore, Source},
    firewall::{Action, Backend, Chain, Condition, NetfilterHook, Rule, Ruleset, Table},
    host::{
        Address, CniConfig, HostChange, HostItem, Link, PodNetwork, Role, Route, RouteKind,
        RoutingRule,
    },
    mode::Mode,
    net::{Family, IfIndex, Mac, NetnsId, PacketKey, ProbeId, Protocol, SocketId, Time, Tuple},
    observation::{
        Call, Counters, Hook, Hooked, Observation, Probe, ProbeResult, Repeats, Run, SocketEvent,
        SocketStep, Syscall,
    },
    packet::{
        Captured, Dns, Drop, Fragment, Frame, Icmp, Kind, Packet, Point, ResponseCode, Sighting,
        Tunnel, TunnelKind,
    },
    query::{
        Answer, Connection, Conntrack, Firewall, Listener, Listeners, LocalPorts, Neighbor,
        NeighborOf, PodLink, PodLinks, PortHolder, PortUse, ProgramHook, Programs, Qdisc, Qdiscs,
        Query, RouteError, RouteTo, Setting, SettingIn, TunnelPeer,
    },
    selector::Labels,
    service::{Endpoint, EndpointState, Service, ServiceDetails, ServicePort},
};

const TIME: Time = Time(1_000_000_007);
const NETNS: NetnsId = NetnsId(4097);
const SOCKET: SocketId = SocketId(8193);
const LINK: IfIndex = IfIndex(3);
const MAC: Mac = Mac([2, 0, 0, 0, 1, 200]);

fn parsed<T: FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn tuple(proto: Protocol, src: &str, dst: &str) -> Tuple {
    Tuple { proto, src: parsed(src), dst: parsed(dst) }
}

fn connection() -> Connection {
    Connection {
        original: tuple(Protocol::Tcp, "10.244.1.2:40000", "10.96.0.80:80"),
        reply: tuple(Protocol::Tcp, "10.244.2.3:8080", "10.244.1.2:40000"),
        replied: true,
    }
}

fn runs() -> Vec<Observation> {
    let run = |from| {
        Observation::Run(Box::new(Run {
            node: "n1".into(),
            netns: NETNS,
            started: TIME,
            wall_clock: 1_700_000_000_000_000_000,
            filter: Filter {
                from,
                selector: Some(parsed("a=b,c!=d,e,!f")),
                to: Some(Destination::Service(parsed("shop/web"), Some("http".into()))),
                proto: Some(Protocol::Udp),
            },
            ignore: vec![
                Ignore { cause: Cause::NoReply, to: Some(parsed("10.0.0.0/8:53")) },
                Ignore { cause: Cause::VipNotTranslated, to: None },
            ],
            count: Some(9),
        }))
    };
    let named = ["shop/client", "shop/*", "fd44:1::2", "host", "external"].map(parsed);
    named.into_iter().chain([Source::Netns(NETNS)]).map(Some).chain([None]).map(run).collect()
}

pub fn cluster() -> ClusterState {
    let labels = || Labels::from(BTreeMap::from([("app".into(), "web".into())]));
    let endpoint = |state| Endpoint {
        address: parsed("[fd44:2::3]:8080"),
        proto: Protocol::Tcp,
        port_name: "http".into(),
        state,
        node: Some("n2".into()),
        pod: Some(parsed("shop/web2")),
        details: None,
    };
    let states = [EndpointState::Ready, EndpointState::Draining, EndpointState::NotReady];
    let service = Arc::new(Service {
        name: parsed("shop/web"),
        cluster_ips: vec![parsed("10.96.0.80"), parsed("fd96::50")],
        external_ips: vec![parsed("192.0.2.1")],
        load_balancer_ips: vec![parsed("192.0.2.2")],
        source_ranges: vec![parsed("198.51.100.0/24")],
        ports: vec![ServicePort {
            name: "http".into(),
            proto: Protocol::Tcp,
            port: 80,
            node_port: Some(30080),
        }],
        selector: labels(),
        internal_local: true,
        external_local: false,
        endpoints: Some(states.map(endpoint).into()),
        details: ServiceDetails::default(),
    });
    let pod = |flag: u8| {
        Arc::new(Pod {
            name: parsed("shop/web2"),
            node: Some("n2".into()),
            addresses: vec![parsed("10.244.2.3")],
            labels: labels(),
            host_network: flag == 0,
            ready: flag == 1,
            terminating: flag == 2,
            restarts: 4,
            created: Some(1_600_000_000),
            meshed: flag == 3,
            sandboxed: false,
            owner: None,
        })
    };
    ClusterState {
        services: Some(vec![service.clone()]),
        pods: Some((0..4).map(pod).collect()),
        nodes: Some(vec![Node {
            name: "n2".into(),
            addresses: vec![parsed("192.168.50.12")],
            pod_cidrs: vec![parsed("fd44:2::/64")],
            zone: None,
        }]),
        policies: Some(vec![Policy {
            name: parsed("shop/deny"),
            pods: parsed("app in (web,db)"),
            ingress: true,
            egress: false,
            kind: None,
        }]),
        service_cidrs: vec![parsed("10.96.0.0/12")],
        age_s: Some(5),
        read_at: Some(1_699_999_995),
        origin: Some(Origin { from: "the API server".into(), gaps: vec!["Pod objects".into()] }),
        api_service: Some(service),
    }
}

fn cluster_change() -> Observation {
    let ClusterState { api_service, pods, nodes, policies, .. } = cluster();
    let services = [(parsed("shop/gone"), None), (parsed("shop/web"), api_service)].into();
    Observation::ClusterChange(Box::new(ClusterChange { services, pods, nodes, policies }))
}

fn route(kind: RouteKind) -> Route {
    let (to, via) = (parsed("10.244.2.0/24"), Some(parsed("192.168.50.12")));
    Route { table: 254, to, kind, link: Some(LINK), via, metric: 100 }
}

fn host_change() -> Observation {
    use RouteKind::*;
    let link = |role| {
        HostItem::Link(Arc::new(Link {
            index: LINK,
            name: "veth2".into(),
            kind: Some("veth".into()),
            role,
            up: true,
            carrier: false,
            mtu: 1450,
            mac: Some(MAC),
            master: Some(IfIndex(5)),
            hairpin: Some(true),
        }))
    };
    let rule = |family| {
        HostItem::Rule(RoutingRule {
            family,
            priority: 99,
            from: Some(parsed("10.244.1.0/24")),
            to: Some(parsed("10.0.0.0/8")),
            table: Some(7),
            rejects: false,
            text: "99: lookup 7".into(),
            mark: None,
        })
    };
    let pod = PodNetwork {
        link: LINK,
        netns: NETNS,
        addresses: vec![parsed("10.244.1.2")],
        mac: Some(MAC),
        mtu: 1400,
        has_guest: true,
        path: None,
    };
    let address = Address { net: parsed("fd50::11/64"), link: LINK };
    let links = [Role::Pod, Role::Outward, Role::Tunnel, Role::Internal].map(link);
    let routes = [Unicast, Local, Blackhole, Unreachable, Prohibit, Other].map(route);
    Observation::Host(HostChange {
        time: TIME,
        removed: vec![HostItem::Address(address), HostItem::Pod(Arc::new(pod))],
        added: [&links[..], &routes.map(HostItem::Route), &Family::ALL.map(rule)].concat(),
    })
}

fn sightings() -> Vec<Observation> {
    let drop = Point::Drop(Arc::new(Drop {
        netns: NETNS,
        reason: Some("NETFILTER_DROP".into()),
        function: Some("nf_hook_slow".into()),
        stack: vec!["nf_hook_slow".into(), "ip_forward".into()],
        segment_size: Some(1398),
        notice: None,
    }));
    let kinds = [
        Kind::Syn,
        Kind::SynAck,
        Kind::Rst,
        Kind::Fin,
        Kind::Segment,
        Kind::Datagram(None),
        Kind::Datagram(Some(Dns::Query { id: 300 })),
        Kind::Datagram(Some(Dns::Response { id: 300, code: ResponseCode::NXDOMAIN })),
        Kind::Icmp(Icmp { sender: parsed("192.168.50.1"), kind: 3, code: 4, info: 1300 }),
    ];
    let points = [Point::Xdp, Point::TcIngress, Point::TcEgress, drop].into_iter().cycle();
    let tunnels = [TunnelKind::Vxlan, TunnelKind::Geneve, TunnelKind::Ipip].map(|kind| {
        Some(Tunnel { kind, src: parsed("fd50::11"), dst: parsed("fd50::12"), port: Some(8472) })
    });
    let tunnels = tunnels.into_iter().chain(std::iter::repeat(None));
    let sighting = |(kind, point, tunnel)| {
        let (tuple, key) = (connection().original, PacketKey(u64::MAX - 1));
        Observation::Packet(Sighting {
            time: TIME,
            point,
            link: Some(LINK),
            packet: Packet { tuple, key, kind, len: 60, ttl: 63, tunnel, fragment: None },
            socket: Some(SOCKET),
            arrived_by: Some(IfIndex(5)),
            mark: 0x4000,
            frame: Some(Frame { src: MAC, dst: Mac([255; 6]) }),
            bytes: Some(Captured { start: vec![0x45, 0, 200].into(), whole_len: 74 }),
        })
    };
    itertools::izip!(kinds, points, tunnels).map(sighting).collect()
}

fn sockets() -> Vec<Observation> {
    let (time, netns, socket) = (TIME, NETNS, SOCKET);
    let call = |(syscall, proto)| {
        let (dst, pid, command) = (parsed("[fd96::50]:80"), 4242, "curl".into());
        Observation::Call(Call { time, syscall, netns, socket, proto, dst, pid, command })
    };
    let event = |step| {
        let (socket, tuple, key) = (Some(socket), connection().original, PacketKey(77));
        Observation::Socket(SocketEvent { time, netns, socket, tuple, key, step })
    };
    let ended = |result| Observation::ProbeEnded { time, socket, result };
    let probe = Probe {
        time,
        id: ProbeId(6),
        netns,
        socket,
        proto: Protocol::Tcp,
        dst: parsed("10.244.2.3:8080"),
        control_for: Some(parsed("10.96.0.80:80")),
    };
    let resent = SocketStep::Retransmitted { size: 1398, mean_acked_size: 200 };
    [
        &[(Syscall::Connect, Protocol::Tcp), (Syscall::Sendmsg, Protocol::Udp)].map(call)[..],
        &[SocketStep::Opened, SocketStep::Established, resent].map(event),
        &[Observation::Probe(probe)],
        &[ProbeResult::Answered, ProbeResult::Failed("refused".into())].map(ended),
    ]
    .concat()
}

fn ruleset() -> Ruleset {
    use NetfilterHook::*;
    let rule = |conditions, action| Rule { text: "rule".into(), conditions, action, hits: Some(2) };
    let conditions = vec![
        Condition::Source(vec![parsed("10.244.0.0/16")]),
        Condition::Destination(vec![parsed("fd96::/112")]),
        Condition::SourcePort(vec![1..=1023]),
        Condition::DestinationPort(vec![80..=80]),
        Condition::Protocol(Some(Protocol::Tcp)),
        Condition::Family(Family::V6),
        Condition::InputInterface(vec!["veth*".into()]),
        Condition::State(vec!["invalid".into()]),
        Condition::Not(Box::new(Condition::Unknown)),
    ];
    let actions =
        [Action::Accept, Action::Return, Action::Jump("a".into()), Action::Goto("b".into())];
    let full = Chain {
        hook: None,
        rules: actions.map(|action| rule(Vec::new(), action)).into(),
        policy: Some(rule(conditions, Action::Drop)),
    };
    let hooks = [Ingress, Prerouting, Input, Forward, Output, Postrouting, Egress];
    let chains =
        hooks.map(|hook| (hook.to_string(), Chain { hook: Some(hook), ..Chain::default() }));
    let filter = Table {
        chains: chains.into_iter().chain([("full".into(), full)]).collect(),
        nat_targets: [parsed("10.244.2.3:8080")].into(),
        ..Table::new(Backend::Nftables, "inet", "filter")
    };
    let others =
        [Backend::IptablesNft, Backend::IptablesLegacy].map(|b| Table::new(b, "ip", "nat"));
    Ruleset { tables: [filter].into_iter().chain(others).collect() }
}

fn answers() -> Vec<Observation> {
    let (netns, link, address) = (NETNS, LINK, parsed("192.168.50.12"));
    let forwarded = Some((parsed("10.244.1.2"), link));
    let route_to = |route| {
        (
            RouteTo { netns, dst: address, forwarded, mark: 0x80, source: None }.into(),
            Answer::RouteTo(route),
        )
    };
    let errors = [RouteError::Unreachable, RouteError::Prohibited, RouteError::Invalid];
    let routes = errors.map(Err).into_iter().chain([Ok(route(RouteKind::Unicast))]).map(route_to);
    let hooks = [
        ProgramHook::Xdp(link),
        ProgramHook::TcIngress(link),
        ProgramHook::TcEgress(link),
        ProgramHook::CgroupIngress,
        ProgramHook::CgroupEgress,
        ProgramHook::CgroupConnect,
    ];
    let programs = hooks.map(|hook| (Programs { hook }.into(), Answer::Programs(vec!["p".into()])));
    let neighbor = Neighbor { state: "STALE".into(), mac: Some(MAC) };
    let listener = Listener { address: parsed("0.0.0.0:8080"), queued: 129, backlog: 128 };
    let qdisc = Qdisc { kind: "tbf".into(), handle: "1:".into(), drops: 12, queued: 3 };
    let setting = || Setting { path: "net/ipv4/ip_forward".into() }.into();
    let others: [(Query, Answer); 7] = [
        (NeighborOf { netns, link, address }.into(), Answer::NeighborOf(Some(neighbor))),
        (setting(), Answer::Setting(-1)),
        (setting(), Answer::Unavailable("no answer in time".into())),
        (Conntrack { tuple: connection().original }.into(), Answer::Conntrack(Some(connection()))),
        (Firewall { netns }.into(), Answer::Firewall(Arc::new(ruleset()))),
        (Listeners { netns, proto: Protocol::Tcp }.into(), Answer::Listeners(vec![listener])),
        (Qdiscs { link }.into(), Answer::Qdiscs(vec![qdisc])),
    ];
    let all = routes.chain(programs).chain(others);
    all.map(|(query, answer)| Observation::Answer(query, answer)).collect()
}

fn fragments_and_marks() -> Vec<Observation> {
    let fragment = |(mut observation, part)| {
        if let Observation::Packet(sighting) = &mut observation {
            sighting.packet.fragment = Some(part);
        }
        observation
    };
    let rule = RoutingRule {
        family: Family::V4,
        priority: 1024,
        from: None,
        to: None,
        table: Some(254),
        rejects: false,
        text: "1024: from all fwmark 0x80/0x81 lookup main".into(),
        mark: Some((0x80, 0x81)),
    };
    let change = HostChange { time: TIME, removed: Vec::new(), added: vec![HostItem::Rule(rule)] };
    let fragments = sightings().into_iter().zip([Fragment::First, Fragment::Later]).map(fragment);
    fragments.chain([Observation::Host(change), Observation::Impaired("probes".into())]).collect()
}

fn answers_about_pods_and_tunnels() -> Vec<Observation> {
    let (netns, own, peer) = (NETNS, parsed("192.168.50.11"), parsed("192.168.50.12"));
    let link = PodLink {
        index: LINK,
        name: "net1".into(),
        kind: Some("macvlan".into()),
        addresses: vec![own],
    };
    let dst = Some(parsed("10.96.0.80:80"));
    let holder = PortHolder {
        process: Some(("curl".into(), 4242)),
        state: "ESTAB".into(),
        peer: dst,
        sockets: 7,
    };
    let ports = PortUse { range: 40000..=40009, in_use: 10, unusable: 9, holders: vec![holder] };
    let from_source = RouteTo { source: Some(own), ..RouteTo::plain(netns, peer) };
    let all: [(Query, Answer); 5] = [
        (from_source.into(), Answer::RouteTo(Err(RouteError::Unreachable))),
        (
            SettingIn { netns, path: "net/ipv4/udp_mem".into() }.into(),
            Answer::SettingIn("1 2 3".into()),
        ),
        (PodLinks { netns }.into(), Answer::PodLinks(vec![link])),
        (LocalPorts { netns, proto: Protocol::Tcp, dst }.into(), Answer::LocalPorts(ports)),
        (TunnelPeer { link: LINK, mac: MAC }.into(), Answer::TunnelPeer(Some(peer))),
    ];
    all.map(|(query, answer)| Observation::Answer(query, answer)).into()
}

/// In the order of the golden file's lines. A new sample goes at the end.
pub fn observations() -> Vec<Observation> {
    let found = CniConfig::Found {
        file: "10-flannel.conflist".into(),
        plugins: vec!["flannel".into()],
        bridge: Some("cni0".into()),
    };
    let cni = [CniConfig::Unknown, CniConfig::Empty { folder: "net.d".into() }, found];
    let hooks = vec![Hook::Cgroup, Hook::Tc, Hook::Xdp, Hook::Drop, Hook::Retransmit];
    let drops = [("NO_SOCKET".into(), 300)].into();
    let state = [
        Observation::Cluster(Box::new(cluster())),
        cluster_change(),
        host_change(),
        Observation::Connections(vec![connection()]),
        Observation::Hooked(Hooked { time: TIME, link: LINK, missed: 2 }),
        Observation::Blind("drops".into()),
        Observation::Untested(vec!["UDP ports".into()]),
        Observation::Ready { time: TIME, hooks },
        Observation::Counters(Counters { time: TIME, lost: 5, drops }),
        Observation::Tick(TIME),
        Observation::Round,
        Observation::Rotated,
        Observation::Gap(TIME),
        Observation::End(TIME),
    ];
    let later = [
        Observation::Mode(Mode::Trace),
        Observation::Mode(Mode::Monitor { window: Duration::from_secs(60) }),
        Observation::Repeats(Repeats {
            like: PacketKey(77),
            at: TIME,
            durations_ns: vec![900, 70],
        }),
        Observation::Unreadable(TIME),
        Observation::Answer(Setting { path: "net/bridge".into() }.into(), Answer::Absent),
    ];
    let cni = cni.map(Observation::Cni);
    let first = [&runs()[..], &cni, &state, &sightings(), &sockets(), &answers(), &later].concat();
    [
        first,
        fragments_and_marks(),
        answers_about_pods_and_tunnels(),
        audit::observations(),
        traffic::observations(),
        gate::observations(),
        targets::observations(),
        vec![traffic::repeated_lookups()],
    ]
    .concat()
}
