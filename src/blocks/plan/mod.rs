//! Every decision about blocks: what to fetch, where to put it, and when to move it on. Events come in, and
//! [`Action`]s go out. Nothing here does I/O or reads a clock, so tests can run it on any machine they like.

mod action;
mod drain;
mod file;
#[cfg(test)]
mod fleet_simulation;
mod holdup;
mod limits;
mod scheduler;
mod spread;
mod table;
#[cfg(test)]
mod tests;
mod tiers;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weightfs_cache::BLOCK_SIZE;

use crate::origin::StoreError;
use crate::origin::fleet::Placement;
pub use action::{Action, Move, Moved, Place};
use drain::{Activity, Drain};
pub use file::{Ending, File, Pushing, Role};
use file::{Failure, has_passed};
pub use holdup::Holdup;
pub use limits::{Conditions, Limits};
use scheduler::Scheduler;
pub use scheduler::{Flight, Priority, Want};
pub use table::Block;
use tiers::Tiers;
pub use tiers::{SMALL_FILE, STEP};

/// For how long after an open a loader is taken to be at work, though passthrough hides its reads.
const AFTER_AN_OPEN: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// How long a tier that has refused a file is left alone.
const REST: Duration = Duration::from_secs(5);
const SHORT_REST: Duration = Duration::from_millis(250);

/// Numbered in the order of first use.
pub type FileId = u64;
/// A demand, or one waiting read. No owner has the number of a file.
pub type Owner = u64;
type Files<P> = BTreeMap<FileId, File<P>>;

/// `P` is a held block's content.
pub struct Plan<P> {
    files: Files<P>,
    scheduler: Scheduler,
    tiers: Tiers,
    drain: Drain,
    pub conditions: Conditions,
    /// Files with blocks in the heap.
    holding: BTreeSet<FileId>,
    /// Files that may have come to rest.
    left: BTreeSet<FileId>,
    /// Demands for models that are larger than memory.
    streaming: BTreeSet<Owner>,
    /// Arrivals are frequent and change little for the drain, which looks at every file.
    drain_has_news: bool,
    loading_until: Option<Instant>,
    is_closing: bool,
}

impl<P: Clone> Plan<P> {
    pub fn new(limits: Limits) -> Self {
        Self {
            files: Files::new(),
            scheduler: Scheduler::new(limits.most_flights, limits.rate_limit),
            tiers: Tiers::new(limits),
            drain: Drain::default(),
            conditions: Conditions::default(),
            holding: BTreeSet::new(),
            left: BTreeSet::new(),
            streaming: BTreeSet::new(),
            drain_has_news: false,
            loading_until: None,
            is_closing: false,
        }
    }

    /// What to do now. Call it after every event.
    pub fn actions(&mut self, now: Instant) -> Vec<Action<P>> {
        let mut actions = Vec::new();
        self.tiers.are_processors_busy = self.conditions.are_processors_busy;
        self.holding.retain(|id| {
            let Some(file) = self.files.get_mut(id) else { return false };
            self.tiers.place(*id, file, &self.scheduler, now, &mut actions);
            !file.held.is_empty()
        });
        if self.drain_has_news {
            self.mend(now);
        }
        let room_for = |files: &Files<P>, id| self.tiers.room_for(&files[&id], now);
        while let Some(flight) = self.scheduler.next(&mut self.files, &self.conditions, now, room_for) {
            actions.push(Action::Fetch(flight));
        }
        if std::mem::take(&mut self.drain_has_news) {
            let is_loading = self.scheduler.is_flying() || !has_passed(self.loading_until, now);
            let activity =
                Activity { is_loading, is_streaming: !self.streaming.is_empty(), is_closing: self.is_closing };
            actions.extend(self.drain.plan(&mut self.files, &mut self.tiers, &self.conditions, activity, now));
        }
        for id in std::mem::take(&mut self.left) {
            actions.extend(self.close_if_at_rest(id, now));
        }
        actions
    }

    /// Takes a new measure of the bytes that the memory tier may still take, and lets timers run out. `reclaimable`
    /// is the tier and the page cache together.
    pub fn tick(&mut self, memory_spare: i64, reclaimable: u64) {
        // A model that is larger than memory streams through the page cache, and that needs room too.
        let for_streaming = if self.streaming.is_empty() { 0 } else { reclaimable as i64 / 2 };
        self.tiers.memory_spare = memory_spare - for_streaming.min(memory_spare.max(0));
        self.drain_has_news = true;
        self.left.extend(self.files.iter().filter(|(_, file)| !file.has(Role::User)).map(|(id, _)| id));
    }

