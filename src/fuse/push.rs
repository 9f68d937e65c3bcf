//! Putting arriving bytes straight into the kernel's page cache, so that faults on them never reach us.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use bytes::Bytes;

use crate::fetch::Sink;
use crate::{memory, sys};

const NOTIFY_STORE: i32 = 4;
/// Blocks that are also on the disk are dropped from the queue beyond this, and read in the usual way.
const MOST_QUEUED: u64 = 32 << 20;
const MOST_PIECES: usize = 512;

struct Job {
    node: u64,
    offset: u64,
    pieces: Vec<Bytes>,
    done: Option<Box<dyn FnOnce() + Send>>,
}

pub struct Pusher {
    jobs: mpsc::Sender<Job>,
    queued: Arc<AtomicU64>,
    /// The sizes of the files that are being pushed.
    promised: AtomicU64,
}

struct NodeSink {
    pusher: Arc<Pusher>,
    node: u64,
    size: u64,
}

impl Pusher {
    pub fn start(device: OwnedFd) -> io::Result<Arc<Self>> {
        let ((jobs, queue), queued) = (mpsc::channel::<Job>(), Arc::new(AtomicU64::new(0)));
        let (left, queue, device) = (queued.clone(), Arc::new(parking_lot::Mutex::new(queue)), Arc::new(device));
        for _ in 0..std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 8)) {
            let (left, queue, device) = (left.clone(), queue.clone(), device.clone());
            std::thread::Builder::new().name("push".into()).spawn(move || {
                // A push waits, unkillably, for pages that a READ has locked. If this process is killed then, its
                // descriptors must close all the same: that is what starts the successor that answers the READ.
                let is_isolated = sys::isolate_descriptors(device.as_fd()).is_ok();
                while let Ok(job) = { queue.lock().recv() } {
                    let length = job.pieces.iter().map(|piece| piece.len() as u64).sum();
                    if is_isolated && store(&device, &job, length).is_ok() {
                        job.done.into_iter().for_each(|done| done());
                    }
                    left.fetch_sub(length, Ordering::Relaxed);
                }
            })?;
        }
        Ok(Arc::new(Self { jobs, queued, promised: AtomicU64::new(0) }))
    }

    /// Refuses a file that would push itself out of memory before it is read.
    pub fn sink(self: &Arc<Self>, node: u64, size: u64) -> Option<Arc<dyn Sink>> {
        let total = self.promised.fetch_add(size, Ordering::Relaxed) + size;
        let sink = NodeSink { pusher: self.clone(), node, size };
        (total <= memory::page_cache_room()).then(|| Arc::new(sink) as Arc<dyn Sink>)
    }
}

impl Drop for NodeSink {
    fn drop(&mut self) {
        self.pusher.promised.fetch_sub(self.size, Ordering::Relaxed);
    }
}

impl Sink for NodeSink {
    fn offer(&self, offset: u64, pieces: Vec<Bytes>, done: Option<Box<dyn FnOnce() + Send>>) {
        if done.is_some() || self.pusher.queued.load(Ordering::Relaxed) < MOST_QUEUED {
            let pieces = if pieces.len() > MOST_PIECES { vec![pieces.concat().into()] } else { pieces };
            self.pusher.queued.fetch_add(pieces.iter().map(|piece| piece.len() as u64).sum(), Ordering::Relaxed);
            let _ = self.pusher.jobs.send(Job { node: self.node, offset, pieces, done });
        }
    }
}

fn store(device: &OwnedFd, job: &Job, length: u64) -> nix::Result<usize> {
    let header = [
        &(40 + length as u32).to_ne_bytes()[..],
        &NOTIFY_STORE.to_ne_bytes(),
        &[0; 8],
        &job.node.to_ne_bytes(),
        &job.offset.to_ne_bytes(),
        &(length as u32).to_ne_bytes(),
        &[0; 4],
    ]
    .concat();
    let slices: Vec<IoSlice<'_>> =
        [&header[..]].into_iter().chain(job.pieces.iter().map(|p| &p[..])).map(IoSlice::new).collect();
    nix::sys::uio::writev(device, &slices)
}
