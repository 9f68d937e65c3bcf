//! Putting arriving bytes straight into the kernel's page cache, so that faults on them never reach us.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use bytes::Bytes;

use crate::fetch::Sink;
use crate::{memory, sys};

const NOTIFY_INVALIDATE_INODE: i32 = 2;
const NOTIFY_STORE: i32 = 4;
/// Blocks that are also on the disk are dropped from the queue beyond this, and read in the usual way.
const MOST_QUEUED: u64 = 16 << 20;
const MOST_PIECES: usize = 512;

struct Job {
    code: i32,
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
                    if is_isolated && notify(&device, job.code, &job.pieces).is_ok() {
                        job.done.into_iter().for_each(|done| done());
                    }
                    left.fetch_sub(length_of(&job.pieces), Ordering::Relaxed);
                }
            })?;
        }
        Ok(Arc::new(Self { jobs, queued, promised: AtomicU64::new(0) }))
    }

    pub fn drop_pages(&self, node: u64) {
        self.queue(NOTIFY_INVALIDATE_INODE, [node, 0, 0], Vec::new(), None);
    }

    fn queue(&self, code: i32, arguments: [u64; 3], mut pieces: Vec<Bytes>, done: Option<Box<dyn FnOnce() + Send>>) {
        pieces.insert(0, arguments.map(u64::to_ne_bytes).concat().into());
        self.queued.fetch_add(length_of(&pieces), Ordering::Relaxed);
        let _ = self.jobs.send(Job { code, pieces, done });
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
            // The size is 32 bits wide, and padding follows it.
            let size = length_of(&pieces) << if cfg!(target_endian = "big") { 32 } else { 0 };
            self.pusher.queue(NOTIFY_STORE, [self.node, offset, size], pieces, done);
        }
    }
}

fn length_of(pieces: &[Bytes]) -> u64 {
    pieces.iter().map(|piece| piece.len() as u64).sum()
}

pub(super) fn notify(device: &OwnedFd, code: i32, pieces: &[Bytes]) -> nix::Result<usize> {
    let header = [&(16 + length_of(pieces) as u32).to_ne_bytes()[..], &code.to_ne_bytes(), &[0; 8]].concat();
    let slices = [&header[..]].into_iter().chain(pieces.iter().map(|piece| &piece[..])).map(IoSlice::new);
    nix::sys::uio::writev(device, &slices.collect::<Vec<_>>())
}
