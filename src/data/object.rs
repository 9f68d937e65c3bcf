//! One version's bytes on this machine: in its buffer, on the cache disk, or both.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use arc_swap::{ArcSwap, ArcSwapOption};
use fixedbitset::FixedBitSet;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use weightfs_cache::{BLOCK_SIZE, Bitmap, Buffer, BufferDirectory, BufferLabel, Cache, Claim, Digest};

use super::disk::DiskCopy;
use super::scheduler::Presence;
use super::verifier::Verifier;
use super::{Meter, ObjectId, blocks_of};
use crate::origin::Version;
use crate::origin::fleet::FleetReader;

/// Readers of neighbouring blocks wait in different lists, so that an arriving block wakes few of them in vain.
const WAITER_LISTS: usize = 32;

thread_local! {
    static READ_BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// A lasting interest in an object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// Holds a handle on it.
    User,
    /// A request for some of its blocks.
    Download,
    /// Has it open, and reads it.
    Reader,
    /// Waits for all of it to be durable on the disk.
    Warmer,
}

pub(super) struct Object {
    pub id: ObjectId,
    pub label: BufferLabel,
    pub disk: DiskCopy,
    buffer: ArcSwapOption<Buffer>,
    /// Held while the buffer is opened, because a second handle on it would look like another process's.
    opening_buffer: Mutex<()>,
    /// Claims on the disk's copy, for blocks in a private buffer. Other processes see those only once they are written.
    pub claims: Mutex<Vec<(Range<u64>, Claim)>>,
    /// How much of each block has been served since the object was opened, or since the block was last requested.
    served_bytes: Box<[AtomicU32]>,
    /// The blocks that have been served in full.
    pub served: Bitmap,
    /// The blocks that were evicted before they reached the disk, since the object was opened.
    pub dropped: Bitmap,
    roles: [AtomicUsize; Role::Warmer as usize + 1],
    waiters: [Notify; WAITER_LISTS],
    /// Fires when a request, a write or a seal ends.
    pub changed: Notify,
    /// The names by which it can be fetched, in the order in which to try them. Content of the Hub may have several, and
    /// a buffer that a killed process left has none.
    versions: Mutex<Vec<Arc<Version>>>,
    /// For a store that ignores ranges: the one response that all requests share, and its next block.
    pub stream: tokio::sync::Mutex<Option<(FleetReader, u64)>>,
    /// Counts the bytes fetched, for the load that the object is part of.
    pub meter: ArcSwap<Meter>,
    verifier: ArcSwap<Verifier>,
    /// How often bytes that a reader may have had, or was waiting for, have failed a digest.
    pub failed_digests: AtomicU32,
    /// Held while its copies are discarded.
    pub discarding: Mutex<()>,
    /// Its bytes have failed a digest once, so the fleet is not asked for them again.
    pub has_failed_digest: AtomicBool,
    /// This mount has deleted or replaced it in the store, so it leaves the cache once nobody uses it.
    pub is_deleted: AtomicBool,
}

impl Object {
    pub fn new(id: ObjectId, label: BufferLabel, cache: Cache) -> Self {
        let blocks = label.size.div_ceil(BLOCK_SIZE);
        Self {
            id,
            disk: DiskCopy::new(cache, label.clone()),
            verifier: ArcSwap::from_pointee(verifier_for(&label)),
            failed_digests: AtomicU32::new(0),
            discarding: Mutex::default(),
            label,
            buffer: ArcSwapOption::empty(),
            opening_buffer: Mutex::default(),
            claims: Mutex::default(),
            served_bytes: (0..blocks).map(|_| AtomicU32::new(0)).collect(),
            served: Bitmap::new(blocks),
            dropped: Bitmap::new(blocks),
            roles: Default::default(),
            waiters: Default::default(),
            changed: Notify::new(),
            versions: Mutex::default(),
            stream: Default::default(),
            meter: ArcSwap::default(),
            has_failed_digest: AtomicBool::new(false),
            is_deleted: AtomicBool::new(false),
        }
    }

    pub fn buffer(&self) -> Option<Arc<Buffer>> {
        self.buffer.load_full().filter(|buffer| !buffer.is_discarded())
    }

    /// Opens the buffer, if any process has one.
    pub fn open_buffer(&self, directory: &BufferDirectory) {
        let _ = self.open_buffer_with(|| directory.open(&self.label).ok_or(io::ErrorKind::NotFound.into()));
    }

    pub fn open_or_create_buffer(&self, directory: &BufferDirectory) -> io::Result<Arc<Buffer>> {
        self.open_buffer_with(|| directory.open_or_create(&self.label))
    }

    /// Lets go of the buffer if it has been discarded.
    pub fn take_discarded_buffer(&self) -> Option<Arc<Buffer>> {
        let buffer = self.buffer.load_full().filter(|buffer| buffer.is_discarded())?;
        let replaced = self.buffer.compare_and_swap(&buffer, None);
        replaced.as_ref().is_some_and(|replaced| Arc::ptr_eq(replaced, &buffer)).then_some(buffer)
    }

