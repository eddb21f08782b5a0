//! Counts each DNS lookup once, as its flow is reviewed.

use std::time::Duration;

use super::{Intake, RowKey, RowNames, TrafficTally, intake::uplink_queries};
use crate::{
    flows::{Flow, Lookup, PATIENCE},
    model::{
        observation::RepeatedLookups,
        query::Query,
        traffic::{Lookups, Sums, add},
    },
    world::World,
};

/// The times after which a query with the same id, from another socket, is the same lookup again.
const RETRY_AFTER: std::ops::Range<Duration> = Duration::from_millis(500)..Duration::from_secs(20);

/// How much of a lookup has been counted.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct Counted {
    sends: u32,
    is_overdue: bool,
    is_answered: bool,
    /// The queries that count as lost.
    lost: u32,
}

impl Intake {
    /// Finds the lookups of a flow that an earlier socket had asked in vain.
    pub fn link_retries(&mut self, flow: &mut Flow) {
        for lookup in flow.lookups.iter_mut().filter(|lookup| lookup.counted.sends == 0) {
            let key = (flow.asked.src.ip(), flow.asked.dst, lookup.id);
            lookup.first_asked = self.open_lookups.get(&key).and_then(|(time, by)| {
                (*by != flow.id && RETRY_AFTER.contains(&(lookup.sent - *time))).then_some(*time)
            });
        }
    }

    /// Adds what is new in a flow's lookups to a tally. Gives the queries for the evidence of a loss.
    pub fn take_lookups(
        &mut self,
        flow: &mut Flow,
        (key, names): &(RowKey, RowNames),
        world: &mut World,
        to: &mut TrafficTally,
    ) -> Vec<Query> {
        let (mut new, mut queries, mut has_loss) = (Sums::default(), 0, false);
        let has_drop = flow.paths.iter().any(|path| path.fatal_drop().is_some());
        for at in 0..flow.lookups.len() {
            let (lookup, kind) = (flow.lookups[at], flow.query_kind(at));
            let counted = lookup.count(has_drop, world, &mut new);
            let (before, open) = (lookup.counted, (flow.asked.src.ip(), flow.asked.dst, lookup.id));
            queries += u64::from(counted.sends - before.sends);
            if counted.is_answered && !before.is_answered {
                self.open_lookups.remove(&open);
                world
                    .history
                    .traffic
                    .note_answer(kind, lookup.answer.map_or(lookup.sent, |(at, _)| at));
                has_loss |= !has_drop && lookup.was_lost();
            } else if counted.is_overdue && !before.is_overdue {
                world.history.traffic.note_silence(kind);
            } else if before.sends == 0 {
                self.open_lookups.insert(open, (lookup.began(), flow.id));
            }
            flow.lookups[at].counted = counted;
        }
        if let Some(remote) = names.remote.clone().filter(|_| has_loss) {
            world.history.traffic.note_loss(remote, world.now);
        }
        if new.measures.to_server.lost > 0 {
            new.measures.to_server.note_lossy(flow.id.0 as u32);
        }
        if (queries == 0 && new == Sums::default()) || !flow.interest.counts() {
            return Vec::new();
        }
        self.lately.merge(&new);
        if let Some(row) = flow.is_in_view(world).then(|| to.row(key, names)).flatten() {
            row.sums.merge(&new);
            row.queries += queries;
        }
        let evidence = uplink_queries(world).filter(|_| has_loss && world.has_traffic).collect();
        self.due(evidence, world.now)
    }

    /// Adds lookups that went just as a flow's did. `is_answered` says whether its answer arrived.
    pub fn take_repeated_lookups(
        &mut self,
        flow: &Flow,
        repeated: &RepeatedLookups,
        is_answered: bool,
        world: &mut World,
        to: &mut TrafficTally,
    ) {
        // They show that the resolver still answers, so that a lone silence is taken for a loss.
        for at in (0..flow.lookups.len()).filter(|_| is_answered) {
            world.history.traffic.note_answer(flow.query_kind(at), world.now);
            world.history.resolvers.extend_to(flow.destination().ip(), world.now);
        }
        let (count, mut new) = (repeated.delays.count(), Sums::default());
        new.lookups = match is_answered {
            _ if !flow.interest.counts() => return,
            true => Lookups {
                count,
                delays: repeated.delays.clone(),
                codes: repeated.codes.clone(),
                ..Lookups::default()
            },
            false => Lookups { count, overdue: count, ..Lookups::default() },
        };
        self.lately.merge(&new);
        let (key, names) = self.row_of(flow, flow.destination(), world);
        if let Some(row) = flow.is_in_view(world).then(|| to.row(&key, &names)).flatten() {
            row.sums.merge(&new);
            add(&mut row.queries, count);
        }
    }
}

impl Lookup {
    /// Adds what has not been counted of it to `sums`, and gives how much now has.
    fn count(&self, has_drop: bool, world: &World, sums: &mut Sums) -> Counted {
        let (mut counted, lookups) = (self.counted, &mut sums.lookups);
        let is_retry = self.first_asked.is_some();
        lookups.count += u64::from(counted.sends == 0 && !is_retry);
        lookups.resent += u64::from(match is_retry {
            true => counted.sends == 0,
            false => counted.sends < 2 && self.sends > 1,
        });
        counted.sends = self.sends;
        match self.answer {
            None if !counted.is_overdue && world.now - self.sent >= PATIENCE => {
                counted.is_overdue = true;
                lookups.overdue += u64::from(!is_retry);
            }
            Some((time, code)) if !counted.is_answered => {
                counted.is_answered = true;
                counted.lost = if self.was_lost() && !has_drop { self.sends - 1 } else { 0 };
                sums.measures.to_server.lost += u64::from(counted.lost);
                lookups.answered_late += u64::from(counted.is_overdue || is_retry);
                lookups.delays.add(time - self.began());
                *lookups.codes.entry(code).or_default() += 1;
            }
            Some(_) if self.is_answered_twice => {
                lookups.answered_twice += u64::from(std::mem::take(&mut counted.lost));
            }
            _ => {}
        }
        counted
    }
}
