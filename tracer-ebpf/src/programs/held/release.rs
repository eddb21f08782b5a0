//! Hands a held flow over to the daemon, and to the code that follows and measures flows in full.

use core::mem::offset_of;

use aya_ebpf::{
    macros::{classifier, map},
    maps::Array,
    programs::TcContext,
};
use tracer_ebpf::{
    glance::{End, read_tuple},
    held::{FRAME_ROOM, HeldFlow, Hop, MOST_HOPS, Place, Sweep, fate},
    packet::{TCP, Tuple, UDP},
    parse::{AnyBitPattern, Bytes, hidden},
    record::hook,
};

use super::{
    calls, counts,
    gates::Gate,
    hops::offsets,
    lookups,
    slots::{Slot, stage},
};
use crate::{
    client_ports, connections,
    filter::Tracking,
    follow,
    maps::{emit_start_of, in_place, now},
    skb::load_words,
    state::{FlowInfo, HookPoint},
};

/// Why a flow is released.
#[derive(Clone, Copy)]
pub enum Reason {
    /// It is complete, or has been held for long enough.
    Ended = 1,
    Disturbed,
    /// A counted connection has begun to carry data. It stays held, and is measured as well.
    HasData,
}

#[map]
static SWEEP: Array<Sweep> = Array::with_max_entries(1, 0);

/// Returns whether the daemon sweeps, without which nothing may be held.
#[inline(always)]
pub fn is_swept() -> bool {
    in_place(SWEEP.get_ptr_mut(0)).is_some_and(|sweep| sweep.is_on != 0)
}

/// It is never attached. The daemon runs it once for each place in the tables.
#[classifier]
fn viptrace_sweep(_: TcContext) -> i32 {
    if let Some(sweep) = in_place(SWEEP.get_ptr_mut(0)) {
        let place = sweep.next;
        sweep.next += 1;
        calls::sweep(place, sweep.least_age);
        if Slot::at(place)
            .is_some_and(|it| it.flow.stage != stage::FREE && it.age() >= sweep.least_age)
        {
            release(place, Reason::Ended as u32);
        }
    }
    0
}

/// `reason` is a [`Reason`].
#[inline(never)]
pub fn release(slot: u32, reason: u32) {
    Slot::at(slot).and_then(|mut slot| slot.locked(|slot| release_locked(slot, reason)));
}

#[inline(always)]
fn release_locked(slot: &mut Slot, reason: u32) {
    let has_ended = reason == Reason::Ended as u32 && slot.is_complete();
    let flow = &mut *slot.flow;
    flow.fate = match flow.stage {
        stage::COUNTED => fate::OPEN,
        stage::HELD if flow.trails[0].hops == 0 => return slot.free(),
        stage::HELD if has_ended && counts::count(flow) => match flow.is_dns {
            0 => fate::OPEN,
            _ => return slot.free(),
        },
        stage::HELD if has_ended => fate::EXAMPLE,
        stage::HELD => fate::FOLLOWED,
        _ => return slot.free(),
    };
    flow.fate = hidden(flow.fate.into()) as u8;
    read_tuples(flow);
    if flow.is_dns == 0 && core::mem::replace(&mut flow.is_measured, 1) == 0 {
        connections::take_over(flow);
    }
    if reason != Reason::HasData as u32 {
        send(flow);
        follow_from_here(flow);
        slot.free();
    }
}

struct Frame<'a>(&'a [u8; FRAME_ROOM]);

impl Bytes for Frame<'_> {
    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: usize) -> Option<T> {
        let offset = core::hint::black_box(offset);
        // SAFETY: the bytes are within the frame.
        (offset <= FRAME_ROOM - size_of::<T>())
            .then(|| unsafe { load_words(self.0.as_ptr().add(offset)) })
    }
}

#[inline(never)]
fn read_hop(hops: &[[Hop; 2]; MOST_HOPS], row: usize, tuple: &mut Tuple) {
    let Some([hop, _]) = hops.get(core::hint::black_box(row)) else { return };
    read_tuple(&Frame(&hop.frame), offsets(hop.place), tuple);
}

/// The reply's first hop shows the server's tuple, also where the request reached it unseen.
#[inline(never)]
fn read_tuples(flow: &mut HeldFlow) {
    let (requests, is_answered) = (flow.trails[0].requests, flow.trails[0].is_answered());
    let protocol = if flow.is_dns != 0 { UDP } else { TCP }.into();
    let [client, server] = &mut flow.tuples;
    (client.protocol, server.protocol) = (protocol, protocol);
    read_hop(&flow.hops, 0, client);
    read_hop(&flow.hops, usize::from(requests).wrapping_sub((!is_answered).into()), server);
    if is_answered {
        core::mem::swap(&mut server.src_port, &mut server.dst_port);
        (server.src, server.dst) = (server.dst, server.src);
    }
}

#[inline(never)]
fn send(flow: &mut HeldFlow) {
    (flow.header.time, flow.header.hook) = (now(), hook::HELD);
    let rows = hidden(flow.trails[0].hops.max(flow.trails[1].hops).into()) as usize;
    let len = offset_of!(HeldFlow, hops)
        + core::hint::black_box(rows).min(MOST_HOPS) * size_of::<[Hop; 2]>();
    if emit_start_of(flow, len) && flow.fate == fate::EXAMPLE {
        counts::add_example(flow);
    }
    if flow.fate == fate::FOLLOWED {
        Gate(flow.gate).close();
        let [client, _] = End::both_of(&flow.tuples[0]);
        let lookups = flow.trails.iter().filter(|trail| flow.is_dns != 0 && !trail.is_answered());
        lookups.for_each(|trail| lookups::note_unanswered(client, trail));
    }
}

/// Stores what following the flow in full would have stored by now.
#[inline(never)]
fn follow_from_here(flow: &mut HeldFlow) {
    let info = match flow.has_call {
        0 => follow::flow_info(&flow.tuples[0], flow.is_dns.into()),
        _ => calls::follow(&flow.opening.call),
    };
    let (first, trail) = (&flow.hops[0][0], &flow.trails[0]);
    let hook = (first.place.hook & !Place::ETHERNET).into();
    let point = HookPoint::at(hook, first.ifindex, (trail.points[0] >> 2) as u8);
    follow::follow_key(trail.key, point, &info);
    if flow.is_dns != 0 && flow.trails[1].hops != 0 {
        follow::follow_key(flow.trails[1].key, point, &info);
    }
    follow_tuples(flow, point, &info);
}

/// The tuple between the two translations takes the place of the client's, which is no longer needed.
#[inline(always)]
fn follow_tuples(flow: &mut HeldFlow, point: HookPoint, info: &FlowInfo) {
    let ([client, server], key) = (&mut flow.tuples, flow.trails[0].key);
    follow::follow_tuple(client, info, key, point, 0);
    if flow.is_dns != 0 {
        let is_placed = flow.trails[0].hops > 1;
        client_ports::store(client, if is_placed { Tracking::Ignore } else { Tracking::FollowDns });
    }
    follow::follow_tuple(server, info, key, point, 0);
    (client.dst, client.dst_port) = (server.dst, server.dst_port);
    follow::follow_tuple(client, info, key, point, 0);
}
