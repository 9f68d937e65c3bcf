//! Looking after the cache disk: noticing when it is full or slow, and catching up when it is not.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use parking_lot::Mutex;
use weightfs_cache::{BLOCK_SIZE, Object};

use super::{Blob, CacheKey, Fetcher};

/// Writes go to the page cache and take about a millisecond, until the kernel makes them wait for the disk.
const SLOW_WRITE: Duration = Duration::from_millis(8);
/// A disk that sustains this many bytes a second, and a third of the link's rate, is worth waiting for: what
/// bypasses it has to be fetched again by the next load.
const GOOD_DISK: f64 = 350e6;
/// Waiting beyond that is forgiven at a tenth of real time, and this much of it diverts blocks to memory.
const TOLERATED_WAIT: Duration = Duration::from_millis(150);
/// Blocks allocated in one step, during which no other reservation proceeds.
const ALLOCATION_STEP: u64 = 128;
const TICK: Duration = Duration::from_millis(200);
/// Flushing competes with loading, so it waits for a quiet spell.
const QUIET: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct DiskState {
    /// When the recent waiting will have been forgiven.
    in_debt_until: Mutex<Option<Instant>>,
    unflushed: Mutex<Vec<CacheKey>>,
    /// Files that are wanted whole, in their order.
    pub to_allocate: Mutex<VecDeque<Weak<Blob>>>,
    has_warned: AtomicBool,
}

impl DiskState {
    pub fn is_slow(&self) -> bool {
        self.in_debt_until.lock().is_some_and(|until| until > Instant::now() + TOLERATED_WAIT * 10)
    }

    pub fn has_waited_lately(&self) -> bool {
        self.in_debt_until.lock().is_some_and(|until| until > Instant::now())
    }

    fn note_write(&self, wait: Duration, allowance: Duration) {
        let (mut until, now) = (self.in_debt_until.lock(), Instant::now());
        *until = Some(
            (until.map_or(now, |until| until.max(now)) + wait * 10 - allowance * 10).min(now + TOLERATED_WAIT * 20),
        );
    }
}

impl Fetcher {
    /// Moves to the disk what had to be held in memory, as far as there is room now.
    pub fn settle(&self, blob: &Arc<Blob>) {
        for (block, bytes) in self.pool.blocks_of(&blob.name) {
            let object = (!self.disk.is_slow()).then(|| self.reserve(blob, &(block..block + 1))).flatten();
            if !object.is_some_and(|object| self.write(blob, &object, block, &[&bytes])) {
                return;
            }
            self.pool.remove(&blob.name, block);
            blob.bypassed.store(false, Ordering::Relaxed);
            self.queue_changed.notify_one();
        }
        blob.changed.notify_waiters();
    }

    /// Lets guesses fetch again what only ever went through memory.
    pub fn forget_deliveries(&self, blob: &Blob) {
        blob.state.lock().delivered.clear();
    }

    pub(super) fn reserve(&self, blob: &Blob, blocks: &Range<u64>) -> Option<Arc<Object>> {
        let reserved = blob.disk_for_writing().and_then(|object| {
            object.reserve(blocks.clone()).inspect_err(|error| blob.note_write_error(&object, error))?;
            Ok(object)
        });
        if let Err(error) = &reserved
            && !self.disk.has_warned.swap(true, Ordering::Relaxed)
        {
            tracing::warn!("some blocks will pass through memory and stay uncached: {error}");
        }
        reserved.ok()
    }

    /// Allocating locks a file against writes, and can have to read from the disk. Once writeback keeps the disk busy
    /// that takes 30 ms a time, so it is done before a file's bytes arrive.
    fn allocate_ahead(&self) {
        while let Some(blob) = { self.disk.to_allocate.lock().pop_front() } {
            let Some(blob) = blob.upgrade() else { continue };
            let count = blob.size().div_ceil(BLOCK_SIZE);
            let mut steps = (0..count).step_by(ALLOCATION_STEP as usize).map(|at| at..count.min(at + ALLOCATION_STEP));
            if !blob.disk_for_writing().is_ok_and(|object| steps.all(|blocks| object.reserve(blocks).is_ok())) {
                return self.disk.to_allocate.lock().clear();
            }
        }
    }

    /// Returns whether the blocks are now where readers of `blob` will find them.
    pub(super) fn write(&self, blob: &Blob, object: &Arc<Object>, first_block: u64, pieces: &[&[u8]]) -> bool {
        // The kernel takes one write to a file at a time. Queueing here keeps that wait out of the measurement.
        let _turn = blob.writing.lock();
        let (start, sleeps_before, awake_before) = (Instant::now(), sleeps(), time_awake());
        let outcome = object.write(first_block, pieces).map_err(|error| blob.note_write_error(object, &error));
        let asleep = || start.elapsed().saturating_sub(time_awake().saturating_sub(awake_before));
        // Time that a virtual machine loses to its host looks like sleep, except that the thread never yields.
        let has_slept = start.elapsed() > SLOW_WRITE && sleeps() > sleeps_before;
        let wait = has_slept.then(asleep).filter(|&asleep| asleep > SLOW_WRITE && is_disk_behind());
        wait.inspect(|wait| tracing::debug!("a write waited {wait:.0?} for the cache disk"));
        let bytes = pieces.iter().map(|piece| piece.len()).sum::<usize>() as f64;
        let allowance = Duration::from_secs_f64(bytes / GOOD_DISK.max(self.store.link.rate() / 3.0));
        self.disk.note_write(wait.unwrap_or_default(), allowance);
        outcome.is_ok() && blob.disk().is_some_and(|current| Arc::ptr_eq(&current, object))
    }

    /// Seals a file while this process can still vouch for its blocks without reading them.
    pub(super) fn note_complete(&self, blob: &Arc<Blob>) {
        let (entry, mut unflushed) = ((blob.name.clone(), blob.size()), self.disk.unflushed.lock());
        if unflushed.last() != Some(&entry) {
            unflushed.push(entry);
            let blob = blob.clone();
            self.runtime.spawn_blocking(move || blob.whole_object().is_some());
        }
    }

    pub(super) fn keep_up(self: Arc<Self>) {
        self.cache.trim(self.cache.usage().limit);
        let mut last_busy = Instant::now();
        loop {
            std::thread::sleep(TICK);
            self.allocate_ahead();
            let mut blobs = self.blobs.lock();
            blobs.retain(|_, blob| blob.strong_count() > 0);
            let live: Vec<Weak<Blob>> = blobs.values().cloned().collect();
            drop(blobs);
            live.iter().filter_map(Weak::upgrade).for_each(|blob| self.settle(&blob));
            if !self.is_idle() {
                last_busy = Instant::now();
            }
            while last_busy.elapsed() > QUIET && self.is_idle() {
                let Some((name, size)) = self.disk.unflushed.lock().pop() else { break };
                // Without it, the file is merely checked again after a reboot.
                let _ = self.cache.existing(&name, size).and_then(|object| object.make_durable());
            }
        }
    }
}

fn sleeps() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.voluntary_context_switches())
}

/// How long this thread has run or waited for a processor. On a busy machine that alone can make a write long.
fn time_awake() -> Duration {
    let counters = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(counters.split(' ').take(2).filter_map(|nanoseconds| nanoseconds.parse::<u64>().ok()).sum())
}

/// Whether the kernel is writing pages out. If it is not, a write slept on a lock and not for the disk.
fn is_disk_behind() -> bool {
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    !counters.lines().any(|line| line == "nr_writeback 0")
}
