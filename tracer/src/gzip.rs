//! Recognises a file that was compressed on its way here.

use std::path::Path;

use anyhow::{Result, ensure};
use tracer_core::model::text::quoted;

const MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Fails, with the command that unpacks the file, if these are the first bytes of gzip's format.
pub fn refuse(start: &[u8], path: &Path) -> Result<()> {
    let command = match path.extension() {
        _ if path == Path::new("-") => "gunzip".into(),
        Some(ending) if ending == "gz" => format!("gunzip -k {}", quoted(path.display())),
        _ => format!("gunzip < {0} > {0}.unpacked", quoted(path.display())),
    };
    ensure!(!start.starts_with(&MAGIC), "it is compressed with gzip: unpack it with `{command}`");
    Ok(())
}
