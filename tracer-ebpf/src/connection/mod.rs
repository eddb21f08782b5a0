//! The measurement of one TCP connection from its headers: response times, loss and resets.
//!
//! It runs in the kernel and, for tests, on the host. A segment passes several hooks on the node. Each
//! direction is measured at its *origin*, the hook that is first to see something new in it.

mod exchange;
mod report;
mod stream;
mod turn;

pub use report::{Counts, Ends, Report, event, sender};
pub use turn::{PACKETS_EACH_TURN, TURN};
use zerocopy::FromBytes;

use self::{exchange::Exchange, stream::Stream, turn::Turn};
use crate::{
    held::HeldFlow,
    packet::Tuple,
    segment::{Options, Segment, flag, is_after},
};

/// A coarse time in microseconds, from the kernel's ticks. It wraps around.
pub type Micros = u32;

/// The longest time for which a busy connection's counts are kept back.
const REPORT_EVERY: Micros = 250_000;
/// The number of segments after which a connection's answers are no longer reported one by one.
const YOUNG_SEGMENTS: u32 = 32;

/// Where and when a segment is seen.
#[derive(Clone, Copy)]
pub struct Arrival {
    /// A number for the hook, the interfaces and the TTL. It is never zero.
    pub point: u32,
    pub time: Micros,
    pub is_to_server: bool,
    /// Whether the node itself made the packet.
    pub is_from_node: bool,
}

/// What is read only when it is needed, because that costs more than all the rest.
pub trait Surroundings {
    fn nanoseconds(&self) -> u64;
    fn options(&self, segment: &Segment) -> Options;
    /// The payload size of each segment of a GSO packet, or zero.
    fn gso_size(&self) -> u32;
    /// Whether a busy connection is only sampled.
    fn samples(&self) -> bool;
}

/// What [`Connection::see`] asks of its caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// An earlier hook has seen the segment, or the connection rests.
    Passed,
    Taken,
    /// Send [`Connection::report`], and then call [`Connection::reported`].
    Report,
}

/// The state of one connection. All zeros is one of which nothing has been seen.
#[repr(C)]
#[derive(Clone, Copy, FromBytes)]
pub struct Connection {
    pub seen_at: Micros,
    /// The sequence number of its SYN.
    pub first_seq: u32,
    /// The number of segments that have been taken, up to 255.
    pub taken: u8,
    /// One once it has been reset, or both ends have closed.
    pub is_closed: u8,
    /// One once it has carried data.
    pub has_data: u8,
    /// This kernel's `sk_rst_reason` plus one, once a socket on this node has reset it.
    reset_reason: u8,
    reported_at: Micros,
    turn: Turn,
    to_server: Stream,
    to_client: Stream,
    exchange: Exchange,
    pub report: Report,
    /// When its SYN passed. It is zero once that is answered, or has been sent again.
    syn_at: u64,
    /// The number of segments in all earlier reports.
    reported_segments: u32,
    /// One of [`sender`] once a request has been reset for no known reason.
    unexplained_reset_by: u8,
    padding: [u8; 3],
    pub ends: Ends,
}

impl Connection {
    /// Begins with the first segment that is seen, on a value that is all zeros.
    #[inline(always)]
    pub fn begin(&mut self, segment: &Segment, at: &Arrival, tag: u32) {
        (self.seen_at, self.reported_at) = (at.time, at.time);
        (self.report.tag, self.report.is_first, self.first_seq) = (tag, 1, segment.seq);
        self.exchange.was_used = (!segment.has(flag::SYN)).into();
        self.set_client_side(&segment.tuple, at.is_to_server);
        self.set_server_side(&segment.tuple, at.is_to_server);
    }

    /// Begins where a held handshake has got to, on a value that is all zeros.
    #[inline(always)]
    pub fn take_over(&mut self, flow: &HeldFlow, time: Micros, tag: u32) {
        let (trail, [client, server]) = (&flow.trails[0], flow.numbers);
        (self.seen_at, self.reported_at, self.taken) = (time, time, 2);
        (self.report.tag, self.report.is_first, self.first_seq) = (tag, 1, client);
        self.set_client_side(&flow.tuples[0], true);
        self.set_server_side(&flow.tuples[1], true);
        self.to_server.take_over(client, trail.points[0], flow.has_ended[0]);
        if trail.is_answered() {
            self.to_client.take_over(server, trail.points[1], flow.has_ended[1]);
            self.report.handshake_ns = trail.times[1].wrapping_sub(trail.times[0]);
        } else {
            self.syn_at = trail.times[0];
        }
    }

    /// Takes a tuple that NAT has made of one that was seen at an earlier hook.
    #[inline(always)]
    pub fn translate(&mut self, tuple: &Tuple, is_to_server: bool) {
        match is_to_server {
            true => self.set_server_side(tuple, true),
            false => self.set_client_side(tuple, false),
        }
    }

