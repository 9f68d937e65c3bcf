//! Which bytes are wanted, where they are, and moving them. `plan` decides, and the rest carries out.

mod blob;
mod buffers;
mod changes;
mod copies;
mod flight;
mod gauges;
mod meter;
mod mismatch;
mod moves;
pub(crate) mod plan;
mod processors;
mod proofs;
mod watch;
mod whole;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use weightfs_cache::{BLOCK_SIZE, Cache, Trust};

use crate::catalog::Label;
use crate::logging::OnceAMinute;
use crate::memory::{MemoryTier, Room};
use crate::origin::{ErrorKind, Store, StoreError, Version};
use crate::status::MemoryStatus;
pub use blob::{Blob, Demand, Joined};
pub use buffers::Buffer;
use buffers::Buffers;
pub use copies::PageCache;
use copies::{Content, Copies};
pub use meter::Meter;
use plan::{Action, FileId, Limits, Plan};
pub use plan::{Holdup, Priority, Pushing, Role, SMALL_FILE};
pub use whole::{Gathering, Keeping};

pub struct Settings {
    pub memory_target: u64,
    pub cores: usize,
    pub read_timeout: Duration,
    pub offline: bool,
    /// Bytes a second.
    pub rate_limit: Option<f64>,
    /// The memory tier, or why there is none.
    pub memory: Result<MemoryTier, String>,
    /// The most that the memory tier may hold when this process adds to it.
    pub most_borrowed: Option<u64>,
    /// The private copies of its model that a loader must have room for, beside what it maps of the memory tier.
    pub loader_copies: u64,
    /// The cache directory is on a tmpfs.
    pub is_cache_in_memory: bool,
}

pub struct Blocks {
    pub store: Arc<Store>,
    pub cache: Cache,
    pub settings: Settings,
    pub proofs: proofs::Proofs,
    state: Mutex<State>,
    block_buffers: Arc<Buffers>,
    step_buffers: Arc<Buffers>,
    /// Fires when a move or an ending is over, and so the heap or the drain may have room.
    moved: Notify,
    watch: watch::Watch,
    /// One open at a time may wait for a file to be checked.
    checks_in_open: Arc<Semaphore>,
    disk_warnings: Mutex<OnceAMinute>,
    next_id: AtomicU64,
    waited_micros: AtomicU64,
    runtime: tokio::runtime::Handle,
}

struct State {
    plan: Plan<Content>,
    /// By name in the cache, and size.
    ids: HashMap<(Arc<str>, u64), FileId>,
    copies: HashMap<FileId, Arc<Copies>>,
}

impl Blocks {
    /// Must be called inside a multi-threaded runtime. It lasts as long as the process.
    pub fn start(store: Arc<Store>, cache: Cache, settings: Settings) -> std::io::Result<Arc<Self>> {
        let has_memory_tier = settings.memory.is_ok() && settings.most_borrowed != Some(0);
        let limits = Limits::new(settings.memory_target, settings.cores, settings.rate_limit, has_memory_tier);
        let blocks = Arc::new(Self {
            store,
            cache,
            settings,
            proofs: proofs::Proofs::default(),
            state: Mutex::new(State { plan: Plan::new(limits), ids: HashMap::new(), copies: HashMap::new() }),
            block_buffers: Buffers::new(BLOCK_SIZE),
            step_buffers: Buffers::new(plan::STEP * BLOCK_SIZE),
            moved: Notify::new(),
            watch: watch::Watch::new(),
            checks_in_open: Arc::new(Semaphore::new(1)),
            disk_warnings: Mutex::default(),
            next_id: AtomicU64::new(0),
            waited_micros: AtomicU64::new(0),
            runtime: tokio::runtime::Handle::current(),
        });
        blocks.start_watching()?;
        Ok(blocks)
    }

    /// A handle on this version's bytes. It touches the cache disk, but not the network.
    pub fn blob(self: &Arc<Self>, version: &Arc<Version>) -> Arc<Blob> {
        let label = Label::new(self.store.config(), version);
        let user = self.use_file(label.name().into(), version.size, label.note());
        Arc::new(Blob::new(user, version.clone()))
    }

    /// Whether nothing is wanted or in flight.
    pub fn is_idle(&self) -> bool {
        self.state.lock().plan.is_idle()
    }

    pub fn room(&self) -> Room {
        self.watch.room()
    }

    pub fn set_passthrough(&self, is_on: bool) {
        self.state.lock().plan.conditions.has_passthrough = is_on;
    }

    pub fn note_wait(&self, time: Duration) {
        self.waited_micros.fetch_add(time.as_micros() as u64, Ordering::Relaxed);
    }

    pub fn waited(&self) -> Duration {
        Duration::from_micros(self.waited_micros.load(Ordering::Relaxed))
    }

