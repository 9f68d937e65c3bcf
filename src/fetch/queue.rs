//! Deciding which blocks to ask for next. One thread does it, so no block is given to two flights.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use weightfs_cache::BLOCK_SIZE;

use super::flight::{Destination, Flight};
use super::{Blob, Fetcher, blocks_of};
use crate::prefetch::Priority;

const PRIORITIES: [Priority; 4] = [Priority::Demand, Priority::Urgent, Priority::Soon, Priority::Guess];
const LARGEST_REQUEST: u64 = 32;
/// Beyond this many blocks, the work that a request costs is small beside the work for its bytes.
const LONG_REQUEST: u64 = 16;
/// How often a want that found no room tries again.
pub(super) const POLL: Duration = Duration::from_millis(4);
/// Guesses that have found no room for this long were for a loader that has gone.
const ABANDON: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Queue {
    wants: [VecDeque<Want>; 4],
    /// Since when each priority has found no room, and when it last tried.
    blocked: [Option<(Instant, Instant)>; 4],
    flights: usize,
    flying_blocks: u64,
    /// How much of the window is taken. A long request counts only for what it can have on the wire.
    window_used: u64,
    /// Under a rate limit, when the next guess may start.
    next_start: Option<Instant>,
}

struct Want {
    blob: Arc<Blob>,
    blocks: Range<u64>,
    since: Instant,
}

impl Queue {
    fn backlog(&self) -> u64 {
        let wants = self.wants[1..].iter().flat_map(|wants| wants.iter().take(64));
        wants.map(|want| want.blocks.end - want.blocks.start).sum::<u64>() + self.flying_blocks
    }
}

impl Fetcher {
    /// Queues `bytes` to be fetched. Blocks that are present or on their way by then are skipped.
    pub fn want(&self, blob: &Arc<Blob>, bytes: Range<u64>, priority: Priority) {
        self.enqueue(blob, bytes, priority, false);
    }

    /// Like [`Self::want`], but ahead of others of its priority.
    pub fn want_first(&self, blob: &Arc<Blob>, bytes: Range<u64>, priority: Priority) {
        self.enqueue(blob, bytes, priority, true);
    }

    /// Whether nothing is queued or in flight.
    pub fn is_idle(&self) -> bool {
        let queue = self.queue.lock();
        queue.flights == 0 && queue.wants.iter().all(VecDeque::is_empty)
    }

    fn enqueue(&self, blob: &Arc<Blob>, bytes: Range<u64>, priority: Priority, first: bool) {
        let bytes = bytes.start..bytes.end.min(blob.size());
        if self.config.offline || bytes.is_empty() {
            return;
        }
        let mut blocks = blocks_of(&bytes);
        if bytes == (0..blob.size()) && blocks.end > LARGEST_REQUEST {
            self.disk.to_allocate.lock().push_back(Arc::downgrade(blob));
        }
        if priority == Priority::Demand {
            let (disk, mut state) = (blob.disk(), blob.state.lock());
            let is_missing = |block: &u64| !state.flying.contains(block) && !blob.has_block(disk.as_deref(), *block);
            let Some(missing) = blocks.clone().find(is_missing) else { return };
            blocks.start = missing;
            // The kernel has dropped what we gave it, and so probably what follows too.
            if state.delivered.contains(&missing) {
                (missing..missing + 2 * LARGEST_REQUEST).for_each(|block| _ = state.delivered.remove(&block));
            }
        }
        let mut queue = self.queue.lock();
        let wants = &mut queue.wants[priority as usize];
        let is_same = |want: &Want| Arc::ptr_eq(&want.blob, blob);
        if priority == Priority::Demand && wants.iter().any(|want| is_same(want) && want.blocks == blocks) {
            return;
        }
        match wants.back_mut().filter(|last| !first && is_same(last)) {
            Some(last) if (last.blocks.start..=last.blocks.end).contains(&blocks.start) => {
                last.blocks.end = last.blocks.end.max(blocks.end);
            }
            _ if first => wants.push_front(Want { blob: blob.clone(), blocks, since: Instant::now() }),
            _ => wants.push_back(Want { blob: blob.clone(), blocks, since: Instant::now() }),
        }
        self.queue_changed.notify_one();
    }

    pub(super) fn schedule(self: Arc<Self>) {
        loop {
            let (priority, want, share) = self.next_request();
            let destination = self.find_room(&want.blob, &want.blocks, priority);
            let mut queue = self.queue.lock();
            let (blocked, now) = (&mut queue.blocked[priority as usize], Instant::now());
            let Some(destination) = destination else {
                let since = blocked.insert((blocked.map_or(now, |blocked| blocked.0), now)).0;
                let wants = &mut queue.wants[priority as usize];
                match wants.front_mut().filter(|next| Arc::ptr_eq(&next.blob, &want.blob)) {
                    Some(next) if next.blocks.start == want.blocks.end => next.blocks.start = want.blocks.start,
                    _ => wants.push_front(want),
                }
                wants.retain(|want| want.since.max(since).elapsed() < ABANDON);
                continue;
            };
            *blocked = None;
            let length = want.blocks.end - want.blocks.start;
            queue.flights += 1;
            queue.flying_blocks += length;
            queue.window_used += share;
            if let Some(limit) = self.config.rate_limit {
                let start = queue.next_start.map_or(now, |next| next.max(now));
                queue.next_start = Some(start + Duration::from_secs_f64((length * BLOCK_SIZE) as f64 / limit));
            }
            drop(queue);
            want.blob.state.lock().flying.extend(want.blocks.clone());
            let flight =
                Flight { fetcher: self.clone(), blob: want.blob, blocks: want.blocks, share, priority, destination };
            self.runtime.spawn(flight.run());
        }
    }

