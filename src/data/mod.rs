//! The path of a byte: from a socket into a buffer in memory, and from there to a reader and to the cache disk.
//!
//! A block is present only if it is in a buffer or on the disk. What the kernel keeps in the mount's page cache is never
//! counted. `scheduler` decides what to request and `download` requests it, `writeback` fills the disk, and `budget`
//! decides what leaves memory.

mod backing;
mod blob;
mod budget;
mod digests;
mod disk;
mod download;
mod meter;
mod monitor;
mod object;
mod pins;
mod proofs;
mod scheduler;
mod setup;
mod verifier;
mod writeback;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub use backing::{BackingFile, PinnedBuffer};
pub use blob::{Blob, Membership, Prefetch, Warming};
use budget::Budget;
pub use meter::Meter;
use monitor::Monitor;
use object::{Object, Role};
use parking_lot::Mutex;
pub use scheduler::Priority;
use scheduler::{Network, Presence, Scheduler};
pub use setup::{open_data_path, open_data_path_with};
use tokio::sync::Semaphore;
use weightfs_cache::{BLOCK_SIZE, Buffer, BufferDirectory, BufferLabel, BufferWriter, Cache};
use writeback::Writeback;

use crate::catalog::Label;
use crate::memory::MemoryDirectory;
use crate::origin::{Store, Version};
use crate::status::MemoryStatus;

/// A reader that keeps up with a full network waits at least this often.
const BETWEEN_WAITS: Duration = Duration::from_millis(500);
/// A file of up to this size is fetched whole, and is no model of its own.
pub const SMALL_FILE: u64 = 4 * BLOCK_SIZE;
/// An open file takes some bytes of memory for each of its blocks.
pub const MAX_FILE_SIZE: u64 = 5 << 40;
/// Each connection's share of `--memory-target`. Half of that is the buffers' floor.
const MEMORY_PER_CONNECTION: u64 = 11 << 19;
const ORPHAN_SEARCH_INTERVAL: Duration = Duration::from_secs(5);
const FLUSH_POLL: Duration = Duration::from_millis(10);

/// Objects are numbered in the order of their first use.
type ObjectId = u64;
type PageListener = Box<dyn Fn(&Version, PageEvent) + Send + Sync>;

pub struct Settings {
    pub cache_directory: PathBuf,
    pub memory_target: u64,
    pub cores: usize,
    pub read_timeout: Duration,
    pub offline: bool,
    /// Bytes a second.
    pub rate_limit: Option<f64>,
    /// The tmpfs for buffers, or why they have to be private.
    pub memory: Result<MemoryDirectory, String>,
    /// The user's bound on the buffers of all who share the cache.
    pub max_borrowed: Option<u64>,
    /// The user has said that every loader lets go of each file once it has read it.
    pub loaders_let_go: bool,
    /// Sealing a file reads it into the page cache for the next load, and checks what this process has written.
    pub reads_back: bool,
}

/// Why the kernel should drop the pages that it has read of a version through FUSE.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PageEvent {
    /// The file on the disk is complete, and takes their place for later opens.
    OnDisk,
    /// They have failed their digest.
    WrongBytes,
}

/// Why those who wait for some objects are waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StallReason {
    Network,
    /// The network, with every connection in use.
    Connections,
    /// The pause after a request that has failed for good.
    Failure,
    Disk,
}

/// The data path of one process.
pub struct DataPath {
    pub store: Arc<Store>,
    pub cache: Cache,
    pub settings: Settings,
    pub proofs: proofs::Proofs,
    buffers: BufferDirectory,
    /// The open objects, by name in the cache and size.
    objects: Mutex<HashMap<(String, u64), Arc<Object>>>,
    scheduler: Mutex<Scheduler<Arc<Object>>>,
    writeback: Writeback,
    budget: Budget,
    pins: pins::Pins,
    monitor: Monitor,
    page_listener: OnceLock<PageListener>,
    /// One open at a time may wait for a file to be checked.
    checks_in_open: Arc<Semaphore>,
    next_id: AtomicU64,
    waited_micros: AtomicU64,
    runtime: tokio::runtime::Handle,
}

