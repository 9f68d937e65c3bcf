//! An origin, and what has been seen of it.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::s3::S3;
use super::{ErrorKind, Link, Origin, Result, StoreConfig, StoreError, Version, Writer};

type Listener = Box<dyn Fn(&Version) + Send + Sync>;

pub struct Store {
    config: StoreConfig,
    pub(super) origin: Box<dyn Origin>,
    pub link: Link,
    /// Versions that the store has said are no longer the newest, by path and tag.
    pub(super) superseded: moka::sync::Cache<(String, String), ()>,
    on_superseded: OnceLock<Listener>,
    pub(super) last_error: Mutex<Option<String>>,
    /// The first and the latest failure since the last answer.
    pub(super) failures: Mutex<Option<(Instant, Instant)>>,
}

impl Store {
    /// Prepares a client. Nothing is sent to the store.
    pub async fn new(config: StoreConfig) -> anyhow::Result<Arc<Self>> {
        let origin = S3::new(config.clone()).await?;
        Ok(Self::around(Box::new(origin), config))
    }

    pub(super) fn around(origin: Box<dyn Origin>, config: StoreConfig) -> Arc<Self> {
        Arc::new(Self {
            config,
            origin,
            link: Link::default(),
            superseded: moka::sync::Cache::new(10_000),
            on_superseded: OnceLock::new(),
            last_error: Mutex::default(),
            failures: Mutex::default(),
        })
    }

    pub fn writer(&self) -> Result<Box<dyn Writer + '_>> {
        self.origin.writer(self).ok_or_else(|| StoreError::new(ErrorKind::Rejected, "the source is read-only"))
    }

    pub fn config(&self) -> &StoreConfig {
        &self.config
    }

    pub fn is_superseded(&self, version: &Version) -> bool {
        self.superseded.contains_key(&version.identity())
    }

    /// Names the one who is told each time that the store says so of a version.
    pub fn listen_for_superseded(&self, listener: impl Fn(&Version) + Send + Sync + 'static) {
        self.on_superseded.get_or_init(|| Box::new(listener));
    }

    pub(super) fn note_superseded(&self, version: &Version) {
        self.superseded.insert(version.identity(), ());
        if let Some(listener) = self.on_superseded.get() {
            listener(version);
        }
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
}
