//! Merges, caches and rate-limits the rules' queries.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use crate::{
    model::{
        net::{FlowId, Time},
        query::{Answer, Query},
    },
    world::World,
};

/// The time for which an answer is reused. No query is repeated sooner.
const FRESH: Duration = Duration::from_secs(1);
const MAX_PENDING: usize = 4096;

/// The answers that one flow's rules have used. They stay, so that fixing a fault later does not
/// change what it was.
pub type Answers = BTreeMap<Query, Arc<Answer>>;

/// The host's answer to one question.
#[derive(Debug)]
pub enum Reply<T> {
    Known(T),
    /// What was asked about does not exist.
    Absent,
    /// Why the host could not say. That is no evidence either way.
    Unavailable(String),
}

impl<T> Reply<T> {
    pub fn known(self) -> Option<T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }

    pub fn as_known(&self) -> Option<&T> {
        if let Self::Known(value) = self { Some(value) } else { None }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Reply<U> {
        match self {
            Self::Known(value) => Reply::Known(change(value)),
            Self::Absent => Reply::Absent,
            Self::Unavailable(why) => Reply::Unavailable(why),
        }
    }
}

/// What came of asking for an answer.
pub enum Asked {
    Answered(Arc<Answer>),
    /// The host must be asked.
    Send,
    /// It has been, and the flow is woken by the answer.
    Pending,
    /// The last answer is older than the flow, and it is too soon to ask again.
    NotBefore(Time),
}

#[derive(Default)]
pub struct Evidence {
    pending: BTreeMap<Query, (Time, BTreeSet<FlowId>)>,
    answered: BTreeMap<Query, Reading>,
}

struct Reading {
    asked: Time,
    expires: Time,
    answer: Arc<Answer>,
}

impl Evidence {
    /// Looks for an answer to a flow's query. `since` is when the flow began, since an older answer
    /// says nothing about it. It is None once the run has ended, and then any answer is used.
    pub fn ask(&mut self, query: &Query, flow: FlowId, since: Option<Time>, now: Time) -> Asked {
        if let Some(reading) = self.answered.get(query).filter(|reading| now < reading.expires) {
            return match since {
                Some(since) if reading.asked < since => Asked::NotBefore(reading.expires),
                _ => Asked::Answered(reading.answer.clone()),
            };
        }
        if let Some((_, waiting)) = self.pending.get_mut(query) {
            waiting.insert(flow);
            return Asked::Pending;
        }
        if self.pending.len() >= MAX_PENDING {
            return Asked::Answered(Arc::new(Answer::Unavailable(
                "too many queries at once".into(),
            )));
        }
        self.pending.insert(query.clone(), (now, [flow].into()));
        Asked::Send
    }

    pub fn is_awaited_by(&self, query: &Query, flow: FlowId) -> bool {
        self.pending.get(query).is_some_and(|(_, waiting)| waiting.contains(&flow))
    }

    /// Gives the flows that were waiting for it.
    pub fn answer(&mut self, query: Query, answer: Answer, world: &World) -> BTreeSet<FlowId> {
        let Some((asked, waiting)) = self.pending.remove(&query) else { return BTreeSet::new() };
        let now = world.now;
        // A monitor must not keep the node listing its rules for as long as a fault lasts.
        let is_costly = world.mode.is_monitor() && matches!(query, Query::Firewall(_));
        let rest =
            if is_costly { ((now - asked) * 10).clamp(3 * FRESH, 30 * FRESH) } else { FRESH };
        self.answered
            .insert(query, Reading { asked, expires: now + rest, answer: Arc::new(answer) });
        waiting
    }

    pub fn expire(&mut self, now: Time) {
        self.answered.retain(|_, reading| now < reading.expires);
    }

    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }
}
