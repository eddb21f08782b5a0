//! Decides which packets are reported.
//!
//! The user's filter holds only where a flow begins: NAT soon rewrites what it matched. So a packet
//! that matches leaves its key behind, and each later sighting of that key leaves its tuple, which
//! is what replies are matched by.

use tracer_ebpf::{
    key,
    packet::{Packet, Tuple, kind},
};

use crate::{
    backup,
    flood::{Origin, digest},
    maps::{Epoch, epoch},
    memory::{
        FLOW_HOLD, FLOWS, Flow, KEYS, Lead, PACKET_HOLD, Place, SOCKETS, Traveller, UNWANTED,
        followed, identify, short,
    },
    table::Slot,
    wanted::{self, Interest},
};

const DROPS_PER_EPOCH: u16 = 4;

/// Whether this is a datagram that need not be looked at further, as nearly all are.
#[inline(always)]
pub fn is_quiet(packet: &Packet, here: Place) -> bool {
    let (id, side) = identify(&packet.tuple);
    let Some(Slot { value: flow, .. }) = FLOWS.peek(id) else { return false };
    let side = &mut flow.sides[side & 1];
    match flow.client {
        UNWANTED => side.epoch == epoch() as u16 && KEYS.get(packet.key).is_none(),
        _ => flow.lead.dns == 0 && side.skips(packet, here),
    }
}

/// Stores a packet's key. A key goes to the backup when it spills, or when its slot is reused.
#[inline(never)]
fn store_key(key: u64, first: Place, lead: &Lead, left_out: Epoch) {
    if let Some((old_key, old)) = KEYS.displaced_by(key) {
        backup::add_key(old_key, old.lead.dns);
    }
    if let Some(traveller) = KEYS.claim(key, if left_out == 0 { PACKET_HOLD } else { 0 }) {
        *traveller = Traveller { lead: *lead, first, left_out };
    }
    if left_out == 0 && KEYS.peek(key).is_none() {
        backup::add_key(key, lead.dns);
    }
}

#[inline(always)]
fn follow_key(key: u64, here: Place, lead: &Lead) {
    store_key(key, here, lead, 0);
}

/// Whether to report a request at this hook and the rest, or to leave it out as part of a flood.
#[inline(never)]
fn admit(key: u64, here: Place, lead: &Lead, socket: u64) -> bool {
    let mut first = here;
    if let Some(Slot { value: known, .. }) = KEYS.get(key) {
        if known.first == Place::SOCKET && known.left_out == 0 {
            known.first = here;
            return true;
        }
        if known.first != here {
            if known.left_out == 0 || known.left_out == epoch() {
                return known.left_out == 0;
            }
            first = known.first;
        }
    }
    let admitted = lead.origin.admits(socket);
    store_key(key, first, lead, if admitted { 0 } else { epoch() });
    admitted
}

#[inline(never)]
fn follow_tuple(tuple: &Tuple, lead: &Lead, key: u64, here: Place, len: u16) {
    let (id, side) = identify(tuple);
    if let Some(flow) = FLOWS.claim(id, FLOW_HOLD) {
        flow.reset(lead, side as u32);
        let side = &mut flow.sides[side & 1];
        (side.sampled, side.first) = (short(key), here);
        (side.epoch, side.largest) = (epoch() as u16, len);
    }
}

/// Follows a socket's tuple in both directions, and the segment with this key to its hops.
#[inline(always)]
pub fn follow_socket(tuple: &Tuple, key: u64, lead: &Lead) {
    follow_tuple(tuple, lead, key, Place::SOCKET, 0);
    follow_key(key, Place::SOCKET, lead);
}

#[inline(always)]
fn lead_of(tuple: &Tuple, dns: u32) -> Lead {
    Lead { origin: Origin::new(digest(&tuple.src), &tuple.dst, tuple.dst_port), dns }
}

/// Follows an open connection, if it is of interest.
#[inline(never)]
pub fn take_up(tuple: &Tuple, key: u64) -> bool {
    let wanted = followed(identify(tuple).0).is_some() || wanted::midstream(tuple);
    if wanted {
        follow_socket(tuple, key, &lead_of(tuple, 0));
    }
    wanted
}

/// Fills in `lead` if this packet, its socket or the filter says that its flow is followed.
#[inline(never)]
fn find_lead(packet: &Packet, socket: u64, lead: &mut Lead) -> bool {
    if let Some(known) = KEYS.get(packet.key) {
        *lead = known.value.lead;
        return true;
    }
    let mut interest = Interest::None;
    if packet.opens() {
        if let Some(caller) = SOCKETS.get(socket) {
            *lead = caller.value.lead;
            return true;
        }
        interest = wanted::forward(&packet.tuple).max(backup::find_socket(socket));
    }
    let needs_backup = match packet.kind {
        // After NAT to another port, only the key says that a datagram is DNS.
        kind::DATAGRAM => interest != Interest::Dns,
        kind::SYN | kind::SEGMENT | kind::FIN => interest == Interest::None,
        // The keys of the other kinds are never stored.
        _ => false,
    };
    if needs_backup {
        interest = interest.max(backup::find_key(packet.key));
    }
    if interest == Interest::None {
        return false;
    }
    *lead = lead_of(&packet.tuple, interest.dns());
    true
}

