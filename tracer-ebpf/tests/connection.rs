//! The measurement of a connection, on made-up segments in virtual time.

use tracer_ebpf::{
    connection::{
        Arrival, Connection, PACKETS_EACH_TURN, Report, Step, Surroundings, event, sender,
    },
    segment::{
        Options, Segment,
        flag::{ACK, FIN, RST, SYN},
    },
};
use zerocopy::FromZeros;

const CLIENT: bool = true;
const SERVER: bool = false;
const MILLISECOND_NS: u64 = 1_000_000;

struct Moment {
    millis: u32,
    options: Options,
    samples: bool,
}

impl Surroundings for Moment {
    fn nanoseconds(&self) -> u64 {
        u64::from(self.millis) * MILLISECOND_NS
    }

    fn options(&self, _: &Segment) -> Options {
        self.options
    }

    fn gso_size(&self) -> u32 {
        0
    }

    fn samples(&self) -> bool {
        self.samples
    }
}

/// A connection whose segments each pass two hooks.
struct Wire {
    connection: Connection,
    now: Moment,
    /// The next sequence number of the server and of the client. Both soon wrap around.
    next: [u32; 2],
    /// Added to the number of each hook, as another TTL would.
    detour: u32,
    reports: Vec<Report>,
}

impl Wire {
    /// After a handshake of 2 ms.
    fn open() -> Self {
        let now = Moment { millis: 1000, options: Options::default(), samples: true };
        let mut wire = Self {
            connection: Connection::new_zeroed(),
            now,
            next: [u32::MAX - 150; 2],
            detour: 0,
            reports: Vec::new(),
        };
        let syn = Segment { seq: wire.next[1], flags: SYN, ..Segment::new_zeroed() };
        wire.connection.begin(&syn, &wire.arrival(CLIENT, 0), 1);
        wire.send(0, CLIENT, SYN, 0).send(2, SERVER, SYN | ACK, 0).send(0, CLIENT, ACK, 0);
        wire
    }

    fn arrival(&self, is_to_server: bool, hook: u32) -> Arrival {
        Arrival {
            point: 1 + hook + self.detour,
            time: self.now.millis * 1000,
            is_to_server,
            is_from_node: false,
        }
    }

    fn send(&mut self, after_millis: u32, by: bool, flags: u8, len: u32) -> &mut Self {
        self.now.millis += after_millis;
        let (seq, ack) = (self.next[usize::from(by)], self.next[usize::from(!by)]);
        let segment = Segment { seq, ack, len, flags, window: 100, ..Segment::new_zeroed() };
        self.next[usize::from(by)] = segment.end();
        for hook in 0..2 {
            let arrival = self.arrival(by, hook);
            if self.connection.see(&segment, &arrival, &self.now) == Step::Report {
                self.reports.push(self.connection.report);
                self.connection.reported(arrival.time);
            }
        }
        self
    }

    /// The client sends its last 100 bytes again, with a later timestamp than the first copy's 1.
    fn resend(&mut self) -> &mut Self {
        (self.next[1], self.now.options.timestamp) = (self.next[1].wrapping_sub(100), 2);
        self.send(200, CLIENT, ACK, 100)
    }

    /// Makes quick exchanges within one millisecond.
    fn exchange(&mut self, times: u32) -> &mut Self {
        for _ in 0..times {
            self.send(0, CLIENT, ACK, 100).send(0, SERVER, ACK, 100);
        }
        self
    }

    fn events(&self) -> Vec<u8> {
        self.reports.iter().map(|report| report.event).filter(|event| *event != 0).collect()
    }

    fn sum(&self, of: fn(&Report) -> u32) -> u32 {
        self.reports.iter().map(of).sum()
    }
}

#[test]
fn an_answer_is_timed_once_from_the_requests_last_byte() {
    let mut wire = Wire::open();
    wire.send(0, CLIENT, ACK, 100)
        .send(300, CLIENT, ACK, 100)
        .send(2, SERVER, ACK, 0)
        .send(698, SERVER, ACK, 100);
    let last = wire.reports.last().unwrap();
    assert_eq!(
        (wire.events(), wire.sum(|it| it.to_server.segments)),
        (vec![event::LATE_ANSWER], 2)
    );
    assert_eq!((last.waited_ns, last.network_ns), (700 * MILLISECOND_NS, 2 * MILLISECOND_NS));
}

#[test]
fn the_wait_for_a_late_acknowledgement_is_the_networks() {
    let mut wire = Wire::open();
    wire.send(0, CLIENT, ACK, 100).send(700, SERVER, ACK, 100);
    assert_eq!(wire.reports[0].network_ns, wire.reports[0].waited_ns);
}

#[test]
fn a_retransmission_is_a_loss_only_if_the_first_copy_never_came() {
    for (echo, reports_duplicate, lost) in [(2, false, 1), (1, false, 0), (2, true, 0)] {
        let mut wire = Wire::open();
        wire.send(0, CLIENT, ACK, 100).resend().now.options =
            Options { timestamp: 9, echo, reports_duplicate };
        wire.send(2, SERVER, ACK, 100);
        assert_eq!(
            (wire.sum(|it| it.to_server.retransmissions), wire.sum(|it| it.to_server.lost)),
            (1, lost)
        );
        assert!(!wire.events().contains(&event::LATE_ANSWER));
    }
}

