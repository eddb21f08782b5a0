//! The sliding verdict, and rule lag.

use std::sync::Arc;

use tracer_core::model::{
    cause::Cause,
    cluster::{ClusterChange, ClusterState},
    net::{Protocol, Time, Tuple},
    observation::{Counters, Observation},
    packet::{Kind, Point},
    report::{Outcome, Status, Transition},
    service::{Name, Service},
};

use crate::{
    builder::api,
    node::{BACKEND, Node, POD, VIP, tuple},
};

fn over_udp() -> Arc<Service> {
    let mut service = Service::clone(&api(&[]));
    (service.ports[0].proto, service.endpoints) = (Protocol::Udp, None);
    Arc::new(service)
}

impl Node {
    pub fn monitored() -> Self {
        let mut node = Self::monitor(60, Time(1 << 40));
        let services = Some(vec![api(&[BACKEND])]);
        node.observe(Observation::Cluster(Box::new(ClusterState {
            services,
            ..ClusterState::default()
        })));
        node
    }

    pub fn change(&mut self, service: Option<Arc<Service>>) {
        let services = [(Name::api_service(), service)].into();
        self.observe(Observation::ClusterChange(Box::new(ClusterChange {
            services,
            ..ClusterChange::default()
        })));
    }

    pub fn succeed(&mut self, port: u16) {
        self.request(Kind::Syn, port, Some(BACKEND));
        self.reply(Kind::SynAck, port);
    }

    pub fn fail(&mut self, ports: std::ops::Range<u16>) {
        ports.for_each(|port| self.request(Kind::Syn, port, Some(VIP)));
    }

    pub fn status(&self) -> Status {
        self.status.as_ref().unwrap().verdict.status
    }
}

#[test]
fn more_datagrams_than_can_be_followed_at_once_are_all_counted_if_each_is_soon_over() {
    const FLOWS: u32 = 270_000;
    let mut node = Node::monitor(60, Time(0));
    for number in 0..FLOWS {
        let (kind, [_, high, middle, low]) = (Kind::Datagram(None), number.to_be_bytes());
        let asked = Tuple {
            src: ([10, 244, high, middle], 1000 + u16::from(low)).into(),
            ..tuple(kind, 0, "10.96.0.1:99")
        };
        node.see(Point::TcIngress, POD, kind, number.into(), asked);
        node.see(Point::TcEgress, POD, kind, u64::from(number) << 32 | 1 << 31, asked.reversed());
        if number % 5000 == 0 {
            node.wait(50);
        }
    }
    let verdict = node.end();
    assert_eq!((verdict.flows, verdict.lost), (FLOWS.into(), 0));
}

#[test]
fn the_third_flow_raises_a_finding() {
    let mut node = Node::monitored();
    node.succeed(999);
    node.fail(1000..1002);
    node.wait(10_000);
    assert_eq!((node.status(), &node.transitions[..]), (Status::Healthy, &[][..]));
    node.fail(1002..1003);
    node.wait(4000);
    assert_eq!((node.status(), &node.transitions[..]), (Status::Broken, &[Transition::Raised][..]));
}

#[test]
fn one_flow_that_keeps_failing_for_five_seconds_raises_one() {
    let mut node = Node::monitored();
    for second in 0..8 {
        assert_eq!(node.transitions.len(), usize::from(second > 5), "after {second} s");
        node.fail(1000..1001);
        node.wait(1000);
    }
    assert_eq!(node.status(), Status::Degraded);
}

#[test]
fn a_finding_clears_a_window_after_its_last_failure_if_its_path_has_worked_since() {
    let mut node = Node::monitored();
    node.fail(1000..1003);
    node.wait(5000);
    for port in 2000..2011 {
        node.succeed(port);
        node.wait(5000);
        assert_eq!(node.status(), Status::Degraded);
    }
    node.wait(7000);
    assert_eq!(
        (node.status(), &node.transitions[..]),
        (Status::Healthy, &[Transition::Raised, Transition::Cleared][..])
    );
    node.wait(60_000);
    assert_eq!(node.status(), Status::Unknown);
}

