//! Ties open files to models, and keeps the models for as long as they are being loaded.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::hints::{Hints, Opener};
use super::load::Load;
use super::model::Model;
use super::program::Program;
use super::small_files::SmallFilePrefetcher;
use super::summary::{self, Summary};
use super::{PrefetchMode, ProfileStore, Reader, header, progress, stall_sampler};
use crate::config::MountConfig;
use crate::data::{Blob, DataPath, SMALL_FILE};
use crate::format::{self, CONFIG};
use crate::namespace::Listings;
use crate::origin::Version;
use crate::process::{CommandLines, Process, is_alive};
use crate::status::{Histogram, ModelStatus};
use crate::text::{below, split_path};

const REMEMBERED_LOADS: usize = 32;

pub struct Loads {
    pub(super) listings: Arc<Listings>,
    pub(super) data: Arc<DataPath>,
    pub(super) mode: PrefetchMode,
    readahead: u64,
    registry: Mutex<Registry>,
    pub(super) hints: Mutex<Hints>,
    pub(super) profiles: ProfileStore,
    pub(super) small_files: SmallFilePrefetcher,
    /// Prefetch work that an open started and that continues after its reply.
    pub(super) background_tasks: TaskTracker,
    command_lines: CommandLines,
    pub(super) runtime: tokio::runtime::Handle,
    bytes_from_cache: AtomicU64,
    mount_point: PathBuf,
    load_times: Mutex<Histogram>,
}

#[derive(Default)]
struct Registry {
    /// Each shard's path leads to its model and its place there.
    members: HashMap<String, (Arc<Model>, usize)>,
    active: Vec<Arc<Model>>,
    finished: VecDeque<Summary>,
}

