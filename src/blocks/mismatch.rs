//! What becomes of a whole file that does not have the digest that it should.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use weightfs_cache::Object;

use super::copies::{Copies, Slot};
use super::{Blob, Blocks, not_the_content};

impl Blob {
    pub fn has_had_wrong_bytes(&self) -> bool {
        self.copies().distrusts_fleet.load(Ordering::Relaxed)
    }
}

impl Blocks {
    /// Fails a file that is not the content that it is named for, although the store itself has sent it.
    pub(super) fn reject(self: &Arc<Self>, copies: &Copies) {
        let error = not_the_content();
        tracing::error!(path = copies.path(), "{error}");
        self.forget_all(copies);
        self.update(|plan, now| plan.fail(copies.id, error, now));
    }

    /// Fetches from the bucket a file whose bytes from the fleet do not have the store's digest.
    pub(super) fn fetch_again(self: &Arc<Self>, copies: &Copies, object: &Arc<Object>) {
        // Several opens may find the same fault, each at the end of its own check.
        if !copies.slots().any(|slot| slot.let_go_of(object)) {
            return;
        }
        let was_from_the_bucket = copies.distrusts_fleet.swap(true, Ordering::Relaxed);
        if was_from_the_bucket {
            copies.expect_nothing();
        }
        // Whoever hears of it and opens the file again must find none of those bytes.
        self.forget_all(copies);
        if was_from_the_bucket {
            tracing::warn!(path = copies.path(), "the store's own bytes do not have its digest, which is now ignored");
        } else {
            tracing::error!(
                path = copies.path(),
                "bytes from the fleet do not have the store's digest, and the file is fetched again from the bucket; \
                 distrust any load that has read it, and restart the members with empty folders"
            );
            if let Some(fleet) = &self.store.fleet {
                fleet.mismatches.fetch_add(1, Ordering::Relaxed);
            }
        }
        if copies.path().is_some() && !self.settings.offline {
            self.update(|plan, _| plan.fetch_again(copies.id));
        }
    }

    fn forget_all(self: &Arc<Self>, copies: &Copies) {
        // Memory goes first, so that nothing drains from it into a new file on the disk.
        for object in copies.slots().filter_map(Slot::get) {
            object.discard();
        }
        copies.close();
        self.update(|plan, _| copies.report(plan, copies.all_blocks()));
        let pages = copies.pages.lock().clone();
        if let Some(pages) = pages {
            pages.drop_all();
        }
    }
}
