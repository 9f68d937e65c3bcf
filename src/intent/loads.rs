//! Ties open files to models, and keeps the models for as long as they are being loaded.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weightfs_cache::BLOCK_SIZE;

use super::hints::Hints;
use super::load::Load;
use super::model::Model;
use super::{Mode, Reader, header};
use crate::blocks::{Blob, Blocks, Priority, SMALL_FILE};
use crate::format;
use crate::memory::Promise;
use crate::origin::Version;
use crate::status::ModelStatus;
use crate::text::below;
use crate::tree::Listings;

const TICK: Duration = Duration::from_millis(100);
const REMEMBERED_LOADS: usize = 32;
/// A loader that has not made its copies by then is serving from the mapping.
const PROMISE_HOLDS: Duration = Duration::from_secs(600);
/// How long a header or an index is fetched for, when nobody has asked for it yet.
const ERRAND_LIMIT: Duration = Duration::from_secs(10);
const HEADERS_AHEAD: usize = 16;
const NEIGHBOURS_SEARCHED: usize = 512;

pub struct Loads {
    pub(super) listings: Arc<Listings>,
    pub(super) blocks: Arc<Blocks>,
    pub(super) mode: Mode,
    readahead: u64,
    registry: Mutex<Registry>,
    pub(super) hints: Mutex<Hints>,
    /// By model. They outlast its load, since a loader can make its copies later.
    promises: Mutex<HashMap<String, Promised>>,
}

#[derive(Default)]
struct Promised {
    promise: Promise,
    loaders: BTreeSet<u32>,
    until: Option<Instant>,
}

#[derive(Default)]
struct Registry {
    /// Each shard's path leads to its model and its place there.
    members: HashMap<String, (Arc<Model>, usize)>,
    active: Vec<Arc<Model>>,
    finished: VecDeque<ModelStatus>,
    last_lone_file: Option<String>,
}