    #[inline(always)]
    fn set_client_side(&mut self, tuple: &Tuple, is_to_server: bool) {
        let Ends { client, client_port, frontend, frontend_port, .. } = &mut self.ends;
        let (src, dst) = ((&tuple.src, tuple.src_port), (&tuple.dst, tuple.dst_port));
        let (from, to) = if is_to_server { (src, dst) } else { (dst, src) };
        (*client, *client_port, *frontend, *frontend_port) = (*from.0, from.1, *to.0, to.1);
    }

    #[inline(always)]
    fn set_server_side(&mut self, tuple: &Tuple, is_to_server: bool) {
        let (src, dst) = ((&tuple.src, tuple.src_port), (&tuple.dst, tuple.dst_port));
        let server = if is_to_server { dst } else { src };
        (self.ends.backend, self.ends.backend_port) = (*server.0, server.1);
    }

    /// Notes that a segment was dropped on this node, or that an ICMP error has come for one.
    #[inline(always)]
    pub fn note_drop(&mut self, is_to_server: bool) {
        if is_to_server { &mut self.to_server } else { &mut self.to_client }.excuse();
        self.exchange.disturb();
    }

    /// Takes a segment at any hook.
    #[inline(always)]
    pub fn see(&mut self, segment: &Segment, at: &Arrival, around: &impl Surroundings) -> Step {
        if self.is_closed != 0 {
            return Step::Passed;
        } else if segment.has(flag::RST) {
            self.reset(segment, at, around);
            return if self.has_data != 0 { Step::Report } else { Step::Taken };
        }
        if around.samples() && self.rests(segment, at) {
            return Step::Passed;
        }
        let origin = if at.is_to_server { self.to_server.origin } else { self.to_client.origin };
        if origin != at.point && !self.move_origin(segment, at) {
            return Step::Passed;
        }
        (self.seen_at, self.taken) = (at.time, self.taken.saturating_add(1));
        let requests = self.report.requests;
        self.take(segment, at, around);
        if around.samples() {
            let is_resending = self.to_server.is_resending() || self.to_client.is_resending();
            self.turn.count(at.is_to_server, is_resending);
        }
        if self.resting().is_some() {
            self.exchange.look_away(at.time);
            Step::Report
        } else if self.is_report_due(at.time, self.report.requests != requests) {
            Step::Report
        } else {
            Step::Taken
        }
    }

    /// Returns when the current turn began, if the connection is open and rests until that is over.
    #[inline(always)]
    pub fn resting(&self) -> Option<Micros> {
        self.turn.resting().filter(|_| self.is_closed == 0)
    }

    /// Returns whether the segment comes during a rest. After one, the connection is met as if it had
    /// been open before the run.
    #[inline(always)]
    fn rests(&mut self, segment: &Segment, at: &Arrival) -> bool {
        if self.turn.advance(at.time) {
            self.to_server.forget_position();
            self.to_client.forget_position();
            self.exchange.look_away(at.time);
        }
        if self.turn.resting().is_none() {
            return false;
        }
        let (own, other) = self.streams(at.is_to_server);
        own.has_ended |= segment.flags & flag::FIN;
        self.is_closed = own.has_ended & other.has_ended;
        true
    }

    /// Returns the direction of a segment, and the other.
    #[inline(always)]
    fn streams(&mut self, is_to_server: bool) -> (&mut Stream, &mut Stream) {
        match is_to_server {
            true => (&mut self.to_server, &mut self.to_client),
            false => (&mut self.to_client, &mut self.to_server),
        }
    }

    /// Makes this hook the origin of the segment's direction if it shows something new, and returns
    /// whether it did.
    #[inline(always)]
    fn move_origin(&mut self, segment: &Segment, at: &Arrival) -> bool {
        if self.turn.awaits(at.is_to_server) {
            return false;
        }
        let (own, other) = self.streams(at.is_to_server);
        let acks_more =
            segment.has(flag::ACK) && other.is_known != 0 && is_after(segment.ack, other.acked);
        if own.origin != 0 && !acks_more && !is_after(segment.end(), own.next) {
            return false;
        }
        // Segments that the old origin has counted may yet pass the new one.
        own.excuse();
        own.origin = at.point;
        match at.is_to_server {
            true => self.set_client_side(&segment.tuple, true),
            false => self.set_server_side(&segment.tuple, false),
        }
        true
    }

