//! Reads the files of one run as one stream, and says where something is missing from it.

use std::io::Read;

use anyhow::Result;
use tracer_core::model::{net::Time, observation::Observation};

use super::{preamble::Preamble, reader::Reader};

/// Passes on the observations of a run's files, which must be given in order.
pub struct Stream<F> {
    each: F,
    /// The node's state so far. Kept only if there are several files, of which one may be missing.
    state: Option<Preamble>,
    /// The time up to which the run has been read.
    time: Option<Time>,
    /// Records have been skipped since the last tick.
    has_skipped: bool,
    pub count: u64,
}

impl<F: FnMut(Observation) -> Result<()>> Stream<F> {
    pub fn new(files: usize, each: F) -> Self {
        let state = (files > 1).then(Preamble::default);
        Self { each, state, time: None, has_skipped: false, count: 0 }
    }

    pub fn pass(&mut self, observation: Observation) -> Result<()> {
        self.state.iter_mut().for_each(|state| state.note(&observation));
        (self.each)(observation)
    }

    /// Reads the state that a later file begins with. The file before has said all of that, unless
    /// something is missing between them.
    pub fn resume(&mut self, name: &str, reader: &mut Reader<impl Read>) -> Result<()> {
        let mut theirs = Preamble::default();
        let ready = reader.find_map(|observation| match observation {
            Observation::Ready { time, .. } => Some(time),
            other => {
                theirs.note(&other);
                None
            }
        });
        let Some(begins) = ready.filter(|begins| self.time != Some(*begins)) else { return Ok(()) };
        let changes = self.state.as_ref().map(|ours| ours.changes_to(theirs, begins));
        let missing = format!("the part of the run before {name}, which is missing");
        self.time = Some(begins);
        let all = changes.into_iter().flatten().chain([Observation::Blind(missing)]);
        all.into_iter().try_for_each(|observation| self.pass(observation))
    }

    /// Passes on the rest of a file. Says whether that ended as a whole file does.
    pub fn read(&mut self, reader: &mut Reader<impl Read>) -> Result<bool> {
        let (mut is_whole, mut skipped) = (false, reader.skipped);
        while let Some(observation) = reader.next() {
            self.count += 1;
            self.has_skipped |= std::mem::replace(&mut skipped, reader.skipped) != reader.skipped;
            is_whole |= matches!(observation, Observation::End(_) | Observation::Rotated);
            match observation {
                Observation::Run(_) => continue,
                Observation::Ready { time, .. } => {
                    (self.time, self.has_skipped) = (Some(time), false)
                }
                Observation::Tick(time) | Observation::End(time) => {
                    self.time = Some(time);
                    if std::mem::take(&mut self.has_skipped) {
                        self.pass(Observation::Unreadable(time))?;
                    }
                }
                _ => {}
            }
            self.pass(observation)?;
        }
        self.has_skipped |= skipped != reader.skipped;
        Ok(is_whole)
    }

    /// To be called after the last file, which may have been cut before its next tick.
    pub fn end(&mut self) -> Result<()> {
        let unreadable = self.time.filter(|_| self.has_skipped).map(Observation::Unreadable);
        unreadable.into_iter().try_for_each(|observation| self.pass(observation))
    }
}
