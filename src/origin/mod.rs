//! Where bytes come from. An [`Origin`] makes single attempts in one protocol, and the [`Store`] around it owns the
//! one policy of retries, deadlines and hedges.
//!
//! Callers name objects by their path below the prefix, so no request can leave it.

mod config;
mod error;
mod link;
mod list;
mod read;
mod retry;
mod s3;
mod store;
#[cfg(test)]
mod tests;
mod uplink;
mod write;

use std::ops::Range;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

pub use config::{Source, StoreConfig};
pub use error::{ErrorKind, Result, StoreError};
pub use link::Link;
pub use list::Access;
pub use read::RangeReader;
pub use s3::{MAX_OBJECT_SIZE, VolumeCredentials, connector, profile_endpoint};
pub use store::Store;
pub use write::{Expect, MAX_PARTS, Part, PartSource, Properties, Span, Target, Writer, Written};

/// One immutable state of an object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

/// Asks for the paths that begin with `start`.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub start: &'a str,
    /// All of them, rather than one level.
    pub deep: bool,
    pub most: i32,
    /// The `next` of the page before.
    pub token: Option<&'a str>,
}

/// One page of a listing. Paths are below the prefix, and those of directories end in a slash.
#[derive(Default)]
pub struct Page {
    pub objects: Vec<Version>,
    pub directories: Vec<String>,
    pub next: Option<String>,
}

/// Bytes of the version that was asked for.
pub struct Body {
    /// Where they start, which is not after the start of the range.
    pub offset: u64,
    pub pieces: BoxStream<'static, Result<Bytes>>,
    /// The path has a newer version by now, or none.
    pub is_superseded: bool,
}

/// One kind of store. Each call is one attempt, with no deadline of its own.
#[async_trait]
pub trait Origin: Send + Sync {
    async fn list(&self, query: Query<'_>) -> Result<Page>;

    async fn stat(&self, path: &str) -> Result<Version>;

    /// Fails with [`ErrorKind::Changed`] rather than give bytes of another version.
    async fn get(&self, version: &Version, range: &Range<u64>) -> Result<Body>;

    /// Learns from a failure. Returns whether the next attempt will go somewhere else.
    fn adapt(&self, error: &StoreError) -> bool;

    /// `None` if the origin is read-only. A change takes many requests, which `store` retries one by one.
    fn writer<'a>(&'a self, store: &'a Store) -> Option<Box<dyn Writer + 'a>>;
}
