//! How object versions are named in the cache, and what the cache alone can say about a bucket.

pub mod warmed;

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use weightfs_cache::{Cache, Entry};

use crate::format;
use crate::origin::{StoreConfig, Version};
use crate::text::split_path;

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

    pub fn is_in(&self, config: &StoreConfig) -> bool {
        self.endpoint == config.endpoint_url && self.bucket == config.source.bucket
    }

    pub fn note(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub fn url(&self) -> String {
        format!("s3://{}/{}", self.bucket, self.key)
    }

    /// For two labels of one key.
    fn is_same(&self, other: &Self) -> bool {
        self.version(0, "").same_content(&other.version(0, ""))
    }

    fn version(&self, size: u64, path: &str) -> Version {
        Version { path: path.to_owned(), size, etag: self.etag.clone(), modified: self.modified }
    }
}

/// One cached version of each path under a source: the newest, or the one that its folder was warmed with. This reads
/// the whole cache directory.
pub fn cached_versions(cache: &Cache, directory: &Path, config: &StoreConfig) -> BTreeMap<String, Version> {
    let labelled = cache.list().into_iter().filter_map(|entry| Some((Label::of(&entry)?, entry)));
    let mut folders = BTreeMap::<String, Vec<(Label, Entry)>>::new();
    for (label, entry) in labelled.filter(|(label, _)| label.is_in(config)) {
        folders.entry(split_path(&label.key).0.to_owned()).or_default().push((label, entry));
    }
    let mut versions = BTreeMap::new();
    for mut cached in folders.into_values() {
        let warmed = warmed::read(directory, &cached[0].0);
        if !is_succeeded(&warmed, &cached) {
            cached.retain(|(label, _)| !warmed.iter().any(|other| other.key == label.key && !other.is_same(label)));
        }
        cached.sort_by_key(|(label, entry)| (label.modified, entry.last_used));
        for (label, entry) in cached {
            if let Some(path) = label.key.strip_prefix(&config.source.prefix) {
                versions.insert(path.to_owned(), label.version(entry.size, path));
            }
        }
    }
    versions
}

/// Whether each warmed weight file that is still cached has a later version that is cached whole.
fn is_succeeded(warmed: &[Label], cached: &[(Label, Entry)]) -> bool {
    let is_cached = |old: &&Label| cached.iter().any(|(label, _)| label.key == old.key && label.is_same(old));
    let has_successor = |old: &Label| {
        let mut later = cached.iter().filter(|(label, _)| label.key == old.key && label.modified >= old.modified);
        later.any(|(label, entry)| !label.is_same(old) && entry.cached_bytes == entry.size)
    };
    warmed.iter().filter(|label| format::is_weights(&label.key)).filter(is_cached).all(has_successor)
}
