//! A tc hook's first look at a packet, which is all that a busy node's packets mostly get.

use aya_ebpf::programs::TcContext;
use tracer_ebpf::{
    dns::Message,
    glance::{self, DatagramGlance, SegmentGlance},
    held::{FRAME_ROOM, Place},
    key,
    packet::{TCP, UDP},
    parse::hidden,
    record::hook,
    segment::{self, Found, Layout, flag},
};

use crate::{
    held::{self, Next, Step},
    kernel::field,
    maps::setting,
    queues, rests,
    skb::LinearData,
};

/// The longest link header that is looked past.
const MOST_START: usize = 96;

/// Returns what is left to do, and the packet's [`glance::id`] or zero. `start` is the offset of the IP
/// header, on a link that is not Ethernet. The deepest calls leave it only 96 bytes of stack on older kernels.
#[inline(always)]
pub fn take(ctx: &TcContext, hook: u32, start: Option<usize>) -> (Step, u64) {
    let bytes = &LinearData::of(ctx);
    let (unread, other) = ((Step::to(Next::MeasureAndFollow), 0), (Step::to(Next::Follow), 0));
    let at = match start {
        None => segment::locate(bytes, true, &setting!(tunnel_ports)),
        Some(start @ 0..=MOST_START) => segment::locate_from(bytes, start, &setting!(tunnel_ports)),
        Some(_) => return unread,
    };
    let at = match at {
        Ok(at) if matches!(at.protocol, TCP | UDP) => at,
        Ok(_) | Err(Found::Other) => return other,
        Err(_) => return unread,
    };
    let Some(id) = glance::id(bytes, at.ip, at.transport) else { return unread };
    let place = place(hook, start, at);
    if at.protocol == TCP {
        let Some(segment) = SegmentGlance::read(bytes, at.transport) else { return unread };
        if setting!(samples) != 0 && rests::covers(id, segment.flags) {
            if hook == hook::TC_EGRESS && field!(ctx.skb.skb, len) > segment.payload_at {
                queues::on_egress(ctx, key::segment(segment.seq));
            }
            return (Step::DONE, id);
        }
        match place {
            Some(place) if segment.flags & flag::SYN != 0 => {
                (held::on_handshake(ctx, hide(place), id), id)
            }
            Some(place) => (held::on_segment(ctx, hide(place), id), id),
            None => (unread.0, id),
        }
    } else {
        let Some(datagram) = DatagramGlance::read(bytes, at.ip, at.transport) else { return other };
        if let Some(place) = place.filter(|_| Message::read(datagram.head).is_some()) {
            return (held::on_datagram(ctx, hide(place), id), id);
        } else if rests::covers_datagram(id, &datagram) {
            if hook == hook::TC_EGRESS {
                queues::on_egress(ctx, datagram.key);
            }
            return (Step::DONE, id);
        }
        (other.0, id)
    }
}

/// Like [`take`], for a program that has no stack left for it.
#[inline(never)]
pub fn take_without_ethernet(ctx: &TcContext, hook: u32, start: u32, id: &mut u64) -> Step {
    let step;
    (step, *id) = take(ctx, hook, Some(hidden(start.into()) as usize));
    step
}

/// Returns the bytes of the packet's [`Place`], or `None` if it cannot be held.
#[inline(always)]
fn place(hook: u32, start: Option<usize>, at: Layout) -> Option<u32> {
    // A place has no room for the start of a tunnel's outer header.
    (start.unwrap_or(0) == 0 || at.outer_end == 0).then_some(())?;
    let hook = hook as usize | if start.is_none() { Place::ETHERNET.into() } else { 0 };
    let packed = hook | at.outer_end << 8 | at.ip << 16 | at.transport << 24;
    (held::is_on() && at.transport < FRAME_ROOM).then_some((packed as u32).to_le())
}

/// The verifier would check the code that holds a packet again for each layout.
#[inline(always)]
fn hide(place: u32) -> Place {
    zerocopy::transmute!(hidden(place.into()) as u32)
}
