//! What keeps those waiting who wait for some files.

use std::time::{Duration, Instant};

use super::{Block, File, FileId, Plan, Role};

/// A reader that keeps up with a full link waits at least this often.
const BETWEEN_WAITS: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holdup {
    Network,
    /// The network, with every connection in use.
    Connections,
    /// The pause after a request that has failed for good.
    Failure,
    /// Blocks arrive faster than they are copied into memory.
    Copying,
    Disk,
}

impl<P: Clone> Plan<P> {
    /// `None` if nobody is waiting.
    pub fn holdup(&self, ids: impl Iterator<Item = FileId>, now: Instant) -> Option<Holdup> {
        let awaited: Vec<&File<P>> = ids.filter(|&id| self.is_awaited(id, now)).map(|id| self.file(id)).collect();
        if let Some(file) = awaited.iter().find(|file| !self.tiers.may_hold_more(file)) {
            return Some(if self.tiers.goes_to_memory(file, now) { Holdup::Copying } else { Holdup::Disk });
        }
        let is_lacking = |file: &&&File<P>| file.bytes_in(&[Block::Absent, Block::Lost, Block::Flying]) > 0;
        Some(match awaited.iter().find(is_lacking) {
            None if awaited.first()?.has(Role::Keeper) => Holdup::Disk,
            None => Holdup::Copying,
            Some(file) if file.failure.is_some() && file.flights == 0 => Holdup::Failure,
            Some(_) if self.flights() >= self.tiers.limits.most_flights => Holdup::Connections,
            Some(_) => Holdup::Network,
        })
    }

    pub fn flights(&self) -> usize {
        self.scheduler.flights()
    }

    fn is_awaited(&self, id: FileId, now: Instant) -> bool {
        let file = self.file(id);
        // Such a reader works between its waits, but would be no sooner done if it worked faster.
        let keeps_up = self.scheduler.is_full && file.last_wait.is_some_and(|moment| now < moment + BETWEEN_WAITS);
        keeps_up || file.has(Role::Gatherer) || file.has(Role::Keeper) || self.is_waited_for(id, &file.table.all())
    }
}
