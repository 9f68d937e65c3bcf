//! One version of an object, wherever its blocks are: on the disk, in memory, or on their way.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use weightfs_cache::{BLOCK_SIZE, Cache, Error, Object};

use super::pool::Pool;
use super::tally::Tally;
use super::{Fetcher, blocks_of};
use crate::origin::{ErrorKind, StoreError, Version};

const DISK_REST: Duration = Duration::from_secs(30);

/// Puts bytes into the kernel's page cache before they are asked for.
pub trait Sink: Send + Sync {
    /// May drop the offer. `done` is called only if the bytes arrived.
    fn offer(&self, offset: u64, pieces: Vec<Bytes>, done: Option<Box<dyn FnOnce() + Send>>);
}

pub struct Blob {
    pub version: Arc<Version>,
    /// Its name in the cache.
    pub name: Arc<str>,
    note: String,
    cache: Cache,
    pub(super) pool: Arc<Pool>,
    disk: RwLock<Option<Arc<Object>>>,
    pub(super) state: Mutex<State>,
    pub(super) writing: Mutex<()>,
    /// Fires when blocks arrive or fail.
    pub changed: Notify,
    pub(super) waiters: Tally,
    sink: Mutex<Option<Arc<dyn Sink>>>,
    /// Pushing hides reads from the planner, so blocks that are on the disk are pushed only once it has seen enough.
    pub push_everything: AtomicBool,
    /// Handles that are open for FUSE reads.
    pub readers: Tally,
    /// Those who need all of it on the disk, however slow that is.
    pub warmers: Tally,
    /// Set while blocks are bypassing the disk, which means that the file is not about to be complete.
    pub(super) bypassed: AtomicBool,
    /// Counts the bytes fetched, for the load that this blob is part of.
    pub meter: Mutex<Arc<AtomicU64>>,
}

#[derive(Default)]
pub(super) struct State {
    pub flying: HashSet<u64>,
    /// Blocks that went through memory alone. The kernel or the reader has them, so guesses leave them be.
    pub delivered: HashSet<u64>,
    pub failure: Option<(Instant, StoreError)>,
    /// When the disk last gave an I/O error. It is left alone for a while after that.
    pub disk_failed: Option<Instant>,
}

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

impl Blob {
    pub(super) fn new(version: Arc<Version>, name: Arc<str>, note: String, fetcher: &Fetcher) -> Self {
        Self {
            version,
            name,
            note,
            cache: fetcher.cache.clone(),
            pool: fetcher.pool.clone(),
            disk: RwLock::default(),
            state: Mutex::default(),
            writing: Mutex::default(),
            changed: Notify::new(),
            waiters: Tally::default(),
            sink: Mutex::default(),
            push_everything: AtomicBool::new(false),
            readers: Tally::default(),
            warmers: Tally::default(),
            bypassed: AtomicBool::new(false),
            meter: Mutex::default(),
        }
    }

    pub fn size(&self) -> u64 {
        self.version.size
    }

    pub fn cached_bytes(&self) -> u64 {
        self.disk().map_or(0, |object| object.cached_bytes())
    }

    pub fn is_complete(&self) -> bool {
        self.cached_bytes() == self.size()
    }

    pub fn is_bypassing_disk(&self) -> bool {
        self.bypassed.load(Ordering::Relaxed)
    }

    pub fn has(&self, bytes: &Range<u64>) -> bool {
        let disk = self.disk();
        blocks_of(bytes).all(|block| self.has_block(disk.as_deref(), block))
    }

    /// The cache's object, if its file holds every byte and has not been tampered with. This may read it all.
    pub fn whole_object(&self) -> Option<Arc<Object>> {
        let object = self.disk()?;
        object.whole_file().map_err(|error| self.note_disk_error(&object, &error)).ok()?;
        Some(object)
    }

    /// Like [`Self::whole_object`], but an empty file is entered in the cache too, so that it shows offline.
    pub fn make_whole(&self) -> bool {
        self.size() == 0 && self.disk_for_writing().is_err() || self.whole_object().is_some()
    }

    pub fn set_pinned(&self, pinned: bool) -> weightfs_cache::Result<()> {
        self.disk_for_writing()?;
        self.cache.set_pinned(&self.name, self.size(), pinned)
    }

    pub fn set_sink(&self, sink: Option<Arc<dyn Sink>>) {
        *self.sink.lock() = sink;
        self.pool.blocks_of(&self.name).into_iter().for_each(|(block, bytes)| self.push_from_memory(block, bytes));
    }

