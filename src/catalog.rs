//! How object versions are named in the cache, and what the cache alone can say about a bucket.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use weightfs_cache::{Cache, Entry};

use crate::origin::{StoreConfig, Version};

/// Stored with each cached object. Fields may be added, never changed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Label {
    pub endpoint: Option<String>,
    pub bucket: String,
    pub key: String,
    pub etag: String,
    pub modified: i64,
}

impl Label {
    pub fn new(config: &StoreConfig, version: &Version) -> Self {
        Self {
            endpoint: config.endpoint_url.clone(),
            bucket: config.source.bucket.clone(),
            key: format!("{}{}", config.source.prefix, version.path),
            etag: version.etag.clone(),
            modified: version.modified,
        }
    }

    pub fn of(entry: &Entry) -> Option<Self> {
        serde_json::from_str(&entry.note).ok()
    }

    /// The object's name in the cache. JSON keeps any two labels apart, whatever their keys hold.
    pub fn name(&self) -> String {
        serde_json::json!([self.endpoint, self.bucket, self.key, self.version(0, "").tag()]).to_string()
    }

    pub fn note(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn url(&self) -> String {
        format!("s3://{}/{}", self.bucket, self.key)
    }

    fn version(&self, size: u64, path: &str) -> Version {
        Version { path: path.to_owned(), size, etag: self.etag.clone(), modified: self.modified }
    }
}

/// The newest cached version of each path under a source. This reads the whole cache directory.
pub fn cached_versions(cache: &Cache, config: &StoreConfig) -> BTreeMap<String, Version> {
    let mut entries: Vec<(Label, Entry)> = cache.list().into_iter().filter_map(|e| Some((Label::of(&e)?, e))).collect();
    entries.retain(|(label, _)| label.endpoint == config.endpoint_url && label.bucket == config.source.bucket);
    entries.sort_by_key(|(label, entry)| (label.modified, entry.last_used));
    let versions = entries.iter().filter_map(|(label, entry)| {
        let path = label.key.strip_prefix(&config.source.prefix)?;
        Some((path.to_owned(), label.version(entry.size, path)))
    });
    versions.collect()
}
