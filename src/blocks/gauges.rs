//! Looking at the blocks for `status`. Nothing here changes them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use weightfs_cache::Cache;

use super::{Blob, Blocks, Holdup};
use crate::catalog::Label;
use crate::origin::Version;

impl Blocks {
    /// How much of a version the cache disk has now, and how much more is in memory alone. It does not count as a use,
    /// and so puts off no eviction.
    pub fn bytes_on_disk_and_in_memory(&self, version: &Version) -> (u64, u64) {
        let name = Label::new(self.store.config(), version).name();
        let held_by = |cache: &Cache| cache.entry(&name, version.size).map_or(0, |entry| entry.cached_bytes);
        let on_disk = held_by(&self.cache);
        let in_tier = self.settings.memory.as_ref().map_or(0, |tier| held_by(&tier.cache));
        let state = self.state.lock();
        let in_use =
            state.ids.get(&(name.as_str().into(), version.size)).map_or(0, |&id| state.plan.file(id).local_bytes());
        (on_disk, in_tier.max(in_use).saturating_sub(on_disk))
    }

    pub fn holdup(&self, blobs: &[Arc<Blob>]) -> Option<Holdup> {
        self.state.lock().plan.holdup(blobs.iter().map(|blob| blob.copies().id), Instant::now())
    }

    /// Of the requests under way, the part that has failed and has brought nothing since.
    pub fn failing_share(&self) -> f64 {
        let failing = self.store.link.failing.load(Ordering::Relaxed) as f64;
        (failing / self.state.lock().plan.flights().max(1) as f64).min(1.0)
    }

    pub fn is_short_of_processors(&self) -> bool {
        self.watch.is_short_of_processors.load(Ordering::Relaxed)
    }
}
