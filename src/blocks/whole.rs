//! A blob as one whole file: for the kernel to map, or to last on the disk.

use std::sync::Arc;
use std::time::Instant;

use tokio::task::JoinHandle;
use weightfs_cache::{Error, Object, Trust};

use super::copies::Slot;
use super::plan::{Block, Ending};
use super::{Blob, Joined, Role};

/// How near a blob is to being one file in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gathering {
    Done,
    /// This many bytes have yet to get there.
    Lacking(u64),
    NoRoom,
}

/// How near a blob is to being durable.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Keeping {
    Done,
    UnderWay,
    /// Blocks have been lost or found damaged, and nobody is asking for them.
    Unwanted,
    DiskRefuses,
}

impl Blob {
    pub fn gathering(&self) -> Gathering {
        let (now, state) = (Instant::now(), self.blocks().state.lock());
        let file = state.plan.file(self.copies().id);
        let twins = file.twins.iter().map(|run| file.bytes_of(run)).map(|bytes| bytes.end - bytes.start);
        let (there, has_room) = if self.blocks().settings.is_cache_in_memory {
            (file.bytes_in(&[Block::Stored]), file.disk_takes(now))
        } else {
            (file.bytes_in(&[Block::Borrowed]) + twins.sum::<u64>(), state.plan.memory_takes(self.copies().id, now))
        };
        match file.size - there {
            0 => Gathering::Done,
            _ if !has_room || file.is_stored() => Gathering::NoRoom,
            lacking => Gathering::Lacking(lacking),
        }
    }

    /// Has the blob made durable once the disk has it, however small it is, and none of it dropped on the way.
    pub fn keep(&self) -> Joined {
        // An empty file has no block to bring it into the cache, and should show offline all the same.
        if self.size() == 0 {
            let _ = self.copies().disk.get_or_create();
        }
        self.join(Role::Keeper)
    }

    /// For one who has called [`Self::keep`].
    pub fn keeping(&self) -> Keeping {
        let is_missing = self.look(|file| file.table.first(&[Block::Absent, Block::Lost], &file.table.all()).is_some());
        match self.sealing() {
            Keeping::UnderWay if is_missing && !self.is_wanted() => Keeping::Unwanted,
            keeping => keeping,
        }
    }

    /// The file in the memory tier, if it is whole. Once it is mapped, that memory cannot be taken back.
    pub fn whole_in_memory(&self) -> Option<Arc<Object>> {
        self.checked(self.copies().memory.as_ref()?)
    }

    /// The file on the disk, if it needs no check.
    pub fn sealed_on_disk(&self) -> Option<Arc<Object>> {
        let disk = &self.copies().disk;
        let object = disk.get()?;
        let trust = disk.guard(&object, object.trust());
        if trust.is_err() {
            self.take_stock(self.copies().all_blocks());
        }
        matches!(trust, Ok(Trust::UntilReboot | Trust::Durable)).then_some(object)
    }

    /// The file on the disk, if it is whole. This may read it all.
    pub fn whole_on_disk(&self) -> Option<Arc<Object>> {
        self.checked(&self.copies().disk)
    }

    /// Starts to check a whole file that is on the disk alone, unless another open is waiting for such a check.
    pub fn check_on_disk(self: &Arc<Self>) -> Option<JoinHandle<Option<Arc<Object>>>> {
        if !self.look(|file| file.is_stored() && !file.was_pushed && !file.is_in_memory_tier()) {
            return None;
        }
        let (turn, blob) = (self.blocks().checks_in_open.clone().try_acquire_owned().ok()?, self.clone());
        Some(tokio::task::spawn_blocking(move || {
            let _turn = turn;
            blob.whole_on_disk()
        }))
    }

    fn sealing(&self) -> Keeping {
        let is_durable = || self.copies().disk.get().is_some_and(|object| matches!(object.trust(), Ok(Trust::Durable)));
        let (is_ended, disk_takes) = self.look(|file| {
            (
                file.is_stored() && matches!(file.ending, Ending::Done | Ending::Lent { .. }),
                file.disk_takes(Instant::now()),
            )
        });
        match (is_ended, disk_takes) {
            (true, _) if is_durable() => Keeping::Done,
            (true, _) => {
                self.blocks().update(|plan, now| plan.observe_seal(self.copies().id, false, now));
                Keeping::UnderWay
            }
            (false, true) => Keeping::UnderWay,
            (false, false) => Keeping::DiskRefuses,
        }
    }

    fn checked(&self, slot: &Slot) -> Option<Arc<Object>> {
        let object = slot.get().filter(|object| object.cached_bytes() == self.size())?;
        match slot.guard(&object, object.whole_file().map(drop)) {
            Ok(()) => return Some(object),
            Err(Error::Mismatch) => self.blocks().reject(self.copies()),
            Err(Error::Unexpected) => self.blocks().fetch_again(self.copies(), &object),
            Err(_) => self.take_stock(self.copies().all_blocks()),
        }
        None
    }
}
