//! Reads the kernel programs' counters: drops by reason, and lost events.

use std::{collections::VecDeque, time::Duration};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{MapData, PerCpuArray, PerCpuHashMap},
};
use tracer_core::model::{net::Time, observation::Counters};
use tracer_ebpf::settings::{
    KEY_BACKUP_CAPACITY, SOCKET_BACKUP_CAPACITY, TUPLE_SPILL_CAPACITY, counter,
};

use super::{kernel::UNSPECIFIED, names::Names, sent::SentPackets, take_map};

/// How long a flow needs its entries in the kernel's maps to get its outcome.
const NEEDED_FOR: Duration = Duration::from_secs(4);

/// Each kernel map that evicts entries for good: the counter of its insertions, and its capacity.
const EVICTING_MAPS: [(u32, u32); 3] = [
    (counter::TUPLE_SPILLS, TUPLE_SPILL_CAPACITY),
    (counter::KEY_BACKUPS, KEY_BACKUP_CAPACITY),
    (counter::SOCKET_SPILLS, SOCKET_BACKUP_CAPACITY),
];

/// A count of the entries that one map evicted less than [`NEEDED_FOR`] after their insertion.
///
/// A full map evicts its oldest entry at each insertion, and the kernel does not report that. So
/// the count is the number of recent insertions beyond the map's capacity.
struct EarlyEvictions {
    capacity: u64,
    /// Recent readings of the map's insertion counter, oldest first.
    readings: VecDeque<(Time, u64)>,
    total: u64,
}

impl EarlyEvictions {
    fn new(capacity: u32, start: Time) -> Self {
        Self { capacity: capacity.into(), readings: [(start, 0)].into(), total: 0 }
    }

    /// Takes a reading of the insertion counter, and returns the early evictions since the start.
    fn update(&mut self, now: Time, inserted: u64) -> u64 {
        while self.readings.len() > 1 && now - self.readings[0].0 > NEEDED_FOR {
            self.readings.pop_front();
        }
        let since = |reading: Option<&(Time, u64)>| inserted - reading.map_or(0, |(_, then)| *then);
        let (recent, new) = (since(self.readings.front()), since(self.readings.back()));
        self.total += recent.saturating_sub(self.capacity).min(new);
        self.readings.push_back((now, inserted));
        self.total
    }
}

/// The maps that hold the kernel programs' counters.
pub struct CounterMaps {
    counters: PerCpuArray<MapData, u64>,
    drops: PerCpuHashMap<MapData, u64, u64>,
    xdp_errors: PerCpuHashMap<MapData, u64, u64>,
    /// The index of each insertion counter, and the evictions worked out from it.
    evictions: [(u32, EarlyEvictions); EVICTING_MAPS.len()],
    /// Each counter as it was at the last call of [`Self::has_grown`] for it.
    last: [u64; counter::COUNT as usize],
}

impl CounterMaps {
    /// Takes the counter maps out of a loaded BPF object.
    pub fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let start = crate::host::now();
        Ok(Self {
            counters: take_map(ebpf, "COUNTERS")?,
            drops: take_map(ebpf, "DROPS")?,
            xdp_errors: take_map(ebpf, "XDP_ERRORS")?,
            evictions: EVICTING_MAPS
                .map(|(index, capacity)| (index, EarlyEvictions::new(capacity, start))),
            last: Default::default(),
        })
    }

    /// Returns whether one of the [`counter`]s has grown since the last call for it.
    pub fn has_grown(&mut self, index: u32) -> Result<bool> {
        let now = total(&self.counters, index)?;
        Ok(std::mem::replace(&mut self.last[index as usize], now) != now)
    }

    /// Returns the totals since the start. `lost` is the records that did not fit in the ring, plus
    /// the map entries that were evicted early.
    pub fn read(&mut self, names: &Names, sent: &mut SentPackets) -> Result<Counters> {
        let time = crate::host::now();
        let mut lost = total(&self.counters, counter::RING_FULL)?;
        for (index, evictions) in &mut self.evictions {
            lost += evictions.update(time, total(&self.counters, *index)?);
        }

        let mut counters = Counters { time, lost, ..Counters::default() };
        for (key, per_cpu) in self.drops.iter().flatten() {
            let name = match u32::try_from(key) {
                Ok(reason) => names.reason(reason),
                Err(_) if sent.are_freed_at(key, names) => continue,
                Err(_) => None,
            };
            let name = name.unwrap_or_else(|| UNSPECIFIED.into());
            *counters.drops.entry(name).or_default() += per_cpu.iter().sum::<u64>();
        }
        for (_, per_cpu) in self.xdp_errors.iter().flatten() {
            *counters.drops.entry("XDP_EXCEPTION".into()).or_default() +=
                per_cpu.iter().sum::<u64>();
        }
        Ok(counters)
    }
}

/// Sums one counter over all CPUs.
fn total(counters: &PerCpuArray<MapData, u64>, index: u32) -> Result<u64> {
    Ok(counters.get(&index, 0)?.iter().sum())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The early evictions from a map that gets these numbers of insertions, one for each second.
    fn evictions(capacity: u32, each_second: &[u64]) -> u64 {
        let (mut evictions, mut inserted) = (EarlyEvictions::new(capacity, Time(0)), 0);
        for (second, count) in (1..).zip(each_second) {
            inserted += count;
            evictions.update(Time(second * 1_000_000_000), inserted);
        }
        evictions.total
    }

    #[test]
    fn entries_that_are_evicted_late_are_not_lost() {
        assert_eq!(evictions(100, &[25; 60]), 0);
        assert_eq!(evictions(100, &[100, 0, 0, 0, 100]), 0);
    }

    #[test]
    fn a_burst_loses_its_excess_once() {
        assert_eq!(evictions(100, &[130, 0, 0, 0, 0, 0, 10]), 30);
        assert_eq!(evictions(100, &[60, 0, 0, 60]), 20);
    }

    #[test]
    fn each_insertion_into_an_overloaded_map_loses_one_entry() {
        assert_eq!(evictions(100, &[50; 10]), 400);
    }

    #[test]
    fn a_late_reading_still_counts_a_burst() {
        assert_eq!(EarlyEvictions::new(100, Time(0)).update(Time(9_000_000_000), 130), 30);
    }

    #[test]
    fn twenty_thousand_flows_a_second_fit_every_map() {
        for (index, capacity) in EVICTING_MAPS {
            // A lookup of A and AAAA records has two queries and two responses.
            let per_flow = if index == counter::KEY_BACKUPS { 4 } else { 1 };
            assert_eq!(evictions(capacity, &[20_000 * per_flow; 60]), 0, "counter {index}");
        }
    }
}
