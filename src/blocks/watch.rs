//! The thread that measures memory and processors for the plan, and looks for bytes that a dead process left undrained.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Blocks;
use super::processors::ProcessorTimes;
use crate::memory::{MemoryTier, Room};

/// The kernel announces no shortage before it kills, so memory is looked at more often as the room shrinks.
const SHORTEST_TICK: Duration = Duration::from_millis(10);
const LONGEST_TICK: Duration = Duration::from_millis(100);
/// With no file in use, there is nothing to decide.
const IDLE_TICK: Duration = Duration::from_secs(2);
/// Bytes a second that one processor can allocate, with room to spare.
const FASTEST_ALLOCATION: f64 = 20e9;
const PROCESSOR_SAMPLE: Duration = Duration::from_millis(250);
const ORPHAN_SEARCH: Duration = Duration::from_secs(5);

pub(super) struct Watch {
    room: Mutex<(Room, Instant)>,
    next_tick: Mutex<Instant>,
    has_moved_up: Condvar,
    pub is_short_of_processors: AtomicBool,
}

impl Watch {
    pub fn new() -> Self {
        Self {
            room: Mutex::new((Room::measure(), Instant::now())),
            next_tick: Mutex::new(Instant::now()),
            has_moved_up: Condvar::new(),
            is_short_of_processors: AtomicBool::new(false),
        }
    }

    pub fn room(&self) -> Room {
        let mut last = self.room.lock();
        if last.1.elapsed() >= SHORTEST_TICK / 2 {
            *last = (Room::measure(), Instant::now());
        }
        last.0
    }

    pub fn wake_at(&self, moment: Instant) {
        let mut next_tick = self.next_tick.lock();
        if moment < *next_tick {
            *next_tick = moment;
            self.has_moved_up.notify_one();
        }
    }

    fn sleep(&self) {
        let mut next_tick = self.next_tick.lock();
        while Instant::now() < *next_tick {
            let until = *next_tick;
            self.has_moved_up.wait_until(&mut next_tick, until);
        }
        *next_tick = Instant::now() + IDLE_TICK;
    }
}

impl Blocks {
    pub(super) fn start_watching(self: &Arc<Self>) -> std::io::Result<()> {
        self.tick();
        let blocks = self.clone();
        let watch = move || {
            let mut last = ProcessorTimes::measure();
            loop {
                blocks.watch.sleep();
                if last.at.elapsed() >= PROCESSOR_SAMPLE {
                    let earlier = std::mem::replace(&mut last, ProcessorTimes::measure());
                    let in_use = last.since(&earlier);
                    blocks.state.lock().plan.conditions.are_processors_busy = in_use.are_busy();
                    blocks
                        .watch
                        .is_short_of_processors
                        .store(in_use.are_short(blocks.settings.cores), Ordering::Relaxed);
                }
                blocks.tick();
            }
        };
        std::thread::Builder::new().name("watch".into()).spawn(watch).map(drop)
    }

    /// Takes on the drain of whatever the memory tier holds for nobody. A successor of a dead process also takes on
    /// whole files that loaders still map.
    pub fn adopt_orphans(self: &Arc<Self>) -> ! {
        let mut is_first = true;
        loop {
            for tier in self.settings.memory.iter() {
                for entry in tier.cache.list() {
                    let is_known = self.state.lock().ids.contains_key(&(entry.name.as_str().into(), entry.size));
                    let is_whole = entry.cached_bytes == entry.size;
                    if is_known || tier.cache.is_in_use(&entry.name, entry.size) && !(is_first && is_whole) {
                        continue;
                    }
                    drop(self.use_file(entry.name.into(), entry.size, entry.note));
                }
            }
            is_first = false;
            std::thread::sleep(ORPHAN_SEARCH);
        }
    }

    pub(super) fn memory_spare(&self, room: &Room, borrowed: u64) -> i64 {
        match (&self.settings.memory, self.settings.most_borrowed) {
            // What others have borrowed is theirs to give back.
            (Err(_), _) | (_, Some(0)) => 0,
            (_, None) => room.spare,
            (_, Some(most)) => room.spare.min(most.min(i64::MAX as u64) as i64 - borrowed as i64),
        }
    }

    fn tick(self: &Arc<Self>) {
        let (room, borrowed) = (self.room(), self.settings.memory.as_ref().map_or(0, MemoryTier::used_bytes));
        let (is_empty, is_idle, is_draining) = self.update(|plan, now| {
            plan.tick(self.memory_spare(&room, borrowed), room.available + borrowed);
            (plan.is_empty(), plan.is_idle(), plan.is_draining(now))
        });
        let is_at_work = !is_idle || is_draining;
        if !is_at_work {
            self.step_buffers.free_unused();
        }
        if is_idle {
            self.block_buffers.free_unused();
        }
        // Flights that wait for room, and the last drain, look again.
        self.moved.notify_waiters();
        if is_empty {
            return;
        }
        let is_exposed = self.settings.memory.is_ok() && (is_at_work || borrowed > super::SMALL_FILE);
        let to_exhaustion = room.spare.max(0) as f64 / (FASTEST_ALLOCATION * self.settings.cores as f64);
        let pause = if is_exposed { Duration::from_secs_f64(to_exhaustion) } else { LONGEST_TICK };
        self.watch.wake_at(Instant::now() + pause.clamp(SHORTEST_TICK, LONGEST_TICK));
    }
}
