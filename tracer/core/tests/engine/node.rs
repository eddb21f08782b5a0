//! A simulated node: it makes observations, answers queries, and keeps what the engine says.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tracer_core::{
    Deduplicator, Engine, Event, Output,
    model::{
        cause::Cause,
        cluster::ClusterState,
        host::{HostChange, HostItem, Link, MAIN_TABLE, PodNetwork, Role, Route, RouteKind},
        mode::Mode,
        net::{FlowId, IfIndex, NetnsId, PacketKey, Protocol, Time, Tuple},
        observation::{Hook, Hooked, Observation, Run},
        packet::{Kind, Packet, Point, Sighting},
        query::{Answer, Query},
        report::{MonitorStatus, Outcome, Transition, Verdict},
    },
};

pub const POD: IfIndex = IfIndex(1);
pub const UPLINK: IfIndex = IfIndex(2);
pub const CLIENT: [u8; 4] = [10, 244, 1, 2];
pub const VIP: &str = "10.96.0.1:53";
pub const BACKEND: &str = "10.244.2.3:53";

type Answerer = Box<dyn Fn(&Query) -> Option<Answer>>;

/// A node with one pod and an uplink.
pub struct Node {
    pub engine: Engine,
    pub deduplicator: Option<Deduplicator>,
    /// The host can answer no query that none of these does, apart from one for a route.
    pub answers: Vec<Answerer>,
    /// What the engine was given, if that is wanted.
    pub recorded: Option<Vec<Observation>>,
    pub now: Time,
    /// The address that the pod's requests go to.
    pub vip: String,
    pub outcomes: BTreeMap<FlowId, (Outcome, Option<Cause>)>,
    pub queries: Vec<Query>,
    pub verdict: Option<Verdict>,
    pub status: Option<MonitorStatus>,
    pub transitions: Vec<Transition>,
}

impl Node {
    pub fn new() -> Self {
        Self::start(Engine::default(), "n1", Time(0))
    }

    /// Every node's wall clock reads zero at `now`.
    pub fn start(engine: Engine, name: &str, now: Time) -> Self {
        let mut node = Self {
            engine,
            deduplicator: None,
            answers: Vec::new(),
            recorded: None,
            now,
            vip: VIP.into(),
            outcomes: BTreeMap::new(),
            queries: Vec::new(),
            verdict: None,
            status: None,
            transitions: Vec::new(),
        };
        let link = |index, role| {
            HostItem::Link(Arc::new(Link {
                index,
                name: if index == UPLINK { "eth0" } else { "veth0" }.into(),
                role,
                up: true,
                carrier: true,
                mtu: 1500,
                ..Link::default()
            }))
        };
        let service_cidrs = vec!["10.96.0.0/12".parse().unwrap()];
        for observation in [
            Observation::Run(Box::new(Run { node: name.into(), started: now, ..Run::default() })),
            Observation::Cluster(Box::new(ClusterState {
                service_cidrs,
                ..ClusterState::default()
            })),
            Observation::Host(HostChange {
                added: vec![link(POD, Role::Pod), link(UPLINK, Role::Outward), pod(POD, CLIENT)],
                ..HostChange::default()
            }),
            Observation::Hooked(Hooked { time: now, link: POD, missed: 0 }),
            Observation::Hooked(Hooked { time: now, link: UPLINK, missed: 0 }),
            Observation::Ready { time: now, hooks: vec![Hook::Tc, Hook::Drop] },
        ] {
            node.observe(observation);
        }
        node
    }

    /// A monitor whose verdict covers the last `window_s` seconds.
    pub fn monitor(window_s: u64, now: Time) -> Self {
        let mut node = Self::start(Engine::default(), "n1", now);
        node.observe(Observation::Mode(Mode::Monitor { window: Duration::from_secs(window_s) }));
        node
    }

    pub fn observe(&mut self, observation: Observation) {
        let Some(deduplicator) = &mut self.deduplicator else { return self.judge(observation) };
        deduplicator.take(Event::Seen(observation));
        while let Some(passed) = self.deduplicator.as_mut().and_then(Deduplicator::poll) {
            self.judge(passed);
        }
    }