    /// Once the kernel has a block, its memory can go to the next.
    pub(super) fn push_from_memory(&self, block: u64, bytes: Bytes) {
        let Some(sink) = self.sink() else { return };
        self.state.lock().delivered.insert(block);
        let (pool, name) = (self.pool.clone(), self.name.clone());
        sink.offer(block * BLOCK_SIZE, vec![bytes], Some(Box::new(move || pool.mark_read(&name, block))));
    }

    /// Passes `bytes` to `consume` if they are all at hand.
    pub fn try_read<T>(&self, bytes: Range<u64>, consume: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let disk = self.disk();
        if !blocks_of(&bytes).all(|block| self.has_block(disk.as_deref(), block)) {
            return None;
        }
        BUFFER.with_borrow_mut(|buffer| {
            if let Some(object) = disk.as_ref().filter(|object| blocks_of(&bytes).all(|block| object.has(block))) {
                return object
                    .read(bytes, buffer)
                    .map_err(|error| self.note_disk_error(object, &error))
                    .ok()
                    .map(consume);
            }
            let mut parts = Vec::new();
            for block in blocks_of(&bytes) {
                let part = bytes.start.max(block * BLOCK_SIZE)..bytes.end.min((block + 1) * BLOCK_SIZE);
                let within = (part.start % BLOCK_SIZE) as usize..(part.end - block * BLOCK_SIZE) as usize;
                parts.push(self.pool.read(&self.name, block, within).or_else(|| {
                    let object = disk.as_ref()?;
                    let read = object.read(part, buffer).map_err(|error| self.note_disk_error(object, &error));
                    read.ok().map(Bytes::copy_from_slice)
                })?);
            }
            if let [only] = &parts[..] {
                return Some(consume(only));
            }
            buffer.clear();
            parts.iter().for_each(|part| buffer.extend_from_slice(part));
            Some(consume(buffer))
        })
    }

    /// Whether the store has said that this version is gone.
    pub fn is_stale(&self) -> bool {
        self.state.lock().failure.as_ref().is_some_and(|(_, error)| error.kind == ErrorKind::Changed)
    }

    pub fn failure_since(&self, start: Instant) -> Option<StoreError> {
        self.state.lock().failure.as_ref().filter(|(at, _)| *at >= start).map(|(_, error)| error.clone())
    }

    /// Learns what other processes have cached.
    pub(super) fn refresh(&self) {
        match self.disk() {
            Some(object) => {
                let _ = object.refresh(blocks_of(&(0..self.size()))).map_err(|e| self.note_disk_error(&object, &e));
            }
            None => {
                let mut disk = self.disk.write();
                *disk = disk.take().or_else(|| self.cache.existing(&self.name, self.size()).ok().map(Arc::new));
            }
        }
    }

    pub(super) fn disk(&self) -> Option<Arc<Object>> {
        self.disk.read().clone()
    }

    pub(super) fn disk_for_writing(&self) -> weightfs_cache::Result<Arc<Object>> {
        if self.state.lock().disk_failed.is_some_and(|at| at.elapsed() < DISK_REST) {
            return Err(Error::Full);
        }
        let mut disk = self.disk.write();
        match &*disk {
            Some(object) => Ok(object.clone()),
            None => Ok(disk.insert(Arc::new(self.cache.object(&self.name, self.size(), &self.note)?)).clone()),
        }
    }

    /// A disk that cannot be written may still be read, so the object is kept unless it is damaged.
    pub(super) fn note_write_error(&self, object: &Arc<Object>, error: &Error) {
        match error {
            Error::Io(_) => self.rest_disk(),
            _ => self.note_disk_error(object, error),
        }
    }

    fn rest_disk(&self) {
        self.bypassed.store(true, Ordering::Relaxed);
        self.state.lock().disk_failed = Some(Instant::now());
    }

    /// Lets go of an object that is damaged or unreadable, so that its blocks are fetched again.
    pub(super) fn note_disk_error(&self, object: &Arc<Object>, error: &Error) {
        if matches!(error, Error::Absent | Error::Full) {
            return;
        }
        if self.disk.write().take_if(|current| Arc::ptr_eq(current, object)).is_some() {
            tracing::warn!(path = self.version.path, "the cached copy is unusable and will be fetched again: {error}");
            if !matches!(error, Error::Damaged) {
                self.rest_disk();
            }
        }
    }

    pub(super) fn has_block(&self, disk: Option<&Object>, block: u64) -> bool {
        disk.is_some_and(|object| object.has(block)) || self.pool.has(&self.name, block)
    }

    pub(super) fn sink(&self) -> Option<Arc<dyn Sink>> {
        self.sink.lock().clone()
    }

    pub(super) fn bytes_of(&self, blocks: &Range<u64>) -> Range<u64> {
        blocks.start * BLOCK_SIZE..(blocks.end * BLOCK_SIZE).min(self.size())
    }
}