impl Loads {
    pub fn start(listings: Arc<Listings>, blocks: Arc<Blocks>, mode: Mode, readahead: u64) -> Arc<Self> {
        let (registry, hints, promises) = Default::default();
        let loads = Arc::new(Self { listings, blocks, mode, readahead, registry, hints, promises });
        let watcher = loads.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                watcher.tick();
            }
        });
        loads
    }

    pub fn open(self: &Arc<Self>, version: &Arc<Version>, pid: u32) -> Reader {
        tracing::trace!(path = version.path, size = version.size, pid, "open");
        self.hints.lock().note_open(&version.path, Instant::now());
        let membership = if self.mode == Mode::Off { None } else { self.model_of(version) };
        Reader::new(self.blocks.blob(version), self.clone(), membership, pid)
    }

    pub fn note_missing(&self, path: &str) {
        tracing::trace!(path, "missing");
        self.hints.lock().note_missing(path, Instant::now());
    }

    /// The version of a shard that a load in progress started with.
    pub fn version_in_use(&self, path: &str) -> Option<Arc<Version>> {
        let (model, index) = self.registry.lock().members.get(path).cloned()?;
        model.version(index).filter(|_| model.ask(|load| load.is_in_progress(Instant::now())))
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

    /// Reports every load and cancels its prefetching, because the mount has gone.
    pub fn shut_down(&self) {
        let ended = std::mem::take(&mut *self.registry.lock());
        for model in &ended.active {
            model.report();
        }
    }

    /// Whether a model's files in the memory tier may be mapped. `to_come` of its `bytes` are not there yet.
    pub(super) fn promise_room(&self, model: &str, bytes: u64, to_come: u64, loaders: BTreeSet<u32>) -> bool {
        let mut promises = self.promises.lock();
        let promised = promises.entry(model.to_owned()).or_default();
        promised.loaders.extend(loaders);
        promised.until = Some(Instant::now() + PROMISE_HOLDS);
        let fits = promised.promise.renew(bytes.saturating_mul(self.blocks.settings.loader_copies), to_come);
        tracing::debug!(model, ?fits, "room for a loader's copies beside the memory tier");
        fits.unwrap_or(false)
    }

    /// Reports the loads that have gone quiet, and forgets those that nobody has open.
    fn tick(&self) {
        let active = self.registry.lock().active.clone();
        for model in active {
            let is_fetching = model.tick(is_alive);
            if is_fetching || !model.ask(|load| load.is_settled(Instant::now())) {
                continue;
            }
            model.report();
            let (mut registry, status) = (self.registry.lock(), model.status());
            if model.ask(|load| load.is_over(Instant::now())) {
                registry.active.retain(|other| !Arc::ptr_eq(other, &model));
                registry.members.retain(|_, (other, _)| !Arc::ptr_eq(other, &model));
                registry.finished.retain(|old| old.name != status.name);
                registry.finished.push_back(status);
                if registry.finished.len() > REMEMBERED_LOADS {
                    registry.finished.pop_front();
                }
            }
        }
        self.promises.lock().retain(|_, promised| {
            let has_loader = promised.loaders.iter().any(|&pid| pid == 0 || is_alive(pid));
            has_loader && promised.until.is_some_and(|until| Instant::now() < until)
        });
    }

    fn model_of(self: &Arc<Self>, version: &Version) -> Option<(Arc<Model>, usize)> {
        let path = &version.path;
        let mut registry = self.registry.lock();
        let mut known = registry.members.get(path).cloned();
        let is_other = |found: &Arc<Version>| !found.same_content(version);
        let outdated = known.take_if(|(model, index)| model.version(*index).as_ref().is_some_and(is_other));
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
        let load = Load::new(self.mode, paths.len(), self.readahead, Instant::now());
        let model = Arc::new(Model::new(name, paths, load, self.blocks.clone()));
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
        let next_after =
            |path: &str| self.listings.known_files_after(path, HEADERS_AHEAD).into_iter().filter(|v| is_alike(&v.path));
        if previous
            .is_some_and(|previous| is_alike(&previous) && next_after(&previous).next().is_some_and(|v| v.path == path))
        {
            next_after(path).for_each(|version| self.fetch_first_block(version));
        }
    }

    /// Loaders turn from the config to the index, and this saves them that round trip.
    pub(super) fn read_indexes_ahead(&self, config: &str) {
        let neighbours = self.listings.known_files_after(config, NEIGHBOURS_SEARCHED).into_iter();
        for index in neighbours.filter(|file| format::is_index(&file.path) && file.size <= BLOCK_SIZE).take(2) {
            self.fetch_first_block(index);
        }
    }

    fn fetch_first_block(&self, version: Arc<Version>) {
        let blocks = self.blocks.clone();
        let errand = async move {
            let blob = tokio::task::block_in_place(|| blocks.blob(&version));
            let demand = blob.demand();
            demand.want(0..1, Priority::Urgent);
            loop {
                let changed = blob.changed();
                if !blob.lacks(&(0..blob.size().min(1))) {
                    return;
                }
                changed.await;
            }
        };
        tokio::spawn(tokio::time::timeout(ERRAND_LIMIT, errand));
    }

    pub(super) async fn study_index(self: &Arc<Self>, index: &Arc<Blob>, pid: u32) {
        let Ok(Ok(shards)) = header::read_index(index).await else { return };
        let (mut registry, path) = (self.registry.lock(), &index.version.path);
        if shards.iter().any(|shard| !registry.members.contains_key(shard)) {
            self.register(&mut registry, path.clone(), shards.clone());
        }
        let Some((model, _)) = shards.first().and_then(|first| registry.members.get(first)) else { return };
        let is_for_loading = self.hints.lock().is_index_read_for_loading(path, Instant::now());
        tokio::spawn(model.clone().note_index_read(self.clone(), pid, is_for_loading));
    }
}

/// A process that has ended stays in `/proc` until its parent has asked why.
fn is_alive(pid: u32) -> bool {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let after_name = stat.iter().rposition(|&byte| byte == b')').and_then(|end| stat.get(end + 2));
    after_name.is_some_and(|state| !b"ZX".contains(state))
}
