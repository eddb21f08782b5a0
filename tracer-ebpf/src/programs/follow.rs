//! The decision of which packets are reported.
//!
//! The user's filter can match only a flow's first tuple, because NAT then rewrites it. So the key
//! of a matching packet is stored. Each later hook that sees the key stores the packet's tuple
//! there, and replies are matched by those tuples.

use tracer_ebpf::{
    key::{self, hash_address},
    packet::{Packet, Tuple, kind},
};

use crate::{
    backup, client_ports,
    filter::{self, Tracking},
    flood::DropBuckets,
    maps::{Epoch, epoch, is_probe},
    rests,
    state::{
        FLOW_LIFETIME, FLOWS, FlowInfo, FlowState, HookPoint, KEYS, NOT_FOLLOWED, PACKET_LIFETIME,
        PacketState, SOCKETS, followed_flow, short_key, tuple_id,
    },
    table::Slot,
};

/// The number of drops reported in an epoch for one direction of a tuple, unless the packet is
/// sampled.
const DROPS_PER_EPOCH: u16 = 4;

/// Returns whether a datagram is known not to be reported. If its flow is sampled, those after it
/// with the same `glance` id are let pass sooner.
#[inline(never)]
pub fn can_skip_datagram(packet: &Packet, point: HookPoint, glance: u64) -> bool {
    let (id, direction) = tuple_id(&packet.tuple);
    let Some(Slot { value: flow, .. }) = FLOWS.get_unspilled(id) else { return false };
    let direction = &mut flow.directions[direction & 1];
    match flow.request_direction {
        NOT_FOLLOWED => direction.epoch == epoch() as u16 && KEYS.get(packet.key).is_none(),
        _ if flow.info.dns == 0 && direction.should_skip(packet, point) => {
            rests::begin_for_datagrams(glance, direction);
            true
        }
        _ => false,
    }
}

/// Stores a packet's key. A key goes to the backup when it spills, or when its slot is reused.
#[inline(never)]
fn store_key(key: u64, first_hook: HookPoint, info: &FlowInfo, suppressed_in: Epoch) {
    if let Some((old_key, old)) = KEYS.displaced_by(key) {
        backup::add_key(old_key, old.info.dns);
    }
    if let Some(entry) = KEYS.insert(key, if suppressed_in == 0 { PACKET_LIFETIME } else { 0 }) {
        *entry = PacketState { info: *info, first_hook, suppressed_in };
    }
    if suppressed_in == 0 && KEYS.get_unspilled(key).is_none() {
        backup::add_key(key, info.dns);
    }
}

/// Follows the packet with this key at its later hooks.
#[inline(always)]
pub fn follow_key(key: u64, point: HookPoint, info: &FlowInfo) {
    store_key(key, point, info, 0);
}

/// Returns whether a request is reported, or is suppressed as part of a flood. The decision is
/// stored under its key, so that its later hooks make the same one.
#[inline(never)]
fn admit(key: u64, point: HookPoint, info: &FlowInfo, socket: u64) -> bool {
    let mut first_hook = point;
    if let Some(Slot { value: entry, .. }) = KEYS.get(key) {
        if entry.first_hook == HookPoint::SOCKET && entry.suppressed_in == 0 {
            entry.first_hook = point;
            return true;
        }
        if entry.first_hook != point {
            if entry.suppressed_in == 0 || entry.suppressed_in == epoch() {
                return entry.suppressed_in == 0;
            }
            first_hook = entry.first_hook;
        }
    }
    let admitted = info.buckets.admits(socket);
    store_key(key, first_hook, info, if admitted { 0 } else { epoch() });
    admitted
}

/// Follows a tuple in both directions, with this packet as its first sample.
#[inline(never)]
pub fn follow_tuple(tuple: &Tuple, info: &FlowInfo, key: u64, point: HookPoint, len: u16) {
    let (id, direction) = tuple_id(tuple);
    if let Some(flow) = FLOWS.insert(id, FLOW_LIFETIME) {
        flow.reset(info, direction as u32);
        let direction = &mut flow.directions[direction & 1];
        (direction.sampled, direction.first_hook) = (short_key(key), point);
        (direction.epoch, direction.largest) = (epoch() as u16, len);
    }
}

/// Follows a socket's tuple in both directions, and the segment with this key at each hook.
#[inline(always)]
pub fn follow_socket(tuple: &Tuple, key: u64, info: &FlowInfo) {
    follow_tuple(tuple, info, key, HookPoint::SOCKET, 0);
    follow_key(key, HookPoint::SOCKET, info);
}

/// Returns the properties of a flow that has no call, from its first tuple.
#[inline(always)]
pub fn flow_info(tuple: &Tuple, dns: u32) -> FlowInfo {
    FlowInfo {
        buckets: DropBuckets::new(hash_address(&tuple.src), &tuple.dst, tuple.dst_port),
        dns,
    }
}

