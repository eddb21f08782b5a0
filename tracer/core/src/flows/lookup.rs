//! A flow's DNS lookups. Only the header of each message is read.

use std::time::Duration;

use super::{Direction, Flow};
use crate::{
    model::{
        net::Time,
        packet::{Dns, Kind, ResponseCode},
    },
    traffic::Counted,
};

const LOOKUPS_KEPT: usize = 32;
/// The longest time that an answer takes if it is to the last copy of a query.
const PROMPT: Duration = Duration::from_millis(250);

/// A DNS query and its reply.
#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub id: u16,
    pub len: u16,
    pub sent: Time,
    pub last_sent: Time,
    pub sends: u32,
    /// When an earlier socket sent the same query, and got no answer.
    pub first_asked: Option<Time>,
    pub answer: Option<(Time, ResponseCode)>,
    /// Whether two of its copies were answered, so that neither was lost.
    pub is_answered_twice: bool,
    pub counted: Counted,
}

impl Lookup {
    fn new(id: u16, sent: Time, len: u16) -> Self {
        Self {
            id,
            len,
            sent,
            last_sent: sent,
            sends: 1,
            first_asked: None,
            answer: None,
            is_answered_twice: false,
            counted: Counted::default(),
        }
    }

    /// When its first query was sent, by any socket.
    pub fn began(&self) -> Time {
        self.first_asked.unwrap_or(self.sent)
    }

    /// Whether it was answered only when it was sent again. A slow resolver's answer to the first
    /// copy comes at any time, and its answer to the next one follows.
    pub fn was_lost(&self) -> bool {
        let waited = self.last_sent - self.began();
        let is_prompt =
            |(time, _): (Time, ResponseCode)| time - self.last_sent < PROMPT.min(waited / 2);
        self.answer.is_some_and(is_prompt) && !self.is_answered_twice
    }
}

impl Flow {
    pub(super) fn note_lookup(&mut self, at: usize) {
        let path = &self.paths[at];
        let (Kind::Datagram(dns), time) = (path.kind(), path.started()) else { return };
        // The length of the query itself is the same in both families.
        let len = path.first().seen.packet.len.saturating_sub(if self.asked.dst.is_ipv4() {
            20
        } else {
            40
        });
        match (path.direction, dns) {
            (Direction::Request, Some(Dns::Query { id })) if path.steps().len() == 1 => {
                match self.lookups.iter_mut().find(|l| l.id == id && l.answer.is_none()) {
                    Some(lookup) => (lookup.sends, lookup.last_sent) = (lookup.sends + 1, time),
                    None => self.lookups.push(Lookup::new(id, time, len)),
                }
                self.lookups.drain(..self.lookups.len().saturating_sub(LOOKUPS_KEPT));
            }
            (Direction::Reply, Some(Dns::Response { id, code })) => {
                let answer = self.reaches_client(path).then_some((time, code));
                let open =
                    |l: &&mut Lookup| l.id == id && l.answer.is_none_or(|(at, _)| at == time);
                if let Some(lookup) = self.lookups.iter_mut().find(open) {
                    lookup.answer = answer;
                } else if let Some(lookup) = self.lookups.iter_mut().rfind(|l| l.id == id) {
                    lookup.is_answered_twice = true;
                }
            }
            // A reply that is not DNS shows that the server is no resolver, so this is plain UDP.
            (Direction::Reply, _) => self.lookups.clear(),
            (Direction::Request, _) => {}
        }
    }
}
