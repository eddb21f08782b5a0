//! Holds the hops of SYNs, SYN-ACKs and DNS messages, and begins a held flow at its first.

use aya_ebpf::{helpers::generated::bpf_get_socket_cookie, programs::TcContext};
use tracer_ebpf::{
    dns::Message,
    glance::{DatagramGlance, End, SegmentGlance, read_tuple},
    held::{FRAME_ROOM, HeldFlow, Hop, Place},
    key::{self, mix},
    packet::{Tuple, UDP},
    parse::Bytes,
    record::hook,
};
use zerocopy::FromZeros;

use super::{
    Next, Reason, Step,
    calls::{self, HeldCall},
    gates::Gate,
    handshakes, lookups,
    slots::{self, Slot},
};
use crate::{
    backup, filter::Tracking, kernel::field, maps::now, measure, queues, skb::LinearData,
    state::KEYS,
};

/// A request or a reply at a tc hook.
pub struct Seen<'a> {
    pub ctx: &'a TcContext,
    pub place: Place,
    pub id: u64,
    pub key: u64,
    pub point: u32,
    pub client: End,
    pub server: End,
    pub is_reply: bool,
    /// The number of its bytes that are worth keeping.
    pub len: u32,
    /// What is to be done with it unless it is held.
    pub step: Step,
}

/// A held flow, and the trail of it that a packet belongs to.
pub type Owner = (Slot, usize);

impl<'a> Seen<'a> {
    #[inline(always)]
    fn read(ctx: &'a TcContext, place: Place, is_reply: bool, next: Next) -> Option<Self> {
        let mut tuple = Tuple::new_zeroed();
        let ttl = read_tuple(&LinearData::of(ctx), offsets(place), &mut tuple)?;
        let [src, dst] = End::both_of(&tuple);
        let (client, server) = if is_reply { (dst, src) } else { (src, dst) };
        let point = measure::point(ctx, (place.hook & !Place::ETHERNET).into(), ttl);
        let step = Step::to(next);
        Some(Self { ctx, place, id: 0, key: 0, point, client, server, is_reply, len: 0, step })
    }

    #[inline(always)]
    pub fn socket(&self) -> u64 {
        // SAFETY: the context is the helper's argument.
        unsafe { bpf_get_socket_cookie(self.ctx.skb.skb.cast()) }
    }

    /// Has a flow released before the packet is followed. Returns `None`, since it is not held.
    #[inline(always)]
    pub fn releases<T>(&mut self, slot: &Slot, reason: Reason) -> Option<T> {
        self.step = self.step.after_release(slot.number, reason);
        None
    }

    /// Begins a held flow, if this is the first packet of one that may be held. `index` gives it its
    /// entries in the index.
    #[inline(always)]
    pub fn begin(
        &mut self,
        socket: u64,
        protocol: u8,
        index: impl FnOnce(&mut Slot) -> Option<()>,
    ) -> Option<Slot> {
        let call = calls::waiting(socket);
        let gate = match &call {
            Some(call) => call.gate,
            None => self.gate_without_call(socket, protocol)?,
        };
        // Once it has taken the call over, keeping its first hop must not fail.
        (self.len as usize <= FRAME_ROOM).then(|| {
            LinearData::of(self.ctx).load::<u8>(usize::from((self.len as u8).wrapping_sub(1)))
        })??;
        let mut slot = Slot::at(slots::take_one(&mut self.step))?;
        let flow = &mut *slot.flow;
        (flow.header.socket, flow.gate) = (socket, gate.0);
        (flow.is_dns, flow.has_call) = ((protocol == UDP).into(), call.is_some().into());
        if index(&mut slot).is_none() {
            // It has no hop, so its release only frees it.
            return self.releases(&slot, Reason::Ended);
        }
        if let Some(HeldCall { opening, is_waiting, .. }) = call {
            (slot.flow.opening, *is_waiting) = (*opening, 0);
        }
        Some(slot)
    }

    #[inline(always)]
    fn gate_without_call(&self, socket: u64, protocol: u8) -> Option<Gate> {
        let gate = Gate::of_packet(self.point, [self.client, self.server], protocol.into());
        (gate.is_open() && !is_followed(self.key, socket)).then_some(gate)
    }

    /// Adds it to its flow's trail, and returns what is left to do.
    #[inline(always)]
    fn hold(&mut self, owner: Option<Owner>) -> Step {
        let Some((slot, trail)) = owner else { return self.step };
        if self.add_to(slot.flow, trail & 1).is_none() {
            return self.step.after_release(slot.number, Reason::Disturbed);
        }
        let is_queued = !self.is_reply || slot.flow.is_dns != 0;
        if is_queued && u32::from(self.place.hook & !Place::ETHERNET) == hook::TC_EGRESS {
            queues::on_egress(self.ctx, self.key);
        }
        self.step.then(Next::Nothing)
    }

