//! Puts the observations of a live run's sources in one order, without blocking.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::mpsc::UnboundedReceiver;
use tracer_core::{
    Event,
    model::{
        net::Time,
        observation::{Counters, Observation},
    },
};

use super::{node_thread::NodeThread, pipeline::Pipeline};
use crate::{
    capture::{Events, HOLD},
    host,
};

/// The counts of drops are passed on this often, and a count of lost events at once.
const COUNT_DROPS_EVERY: Duration = Duration::from_millis(500);
/// Ticks wait for a reading of the node, since it may explain failures, but not for longer than this.
const MOST_TICK_LAG: Duration = Duration::from_secs(1);
/// Records from different processors can be this far out of order in the ring.
const RING_DISORDER: Duration = Duration::from_millis(10);
const CHECK_IMPAIRMENTS_EVERY: Duration = Duration::from_secs(1);

pub struct Sources {
    pub events: Events,
    pub node: NodeThread,
    /// Answers and probes' events, from other threads.
    pub inbox: UnboundedReceiver<Observation>,
    /// When the ring last had records, and how many.
    pub last_records: (Instant, usize),
    /// Whether the last reading left records in the ring.
    pub is_behind: bool,
    counters: Counters,
    drops_counted: Instant,
    impairments_checked: Instant,
    last_tick: Time,
    /// The time of the last record that was read from the ring.
    read_until: Time,
}

impl Sources {
    pub fn new(events: Events, node: NodeThread, inbox: UnboundedReceiver<Observation>) -> Self {
        Self {
            events,
            node,
            inbox,
            last_records: (Instant::now(), 0),
            is_behind: false,
            counters: Counters::default(),
            drops_counted: Instant::now(),
            impairments_checked: Instant::now(),
            last_tick: Time(0),
            read_until: Time(0),
        }
    }

    /// Passes on what has changed on the node, and has it read again if the kernel has told of more.
    pub fn follow_node(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        self.node.receive()?;
        if self.node.has_observations() {
            self.drain(pipeline)?;
        }
        self.node.dispatch(pipeline.engine.cluster())
    }

    /// For the end of a run: waits until each change that the kernel has told of is passed on.
    pub async fn await_last_change(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        self.follow_node(pipeline)?;
        while self.node.is_rereading() {
            self.node.woken().await?;
            self.follow_node(pipeline)?;
        }
        Ok(())
    }

    /// Passes on what has happened up to now, and then a tick. With `poll`, it also looks at what
    /// sends no notification.
    pub fn tick(&mut self, pipeline: &mut Pipeline, poll: bool) -> Result<()> {
        let now = host::now();
        if poll {
            self.events.sweep(HOLD)?;
        }
        let is_drained = self.drain(pipeline)?;
        if self.events.period.is_over(now) {
            pipeline.extend(self.events.period.end(now));
        }
        if poll {
            self.node.ask_to_poll();
            self.read_counters(pipeline)?;
        }
        if self.impairments_checked.elapsed() >= CHECK_IMPAIRMENTS_EVERY {
            self.impairments_checked = Instant::now();
            pipeline
                .extend(host::descriptors::shortage().into_iter().chain(self.node.impairment()));
        }
        self.node.dispatch(pipeline.engine.cluster())?;
        let time = self.node.known_until().clamp(now.before(MOST_TICK_LAG), now);
        // While the ring is behind, only the time up to its last record that was read is known.
        let time = if is_drained { time } else { time.min(self.read_until.before(RING_DISORDER)) };
        if time > self.last_tick {
            self.last_tick = time;
            pipeline.observe(Observation::Tick(time));
        }
        Ok(())
    }

    /// Reads as much as keeps the loop responsive, and says whether that emptied the ring.
    pub fn drain(&mut self, pipeline: &mut Pipeline) -> Result<bool> {
        // More would leave more new flows than a monitor has room for until the next tick.
        const MOST_RECORDS: usize = 1 << 12;
        let (mut records, mut count) = (Vec::new(), 0);
        let (mut is_drained, mut received) = (false, Ok(()));
        while !is_drained && count < MOST_RECORDS {
            // A probe is announced before it is sent, and an interface before it is hooked. So with
            // the ring read first and handled last, the core hears of each before its packets.
            let batch = self.events.drain(&mut records);
            (is_drained, count) = (batch.emptied_ring(), count + batch.records);
            count += usize::from(batch.has_many_counts);
            self.read_until = batch.until.unwrap_or(self.read_until);
            pipeline.extend(std::iter::from_fn(|| self.inbox.try_recv().ok()));
            received = received.and_then(|()| self.node.receive());
            for record in records.drain(..) {
                // What happened on an interface comes before the news that it has gone.
                pipeline.extend(std::iter::from_fn(|| self.node.observed_by(time_of(&record)?)));
                pipeline.take(record);
            }
        }
        if is_drained {
            pipeline.extend(std::iter::from_fn(|| self.node.observed_by(Time(u64::MAX))));
        }
        self.is_behind = !is_drained;
        if count > 0 {
            self.last_records = (Instant::now(), count);
        }
        received.map(|()| is_drained)
    }

    fn read_counters(&mut self, pipeline: &mut Pipeline) -> Result<()> {
        let counters = self.events.counters()?;
        let is_due = self.drops_counted.elapsed() >= COUNT_DROPS_EVERY;
        if counters.lost != self.counters.lost || (is_due && counters.drops != self.counters.drops)
        {
            pipeline.observe(Observation::Counters(counters.clone()));
            self.counters = counters;
        }
        if is_due {
            self.drops_counted = Instant::now();
            pipeline.extend(self.events.left_out()?);
        }
        Ok(())
    }
}

/// When the kernel made one of the ring's records.
fn time_of(record: &Event) -> Option<Time> {
    let observation = match record {
        Event::Seen(observation) => observation,
        Event::Example { steps, .. } => steps.first()?,
        Event::StillOpen { .. } => return None,
    };
    match observation {
        Observation::Packet(sighting) => Some(sighting.time),
        Observation::Call(call) => Some(call.time),
        Observation::Socket(event) => Some(event.time),
        _ => None,
    }
}
