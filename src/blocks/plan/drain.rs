//! What happens to blocks after they have landed: the drain to the disk, and giving memory back.

use std::ops::Range;
use std::time::{Duration, Instant};

use weightfs_cache::BLOCK_SIZE;

use super::file::{Ending, File, Pushing, Role, has_passed};
use super::table::Block;
use super::tiers::{STEP, Tiers, one_step};
use super::{Action, Conditions, FileId, Files, Place};

/// For how long on end the drain leaves busy processors to loaders.
const LONGEST_COURTESY: Duration = Duration::from_secs(30);
/// A file of this size is drained before a load would notice.
const QUICK_TO_DRAIN: u64 = 128 * BLOCK_SIZE;
/// The share of a larger file that is fetched again, if the kernel has dropped it, so that the disk's copy is whole.
const MENDED_SHARE: u64 = 64;
/// Loaders close a file and open it again within this time.
const REOPENING: Duration = Duration::from_millis(100);
/// For how long memory keeps a file that nobody uses and the disk has no room for.
const HOMELESS: Duration = Duration::from_secs(60);
/// While blocks arrive, this much room is made ahead of them out of copies that nobody needs.
const ROOM_AHEAD: i64 = 256 << 20;

#[derive(Default)]
pub struct Drain {
    /// Moves to the disk, each of which has a buffer.
    pub writes: usize,
    pub endings: usize,
    courteous_since: Option<Instant>,
}

/// What the drain has to know of the loads.
#[derive(Clone, Copy)]
pub struct Activity {
    /// A loader is at work.
    pub is_loading: bool,
    /// Some model is larger than memory, so what does not drain now is lost.
    pub is_streaming: bool,
    pub is_closing: bool,
}

/// What the room in memory allows.
#[derive(Clone, Copy)]
struct Leeway {
    /// Moving closed files from the page cache, which the kernel may empty at any time, to the memory tier.
    may_rescue: bool,
    open_files_fit_twice: bool,
}

impl Drain {
    pub fn plan<P: Clone>(
        &mut self,
        files: &mut Files<P>,
        tiers: &mut Tiers,
        conditions: &Conditions,
        activity: Activity,
        now: Instant,
    ) -> Vec<Action<P>> {
        let mut actions = Vec::new();
        give_back(files, tiers, activity, now, &mut actions);
        let is_courteous = self.is_courteous(files, tiers, conditions, activity, now);
        let only_pushed: u64 = files.values().map(|file| file.bytes_in(&[Block::Pushed])).sum();
        let open: u64 = files.values().filter(|file| file.has(Role::PageReader)).map(|file| file.size).sum();
        let is_roomy = |bytes: u64| !activity.is_streaming && tiers.memory_spare > bytes as i64;
        // With no passthrough, the page cache is where the next load wants them.
        let may_rescue = conditions.has_passthrough && is_roomy(only_pushed);
        let leeway = Leeway { may_rescue, open_files_fit_twice: is_roomy(open) };
        for (&id, file) in files.iter_mut() {
            if file.needs_survey && !file.is_surveying {
                (file.needs_survey, file.is_surveying) = (false, true);
                actions.push(Action::Survey(id));
            }
            while let Some((blocks, from, to)) = next_move_in_memory(file, tiers, leeway, now) {
                actions.push(tiers.start(id, file, blocks, from, to));
            }
            // Pages that nobody maps are the first that the kernel drops.
            let is_at_risk = !leeway.may_rescue && !file.has(Role::Opener) && file.table.count(Block::Pushed) > 0;
            if is_courteous && file.size > QUICK_TO_DRAIN && !file.has(Role::Keeper) && !is_at_risk {
                continue;
            }
            while let Some((blocks, from)) = next_to_drain(file, now).filter(|_| self.writes < tiers.limits.drains) {
                self.writes += 1;
                actions.push(tiers.start(id, file, blocks, from, Place::Disk));
            }
        }
        for (&id, file) in files.iter_mut() {
            // A check reads the disk, and bytes that are only in memory need it more.
            let has_turn = file.has(Role::Keeper) || (!is_courteous || file.size <= QUICK_TO_DRAIN) && self.writes == 0;
            if has_turn && self.endings < tiers.limits.drains && is_due_to_end(file, activity, now) {
                self.endings += 1;
                file.ending = Ending::Running;
                let (is_open, was_pushed) = (file.has(Role::Opener), file.was_pushed);
                actions.push(Action::End { file: id, is_open, was_pushed, is_closing: activity.is_closing });
            }
            tidy(id, file, activity, now, &mut actions);
        }
        actions
    }

