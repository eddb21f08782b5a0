//! Adds up the kernel's reports on connections and queues, a period at a time. A busy node makes far
//! too many to record, or to show to the core, one by one.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use tracer_core::model::{
    histogram::{Bucket, Histogram},
    mode::Mode,
    net::{IfIndex, Time, Tuple},
    observation::Observation,
    traffic::{Measures, PathTraffic, QueuedFlow, Reset, ResetSender, Segments, Traffic},
};
use tracer_ebpf::{
    connection::{Counts, Report, event, sender},
    record::{Dequeued, Measured},
};

use super::{
    decode::{ip, tuple},
    kernel::ResetReasons,
};

/// A period ends early once it has this many paths, or this many queued flows.
const MOST_ENTRIES: usize = 2048;

pub struct Period {
    length: Duration,
    from: Time,
    /// By client, frontend and backend.
    paths: BTreeMap<(IpAddr, SocketAddr, SocketAddr), Measures>,
    /// The waits and the bytes of each flow.
    queued: BTreeMap<(IfIndex, Tuple), (Histogram, u64)>,
    reasons: ResetReasons,
}

impl Period {
    pub fn new(mode: Mode, reasons: ResetReasons, from: Time) -> Self {
        const SHORTEST: Duration = Duration::from_millis(250);
        const LONGEST: Duration = Duration::from_secs(3);
        let length = match mode {
            Mode::Trace => SHORTEST,
            Mode::Monitor { window } => (window / 20).clamp(SHORTEST, LONGEST),
        };
        Self { length, from, paths: BTreeMap::new(), queued: BTreeMap::new(), reasons }
    }

    pub fn add_connection(&mut self, Measured { ends, report, .. }: &Measured) {
        let frontend = SocketAddr::new(ip(ends.frontend), ends.frontend_port);
        let backend = SocketAddr::new(ip(ends.backend), ends.backend_port);
        let measures = self.paths.entry((ip(ends.client), frontend, backend)).or_default();
        add_times(measures, report);
        add_counts(&mut measures.to_server, &report.to_server, report.tag);
        add_counts(&mut measures.to_client, &report.to_client, report.tag);
        if let Some(by) = reset_sender(report.reset_by) {
            let reason = report.reset_reason.checked_sub(1);
            let reason = reason.and_then(|number| self.reasons.get(&number.into()).cloned());
            let cuts_request = matches!(report.event, event::REQUEST_RESET | event::RESET_REASON);
            // A reason that comes late is for a reset that has been counted.
            *measures.resets.entry(Reset { by, cuts_request, reason }).or_default() +=
                u64::from(report.event != event::RESET_REASON);
        }
    }

    pub fn add_wait(&mut self, record: &Dequeued) {
        let Some(tuple) = tuple(&record.tuple) else { return };
        let (waits, bytes) =
            self.queued.entry((IfIndex(record.header.ifindex), tuple)).or_default();
        waits.add(Duration::from_micros(record.waited.into()));
        *bytes += u64::from(record.bytes);
    }

    pub fn is_full(&self) -> bool {
        self.paths.len().max(self.queued.len()) >= MOST_ENTRIES
    }

    pub fn is_over(&self, now: Time) -> bool {
        now - self.from >= self.length
    }

    /// Begins the next period, and gives this one's sums if it has any.
    pub fn end(&mut self, until: Time) -> Option<Observation> {
        let from = std::mem::replace(&mut self.from, until);
        let paths = std::mem::take(&mut self.paths).into_iter();
        let paths: Vec<_> = paths
            .map(|((client, frontend, backend), measures)| PathTraffic {
                client,
                frontend,
                backend,
                measures,
            })
            .collect();
        let queued = std::mem::take(&mut self.queued).into_iter();
        let queued: Vec<_> = queued
            .map(|((link, tuple), (waits, bytes))| QueuedFlow { link, tuple, waits, bytes })
            .collect();
        (paths.len() + queued.len() > 0)
            .then(|| Observation::Traffic(Box::new(Traffic { from, until, paths, queued })))
    }
}

fn add_times(measures: &mut Measures, report: &Report) {
    let known = |ns: u64| (ns != 0).then(|| Duration::from_nanos(ns));
    measures.requests += u64::from(report.requests);
    measures.least_ack = measures.least_ack.into_iter().chain(known(report.least_ack_ns)).min();
    if report.is_first != 0 {
        measures.connections += 1;
        known(report.handshake_ns).into_iter().for_each(|time| measures.handshakes.add(time));
    }
    let (count, sum_ns) = (u64::from(report.quick_answers), report.quick_ns);
    measures.responses.add_bucket(Bucket { count, sum_ns });
    let in_network = count.saturating_mul(report.handshake_ns);
    measures.server_times.add_bucket(Bucket { count, sum_ns: sum_ns.saturating_sub(in_network) });
    let waited = Duration::from_nanos(report.waited_ns);
    match report.event {
        event::LATE_ANSWER => {
            measures.responses.add(waited);
            measures
                .server_times
                .add(waited.saturating_sub(Duration::from_nanos(report.network_ns)));
        }
        event::DISTURBED_ANSWER => measures.responses.add(waited),
        event::GAVE_UP => measures.given_up.add(waited),
        event::STREAM => measures.streams += 1,
        _ => {}
    }
}

fn add_counts(segments: &mut Segments, counts: &Counts, connection: u32) {
    segments.sent += u64::from(counts.segments);
    segments.resent += u64::from(counts.retransmissions);
    segments.lost += u64::from(counts.lost);
    segments.largest_acked = segments.largest_acked.max(counts.largest_acked);
    if counts.lost != 0 {
        segments.note_lossy(connection);
    }
}

fn reset_sender(number: u8) -> Option<ResetSender> {
    Some(match number {
        sender::CLIENT => ResetSender::Client,
        sender::SERVER => ResetSender::Backend,
        sender::SERVERS_HOST => ResetSender::BackendsHost,
        sender::NODE => ResetSender::Node,
        sender::PATH => ResetSender::Between,
        _ => return None,
    })
}