/// Follows an established connection if its tuple is known or matches the filter, and returns
/// whether it does.
#[inline(never)]
pub fn follow_established(tuple: &Tuple, key: u64) -> bool {
    let is_followed =
        followed_flow(tuple_id(tuple).0).is_some() || filter::matches_either_direction(tuple);
    if is_followed {
        follow_socket(tuple, key, &flow_info(tuple, 0));
    }
    is_followed
}

/// Returns whether a packet's key, its socket or the filter says that its flow is followed. If so,
/// it fills in `info`.
#[inline(never)]
fn find_flow_info(packet: &Packet, socket: u64, info: &mut FlowInfo) -> bool {
    if let Some(entry) = KEYS.get(packet.key) {
        *info = entry.value.info;
        return true;
    }
    let mut tracking = Tracking::Ignore;
    if packet.can_start_flow() {
        if let Some(entry) = SOCKETS.get(socket) {
            *info = entry.value.info;
            return true;
        }
        tracking = filter::match_request(&packet.tuple).max(backup::find_socket(socket));
        // Where no cgroup hook saw a probe's call, a socket load balancer may have sent it anywhere.
        if tracking == Tracking::Ignore && is_probe(socket) {
            tracking = Tracking::of(packet.tuple.dst_port, packet.tuple.protocol);
        }
    }
    let needs_backup = match packet.kind {
        // After NAT to another port, only the key says that a datagram is DNS.
        kind::DATAGRAM => tracking != Tracking::FollowDns,
        kind::SYN | kind::SEGMENT | kind::FIN => tracking == Tracking::Ignore,
        // The keys of the other kinds are never stored.
        _ => false,
    };
    if needs_backup {
        tracking = tracking.max(backup::find_key(packet.key));
    }
    if tracking == Tracking::Ignore {
        return false;
    }
    *info = flow_info(&packet.tuple, tracking.dns());
    true
}

/// Starts to follow the tuple of a packet, if the packet is to be reported.
#[inline(always)]
fn follow_new_tuple(packet: &Packet, point: HookPoint, socket: u64) -> Option<FlowInfo> {
    let mut info = FlowInfo::NONE;
    if !find_flow_info(packet, socket, &mut info) {
        if packet.kind == kind::DATAGRAM {
            cache_filter_miss(&packet.tuple);
        }
        return None;
    }
    if packet.kind == kind::DATAGRAM {
        store_client_port(packet, info.dns);
    }
    (!packet.can_start_flow() || admit(packet.key, point, &info, socket)).then(|| {
        follow_tuple(&packet.tuple, &info, packet.key, point, packet.len);
        info
    })
}

/// Stores the source of a datagram with a new tuple. It must be called before the key is stored.
#[inline(never)]
fn store_client_port(packet: &Packet, dns: u32) {
    let is_first = KEYS.get(packet.key).is_none();
    let unplaced = if is_first { Tracking::from_dns_flag(dns) } else { Tracking::Ignore };
    client_ports::store(&packet.tuple, unplaced);
}

/// Follows a datagram of no known tuple as a reply, if it is for a client whose request vanished.
#[inline(never)]
pub fn on_unknown_datagram(packet: &Packet, point: HookPoint) -> Tracking {
    let is_known = followed_flow(tuple_id(&packet.tuple).0).is_some();
    let tracking =
        if is_known { Tracking::Ignore } else { client_ports::take_reply(&packet.tuple) };
    if tracking != Tracking::Ignore {
        let info = flow_info(&packet.tuple, tracking.dns());
        follow_tuple(&packet.tuple, &info, packet.key, point, packet.len);
        follow_key(packet.key, point, &info);
        if let Some(flow) = followed_flow(tuple_id(&packet.tuple).0) {
            flow.value.request_direction ^= 1;
        }
    }
    tracking
}

/// Records that a UDP tuple is not followed, so that its next datagrams in this epoch skip the
/// filter.
#[inline(never)]
fn cache_filter_miss(tuple: &Tuple) {
    let (id, direction) = tuple_id(tuple);
    let fresh = || {
        let flow = FLOWS.insert(id, 0)?;
        flow.reset(&FlowInfo::NONE, NOT_FOLLOWED);
        Some(flow)
    };
    if let Some(flow) = FLOWS.get_unspilled(id).map(|slot| &mut slot.value).or_else(fresh) {
        flow.directions[direction & 1].epoch = epoch() as u16;
    }
}

/// Returns whether the packet with this key was suppressed in this epoch, as part of a flood.
#[inline(always)]
fn was_suppressed(key: u64) -> bool {
    KEYS.get(key).is_some_and(|entry| entry.value.suppressed_in == epoch())
}

