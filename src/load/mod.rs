//! Ties open files to models, and each model's planner to the fetcher.

pub mod header;
mod hints;
mod model;
pub mod warm;

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use weightfs_cache::BLOCK_SIZE;

use crate::fetch::{Blob, Fetcher};
use crate::format::{self, Format};
use crate::namespace::Namespace;
use crate::origin::Version;
use crate::prefetch::{Mode, Planner, Priority};
use crate::status::ModelStatus;
use crate::text::{below, split_path};
use hints::Hints;
use model::Model;

const TICK: Duration = Duration::from_millis(100);
/// A model that has been idle for this long has been loaded. The next open starts afresh.
const SETTLED: Duration = Duration::from_secs(1);
/// A load that has yet to open some shards keeps their versions through a pause of this length.
const PAUSE: Duration = Duration::from_secs(10);
const REMEMBERED_LOADS: usize = 32;
/// Files up to this size are fetched in one go.
const SMALL_FILE: u64 = 4 * BLOCK_SIZE;
const HEADERS_AHEAD: usize = 16;
const NEIGHBOURS_SEARCHED: usize = 512;

pub struct Loads {
    pub namespace: Arc<Namespace>,
    pub fetcher: Arc<Fetcher>,
    mode: Mode,
    readahead: u64,
    registry: Mutex<Registry>,
    hints: Hints,
}

#[derive(Default)]
struct Registry {
    /// Each shard's path leads to its model and its place there.
    members: HashMap<String, (Arc<Model>, usize)>,
    active: Vec<Arc<Model>>,
    finished: VecDeque<ModelStatus>,
    last_lone_file: Option<String>,
}

/// An open file's tie to its model.
pub struct Reader {
    pub blob: Arc<Blob>,
    loads: Arc<Loads>,
    membership: Option<(Arc<Model>, usize)>,
    pid: u32,
}

