//! Writes a recording, in blocks that each stand alone.

use std::{
    fs::{File, OpenOptions, Permissions},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tracer_core::model::observation::Observation;

use super::{FlightFolder, format, preamble::Preamble};

const FLUSH_AT_BYTES: usize = 1 << 18;
/// The time after which a flight recorder tries to write again, since a full disk is often emptied.
const RETRY_AFTER: Duration = Duration::from_secs(30);
const OWNER_ONLY: u32 = 0o600;

/// One file of a recording.
struct Part {
    file: File,
    block: Vec<u8>,
    /// Compressed bytes since its preamble.
    grown: u64,
}

impl Part {
    fn write(&mut self, observation: &Observation) -> Result<()> {
        self.block.extend(format::record(observation)?);
        // A file's state is a block of its own, which does not count towards its size.
        if matches!(observation, Observation::Ready { .. }) {
            self.flush()?;
            self.grown = 0;
        }
        if self.block.len() >= FLUSH_AT_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if !self.block.is_empty() {
            let block = format::block(&std::mem::take(&mut self.block))?;
            self.file.write_all(&block)?;
            self.grown += block.len() as u64;
        }
        Ok(())
    }

    fn begin(&mut self) -> Result<()> {
        Ok(self.file.write_all(&format::header())?)
    }
}

struct Rotation {
    after_bytes: u64,
    parts: u32,
    preamble: Preamble,
    /// Set for a flight recorder.
    folder: Option<FlightFolder>,
}

impl Rotation {
    fn new(after_bytes: u64, folder: Option<FlightFolder>) -> Self {
        Self { after_bytes, parts: 0, preamble: Preamble::default(), folder }
    }
}

pub struct Recorder {
    /// None once writing has failed. The run goes on without it.
    part: Option<Part>,
    path: PathBuf,
    force: bool,
    rotation: Option<Rotation>,
    failed: Option<Instant>,
}

impl Recorder {
    /// `-` is standard output.
    pub fn create(path: &Path, force: bool, rotate_after: Option<u64>) -> Result<Self> {
        let rotation = rotate_after.map(|after_bytes| Rotation::new(after_bytes, None));
        Ok(Self::new(Ok(open(path, force)?), path.into(), force, rotation))
    }

    pub fn in_folder(folder: FlightFolder) -> Self {
        folder.make_room();
        let (path, after_bytes) = (folder.new_file(), folder.part_bytes());
        Self::new(open(&path, false), path, false, Some(Rotation::new(after_bytes, Some(folder))))
    }

    fn new(first: Result<Part>, path: PathBuf, force: bool, rotation: Option<Rotation>) -> Self {
        let mut recorder = Self { part: None, path, force, rotation, failed: None };
        if let Err(error) = first.and_then(|part| recorder.part.insert(part).begin()) {
            recorder.fail(&error);
        }
        recorder
    }

    pub fn write(&mut self, observation: &Observation) {
        self.attempt(|part| part.write(observation));
        let Some(rotation) = &mut self.rotation else { return };
        rotation.preamble.note(observation);
        let is_due = match &self.part {
            Some(part) => part.grown > 0 && part.grown >= rotation.after_bytes,
            None => {
                rotation.folder.is_some()
                    && self.failed.is_some_and(|time| time.elapsed() >= RETRY_AFTER)
            }
        };
        if is_due
            && matches!(observation, Observation::Tick(_))
            && let Err(error) = self.rotate()
        {
            self.fail(&error);
        }
    }

    fn rotate(&mut self) -> Result<()> {
        let Some(rotation) = &mut self.rotation else { return Ok(()) };
        rotation.parts += 1;
        rotation.folder.iter().for_each(FlightFolder::make_room);
        let next = open(&self.path.with_added_extension(rotation.parts.to_string()), self.force)?;
        if let Some(part) = &mut self.part {
            part.write(&Observation::Rotated)?;
            part.flush()?;
        }
        let part = self.part.insert(next);
        part.begin()?;
        rotation.preamble.observations().iter().try_for_each(|observation| part.write(observation))
    }

    pub fn flush(&mut self) {
        self.attempt(Part::flush);
    }

    fn attempt(&mut self, step: impl FnOnce(&mut Part) -> Result<()>) {
        if let Some(Err(error)) = self.part.as_mut().map(step) {
            self.fail(&error);
        }
    }

    fn fail(&mut self, error: &anyhow::Error) {
        let path = self.path.display();
        tracing::error!(
            "recording to {path} stopped: {error:#}. Tracing goes on, and what was written stays readable"
        );
        (self.part, self.failed) = (None, Some(Instant::now()));
    }
}

fn open(path: &Path, force: bool) -> Result<Part> {
    let part = |file| Part { file, block: Vec::new(), grown: 0 };
    if path == Path::new("-") {
        return Ok(part(io::stdout().as_fd().try_clone_to_owned()?.into()));
    }
    // A device or a pipe holds nothing that could be lost.
    let replaces = force || path.metadata().is_ok_and(|meta| !meta.is_file());
    let mut options = OpenOptions::new();
    options.write(true).mode(OWNER_ONLY).create_new(!replaces).create(replaces).truncate(replaces);
    let file = match options.open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            bail!("{} exists: choose another name, or pass --force to overwrite it", path.display())
        }
        opened => {
            opened.with_context(|| format!("cannot write the recording {}", path.display()))?
        }
    };
    if file.metadata()?.is_file() {
        file.set_permissions(Permissions::from_mode(OWNER_ONLY))?;
    }
    Ok(part(file))
}
