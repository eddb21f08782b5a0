//! Whether a flow has succeeded, has failed, or needs more time.

use std::time::Duration;

use super::{Client, Direction, DropKind, Flow, Hop, Path, stall::PATIENCE};
use crate::{
    model::{
        net::{Protocol, Time},
        observation::ProbeResult,
        packet::{IcmpMeaning, Kind, ResponseCode},
    },
    world::{GapKind, World},
};

/// The time to wait for a packet that is still on the node. ARP gives up after 3 s, and only then
/// is the packet dropped.
const PATIENCE_ON_NODE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    WaitingUntil(Time),
    Succeeded,
    /// A proxy in the client's own pod answered.
    Proxied,
    /// UDP that got no reply, and is not known to need one.
    OneWay,
    /// Whatever comes of it says nothing.
    NoTest,
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// `connect()` failed before it sent anything.
    NeverSent,
    Refused,
    Silent,
    /// The reply came with addresses that the client does not know.
    Untranslated,
    /// A resolver answered with an error, or left some queries out.
    Lookup,
    Stalled(Direction),
    /// The connection was reset because the node lost its conntrack entry.
    Reset,
}

impl Flow {
    pub fn progress(&self, world: &World) -> Progress {
        match self.proto() {
            _ if self.is_ping_to_vip() => Progress::NoTest,
            _ if self.is_open_connection() => self.established_progress(world),
            Protocol::Icmp => self.datagram_progress(world),
            _ if self.may_be_answered_directly() => self.direct_progress(world.now),
            Protocol::Tcp | Protocol::Sctp => self.unanswered_progress(None, true, world.now),
            Protocol::Udp if self.is_only_a_call() => Progress::Failed(Failure::NeverSent),
            Protocol::Udp if self.lookups.is_empty() => self.datagram_progress(world),
            Protocol::Udp => self.lookup_progress(world.now),
        }
    }

    /// Whether this is a UDP `connect()` or `sendmsg()` that no packet followed. That is normal,
    /// unless the call had no route.
    pub fn is_only_a_call(&self) -> bool {
        self.proto() == Protocol::Udp
            && self.paths.is_empty()
            && self.call.is_some()
            && self.probe.is_none()
    }

    pub(super) fn is_open_connection(&self) -> bool {
        self.proto().has_handshake() && self.handshake_completed()
    }

    /// Returns the kind of gap in the events that may hide the flow's reply. None if the flow was
    /// seen to go unanswered for long enough.
    pub fn silence_gap(&self, world: &World) -> Option<GapKind> {
        let unanswered = self.lookups.iter().find(|lookup| lookup.answer.is_none());
        let first = unanswered.map(|lookup| lookup.sent).or(self.first_unanswered());
        let last = self.requests().next_back().map_or(self.started, Path::started);
        let is_settled = self.paths.is_empty() || self.requests().any(Path::is_settled);
        let patience = if is_settled { PATIENCE } else { PATIENCE_ON_NODE };
        let until = world.now.min(last + patience);
        world.gaps.breaking(first.unwrap_or(self.started), until, patience)
    }

    /// The first error that a resolver answered with, and how long that took.
    pub fn lookup_error(&self) -> Option<(ResponseCode, Duration)> {
        self.lookups.iter().find_map(|lookup| {
            let (time, code) = lookup.answer.filter(|(_, code)| code.is_failure())?;
            Some((code, time - lookup.sent))
        })
    }

    fn handshake_completed(&self) -> bool {
        self.predates_run
            || self.established.is_some()
            || self.probe_result == Some(ProbeResult::Answered)
            || self.last_answer().is_some()
            // The SYN-ACK's last hop may have no hook, but a client ends only what it has opened.
            || (self.has(Direction::Reply, Kind::SynAck) && self.has(Direction::Request, Kind::Fin))
    }

    /// Whether it was answered although nothing left its pod.
    fn stayed_in_pod(&self, world: &World) -> bool {
        let Client::Pod { link, .. } = self.client else { return false };
        // A socket load balancer may give a pod its own address, which never leaves it either.
        let to_itself = self.opened.is_some_and(|tuple| tuple.src.ip() == tuple.dst.ip());
        let unseen = !self.predates_run && self.requests().all(|path| path.hops().next().is_none());
        unseen && !to_itself && world.was_hooked(link, self.started)
    }

    fn established_progress(&self, world: &World) -> Progress {
        let stalled = [Direction::Request, Direction::Reply].into_iter().find(|direction| {
            // A FIN is sent only once the data before it has been, but that may all be unacknowledged.
            !self.both_have_ended()
                && self.stall(*direction).is_some_and(|stall| stall.has_failed(world.now))
        });
        if self.stayed_in_pod(world) {
            Progress::Proxied
        } else if self.lost_translation().is_some() {
            Progress::Failed(Failure::Reset)
        } else if let Some(direction) = stalled {
            Progress::Failed(Failure::Stalled(direction))
        } else if self.answer_never_arrives() {
            Progress::Failed(Failure::Silent)
        } else {
            Progress::Succeeded
        }
    }

