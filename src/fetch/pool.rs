//! Blocks that the disk could not take, held in memory until they have been read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

/// A block that has lain unread for this long, while a reader misses elsewhere, was a wrong guess.
const STALE: Duration = Duration::from_secs(1);
/// A block that a reader is waiting for must survive until that reader has run.
const GRACE: Duration = Duration::from_millis(100);

pub(super) struct Pool {
    budget: u64,
    contents: Mutex<Contents>,
    /// Spares every read the lock while the disk takes everything.
    in_use: AtomicBool,
}

#[derive(Default)]
struct Contents {
    blocks: BTreeMap<(Arc<str>, u64), Held>,
    /// Held and reserved together.
    bytes: u64,
}

struct Held {
    bytes: Bytes,
    unread: usize,
    last_used: Instant,
}

/// Room for blocks that are on their way.
pub(super) struct Room {
    pool: Arc<Pool>,
    bytes: u64,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.pool.contents.lock().bytes -= self.bytes;
    }
}

impl Room {
    pub fn is_used_up(&self) -> bool {
        self.bytes == 0
    }
    pub fn fill(&mut self, name: &Arc<str>, block: u64, bytes: Bytes) {
        let (mut contents, length) = (self.pool.contents.lock(), bytes.len() as u64);
        let covered = length.min(self.bytes);
        self.bytes -= covered;
        contents.bytes += length - covered;
        let held = Held { unread: bytes.len(), bytes, last_used: Instant::now() };
        contents.bytes -= contents.blocks.insert((name.clone(), block), held).map_or(0, |old| old.bytes.len() as u64);
        self.pool.in_use.store(true, Ordering::Release);
    }
}

impl Contents {
    fn evict_oldest(&mut self, may_go: impl Fn(&Held) -> bool) -> bool {
        let oldest = self.blocks.iter().filter(|(_, held)| may_go(held)).min_by_key(|(_, held)| held.last_used);
        let Some(key) = oldest.map(|(key, _)| key.clone()) else { return false };
        self.bytes -= self.blocks.remove(&key).map_or(0, |held| held.bytes.len() as u64);
        true
    }
}

impl Pool {
    pub fn new(budget: u64) -> Self {
        Self { budget, contents: Mutex::default(), in_use: AtomicBool::new(false) }
    }

    pub fn budget(&self) -> u64 {
        self.budget
    }

    /// Makes room by dropping blocks that have been read. Guesses leave an eighth of the budget to readers.
    pub fn try_reserve(self: &Arc<Self>, bytes: u64) -> Option<Room> {
        self.reserve_within(bytes, self.budget / 8 * 7)
    }

    /// Lets a flight go on although blocks of a file that is not open yet fill the budget. The excess is memory that
    /// flights to the disk would have held.
    pub fn try_renew(self: &Arc<Self>, bytes: u64) -> Option<Room> {
        self.reserve_within(bytes, self.ceiling())
    }

    fn ceiling(&self) -> u64 {
        self.budget / 4 * 5
    }

    fn reserve_within(self: &Arc<Self>, bytes: u64, limit: u64) -> Option<Room> {
        let mut contents = self.contents.lock();
        while contents.bytes + bytes > limit {
            contents.evict_oldest(|held| held.unread == 0).then_some(())?;
        }
        contents.bytes += bytes;
        Some(Room { pool: self.clone(), bytes })
    }

    /// For bytes that are in memory already. Filling it takes from nobody.
    pub fn empty_room(self: &Arc<Self>) -> Room {
        Room { pool: self.clone(), bytes: 0 }
    }

    /// Makes room for a waiting reader, at the cost of guesses.
    pub fn reserve_for_reader(self: &Arc<Self>, bytes: u64) -> Room {
        let mut contents = self.contents.lock();
        while contents.bytes > self.budget / 2 && contents.evict_oldest(|held| held.last_used.elapsed() > STALE) {}
        while contents.bytes + bytes > self.ceiling()
            && (contents.evict_oldest(|held| held.unread == 0)
                || contents.evict_oldest(|h| h.last_used.elapsed() > GRACE))
        {}
        contents.bytes += bytes;
        Room { pool: self.clone(), bytes }
    }

    pub fn has(&self, name: &Arc<str>, block: u64) -> bool {
        self.in_use.load(Ordering::Acquire) && self.contents.lock().blocks.contains_key(&(name.clone(), block))
    }

    pub fn read(&self, name: &Arc<str>, block: u64, within: Range<usize>) -> Option<Bytes> {
        let mut contents = self.contents.lock();
        let held = contents.blocks.get_mut(&(name.clone(), block))?;
        (held.unread, held.last_used) = (held.unread.saturating_sub(within.len()), Instant::now());
        Some(held.bytes.slice(within))
    }

    pub fn mark_read(&self, name: &Arc<str>, block: u64) {
        self.contents.lock().blocks.entry((name.clone(), block)).and_modify(|held| held.unread = 0);
    }

    pub fn numbers_of(&self, name: &Arc<str>) -> Vec<u64> {
        self.blocks_of(name).into_iter().map(|(block, _)| block).collect()
    }

    /// Unlike [`Self::read`], this does not count as the block's use.
    pub fn peek(&self, name: &Arc<str>, block: u64) -> Option<Bytes> {
        self.contents.lock().blocks.get(&(name.clone(), block)).map(|held| held.bytes.clone())
    }

    pub fn blocks_of(&self, name: &Arc<str>) -> Vec<(u64, Bytes)> {
        let contents = self.contents.lock();
        let held = contents.blocks.range((name.clone(), 0)..(name.clone(), u64::MAX));
        held.map(|((_, block), held)| (*block, held.bytes.clone())).collect()
    }

    pub fn remove(&self, name: &Arc<str>, block: u64) {
        let mut contents = self.contents.lock();
        contents.bytes -= contents.blocks.remove(&(name.clone(), block)).map_or(0, |held| held.bytes.len() as u64);
    }
}
