//! The handles on one version's bytes in each tier.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;
use tokio::time::Instant;
use weightfs_cache::{BLOCK_SIZE, Cache, Claim, Digest, Error, Object};

use super::plan::{FileId, Plan};
use super::{Buffer, Meter, blocks_of};
use crate::origin::Version;

/// A cache disk that stalls for longer sends flights to the bucket meanwhile.
const NOTING_PATIENCE: Duration = Duration::from_secs(1);

/// One file's pages in the mount's own page cache. Every method may block.
pub trait PageCache: Send + Sync {
    /// Returns whether the kernel took them.
    fn store(&self, offset: u64, pieces: Vec<Bytes>) -> bool;

    /// Those of these blocks of which some page is gone.
    fn evicted(&self, runs: Vec<Range<u64>>) -> Vec<Range<u64>>;

    /// Fills `buffer` from `offset` on, unless some page is gone. `is_taken` frees the pages.
    fn read_back(&self, offset: u64, buffer: Buffer, is_taken: bool) -> Option<Buffer>;

    fn drop_all(&self);

    /// Keeps the pages through an unmount, where that is allowed, until the result is dropped.
    fn hold_mount(&self) -> Option<Arc<dyn Any + Send + Sync>>;
}

/// A block as it came from the network.
#[derive(Clone, Debug)]
pub(super) struct Content {
    pub bytes: Bytes,
    /// Other processes wait for the block until it is where they can see it.
    pub _claim: Option<Arc<dyn Any + Send + Sync>>,
}

pub(super) struct Copies {
    pub id: FileId,
    pub size: u64,
    /// As this mount names it. Content of the Hub may have several names, and a file that was only found in the memory
    /// tier has none.
    versions: Mutex<Vec<Arc<Version>>>,
    pub name: Arc<str>,
    pub disk: Slot,
    pub memory: Option<Slot>,
    pub pages: Mutex<Option<Arc<dyn PageCache>>>,
    pub mount_hold: Mutex<Option<Arc<dyn Any + Send + Sync>>>,
    /// Fires when blocks arrive, move or fail.
    pub changed: Notify,
    /// Counts the bytes fetched, for the load that this file is part of.
    pub meter: Mutex<Arc<Meter>>,
    /// Its bytes from the fleet have been wrong once.
    pub distrusts_fleet: AtomicBool,
    /// The writing of the store's digest beside each copy, and until when flights wait for it.
    noting: OnceLock<(Instant, Shared<BoxFuture<'static, bool>>)>,
    pub has_allocated_ahead: AtomicBool,
    /// This mount has deleted or replaced the object, so it leaves the disk when it is closed.
    pub is_deleted: AtomicBool,
}

/// The object in one cache. It is opened on first use.
pub(super) struct Slot {
    pub cache: Cache,
    name: Arc<str>,
    note: String,
    size: u64,
    object: RwLock<Option<Arc<Object>>>,
    /// Its object could not be read. It would be found again, with the same blocks said to be present.
    is_unreadable: AtomicBool,
    /// Each object that it opens must have this digest, because some of the bytes may come from the fleet.
    expected: Mutex<Option<Digest>>,
}

impl Copies {
    pub fn new(id: FileId, size: u64, (name, note): (Arc<str>, String), disk: Cache, memory: Option<Cache>) -> Self {
        let slot = |cache| Slot {
            cache,
            name: name.clone(),
            note: note.clone(),
            size,
            object: RwLock::default(),
            is_unreadable: AtomicBool::new(false),
            expected: Mutex::default(),
        };
        Self {
            disk: slot(disk),
            memory: memory.filter(|_| size > super::SMALL_FILE).map(slot),
            id,
            size,
            versions: Mutex::default(),
            name,
            pages: Mutex::default(),
            mount_hold: Mutex::default(),
            changed: Notify::new(),
            meter: Mutex::default(),
            distrusts_fleet: AtomicBool::new(false),
            noting: OnceLock::new(),
            has_allocated_ahead: AtomicBool::new(false),
            is_deleted: AtomicBool::new(false),
        }
    }

    /// In the order in which to try them.
    pub fn versions(&self) -> Vec<Arc<Version>> {
        self.versions.lock().clone()
    }

    pub fn path(&self) -> Option<String> {
        self.versions.lock().first().map(|version| version.path.clone())
    }

    /// Memory comes first.
    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.memory.iter().chain([&self.disk])
    }

    /// Whether bytes may come from the fleet. If so, no copy will be sealed unless it has `digest`.
    pub async fn admit_fleet(self: Arc<Self>, digest: Option<Digest>) -> bool {
        if self.distrusts_fleet.load(Ordering::Relaxed) {
            return false;
        }
        let Some(digest) = digest else { return true };
        let (deadline, noting) = self.noting.get_or_init(|| {
            let copies = self.clone();
            let task = tokio::task::spawn_blocking(move || copies.slots().all(|slot| slot.expect(&digest).is_ok()));
            (Instant::now() + NOTING_PATIENCE, task.map(|outcome| outcome.unwrap_or(false)).boxed().shared())
        });
        tokio::time::timeout_at(*deadline, noting.clone()).await.unwrap_or(false)
    }

    pub fn expect_nothing(&self) {
        self.slots().for_each(|slot| *slot.expected.lock() = None);
    }

