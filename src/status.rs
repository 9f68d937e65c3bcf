//! What a mount says about itself. These are the fields of `weightfs status --json`: add, but never rename.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub mount_point: PathBuf,
    pub source: String,
    pub version: String,
    /// The serving process.
    pub pid: u32,
    pub supervisor_pid: u32,
    pub restarts: u64,
    pub writable: bool,
    pub passthrough: bool,
    pub passthrough_off_reason: Option<String>,
    pub cache: CacheStatus,
    pub memory: MemoryStatus,
    pub fleet: Option<FleetStatus>,
    #[serde(flatten)]
    pub counters: Counters,
    pub link_bytes_per_second: u64,
    /// Nothing is being fetched, and nothing is waiting to be.
    pub is_idle: bool,
    pub open_files: u64,
    /// Files that are registered with the kernel for passthrough.
    pub backing_files: u64,
    pub last_store_error: Option<String>,
    pub models: Vec<ModelStatus>,
    pub saves_in_progress: u64,
    pub failed_saves: Vec<FailedSave>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CacheStatus {
    pub directory: PathBuf,
    pub used_bytes: u64,
    pub limit_bytes: u64,
}

/// The memory in which fetched bytes wait for the cache disk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryStatus {
    /// Why there is no memory tier. The page cache is used either way.
    pub off_reason: Option<String>,
    /// In the memory tier, from all who share the cache.
    pub borrowed_bytes: u64,
    /// What the tier could hold at this moment.
    pub limit_bytes: u64,
    /// Fetched, and in no place that outlasts the mount.
    pub undrained_bytes: u64,
    /// The disk is still taking bytes, or sealing them. It is false if the disk has no room for what is left.
    pub is_draining: bool,
}

/// The fleet as this mount last found it. It is looked for at the first read of a large file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FleetStatus {
    pub members: u64,
    /// The others are being passed over.
    pub usable_members: u64,
    pub last_trouble: Option<String>,
}

/// Totals since the mount was made, over all its serving processes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    /// From the fleet and the bucket together.
    pub fetched_bytes: u64,
    /// What the models that have been loaded did not need to fetch.
    pub from_cache_bytes: u64,
    pub from_fleet_bytes: u64,
    pub from_bucket_bytes: u64,
    /// Reads that a member failed, or took too long over.
    pub fleet_faults: u64,
    /// Files whose bytes from the fleet did not have the store's digest.
    pub fleet_mismatches: u64,
    /// Through FUSE reads. The kernel does not report what it reads by passthrough.
    pub served_bytes: u64,
    pub uploaded_bytes: u64,
    pub passthrough_opens: u64,
    pub requests: u64,
    pub retries: u64,
    pub hedges: u64,
    pub read_errors: u64,
    pub reader_wait_seconds: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelStatus {
    pub name: String,
    pub bytes: u64,
    pub cached_bytes: u64,
    pub fetched_bytes: u64,
    pub from_cache_bytes: u64,
    pub from_fleet_bytes: u64,
    pub from_bucket_bytes: u64,
    pub seconds: f64,
    pub shards: Vec<ShardStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ShardStatus {
    pub path: String,
    pub bytes: u64,
    pub cached_bytes: u64,
}

/// Bytes that were written but did not reach the bucket.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct FailedSave {
    pub url: String,
    pub staged_file: PathBuf,
    pub bytes: u64,
    pub reason: String,
    /// Its writer was killed or a write failed, so it may be half of a file.
    pub is_partial: bool,
}
