//! A lab's temporary folder, whose recordings can be kept to make fixtures from.

use std::{
    env, fs, io,
    path::{Path, PathBuf},
};

use tempfile::TempDir;

/// Names a folder. Each scenario's recordings are copied there, under the scenario's name.
const KEEP_IN: &str = "LAB_RECORDINGS";

pub struct LabFolder(TempDir);

impl LabFolder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().expect("a temporary folder"))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    fn copy_recordings(&self, to: &Path) -> io::Result<()> {
        fs::create_dir_all(to)?;
        for entry in walkdir::WalkDir::new(self.path()) {
            let entry = entry?;
            if entry.file_name().to_string_lossy().contains(".vtr") {
                fs::copy(entry.path(), to.join(entry.file_name()))?;
            }
        }
        Ok(())
    }
}

impl Drop for LabFolder {
    fn drop(&mut self) {
        if let Some(kept) = env::var_os(KEEP_IN).map(PathBuf::from) {
            let scenario = std::thread::current().name().unwrap_or("lab").replace("::", "-");
            if let Err(error) = self.copy_recordings(&kept.join(scenario)) {
                eprintln!("cannot keep the recordings in {}: {error}", kept.display());
            }
        }
    }
}