    fn judge(&mut self, observation: Observation) {
        self.recorded.iter_mut().for_each(|all| all.push(observation.clone()));
        self.engine.handle(observation);
        let mut answers = Vec::new();
        while let Some(output) = self.engine.poll() {
            match output {
                Output::Flow(flow) => self.outcomes.extend([(flow.id, (flow.outcome, flow.cause))]),
                Output::Query(query) => {
                    self.queries.push(query.clone());
                    let answer = self.answers.iter().find_map(|answer| answer(&query));
                    let answer = answer.unwrap_or_else(|| match query {
                        Query::RouteTo(_) => Answer::RouteTo(Ok(default_route(UPLINK))),
                        _ => Answer::Unavailable("virtual".into()),
                    });
                    answers.push(Observation::Answer(query, answer));
                }
                Output::Verdict(verdict) => self.verdict = Some(*verdict),
                Output::Status(status) => self.status = Some(*status),
                Output::Finding(finding) => self.transitions.push(finding.change),
                _ => {}
            }
        }
        answers.into_iter().for_each(|answer| self.judge(answer));
    }

    pub fn wait(&mut self, millis: u64) {
        for _ in 0..millis / 50 {
            self.now = self.now + Duration::from_millis(50);
            self.observe(Observation::Tick(self.now));
        }
    }

    pub fn see(&mut self, point: Point, link: IfIndex, kind: Kind, key: u64, tuple: Tuple) {
        let packet = Packet {
            tuple,
            key: PacketKey(key),
            kind,
            len: 60,
            ttl: 64,
            tunnel: None,
            fragment: None,
        };
        self.see_packet(point, link, packet);
    }

    pub fn see_packet(&mut self, point: Point, link: IfIndex, packet: Packet) {
        self.now = self.now + Duration::from_micros(1);
        let (time, link) = (self.now, Some(link));
        let is_in_sender = matches!(&point, Point::Drop(drop) if drop.netns.0 == u64::from(POD.0))
            && packet.tuple.src.ip() == std::net::IpAddr::from(CLIENT);
        self.observe(Observation::Packet(Sighting {
            time,
            point,
            link,
            packet,
            socket: None,
            arrived_by: (!is_in_sender).then_some(POD),
            mark: 0,
            frame: None,
            bytes: None,
        }));
    }

    /// A request to the VIP, which leaves addressed to `leaves_as`, if at all.
    pub fn request(&mut self, kind: Kind, port: u16, leaves_as: Option<&str>) {
        self.see(Point::TcIngress, POD, kind, port.into(), tuple(kind, port, &self.vip));
        leaves_as.into_iter().for_each(|dst| {
            self.see(Point::TcEgress, UPLINK, kind, port.into(), tuple(kind, port, dst))
        });
    }

    pub fn reply(&mut self, kind: Kind, port: u16) {
        self.reply_from(BACKEND, kind, port);
    }

    pub fn reply_from(&mut self, backend: &str, kind: Kind, port: u16) {
        let key = u64::from(port) << 20;
        self.see(Point::TcIngress, UPLINK, kind, key, tuple(kind, port, backend).reversed());
        self.see(Point::TcEgress, POD, kind, key, tuple(kind, port, &self.vip).reversed());
    }

    pub fn outcomes(&self) -> Vec<(Outcome, Option<Cause>)> {
        self.outcomes.values().copied().collect()
    }

    pub fn end(mut self) -> Verdict {
        self.observe(Observation::End(self.now));
        self.verdict.unwrap()
    }
}

pub fn tuple(kind: Kind, port: u16, dst: &str) -> Tuple {
    let proto = if matches!(kind, Kind::Datagram(_)) { Protocol::Udp } else { Protocol::Tcp };
    Tuple { proto, src: (CLIENT, port).into(), dst: dst.parse().unwrap() }
}

/// The namespace behind one of the node's interfaces.
pub fn pod(link: IfIndex, address: [u8; 4]) -> HostItem {
    let (netns, addresses) = (NetnsId(link.0.into()), vec![address.into()]);
    HostItem::Pod(Arc::new(PodNetwork {
        link,
        netns,
        addresses,
        mac: None,
        mtu: 1500,
        has_guest: false,
        path: None,
    }))
}

pub fn default_route(link: IfIndex) -> Route {
    let (to, kind) = ("0.0.0.0/0".parse().unwrap(), RouteKind::Unicast);
    Route { table: MAIN_TABLE, to, kind, link: Some(link), via: None, metric: 0 }
}
