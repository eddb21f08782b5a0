//! Whether this process has file descriptors left. Hooks, probes and queries all need them.

use nix::sys::resource::{Resource, getrlimit};
use procfs::process::Process;
use tracer_core::model::observation::Observation;

/// Reading a ruleset or a pod's namespace takes about this many at once.
const NEEDED: u64 = 16;

/// An impairment, if too few are left.
pub fn shortage() -> Option<Observation> {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).ok()?;
    let is_short = match Process::myself().and_then(|process| process.fd_count()) {
        Ok(open) => open as u64 + NEEDED > limit,
        // Counting them takes one too.
        Err(procfs::ProcError::Io(error, _)) => error.raw_os_error() == Some(nix::libc::EMFILE),
        Err(_) => false,
    };
    is_short.then(|| {
        Observation::Impaired(format!(
            "whatever needs another file descriptor, since the limit of {limit} has run out: raise it with ulimit -n"
        ))
    })
}
