//! The way that every observation takes: past the deduplicator, into the recording, and to the core.

use std::{io, time::Duration};

use tracer_core::{
    Deduplicator, Engine, Event, Output, Sampler,
    model::{mode::Mode, observation::Observation},
};

use crate::record::{RecordQueue, Recorder};

pub struct Pipeline {
    deduplicator: Deduplicator,
    pub engine: Engine,
    recording: Option<RecordQueue>,
    /// Chooses what a monitor records. Any other run records everything.
    sampler: Option<Sampler>,
    /// What the engine has given out, and the loop has yet to act on.
    pub outputs: Vec<Output>,
}

impl Pipeline {
    pub fn new(mode: Mode, recorder: Option<Recorder>) -> io::Result<Self> {
        Ok(Self {
            deduplicator: Deduplicator::default(),
            engine: Engine::default(),
            sampler: (mode.is_monitor() && recorder.is_some()).then(Sampler::default),
            recording: recorder.map(RecordQueue::start).transpose()?,
            outputs: Vec::new(),
        })
    }

    pub fn observe(&mut self, observation: Observation) {
        self.take(Event::Seen(observation));
    }

    pub fn take(&mut self, event: Event) {
        self.deduplicator.take(event);
        while let Some(observation) = self.deduplicator.poll() {
            let copy = self.recording.as_ref().map(|_| observation.clone());
            let flow = self.engine.handle(observation);
            let first = self.outputs.len();
            self.outputs.extend(std::iter::from_fn(|| self.engine.poll()));
            let (Some(recording), Some(copy)) = (&mut self.recording, copy) else { continue };
            let Some(sampler) = &mut self.sampler else {
                recording.write(copy);
                continue;
            };
            sampler.push(copy, flow);
            self.outputs[first..].iter().for_each(|output| sampler.note(output, &self.engine));
            std::iter::from_fn(|| sampler.poll(&self.engine))
                .for_each(|kept| recording.write(kept));
        }
    }

    pub fn flush_recording_if_due(&mut self) {
        self.recording.iter_mut().for_each(RecordQueue::flush_if_due);
    }

    /// Waits until the recording is written, or until nothing has been for `patience`.
    pub async fn flush_recording(&self, patience: Duration) {
        if let Some(recording) = &self.recording {
            recording.flush(patience).await;
        }
    }
}

impl Extend<Observation> for Pipeline {
    fn extend<I: IntoIterator<Item = Observation>>(&mut self, observations: I) {
        observations.into_iter().for_each(|observation| self.observe(observation));
    }
}
