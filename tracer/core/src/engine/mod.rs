//! Takes observations in order, and gives out queries, flows and the verdict.
//!
//! This file only hands each observation to the part that needs it. [`review`] judges a flow when
//! its time has come, [`totals`] adds the judged flows up, and [`shed`] bounds a monitor's memory.

mod flow_state;
mod output;
mod repeats;
mod review;
mod shed;
mod totals;

use std::{collections::VecDeque, sync::Arc, time::Duration};

pub use self::output::Output;
use self::{flow_state::FlowStates, totals::Totals};
use crate::{
    evidence::{Asked, Evidence},
    flows::{Direction, Flow, Flows, Interest, Path, SETTLE},
    judge::Judgement,
    model::{
        cluster::Cluster,
        filter::View,
        host::{Host, HostChange},
        mode::Mode,
        net::{FlowId, SocketId, Time},
        observation::Observation,
        packet::Sighting,
        query::{Connection, Query},
        report::{MonitorStatus, PacketOwner, Start, Verdict},
    },
    peers::{CrossNodeFlows, NodeTraffic, Peers},
    traffic::Intake,
    world::{GapKind, World},
};

/// The period of aging. A monitor forgets what other flows showed after one or two periods.
const GENERATION: Duration = Duration::from_secs(30);

/// The id under which evidence about measured traffic is asked for. No flow has it.
const NO_FLOW: FlowId = FlowId(0);

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Running,
    /// The run has ended, and the host has yet to answer the last queries.
    Ending,
    /// The verdict has been given.
    Finished,
}

/// The core's state machine. The default value is for a live run, and learns all else from its
/// observations.
#[derive(Default)]
pub struct Engine {
    world: World,
    flows: Flows,
    states: FlowStates,
    evidence: Evidence,
    intake: Intake,
    totals: Totals,
    phase: Phase,
    /// When old state was last forgotten.
    aged: Time,
    /// When a monitor last trimmed its indexes, and when it last forgot a flow early.
    trimmed: Time,
    shed_at: Option<Time>,
    /// The fewest live flows that there have been since it last looked for some to forget.
    left_live: usize,
    concluded: u64,
    outputs: VecDeque<Output>,
    /// The flows that crossed this node's edge, if other recordings are to be joined with this one.
    crossing: Option<CrossNodeFlows>,
    peers: Peers,
}

impl Engine {
    /// For a replay, whose verdict covers all of the recording even if a monitor made it.
    ///
    /// Flows are numbered from `first_id`, so that several runs' do not collide.
    pub fn replaying(view: View, peers: Peers, first_id: FlowId) -> Self {
        let (flows, totals) = (Flows::numbered_from(first_id), Totals::of_whole_run());
        let mut engine = Self { peers, flows, totals, ..Self::default() };
        engine.world.view = view;
        engine
    }

    /// For a first pass over a recording, to learn what it says of other nodes' packets.
    pub fn first_pass() -> Self {
        let (crossing, totals) = (Some(CrossNodeFlows::default()), Totals::of_whole_run());
        Self { crossing, totals, ..Self::default() }
    }

    /// What a first pass has learnt.
    pub fn into_traffic(self) -> NodeTraffic {
        NodeTraffic::new(self.world, self.crossing.unwrap_or_default(), self.flows.overflow)
    }

    /// Takes the next observation. Gives the flow that it concerns.
    pub fn handle(&mut self, observation: Observation) -> Option<FlowId> {
        let world = &mut self.world;
        let touched = match observation {
            Observation::Packet(sighting) => self.flows.sight(sighting, world),
            Observation::Call(call) => self.flows.call(call, world),
            Observation::Socket(event) => self.flows.socket(event, world),
            Observation::Probe(probe) => self.flows.probe(probe, world),
            Observation::ProbeEnded { socket, result, .. } => {
                self.flows.probe_ended(socket, result)
            }
            Observation::Repeats(repeats) => return self.count_repeats(repeats),
            Observation::RepeatedLookups(lookups) => return self.count_repeated_lookups(&lookups),
            other => {
                self.handle_state(other);
                None
            }
        };
        touched.inspect(|id| self.states.touch(*id, self.world.now + SETTLE))
    }

