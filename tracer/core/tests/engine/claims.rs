//! What "healthy", "certain" and "not this node's fault" may rest on, as properties of any run.

use std::sync::Arc;

use proptest::{prelude::*, test_runner::RngSeed};
use tracer_core::model::{
    cause::{Cause, Scope},
    host::{HostChange, HostItem, Role},
    net::{IfIndex, NetnsId, Tuple},
    observation::{Hook, Observation},
    packet::{Dns, Drop, Kind, Point, ResponseCode},
    query::{Answer, Query},
    report::{Finding, Outcome, Status, Transition},
};

use crate::{
    builder::api,
    node::{BACKEND, Node, POD, UPLINK, VIP, default_route, pod, tuple},
};

const OTHER_POD: IfIndex = IfIndex(3);
const OTHER_CLIENT: [u8; 4] = [10, 244, 1, 3];
const QUERY: Kind = Kind::Datagram(Some(Dns::Query { id: 1 }));

/// What becomes of one flow, or what happens between two.
#[derive(Clone, Copy, Debug)]
enum Step {
    Succeeds,
    Untranslated,
    Dropped,
    Unanswered,
    Refused,
    Vanishes,
    EndpointChanges,
    PodEnds,
    Waits(u64),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    use Step::*;
    let flows = vec![Succeeds, Untranslated, Dropped, Unanswered, Refused, Vanishes];
    let step = prop_oneof![
        6 => prop::sample::select(flows),
        1 => prop::sample::select(vec![EndpointChanges, PodEnds]),
        3 => (0..4000_u64).prop_map(Waits),
    ];
    prop::collection::vec(step, 0..12)
}

impl Node {
    fn drop_request(&mut self, kind: Kind, port: u16) {
        let (reason, function) = (Some("NETFILTER_DROP".into()), Some("nf_hook_slow".into()));
        let drop = Drop {
            netns: NetnsId(0),
            reason,
            function,
            stack: vec![],
            segment_size: None,
            notice: None,
        };
        self.request(kind, port, None);
        self.see(Point::Drop(Arc::new(drop)), POD, kind, port.into(), tuple(kind, port, BACKEND));
    }

    fn play(&mut self, steps: &[Step]) {
        for (step, port) in steps.iter().zip(1000..) {
            match step {
                Step::Succeeds => self.succeed(port),
                Step::Untranslated => self.request(Kind::Syn, port, Some(VIP)),
                Step::Dropped => self.drop_request(Kind::Syn, port),
                Step::Unanswered => self.request(Kind::Syn, port, Some(BACKEND)),
                Step::Refused => {
                    self.request(Kind::Syn, port, Some(BACKEND));
                    self.reply(Kind::Rst, port);
                }
                Step::Vanishes => self.request(Kind::Syn, port, None),
                Step::EndpointChanges => {
                    self.change(Some(api(&[&format!("10.244.2.{}:53", port % 5)])))
                }
                Step::PodEnds => {
                    let gone = || vec![pod(OTHER_POD, [10, 244, 2, 3])];
                    self.observe(Observation::Host(HostChange {
                        time: self.now,
                        added: gone(),
                        removed: vec![],
                    }));
                    self.observe(Observation::Host(HostChange {
                        time: self.now,
                        added: vec![],
                        removed: gone(),
                    }));
                }
                Step::Waits(millis) => self.wait(*millis),
            }
        }
        self.wait(5000);
    }

    fn with_other_pod(self) -> Self {
        let mut node = self.link(OTHER_POD.0, "veth1", |link| link.role = Role::Pod);
        let added: Vec<HostItem> = vec![pod(OTHER_POD, OTHER_CLIENT)];
        node.observe(Observation::Host(HostChange { added, ..HostChange::default() }));
        node
    }

    fn other_pod_succeeds(&mut self, port: u16) {
        let to = |dst| Tuple { src: (OTHER_CLIENT, port).into(), ..tuple(Kind::Syn, port, dst) };
        let (syn, answer) = (u64::from(port), u64::from(port) << 20);
        self.see(Point::TcIngress, OTHER_POD, Kind::Syn, syn, to(VIP));
        self.see(Point::TcEgress, UPLINK, Kind::Syn, syn, to(BACKEND));
        self.see(Point::TcIngress, UPLINK, Kind::SynAck, answer, to(BACKEND).reversed());
        self.see(Point::TcEgress, OTHER_POD, Kind::SynAck, answer, to(VIP).reversed());
    }
}

