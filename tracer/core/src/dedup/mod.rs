//! Spares a busy monitor from judging the same handshake again and again.
//!
//! The kernel counts most of them itself. Those that it reports are counted here in the same way.
//! Each handshake is held back until it is over. If it went, hop for hop, just as one that was
//! passed on within the last second, it is only counted, in an [`Observation::Repeats`]. Nothing is
//! judged here: a handshake with a drop, an error or no answer is always passed on. A
//! connection that was only counted is passed on after all if it stalls, meets an error, or is reset
//! with unexpected addresses.

mod handshake;

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use itertools::Itertools;

use self::handshake::{Handshake, Signature};
use crate::{
    connections::Connections,
    flows::{Direction, DropKind, EXAMPLE_LIFETIME},
    model::{
        mode::Mode,
        net::{PacketKey, Protocol, SocketId, Time, Tuple},
        observation::{Call, Observation, Repeats, SocketEvent, SocketStep},
        packet::{Kind, Point, Sighting},
        query::Connection,
    },
    recent::Recent,
};

/// The longest time for which a handshake is held back.
const HOLD: Duration = Duration::from_millis(200);
/// The number of identical handshakes that are passed on before any is only counted, and the number
/// added each second. So a quiet node judges every handshake.
const BURST: u32 = 16;
const EACH_SECOND: u32 = 8;
/// The period of aging.
const GENERATION: Duration = Duration::from_secs(300);
const MOST_WAITING: u32 = 1 << 16;
/// The most handshakes that are held at once. Further ones are passed on.
const MOST_HELD: usize = 1024;
/// The usual number of a connection's tuples: one before NAT, one after DNAT and one after SNAT.
const USUAL_ALIASES: usize = 3;

/// What a live run has to tell. A key is that of a flow's first packet.
#[derive(Debug)]
pub enum Event {
    Seen(Observation),
    /// All that was seen of a flow under which the kernel will count others.
    Example {
        key: PacketKey,
        steps: Vec<Observation>,
    },
    /// A connection that the kernel has counted, and no longer keeps.
    StillOpen {
        key: PacketKey,
        connection: Connection,
    },
}

/// What becomes of one observation. A key is that of its connection's SYN.
#[derive(Clone, Copy)]
enum Action {
    Pass,
    /// The observation is discarded, since all that matters of it has been noted.
    Absorb,
    Hold(PacketKey),
    Complete(PacketKey),
    Restore(Connection),
}

/// Takes every observation, and gives those that the engine is to have. Except in a monitor, that is
/// all of them.
#[derive(Default)]
pub struct Deduplicator {
    mode: Mode,
    probes: Recent<SocketId, ()>,
    /// Calls whose socket has no tuple yet.
    calls: HashMap<SocketId, Call>,
    held: HashMap<PacketKey, Handshake>,
    /// The SYNs that have been passed on.
    passed_syns: Recent<PacketKey, ()>,
    /// Resets that first came with a tuple of no known connection.
    unmatched_resets: Recent<PacketKey, (), { 1 << 8 }>,
    /// The open connections that were only counted, so that the engine knows nothing of them.
    counted: Connections<{ 1 << 16 }>,
    /// The first FIN of some of those, by their original tuple.
    fins: Recent<Tuple, (Direction, Sighting), { 7 << 7 }>,
    /// The aliases of the held.
    by_tuple: HashMap<Tuple, PacketKey>,
    /// An empty buffer, kept so that its allocation can be reused.
    spare: Vec<Observation>,
    /// Each signature that has come lately, and the place in `repeats` of its example if it has one.
    examples: HashMap<Signature, Option<usize>>,
    repeats: Vec<Repeats>,
    /// How much of [`BURST`] is used up.
    burst_used: u32,
    since_release: u32,
    renewed: Time,
    aged: Time,
    passed: VecDeque<Observation>,
}

impl Deduplicator {
    pub fn poll(&mut self) -> Option<Observation> {
        self.passed.pop_front()
    }

    pub fn take(&mut self, event: Event) {
        match event {
            Event::Seen(observation) => self.push(observation),
            Event::Example { key, steps } => self.pass_example(key, steps),
            Event::StillOpen { key, connection } => self.keep_counted(key, connection),
        }
    }

    /// An empty count follows the example, so that the engine keeps it for the counts to come.
    fn pass_example(&mut self, key: PacketKey, steps: Vec<Observation>) {
        let mut at = Time(0);
        self.passed_syns.insert(key, ());
        for step in &steps {
            let Observation::Packet(hop) = step else { continue };
            at = hop.time;
            if hop.packet.kind == Kind::Syn {
                self.pass_syn(key, hop.packet.tuple);
            }
        }
        self.passed.extend(steps);
        self.passed.push_back(Observation::Repeats(Repeats {
            like: key,
            at,
            durations_ns: Vec::new(),
        }));
    }

