//! Feeds a recording to the core, which finds the answers to its queries there.

use std::{collections::BTreeMap, sync::mpsc, thread, time::Duration};

use anyhow::Result;
use indicatif::ProgressBar;
use tracer_core::{
    Engine, Output,
    model::{
        net::Time,
        observation::Observation,
        packet::Sighting,
        query::{Answer, Query},
        report::PacketOwner,
    },
};

use super::{Damage, Recording};

/// The longest wait for an answer in a recording. A live run has had its answer or a timeout by
/// then.
const OVERDUE: Duration = Duration::from_secs(15);
const ANSWERS_KEPT: usize = 4096;

pub enum Replayed<'a> {
    Output(Output),
    /// Only if the caller wants packets.
    Packet(&'a Sighting, PacketOwner),
}

struct Replay<'a, F> {
    engine: &'a mut Engine,
    emit: F,
    with_packets: bool,
    now: Time,
    ended: bool,
    asked: BTreeMap<Query, Time>,
    /// For a query that is asked at another time than it was live, as in a file read alone.
    answers: BTreeMap<Query, Answer>,
}

/// Gives what was found wrong with the recording's files.
pub fn replay(
    recording: &Recording,
    engine: &mut Engine,
    (with_packets, progress): (bool, &ProgressBar),
    emit: impl FnMut(Replayed<'_>) -> Result<()>,
) -> Result<Vec<Damage>> {
    let (asked, answers) = Default::default();
    let mut replay = Replay {
        engine,
        emit,
        with_packets,
        now: recording.run().started,
        ended: false,
        asked,
        answers,
    };
    let mut last_answers = Vec::new();
    let damage = read_ahead(recording, with_packets, progress, |observation| match observation {
        // The verdict follows the last answer, and must include what is found wrong with the file.
        Observation::End(_) | Observation::Answer(..)
            if replay.ended || matches!(observation, Observation::End(_)) =>
        {
            replay.ended = true;
            last_answers.extend((last_answers.len() < 1 << 16).then_some(observation));
            Ok(())
        }
        observation => replay.observe(observation),
    })?;
    if last_answers.is_empty() {
        last_answers.push(Observation::End(replay.now));
    }
    last_answers.into_iter().try_for_each(|observation| replay.observe(observation))?;
    while let Some(query) = replay.asked.keys().next().cloned() {
        replay.answer_unrecorded(query)?;
    }
    Ok(damage)
}

/// Decoding takes about as long as judging, so it has a thread of its own.
fn read_ahead(
    recording: &Recording,
    with_packets: bool,
    progress: &ProgressBar,
    each: impl FnMut(Observation) -> Result<()>,
) -> Result<Vec<Damage>> {
    const BATCH: usize = 128;
    let (sender, batches) = mpsc::sync_channel::<Vec<Observation>>(32);
    let read = move || -> Result<Vec<Damage>> {
        let mut batch = Vec::with_capacity(BATCH);
        let damage = recording.read(progress, |mut observation| {
            if let (Observation::Packet(sighting), false) = (&mut observation, with_packets) {
                sighting.bytes = None;
            }
            // A record that is not about one flow may be a whole cluster's state.
            let is_large = matches!(
                observation,
                Observation::Cluster(_) | Observation::Answer(..) | Observation::Audit(_)
            );
            batch.push(observation);
            if batch.len() == BATCH || is_large {
                sender.send(std::mem::replace(&mut batch, Vec::with_capacity(BATCH)))?;
            }
            Ok(())
        })?;
        sender.send(batch)?;
        Ok(damage)
    };
    thread::scope(|scope| {
        let reading = scope.spawn(read);
        let judged = batches.into_iter().flatten().try_for_each(each);
        judged.and(reading.join().expect("reading does not panic"))
    })
}

impl<F: FnMut(Replayed<'_>) -> Result<()>> Replay<'_, F> {
    fn observe(&mut self, observation: Observation) -> Result<()> {
        match &observation {
            Observation::Packet(sighting) if self.with_packets => {
                let owner = self.engine.handle_packet(sighting.clone());
                return owner
                    .map_or(Ok(()), |owner| (self.emit)(Replayed::Packet(sighting, owner)));
            }
            Observation::Tick(time) | Observation::Ready { time, .. } => {
                self.now = self.now.max(*time);
                let overdue = self.asked.iter().filter(|(_, asked)| *time - **asked > OVERDUE);
                let overdue: Vec<Query> = overdue.map(|(query, _)| query.clone()).collect();
                overdue.into_iter().try_for_each(|query| self.answer_unrecorded(query))?;
            }
            Observation::Answer(query, answer) => {
                self.asked.remove(query);
                if self.answers.len() >= ANSWERS_KEPT {
                    self.answers.clear();
                }
                self.answers.insert(query.clone(), answer.clone());
            }
            _ => {}
        }
        self.engine.handle(observation);
        while let Some(output) = self.engine.poll() {
            match output {
                Output::Query(query) => drop(self.asked.insert(query, self.now)),
                output => (self.emit)(Replayed::Output(output))?,
            }
        }
        Ok(())
    }

    /// Answers a query whose own answer is not in the recording, with an earlier one if possible.
    fn answer_unrecorded(&mut self, query: Query) -> Result<()> {
        let answer = self.answers.get(&query).cloned().unwrap_or_else(|| {
            let missing = "some evidence from the host, which was not recorded";
            self.engine.handle(Observation::Blind(missing.into()));
            Answer::Unavailable("it was not recorded".into())
        });
        self.observe(Observation::Answer(query, answer))
    }
}
