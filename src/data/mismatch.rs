//! What becomes of a complete object that fails its digest.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use weightfs_cache::{CacheFile, Error};

use super::object::Object;
use super::{DataPath, PageEvent, Priority};
use crate::origin::{ErrorKind, StoreError};

impl DataPath {
    /// Like [`Self::discard`], for a fault that a check of `file` has found. Several checks may find the same one.
    pub(super) fn discard_file(self: &Arc<Self>, object: &Arc<Object>, file: &Arc<CacheFile>, error: &Error) {
        if object.disk.is_open(file) {
            self.discard(object, error);
        }
    }

    /// Lets go of an object's copies if another process has discarded its buffer. It does not block.
    pub(super) fn follow_discard(self: &Arc<Self>, object: &Arc<Object>) {
        if object.take_discarded_buffer() {
            object.has_failed_digest.store(true, Ordering::Relaxed);
            let (data, object) = (self.clone(), object.clone());
            self.runtime.spawn_blocking(move || {
                object.disk.if_open().map(|file| object.disk.close(&file));
                data.announce(&object, PageEvent::WrongBytes);
            });
        }
    }

    /// Removes every copy. Bytes that came from the fleet are then fetched from the bucket. If the store itself sent them,
    /// those who wait for the object get an error.
    pub(super) fn discard(self: &Arc<Self>, object: &Arc<Object>, error: &Error) {
        let is_first_failure = !object.has_failed_digest.swap(true, Ordering::Relaxed);
        // The buffer goes first, so that none of it is written into a new file on the disk.
        object.open_buffer(&self.buffers);
        object.buffer().inspect(|buffer| buffer.discard());
        object.take_discarded_buffer();
        if let Some(file) = object.disk.open() {
            file.discard();
            object.disk.close(&file);
        }
        self.announce(object, PageEvent::WrongBytes);
        if matches!(error, Error::Mismatch) {
            tracing::error!(path = object.path(), "{}", wrong_content());
            self.schedule(|scheduler, now| scheduler.fail(object.id, wrong_content(), now));
            return object.wake_all();
        }
        tracing::error!(
            path = object.path(),
            "bytes from the fleet do not have the store's digest, and the file is fetched again from the bucket; \
             distrust any load that has read it, and restart the members with empty folders"
        );
        if let Some(fleet) = self.store.fleet.as_ref().filter(|_| is_first_failure) {
            fleet.mismatches.fetch_add(1, Ordering::Relaxed);
        }
        if let Some(version) = object.versions().first() {
            let prefetch = self.blob(version).prefetch();
            prefetch.want(0..version.size, Priority::Guess);
            // With no room anywhere it would never finish, and would keep the object in memory.
            let limit = self.settings.read_timeout;
            self.runtime.spawn(async move { tokio::time::timeout(limit, prefetch.finish()).await });
        }
    }
}

pub(super) fn wrong_content() -> StoreError {
    let message = "the store sent bytes that do not have the file's SHA-256; distrust any load that has read them, and \
        check the mirror or proxy";
    StoreError::new(ErrorKind::Rejected, message)
}