impl DataPath {
    /// Must be called inside a multi-threaded runtime. It lasts as long as the process.
    pub fn start(store: Arc<Store>, cache: Cache, settings: Settings) -> io::Result<Arc<Self>> {
        let max_requests = (settings.memory_target / MEMORY_PER_CONNECTION).clamp(4, 1024) as usize;
        let data = Arc::new(Self {
            store,
            cache,
            proofs: proofs::Proofs::default(),
            buffers: settings
                .memory
                .as_ref()
                .map_or(BufferDirectory::Private, |tmpfs| BufferDirectory::Shared(tmpfs.path())),
            objects: Mutex::default(),
            scheduler: Mutex::new(Scheduler::new(max_requests, settings.rate_limit)),
            writeback: Writeback::default(),
            budget: Budget::new(settings.memory_target / 2, settings.max_borrowed),
            pins: pins::Pins::default(),
            monitor: Monitor::new(),
            page_listener: OnceLock::new(),
            checks_in_open: Arc::new(Semaphore::new(1)),
            next_id: AtomicU64::new(0),
            waited_micros: AtomicU64::new(0),
            runtime: tokio::runtime::Handle::current(),
            settings,
        });
        Monitor::start(&data)?;
        Writeback::start(&data, data.settings.cores.clamp(2, 16))?;
        Ok(data)
    }

    /// A handle on this version's bytes. It touches the cache disk, but not the network.
    ///
    /// A file over [`MAX_FILE_SIZE`] looks empty, so that prefetching passes over it. Refuse it before reading it.
    pub fn blob(self: &Arc<Self>, version: &Arc<Version>) -> Arc<Blob> {
        let version = match version.size {
            ..=MAX_FILE_SIZE => version.clone(),
            _ => Arc::new(Version { size: 0, ..Version::clone(version) }),
        };
        Arc::new(Blob::new(self.open(self.label_of(&version)), version))
    }

    /// Whether nothing is wanted or in flight.
    pub fn is_idle(&self) -> bool {
        self.scheduler.lock().is_idle()
    }

    /// The bytes that the buffers could hold at the last measurement.
    pub fn buffer_capacity(&self) -> u64 {
        self.budget.capacity()
    }

    /// The same, were it not for the user's bound. The page cache competes for these bytes.
    pub fn memory_capacity(&self) -> u64 {
        self.budget.unbounded_capacity()
    }

    pub fn listen_for_page_events(&self, listener: impl Fn(&Version, PageEvent) + Send + Sync + 'static) {
        self.page_listener.get_or_init(|| Box::new(listener));
    }

    pub fn note_wait(&self, time: Duration) {
        self.waited_micros.fetch_add(time.as_micros() as u64, Ordering::Relaxed);
    }

    pub fn waited(&self) -> Duration {
        Duration::from_micros(self.waited_micros.load(Ordering::Relaxed))
    }

    /// Returns once the disk has everything that it is able to take.
    pub async fn flush(&self) {
        while self.writeback.is_pending(&self.objects()) {
            self.writeback.wake();
            tokio::time::sleep(FLUSH_POLL).await;
        }
    }

    /// Takes on the buffers that killed processes have left, which are then written back like any other.
    pub fn adopt_orphans(self: &Arc<Self>) -> ! {
        self.buffers.remove_strays();
        loop {
            self.buffers.orphans().into_iter().for_each(|label| drop(self.open(label)));
            std::thread::sleep(ORPHAN_SEARCH_INTERVAL);
        }
    }

    /// Makes `file`, which holds exactly this version's bytes and will not change, its cached copy. It reads them all.
    pub fn adopt(self: &Arc<Self>, version: &Version, file: &Path) {
        let label = self.label_of(version);
        if let Err(error) = self.cache.adopt(&label.name, &label.note, file) {
            return tracing::debug!(path = version.path, "saved, but not cached: {error}");
        }
        // Write-back makes it durable once it is open.
        self.blob(&Arc::new(version.clone())).object().is_deleted.store(false, Ordering::Relaxed);
        self.writeback.wake();
    }

