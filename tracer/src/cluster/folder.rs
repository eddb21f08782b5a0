//! Reads a folder of cluster files, such as the one that `kubectl cluster-info dump` writes.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, ensure};
use tracer_core::model::cluster::ClusterState;
use walkdir::{DirEntry, WalkDir};

use super::{MAX_FILE_BYTES, file, read_cluster_text, store::Store};

const MOST_FILES: usize = 10_000;
const MOST_DEPTH: usize = 4;
/// A file with one of these endings must be readable. Any other may be a note or a log.
const ENDINGS: [&str; 4] = ["json", "yaml", "yml", "gz"];

fn is_wanted(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() == 0 || !(name.starts_with('.') || name == "logs.txt")
}

pub fn read(folder: &Path) -> Result<ClusterState> {
    let walk = WalkDir::new(folder).follow_links(true).max_depth(MOST_DEPTH).sort_by_file_name();
    let (mut files, mut bytes) = (Vec::new(), 0);
    for entry in walk.into_iter().filter_entry(is_wanted) {
        let entry = entry?;
        if entry.file_type().is_file() {
            bytes += entry.metadata()?.len();
            files.push(entry.into_path());
        }
        ensure!(files.len() <= MOST_FILES, "it has more than {MOST_FILES} files");
        ensure!(bytes <= MAX_FILE_BYTES, "its files are larger than {} MiB", MAX_FILE_BYTES >> 20);
    }
    let (mut store, mut has_objects) = (Store::default(), false);
    for path in &files {
        let text = File::open(path).map_err(Into::into).and_then(|it| read_cluster_text(it, path));
        let added = text.and_then(|text| file::add_text(&mut store, &text));
        let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
        match added {
            Ok(()) => has_objects = true,
            Err(error) if ENDINGS.iter().any(|known| ending == *known) => {
                return Err(error).with_context(|| format!("in {}", path.display()));
            }
            Err(error) => {
                let line = format!("skipping {}: {error:#}", path.display());
                tracing::warn!("{}", crate::output::printable(&line))
            }
        }
    }
    ensure!(has_objects, "it holds no cluster file");
    Ok(store.state())
}
