//! Keeping the cache in step with what this mount saves, renames and deletes.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Blocks;
use crate::catalog::Label;
use crate::origin::Version;

impl Blocks {
    /// Makes `file`, which holds exactly this version's bytes and will not change, its cached copy. It reads them all.
    pub fn adopt(self: &Arc<Self>, version: &Version, file: &Path) {
        let label = Label::new(self.store.config(), version);
        if let Err(error) = self.cache.adopt(&label.name(), &label.note(), file) {
            return tracing::debug!(path = version.path, "saved, but not cached: {error}");
        }
        // Once it is known, the drain makes it durable.
        self.blob(&Arc::new(version.clone())).copies().is_deleted.store(false, Ordering::Relaxed);
    }

    /// Gives the copy of an object the cached bytes of the original, if the disk has them all.
    pub fn share(self: &Arc<Self>, original: &Version, copy: &Version) {
        let Some(object) = self.blob(&Arc::new(original.clone())).whole_on_disk() else { return };
        if let Ok(file) = object.whole_file() {
            self.adopt(copy, Path::new(&format!("/proc/self/fd/{}", file.as_raw_fd())));
        }
    }

    /// Removes a version that has left the bucket, once nobody reads it. A pinned one stays.
    pub fn forget(&self, version: &Version) {
        let key = (Arc::from(Label::new(self.store.config(), version).name()), version.size);
        let state = self.state.lock();
        if let Some(id) = state.ids.get(&key) {
            state.copies[id].is_deleted.store(true, Ordering::Relaxed);
        }
        drop(state);
        self.cache.remove(&key.0, key.1);
    }
}
