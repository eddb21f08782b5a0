//! The blind spots that could hide a failure. While there is one, the node is not called healthy.

use std::{collections::BTreeMap, fmt, time::Duration};

use super::World;
use crate::model::{
    host::Host,
    net::{IfIndex, Time},
    observation::Hook,
};

/// The time that a new pod's namespace may take to be found.
const POD_STARTS_IN: Duration = Duration::from_secs(5);
/// An impairment that lasts is repeated sooner than this.
const REPEATED_WITHIN: Duration = Duration::from_secs(5);

pub enum BlindSpot<'a> {
    HookOff(Hook),
    /// The number of pods whose namespaces cannot be entered.
    HiddenPods(usize),
    /// What a source has said that it cannot see.
    Impaired(&'a str),
}

impl fmt::Display for BlindSpot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HookOff(hook) => write!(f, "the {hook} hook is off, which could hide a failure"),
            Self::HiddenPods(count) => write!(
                f,
                "the namespaces of {count} pods cannot be entered: use hostPID, or mount the node's /run/netns"
            ),
            Self::Impaired(what) => {
                write!(f, "a failure could be hidden, since this is not seen: {what}")
            }
        }
    }
}

#[derive(Default)]
pub struct Impairments {
    /// The latest one that a source has reported, and when.
    latest: Option<(String, Time)>,
    /// The pod interfaces whose namespace is unknown, each with the time from which that counts.
    hidden_pods: BTreeMap<IfIndex, Time>,
}

impl Impairments {
    pub fn report(&mut self, sentence: String, now: Time) {
        self.latest = Some((sentence, now));
    }

    /// Forgets an impairment that has ended.
    pub fn begin_round(&mut self, now: Time) {
        self.latest.take_if(|(_, time)| now - *time > REPEATED_WITHIN);
    }

    /// `changed` is None for the state at the start of the run.
    pub fn review_pods(&mut self, host: &Host, changed: Option<Time>) {
        let hidden = host.pod_links().filter(|l| l.carrier && !host.pods.contains_key(&l.index));
        let counts_from = changed.map_or(Time(0), |time| time + POD_STARTS_IN);
        let since = |link| self.hidden_pods.get(&link).copied().unwrap_or(counts_from);
        self.hidden_pods = hidden.map(|link| (link.index, since(link.index))).collect();
    }
}

impl World {
    /// The worst blind spot that there is now, or that was reported from `start` on.
    pub fn blind_spot(&self, start: Time) -> Option<BlindSpot<'_>> {
        let Impairments { latest, hidden_pods } = &self.impairments;
        let reported = latest.as_ref().filter(|(_, time)| *time >= start);
        let hook = [Hook::Tc, Hook::Drop].into_iter().find(|hook| !self.hooks.contains(hook));
        let hidden = hidden_pods.values().filter(|since| **since <= self.now).count();
        (reported.map(|(sentence, _)| BlindSpot::Impaired(sentence)))
            .or(hook.map(BlindSpot::HookOff))
            .or((hidden > 0).then_some(BlindSpot::HiddenPods(hidden)))
    }
}
