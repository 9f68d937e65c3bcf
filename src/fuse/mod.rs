//! The kernel's side: nodes, open modes, replies and errno.

mod caller;
mod dispatch;
mod names;
mod open;
mod pages;
mod passthrough;
mod read;
mod session;
mod side_threads;
mod table;
mod tree;
mod write;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use fuser::Errno;
use parking_lot::Mutex;
use tokio::sync::Notify;
use weightfs_cache::Object;

use crate::blocks::{Blocks, Joined};
use crate::config::MountConfig;
use crate::intent::{Loads, Reader};
use crate::journal::{Inheritance, Journal};
use crate::namespace::{Fallback, Namespace};
use crate::origin::{ErrorKind, StoreError};
use crate::status::{CacheStatus, Counters, Status};
use crate::text;
use crate::upload::Uploads;
use passthrough::Passthrough;
pub use session::Session;
use table::Table;

type Result<T> = std::result::Result<T, Errno>;

/// One mount, as one serving process sees it.
pub struct Fs {
    config: MountConfig,
    blocks: Arc<Blocks>,
    namespace: Arc<Namespace>,
    loads: Arc<Loads>,
    uploads: Uploads,
    journal: Arc<Journal>,
    table: Mutex<Table>,
    /// What this process has attached to each handle of an object.
    open_files: Mutex<HashMap<u64, Arc<OpenFile>>>,
    open_directories: Mutex<HashMap<u64, Arc<names::Snapshot>>>,
    passthrough: Passthrough,
    pages: Arc<pages::MountPages>,
    /// Threads that were just sent back to look a name up again, and whether they want to write.
    redirected: moka::sync::Cache<(u32, String), bool>,
    /// Requests that are being answered by a task, by id.
    pending: Mutex<HashMap<u64, Arc<Notify>>>,
    /// Held by a rename that takes the turns of two drafts.
    replacing_draft: tokio::sync::Mutex<()>,
    /// Keeps files from being created under a name that is about to change.
    moving_directory: tokio::sync::RwLock<()>,
    tasks: tokio_util::task::TaskTracker,
    on_first_answer: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    can_resend: bool,
    earlier: Counters,
    served_bytes: AtomicU64,
    read_errors: AtomicU64,
    mounted_at: SystemTime,
    runtime: tokio::runtime::Handle,
}

/// What is known of the kernel's end.
struct Connection<'a> {
    device: &'a OwnedFd,
    /// The mount's, as `major:minor`.
    device_number: &'a str,
    readahead: u64,
    can_resend: bool,
}

struct OpenFile {
    reader: Reader,
    /// Set if it is served by FUSE reads.
    reading: Mutex<Option<Joined>>,
    /// Keeps the file that the kernel reads from being evicted.
    backing: Mutex<Option<Arc<Object>>>,
    /// The thread whose read last timed out, and when.
    timed_out: Mutex<Option<(u32, Instant)>>,
}

impl Fs {
    fn new(
        config: MountConfig,
        blocks: Arc<Blocks>,
        (journal, inherited): (Arc<Journal>, &Inheritance),
        connection: Connection<'_>,
    ) -> std::io::Result<Arc<Self>> {
        let Connection { device, device_number, readahead, can_resend } = connection;
        let fallback = match (config.offline, config.is_volume) {
            (true, _) => Fallback::Offline,
            (_, true) => Fallback::None,
            _ => Fallback::Cache,
        };
        let (store, cache) = (blocks.store.clone(), blocks.cache.clone());
        let namespace = Namespace::new(store, cache, config.metadata_ttl, config.read_timeout, fallback);
        if config.is_volume {
            let journal = journal.clone();
            let record = move |name: &str| journal.put(&format!("proof/{name}"), &name);
            blocks.proofs.require(inherited.all("proof").collect(), record);
        }
        let mounted_at = inherited.get("mounted-at").unwrap_or_else(SystemTime::now);
        journal.put("mounted-at", &mounted_at);
        Ok(Arc::new(Self {
            loads: Loads::start(namespace.clone(), blocks.clone(), config.prefetch, readahead),
            uploads: Uploads::new(
                (blocks.clone(), namespace.clone()),
                (journal.clone(), inherited),
                &config.cache.directory,
            ),
            table: Mutex::new(Table::new(journal.clone(), inherited)),
            open_files: Mutex::default(),
            open_directories: Mutex::default(),
            passthrough: Passthrough::new(device.try_clone()?, journal.clone()),
            pages: pages::MountPages::start(device, &config.mount_point, device_number)?,
            redirected: moka::sync::Cache::builder().max_capacity(4096).time_to_live(Duration::from_secs(5)).build(),
            pending: Mutex::default(),
            replacing_draft: tokio::sync::Mutex::default(),
            moving_directory: tokio::sync::RwLock::default(),
            tasks: tokio_util::task::TaskTracker::new(),
            on_first_answer: Mutex::default(),
            earlier: inherited.get("counters").unwrap_or_default(),
            served_bytes: AtomicU64::new(0),
            read_errors: AtomicU64::new(0),
            runtime: tokio::runtime::Handle::current(),
            can_resend,
            mounted_at,
            config,
            blocks,
            namespace,
            journal,
        }))
    }