impl Loads {
    pub fn start(namespace: Arc<Namespace>, fetcher: Arc<Fetcher>, mode: Mode, readahead: u64) -> Arc<Self> {
        let loads =
            Arc::new(Self { namespace, fetcher, mode, readahead, registry: Mutex::default(), hints: Hints::new() });
        let watcher = loads.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                watcher.retire(false);
            }
        });
        loads
    }

    pub fn open(self: &Arc<Self>, version: &Arc<Version>, pid: u32) -> Reader {
        let mut reader = Reader { blob: self.fetcher.blob(version), loads: self.clone(), membership: None, pid };
        tracing::trace!(path = version.path, size = version.size, pid, "open");
        if self.mode == Mode::Off {
            return reader;
        }
        self.hints.note_open(&version.path);
        if let Some((model, index)) = self.model_of(version) {
            let mut state = model.state.lock();
            let shard = &mut state.shards[index];
            shard.was_taken = shard.was_opened;
            (shard.version, shard.blob, shard.was_opened) = (Some(version.clone()), Some(reader.blob.clone()), true);
            shard.openers.push(pid);
            drop(state);
            *reader.blob.meter.lock() = model.fetched.clone();
            model.plan(&self.fetcher, |planner| planner.open(index));
            reader.membership = Some((model, index));
        }
        reader
    }

    pub fn note_missing(&self, path: &str) {
        tracing::trace!(path, "missing");
        self.hints.note_missing(path);
    }

    /// The version of a shard that a load in progress started with.
    pub fn version_in_use(&self, path: &str) -> Option<Arc<Version>> {
        let (model, index) = self.registry.lock().members.get(path).cloned()?;
        let state = model.state.lock();
        let has_begun = state.shards.len() > 1 && state.shards.iter().any(|shard| shard.was_opened);
        let is_in_progress =
            has_begun && !state.shards.iter().all(|shard| shard.was_taken) && state.last_active.elapsed() < PAUSE;
        state.shards[index].version.clone().filter(|_| is_in_progress)
    }

    /// Ends a path's part in a load, because we have changed it ourselves and must see the change.
    pub fn forget(&self, path: &str) {
        self.registry.lock().members.retain(|member, _| member != path && below(path, member).is_none());
    }

    pub fn statuses(&self) -> Vec<ModelStatus> {
        let registry = self.registry.lock();
        let active: Vec<ModelStatus> = registry.active.iter().map(|model| model.status()).collect();
        let earlier = registry.finished.iter().filter(|old| active.iter().all(|new| new.name != old.name));
        earlier.cloned().collect::<Vec<_>>().into_iter().chain(active).collect()
    }

    /// Reports the loads that have gone quiet, and forgets those that nobody has open.
    pub fn retire(&self, is_last_chance: bool) {
        let active = self.registry.lock().active.clone();
        for model in active.iter().filter(|model| model.idle_time() > SETTLED || is_last_chance) {
            if self.fetcher.store.outage().is_zero() {
                model.report();
            }
            let (mut registry, status) = (self.registry.lock(), model.status());
            let state = model.state.lock();
            let is_over = state.shards.iter().all(|shard| shard.was_opened) || state.last_active.elapsed() > PAUSE;
            if is_over && state.shards.iter().all(|shard| shard.openers.is_empty()) {
                registry.active.retain(|other| !Arc::ptr_eq(other, model));
                registry.members.retain(|_, (other, _)| !Arc::ptr_eq(other, model));
                registry.finished.retain(|old| old.name != status.name);
                registry.finished.push_back(status);
                if registry.finished.len() > REMEMBERED_LOADS {
                    registry.finished.pop_front();
                }
            }
        }
    }

    fn model_of(self: &Arc<Self>, version: &Version) -> Option<(Arc<Model>, usize)> {
        let path = &version.path;
        let mut registry = self.registry.lock();
        let mut known = registry.members.get(path).cloned();
        let is_other = |found: &Arc<Version>| !found.same_content(version);
        let outdated =
            known.take_if(|(model, index)| model.state.lock().shards[*index].version.as_ref().is_some_and(is_other));
        if known.is_some() {
            return known;
        }
        let set = format::shard_set(path).map(|set| (set.pattern(), set.paths())).filter(|set| set.1.contains(path));
        let (name, paths) = match outdated.map(|(old, _)| (old.name.clone(), old.paths.clone())).or(set) {
            Some(set) => set,
            None if version.size <= SMALL_FILE => return None,
            None => {
                self.read_headers_ahead(registry.last_lone_file.replace(path.clone()), path);
                (path.clone(), vec![path.clone()])
            }
        };
        self.register(&mut registry, name, paths);
        registry.members.get(path).cloned()
    }

    fn register(self: &Arc<Self>, registry: &mut Registry, name: String, paths: Vec<String>) {
        let planner = Planner::new(self.mode, paths.len(), self.readahead);
        let model = Arc::new(Model::new(name, paths, planner));
        registry.members.extend(model.paths.iter().cloned().zip((0..).map(|index| (model.clone(), index))));
        registry.active.push(model.clone());
        if model.paths.len() > 1 {
            tokio::spawn(model.survey(self.clone()));
        }
    }

    /// Someone who opens two neighbours of a kind in a row is browsing, and will open the next ones too.
    fn read_headers_ahead(self: &Arc<Self>, previous: Option<String>, path: &str) {
        let extension = |path: &str| path.rsplit_once('.').map(|(_, extension)| extension.to_owned());
        let is_alike = |other: &str| format::is_weights(other) && extension(other) == extension(path);
        let next_after = |path: &str| {
            self.namespace.known_files_after(path, HEADERS_AHEAD).into_iter().filter(|v| is_alike(&v.path))
        };
        if previous
            .is_some_and(|previous| is_alike(&previous) && next_after(&previous).next().is_some_and(|v| v.path == path))
        {
            let (later, fetcher): (Vec<_>, _) = (next_after(path).collect(), self.fetcher.clone());
            tokio::task::spawn_blocking(move || {
                later.iter().for_each(|version| fetcher.want(&fetcher.blob(version), 0..1, Priority::Urgent));
            });
        }
    }

    /// Loaders turn from the config to the index, and this saves them that round trip.
    fn read_indexes_ahead(&self, config: &str) {
        let neighbours = self.namespace.known_files_after(config, NEIGHBOURS_SEARCHED).into_iter();
        for index in neighbours.filter(|file| format::is_index(&file.path) && file.size <= BLOCK_SIZE).take(2) {
            self.fetcher.want(&self.fetcher.blob(&index), 0..index.size, Priority::Urgent);
        }
    }

    async fn study_index(self: &Arc<Self>, index: &Arc<Blob>) {
        let Ok(Ok(shards)) = header::read_index(&self.fetcher, index).await else { return };
        let (mut registry, path) = (self.registry.lock(), &index.version.path);
        if shards.iter().any(|shard| !registry.members.contains_key(shard)) {
            self.register(&mut registry, path.clone(), shards.clone());
        }
        let Some((model, _)) = shards.first().and_then(|first| registry.members.get(first)) else { return };
        if self.mode == Mode::Model {
            tokio::spawn(model.clone().fetch_whole(self.clone()));
        } else if self.mode == Mode::Auto && self.hints.is_index_read_for_loading(path) {
            tokio::spawn(model.clone().take_head_start(self.clone()));
        }
    }
}

