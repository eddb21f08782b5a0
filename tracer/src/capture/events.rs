//! What the kernel programs report: their records, and their counts. Reading either never blocks.

use std::time::Duration;

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
};
use aya_log::EbpfLogger;
use tokio::io::{Interest, unix::AsyncFd};
use tracer_core::{
    Event,
    model::{
        net::Time,
        observation::{Counters, Observation},
    },
};
use tracer_ebpf::{
    connection::{PACKETS_EACH_TURN, TURN},
    record::{Dequeued, Header, Measured, hook},
    settings::{CONNECTION_CAPACITY, counter},
};
use zerocopy::FromBytes;

use super::{
    counters::CounterMaps, decode::decode, held::Sweeper, held_flow::HeldReader, measures::Period,
    names::Names, sent::SentPackets, take_map,
};

/// The number of records read at once. They fit in the processor's cache.
const BATCH: usize = 256;

/// How far one reading of the ring came.
#[derive(Default)]
pub struct Batch {
    pub records: usize,
    /// The time of the last of them.
    pub until: Option<Time>,
    /// Whether the kernel is counting flows fast enough to call for the next reading soon.
    pub has_many_counts: bool,
}

impl Batch {
    pub fn emptied_ring(&self) -> bool {
        self.records < BATCH
    }
}

pub struct Events {
    ring: AsyncFd<RingBuf<MapData>>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    names: Names,
    sent: SentPackets,
    counters: CounterMaps,
    pub period: Period,
    held: HeldReader,
    /// None unless the kernel may hold flows.
    pub sweeper: Option<Sweeper>,
}

impl Events {
    /// `logs` says whether the programs send debug output.
    pub(super) fn take(
        ebpf: &mut Ebpf,
        names: Names,
        period: Period,
        held: HeldReader,
        logs: bool,
    ) -> Result<Self> {
        let ring = take_map(ebpf, "EVENTS")?;
        // SAFETY: the ring owns its descriptor, and keeps it open until it is dropped.
        let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }?;
        let logger = logs.then(|| EbpfLogger::init(ebpf)).transpose()?;
        let (sent, counters) = (SentPackets::take(ebpf)?, CounterMaps::take(ebpf)?);
        Ok(Self { ring, logger, names, sent, counters, period, held, sweeper: None })
    }

    /// Waits until the ring may have a record.
    pub async fn readable(&self) -> std::io::Result<()> {
        self.ring.readable().await?.clear_ready();
        Ok(())
    }

    /// Has the kernel release the flows that it has held for `least_age`. They come with the next
    /// records, and so do its latest counts.
    pub fn sweep(&mut self, least_age: Duration) -> Result<()> {
        let Some(sweeper) = &mut self.sweeper else { return Ok(()) };
        if self.counters.has_grown(counter::GATES_OPENED)? {
            sweeper.note_gate_opened();
        }
        sweeper.sweep(least_age)
    }

    /// Adds the events that the ring's next few records make.
    pub fn drain(&mut self, events: &mut Vec<Event>) -> Batch {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        self.sweeper.iter_mut().for_each(Sweeper::collect_batches);
        let mut batch = Batch::default();
        while batch.records < BATCH
            && let Some(record) = self.ring.get_mut().next()
        {
            batch.records += 1;
            let Ok((header, _)) = Header::read_from_prefix(&record) else { continue };
            batch.until = Some(Time(header.time));
            match header.hook {
                hook::MEASURED => Measured::ref_from_bytes(&record)
                    .iter()
                    .for_each(|it| self.period.add_connection(it)),
                hook::DEQUEUED => {
                    Dequeued::ref_from_bytes(&record).iter().for_each(|it| self.period.add_wait(it))
                }
                hook::HELD => drop(self.held.read(&record, events)),
                _ => events.extend(decode(&self.names, &mut self.sent, &record).map(Event::Seen)),
            }
        }
        if let Some(until) = batch.until.filter(|_| self.period.is_full()) {
            events.extend(self.period.end(until).map(Event::Seen));
        }
        // The counts were collected first, so their examples have all been read by now.
        if let Some(Sweeper { sums, .. }) = self.sweeper.as_mut().filter(|_| batch.emptied_ring()) {
            batch.has_many_counts = sums.are_many();
            events.extend(sums.take(crate::host::now()).map(Event::Seen));
        }
        batch
    }

    pub fn counters(&mut self) -> Result<Counters> {
        self.names.follow_modules();
        self.counters.read(&self.names, &mut self.sent)
    }

    /// A sentence for each kind of traffic that has been left out since the last call.
    pub fn left_out(&mut self) -> Result<Vec<Observation>> {
        const FLOOD: &str = "some flows to an address whose packets were dropped in a flood: \
            every drop is counted, but only some of those flows";
        let flood = self.counters.has_grown(counter::UNFOLLOWED)?.then(|| FLOOD.into());
        let unmeasured = self.counters.has_grown(counter::UNMEASURED)?.then(|| {
            format!("the times, loss and resets of some connections: a sample of up to {CONNECTION_CAPACITY} at once is measured")
        });
        let sampled = self.counters.has_grown(counter::RESTS)?.then(|| {
            format!(
                "the times, loss and resets of some requests on the busiest connections: a sample of \
                 {PACKETS_EACH_TURN} of each one's packets in every {} ms is measured",
                TURN / 1000
            )
        });
        Ok(flood.into_iter().chain(unmeasured).chain(sampled).map(Observation::Blind).collect())
    }
}