    pub fn memory_status(&self) -> MemoryStatus {
        let borrowed_bytes = self.settings.memory.as_ref().map_or(0, MemoryTier::used_bytes);
        let (state, is_forbidden) = (self.state.lock(), self.settings.most_borrowed == Some(0));
        MemoryStatus {
            off_reason: self
                .settings
                .memory
                .as_ref()
                .err()
                .cloned()
                .or(is_forbidden.then(|| "its bound is 0".to_owned())),
            borrowed_bytes,
            limit_bytes: borrowed_bytes.saturating_add_signed(self.memory_spare(&self.room(), borrowed_bytes)),
            undrained_bytes: state.plan.undrained_bytes(),
            is_draining: state.plan.is_draining(Instant::now()),
        }
    }

    /// Returns once the disk has everything that it is able to take.
    pub async fn drain(self: &Arc<Self>) {
        self.update(|plan, _| plan.close());
        loop {
            let moved = self.moved.notified();
            if !self.state.lock().plan.is_draining(Instant::now()) {
                return;
            }
            moved.await;
        }
    }

    fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    fn use_file(self: &Arc<Self>, name: Arc<str>, size: u64, note: String) -> Joined {
        let mut state = self.state.lock();
        let (key, now) = ((name.clone(), size), Instant::now());
        let id = *state.ids.entry(key).or_insert_with(|| self.new_id());
        if state.plan.is_empty() {
            self.watch.wake_at(now);
        }
        if !state.copies.contains_key(&id) {
            state.plan.add(id, size, now);
            let memory = self.settings.memory.as_ref().ok().map(|tier| tier.cache.clone());
            state.copies.insert(id, Arc::new(Copies::new(id, size, (name, note), self.cache.clone(), memory)));
        }
        state.plan.join(id, Role::User, now);
        let copies = state.copies[&id].clone();
        drop(state);
        self.refresh(&copies, copies.all_blocks());
        let is_durable = copies.disk.peek().is_some_and(|object| matches!(object.trust(), Ok(Trust::Durable)));
        self.update(|plan, now| plan.observe_seal(id, is_durable, now));
        Joined::counted(self.clone(), copies, Role::User)
    }

    /// Learns what other processes have added to the shared tiers, and whether any has the file open.
    fn refresh(self: &Arc<Self>, copies: &Copies, blocks: Range<u64>) {
        copies.disk.refresh(&blocks);
        copies.memory.iter().for_each(|memory| memory.refresh(&blocks));
        let is_shared = copies.is_shared();
        self.update(|plan, _| {
            copies.report(plan, blocks);
            plan.set_shared(copies.id, is_shared);
        });
    }

    /// Tells the plan of an event, and starts whatever follows from it.
    fn update<T>(self: &Arc<Self>, event: impl FnOnce(&mut Plan<Content>, Instant) -> T) -> T {
        let window = self.store.link.window();
        let fleet_members = self.store.fleet.as_ref().map_or(0, |fleet| fleet.usable_members());
        let mut state = self.state.lock();
        let now = Instant::now();
        state.plan.conditions.window = window;
        state.plan.conditions.fleet_members = fleet_members as u64;
        let outcome = event(&mut state.plan, now);
        let mut jobs = Vec::new();
        for action in state.plan.actions(now) {
            let copies = state.copies[&action.file()].clone();
            if let Action::Close { file, is_final: true } = action {
                state.copies.remove(&file);
                state.ids.remove(&(copies.name.clone(), copies.size));
            }
            jobs.push((action, copies));
        }
        let (is_window_full, next_start) = (state.plan.is_window_full(), state.plan.next_start());
        // Under the lock, so that an older word cannot come last.
        self.store.link.set_idle(state.plan.flights() == 0, now);
        drop(state);
        self.store.link.set_busy(is_window_full);
        if let Some(moment) = next_start.filter(|&moment| moment > now) {
            self.watch.wake_at(moment);
        }
        for (action, copies) in jobs {
            self.carry_out(action, copies);
        }
        outcome
    }

    fn carry_out(self: &Arc<Self>, action: Action<Content>, copies: Arc<Copies>) {
        let blocks = self.clone();
        match action {
            Action::Fetch(flight) => drop(self.runtime.spawn(flight::fly(blocks, copies, flight))),
            Action::Close { .. } => {
                copies.close();
                if copies.is_deleted.load(Ordering::Relaxed) {
                    self.runtime.spawn_blocking(move || blocks.cache.remove(&copies.name, copies.size));
                }
            }
            action => drop(self.runtime.spawn_blocking(move || {
                blocks.work_on(action, &copies);
                copies.changed.notify_waiters();
                blocks.moved.notify_waiters();
            })),
        }
    }
}

fn not_the_content() -> StoreError {
    let message = "the store sent bytes that do not have the file's SHA-256; distrust any load that has read them, and \
        check the mirror or proxy";
    StoreError::new(ErrorKind::Rejected, message)
}

fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_SIZE..bytes.end.div_ceil(BLOCK_SIZE)
}
