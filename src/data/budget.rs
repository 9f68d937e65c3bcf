//! How much memory the buffers may take, and what is evicted first when they have to shrink.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fixedbitset::FixedBitSet;
use parking_lot::Mutex;
use weightfs_cache::{BLOCK_SIZE, BLOCKS_PER_PAGE, Buffer};

use super::object::{Object, Role};
use super::scheduler::BufferSpace;

/// With less, the blocks of a few waiting readers would evict each other.
const MIN_FLOOR: u64 = 8 << 20;

/// The order of eviction, from what costs nothing to lose to what has to be fetched again in this very load.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Class {
    ReadAndOnDisk,
    OnDisk,
    Read,
    Unread,
}

const EVICTION_ORDER: [Class; 4] = [Class::ReadAndOnDisk, Class::OnDisk, Class::Read, Class::Unread];

/// One object's blocks at one moment.
struct BlockSets {
    in_memory: FixedBitSet,
    on_disk: FixedBitSet,
    /// No reader is expected to come for these.
    read: FixedBitSet,
}

impl BlockSets {
    fn of(object: &Object) -> Self {
        let mut read = object.served.snapshot();
        if object.has_role(Role::Warmer) {
            read.clear();
        } else if !object.has_role(Role::User) {
            read.insert_range(..);
        }
        Self { in_memory: object.in_memory(), on_disk: object.disk.blocks.snapshot(), read }
    }

    fn class_of(&self, block: usize) -> Option<Class> {
        self.in_memory.contains(block).then(|| match (self.on_disk.contains(block), self.read.contains(block)) {
            (true, true) => Class::ReadAndOnDisk,
            (true, false) => Class::OnDisk,
            (false, true) => Class::Read,
            (false, false) => Class::Unread,
        })
    }

    fn unread_blocks(&self) -> u64 {
        self.in_memory.difference_count(&(&self.on_disk | &self.read)) as u64
    }

    fn leave_out(&mut self, pages: &[Range<u64>]) {
        let count = self.in_memory.len();
        let first_block = |page: u64| ((page * BLOCKS_PER_PAGE) as usize).min(count);
        pages.iter().for_each(|run| self.in_memory.remove_range(first_block(run.start)..first_block(run.end)));
    }

    /// Runs of pages that hold nothing dearer than `class`, enough to free `blocks` if there are that many. What was
    /// read longest ago goes first, and what will be read last.
    fn pages_to_evict(&self, class: Class, mut blocks: u64) -> Vec<Range<u64>> {
        let per_page = BLOCKS_PER_PAGE as usize;
        let mut pages: Vec<usize> = self.in_memory.ones().map(|block| block / per_page).collect();
        pages.dedup();
        if matches!(class, Class::OnDisk | Class::Unread) {
            pages.reverse();
        }
        let mut chosen = rangemap::RangeSet::new();
        for page in pages {
            let classes = || (page * per_page..(page + 1) * per_page).filter_map(|block| self.class_of(block));
            if blocks > 0 && classes().all(|found| found as u8 <= class as u8) {
                blocks = blocks.saturating_sub(classes().count() as u64);
                chosen.insert(page as u64..page as u64 + 1);
            }
        }
        chosen.into_iter().collect()
    }
}

pub(super) struct Budget {
    /// What a process may hold however short memory is, so that its readers still get their bytes.
    floor: u64,
    /// The user's bound on the buffers of all who share the cache. With 0, this process keeps to its floor.
    bound: Option<u64>,
    balance: Mutex<MemoryBalance>,
    capacity: AtomicU64,
    unbounded_capacity: AtomicU64,
    used: AtomicU64,
}

#[derive(Default)]
struct MemoryBalance {
    /// Bytes that the buffers may still take. Below zero, they have to shrink.
    spare: i64,
    /// Bytes that have been reserved, and that a measurement would not show yet.
    reserved: u64,
    /// The machine itself has no memory to spare, whatever the user's bound.
    is_machine_short: bool,
}

/// Counts memory that is being allocated, until it is dropped.
pub(super) struct Reservation<'b>(&'b Budget, u64);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.balance.lock().reserved -= self.1;
    }
}

impl Budget {
    pub fn new(floor: u64, bound: Option<u64>) -> Self {
        let floor = bound.filter(|&bound| bound > 0).map_or(floor, |bound| floor.min(bound)).max(MIN_FLOOR);
        let (balance, capacity, unbounded_capacity, used) = Default::default();
        Self { floor, bound, balance, capacity, unbounded_capacity, used }
    }