fn node(is_monitor: bool) -> Node {
    if is_monitor { Node::monitored() } else { Node::with_service() }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(200) })]

    #[test]
    fn no_failure_vanishes(steps in steps(), is_monitor: bool) {
        let mut node = node(is_monitor);
        node.play(&steps);
        node.observe(Observation::End(node.now));
        let failures = Vec::from_iter(node.outcomes().into_iter().filter(|(outcome, _)| outcome.is_failure()));
        let verdict = node.verdict.unwrap();
        let (split, findings) = (verdict.failed_split, &verdict.findings);
        prop_assert_eq!([split.total(), verdict.failed], [failures.len() as u64; 2]);
        prop_assert_eq!(findings.iter().map(|finding| finding.count).sum::<u64>(), split.in_finding);
        prop_assert_eq!(failures.iter().filter(|(_, cause)| cause.is_none()).count() as u64, split.pod_ended);
        prop_assert!(is_monitor || split.under_threshold == 0);
        let unexplained = findings.iter().find(|finding| finding.cause == Cause::Unexplained);
        if unexplained.is_some() && findings.iter().all(|finding| finding.scope != Scope::Node) {
            prop_assert_eq!((verdict.status, unexplained.unwrap().certain), (Status::Unknown, false));
        }
    }

    #[test]
    fn healthy_needs_a_success_and_no_blind_spot(steps in steps(), is_monitor: bool, blindness in 0..5) {
        let mut node = node(is_monitor);
        match blindness {
            1 => node.observe(Observation::Ready { time: node.now, hooks: vec![Hook::Tc] }),
            2 => node = node.link(9, "veth9", |link| link.role = Role::Pod),
            3 => node.observe(Observation::Impaired("descriptors".into())),
            4 => node.lose(1),
            _ => {}
        }
        node.wait(5000);
        node.play(&steps);
        let succeeded = node.outcomes().iter().any(|(outcome, _)| *outcome == Outcome::Delivered);
        let verdict = node.end();
        let is_clear = succeeded && blindness == 0;
        prop_assert!(is_clear || verdict.status != Status::Healthy, "{verdict:?}");
        prop_assert!(!is_clear || verdict.failed > 0 || verdict.status == Status::Healthy, "{verdict:?}");
    }

    #[test]
    fn a_node_that_serves_another_client_is_not_said_to_lack_the_service(
        order in prop::collection::vec((any::<bool>(), 0..1500_u64), 1..6),
        is_monitor: bool,
    ) {
        let mut node = node(is_monitor).with_other_pod();
        node.fail(900..903);
        for ((works, pause), port) in order.iter().zip(1000..) {
            node.wait(*pause);
            if *works { node.other_pod_succeeds(port) } else { node.fail(port..port + 1) }
        }
        let is_contradicted = order.iter().any(|(works, _)| *works);
        let finding = node.finds(Cause::VipNotTranslated, &[]);
        prop_assert_eq!(finding.certain, !is_contradicted);
        prop_assert_eq!(finding.summary.starts_with("nothing on n1"), !is_contradicted);
        prop_assert_eq!(finding.evidence.concat().contains("comes in by veth1"), is_contradicted);
    }

    #[test]
    fn a_packet_left_correctly_only_if_its_source_and_route_were_checked(route in 0..3, is_source_foreign: bool) {
        let answer = match route {
            0 => Answer::RouteTo(Ok(default_route(UPLINK))),
            1 => Answer::RouteTo(Ok(default_route(OTHER_POD))),
            _ => Answer::Unavailable("no answer in time".into()),
        };
        let mut node = Node::with_service().answer(|query| matches!(query, Query::RouteTo(_)), answer);
        let mut leaving = tuple(Kind::Syn, 1000, BACKEND);
        if is_source_foreign {
            leaving.src.set_ip([192, 0, 2, 1].into());
        }
        node.request(Kind::Syn, 1000, None);
        node.see(Point::TcEgress, UPLINK, Kind::Syn, 1000, leaving);
        let finding = node.finds(Cause::NoReply, &[]);
        let is_checked = route == 0 && !is_source_foreign;
        prop_assert_eq!([finding.certain, finding.summary.contains("correctly")], [is_checked; 2]);
    }

    /// Each second the flows send again, and of each packet nothing, its first hop or all is seen.
    #[test]
    fn lost_events_never_undo_a_proof(
        fault in 0..3,
        is_dns: bool,
        is_monitor: bool,
        seconds in prop::collection::vec(0..3, 1..150),
    ) {
        let (mut node, kind) = (node(is_monitor), if is_dns { QUERY } else { Kind::Syn });
        if is_dns {
            let mut service = (*api(&[BACKEND])).clone();
            service.ports[0].proto = tuple(kind, 0, VIP).proto;
            service.endpoints.iter_mut().flatten().for_each(|endpoint| endpoint.proto = tuple(kind, 0, VIP).proto);
            node.change(Some(Arc::new(service)));
            node.wait(6000);
        }
        let send = |node: &mut Node, port| match fault {
            0 => node.request(kind, port, Some(VIP)),
            1 => node.drop_request(kind, port),
            _ => node.request(kind, port, Some(BACKEND)),
        };
        (1000..1003).for_each(|port| send(&mut node, port));
        node.wait(4000);
        let now = |node: &Node| node.status.as_ref().map_or_else(|| node.engine.verdict(), |s| s.verdict.clone());
        let essence = |finding: &Finding| (finding.cause, finding.scope, finding.certain);
        let proven = now(&node);
        prop_assert_eq!(proven.findings.len(), 1);
        for (seen, lost) in seconds.into_iter().zip(1..) {
            for port in 1000..1003 {
                match seen {
                    0 => {}
                    1 => node.request(kind, port, None),
                    _ => send(&mut node, port),
                }
            }
            node.lose(lost);
            node.wait(1000);
            let verdict = now(&node);
            prop_assert_eq!(Vec::from_iter(verdict.findings.iter().map(essence)), [essence(&proven.findings[0])]);
            prop_assert_eq!(verdict.status, proven.status);
        }
        prop_assert!(node.transitions.iter().all(|change| *change == Transition::Raised));
    }
}

#[test]
fn an_answer_that_is_seen_ends_a_failure_although_events_are_lost() {
    let mut node = Node::new();
    node.request(QUERY, 1000, Some(BACKEND));
    node.wait(3000);
    node.lose(1);
    node.reply(Kind::Datagram(Some(Dns::Response { id: 1, code: ResponseCode::NO_ERROR })), 1000);
    assert_eq!(node.end().failed, 0);
}
