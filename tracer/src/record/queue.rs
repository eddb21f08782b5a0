//! Hands a live run's observations to a thread that records them.

use std::{
    io,
    time::{Duration, Instant},
};

use tracer_core::model::observation::Observation;

use super::Recorder;
use crate::outbox::{Items, Outbox};

/// What a `kill -9` can lose.
const FLUSH_EVERY: Duration = Duration::from_millis(500);
/// About 50 MB of packets.
const MOST_WAITING: u64 = 1 << 18;
const TOO_SLOW: &str = "part of the run, since its recording could not be written fast enough";

pub struct RecordQueue {
    /// None asks for what has come so far to be written out.
    outbox: Outbox<Option<Observation>>,
    flushed: Instant,
    /// The queue was full, so events are left out until it has room at a tick.
    is_in_gap: bool,
}

impl RecordQueue {
    pub fn start(mut recorder: Recorder) -> io::Result<Self> {
        let write = move |items: Items<Option<Observation>>| {
            for item in items {
                match item {
                    Some(observation) => recorder.write(&observation),
                    None => recorder.flush(),
                }
            }
        };
        let outbox = Outbox::start(MOST_WAITING, write)?;
        Ok(Self { outbox, flushed: Instant::now(), is_in_gap: false })
    }

    pub fn write(&mut self, observation: Observation) {
        let is_full = self.outbox.is_full();
        match observation {
            Observation::Tick(_) if is_full => return,
            Observation::Tick(time) | Observation::End(time) if self.is_in_gap => {
                self.is_in_gap = false;
                tracing::warn!("the recording lacks {TOO_SLOW}");
                self.outbox.push(Some(Observation::Blind(TOO_SLOW.into())));
                self.outbox.push(Some(Observation::Gap(time)));
            }
            // The state of the node and the cluster is always kept, for the flows after the gap.
            Observation::Packet(_)
            | Observation::Call(_)
            | Observation::Socket(_)
            | Observation::Probe(_)
            | Observation::ProbeEnded { .. }
            | Observation::Repeats(_)
            | Observation::RepeatedLookups(_)
            | Observation::Traffic(_)
            | Observation::Answer(..)
            | Observation::Counters(_)
                if is_full || self.is_in_gap =>
            {
                return self.is_in_gap = true;
            }
            _ => {}
        }
        self.outbox.push(Some(observation));
    }

    pub fn flush_if_due(&mut self) {
        if self.flushed.elapsed() >= FLUSH_EVERY && !self.outbox.is_full() {
            self.flushed = Instant::now();
            self.outbox.push(None);
        }
    }

    /// Waits until all is written, or until nothing has been for `patience`.
    pub async fn flush(&self, patience: Duration) {
        self.outbox.push(None);
        self.outbox.flush(patience).await;
    }
}
