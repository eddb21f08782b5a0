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

/// Measures the packet if it is a TCP segment. Returns whether it is one without SYN, FIN or RST.
#[inline(always)]
pub fn on_packet(ctx: &TcContext, hook: u32, ethernet: bool, start: u32) -> bool {
    let mut id = 0;
    match glance(ctx, hook, ethernet, start, &mut id) {
        Glanced::AtRest => true,
        Glanced::NotTcp => false,
        Glanced::ToRead => read_and_measure(ctx, hook, ethernet, start, hidden(id)),
    }
}

/// What a first look at a packet leaves to do.
enum Glanced {
    /// A segment of a sampled connection between its turns.
    AtRest,
    NotTcp,
    ToRead,
}

/// Sets `id` if the segment has one. Inlined, it would add its frame to the deepest calls, which leave
/// the program itself only 32 bytes of stack on older kernels.
#[inline(never)]
fn glance(ctx: &TcContext, hook: u32, ethernet: bool, start: u32, id: &mut u64) -> Glanced {
    let glance = match start {
        0 => segment::glance(&LinearData::of(ctx), ethernet, &setting!(tunnel_ports)),
        _ => Err(Found::TooShort),
    };
    match glance {
        Ok(segment) if setting!(samples) != 0 && rests::covers(&segment) => {
            if hook == hook::TC_EGRESS && field!(ctx.skb.skb, len) > segment.payload_at {
                queues::on_egress(ctx, key::segment(segment.seq));
            }
            Glanced::AtRest
        }
        Ok(segment) => {
            *id = segment.id;
            Glanced::ToRead
        }
        Err(Found::Other) => Glanced::NotTcp,
        Err(_) => Glanced::ToRead,
    }
}

/// `id` is that of the segment's [`segment::Glance`], or zero.
#[inline(never)]
fn read_and_measure(ctx: &TcContext, hook: u32, ethernet: bool, start: u32, id: u64) -> bool {
    let (skb, segment) = (&Skb { ctx, start }, &mut Segment::new_zeroed());
    let (direct, ports) = (LinearData::of(ctx), &setting!(tunnel_ports));
    let is_segment = match start {
        0 => match segment::read(&direct, (ethernet, field!(ctx.skb.skb, len)), ports, segment) {
            Found::TooShort => read_with_helper(skb, ethernet, segment),
            found => found == Found::Segment,
        },
        _ => read_with_helper(skb, ethernet, segment),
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
    // With the interface that it came by, a packet that is led past one hook twice has two points.
    let came_by = field!(skb.ctx.skb.skb, ingress_ifindex);
    let links = field!(skb.ctx.skb.skb, ifindex) ^ came_by.wrapping_mul(2053);
    let arrival = Arrival {
        point: links << 10 | u32::from(segment.ttl) << 2 | hook,
        time: micros(),
        is_to_server: found.is_to_server,
        is_from_node: came_by == 0,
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