    /// Gives the copy of an object the cached bytes of the original, if the disk has them all.
    pub fn share(self: &Arc<Self>, original: &Version, copy: &Version) {
        if let Some(file) = self.blob(&Arc::new(original.clone())).checked_on_disk() {
            self.adopt(copy, Path::new(&format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())));
        }
    }

    /// Removes a version that has left the bucket, once nobody reads it. One that is pinned in the cache stays.
    pub fn forget(&self, version: &Version) {
        let label = self.label_of(version);
        if let Some(object) = self.find(&label) {
            object.is_deleted.store(true, Ordering::Relaxed);
            self.writeback.close_if_finished(self, &object);
        }
        self.cache.remove(&label.name, label.size);
    }

    pub fn memory_status(&self) -> MemoryStatus {
        let objects = self.objects();
        let own_bytes =
            || objects.iter().filter_map(|object| object.buffer()).map(|buffer| buffer.allocated_bytes()).sum();
        let borrowed_bytes = self.settings.memory.as_ref().map_or_else(|_| own_bytes(), MemoryDirectory::used_bytes);
        MemoryStatus {
            off_reason: self.borrowing_off_reason(),
            borrowed_bytes,
            limit_bytes: (borrowed_bytes + self.budget.capacity()).saturating_sub(self.budget.used()),
            pinned_bytes: self.pins.bytes(),
            undrained_bytes: objects.iter().map(|object| object.bytes_in(&object.unwritten())).sum(),
            is_draining: self.writeback.is_pending(&objects),
        }
    }

    /// How much of a version the cache disk has now, and how much more is in memory alone. It does not count as a use,
    /// and so puts off no eviction.
    pub fn bytes_on_disk_and_in_memory(&self, version: &Version) -> (u64, u64) {
        let label = self.label_of(version);
        let on_disk = self.cache.entry(&label.name, label.size).map_or(0, |entry| entry.cached_bytes);
        let present = match self.find(&label) {
            Some(object) => object.present_bytes(),
            None => on_disk + self.buffers.allocated_bytes(&label),
        };
        (on_disk, present.min(label.size).saturating_sub(on_disk))
    }

    /// Gives `None` if nobody is waiting for any of `blobs`.
    pub fn stall_reason(&self, blobs: &[Arc<Blob>]) -> Option<StallReason> {
        let (scheduler, now) = (self.scheduler.lock(), Instant::now());
        let is_awaited = |blob: &&Arc<Blob>| {
            let (object, id) = (blob.object(), blob.object().id);
            // Such a reader works between its waits, but would be no sooner done if it worked faster.
            let keeps_up =
                scheduler.is_window_full && scheduler.last_wait(id).is_some_and(|at| now < at + BETWEEN_WAITS);
            keeps_up || object.is_pinned() || object.has_role(Role::Warmer) || scheduler.is_waited_for(id)
        };
        let awaited: Vec<_> = blobs.iter().filter(is_awaited).collect();
        let is_warming = awaited.iter().any(|blob| blob.object().has_role(Role::Warmer));
        let Some(lacking) = awaited.iter().find(|blob| !blob.is_complete()).map(|blob| blob.object().id) else {
            return is_warming.then_some(StallReason::Disk);
        };
        Some(if is_warming && scheduler.is_out_of_room {
            StallReason::Disk
        } else if scheduler.failure(lacking).is_some() && !scheduler.has_requests_for(lacking) {
            StallReason::Failure
        } else if scheduler.is_out_of_connections() {
            StallReason::Connections
        } else {
            StallReason::Network
        })
    }

    /// Of the requests under way, the part that has failed and has brought nothing since.
    pub fn failing_share(&self) -> f64 {
        let failing = self.store.network.failing.load(Ordering::Relaxed) as f64;
        (failing / self.scheduler.lock().requests().max(1) as f64).min(1.0)
    }

    fn new_id(&self) -> u64 {
        self.next_id.fetch_add(1, Ordering::Relaxed)
    }

    fn label_of(&self, version: &Version) -> BufferLabel {
        let label = Label::new(self.store.config(), version);
        BufferLabel { name: label.name(), size: version.size, note: label.note() }
    }

    fn has_shared_buffers(&self) -> bool {
        self.settings.memory.is_ok()
    }

    /// Why buffers cannot be handed to loaders, or seen by other mounts.
    fn borrowing_off_reason(&self) -> Option<String> {
        let is_forbidden = self.settings.max_borrowed == Some(0);
        self.settings.memory.as_ref().err().cloned().or(is_forbidden.then(|| "its bound is 0".to_owned()))
    }

    /// Joins the users of an object, and learns what other processes have added to it.
    fn open(self: &Arc<Self>, label: BufferLabel) -> Membership {
        let mut objects = self.objects.lock();
        if objects.is_empty() {
            self.monitor.wake_soon();
        }
        let mut is_new = false;
        let object = objects.entry((label.name.clone(), label.size)).or_insert_with(|| {
            is_new = true;
            let object = Arc::new(Object::new(self.new_id(), label, self.cache.clone()));
            self.scheduler.lock().add(object.id, object.clone());
            object
        });
        // Joining under the lock keeps the object from being closed in between.
        let user = Membership::new(self.clone(), object.clone(), Role::User);
        drop(objects);
        tokio::task::block_in_place(|| {
            digests::follow_discard(self, &user.object);
            user.object.open_buffer(&self.buffers);
            user.object.disk.refresh(user.object.disk.all_blocks());
            let is_sealed = user.object.disk.if_open().and_then(|_| user.object.disk.sealed()).is_some();
            digests::prepare_verifier(self, &user.object, is_sealed, is_new);
        });
        user
    }

    fn find(&self, label: &BufferLabel) -> Option<Arc<Object>> {
        self.objects.lock().get(&(label.name.clone(), label.size)).cloned()
    }

    fn is_registered(&self, object: &Object) -> bool {
        self.find(&object.label).is_some_and(|found| found.id == object.id)
    }

    /// Forgets a registered object unless it has gained a user, and returns whether it did.
    fn unregister(&self, object: &Object) -> bool {
        let mut objects = self.objects.lock();
        let is_unused = !object.is_in_use();
        if is_unused {
            objects.remove(&(object.label.name.clone(), object.label.size));
            self.scheduler.lock().remove(object.id);
        }
        is_unused
    }

    /// The open objects, oldest first.
    fn objects(&self) -> Vec<Arc<Object>> {
        let mut objects: Vec<_> = self.objects.lock().values().cloned().collect();
        objects.sort_unstable_by_key(|object| object.id);
        objects
    }

    /// Tells the scheduler of an event, and starts the requests that follow from it.
    fn schedule<T>(self: &Arc<Self>, event: impl FnOnce(&mut Scheduler<Arc<Object>>, Instant) -> T) -> T {
        let fleet_members = self.store.fleet.as_ref().map_or(0, |fleet| fleet.usable_members()) as u64;
        let unit = self.store.read_unit().div_ceil(BLOCK_SIZE);
        let network = Network { window: self.store.network.window(), fleet_members, unit };
        let mut scheduler = self.scheduler.lock();
        let now = Instant::now();
        let outcome = event(&mut scheduler, now);
        let mut started = Vec::new();
        while let Some(request) = scheduler.next(network, now) {
            let object = scheduler.object(request.object).clone();
            started.push((Membership::new(self.clone(), object, Role::Download), request));
        }
        // These are set under the lock, or a stale value could overwrite a newer one.
        self.store.network.set_idle(scheduler.requests() == 0, now);
        self.store.network.set_busy(scheduler.is_window_full);
        if let Some(moment) = scheduler.next_start().filter(|&moment| moment > now) {
            self.monitor.wake_at(moment);
        }
        if scheduler.is_out_of_room {
            // Readers make room by reading, and only a measurement shows it.
            self.monitor.wake_soon();
        }
        drop(scheduler);
        for (user, request) in started {
            self.runtime.spawn(download::run(user, request));
        }
        outcome
    }

    /// Takes the memory for `blocks`, evicting others if need be. It may block.
    fn allocate(&self, buffer: &Arc<Buffer>, blocks: Range<u64>) -> io::Result<BufferWriter> {
        let writer = buffer.writer(blocks.clone())?;
        let _reservation = self.budget.reserve((blocks.end - blocks.start) * BLOCK_SIZE, || self.objects());
        writer.allocate()?;
        Ok(writer)
    }

    fn announce(&self, object: &Object, event: PageEvent) {
        if let Some(listener) = self.page_listener.get() {
            object.versions().iter().for_each(|version| listener(version, event));
        }
    }
}

fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_SIZE..bytes.end.div_ceil(BLOCK_SIZE)
}