    /// Says that the mount has gone, so that only the drain is left.
    pub fn close(&mut self) {
        (self.is_closing, self.drain_has_news) = (true, true);
    }

    pub fn file(&self, id: FileId) -> &File<P> {
        &self.files[&id]
    }

    pub fn has_stored(&self, id: FileId) -> bool {
        self.files.get(&id).is_some_and(|file| file.table.count(Block::Stored) > 0)
    }

    pub fn has_borrowed(&self, id: FileId) -> bool {
        self.files.get(&id).is_some_and(File::is_in_memory_tier)
    }

    pub fn holds_mount(&self, id: FileId) -> bool {
        self.files.get(&id).is_some_and(|file| file.holds_mount)
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn is_window_full(&self) -> bool {
        self.scheduler.is_full
    }

    /// When [`Self::actions`] may have more to give, with no event before.
    pub fn next_start(&self) -> Option<Instant> {
        self.scheduler.next_start().filter(|_| !self.scheduler.is_idle())
    }

    pub fn is_wanted(&self, id: FileId) -> bool {
        self.scheduler.is_wanted(id)
    }

    pub fn is_waited_for(&self, id: FileId, blocks: &Range<u64>) -> bool {
        self.scheduler.is_waited_for(id, blocks)
    }

    pub fn memory_takes(&self, id: FileId, now: Instant) -> bool {
        self.tiers.memory_takes(self.file(id), now)
    }

    pub fn undrained_bytes(&self) -> u64 {
        self.files.values().map(File::undrained_bytes).sum()
    }

    pub fn is_draining(&self, now: Instant) -> bool {
        self.files.values().any(|file| drain::is_draining(file, now))
    }

    pub fn add(&mut self, id: FileId, size: u64, now: Instant) {
        self.files.insert(id, File::new(size, now));
    }

    pub fn join(&mut self, id: FileId, role: Role, now: Instant) {
        self.change(id, |file| {
            if matches!(role, Role::User | Role::Opener) && !file.has(role) {
                // A new load has had none of what the last one lost.
                file.table.replace(&file.table.all(), Block::Lost, Block::Absent);
                file.needs_survey |= file.table.count(Block::Pushed) > 0;
            }
            if role == Role::Opener && !file.has(role) {
                file.was_whole_at_open = file.local_bytes() == file.size;
            }
            if role == Role::DirectReader {
                // It cannot see them, and would have to wait for each in turn.
                file.table.replace(&file.table.all(), Block::Pushed, Block::Absent);
            }
            file.holds_mount |= role == Role::PageReader;
            if role == Role::Keeper {
                file.disk_rests_until = None;
            }
            file.join(role);
        });
        if role == Role::Opener && self.file(id).size > SMALL_FILE {
            self.loading_until = Some(now + AFTER_AN_OPEN);
        }
        self.drain_has_news |= role == Role::Keeper || self.file(id).size > SMALL_FILE && role != Role::User;
    }

    pub fn leave(&mut self, id: FileId, role: Role, now: Instant) {
        self.change(id, |file| file.leave(role, now));
        self.left.insert(id);
        self.drain_has_news |= role == Role::PageReader && self.file(id).size > BLOCK_SIZE;
    }

    pub fn set_pushing(&mut self, id: FileId, pushing: Pushing) {
        self.drain_has_news = true;
        self.change(id, |file| file.pushing = pushing);
    }

    pub fn set_shared(&mut self, id: FileId, is_shared: bool) {
        self.change(id, |file| file.is_shared = is_shared);
    }

    pub fn set_placement(&mut self, id: FileId, placement: Option<Arc<Placement>>) {
        self.change(id, |file| file.placement = placement);
    }

    pub fn set_streaming(&mut self, owner: Owner) {
        self.streaming.insert(owner);
    }

    pub fn want(&mut self, want: Want, priority: Priority) {
        if matches!(priority, Priority::Urgent | Priority::Near) && !want.blocks.is_empty() {
            self.change(want.file, |file| file.near.insert(want.blocks.clone()));
            self.drain_has_news |= self.has_borrowed(want.file);
        }
        self.scheduler.want(want, priority);
    }

    /// Says that a reader cannot go on without these blocks. It may be repeated.
    pub fn wait(&mut self, want: Want, now: Instant) {
        let mut has_lost_pages = false;
        self.change(want.file, |file| {
            file.last_wait = Some(now);
            // The kernel would not ask for what it has. A survey shows what else it has dropped.
            has_lost_pages = file.table.first(&[Block::Pushed], &want.blocks).is_some();
            file.needs_survey |= has_lost_pages;
            file.table.replace(&want.blocks, Block::Pushed, Block::Absent);
            // These were lost before their reader had them, and so were those that follow.
            if file.table.first(&[Block::Lost], &want.blocks).is_some() && file.can_be_pushed() {
                file.table.replace(&(want.blocks.start..file.table.all().end), Block::Lost, Block::Absent);
            }
        });
        self.drain_has_news |= has_lost_pages;
        self.scheduler.wait(want, now);
    }

    pub fn cancel(&mut self, owner: Owner) {
        self.scheduler.cancel(owner);
        self.streaming.remove(&owner);
    }

    pub fn note_served(&mut self, id: FileId, bytes: Range<u64>) {
        self.change(id, |file| file.served.insert(bytes));
    }

    /// Takes in which of `blocks` are on the disk and in the memory tier.
    pub fn observe(&mut self, id: FileId, blocks: Range<u64>, presence: impl Fn(u64) -> (bool, bool)) {
        self.change(id, |file| {
            for block in blocks {
                let (is_stored, is_in_memory) = presence(block);
                file.observe(block, is_stored, is_in_memory);
            }
        });
    }

    /// Says whether the file on the disk needs no sealing, as far as a look at its seal shows.
    pub fn observe_seal(&mut self, id: FileId, is_durable: bool, now: Instant) {
        self.change(id, |file| match file.ending {
            Ending::Unsealed if is_durable && file.is_in_memory_tier() => file.ending = Ending::Lent { ask_again: now },
            Ending::Unsealed if is_durable => file.ending = Ending::Done,
            Ending::Done | Ending::Lent { .. } if !is_durable => file.ending = Ending::Unsealed,
            _ => {}
        });
    }

    /// Whether `flight`, which has yet to land `rest`, may put more into the heap.
    pub fn may_land(&mut self, flight: &mut Flight, rest: &Range<u64>) -> bool {
        let may_land =
            self.tiers.may_hold_more(self.file(flight.file)) || self.scheduler.is_waited_for(flight.file, rest);
        self.scheduler.set_stalled(flight, !may_land);
        may_land
    }

    pub fn land(&mut self, id: FileId, block: u64, content: P, now: Instant) {
        self.change(id, |file| {
            file.failure = None;
            if matches!(file.table.get(block), Block::Flying | Block::Absent | Block::Lost) {
                file.set(block..block + 1, Block::Held);
                file.held.insert(block, (now, content));
            }
        });
        self.holding.insert(id);
    }

    /// `unlanded` are the flight's blocks that it did not deliver.
    pub fn end_flight(&mut self, flight: &Flight, unlanded: &Range<u64>, error: Option<StoreError>, now: Instant) {
        self.scheduler.end(flight);
        self.change(flight.file, |file| {
            file.flights -= 1;
            file.table.replace(unlanded, Block::Flying, Block::Absent);
        });
        if let Some(error) = error {
            self.fail(flight.file, error, now);
        }
        self.left.insert(flight.file);
    }

    /// Fails those who wait for the file, and makes a pause in its prefetch.
    pub fn fail(&mut self, id: FileId, error: StoreError, now: Instant) {
        self.change(id, |file| {
            let pause = match &file.failure {
                // Flights that were in the air together fail together.
                Some(last) if now < last.at + last.pause => last.pause,
                Some(last) => (last.pause * 2).min(LONGEST_PAUSE),
                None => FIRST_PAUSE,
            };
            file.failure = Some(Failure { error, at: now, pause });
        });
    }

    /// Asks for all of a file whose copies have been thrown away.
    pub fn fetch_again(&mut self, id: FileId) {
        self.change(id, |file| {
            file.is_mending = true;
            for state in [Block::Lost, Block::Pushed] {
                file.table.replace(&file.table.all(), state, Block::Absent);
            }
        });
        if let Some(file) = self.files.get(&id) {
            self.scheduler.want(Want { owner: id, file: id, blocks: file.table.all() }, Priority::Guess);
        }
    }

    /// Call [`Self::observe`] first, for what the move has changed in the shared tiers.
    pub fn end_move(&mut self, ended: &Move, outcome: Moved, now: Instant) {
        let Move { file: id, blocks, from, to } = ended;
        if let Some(file) = self.files.get_mut(id) {
            self.tiers.finish(file, ended);
        }
        self.change(*id, |file| match (outcome, to) {
            (Moved::Done, Place::Kernel) => {
                file.was_pushed = true;
                let left_behind = if *from == Place::Heap { Block::Held } else { Block::Absent };
                for run in file.table.runs(left_behind, blocks).collect::<Vec<_>>() {
                    file.set(run, Block::Pushed);
                }
            }
            (Moved::Evicted(runs), _) => {
                for run in runs {
                    file.table.replace(&run, Block::Pushed, Block::Lost);
                }
            }
            (Moved::Claimed, _) if *from != Place::Heap => file.drain_waits_until = Some(now + SHORT_REST),
            (Moved::Refused, Place::Disk) => file.disk_rests_until = Some(now + REST),
            (Moved::Refused, Place::Kernel) if *from == Place::Heap => {
                (file.pushing, file.last_wait) = (Pushing::Nothing, None);
            }
            (Moved::Refused | Moved::Copied, _) => file.memory_rests_until = Some(now + REST),
            _ => {}
        });
        if *to == Place::Disk && *from != Place::Heap {
            self.drain.writes -= 1;
        }
        let file = self.file(*id);
        let frees_a_pusher = *to == Place::Kernel && file.is_in_memory_tier();
        let is_to_be_sealed = file.is_stored() && drain::needs_seal(file);
        self.drain_has_news |= *from != Place::Heap || frees_a_pusher || is_to_be_sealed;
        self.left.insert(*id);
    }

    pub fn end_survey(&mut self, id: FileId, evicted: &[Range<u64>]) {
        self.change(id, |file| {
            file.is_surveying = false;
            for run in evicted {
                file.table.replace(run, Block::Pushed, Block::Absent);
            }
        });
    }

    /// Call [`Self::observe`] first. `was_refused` if the file has been handed to the kernel.
    pub fn end_thinning(&mut self, id: FileId, runs: &[Range<u64>], was_refused: bool) {
        self.change(id, |file| {
            for run in runs {
                file.busy.remove(run.clone());
                // Fetching them again at once would take the memory back.
                file.table.replace(run, Block::Absent, Block::Lost);
            }
            file.is_sealed_in_memory = was_refused;
        });
        self.drain_has_news = true;
    }

    /// Call [`Self::observe`] first, unless it `was_refused`.
    pub fn end_discarding(&mut self, id: FileId, was_refused: bool, now: Instant) {
        self.change(id, |file| {
            file.is_discarding = false;
            file.memory_rests_until = was_refused.then_some(now + SHORT_REST);
        });
        self.drain_has_news = true;
        self.left.insert(id);
    }

    /// `ending` is `Unsealed` if the disk failed, or if the check found bad blocks. It is `None` if another
    /// process is sealing the file.
    pub fn end_ending(&mut self, id: FileId, ending: Option<Ending>, now: Instant) {
        self.drain.endings -= 1;
        self.change(id, |file| {
            let Some(ending) = ending else {
                (file.ending, file.drain_waits_until) = (Ending::Unsealed, Some(now + SHORT_REST));
                return;
            };
            file.ending = ending;
            file.was_pushed &= ending != Ending::Done;
            if ending == Ending::Unsealed && (file.is_stored() || file.table.count(Block::Stored) == 0) {
                file.disk_rests_until = Some(now + REST);
            }
        });
        self.drain_has_news = true;
        self.left.insert(id);
    }

    fn mend(&mut self, now: Instant) {
        for (&id, file) in &mut self.files {
            // The file's own number owns these wants.
            if file.is_mending && (file.is_stored() || file.failure.is_some() || !file.disk_takes(now)) {
                file.is_mending = false;
                self.scheduler.cancel(id);
            } else if file.is_mending {
                file.is_mending = self.scheduler.is_wanted(id) || file.undrained_bytes() > 0;
            } else if file.disk_takes(now) && drain::has_holes_to_mend(file) {
                (file.is_mending, file.was_mended) = (true, true);
                file.table.replace(&file.table.all(), Block::Lost, Block::Absent);
                self.scheduler.want(Want { owner: id, file: id, blocks: file.table.all() }, Priority::Guess);
            }
        }
    }

    /// Keeps the count of held blocks right, whatever `change` does.
    fn change(&mut self, id: FileId, change: impl FnOnce(&mut File<P>)) {
        let Some(file) = self.files.get_mut(&id) else { return };
        self.tiers.held -= file.held.len() as u64;
        change(file);
        self.tiers.held += file.held.len() as u64;
    }

    fn close_if_at_rest(&mut self, id: FileId, now: Instant) -> Option<Action<P>> {
        let file = self.files.get(&id)?;
        if file.is_in_use() || file.flights > 0 || !file.is_at_rest() || file.undrained_bytes() > 0 {
            return None;
        }
        let is_lent = matches!(file.ending, Ending::Lent { .. }) && file.is_stored();
        let is_final = !drain::is_draining(file, now) && !file.is_in_memory_tier() && !is_lent;
        if is_final {
            self.files.remove(&id);
        }
        Some(Action::Close { file: id, is_final })
    }
}
