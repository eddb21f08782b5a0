//! The few seconds that a proxy takes to catch up with a change to a Service.
//!
//! Only the change that would explain a failure excuses it. Otherwise a Service whose endpoints
//! change all the time could never be found broken.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use crate::model::{
    net::{Family, Protocol, Time},
    service::{EndpointState, Name, Service},
};
use crate::recent::Recent;

const LAG: Duration = Duration::from_secs(5);
/// kube-proxy waits up to this long before it tries the API again.
const AFTER_OUTAGE: Duration = Duration::from_secs(30);
/// Conntrack keeps an unanswered connection for two minutes, and the flow is judged for one more.
const REMEMBERED: Duration = Duration::from_secs(240);
const CHANGES_KEPT: usize = 16;

#[derive(Default)]
pub struct Lag {
    /// When a Service came, went, or came to need other rules than for its choice of endpoint.
    rules_changed: Recent<Name, Vec<Time>>,
    /// When an address, or with None any address, stopped being one of a Service's endpoints.
    delisted: Recent<(Name, Option<IpAddr>), Time>,
    /// When the API last came back.
    pub resumed: Option<Time>,
}

/// The ports that have an endpoint to go to, and under a `Local` policy whether it is on `node`.
fn served<'a>(service: &'a Service, node: &str) -> BTreeSet<(&'a str, Protocol, Family, bool)> {
    let local = service.internal_local || service.external_local;
    let usable = service.endpoints.iter().flatten().filter(|e| e.state != EndpointState::NotReady);
    usable
        .map(|endpoint| {
            let here = local && endpoint.node.as_deref() == Some(node);
            (&*endpoint.port_name, endpoint.proto, Family::of(endpoint.address.ip()), here)
        })
        .collect()
}

impl Lag {
    pub fn note(&mut self, old: Option<&Service>, new: Option<&Service>, node: &str, now: Time) {
        let Some(name) = old.or(new).map(|service| &service.name).filter(|_| old != new) else {
            return;
        };
        let bare = |service: &Service| Service { endpoints: None, ..service.clone() };
        let same_shape = old.zip(new).is_some_and(|(old, new)| {
            let unknown = old.endpoints.is_none() || new.endpoints.is_none();
            bare(old) == bare(new) && (unknown || served(old, node) == served(new, node))
        });
        if !same_shape {
            let mut times = self.rules_changed.remove(name).unwrap_or_default();
            times.drain(..times.len().saturating_sub(CHANGES_KEPT - 1));
            times.push(now);
            self.rules_changed.insert(name.clone(), times);
        }
        let addresses = |service: Option<&Service>| -> BTreeSet<IpAddr> {
            let listed = service.and_then(|service| service.endpoints.as_ref());
            listed.into_iter().flatten().map(|endpoint| endpoint.address.ip()).collect()
        };
        for ip in addresses(old).difference(&addresses(new)) {
            self.delisted.insert((name.clone(), Some(*ip)), now);
            self.delisted.insert((name.clone(), None), now);
        }
    }

    pub fn needed_new_rules(&self, service: &Name, time: Time) -> bool {
        let lag = |changed: Time| if Some(changed) == self.resumed { AFTER_OUTAGE } else { LAG };
        let near = |changed: &Time| time - *changed < lag(*changed) && *changed - time < LAG;
        self.rules_changed.get(service).is_some_and(|times| times.iter().any(near))
    }

    /// Whether a proxy may still have taken `backend` for an endpoint at `time`.
    pub fn was_listed(&self, service: &Name, backend: Option<IpAddr>, time: Time) -> bool {
        // What was listed while the API was away is not known.
        self.resumed.is_some_and(|back| time - back < AFTER_OUTAGE)
            || self.delisted.get(&(service.clone(), backend)).is_some_and(|gone| time - *gone < LAG)
    }

    /// Whether `backend` was an endpoint so lately that conntrack may still hold it.
    pub fn is_remembered(&self, service: &Name, backend: Option<IpAddr>) -> bool {
        self.delisted.contains(&(service.clone(), backend))
    }

    pub fn age(&mut self, now: Time) {
        self.rules_changed
            .retain(|times| times.last().is_some_and(|time| now - *time < REMEMBERED));
        self.delisted.retain(|time| now - *time < REMEMBERED);
    }
}
