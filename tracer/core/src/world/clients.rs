//! When each client's flows to one Service address worked, and when they failed.

use std::{net::IpAddr, net::SocketAddr, time::Duration};

use super::history::Span;
use crate::{
    flows::Client,
    model::{net::Time, service::Name},
};

/// The most clients that are kept for one address.
const CLIENTS_KEPT: usize = 8;
const SPANS_KEPT: usize = 32;
/// Times that are closer than this are kept as one span.
const RESOLUTION: Duration = Duration::from_millis(250);

/// A set of times. They may be added in any order, and more than once.
#[derive(Default)]
pub struct Timeline(Vec<Span>);

impl Timeline {
    pub fn add(&mut self, time: Time) {
        let at = self.0.partition_point(|span| span.last + RESOLUTION < time);
        match self.0.get_mut(at).filter(|span| span.first <= time + RESOLUTION) {
            Some(span) => (span.first, span.last) = (span.first.min(time), span.last.max(time)),
            None => self.0.insert(at, Span { first: time, last: time }),
        }
        self.0.drain(..self.0.len().saturating_sub(SPANS_KEPT));
    }

    /// The earliest time from `start` on.
    pub fn first_from(&self, start: Time) -> Option<Time> {
        self.0.iter().find(|span| span.last >= start).map(|span| span.first.max(start))
    }

    pub fn any_between(&self, start: Time, end: Time) -> bool {
        self.first_from(start).is_some_and(|time| time <= end)
    }

    pub fn last(&self) -> Option<Time> {
        self.0.last().map(|span| span.last)
    }
}

/// What can differ between two clients' flows to one address.
#[derive(Clone, Debug)]
pub struct ClientTraits {
    pub client: Client,
    pub pod: Option<Name>,
    pub source: IpAddr,
    /// The mark that its packet had at the last hook.
    pub mark: u32,
    pub backend: Option<SocketAddr>,
}

/// One client's flows to one address, by the times at which they began.
pub struct ClientResults {
    /// Those of its latest success, or of a failure if it has had none.
    pub traits: ClientTraits,
    pub successes: Timeline,
    pub failures: Timeline,
}

/// The clients of one address.
#[derive(Default)]
pub struct Clients(Vec<ClientResults>);

impl Clients {
    pub fn add(&mut self, traits: ClientTraits, started: Time, succeeded: bool) {
        let known = self.0.iter().position(|known| known.traits.client == traits.client);
        let at = known.unwrap_or_else(|| {
            self.make_room();
            let (successes, failures) = Default::default();
            self.0.push(ClientResults { traits: traits.clone(), successes, failures });
            self.0.len() - 1
        });
        let results = &mut self.0[at];
        if succeeded {
            results.traits = traits;
            results.successes.add(started);
        } else {
            results.failures.add(started);
        }
    }

    /// Forgets the client that has been idle the longest. The latest that succeeded is always kept.
    fn make_room(&mut self) {
        if self.0.len() >= CLIENTS_KEPT {
            self.0.sort_by_key(|results| results.successes.last());
            let others = &mut self.0[..CLIENTS_KEPT - 1];
            others.sort_by_key(|results| results.successes.last().max(results.failures.last()));
            self.0.remove(0);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &ClientResults> + Clone {
        self.0.iter()
    }

    pub fn of(&self, client: Client) -> Option<&ClientResults> {
        self.iter().find(|results| results.traits.client == client)
    }
}
