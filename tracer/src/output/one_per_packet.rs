//! Keeps one sighting of each packet, so that Wireshark does not take its hops for retransmissions.
//!
//! That is the sighting nearest to the client: a request's first, and a reply's last. The two
//! directions then have the same addresses, whatever NAT does further on.

use std::{collections::BTreeMap, time::Duration};

use tracer_core::model::{
    net::{FlowId, PacketKey, Time},
    packet::{Point, Sighting},
    report::PacketOwner,
};

/// The longest time from a packet's first hop to its last. It can wait 3 s for ARP.
const LONGEST_PATH: Duration = Duration::from_secs(5);

pub struct Chosen {
    pub sighting: Sighting,
    pub owner: PacketOwner,
    /// Where the packet ended, which is its drop if it had one.
    pub end: Point,
}

/// The packets of one recording that may yet be seen again, by when each was first seen.
#[derive(Default)]
pub struct OnePerPacket(BTreeMap<(Time, FlowId, PacketKey), Chosen>);

impl OnePerPacket {
    pub fn add(&mut self, sighting: &Sighting, owner: PacketOwner) {
        let packet = (owner.first_seen, owner.flow, sighting.packet.key);
        let is_drop = matches!(sighting.point, Point::Drop(_));
        match self.0.get_mut(&packet) {
            Some(chosen) if is_drop || !owner.is_reply => chosen.end = sighting.point.clone(),
            _ => {
                let (sighting, end) = (sighting.clone(), sighting.point.clone());
                self.0.insert(packet, Chosen { sighting, owner, end });
            }
        }
    }

    /// Takes the packets whose paths have ended by `now`, oldest first.
    pub fn take_ended(&mut self, now: Time) -> impl Iterator<Item = Chosen> {
        std::iter::from_fn(move || {
            let oldest = self.0.first_entry().filter(|it| now - it.key().0 > LONGEST_PATH)?;
            Some(oldest.remove())
        })
    }
}
