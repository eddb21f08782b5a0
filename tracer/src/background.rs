//! Work that must go on while the main loop is busy, and must not hold that loop up.

use std::io;

/// A runtime for one thread.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    /// They answer queries, which are mostly single system calls.
    const BLOCKING_THREADS: usize = 4;
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // Sockets are polled often, since a probe's must be reset as soon as it connects.
    builder.enable_all().event_interval(4).max_blocking_threads(BLOCKING_THREADS).build()
}

/// Runs `work` on a thread and a runtime of its own, until it ends or the process does.
pub fn spawn<F: Future<Output = ()>>(work: impl FnOnce() -> F + Send + 'static) -> io::Result<()> {
    let runtime = runtime()?;
    let thread = std::thread::Builder::new().name("viptrace".into());
    thread.spawn(move || runtime.block_on(async { work().await })).map(drop)
}

/// A time from `least` to half as long again, so that a cluster's nodes do not all act at once.
pub fn jittered(least: std::time::Duration) -> std::time::Duration {
    least.mul_f64(1.0 + fastrand::f64() / 2.0)
}
