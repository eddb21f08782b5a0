//! The time that a proxy takes to catch up with a change to a Service.
//!
//! Only the change that would explain a failure excuses it. Otherwise a Service whose endpoints
//! change all the time could never be found broken.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use itertools::Itertools;

use crate::model::{
    net::{Family, Protocol, Time},
    service::{
        Endpoint, EndpointDetails, EndpointState, LastChanges, Name, Service, ServiceDetails,
    },
};
use crate::recent::Recent;

/// The lag of a run that does not say what it allowed.
const UNSTATED_LAG: Duration = Duration::from_secs(5);
/// The longest time by which a proxy may learn of a change before viptrace does.
const PROXY_LEAD: Duration = Duration::from_secs(5);
/// Objects' timestamps are rounded down to this.
const SECOND: Duration = Duration::from_secs(1);
/// kube-proxy waits up to this long before it tries the API again.
const AFTER_OUTAGE: Duration = Duration::from_secs(30);
/// Conntrack keeps an unanswered connection for two minutes, and the flow is judged for one more.
const REMEMBERED: Duration = Duration::from_secs(240);
const CHANGES_KEPT: usize = 16;

#[derive(Default)]
pub struct Lag {
    /// The time that the user allows a proxy.
    pub stated: Option<Duration>,
    /// When a Service came, went, or came to need other rules than for its choice of endpoint.
    rules_changed: Recent<Name, Vec<Time>>,
    /// When an address, or with None any address, stopped being one of a Service's endpoints.
    delisted: Recent<(Name, Option<IpAddr>), Time>,
    /// When anything about one of a Service's endpoints last changed.
    endpoint_changed: Recent<(Name, IpAddr), Time>,
    /// When one part of a Service changed just before the run. Only a timestamp shows that, and it
    /// does not say what the change was.
    stamped: Recent<(Name, Part), Time>,
    /// When one of a Service's endpoints was seen to become ready.
    arrived: Recent<(Name, IpAddr), Time>,
    /// When one stopped being ready.
    departed: Recent<(Name, IpAddr), Time>,
    /// When the API last came back.
    pub resumed: Option<Time>,
}

