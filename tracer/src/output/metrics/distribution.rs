//! A Prometheus histogram that takes many equal values at once, which the library's does not.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use prometheus::{
    HistogramOpts, Registry,
    core::{Collector, Desc},
    exponential_buckets,
    proto::{self, MetricFamily},
};
use tracer_core::model::histogram::Histogram;

use super::listed;

#[derive(Clone)]
pub struct Distribution {
    /// It stays empty, and gives the name and the help.
    form: prometheus::Histogram,
    values: Arc<Mutex<proto::Histogram>>,
}

impl Distribution {
    /// Its buckets go from 125 microseconds to 16 seconds.
    pub fn new(registry: &Registry, name: &str, help: &str) -> Result<Self> {
        let bounds = exponential_buckets(0.000125, 2.0, 18)?;
        let form =
            prometheus::Histogram::with_opts(HistogramOpts::new(name, help).buckets(bounds))?;
        let empty = prometheus::core::Metric::metric(&form).get_histogram().clone();
        listed(registry, Ok(Self { form, values: Arc::new(Mutex::new(empty)) }))
    }

    pub fn add(&self, times: &Histogram) {
        let mut values = self.values.lock().unwrap_or_else(PoisonError::into_inner);
        let mut buckets = values.get_bucket().to_vec();
        for bucket in &mut buckets {
            let within =
                times.buckets.iter().filter(|it| it.mean().as_secs_f64() <= bucket.upper_bound());
            let count = bucket.cumulative_count() + within.map(|it| it.count).sum::<u64>();
            bucket.set_cumulative_count(count);
        }
        let seconds = times.buckets.iter().map(|it| it.sum_ns as f64 / 1e9).sum::<f64>();
        let (count, sum) =
            (values.get_sample_count() + times.count(), values.get_sample_sum() + seconds);
        values.set_bucket(buckets);
        values.set_sample_count(count);
        values.set_sample_sum(sum);
    }
}

impl Collector for Distribution {
    fn desc(&self) -> Vec<&Desc> {
        self.form.desc()
    }

    fn collect(&self) -> Vec<MetricFamily> {
        let values = self.values.lock().unwrap_or_else(PoisonError::into_inner);
        let mut families = self.form.collect();
        for metric in families.iter_mut().flat_map(|family| family.mut_metric()) {
            metric.set_histogram(values.clone());
        }
        families
    }
}
