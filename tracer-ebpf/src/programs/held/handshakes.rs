//! A held TCP connection, from its SYN until it ends or has been open for long.
//!
//! Its segments find it by their sequence numbers, which NAT leaves alone. Each end's numbers must stay
//! in the *block* that they began in, so that one entry of the index serves them all.

use aya_ebpf::programs::TcContext;
use tracer_ebpf::{glance::SegmentGlance, held::Place, packet::TCP, segment::flag};

use super::{
    Next, Reason, Step, calls, counts,
    hops::{self, Owner, Seen},
    is_on, release,
    slots::{Slot, stage},
};
use crate::{kernel::field, skb::LinearData};

const BLOCK_BITS: u32 = 18;
const CLIENT: usize = 0;
const SERVER: usize = 1;

#[inline(always)]
fn block(number: u32) -> u32 {
    number >> BLOCK_BITS
}

/// Returns the connection that has this sequence number, and the end that it is from.
#[inline(always)]
fn find(number: u32) -> Option<(Slot, usize)> {
    let (slot, end) = Slot::find(block(number))?;
    (slot.flow.is_dns == 0 && block(slot.flow.numbers[end & 1]) == block(number))
        .then_some((slot, end & 1))
}

/// Returns the connection whose SYN has this sequence number.
#[inline(always)]
fn find_by_syn(first: u32) -> Option<Slot> {
    find(first).map(|(slot, _)| slot).filter(|slot| slot.flow.numbers[CLIENT] == first)
}

/// Returns the slot of the open connection that may have this sequence number.
#[inline(always)]
pub fn owner(number: u32) -> Option<u32> {
    find(number).filter(|(slot, _)| slot.flow.stage != stage::CLOSED).map(|(slot, _)| slot.number)
}

/// Sends the held connection that has this sequence number, if there is one.
#[inline(always)]
pub fn disturb_connection(number: u32) {
    if let Some(slot) = is_on().then(|| owner(number)).flatten() {
        release(slot, Reason::Disturbed as u32);
    }
}

/// Notes that a socket has taken the answer to the SYN with this sequence number. A health check may go on
/// to send a reset, and never an ACK.
#[inline(always)]
pub fn note_established(first: u32) {
    if let Some(slot) = is_on().then(|| find_by_syn(first)).flatten() {
        slot.flow.is_established = 1;
    }
}

/// Tells a SYN-ACK from a SYN. Returns `None` for any other segment.
#[inline(always)]
pub fn is_reply(segment: &SegmentGlance) -> Option<bool> {
    let is_plain = segment.flags & (flag::SYN | flag::FIN | flag::RST) == flag::SYN;
    is_plain.then_some(segment.flags & flag::ACK != 0)
}

/// Returns the held flow of a SYN or a SYN-ACK. A SYN may begin one.
#[inline(always)]
pub fn owner_of_opening(seen: &mut Seen<'_>, segment: &SegmentGlance) -> Option<Owner> {
    let seq = segment.seq;
    let first = if seen.is_reply { segment.ack.wrapping_sub(1) } else { seq };
    let give_number = |slot: &mut Slot, end: usize| {
        slot.flow.numbers[end] = seq;
        (block(seq.wrapping_add(2)) == block(seq)).then(|| slot.index(end, block(seq)))?
    };
    let Some(mut slot) = find_by_syn(first) else {
        (!seen.is_reply).then_some(())?;
        let socket = calls::sender_of_syn(seen.key).unwrap_or_else(|| seen.socket());
        return Some((seen.begin(socket, TCP, |slot| give_number(slot, CLIENT))?, 0));
    };
    let is_expected = slot.flow.stage == stage::HELD
        && match slot.flow.trails[0].is_answered() {
            true => slot.flow.numbers[SERVER] == seq,
            false => !seen.is_reply || give_number(&mut slot, SERVER).is_some(),
        };
    if is_expected { Some((slot, 0)) } else { seen.releases(&slot, Reason::Disturbed) }
}

/// Takes any segment without a SYN.
#[inline(never)]
pub fn on_segment(ctx: &TcContext, place: Place, id: u64) -> Step {
    let follow = Step::to(Next::MeasureAndFollow);
    let Some(segment) = SegmentGlance::read(&LinearData::of(ctx), place.transport.into()) else {
        return follow;
    };
    let Some((mut slot, end)) = find(segment.seq) else { return follow };
    let (numbers, is_reset) = (slot.flow.numbers, segment.flags & flag::RST != 0);
    let (own, other) =
        if end == CLIENT { (numbers[0], numbers[1]) } else { (numbers[1], numbers[0]) };
    let disturbed = follow.after_release(slot.number, Reason::Disturbed);
    let has_other_ack = segment.flags & flag::ACK != 0 && block(segment.ack) != block(other);
    let is_other_reset = is_reset && slot.flow.stage == stage::CLOSED && segment.seq != own;
    if has_other_ack || is_other_reset || !slot.flow.trails[0].is_answered() {
        // It is another connection's, or its answer took another way. The sweep will find that.
        return follow;
    }
    if slot.flow.stage == stage::HELD {
        if is_reset || end == SERVER {
            return disturbed;
        } else if slot.locked(establish) != Some(true) {
            return follow.after_release(slot.number, Reason::Ended);
        }
    }
    let flow = &mut *slot.flow;
    let len = field!(ctx.skb.skb, len).wrapping_sub(segment.payload_at);
    if flow.stage != stage::COUNTED {
        // It has closed, and these are its last hops.
    } else if is_reset {
        // A reset that begins with any other tuple shows that a translation was forgotten.
        let [request, reply] = flow.trails[0].ids;
        if id != request && id != reply {
            return disturbed;
        }
        // Its later hops are known by its number.
        (flow.numbers[end], flow.stage) = (segment.seq, stage::CLOSED);
    } else if block(segment.seq.wrapping_add(len).wrapping_add(1)) != block(own) {
        return follow.after_release(slot.number, Reason::Ended);
    } else if len != 0 && flow.is_measured == 0 {
        return Step::to(Next::Measure).after_release(slot.number, Reason::HasData);
    } else if segment.flags & flag::FIN != 0 && flow.has_ended[end] == 0 {
        flow.has_ended[end] = 1;
        if flow.has_ended[end ^ 1] != 0 {
            flow.stage = stage::CLOSED;
        } else if hops::keep(ctx, place, segment.payload_at, &mut flow.hops[0][1]).is_some() {
            flow.trails[1].hops = 1;
        }
    }
    Step::to(if flow.is_measured != 0 { Next::Measure } else { Next::Nothing })
}

/// Ends a handshake, and returns whether it has been counted.
#[inline(always)]
fn establish(slot: &mut Slot) -> bool {
    slot.flow.is_established = 1;
    if slot.flow.stage == stage::HELD && counts::count(slot.flow) {
        slot.flow.stage = stage::COUNTED;
    }
    slot.flow.stage == stage::COUNTED
}