    pub(super) fn land(&self, blob: &Blob, blocks: &Range<u64>, share: u64) {
        let mut state = blob.state.lock();
        blocks.clone().for_each(|block| _ = state.flying.remove(&block));
        drop(state);
        blob.changed.notify_waiters();
        let mut queue = self.queue.lock();
        queue.flights -= 1;
        queue.flying_blocks -= blocks.end - blocks.start;
        queue.window_used -= share;
        self.queue_changed.notify_one();
    }

    /// Also returns the request's share of the window.
    fn next_request(&self) -> (Priority, Want, u64) {
        let mut queue = self.queue.lock();
        loop {
            let (window, most) = (self.store.link.window() / BLOCK_SIZE, self.max_flights());
            let (mut must_poll, mut is_full) = (false, false);
            for priority in PRIORITIES {
                let (flights, blocks) = match priority {
                    Priority::Demand => (most + most / 2, u64::MAX),
                    Priority::Urgent => (most, window + window / 4),
                    Priority::Soon | Priority::Guess => (most, window),
                };
                if queue.wants[priority as usize].is_empty() {
                    queue.blocked[priority as usize] = None;
                } else if queue.flights >= flights || queue.window_used >= blocks {
                    is_full = true;
                } else if queue.blocked[priority as usize].is_some_and(|(_, tried)| tried.elapsed() < POLL)
                    || priority != Priority::Demand && queue.next_start.is_some_and(|next| Instant::now() < next)
                {
                    must_poll = true;
                    break;
                } else {
                    let (usual, backlog) = (self.usual_request(window), queue.backlog());
                    self.disk.pace.set_left_to_fetch(backlog * BLOCK_SIZE);
                    let size_for = |blob: &Blob| self.request_size(blob, priority, usual, backlog);
                    if let Some(want) = carve(&mut queue.wants[priority as usize], priority, size_for) {
                        let share = usual.min(want.blocks.end - want.blocks.start);
                        return (priority, want, share);
                    }
                }
            }
            self.store.link.set_busy(is_full);
            if must_poll {
                self.queue_changed.wait_for(&mut queue, POLL);
            } else {
                self.queue_changed.wait(&mut queue);
            }
        }
    }

    /// Small enough that the window spreads over many connections.
    fn usual_request(&self, window: u64) -> u64 {
        window.div_ceil(32).min(8).max(window / self.max_flights() as u64).clamp(1, LARGEST_REQUEST)
    }

    /// Requests arrive side by side, so long ones would keep a reader waiting for the next block. They are for files
    /// that nobody reads yet, and shrink as the backlog ends so that no connection finishes alone.
    fn request_size(&self, blob: &Blob, priority: Priority, usual: u64, backlog: u64) -> u64 {
        let size = match priority {
            Priority::Demand => return 2,
            _ if blob.is_bypassing_disk() && blob.sink().is_none() => usual.min(self.pool.budget() / BLOCK_SIZE / 24),
            _ if blob.readers.any() => usual,
            _ => (usual * 4).min(LONG_REQUEST).max(usual),
        };
        size.min(backlog / 24).max(1)
    }

    fn find_room(&self, blob: &Arc<Blob>, blocks: &Range<u64>, priority: Priority) -> Option<Destination> {
        let bytes = blob.bytes_of(blocks);
        let in_memory = || match priority {
            Priority::Demand => Some(self.pool.reserve_for_reader(bytes.end - bytes.start)),
            // Pushed blocks leave at once, so such a flight finds room as it goes.
            _ if blob.sink().is_some() => self.pool.try_reserve((bytes.end - bytes.start).min(BLOCK_SIZE)),
            _ => self.pool.try_reserve(bytes.end - bytes.start),
        };
        let on_disk = (!self.is_diverting(blob)).then(|| self.reserve(blob, blocks)).flatten();
        let destination = on_disk.map(Destination::Disk).or_else(|| in_memory().map(Destination::Memory));
        blob.bypassed.store(!matches!(destination, Some(Destination::Disk(_))), Ordering::Relaxed);
        destination
    }
}

/// Takes the first run of blocks that nobody has or is fetching.
fn carve(wants: &mut VecDeque<Want>, priority: Priority, size_for: impl Fn(&Blob) -> u64) -> Option<Want> {
    while let Some(want) = wants.front_mut() {
        let (size, disk, state) = (size_for(&want.blob), want.blob.disk(), want.blob.state.lock());
        let is_needed = |block: &u64| {
            let is_delivered = priority != Priority::Demand && state.delivered.contains(block);
            !is_delivered && !state.flying.contains(block) && !want.blob.has_block(disk.as_deref(), *block)
        };
        let has_failed = state.failure.as_ref().is_some_and(|(at, _)| *at >= want.since);
        if let Some(start) = want.blocks.clone().find(is_needed).filter(|_| !has_failed) {
            // Ending on an even block keeps the next request's writes aligned to 2 MiB.
            let limit = if size > 1 && priority != Priority::Demand { (start + size) & !1 } else { start + size };
            let end = (start..limit.min(want.blocks.end)).take_while(is_needed).last().unwrap_or(start) + 1;
            want.blocks.start = end;
            return Some(Want { blob: want.blob.clone(), blocks: start..end, since: want.since });
        }
        drop(state);
        wants.pop_front();
    }
    None
}