    /// It learns of a digest that any process has given to the buffer.
    pub fn verifier(&self) -> Arc<Verifier> {
        let verifier = self.verifier.load_full();
        if !verifier.has_digest()
            && let Some(buffer) = self.buffer.load().as_ref().filter(|buffer| !buffer.is_discarded())
        {
            verifier.expect(buffer.has_authoritative_digest().then(|| buffer.expected_digest()).flatten());
        }
        verifier
    }

    pub fn has_verifier(&self, verifier: &Arc<Verifier>) -> bool {
        Arc::ptr_eq(&self.verifier.load(), verifier)
    }

    /// Call it when the object's bytes have failed their digest. No byte is served from now on until all have passed.
    /// The open handles fail if they may have served wrong bytes, or if there is no other source to try.
    pub fn restart_verifier(&self, is_last_source: bool) {
        let next = verifier_for(&self.label);
        next.expose(self.disk.all_blocks());
        let failed = self.verifier.swap(Arc::new(next));
        if is_last_source || failed.has_digest() && failed.has_served() {
            self.failed_digests.fetch_add(1, SeqCst);
        }
    }

    pub fn close_buffer(&self) {
        self.buffer.swap(None).inspect(|buffer| buffer.close());
        self.claims.lock().clear();
    }

    /// Gives up the claims on blocks that have reached the disk, or that never will.
    pub fn release_finished_claims(&self) {
        let mut claims = self.claims.lock();
        if !claims.is_empty() {
            let dirty = self.dirty();
            claims.retain(|(blocks, _)| dirty.contains_any_in_range(blocks.start as usize..blocks.end as usize));
        }
    }

    pub fn in_memory(&self) -> FixedBitSet {
        let none = || FixedBitSet::with_capacity(self.served_bytes.len());
        self.buffer().map_or_else(none, |buffer| buffer.blocks().snapshot())
    }

    /// The blocks that are in memory and not on the disk.
    pub fn dirty(&self) -> FixedBitSet {
        let mut blocks = self.in_memory();
        blocks.difference_with(&self.disk.blocks.snapshot());
        blocks
    }

    /// The dirty blocks that may be written to the disk.
    pub fn unwritten(&self) -> FixedBitSet {
        if self.is_unverifiable() { FixedBitSet::with_capacity(self.served_bytes.len()) } else { self.dirty() }
    }

    /// Whether the buffer has bytes from the fleet for which the store has no digest.
    pub fn is_unverifiable(&self) -> bool {
        self.buffer().is_some_and(|buffer| buffer.is_unverifiable())
    }

    /// The bytes that are in memory or on the disk.
    pub fn present_bytes(&self) -> u64 {
        let mut blocks = self.in_memory();
        blocks.union_with(&self.disk.blocks.snapshot());
        self.bytes_in(&blocks)
    }

    pub fn bytes_on_disk(&self) -> u64 {
        self.bytes_in(&self.disk.blocks.snapshot())
    }

    pub fn bytes_in(&self, blocks: &FixedBitSet) -> u64 {
        let has_last = blocks.len().checked_sub(1).is_some_and(|last| blocks.contains(last));
        let past_the_end = self.label.size.next_multiple_of(BLOCK_SIZE) - self.label.size;
        blocks.count_ones(..) as u64 * BLOCK_SIZE - if has_last { past_the_end } else { 0 }
    }

    pub fn bytes_of(&self, blocks: &Range<u64>) -> Range<u64> {
        blocks.start * BLOCK_SIZE..(blocks.end * BLOCK_SIZE).min(self.label.size)
    }

    pub fn has_block(&self, block: u64) -> bool {
        let is_in = |buffer: &Arc<Buffer>| buffer.blocks().contains(block) && !buffer.is_discarded();
        self.disk.blocks.contains(block) || self.buffer.load().as_ref().is_some_and(is_in)
    }

    pub fn first_missing(&self, mut blocks: Range<u64>) -> Option<u64> {
        blocks.find(|&block| !self.has_block(block))
    }

    /// Passes `bytes` to `consume` if they are all present. Bytes in memory are not copied, and no lock is taken.
    pub fn read<T>(&self, bytes: Range<u64>, consume: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let buffer = self.buffer.load();
        let from_memory = |bytes: Range<u64>| buffer.as_ref()?.read(bytes);
        if let Some(slice) = from_memory(bytes.clone()) {
            return Some(consume(&slice));
        }
        if self.first_missing(blocks_of(&bytes)).is_some() {
            return None;
        }
        tokio::task::block_in_place(|| {
            READ_BUFFER.with_borrow_mut(|joined| {
                if self.disk.blocks.contains_all(blocks_of(&bytes)) {
                    return self.read_disk(bytes, joined).map(consume);
                }
                joined.clear();
                for block in blocks_of(&bytes) {
                    let part = bytes.start.max(block * BLOCK_SIZE)..bytes.end.min((block + 1) * BLOCK_SIZE);
                    match from_memory(part.clone()) {
                        Some(slice) => joined.extend_from_slice(&slice),
                        None => joined.extend_from_slice(self.read_disk(part, &mut Vec::new())?),
                    }
                }
                Some(consume(joined))
            })
        })
    }

