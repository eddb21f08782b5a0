//! A distribution of durations that takes little room, and can be added to another.

use std::time::Duration;

/// The number of buckets for each doubling is two to this power.
const PRECISION_BITS: u32 = 2;

/// Durations that are within a quarter of each other. They count as their mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bucket {
    pub count: u64,
    pub sum_ns: u64,
}

impl Bucket {
    pub fn mean(self) -> Duration {
        Duration::from_nanos(self.sum_ns / self.count.max(1))
    }

    fn index(self) -> (u32, u64) {
        let mean = self.sum_ns / self.count.max(1);
        let shift = mean.max(1).ilog2().saturating_sub(PRECISION_BITS);
        (shift, mean >> shift)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Histogram {
    /// The shortest durations first.
    pub buckets: Vec<Bucket>,
}

/// Adding many at once is far quicker than adding each.
impl FromIterator<Duration> for Histogram {
    fn from_iter<I: IntoIterator<Item = Duration>>(durations: I) -> Self {
        const PER_SHIFT: usize = 2 << PRECISION_BITS;
        let mut buckets = [Bucket { count: 0, sum_ns: 0 }; PER_SHIFT * u64::BITS as usize];
        for sum_ns in durations.into_iter().map(|duration| duration.as_nanos() as u64) {
            let (shift, rest) = Bucket { count: 1, sum_ns }.index();
            let bucket = &mut buckets[shift as usize * PER_SHIFT + rest as usize];
            *bucket =
                Bucket { count: bucket.count + 1, sum_ns: bucket.sum_ns.saturating_add(sum_ns) };
        }
        Self { buckets: buckets.into_iter().filter(|bucket| bucket.count > 0).collect() }
    }
}

impl Histogram {
    pub fn add(&mut self, duration: Duration) {
        self.add_bucket(Bucket { count: 1, sum_ns: duration.as_nanos() as u64 });
    }

    pub fn add_bucket(&mut self, new: Bucket) {
        match self.buckets.binary_search_by_key(&new.index(), |bucket| bucket.index()) {
            _ if new.count == 0 => {}
            Ok(at) => {
                let Bucket { count, sum_ns } = &mut self.buckets[at];
                (*count, *sum_ns) =
                    (count.saturating_add(new.count), sum_ns.saturating_add(new.sum_ns));
            }
            Err(at) => self.buckets.insert(at, new),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.buckets.iter().for_each(|bucket| self.add_bucket(*bucket));
    }

    pub fn count(&self) -> u64 {
        self.buckets.iter().fold(0, |sum, bucket| sum.saturating_add(bucket.count))
    }

    /// The part of it that is `least` or longer.
    pub fn from(&self, least: Duration) -> Self {
        Self { buckets: self.buckets.iter().copied().filter(|it| it.mean() >= least).collect() }
    }

    /// The duration that this many in a hundred do not exceed. None if it is empty.
    pub fn percentile(&self, percent: u64) -> Option<Duration> {
        let mut left = self.count().saturating_mul(percent).div_ceil(100);
        let is_reached = |bucket: &&Bucket| {
            left = left.saturating_sub(bucket.count);
            left == 0
        };
        self.buckets.iter().find(is_reached).map(|bucket| bucket.mean())
    }

    pub fn median(&self) -> Option<Duration> {
        self.percentile(50)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_percentile_of_merged_halves_is_within_a_quarter(
            mut times in prop::collection::vec(0..10_000_000_000_u64, 1..200),
            percent in 1..=100_u64,
        ) {
            let mut halves = [Histogram::default(), Histogram::default()];
            for (at, time) in times.iter().enumerate() {
                halves[at % 2].add(Duration::from_nanos(*time));
            }
            let [mut whole, other] = halves;
            whole.merge(&other);
            prop_assert_eq!(&whole, &times.iter().copied().map(Duration::from_nanos).collect());
            times.sort_unstable();
            let exact = times[(times.len() * percent as usize).div_ceil(100) - 1];
            let found = whole.percentile(percent).unwrap().as_nanos() as u64;
            prop_assert_eq!(whole.count(), times.len() as u64);
            prop_assert!(found.abs_diff(exact) <= exact / 4, "{found} for {exact}");
        }
    }
}