    #[inline(always)]
    fn take(&mut self, segment: &Segment, at: &Arrival, around: &impl Surroundings) {
        let Self { to_server, to_client, report, exchange, .. } = self;
        let (own, other, own_counts, other_counts) = match at.is_to_server {
            true => (to_server, to_client, &mut report.to_server, &mut report.to_client),
            false => (to_client, to_server, &mut report.to_client, &mut report.to_server),
        };
        if own.is_known == 0 {
            own.begin_at(segment.seq);
        }
        let is_new = is_after(segment.end(), own.next);
        let is_disturbed = own.send(segment, at, around, own_counts);
        if segment.has(flag::ACK) {
            if other.is_known == 0 {
                other.begin_at(segment.ack);
            }
            // The answer took another way, as with direct server return.
            if at.is_to_server && is_after(segment.ack, other.next) {
                exchange.forget();
            }
            other.acknowledge(segment, around, other_counts);
        }
        own.has_ended |= segment.flags & flag::FIN;
        self.is_closed = own.has_ended & other.has_ended;
        self.has_data |= u8::from(segment.len != 0);
        if at.is_to_server && is_new && segment.len != 0 {
            exchange.ask((segment.seq, segment.seq.wrapping_add(segment.len)), at.time, around);
        }
        if is_disturbed {
            exchange.disturb();
        }
        if segment.has(flag::SYN) {
            self.handshake(at.is_to_server, is_new, around);
        } else if !at.is_to_server {
            let covers_request = segment.ack == other.next;
            if is_new && segment.len != 0 {
                exchange.answer(covers_request, at.time, report, around);
            } else if covers_request {
                exchange.acknowledge(report, around);
            }
        } else if is_new && segment.has(flag::FIN) && other.has_ended == 0 {
            exchange.give_up(false, report, around);
        }
    }

    #[inline(always)]
    fn handshake(&mut self, is_to_server: bool, is_new: bool, around: &impl Surroundings) {
        let syn_at = core::mem::take(&mut self.syn_at);
        if !is_new {
            // A server whose accept queue is full drops the first request, and sends its SYN-ACK again.
            self.note_drop(true);
        } else if is_to_server {
            self.syn_at = around.nanoseconds();
        } else if syn_at != 0 {
            self.report.handshake_ns = around.nanoseconds().wrapping_sub(syn_at);
        }
    }

    #[inline(always)]
    fn reset(&mut self, segment: &Segment, at: &Arrival, around: &impl Surroundings) {
        let origin = if at.is_to_server { self.to_server.origin } else { self.to_client.origin };
        // The point includes the TTL, which is another if a hop on the way made the packet.
        let by = match (origin == at.point, at.is_to_server) {
            (false, _) if at.is_from_node => sender::NODE,
            (false, _) if origin != 0 => sender::PATH,
            (_, true) => sender::CLIENT,
            (true, false) if segment.has(flag::ACK) => sender::SERVER,
            (_, false) => sender::SERVERS_HOST,
        };
        let acked = segment.has(flag::ACK).then_some(segment.ack);
        let report = &mut self.report;
        (report.event, report.reset_by) = (event::RESET, by);
        (report.reset_reason, self.is_closed) = (self.reset_reason, 1);
        if self.to_client.has_ended != 0 {
            return;
        }
        let client_has_closed = self.to_server.has_ended != 0;
        if at.is_to_server {
            self.exchange.give_up(true, report, around);
        } else if self.exchange.is_cut_off(report, acked, client_has_closed, around) {
            report.event = event::REQUEST_RESET;
            report.requests += 1;
            self.unexplained_reset_by = if self.reset_reason == 0 { by } else { 0 };
        }
    }

    /// Takes the reason why a socket on this node resets it. A socket that aborts gives that only
    /// once its reset has passed, and then the reason needs a report of its own.
    #[inline(always)]
    pub fn explain_reset(&mut self, reason: u8) -> Step {
        self.reset_reason = reason.wrapping_add(1);
        match core::mem::take(&mut self.unexplained_reset_by) {
            by @ (sender::SERVER | sender::SERVERS_HOST) => {
                let report = &mut self.report;
                (report.event, report.reset_by, report.reset_reason) =
                    (event::RESET_REASON, by, self.reset_reason);
                Step::Report
            }
            _ => Step::Taken,
        }
    }

    /// Counts are reported each time that they have grown by half, so that few are left when a
    /// connection falls idle, and then at a steady rate.
    #[inline(always)]
    fn is_report_due(&self, time: Micros, was_answered: bool) -> bool {
        let Report { to_server, to_client, event, .. } = &self.report;
        let segments = to_server.segments + to_client.segments;
        if u32::from(*event) | to_server.lost | to_client.lost != 0 {
            return true;
        }
        let is_young = self.reported_segments < YOUNG_SEGMENTS;
        segments != 0
            && (self.is_closed != 0
                || (is_young && was_answered)
                || segments >= YOUNG_SEGMENTS.max(self.reported_segments / 2)
                || time.wrapping_sub(self.reported_at) >= REPORT_EVERY)
    }

    /// Begins the next report.
    #[inline(always)]
    pub fn reported(&mut self, time: Micros) {
        let Report { to_server, to_client, handshake_ns, tag, .. } = self.report;
        self.reported_segments =
            self.reported_segments.saturating_add(to_server.segments + to_client.segments);
        self.report = Report { handshake_ns, tag, ..Report::default() };
        self.reported_at = time;
    }
}
