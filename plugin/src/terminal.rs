//! Messages to the user, and Ctrl-C.

use std::{
    cell::Cell,
    collections::BTreeSet,
    io::Write,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use tracer_fleet::printable;

/// How long a wait may go without looking for an interrupt.
pub const MOMENT: Duration = Duration::from_millis(50);

static INTERRUPTS: AtomicU32 = AtomicU32::new(0);
static IS_BRIEF: AtomicBool = AtomicBool::new(false);
static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The interrupts that this thread has acted on.
    static HANDLED: Cell<u32> = const { Cell::new(0) };
}

/// Writes to stderr. What the cluster says stays text.
pub fn say(line: &str) {
    // A closed terminal must not stop the clean-up.
    let _ = std::io::stderr().write_all((printable(line) + "\n").as_bytes());
}

pub fn say_once(line: &str) {
    if SAID.lock().expect("no holder of this lock panics").insert(line.into()) {
        say(line);
    }
}

/// Tells of a step on one node, unless [`be_brief`] has been called. Returns whether it did.
pub fn narrate(line: &str) -> bool {
    (!IS_BRIEF.load(Ordering::Relaxed)).then(|| say(line)).is_some()
}

/// For a run on many nodes, whose steps would bury its progress.
pub fn be_brief() {
    IS_BRIEF.store(true, Ordering::Relaxed);
}

/// SIGINT, SIGTERM and SIGHUP.
pub fn catch_interrupts() -> Result<()> {
    Ok(ctrlc::set_handler(|| _ = INTERRUPTS.fetch_add(1, Ordering::Relaxed))?)
}

pub fn was_interrupted() -> bool {
    INTERRUPTS.load(Ordering::Relaxed) > 0
}

/// Fails once in each thread for each interrupt.
pub fn go_on() -> Result<()> {
    let count = INTERRUPTS.load(Ordering::Relaxed);
    ensure!(HANDLED.replace(count) == count, "interrupted");
    Ok(())
}

/// Sleeps, unless an interrupt comes.
pub fn pause(length: Duration) -> Result<()> {
    let began = Instant::now();
    while began.elapsed() < length {
        go_on()?;
        std::thread::sleep(MOMENT);
    }
    Ok(())
}
