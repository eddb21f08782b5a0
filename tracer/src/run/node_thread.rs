//! The thread on which a [`Follower`] works, as the main loop sees it.
//!
//! The loop gives it one job at a time, with the core's own cluster state. Changes to that state come
//! back only after the job, so the state never has to be copied.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, error::TryRecvError};
use tracer_core::model::{cluster::Cluster, net::Time, observation::Observation};

use super::follower::Follower;
use crate::host::{self, News, NodeChanges};

const STOPPED: &str = "the thread that follows the node has stopped";
/// No job should take this long.
const STUCK_AFTER: Duration = Duration::from_secs(10);

/// What the thread is to do, besides renewing the kernel's filter.
#[derive(Clone, Copy, Default)]
struct Job {
    /// The kernel has told of a change.
    reread: bool,
    /// It is time to look at what sends no notification.
    poll: bool,
}

/// A job, with the kernel's news for it and the core's cluster state.
type Order = (Job, Option<News>, Arc<Cluster>);

enum Report {
    /// An observation, and when it was made.
    Observed(Time, Box<Observation>),
    Done(Result<()>),
}

pub struct NodeThread {
    changes: NodeChanges,
    jobs: mpsc::Sender<Order>,
    reports: UnboundedReceiver<Report>,
    /// Observations that wait for the ring's earlier records.
    waiting: VecDeque<(Time, Observation)>,
    next: Option<Job>,
    /// What the kernel has told since the last job was given.
    news: Option<News>,
    /// The job that is under way, when it was given, and whether the thread is done with it.
    current: Option<(Job, Time, bool)>,
    /// Every change before this time has been taken from here.
    known_until: Time,
}

impl NodeThread {
    /// The node was last read after `changes` began to listen.
    pub fn start(follower: Follower, changes: NodeChanges) -> io::Result<Self> {
        let ((jobs, inbox), (post, reports)) =
            (mpsc::channel(), tokio::sync::mpsc::unbounded_channel());
        thread::Builder::new()
            .name("viptrace".into())
            .spawn(move || work(follower, &inbox, &post))?;
        let (waiting, known_until) = (VecDeque::new(), host::now());
        Ok(Self {
            changes,
            jobs,
            reports,
            waiting,
            next: None,
            news: None,
            current: None,
            known_until,
        })
    }

    /// Waits until the kernel tells of a change, or the thread reports.
    pub async fn woken(&mut self) -> Result<()> {
        tokio::select! {
            told = self.changes.readable() => Ok(told?),
            report = self.reports.recv() => self.take(report.context(STOPPED)?),
        }
    }

    /// Takes in what the thread has reported so far.
    pub fn receive(&mut self) -> Result<()> {
        loop {
            match self.reports.try_recv() {
                Ok(report) => self.take(report)?,
                Err(TryRecvError::Empty) => return Ok(()),
                Err(TryRecvError::Disconnected) => anyhow::bail!(STOPPED),
            }
        }
    }

    fn take(&mut self, report: Report) -> Result<()> {
        match report {
            Report::Observed(time, observation) => {
                if matches!(*observation, Observation::Cluster(_) | Observation::ClusterChange(_)) {
                    // The kernel's filter must follow.
                    self.next.get_or_insert_default();
                }
                self.waiting.push_back((time, *observation));
                Ok(())
            }
            Report::Done(result) => {
                self.current.iter_mut().for_each(|(.., is_done)| *is_done = true);
                result
            }
        }
    }

    pub fn has_observations(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The next observation, if it was made by `time`.
    pub fn observed_by(&mut self, time: Time) -> Option<Observation> {
        self.waiting.pop_front_if(|(made, _)| *made <= time).map(|(_, observation)| observation)
    }

    pub fn ask_to_poll(&mut self) {
        self.next.get_or_insert_default().poll = true;
    }

    /// Gives the thread its next job, if it has one and the last one's results have all been taken.
    pub fn dispatch(&mut self, cluster: &Arc<Cluster>) -> Result<()> {
        let now = host::now();
        self.changes.take(&mut self.news);
        if self.news.is_some() {
            self.next.get_or_insert_default().reread = true;
        }
        let is_taken = self.waiting.is_empty();
        if let Some((Job { reread: true, .. }, given, _)) =
            self.current.take_if(|(.., is_done)| *is_done && is_taken)
        {
            self.known_until = given;
        }
        if let Some(job) = self.next.take_if(|_| self.current.is_none()) {
            self.jobs.send((job, self.news.take(), cluster.clone())).ok().context(STOPPED)?;
            self.current = Some((job, now, false));
        }
        if !self.is_rereading() {
            self.known_until = now;
        }
        Ok(())
    }

    /// Whether the kernel has told of a change whose observation has not been taken yet.
    pub fn is_rereading(&self) -> bool {
        self.next.into_iter().chain(self.current.map(|(job, ..)| job)).any(|job| job.reread)
    }

    /// An impairment, if the thread's job is taking too long.
    pub fn impairment(&self) -> Option<Observation> {
        const STUCK: &str =
            "new pods and changes to the node or the cluster, since reading them hangs";
        let (_, given, is_done) = self.current?;
        (!is_done && host::now() - given > STUCK_AFTER).then(|| Observation::Impaired(STUCK.into()))
    }

    pub fn known_until(&self) -> Time {
        self.known_until
    }

    /// Ends the thread, and waits until it has detached every hook. A thread that is stuck in its job
    /// is left behind, and the kernel detaches what it can when the process ends.
    pub async fn stop(mut self) {
        drop(self.jobs);
        let is_busy = self.current.is_some_and(|(.., is_done)| !is_done);
        let job_ends = async {
            while is_busy && matches!(self.reports.recv().await, Some(Report::Observed(..))) {}
        };
        if tokio::time::timeout(STUCK_AFTER, job_ends).await.is_ok() {
            while self.reports.recv().await.is_some() {}
        }
    }
}

/// The follower is dropped, and so detaches its hooks, before `reports` is closed.
fn work(mut follower: Follower, jobs: &mpsc::Receiver<Order>, reports: &UnboundedSender<Report>) {
    // Sending fails only when the run is over.
    let post = |seen| drop(reports.send(Report::Observed(host::now(), Box::new(seen))));
    for (job, news, cluster) in jobs {
        let result = do_job(&mut follower, (job, news), &cluster, &post);
        drop(cluster);
        if job.poll {
            follower.poll_cluster().into_iter().for_each(post);
        }
        drop(reports.send(Report::Done(result)));
    }
}

fn do_job(
    follower: &mut Follower,
    (job, news): (Job, Option<News>),
    cluster: &Cluster,
    post: &impl Fn(Observation),
) -> Result<()> {
    if let Some(news) = news {
        follower.reread_node(news, cluster, post)?;
    }
    if job.poll {
        follower.poll_node(cluster, post)?;
    }
    follower.renew_filter(cluster)
}
