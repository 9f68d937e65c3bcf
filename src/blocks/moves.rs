//! Carrying out the plan's actions on the tiers. Each runs on a thread that may block.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use weightfs_cache::{Error, Pages, Trust};

use super::copies::{Content, Copies, Slot};
use super::plan::{Action, Block, Ending, Move, Moved, Place, Role};
use super::{Blocks, Buffer};

/// When the kernel has dropped a block that was to drain, this many after it are looked at too.
const LOOK_FURTHER: u64 = 256;
/// How often a file that a loader still has is asked after.
const LENT_FOR: Duration = Duration::from_secs(1);

impl Blocks {
    pub(super) fn work_on(self: &Arc<Self>, action: Action<Content>, copies: &Copies) {
        let id = copies.id;
        match action {
            Action::Move(order, content) => {
                let outcome = self.carry(copies, &order, &content).unwrap_or_else(|early| early);
                copies.reopen();
                self.update(|plan, now| {
                    copies.report(plan, order.blocks.clone());
                    plan.end_move(&order, outcome, now);
                });
            }
            Action::Survey(_) => {
                let evicted = self.evicted_among(copies, &copies.all_blocks());
                self.update(|plan, _| plan.end_survey(id, &evicted));
            }
            Action::Thin(_, runs) => {
                let object = copies.memory.as_ref().and_then(Slot::get);
                let was_refused =
                    object.is_some_and(|object| !runs.iter().all(|run| object.release(run.clone()).unwrap_or(false)));
                copies.reopen();
                self.update(|plan, _| {
                    runs.iter().for_each(|run| copies.report(plan, run.clone()));
                    plan.end_thinning(id, &runs, was_refused);
                });
            }
            Action::Discard(_) => {
                let is_gone = copies.memory.as_ref().is_none_or(Slot::remove);
                copies.disk.get();
                self.update(|plan, now| {
                    if is_gone {
                        copies.report(plan, copies.all_blocks());
                    }
                    plan.end_discarding(id, !is_gone, now);
                });
            }
            Action::End { is_open, was_pushed, is_closing, .. } => {
                let ending = self.end(copies, is_open, was_pushed, is_closing);
                copies.reopen();
                self.update(|plan, now| {
                    copies.report(plan, copies.all_blocks());
                    plan.end_ending(id, ending, now);
                });
            }
            Action::LetMountGo(_) => {
                let mut hold = copies.mount_hold.lock();
                if !self.state.lock().plan.holds_mount(id) {
                    *hold = None;
                }
            }
            Action::Fetch(_) | Action::Close { .. } => unreachable!("these need no thread"),
        }
    }

    /// `Err` is an outcome too, which has come early.
    fn carry(self: &Arc<Self>, copies: &Copies, order: &Move, content: &[Content]) -> Result<Moved, Moved> {
        let Move { blocks, from, to, .. } = order;
        if (*from, *to) == (Place::Heap, Place::Disk) {
            let pieces: Vec<&[u8]> = content.iter().map(|block| &block.bytes[..]).collect();
            return Ok(self.write_disk(copies, blocks, |object| object.write(blocks.start, &pieces)));
        }
        if *to == Place::Disk {
            return self.drain_step(copies, order);
        }
        let pieces = match from {
            Place::Heap => content.iter().map(|block| block.bytes.clone()).collect(),
            _ => vec![Bytes::from_owner(self.read_step(copies, order)?)],
        };
        if *to == Place::Memory {
            let slot = copies.memory.as_ref().ok_or(Moved::Refused)?;
            let object = slot.get_or_create().map_err(|_| Moved::Refused)?;
            let pieces: Vec<&[u8]> = pieces.iter().map(|piece| &piece[..]).collect();
            return object.write(blocks.start, &pieces).map(|()| Moved::Done).map_err(|_| Moved::Refused);
        }
        let pages = copies.pages.lock().clone().ok_or(Moved::Refused)?;
        if !pages.store(copies.bytes_of(blocks).start, pieces) {
            return Err(Moved::Refused);
        }
        let release = || copies.memory.as_ref()?.get()?.release(blocks.clone()).ok();
        let has_left = *from == Place::Heap || !copies.is_shared() && release() == Some(true);
        Ok(if has_left { Moved::Done } else { Moved::Copied })
    }

    fn drain_step(self: &Arc<Self>, copies: &Copies, order: &Move) -> Result<Moved, Moved> {
        let blocks = &order.blocks;
        let object = copies.disk.get_or_create().map_err(|error| self.disk_refuses(&error))?;
        let _claim = copies.claim(blocks).map_err(|_| Moved::Claimed)?;
        copies.disk.refresh(blocks);
        // Writing them again would break a seal that another process has made.
        if blocks.clone().any(|block| object.has(block)) {
            return Ok(Moved::Done);
        }
        let buffer = self.read_step(copies, order)?;
        Ok(self.write_disk(copies, blocks, |object| object.write_through(blocks.start, buffer.as_ref())))
    }

