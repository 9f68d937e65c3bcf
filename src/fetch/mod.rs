//! Moving bytes from the store to the cache: priorities, one flight a block, and the memory budget.

mod blob;
mod disk_pace;
mod flight;
mod pool;
mod queue;
mod tally;
mod upkeep;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use weightfs_cache::{BLOCK_SIZE, Cache};

use crate::catalog::Label;
use crate::origin::{ErrorKind, Result, Store, StoreError, Version};
use crate::prefetch::Priority;
pub use blob::{Blob, Sink};
pub use tally::Counted;

/// What one connection can hold: the SDK's buffers and a pair of blocks on their way to the disk.
const MEMORY_PER_FLIGHT: u64 = 5 << 20;

/// An object's name and size.
type CacheKey = (Arc<str>, u64);
type ProofListener = Box<dyn Fn(&str) + Send + Sync>;

pub struct FetchConfig {
    pub memory_target: u64,
    pub read_timeout: Duration,
    pub offline: bool,
    /// Bytes a second.
    pub rate_limit: Option<f64>,
}

pub struct Fetcher {
    pub store: Arc<Store>,
    pub cache: Cache,
    pub config: FetchConfig,
    blobs: Mutex<HashMap<CacheKey, Weak<Blob>>>,
    pool: Arc<pool::Pool>,
    queue: Mutex<queue::Queue>,
    queue_changed: Condvar,
    disk: upkeep::DiskState,
    /// The cache names of versions that these credentials have read from the store.
    proven: moka::sync::Cache<Arc<str>, ()>,
    /// Told of each version that is newly proven.
    on_proof: std::sync::OnceLock<ProofListener>,
    pub waited_micros: AtomicU64,
    runtime: tokio::runtime::Handle,
}

impl Fetcher {
    /// Must be called inside a multi-threaded runtime. The fetcher lasts as long as the process.
    pub fn start(store: Arc<Store>, cache: Cache, config: FetchConfig) -> std::io::Result<Arc<Self>> {
        let fetcher = Arc::new(Self {
            store,
            cache,
            blobs: Mutex::default(),
            pool: Arc::new(pool::Pool::new(config.memory_target / 4)),
            queue: Mutex::default(),
            queue_changed: Condvar::new(),
            disk: upkeep::DiskState::default(),
            proven: moka::sync::Cache::new(100_000),
            on_proof: std::sync::OnceLock::new(),
            waited_micros: AtomicU64::new(0),
            runtime: tokio::runtime::Handle::current(),
            config,
        });
        let jobs: [fn(Arc<Self>); 2] = [Self::schedule, Self::keep_up];
        for (name, job) in ["schedule", "upkeep"].into_iter().zip(jobs) {
            let fetcher = fetcher.clone();
            std::thread::Builder::new().name(name.into()).spawn(move || job(fetcher))?;
        }
        Ok(fetcher)
    }

    /// The one blob of this version in this process. It touches the cache disk, but not the network.
    pub fn blob(&self, version: &Arc<Version>) -> Arc<Blob> {
        let label = Label::new(self.store.config(), version);
        let key = (Arc::<str>::from(label.name()), version.size);
        let blob = {
            let mut blobs = self.blobs.lock();
            blobs.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
                let blob = Arc::new(Blob::new(version.clone(), key.0.clone(), label.note(), self));
                blobs.insert(key, Arc::downgrade(&blob));
                blob
            })
        };
        blob.refresh();
        blob
    }

    /// Reads `bytes`, fetching them ahead of everything else, and waiting up to the read timeout.
    pub async fn read<T>(&self, blob: &Arc<Blob>, bytes: Range<u64>, mut consume: impl FnMut(&[u8]) -> T) -> Result<T> {
        let start = Instant::now();
        let _waiting = blob.waiters.join();
        loop {
            let changed = blob.changed.notified();
            if let Some(outcome) = blob.try_read(bytes.clone(), &mut consume) {
                return Ok(outcome);
            }
            if self.config.offline {
                return Err(StoreError::new(ErrorKind::Rejected, "the bytes are not cached, and the mount is offline"));
            }
            blob.failure_since(start).map_or(Ok(()), Err)?;
            if start.elapsed() >= self.config.read_timeout {
                let cause = self.store.last_error().unwrap_or_else(|| "the store is slow".to_owned());
                return Err(StoreError::new(ErrorKind::Transient, format!("timed out: {cause}")));
            }
            self.want(blob, bytes.clone(), Priority::Demand);
            let _ = tokio::time::timeout(Duration::from_millis(250), changed).await;
        }
    }

    /// Reads any amount, a few blocks at a time so that it also works with no cache disk.
    pub async fn read_to_vec(&self, blob: &Arc<Blob>, bytes: Range<u64>, buffer: &mut Vec<u8>) -> Result<()> {
        buffer.reserve_exact((bytes.end - bytes.start) as usize);
        self.want(blob, bytes.clone(), Priority::Urgent);
        for start in bytes.clone().step_by(BLOCK_SIZE as usize) {
            self.read(blob, start..bytes.end.min(start + BLOCK_SIZE), |part| buffer.extend_from_slice(part)).await?;
        }
        Ok(())
    }

    /// Makes sure that these credentials have read this version from the store, now or earlier.
    pub async fn prove(&self, blob: &Blob) -> Result<()> {
        if !self.proven.contains_key(&blob.name) && blob.version.size > 0 {
            self.store.probe(&blob.version, self.config.read_timeout).await?;
            self.note_proven(&blob.name);
        }
        Ok(())
    }

    /// Takes over the proofs of an earlier process, and reports new ones from now on.
    pub fn keep_proofs(&self, earlier: Vec<String>, report: impl Fn(&str) + Send + Sync + 'static) {
        earlier.into_iter().for_each(|name| self.proven.insert(name.into(), ()));
        self.on_proof.get_or_init(|| Box::new(report));
    }

    fn note_proven(&self, name: &Arc<str>) {
        if self.proven.entry_by_ref(name).or_insert(()).is_fresh() {
            self.on_proof.get().inspect(|report| report(name));
        }
    }

    pub fn note_wait(&self, time: Duration) {
        self.waited_micros.fetch_add(time.as_micros() as u64, Ordering::Relaxed);
    }

    fn max_flights(&self) -> usize {
        (self.config.memory_target / MEMORY_PER_FLIGHT).clamp(4, 1024) as usize
    }
}

fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_SIZE..bytes.end.div_ceil(BLOCK_SIZE)
}
