//! What the rest of the program holds: a handle on one version's bytes, and requests for them.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use tokio::sync::futures::Notified;
use tokio::task::{JoinHandle, block_in_place, spawn_blocking};
use weightfs_cache::{BLOCK_SIZE, Buffer, Error};

use super::backing::{BackingFile, PinnedBuffer};
use super::digests::{hash_present_blocks, wrong_content};
use super::object::{Object, Role};
use super::pins::PINNED_SHARE;
use super::scheduler::{Owner, Priority};
use super::verifier::HashProgress;
use super::{DataPath, Meter, blocks_of, digests};
use crate::memory::Headroom;
use crate::origin::{ErrorKind, Result, StoreError, Version};

/// How far ahead of the hash a reader who waits for the result has missing blocks fetched.
const FETCH_AHEAD: u64 = 256 * BLOCK_SIZE;
/// Counts in a [`Role`] until it is dropped.
pub struct Membership {
    pub(super) data: Arc<DataPath>,
    pub(super) object: Arc<Object>,
    role: Role,
}

impl Membership {
    pub(super) fn new(data: Arc<DataPath>, object: Arc<Object>, role: Role) -> Self {
        object.join(role);
        Self { data, object, role }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        if self.object.leave(self.role) && matches!(self.role, Role::User | Role::Download) {
            block_in_place(|| self.data.writeback.close_if_finished(&self.data, &self.object));
        }
    }
}

/// Wanted ranges of one blob. Dropping it cancels those that have not been requested yet; a failed request does not.
pub struct Prefetch {
    blob: Arc<Blob>,
    owner: Owner,
}

impl Prefetch {
    /// Blocks that are present or in flight by their turn are skipped.
    pub fn want(&self, bytes: Range<u64>, priority: Priority) {
        let (data, bytes) = (self.blob.data(), bytes.start..bytes.end.min(self.blob.size()));
        if !data.settings.offline && !bytes.is_empty() {
            let id = self.blob.object().id;
            data.schedule(|scheduler, _| scheduler.prefetch(self.owner, id, blocks_of(&bytes), priority));
        }
    }

    /// Returns when all that was wanted has arrived, or when a request has failed for good.
    pub async fn finish(self) {
        let start = Instant::now();
        loop {
            let changed = self.blob.changed();
            let is_queued = self.blob.data().scheduler.lock().has_ranges_of(self.owner);
            if !is_queued || self.blob.failure_since(start).is_some() {
                return;
            }
            changed.await;
        }
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        self.blob.data().schedule(|scheduler, _| scheduler.cancel(self.owner));
    }
}

/// How near a blob is to being durable on the disk.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Warming {
    Done,
    UnderWay,
    /// Blocks have been evicted or found damaged, and nobody is asking for them.
    Unwanted,
    DiskRefuses,
}

/// One version of an object, wherever its blocks are. While it exists, the cache disk does not evict them.
pub struct Blob {
    pub version: Arc<Version>,
    user: Membership,
    /// The object's count when this handle was made.
    pub(super) failed_digests: u32,
}

impl Blob {
    pub(super) fn new(user: Membership, version: Arc<Version>) -> Self {
        user.object.add_version(&version.as_stored());
        Self { version, failed_digests: user.object.failed_digests.load(SeqCst), user }
    }

    /// Its name in the cache.
    pub fn name(&self) -> &str {
        &self.object().label.name
    }

    pub fn size(&self) -> u64 {
        self.version.size
    }

    /// In memory or on the disk.
    pub fn cached_bytes(&self) -> u64 {
        self.object().present_bytes()
    }

    pub fn bytes_on_disk(&self) -> u64 {
        self.object().bytes_on_disk()
    }

    pub fn is_complete(&self) -> bool {
        self.cached_bytes() == self.size()
    }

    pub fn is_on_disk(&self) -> bool {
        self.object().disk.blocks.is_full()
    }

    pub fn is_in_memory(&self) -> bool {
        self.object().in_memory().is_full()
    }

    pub fn has_in_memory(&self, bytes: &Range<u64>) -> bool {
        self.object().buffer().is_some_and(|buffer| buffer.blocks().contains_all(blocks_of(bytes)))
    }

    /// Whether a read of `bytes` would need the network.
    pub fn lacks(&self, bytes: &Range<u64>) -> bool {
        self.object().first_missing(blocks_of(bytes)).is_some()
    }

    pub fn is_wanted(&self) -> bool {
        self.data().scheduler.lock().is_wanted(self.object().id)
    }

    /// Whether the store has said that this version is gone.
    pub fn is_stale(&self) -> bool {
        let scheduler = self.data().scheduler.lock();
        scheduler.failure(self.object().id).is_some_and(|failure| failure.error.kind == ErrorKind::Changed)
    }