    /// Like [`Self::handle`]. Says whose packet it was, if its flow is one to show.
    pub fn handle_packet(&mut self, sighting: Sighting) -> Option<PacketOwner> {
        let link = self.world.link_of(&sighting);
        let (key, time) = (sighting.packet.key, sighting.time);
        let id = self.handle(Observation::Packet(sighting))?;
        let flow = self.flows.get(id).filter(|flow| flow.is_in_view(&self.world))?;
        let paths = flow.paths.iter().filter(|path| path.key() == key);
        let path =
            paths.clone().rfind(|path| path.last().time() == time).or(paths.clone().next_back());
        flow.interest.counts().then(|| PacketOwner {
            first_seen: path.map_or(time, Path::started),
            is_reply: path.is_some_and(|path| path.direction == Direction::Reply),
            flow: id,
            pod: flow.pod.as_ref().map(|pod| pod.name.clone()),
            service: flow.target.service().map(|service| service.name.clone()),
            link,
        })
    }

    /// The next output. Call it after each observation, until there is none.
    pub fn poll(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    /// The verdict on the whole run so far.
    pub fn verdict(&self) -> Verdict {
        self.totals.verdict(&self.states, &self.world, self.lost())
    }

    /// Cluster state as it is now. While a copy of this is held, a change to it is costly.
    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.world.cluster
    }

    pub fn host(&self) -> &Host {
        &self.world.host
    }

    /// Whether the audit has found a difference that only another reading can confirm.
    pub fn needs_second_reading(&self) -> bool {
        self.world.audit.unconfirmed(&self.world) > 0
    }

    /// The id that the next flow would get.
    pub fn next_id(&self) -> FlowId {
        self.flows.next_id()
    }

    /// How many flows have been shown with an outcome.
    pub fn concluded(&self) -> u64 {
        self.concluded
    }

    /// Whether a flow that counts is still waiting for its first outcome.
    pub(crate) fn is_undecided(&self, id: FlowId) -> bool {
        let counts = |flow: &Flow| flow.interest == Interest::Judged && !flow.predates_run;
        self.flows.get(id).is_some_and(counts)
            && self.states.get(id).is_some_and(|state| !state.shown)
    }

    pub(crate) fn socket(&self, id: FlowId) -> Option<SocketId> {
        self.flows.get(id)?.call.as_ref().map(|call| call.socket)
    }

    /// A flow, as conntrack would have it.
    pub(crate) fn connection(&self, id: FlowId) -> Option<Connection> {
        self.flows.get(id)?.connection()
    }

    fn handle_state(&mut self, observation: Observation) {
        let world = &mut self.world;
        match observation {
            Observation::Run(run) => (world.now, world.run) = (run.started, *run),
            Observation::Mode(mode) => {
                world.mode = mode;
                self.totals.set_mode(mode);
            }
            Observation::RuleLag(lag) => world.lag.stated = Some(lag),
            Observation::Thresholds(set) => (world.thresholds, world.has_traffic) = (set, true),
            Observation::Strict => world.is_strict = true,
            Observation::Baseline(baseline) => world.baseline = Some(baseline),
            Observation::PodWithoutNetwork(words) => world.pod_without_network = Some(words),
            Observation::PeerEndpoints(endpoints) => world.peer_endpoints = endpoints,
            Observation::Traffic(traffic) => {
                let intake = &mut self.intake;
                let queries =
                    self.totals.add_traffic(world, |world, to| intake.take(&traffic, world, to));
                self.ask_for_traffic(queries);
            }
            Observation::Audit(reading) => world.audit = world.audit.after(&reading, world),
            Observation::Cluster(state) => {
                world.set_cluster(*state);
                self.flows.retarget(world, |_| true);
            }
            Observation::ClusterChange(change) => {
                world.change_cluster(&change);
                self.flows.retarget(world, |name| change.services.contains_key(name));
            }
            Observation::Host(change) => self.change_host(&change),
            Observation::Cni(config) => world.cni = config,
            Observation::Connections(connections) => self.flows.remember(connections),
            Observation::Hooked(hooked) => drop(world.hooked.insert(hooked.link, hooked)),
            Observation::Blind(sentence) => world.note_blind(sentence),
            Observation::Impaired(sentence) => {
                world.impairments.report(sentence.clone(), world.now);
                world.note_blind(sentence);
            }
            Observation::Untested(sentences) => world.untested = sentences,
            Observation::Counters(counters) => world.set_counters(counters),
            Observation::Ready { time, hooks } => {
                (world.now, world.ready, world.hooks) = (time, time, hooks.clone());
                self.aged = time;
                let start = Start { node: world.run.node.clone(), hooks };
                self.outputs.push_back(Output::Start(start));
            }
            Observation::Answer(query, answer) => {
                if self.evidence.is_awaited_by(&query, NO_FLOW) {
                    world.history.traffic.keep_answer(&query, &answer);
                }
                for id in self.evidence.answer(query, answer, world) {
                    self.review(id);
                }
                self.finish_if_answered();
            }
            Observation::Tick(time) => self.tick(time),
            Observation::Round => self.begin_round(),
            Observation::Rotated => {}
            Observation::Gap(time) => world.note_gap(GapKind::Unrecorded, time),
            Observation::Unreadable(time) => world.note_gap(GapKind::Unreadable, time),
            Observation::End(time) => {
                (world.now, self.phase) = (time.max(world.now), Phase::Ending);
                self.thaw();
                self.totals.add_pending(self.flows.frozen() as u64, self.world.now);
                self.flows.ids().into_iter().for_each(|id| self.review(id));
                self.finish_if_answered();
            }
            Observation::Packet(_)
            | Observation::Call(_)
            | Observation::Socket(_)
            | Observation::Probe(_)
            | Observation::ProbeEnded { .. }
            | Observation::Repeats(_)
            | Observation::RepeatedLookups(_) => {}
        }
    }

