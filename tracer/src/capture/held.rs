//! The daemon's part in counting in the kernel: it sweeps the held flows, and collects the counts.

use std::{
    collections::BTreeMap,
    io::ErrorKind,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData, PerCpuArray, RingBuf},
    programs::{ProgramError, SchedClassifier, TestRun, TestRunOptions},
};
use itertools::Itertools;
use tracer_core::model::{
    net::{PacketKey, Time},
    observation::{Observation, RepeatedLookups, Repeats},
    packet::ResponseCode,
};
use tracer_ebpf::held::{self, BATCH, HELD_CALLS, HELD_FLOWS, Repeat, Sweep};
use zerocopy::{FromBytes, transmute};

use super::{program, take_map};

/// A flow that has been held for this long is followed in full.
pub const HOLD: Duration = Duration::from_millis(100);
/// Nothing is left to sweep this long after a gate was last opened.
const SWEEP_FOR: Duration = Duration::from_secs(3);
/// Half of the repeats that their ring holds.
const MANY: usize = 15_000;

type SweepBytes = [u8; size_of::<Sweep>()];
type RepeatsBytes = [u8; size_of::<held::Repeats>()];

pub struct Sweeper {
    program: SchedClassifier,
    orders: Array<MapData, SweepBytes>,
    repeats: PerCpuArray<MapData, RepeatsBytes>,
    batches: RingBuf<MapData>,
    pub sums: RepeatSums,
    /// Until when flows may be held. None once they have been swept after that.
    busy_until: Option<Instant>,
}

impl Sweeper {
    /// Lets the kernel programs hold flows from now on.
    pub fn start(ebpf: &mut Ebpf) -> Result<Self> {
        let loaded: &mut SchedClassifier = program(ebpf, "viptrace_sweep")?;
        loaded.load()?;
        let program = SchedClassifier::from_program_info(loaded.info()?, "viptrace_sweep".into())?;
        let (orders, repeats) = (take_map(ebpf, "SWEEP")?, take_map(ebpf, "REPEATS")?);
        let (batches, sums) = (take_map(ebpf, "BATCHES")?, RepeatSums::default());
        let mut sweeper = Self { program, orders, repeats, batches, sums, busy_until: None };
        // The first sweep, with nothing held yet, shows whether the kernel allows it.
        sweeper.run(false, HOLD)?;
        sweeper.run(true, HOLD)?;
        Ok(sweeper)
    }

    fn run(&mut self, is_on: bool, least_age: Duration) -> Result<()> {
        /// The kernel wants a packet, which the program ignores.
        const FRAME: [u8; 64] = [0; 64];
        let order = Sweep { is_on: is_on.into(), next: 0, least_age: least_age.as_micros() as u32 };
        let order: SweepBytes = transmute!(order);
        self.orders.set(0, order, 0)?;
        let repeat = HELD_FLOWS.max(HELD_CALLS);
        match self.program.test_run(TestRunOptions {
            data_in: Some(&FRAME),
            repeat,
            ..Default::default()
        }) {
            // Any signal cuts the runs short.
            Err(ProgramError::SyscallError(error))
                if error.io_error.kind() == ErrorKind::Interrupted =>
            {
                self.run(is_on, least_age)
            }
            result => Ok(result.map(drop)?),
        }
    }

    pub fn note_gate_opened(&mut self) {
        self.busy_until = Some(Instant::now() + SWEEP_FOR);
    }

    /// Releases the flows that have been held for `least_age`, and collects every count so far.
    pub fn sweep(&mut self, least_age: Duration) -> Result<()> {
        if self.busy_until.is_some() {
            self.busy_until.take_if(|until| *until < Instant::now());
            self.run(true, least_age).context("cannot sweep the flows that the kernel holds")?;
            let unfinished = self.repeats.get(&0, 0)?;
            self.collect_batches();
            (0..)
                .zip(unfinished.iter())
                .for_each(|(cpu, bytes)| self.sums.add(cpu, &transmute!(*bytes)));
        }
        Ok(())
    }

    /// Collects the full batches of counts.
    pub fn collect_batches(&mut self) {
        while let Some(record) = self.batches.next() {
            held::Repeats::ref_from_bytes(&record)
                .iter()
                .for_each(|it| self.sums.add(it.processor, it));
        }
    }
}

/// Adds up the kernel's repeats by their example. Each is taken once, whether it is first read in a
/// processor's unfinished batch or in the ring.
#[derive(Default)]
pub struct RepeatSums {
    /// The number of each processor's repeats that have been taken.
    taken: BTreeMap<u64, u64>,
    by_example: BTreeMap<u64, Vec<Repeat>>,
}

impl RepeatSums {
    fn add(&mut self, processor: u64, batch: &held::Repeats) {
        let taken = self.taken.entry(processor).or_default();
        for number in (*taken).max(batch.total.saturating_sub(BATCH as u64))..batch.total {
            let repeat = batch.latest[number as usize % BATCH];
            self.by_example.entry(repeat.like).or_default().push(repeat);
        }
        *taken = batch.total.max(*taken);
    }

    /// Whether so many have been added that their ring should be read more often.
    pub fn are_many(&self) -> bool {
        self.by_example.values().map(Vec::len).sum::<usize>() >= MANY
    }

    /// Gives what has been added since the last call.
    pub fn take(&mut self, at: Time) -> impl Iterator<Item = Observation> {
        std::mem::take(&mut self.by_example).into_iter().flat_map(move |(key, repeats)| {
            let (like, ns) = (PacketKey(key), |repeat: &Repeat| u64::from(repeat.duration_ns));
            let durations_ns = repeats.iter().filter(|it| it.lookup <= 1).map(ns).collect();
            let lookups = repeats.iter().filter(|it| it.lookup != 0);
            let mut codes = BTreeMap::new();
            for (count, code) in lookups.clone().map(|it| it.code as u8).dedup_with_count() {
                *codes.entry(ResponseCode(code)).or_default() += count as u64;
            }
            let lookups = (!codes.is_empty()).then(|| {
                let delays = lookups.map(ns).map(Duration::from_nanos).collect();
                Observation::RepeatedLookups(RepeatedLookups { like, delays, codes })
            });
            [Observation::Repeats(Repeats { like, at, durations_ns })].into_iter().chain(lookups)
        })
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_repeat_counts_once_however_often_its_batch_is_read() {
        let (mut sums, mut batch) = (RepeatSums::default(), held::Repeats::new_zeroed());
        let mut late = Vec::new();
        for number in 0..100 {
            batch.latest[number % BATCH].duration_ns = number as u32;
            batch.total += 1;
            // The ring has each full batch, and may deliver it after an equal reading of the map.
            if number % 7 == 0 || number == 99 || (number + 1) % BATCH == 0 {
                sums.add(3, &batch);
                late.push(batch);
            }
        }
        late.iter().for_each(|batch| sums.add(3, batch));
        let expected =
            Repeats { like: PacketKey(0), at: Time(9), durations_ns: (0..100).collect() };
        assert_eq!(Vec::from_iter(sums.take(Time(9))), [Observation::Repeats(expected)]);
    }
}