    /// Whether a remote client keeps sending its SYN, which shows that it does not get the SYN-ACK
    /// that left this node.
    fn answer_never_arrives(&self) -> bool {
        let (Some(first), Some(last)) = (self.replies().next(), self.replies().next_back()) else {
            return false;
        };
        self.client == Client::External
            && last.started() - first.started() >= PATIENCE
            && self.requests().any(|syn| syn.started() > first.started())
            && !self.has(Direction::Request, Kind::Fin)
            && !self.has(Direction::Request, Kind::Rst)
    }

    /// Returns the step that shows that an open connection's packets are no longer translated.
    pub fn lost_translation(&self) -> Option<&Hop> {
        let backend = self.backend()?;
        // Once both ends have closed, or one has reset, conntrack is right to forget.
        let sent =
            |direction, kind| self.paths(direction).find(|p| p.kind() == kind).map(Path::started);
        let closed = sent(Direction::Request, Kind::Fin).zip(sent(Direction::Reply, Kind::Fin));
        let closed = closed.map(|(ours, theirs)| ours.max(theirs));
        let reset = self.paths.iter().find(|path| path.kind() == Kind::Rst)?;
        if closed.is_some_and(|closed| closed < reset.started()) {
            return None;
        }
        let first = reset.first();
        let is_unexpected = match (reset.direction, self.client) {
            (Direction::Request, Client::Pod { .. } | Client::External) => {
                Some(first.tuple()) != self.wire
                    && first.tuple().dst == backend
                    && first.is_origin()
            }
            (Direction::Request, Client::Host) => false,
            (Direction::Reply, _) => !self.aliases.contains(&first.tuple().reversed()),
        };
        // The kernel sends its reset before it frees the segment that provoked it.
        let provoked = |path: &&Path| path.started() - reset.started() < Duration::from_millis(50);
        let segments = self.paths(Direction::Reply).filter(|path| path.kind() == Kind::Segment);
        let rejected = segments.filter(provoked).find_map(|path| self.untranslated(path));
        rejected.or(is_unexpected.then_some(first))
    }

    /// The RST or ICMP error that refused a request after `since`.
    pub fn refusal(&self, since: Option<Time>) -> Option<&Path> {
        self.paths(Direction::Reply).rfind(|path| {
            Some(path.started()) > since
                && match path.kind() {
                    Kind::Rst => true,
                    Kind::Icmp(icmp) => icmp.meaning() != IcmpMeaning::TooBig,
                    _ => false,
                }
        })
    }

    /// Returns the progress of the unanswered requests. `since` is the time of the last answer.
    fn unanswered_progress(&self, since: Option<Time>, expects_reply: bool, now: Time) -> Progress {
        let later = |path: &&Path| Some(path.started()) > since;
        let mut waiting = self.requests().filter(later);
        if self.replies().filter(later).any(|reply| self.untranslated(reply).is_some()) {
            return Progress::Failed(Failure::Untranslated);
        }
        // A server that has answered a SYN does listen, whatever becomes of the next one.
        let found_no_socket = waiting.clone().any(|path| path.no_socket_drop().is_some())
            && !self.has(Direction::Reply, Kind::SynAck);
        if self.refusal(since).is_some() || found_no_socket {
            return Progress::Failed(Failure::Refused);
        }
        let never_sent = self.opened.is_none() && self.paths.is_empty();
        if matches!(self.probe_result, Some(ProbeResult::Failed(_))) && since.is_none() {
            return Progress::Failed(if never_sent {
                Failure::NeverSent
            } else {
                Failure::Refused
            });
        }
        let start =
            waiting.clone().next().filter(|_| since.is_some()).map_or(self.started, Path::started);
        let replies_settled =
            self.replies().next().is_none() || self.replies().any(Path::is_settled);
        let settled = never_sent || (waiting.any(Path::is_settled) && replies_settled);
        let deadline = start + if settled { PATIENCE } else { PATIENCE_ON_NODE };
        if now < deadline {
            Progress::WaitingUntil(deadline)
        } else if never_sent && self.proto() == Protocol::Tcp {
            Progress::Failed(Failure::NeverSent)
        } else if expects_reply {
            Progress::Failed(Failure::Silent)
        } else {
            Progress::OneWay
        }
    }

