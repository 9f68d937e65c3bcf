//! Where an arriving block goes from the heap, and how much may arrive.

use std::ops::Range;
use std::time::{Duration, Instant};

use weightfs_cache::BLOCK_SIZE;

use super::file::{File, Pushing, Role, has_passed};
use super::scheduler::Scheduler;
use super::table::Block;
use super::{Action, FileId, Limits, Move, Place};

/// Files up to this size go straight to the disk. The kernel's allowance of dirty pages has room for them.
pub const SMALL_FILE: u64 = 4 * BLOCK_SIZE;
/// Blocks in one move.
pub const STEP: u64 = 8;
/// Writes to one file take turns in the kernel. A second one can checksum its bytes meanwhile, or spin.
const WRITES_TO_A_FILE: u32 = 2;
/// A reader that has waited this recently is being held up, and one that has not can leave blocks to a slow disk.
const HUNGER: Duration = Duration::from_secs(1);

/// The budgets, and the moves that are under way.
pub struct Tiers {
    pub limits: Limits,
    /// Bytes that the memory tier may still take. Below zero, it owes them.
    pub memory_spare: i64,
    /// Blocks in the heap, over all files.
    pub held: u64,
    pub are_processors_busy: bool,
    pub pushes: usize,
    pub memory_writes: usize,
    pub disk_writes: usize,
}