    #[inline(always)]
    fn add_to(&self, flow: &mut HeldFlow, column: usize) -> Option<()> {
        let (trail, side) = (&mut flow.trails[column], usize::from(self.is_reply));
        let is_first = trail.hops == if self.is_reply { trail.requests } else { 0 };
        // A packet passes each point once, and a request goes no further once it is answered.
        if !is_first && (self.point == trail.points[side] || self.is_reply != trail.is_answered()) {
            return None;
        }
        let row = flow.hops.get_mut(usize::from(trail.hops))?;
        keep(self.ctx, self.place, self.len, &mut row[column])?;
        let client = self.client.hash();
        if is_first {
            (trail.times[side], trail.ids[side], trail.points[side]) = (now(), self.id, self.point);
        }
        if trail.hops == 0 {
            (trail.key, trail.signature, trail.clients[0]) = (self.key, flow.gate, client);
        }
        if !self.is_reply {
            (trail.clients[1], trail.requests) = (client, trail.hops + 1);
        }
        // The last bytes of an IP header tell a tunnel's peers apart.
        let peer: u32 = match self.place.outer_end {
            0 => 0,
            end => LinearData::of(self.ctx).load(end.wrapping_sub(4).into())?,
        };
        let way = u64::from(self.is_reply) | u64::from(client == trail.clients[0]) << 1;
        let hook = u64::from(self.point) << 32 | u64::from(peer);
        trail.signature = mix(mix(mix(trail.signature ^ way) ^ self.server.hash()) ^ hook);
        trail.hops += 1;
        Some(())
    }
}

#[inline(always)]
pub fn offsets(place: Place) -> (usize, usize) {
    (place.ip.into(), place.transport.into())
}

/// Returns whether a packet's first hops, an earlier copy of it or its socket's call were reported.
#[inline(never)]
fn is_followed(key: u64, socket: u64) -> bool {
    KEYS.get(key).is_some()
        || backup::find_socket(socket) != Tracking::Ignore
        || backup::find_key(key) != Tracking::Ignore
}

/// Copies the first `len` bytes of the packet, and where it is.
#[inline(always)]
pub fn keep(ctx: &TcContext, place: Place, len: u32, hop: &mut Hop) -> Option<()> {
    let skb = ctx.skb.skb;
    (hop.ifindex, hop.arrived_by) = (field!(skb, ifindex), field!(skb, ingress_ifindex));
    (hop.mark, hop.whole) = (field!(skb, mark), field!(skb, len));
    (hop.place, hop.copied) = (place, len);
    LinearData::of(ctx).copy_start(len as usize, &mut hop.frame)
}

/// Takes a SYN or a SYN-ACK.
#[inline(never)]
pub fn on_handshake(ctx: &TcContext, place: Place, id: u64) -> Step {
    /// Ethernet pads a shorter frame to this length.
    const SHORTEST_FRAME: u32 = 60;
    let hold = || {
        let segment = &SegmentGlance::read(&LinearData::of(ctx), place.transport.into())?;
        (field!(ctx.skb.skb, len) <= segment.payload_at.max(SHORTEST_FRAME)).then_some(())?;
        let is_reply = handshakes::is_reply(segment)?;
        let mut seen = Seen::read(ctx, place, is_reply, Next::MeasureAndFollow)?;
        (seen.id, seen.key, seen.len) = (id, key::segment(segment.seq), segment.payload_at);
        let owner = handshakes::owner_of_opening(&mut seen, segment);
        Some(seen.hold(owner))
    };
    hold().unwrap_or(Step::to(Next::MeasureAndFollow))
}

/// Takes a datagram that looks like DNS. NAT may have given it any port.
#[inline(never)]
pub fn on_datagram(ctx: &TcContext, place: Place, id: u64) -> Step {
    let hold = || {
        let (ip, transport) = offsets(place);
        let datagram = DatagramGlance::read(&LinearData::of(ctx), ip, transport)?;
        let message = Message::read(datagram.head)?;
        let mut seen = Seen::read(ctx, place, message.is_response, Next::Follow)?;
        (seen.id, seen.key) = (id, datagram.key);
        seen.len = u32::from(place.transport) + DatagramGlance::LEN as u32;
        let owner = match message.is_response {
            true => lookups::owner_of_response(&mut seen, message),
            false => lookups::owner_of_query(&mut seen, message.id),
        };
        Some(seen.hold(owner))
    };
    hold().unwrap_or(Step::to(Next::Follow))
}