    fn read_step(self: &Arc<Self>, copies: &Copies, order: &Move) -> Result<Buffer, Moved> {
        let (blocks, bytes) = (&order.blocks, copies.bytes_of(&order.blocks));
        let mut buffer = self.step_buffers.take(bytes.end - bytes.start).map_err(|_| Moved::Refused)?;
        if order.from == Place::Kernel {
            let pages = copies.pages.lock().clone();
            let read = pages.and_then(|pages| pages.read_back(bytes.start, buffer, order.to == Place::Memory));
            return read.ok_or_else(|| {
                let mut evicted = self.evicted_among(copies, &(blocks.start..blocks.start + LOOK_FURTHER));
                if evicted.first().is_none_or(|run| run.start >= blocks.end) {
                    evicted.push(blocks.clone());
                }
                Moved::Evicted(evicted)
            });
        }
        let slot = if order.from == Place::Disk { Some(&copies.disk) } else { copies.memory.as_ref() };
        let (slot, object) = slot.and_then(|slot| Some((slot, slot.get()?))).ok_or(Moved::Gone)?;
        slot.guard(&object, object.read_blocks(blocks.start, buffer.as_mut())).map_err(|_| Moved::Gone)?;
        Ok(buffer)
    }

    fn write_disk(
        &self,
        copies: &Copies,
        blocks: &Range<u64>,
        write: impl FnOnce(&weightfs_cache::Object) -> weightfs_cache::Result<()>,
    ) -> Moved {
        let object = match copies.disk.get_or_create() {
            Ok(object) => object,
            Err(error) => return self.disk_refuses(&error),
        };
        // Allocating locks a file against writes, and is slow once writeback keeps the disk busy.
        let is_kept = self.state.lock().plan.file(copies.id).has(Role::Keeper);
        if is_kept && !copies.has_allocated_ahead.swap(true, Ordering::Relaxed) {
            let _ = object.reserve_all_if_free();
        }
        match object.reserve(blocks.clone()).and_then(|()| write(&object)) {
            Ok(()) => Moved::Done,
            // The next attempt makes a new object.
            Err(Error::Damaged) => copies.disk.guard(&object, Err(Error::Damaged)).unwrap_or(Moved::Gone),
            // A disk that cannot be written may still be read, so the object is kept.
            Err(error) => self.disk_refuses(&error),
        }
    }

    fn disk_refuses(&self, error: &Error) -> Moved {
        if self.disk_warnings.lock().is_due(std::time::Instant::now()) {
            tracing::warn!("some blocks will pass through memory and stay uncached: {error}");
        }
        Moved::Refused
    }

    fn evicted_among(&self, copies: &Copies, blocks: &Range<u64>) -> Vec<Range<u64>> {
        let pushed: Vec<_> = self.state.lock().plan.file(copies.id).table.runs(Block::Pushed, blocks).collect();
        let pages = copies.pages.lock().clone();
        match pages {
            Some(pages) => pages.evicted(pushed),
            None => pushed,
        }
    }

    /// Makes the disk's copy durable. If no loader has the file, the disk's pages then take the place of the others.
    /// Gives `None` if another process is at it, or if the file has to come again.
    fn end(self: &Arc<Self>, copies: &Copies, is_open: bool, was_pushed: bool, is_closing: bool) -> Option<Ending> {
        let Some(object) = copies.disk.get() else { return Some(Ending::Unsealed) };
        let _claim = copies.claim(&(0..1)).ok()?;
        let memory = copies.memory.as_ref().filter(|memory| memory.get().is_some());
        let pages = copies.pages.lock().clone();
        let has_passthrough = self.state.lock().plan.conditions.has_passthrough;
        let is_in_use = is_open || memory.is_some_and(Slot::is_in_other_use);
        let hands_over = !is_in_use && has_passthrough;
        if let Some(pages) = pages.as_ref().filter(|_| hands_over && !is_closing) {
            pages.drop_all();
        }
        let was_in_memory = was_pushed || memory.is_some();
        let stays_in_memory = if has_passthrough { was_in_memory && is_in_use } else { was_pushed };
        let outcome = match object.trust() {
            // Reading it fills the page cache, so that the next load is as warm as it would have been.
            Ok(Trust::Durable) if was_in_memory && !stays_in_memory && !is_closing => object.verify().map(drop),
            _ => object.make_durable_with(if stays_in_memory { Pages::Drop } else { Pages::Keep }),
        };
        match outcome {
            Ok(()) => {}
            Err(Error::Io(error)) => {
                tracing::warn!(object = &*copies.name, "cannot make the cached copy durable: {error}");
                // A failed sync has removed the object. Fetching it again at once would only repeat that.
                copies.disk.close();
                return Some(Ending::Unsealed);
            }
            Err(Error::Mismatch) => {
                self.reject(copies);
                return Some(Ending::Unsealed);
            }
            Err(Error::Unexpected) => {
                self.fetch_again(copies, &object);
                return None;
            }
            Err(error) => return copies.disk.guard(&object, Err(error)).unwrap_or(Some(Ending::Unsealed)),
        }
        if !matches!(object.trust(), Ok(Trust::Durable)) {
            return Some(Ending::Unsealed);
        }
        let has_pages_to_drop = is_open && has_passthrough && pages.is_some();
        let is_lent = has_pages_to_drop || memory.is_some_and(|memory| is_in_use || !memory.remove());
        Some(if is_lent { Ending::Lent { ask_again: Instant::now() + LENT_FOR } } else { Ending::Done })
    }
}
