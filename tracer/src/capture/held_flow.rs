//! Turns a flow that the kernel has held back into what following it in full would have given.

use itertools::Itertools;
use tracer_core::{
    Event,
    model::{
        net::{NetnsId, PacketKey, SocketId, Time},
        observation::{Observation, SocketEvent, SocketStep},
        packet::Point,
        query::Connection,
    },
};
use tracer_ebpf::{
    held::{HeldFlow, Hop, Place, Trail, fate},
    packet::Packet,
    parse::{TunnelPorts, parse, skip_ethernet},
    record::{self, Header, hook},
};
use zerocopy::{FromZeros, IntoBytes};

use super::decode;

/// What is needed to read a held packet.
pub struct HeldReader {
    pub ports: TunnelPorts,
    /// Whether packets' headers are kept for a recording.
    pub captures: bool,
}

impl HeldReader {
    pub fn read(&self, record: &[u8], events: &mut Vec<Event>) -> Option<()> {
        let mut flow = HeldFlow::new_zeroed();
        flow.as_mut_bytes().get_mut(..record.len())?.copy_from_slice(record);
        let key = PacketKey(flow.trails[0].key);
        match flow.fate {
            fate::OPEN => {
                events.push(Event::StillOpen { key, connection: connection(&flow)? });
                let fin = self.hop(&flow, &flow.hops[0][1], flow.header.time, 0);
                events.extend(fin.filter(|_| flow.trails[1].hops != 0).map(Event::Seen));
            }
            fate::EXAMPLE => events.push(Event::Example { key, steps: self.steps(&flow) }),
            _ => events.extend(self.steps(&flow).into_iter().map(Event::Seen)),
        }
        Some(())
    }

    /// All that happened to it, in order.
    fn steps(&self, flow: &HeldFlow) -> Vec<Observation> {
        let Trail { key, times: [began, answered], .. } = flow.trails[0];
        let (mut call, has_call) = (flow.opening.call, flow.has_call != 0);
        call.header.time = began;
        let of_socket = |step, time| {
            let event = SocketEvent {
                time: Time(time),
                netns: NetnsId(call.header.netns),
                socket: Some(SocketId(call.header.socket)),
                tuple: decode::tuple(&flow.opening.tuple).filter(|_| has_call)?,
                key: PacketKey(key),
                step,
            };
            Some(Observation::Socket(event))
        };
        let hops = flow.trails.iter().enumerate().flat_map(|(column, trail)| {
            let rows = flow.hops.iter().take(trail.hops.into()).enumerate();
            rows.map(move |(row, hops)| {
                let is_reply = row >= trail.requests.into();
                let socket = if row == 0 { flow.header.socket } else { 0 };
                (trail.times[usize::from(is_reply)], &hops[column], socket)
            })
        });
        let hops = hops.sorted_by_key(|(time, ..)| *time);
        (decode::call(&call).filter(|_| has_call).into_iter())
            .chain(of_socket(SocketStep::Opened, began))
            .chain(hops.filter_map(|(time, hop, socket)| self.hop(flow, hop, time, socket)))
            .chain(
                of_socket(SocketStep::Established, answered.max(began))
                    .filter(|_| flow.is_established != 0),
            )
            .collect()
    }

    fn hop(&self, flow: &HeldFlow, hop: &Hop, time: u64, socket: u64) -> Option<Observation> {
        let start = hop.place.start();
        let frame = hop.frame.get(start.into()..hop.copied as usize)?;
        let whole = hop.whole.saturating_sub(start.into());
        let is_ethernet = hop.place.hook & Place::ETHERNET != 0;
        let mut packet = Packet::new_zeroed();
        parse(
            frame,
            if is_ethernet { skip_ethernet(frame, 0)? } else { 0 },
            &self.ports,
            &mut packet,
        )?;
        let hook = u32::from(hop.place.hook & !Place::ETHERNET);
        let record = record::Sighting {
            header: Header { time, socket, netns: 0, hook, ifindex: hop.ifindex },
            packet,
            mark: hop.mark,
            arrived_by: hop.arrived_by,
            macs: frame.first_chunk().copied().filter(|_| is_ethernet).unwrap_or_default(),
            dns: flow.is_dns.into(),
        };
        let point = if hook == hook::TC_INGRESS { Point::TcIngress } else { Point::TcEgress };
        let headers = frame.get(..packet.headers_len() as usize).filter(|_| self.captures);
        decode::sighting(&record, point, headers.map(|bytes| decode::captured(bytes, whole)))
    }
}

/// The host's packets are translated before any hook, so only its socket has the original tuple.
fn connection(flow: &HeldFlow) -> Option<Connection> {
    let opened = decode::tuple(&flow.opening.tuple).filter(|_| flow.has_call != 0);
    let (first, last) = (decode::tuple(&flow.tuples[0])?, decode::tuple(&flow.tuples[1])?);
    Some(Connection { original: opened.unwrap_or(first), reply: last.reversed(), replied: true })
}
