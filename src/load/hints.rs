//! What a loader has done beside the weights, which tells what kind of loader it is before it reads any.

use std::time::Duration;

use moka::sync::Cache;

use crate::format;
use crate::text::{join_path, split_path};

const REMEMBERED_PATHS: u64 = 4096;

pub(super) struct Hints {
    opened: Cache<String, ()>,
    missing: Cache<String, ()>,
}

impl Hints {
    pub fn new() -> Self {
        let recent = |seconds| {
            Cache::builder().max_capacity(REMEMBERED_PATHS).time_to_live(Duration::from_secs(seconds)).build()
        };
        Self { opened: recent(60), missing: recent(2) }
    }

    pub fn note_open(&self, path: &str) {
        if path.ends_with(".json") {
            self.opened.insert(path.to_owned(), ());
        }
    }

    pub fn note_missing(&self, path: &str) {
        if format::is_weights(path) {
            self.missing.insert(path.to_owned(), ());
        }
    }

    pub fn has_read_config_of(&self, path: &str) -> bool {
        self.opened.contains_key(&join_path(split_path(path).0, "config.json"))
    }

    pub fn is_part_of_a_pipeline(&self, path: &str) -> bool {
        self.opened.contains_key(&join_path(split_path(split_path(path).0).0, "model_index.json"))
    }

    /// `from_pretrained` looks for the weights in one file before it turns to their index, and then takes them all.
    /// A pipeline stage goes straight to the index.
    pub fn is_index_read_for_loading(&self, index: &str) -> bool {
        self.has_read_config_of(index)
            && index.strip_suffix(".index.json").is_some_and(|one| self.missing.contains_key(one))
    }
}
