//! Drives a run's probes, in rounds.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::mpsc::UnboundedSender;
use tracer_core::{
    Engine, Output,
    model::{
        cluster::Cluster,
        host::Host,
        observation::{Observation, Run},
        report::Verdict,
    },
};

use super::Node;
use crate::{
    cluster::PeerNodes,
    host::{self, cgroups},
    probe::{MonitorProbes, Plan, Planner, ProbeOptions, Schedule, Sender},
};

const BETWEEN_ROUNDS: Duration = Duration::from_secs(1);

pub enum Rounds {
    One,
    /// Until one's verdict is good enough, or the time is up.
    Until {
        limit: Duration,
        is_over: Box<dyn Fn(&Verdict) -> bool>,
    },
    /// A monitor's.
    Every(Duration),
}

pub struct Probing {
    run: Run,
    options: ProbeOptions,
    rounds: Rounds,
    monitor: Option<MonitorProbes>,
    untested: Option<Vec<String>>,
    peer_endpoints: BTreeMap<SocketAddr, String>,
    peer_nodes: Option<PeerNodes>,
    round_began: Instant,
    began: Instant,
    sender: Option<Sender>,
    schedule: Option<Schedule>,
    next_round: Option<Instant>,
    notes: Vec<String>,
}

impl Probing {
    pub fn new(node: &Node, options: ProbeOptions, rounds: Rounds) -> Self {
        let began = Instant::now();
        Self {
            run: node.run().clone(),
            options,
            monitor: matches!(rounds, Rounds::Every(_)).then(MonitorProbes::default),
            rounds,
            untested: None,
            peer_endpoints: BTreeMap::new(),
            peer_nodes: node.follower.source.peer_nodes.clone(),
            round_began: began,
            began,
            sender: None,
            schedule: None,
            next_round: Some(began),
            notes: Vec::new(),
        }
    }

    /// Fails, before anything is attached, if what was asked for cannot be probed.
    pub fn check(&self, node: &Node) -> Result<()> {
        self.plan(node.host(), &node.first_cluster).map(drop)
    }

    pub(super) fn prepare(
        &mut self,
        node: &Node,
        post: UnboundedSender<Observation>,
    ) -> Result<()> {
        if let Some(Err(error)) = node.config.cgroup().map(cgroups::join) {
            self.notes.push(error.to_string());
        }
        self.note_pods(node.host());
        let probes = node.follower.capture.probes.clone();
        let announce = move |socket| probes.announce(socket);
        self.sender = Some(Sender::start(node.answerer.namespaces.clone(), announce, post)?);
        Ok(())
    }

    fn plan(&self, host: &Host, cluster: &Cluster) -> Result<Plan> {
        let run = &self.run;
        Plan::new(
            &Planner {
                filter: &run.filter,
                cluster,
                host,
                node: &run.node,
                netns: run.netns,
                monitor: self.monitor.as_ref(),
            },
            &self.options,
        )
    }

    fn note_pods(&mut self, host: &Host) {
        if let Some(monitor) = &mut self.monitor {
            monitor.settled = host.pods.values().map(|pod| pod.netns).collect();
        }
    }

    /// Learns probes' outcomes, and which addresses and peers a monitor should try again.
    pub(super) fn handle(&mut self, output: &Output) {
        match (output, &mut self.schedule, &mut self.monitor) {
            (Output::Flow(flow) | Output::Control(flow), Some(schedule), _) => {
                schedule.concluded(flow)
            }
            (Output::Status(status), _, Some(monitor)) => {
                monitor.retry.clone_from(&status.retry);
                let failing = status.verdict.probed_peers.iter().filter(|peer| !peer.reached);
                monitor.failing_peers = failing.map(|peer| peer.node.clone()).collect();
            }
            _ => {}
        }
    }

    pub(super) fn progress(&self) -> (usize, usize) {
        self.schedule.as_ref().map_or((0, 0), Schedule::progress)
    }

    /// Sends the probes that are due. Says whether the last round is over. A round that `is_held`
    /// waits for other work.
    pub(super) fn advance(
        &mut self,
        engine: &Engine,
        is_held: bool,
    ) -> Result<(Vec<Observation>, bool)> {
        if let Some(start) = self.next_round {
            if Instant::now() < start {
                return Ok((Vec::new(), false));
            }
            let mut plan = self.plan(engine.host(), engine.cluster())?;
            self.note_pods(engine.host());
            let afresh =
                (self.schedule.is_some() && self.monitor.is_none()).then_some(Observation::Round);
            let notes: Vec<String> =
                self.notes.iter().cloned().chain(plan.untested.drain(..)).collect();
            for name in &plan.unknown_peers {
                self.peer_nodes.iter().for_each(|nodes| nodes.want(name));
            }
            let peers = (plan.peer_endpoints != self.peer_endpoints).then(|| {
                self.peer_endpoints.clone_from(&plan.peer_endpoints);
                Observation::PeerEndpoints(plan.peer_endpoints.clone())
            });
            self.schedule =
                Some(Schedule::new(plan, self.options.rate, host::now(), self.schedule.as_ref()));
            (self.round_began, self.next_round) = (Instant::now(), None);
            let is_news = self.untested.replace(notes.clone()).as_ref() != Some(&notes);
            let untested = is_news.then_some(Observation::Untested(notes));
            return Ok(([afresh, untested, peers].into_iter().flatten().collect(), false));
        }
        let (Some(schedule), Some(sender)) = (&mut self.schedule, &self.sender) else {
            return Ok((Vec::new(), true));
        };
        schedule.poll(host::now()).into_iter().for_each(|request| sender.send(request));
        let is_done = schedule.is_done() && !is_held;
        self.next_round = match &self.rounds {
            _ if !is_done => None,
            Rounds::Until { limit, is_over }
                if self.began.elapsed() + BETWEEN_ROUNDS < *limit
                    && !is_over(&engine.verdict()) =>
            {
                Some(Instant::now() + BETWEEN_ROUNDS)
            }
            Rounds::Every(interval) => Some(self.round_began + *interval),
            Rounds::One | Rounds::Until { .. } => None,
        };
        Ok((Vec::new(), is_done && self.next_round.is_none()))
    }
}