/// The objects that describe a Service.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Service,
    Endpoints,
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
    pub fn allowed(&self) -> Duration {
        self.stated.unwrap_or(UNSTATED_LAG)
    }

    /// Notes the recent changes that a Service's own timestamps tell of. `start` is when the run
    /// began, and `wall_clock` is the same moment since the Unix epoch.
    pub fn note_timestamps(&mut self, service: &Service, start: Time, wall_clock: Duration) {
        let LastChanges { service: own, endpoints } = service.details.changed;
        // The API Service is older than any proxy, whose first rules include it.
        let own = own.filter(|_| !service.name.is_api_service());
        for (part, stamp) in [(Part::Service, own), (Part::Endpoints, endpoints)] {
            let Some(stamp) = stamp.map(|stamp| Duration::from_secs(stamp) + SECOND) else {
                continue;
            };
            if stamp + self.allowed() > wall_clock {
                let time = (start + stamp.saturating_sub(wall_clock))
                    .before(wall_clock.saturating_sub(stamp));
                self.stamped.insert((service.name.clone(), part), time);
            }
        }
    }

    pub fn note(&mut self, old: Option<&Service>, new: Option<&Service>, node: &str, now: Time) {
        let Some(name) = old.or(new).map(|service| &service.name).filter(|_| old != new) else {
            return;
        };
        let bare = |service: &Service| {
            let details =
                ServiceDetails { changed: LastChanges::default(), ..service.details.clone() };
            Service { endpoints: None, details, ..service.clone() }
        };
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
        // Where near endpoints are preferred, a change to one can bring all the others into use.
        let has_hints = |service: &Service| {
            let mut details =
                service.endpoints.iter().flatten().filter_map(|e| e.details.as_deref());
            service.details.prefers_near || details.any(EndpointDetails::has_hints)
        };
        let moves_all = old.into_iter().chain(new).any(has_hints);
        let knew_endpoints = old.is_none_or(|old| old.endpoints.is_some());
        let is_ready = |all: &Vec<&Endpoint>| all.iter().any(|it| it.state == EndpointState::Ready);
        let [old, new] = [old, new].map(|service| {
            let listed = service.and_then(|service| service.endpoints.as_ref());
            listed.into_iter().flatten().into_group_map_by(|endpoint| endpoint.address.ip())
        });
        for ip in old.keys().chain(new.keys()).filter(|ip| moves_all || old.get(ip) != new.get(ip))
        {
            self.endpoint_changed.insert((name.clone(), *ip), now);
            match [&old, &new].map(|listed| listed.get(ip).is_some_and(is_ready)) {
                [false, true] if knew_endpoints => self.arrived.insert((name.clone(), *ip), now),
                [true, false] => self.departed.insert((name.clone(), *ip), now),
                _ => {}
            }
            if !new.contains_key(ip) {
                self.delisted.insert((name.clone(), Some(*ip)), now);
                self.delisted.insert((name.clone(), None), now);
            }
        }
    }

    /// Whether a proxy may not yet have applied, at `time`, a change that was seen at `changed`.
    fn may_be_unapplied(&self, changed: Time, time: Time) -> bool {
        let after_outage = Some(changed) == self.resumed;
        time - changed < self.allowed().max(AFTER_OUTAGE * after_outage.into())
    }

    /// Whether a timestamp says that this part of a Service changed shortly before `time`. One that
    /// is far in the future says only that the clocks differ.
    pub fn was_stamped(&self, service: &Name, part: Part, time: Time) -> bool {
        self.stamped.get(&(service.clone(), part)).is_some_and(|changed| {
            self.may_be_unapplied(*changed, time) && *changed - time < PROXY_LEAD
        })
    }

    pub fn needed_new_rules(&self, service: &Name, time: Time) -> bool {
        let near =
            |changed: &Time| self.may_be_unapplied(*changed, time) && *changed - time < PROXY_LEAD;
        self.rules_changed.get(service).is_some_and(|times| times.iter().any(near))
            || self.was_stamped(service, Part::Service, time)
    }

    /// Whether a proxy may still have taken `backend` for an endpoint at `time`.
    pub fn was_listed(&self, service: &Name, backend: Option<IpAddr>, time: Time) -> bool {
        // What was listed while the API was away is not known.
        let gone = self.delisted.get(&(service.clone(), backend)).copied();
        self.resumed.into_iter().chain(gone).any(|changed| self.may_be_unapplied(changed, time))
            || self.was_stamped(service, Part::Endpoints, time)
    }

    /// Whether a node may not yet have learnt of one of a Service's endpoints at `time`.
    pub fn has_new_endpoint(&self, service: &Name, ip: IpAddr, time: Time) -> bool {
        let changed = self.endpoint_changed.get(&(service.clone(), ip));
        changed.is_some_and(|changed| self.may_be_unapplied(*changed, time))
            || self.was_stamped(service, Part::Endpoints, time)
    }

    /// Whether rules that were read at `time` may differ from a Service as it is now, in this
    /// backend or else in a frontend, only because of a change.
    pub fn explains(&self, service: &Name, backend: Option<IpAddr>, time: Time) -> bool {
        let shape = self.rules_changed.get(service).and_then(|times| times.last());
        let endpoint = backend.and_then(|ip| self.endpoint_changed.get(&(service.clone(), ip)));
        let mut changes = [shape, endpoint, self.resumed.as_ref()].into_iter().flatten();
        changes.any(|changed| self.may_be_unapplied(*changed, time))
            || [Part::Service, Part::Endpoints]
                .iter()
                .any(|part| self.was_stamped(service, *part, time))
    }

    /// Whether `backend` was an endpoint so lately that conntrack may still hold it.
    pub fn is_remembered(&self, service: &Name, backend: Option<IpAddr>) -> bool {
        self.delisted.contains(&(service.clone(), backend))
    }

    /// When a backend became ready, if that was during the run.
    pub fn arrival(&self, service: &Name, backend: IpAddr) -> Option<Time> {
        self.arrived.get(&(service.clone(), backend)).copied()
    }

    /// When a backend stopped being ready, if that was lately.
    pub fn departure(&self, service: &Name, backend: IpAddr) -> Option<Time> {
        self.departed.get(&(service.clone(), backend)).copied()
    }

    pub fn age(&mut self, now: Time, warm_up: Duration) {
        self.arrived.retain(|_, time| now - *time < warm_up);
        let (lag, kept) = (self.allowed(), self.allowed() + REMEMBERED);
        self.rules_changed.retain(|_, times| times.last().is_some_and(|time| now - *time < kept));
        self.delisted.retain(|_, time| now - *time < kept);
        self.endpoint_changed.retain(|_, time| now - *time < lag + AFTER_OUTAGE);
        self.departed.retain(|_, time| now - *time < lag + AFTER_OUTAGE);
        self.stamped.retain(|_, time| now - *time < kept);
    }
}
