//! Compares a failed flow with the other flows to its address.

use std::time::Duration;

use super::Case;
use crate::{
    facts::{
        Place,
        contrast::{Caller, Contrast},
    },
    flows::{Client, PATIENCE, Path},
    model::net::Time,
    world::{ClientResults, ClientTraits, Clients},
};

/// The time within which a change to the node's rules is unlikely to fall between two flows.
pub const MOMENT: Duration = Duration::from_millis(500);
/// The time for which another client's success speaks against a failure, unless a change shows.
pub const LATELY: Duration = Duration::from_secs(10);

impl<'a> Case<'a> {
    fn clients(&self) -> Option<&'a Clients> {
        self.world.history.clients.get(&(self.flow.proto(), self.flow.asked.dst))
    }

    fn last_sent(&self) -> Time {
        self.flow.requests().next_back().map_or(self.flow.started, Path::started)
    }

    /// Finds a flow to the same address that worked within `reach` of this one.
    pub fn contrast(&self, reach: Duration) -> Option<Contrast> {
        let (flow, clients) = (self.flow, self.clients()?);
        let (start, end, own) = (flow.started, self.last_sent(), clients.of(flow.client));
        let (from, until) = (start.before(reach), end + reach);
        let name = flow.target.service().map(|service| &service.name);
        if name.is_some_and(|name| self.world.lag.needed_new_rules(name, start)) {
            return None;
        }
        // If this client worked then too, the difference is in the time and not in the client.
        let worked = |from, until| own.is_some_and(|own| own.successes.any_between(from, until));
        let differs = |other: &&ClientResults| {
            let before = other.successes.any_between(from, start)
                && !worked(start.before(LATELY), start)
                && !other.failures.any_between(from, end + PATIENCE);
            let after = other.successes.any_between(start, until)
                && !worked(start, end + LATELY)
                && !other.failures.any_between(start.before(PATIENCE), until);
            let around = other.successes.any_between(start.before(MOMENT), start)
                && other.successes.any_between(start, start + MOMENT);
            // A proxy has separate rules for arrivals, which may well be missing alone.
            let is_alike =
                (other.traits.client == Client::External) == (flow.client == Client::External);
            is_alike && (around || (other.traits.client != flow.client && (before || after)))
        };
        let working = &clients.iter().find(differs)?.traits;
        Some(Contrast {
            failing: self.caller(&flow.client_traits()),
            working: self.caller(working),
            is_same_client: working.client == flow.client,
            backend: working.backend,
        })
    }

    /// Finds a client whose new flows work while this flow goes on failing. That is the flow's own
    /// client, unless the flow's conntrack entry is known to be old.
    pub fn client_whose_new_flows_work(&self) -> Option<&'a ClientTraits> {
        let (flow, clients) = (self.flow, self.clients()?);
        let own = clients.of(flow.client);
        let (since, margin) =
            if flow.has_old_entry() { (Time(0), Duration::ZERO) } else { (flow.started, MOMENT) };
        let works = |results: &&ClientResults| {
            let is_own = results.traits.client == flow.client;
            let Some(first) = results.successes.first_from(since) else { return false };
            let unbroken_since = results.successes.last().filter(|_| is_own).unwrap_or(Time(0));
            (is_own || flow.has_old_entry())
                && self.last_sent() > first + margin
                && own.is_none_or(|own| own.failures.first_from(unbroken_since).is_none())
        };
        own.into_iter().chain(clients.iter()).find(works).map(|results| &results.traits)
    }

    fn caller(&self, traits: &ClientTraits) -> Caller {
        let link = traits.client.link().map(|link| self.world.host.link_name(link));
        let place = match traits.client {
            Client::Host => Some(self.place(self.node_netns())),
            Client::Pod { .. } => {
                let by_link = link.clone().map(|link| Place::PodBehind(link, None));
                traits.pod.clone().map(|pod| Place::Pod(pod, None)).or(by_link)
            }
            Client::External => None,
        };
        Caller { place, source: traits.source, link, mark: traits.mark }
    }
}
