//! Packets as pcapng: an interface for each hop, and a comment that says whose packet it is.

use std::{collections::BTreeMap, io::Write, time::Duration};

use anyhow::Result;
use pcap_file::{
    DataLink, PcapError,
    pcapng::{
        PcapNgWriter,
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption},
            interface_description::{InterfaceDescriptionBlock, InterfaceDescriptionOption},
        },
    },
};
use tracer_core::model::{
    cause::Cause,
    net::FlowId,
    observation::Run,
    packet::{Point, Sighting},
    report::{FlowReport, PacketOwner},
};

use super::{one_per_packet::Chosen, printable};

const NANOSECONDS: u8 = 9;
/// Failed flows whose causes are kept for the comments.
const MOST_CAUSES: usize = 1 << 20;

/// A flow gets its cause after its packets, so the causes come from an earlier pass.
#[derive(Default)]
pub struct Causes(BTreeMap<FlowId, Cause>);

impl Causes {
    pub fn note(&mut self, flow: &FlowReport) {
        self.0.remove(&flow.id);
        self.0.extend(
            flow.cause.filter(|_| self.0.len() < MOST_CAUSES).map(|cause| (flow.id, cause)),
        );
    }
}

pub struct Pcapng<W: Write> {
    writer: PcapNgWriter<W>,
    interfaces: BTreeMap<(String, bool), u32>,
    causes: Causes,
}

/// Keeps an I/O error recognisable, so that a closed pipe can be told from a fault.
fn plain(error: PcapError) -> anyhow::Error {
    match error {
        PcapError::IoError(error) => error.into(),
        error => error.into(),
    }
}

impl<W: Write> Pcapng<W> {
    pub fn new(sink: W, causes: Causes) -> Result<Self> {
        Ok(Self {
            writer: PcapNgWriter::new(sink).map_err(plain)?,
            interfaces: BTreeMap::new(),
            causes,
        })
    }

    pub fn packet(&mut self, run: &Run, sighting: &Sighting, owner: &PacketOwner) -> Result<()> {
        self.write(run, sighting, owner, &sighting.point)
    }

    /// Writes a packet's one sighting. Its comment tells of its drop, wherever that was.
    pub fn chosen(&mut self, run: &Run, Chosen { sighting, owner, end }: &Chosen) -> Result<()> {
        self.write(run, sighting, owner, end)
    }

    fn write(
        &mut self,
        run: &Run,
        sighting: &Sighting,
        owner: &PacketOwner,
        end: &Point,
    ) -> Result<()> {
        let Some(bytes) = sighting.bytes.as_ref().filter(|bytes| !bytes.start.is_empty()) else {
            return Ok(());
        };
        let (hook, may_have_frame) = match &sighting.point {
            Point::Xdp => ("xdp", true),
            Point::TcIngress => ("tc_ingress", true),
            Point::TcEgress => ("tc_egress", true),
            Point::Drop(_) => ("drop", false),
        };
        let drop = if let Point::Drop(drop) = end { Some(drop) } else { None };
        let ethernet = may_have_frame && owner.link.as_ref().is_some_and(|link| link.mac.is_some());
        let place = owner.link.as_ref().map_or("-", |link| &link.name);
        let interface_id = self.interface(format!("{} {place} {hook}", run.node), ethernet)?;
        let fields = [
            Some(format!("flow={}", owner.flow.0)),
            owner.pod.as_ref().map(|pod| format!("pod={pod}")),
            owner.service.as_ref().map(|service| format!("service={service}")),
            Some(format!("hook={hook}")),
            drop.and_then(|drop| drop.reason.as_ref()).map(|reason| format!("reason={reason}")),
            (drop.filter(|drop| drop.reason.is_none()).and_then(|drop| drop.function.as_ref()))
                .map(|function| format!("function={function}")),
            self.causes.0.get(&owner.flow).map(|cause| format!("cause={cause}")),
        ];
        let block = EnhancedPacketBlock {
            interface_id,
            timestamp: Duration::from_nanos(run.wall_clock) + (sighting.time - run.started),
            original_len: bytes.whole_len.max(bytes.start.len() as u32),
            data: bytes.start[..].into(),
            options: vec![EnhancedPacketOption::Comment(
                option(&itertools::join(fields.into_iter().flatten(), " ")).into(),
            )],
        };
        self.writer.write_pcapng_block(block).map(|_| ()).map_err(plain)
    }

    fn interface(&mut self, name: String, ethernet: bool) -> Result<u32> {
        let (key, next) = ((name, ethernet), self.interfaces.len() as u32);
        if !self.interfaces.contains_key(&key) {
            let options = vec![
                InterfaceDescriptionOption::IfName(option(&key.0).into()),
                InterfaceDescriptionOption::IfTsResol(NANOSECONDS),
            ];
            let linktype = if ethernet { DataLink::ETHERNET } else { DataLink::RAW };
            self.writer
                .write_pcapng_block(InterfaceDescriptionBlock { linktype, snaplen: 0, options })
                .map_err(plain)?;
        }
        Ok(*self.interfaces.entry(key).or_insert(next))
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.writer.into_inner().flush()?)
    }
}

/// An option's length has 16 bits.
fn option(text: &str) -> String {
    printable(text).chars().take(4096).collect()
}