    /// Whether to leave the processors to the loaders for now.
    fn is_courteous<P>(
        &mut self,
        files: &Files<P>,
        tiers: &Tiers,
        conditions: &Conditions,
        activity: Activity,
        now: Instant,
    ) -> bool {
        if !activity.is_loading || !files.values().any(|file| is_draining(file, now)) {
            self.courteous_since = None;
            return false;
        }
        let is_memory_short = activity.is_streaming || tiers.limits.has_memory_tier && tiers.memory_spare < ROOM_AHEAD;
        let since = *self.courteous_since.get_or_insert(now);
        conditions.are_processors_busy && !is_memory_short && !activity.is_closing && now < since + LONGEST_COURTESY
    }
}

/// Whether the disk has yet to take or to seal something of `file`, and is able to.
pub fn is_draining<P>(file: &File<P>, now: Instant) -> bool {
    let is_unsealed = file.is_stored() && needs_seal(file) && file.ending == Ending::Unsealed;
    let has_work = file.undrained_bytes() > 0 || is_unsealed || file.is_mending || has_holes_to_mend(file);
    file.disk_takes(now) && has_work || file.ending == Ending::Running
}

/// Whether all of `file` was fetched, and the kernel has dropped a little of it before it could drain.
pub fn has_holes_to_mend<P>(file: &File<P>) -> bool {
    let (lost, stored) = (file.table.count(Block::Lost), file.table.count(Block::Stored));
    let is_little = lost * BLOCK_SIZE <= QUICK_TO_DRAIN.max(file.size / MENDED_SHARE);
    file.was_pushed && !file.was_mended && lost > 0 && lost + stored == file.table.all().end && is_little
}

/// A small file is never read by passthrough, so its checksums alone make it safe.
pub fn needs_seal<P>(file: &File<P>) -> bool {
    file.size >= BLOCK_SIZE || file.has(Role::Keeper)
}

fn is_due_to_end<P>(file: &File<P>, activity: Activity, now: Instant) -> bool {
    let is_due = match file.ending {
        Ending::Unsealed => needs_seal(file) && file.disk_takes(now) && has_passed(file.drain_waits_until, now),
        Ending::Lent { ask_again } => now >= ask_again && !file.has(Role::Opener) && !activity.is_closing,
        Ending::Running | Ending::Done => false,
    };
    is_due && file.is_stored() && file.is_at_rest()
}

/// Pushed blocks go first, because the kernel may drop them.
fn next_to_drain<P>(file: &File<P>, now: Instant) -> Option<(Range<u64>, Place)> {
    if !file.disk_takes(now) || !has_passed(file.drain_waits_until, now) || file.is_discarding {
        return None;
    }
    let pushed = file.idle_in(Block::Pushed).next().map(|run| (one_step(run), Place::Kernel));
    pushed.or_else(|| Some((one_step(file.idle_in(Block::Borrowed).next()?), Place::Memory)))
}

/// Keeps each file in the one kind of memory that suits it now.
fn next_move_in_memory<P>(
    file: &File<P>,
    tiers: &Tiers,
    leeway: Leeway,
    now: Instant,
) -> Option<(Range<u64>, Place, Place)> {
    if file.can_be_pushed() {
        // The page cache may drop what the disk has yet to take, so a second load leaves it where it is if it can.
        let may_stay = file.was_whole_at_open && leeway.open_files_fit_twice;
        let is_wanted = file.is_in_memory_tier() && file.pushing != Pushing::Nothing && !may_stay;
        let is_movable = !file.is_shared && !file.is_sealed_in_memory && has_passed(file.memory_rests_until, now);
        if !is_wanted || !is_movable || !tiers.can_push() {
            return None;
        }
        // What lies just ahead of the reader comes first. Pushing what it is reading would only wait for its pages.
        let mut long_runs = file.served.iter().filter(|bytes| bytes.end - bytes.start >= STEP * BLOCK_SIZE);
        let ahead = long_runs.next_back().map_or(0, |bytes| bytes.end / BLOCK_SIZE + STEP);
        let first_from = |start: u64| {
            let twins = file.twins.iter().map(|run| run.start.max(start)..run.end).filter(|run| !run.is_empty());
            let borrowed = file.table.runs(Block::Borrowed, &(start..file.table.all().end));
            let twin = file.due_for_push(file.idle(twins)).next();
            twin.into_iter().chain(file.due_for_push(file.idle(borrowed)).next()).min_by_key(|run| run.start)
        };
        let run = first_from(ahead).or_else(|| first_from(0))?;
        return Some((one_step(run), Place::Memory, Place::Kernel));
    }
    if !tiers.memory_takes(file, now) || !tiers.can_write_memory(file) {
        return None;
    }
    let is_closed = !file.has(Role::Opener) && now >= file.last_left + REOPENING;
    let is_rescued = file.has(Role::Gatherer) || leeway.may_rescue && is_closed;
    if let Some(run) = file.idle_in(Block::Pushed).next().filter(|_| is_rescued) {
        return Some((one_step(run), Place::Kernel, Place::Memory));
    }
    if !file.has(Role::Gatherer) || file.is_stored() {
        return None;
    }
    let mut only_stored = file.idle_in(Block::Stored).filter_map(|run| file.twins.gaps(&run).next());
    Some((one_step(only_stored.next()?), Place::Disk, Place::Memory))
}

