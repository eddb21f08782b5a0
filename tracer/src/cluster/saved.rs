//! Cluster state in `--state-dir`, for when there is no other.

use std::{
    fs::{self, File},
    io::Write,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};
use tracer_core::model::cluster::{ClusterState, Origin};

use crate::record;

/// A cluster file's text, as it was given.
const FROM_FILE: &str = "cluster.txt";
/// What the API said, in compact form. Its modification time is when that last held.
const FROM_API: &str = "api.json";

/// The file of the API server's own endpoints, one to a line, for when its VIP is broken.
const API_ENDPOINTS: &str = "api-endpoints.txt";

#[derive(Clone)]
pub struct StateDir(PathBuf);

pub fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

impl StateDir {
    pub fn create(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder)
            .with_context(|| format!("cannot create --state-dir {}", folder.display()))?;
        Ok(Self(folder))
    }

    pub fn save_text(&self, text: &str) {
        self.save(FROM_FILE, || Ok(text.into()));
    }

    /// Whether it was saved.
    pub fn save_state(&self, state: &ClusterState) -> bool {
        self.save(FROM_API, || Ok(record::state::to_json(state)?))
    }

    pub fn save_api_endpoints(&self, endpoints: &[SocketAddr]) {
        self.save(API_ENDPOINTS, || Ok((itertools::join(endpoints, "\n") + "\n").into()));
    }

    pub fn api_endpoints(&self) -> Vec<SocketAddr> {
        let text = fs::read_to_string(self.0.join(API_ENDPOINTS)).unwrap_or_default();
        text.split_whitespace().flat_map(str::parse).collect()
    }

    /// Says that the state last saved still holds.
    pub fn confirm(&self) {
        let _ =
            File::open(self.0.join(FROM_API)).and_then(|file| file.set_modified(SystemTime::now()));
    }

    /// A temporary file is readable by its owner only, which suits pod specs.
    fn save(&self, name: &str, bytes: impl FnOnce() -> Result<Vec<u8>>) -> bool {
        let saved = bytes().and_then(|bytes| {
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(&bytes)?;
            // A node that fails is often reset, and this is what it starts from.
            file.as_file().sync_all()?;
            Ok(file.persist(self.0.join(name))?)
        });
        saved
            .inspect_err(|error| {
                tracing::warn!("cannot save cluster state in --state-dir: {error:#}")
            })
            .is_ok()
    }

    /// The newest state that can be read, and when it was current. Its endpoints are as old.
    pub fn load(&self) -> Option<(ClusterState, SystemTime)> {
        let dated = |name| {
            Some((fs::metadata(self.0.join(name)).ok()?.modified().ok()?, self.0.join(name)))
        };
        let mut files: Vec<_> = [FROM_FILE, FROM_API].into_iter().filter_map(dated).collect();
        files.sort();
        files.into_iter().rev().find_map(|(time, path)| {
            let unreadable =
                |error: &anyhow::Error| tracing::warn!("cannot read {}: {error:#}", path.display());
            let state = read(&path).inspect_err(unreadable).ok()?;
            let origin =
                Origin { from: format!("saved state in {}", path.display()), gaps: Vec::new() };
            Some((ClusterState { origin: Some(origin), ..state }, time))
        })
    }
}

fn read(path: &Path) -> Result<ClusterState> {
    let text = fs::read_to_string(path)?;
    if path.ends_with(FROM_FILE) {
        super::file::parse(&text)
    } else {
        Ok(record::state::from_json(&text)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A folder as the first release left it, after a run from a file and one from the API.
    const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/state");

    #[test]
    fn a_state_folder_of_the_first_release_opens_whole() {
        let folder = StateDir(RELEASED.into());
        let [from_api, from_file] =
            [FROM_API, FROM_FILE].map(|name| read(&folder.0.join(name)).unwrap());
        assert_eq!(from_api.services.as_ref().map(Vec::len), Some(4));
        assert_eq!(
            (&from_api.services, &from_api.policies),
            (&from_file.services, &from_file.policies)
        );
        assert_eq!(folder.load().unwrap().0.services, from_api.services);
        assert_eq!(folder.api_endpoints().len(), 2);
        let saved_again = record::state::to_json(&from_api).unwrap();
        assert_eq!(saved_again, fs::read(folder.0.join(FROM_API)).unwrap());
    }
}
