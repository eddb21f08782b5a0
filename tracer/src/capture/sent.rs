//! Learns where NICs' drivers free the packets that they have sent.
//!
//! Some do that through `kfree_skb`, so that every packet looks dropped. The drop hook keeps one
//! stack for each place that frees packets without a reason. Once a place is known to free sent
//! ones, the hook ignores it, and what it had counted there is left out.

use std::collections::HashMap;

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{self, MapData},
};
use tracer_core::is_completed_transmission;
use tracer_ebpf::record::{Site, sent_by, stage};
use zerocopy::FromBytes;

use super::{kernel::Reasons, names::Names, take_map};

pub struct SentPackets {
    /// The first [`Site`] at each address.
    sites: maps::HashMap<MapData, u64, [u8; size_of::<Site>()]>,
    /// The addresses that the drop hook ignores.
    ignored: maps::HashMap<MapData, u64, u8>,
    /// For each address that has been looked at, whether it frees sent packets.
    known: HashMap<u64, bool>,
}

impl SentPackets {
    pub fn take(ebpf: &mut Ebpf) -> Result<Self> {
        let (sites, ignored) = (take_map(ebpf, "SITES")?, take_map(ebpf, "SENT")?);
        Ok(Self { sites, ignored, known: HashMap::new() })
    }

    /// Returns whether a packet that was freed at `site` had been sent. If so, it has the drop hook
    /// ignore that place.
    pub fn learn(&mut self, site: &Site, names: &Names) -> bool {
        let function = names.function(site.location);
        let is_sent = site.stage != stage::OTHER
            && match &function {
                Some(function) => is_completed_transmission(function, &names.stack(&site.stack)),
                // Without names, the last step that has a reason is all that there is to go by.
                None => site.stage == stage::AT_NIC && names.coverage == Reasons::Most,
            };
        if is_sent && self.known.insert(site.location, true) != Some(true) {
            // A kernel with frame pointers gives the helper's address, and not its caller's.
            let is_helper = function.is_some_and(|name| name.contains("kfree_skb"));
            let devices = if is_helper { sent_by::NICS } else { sent_by::ANY_DEVICE };
            // If the map is full, each of those packets is sorted out here instead.
            drop(self.ignored.insert(site.location, devices, 0));
        }
        is_sent
    }

    /// Returns whether the code at this address frees sent packets.
    pub fn are_freed_at(&mut self, location: u64, names: &Names) -> bool {
        if let Some(known) = self.known.get(&location) {
            return *known;
        }
        let site = self.sites.get(&location, 0).ok();
        let site = site.and_then(|bytes| Site::read_from_bytes(&bytes).ok());
        let is_sent = site.is_some_and(|site| self.learn(&site, names));
        self.known.insert(location, is_sent);
        is_sent
    }
}
