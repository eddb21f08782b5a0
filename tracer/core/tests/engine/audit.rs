//! When a difference between the rules and the cluster becomes a finding.

use std::time::Duration;

use tracer_core::{
    frontends_to_audit,
    model::{
        audit::{Balancer, BalancerKind, Entry, Reading, View},
        cause::Cause,
        cluster::ClusterChange,
        filter::Filter,
        observation::Observation,
        packet::Kind,
        report::ClientKind,
        service::Name,
    },
};

use crate::{
    builder::{PORT, api},
    node::{BACKEND, Node},
};

const OTHER: &str = "10.244.2.4:53";

impl Node {
    /// A node that allows its proxy 15 s, and whose one Service has these endpoints.
    fn audited(endpoints: &[&str]) -> Self {
        let mut node = Self::new();
        node.observe(Observation::RuleLag(Duration::from_secs(15)));
        node.service(api(endpoints))
    }

    /// A reading in which the Service has these backends.
    fn read(&mut self, backends: &[&str]) {
        let entry = Entry::of(backends.iter().map(|address| address.parse().unwrap()).collect());
        let views = vec![View { clients: ClientKind::Pod.into(), entries: [(0, entry)].into() }];
        self.observe(Observation::Audit(Box::new(Reading {
            time: self.now,
            frontends: frontends_to_audit(self.engine.cluster(), &Filter::default()),
            balancers: vec![Balancer { kind: BalancerKind::Ipvs, failure: None, views }],
            ..Reading::default()
        })));
    }

    fn relist(&mut self, endpoints: &[&str]) {
        let services = [(Name::api_service(), Some(api(endpoints)))].into();
        self.observe(Observation::ClusterChange(Box::new(ClusterChange {
            services,
            ..Default::default()
        })));
    }

    fn causes(&self) -> Vec<Cause> {
        self.engine.verdict().findings.iter().map(|finding| finding.cause).collect()
    }
}

#[test]
fn a_difference_must_be_in_two_readings_in_a_row() {
    let mut node = Node::audited(&[BACKEND, OTHER]);
    for backends in [&[BACKEND][..], &[BACKEND, OTHER], &[BACKEND]] {
        node.read(backends);
        assert_eq!(
            (node.causes(), node.engine.needs_second_reading()),
            (vec![], backends.len() == 1)
        );
    }
    node.read(&[BACKEND]);
    assert_eq!(node.causes(), [Cause::MissingEndpoint]);
}

#[test]
fn a_change_excuses_only_its_own_endpoint_and_only_for_the_lag() {
    const THIRD: &str = "10.244.2.5:53";
    let mut node = Node::audited(&[BACKEND, OTHER]);
    node.relist(&[BACKEND, THIRD]);
    node.wait(14_000);
    node.read(&[BACKEND, OTHER]);
    node.read(&[BACKEND, OTHER]);
    assert_eq!(node.causes(), []);
    node.wait(1100);
    node.relist(&[BACKEND, THIRD, "10.244.2.6:53"]);
    node.read(&[BACKEND, OTHER]);
    assert_eq!(node.causes(), [Cause::StaleEndpoint, Cause::MissingEndpoint]);
    assert!(!format!("{:?}", node.engine.verdict().findings[1].summary).contains("10.244.2.6"));
}

#[test]
fn a_flow_that_worked_disproves_only_its_own_backend() {
    for (reached, causes) in [(BACKEND, vec![Cause::MissingEndpoint]), (OTHER, vec![])] {
        let mut node = Node::audited(&[BACKEND, OTHER]);
        node.request(Kind::Syn, PORT, Some(reached));
        node.reply_from(reached, Kind::SynAck, PORT);
        node.wait(100);
        node.read(&[BACKEND]);
        node.read(&[BACKEND]);
        assert_eq!(node.causes(), causes);
    }
}

#[test]
fn a_missing_rule_that_no_change_explains_is_named_at_once_whatever_the_lag() {
    let mut node = Node::audited(&[BACKEND]);
    node.relist(&[BACKEND, OTHER]);
    node.sent(crate::node::VIP).finds(Cause::VipNotTranslated, &[]);
}
