//! Finds what a netfilter drop rule is there for.

use super::ALL;
use crate::model::firewall::{Condition, Suspect};

/// What a drop rule is there for. If datapaths disagree, the earlier purpose is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// It drops what conntrack finds invalid.
    InvalidState,
    Policy,
    /// A proxy rejects a Service that has no endpoints.
    NothingToServe,
    /// A proxy rejects an address or port that it has no rule for.
    UnknownService,
    Other,
}

impl Purpose {
    pub fn of(suspect: &Suspect<'_>) -> Self {
        let is_invalid =
            |condition: &Condition| *condition == Condition::State(vec!["invalid".into()]);
        if suspect.is_default {
            Self::Other
        } else if suspect.rule.conditions.iter().any(is_invalid) {
            Self::InvalidState
        } else {
            let known = ALL.iter().filter_map(|datapath| (datapath.rule_purpose)(suspect));
            known.min().unwrap_or(Self::Other)
        }
    }

    /// [`Self::Policy`], if the name of the rule's chain holds one of `names`.
    pub(super) fn policy_in(suspect: &Suspect<'_>, names: &[&str]) -> Option<Self> {
        super::contains_any(suspect.chain, names).then_some(Self::Policy)
    }
}