    /// The progress of a flow whose replies need not pass this node. Only its client can show it.
    fn direct_progress(&self, now: Time) -> Progress {
        // A client sends a FIN or a RST only on a connection that it had opened.
        let closes = |path: &Path| {
            matches!(path.kind(), Kind::Fin | Kind::Rst) && path.first().tuple() == self.asked
        };
        if self.paths(Direction::Request).any(closes) {
            return Progress::Succeeded;
        }
        let tries_again = match self.proto() {
            Protocol::Tcp | Protocol::Sctp => self.requests().count() > 1,
            _ => self.lookups.iter().any(|lookup| lookup.sends > 1),
        };
        self.unanswered_progress(None, tries_again, now)
    }

    fn datagram_progress(&self, world: &World) -> Progress {
        if self.probe_result == Some(ProbeResult::Answered) && self.stayed_in_pod(world) {
            return Progress::Proxied;
        } else if self.probe_result == Some(ProbeResult::Answered) && self.paths.is_empty() {
            return Progress::Succeeded;
        }
        let answered = self.last_answer().map(Path::started);
        let mut waiting = self.requests().map(Path::started).filter(|time| Some(*time) > answered);
        // An exchange may well end with a datagram or two that need no answer.
        let span = waiting.next().zip(waiting.next_back()).map(|(first, last)| last - first);
        let persists = span.is_some_and(|span| span >= PATIENCE / 2);
        let mut unanswered =
            self.requests().filter(|path| Some(path.started()) > answered).peekable();
        let all_dropped = unanswered.peek().is_some()
            && unanswered.all(|path| {
                path.fatal_drop().is_some_and(|hop| {
                    !matches!(hop.dropped, Some(DropKind::Queue | DropKind::TooBig))
                })
            });
        let expects_reply = match answered {
            None if !self.replied_before => {
                self.proto() == Protocol::Icmp
                    || self.is_to_resolver()
                    || self.replies().next().is_some()
            }
            _ => persists || all_dropped,
        };
        match self.unanswered_progress(answered, expects_reply, world.now) {
            Progress::Failed(Failure::Refused) if answered.is_some() && span.is_none() => {
                Progress::Succeeded
            }
            Progress::WaitingUntil(_) | Progress::OneWay if answered.is_some() => {
                Progress::Succeeded
            }
            progress => progress,
        }
    }

    fn is_to_resolver(&self) -> bool {
        self.asked.dst.port() == crate::model::net::DNS_PORT
    }

    fn lookup_progress(&self, now: Time) -> Progress {
        if self.lookup_error().is_some() {
            return Progress::Failed(Failure::Lookup);
        }
        let Some(lost) = self.lookups.iter().find(|lookup| lookup.answer.is_none()) else {
            return Progress::Succeeded;
        };
        let answered = self.last_answer().map(Path::started);
        // Queries that were sent together are one exchange. If some of them are answered, the path
        // works.
        let together = |time: Time| lost.sent - time < Duration::from_millis(100);
        if self.lookups.iter().any(|lookup| lookup.answer.is_some() && together(lookup.sent))
            && answered.is_some_and(|time| {
                self.requests().all(|path| path.started() - time < PATIENCE / 2)
            })
        {
            let deadline = lost.sent + PATIENCE;
            return if now < deadline {
                Progress::WaitingUntil(deadline)
            } else {
                Progress::Failed(Failure::Lookup)
            };
        }
        self.unanswered_progress(answered, true, now)
    }

    /// Whether it succeeded only once its first packet had been sent again.
    pub fn was_retried(&self) -> bool {
        let answered = self.established.or(self.last_answer().map(Path::started));
        match self.proto() {
            Protocol::Tcp | Protocol::Sctp => {
                self.requests().filter(|syn| Some(syn.started()) < answered).count() > 1
            }
            _ => self.lookups.iter().any(|lookup| lookup.sends > 1),
        }
    }

    /// When a failed flow sent its first packet that was not answered.
    pub fn failing_since(&self) -> Time {
        let stalled = self.stalls.iter().flatten().map(|stall| stall.first).min();
        stalled.or(self.first_unanswered()).unwrap_or(if self.last_answer().is_some() {
            self.last_seen
        } else {
            self.started
        })
    }

    /// The next time at which a timeout may change the flow's progress.
    pub fn next_review(&self, now: Time) -> Option<Time> {
        let stalls = self
            .stalls
            .iter()
            .flatten()
            .flat_map(|stall| [stall.first + PATIENCE, stall.next_copy_overdue()]);
        let waiting = self.first_unanswered();
        let silences =
            waiting.into_iter().flat_map(|sent| [sent + PATIENCE, sent + PATIENCE_ON_NODE]);
        stalls.chain(silences).filter(|time| *time > now).min()
    }
}