    /// The bytes that this process's buffers could hold at the last measurement, without counting on the floor.
    pub fn capacity(&self) -> u64 {
        self.capacity.load(Ordering::Relaxed)
    }

    /// The same, were it not for the user's bound.
    pub fn unbounded_capacity(&self) -> u64 {
        self.unbounded_capacity.load(Ordering::Relaxed)
    }

    /// The bytes in this process's buffers at the last measurement.
    pub fn used(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    /// Takes a new measurement, and evicts whatever is over it. `measure` gives the machine's spare memory, and the bytes
    /// in the buffers of all who share the cache, where that is known.
    pub fn update(&self, objects: &[Arc<Object>], measure: impl FnOnce() -> (i64, Option<u64>)) -> BufferSpace {
        let mut balance = self.balance.lock();
        let (machine_spare, used_by_all) = measure();
        balance.is_machine_short = machine_spare < 0;
        let used: u64 = self.evictable(objects, &balance).map(|(_, buffer)| buffer.allocated_bytes()).sum();
        let within_bound = match self.bound {
            None => i64::MAX,
            Some(0) => self.floor as i64 - used as i64,
            Some(bound) => bound.min(i64::MAX as u64) as i64 - used_by_all.unwrap_or(used) as i64,
        };
        let capacity = used.saturating_add_signed(machine_spare.min(within_bound));
        self.capacity.store(capacity, Ordering::Relaxed);
        self.unbounded_capacity.store(used.saturating_add_signed(machine_spare), Ordering::Relaxed);
        self.used.store(used, Ordering::Relaxed);
        balance.spare = machine_spare.min(within_bound) - balance.reserved as i64;
        self.evict_excess(&mut balance, objects);

        let held_by = |object: &Arc<Object>| match object.buffer() {
            Some(buffer) if buffer.is_pinned() => object.disk.all_blocks().end,
            Some(_) => BlockSets::of(object).unread_blocks(),
            None => 0,
        };
        let capacity = capacity.max(self.floor) / BLOCK_SIZE;
        BufferSpace { capacity, free: capacity.saturating_sub(objects.iter().map(held_by).sum()) }
    }

    /// Makes room for `bytes` that are about to be allocated.
    pub fn reserve(&self, bytes: u64, objects: impl FnOnce() -> Vec<Arc<Object>>) -> Reservation<'_> {
        let mut balance = self.balance.lock();
        balance.spare -= bytes as i64;
        balance.reserved += bytes;
        if balance.spare < 0 {
            self.evict_excess(&mut balance, &objects());
        }
        Reservation(self, bytes)
    }

    /// Frees an object's blocks that have been read and are on the disk.
    pub fn evict_finished(object: &Object) {
        if let Some(buffer) = object.buffer() {
            evict(object, &buffer, BlockSets::of(object).pages_to_evict(Class::ReadAndOnDisk, u64::MAX));
        }
    }

    fn evict_excess(&self, balance: &mut MemoryBalance, objects: &[Arc<Object>]) {
        if balance.spare >= 0 {
            return;
        }
        let unpinned: Vec<_> = self.evictable(objects, balance).filter(|(_, buffer)| !buffer.is_pinned()).collect();
        for class in EVICTION_ORDER {
            let mut excess = balance.spare.min(0).unsigned_abs();
            let mut candidates: Vec<_> = unpinned.iter().collect();
            if class == Class::Unread {
                let used: u64 = unpinned.iter().map(|(_, buffer)| buffer.allocated_bytes()).sum();
                excess = excess.min(used.saturating_sub(self.floor));
            }
            if matches!(class, Class::OnDisk | Class::Unread) {
                candidates.reverse();
                candidates.sort_by_key(|(object, _)| object.has_role(Role::Reader));
            }
            for (object, buffer) in candidates {
                if excess == 0 {
                    break;
                }
                let freed = evict_class(object, buffer, class, excess);
                tracing::trace!(object = object.id, ?class, freed, "evict");
                (excess, balance.spare) = (excess.saturating_sub(freed), balance.spare + freed as i64);
            }
        }
    }

