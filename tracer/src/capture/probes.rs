//! Tells the kernel programs which sockets are probes, so that each is followed, even in a flood.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use tracer_core::model::net::SocketId;
use tracer_ebpf::settings::probe_slot;

use super::take_map;

#[derive(Clone)]
pub struct Probes(Arc<Mutex<Array<MapData, u64>>>);

impl Probes {
    pub(super) fn take(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(take_map(ebpf, "PROBES")?))))
    }

    /// Marks a socket as a probe's. The map forgets the oldest.
    pub fn announce(&self, socket: SocketId) -> Result<()> {
        Ok(self.0.lock().expect("no holder of this lock panics").set(
            probe_slot(socket.0),
            socket.0,
            0,
        )?)
    }
}