#[test]
fn a_fault_that_only_went_silent_is_not_made_good_by_other_paths() {
    let mut node = Node::monitored();
    node.fail(1000..1003);
    let reach_the_backend = |node: &mut Node, port: u16| {
        let direct = tuple(Kind::Syn, port, BACKEND);
        node.see(Point::TcIngress, POD, Kind::Syn, port.into(), direct);
        node.see(Point::TcEgress, POD, Kind::SynAck, u64::from(port) << 20, direct.reversed());
        node.wait(35_000);
    };
    (2000..2002).for_each(|port| reach_the_backend(&mut node, port));
    assert_eq!(
        (node.status(), &node.transitions[..]),
        (Status::Unknown, &[Transition::Raised, Transition::Expired][..])
    );
    assert_eq!(node.status.as_ref().unwrap().retry, [VIP.parse().unwrap()]);
    node.change(None);
    reach_the_backend(&mut node, 2002);
    assert_eq!(node.status.unwrap().retry, [], "a deleted Service leaves no doubt");
}

#[test]
fn earlier_successes_do_not_hide_an_outage() {
    let mut node = Node::monitored();
    (2000..2100).for_each(|port| node.succeed(port));
    node.wait(3000);
    node.fail(1000..1003);
    node.wait(4000);
    assert_eq!(node.status(), Status::Degraded);
    node.wait(7000);
    assert_eq!(node.status(), Status::Broken);
}

#[test]
fn lost_events_count_for_one_window() {
    let mut node = Node::monitored();
    node.observe(Observation::Counters(Counters {
        time: node.now,
        lost: 5,
        ..Counters::default()
    }));
    node.wait(50_000);
    node.succeed(1000);
    node.wait(2000);
    assert_eq!(node.status(), Status::Unknown);
    node.wait(12_000);
    let status = node.status.unwrap();
    assert_eq!((status.verdict.status, status.verdict.lost, status.lost), (Status::Healthy, 0, 5));
}

#[test]
fn only_the_change_that_would_explain_a_failure_excuses_it() {
    const OTHER: &str = "10.244.2.4:53";
    for (change, leaves_as, broken) in [
        (None, VIP, 0),
        (Some(api(&[OTHER])), BACKEND, 0),
        (Some(api(&[OTHER])), VIP, 1),
        (Some(api(&[OTHER])), "10.244.2.5:53", 1),
    ] {
        let mut node = Node::monitored();
        (1000..1003).for_each(|port| node.request(Kind::Syn, port, Some(leaves_as)));
        node.wait(500);
        node.change(change.clone());
        node.wait(55_000);
        assert_eq!(usize::from(node.status() == Status::Broken), broken, "{change:?}, {leaves_as}");
    }
}

#[test]
fn a_failure_keeps_its_cause_when_its_service_is_mended_later() {
    let mut node = Node::monitored();
    node.change(Some(api(&[])));
    node.wait(10_000);
    node.fail(1000..1003);
    node.wait(20_000);
    node.change(Some(api(&[BACKEND])));
    node.wait(60_000);
    assert_eq!(node.outcomes(), [(Outcome::Unanswered, Some(Cause::NoEndpoints)); 3]);
}

#[test]
fn a_sender_that_outlives_its_service_is_no_fault_of_the_node() {
    let mut node = Node::monitored();

    let (services, service_cidrs) = (Some(vec![over_udp()]), vec!["10.96.0.0/12".parse().unwrap()]);
    node.observe(Observation::Cluster(Box::new(ClusterState {
        services,
        service_cidrs,
        ..ClusterState::default()
    })));
    for second in 0..40 {
        if second == 20 {
            node.change(None);
        }
        node.request(Kind::Datagram(None), 1000, Some(if second < 20 { BACKEND } else { VIP }));
        node.wait(1000);
    }
    assert_eq!((node.status(), node.outcomes()[0].1), (Status::Unknown, Some(Cause::NoSuchPort)));
}

#[test]
fn an_old_loss_does_not_hide_a_long_flows_failure() {
    let mut node = Node::monitored();
    node.change(Some(over_udp()));
    for second in 0..20 {
        node.request(Kind::Datagram(None), 1000, Some(VIP));
        if second == 0 {
            node.observe(Observation::Counters(Counters {
                time: node.now,
                lost: 1,
                ..Counters::default()
            }));
        }
        node.wait(1000);
    }
    assert_eq!(node.outcomes(), [(Outcome::Misrouted, Some(Cause::VipNotTranslated))]);
}
