//! Looking after the cache disk: writing to it, passing it by when it is full or slow, and catching up later.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use weightfs_cache::Object;

use super::disk_pace::DiskPace;
use super::{Blob, CacheKey, Fetcher};

const RECONSIDER: Duration = Duration::from_millis(20);
const TICK: Duration = Duration::from_millis(200);
/// Flushing competes with loading, so it waits for a quiet spell.
const QUIET: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct DiskState {
    pub pace: DiskPace,
    unflushed: Mutex<Vec<CacheKey>>,
    /// Files that are wanted whole, in their order.
    pub to_allocate: Mutex<VecDeque<Weak<Blob>>>,
    has_warned: AtomicBool,
}

impl Fetcher {
    /// Moves to the disk what had to be held in memory, as far as there is room now. It may wait for a slow disk.
    pub fn settle(&self, blob: &Arc<Blob>) {
        for block in self.pool.numbers_of(&blob.name) {
            let Some(bytes) = self.pool.peek(&blob.name, block) else { continue };
            let Some(object) = self.reserve(blob, &(block..block + 1)) else { return };
            if !self.write(blob, blob.writing.lock(), &object, block, &[&bytes]) {
                return;
            }
            self.pool.remove(&blob.name, block);
            blob.bypassed.store(self.is_diverting(blob), Ordering::Relaxed);
            self.queue_changed.notify_one();
        }
        blob.changed.notify_waiters();
    }

    pub fn is_disk_slow(&self) -> bool {
        self.disk.pace.is_slow()
    }

    /// Whether a file's blocks go to its reader through memory. One that nobody reads can wait for the disk.
    pub(super) fn is_diverting(&self, blob: &Blob) -> bool {
        blob.readers.any() && !blob.warmers.any() && self.is_disk_slow()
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
            if blob.disk_for_writing().and_then(|object| object.reserve_all_if_free()).is_err() {
                return self.disk.to_allocate.lock().clear();
            }
        }
    }

    /// The kernel takes one write to a file at a time. Queueing here keeps that wait out of the disk's measured pace,
    /// and lets a write give up, with `None`, when its blocks are better diverted.
    pub(super) fn turn_to_write<'b>(&self, blob: &'b Blob) -> Option<MutexGuard<'b, ()>> {
        std::iter::repeat(())
            .take_while(|()| !self.is_diverting(blob))
            .find_map(|()| blob.writing.try_lock_for(RECONSIDER))
    }

    /// Returns whether the blocks are now where readers of `blob` will find them.
    pub(super) fn write(
        &self,
        blob: &Blob,
        _turn: MutexGuard<'_, ()>,
        object: &Arc<Object>,
        first_block: u64,
        pieces: &[&[u8]],
    ) -> bool {
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        let outcome = self.disk.pace.time(bytes, || object.write(first_block, pieces));
        let outcome = outcome.map_err(|error| blob.note_write_error(object, &error));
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
