//! SIGINT and SIGTERM, which end a run with its verdict.

use std::{io, time::Duration};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tracer_core::model::mode::Mode;

use crate::outbox::STALL;

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    /// The next signal must end the process soon, even if its output is not being read.
    next_is_urgent: bool,
    is_urgent: bool,
}

impl Signals {
    pub fn new(mode: Mode) -> io::Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            // A first Ctrl-C only ends a trace, whose result may be going to a pager.
            next_is_urgent: mode.is_monitor(),
            is_urgent: false,
        })
    }

    pub async fn next(&mut self) {
        self.is_urgent |= tokio::select! {
            _ = self.interrupt.recv() => std::mem::replace(&mut self.next_is_urgent, true),
            _ = self.terminate.recv() => true,
        };
    }

    /// Waits for output to be written: without limit, unless a signal says that the process must end.
    pub async fn wait_for<F: Future<Output = ()>>(&mut self, flush: impl Fn(Duration) -> F) {
        self.next_is_urgent = true;
        if !self.is_urgent {
            tokio::select! {
                () = flush(Duration::MAX) => return,
                () = self.next() => {}
            }
        }
        flush(STALL).await;
    }
}
