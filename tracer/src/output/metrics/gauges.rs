//! A gauge whose series come and go.

use anyhow::Result;
use itertools::Itertools;
use prometheus::{GaugeVec, Opts, Registry};

use super::listed;
use crate::output::printable;

pub struct Gauges<const LABELS: usize> {
    gauge: GaugeVec,
    series: Vec<[String; LABELS]>,
}

impl<const LABELS: usize> Gauges<LABELS> {
    pub fn new(
        registry: &Registry,
        name: &str,
        help: &str,
        labels: [&str; LABELS],
    ) -> Result<Self> {
        Ok(Self {
            gauge: listed(registry, GaugeVec::new(Opts::new(name, help), &labels))?,
            series: Vec::new(),
        })
    }

    /// Makes these its only series. Values with the same labels are added up.
    pub fn set_sums(&mut self, values: impl Iterator<Item = ([String; LABELS], f64)>) {
        let values = values.map(|(labels, value)| (labels.map(|it| printable(&it)), value));
        let sums = values.into_grouping_map().sum();
        // Not by resetting them all: a scrape in between would end every alert.
        for labels in self.series.iter().filter(|labels| !sums.contains_key(*labels)) {
            let _ = self.gauge.remove_label_values(labels);
        }
        sums.iter().for_each(|(labels, sum)| self.gauge.with_label_values(labels).set(*sum));
        self.series = sums.into_keys().collect();
    }
}