    /// Reads from the disk, and checks the bytes against their checksums.
    pub fn read_disk<'b>(&self, bytes: Range<u64>, into: &'b mut Vec<u8>) -> Option<&'b [u8]> {
        self.disk.run(&self.disk.if_open()?, blocks_of(&bytes), |file| file.read(bytes, into)).ok()
    }

    /// Notes that a reader has had these bytes, so that they are among the first to be evicted.
    pub fn note_served(&self, bytes: &Range<u64>) {
        for block in blocks_of(bytes) {
            let whole = self.bytes_of(&(block..block + 1));
            let part = (bytes.end.min(whole.end) - bytes.start.max(whole.start)) as u32;
            let served = self.served_bytes[block as usize].fetch_add(part, Relaxed).wrapping_add(part);
            if u64::from(served) >= whole.end - whole.start {
                self.served.set(block, true);
            }
        }
    }

    /// Counts these blocks as unread again. Call it before they are fetched, because a reader may take each block the
    /// moment that it arrives.
    pub fn forget_served(&self, blocks: Range<u64>) {
        for block in blocks {
            self.served_bytes[block as usize].store(0, Relaxed);
            self.served.set(block, false);
        }
    }

    /// Makes the readers who wait for any of `blocks` look again.
    pub fn wake(&self, blocks: Range<u64>) {
        blocks.take(WAITER_LISTS).for_each(|block| self.waiters[block as usize % WAITER_LISTS].notify_waiters());
    }

    pub fn wake_all(&self) {
        self.wake(self.disk.all_blocks());
        self.changed.notify_waiters();
    }

    /// Completes when `block` may have arrived or failed. Take it before looking at the block.
    pub fn arrival_of(&self, block: u64) -> Notified<'_> {
        self.waiters[block as usize % WAITER_LISTS].notified()
    }

    pub fn has_role(&self, role: Role) -> bool {
        self.roles[role as usize].load(SeqCst) > 0
    }

    /// A download starts only while there is a user, so looking in this order cannot miss both.
    pub fn is_in_use(&self) -> bool {
        self.has_role(Role::User) || self.has_role(Role::Download)
    }

    pub fn join(&self, role: Role) {
        if self.roles[role as usize].fetch_add(1, SeqCst) == 0 && role != Role::Download {
            // A new load has read nothing yet, and has had none of what the last one dropped.
            self.forget_served(self.disk.all_blocks());
            self.dropped.clear();
        }
    }

    /// Returns whether that was the last in this role.
    pub fn leave(&self, role: Role) -> bool {
        self.roles[role as usize].fetch_sub(1, SeqCst) == 1
    }

    pub fn versions(&self) -> Vec<Arc<Version>> {
        self.versions.lock().clone()
    }

    pub fn path(&self) -> Option<String> {
        self.versions.lock().first().map(|version| version.path.clone())
    }

    pub fn add_version(&self, version: &Arc<Version>) {
        let mut versions = self.versions.lock();
        match versions.iter_mut().find(|known| known.path == version.path) {
            Some(known) => *known = version.clone(),
            None => versions.push(version.clone()),
        }
    }

    /// Moves a name that the store has refused behind the others.
    pub fn try_last(&self, version: &Version) {
        self.versions.lock().sort_by_key(|known| known.path == version.path);
    }

    fn open_buffer_with(&self, open: impl FnOnce() -> io::Result<Buffer>) -> io::Result<Arc<Buffer>> {
        let _opening = self.opening_buffer.lock();
        if let Some(buffer) = self.buffer() {
            return Ok(buffer);
        }
        let buffer = Arc::new(open()?);
        self.buffer.store(Some(buffer.clone()));
        Ok(buffer)
    }
}

/// An object of one block is checked before it enters the buffer.
fn verifier_for(label: &BufferLabel) -> Verifier {
    let verifier = Verifier::new(label.size.div_ceil(BLOCK_SIZE));
    verifier.expect(Digest::in_name(&label.name).filter(|_| label.size > BLOCK_SIZE));
    verifier
}

impl Presence for Arc<Object> {
    fn size(&self) -> u64 {
        self.label.size
    }

    fn has(&self, block: u64) -> bool {
        self.has_block(block)
    }

    fn was_dropped(&self, block: u64) -> bool {
        self.dropped.contains(block) && !self.has_role(Role::Warmer)
    }

    fn is_being_read(&self) -> bool {
        self.has_role(Role::Reader) && !self.is_pinned()
    }

    fn is_pinned(&self) -> bool {
        self.buffer().is_some_and(|buffer| buffer.is_pinned())
    }
}
