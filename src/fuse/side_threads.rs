//! Threads for calls that can wait on this very mount.
//!
//! Such a call may wait unkillably for a request that only we can answer. If this process is killed then, its
//! descriptors must close all the same: that is what starts the successor that answers. So these threads have
//! descriptor tables of their own, and the work that they are given must use no descriptor but the one that they
//! keep and those that it opens. That rules out logging, and waking a task.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, mpsc};

use parking_lot::Mutex;

use crate::sys;

type Job = Box<dyn FnOnce(&OwnedFd) + Send>;

pub(super) struct SideThreads(mpsc::Sender<Job>);

impl SideThreads {
    /// A thread that keeps the FUSE device also keeps the connection from ending, should there be no successor.
    pub fn start(name: &str, count: usize, kept: OwnedFd) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let (queue, kept) = (Arc::new(Mutex::new(queue)), Arc::new(kept));
        let (report, reports) = mpsc::channel();
        for _ in 0..count {
            let (queue, kept, report) = (queue.clone(), kept.clone(), report.clone());
            std::thread::Builder::new().name(name.into()).spawn(move || {
                let is_isolated = sys::isolate_descriptors(kept.as_fd()).is_ok();
                let _ = report.send(is_isolated);
                while let Ok(job) = { queue.lock().recv() } {
                    if is_isolated {
                        job(&kept);
                    }
                }
            })?;
        }
        if reports.iter().take(count).any(|is_isolated| !is_isolated) {
            tracing::warn!("cold loads will be slower, because unshare(CLONE_FILES) is refused; allow it in seccomp");
        }
        Ok(Self(jobs))
    }

    /// Blocks until `work` has run. Gives `None` if the thread could not be given a table of its own.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce(&OwnedFd) -> T + Send + 'static) -> Option<T> {
        let (sender, outcome) = mpsc::sync_channel(1);
        self.0.send(Box::new(move |kept| drop(sender.send(work(kept))))).ok()?;
        outcome.recv().ok()
    }
}
