//! The cgroup hooks. They have a thread of their own, so that nothing else that viptrace does can
//! delay their making way for another program.

mod ancestors;
mod hook;
mod tree;

use std::{
    path::PathBuf,
    sync::{
        Arc, Mutex,
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::Result;
use aya::Ebpf;

use self::tree::Tree;

/// How often new cgroups and other programs are looked for.
const REVIEW_EVERY: Duration = Duration::from_millis(200);

/// The cgroup whose subtree is watched.
#[derive(Clone)]
pub struct Watched {
    pub path: PathBuf,
    /// Whether the user named it. Otherwise it is the widest view of cgroup v2 that is mounted.
    pub is_named: bool,
}

/// The hooks detach when this is dropped.
pub struct CgroupHooks {
    pub summary: String,
    blind_spots: Arc<Mutex<Vec<String>>>,
    /// The thread ends when the sender is dropped.
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl CgroupHooks {
    pub fn attach(ebpf: &mut Ebpf, watched: &Watched) -> Result<Self> {
        let mut tree = Tree::attach(ebpf, watched)?;
        let (summary, blind_spots) = (tree.summary(), Arc::new(Mutex::new(tree.blind_spots())));
        let ((running, stopped), shared) = (mpsc::channel(), blind_spots.clone());
        let thread = thread::Builder::new().name("viptrace".into()).spawn(move || {
            while stopped.recv_timeout(REVIEW_EVERY) == Err(RecvTimeoutError::Timeout) {
                tree.review();
                let sentences = tree.blind_spots();
                *shared.lock().expect("no holder of this lock panics") = sentences;
            }
        })?;
        Ok(Self { summary, blind_spots, thread: Some((running, thread)) })
    }

    /// What the hooks do not see at the moment, as sentences.
    pub fn blind_spots(&self) -> Vec<String> {
        self.blind_spots.lock().expect("no holder of this lock panics").clone()
    }
}

impl Drop for CgroupHooks {
    fn drop(&mut self) {
        if let Some((running, thread)) = self.thread.take() {
            drop(running);
            drop(thread.join());
        }
    }
}
