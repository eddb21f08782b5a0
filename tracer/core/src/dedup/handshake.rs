//! The observations of one TCP handshake, while they are held back.

use std::hash::{BuildHasher, Hash, Hasher};

use crate::model::{
    net::{Time, Tuple},
    observation::{Observation, SocketStep},
    packet::{Kind, Sighting},
    query::Connection,
};

/// A hash of all that a handshake's judgement depends on. That excludes its client's port and its
/// times.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signature(u64);

pub struct Handshake {
    pub began: Time,
    pub steps: Vec<Observation>,
    /// Its request's tuples, in the order first seen. Never empty.
    pub aliases: Vec<Tuple>,
}

impl Handshake {
    fn hops(&self, kind: Kind) -> impl DoubleEndedIterator<Item = &Sighting> {
        self.steps.iter().filter_map(move |step| match step {
            Observation::Packet(hop) if hop.packet.kind == kind => Some(hop),
            _ => None,
        })
    }

    /// The handshake's duration in nanoseconds. None until it has completed, which a local socket
    /// must confirm.
    pub fn duration(&self) -> Option<u64> {
        let established = match (self.steps.first()?, self.steps.last()?) {
            (_, Observation::Socket(last)) if last.step == SocketStep::Established => {
                Some(last.time)
            }
            (Observation::Call(_), _) => return None,
            _ => None,
        };
        let sent = self.hops(Kind::Syn).next().map_or(self.began, |hop| hop.time);
        let answered = self.hops(Kind::SynAck).next_back().map(|hop| hop.time).or(established)?;
        Some((answered - sent).as_nanos() as u64)
    }

    pub fn connection(&self) -> Connection {
        let (original, last) = (self.aliases[0], self.aliases[self.aliases.len() - 1]);
        Connection { original, reply: last.reversed(), replied: true }
    }

    pub fn signature(&self) -> Signature {
        let mut hasher = foldhash::quality::FixedState::default().build_hasher();
        let place = |tuple: Tuple| self.aliases.iter().position(|alias| *alias == tuple);
        let without_client = |tuple: Tuple| Tuple { src: ([0; 4], 0).into(), ..tuple };
        for step in &self.steps {
            match step {
                Observation::Call(call) => (call.netns, call.dst).hash(&mut hasher),
                Observation::Socket(event) => without_client(event.tuple).hash(&mut hasher),
                Observation::Packet(Sighting { point, link, arrived_by, packet, .. }) => {
                    let is_request = packet.kind == Kind::Syn;
                    let tuple = if is_request { packet.tuple } else { packet.tuple.reversed() };
                    let hook = (std::mem::discriminant(point), link, arrived_by);
                    let peer = packet.tunnel.map(|tunnel| tunnel.dst);
                    (hook, is_request, without_client(tuple), place(tuple), peer).hash(&mut hasher);
                }
                _ => {}
            }
        }
        Signature(hasher.finish())
    }
}
