//! What the rest of the program holds: a version's bytes, and claims on them that end when they are dropped.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::futures::Notified;
use weightfs_cache::BLOCK_SIZE;

use super::copies::{Content, Copies, PageCache};
use super::plan::{Block, File, Owner, Priority, Pushing, Role, Want};
use super::{Blocks, Meter, SMALL_FILE, blocks_of};
use crate::origin::{ErrorKind, Result, StoreError, Version};

const MISSING: [Block; 3] = [Block::Absent, Block::Lost, Block::Flying];

thread_local! {
    static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Counts in a [`Role`] until it is dropped.
pub struct Joined {
    blocks: Arc<Blocks>,
    copies: Arc<Copies>,
    role: Role,
}

impl Joined {
    pub(super) fn counted(blocks: Arc<Blocks>, copies: Arc<Copies>, role: Role) -> Self {
        Self { blocks, copies, role }
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        self.blocks.update(|plan, now| plan.leave(self.copies.id, self.role, now));
    }
}

/// Wanted ranges of one blob. Dropping it cancels those that are not on their way yet; a failed request does not.
pub struct Demand {
    blob: Arc<Blob>,
    owner: Owner,
}

impl Demand {
    /// Blocks that are here or on their way by then are skipped.
    pub fn want(&self, bytes: Range<u64>, priority: Priority) {
        let bytes = bytes.start..bytes.end.min(self.blob.size());
        if !self.blob.blocks().settings.offline && !bytes.is_empty() {
            self.blob.blocks().update(|plan, _| plan.want(self.blob.want_of(self.owner, &bytes), priority));
        }
    }

    /// Says that the blob is part of a model that is larger than memory.
    pub fn set_streaming(&self) {
        self.blob.blocks().update(|plan, _| plan.set_streaming(self.owner));
    }
}

impl Drop for Demand {
    fn drop(&mut self) {
        self.blob.blocks().update(|plan, _| plan.cancel(self.owner));
    }
}

/// One version of an object, wherever its blocks are. While it exists, the cache does not evict them.
pub struct Blob {
    pub version: Arc<Version>,
    user: Joined,
}

enum Source {
    /// Just the part that is asked for.
    Heap(Bytes),
    Memory,
    Disk,
}

impl Blob {
    pub(super) fn new(user: Joined, version: Arc<Version>) -> Self {
        user.copies.add_version(&version);
        Self { version, user }
    }

    /// Its name in the cache.
    pub fn name(&self) -> &str {
        &self.copies().name
    }

    pub fn size(&self) -> u64 {
        self.version.size
    }

    /// In whatever tier.
    pub fn cached_bytes(&self) -> u64 {
        self.look(File::local_bytes)
    }

    pub fn stored_bytes(&self) -> u64 {
        self.look(|file| file.bytes_in(&[Block::Stored]))
    }

    pub fn is_complete(&self) -> bool {
        self.cached_bytes() == self.size()
    }

    /// Whether a read of `bytes` would need the network.
    pub fn lacks(&self, bytes: &Range<u64>) -> bool {
        self.look(|file| file.table.first(&MISSING, &blocks_of(bytes)).is_some())
    }

    /// The offset from which everything up to `offset` has arrived, and may have been read without our seeing it.
    pub fn arrived_from(&self, offset: u64) -> u64 {
        let before = 0..offset / BLOCK_SIZE;
        let last_end = |file: &File<Content>| {
            let states = [Block::Absent, Block::Flying, Block::Borrowed].into_iter();
            states.filter_map(|state| file.table.runs(state, &before).next_back()).map(|run| run.end).max()
        };
        self.look(last_end).unwrap_or(0) * BLOCK_SIZE
    }

    pub fn is_wanted(&self) -> bool {
        self.blocks().state.lock().plan.is_wanted(self.copies().id)
    }

    /// Whether the store has said that this version is gone.
    pub fn is_stale(&self) -> bool {
        self.look(|file| file.failure.as_ref().is_some_and(|failure| failure.error.kind == ErrorKind::Changed))
    }

    pub fn failure_since(&self, start: Instant) -> Option<StoreError> {
        self.look(|file| {
            file.failure.as_ref().filter(|failure| failure.at >= start).map(|failure| failure.error.clone())
        })
    }

    /// Completes when blocks next arrive, move or fail. Take it before looking at them.
    pub fn changed(&self) -> Notified<'_> {
        self.copies().changed.notified()
    }

    pub fn demand(self: &Arc<Self>) -> Demand {
        Demand { blob: self.clone(), owner: self.blocks().new_id() }
    }

    pub fn join(&self, role: Role) -> Joined {
        self.blocks().update(|plan, now| plan.join(self.copies().id, role, now));
        if role == Role::Opener && self.size() > SMALL_FILE {
            // Its blocks should be placed by the memory that there is now.
            self.blocks().watch.wake_at(Instant::now());
        }
        Joined::counted(self.blocks().clone(), self.copies().clone(), role)
    }

    /// Names the page cache through which the file is being read. Unless the disk alone has all of it, blocks may be
    /// pushed there for as long as the result lives.
    pub fn read_through(&self, pages: Arc<dyn PageCache>) -> Option<Joined> {
        *self.copies().pages.lock() = Some(pages.clone());
        if self.size() <= BLOCK_SIZE || self.look(|file| file.is_stored() && !file.is_in_memory_tier()) {
            return None;
        }
        let mut hold = self.copies().mount_hold.lock();
        *hold = hold.take().or_else(|| pages.hold_mount());
        Some(self.join(Role::PageReader))
    }

    /// Says whether the reader wants all that arrives, so that it may be pushed, which hides the reads.
    pub fn set_pushing(&self, pushing: Pushing) {
        self.blocks().update(|plan, _| plan.set_pushing(self.copies().id, pushing));
    }

    pub fn set_meter(&self, meter: Arc<Meter>) {
        *self.copies().meter.lock() = meter;
    }

    pub fn set_pinned(&self, pinned: bool) -> weightfs_cache::Result<()> {
        self.copies().disk.get_or_create()?;
        self.blocks().cache.set_pinned(self.name(), self.size(), pinned)
    }

    /// Makes sure that these credentials have read this version from the store, where the cache is shared by tenants.
    pub async fn prove(&self) -> Result<()> {
        let (blocks, name) = (self.blocks(), &self.copies().name);
        if blocks.proofs.is_lacking(name) && self.size() > 0 {
            blocks.store.probe(&self.version, blocks.settings.read_timeout).await?;
            blocks.proofs.add(name);
        }
        Ok(())
    }

    /// Passes `bytes` to `consume` if they are all at hand.
    pub fn try_read<T>(&self, bytes: Range<u64>, consume: impl FnOnce(&[u8]) -> T) -> Option<T> {
        let sources = self.look(|file| sources_of(file, &bytes))?;
        if let [(_, Source::Heap(bytes))] = &sources[..] {
            return Some(consume(bytes));
        }
        BUFFER.with_borrow_mut(|buffer| {
            if let [(part, source @ (Source::Memory | Source::Disk))] = &sources[..] {
                return self.read_tier(source, part, buffer).map(consume);
            }
            buffer.clear();
            for (part, source) in &sources {
                match source {
                    Source::Heap(bytes) => buffer.extend_from_slice(bytes),
                    _ => buffer.extend_from_slice(self.read_tier(source, part, &mut Vec::new())?),
                }
            }
            Some(consume(buffer))
        })
    }

    /// Says that a reader has had these bytes, so that they are the first to make room.
    pub fn note_served(&self, bytes: Range<u64>) {
        let has_made_room = self.blocks().update(|plan, _| {
            plan.note_served(self.copies().id, bytes);
            !plan.file(self.copies().id).held.is_empty()
        });
        if has_made_room {
            self.blocks().moved.notify_waiters();
        }
    }

    /// Reads `bytes`, fetching them ahead of everything else, and waiting up to the read timeout.
    pub async fn read<T>(self: &Arc<Self>, bytes: Range<u64>, mut consume: impl FnMut(&[u8]) -> T) -> Result<T> {
        let (start, blocks) = (Instant::now(), self.blocks());
        let (waiting, deadline) = (self.demand(), || blocks.store.deadline(start, blocks.settings.read_timeout));
        loop {
            let changed = self.changed();
            if let Some(outcome) = self.try_read(bytes.clone(), &mut consume) {
                return Ok(outcome);
            }
            if blocks.settings.offline {
                return Err(StoreError::new(ErrorKind::Rejected, "the bytes are not cached, and the mount is offline"));
            }
            if let Some(error) = self.failure_since(start) {
                return Err(error);
            }
            blocks.update(|plan, now| plan.wait(self.want_of(waiting.owner, &bytes), now));
            // A flight that is waiting for room may have these blocks.
            blocks.moved.notify_waiters();
            // A failed read may have shown that another tier has the bytes.
            let has_other_source = self.look(|file| sources_of(file, &bytes).is_some());
            let is_in_time = Instant::now() < deadline()
                && (has_other_source || tokio::time::timeout_at(deadline().into(), changed).await.is_ok());
            // The store may have asked for a wait meanwhile.
            if !is_in_time && Instant::now() >= deadline() {
                return Err(blocks.store.timed_out());
            }
        }
    }

    /// Reads any amount, a block at a time so that it also works with no room anywhere.
    pub async fn read_to_vec(self: &Arc<Self>, bytes: Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.reserve_exact((bytes.end - bytes.start) as usize);
        let demand = self.demand();
        demand.want(bytes.clone(), Priority::Urgent);
        for start in bytes.clone().step_by(BLOCK_SIZE as usize) {
            self.read(start..bytes.end.min(start + BLOCK_SIZE), |part| buffer.extend_from_slice(part)).await?;
        }
        Ok(())
    }

    pub(super) fn blocks(&self) -> &Arc<Blocks> {
        &self.user.blocks
    }

    pub(super) fn copies(&self) -> &Arc<Copies> {
        &self.user.copies
    }

    pub(super) fn look<T>(&self, look: impl FnOnce(&File<Content>) -> T) -> T {
        look(self.blocks().state.lock().plan.file(self.copies().id))
    }

    fn want_of(&self, owner: Owner, bytes: &Range<u64>) -> Want {
        Want { owner, file: self.copies().id, blocks: blocks_of(bytes) }
    }

    fn read_tier<'b>(&self, source: &Source, bytes: &Range<u64>, buffer: &'b mut Vec<u8>) -> Option<&'b [u8]> {
        let copies = self.copies();
        let slot = if let Source::Disk = source { Some(&copies.disk) } else { copies.memory.as_ref() };
        let opened = slot.and_then(|slot| Some((slot, slot.get()?)));
        let read = opened.and_then(|(slot, object)| slot.guard(&object, object.read(bytes.clone(), buffer)).ok());
        if read.is_none() {
            self.take_stock(blocks_of(bytes));
        }
        read
    }

    pub(super) fn take_stock(&self, blocks: Range<u64>) {
        self.copies().reopen();
        self.blocks().update(|plan, _| self.copies().report(plan, blocks));
    }
}

/// Where each part of `bytes` is, if all are at hand.
fn sources_of(file: &File<Content>, bytes: &Range<u64>) -> Option<Vec<(Range<u64>, Source)>> {
    let mut sources: Vec<(Range<u64>, Source)> = Vec::new();
    for block in blocks_of(bytes) {
        let part = bytes.start.max(block * BLOCK_SIZE)..bytes.end.min((block + 1) * BLOCK_SIZE);
        let source = match file.table.get(block) {
            Block::Held => {
                let within = (part.start - block * BLOCK_SIZE) as usize..(part.end - block * BLOCK_SIZE) as usize;
                Source::Heap(file.held.get(&block)?.1.bytes.slice(within))
            }
            Block::Borrowed => Source::Memory,
            Block::Stored if file.twins.contains(&block) => Source::Memory,
            Block::Stored => Source::Disk,
            _ => return None,
        };
        match (sources.last_mut(), &source) {
            (Some((last, Source::Memory)), Source::Memory) | (Some((last, Source::Disk)), Source::Disk) => {
                last.end = part.end
            }
            _ => sources.push((part, source)),
        }
    }
    Some(sources)
}
