//! When each probe is sent: once if it works, three times if not, then straight to the backends.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use tracer_core::model::{
    net::{ProbeId, Time},
    report::{FlowReport, Outcome},
};

use super::{Payload, Plan, Request, plan::ProbeTarget};

const TRIES: u32 = 3;
/// The time after which a probe is sent again. It does not wait for the last try to time out.
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// The time after which a probe's outcome is no longer awaited. Every flow has one by then, unless
/// events were lost.
const GIVE_UP: Duration = Duration::from_secs(8);
const MOST_CONTROLS: usize = 16;
/// With even balancing, this many probes for each backend miss one less than once in a million.
const PROBES_PER_BACKEND: u32 = 20;
const MOST_PROBES: u32 = 2000;
/// The most probes that wait for an outcome at once. Each holds a socket.
pub const MOST_IN_FLIGHT: usize = 4096;

struct Progress {
    target: ProbeTarget,
    sent: u32,
    last_sent: Time,
    first_worked: bool,
    any_worked: bool,
    controlled: bool,
    seen: BTreeSet<SocketAddr>,
    waiting: u32,
}

pub struct Schedule {
    targets: Vec<Progress>,
    every_backend: bool,
    /// Targets not yet begun, and those that may need more probes.
    untouched: std::ops::Range<usize>,
    active: BTreeSet<usize>,
    queue: VecDeque<(usize, Option<SocketAddr>)>,
    in_flight: BTreeMap<ProbeId, (usize, Time, u32)>,
    next_id: u64,
    rate: u32,
    last_poll: Time,
    allowance: f64,
}

impl Schedule {
    /// Probes are numbered on from `previous`'s, so that its late results match none of these.
    pub fn new(plan: Plan, rate: u32, now: Time, previous: Option<&Self>) -> Self {
        let progress = |target| Progress {
            target,
            sent: 0,
            last_sent: now,
            first_worked: false,
            any_worked: false,
            controlled: false,
            seen: BTreeSet::new(),
            waiting: 0,
        };
        Self {
            untouched: 0..plan.targets.len(),
            targets: plan.targets.into_iter().map(progress).collect(),
            every_backend: plan.every_backend,
            active: BTreeSet::new(),
            queue: VecDeque::new(),
            in_flight: BTreeMap::new(),
            next_id: previous.map_or(1, |previous| previous.next_id),
            rate,
            last_poll: now,
            allowance: 1.0,
        }
    }

    /// How many targets are done with, and how many there are.
    pub fn progress(&self) -> (usize, usize) {
        (self.untouched.start - self.active.len(), self.targets.len())
    }

    pub fn is_done(&self) -> bool {
        self.untouched.is_empty() && self.active.is_empty()
    }

    pub fn concluded(&mut self, flow: &FlowReport) {
        let Some((at, _, nth)) = flow.probe.and_then(|id| self.in_flight.remove(&id)) else {
            return;
        };
        let progress = &mut self.targets[at];
        progress.waiting -= 1;
        if flow.dst == progress.target.dst {
            let worked =
                matches!(flow.outcome, Outcome::Delivered | Outcome::Proxied | Outcome::Sent);
            progress.first_worked |= worked && nth == 1;
            progress.any_worked |= worked;
            progress.seen.extend(flow.backend);
        }
    }

    /// The probes to send now.
    pub fn poll(&mut self, now: Time) -> Vec<Request> {
        let burst = f64::from(self.rate) / 10.0 + 1.0;
        self.allowance = (self.allowance
            + (now - self.last_poll).as_secs_f64() * f64::from(self.rate))
        .min(burst);
        self.last_poll = now;
        while let Some(entry) =
            self.in_flight.first_entry().filter(|entry| now - entry.get().1 > GIVE_UP)
        {
            self.targets[entry.remove().0].waiting -= 1;
        }
        for at in self.active.clone() {
            self.advance(at, now);
        }
        let mut requests = Vec::new();
        while self.allowance >= 1.0 && self.in_flight.len() < MOST_IN_FLIGHT {
            if self.queue.is_empty() {
                let Some(at) = self.untouched.next() else { break };
                self.active.insert(at);
                self.enqueue(at, None, now);
            }
            let Some((at, backend)) = self.queue.pop_front() else { break };
            let (Progress { target, sent, .. }, id) = (&self.targets[at], ProbeId(self.next_id));
            self.in_flight.insert(id, (at, now, *sent));
            let (dst, control_for) = (backend.unwrap_or(target.dst), backend.map(|_| target.dst));
            requests.push(Request {
                id,
                netns: target.netns,
                dst,
                payload: target.payload.clone(),
                control_for,
            });
            self.next_id += 1;
            self.allowance -= 1.0;
        }
        requests
    }

    fn enqueue(&mut self, at: usize, backend: Option<SocketAddr>, now: Time) {
        let progress = &mut self.targets[at];
        progress.waiting += 1;
        if backend.is_none() {
            (progress.sent, progress.last_sent) = (progress.sent + 1, now);
        }
        self.queue.push_back((at, backend));
    }

    fn advance(&mut self, at: usize, now: Time) {
        let Progress {
            target,
            sent,
            last_sent,
            first_worked,
            any_worked,
            controlled,
            seen,
            waiting,
        } = &self.targets[at];
        // A server may well ignore our datagram, so the next try waits until this one has timed
        // out.
        let due = *waiting == 0
            || (now - *last_sent >= RETRY_AFTER && target.payload != Payload::Datagram);
        let unseen = self.every_backend
            && !seen.is_empty()
            && target.backends.iter().any(|backend| !seen.contains(backend))
            && *sent < (PROBES_PER_BACKEND * target.backends.len() as u32).min(MOST_PROBES);
        if unseen || (!first_worked && *sent < TRIES && due) {
            self.enqueue(at, None, now);
        } else if !any_worked && !controlled && *sent >= TRIES {
            self.targets[at].controlled = true;
            for backend in self.targets[at].target.backends.clone().into_iter().take(MOST_CONTROLS)
            {
                self.enqueue(at, Some(backend), now);
            }
        } else if *waiting == 0 {
            self.active.remove(&at);
        }
    }
}
