//! An open file: what its opening says about the loader, and how its bytes are best handed over.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use weightfs_cache::BLOCK_SIZE;

use super::model::{Model, Read};
use super::{Loads, PrefetchMode, early_prefetch, waiting};
use crate::data::{BackingFile, Blob, Membership, PinnedBuffer, Prefetch, Priority, SMALL_FILE};
use crate::format::{self, CONFIG, MISTRAL_CONFIG, PIPELINE_INDEX};
use crate::origin::Result;
use crate::text::split_path;

/// How long an open waits for the first block, which shows a changed or forbidden object while an error is harmless.
const FIRST_BLOCK_WAIT: Duration = Duration::from_secs(2);
/// How long an open waits for a cached file to be checked. The check goes on, for the next open.
const CHECK_WAIT: Duration = Duration::from_secs(1);

pub struct Reader {
    pub blob: Arc<Blob>,
    loads: Arc<Loads>,
    shard: Option<(Arc<Model>, usize)>,
    pid: u32,
    prefetch: Prefetch,
    /// An engine copies each shard to the GPU, and then lets go of it.
    is_engine: AtomicBool,
    _reader: Membership,
}

impl Reader {
    pub(super) fn new(blob: Arc<Blob>, loads: Arc<Loads>, shard: Option<(Arc<Model>, usize)>, pid: u32) -> Self {
        let reader = blob.join_readers();
        if let Some((model, index)) = &shard {
            model.open(*index, &blob, pid);
        }
        Self { prefetch: blob.prefetch(), blob, loads, shard, pid, is_engine: AtomicBool::new(false), _reader: reader }
    }

    /// Fails if the file is unreadable. A first block that does not arrive within `FIRST_BLOCK_WAIT` is not an error.
    pub async fn check(&self) -> Result<()> {
        let first_block = async {
            if !self.blob.lacks(&(0..self.blob.size().min(1))) {
                return Ok(());
            }
            let is_down = self.loads.data.store.outage() > FIRST_BLOCK_WAIT;
            let timeout = if is_down { Duration::ZERO } else { FIRST_BLOCK_WAIT };
            tokio::time::timeout(timeout, self.blob.read(0..1, |_| ())).await.unwrap_or(Ok(()))
        };
        let classify = async { Ok(tokio::time::timeout(FIRST_BLOCK_WAIT, self.classify()).await.is_ok()) };
        tokio::try_join!(first_block, classify)?;
        self.blob.prove().await
    }

    /// Learns what the file is, and what its opening says about the loader.
    pub async fn classify(&self) {
        let (loads, path) = (&self.loads, &self.blob.version.path);
        if loads.mode == PrefetchMode::Off {
            return;
        }
        if self.shard.is_none() && !format::is_weights(path) {
            self.prefetch.want(0..SMALL_FILE, Priority::Urgent);
        }
        match &self.shard {
            _ if [CONFIG, MISTRAL_CONFIG, PIPELINE_INDEX].contains(&split_path(path).1) => self.note_config().await,
            _ if format::is_index(path) => self.note_index().await,
            Some((model, index)) => self.note_shard(model, *index).await,
            None if format::is_setting(path) => {}
            None => loads.small_files.note_small_file(&self.blob, self.pid),
        }
    }

    async fn note_config(&self) {
        let (loads, path) = (&self.loads, &self.blob.version.path);
        loads.small_files.fetch_companions(path);
        let opener = loads.opener(self.pid, path).await;
        loads.hints.lock().note_open(&opener, path, Instant::now());
        if split_path(path).1 != PIPELINE_INDEX && !loads.data.settings.offline {
            loads.background_tasks.spawn(early_prefetch::follow_config(
                loads.clone(),
                path.clone(),
                self.pid,
                opener.program,
            ));
        }
    }

    async fn note_index(&self) {
        let loads = &self.loads;
        let Some(model) = loads.register_index(&self.blob).await else { return };
        if loads.hints.lock().take_unsharded_lookup(self.pid, &self.blob.version.path, Instant::now()) {
            model.apply_event(|load, now| load.unsharded_file_missed(self.pid, now));
        }
        loads.background_tasks.spawn(model.note_index_read(loads.clone(), self.pid));
    }

