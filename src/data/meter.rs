//! Where the bytes of one load have come from.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub struct Meter {
    fetched: AtomicU64,
    from_fleet: AtomicU64,
}

impl Meter {
    pub(super) fn add(&self, fetched: u64, from_fleet: u64) {
        self.fetched.fetch_add(fetched, Ordering::Relaxed);
        self.from_fleet.fetch_add(from_fleet, Ordering::Relaxed);
    }

    /// From the fleet and the bucket together.
    pub fn fetched(&self) -> u64 {
        self.fetched.load(Ordering::Relaxed)
    }

    pub fn fetched_from_fleet(&self) -> u64 {
        self.from_fleet.load(Ordering::Relaxed)
    }
}