#[test]
fn a_drop_on_this_node_is_no_loss() {
    let mut wire = Wire::open();
    wire.send(0, CLIENT, ACK, 100).connection.note_drop(true);
    wire.resend().now.options.echo = 2;
    wire.send(2, SERVER, ACK, 100);
    assert_eq!(
        (wire.sum(|it| it.to_server.retransmissions), wire.sum(|it| it.to_server.lost)),
        (1, 0)
    );
}

#[test]
fn a_client_has_given_up_only_on_a_request_that_was_acknowledged() {
    for (is_acked, events) in [(true, vec![event::GAVE_UP]), (false, vec![])] {
        let mut wire = Wire::open();
        wire.send(0, CLIENT, ACK, 100);
        if is_acked {
            wire.send(2, SERVER, ACK, 0);
        }
        wire.send(1500, CLIENT, FIN | ACK, 0).send(2, SERVER, ACK, 0);
        assert_eq!(wire.events(), events);
    }
}

#[test]
fn a_resets_sender_is_told_by_the_way_that_it_came() {
    for (flags, detour, by) in [
        (RST | ACK, 0, sender::SERVER),
        (RST, 0, sender::SERVERS_HOST),
        (RST | ACK, 8, sender::PATH),
    ] {
        let mut wire = Wire::open();
        wire.send(0, CLIENT, ACK, 100).detour = detour;
        wire.send(2, SERVER, flags, 0);
        assert_eq!((wire.events(), wire.reports[0].reset_by), (vec![event::REQUEST_RESET], by));
    }
}

#[test]
fn a_tls_alert_at_the_end_is_no_request() {
    let mut wire = Wire::open();
    wire.send(0, CLIENT, ACK, 100).send(2, SERVER, ACK, 100).send(0, CLIENT, ACK, 24).send(
        2,
        SERVER,
        RST | ACK,
        0,
    );
    assert_eq!(wire.events(), [event::RESET]);
}

#[test]
fn a_busy_connection_is_sampled_only_where_that_is_asked_for() {
    for (samples, requests) in [(true, 3 * PACKETS_EACH_TURN / 2), (false, 3000)] {
        let mut wire = Wire::open();
        wire.now.samples = samples;
        for _ in 0..3 {
            wire.now.millis += 250;
            wire.exchange(1000);
        }
        wire.send(0, CLIENT, FIN | ACK, 0).send(0, SERVER, FIN | ACK, 0);
        assert_eq!((wire.sum(|it| it.requests), wire.events()), (requests, vec![]));
        assert_eq!(wire.sum(|it| it.to_server.retransmissions + it.to_client.retransmissions), 0);
        assert_eq!(wire.connection.is_closed, 1);
    }
}

#[test]
fn a_request_whose_answer_passed_during_a_rest_is_not_left_waiting() {
    // Between them, the two make the rest begin at a request and at an answer.
    for acks in 0..2 {
        for (by, flags, len) in [(SERVER, ACK, 100), (CLIENT, RST, 0), (SERVER, RST | ACK, 0)] {
            let mut wire = Wire::open();
            (0..acks).for_each(|_| _ = wire.send(0, CLIENT, ACK, 0));
            wire.exchange(1000).send(2000, by, flags, len);
            assert!(wire.events().iter().all(|it| *it == event::RESET), "{:?}", wire.events());
        }
    }
}

#[test]
fn a_slow_answer_after_a_rest_is_timed() {
    let mut wire = Wire::open();
    wire.exchange(1000).send(250, CLIENT, ACK, 100).send(2, SERVER, ACK, 0);
    wire.send(698, SERVER, ACK, 100);
    assert_eq!(wire.events(), [event::LATE_ANSWER]);
    assert_eq!(wire.reports.last().unwrap().waited_ns, 700 * MILLISECOND_NS);
}

#[test]
fn a_packet_that_passed_its_first_hook_during_a_rest_is_not_taken_at_a_later_one() {
    let mut wire = Wire::open();
    wire.exchange(1000).now.millis += 250;
    let [ack, seq] = wire.next;
    let segment = Segment { seq, ack, len: 100, flags: ACK, ..Segment::new_zeroed() };
    assert_eq!(wire.connection.see(&segment, &wire.arrival(CLIENT, 1), &wire.now), Step::Passed);
}

#[test]
fn a_connection_that_loses_many_segments_does_not_rest() {
    let mut wire = Wire::open();
    for _ in 0..20 {
        wire.exchange(50).send(0, CLIENT, ACK, 100).next[1] -= 100;
        wire.send(0, CLIENT, ACK, 100).send(0, SERVER, ACK, 100);
    }
    wire.exchange(1);
    assert_eq!(wire.sum(|it| it.to_server.lost), 20);
}
