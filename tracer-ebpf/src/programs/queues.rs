//! `qdisc_dequeue`: the time that packets wait in the node's queues.
//!
//! The tc egress hook comes just before the queue, and stores the time under the packet's key. A few of
//! the packets that leave a queue in each tick are looked up. The key, unlike the skb's address, is
//! still the same when a shaper has cut a GSO packet into segments.

use aya_ebpf::{
    macros::{map, raw_tracepoint},
    maps::{Array, PerCpuArray},
    programs::{RawTracePointContext, TcContext},
};
use tracer_ebpf::{
    connection::Micros,
    key::mix,
    packet::Packet,
    record::{Dequeued, hook},
};
use zerocopy::FromZeros;

use crate::{
    drops::read_packet,
    kernel::{KernelPtr, field, member, netns_of_device},
    maps::{emit, header, in_place, measured_namespace, micros},
};

const STAMP_SLOTS: u32 = 1 << 14;
const LINK_SLOTS: u32 = 1 << 10;
/// The number of packets that each processor looks up in one tick.
const SAMPLES_EACH_TICK: u32 = 8;
/// The waits that are reported. A shorter one is within the ticks' error, and no queue has a longer.
const WAITS: core::ops::Range<Micros> = 11_000..20_000_000;

/// When a packet was queued.
#[repr(C)]
struct Stamp {
    id: u64,
    time: Micros,
    bytes: u32,
}

#[map]
static STAMPS: Array<Stamp> = Array::with_max_entries(STAMP_SLOTS, 0);
/// One for each interface that has been seen to have a queue, by the low bits of its index.
#[map]
static QUEUEING: Array<u8> = Array::with_max_entries(LINK_SLOTS, 0);
/// The current tick, and the number of packets that have been looked up in it.
#[map]
static SAMPLED: PerCpuArray<[u32; 2]> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
fn stamp_of(key: u64, ifindex: u32) -> Option<(u64, &'static mut Stamp)> {
    let id = mix(mix(key) ^ u64::from(ifindex));
    Some((id, in_place(STAMPS.get_ptr_mut((id >> 40) as u32 & (STAMP_SLOTS - 1)))?))
}

/// Stores the time at which the packet with this key reaches its interface's queue, if it has one.
#[inline(always)]
pub fn on_egress(ctx: &TcContext, key: u64) {
    let ifindex = field!(ctx.skb.skb, ifindex);
    if in_place(QUEUEING.get_ptr_mut(ifindex % LINK_SLOTS)).is_some_and(|flag| *flag != 0) {
        stamp(ctx, key);
    }
}

#[inline(never)]
fn stamp(ctx: &TcContext, key: u64) {
    if let Some((id, stamp)) = stamp_of(key, field!(ctx.skb.skb, ifindex)) {
        *stamp = Stamp { id, time: micros(), bytes: field!(ctx.skb.skb, len) };
    }
}

#[inline(always)]
fn on_dequeue(skb: KernelPtr) -> Option<()> {
    (skb.0 != 0).then_some(())?;
    let (time, [tick, sampled]) = (micros(), in_place(SAMPLED.get_ptr_mut(0))?);
    if *tick != time {
        (*tick, *sampled) = (time, 0);
    }
    (*sampled < SAMPLES_EACH_TICK).then(|| *sampled += 1)?;
    let device: KernelPtr = member!(skb, skb_dev);
    let netns = measured_namespace().filter(|netns| *netns == netns_of_device(device))?;
    let ifindex: u32 = member!(device, dev_ifindex);
    let flag = in_place(QUEUEING.get_ptr_mut(ifindex % LINK_SLOTS))?;
    if *flag == 0 {
        *flag = 1;
    }
    let mut packet = Packet::new_zeroed();
    read_packet(skb, &mut packet).then_some(())?;
    let (id, stamp) = stamp_of(packet.key, ifindex)?;
    let (waited, bytes) = (time.wrapping_sub(stamp.time), stamp.bytes);
    (stamp.id == id).then(|| stamp.id = 0)?;
    WAITS.contains(&waited).then(|| {
        emit(|record: &mut Dequeued| {
            record.header = header(hook::DEQUEUED, netns, 0, ifindex);
            (record.tuple, record.waited, record.bytes) = (packet.tuple, waited, bytes);
        })
    })
}

#[raw_tracepoint(tracepoint = "qdisc_dequeue")]
fn viptrace_queue(ctx: RawTracePointContext) -> i32 {
    on_dequeue(KernelPtr(ctx.arg(3)));
    0
}
