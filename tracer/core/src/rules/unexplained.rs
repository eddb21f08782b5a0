//! What is said of a failure that no rule explains.

use super::Case;
use crate::{
    facts::{
        Diagnosis,
        unexplained::{LastHop, Unexplained},
    },
    model::observation::ProbeResult,
};

pub fn unexplained(case: &Case<'_>) -> Diagnosis {
    let last_hop = case.furthest().and_then(|path| {
        let hop = path.hops().next_back()?;
        Some(LastHop {
            direction: path.direction,
            link: hop.interface().into(),
            is_egress: hop.is_egress(),
            tuple: hop.tuple(),
            is_fragment: path.is_fragmented(),
        })
    });
    let facts = Unexplained {
        flow: case.facts(),
        failure: case.failure,
        last_hop,
        drop: case.loss().map(|loss| case.drop_site(loss)),
        error: match &case.flow.probe_result {
            Some(ProbeResult::Failed(error)) => Some(error.clone()),
            Some(ProbeResult::Answered) | None => None,
        },
        lacks_endpoints: case.flow.target.is_virtual() && case.usable_endpoints().is_none(),
    };
    case.annotate(Diagnosis::of(facts).certain(false))
}
