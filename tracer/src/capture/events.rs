//! What the kernel programs report: their records, and their counts. Reading either never blocks.

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
};
use aya_log::EbpfLogger;
use tokio::io::{Interest, unix::AsyncFd};
use tracer_core::model::observation::{Counters, Observation};

use super::{counters::CounterMaps, decode::decode, names::Names, sent::SentPackets, take_map};

pub struct Events {
    ring: AsyncFd<RingBuf<MapData>>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    names: Names,
    sent: SentPackets,
    counters: CounterMaps,
}

impl Events {
    /// `logs` says whether the programs send debug output.
    pub(super) fn take(ebpf: &mut Ebpf, names: Names, logs: bool) -> Result<Self> {
        let ring = take_map(ebpf, "EVENTS")?;
        // SAFETY: the ring owns its descriptor, and keeps it open until it is dropped.
        let ring = unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }?;
        let logger = logs.then(|| EbpfLogger::init(ebpf)).transpose()?;
        let (sent, counters) = (SentPackets::take(ebpf)?, CounterMaps::take(ebpf)?);
        Ok(Self { ring, logger, names, sent, counters })
    }

    /// Waits until the ring may have a record.
    pub async fn readable(&self) -> std::io::Result<()> {
        self.ring.readable().await?.clear_ready();
        Ok(())
    }

    /// Adds the ring's next few records, and says whether that was all.
    pub fn drain(&mut self, observations: &mut Vec<Observation>) -> bool {
        /// The number of records read at once. They fit in the processor's cache.
        const BATCH: usize = 256;
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
        for _ in 0..BATCH {
            let Some(record) = self.ring.get_mut().next() else { return true };
            observations.extend(decode(&self.names, &mut self.sent, &record));
        }
        false
    }

    pub fn counters(&mut self) -> Result<Counters> {
        self.names.follow_modules();
        self.counters.read(&self.names, &mut self.sent)
    }

    /// A sentence, if requests have been left out of a flood since the last call.
    pub fn flood(&mut self) -> Result<Option<Observation>> {
        const FLOOD: &str = "some flows to an address whose packets were dropped in a flood: \
            every drop is counted, but only some of those flows";
        Ok(self.counters.has_left_out()?.then(|| Observation::Blind(FLOOD.into())))
    }
}
