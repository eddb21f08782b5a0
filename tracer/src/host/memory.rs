//! Ends the process with a message, and not with an abort or a kill, when it runs out of memory.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fs,
    path::Path,
    sync::OnceLock,
};

use nix::{
    libc,
    sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit},
};
use procfs::process::Process;
use tracer_core::model::text::printable;

use super::cgroups;
use crate::commands::Exit;

/// The room that is kept for the kernel's own memory, which a cgroup counts too.
const SPARE_BYTES: u64 = 8 << 20;

/// It is made beforehand, because nothing can be allocated once it is needed.
static LAST_WORDS: OnceLock<String> = OnceLock::new();

/// The system's allocator, which ends the process where that would fail.
pub struct Allocator;

#[inline]
fn or_exit(memory: *mut u8) -> *mut u8 {
    if memory.is_null() {
        let words = LAST_WORDS.get().map_or("viptrace: out of memory\n", String::as_str);
        // SAFETY: `words` is valid for its length, and neither call allocates.
        unsafe {
            libc::write(libc::STDERR_FILENO, words.as_ptr().cast(), words.len());
            libc::_exit(Exit::CouldNotRun.code().into());
        }
    }
    memory
}

// SAFETY: each method passes its arguments to the system's allocator, and returns that one's result.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        or_exit(unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        or_exit(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, memory: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises are the same.
        or_exit(unsafe { System.realloc(memory, layout, size) })
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Sets what is said if memory runs out.
pub fn blame(sentence: &str) {
    LAST_WORDS.get_or_init(|| printable(&format!("viptrace: {sentence}")) + "\n");
}

/// The bytes that this process's cgroups still have room for. None if they have no limit.
fn room_in_cgroups() -> Option<u64> {
    let own = Process::myself().and_then(|process| process.cgroups()).ok()?;
    let own = own.into_iter().find(|cgroup| cgroup.hierarchy == 0)?.pathname;
    let room_in = |cgroup: &Path| {
        let read = |file: &str| fs::read_to_string(cgroup.join(file)).ok();
        let number = |text: &str| text.trim().parse::<u64>().ok();
        let (limit, used) = (number(&read("memory.max")?)?, number(&read("memory.current")?)?);
        let stat = read("memory.stat")?;
        let of = |key: &str| stat.lines().find_map(|line| number(line.strip_prefix(key)?));
        let cached = of("inactive_file ")? + of("active_file ")?;
        Some((limit + cached).saturating_sub(used + SPARE_BYTES))
    };
    let lineage =
        cgroups::lineage(&cgroups::find_root()?.join(own.trim_start_matches('/'))).ok()?;
    lineage.iter().filter_map(|cgroup| room_in(cgroup)).min()
}

/// The sizes of this process's data and of its whole address space, in bytes.
fn sizes() -> Option<[u64; 2]> {
    let status = Process::myself().and_then(|process| process.status()).ok()?;
    Some([status.vmdata? << 10, status.vmsize? << 10])
}

/// The bytes that this process may still allocate. None if it has no limit.
pub fn room() -> Option<u64> {
    let limits = [Resource::RLIMIT_DATA, Resource::RLIMIT_AS].into_iter().zip(sizes()?);
    let left = limits.filter_map(|(resource, size)| {
        let (limit, _) = getrlimit(resource).ok().filter(|(soft, _)| *soft != RLIM_INFINITY)?;
        Some(limit.saturating_sub(size))
    });
    left.chain(room_in_cgroups()).min()
}

/// Runs `work` so that an allocation fails before a cgroup's limit would get the process killed.
pub fn within_cgroup_limit<T>(work: impl FnOnce() -> T) -> T {
    let before = getrlimit(Resource::RLIMIT_DATA).ok();
    if let (Some((soft, hard)), Some(room), Some([data, _])) = (before, room_in_cgroups(), sizes())
    {
        // Lowering a soft limit, and raising it again, need no privilege.
        let _ = setrlimit(Resource::RLIMIT_DATA, soft.min(data + room), hard);
    }
    let result = work();
    before.into_iter().for_each(|(soft, hard)| _ = setrlimit(Resource::RLIMIT_DATA, soft, hard));
    result
}
