//! The part of the tc hooks that every TCP segment passes: it is read, and given to its connection.

use aya_ebpf::programs::TcContext;
use tracer_ebpf::{
    connection::{Arrival, Connection, Micros, Step, Surroundings},
    key,
    parse::hidden,
    record::{Measured, hook},
    segment::{self, Found, Options, Segment, flag},
};
use zerocopy::FromZeros;

use crate::{
    connections,
    kernel::field,
    maps::{emit, header, micros, now, setting},
    queues, rests,
    skb::{LinearData, Skb},
};

impl Surroundings for Skb<'_> {
    #[inline(always)]
    fn nanoseconds(&self) -> u64 {
        now()
    }

    #[inline(always)]
    fn options(&self, segment: &Segment) -> Options {
        let mut options = Options::default();
        read_options(self, segment, &mut options);
        options
    }

    #[inline(always)]
    fn gso_size(&self) -> u32 {
        field!(self.ctx.skb.skb, gso_size)
    }

    #[inline(always)]
    fn samples(&self) -> bool {
        setting!(samples) != 0
    }
}

#[inline(never)]
fn read_options(skb: &Skb<'_>, segment: &Segment, options: &mut Options) {
    *options = Options::read(skb, segment);
}

/// Returns a number for the hook, the interfaces and the TTL. With the interface that it came by, a
/// packet that is led past one hook twice has two points.
#[inline(always)]
pub fn point(ctx: &TcContext, hook: u32, ttl: u8) -> u32 {
    let came_by = field!(ctx.skb.skb, ingress_ifindex);
    let links = field!(ctx.skb.skb, ifindex) ^ came_by.wrapping_mul(2053);
    links << 10 | u32::from(ttl) << 2 | hook
}

/// Measures the packet if it is a TCP segment, and returns whether it is one without SYN, FIN or RST.
/// `id` is that of its glance, or zero.
#[inline(never)]
pub fn on_packet(ctx: &TcContext, hook: u32, ethernet: bool, start: u32, id: u64) -> bool {
    let (skb, segment) = (&Skb { ctx, start }, &mut Segment::new_zeroed());
    let is_segment =
        match if start == 0 { read_directly(ctx, ethernet, segment) } else { Found::TooShort } {
            Found::TooShort => read_with_helper(skb, ethernet, segment),
            found => found == Found::Segment,
        };
    if !is_segment {
        return false;
    }
    // Older verifiers would check the rest again for each way in which the segment was parsed.
    let zero = hidden(0);
    let words: &mut [u64; size_of::<Segment>() / 8] = zerocopy::transmute_mut!(segment);
    words.iter_mut().for_each(|word| *word ^= zero);
    if hook == hook::TC_EGRESS && (segment.len != 0 || segment.flags == flag::SYN) {
        queues::on_egress(ctx, key::segment(segment.seq));
    }
    measure(skb, segment, hook, id);
    !segment.has(flag::SYN | flag::FIN | flag::RST)
}

#[inline(never)]
fn read_directly(ctx: &TcContext, ethernet: bool, segment: &mut Segment) -> Found {
    let len = field!(ctx.skb.skb, len);
    segment::read(&LinearData::of(ctx), (ethernet, len), &setting!(tunnel_ports), segment)
}

#[inline(never)]
fn read_with_helper(skb: &Skb<'_>, ethernet: bool, segment: &mut Segment) -> bool {
    let len = field!(skb.ctx.skb.skb, len).wrapping_sub(skb.start);
    segment::read(skb, (ethernet, len), &setting!(tunnel_ports), segment) == Found::Segment
}

#[inline(always)]
fn measure(skb: &Skb<'_>, segment: &Segment, hook: u32, id: u64) {
    if !give_to_connection(skb, segment, hook, id) && connections::adopt(segment, micros()) {
        give_to_connection(skb, segment, hook, id);
    }
}

/// Returns whether the segment has a connection.
#[inline(never)]
fn give_to_connection(skb: &Skb<'_>, segment: &Segment, hook: u32, id: u64) -> bool {
    let Some(found) = connections::find(&segment.tuple) else { return false };
    // A SYN with another sequence number is a new connection on an old one's ports.
    let is_syn = segment.flags & (flag::SYN | flag::ACK) == flag::SYN;
    if is_syn && found.connection.first_seq != segment.seq {
        return false;
    }
    let arrival = Arrival {
        point: point(skb.ctx, hook, segment.ttl),
        time: micros(),
        is_to_server: found.is_to_server,
        is_from_node: field!(skb.ctx.skb.skb, ingress_ifindex) == 0,
    };
    let step = found.connection.see(segment, &arrival, skb);
    if step != Step::Passed {
        connections::keep_position(&found, segment);
    }
    if step == Step::Report {
        report(found.connection, arrival.time);
    }
    if let Some(turn_began_at) = found.connection.resting() {
        rests::begin(id, turn_began_at);
    }
    true
}

/// Sends what has happened on a connection to the daemon.
#[inline(never)]
pub fn report(connection: &mut Connection, time: Micros) {
    emit(|record: &mut Measured| {
        record.header = header(hook::MEASURED, 0, 0, 0);
        (record.ends, record.report) = (connection.ends, connection.report);
    });
    connection.reported(time);
}