    fn push(&mut self, observation: Observation) {
        if let Observation::Mode(mode) = observation {
            self.mode = mode;
        }
        if !self.mode.is_monitor() {
            return self.passed.push_back(observation);
        }
        // While the ring is behind, no tick comes.
        self.since_release += 1;
        if self.since_release > MOST_WAITING {
            self.release(Time(u64::MAX));
        }
        let action = match &observation {
            Observation::Call(call) => self.call(call),
            Observation::Socket(event) => self.socket(event),
            Observation::Packet(sighting) if sighting.packet.tuple.proto == Protocol::Tcp => {
                self.packet(sighting)
            }
            other => {
                self.prepare_for(other);
                Action::Pass
            }
        };
        match action {
            Action::Pass => self.passed.push_back(observation),
            Action::Absorb => {}
            Action::Hold(key) | Action::Complete(key) => {
                self.held.get_mut(&key).expect("it was just found").steps.push(observation);
                if matches!(action, Action::Complete(_)) {
                    self.finish(key, true);
                }
            }
            Action::Restore(connection) => self.restore(connection, observation),
        }
    }

    fn prepare_for(&mut self, observation: &Observation) {
        match observation {
            Observation::Probe(probe) => self.probes.insert(probe.socket, ()),
            Observation::Tick(time) => self.tick(*time),
            // Held handshakes are passed on first, so that they are judged by the state that they
            // met.
            Observation::Host(_)
            | Observation::Cluster(_)
            | Observation::ClusterChange(_)
            | Observation::End(_) => self.release(Time(u64::MAX)),
            _ => {}
        }
    }

    fn tick(&mut self, now: Time) {
        self.release(now.before(HOLD));
        if now - self.renewed >= EXAMPLE_LIFETIME {
            (self.renewed, self.burst_used) = (now, self.burst_used.saturating_sub(EACH_SECOND));
            self.examples.clear();
            self.repeats.clear();
        }
        if now - self.aged >= GENERATION {
            self.aged = now;
            self.probes.age();
            self.passed_syns.age();
            self.fins.age();
        }
    }

    /// Ends the wait of all that began by `time`, and passes on the counts so far.
    fn release(&mut self, time: Time) {
        self.since_release = 0;
        let calls = self.calls.extract_if(|_, call| call.time <= time).map(|(_, call)| call);
        let calls = calls.sorted_by_key(|call| (call.time, call.socket)).map(Observation::Call);
        self.passed.extend(calls);
        let due = self.held.iter().filter(|(_, held)| held.began <= time);
        for (_, key) in due.map(|(key, held)| (held.began, *key)).sorted() {
            self.finish(key, true);
        }
        for counted in self.repeats.iter_mut().filter(|counted| !counted.durations_ns.is_empty()) {
            let durations_ns = std::mem::take(&mut counted.durations_ns);
            self.passed.push_back(Observation::Repeats(Repeats { durations_ns, ..*counted }));
        }
    }

    fn call(&mut self, call: &Call) -> Action {
        let may_repeat = call.proto == Protocol::Tcp && !self.probes.contains(&call.socket);
        // A socket calls again only if its last call failed.
        let failed = self.calls.remove(&call.socket);
        self.passed.extend(failed.map(Observation::Call));
        if !may_repeat {
            return Action::Pass;
        }
        self.calls.insert(call.socket, call.clone());
        Action::Absorb
    }

    fn socket(&mut self, event: &SocketEvent) -> Action {
        let SocketEvent { key, tuple, .. } = *event;
        match event.step {
            SocketStep::Opened => {
                self.finish(key, false);
                let call = event.socket.and_then(|socket| self.calls.remove(&socket));
                let Some(call) = call.clone().filter(|_| self.held.len() < MOST_HELD) else {
                    self.passed.extend(call.map(Observation::Call));
                    return self.pass_syn(key, tuple);
                };
                self.begin(key, call.time, tuple).steps.push(Observation::Call(call));
                Action::Hold(key)
            }
            SocketStep::Established => match self.by_tuple.get(&tuple) {
                Some(key) => Action::Complete(*key),
                None => Action::Pass,
            },
            SocketStep::Retransmitted { size, .. } => {
                self.holder(tuple).into_iter().for_each(|key| self.finish(key, false));
                let counted = self.counted(tuple).filter(|_| size != 0);
                counted.map_or(Action::Pass, |(connection, _)| Action::Restore(connection))
            }
        }
    }