    /// Asks the host for evidence about measured traffic. No flow waits for it.
    fn ask_for_traffic(&mut self, queries: Vec<Query>) {
        for query in queries {
            match self.evidence.ask(&query, NO_FLOW, None, self.world.now) {
                Asked::Answered(answer) => self.world.history.traffic.keep_answer(&query, &answer),
                Asked::Send => self.outputs.push_back(Output::Query(query)),
                Asked::Pending | Asked::NotBefore(_) => {}
            }
        }
    }

    /// Applies a change to the node. It may be read after the failures that it caused, so those are
    /// judged again.
    fn change_host(&mut self, change: &HostChange) {
        let since = self.world.change_time(change.time).earliest;
        self.world.change_host(change);
        let is_late =
            |judgement: &Judgement| judgement.report.outcome.is_failure() && judgement.at >= since;
        for id in self.states.matching(|state| state.counted().is_some_and(is_late)) {
            self.states.schedule(id, self.world.now);
        }
    }

    fn tick(&mut self, time: Time) {
        self.world.now = self.world.now.max(time);
        self.evidence.expire(time);
        for id in self.flows.overdue_calls(&self.world) {
            self.states.schedule(id, time);
        }
        let mut has_more = true;
        while has_more {
            has_more = self.thaw();
            for id in self.states.take_due(time) {
                match self.states.get(id).and_then(|state| state.expires_at) {
                    Some(expiry) if expiry <= time => self.retire(id),
                    Some(expiry) => self.states.schedule(id, expiry),
                    None => self.review(id),
                }
            }
            if self.world.mode.is_monitor() {
                self.shed();
            }
        }
        self.forget_old_state();
        if self.totals.is_status_due(time)
            && let Some(status) = self.review_window()
        {
            self.outputs.push_back(Output::Status(Box::new(status)));
        }
    }

    fn forget_old_state(&mut self) {
        let now = self.world.now;
        if let Mode::Monitor { window } = self.world.mode
            && now - self.aged >= GENERATION
        {
            self.aged = now;
            self.flows.age();
            self.states.shrink();
            self.world.age(now.before(window));
        }
    }

    /// None unless the verdict covers a window.
    fn review_window(&mut self) -> Option<MonitorStatus> {
        let lost = self.lost();
        let (status, changes) = self.totals.review_window(&self.states, &mut self.world, lost)?;
        self.outputs.extend(changes.into_iter().map(|change| Output::Finding(Box::new(change))));
        Some(MonitorStatus { measured: std::mem::take(&mut self.intake.lately), ..status })
    }

    /// Events lost since the run began.
    fn lost(&self) -> u64 {
        self.world.counters.lost + self.flows.overflow
    }

    /// Each round of `check --wait` stands alone.
    fn begin_round(&mut self) {
        self.flows.ids().into_iter().for_each(|id| drop(self.flows.remove(id)));
        self.states = FlowStates::default();
        self.totals.begin_round(self.lost());
        self.world.begin_round();
    }

    fn finish_if_answered(&mut self) {
        if self.phase != Phase::Ending || !self.evidence.is_idle() {
            return;
        }
        // Flows judged first could not compare themselves with those judged after them.
        let again = self.states.matching(|state| state.may_improve);
        again.into_iter().for_each(|id| self.review(id));
        if self.evidence.is_idle() {
            self.phase = Phase::Finished;
            let verdict =
                self.review_window().map_or_else(|| self.verdict(), |status| status.verdict);
            self.outputs.push_back(Output::Verdict(Box::new(verdict)));
        }
    }
}
