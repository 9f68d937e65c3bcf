//! What a loader has done beside the weights, which tells what kind of loader it is before it reads any.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::format;
use crate::text::{join_path, split_path};

const REMEMBERED_PATHS: usize = 4096;
const OPEN_COUNTS_FOR: Duration = Duration::from_secs(60);
const MISS_COUNTS_FOR: Duration = Duration::from_secs(2);

/// Each path with the time until which it counts.
#[derive(Default)]
pub(super) struct Hints {
    opened: HashMap<String, Instant>,
    missing: HashMap<String, Instant>,
}

/// What went before the open of a shard.
#[derive(Clone, Copy, Default)]
pub(super) struct Clues {
    pub has_read_config: bool,
    pub is_part_of_a_pipeline: bool,
}

impl Hints {
    pub fn note_open(&mut self, path: &str, now: Instant) {
        if ["config.json", "model_index.json"].contains(&split_path(path).1) {
            remember(&mut self.opened, path, now + OPEN_COUNTS_FOR);
        }
    }

    pub fn note_missing(&mut self, path: &str, now: Instant) {
        if format::is_weights(path) {
            remember(&mut self.missing, path, now + MISS_COUNTS_FOR);
        }
    }

    pub fn clues_for(&self, path: &str, now: Instant) -> Clues {
        let folder = split_path(path).0;
        Clues {
            has_read_config: counts(&self.opened, &join_path(folder, "config.json"), now),
            is_part_of_a_pipeline: counts(&self.opened, &join_path(split_path(folder).0, "model_index.json"), now),
        }
    }

    /// `from_pretrained` looks for the weights in one file before it turns to their index, and then takes them all.
    /// A pipeline stage goes straight to the index.
    pub fn is_index_read_for_loading(&self, index: &str, now: Instant) -> bool {
        let has_missed_one_file = index.strip_suffix(".index.json").is_some_and(|one| counts(&self.missing, one, now));
        has_missed_one_file && self.clues_for(index, now).has_read_config
    }
}

fn remember(paths: &mut HashMap<String, Instant>, path: &str, until: Instant) {
    if paths.len() >= REMEMBERED_PATHS {
        let mut times: Vec<Instant> = paths.values().copied().collect();
        let median = *times.select_nth_unstable(REMEMBERED_PATHS / 2).1;
        paths.retain(|_, time| *time > median);
    }
    paths.insert(path.to_owned(), until);
}

fn counts(paths: &HashMap<String, Instant>, path: &str, now: Instant) -> bool {
    paths.get(path).is_some_and(|&until| now < until)
}
