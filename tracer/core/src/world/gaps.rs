//! The periods of a run from which events are missing.
//!
//! Silence in such a period proves nothing. Silence before or after it proves as much as ever.

use std::{collections::VecDeque, time::Duration};

use crate::model::net::Time;

/// Past this many, the two oldest are joined into one.
const MOST_KEPT: usize = 1024;

/// Why events are missing. The first is the least likely to hide a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GapKind {
    /// The recording has records here that this version cannot read.
    Unreadable,
    /// Nothing was recorded, or a file of the recording is missing.
    Unrecorded,
    /// A ring or table in the kernel was full.
    Lost,
}

#[derive(Clone, Copy, Debug)]
pub struct Gap {
    pub kind: GapKind,
    pub from: Time,
    pub until: Time,
}

/// Oldest first.
#[derive(Default)]
pub struct Gaps(VecDeque<Gap>);

impl Gaps {
    pub fn add(&mut self, gap: Gap) {
        match self.0.back_mut() {
            Some(last) if last.kind == gap.kind && gap.from <= last.until => last.join(gap),
            _ => self.0.push_back(gap),
        }
        if self.0.len() > MOST_KEPT
            && let Some(oldest) = self.0.pop_front()
        {
            self.0[0].join(oldest);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Gap> {
        self.0.iter()
    }

    /// Whether events may be missing from any part of the time from `start` on.
    pub fn any_since(&self, start: Time) -> bool {
        self.0.back().is_some_and(|gap| gap.until >= start)
    }

    /// The worst kind of gap that leaves no unbroken `length` of time between `from` and `until`.
    pub fn breaking(&self, from: Time, until: Time, length: Duration) -> Option<GapKind> {
        let breaks = |least: GapKind| {
            let mut unbroken_since = from;
            let within = |gap: &&Gap| gap.kind >= least && gap.from <= until && from <= gap.until;
            for gap in self.0.iter().filter(within) {
                if gap.from - unbroken_since >= length {
                    return false;
                }
                unbroken_since = unbroken_since.max(gap.until);
            }
            unbroken_since > from && until - unbroken_since < length
        };
        [GapKind::Lost, GapKind::Unrecorded, GapKind::Unreadable].into_iter().find(|k| breaks(*k))
    }
}

impl Gap {
    fn join(&mut self, other: Self) {
        self.kind = self.kind.max(other.kind);
        (self.from, self.until) = (self.from.min(other.from), self.until.max(other.until));
    }
}