impl Reader {
    /// Learns what the file is, and what its opening says about the loader.
    pub async fn study(&self) {
        let (loads, path) = (&self.loads, &self.blob.version.path);
        if loads.mode == Mode::Off {
            return;
        }
        if split_path(path).1 == "config.json" {
            loads.read_indexes_ahead(path);
        }
        if format::is_index(path) {
            loads.study_index(&self.blob).await;
        }
        let Some((model, index)) = &self.membership else {
            if !format::is_weights(path) {
                loads.fetcher.want(&self.blob, 0..SMALL_FILE, Priority::Urgent);
            }
            return;
        };
        let format = model.format(&loads.fetcher, *index, &self.blob).await;
        // A browser reads no config. Pipelines and torch checkpoints are not loaded in part.
        if !self.is_whole()
            && loads.hints.has_read_config_of(path)
            && (format == Some(Format::TorchZip)
                || model.has_head_start()
                || loads.hints.is_part_of_a_pipeline(path)
                || self.is_opening_all_shards_first().await)
        {
            model.plan(&loads.fetcher, |planner| planner.expect_whole_model(*index));
        }
    }

    /// transformers opens every shard before it touches a tensor. A pipeline stage closes each before the next.
    async fn is_opening_all_shards_first(&self) -> bool {
        let Some((model, index)) = &self.membership else { return false };
        let holds_the_one_before = || {
            let state = model.state.lock();
            let is_held =
                |before: usize| state.shards[before].openers.contains(&self.pid) && !state.planner.is_touched(before);
            index.checked_sub(1).is_some_and(is_held)
        };
        // The kernel reports a close in the background, so it can arrive just after the next open.
        holds_the_one_before() && {
            tokio::time::sleep(Duration::from_millis(10)).await;
            holds_the_one_before()
        }
    }

    pub fn note_read(&self, bytes: &Range<u64>) {
        if let Some((model, index)) = &self.membership {
            let missed = !self.blob.has(bytes);
            tracing::trace!(path = self.blob.version.path, start = bytes.start, end = bytes.end, missed, "read");
            model.plan(&self.loads.fetcher, |planner| planner.read(*index, bytes.clone(), missed));
        }
    }

    pub fn is_last_shard(&self) -> bool {
        self.membership.as_ref().is_some_and(|(model, index)| index + 1 == model.paths.len())
    }

    /// Whether the whole file is expected to be read.
    pub fn is_whole(&self) -> bool {
        self.membership.as_ref().is_some_and(|(model, index)| model.state.lock().planner.is_whole(*index))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        tracing::trace!(path = self.blob.version.path, pid = self.pid, "close");
        let Some((model, index)) = &self.membership else { return };
        let mut state = model.state.lock();
        let shard = &mut state.shards[*index];
        if let Some(position) = shard.openers.iter().position(|&pid| pid == self.pid) {
            shard.openers.swap_remove(position);
        }
        shard.was_taken = true;
        if shard.openers.is_empty() {
            shard.let_go();
        }
    }
}
