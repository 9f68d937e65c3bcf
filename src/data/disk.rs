//! An object's copy on the cache disk.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use weightfs_cache::{BLOCK_SIZE, Bitmap, BufferLabel, Cache, CacheFile, Error, Result, Trust};

/// The file is opened on first use, and the cache does not evict it while it is open.
pub(super) struct DiskCopy {
    cache: Cache,
    label: BufferLabel,
    file: ArcSwapOption<CacheFile>,
    /// What the open file has, as of the last look.
    pub blocks: Bitmap,
    /// Held while `blocks` is brought up to date, so that a closed file's blocks cannot come back.
    updating: Mutex<()>,
    is_durable: AtomicBool,
    /// The file could not be read. Opening it again would find the same blocks said to be present.
    is_unreadable: AtomicBool,
}

impl DiskCopy {
    pub fn new(cache: Cache, label: BufferLabel) -> Self {
        let blocks = Bitmap::new(label.size.div_ceil(BLOCK_SIZE));
        let (file, updating, is_durable, is_unreadable) = Default::default();
        Self { cache, label, file, blocks, updating, is_durable, is_unreadable }
    }

    /// Does no I/O.
    pub fn if_open(&self) -> Option<Arc<CacheFile>> {
        self.file.load_full()
    }

    pub fn is_open(&self, file: &Arc<CacheFile>) -> bool {
        self.file.load().as_ref().is_some_and(|open| Arc::ptr_eq(open, file))
    }

    pub fn open(&self) -> Option<Arc<CacheFile>> {
        self.open_with(|| self.cache.existing(&self.label.name, self.label.size)).ok()
    }

    pub fn open_or_create(&self) -> Result<Arc<CacheFile>> {
        self.open_with(|| self.cache.object(&self.label.name, self.label.size, &self.label.note))
    }

    /// Closes `file`, and returns whether it was still the open one.
    pub fn close(&self, file: &Arc<CacheFile>) -> bool {
        let was_open = self.file.compare_and_swap(file, None).as_ref().is_some_and(|old| Arc::ptr_eq(old, file));
        self.update(self.all_blocks());
        was_open
    }

    /// Learns which of `blocks` other processes have written.
    pub fn refresh(&self, blocks: Range<u64>) {
        if let Some(file) = self.open() {
            let _ = self.run(&file, blocks.clone(), |file| file.refresh(blocks));
        }
    }

    /// Runs an operation that may add or lose some of `blocks`. A file that turns out damaged or unreadable is closed, so
    /// that its blocks are fetched again.
    pub fn run<T>(
        &self,
        file: &Arc<CacheFile>,
        blocks: Range<u64>,
        operation: impl FnOnce(&CacheFile) -> Result<T>,
    ) -> Result<T> {
        let outcome = operation(file);
        if let Err(error @ (Error::Damaged | Error::Io(_))) = &outcome
            && self.close(file)
        {
            tracing::warn!(object = self.label.name, "the cached copy is unusable and will be fetched again: {error}");
            self.is_unreadable.store(matches!(error, Error::Io(_)), Ordering::Relaxed);
        }
        if blocks.clone().any(|block| file.has(block) != self.blocks.contains(block)) {
            self.update(blocks);
        }
        outcome
    }

    /// Reads the seal. Gives the file if it is complete and needs no check.
    pub fn sealed(&self) -> Option<Arc<CacheFile>> {
        let file = self.open()?;
        let trust = self.run(&file, 0..0, CacheFile::trust).ok()?;
        let _updating = self.updating.lock();
        self.is_durable.store(trust == Trust::Durable && self.is_open(&file), Ordering::Relaxed);
        (trust != Trust::Unchecked).then_some(file)
    }

    /// As of the last call of [`Self::sealed`].
    pub fn is_durable(&self) -> bool {
        self.is_durable.load(Ordering::Relaxed)
    }

    /// Copies the open file's record of `blocks`.
    pub fn update(&self, blocks: Range<u64>) {
        let _updating = self.updating.lock();
        let file = self.file.load();
        for block in blocks {
            let is_present = file.as_ref().is_some_and(|file| file.has(block));
            if self.blocks.contains(block) != is_present && self.blocks.set(block, is_present) {
                self.is_durable.store(false, Ordering::Relaxed);
            }
        }
    }

    pub fn all_blocks(&self) -> Range<u64> {
        0..self.label.size.div_ceil(BLOCK_SIZE)
    }

    /// Opening can wait for the disk, so it holds no lock that a reader needs.
    fn open_with(&self, open: impl FnOnce() -> Result<CacheFile>) -> Result<Arc<CacheFile>> {
        if let Some(file) = self.if_open() {
            return Ok(file);
        }
        if self.is_unreadable.load(Ordering::Relaxed) {
            return Err(std::io::Error::other("the cached copy could not be read").into());
        }
        let opened = Arc::new(open()?);
        let earlier = self.file.compare_and_swap(&None::<Arc<CacheFile>>, Some(opened.clone()));
        self.update(self.all_blocks());
        Ok(earlier.clone().unwrap_or(opened))
    }
}