impl Loads {
    pub fn start(
        listings: Arc<Listings>,
        data: Arc<DataPath>,
        profiles: ProfileStore,
        config: &MountConfig,
        readahead: u64,
    ) -> Arc<Self> {
        let (registry, hints, command_lines) = Default::default();
        let background_tasks = TaskTracker::new();
        let small_files = SmallFilePrefetcher::new(listings.clone(), data.clone(), background_tasks.clone());
        let loads = Arc::new(Self {
            listings,
            data,
            mode: config.prefetch,
            mount_point: config.mount_point.clone(),
            load_times: Mutex::new(Histogram::new(0.25, 14)),
            readahead,
            registry,
            hints,
            profiles,
            small_files,
            background_tasks,
            command_lines,
            runtime: tokio::runtime::Handle::current(),
            bytes_from_cache: AtomicU64::new(0),
        });
        let watcher = loads.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(stall_sampler::INTERVAL).await;
                watcher.tick();
            }
        });
        loads
    }

    pub fn open(self: &Arc<Self>, version: &Arc<Version>, pid: u32) -> Reader {
        tracing::trace!(path = version.path, size = version.size, pid, "open");
        let membership = if self.mode == PrefetchMode::Off { None } else { self.model_of(version) };
        Reader::new(self.data.blob(version), self.clone(), membership, pid)
    }

    /// Notes a lookup that found nothing. `pid` is asked for only if the path is that of weights.
    pub fn note_missing(&self, path: &str, pid: impl FnOnce() -> u32) {
        if format::is_weights(path) {
            let pid = pid();
            tracing::trace!(path, pid, "missing");
            self.hints.lock().note_missing(pid, path, Instant::now());
        }
    }

    /// Removes a path, and all below it, from its model. This mount has changed it, and the next open must see the
    /// change.
    pub fn forget(&self, path: &str) {
        self.registry.lock().members.retain(|member, _| member != path && below(path, member).is_none());
    }

    /// The loads, and then each `warm` of these files into the same cache.
    pub fn statuses(&self, cache_directory: &Path) -> Vec<ModelStatus> {
        let registry = self.registry.lock();
        let is_latest = |old: &&Summary| registry.active.iter().all(|new| new.name != old.status.name);
        let mut summaries: Vec<Summary> = registry.finished.iter().filter(is_latest).cloned().collect();
        summaries.extend(registry.active.iter().map(|model| model.summary()));
        drop(registry);
        summaries.extend(progress::of_source(cache_directory, self.data.store.config()));
        summaries.into_iter().map(|summary| summary.into_status(&self.data)).collect()
    }

    /// Whether all has been fetched that the opens and reads so far call for.
    pub fn is_idle(&self) -> bool {
        // A background task may queue prefetches just before it ends, so check the tasks first.
        self.background_tasks.is_empty() && self.data.is_idle()
    }

    /// The total bytes that reported loads found in the cache.
    pub fn bytes_from_cache(&self) -> u64 {
        self.bytes_from_cache.load(Ordering::Relaxed)
    }

    pub fn load_times(&self) -> Histogram {
        self.load_times.lock().clone()
    }

    /// Reports every load and cancels its prefetching, because the mount has gone.
    pub fn shut_down(&self) {
        let ended = std::mem::take(&mut *self.registry.lock());
        for model in &ended.active {
            model.apply_event(|load, _| load.prepare_profile_update());
            self.learn_from(model);
            self.report(model);
        }
    }

    /// Reports the loads that have gone quiet, and forgets those that nobody has open.
    fn tick(&self) {
        let active = self.registry.lock().active.clone();
        for model in active {
            let is_fetching = model.tick(is_alive);
            self.learn_from(&model);
            if is_fetching || !model.ask(|load| load.has_finished(Instant::now())) {
                continue;
            }
            self.report(&model);
            let (mut registry, summary) = (self.registry.lock(), model.summary());
            if model.ask(|load| load.is_over(Instant::now())) {
                registry.active.retain(|other| !Arc::ptr_eq(other, &model));
                registry.members.retain(|_, (other, _)| !Arc::ptr_eq(other, &model));
                registry.finished.retain(|old| old.status.name != model.name);
                registry.finished.push_back(summary);
                if registry.finished.len() > REMEMBERED_LOADS {
                    registry.finished.pop_front();
                }
            }
        }
    }

    fn report(&self, model: &Model) {
        if let Some(status) = model.take_report() {
            match model.has_weights() {
                true => {
                    summary::log(&self.mount_point, &status);
                    self.load_times.lock().observe(status.seconds);
                }
                false => {
                    let (path, bytes) = (&status.name, status.loaded_bytes());
                    tracing::info!(mount = ?self.mount_point, path, bytes, "file read")
                }
            }
            self.bytes_from_cache.fetch_add(status.from_cache_bytes, Ordering::Relaxed);
        }
    }

    fn learn_from(&self, model: &Model) {
        if let Some(profile_update) = model.take_profile_update() {
            tokio::task::block_in_place(|| self.profiles.learn(profile_update));
        }
    }

    pub(super) async fn opener(&self, pid: u32, path: &str) -> Opener {
        let process = Process::of(pid);
        let program = Program::new(&self.command_lines.of(&process).await, split_path(path).0);
        Opener { process, program }
    }

    /// Cancels the process's replays of the same weights in other formats, now that it has opened `chosen`.
    pub(super) fn cancel_other_formats(&self, chosen: &Arc<Model>, process: &Process) {
        let active = self.registry.lock().active.clone();
        let is_rival = |model: &&Arc<Model>| {
            let is_awaiting_it =
                |load: &Load| !load.has_begun() && process.lineage().any(|pid| load.loaders().contains(&pid));
            !Arc::ptr_eq(model, chosen)
                && format::are_same_weights(&model.paths[0], &chosen.paths[0])
                && model.ask(is_awaiting_it)
        };
        for rival in active.iter().filter(is_rival) {
            rival.apply_event(|load, _| load.cancel_replay());
        }
    }

    pub(super) fn model_of(self: &Arc<Self>, version: &Version) -> Option<(Arc<Model>, usize)> {
        let path = &version.path;
        let mut registry = self.registry.lock();
        let mut known = registry.members.get(path).cloned();
        let is_other = |found: &Arc<Version>| !found.same_content(version);
        let outdated = known.take_if(|(model, index)| model.version(*index).as_ref().is_some_and(is_other));
        if known.is_some() {
            return known;
        }
        let has_config =
            || self.listings.known_files(split_path(path).0).is_some_and(|files| files.get(CONFIG).is_some());
        let set = format::shard_set(path)
            .filter(|set| set.is_surely_a_model() || has_config())
            .map(|set| (set.pattern(), set.paths()))
            .filter(|set| set.1.contains(path));
        let (name, paths) = match outdated.map(|(old, _)| (old.name.clone(), old.paths.clone())).or(set) {
            Some(set) => set,
            None if version.size <= SMALL_FILE => return None,
            None => {
                self.small_files.note_lone_file(path);
                (path.clone(), vec![path.clone()])
            }
        };
        self.register(&mut registry, name, paths);
        registry.members.get(path).cloned()
    }

    fn register(self: &Arc<Self>, registry: &mut Registry, name: String, paths: Vec<String>) {
        let load = Load::new(self.mode, paths.len(), self.readahead, Instant::now());
        let model = Arc::new(Model::new(name, paths, load, self.data.clone()));
        registry.members.extend(model.paths.iter().cloned().zip((0..).map(|index| (model.clone(), index))));
        registry.active.push(model.clone());
        if model.paths.len() > 1 {
            self.background_tasks.spawn(model.read_headers(self.clone()));
        }
    }

    /// The model that an index ties together.
    pub(super) async fn register_index(self: &Arc<Self>, index: &Arc<Blob>) -> Option<Arc<Model>> {
        let shards = header::read_index(index).await.ok()?.ok()?;
        let mut registry = self.registry.lock();
        if shards.iter().any(|shard| !registry.members.contains_key(shard)) {
            self.register(&mut registry, index.version.path.clone(), shards.clone());
        }
        Some(registry.members.get(shards.first()?)?.0.clone())
    }
}
