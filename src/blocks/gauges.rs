//! Looking at the blocks for `status`. Nothing here changes them.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use super::{Blob, Blocks, Holdup};
use crate::catalog::Label;
use crate::origin::Version;

impl Blocks {
    /// What this machine has of a version now. It does not count as a use, and so puts off no eviction.
    pub fn cached_bytes(&self, version: &Version) -> u64 {
        let name = Label::new(self.store.config(), version).name();
        let in_use = {
            let state = self.state.lock();
            state.ids.get(&(name.as_str().into(), version.size)).map(|&id| state.plan.file(id).local_bytes())
        };
        let caches = self.settings.memory.iter().map(|tier| &tier.cache).chain([&self.cache]);
        let entries =
            caches.filter(|_| in_use != Some(version.size)).filter_map(|cache| cache.entry(&name, version.size));
        entries.map(|entry| entry.cached_bytes).chain(in_use).max().unwrap_or(0)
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
