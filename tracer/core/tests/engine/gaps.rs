//! Events that were lost or not recorded, and the rounds of `check --wait`.

use std::time::Duration;

use tracer_core::model::{
    cause::Cause,
    observation::{Counters, Observation},
    packet::Kind,
    report::Status,
};

use crate::node::{BACKEND, Node, VIP};

impl Node {
    /// `total` counts from the start of the run.
    pub fn lose(&mut self, total: u64) {
        let counters = Counters { time: self.now, lost: total, ..Counters::default() };
        self.observe(Observation::Counters(counters));
    }

    /// Skips a second, of which the recording has nothing.
    fn skip(&mut self) {
        self.now = self.now + Duration::from_secs(1);
        self.observe(Observation::Gap(self.now));
    }

    fn go_unanswered(&mut self, port: u16, millis: u64) {
        self.request(Kind::Syn, port, Some(BACKEND));
        self.wait(millis);
    }
}

#[test]
fn a_round_is_not_held_back_by_an_earlier_rounds_loss() {
    let mut node = Node::with_service();
    for (round, lost, status) in
        [(0, 1, Status::Unknown), (1, 0, Status::Healthy), (2, 2, Status::Unknown)]
    {
        node.succeed(1000 + round);
        node.lose([1, 1, 3][usize::from(round)]);
        node.wait(100);
        let verdict = node.engine.verdict();
        assert_eq!((verdict.lost, verdict.status), (lost, status));
        node.observe(Observation::Round);
    }
}

#[test]
fn a_gap_casts_doubt_only_on_the_silence_that_it_breaks() {
    let mut node = Node::with_service();
    node.go_unanswered(1000, 3000);
    node.go_unanswered(1001, 500);
    node.skip();
    node.wait(500);
    node.go_unanswered(1002, 3000);
    let verdict = node.end();
    let finding = &verdict.findings[0];
    assert_eq!((finding.cause, finding.count, finding.certain), (Cause::NoReply, 2, true));
    assert_eq!((verdict.flows, verdict.failed), (3, 2));
}

#[test]
fn a_syn_that_is_sent_again_after_a_gap_proves_the_silence() {
    let mut node = Node::with_service();
    node.go_unanswered(1000, 0);
    node.skip();
    node.wait(200);
    node.go_unanswered(1000, 0);
    assert!(node.finds(Cause::NoReply, &[]).certain);
}

#[test]
fn a_vip_that_was_seen_to_leave_needs_no_silence() {
    let mut node = Node::with_service().sent(VIP);
    node.skip();
    assert!(node.finds(Cause::VipNotTranslated, &[]).certain);
}

#[test]
fn unreadable_records_make_the_silence_around_them_uncertain() {
    for (after, certain) in [(100, false), (3000, true)] {
        let mut node = Node::with_service();
        node.go_unanswered(1000, after);
        node.observe(Observation::Unreadable(node.now));
        assert_eq!(node.finds(Cause::NoReply, &[]).certain, certain);
    }
}

#[test]
fn a_run_with_a_gap_is_not_called_healthy() {
    let mut node = Node::with_service();
    node.succeed(1000);
    node.wait(1000);
    assert_eq!(node.engine.verdict().status, Status::Healthy);
    node.skip();
    assert_eq!(node.end().status, Status::Unknown);
}