/// Returns whether this is a SYN-ACK or RST that acknowledges a followed SYN. That holds whatever
/// has become of its addresses, as between two steps of NAT or with direct server return.
#[inline(always)]
fn answers_followed_syn(packet: &Packet) -> bool {
    matches!(packet.kind, kind::SYN_ACK | kind::RST)
        && KEYS.get(key::syn_of_reply(packet.key)).is_some_and(|syn| syn.value.suppressed_in == 0)
}

/// Returns whether to report a packet at a tc or XDP hook, and updates its flow's state. It is not
/// called for TCP data or ACKs.
#[inline(never)]
pub fn on_packet(packet: &Packet, point: HookPoint, socket: u64) -> Tracking {
    let (id, direction) = tuple_id(&packet.tuple);
    // A SYN with a different key is a new connection, even if it reuses an old one's ports.
    let is_current = |slot: &&mut Slot<FlowState>| {
        packet.kind != kind::SYN
            || slot.value.directions[direction & 1].sampled == short_key(packet.key)
    };
    let Some(slot) = followed_flow(id).filter(is_current) else {
        return match follow_new_tuple(packet, point, socket) {
            Some(info) => Tracking::from_dns_flag(info.dns),
            None if answers_followed_syn(packet) => Tracking::Follow,
            None if !matches!(packet.kind, kind::RST | kind::FIN | kind::ICMP_ERROR) => {
                Tracking::Ignore
            }
            None if was_suppressed(key::syn_of_reply(packet.key)) => Tracking::Ignore,
            // The entry of an idle connection may have been overwritten, so ask the filter.
            None if filter::matches_either_direction(&packet.tuple) => Tracking::Follow,
            None => Tracking::Ignore,
        };
    };
    let info = slot.value.info;
    match packet.kind {
        kind::DATAGRAM => {
            if info.dns == 0 && slot.value.directions[direction & 1].should_skip(packet, point) {
                return Tracking::Ignore;
            }
            slot.value.directions[direction & 1].sample(packet, point);
            slot.expire_after(FLOW_LIFETIME);
            if slot.value.request_direction != direction as u32 {
                follow_key(packet.key, point, &info);
            } else if !admit(packet.key, point, &info, socket) {
                return Tracking::Ignore;
            }
        }
        kind::SYN if !admit(packet.key, point, &info, socket) => return Tracking::Ignore,
        kind::SYN_ACK => {
            KEYS.get_unspilled(key::syn_of_reply(packet.key)).into_iter().for_each(Slot::release)
        }
        kind::FIN | kind::RST => slot.release(),
        // NAT rewrites the tuple that it quotes, perhaps to one that no hook has seen.
        kind::ICMP_ERROR => follow_key(packet.key, point, &info),
        _ => {}
    }
    Tracking::from_dns_flag(info.dns)
}

/// Returns whether to report a dropped packet, and updates its flow's state.
#[inline(never)]
pub fn on_drop(packet: &Packet, socket: u64) -> Tracking {
    if was_suppressed(packet.key) {
        return Tracking::Ignore;
    }
    let (id, direction) = tuple_id(&packet.tuple);
    let info = match followed_flow(id) {
        Some(Slot { value: flow, .. }) => {
            let direction = &mut flow.directions[direction & 1];
            if direction.drop_epoch != epoch() as u16 {
                (direction.drop_epoch, direction.drops) = (epoch() as u16, 0);
            }
            // Datagrams may all have one key, so even the sampled packet's drops have a limit.
            let sampled = direction.sampled == short_key(packet.key)
                || flow.info.dns != 0
                || packet.kind == kind::SYN;
            if direction.drops >= if sampled { 64 * DROPS_PER_EPOCH } else { DROPS_PER_EPOCH } {
                return Tracking::Ignore;
            }
            direction.drops += 1;
            let info = flow.info;
            let is_admitted = || admit(packet.key, HookPoint::DROP, &info, socket);
            (!packet.can_start_flow() || is_admitted()).then_some(info)
        }
        None => follow_new_tuple(packet, HookPoint::DROP, socket).or_else(|| {
            (packet.kind == kind::SEGMENT && follow_established(&packet.tuple, packet.key))
                .then(|| flow_info(&packet.tuple, 0))
        }),
    };
    let Some(info) = info else {
        let is_reply = answers_followed_syn(packet)
            || (packet.kind == kind::DATAGRAM && client_ports::wants_drop(&packet.tuple));
        return if is_reply { Tracking::Follow } else { Tracking::Ignore };
    };
    if packet.can_start_flow() {
        info.buckets.add_drop();
    }
    Tracking::from_dns_flag(info.dns)
}