    /// A process that borrows no memory leaves a buffer that another has open for that one to shrink, unless the machine
    /// needs it.
    fn evictable<'o>(
        &self,
        objects: &'o [Arc<Object>],
        balance: &MemoryBalance,
    ) -> impl Iterator<Item = (&'o Arc<Object>, Arc<Buffer>)> + use<'o> {
        let takes_any = self.bound != Some(0) || balance.is_machine_short;
        let buffers = objects.iter().filter_map(|object| Some((object, object.buffer()?)));
        buffers.filter(move |(_, buffer)| takes_any || !buffer.is_open_in_another_process())
    }
}

/// Frees `bytes` in pages that hold nothing dearer than `class`, if there are that many. Returns the bytes freed.
fn evict_class(object: &Object, buffer: &Buffer, class: Class, bytes: u64) -> u64 {
    let (mut sets, mut freed) = (BlockSets::of(object), 0);
    // Pages that are being read or written back stay, and the next ones go in their place.
    while freed < bytes {
        let pages = sets.pages_to_evict(class, (bytes - freed).div_ceil(BLOCK_SIZE));
        if pages.is_empty() {
            break;
        }
        sets.leave_out(&pages);
        freed += evict(object, buffer, pages);
    }
    freed
}

/// Returns the bytes freed.
fn evict(object: &Object, buffer: &Buffer, pages: Vec<Range<u64>>) -> u64 {
    let mut freed = 0;
    for block in pages.into_iter().map_while(|pages| buffer.evict(pages).ok()).flatten() {
        let bytes = object.bytes_of(&(block..block + 1));
        freed += bytes.end - bytes.start;
        if !object.disk.blocks.contains(block) {
            object.dropped.set(block, true);
        }
    }
    object.release_finished_claims();
    freed
}

#[cfg(test)]
mod tests {
    use weightfs_cache::{BufferDirectory, BufferLabel, Cache};

    use super::*;

    /// A letter for each block: `b`oth read and on the disk, on the `d`isk, `r`ead, `u`nread, or absent.
    fn sets(blocks: &str) -> BlockSets {
        let with = |letters: &str| blocks.match_indices(|letter| letters.contains(letter)).map(|(at, _)| at).collect();
        BlockSets { in_memory: with("bdru"), on_disk: with("bd"), read: with("br") }
    }

    #[test]
    fn read_blocks_that_are_being_written_to_the_disk_cost_no_unread_block_its_place() {
        let directory = tempfile::tempdir().unwrap();
        let label = BufferLabel { name: "shard".into(), size: 32 * BLOCK_SIZE, note: String::new() };
        let object = Arc::new(Object::new(0, label, Cache::open(directory.path(), None).unwrap()));
        object.join(Role::User);
        let buffer = object.open_or_create_buffer(&BufferDirectory::Private).unwrap();
        let mut writer = buffer.writer(0..32).unwrap();
        writer.allocate().unwrap();
        writer.write(&vec![1; 32 << 20]);
        drop(writer);
        object.note_served(&(0..16 * BLOCK_SIZE));

        let _being_written = buffer.read(0..8 * BLOCK_SIZE).unwrap();
        Budget::new(0, None).update(std::slice::from_ref(&object), || (-6 << 20, None));
        assert_eq!(object.in_memory().zeroes().collect::<Vec<_>>(), [8, 9, 10, 11, 12, 13]);
    }

    #[test]
    fn a_page_goes_only_with_the_dearest_block_in_it() {
        let sets = sets("bbbd.rruuu.b");
        let pages =
            EVICTION_ORDER.map(|class| sets.pages_to_evict(class, 99).into_iter().flatten().collect::<Vec<_>>());
        assert_eq!(pages, [vec![0, 5], vec![0, 1, 5], vec![0, 1, 2, 5], vec![0, 1, 2, 3, 4, 5]]);
        assert_eq!(sets.unread_blocks(), 3);
    }

    #[test]
    fn read_blocks_go_from_the_start_and_unread_ones_from_the_end() {
        let first_pages =
            |blocks, class| sets(blocks).pages_to_evict(class, 3).into_iter().flatten().collect::<Vec<_>>();
        assert_eq!(first_pages("rrrrrrrr", Class::Read), [0, 1]);
        assert_eq!(first_pages("uuuuuuuu", Class::Unread), [2, 3]);
        assert_eq!(first_pages("u.u.u.u.", Class::Unread), [1, 2, 3], "a lone block frees only itself");
    }
}
