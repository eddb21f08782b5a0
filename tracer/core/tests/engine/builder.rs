//! Sets up a node and a failed flow in a few calls, so that a rule's test is about ten lines.
//!
//! ```ignore
//! Node::with_service()
//!     .setting("net/ipv4/conf/veth0/forwarding", 0)
//!     .dropped(BACKEND, "IP_INADDRERRORS", &["ip_error"])
//!     .finds(Cause::ForwardingDisabled, &["net.ipv4.conf.veth0.forwarding = 0"]);
//! ```

use std::sync::Arc;

use tracer_core::model::{
    cause::Cause,
    cluster::ClusterState,
    firewall::{Action, Backend, Chain, NetfilterHook, Rule, Ruleset, Table},
    host::{HostChange, HostItem, Link, Role},
    net::{IfIndex, NetnsId, Protocol},
    observation::Observation,
    packet::{Drop, Kind, Point},
    query::{Answer, Query},
    report::Finding,
    service::{Endpoint, EndpointState, Name, Service, ServicePort},
};

use crate::node::{BACKEND, Node, POD, tuple};

/// The client's port in the flows that are made here.
pub const PORT: u16 = 1000;

/// The API Service, at [`crate::node::VIP`].
pub fn api(endpoints: &[&str]) -> Arc<Service> {
    let endpoint = |address: &&str| Endpoint {
        address: address.parse().unwrap(),
        proto: Protocol::Tcp,
        port_name: "".into(),
        state: EndpointState::Ready,
        node: None,
        pod: None,
        details: None,
    };
    Arc::new(Service {
        name: Name::api_service(),
        cluster_ips: vec!["10.96.0.1".parse().unwrap()],
        ports: vec![ServicePort {
            name: String::new(),
            proto: Protocol::Tcp,
            port: 53,
            node_port: None,
        }],
        endpoints: Some(endpoints.iter().map(endpoint).collect()),
        ..Service::default()
    })
}

impl Node {
    /// A node in a cluster whose one Service has the endpoint [`BACKEND`].
    pub fn with_service() -> Self {
        Self::new().service(api(&[BACKEND]))
    }

    pub fn service(mut self, service: Arc<Service>) -> Self {
        let state = ClusterState { services: Some(vec![service]), ..ClusterState::default() };
        self.observe(Observation::Cluster(Box::new(state)));
        self
    }

    /// Adds an interface, or replaces the one with this index.
    pub fn link(mut self, index: u32, name: &str, change: impl FnOnce(&mut Link)) -> Self {
        let (index, name) = (IfIndex(index), name.into());
        let mut link = Link { index, name, up: true, carrier: true, mtu: 1500, ..Link::default() };
        change(&mut link);
        let added = vec![HostItem::Link(Arc::new(link))];
        self.observe(Observation::Host(HostChange { added, ..HostChange::default() }));
        self
    }

    /// Puts the client's pod and a second one, behind interface 3, on a bridge.
    pub fn bridged(self) -> Self {
        let port = |link: &mut Link| (link.role, link.master) = (Role::Pod, Some(IfIndex(4)));
        self.link(4, "br0", |_| {}).link(POD.0, "veth0", port).link(3, "veth1", port)
    }

    /// Has the host give this answer to each query that `is_asked` accepts.
    pub fn answer(mut self, is_asked: impl Fn(&Query) -> bool + 'static, answer: Answer) -> Self {
        self.answers.push(Box::new(move |query| is_asked(query).then(|| answer.clone())));
        self
    }

    pub fn setting(self, path: &'static str, value: i64) -> Self {
        let is_asked = move |query: &Query| matches!(query, Query::Setting(s) if s.path == path);
        self.answer(is_asked, Answer::Setting(value))
    }

    /// Gives the node one firewall rule, which drops all that is forwarded.
    pub fn drop_rule(self, chain: &str, text: &str) -> Self {
        let rule =
            Rule { text: text.into(), conditions: vec![], action: Action::Drop, hits: Some(1) };
        let rules = Chain { hook: Some(NetfilterHook::Forward), rules: vec![rule], policy: None };
        let mut table = Table::new(Backend::IptablesNft, "ip", "filter");
        table.chains.insert(chain.into(), rules);
        let ruleset = Arc::new(Ruleset { tables: vec![table] });
        self.answer(|query| matches!(query, Query::Firewall(_)), Answer::Firewall(ruleset))
    }

    /// A SYN to the VIP, which leaves the node addressed to `dst`.
    pub fn sent(mut self, dst: &str) -> Self {
        self.request(Kind::Syn, PORT, Some(dst));
        self
    }

    /// A SYN to the VIP, which is dropped while addressed to `dst`. `stack` is innermost first.
    pub fn dropped(mut self, dst: &str, reason: &str, stack: &[&str]) -> Self {
        let stack = Vec::from_iter(stack.iter().map(ToString::to_string));
        let (reason, function) = (Some(reason.into()), stack.first().cloned());
        let drop =
            Drop { netns: NetnsId(0), reason, function, stack, segment_size: None, notice: None };
        self.request(Kind::Syn, PORT, None);
        let packet = tuple(Kind::Syn, PORT, dst);
        self.see(Point::Drop(Arc::new(drop)), POD, Kind::Syn, PORT.into(), packet);
        self
    }

    /// Waits for every timeout, and checks that the one finding has this cause and says each phrase.
    #[track_caller]
    pub fn finds(mut self, cause: Cause, phrases: &[&str]) -> Finding {
        self.wait(5000);
        let [finding] = self.end().findings.try_into().expect("one finding");
        let said = format!("{:?}", Finding { example: None, ..finding.clone() });
        assert_eq!(finding.cause, cause, "{said}");
        phrases.iter().for_each(|phrase| assert!(said.contains(phrase), "no {phrase:?} in {said}"));
        finding
    }
}
