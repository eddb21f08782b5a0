//! A flight recorder's folder, which stays under a size by losing its oldest files.

use std::{fs, io::ErrorKind, path::PathBuf, time::SystemTime};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use super::format::HEADER_BYTES;

const PREFIX: &str = "viptrace-";
const EXTENSION: &str = ".vtr";
const SMALLEST: ByteSize = ByteSize::kib(64);
/// So much of the folder is lost at a time.
const PARTS: u64 = 8;
/// A monitor that keeps restarting leaves many small files.
const MOST_FILES: usize = 200;

pub struct FlightFolder {
    path: PathBuf,
    cap: u64,
}

impl FlightFolder {
    pub fn create(path: PathBuf, cap: ByteSize) -> Result<Self> {
        ensure!(cap >= SMALLEST, "--record-size must be at least {SMALLEST}");
        match fs::create_dir_all(&path) {
            // A monitor is wanted most on a node in trouble. Recording says that it fails, and tries again.
            Err(error)
                if !matches!(
                    error.kind(),
                    ErrorKind::StorageFull | ErrorKind::ReadOnlyFilesystem
                ) =>
            {
                Err(error).with_context(|| format!("cannot create --record-dir {}", path.display()))
            }
            _ => Ok(Self { path, cap: cap.0 }),
        }
    }

    pub(super) fn part_bytes(&self) -> u64 {
        self.cap / PARTS
    }

    /// The name of a run's first file. Names sort by time.
    pub(super) fn new_file(&self) -> PathBuf {
        let time = humantime::format_rfc3339_millis(SystemTime::now())
            .to_string()
            .replace([':', '-', '.'], "");
        self.path.join(format!("{PREFIX}{time}{EXTENSION}"))
    }

    /// Leaves room for one more file. Others' files, and our newest recording, are never removed.
    pub(super) fn make_room(&self) {
        let _ = fs::create_dir_all(&self.path);
        let ours = fs::read_dir(&self.path).into_iter().flatten().flatten().filter(|entry| {
            entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(PREFIX) && name.contains(EXTENSION))
        });
        let dated = ours.filter_map(|entry| {
            let meta = entry.metadata().ok()?;
            Some((meta.modified().ok()?, meta.len(), entry.path()))
        });
        let mut files: Vec<_> = dated.collect();
        files.sort();
        // A file also holds the state that it begins with, and ends only at a tick.
        let newest = files.last().map_or(0, |(_, len, _)| *len);
        let mut used = self.part_bytes() + newest.max(self.part_bytes());
        for (at, (_, len, path)) in files.iter().rev().enumerate() {
            used += len;
            // A try on a full disk leaves an empty file, which must not push out a real one.
            if (*len <= HEADER_BYTES as u64 || (at > 0 && (used > self.cap || at >= MOST_FILES)))
                && let Err(error) = fs::remove_file(path)
            {
                tracing::warn!("cannot remove {}: {error}", path.display());
            }
        }
    }
}