/// Decides on a packet whose tuple is not followed yet.
#[inline(always)]
fn first_sight(packet: &Packet, here: Place, socket: u64) -> Option<Lead> {
    let mut lead = Lead::NONE;
    if !find_lead(packet, socket, &mut lead) {
        if packet.kind == kind::DATAGRAM {
            pass_over(&packet.tuple);
        }
        return None;
    }
    (!packet.opens() || admit(packet.key, here, &lead, socket)).then(|| {
        follow_tuple(&packet.tuple, &lead, packet.key, here, packet.len);
        lead
    })
}

#[inline(never)]
fn pass_over(tuple: &Tuple) {
    let (id, side) = identify(tuple);
    let fresh = || {
        let flow = FLOWS.claim(id, 0)?;
        flow.reset(&Lead::NONE, UNWANTED);
        Some(flow)
    };
    if let Some(flow) = FLOWS.peek(id).map(|slot| &mut slot.value).or_else(fresh) {
        flow.sides[side & 1].epoch = epoch() as u16;
    }
}

#[inline(always)]
fn was_left_out(key: u64) -> bool {
    KEYS.get(key).is_some_and(|known| known.value.left_out == epoch())
}

/// Decides on a packet at a tc or XDP hook, unless it is a plain segment.
#[inline(never)]
pub fn passing(packet: &Packet, here: Place, socket: u64) -> Interest {
    let (id, side) = identify(&packet.tuple);
    // A SYN with another key begins anew, even on an old connection's ports.
    let is_current = |slot: &&mut Slot<Flow>| {
        packet.kind != kind::SYN || slot.value.sides[side & 1].sampled == short(packet.key)
    };
    let Some(slot) = followed(id).filter(is_current) else {
        return match first_sight(packet, here, socket) {
            Some(lead) => Interest::of(lead.dns),
            // A tuple that has long been silent may have lost its slot.
            None if !matches!(packet.kind, kind::RST | kind::FIN | kind::ICMP_ERROR) => {
                Interest::None
            }
            None if was_left_out(key::answered(packet.key)) => Interest::None,
            None if wanted::midstream(&packet.tuple) => Interest::Plain,
            None => Interest::None,
        };
    };
    let lead = slot.value.lead;
    match packet.kind {
        kind::DATAGRAM => {
            if lead.dns == 0 && slot.value.sides[side & 1].skips(packet, here) {
                return Interest::None;
            }
            slot.value.sides[side & 1].sample(packet, here);
            slot.hold(FLOW_HOLD);
            if slot.value.client != side as u32 {
                follow_key(packet.key, here, &lead);
            } else if !admit(packet.key, here, &lead, socket) {
                return Interest::None;
            }
        }
        kind::SYN if !admit(packet.key, here, &lead, socket) => return Interest::None,
        kind::SYN_ACK => KEYS.peek(key::answered(packet.key)).into_iter().for_each(Slot::release),
        kind::FIN | kind::RST => slot.release(),
        _ => {}
    }
    Interest::of(lead.dns)
}

/// Decides on a dropped packet.
#[inline(never)]
pub fn dropped(packet: &Packet, socket: u64) -> Interest {
    if was_left_out(packet.key) {
        return Interest::None;
    }
    let (id, side) = identify(&packet.tuple);
    let lead = match followed(id) {
        Some(Slot { value: flow, .. }) => {
            let side = &mut flow.sides[side & 1];
            if side.drop_epoch != epoch() as u16 {
                (side.drop_epoch, side.drops) = (epoch() as u16, 0);
            }
            // Datagrams may all have one key, so even the sampled packet's drops have a limit.
            let sampled =
                side.sampled == short(packet.key) || flow.lead.dns != 0 || packet.kind == kind::SYN;
            if side.drops >= if sampled { 64 * DROPS_PER_EPOCH } else { DROPS_PER_EPOCH } {
                return Interest::None;
            }
            side.drops += 1;
            let lead = flow.lead;
            let is_admitted = || admit(packet.key, Place::DROP, &lead, socket);
            (!packet.opens() || is_admitted()).then_some(lead)
        }
        None => first_sight(packet, Place::DROP, socket).or_else(|| {
            (packet.kind == kind::SEGMENT && take_up(&packet.tuple, packet.key))
                .then(|| lead_of(&packet.tuple, 0))
        }),
    };
    let Some(lead) = lead else { return Interest::None };
    if packet.opens() {
        lead.origin.charge();
    }
    Interest::of(lead.dns)
}