    fn packet(&mut self, sighting: &Sighting) -> Action {
        let dropped = match &sighting.point {
            Point::Drop(drop) => Some(DropKind::of(drop)),
            _ => None,
        };
        let kind = sighting.packet.kind;
        if kind == Kind::Syn {
            return self.syn(sighting, dropped.is_some());
        }
        // With direct server return, a SYN-ACK leaves with addresses that its SYN never had.
        let syn = sighting.packet.key.of_acknowledged_syn();
        let is_answer = matches!(kind, Kind::SynAck | Kind::Rst) && self.held.contains_key(&syn);
        let holder = self.holder(sighting.packet.tuple).or(is_answer.then_some(syn));
        match holder {
            Some(key) if kind == Kind::SynAck && dropped.is_none() => return Action::Hold(key),
            Some(key) => {
                self.finish(key, dropped.is_none() && matches!(kind, Kind::Fin | Kind::Rst))
            }
            None => {}
        }
        let Some((connection, direction)) = self.counted(sighting.packet.tuple) else {
            if kind == Kind::Rst && holder.is_none() {
                self.unmatched_resets.insert(sighting.packet.key, ());
            }
            return Action::Pass;
        };
        // A reset that began with any other tuple shows that a translation was forgotten.
        let original = connection.original;
        let is_usual = match direction {
            Direction::Request => sighting.packet.tuple == original,
            Direction::Reply => !self.unmatched_resets.contains(&sighting.packet.key),
        };
        match (kind, dropped, self.fins.get(&original)) {
            (Kind::Fin, None, None) => self.fins.insert(original, (direction, sighting.clone())),
            (Kind::Fin, None, Some((first, _))) if *first != direction => {
                drop(self.forget(original))
            }
            (Kind::Rst, None, _) if is_usual => drop(self.forget(original)),
            (Kind::Fin | Kind::SynAck, ..) | (_, Some(DropKind::Harmless), _) => {}
            _ => return Action::Restore(connection),
        }
        Action::Absorb
    }

    fn syn(&mut self, sighting: &Sighting, is_dropped: bool) -> Action {
        let (key, tuple) = (sighting.packet.key, sighting.packet.tuple);
        let has_room = self.held.len() < MOST_HELD;
        match self.held.get_mut(&key) {
            Some(held) if !is_dropped => {
                if !held.aliases.contains(&tuple) {
                    held.aliases.push(tuple);
                    self.by_tuple.insert(tuple, key);
                }
            }
            None if !is_dropped && !self.passed_syns.contains(&key) && has_room => {
                self.begin(key, sighting.time, tuple);
            }
            // A SYN that is sent again shows that its answer never arrived.
            _ => {
                self.finish(key, false);
                return self.pass_syn(key, tuple);
            }
        }
        Action::Hold(key)
    }

    fn pass_syn(&mut self, key: PacketKey, tuple: Tuple) -> Action {
        // An older connection with these ports is over, and must not take this one's replies.
        if let Some(old) = self.by_tuple.get(&tuple).copied() {
            self.finish(old, false);
        }
        self.forget(tuple);
        self.passed_syns.insert(key, ());
        Action::Pass
    }

    fn begin(&mut self, key: PacketKey, time: Time, tuple: Tuple) -> &mut Handshake {
        self.forget(tuple);
        self.by_tuple.insert(tuple, key);
        let steps = std::mem::take(&mut self.spare);
        let mut aliases = Vec::with_capacity(USUAL_ALIASES);
        aliases.push(tuple);
        self.held.entry(key).or_insert(Handshake { began: time, steps, aliases })
    }

    /// The held handshake that has a tuple, in either direction.
    fn holder(&self, tuple: Tuple) -> Option<PacketKey> {
        self.by_tuple.get(&tuple).or_else(|| self.by_tuple.get(&tuple.reversed())).copied()
    }

    fn counted(&self, tuple: Tuple) -> Option<(Connection, Direction)> {
        let request = self.counted.get(tuple).map(|it| (it, Direction::Request));
        request.or_else(|| Some((self.counted.get(tuple.reversed())?, Direction::Reply)))
    }

    /// Counts a held handshake as a repeat, or passes it on.
    fn finish(&mut self, key: PacketKey, may_count: bool) {
        let Some(mut held) = self.held.remove(&key) else { return };
        // A newer connection may have its ports by now.
        for alias in &held.aliases {
            if self.by_tuple.get(alias) == Some(&key) {
                self.by_tuple.remove(alias);
            }
        }
        if let Some(duration) = held.duration().filter(|_| may_count) {
            let (signature, at) = (held.signature(), held.began);
            match self.examples.get_mut(&signature) {
                Some(Some(example)) => {
                    self.repeats[*example].at = at;
                    self.repeats[*example].durations_ns.push(duration);
                    self.keep_counted(key, held.connection());
                    held.steps.clear();
                    self.spare = held.steps;
                    return;
                }
                Some(example) if self.burst_used >= BURST => {
                    *example = Some(self.repeats.len());
                    self.repeats.push(Repeats { like: key, at, durations_ns: Vec::new() });
                    return self.pass_example(key, held.steps);
                }
                Some(None) => self.burst_used += 1,
                None => drop(self.examples.insert(signature, None)),
            }
        }
        self.passed_syns.insert(key, ());
        self.passed.extend(held.steps);
    }

    fn keep_counted(&mut self, key: PacketKey, connection: Connection) {
        self.passed_syns.insert(key, ());
        self.fins.remove(&connection.original);
        self.counted.insert(connection);
    }

    /// Tells the engine of a connection as of one from before the run, and then of `event`.
    fn restore(&mut self, connection: Connection, event: Observation) {
        let fin = self.forget(connection.original).map(Observation::Packet);
        self.passed
            .extend([Observation::Connections(vec![connection]), event].into_iter().chain(fin));
    }

    /// Forgets the counted connection that has this alias, and gives its FIN.
    fn forget(&mut self, alias: Tuple) -> Option<Sighting> {
        self.fins.remove(&self.counted.remove(alias)?.original).map(|(_, fin)| fin)
    }
}
