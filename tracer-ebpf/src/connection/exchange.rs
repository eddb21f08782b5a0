//! A connection's requests and answers. A request is any data from the client, and its answer is the
//! server's next data. No payload is read.

use zerocopy::FromBytes;

use super::{Micros, Report, Surroundings, event, sender};

const MILLISECOND_NS: u64 = 1_000_000;
/// Answers that come sooner are reported only as a count and a sum.
const QUICK_NS: u64 = 50 * MILLISECOND_NS;
/// A little over the longest time for which a receiver delays an ACK. A later one is the network's.
const DELAYED_ACK_NS: u64 = 250 * MILLISECOND_NS;
/// The pause after which more data from the server is no longer part of its last answer.
const STREAM_PAUSE: Micros = 400_000;
/// The pause after which a server may be closing a kept connection as idle.
const IDLE: Micros = 100_000;
/// The time that such a server may take to close. A CPU quota can hold it up for two periods of 100 ms.
const CLOSING_NS: u64 = 250 * MILLISECOND_NS;

#[repr(C)]
#[derive(Clone, Copy, FromBytes)]
pub struct Exchange {
    /// When the last byte of the waiting request passed, or zero if none waits.
    asked_at: u64,
    /// The time in which the server acknowledged that byte, or zero if it has not.
    ack_ns: u64,
    /// The time for which a client that has closed had waited. It is reported once the server's ACK
    /// shows that no answer was lost on the way.
    gave_up_ns: u64,
    /// When the server last sent data, or zero.
    server_spoke_at: Micros,
    /// The sequence number at which the waiting request begins.
    request_seq: u32,
    /// The size of the last request, or of the waiting one.
    request_size: u32,
    previous_size: u32,
    /// One if a segment has gone missing since the request began.
    is_disturbed: u8,
    /// One if a request has been answered, or may have been before the connection was first seen.
    pub was_used: u8,
    /// One if the waiting request came after a pause.
    follows_pause: u8,
    /// One if requests have differed in size.
    sizes_vary: u8,
    /// The number of coming exchanges that are not timed, because the server has sent data unasked.
    untimed: u8,
    /// One if the last thing that the server did was a late answer that counts against it.
    was_late: u8,
    padding: u16,
}