    pub fn failure_since(&self, start: Instant) -> Option<StoreError> {
        let scheduler = self.data().scheduler.lock();
        scheduler.failure(self.object().id).filter(|failure| failure.at >= start).map(|failure| failure.error.clone())
    }

    /// Completes when a request, a write or a seal next ends, and otherwise a few times a second. Take it before looking
    /// at the blob.
    pub fn changed(&self) -> Notified<'_> {
        self.object().changed.notified()
    }

    pub fn prefetch(self: &Arc<Self>) -> Prefetch {
        Prefetch { blob: self.clone(), owner: self.data().new_id() }
    }

    /// Says that the file is open for reading, until the result is dropped.
    pub fn join_readers(&self) -> Membership {
        Membership::new(self.data().clone(), self.object().clone(), Role::Reader)
    }

    /// Has the blob made durable once the disk has it, however small it is, until the result is dropped.
    pub fn join_warmers(&self) -> Membership {
        let membership = Membership::new(self.data().clone(), self.object().clone(), Role::Warmer);
        self.data().writeback.retry(self.object().id);
        membership
    }

    /// For one who has called [`Self::join_warmers`].
    pub fn warming(&self) -> Warming {
        let (object, writeback) = (self.object(), &self.data().writeback);
        if let Some(buffer) = object.buffer().filter(|buffer| buffer.is_unverifiable()) {
            // These bytes may not be written to the disk, so the bucket has to send them.
            buffer.discard();
            object.take_discarded_buffer();
        }
        if object.disk.is_durable() && self.sealed_on_disk().is_some() && object.disk.is_durable() {
            Warming::Done
        } else if writeback.is_refused(object.id) {
            Warming::DiskRefuses
        } else if !self.is_wanted() && !self.is_complete() {
            Warming::Unwanted
        } else {
            Warming::UnderWay
        }
    }

    pub fn set_meter(&self, meter: Arc<Meter>) {
        self.object().meter.store(meter);
    }

    /// Exempts the disk's copy from eviction, or ends that.
    pub fn set_pinned(&self, pinned: bool) -> weightfs_cache::Result<()> {
        self.object().disk.open_or_create()?;
        self.data().cache.set_pinned(self.name(), self.size(), pinned)
    }

    /// Makes sure that these credentials have read this version from the store, where the cache is shared by tenants.
    pub async fn prove(&self) -> Result<()> {
        let data = self.data();
        if data.proofs.is_lacking(self.name()) && self.size() > 0 {
            data.store.probe(&self.version.as_stored(), data.settings.read_timeout).await?;
            data.proofs.add(self.name());
        }
        Ok(())
    }

    /// Passes `bytes` to `consume` if they are all present.
    pub fn try_read<T>(&self, bytes: Range<u64>, consume: impl FnOnce(&[u8]) -> T) -> Option<T> {
        self.object().read(bytes, consume)
    }

    /// Says that a reader has had these bytes, so that they are among the first to be evicted from memory.
    pub fn note_served(&self, bytes: &Range<u64>) {
        self.object().note_served(bytes);
    }

    /// Reads `bytes`, fetching them ahead of everything else, and waiting up to the read timeout.
    pub async fn read<T>(self: &Arc<Self>, bytes: Range<u64>, mut consume: impl FnMut(&[u8]) -> T) -> Result<T> {
        let (start, data, object, blocks) = (Instant::now(), self.data(), self.object(), blocks_of(&bytes));
        let (waiting, deadline) = (self.prefetch(), || data.store.deadline(start, data.settings.read_timeout));
        loop {
            if let Some(outcome) = self.try_read(bytes.clone(), &mut consume) {
                return Ok(outcome);
            }
            if data.settings.offline && self.lacks(&bytes) {
                return Err(StoreError::new(ErrorKind::Rejected, "the bytes are not cached, and the mount is offline"));
            }
            // The store may have asked for a wait since the last look, which moves the deadline.
            if Instant::now() >= deadline() {
                return Err(data.store.timed_out());
            }
            let Some(block) = object.first_missing(blocks.clone()) else {
                tokio::task::yield_now().await;
                continue;
            };
            let arrival = object.arrival_of(block);
            if let Some(error) = self.failure_since(start) {
                return Err(error);
            }
            data.schedule(|scheduler, now| scheduler.wait(waiting.owner, object.id, blocks.clone(), now));
            if !object.has_block(block) {
                let _ = tokio::time::timeout_at(deadline().into(), arrival).await;
            }
        }
    }

    /// Reads any amount, a block at a time so that it also works when memory is short.
    pub async fn read_to_vec(self: &Arc<Self>, bytes: Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.reserve_exact((bytes.end - bytes.start) as usize);
        let prefetch = self.prefetch();
        prefetch.want(bytes.clone(), Priority::Urgent);
        for start in bytes.clone().step_by(BLOCK_SIZE as usize) {
            self.read(start..bytes.end.min(start + BLOCK_SIZE), |part| buffer.extend_from_slice(part)).await?;
        }
        Ok(())
    }

    pub(super) fn data(&self) -> &Arc<DataPath> {
        &self.user.data
    }

    pub(super) fn object(&self) -> &Arc<Object> {
        &self.user.object
    }

    /// The file on the disk, if it is complete and needs no check.
    pub fn sealed_on_disk(&self) -> Option<BackingFile> {
        block_in_place(|| self.object().disk.sealed()).map(BackingFile::on_disk)
    }

    /// The file that a killed process has most likely given to the kernel for this blob.
    pub fn inherited_backing_file(&self) -> Option<BackingFile> {
        match self.object().buffer().filter(|buffer| buffer.is_pinned() && buffer.blocks().is_full()) {
            Some(buffer) => buffer.pin().ok().map(BackingFile::InMemory),
            None => self.sealed_on_disk(),
        }
    }

    /// The file on the disk, if it is complete. This may read it all.
    pub fn checked_on_disk(&self) -> Option<BackingFile> {
        let object = self.object();
        let file = object.disk.open().filter(|_| object.disk.blocks.is_full())?;
        match object.disk.run(&file, object.disk.all_blocks(), |file| file.whole_file().map(drop)) {
            Ok(()) => return Some(BackingFile::on_disk(file)),
            Err(error @ (Error::Mismatch | Error::Unexpected)) => {
                digests::discard_file(self.data(), object, &file, &error)
            }
            Err(_) => {}
        }
        None
    }

    /// Starts to check a complete file that is on the disk alone, unless another open is waiting for such a check.
    pub fn check_on_disk(self: &Arc<Self>) -> Option<JoinHandle<Option<BackingFile>>> {
        if !self.is_on_disk() || !self.object().in_memory().is_clear() {
            return None;
        }
        let (turn, blob) = (self.data().checks_in_open.clone().try_acquire_owned().ok()?, self.clone());
        Some(tokio::task::spawn_blocking(move || {
            let _turn = turn;
            blob.checked_on_disk()
        }))
    }

    /// Pins the buffer, if memory and the bound on pins allow it. That bound does not apply to a loader that is known to
    /// let go of each file once it has read it.
    pub fn pin_buffer(self: &Arc<Self>, lets_go: bool) -> Option<PinnedBuffer> {
        let data = self.data();
        let limit = if lets_go { u64::MAX } else { Headroom::measure().capacity / PINNED_SHARE };
        if self.size() > limit.min(data.budget.capacity()) || data.borrowing_off_reason().is_some() {
            return None;
        }
        let try_pin = || {
            let buffer = self.object().open_or_create_buffer(&data.buffers)?;
            let file = data.pins.try_pin(&buffer, self.size(), limit, &data.objects())?;
            io::Result::Ok(file.map(|file| PinnedBuffer::new(self.clone(), buffer, file)))
        };
        let outcome = block_in_place(try_pin).inspect_err(|error| tracing::debug!("cannot pin a buffer: {error}"));
        outcome.ok()?.filter(PinnedBuffer::still_fits)
    }

    /// Whether `bytes` may be given to a reader now. If not, call [`Self::verify`]. It takes no lock.
    pub fn may_serve(&self, bytes: &Range<u64>) -> bool {
        !self.has_served_wrong_bytes() && self.object().verifier().may_serve(blocks_of(bytes))
    }

    /// Whether a digest has failed, since this handle was made, for bytes that its reader may have had.
    pub fn has_served_wrong_bytes(&self) -> bool {
        self.object().failed_digests.load(SeqCst) != self.failed_digests
    }

    /// Whether some of its bytes may yet turn out wrong, or came from the fleet and cannot be checked.
    pub fn is_unverified(&self) -> bool {
        let object = self.object();
        let is_from_fleet = |buffer: Arc<Buffer>| buffer.is_unverifiable() || buffer.has_expected_digest();
        let is_sealed = object.disk.is_durable() || object.verifier().has_digest();
        object.verifier().is_pending() || !is_sealed && object.buffer().is_some_and(is_from_fleet)
    }

    /// Waits until the whole object has been found to have its digest, if it has one. Missing blocks are fetched.
    pub async fn verify(self: &Arc<Self>) -> Result<()> {
        let mut prefetch = self.prefetch();
        loop {
            if self.has_served_wrong_bytes() {
                return Err(wrong_content());
            }
            if !self.object().verifier().is_pending() {
                return Ok(());
            }
            let (data, object) = (self.data().clone(), self.object().clone());
            if let Ok(HashProgress::Lacks(block)) = spawn_blocking(move || hash_present_blocks(&data, &object)).await {
                let start = block * BLOCK_SIZE;
                self.object().dropped.clear();
                drop(std::mem::replace(&mut prefetch, self.prefetch()));
                prefetch.want(start..start + FETCH_AHEAD, Priority::Soon);
                self.read(start..start + 1, |_| ()).await?;
            }
        }
    }
}