    pub fn status(&self) -> Status {
        let (usage, passthrough_off_reason) = (self.blocks.cache.usage(), self.passthrough.off_reason());
        let (open_files, backing_files) = {
            let table = self.table.lock();
            let backings: std::collections::HashSet<u32> =
                table.handles().filter_map(|h| table.backing_of(h.node)).collect();
            (table.handles().filter(|handle| !handle.is_own).count() as u64, backings.len() as u64)
        };
        let directory = self.config.cache.directory.clone();
        Status {
            mount_point: self.config.mount_point.clone(),
            source: self.config.store.source.to_string(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            writable: self.config.rights.create,
            passthrough: passthrough_off_reason.is_none(),
            passthrough_off_reason,
            cache: CacheStatus { directory, used_bytes: usage.used, limit_bytes: usage.limit },
            memory: self.blocks.memory_status(),
            counters: self.counters(),
            link_bytes_per_second: self.blocks.store.link.current_rate() as u64,
            is_idle: self.blocks.is_idle(),
            open_files,
            backing_files,
            last_store_error: self.blocks.store.last_error(),
            models: self.loads.statuses(),
            saves_in_progress: self.uploads.all().iter().filter(|draft| !draft.is_finished()).count() as u64,
            failed_saves: self.uploads.failed_saves(),
            ..Status::default()
        }
    }

    /// Leaves the totals for a successor.
    pub fn save_counters(&self) {
        tracing::trace!(fetched = self.counters().fetched_bytes, "progress");
        self.journal.put("counters", &self.counters());
    }

    pub fn can_resend(&self) -> bool {
        self.can_resend
    }

    /// Whether some request has been taken from the kernel and not answered yet.
    pub fn is_busy(&self) -> bool {
        !self.pending.lock().is_empty()
    }

    /// Finishes the saves that were closed just before the mount went away.
    pub async fn shut_down(self: &Arc<Self>) {
        self.tasks.close();
        let has_saves = || !self.uploads.all().is_empty();
        while has_saves() && tokio::time::timeout(Duration::from_millis(50), self.tasks.wait()).await.is_err() {}
        // The kernel drops the releases that it had not yet delivered.
        for draft in self.uploads.all().into_iter().filter(|draft| !draft.is_dirty()) {
            self.uploads.finish(&draft).await;
            self.uploads.discard(&draft);
        }
        self.uploads.close();
        self.open_files.lock().clear();
        self.loads.shut_down();
    }

    /// Returns once the cache disk has what is left in memory. Call it after [`Self::shut_down`].
    pub async fn drain(&self) {
        let undrained = self.blocks.memory_status().undrained_bytes;
        if undrained > 0 {
            tracing::info!("writing {} from memory to the cache disk before this process ends", text::size(undrained));
        }
        self.blocks.drain().await;
    }

    fn counters(&self) -> Counters {
        let (link, earlier) = (&self.blocks.store.link, &self.earlier);
        let now = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        Counters {
            fetched_bytes: earlier.fetched_bytes + now(&link.bytes),
            served_bytes: earlier.served_bytes + now(&self.served_bytes),
            uploaded_bytes: earlier.uploaded_bytes + now(&self.uploads.uploaded_bytes),
            passthrough_opens: earlier.passthrough_opens + now(&self.passthrough.opens),
            requests: earlier.requests + now(&link.requests),
            retries: earlier.retries + now(&link.retries),
            hedges: earlier.hedges + now(&link.hedges),
            read_errors: earlier.read_errors + now(&self.read_errors),
            reader_wait_seconds: earlier.reader_wait_seconds + self.blocks.waited().as_secs_f64(),
        }
    }

    fn note_answer(&self) {
        self.on_first_answer.lock().take().into_iter().for_each(|tell| tell());
    }
}

impl From<StoreError> for Errno {
    fn from(error: StoreError) -> Self {
        match error.kind {
            ErrorKind::Denied | ErrorKind::Credentials | ErrorKind::Archived => Self::EACCES,
            ErrorKind::Changed | ErrorKind::NotFound => Self::ESTALE,
            ErrorKind::Transient | ErrorKind::NoBucket | ErrorKind::Moved | ErrorKind::Rejected => Self::EIO,
        }
    }
}