impl Tiers {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            memory_spare: 0,
            held: 0,
            are_processors_busy: true,
            pushes: 0,
            memory_writes: 0,
            disk_writes: 0,
        }
    }

    /// How many more blocks of `file` may be asked for. `None` if no other file should have any either.
    pub fn room_for<P>(&self, file: &File<P>, now: Instant) -> Option<u64> {
        let goes_to_memory = self.goes_to_memory(file, now);
        if !self.may_hold_more(file) {
            // A later file would take the very processor time that this one lacks.
            (!(goes_to_memory && self.are_processors_busy)).then_some(0)
        } else if goes_to_memory || file.disk_takes(now) {
            Some(u64::MAX)
        } else {
            // With no outlet, everything that is on its way will have to be held.
            let left =
                self.file_share().saturating_sub(file.table.count(Block::Held) + file.table.count(Block::Flying));
            Some(left.min(2))
        }
    }

    /// A file that holds nothing may always go on, so that none is stopped by the others.
    pub fn may_hold_more<P>(&self, file: &File<P>) -> bool {
        file.held.is_empty() || (file.held.len() as u64) < self.file_share() && self.held < self.limits.heap_blocks
    }

    /// Whether its blocks have a way out of the heap that does not wait for the disk.
    pub fn goes_to_memory<P>(&self, file: &File<P>, now: Instant) -> bool {
        self.memory_takes(file, now) || self.goes_to_kernel(file, now)
    }

    pub fn memory_takes<P>(&self, file: &File<P>, now: Instant) -> bool {
        // Writes that are under way do not show in a measure yet, and overshooting would cost undrained blocks.
        let margin = (self.limits.movers as u64 + 1) * STEP * BLOCK_SIZE;
        file.size > SMALL_FILE && self.memory_spare >= margin as i64 && has_passed(file.memory_rests_until, now)
    }

    /// Starts moves for the blocks of `file` that are in the heap, and drops those that have to make room.
    pub fn place<P: Clone>(
        &mut self,
        id: FileId,
        file: &mut File<P>,
        scheduler: &Scheduler,
        now: Instant,
        actions: &mut Vec<Action<P>>,
    ) {
        if is_pushed_at_once(file) {
            // The answers to reads have put these into the page cache already.
            let is_there = |block: &u64| file.was_served(*block) && !scheduler.is_waited_for(id, &(*block..block + 1));
            for block in file.idle_in(Block::Held).flatten().filter(is_there).collect::<Vec<_>>() {
                file.set(block..block + 1, Block::Pushed);
                file.was_pushed = true;
                self.held -= 1;
            }
        }
        while let Some((to, blocks)) = self.next_move(id, file, scheduler, now) {
            actions.push(self.start(id, file, blocks, Place::Heap, to));
        }
        let goes_to_memory = self.goes_to_memory(file, now);
        let has_outlet = goes_to_memory || file.disk_takes(now);
        let is_crowded = !self.may_hold_more(file) || !has_outlet;
        if !is_crowded || goes_to_memory || file.has(Role::Keeper) && file.disk_takes(now) {
            return;
        }
        let is_stale = |since: &Instant| is_hungry(file, now) && now > *since + HUNGER;
        let is_abandoned = !has_outlet && !file.has(Role::User);
        // Waiting readers get their blocks whatever the budget, so something else has to go.
        let ceiling = self.limits.heap_blocks + self.limits.heap_blocks / 4;
        let mut excess = if is_hungry(file, now) { self.held.saturating_sub(ceiling) } else { 0 };
        let mut dropped = Vec::new();
        for block in file.idle_in(Block::Held).flatten() {
            let is_useless = file.was_served(block) || is_abandoned || !has_outlet && is_stale(&file.held[&block].0);
            if (is_useless || excess > 0) && !scheduler.is_waited_for(id, &(block..block + 1)) {
                excess = excess.saturating_sub(1);
                dropped.push(block);
            }
        }
        self.held -= dropped.len() as u64;
        for block in dropped {
            file.set(block..block + 1, Block::Lost);
        }
    }

    pub fn start<P: Clone>(
        &mut self,
        id: FileId,
        file: &mut File<P>,
        blocks: Range<u64>,
        from: Place,
        to: Place,
    ) -> Action<P> {
        file.busy.insert(blocks.clone());
        let content = file.held.range(blocks.clone()).map(|(_, (_, content))| content.clone()).collect();
        match to {
            Place::Kernel => self.pushes += 1,
            Place::Memory => {
                self.memory_writes += 1;
                file.memory_writes += 1;
                self.memory_spare -= ((blocks.end - blocks.start) * BLOCK_SIZE) as i64;
            }
            Place::Disk | Place::Heap => {
                self.disk_writes += 1;
                file.disk_writes += 1;
            }
        }
        Action::Move(Move { file: id, blocks, from, to }, content)
    }

    pub fn finish<P>(&mut self, file: &mut File<P>, finished: &Move) {
        file.busy.remove(finished.blocks.clone());
        match finished.to {
            Place::Kernel => self.pushes -= 1,
            Place::Memory => {
                self.memory_writes -= 1;
                file.memory_writes -= 1;
            }
            Place::Disk | Place::Heap => {
                self.disk_writes -= 1;
                file.disk_writes -= 1;
            }
        }
    }

    pub fn can_push(&self) -> bool {
        self.pushes < self.limits.movers
    }

    pub fn can_write_memory<P>(&self, file: &File<P>) -> bool {
        let most = if self.are_processors_busy { 1 } else { WRITES_TO_A_FILE };
        self.memory_writes < self.limits.movers && file.memory_writes < most
    }

    fn next_move<P>(
        &self,
        id: FileId,
        file: &File<P>,
        scheduler: &Scheduler,
        now: Instant,
    ) -> Option<(Place, Range<u64>)> {
        let first = || file.idle_in(Block::Held).next().map(one_step);
        // A push would wait for the pages that the reader's request has locked.
        let is_free = |run: &Range<u64>| self.can_push() && !scheduler.is_waited_for(id, run);
        let first_to_push = || Some((Place::Kernel, file.idle_in(Block::Held).map(one_step).find(is_free)?));
        if is_pushed_at_once(file) {
            if file.pushing == Pushing::Everything || !self.memory_takes(file, now) {
                return first_to_push();
            }
            if let Some(near) = file.due_for_push(file.idle_in(Block::Held)).map(one_step).find(is_free) {
                return Some((Place::Kernel, near));
            }
            let far = file.idle_in(Block::Held).find_map(|run| file.near.gaps(&run).next());
            return Some((Place::Memory, one_step(far.filter(|_| self.can_write_memory(file))?)));
        }
        if self.memory_takes(file, now) && !file.is_mending {
            return Some((Place::Memory, first().filter(|_| self.can_write_memory(file))?));
        }
        let is_disk_free = self.disk_writes < self.limits.movers * 2 && file.disk_writes < WRITES_TO_A_FILE;
        if file.disk_takes(now) && is_disk_free {
            return Some((Place::Disk, first()?));
        }
        let is_disk_behind = !file.disk_takes(now) || file.held.len() as u64 >= self.file_share() / 2;
        if is_disk_behind && self.goes_to_kernel(file, now) { first_to_push() } else { None }
    }

    fn goes_to_kernel<P>(&self, file: &File<P>, now: Instant) -> bool {
        is_pushed_at_once(file) || file.can_be_pushed() && is_hungry(file, now)
    }

    fn file_share(&self) -> u64 {
        self.limits.heap_blocks * 3 / 4
    }
}

fn is_pushed_at_once<P>(file: &File<P>) -> bool {
    file.pushing != Pushing::Nothing && file.can_be_pushed() && !file.is_shared && !file.is_mending
}

fn is_hungry<P>(file: &File<P>, now: Instant) -> bool {
    file.last_wait.is_some_and(|at| now < at + HUNGER)
}

/// Steps end on multiples of their length, so that writes cover whole huge pages.
pub fn one_step(run: Range<u64>) -> Range<u64> {
    run.start..run.end.min((run.start + 1).next_multiple_of(STEP))
}