    pub fn add_version(&self, version: &Arc<Version>) {
        let mut versions = self.versions.lock();
        match versions.iter_mut().find(|known| known.path == version.path) {
            Some(known) => *known = version.clone(),
            None => versions.push(version.clone()),
        }
    }

    /// For a name that is closed to us.
    pub fn try_last(&self, version: &Version) {
        self.versions.lock().sort_by_key(|known| known.path == version.path);
    }

    pub fn all_blocks(&self) -> Range<u64> {
        blocks_of(&(0..self.size))
    }

    pub fn bytes_of(&self, blocks: &Range<u64>) -> Range<u64> {
        blocks.start * BLOCK_SIZE..(blocks.end * BLOCK_SIZE).min(self.size)
    }

    pub fn is_shared(&self) -> bool {
        self.disk.peek().is_some_and(|object| object.is_shared())
    }

    /// Claims `blocks` against other processes. `Err` if one of them has some.
    pub fn claim(&self, blocks: &Range<u64>) -> Result<Option<Claim>, Taken> {
        match self.disk.peek().map(|object| object.claim(blocks.clone())) {
            Some(Ok(None)) => Err(Taken),
            Some(Ok(claim)) => Ok(claim),
            None | Some(Err(_)) => Ok(None),
        }
    }

    /// Opens what is closed, so that [`Self::report`] knows of it.
    pub fn reopen(&self) {
        self.disk.get();
        self.memory.as_ref().and_then(Slot::get);
    }

    /// Tells the plan which of `blocks` the open objects have. It does no I/O.
    pub fn report(&self, plan: &mut Plan<Content>, blocks: Range<u64>) {
        let (disk, memory) = (self.disk.peek(), self.memory.as_ref().and_then(Slot::peek));
        let has = |object: &Option<Arc<Object>>, block| object.as_ref().is_some_and(|object| object.has(block));
        // A tier that has let go of its object has lost more than the blocks in question.
        let has_lost_all = disk.is_none() && plan.has_stored(self.id) || memory.is_none() && plan.has_borrowed(self.id);
        let blocks = if has_lost_all { self.all_blocks() } else { blocks };
        plan.observe(self.id, blocks, |block| (has(&disk, block), has(&memory, block)));
    }

    pub fn close(&self) {
        self.disk.close();
        self.memory.iter().for_each(Slot::close);
    }
}

pub(super) struct Taken;

impl Slot {
    /// Does no I/O.
    pub fn peek(&self) -> Option<Arc<Object>> {
        self.object.read().clone()
    }

    pub fn get(&self) -> Option<Arc<Object>> {
        self.peek().or_else(|| self.open(|| self.cache.existing(&self.name, self.size)).ok())
    }

    pub fn get_or_create(&self) -> weightfs_cache::Result<Arc<Object>> {
        self.peek().map_or_else(|| self.open(|| self.cache.object(&self.name, self.size, &self.note)), Ok)
    }

    pub fn close(&self) {
        let closed = self.object.write().take();
        drop(closed);
    }

    /// Closes `object`, and returns whether it was still this slot's.
    pub fn let_go_of(&self, object: &Arc<Object>) -> bool {
        self.object.write().take_if(|current| Arc::ptr_eq(current, object)).is_some()
    }

    /// Returns whether the object is gone.
    pub fn remove(&self) -> bool {
        self.close();
        self.cache.remove(&self.name, self.size) || !self.cache.is_in_use(&self.name, self.size)
    }

    /// Whether a loader, or another process, has it.
    pub fn is_in_other_use(&self) -> bool {
        self.close();
        self.cache.is_in_use(&self.name, self.size)
    }

    pub fn refresh(&self, blocks: &Range<u64>) {
        if let Some(object) = self.get() {
            let _ = self.guard(&object, object.refresh(blocks.clone()));
        }
    }

    /// Lets go of an object that a read has shown to be damaged or unreadable, so that its blocks are fetched again.
    pub fn guard<T>(&self, object: &Arc<Object>, outcome: weightfs_cache::Result<T>) -> weightfs_cache::Result<T> {
        if let Err(error @ (Error::Damaged | Error::Io(_))) = &outcome
            && self.let_go_of(object)
        {
            tracing::warn!(object = &*self.name, "the cached copy is unusable and will be fetched again: {error}");
            self.is_unreadable.store(matches!(error, Error::Io(_)), Ordering::Relaxed);
        }
        outcome
    }

    fn expect(&self, digest: &Digest) -> weightfs_cache::Result<()> {
        let mut expected = self.expected.lock();
        if let Some(object) = self.peek().filter(|_| expected.is_none()) {
            object.expect(digest)?;
        }
        *expected = Some(digest.clone());
        Ok(())
    }

    /// Opening can wait for the disk, so it holds no lock that a reader needs.
    fn open(&self, open: impl FnOnce() -> weightfs_cache::Result<Object>) -> weightfs_cache::Result<Arc<Object>> {
        if self.is_unreadable.load(Ordering::Relaxed) {
            return Err(std::io::Error::other("the cached copy could not be read").into());
        }
        let opened = Arc::new(open()?);
        let expected = self.expected.lock();
        if let Some(digest) = &*expected {
            opened.expect(digest)?;
        }
        Ok(self.object.write().get_or_insert_with(|| opened.clone()).clone())
    }
}
