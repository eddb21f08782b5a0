//! A socket's held DNS lookups: one, or the two that a resolver sends together.
//!
//! A query's later hops find it by its key, and its response by the client's port. The flow stays after
//! its answer until its slot is wanted, since a second query may yet come.

use aya_ebpf::{macros::map, maps::Array};
use tracer_ebpf::{
    dns::Message,
    glance::End,
    held::Trail,
    key::mix,
    packet::{Packet, UDP},
};

use super::{
    Reason, calls,
    hops::{Owner, Seen},
    slots::Slot,
};
use crate::maps::{Epoch, copied, epoch, in_place};

/// A flow's entries in the index: for the client's port before and after NAT, and for each query's key.
const PORT: usize = 0;
const TRANSLATED_PORT: usize = 1;
const FIRST_KEY: usize = 2;

const MARK_BITS: u32 = 12;
/// The seconds for which a query may be sent again.
const RETRIED_WITHIN: u8 = 20;

/// The queries whose next copies must be followed in full. Each is a tag, and a time in its last byte.
#[map]
static RETRIES: Array<u32> = Array::with_max_entries(1 << MARK_BITS, 0);
/// The epoch in which a held query last went unanswered. It spares most queries a look at [`RETRIES`].
#[map]
static LAST_SILENCE: Array<Epoch> = Array::with_max_entries(1, 0);

/// A query, by its id and a hash of its sender.
#[derive(Clone, Copy)]
struct Query(u64);

impl Query {
    #[inline(always)]
    fn new(sender: u64, id: u16) -> Self {
        Self(mix(mix(sender) ^ u64::from(id) << 16))
    }

    /// Returns its place, and what that holds if it is marked now.
    #[inline(always)]
    fn place(self) -> Option<(&'static mut u32, u32)> {
        let place = in_place(RETRIES.get_ptr_mut((self.0 >> (u64::BITS - MARK_BITS)) as u32))?;
        Some((place, (self.0 >> 20) as u32 & !0xff | (epoch() >> 2) & 0xff))
    }

    #[inline(always)]
    fn mark(self) {
        self.place().into_iter().for_each(|(place, mark)| *place = mark);
    }

    #[inline(always)]
    fn is_marked(self) -> bool {
        self.place().is_some_and(|(place, mark)| {
            (*place ^ mark) >> 8 == 0 && (mark as u8).wrapping_sub(*place as u8) <= RETRIED_WITHIN
        })
    }
}

/// Notes a query that is reported. Its socket may send it again.
#[inline(always)]
pub fn note_followed(client: End, id: u16) {
    Query::new(client.hash(), id).mark();
}

/// Notes a query that has had no answer. Any socket of its client may send it again.
#[inline(always)]
pub fn note_unanswered(client: End, trail: &Trail) {
    if trail.hops != 0 {
        Query::new(client.address, trail.dns_id).mark();
        in_place(LAST_SILENCE.get_ptr_mut(0)).into_iter().for_each(|last| *last = epoch());
    }
}

#[inline(always)]
fn hash_of_key(key: u64) -> u32 {
    (mix(key) >> 40) as u32
}

#[inline(always)]
fn by_key(key: u64) -> Option<Owner> {
    let (slot, role) = Slot::find(hash_of_key(key))?;
    let trail = &slot.flow.trails[role & 1];
    (slot.flow.is_dns != 0 && trail.hops != 0 && trail.key == key).then_some((slot, role & 1))
}

#[inline(always)]
fn by_client(client: End) -> Option<Slot> {
    let (slot, _) = Slot::find(client.port.into())?;
    let [first, last] = slot.flow.trails[0].clients;
    (slot.flow.is_dns != 0 && (first == client.hash() || last == client.hash())).then_some(slot)
}

/// Returns whether a held lookup has come from this address. A call that sends to it is then a
/// resolver's answer, and begins no flow.
#[inline(always)]
pub fn is_awaited_by(client: End) -> bool {
    super::is_on() && by_client(client).is_some()
}

/// Returns the slot of the flow that a datagram, or the one that an ICMP error quotes, belongs to.
#[inline(always)]
pub fn owner(packet: &Packet) -> Option<u32> {
    let [src, dst] = End::both_of(&packet.tuple);
    let by_key = by_key(packet.key).map(|(slot, _)| slot);
    by_key.or_else(|| by_client(dst)).or_else(|| by_client(src)).map(|slot| slot.number)
}

/// Returns the held flow of a query, which may begin one.
#[inline(always)]
pub fn owner_of_query(seen: &mut Seen<'_>, id: u16) -> Option<Owner> {
    let (client, key) = (seen.client, seen.key);
    if let Some((mut slot, trail)) = by_key(key) {
        let port = u32::from(client.port);
        if slot.flow.numbers[0] != port && slot.flow.numbers[1] != port {
            slot.flow.numbers[1] = port;
            slot.index(TRANSLATED_PORT, port)
                .or_else(|| seen.releases(&slot, Reason::Disturbed))?;
        }
        return Some((slot, trail));
    }
    let socket = seen.socket();
    let silence_ago = copied(LAST_SILENCE.get_ptr(0)).map_or(0, |last| epoch().wrapping_sub(last));
    let is_retry = (silence_ago >> 2 <= RETRIED_WITHIN.into()
        && Query::new(client.address, id).is_marked())
        || (calls::waiting(socket).is_none() && Query::new(client.hash(), id).is_marked());
    let (slot, trail) = match by_client(client) {
        // A new socket has the port of one that is gone.
        Some(slot) if slot.flow.header.socket != socket => {
            return seen.releases(&slot, Reason::Ended);
        }
        Some(mut slot) => {
            let [first, second] = &slot.flow.trails;
            let is_second = first.ids[0] == seen.id && first.dns_id != id && second.hops == 0;
            if is_retry || !is_second || slot.index(FIRST_KEY + 1, hash_of_key(key)).is_none() {
                return seen.releases(&slot, Reason::Disturbed);
            }
            (slot, 1)
        }
        None if is_retry => return None,
        None => {
            let index = |slot: &mut Slot| {
                slot.flow.numbers = [client.port.into(); 2];
                slot.index(PORT, client.port.into())?;
                slot.index(FIRST_KEY, hash_of_key(key))
            };
            (seen.begin(socket, UDP, index)?, 0)
        }
    };
    slot.flow.trails[trail].dns_id = id;
    Some((slot, trail))
}

/// Returns the held flow of a response.
#[inline(always)]
pub fn owner_of_response(seen: &mut Seen<'_>, response: Message) -> Option<Owner> {
    let slot = by_client(seen.client)?;
    let column = usize::from(slot.flow.trails[0].dns_id != response.id);
    let trail = &mut slot.flow.trails[column];
    if trail.hops == 0 || trail.dns_id != response.id || !response.is_usual_answer() {
        return seen.releases(&slot, Reason::Disturbed);
    }
    trail.code = response.code.into();
    Some((slot, column))
}
