//! `viptrace remote`: what `kubectl viptrace` does in its pod, whose image has no other program.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::{Exit, options::duration};
use crate::{record::Recording, run::CALLER_RENEWS_STATE};

#[derive(clap::Subcommand)]
pub enum Remote {
    /// Do nothing for this long
    Wait {
        #[arg(value_parser = duration)]
        duration: Duration,
    },
    /// Copy stdin to a new file
    Put { file: PathBuf },
    /// Copy stdin over a file in the current folder, so that no reader sees half of it
    Replace { file: PathBuf },
    /// Copy a file to stdout
    Get { file: PathBuf },
    /// Copy the files with the last part of a flight recording to 1.vtr, 2.vtr and so on, and print their number
    Collect {
        folder: PathBuf,
        #[arg(value_parser = duration)]
        last: Duration,
    },
    /// Run viptrace, interrupt it when stdin ends, and give its exit status as stderr's last line
    Run {
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
}

impl Remote {
    pub async fn run(self) -> Result<Exit> {
        match self {
            Self::Wait { duration } => tokio::time::sleep(duration).await,
            Self::Put { file } => {
                let new = File::options().write(true).create_new(true).mode(0o600).open(&file);
                new.and_then(|mut new| io::copy(&mut io::stdin(), &mut new))
                    .with_context(|| format!("cannot write {}", file.display()))?;
            }
            Self::Replace { file } => {
                replace(&file).with_context(|| format!("cannot write {}", file.display()))?
            }
            Self::Get { file } => {
                File::open(&file)
                    .and_then(|mut open| io::copy(&mut open, &mut io::stdout()))
                    .and_then(|_| io::stdout().flush())
                    .with_context(|| format!("cannot read {}", file.display()))?;
            }
            Self::Collect { folder, last } => writeln!(io::stdout(), "{}", collect(folder, last)?)?,
            // `kubectl exec` exits with 1 when it fails itself, which would read as a fault.
            Self::Run { arguments } => {
                crate::output::to_stderr(&format!("exit status {}", supervise(&arguments).await?))
            }
        }
        Ok(Exit::Healthy)
    }
}

/// The monitor goes on writing and removing its files, so the report and the caller get copies.
fn collect(folder: PathBuf, last: Duration) -> Result<usize> {
    let recordings = Recording::last(Recording::find(&[folder])?, last)?;
    let files = recordings.iter().flat_map(|(recording, start)| recording.files_since(*start));
    let copy = |(at, file): (usize, &Path)| {
        let copied = std::fs::copy(file, format!("{}.vtr", at + 1));
        copied.with_context(|| format!("cannot copy {}", file.display()))
    };
    Ok(files.enumerate().map(copy).collect::<Result<Vec<u64>>>()?.len())
}

fn replace(file: &Path) -> Result<()> {
    let mut new = tempfile::NamedTempFile::new_in(".")?;
    io::copy(&mut io::stdin(), &mut new)?;
    Ok(new.persist(file).map(drop)?)
}

/// `kubectl exec` passes no signal on. Its stdin ends when the caller closes it, or has gone.
async fn supervise(arguments: &[OsString]) -> Result<i32> {
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    let mut child =
        command.args(arguments).env(CALLER_RENEWS_STATE, "1").stdin(Stdio::null()).spawn()?;
    let (closed, has_closed) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| closed.send(io::copy(&mut io::stdin(), &mut io::sink())));
    tokio::select! {
        _ = child.wait() => {}
        _ = has_closed => if let Some(id) = child.id() {
            kill(Pid::from_raw(id.try_into()?), Signal::SIGINT)?;
        }
    }
    let status = child.wait().await?;
    status.code().with_context(|| format!("the tracer was ended by {status}"))
}