impl Exchange {
    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.asked_at != 0
    }

    #[inline(always)]
    pub fn disturb(&mut self) {
        self.is_disturbed = 1;
    }

    /// Forgets the waiting request, whose fate cannot be seen.
    #[inline(always)]
    pub fn forget(&mut self) {
        self.asked_at = 0;
    }

    /// Notes that requests and answers may pass unseen at this time.
    #[inline(always)]
    pub fn look_away(&mut self, time: Micros) {
        (self.asked_at, self.gave_up_ns, self.server_spoke_at) = (0, 0, time.max(1));
        (self.was_used, self.was_late) = (1, 0);
    }

    /// Takes new data from the client, from sequence number `seq` to before `end`.
    #[inline(always)]
    pub fn ask(&mut self, (seq, end): (u32, u32), time: Micros, around: &impl Surroundings) {
        if !self.is_waiting() {
            self.sizes_vary |=
                u8::from(self.previous_size != 0 && self.previous_size != self.request_size);
            self.follows_pause = (self.server_spoke_at == 0
                || time.wrapping_sub(self.server_spoke_at) >= IDLE)
                .into();
            (self.request_seq, self.previous_size, self.is_disturbed) = (seq, self.request_size, 0);
        }
        self.request_size = end.wrapping_sub(self.request_seq);
        (self.asked_at, self.ack_ns) = (around.nanoseconds(), 0);
    }

    /// Takes a segment without data in which the server acknowledges all that the client has sent.
    #[inline(always)]
    pub fn acknowledge(&mut self, report: &mut Report, around: &impl Surroundings) {
        if self.gave_up_ns != 0 {
            if self.is_disturbed == 0 {
                (report.event, report.waited_ns) = (event::GAVE_UP, self.gave_up_ns);
                report.requests += 1;
            }
            self.gave_up_ns = 0;
        } else if self.is_waiting() && self.ack_ns == 0 {
            self.note_ack(around.nanoseconds().wrapping_sub(self.asked_at), report);
        }
    }

    #[inline(always)]
    fn note_ack(&mut self, delay: u64, report: &mut Report) {
        self.ack_ns = delay;
        if self.is_disturbed == 0 && (report.least_ack_ns == 0 || delay < report.least_ack_ns) {
            report.least_ack_ns = delay;
        }
    }

    /// Takes new data from the server. `covers_request` says whether it acknowledges all of the client's.
    #[inline(always)]
    pub fn answer(
        &mut self,
        covers_request: bool,
        time: Micros,
        report: &mut Report,
        around: &impl Surroundings,
    ) {
        const MOST_UNTIMED: u8 = 15;
        let pause = time.wrapping_sub(self.server_spoke_at);
        let is_unasked = !self.is_waiting() || self.is_only_control();
        if is_unasked && self.server_spoke_at != 0 && pause >= STREAM_PAUSE {
            self.untimed = (self.untimed << 1 | 1) & MOST_UNTIMED;
            report.event = if self.was_late != 0 { event::STREAM } else { 0 };
            self.was_late = 0;
        } else if !is_unasked {
            (self.was_used, self.was_late) = (1, 0);
            report.requests += 1;
            if self.untimed != 0 {
                self.untimed -= 1;
            } else if covers_request {
                self.time_answer(around.nanoseconds().wrapping_sub(self.asked_at), report);
            }
        }
        (self.asked_at, self.gave_up_ns, self.server_spoke_at) = (0, 0, time.max(1));
    }

    #[inline(always)]
    fn time_answer(&mut self, waited: u64, report: &mut Report) {
        if self.ack_ns == 0 {
            self.note_ack(waited, report);
        }
        if waited < QUICK_NS {
            report.quick_answers += 1;
            report.quick_ns += waited;
            return;
        }
        self.was_late = (self.is_disturbed == 0).into();
        report.event =
            if self.was_late != 0 { event::LATE_ANSWER } else { event::DISTURBED_ANSWER };
        report.waited_ns = waited;
        report.network_ns = match self.was_acked_at_once(report) {
            true => report.handshake_ns,
            false => self.ack_ns,
        };
    }

    #[inline(always)]
    fn was_acked_at_once(&self, report: &Report) -> bool {
        self.ack_ns != 0 && self.ack_ns <= report.handshake_ns + DELAYED_ACK_NS
    }

    /// Returns whether the waiting data has the size of a message that gets no answer: a TLS alert, or
    /// an HTTP/2 window update. A client whose messages all have one size speaks neither protocol.
    #[inline(always)]
    fn is_only_control(&self) -> bool {
        const SIZES: u64 = 1 << 13 | 1 << 23 | 1 << 24 | 1 << 31 | 1 << 35 | 1 << 42;
        let differs = self.previous_size != 0 && self.previous_size != self.request_size;
        self.request_size < u64::BITS
            && SIZES >> self.request_size & 1 != 0
            && (differs || self.sizes_vary != 0)
    }

    /// Takes the client's FIN or reset. After a reset no ACK is to be waited for.
    #[inline(always)]
    pub fn give_up(&mut self, is_reset: bool, report: &mut Report, around: &impl Surroundings) {
        if !self.is_waiting() || self.untimed != 0 || self.is_only_control() {
            return;
        }
        let waited = around.nanoseconds().wrapping_sub(self.asked_at);
        if waited >= QUICK_NS && self.was_acked_at_once(report) {
            self.gave_up_ns = waited;
            if is_reset {
                self.acknowledge(report, around);
            }
        }
    }

    /// Returns whether the reported reset cuts a request off, and is not the end of a used connection.
    /// `acked` is the acknowledgement number that it has, if any.
    #[inline(always)]
    pub fn is_cut_off(
        &self,
        report: &Report,
        acked: Option<u32>,
        client_has_closed: bool,
        around: &impl Surroundings,
    ) -> bool {
        let is_from_server = matches!(report.reset_by, sender::SERVER | sender::SERVERS_HOST);
        let crossed_request = acked == Some(self.request_seq);
        // The server's kernel may acknowledge a request that the server then closes on, unread.
        let waited = around.nanoseconds().wrapping_sub(self.asked_at);
        let is_prompt = self.ack_ns == 0 || waited < report.handshake_ns + CLOSING_NS;
        let closes_idle = self.follows_pause != 0 && is_prompt;
        let is_usual_end = match self.was_used {
            // A sink reads to the end, and never answers.
            0 => client_has_closed && is_from_server,
            _ => client_has_closed || (is_from_server && (crossed_request || closes_idle)),
        };
        self.is_waiting() && !self.is_only_control() && !is_usual_end
    }
}
