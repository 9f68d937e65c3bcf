//! Keeping the cache in step with what this mount saves, renames and deletes.

use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::DataPath;
use crate::origin::Version;

impl DataPath {
    /// Makes `file`, which holds exactly this version's bytes and will not change, its cached copy. It reads them all.
    pub fn adopt(self: &Arc<Self>, version: &Version, file: &Path) {
        let label = self.label_of(version);
        if let Err(error) = self.cache.adopt(&label.name, &label.note, file) {
            return tracing::debug!(path = version.path, "saved, but not cached: {error}");
        }
        // Write-back makes it durable once it is open.
        self.blob(&Arc::new(version.clone())).object().is_deleted.store(false, Ordering::Relaxed);
        self.writeback.wake();
    }

    /// Gives the copy of an object the cached bytes of the original, if the disk has them all.
    pub fn share(self: &Arc<Self>, original: &Version, copy: &Version) {
        if let Some(file) = self.blob(&Arc::new(original.clone())).checked_on_disk() {
            self.adopt(copy, Path::new(&format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())));
        }
    }

    /// Removes a version that has left the bucket, once nobody reads it. One that is pinned in the cache stays.
    pub fn forget(&self, version: &Version) {
        let label = self.label_of(version);
        if let Some(object) = self.find(&label) {
            object.is_deleted.store(true, Ordering::Relaxed);
            self.writeback.close_if_finished(self, &object);
        }
        self.cache.remove(&label.name, label.size);
    }
}
