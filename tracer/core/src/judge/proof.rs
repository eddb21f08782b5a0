//! What missing events do to a failure. They may keep one from being proven, but never undo a proof.

use super::Judgement;
use crate::{
    facts::{Diagnosis, Note},
    flows::{Failure, Flow, Path},
    model::{
        cause::{Scope, Sign},
        query::Query,
        report::Outcome,
    },
    rules::{self, Case},
    world::{GapKind, World},
};

/// Whether a failure holds although events may be missing.
pub enum Proof {
    Stands(Option<Diagnosis>),
    Missing,
}

/// Diagnoses a failure. One that rests on silence alone needs a time without any gap.
pub fn despite_gaps(case: &Case<'_>) -> Result<Proof, Query> {
    let rests_on_silence = match case.failure {
        Failure::Silent | Failure::NeverSent => true,
        Failure::Lookup => case.flow.lookup_error().is_none(),
        Failure::Refused | Failure::Untranslated | Failure::Stalled(_) | Failure::Reset => false,
    };
    let is_in_doubt = rests_on_silence && case.loss().is_none();
    let gap = is_in_doubt.then(|| case.flow.silence_gap(case.world)).flatten();
    let diagnosis = rules::diagnose(case)?;
    let shows_in_path = |diagnosis: &Diagnosis| diagnosis.cause.traits().sign == Sign::Path;
    Ok(match gap.filter(|_| !diagnosis.as_ref().is_some_and(shows_in_path)) {
        None => Proof::Stands(diagnosis),
        // Such records are mostly of a later release's kinds, which say nothing of replies.
        Some(GapKind::Unreadable) => Proof::Stands(
            diagnosis.map(|found| found.certain(false).notes([Note::UnreadableRecords])),
        ),
        Some(GapKind::Unrecorded | GapKind::Lost) => Proof::Missing,
    })
}

impl Judgement {
    /// Whether this failure has its cause, and `later` says less only because events are missing.
    pub fn outlasts(&self, later: &Self, flow: &Flow, world: &World) -> bool {
        let Some(proof) = self.diagnosis.as_ref().filter(|_| world.gaps.any_since(flow.started))
        else {
            return false;
        };
        match (later.report.outcome, &later.diagnosis) {
            (Outcome::Pending | Outcome::Sent, _) => true,
            // The end of a stall shows only in retransmissions that do not come.
            (Outcome::Delivered, _) if self.report.outcome == Outcome::Stalled => {
                world.gaps.any_since(flow.last_seen) && !flow.is_closed()
            }
            (Outcome::Delivered, _) => {
                let answered = flow.last_answer().map(Path::started).max(flow.established);
                !flow.is_seen_to_work() || answered.is_some_and(|time| time < self.failing_since)
            }
            (_, Some(new)) if new.is_contradicted || later.excuse.is_some() => false,
            (_, Some(new)) => {
                (new.scope == Scope::Unknown && proof.scope != Scope::Unknown)
                    || (new.cause == proof.cause && proof.certain && !new.certain)
            }
            (_, None) => false,
        }
    }
}