/// Lets go of whatever has served its purpose.
fn tidy<P>(id: FileId, file: &mut File<P>, activity: Activity, now: Instant, actions: &mut Vec<Action<P>>) {
    if !file.is_at_rest() {
        return;
    }
    let is_homeless = !file.disk_takes(now) && !file.has(Role::Opener);
    // They would keep the mount alive for good.
    if is_homeless && now >= file.last_left + 2 * REOPENING {
        file.table.replace(&file.table.all(), Block::Pushed, Block::Lost);
    }
    if file.holds_mount && !file.has(Role::PageReader) && file.table.count(Block::Pushed) == 0 {
        file.holds_mount = false;
        actions.push(Action::LetMountGo(id));
    }
    let is_drained_part = !file.is_stored() && file.table.count(Block::Borrowed) == 0;
    let is_given_up = is_homeless && now >= file.last_left + HOMELESS;
    let is_unused = !file.has(Role::User) && !activity.is_closing && has_passed(file.memory_rests_until, now);
    if is_unused && file.is_in_memory_tier() && (is_drained_part || is_given_up) {
        actions.push(discard(id, file));
    }
}

/// What is given back first, and what it costs.
#[derive(Clone, Copy, PartialEq)]
enum Sacrifice {
    /// The disk has them.
    Twins,
    /// Their reader has had them. The next load fetches them again.
    Served,
    /// Nobody has their file open.
    Unopened,
    Any,
}

fn give_back<P>(
    files: &mut Files<P>,
    tiers: &mut Tiers,
    activity: Activity,
    now: Instant,
    actions: &mut Vec<Action<P>>,
) {
    for sacrifice in [Sacrifice::Twins, Sacrifice::Served, Sacrifice::Unopened, Sacrifice::Any] {
        let is_cheap = matches!(sacrifice, Sacrifice::Twins | Sacrifice::Served);
        let goal = if is_cheap && activity.is_loading { ROOM_AHEAD } else { 0 };
        for (&id, file) in files.iter_mut().rev() {
            let owed = goal.saturating_sub(tiers.memory_spare);
            if owed <= 0 {
                break;
            }
            let is_spared = file.has(Role::Gatherer) && tiers.memory_spare >= 0;
            if !file.is_in_memory_tier() || is_spared || file.is_discarding || !has_passed(file.memory_rests_until, now)
            {
                continue;
            }
            if file.is_sealed_in_memory {
                let is_due = sacrifice == Sacrifice::Unopened || file.table.count(Block::Borrowed) == 0;
                if is_due && !file.has(Role::Opener) {
                    tiers.memory_spare += file.size as i64;
                    actions.push(discard(id, file));
                }
                continue;
            }
            let runs = last_blocks(candidates(file, sacrifice), (owed as u64).div_ceil(BLOCK_SIZE));
            if !runs.is_empty() {
                tiers.memory_spare += runs.iter().map(|run| ((run.end - run.start) * BLOCK_SIZE) as i64).sum::<i64>();
                file.busy.extend(runs.iter().cloned());
                actions.push(Action::Thin(id, runs));
            }
        }
    }
}

fn candidates<P>(file: &File<P>, sacrifice: Sacrifice) -> Vec<Range<u64>> {
    match sacrifice {
        Sacrifice::Twins => file.idle(file.twins.iter().cloned()).collect(),
        Sacrifice::Served if file.has(Role::Keeper) => Vec::new(),
        Sacrifice::Served => {
            let served = file.served.iter().map(|bytes| bytes.start.div_ceil(BLOCK_SIZE)..bytes.end / BLOCK_SIZE);
            file.idle(served.flat_map(|blocks| file.table.runs(Block::Borrowed, &blocks))).collect()
        }
        Sacrifice::Unopened if file.has(Role::Opener) => Vec::new(),
        Sacrifice::Unopened | Sacrifice::Any => file.idle_in(Block::Borrowed).collect(),
    }
}

/// The end of a file is what its reader and the drain need last.
fn last_blocks(runs: Vec<Range<u64>>, mut count: u64) -> Vec<Range<u64>> {
    let mut taken = Vec::new();
    for run in runs.into_iter().rev() {
        if count == 0 {
            break;
        }
        // An even start frees whole huge pages.
        let start = (run.end.saturating_sub(count) & !1).max(run.start);
        count = count.saturating_sub(run.end - start);
        taken.push(start..run.end);
    }
    taken
}

fn discard<P>(id: FileId, file: &mut File<P>) -> Action<P> {
    file.is_discarding = true;
    Action::Discard(id)
}
