//! Where recordings are saved on the caller's machine. Only their owner can read them.

use std::{
    fs::File,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result};
use tempfile::{Builder, NamedTempFile};

use crate::{remote, terminal::narrate, tracer_pod::TracerPod};

/// The recording's name in its pod.
pub fn name_in(pod: &TracerPod) -> String {
    format!("{}.vtr", pod.node())
}

/// A folder that cannot be written must not cost the evidence, so it is tried before the run.
pub fn check_folder(folder: &Path) -> Result<()> {
    new_file(folder, "viptrace").map(drop)
}

fn prefix(label: &str) -> String {
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    format!("{label}-{}-", now.replace([':', '-'], ""))
}

fn cannot_save(folder: &Path) -> String {
    format!("cannot save in {}: choose --record-dir", folder.display())
}

/// Its name is one that no file had.
fn new_file(folder: &Path, label: &str) -> Result<NamedTempFile> {
    let file = Builder::new().prefix(&prefix(label)).suffix(".vtr").tempfile_in(folder);
    file.with_context(|| cannot_save(folder))
}

pub fn save(pod: &TracerPod, folder: &Path) -> Result<PathBuf> {
    let file = new_file(folder, &pod.node().to_string())?;
    remote::get(pod, &name_in(pod), file.reopen()?)?;
    Ok(announce(file.keep()?.1))
}

/// Saves the files of one recording in a new folder.
pub fn save_parts(pod: &TracerPod, names: &[String], folder: &Path) -> Result<PathBuf> {
    let (label, private) = (prefix(&pod.node().to_string()), PermissionsExt::from_mode(0o700));
    let new = Builder::new().prefix(&label).permissions(private).tempdir_in(folder);
    let new = new.with_context(|| cannot_save(folder))?;
    for name in names {
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(new.path().join(name));
        remote::get(pod, name, file.with_context(|| cannot_save(folder))?)?;
    }
    Ok(announce(new.keep()))
}

fn announce(path: PathBuf) -> PathBuf {
    let path: PathBuf = path.components().collect();
    narrate(&format!("saved {}", path.display()));
    path
}
