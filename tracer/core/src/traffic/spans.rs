//! Judges a monitor's recording window by window, as the monitor did.
//!
//! A replay's verdict covers the whole recording. A backend that was slow for one minute of an hour
//! would not show in those sums.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::{TrafficFinding, TrafficTally};
use crate::{
    judge::Judgement,
    model::{cause::Cause, net::Time},
    world::World,
};

/// The number of times that the sums are judged in one window's length.
const STEPS: u32 = 20;
const MOST_FINDINGS: usize = 4096;

pub struct Spans {
    window: Duration,
    /// The traffic of each step in the window, with its start.
    steps: VecDeque<(Time, TrafficTally)>,
    /// Each finding that any window had, as it was at its largest.
    found: BTreeMap<(Cause, String), TrafficFinding>,
}

impl Spans {
    pub fn new(window: Duration) -> Self {
        Self { window, steps: VecDeque::new(), found: BTreeMap::new() }
    }

    pub fn add(&mut self, traffic: &TrafficTally, world: &World) {
        match self.steps.back_mut().filter(|(start, _)| world.now - *start < self.window / STEPS) {
            Some((_, step)) => step.merge(traffic),
            None => {
                self.found = self.with_last_window(world);
                self.steps.retain(|(start, _)| world.now - *start < self.window);
                self.steps.push_back((world.now, traffic.clone()));
            }
        }
    }

    /// Takes a flow that failed of a lost lookup. That is known only some time after its traffic.
    pub fn add_lost_flow(&mut self, judgement: &Judgement) {
        let step = self.steps.iter_mut().rfind(|(start, _)| *start <= judgement.at);
        step.into_iter().for_each(|(_, step)| step.add_lost_flow(judgement));
    }

    pub fn findings(&self, world: &World) -> Vec<TrafficFinding> {
        self.with_last_window(world).into_values().collect()
    }

    fn with_last_window(&self, world: &World) -> BTreeMap<(Cause, String), TrafficFinding> {
        let (mut window, mut found) = (TrafficTally::default(), self.found.clone());
        self.steps.iter().for_each(|(_, step)| window.merge(step));
        let starts = self.steps.front().zip(self.steps.back());
        let span = starts.map(|((first, _), (last, _))| (*first, *last + self.window / STEPS));
        for mut new in window.findings(world) {
            let key = (new.finding.cause, new.finding.subject());
            new.first_window = found.get(&key).map_or(span, |old| old.first_window);
            let is_larger = |old: &TrafficFinding| new.finding.count >= old.finding.count;
            if found.get(&key).map_or(found.len() < MOST_FINDINGS, is_larger) {
                found.insert(key, new);
            }
        }
        found
    }
}
