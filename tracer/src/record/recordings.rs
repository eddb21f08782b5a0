//! Sorts files and folders into runs, and reads each run's files as one.

use std::{
    collections::BTreeMap,
    fmt,
    fs::{self, File},
    io::{self, BufReader, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use itertools::Itertools;
use tempfile::NamedTempFile;
use tracer_core::model::{
    cluster::ClusterState,
    net::Time,
    observation::{Observation, Run},
};

use super::{
    format::HEADER_BYTES,
    parts::Stream,
    reader::{CUT, Reader},
};

const MOST_FILES: usize = 10_000;

struct Part {
    /// As the user gave it.
    name: String,
    path: PathBuf,
    /// A pipe can be read only once, so it is read from a copy.
    _copy: Option<NamedTempFile>,
    run: Run,
    begins: Time,
}

/// A file that is cut or damaged, so that the rest of it cannot be read.
pub struct Damage {
    file: String,
    why: String,
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the rest of the recording {}: {}", self.file, self.why)
    }
}

/// One run on one node.
pub struct Recording(Vec<Part>);

impl Recording {
    /// In the order that they were given. A file given twice counts once.
    pub fn find(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let mut parts = Vec::new();
        for path in paths {
            let found = if path.is_dir() {
                in_folder(path)
            } else {
                Part::open(path).map(|part| vec![part])
            };
            parts.extend(found.with_context(|| format!("cannot read {}", path.display()))?);
            ensure!(
                parts.len() <= MOST_FILES,
                "more than {MOST_FILES} files: give fewer at a time"
            );
        }
        let mut recordings: Vec<Self> = Vec::new();
        for part in parts {
            match recordings.iter_mut().find(|recording| recording.0[0].run == part.run) {
                Some(recording) => recording.0.push(part),
                None => recordings.push(Self(vec![part])),
            }
        }
        for Self(parts) in &mut recordings {
            parts.sort_by_key(|part| part.begins);
            parts.dedup_by_key(|part| part.begins);
        }
        Ok(recordings)
    }

    pub fn run(&self) -> &Run {
        &self.0[0].run
    }

    /// The size of its files, in bytes.
    pub fn size(&self) -> u64 {
        self.0.iter().flat_map(|part| part.path.metadata()).map(|meta| meta.len()).sum()
    }

    /// The runs that reach into the last so much of each node's recordings, each with the start of
    /// that period on the wall clock. A monitor that was restarted has several runs.
    pub fn last(all: Vec<Self>, length: Duration) -> Result<Vec<(Self, Duration)>> {
        let ends: Vec<Duration> = all.iter().map(Self::end).try_collect()?;
        let by_node = all.iter().map(|it| it.run().node.clone()).zip(ends.iter().copied());
        let latest: BTreeMap<String, Duration> = by_node.sorted().collect();
        let in_period = all.into_iter().zip(ends).filter_map(|(recording, end)| {
            let start = latest[&recording.run().node].saturating_sub(length);
            (end >= start).then_some((recording, start))
        });
        Ok(in_period.collect())
    }

    /// The files that hold what happened from `start` on. Each begins with the state that it needs.
    pub fn files_since(&self, start: Duration) -> impl Iterator<Item = &Path> {
        let first = self.0.iter().rposition(|part| self.wall_clock(part.begins) <= start);
        self.0[first.unwrap_or(0)..].iter().map(|part| &*part.path)
    }

    fn wall_clock(&self, time: Time) -> Duration {
        Duration::from_nanos(self.run().wall_clock) + (time - self.run().started)
    }

    /// The wall-clock time of its last tick.
    fn end(&self) -> Result<Duration> {
        for part in self.0.iter().rev() {
            let times = part.reader()?.filter_map(|observation| match observation {
                Observation::Ready { time, .. }
                | Observation::Tick(time)
                | Observation::End(time) => Some(time),
                _ => None,
            });
            if let Some(time) = times.max() {
                return Ok(self.wall_clock(time));
            }
        }
        Ok(self.wall_clock(self.run().started))
    }

    /// The cluster state that its last readable file began with.
    pub fn cluster(&self) -> Result<Option<ClusterState>> {
        for part in self.0.iter().rev() {
            let preamble = part.reader()?.take_while(|o| !matches!(o, Observation::Ready { .. }));
            for observation in preamble {
                if let Observation::Cluster(state) = observation {
                    return Ok(Some(*state));
                }
            }
        }
        Ok(None)
    }

    /// Gives `each` every observation. Damage and gaps come as observations too.
    /// `progress` advances by the bytes that are read.
    pub fn read(
        &self,
        progress: &ProgressBar,
        each: impl FnMut(Observation) -> Result<()>,
    ) -> Result<Vec<Damage>> {
        let (mut stream, mut damaged) = (Stream::new(self.0.len(), each), Vec::new());
        stream.pass(Observation::Run(Box::new(self.run().clone())))?;
        for (at, part) in self.0.iter().enumerate() {
            let source = BufReader::new(progress.wrap_read(File::open(&part.path)?));
            let (mut reader, file) = (Reader::new(source)?, &part.name);
            if at > 0 {
                stream.resume(file, &mut reader)?;
            }
            let is_whole = stream.read(&mut reader)?;
            if let Some(why) = reader.damage.or_else(|| (!is_whole).then(|| CUT.into())) {
                let damage = Damage { file: file.clone(), why };
                stream.pass(Observation::Blind(damage.to_string()))?;
                damaged.push(damage);
            }
            if let skipped @ 1.. = reader.skipped {
                stream.pass(Observation::Blind(format!(
                    "{skipped} records in {file} of kinds that this version does not know"
                )))?;
            }
        }
        stream.end()?;
        tracing::info!("read {} observations of {}", stream.count, self.run().node);
        Ok(damaged)
    }
}

/// A folder may hold other files too.
fn in_folder(folder: &Path) -> Result<Vec<Part>> {
    let files = fs::read_dir(folder)?.map_ok(|entry| entry.path()).filter_ok(|path| path.is_file());
    let files: Vec<PathBuf> = files.take(MOST_FILES + 1).try_collect()?;
    let open = |path: &PathBuf| {
        Part::open(path)
            .inspect_err(|error| tracing::warn!("skipping {}: {error:#}", path.display()))
            .ok()
    };
    let parts = files.iter().sorted().filter_map(open).collect_vec();
    ensure!(!parts.is_empty(), "it holds no recording");
    Ok(parts)
}

impl Part {
    fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let copy = match (&*name, path.is_file()) {
            ("-", _) => Some(spool(io::stdin(), path)?),
            (_, false) => Some(spool(File::open(path)?, path)?),
            (_, true) => read_header(File::open(path)?, path).map(|_| None)?,
        };
        let path = copy.as_ref().map_or(path, NamedTempFile::path).into();
        let run = Run { node: name.clone(), ..Run::default() };
        let mut part = Self { name, path, _copy: copy, run, begins: Time(0) };
        let mut reader = part.reader()?;
        match (reader.next(), &reader.damage) {
            (Some(Observation::Run(run)), _) => part.run = *run,
            (None, Some(damage)) if damage != CUT => bail!("{damage}"),
            (None, _) => {}
            (Some(_), _) => bail!("it is damaged: it does not begin with a run"),
        }
        part.begins = reader
            .find_map(|o| if let Observation::Ready { time, .. } = o { Some(time) } else { None })
            .unwrap_or(Time(u64::MAX));
        Ok(part)
    }

    fn reader(&self) -> Result<Reader<BufReader<File>>> {
        Reader::new(BufReader::new(File::open(&self.path)?))
    }
}

/// Reads a file's first bytes, and refuses them unless they are a recording's.
fn read_header(source: impl Read, path: &Path) -> Result<Vec<u8>> {
    let mut header = Vec::new();
    source.take(HEADER_BYTES as u64).read_to_end(&mut header)?;
    crate::gzip::refuse(&header, path)?;
    Reader::new(&header[..])?;
    Ok(header)
}

/// Refuses what is no recording before copying it: a device may never end.
fn spool(mut source: impl Read, path: &Path) -> Result<NamedTempFile> {
    let header = read_header(&mut source, path)?;
    let mut copy = NamedTempFile::new()?;
    io::copy(&mut header.chain(source), &mut copy)?;
    Ok(copy)
}
