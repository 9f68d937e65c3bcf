//! The thread that measures memory and gives it back. It never touches a disk, which could hold it up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use weightfs_cache::BLOCKS_PER_PAGE;

use super::budget::Budget;
use super::{DataPath, digests};
use crate::memory::{Headroom, MemoryDirectory};

/// The kernel announces no shortage before it kills, so memory is measured more often as the spare part shrinks.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_millis(100);
/// With no object open, there is nothing to decide.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);
/// Bytes a second that one processor can allocate, with room to spare.
const MAX_ALLOCATION_RATE: f64 = 20e9;

pub(super) struct Monitor {
    next_tick: Mutex<Instant>,
    has_moved_up: Condvar,
}

impl Monitor {
    pub fn new() -> Self {
        Self { next_tick: Mutex::new(Instant::now()), has_moved_up: Condvar::new() }
    }

    pub fn start(data: &Arc<DataPath>) -> std::io::Result<()> {
        tick(data);
        let data = data.clone();
        let run = move || {
            loop {
                data.monitor.sleep();
                data.monitor.wake_at(Instant::now() + tick(&data));
            }
        };
        std::thread::Builder::new().name("monitor".into()).spawn(run).map(drop)
    }

    pub fn wake_at(&self, moment: Instant) {
        let mut next_tick = self.next_tick.lock();
        if moment < *next_tick {
            *next_tick = moment;
            self.has_moved_up.notify_one();
        }
    }

    pub fn wake_soon(&self) {
        self.wake_at(Instant::now() + MIN_INTERVAL);
    }

    fn sleep(&self) {
        let mut next_tick = self.next_tick.lock();
        while Instant::now() < *next_tick {
            let until = *next_tick;
            self.has_moved_up.wait_until(&mut next_tick, until);
        }
        *next_tick = Instant::now() + IDLE_INTERVAL;
    }
}

/// Returns the time until the next tick.
fn tick(data: &Arc<DataPath>) -> Duration {
    let (objects, mut spare) = (data.objects(), 0);
    data.pins.update(&objects);
    let room = data.budget.update(&objects, || {
        spare = Headroom::measure().spare;
        (spare, data.settings.memory.as_ref().ok().map(MemoryDirectory::used_bytes))
    });
    let (is_idle, is_window_full) = data.schedule(|scheduler, _| {
        scheduler.set_room(room);
        (scheduler.is_idle(), scheduler.is_window_full)
    });
    // A model that is larger than memory must reach the disk before its blocks are evicted. Blocks in private buffers must
    // reach it for other mounts to see them.
    let not_on_disk: u64 = objects.iter().map(|object| object.label.size - object.bytes_on_disk()).sum();
    let can_wait = not_on_disk <= data.budget.capacity() && data.has_shared_buffers();
    data.writeback.set_deferred(is_window_full && can_wait);
    for object in &objects {
        digests::follow_discard(data, object);
        if let Some(buffer) = object.buffer().filter(|buffer| object.disk.is_durable() && buffer.allocated_bytes() > 0)
        {
            let _ = buffer.evict(0..object.disk.all_blocks().end.div_ceil(BLOCKS_PER_PAGE));
        } else if is_idle && !data.writeback.is_pending(std::slice::from_ref(object)) {
            // The object is cached only in part, so no seal will free its memory.
            Budget::evict_finished(object);
        }
        // Blocks that another process has fetched wake nobody here.
        object.wake_all();
    }
    if objects.is_empty() {
        return IDLE_INTERVAL;
    }
    let to_exhaustion = spare.max(0) as f64 / (MAX_ALLOCATION_RATE * data.settings.cores as f64);
    let has_memory_at_stake = !is_idle || data.budget.used() > data.pins.bytes() + super::SMALL_FILE;
    if has_memory_at_stake {
        Duration::from_secs_f64(to_exhaustion).clamp(MIN_INTERVAL, MAX_INTERVAL)
    } else {
        MAX_INTERVAL
    }
}
