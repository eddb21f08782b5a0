//! Chooses what a flight recorder keeps: the node's changes, and examples of each kind of flow.
//!
//! A flow's outcome is known only seconds after its first packet. So every observation waits that
//! long in a queue, and a flow's observations are discarded at the end of it unless the flow has
//! been chosen by then.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use crate::{
    Engine, Output,
    model::{
        cause::Cause,
        net::{FlowId, SocketId, Time},
        observation::Observation,
        report::{ClientKind, FlowReport, Outcome, Transition},
    },
};

const DELAY: Duration = Duration::from_secs(5);
const MAX_QUEUED: usize = 8000;
/// In each period, this many failures and one other flow are kept for each address, kind of client
/// and cause.
const FAILURES: u32 = 10;
const PERIOD: Duration = Duration::from_secs(10);
const MOST_KINDS: usize = 1000;
/// The longest time for which a chosen flow is recorded.
const FOLLOWED_FOR: Duration = Duration::from_secs(60);
const IDLE_TICK: Duration = Duration::from_millis(500);
const CAVEAT: &str = "most flows: a flight recorder keeps examples, so its counts are too low";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    Node,
    Flow(FlowId),
    /// A socket, for a call that comes before its flow exists.
    Socket(SocketId),
}

#[derive(Default)]
pub struct Sampler {
    queue: VecDeque<(Time, Owner, Observation)>,
    chosen: BTreeMap<Owner, Time>,
    kinds: BTreeMap<(SocketAddr, ClientKind, Outcome, Option<Cause>), u32>,
    period_began: Time,
    now: Time,
    /// The time up to which observations have left the queue.
    released: Time,
    /// Whether the queue must be written at once, as when a finding is raised.
    urgent: bool,
    /// Whether retried flows are recorded. That is so only while they are a finding, because
    /// otherwise they would be too large a share of the examples.
    wants_retries: bool,
    /// When a probe last failed. The probes that then succeed tell a bad endpoint from a bad path.
    probe_failed: Option<Time>,
    last_tick: Time,
    ticks_matter: bool,
}

impl Sampler {
    /// Queues an observation. `flow` is the flow that the engine matched it to.
    pub fn push(&mut self, observation: Observation, flow: Option<FlowId>) {
        let owner = match (&observation, flow) {
            (_, Some(flow)) => Owner::Flow(flow),
            (Observation::Call(call), None) => Owner::Socket(call.socket),
            (
                Observation::Packet(_)
                | Observation::Socket(_)
                | Observation::Probe(_)
                | Observation::ProbeEnded { .. }
                | Observation::Repeats(_)
                | Observation::RepeatedLookups(_),
                None,
            ) => return,
            _ => Owner::Node,
        };
        match observation {
            Observation::Tick(time) => self.now = time,
            Observation::Ready { time, .. } => {
                self.queue.push_back((time, owner, Observation::Blind(CAVEAT.into())));
                (self.now, self.urgent) = (time, true);
            }
            _ => {}
        }
        self.queue.push_back((self.now, owner, observation));
    }

    pub fn note(&mut self, output: &Output, engine: &Engine) {
        match output {
            Output::Flow(flow) | Output::Control(flow) => self.consider(flow, engine),
            Output::Finding(finding) => self.urgent |= finding.change == Transition::Raised,
            Output::Status(status) => {
                self.wants_retries = status.verdict.findings.iter().any(|finding| finding.retried);
            }
            Output::Verdict(_) => self.urgent = true,
            Output::Start(_) | Output::Query(_) | Output::Counted(_) | Output::Repeated(..) => {}
        }
    }

    fn consider(&mut self, flow: &FlowReport, engine: &Engine) {
        if self.now - self.period_began >= PERIOD {
            self.period_began = self.now;
            self.kinds.clear();
            self.chosen.retain(|_, time| self.now - *time < FOLLOWED_FOR);
        }
        let failed = flow.outcome.is_failure() || (flow.retried && self.wants_retries);
        let kind = (flow.dst, flow.client, flow.outcome, flow.cause);
        // Successes must leave room for failures.
        let room = if failed { 2 * MOST_KINDS } else { MOST_KINDS };
        if (flow.retried && !failed)
            || (self.kinds.len() >= room && !self.kinds.contains_key(&kind))
        {
            return;
        }
        let is_probe = flow.probe.is_some();
        if failed && is_probe {
            self.probe_failed = Some(self.now);
        }
        let is_evidence =
            is_probe && self.probe_failed.is_some_and(|it| self.now - it < FOLLOWED_FOR);
        let count = self.kinds.entry(kind).or_default();
        if *count >= if failed || is_evidence { FAILURES } else { 1 } {
            return;
        }
        *count += 1;
        // Its first packets have been discarded, so it is recorded like a connection from before
        // the run.
        if !self.chosen.contains_key(&Owner::Flow(flow.id)) && flow.started <= self.released {
            let known = Observation::Connections(engine.connection(flow.id).into_iter().collect());
            self.queue.push_front((self.released, Owner::Node, known));
        }
        self.choose(flow.id, engine);
    }

    fn choose(&mut self, flow: FlowId, engine: &Engine) {
        let owners = engine.socket(flow).map(Owner::Socket).into_iter().chain([Owner::Flow(flow)]);
        self.chosen.extend(owners.map(|owner| (owner, self.now)));
    }

    /// The next observation to record, if one is due.
    pub fn poll(&mut self, engine: &Engine) -> Option<Observation> {
        loop {
            let at_once = self.urgent || self.queue.len() > MAX_QUEUED;
            let Some((time, owner, observation)) =
                self.queue.pop_front_if(|(time, ..)| at_once || self.now - *time >= DELAY)
            else {
                self.urgent = false;
                return None;
            };
            self.released = time;
            let keep = match (owner, &observation) {
                (_, Observation::Tick(time)) => {
                    let is_due = self.ticks_matter || *time - self.last_tick >= IDLE_TICK;
                    is_due.then(|| (self.last_tick, self.ticks_matter) = (*time, false)).is_some()
                }
                (Owner::Node, _) => true,
                _ if self.chosen.contains_key(&owner) => true,
                (Owner::Flow(flow), _)
                    if engine.is_undecided(flow) && self.chosen.len() < MAX_QUEUED =>
                {
                    self.choose(flow, engine);
                    true
                }
                _ => false,
            };
            if keep {
                self.ticks_matter |= owner != Owner::Node;
                return Some(observation);
            }
        }
    }
}
