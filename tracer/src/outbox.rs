//! A queue to a thread that writes, so that a slow reader or disk never holds up the main loop.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// The thread sleeps this long when the queue is empty, so that it is not woken for every item.
const GATHER: Duration = Duration::from_millis(5);
/// A run that must end stops waiting for a reader that has taken nothing for this long.
pub const STALL: Duration = Duration::from_secs(2);

/// Takes items of type `T` for a thread whose result is an `R`.
pub struct Outbox<T, R = ()> {
    sender: Sender<T>,
    thread: JoinHandle<R>,
    limit: u64,
    dropped: AtomicU64,
    progress: Progress,
}

/// How many items have been queued, and how many of those have been written.
#[derive(Clone, Default)]
struct Progress(Arc<[AtomicU64; 2]>);

/// The queued items, as the thread takes them.
pub struct Items<T> {
    receiver: Receiver<T>,
    progress: Progress,
    taken: u64,
}

impl Progress {
    fn queued(&self) -> &AtomicU64 {
        &self.0[0]
    }

    fn written(&self) -> &AtomicU64 {
        &self.0[1]
    }
}

impl<T> Items<T> {
    /// Whether another item has been queued.
    pub fn has_more(&self) -> bool {
        self.progress.queued().load(SeqCst) > self.taken
    }
}

impl<T> Iterator for Items<T> {
    type Item = T;

    /// Asking for an item says that the last one has been written.
    fn next(&mut self) -> Option<T> {
        self.progress.written().store(self.taken, SeqCst);
        self.taken += 1;
        self.receiver.try_recv().ok().or_else(|| {
            thread::sleep(GATHER);
            self.receiver.recv().ok()
        })
    }
}

impl<T: Send + 'static, R: Send + 'static> Outbox<T, R> {
    /// At most `limit` items that were only offered wait for `write`.
    pub fn start(
        limit: u64,
        write: impl FnOnce(Items<T>) -> R + Send + 'static,
    ) -> io::Result<Self> {
        let ((sender, receiver), progress) = (mpsc::channel(), Progress::default());
        let items = Items { receiver, progress: progress.clone(), taken: 0 };
        let thread = thread::Builder::new().name("viptrace".into()).spawn(|| write(items))?;
        Ok(Self { sender, thread, limit, dropped: AtomicU64::new(0), progress })
    }

    /// Queues an item, however many are waiting.
    pub fn push(&self, item: T) {
        self.progress.queued().fetch_add(1, SeqCst);
        // If the thread has stopped, its result says why.
        let _ = self.sender.send(item);
    }

    /// Queues an item if there is room, and otherwise counts it as dropped.
    pub fn offer(&self, item: T) {
        if self.is_full() {
            self.dropped.fetch_add(1, SeqCst);
        } else {
            self.push(item);
        }
    }

    pub fn is_full(&self) -> bool {
        self.waiting() >= self.limit
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(SeqCst)
    }

    pub fn has_stopped(&self) -> bool {
        self.thread.is_finished()
    }

    fn waiting(&self) -> u64 {
        let written = self.progress.written().load(SeqCst);
        self.progress.queued().load(SeqCst) - written
    }

    /// Waits until every item is written, or until none has been for `patience`.
    pub async fn flush(&self, patience: Duration) {
        let mut last = (self.progress.written().load(SeqCst), Instant::now());
        while self.waiting() > 0 && !self.has_stopped() && last.1.elapsed() < patience {
            tokio::time::sleep(GATHER / 2).await;
            let written = self.progress.written().load(SeqCst);
            if written != last.0 {
                last = (written, Instant::now());
            }
        }
    }

    /// Ends the thread, and gives its result. None if it is still writing, or has panicked.
    pub fn close(self) -> Option<R> {
        let is_done = self.waiting() == 0 || self.has_stopped();
        drop(self.sender);
        is_done.then(|| self.thread.join().ok()).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stuck_writer_costs_only_the_items_past_the_limit() {
        let (unstick, stuck) = mpsc::channel::<()>();
        let write =
            move |items: Items<u32>| Vec::from_iter(items.inspect(|_| stuck.recv().unwrap_or(())));
        let outbox = Outbox::start(3, write).unwrap();
        (0..10).for_each(|item| outbox.offer(item));
        outbox.push(99);
        outbox.flush(GATHER).await;
        assert_eq!((outbox.waiting(), outbox.dropped()), (4, 7));
        drop(unstick);
        outbox.flush(Duration::MAX).await;
        assert_eq!(outbox.close(), Some(vec![0, 1, 2, 99]));
    }
}
