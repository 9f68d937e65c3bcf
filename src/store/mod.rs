//! S3: listings, ranged reads and uploads, with our own retries, deadlines and hedging.
//!
//! Callers name objects by their path below the prefix, so no request can leave it.

mod client;
mod config;
mod credentials;
mod error;
mod link;
mod list;
mod read;
mod retry;
mod write;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use aws_sdk_s3::Client;
use aws_sdk_s3::types::RequestPayer;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub use client::{connector, profile_endpoint};
pub use config::{Source, StoreConfig};
pub use credentials::VolumeCredentials;
pub use error::{ErrorKind, Result, StoreError};
pub use link::Link;
pub use list::{Access, Page};
pub use read::RangeReader;
pub use write::{Expect, MAX_OBJECT_SIZE};

/// One immutable state of an object.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Version {
    pub path: String,
    pub size: u64,
    /// Without quotes. Empty if the store gives none.
    pub etag: String,
    /// Seconds since 1970.
    pub modified: i64,
}

impl Version {
    /// What tells this version from others of the same path and size.
    pub fn tag(&self) -> String {
        if self.etag.is_empty() { format!("@{}", self.modified) } else { self.etag.clone() }
    }

    fn identity(&self) -> (String, String) {
        (self.path.clone(), self.tag())
    }

    pub fn same_content(&self, other: &Self) -> bool {
        self.size == other.size && self.etag == other.etag && (!self.etag.is_empty() || self.modified == other.modified)
    }
}

/// What this store has turned out not to accept.
#[derive(Default)]
struct Quirks {
    no_read_conditions: AtomicBool,
    no_write_conditions: AtomicBool,
    no_crc: AtomicBool,
}

pub struct Store {
    config: StoreConfig,
    client: RwLock<Client>,
    credentials: Option<Arc<credentials::Refreshing>>,
    pub link: Link,
    /// The ids of versions that have been read, by path and tag. They reach a version after it is overwritten.
    version_ids: moka::sync::Cache<(String, String), String>,
    /// Versions that the store has said are no longer the newest, by path and tag.
    superseded: moka::sync::Cache<(String, String), ()>,
    quirks: Quirks,
    last_error: Mutex<Option<String>>,
    /// The first and the latest failure since the last answer.
    failures: Mutex<Option<(Instant, Instant)>>,
}

impl Store {
    /// Prepares a client. Nothing is sent to the store.
    pub async fn new(config: StoreConfig) -> anyhow::Result<Arc<Self>> {
        let (client, credentials) = client::build(&config).await?;
        Ok(Arc::new(Self {
            config,
            client: RwLock::new(client),
            credentials,
            link: Link::default(),
            version_ids: moka::sync::Cache::new(10_000),
            superseded: moka::sync::Cache::new(10_000),
            quirks: Quirks::default(),
            last_error: Mutex::default(),
            failures: Mutex::default(),
        }))
    }

    pub fn config(&self) -> &StoreConfig {
        &self.config
    }

    pub fn is_superseded(&self, version: &Version) -> bool {
        self.superseded.contains_key(&version.identity())
    }

    pub fn last_error(&self) -> Option<String> {
        self.last_error.lock().clone()
    }

    /// For how long every request has failed.
    pub fn outage(&self) -> Duration {
        // When nothing has been asked for a while, nothing is known.
        let is_current = |(_, latest): &(Instant, Instant)| latest.elapsed() < Duration::from_secs(60);
        self.failures.lock().filter(is_current).map_or(Duration::ZERO, |(first, _)| first.elapsed())
    }

    fn client(&self) -> Client {
        self.client.read().clone()
    }

    fn key(&self, path: &str) -> String {
        format!("{}{path}", self.config.source.prefix)
    }

    fn payer(&self) -> Option<RequestPayer> {
        self.config.requester_pays.then_some(RequestPayer::Requester)
    }
}

/// Starts a request with the fields that all of them carry.
macro_rules! request {
    ($store:expr, $operation:ident) => {
        $store
            .client()
            .$operation()
            .bucket(&$store.config.source.bucket)
            .set_request_payer($store.payer())
            .set_expected_bucket_owner($store.config.expected_bucket_owner.clone())
    };
}
use request;

/// Stores differ on quotes and on the weak marker, even between a listing and a read.
fn bare_etag(etag: Option<&str>) -> String {
    etag.unwrap_or_default().trim_start_matches("W/").trim_matches('"').to_owned()
}
