//! The framing of a recording. `docs/recording.md` describes it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracer_core::model::{
    observation::Observation,
    packet,
    query::{Answer, Query},
};

use super::stored::{Call, DropNotice, Fragment, Point, Record, Sighting, SocketEvent, Stored};

pub const MAGIC: [u8; 12] = *b"\x89viptrace\r\n\0";
pub const VERSION: u32 = 1;
pub const HEADER_BYTES: usize = MAGIC.len() + size_of::<u32>();
/// For a block, both compressed and not. One record may be a whole cluster's state.
pub const MAX_BLOCK_BYTES: usize = 256 << 20;

pub fn header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

pub fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

/// Each of these begins a record in Postcard, which reads several times faster than MessagePack and
/// cannot gain fields. The first byte begins nothing in MessagePack.
const PACKET: [u8; 2] = [0xc1, 1];
const CALL: [u8; 2] = [0xc1, 2];
const SOCKET: [u8; 2] = [0xc1, 3];
const FRAGMENT: [u8; 2] = [0xc1, 4];
const NOTICED: [u8; 2] = [0xc1, 5];

/// With its length.
pub fn record(observation: &Observation) -> Result<Vec<u8>> {
    const USUAL_BYTES: usize = 256;
    fn packed(tag: [u8; 2], value: &impl Serialize) -> postcard::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(USUAL_BYTES);
        bytes.extend(tag);
        postcard::to_extend(value, bytes)
    }
    Ok(with_length(&match observation {
        Observation::Packet(sighting)
            if let packet::Point::Drop(drop) = &sighting.point
                && let Some(notice) = &drop.notice =>
        {
            let part: Option<Fragment> = Stored::store(&sighting.packet.fragment);
            packed(NOTICED, &(Sighting::store(sighting), part, DropNotice::store(notice)))?
        }
        Observation::Packet(sighting) => match &sighting.packet.fragment {
            Some(part) => packed(FRAGMENT, &(Sighting::store(sighting), Fragment::store(part)))?,
            None => packed(PACKET, &Sighting::store(sighting))?,
        },
        Observation::Call(call) => packed(CALL, &Call::store(call))?,
        Observation::Socket(event) => packed(SOCKET, &SocketEvent::store(event))?,
        other => rmp_serde::to_vec(&Record::store(other))?,
    }))
}

/// None for a kind that this version does not know.
pub fn observation(record: &[u8]) -> Option<Observation> {
    /// No record nests nearly this deep.
    const MAX_DEPTH: usize = 32;
    fn unpacked<S: Stored<T> + DeserializeOwned, T>(bytes: &[u8]) -> Option<T> {
        postcard::from_bytes::<S>(bytes).ok().map(S::load)
    }
    match record.split_first_chunk() {
        Some((&PACKET, rest)) => unpacked::<Sighting, _>(rest).map(Observation::Packet),
        Some((&FRAGMENT, rest)) => {
            let (mut sighting, part) = postcard::from_bytes::<(Sighting, Fragment)>(rest).ok()?;
            sighting.packet.fragment = Some(part);
            Some(Observation::Packet(sighting.load()))
        }
        Some((&NOTICED, rest)) => {
            let (mut sighting, part, notice): (Sighting, _, _) = postcard::from_bytes(rest).ok()?;
            let Point::Drop(drop) = &mut sighting.point else { return None };
            (drop.notice, sighting.packet.fragment) = (Some(notice), part);
            Some(Observation::Packet(sighting.load()))
        }
        Some((&CALL, rest)) => unpacked::<Call, _>(rest).map(Observation::Call),
        Some((&SOCKET, rest)) => unpacked::<SocketEvent, _>(rest).map(Observation::Socket),
        _ => {
            let mut decoder = rmp_serde::Deserializer::from_read_ref(record);
            decoder.set_max_depth(MAX_DEPTH);
            Record::deserialize(&mut decoder).ok().map(|record| upgraded(record.load()))
        }
    }
}

/// The first release had no answer for a sysctl that does not exist, and stored the error's text.
fn upgraded(observation: Observation) -> Observation {
    match observation {
        Observation::Answer(query @ Query::Setting(_), Answer::Unavailable(error))
            if error.ends_with("(os error 2)") =>
        {
            Observation::Answer(query, Answer::Absent)
        }
        other => other,
    }
}

pub fn block(records: &[u8]) -> Result<Vec<u8>> {
    ensure!(
        records.len() <= MAX_BLOCK_BYTES,
        "one record is larger than {} MiB",
        MAX_BLOCK_BYTES >> 20
    );
    let mut compressor = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
    compressor.include_checksum(true)?;
    Ok(with_length(&compressor.compress(records)?))
}