    async fn note_shard(&self, model: &Arc<Model>, index: usize) {
        let (loads, path) = (&self.loads, &self.blob.version.path);
        let (format, opener) = tokio::join!(model.format(index, &self.blob), loads.opener(self.pid, path));
        let (loader_hints, mut is_first) = (loads.hints.lock().hints_for(&opener, path, Instant::now()), false);
        self.is_engine.store(loader_hints.is_engine, Ordering::Relaxed);
        model.apply_event(|load, now| {
            is_first = load.note_program(opener.program.as_ref(), loader_hints);
            load.classified(index, self.pid, format, loader_hints, now);
        });
        if is_first {
            loads.cancel_other_formats(model, &opener.process);
            if let Some(program) = opener.program.filter(|_| format.is_some()) {
                loads.background_tasks.spawn(early_prefetch::follow_first_shard(
                    loads.clone(),
                    model.clone(),
                    self.pid,
                    program,
                ));
            }
        }
        model.await_deadline().await;
    }

    /// `missed` says that the read has to wait for the network.
    pub fn note_read(&self, bytes: &Range<u64>, missed: bool) {
        let Some((model, index)) = &self.shard else { return };
        tracing::trace!(path = self.blob.version.path, start = bytes.start, end = bytes.end, missed, "read");
        model.queue_read(Read { shard: *index, bytes: bytes.clone(), missed }, &self.loads);
    }

    /// Whether memory could hold the model both in buffers and in the page cache.
    pub fn fits_twice(&self) -> bool {
        let bytes = self.shard.as_ref().map_or(self.blob.size(), |(model, _)| model.bytes());
        bytes <= self.loads.data.memory_capacity() / 2
    }

    /// The backing file for passthrough, if there is one. If `may_wait`, and the whole file is wanted and can be
    /// pinned, this waits for it to arrive.
    pub async fn backing_file(&self, may_wait: bool) -> Option<BackingFile> {
        let blob = &self.blob;
        // Small files gain nothing from passthrough, and FUSE reads are checked against their checksums.
        if blob.size() < BLOCK_SIZE || self.must_be_watched() {
            return None;
        }
        // A buffer is freed after the seal, so looking in this order cannot miss both.
        let is_in_memory = blob.is_in_memory();
        if let Some(sealed) = blob.is_on_disk().then(|| blob.sealed_on_disk()).flatten() {
            return Some(sealed);
        }
        let is_wanted = self.shard.as_ref().is_some_and(|(model, index)| model.ask(|load| load.is_whole(*index)));
        if is_in_memory || may_wait && is_wanted && !blob.is_on_disk() {
            let buffer =
                blob.pin_buffer(self.loads.data.settings.loaders_let_go || self.is_engine.load(Ordering::Relaxed))?;
            self.wait_until_complete(&buffer).await;
            return buffer.into_backing_file().await;
        }
        tokio::time::timeout(CHECK_WAIT, blob.check_on_disk()?).await.ok()?.ok()?
    }

    /// Returns early once the wait has stopped being worthwhile.
    async fn wait_until_complete(&self, buffer: &PinnedBuffer) {
        let (start, at_first, prefetch) = (Instant::now(), buffer.missing_bytes(), self.blob.prefetch());
        prefetch.want(0..self.blob.size(), Priority::Soon);
        loop {
            let (changed, missing) = (self.blob.changed(), buffer.missing_bytes());
            let is_failing =
                self.blob.failure_since(start).is_some() || self.loads.data.store.outage() > FIRST_BLOCK_WAIT;
            let is_worthwhile = waiting::is_worth_waiting(start.elapsed(), at_first.saturating_sub(missing), missing);
            if missing == 0 || is_failing || !is_worthwhile || !buffer.still_fits() {
                return;
            }
            if !buffer.copy_from_disk().await {
                changed.await;
            }
        }
    }

    fn must_be_watched(&self) -> bool {
        self.shard.as_ref().is_some_and(|(model, index)| model.ask(|load| load.needs_to_see_reads(*index)))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        tracing::trace!(path = self.blob.version.path, pid = self.pid, "close");
        if let Some((model, index)) = &self.shard {
            model.close(*index, self.pid);
        }
    }
}
