//! Reads a recording one block at a time. No input makes it panic, or hold more than one block.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, Bytes};
use tracer_core::model::observation::Observation;

use super::format::{self, HEADER_BYTES, MAGIC, MAX_BLOCK_BYTES, VERSION};

pub const CUT: &str = "it was cut";
/// How a recording begins once a terminal has put a carriage return before each line feed, and how
/// viptrace's refusal to write one to a terminal does.
const THROUGH_TERMINAL: [&[u8]; 2] = [b"\x89viptrace\r\r", b"viptrace: -w - "];

pub struct Reader<R> {
    source: R,
    block: Bytes,
    /// Why reading stopped before the end of the file, if it did.
    pub damage: Option<String>,
    /// Records of kinds that this version does not know.
    pub skipped: u64,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Result<Self> {
        let mut reader = Self { source, block: Bytes::new(), damage: None, skipped: 0 };
        let header = reader.read_up_to(HEADER_BYTES)?;
        let (magic, version) = header.split_at(header.len().min(MAGIC.len()));
        ensure!(!header.is_empty(), "it is empty");
        ensure!(
            !THROUGH_TERMINAL.iter().any(|start| header.starts_with(start)),
            "it went through a terminal, which changes a recording's bytes: copy it again without a terminal, as by `kubectl exec` without -t"
        );
        ensure!(
            MAGIC.starts_with(magic),
            "it is not a viptrace recording; make one with `viptrace trace -w FILE`"
        );
        reader.damage = (header.len() < HEADER_BYTES).then(|| CUT.into());
        let version = version.try_into().map_or(VERSION, u32::from_le_bytes);
        ensure!(
            version <= VERSION,
            "it is from a newer version of viptrace (format {version}; this one reads up to {VERSION}): upgrade to read it"
        );
        Ok(reader)
    }

    /// Reads up to `len` bytes. The buffer grows with what is read, since a damaged length can be
    /// huge.
    fn read_up_to(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.source.by_ref().take(len as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// None at the end of the file.
    fn next_block(&mut self) -> Result<Option<Bytes>> {
        let len = match self.read_up_to(4)?[..] {
            [] => return Ok(None),
            [a, b, c, d] => u32::from_le_bytes([a, b, c, d]) as usize,
            _ => bail!(CUT),
        };
        let too_large =
            || format!("it has a block over the limit of {} MiB", MAX_BLOCK_BYTES >> 20);
        ensure!(len <= MAX_BLOCK_BYTES, too_large());
        let frame = self.read_up_to(len)?;
        ensure!(frame.len() == len, CUT);
        let size = zstd::zstd_safe::get_frame_content_size(&frame)
            .ok()
            .flatten()
            .context("it is damaged")?;
        ensure!(size <= MAX_BLOCK_BYTES as u64, too_large());
        Ok(Some(zstd::bulk::decompress(&frame, size as usize).context("it is damaged")?.into()))
    }

    /// Gives the length of the record that the block now begins with.
    fn next_record(&mut self) -> Result<Option<usize>> {
        while self.block.is_empty() {
            let Some(block) = self.next_block()? else { return Ok(None) };
            self.block = block;
        }
        let len = self.block.try_get_u32_le().ok().map(|len| len as usize);
        len.filter(|len| *len <= self.block.len()).map(Some).context("it is damaged")
    }
}

impl<R: Read> Iterator for Reader<R> {
    type Item = Observation;

    fn next(&mut self) -> Option<Observation> {
        while self.damage.is_none() {
            let len = self
                .next_record()
                .map_err(|error| self.damage = Some(format!("{error:#}")))
                .ok()??;
            let decoded = format::observation(&self.block[..len]);
            self.block.advance(len);
            if decoded.is_some() {
                return decoded;
            }
            self.skipped += 1;
        }
        None
    }
}
